//! The processor and the memory, and how much of them the process may use.

use super::pages::page_size;
use super::process::PerProcess;
use super::thread::{self, uncancellable};
use once_cell::race::OnceNonZeroUsize;
use std::io::{BufRead, BufReader};
use std::num::NonZero;

/// The cores that the library's threads may use, by the main thread's affinity and the quota.
pub fn cores() -> usize {
    static CORES: PerProcess<OnceNonZeroUsize> = PerProcess::new();
    CORES.get().get_or_init(count_cores).get()
}

#[cold]
fn count_cores() -> NonZero<usize> {
    let count = || uncancellable(std::thread::available_parallelism).unwrap_or(NonZero::<usize>::MIN);
    // The caller may be pinned, while a thread of the library has the main thread's affinity.
    if thread::is_main() { count() } else { thread::run_on_another(count).unwrap_or_else(|_| count()) }
}

pub fn memory_bytes() -> usize {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * page_size() }
}

pub fn processor_name() -> Option<String> {
    uncancellable(|| {
        let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
        let line = lines.map_while(Result::ok).find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    })
}
