//! Strided copies, as OpenCL's rectangular ones.

use super::api::{Api, check, in_turn};
use crate::error::Result;
use crate::framework::{Layout, Place, unsupported};
use opencl_sys::*;
use std::ptr::{null, null_mut};

/// NVIDIA's driver silently cuts each number of a rectangle to 32 bits.
const LARGEST: usize = u32::MAX as usize;

/// One side of a copy.
struct Rectangle {
    memory: *mut std::ffi::c_void,
    origin: [usize; 3],
    pitch: [usize; 2],
}

impl Rectangle {
    fn of(layout: &Layout) -> Option<Self> {
        let row = layout.pitch[0];
        let pitch = [row, if layout.extent[2] > 1 { layout.pitch[1] } else { 0 }];
        let (memory, origin) = match layout.place {
            Place::Host(address) => (address, [0; 3]),
            Place::Device { buffer, offset: offset @ ..=LARGEST } => (buffer, [offset, 0, 0]),
            Place::Device { buffer, offset } => (buffer, [offset % row, offset / row, 0]),
        };
        let fits = origin.iter().chain(&pitch).chain(&layout.extent).all(|number| *number <= LARGEST);
        fits.then_some(Self { memory: memory as _, origin, pitch })
    }
}

/// Whether one rectangle can hold all of its slices.
fn is_one_rectangle(layout: &Layout) -> bool {
    let [row, slice] = layout.pitch;
    let is_near = !matches!(layout.place, Place::Device { offset, .. } if offset > LARGEST);
    is_near && slice <= LARGEST && slice.is_multiple_of(row) && slice / row >= layout.extent[1]
}

/// # Safety
/// As for `Queue::copy_strided`.
pub unsafe fn copy(api: &Api, queue: cl_command_queue, dst: &Layout, src: &Layout) -> Result {
    let buffer = |side: &Layout| match side.place {
        Place::Device { buffer, .. } => Some(buffer),
        Place::Host(_) => None,
    };
    if dst.pitch[0].min(src.pitch[0]) < dst.extent[0]
        || (buffer(dst) == buffer(src) && dst.pitch != src.pitch)
    {
        return unsupported("copy with such pitches");
    }
    // SAFETY: the caller's promise is the same, and covers each slice.
    unsafe {
        if is_one_rectangle(dst) && is_one_rectangle(src) {
            return enqueue(api, queue, dst, src);
        }
        dst.slices().zip(src.slices()).try_for_each(|(to, from)| enqueue(api, queue, &to, &from))
    }
}

/// # Safety
/// As for `Queue::copy_strided`.
unsafe fn enqueue(api: &Api, queue: cl_command_queue, dst: &Layout, src: &Layout) -> Result {
    let extent = dst.extent.as_ptr();
    let (Some(to), Some(from)) = (Rectangle::of(dst), Rectangle::of(src)) else {
        return unsupported("copy of such a box");
    };
    let (to_at, from_at) = (to.origin.as_ptr(), from.origin.as_ptr());
    let ([to_row, to_slice], [from_row, from_slice]) = (to.pitch, from.pitch);
    // SAFETY: the caller vouches for both boxes.
    let code = in_turn(|| unsafe {
        match (dst.place, src.place) {
            (_, Place::Host(_)) => (api.clEnqueueWriteBufferRect)(
                queue,
                to.memory,
                CL_FALSE,
                to_at,
                from_at,
                extent,
                to_row,
                to_slice,
                from_row,
                from_slice,
                from.memory,
                0,
                null(),
                null_mut(),
            ),
            (Place::Host(_), _) => (api.clEnqueueReadBufferRect)(
                queue,
                from.memory,
                CL_FALSE,
                from_at,
                to_at,
                extent,
                from_row,
                from_slice,
                to_row,
                to_slice,
                to.memory,
                0,
                null(),
                null_mut(),
            ),
            _ => (api.clEnqueueCopyBufferRect)(
                queue,
                from.memory,
                to.memory,
                from_at,
                to_at,
                extent,
                from_row,
                from_slice,
                to_row,
                to_slice,
                0,
                null(),
                null_mut(),
            ),
        }
    });
    // Drivers differ on a box whose last row ends with the buffer while its pitch would not.
    ensure!(code != CL_INVALID_VALUE, Unsupported, "the driver refused a rectangular copy");
    check(code, "clEnqueue*BufferRect")
}
