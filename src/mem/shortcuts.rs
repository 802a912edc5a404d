//! The calls that take tens of nanoseconds, each under one shard. A shortcut serves only memory with
//! nothing to wait for or to zero; it gives None for the rest, which then takes the general way.

use super::{Backing, MEMS, Operand, Slot};
use crate::error::Result;
use crate::framework::Framework;
use crate::memory::{Access, Pool, Request};
use crate::registry::Handle;
use crate::shard::{Shard, my_index};
use crate::stream::{Point, Timeline};
use crate::tensor::{MemoryNode, Tensor};
use crate::transfer::Direction;
use crate::{sync, trace};

/// Larger copies gain nothing from a shortcut, and may be shared among threads.
const LARGEST_COPY: usize = 256 << 10;

#[inline(always)]
pub fn allocate_in(shard: &mut Shard, node: &MemoryNode, request: Request) -> Option<Handle> {
    let mut vacancy = MEMS.vacancy(shard).ok()?;
    let block = node.pool.allocate_in(vacancy.shard(), request)?;
    Some(vacancy.fill(Slot::Bare(block)))
}

/// `find` looks the tensor up under the same shard.
#[inline(always)]
pub fn lend_again_in(
    shard: &mut Shard,
    find: impl FnOnce(&Shard) -> Option<&Tensor>,
    node: &MemoryNode,
    access: Access,
) -> Option<Handle> {
    let mut vacancy = MEMS.vacancy(shard).ok()?;
    let loan = find(vacancy.shard())?.try_acquire_again(node, access)?;
    Some(vacancy.fill(Slot::Shared(Operand::of_loan(loan))))
}

/// The address and pool of host memory whose `range`, if it has one, is ready for `access`.
#[inline(always)]
fn host_at_rest(slot: &mut Slot, range: Option<(usize, usize)>, access: Access) -> Option<(usize, &Pool)> {
    let held = match slot {
        Slot::Bare(block) => block.size,
        Slot::Shared(operand) => operand.size,
    };
    let (offset, size) = range.unwrap_or((0, held));
    if size == 0 || offset > held.checked_sub(size)? {
        return None;
    }
    match slot {
        Slot::Bare(block) => {
            let host = block.place().host().filter(|_| block.pending.is_none())?;
            if block.needs_zeroing {
                (access == Access::Discard && size == held).then(|| block.needs_zeroing = false)?;
            }
            Some((host + offset, block.pool()))
        }
        Slot::Shared(Operand {
            backing: Backing::Allocation(allocation),
            offset: start,
            is_read_only,
            ..
        }) => {
            let host = allocation.place.host().filter(|_| !(*is_read_only && access.writes()))?;
            allocation.is_at_rest().then(|| (host + *start + offset, allocation.pool()))
        }
        Slot::Shared(_) => None,
    }
}

#[inline(always)]
pub(super) fn try_as_native(slot: &mut Slot, access: Access) -> Option<usize> {
    host_at_rest(slot, None, access).map(|(host, _)| host)
}

/// For a write, since what is read must have been written, which shares the block. `find` looks the
/// stream up under the same shard.
#[inline(always)]
pub fn try_as_cuda(
    handle: Handle,
    access: Access,
    find: impl FnOnce(&Shard) -> Option<&Timeline>,
) -> Option<usize> {
    let mut entry = MEMS.lock(handle).ok()?;
    let (Slot::Bare(block), shard) = entry.parts() else { return None };
    let (on, engine, place, pending) = (find(shard)?, &block.pool().engine, block.place(), block.pending);
    let is_plain =
        engine.device.framework == Framework::Cuda && on.is_on(&engine.context) && place.host().is_none();
    let is_ordered = pending.timeline == on.handle() || pending.is_none() || pending.ended(shard).is_none();
    let is_ready = access == Access::Discard || (access == Access::ReadWrite && !block.needs_zeroing);
    // The one driver call under a spin lock. It takes 17 ns, and no other call can hold it up.
    if !(is_plain && is_ordered && is_ready && block.size > 0) || on.queue().is_capturing() {
        return None;
    }
    (block.pending, block.needs_zeroing) = (Point::open(on.handle()), false);
    Some(place.address())
}

/// Makes a small blocking copy between host memory and the caller's. For any other, gives the operand.
///
/// # Safety
/// `outer` is null, or valid for `size` bytes.
#[inline(always)]
pub unsafe fn copy_with_caller(
    direction: Direction,
    handle: Handle,
    offset: usize,
    outer: usize,
    size: usize,
) -> Result<Option<Operand>> {
    let mut entry = MEMS.lock_on(handle, my_index())?;
    let in_use = if size <= LARGEST_COPY && outer != 0 { entry.keep_in_use() } else { None };
    let (slot, shard) = entry.parts();
    let at_rest = in_use.as_ref().and_then(|_| host_at_rest(slot, Some((offset, size)), direction.access()));
    let Some((host, pool)) = at_rest else {
        drop(in_use);
        return Ok(Some(slot.operand(handle).clone()));
    };
    let ((dst, src), (bytes_in, bytes_out)) = (direction.arrange(host, outer), direction.arrange(size, 0));
    pool.count_traffic(shard, bytes_in, bytes_out);
    drop(entry);

    sync::assert_may_block();
    let _span =
        trace::span("transfer", size, || direction.arrange("host to native", "native to host").0.into());
    // SAFETY: the range was checked, `in_use` keeps the memory alive, and the caller vouches for its own.
    unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, size) };
    Ok(None)
}
