//! Copying and filling host memory. Every function trusts its addresses and sizes.

use crate::framework::Layout;
use crate::sys::process::PerProcess;
use crate::workers::{self, Payoff};

/// More threads than this only compete for memory bandwidth.
pub const COPY_THREADS: usize = 15;
/// Below this, one thread is done before helpers would pay off.
const PARALLEL_FROM: usize = 1 << 20;
pub const SHARE: usize = 256 << 10;
/// From here on the destination would not stay in the cache anyway.
const STREAMING_FROM: usize = 16 << 20;

/// How a copy writes its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Past the cache, which saves reading the destination first.
    Streaming,
}

impl Stores {
    pub fn for_size(size: usize) -> Self {
        if size >= STREAMING_FROM { Self::Streaming } else { Self::Cached }
    }
}

/// Calls `work` for consecutive ranges that make up `size` bytes, on several threads if that pays.
#[inline]
pub fn in_shares(size: usize, share: usize, work: impl Fn(std::ops::Range<usize>) + Sync) {
    if size < PARALLEL_FROM {
        return work(0..size);
    }
    static PAYOFF: PerProcess<Payoff> = PerProcess::new();
    if PAYOFF.get().bytes_without_help(size) == size {
        return work(0..size);
    }
    PAYOFF.get().record(size, workers::for_each_share(size, share, COPY_THREADS, work), 0);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_lines(dst: *mut u8, src: *const u8, size: usize) {
    use std::arch::x86_64::*;
    const LINE: usize = 64;
    let head = dst.align_offset(LINE).min(size);
    let end = head + (size - head) / LINE * LINE;
    // SAFETY: every access is within `size` bytes, and the streamed ones are aligned by `head`.
    unsafe {
        std::ptr::copy_nonoverlapping(src, dst, head);
        for at in (head..end).step_by(LINE) {
            // The hardware's prefetcher stops at each page.
            _mm_prefetch::<_MM_HINT_T1>(src.wrapping_add(at + 4096).cast());
            let (low, high) =
                (_mm256_loadu_si256(src.add(at).cast()), _mm256_loadu_si256(src.add(at + 32).cast()));
            _mm256_stream_si256(dst.add(at).cast(), low);
            _mm256_stream_si256(dst.add(at + 32).cast(), high);
        }
        std::ptr::copy_nonoverlapping(src.add(end), dst.add(end), size - end);
    }
}

/// Makes this thread's streaming stores visible to other threads and to devices.
#[inline]
pub fn publish(stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

/// Copies on this thread. `publish` must follow.
///
/// # Safety
/// Both ranges are valid, and apart.
#[inline]
pub unsafe fn copy_here(dst: usize, src: usize, size: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming && size >= 256 && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature, and the caller vouches for the ranges.
        return unsafe { stream_lines(dst as *mut u8, src as *const u8, size) };
    }
    // SAFETY: the caller vouches for the ranges.
    unsafe { std::ptr::copy_nonoverlapping(src as *const u8, dst as *mut u8, size) }
}

/// Copies between two boxes of one extent, on this thread. `publish` must follow.
///
/// # Safety
/// Both are valid host memory, and apart.
pub unsafe fn copy_rows_here(dst: &Layout, src: &Layout, stores: Stores) {
    /// Inlined for constant widths, so that a narrow row is one load and store.
    #[inline(always)]
    unsafe fn rows(dst: &Layout, src: &Layout, width: usize, stores: Stores) {
        for (to, from) in dst.slices().zip(src.slices()) {
            let (first_to, first_from) = (to.place.address(), from.place.address());
            for row in 0..to.extent[1] {
                // SAFETY: the row lies in the boxes that the caller vouches for.
                unsafe {
                    copy_here(first_to + row * to.pitch[0], first_from + row * from.pitch[0], width, stores)
                };
            }
        }
    }
    // SAFETY: each arm passes the boxes' own width.
    unsafe {
        match dst.extent[0] {
            1 => rows(dst, src, 1, stores),
            2 => rows(dst, src, 2, stores),
            4 => rows(dst, src, 4, stores),
            8 => rows(dst, src, 8, stores),
            16 => rows(dst, src, 16, stores),
            32 => rows(dst, src, 32, stores),
            width => rows(dst, src, width, stores),
        }
    }
}

/// # Safety
/// Both are valid host memory of one extent, and apart unless they are linear.
#[inline]
pub unsafe fn copy(dst: &Layout, src: &Layout) {
    let size = dst.size();
    if dst.is_linear() && (size < PARALLEL_FROM || dst.place.overlaps(size, src.place, size)) {
        // SAFETY: the caller vouches for the ranges, and this copy allows overlap.
        return unsafe {
            std::ptr::copy(src.place.address() as *const u8, dst.place.address() as *mut u8, size)
        };
    }
    let stores = Stores::for_size(size);
    in_shares(size, SHARE, |share| {
        for ((_, to), (_, from)) in dst.parts(share.clone()).zip(src.parts(share)) {
            // SAFETY: parts of the caller's boxes; no two shares write the same byte.
            unsafe { copy_rows_here(&to, &from, stores) };
        }
        publish(stores);
    });
}

/// # Safety
/// The range is valid, apart from the pattern, and a multiple of its size.
pub unsafe fn fill(dst: usize, size: usize, pattern: &[u8]) {
    /// Copying from the start of the range stays in the cache up to here.
    const LARGEST_STEP: usize = 16 << 10;
    in_shares(size, SHARE.next_multiple_of(pattern.len()), |share| {
        let start = (dst + share.start) as *mut u8;
        // SAFETY: all within the share, which starts at a multiple of the pattern and holds one.
        unsafe {
            if let [byte] = pattern {
                return start.write_bytes(*byte, share.len());
            }
            start.copy_from_nonoverlapping(pattern.as_ptr(), pattern.len());
            let (mut filled, mut step) = (pattern.len(), pattern.len());
            while filled < share.len() {
                start.add(filled).copy_from_nonoverlapping(start, step.min(share.len() - filled));
                filled += step;
                if step < LARGEST_STEP {
                    step = filled;
                }
            }
        }
    });
}
