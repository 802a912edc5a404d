//! The content of a memory handle's slot.
//!
//! It starts as a bare block, which can be lent out and freed under one shard lock with no heap
//! allocation. The first call that needs more turns it into a shared allocation. The `try_` methods
//! run under the slot's shard, and give None where the general way must be taken.
#![allow(unsafe_code)]

use crate::framework::Framework;
use crate::memory::{Access, Allocation, Block, Pool};
use crate::registry::{Entry, Handle};
use crate::shard::{Shard, my_index};
use crate::stream::{Point, Timeline};
use crate::tensor::{Backing, Operand};
use crate::transfer::Direction;

/// Copies up to this size take so little time that a shard may be held for them.
const COPIED_IN_PLACE: usize = 16 << 10;
/// The same for another thread's shard, which many threads may be asking for.
const COPIED_FOR_OTHERS: usize = 512;

pub enum Mem {
    Bare(Block),
    Shared(Operand),
}

impl Mem {
    /// `handle` is the slot's own.
    #[inline]
    pub fn operand(&mut self, handle: Handle) -> &mut Operand {
        if let Self::Bare(_) = self {
            self.share(handle);
        }
        let Self::Shared(operand) = self else { unreachable!("it was just shared") };
        operand
    }

    #[inline(never)]
    fn share(&mut self, handle: Handle) {
        if let Self::Bare(block) = self {
            let is_in_raw_use = block.pending.is_open();
            // SAFETY: the block is moved out and overwritten; nothing between the two can unwind.
            unsafe {
                let operand =
                    Operand::of_allocation(Allocation::from_block(std::ptr::read(block), handle), false);
                std::ptr::write(self, Self::Shared(Operand { is_in_raw_use, ..operand }));
            }
        }
    }

    /// The address of host memory that nothing is pending on, with its size and pool.
    #[inline(always)]
    fn host_at_rest(&mut self, access: Access, replaced: Option<usize>) -> Option<(usize, usize, &Pool)> {
        match self {
            Self::Bare(block) => {
                let host = block.place().host().filter(|_| block.pending.is_none())?;
                if block.needs_zeroing && replaced.is_none_or(|replaced| replaced < block.size) {
                    if block.size > COPIED_IN_PLACE {
                        return None;
                    }
                    // SAFETY: the block's own bytes, which no work uses.
                    unsafe { (host as *mut u8).write_bytes(0, block.size) };
                }
                block.needs_zeroing = false;
                Some((host, block.size, block.pool()))
            }
            Self::Shared(Operand {
                backing: Backing::Allocation(allocation),
                offset,
                size,
                is_read_only,
                ..
            }) => {
                let host = allocation.place.host().filter(|_| !(*is_read_only && access.writes()))?;
                allocation.is_at_rest().then(|| (host + *offset, *size, allocation.pool()))
            }
            Self::Shared(_) => None,
        }
    }

    #[inline(always)]
    pub fn try_as_native(&mut self, access: Access) -> Option<usize> {
        let (host, size, _) = self.host_at_rest(access, (access == Access::Discard).then_some(usize::MAX))?;
        Some(if size == 0 { 0 } else { host })
    }

    /// For a write, since what is read must have been written, which shares the block.
    #[inline(always)]
    pub fn try_as_cuda(&mut self, access: Access, on: &Timeline, held: &Shard) -> Option<usize> {
        let Self::Bare(block) = self else { return None };
        let (engine, place, pending) = (&block.pool().engine, block.place(), block.pending);
        let is_plain =
            engine.device.framework == Framework::Cuda && on.is_on(&engine.context) && place.host().is_none();
        let is_ordered =
            pending.timeline == on.handle() || pending.is_none() || pending.ended(held).is_none();
        let is_ready = access == Access::Discard || (access == Access::ReadWrite && !block.needs_zeroing);
        (is_plain && is_ordered && is_ready && block.size > 0).then(|| {
            (block.pending, block.needs_zeroing) = (Point::open(on.handle()), false);
            place.address()
        })
    }

    /// # Safety
    /// `outer` is valid for `size` bytes.
    #[inline(always)]
    pub unsafe fn try_copy(
        &mut self,
        shard: &mut Shard,
        direction: Direction,
        offset: usize,
        outer: usize,
        size: usize,
    ) -> Option<()> {
        let held = match self {
            Self::Bare(block) => block.size,
            Self::Shared(operand) => operand.size,
        };
        let most = if size <= COPIED_FOR_OTHERS || shard.index() == my_index() { COPIED_IN_PLACE } else { 0 };
        if size.wrapping_sub(1) >= most || offset > held.checked_sub(size)? || crate::trace::is_on() {
            return None;
        }
        let (host, _, pool) =
            self.host_at_rest(direction.access(), (direction == Direction::In).then_some(size))?;
        let ((dst, src), (bytes_in, bytes_out)) =
            (direction.arrange(host + offset, outer), direction.arrange(size, 0));
        // SAFETY: the range was checked, the shard keeps the handle alive, and the caller vouches for its own.
        unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, size) };
        pool.count_traffic(shard, bytes_in, bytes_out);
        Some(())
    }

    /// Frees the content of the slot of `handle`, and the slot.
    #[inline(always)]
    pub fn free<const KIND: u8>(mut entry: Entry<Self, KIND>, handle: Handle) {
        let (mem, shard) = entry.parts();
        // SAFETY: a block that was freed is forgotten at once.
        if matches!(mem, Self::Bare(block) if unsafe { block.try_free_in(shard) }) {
            return std::mem::forget(entry.remove().0);
        }
        Self::free_anyhow(entry, handle);
    }

    #[inline(never)]
    fn free_anyhow<const KIND: u8>(entry: Entry<Self, KIND>, handle: Handle) {
        let (mem, shard) = entry.remove();
        drop(shard);
        if let Self::Shared(operand @ Operand { is_in_raw_use: true, .. }) = mem {
            let view = operand.hold(false);
            view.allocation.end_raw_use(handle, view.offset..view.offset + view.size);
        }
    }
}
