//! Transfers.

use super::arguments::{bytes_at, list, reference};
use super::constants::co_status;
use super::guard;
use super::handles::*;
use crate::error::{Error, Result, try_with_capacity};
use crate::mem;
use crate::memory::{Access, View};
use crate::registry::Handle;
use crate::tensor::with_room;
use crate::transfer::{self, Direction, Region, Transfer};
use std::ffi::{c_int, c_void};

/// One piece of a batch: `size` bytes at `offset` of `mem`, and at `host`.
#[repr(C)]
pub struct co_segment {
    pub mem: co_mem,
    pub offset: usize,
    pub host: *mut c_void,
    pub size: usize,
}

/// A box of bytes on each side of a copy. The destination's rows must not overlap one another.
#[repr(C)]
pub struct co_region {
    /// Bytes in a row, rows in a slice, and slices. A 0 makes the region empty.
    pub extent: [usize; 3],
    pub dst_offset: usize,
    /// The bytes from one row to the next, and from one slice to the next; 0 for dense.
    pub dst_pitch: [usize; 2],
    pub src_offset: usize,
    pub src_pitch: [usize; 2],
}

impl co_region {
    /// The destination's and the source's.
    fn sides(&self) -> (Region, Region) {
        let side =
            |offset, pitch, is_destination| Region { extent: self.extent, offset, pitch, is_destination };
        (side(self.dst_offset, self.dst_pitch, true), side(self.src_offset, self.src_pitch, false))
    }
}

/// Runs a transfer on `views`, with room made for what it needs on a full device.
#[inline(always)]
fn run<const N: usize>(views: [&View; N], transfer: impl FnMut() -> Result) -> Result {
    with_room(|| views.map(|view| view.allocation.engine()), transfer)
}

#[inline(always)]
fn sync(
    direction: Direction,
    mem: co_mem,
    offset: usize,
    host: *const c_void,
    size: usize,
    stream: co_stream,
) -> Result {
    let operand = if stream.id == 0 {
        // SAFETY: the caller vouches for its memory.
        unsafe { mem::copy_with_caller(direction, Handle(mem.id), offset, host as usize, size) }?
    } else {
        Some(mem.operand()?)
    };
    let Some(operand) = operand else { return Ok(()) };
    let (view, stream) = (operand.hold(false)?, stream.or_blocking()?);
    run([&view], || {
        let used = view.part(offset, size, direction.access())?;
        let host = bytes_at(host, size, direction.arrange("src", "dst").0)?;
        // SAFETY: likewise.
        unsafe { transfer::copy_with_caller(direction, used, host, stream.get()) }
    })
}

/// Copies from the caller's memory, and returns when the bytes have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_in(
    dst: co_mem,
    offset: usize,
    src: *const c_void,
    size: usize,
) -> co_status {
    guard(|| sync(Direction::In, dst, offset, src, size, co_stream { id: 0 }))
}

/// Copies to the caller's memory, and returns when the bytes have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_out(src: co_mem, offset: usize, dst: *mut c_void, size: usize) -> co_status {
    guard(|| sync(Direction::Out, src, offset, dst, size, co_stream { id: 0 }))
}

/// Like `co_sync_in`, but returns as soon as `src` may be reused. For no copy at all, and for
/// downloads in the background, use `co_copy` with pinned memory or with `co_mem_from_raw` of your
/// own buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_in_async(
    dst: co_mem,
    offset: usize,
    src: *const c_void,
    size: usize,
    stream: co_stream,
) -> co_status {
    guard(|| sync(Direction::In, dst, offset, src, size, stream))
}

fn sync_batch(direction: Direction, segments: *const co_segment, count: usize) -> Result {
    let segments = list(segments, count, "segments")?;
    let runs = || segments.chunk_by(|a, b| a.mem.id == b.mem.id);
    let (mut views, mut uses) = (try_with_capacity(runs().count())?, try_with_capacity(count)?);
    let at = |index: usize| move |error: Error| error.during(format_args!("segment {index}"));
    let mut index = 0;
    for run in runs() {
        views.push(run[0].mem.hold().map_err(at(index))?);
        index += run.len();
    }
    for (view, run) in views.iter().zip(runs()) {
        for segment in run {
            let used = view.part(segment.offset, segment.size, direction.access());
            let checked = used.and_then(|used| bytes_at(segment.host, segment.size, "host").map(|_| used));
            uses.push(checked.map_err(at(uses.len()))?);
        }
    }
    let hosts = || segments.iter().map(|segment| segment.host as usize);
    // SAFETY: the caller vouches for its memory.
    let copy = || unsafe { transfer::copy_batch(direction, &uses, hosts()) };
    with_room(|| views.iter().map(|view| view.allocation.engine()), copy)
}

/// Many `co_sync_in` calls as one, on any backends. Where destinations overlap, the later segment
/// wins. One segment's source must not be another's destination.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_in_batch(segments: *const co_segment, count: usize) -> co_status {
    guard(|| sync_batch(Direction::In, segments, count))
}

/// Many `co_sync_out` calls as one, under the rules of `co_sync_in_batch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_out_batch(segments: *const co_segment, count: usize) -> co_status {
    guard(|| sync_batch(Direction::Out, segments, count))
}

fn sync_strided(direction: Direction, mem: co_mem, host: *const c_void, region: *const co_region) -> Result {
    let (view, (dst, src)) = (mem.hold()?, reference(region, "region")?.sides());
    let (inner, outer) = direction.arrange(dst, src);
    run([&view], || {
        // SAFETY: the caller vouches for its memory.
        let (dst, src) =
            direction.arrange(inner.in_memory(&view)?, unsafe { outer.in_callers(host as usize) }?);
        Transfer::new(dst, src).start(None)
    })
}

/// `co_sync_in` for a box. `src_offset` counts from `src`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_in_strided(
    dst: co_mem,
    src: *const c_void,
    region: *const co_region,
) -> co_status {
    guard(|| sync_strided(Direction::In, dst, src, region))
}

/// `co_sync_out` for a box. `dst_offset` counts from `dst`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_sync_out_strided(
    src: co_mem,
    dst: *mut c_void,
    region: *const co_region,
) -> co_status {
    guard(|| sync_strided(Direction::Out, src, dst, region))
}

fn sync_file(
    direction: Direction,
    mem: co_mem,
    offset: usize,
    fd: c_int,
    file_offset: u64,
    size: usize,
) -> Result {
    let view = mem.hold()?;
    run([&view], || {
        transfer::copy_file(direction, view.part(offset, size, direction.access())?, fd, file_offset)
    })
}

/// Reads exactly `size` bytes of a file, and leaves the descriptor's own offset alone. A short file
/// or a pipe is `CO_ERR_IO`. After a read that failed midway, the range holds old and new bytes.
#[unsafe(no_mangle)]
pub extern "C" fn co_sync_in_file(
    dst: co_mem,
    offset: usize,
    fd: c_int,
    file_offset: u64,
    size: usize,
) -> co_status {
    guard(|| sync_file(Direction::In, dst, offset, fd, file_offset, size))
}

/// Writes exactly `size` bytes to a file, and leaves the descriptor's own offset alone. A full disk,
/// a pipe or append mode is `CO_ERR_IO`.
#[unsafe(no_mangle)]
pub extern "C" fn co_sync_out_file(
    src: co_mem,
    offset: usize,
    fd: c_int,
    file_offset: u64,
    size: usize,
) -> co_status {
    guard(|| sync_file(Direction::Out, src, offset, fd, file_offset, size))
}

/// Copies between any two backends. Overlapping ranges behave as in `memmove`.
#[unsafe(no_mangle)]
pub extern "C" fn co_copy(
    dst: co_mem,
    dst_offset: usize,
    src: co_mem,
    src_offset: usize,
    size: usize,
    stream: co_stream,
) -> co_status {
    guard(|| {
        let (dst, src, stream) = (dst.hold()?, src.hold()?, stream.or_blocking()?);
        run([&dst, &src], || {
            let (dst, src) =
                (dst.part(dst_offset, size, Access::Discard)?, src.part(src_offset, size, Access::Read)?);
            transfer::copy_linear(dst, src, stream.get())
        })
    })
}

/// `co_copy` for a box, as if all of the source were read first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_copy_strided(
    dst: co_mem,
    src: co_mem,
    region: *const co_region,
    stream: co_stream,
) -> co_status {
    guard(|| {
        let (dst, src, stream) = (dst.hold()?, src.hold()?, stream.or_blocking()?);
        let (to, from) = reference(region, "region")?.sides();
        run([&dst, &src], || Transfer::new(to.in_memory(&dst)?, from.in_memory(&src)?).start(stream.get()))
    })
}

/// Repeats a pattern of any size over a range, whose size is a multiple of the pattern's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_fill(
    dst: co_mem,
    offset: usize,
    size: usize,
    pattern: *const c_void,
    pattern_size: usize,
    stream: co_stream,
) -> co_status {
    guard(|| {
        let (dst, stream) = (dst.hold()?, stream.or_blocking()?);
        let used = dst.part(offset, size, Access::Discard)?;
        let pattern = if size == 0 { &[] } else { list(pattern.cast(), pattern_size, "pattern")? };
        run([&dst], || transfer::fill(used.clone(), pattern, stream.get()))
    })
}
