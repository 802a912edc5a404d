//! Memory that crosses between the registry and the caller as a raw pointer.

use super::{MEMS, Operand, operand, register, remove, shortcuts};
use crate::error::Result;
use crate::framework::{Framework, Place, Space};
use crate::memory::{Access, Allocation, Release, Use, View};
use crate::registry::Handle;
use crate::stream::Stream;
use crate::tensor::{MemoryNode, with_room};
use crate::transfer::check_stream;
use std::sync::Arc;

/// Waits for earlier work on host memory, and gives its address.
#[inline(always)]
pub fn as_native(handle: Handle, access: Access) -> Result<usize> {
    let at_once = shortcuts::try_as_native(MEMS.lock(handle)?.value(), access);
    at_once.map_or_else(|| wait_for_address(handle, access), Ok)
}

#[inline(never)]
fn wait_for_address(handle: Handle, access: Access) -> Result<usize> {
    let operand = operand(handle)?;
    // Checked first, since a refused call must not fix a loan in place.
    let (device, is_host) =
        operand.peek(|allocation| (allocation.engine().device, allocation.place.host().is_some()));
    ensure!(is_host, WrongBackend, "the memory is on {device}, not on the host");
    View::check_access(operand.is_read_only, operand.size, access)?;
    let view = operand.hold(true)?;
    with_room(|| [view.allocation.engine()], || view.all(access)?.order_for_caller(None))?;
    Ok(if view.size == 0 { 0 } else { view.place().address() })
}

/// Gives `framework`'s pointer or buffer, and orders the caller's use of it on `stream`.
#[inline(never)]
pub fn as_device(
    framework: Framework,
    handle: Handle,
    access: Access,
    stream: Option<&Stream>,
) -> Result<usize> {
    let operand = operand(handle)?;
    // Checked first, since a refused call must not fix a loan in place.
    let allocation = operand.peek(Arc::clone);
    let device = allocation.engine().device;
    ensure!(
        device.framework == framework,
        WrongBackend,
        "the memory is on {device}, not on {}",
        framework.name()
    );
    View::check_access(operand.is_read_only, operand.size, access)?;
    check_stream(stream, &[Use { allocation: &allocation, range: 0..0, access }])?;
    drop(allocation);

    let view = operand.hold(true)?;
    let used = view.all(access)?;
    let raw = with_room(
        || [view.allocation.engine()],
        || used.expose(handle).and_then(|raw| used.begin_raw_use(handle, stream).map(|()| raw)),
    );
    // Last, so that a `co_free` that races with this call cannot leave the use open.
    let noted = MEMS.lock(handle).map(|mut entry| entry.value().operand(handle).is_in_raw_use = true);
    noted.inspect_err(|_| drop(used.end_raw_use(handle))).and(raw)
}

pub(super) fn end_raw_use(operand: &Operand, handle: Handle) -> Result {
    operand.clone().hold(false)?.all(Access::Read)?.end_raw_use(handle)
}

/// Waits for the memory's work, and takes it out of the registry.
pub fn take(handle: Handle) -> Result<View> {
    let operand = operand(handle)?;
    let allocation = operand.allocation().ok_or_else(|| error!(Busy, "the memory is a tensor's loan"))?;
    ensure!(!operand.is_view, Busy, "the memory is a view");
    let views = allocation.count_views(0);
    ensure!(views == 0, Busy, "{views} views still use the memory");
    Use { allocation, range: 0..allocation.size, access: Access::ReadWrite }.order_for_caller(None)?;
    remove(MEMS.lock_to_remove(handle)?, handle)?;
    Ok(View {
        allocation: allocation.clone(),
        offset: 0,
        size: operand.size,
        is_read_only: operand.is_read_only,
    })
}

/// The caller's memory, and how to give it back.
pub struct Adoption {
    pub place: Place,
    pub size: usize,
    pub space: Space,
    pub is_read_only: bool,
    pub release: Option<Release>,
}

/// `stream` is where the caller works on the memory. Unless this succeeds, nothing is released.
///
/// # Safety
/// The memory is valid, on the host or in the node's context, until it is released.
pub unsafe fn adopt(node: &MemoryNode, adoption: Adoption, stream: Option<&Stream>) -> Result<Handle> {
    let Adoption { place, size, space, is_read_only, release } = adoption;
    node.check_stream(stream)?;
    Stream::check_not_capturing(stream, "adopt memory")?;
    // Ordinary host memory is no business of the device's default stream.
    let is_ordinary = place.host().is_some() && space != Space::Pinned;
    let on = if is_ordinary { stream.map(Stream::timeline) } else { node.engine().timeline_for(stream)? };
    // SAFETY: the caller's promise is the same.
    let allocation = unsafe { Allocation::adopt(node.pool.share(), place, size, space) }?;
    let handle = register(Operand {
        is_in_raw_use: true,
        ..Operand::of_allocation(allocation.clone(), is_read_only)
    })?;
    Use { allocation: &allocation, range: 0..size, access: Access::ReadWrite }.note_raw_use(handle, on);
    release.into_iter().for_each(|release| allocation.set_release(release));
    Ok(handle)
}
