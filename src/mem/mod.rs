//! What a `co_mem` is: its slot, its life, and the caller's direct access to it.
//!
//! A new one is a bare block, which can be lent out and freed under one shard with no heap allocation.
//! The first call that needs more turns it into an `Operand`, which shares its allocation.
#![allow(unsafe_code)]

mod operand;
mod raw;
mod shortcuts;

pub use operand::{Backing, Held, Operand};
pub use raw::{Adoption, adopt, as_device, as_native, take};
pub use shortcuts::{allocate_in, copy_with_caller, lend_again_in, try_as_cuda};

use crate::error::Result;
use crate::framework::{Device, Space};
use crate::memory::{Allocation, Block, Pool};
use crate::registry::{Entry, Handle, Kind, Registry};
use std::collections::BTreeSet;
use std::sync::Arc;

enum Slot {
    Bare(Block),
    Shared(Operand),
}

const KIND: u8 = Kind::Mem as u8;

static MEMS: Registry<Slot, KIND> = Registry::new();

impl Slot {
    /// `handle` is the slot's own.
    #[inline]
    fn operand(&mut self, handle: Handle) -> &mut Operand {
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
}

pub fn register_block(block: Block) -> Result<Handle> {
    MEMS.insert(Slot::Bare(block))
}

pub fn register(operand: Operand) -> Result<Handle> {
    MEMS.insert(Slot::Shared(operand))
}

#[inline(always)]
pub fn operand(handle: Handle) -> Result<Operand> {
    Ok(MEMS.lock(handle)?.value().operand(handle).clone())
}

pub fn view(handle: Handle, offset: usize, size: usize) -> Result<Handle> {
    let view = operand(handle)?.narrowed(offset, size)?;
    let allocation = view.allocation().cloned();
    register(view).inspect(|_| _ = allocation.map(|allocation| allocation.count_views(1)))
}

#[inline(always)]
pub fn free(handle: Handle) -> Result {
    let mut entry = MEMS.lock_to_remove(handle)?;
    let (slot, shard) = entry.parts();
    // SAFETY: a block that was freed is forgotten at once.
    if matches!(slot, Slot::Bare(block) if unsafe { block.try_free_in(shard) }) {
        std::mem::forget(entry.remove().0);
        return Ok(());
    }
    remove(entry, handle)
}

/// Empties the slot, and lets go of its content once the shard is open.
#[inline(never)]
fn remove(entry: Entry<Slot, KIND>, handle: Handle) -> Result {
    let (slot, shard) = entry.remove();
    drop(shard);
    let Slot::Shared(operand) = slot else { return Ok(()) };
    if operand.is_view {
        operand.allocation().inspect(|allocation| _ = allocation.count_views(-1));
    }
    let ended = if operand.is_in_raw_use { raw::end_raw_use(&operand, handle) } else { Ok(()) };
    operand.release().and(ended)
}

pub struct Description {
    pub device: &'static Device,
    pub space: Space,
    pub size: usize,
    pub is_read_only: bool,
}

pub fn describe(handle: Handle) -> Result<Description> {
    let mut entry = MEMS.lock(handle)?;
    let operand = match entry.value() {
        Slot::Bare(block) => {
            let device = block.pool().engine.device;
            return Ok(Description { device, space: block.space, size: block.size, is_read_only: false });
        }
        Slot::Shared(operand) => operand.clone(),
    };
    drop(entry);
    let (device, space) = operand.peek(|allocation| (allocation.engine().device, allocation.space));
    Ok(Description { device, space, size: operand.size, is_read_only: operand.is_read_only })
}

pub fn handles() -> impl Iterator<Item = Handle> {
    MEMS.handles()
}

/// One live allocation in a report.
pub struct Listed {
    pub size: usize,
    pub kind: &'static str,
    pub label: Option<Box<str>>,
}

/// The allocations of `pool` that handles hold, each once. It takes no reference to any, which would
/// make a `co_free` on another thread leave its work to this one.
pub fn list(pool: &Pool) -> Vec<Listed> {
    let (mut listed, mut seen) = (Vec::new(), BTreeSet::new());
    let kind_of = |space| if space == Space::Pinned { "pinned" } else { "memory" };
    for mut entry in MEMS.handles().filter_map(|handle| MEMS.lock(handle).ok()) {
        match entry.value() {
            Slot::Bare(block) if std::ptr::eq(block.pool(), pool) => {
                listed.push(Listed { size: block.size, kind: kind_of(block.space), label: None });
            }
            Slot::Shared(Operand { backing: Backing::Allocation(held), .. })
                if std::ptr::eq(held.pool(), pool) && seen.insert(Arc::as_ptr(held)) =>
            {
                let kind = if held.is_adopted() { "adopted" } else { kind_of(held.space) };
                listed.push(Listed { size: held.size, kind, label: held.label() });
            }
            _ => {}
        }
    }
    listed
}
