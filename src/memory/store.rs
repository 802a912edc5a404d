//! The buffers that a heap has from the driver, and the blocks that come back to them.
//!
//! A buffer is idle, or one whole block, or a slab of one of two arenas. Tensors' replicas can move, so
//! they have their own arena, whose buffers can always be emptied.

mod placing;

pub use placing::{Found, Wish};

use super::arena::{Arena, Extent, IdleSlab, Search};
use super::decay;
use super::deferred::Deferrals;
use super::demand::{Demand, Usage};
use super::heap::Location;
use super::sizes::Sizes;
use crate::framework::{ALIGNMENT, Buffer, Owner};
use crate::stream::{Point, Points};
use once_cell::sync::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// Values of `Location::arena` beside the shards' indices.
const FIXED: u8 = 0x80;
const MOVABLE: u8 = 0x81;
const FIXED_AMONG_MOVABLE: u8 = 0x82;
pub const WHOLE: u8 = u8::MAX;

/// A buffer of the driver's.
pub struct Chunk {
    /// The outcome of pinning it in place, once tried.
    pub pin: OnceCell<Option<Owner>>,
    pub size: usize,
    pub buffer: Arc<Buffer>,
    /// Its share of the container's memory.
    pub _share: Option<Owner>,
}

/// A block's surroundings.
pub struct Neighbourhood {
    pub buffer: Range<usize>,
    /// False for the slab of a shard's arena.
    pub is_drivers: bool,
    pub extents: Vec<Extent>,
}

/// The size, and the latest to be freed first, so that a surplus is left to age.
type IdleKey = (usize, Reverse<u64>);

pub struct Store {
    pub chunks: BTreeMap<usize, Arc<Chunk>>,
    /// With its address, its last work, and the time since which it is idle.
    idle: BTreeMap<IdleKey, (usize, Point, u64)>,
    /// By the time since which they are idle.
    idle_by_age: BTreeMap<(u64, u64), usize>,
    pub idle_bytes: usize,
    /// How often a buffer has fallen idle.
    frees: u64,
    /// For fixed blocks and for movable ones.
    arenas: [Box<Arena>; 2],
    /// The movable arena's buffers that take fixed blocks too, and how many each has.
    mixed: BTreeMap<usize, usize>,
    whole_bytes: usize,
    /// What was asked for of the blocks that are neither slabs nor freed.
    requested_bytes: usize,
    /// The blocks that are slabs of the shards' arenas, and what was last seen in use of them.
    pub slab_bytes: usize,
    pub used_in_slabs: usize,
    pub deferrals: Deferrals,
    pub demand: Demand,
    /// When a block was last freed.
    pub freed_at: u64,
    sizes: Sizes,
    is_divisible: bool,
}

impl Store {
    pub fn new(sizes: Sizes, is_divisible: bool) -> Self {
        let (chunks, idle, idle_by_age, arenas, mixed, deferrals) = Default::default();
        Self {
            chunks,
            idle,
            idle_by_age,
            idle_bytes: 0,
            frees: 0,
            arenas,
            mixed,
            whole_bytes: 0,
            requested_bytes: 0,
            slab_bytes: 0,
            used_in_slabs: 0,
            deferrals,
            demand: Demand::new(2 * sizes.usual_slab),
            freed_at: 0,
            sizes,
            is_divisible,
        }
    }

    pub fn usage(&self) -> Usage {
        let in_use = self.whole_bytes + self.arenas[0].size + self.arenas[1].size;
        Usage { live: in_use.min(self.requested_bytes + self.used_in_slabs + self.deferrals.bytes), in_use }
    }

    fn reserved_bytes(&self) -> usize {
        self.usage().in_use + self.idle_bytes
    }

    /// What may go back to the driver once slabs and deferred blocks have been gathered.
    pub fn unused_bytes(&self) -> usize {
        self.idle_bytes + self.slab_bytes.saturating_sub(self.used_in_slabs) + self.deferrals.bytes
    }

    pub fn put_idle(&mut self, address: usize, pending: Point, since: u64) {
        let size = self.chunks[&address].size;
        self.frees += 1;
        self.idle.insert((size, Reverse(self.frees)), (address, pending, since));
        self.idle_by_age.insert((since, self.frees), size);
        self.idle_bytes += size;
    }

    fn remove_idle(&mut self, key: IdleKey) -> (usize, Point) {
        let (address, pending, since) = self.idle.remove(&key).expect("the buffer is idle");
        self.idle_by_age.remove(&(since, key.1.0));
        self.idle_bytes -= key.0;
        (address, pending)
    }

    /// Takes idle buffers, oldest first, until they hold `bytes` or one is not `old_enough`. That gets the
    /// time and the count of frees at which the buffer fell idle.
    pub fn take_oldest(
        &mut self,
        bytes: usize,
        is_old_enough: impl Fn(u64, u64) -> bool,
    ) -> Vec<(usize, Point)> {
        let kept = self.idle_bytes.saturating_sub(bytes);
        let next = || {
            let (&(since, frees), &size) = self.idle_by_age.first_key_value()?;
            (self.idle_bytes > kept && is_old_enough(since, frees))
                .then(|| self.remove_idle((size, Reverse(frees))))
        };
        std::iter::from_fn(next).collect()
    }

    /// The program is done with a block of `size` bytes, though its work may not be.
    pub fn note_free(&mut self, location: Location, size: usize) {
        self.freed_at = decay::now();
        if location.shard().is_none() {
            self.requested_bytes -= size.next_multiple_of(ALIGNMENT);
        }
    }

    /// Lets fixed blocks into the buffer at `start`, if it is one of the movable arena's.
    pub fn mix(&mut self, start: usize) {
        if self.arenas[1].has_slab(start) {
            self.mixed.entry(start).or_default();
        }
    }

    /// A buffer of the movable arena with `size` bytes free in a row.
    pub fn movable_buffer_with_room(&self, size: usize) -> Option<usize> {
        self.arenas[1]
            .find(size, Search::Complete, |_| true)
            .map(|(_, free)| self.arenas[1].slab_around(free.start).start)
    }

    pub fn mixed_buffers(&self) -> Vec<Range<usize>> {
        self.mixed.keys().map(|start| self.arenas[1].slab_around(*start)).collect()
    }

    /// The location is a live block's, and not in a shard's arena.
    pub fn neighbourhood(&self, location: Location, reach: usize) -> Neighbourhood {
        let address = location.address;
        if location.arena == WHOLE {
            let buffer = address..address + self.chunks[&address].size;
            return Neighbourhood {
                extents: vec![Extent { range: buffer.clone(), is_free: false }],
                buffer,
                is_drivers: true,
            };
        }
        let arena = &self.arenas[usize::from(location.arena != FIXED)];
        let extents = arena.extents_around(location.node, reach);
        Neighbourhood { buffer: arena.slab_around(address), is_drivers: true, extents }
    }

    /// Frees a block that is not in a shard's arena. `since` is when it was last used.
    pub fn put_back(&mut self, location: Location, pending: Point, since: u64) {
        let address = location.address;
        if location.arena == WHOLE {
            self.note_whole_freed(address);
            return self.put_idle(address, pending, since);
        }
        let arena = &mut self.arenas[usize::from(location.arena != FIXED)];
        if location.arena == FIXED_AMONG_MOVABLE {
            let start = arena.slab_around(address).start;
            if self.mixed.get_mut(&start).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
                self.mixed.remove(&start);
            }
        }
        let merged = arena.free(location.node, pending);
        if let Some(slab) = arena.take_if_idle(merged) {
            self.retire(slab, since);
        }
    }

    pub fn note_whole_freed(&mut self, address: usize) {
        self.whole_bytes -= self.chunks[&address].size;
    }

    fn retire(&mut self, slab: IdleSlab, since: u64) {
        self.mixed.remove(&slab.range.start);
        self.put_idle(slab.range.start, slab.pending, since);
    }

    /// Frees a slab that a shard's arena has given up.
    pub fn put_back_slab(&mut self, slab: IdleSlab, since: u64) {
        self.slab_bytes -= slab.range.len();
        self.put_back(slab.source, slab.pending, since);
    }

    /// See `Arena::stray_points`.
    pub fn stray_points(&self) -> Points {
        let mut points = self.arenas[0].stray_points();
        self.arenas[1].stray_points().iter().for_each(|point| points.add(*point));
        points
    }

    /// See `Arena::merge_strays`.
    pub fn merge_strays(&mut self, over: &[Point]) {
        for index in 0..self.arenas.len() {
            for merged in self.arenas[index].merge_strays(over) {
                if let Some(slab) = self.arenas[index].take_if_idle(merged) {
                    self.retire(slab, self.freed_at);
                }
            }
        }
    }
}
