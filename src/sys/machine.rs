//! The processor and the memory, and how much of them the process may use.

use super::cgroup;
use super::pages::page_size;
use super::thread::uncancellable;
use std::io::{BufRead, BufReader};
use std::path::Path;

fn installed_bytes() -> usize {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * page_size() }
}

/// The limit of the process's container, if that is less than the machine has.
pub fn container_bytes() -> Option<usize> {
    cgroup::memory_limit(Path::new("/")).filter(|limit| *limit < installed_bytes())
}

pub fn memory_bytes() -> usize {
    container_bytes().unwrap_or_else(installed_bytes)
}

/// All that the machine has, whether or not the process may use them.
pub fn cpu_count() -> usize {
    // SAFETY: `sysconf` only reads.
    uncancellable(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }).max(1) as usize
}

pub fn processor_name() -> Option<String> {
    uncancellable(|| {
        let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
        let line = lines.map_while(Result::ok).find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    })
}
