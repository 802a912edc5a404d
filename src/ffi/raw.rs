//! The frameworks' own objects.

use super::arguments::{Out, bytes_at, check_flags, check_reserved, reference};
use super::constants::*;
use super::guard;
use super::handles::*;
use super::mem::{flags_of, space_of};
use crate::backend::Backend;
use crate::error::Result;
use crate::framework::{Framework, Place};
use crate::memory::{Access, Allocation, Use};
use crate::registry::Handle;
use crate::stream::Stream;
use crate::sys::process::Entrusted;
use crate::tensor::{Backing, MemoryNode, Operand};
use crate::transfer::check_stream;
use std::ffi::c_void;
use std::sync::Arc;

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
        let at_once = MEMS.lock(Handle(mem.id))?.value().try_as_native(access);
        out.set(at_once.map_or_else(|| host_address(mem, access), Ok)? as _)
    })
}

#[inline(never)]
fn host_address(mem: co_mem, access: Access) -> Result<usize> {
    let operand = mem.operand()?;
    operand.peek(|view| {
        let device = view.allocation.engine().device;
        ensure!(view.place().host().is_some(), WrongBackend, "the memory is on {device}, not on the host");
        view.all(access).map(drop)
    })?;
    let view = operand.hold(true);
    view.all(access)?.wait().map(|()| if view.size == 0 { 0 } else { view.place().address() })
}

#[inline(never)]
fn lend(framework: Framework, mem: co_mem, access: Access, stream: co_stream) -> Result<usize> {
    let (handle, stream, operand) = (Handle(mem.id), stream.or_blocking()?, mem.operand()?);
    operand.peek(|view| {
        let device = view.allocation.engine().device;
        ensure!(
            device.framework == framework,
            WrongBackend,
            "the memory is on {device}, not on {}",
            framework.name()
        );
        check_stream(stream.get(), &[view.all(access)?])
    })?;
    let view = operand.hold(true);
    let used = view.all(access)?;
    let raw = used
        .expose(handle)
        .and_then(|raw| used.begin_raw_use(handle, stream.get().map(Stream::timeline)).map(|()| raw));
    // Last, so that a `co_free` that races with this call cannot leave the use open.
    let noted = MEMS.lock(handle).map(|mut entry| entry.value().operand(handle).is_in_raw_use = true);
    noted.inspect_err(|_| view.allocation.end_raw_use(handle, used.range.clone())).and(raw)
}

/// Gives the device pointer of CUDA or pinned memory, valid until `co_free`; null for size 0.
///
/// Earlier work is ordered before the caller's use: on `stream`, or for `CO_BLOCKING` by waiting.
/// What the caller then queues with it on that stream (for `CO_BLOCKING`, the legacy default stream)
/// comes before later library calls. After queueing library work on the memory on another stream,
/// ask again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_as_cuda(
    mem: co_mem,
    access: co_access,
    stream: co_stream,
    device_pointer: *mut *mut c_void,
) -> co_status {
    guard(|| {
        let (out, access) = (Out::new(device_pointer, "device_pointer")?, ACCESSES.decode(access)?);
        let mut entry = MEMS.lock(Handle(mem.id))?;
        let (slot, shard) = entry.parts();
        let at_once = STREAMS
            .peek(Handle(stream.id), shard)
            .and_then(|held| slot.try_as_cuda(access, held.stream.timeline(), shard));
        drop(entry);
        out.set(at_once.map_or_else(|| lend(Framework::Cuda, mem, access, stream), Ok)? as _)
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
    guard(|| {
        Out::new(cl_mem, "cl_mem")?.set(lend(Framework::OpenCl, mem, ACCESSES.decode(access)?, stream)? as _)
    })
}

unsafe extern "C" fn release_exported(owner: *mut c_void) {
    // SAFETY: the holder calls this once, with what `co_mem_into_raw` gave it.
    unsafe { Entrusted::<Operand>::give_back(owner.cast()) }
}

/// The allocation, if `holders` references to it are all that there are.
fn sole_allocation(operand: &Operand, holders: usize) -> Result<&Arc<Allocation>> {
    let Backing::Allocation(allocation) = &operand.backing else {
        return Err(error!(Busy, "the memory is a tensor's loan"));
    };
    ensure!(!operand.is_view, Busy, "the memory is a view");
    let others = Arc::strong_count(allocation).saturating_sub(holders);
    ensure!(others == 0, Busy, "{others} views or calls in progress still use the memory");
    Ok(allocation)
}

/// Waits for the memory's work and hands it over; the handle becomes stale. A view, memory with
/// views, and a loan are `CO_ERR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_into_raw(mem: co_mem, out: *mut co_raw) -> co_status {
    guard(|| {
        let (handle, operand, out) = (Handle(mem.id), mem.operand()?, Out::new(out, "out")?);
        let allocation = sole_allocation(&operand, 2)?;
        Use { allocation, range: 0..allocation.size, access: Access::ReadWrite }.wait()?;
        let mut entry = MEMS.lock(handle)?;
        sole_allocation(&operand, 2)?;
        let is_in_raw_use = entry.value().operand(handle).is_in_raw_use;
        let (slot, shard) = entry.remove();
        drop(shard);
        drop(slot);
        if is_in_raw_use {
            allocation.end_raw_use(handle, 0..allocation.size);
        }
        let is_host = allocation.place.host().is_some();
        out.set(co_raw {
            framework: FRAMEWORKS.encode(Some(if is_host {
                Framework::Native
            } else {
                allocation.engine().device.framework
            })),
            flags: flags_of(allocation.space, operand.is_read_only),
            data: if allocation.size == 0 { 0 } else { allocation.place.address() } as _,
            size: allocation.size,
            release: Some(release_exported),
            owner: Box::into_raw(Entrusted::new(operand.clone())).cast(),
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
/// context. `stream` is where the caller works on it, as in `co_mem_as_cuda`. Work is ordered within
/// one adoption, so adopt a range once and make views of it.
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
        let place = locate(raw, &node)?;
        node.check_stream(stream.get())?;
        let allocation = Allocation::adopt(node.pool.share(), place, raw.size, space_of(raw.flags));
        let operand =
            Operand { is_in_raw_use: true, ..Operand::of_allocation(allocation, raw.flags & READ_ONLY != 0) };
        let (view, on) = (operand.clone().hold(false), stream.get().map(Stream::timeline));
        // Ordinary host memory is no business of the device's default stream.
        let is_unqueued = on.is_none() && place.host().is_some() && raw.flags & PINNED == 0;
        let on = if on.is_some() || is_unqueued { on } else { node.engine().default_timeline()? };
        let mem = co_mem::register(operand)?;
        if on.is_some() {
            Use { allocation: &view.allocation, range: 0..raw.size, access: Access::ReadWrite }
                .note_raw_use(Handle(mem.id), on)?;
        }
        if let (Some(release), owner) = (raw.release, raw.owner as usize) {
            // SAFETY: the caller's own function, called once.
            view.allocation.set_release(Box::new(move || unsafe { release(owner as _) }));
        }
        out.set(mem)
    })
}

/// Gives the `CUstream` or `cl_command_queue`, valid until `co_stream_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_stream_as_raw(stream: co_stream, out: *mut *mut c_void) -> co_status {
    guard(|| Out::new(out, "out")?.set(STREAMS.get(Handle(stream.id))?.stream.expose()? as _))
}

/// Borrows a `CUstream` or `cl_command_queue`, which must outlive the handle. CUDA's legacy stream
/// (null or 1) is accepted. Its per-thread stream, a stream under graph capture and an out-of-order
/// queue are `CO_ERR_UNSUPPORTED`.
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
