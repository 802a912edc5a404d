//! The frameworks' own objects.

use super::arguments::{Out, bytes_at, check_flags, check_reserved, reference};
use super::constants::*;
use super::guard;
use super::handles::*;
use super::mem::{flags_of, space_of};
use crate::backend::Backend;
use crate::error::Result;
use crate::framework::{Framework, Place};
use crate::mem::{self, Adoption};
use crate::memory::{Release, View};
use crate::registry::Handle;
use crate::sys::process::Entrusted;
use crate::tensor::MemoryNode;
use std::ffi::c_void;

/// Owned memory outside the registry. Its holder calls `release(owner)`, if that is not null, once.
/// The library does so after the last use has finished, with no lock held.
#[repr(C)]
pub struct co_raw {
    /// `CO_NATIVE` for host memory, pinned or not.
    pub framework: co_framework,
    /// `CO_MEM_PINNED` and `CO_MEM_READ_ONLY`, where they hold.
    pub flags: u32,
    /// A host pointer, a device pointer or a `cl_mem`.
    pub data: *mut c_void,
    pub size: usize,
    pub release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
    pub owner: *mut c_void,
    pub reserved: [u64; 2],
}

/// Waits for earlier work on native or pinned memory, and gives its address, valid until `co_free`.
/// After queueing work on the memory, ask again. Size 0 gives null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_as_native(
    mem: co_mem,
    access: co_access,
    pointer: *mut *mut c_void,
) -> co_status {
    guard(|| {
        let (out, access) = (Out::new(pointer, "pointer")?, ACCESSES.decode(access)?);
        out.set(mem::as_native(Handle(mem.id), access)? as _)
    })
}

#[inline(never)]
fn as_device(framework: Framework, mem: co_mem, access: co_access, stream: co_stream) -> Result<usize> {
    mem::as_device(framework, Handle(mem.id), ACCESSES.decode(access)?, stream.or_blocking()?.get())
}

/// Gives the device pointer of CUDA or pinned memory, valid until `co_free`; null for size 0.
///
/// Earlier work is ordered before the caller's use: on `stream`, or for `CO_BLOCKING` by waiting.
/// What the caller then queues with it on that stream (for `CO_BLOCKING`, the legacy default stream)
/// comes before later library calls. After queueing library work on the memory on another stream,
/// ask again.
///
/// For a kernel in a graph, ask during the capture, on the capturing stream. The graph then keeps the
/// memory alive, and its replays are ordered with the library's work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_as_cuda(
    mem: co_mem,
    access: co_access,
    stream: co_stream,
    device_pointer: *mut *mut c_void,
) -> co_status {
    guard(|| {
        let out = Out::new(device_pointer, "device_pointer")?;
        let at_once = mem::try_as_cuda(Handle(mem.id), ACCESSES.decode(access)?, |shard| {
            STREAMS.peek(Handle(stream.id), shard).map(|held| held.stream.timeline())
        });
        out.set(at_once.map_or_else(|| as_device(Framework::Cuda, mem, access, stream), Ok)? as _)
    })
}

/// Like `co_mem_as_cuda`, for a `cl_mem`, which may be larger than the memory. With `CO_BLOCKING`,
/// finish your own work on it before the next library call. Pinned memory, and a view that OpenCL
/// cannot align, are `CO_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_as_opencl(
    mem: co_mem,
    access: co_access,
    stream: co_stream,
    cl_mem: *mut *mut c_void,
) -> co_status {
    guard(|| Out::new(cl_mem, "cl_mem")?.set(as_device(Framework::OpenCl, mem, access, stream)? as _))
}

unsafe extern "C" fn release_exported(owner: *mut c_void) {
    // SAFETY: the holder calls this once, with what `co_mem_into_raw` gave it.
    unsafe { Entrusted::<View>::give_back(owner.cast()) }
}

/// Waits for the memory's work and hands it over; the handle becomes stale. A view, memory with
/// views, and a loan are `CO_ERR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_into_raw(mem: co_mem, out: *mut co_raw) -> co_status {
    guard(|| {
        let out = Out::new(out, "out")?;
        let view = mem::take(Handle(mem.id))?;
        let (place, device) = (view.place(), view.allocation.engine().device);
        out.set(co_raw {
            framework: FRAMEWORKS.encode(Some(if place.host().is_some() {
                Framework::Native
            } else {
                device.framework
            })),
            flags: flags_of(view.allocation.space, view.is_read_only),
            data: if view.size == 0 { 0 } else { place.address() } as _,
            size: view.size,
            release: Some(release_exported),
            owner: Box::into_raw(Entrusted::new(view)).cast(),
            reserved: [0; 2],
        })
    })
}

fn locate(raw: &co_raw, node: &MemoryNode) -> Result<Place> {
    check_reserved(&raw.reserved, "raw")?;
    check_flags(raw.flags, PINNED | READ_ONLY)?;
    let (device, data) = (node.engine().device, bytes_at(raw.data, raw.size, "raw.data")?);
    let framework = FRAMEWORKS.decode(raw.framework)?.unwrap_or(device.framework);
    if framework == Framework::Native || raw.flags & PINNED != 0 {
        return Ok(Place::Host(data));
    }
    ensure!(
        framework == device.framework,
        WrongBackend,
        "{} memory cannot be adopted on {device}",
        framework.name()
    );
    if raw.size > 0 {
        // SAFETY: the caller vouches for its pointer or `cl_mem`.
        unsafe { node.engine().context.check_buffer(data, raw.size) }?;
    }
    Ok(Place::device(data))
}

/// Adopts memory of the caller's: host memory on any backend, or memory of the backend's own
/// context. `stream` is where the caller works on it, as in `co_mem_as_cuda`. Adoptions of the
/// same bytes are ordered against each other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_from_raw(
    backend: co_backend,
    raw: *const co_raw,
    stream: co_stream,
    out: *mut co_mem,
) -> co_status {
    guard(|| {
        let (node, raw, stream, out) =
            (backend.node()?, reference(raw, "raw")?, stream.or_blocking()?, Out::new(out, "out")?);
        let owner = raw.owner as usize;
        let adoption = Adoption {
            place: locate(raw, &node)?,
            size: raw.size,
            space: space_of(raw.flags),
            is_read_only: raw.flags & READ_ONLY != 0,
            release: raw.release.map(|release| {
                // SAFETY: the caller's own function, called once.
                Box::new(move || crate::sys::foreign::call_program(|| unsafe { release(owner as _) }))
                    as Release
            }),
        };
        // SAFETY: the caller vouches for its memory until it is released.
        out.set(co_mem { id: unsafe { mem::adopt(&node, adoption, stream.get()) }?.0 })
    })
}

/// Gives the `CUstream` or `cl_command_queue`, valid until `co_stream_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_stream_as_raw(stream: co_stream, out: *mut *mut c_void) -> co_status {
    guard(|| Out::new(out, "out")?.set(STREAMS.get(Handle(stream.id))?.stream.expose()? as _))
}

/// Borrows a `CUstream` or `cl_command_queue`, which must outlive the handle. CUDA's legacy stream
/// (null or 1) is accepted. Its per-thread stream and an out-of-order queue are
/// `CO_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_stream_from_raw(
    backend: co_backend,
    raw: *mut c_void,
    out: *mut co_stream,
) -> co_status {
    guard(|| {
        let (node, out) = (backend.node()?, Out::new(out, "out")?);
        // SAFETY: the caller vouches for its stream.
        let queue = unsafe { node.engine().context.borrow_queue(raw as usize) }?;
        out.set(co_stream::open(node, Some(queue))?)
    })
}

/// Gives the `CUcontext` or `cl_context` of the backend's first device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_as_raw(backend: co_backend, out: *mut *mut c_void) -> co_status {
    guard(|| {
        let (node, out) = (backend.node()?, Out::new(out, "out")?);
        ensure!(
            node.engine().device.framework != Framework::Native,
            Unsupported,
            "a native backend has no raw context"
        );
        out.set(node.engine().context.raw() as _)
    })
}

/// Borrows a `CUcontext` or `cl_context`, which must outlive the backend and all that is made from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_from_raw(
    framework: co_framework,
    context: *mut c_void,
    out: *mut co_backend,
) -> co_status {
    guard(|| {
        let out = Out::new(out, "out")?;
        let framework = FRAMEWORKS
            .decode(framework)?
            .ok_or_else(|| error!(InvalidArgument, "CO_AUTO does not say whose context it is"))?;
        ensure!(!context.is_null() || framework == Framework::Native, InvalidArgument, "context is null");
        // SAFETY: the caller vouches for its context.
        out.set(co_backend::register(unsafe { Backend::from_raw(framework, context as usize) }?)?)
    })
}
