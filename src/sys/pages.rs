//! Zeroed host memory, straight from the kernel.

use crate::error::Result;
use crate::workers;

const HUGE_PAGE: usize = 2 << 20;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Leaves this memory out of forked children, so that a fork neither copies it nor makes it
/// copy-on-write under a device. Only for memory whose address the program never gets.
pub fn hide_from_children(address: usize, size: usize) {
    // SAFETY: the advice changes nothing in this process.
    unsafe { libc::madvise(address as *mut _, size, libc::MADV_DONTFORK) };
}

pub struct Pages {
    mapping: usize,
    mapped: usize,
    address: usize,
    size: usize,
}

impl Pages {
    /// Huge pages make first touches, copies and pinning several times faster.
    pub fn map(size: usize) -> Result<Self> {
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = size.saturating_add(alignment - 1);
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
        );
        // SAFETY: a new anonymous mapping touches nothing that exists.
        let mapping = unsafe { libc::mmap(std::ptr::null_mut(), mapped, access, flags, -1, 0) };
        let cause = std::io::Error::last_os_error();
        ensure!(mapping != libc::MAP_FAILED, OutOfMemory, "cannot map {size} bytes of host memory: {cause}");
        let address = (mapping as usize).next_multiple_of(alignment);
        if size >= HUGE_PAGE {
            // SAFETY: advice about our own mapping; a kernel that declines it changes nothing.
            unsafe { libc::madvise(mapping, mapped, libc::MADV_HUGEPAGE) };
        }
        Ok(Self { mapping: mapping as usize, mapped, address, size })
    }

    /// Has all cores fault the pages in, which a driver that pins them would do on one.
    pub fn committed(self) -> Self {
        let step = page_size();
        workers::for_each(self.size.div_ceil(HUGE_PAGE), usize::MAX, |index| {
            for offset in (index * HUGE_PAGE..self.size.min((index + 1) * HUGE_PAGE)).step_by(step) {
                // SAFETY: inside the mapping, which holds only zeros and is not shared yet.
                unsafe { ((self.address + offset) as *mut u8).write_volatile(0) };
            }
        });
        self
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and its users are gone.
        unsafe { libc::munmap(self.mapping as *mut _, self.mapped) };
    }
}
