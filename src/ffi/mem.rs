//! Memory.

use super::arguments::{Out, check_flags, utf8};
use super::constants::*;
use super::guard;
use super::handles::*;
use crate::error::Result;
use crate::framework::Space;
use crate::mem;
use crate::memory::Request;
use crate::registry::Handle;
use std::ffi::c_char;

#[repr(C)]
pub struct co_mem_info {
    pub device: co_device,
    pub framework: co_framework,
    /// `CO_MEM_PINNED` and `CO_MEM_READ_ONLY`, where they hold.
    pub flags: u32,
    pub size: usize,
    pub reserved: [u64; 8],
}

pub(super) fn flags_of(space: Space, is_read_only: bool) -> u32 {
    (if space == Space::Pinned { PINNED } else { 0 }) | if is_read_only { READ_ONLY } else { 0 }
}

pub(super) fn space_of(flags: u32) -> Space {
    if flags & PINNED != 0 { Space::Pinned } else { Space::Device }
}

#[inline(never)]
fn allocate_anyhow(backend: co_backend, request: Request) -> Result<Handle> {
    mem::register_block(backend.node()?.allocate(request)?)
}

/// Allocates memory that reads as zeros. If the backend is full, tensors are evicted to make room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_alloc(backend: co_backend, size: usize, out: *mut co_mem) -> co_status {
    allocate(backend, size, 0, out)
}

/// Like `co_alloc`, with `CO_MEM_PINNED` or `CO_MEM_UNINITIALIZED` in `flags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_alloc_with(
    backend: co_backend,
    size: usize,
    flags: u32,
    out: *mut co_mem,
) -> co_status {
    allocate(backend, size, flags, out)
}

#[inline(never)]
fn allocate(backend: co_backend, size: usize, flags: u32, out: *mut co_mem) -> co_status {
    guard(|| {
        let out = Out::new(out, "out")?;
        check_flags(flags, PINNED | UNINITIALIZED)?;
        let request = Request {
            size,
            space: space_of(flags),
            is_zeroed: flags & UNINITIALIZED == 0,
            is_movable: false,
        };
        let at_once = BACKENDS.with(Handle(backend.id), |backend, shard| {
            mem::allocate_in(shard, backend.started_node()?, request)
        });
        out.set(co_mem { id: at_once.flatten().map_or_else(|| allocate_anyhow(backend, request), Ok)?.0 })
    })
}

/// Frees memory or a view, or ends a loan. Work that uses it runs on; this waits only where bytes go
/// back to the caller, as adopted memory or a loan of an import does. If they did not arrive,
/// it says so, and the handle is freed all the same.
#[unsafe(no_mangle)]
pub extern "C" fn co_free(mem: co_mem) -> co_status {
    guard(|| free(mem.id, mem::free))
}

/// A handle for a range of `mem`, which keeps it alive. Free it with `co_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_view(mem: co_mem, offset: usize, size: usize, out: *mut co_mem) -> co_status {
    guard(|| Out::new(out, "out")?.set(co_mem { id: mem::view(Handle(mem.id), offset, size)?.0 }))
}

/// Describes memory, a view or a loan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_get_info(mem: co_mem, out: *mut co_mem_info) -> co_status {
    guard(|| {
        let mem::Description { device, space, size, is_read_only } = mem::describe(Handle(mem.id))?;
        Out::new(out, "out")?.set(co_mem_info {
            device: co_device::of(device),
            framework: FRAMEWORKS.encode(Some(device.framework)),
            flags: flags_of(space, is_read_only),
            size,
            reserved: [0; 8],
        })
    })
}

/// Names the allocation, or a loan's tensor, in reports and lists of leaks. The label is UTF-8 of at
/// most `CO_MAX_LABEL` bytes; null removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_mem_set_label(mem: co_mem, label: *const c_char) -> co_status {
    guard(|| {
        let (operand, label, most) =
            (mem.operand()?, utf8(label, "the label")?, co_limit::CO_MAX_LABEL as usize);
        let size = label.map_or(0, str::len);
        ensure!(size <= most, InvalidArgument, "the label has {size} bytes, more than {most}");
        operand.set_label(label.map(Box::from));
        Ok(())
    })
}
