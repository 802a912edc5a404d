//! Zeroed host memory, straight from the kernel.

use super::{placement, thread};
use crate::error::Result;
use crate::sync::assert_may_block;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const HUGE_PAGE: usize = 2 << 20;
/// Makes a huge page of shared memory, even where those are off by default. Since Linux 6.1.
const MADV_COLLAPSE: i32 = 25;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Leaves this memory out of forked children, so that a fork neither copies it nor makes it
/// copy-on-write under a device. Only for memory whose address the program never gets.
pub fn hide_from_children(address: usize, size: usize) {
    advise(address, size, libc::MADV_DONTFORK);
}

fn advise(address: usize, size: usize, advice: i32) {
    // SAFETY: none of this file's advice changes a byte that this process sees, taken or declined.
    unsafe { libc::madvise(address as *mut _, size, advice) };
}

/// # Safety
/// With `MAP_FIXED`, the addresses are the caller's own and unused.
unsafe fn map_anonymous(address: usize, size: usize, flags: i32) -> std::io::Result<usize> {
    // SAFETY: the new mapping replaces nothing that is in use.
    let mapping = unsafe { libc::mmap(address as _, size, READ_WRITE, flags | libc::MAP_ANONYMOUS, -1, 0) };
    if mapping == libc::MAP_FAILED { Err(std::io::Error::last_os_error()) } else { Ok(mapping as usize) }
}

pub struct Pages {
    mapping: usize,
    mapped: usize,
    address: usize,
    size: usize,
}

impl Pages {
    /// Private memory. Huge pages make first touches, copies and pinning several times faster.
    pub fn map(size: usize) -> Result<Self> {
        assert_may_block();
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = size.saturating_add(alignment - 1);
        // SAFETY: the kernel chooses the addresses.
        let mapping = unsafe { map_anonymous(0, mapped, libc::MAP_PRIVATE | libc::MAP_NORESERVE) }
            .map_err(|cause| error!(OutOfMemory, "cannot map {size} bytes of host memory: {cause}"))?;
        if size >= HUGE_PAGE {
            advise(mapping, mapped, libc::MADV_HUGEPAGE);
        }
        Ok(Self { mapping, mapped, address: mapping.next_multiple_of(alignment), size })
    }

    /// Committed memory that a fork shares with the child. It is never copied and never copy-on-write,
    /// so a device that has pinned it keeps seeing the parent's bytes.
    pub fn map_shared(size: usize) -> Result<Self> {
        // Huge pages need the mapping itself to start at an aligned address.
        let pages = Self::map(size)?;
        // SAFETY: the addresses were reserved just now.
        unsafe { map_anonymous(pages.address, size, libc::MAP_SHARED | libc::MAP_FIXED) }
            .map_err(|cause| error!(OutOfMemory, "cannot map {size} bytes of shared memory: {cause}"))?;
        pages.commit();
        Ok(pages)
    }

    /// See `hide_from_children`.
    pub fn hidden_from_children(self) -> Self {
        hide_from_children(self.mapping, self.mapped);
        self
    }

    /// Has all cores fault the pages in, which a driver that pins them would do on one.
    fn commit(&self) {
        // SAFETY: each address is inside the mapping, which holds only zeros and has no user yet.
        let touch = |address: usize| unsafe { (address as *mut u8).write_volatile(0) };
        let (next, end) = (AtomicUsize::new(self.address), self.address + self.size);
        let threads = placement::threads().min(self.size / HUGE_PAGE);
        thread::run_on_several(threads, &|| {
            loop {
                let start = next.fetch_add(HUGE_PAGE, Relaxed);
                if start >= end {
                    return;
                }
                if start + HUGE_PAGE <= end {
                    // The kernel collapses only a range that has a page.
                    touch(start);
                    advise(start, HUGE_PAGE, MADV_COLLAPSE);
                }
                (start..end.min(start + HUGE_PAGE)).step_by(page_size()).for_each(touch);
            }
        });
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is initialized, and this layer gives the address of its own pages to nobody.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and its users are gone.
        unsafe { libc::munmap(self.mapping as *mut _, self.mapped) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::process::status_of_child;

    #[test]
    fn a_child_writes_to_shared_pages_but_not_to_private_ones() {
        for size in [1, HUGE_PAGE, 5 * HUGE_PAGE + 1] {
            let (mut shared, mut private) = (Pages::map_shared(size).unwrap(), Pages::map(size).unwrap());
            assert!(size < HUGE_PAGE || shared.address() % HUGE_PAGE == 0);
            assert!(shared.bytes().iter().all(|byte| *byte == 0));
            status_of_child(|| {
                shared.bytes().fill(7);
                private.bytes().fill(7);
                0
            });
            assert!(shared.bytes().iter().all(|byte| *byte == 7));
            assert!(private.bytes().iter().all(|byte| *byte == 0));
        }
    }

    #[test]
    fn a_child_lacks_hidden_pages() {
        // SAFETY: only asks whether the page is mapped.
        let is_mapped = |pages: &Pages| unsafe { libc::msync(pages.address() as _, 1, libc::MS_ASYNC) } == 0;
        let (plain, hidden) = (Pages::map(1).unwrap(), Pages::map(1).unwrap().hidden_from_children());
        assert_eq!(status_of_child(|| (is_mapped(&plain) && !is_mapped(&hidden)).into()), 1);
    }
}
