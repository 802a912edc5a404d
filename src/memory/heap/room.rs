//! What the layer above needs to know of a full heap in order to make room in it.

use super::{Heap, Location, Suballocation, WaitMode};
use crate::error::Error;
use crate::framework::ALIGNMENT;
use crate::memory::budget::Budget;
use crate::memory::demand::Usage;
use crate::memory::store::Neighbourhood;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes of buffers that must go back to the driver before a new one fits.
#[derive(Clone, Copy)]
pub struct Shortfall {
    /// Only the heap's own count here.
    pub under_limit: usize,
    pub on_device: usize,
}

impl Heap {
    /// What the driver has left. Where it does not say, the heap counts only itself.
    pub(super) fn room_on_device(&self) -> usize {
        let free =
            self.budget.map(Budget::room).or_else(|| (!self.is_host).then(|| self.context.free_bytes())?);
        free.unwrap_or_else(|| self.source.memory_bytes.saturating_sub(self.reserved.load(Relaxed)))
    }

    /// Whether the heap's own limit, and not the driver, rules out a new buffer of `size` bytes.
    pub fn is_over_limit(&self, size: usize) -> bool {
        self.limit < self.source.memory_bytes && size > self.limit - self.reserved.load(Relaxed)
    }

    /// For a buffer of `size` bytes that has just been refused.
    pub fn shortfall(&self, size: usize) -> Shortfall {
        let size = size.next_multiple_of(ALIGNMENT);
        let beyond_limit = size.saturating_sub(self.limit - self.reserved.load(Relaxed));
        let under_limit = if self.limit < self.source.memory_bytes { beyond_limit } else { 0 };
        // A driver may refuse less than it calls free.
        let on_device = size.saturating_sub(self.room_on_device()).max(usize::from(under_limit == 0));
        Shortfall { under_limit, on_device }
    }

    /// Adds to a refusal of `size` bytes if the pool has that many free, but not in a row.
    pub fn explain(&self, error: Error, size: usize) -> Error {
        let Usage { live, in_use } = self.store.lock().usage();
        if in_use - live < size {
            return error;
        }
        error!(
            OutOfMemory,
            "{error}; {} bytes are free, but scattered between blocks that cannot move",
            in_use - live
        )
    }

    /// The bytes of the buffers that hold a block.
    pub fn bytes_in_use(&self) -> usize {
        self.store.lock().usage().in_use
    }

    /// What lies within `reach` bytes of a live block.
    pub fn neighbourhood(&self, location: Location, reach: usize) -> Neighbourhood {
        let Some(index) = location.shard() else { return self.store.lock().neighbourhood(location, reach) };
        self.with_arena(index, |arena| Neighbourhood {
            buffer: arena.slab_around(location.address),
            is_drivers: false,
            extents: arena.extents_around(location.node, reach),
        })
        .expect("the block's arena exists")
    }

    /// A movable block from a free range that is `accepted`, in a buffer that is in use anyway.
    pub fn allocate_elsewhere(
        &self,
        size: usize,
        is_accepted: impl Fn(&Range<usize>) -> bool,
    ) -> Option<Suballocation> {
        let take = || self.store.lock().take_elsewhere(size.next_multiple_of(ALIGNMENT), &is_accepted);
        // What has just been evicted may still wait for its move.
        let found = take().or_else(|| {
            self.reap(WaitMode::Wait);
            take()
        });
        Some(found?.0)
    }

    /// The buffers of movable blocks that take fixed ones too.
    pub fn mixed_buffers(&self) -> Vec<Range<usize>> {
        self.store.lock().mixed_buffers()
    }

    /// Makes the buffer at `start` one of those.
    pub fn mix(&self, start: usize) {
        self.store.lock().mix(start);
    }

    /// Mixes a buffer that has `size` bytes free in a row, if there is one.
    pub fn mix_any(&self, size: usize) -> bool {
        let mut store = self.store.lock();
        store.movable_buffer_with_room(size).map(|start| store.mix(start)).is_some()
    }
}
