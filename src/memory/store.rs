//! The buffers that a heap has from the driver, and the blocks that it cuts from them.
//!
//! A buffer is idle, or one whole block, or a slab of one of two arenas. Tensors' replicas can move, so
//! they have their own arena, whose buffers can always be emptied.

use super::arena::{Arena, Extent, IdleSlab, LARGEST_SLAB, Search};
use super::decay;
use super::deferred::Deferrals;
use super::demand::{Demand, Usage};
use super::heap::{Location, Suballocation};
use super::rounds::{Placement, Signature};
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

/// A block to be found. Its sizes are multiples of `ALIGNMENT`, unless it has a new buffer to itself.
#[derive(Clone, Copy)]
pub struct Wish {
    pub least: usize,
    /// More than `least` only for the slab of a shard's arena.
    pub wanted: usize,
    pub is_slab: bool,
    pub is_movable: bool,
    pub signature: Option<Signature>,
    /// Where the block went in the last round, if it is one of a loop.
    pub earlier: Option<Placement>,
}

impl Wish {
    pub fn block(size: usize, is_movable: bool) -> Self {
        Self { least: size, wanted: size, is_slab: false, is_movable, signature: None, earlier: None }
    }
}

/// A block and its size.
pub type Found = (Suballocation, usize);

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
    idle: BTreeMap<IdleKey, (usize, Point, u64)>,
    /// By the time since which they are idle.
    idle_by_age: BTreeMap<(u64, u64), usize>,
    pub idle_bytes: usize,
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

    /// Tells the demand of a request that is not for a slab.
    pub fn wish_for(&mut self, size: usize, is_movable: bool) -> Wish {
        self.demand.note_live(self.usage().live + size);
        self.recognize(size, is_movable)
    }

    /// A wish for a block, with its place in the last round if it is one of a loop.
    pub fn recognize(&self, size: usize, is_movable: bool) -> Wish {
        let signature = Signature { size, is_movable, beside: self.requested_bytes };
        Wish {
            signature: Some(signature),
            earlier: self.demand.rounds.earlier(signature),
            ..Wish::block(size, is_movable)
        }
    }

    /// The size of a buffer to take from the driver.
    pub fn buffer_for(&self, wish: Wish, are_sizes_changing: bool) -> usize {
        if wish.is_slab {
            wish.wanted
        } else if self.is_divisible && wish.least < self.sizes.usual_slab {
            self.sizes.slab(wish.least, wish.least, self.arenas[usize::from(wish.is_movable)].size)
        } else {
            self.sizes.own_buffer(wish.least, are_sizes_changing || wish.least < self.sizes.usual_slab)
        }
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

    fn smallest_idle(&self, size: usize) -> Option<IdleKey> {
        let mut large_enough = self.idle.range((size, Reverse(u64::MAX))..).map(|(key, _)| *key);
        large_enough.find(|(size, _)| size.is_multiple_of(ALIGNMENT))
    }

    fn take_idle(&mut self, key: IdleKey, wish: Wish) -> Option<Found> {
        let (address, pending) = self.remove_idle(key);
        self.take_from_buffer(address, pending, wish)
    }

    /// Takes the block from a buffer that is neither idle nor in use.
    pub fn take_from_buffer(&mut self, address: usize, pending: Point, wish: Wish) -> Option<Found> {
        let size = self.chunks[&address].size;
        self.note_placement(wish, size, true);
        let is_whole = !self.is_divisible
            || size > LARGEST_SLAB
            || if wish.is_slab { is_tight(size, wish) } else { !Sizes::leaves_room(wish.wanted, size) };
        if is_whole {
            self.whole_bytes += size;
            self.count(wish, size);
            let location = Location { address, ..Location::NOWHERE };
            return Some((Suballocation { location, pending, is_zeroed: false }, size));
        }
        let slab = IdleSlab { range: address..address + size, pending, source: Location::NOWHERE };
        let Some(node) = self.arenas[usize::from(wish.is_movable)].add_slab(slab) else {
            self.put_idle(address, pending, decay::now());
            return None;
        };
        self.cut(wish.is_movable, (node, address..address + size), wish)
    }

    fn cut(
        &mut self,
        is_among_movable: bool,
        (node, free): (u32, Range<usize>),
        wish: Wish,
    ) -> Option<Found> {
        let (arena, size) = (&mut self.arenas[usize::from(is_among_movable)], wish.wanted.min(free.len()));
        let cut = arena.cut(node, size)?;
        let code = match (is_among_movable, wish.is_movable) {
            (false, _) => FIXED,
            (true, true) => MOVABLE,
            (true, false) => {
                *self.mixed.entry(arena.slab_around(cut.address).start).or_default() += 1;
                FIXED_AMONG_MOVABLE
            }
        };
        self.count(wish, size);
        Some((Suballocation::of(cut, code), size))
    }

    /// Takes the block from an accepted free range of one arena. Only a complete search makes do with
    /// less than is wanted.
    fn take_free_range(
        &mut self,
        is_among_movable: bool,
        search: Search,
        wish: Wish,
        is_accepted: impl Fn(&Arena, &Range<usize>) -> bool,
    ) -> Option<Found> {
        let (arena, is_guest) =
            (&self.arenas[usize::from(is_among_movable)], is_among_movable && !wish.is_movable);
        if is_guest && self.mixed.is_empty() {
            return None;
        }
        let is_open =
            |free: &Range<usize>| !is_guest || self.mixed.contains_key(&arena.slab_around(free.start).start);
        let size = if search == Search::Quick { wish.wanted } else { wish.least };
        let free = arena.find(size, search, |free| is_open(free) && is_accepted(arena, free))?;
        self.note_placement(wish, arena.slab_around(free.1.start).len(), false);
        self.cut(is_among_movable, free, wish)
    }

    fn count(&mut self, wish: Wish, size: usize) {
        if wish.is_slab {
            self.slab_bytes += size;
        } else {
            self.requested_bytes += wish.least.next_multiple_of(ALIGNMENT);
        }
    }

    /// The program is done with a block of `size` bytes, though its work may not be.
    pub fn note_free(&mut self, location: Location, size: usize) {
        self.freed_at = decay::now();
        if location.shard().is_none() {
            self.requested_bytes -= size.next_multiple_of(ALIGNMENT);
        }
    }

    fn note_placement(&mut self, wish: Wish, buffer_size: usize, was_idle: bool) {
        if let Some(signature) = wish.signature {
            self.demand.rounds.note(signature, Placement { buffer_size, was_idle, frees: self.frees });
        }
    }

    /// A block from a buffer like the one that served it in the last round.
    pub fn take_as_earlier(&mut self, wish: Wish) -> Option<Found> {
        let Placement { buffer_size, was_idle, .. } = wish.earlier?;
        if was_idle {
            let key = self.smallest_idle(buffer_size.max(wish.least)).filter(|key| key.0 == buffer_size)?;
            return self.take_idle(key, wish);
        }
        let is_alike =
            |arena: &Arena, free: &Range<usize>| arena.slab_around(free.start).len() == buffer_size;
        self.take_free_range(wish.is_movable, Search::Quick, wish, is_alike)
    }

    /// A block that wastes little: a buffer of about its size, a free range, or a part of an idle buffer.
    pub fn take_fitting(&mut self, wish: Wish) -> Option<Found> {
        if let Some(found) = self.take_as_earlier(wish) {
            return Some(found);
        }
        let (idle, sizes) = (self.smallest_idle(wish.least), self.sizes);
        if let Some(key) = idle.filter(|key| is_tight(key.0, wish)) {
            return self.take_idle(key, wish);
        }
        let may_share = |arena: &Arena, free: &Range<usize>| {
            sizes.may_share(wish.wanted, arena.slab_around(free.start).len())
        };
        if let Some(found) = self.take_free_range(wish.is_movable, Search::Quick, wish, may_share) {
            return Some(found);
        }
        let key @ (size, _) = idle?;
        let is_allowed = size <= self.buffer_for(wish, false)
            || (self.is_divisible
                && sizes.may_share(wish.wanted, size)
                && (wish.is_movable || !self.sizes.is_near_limit(self.reserved_bytes()))
                && self.demand.may_split(self.usage(), wish.wanted, size));
        if is_allowed { self.take_idle(key, wish) } else { None }
    }

    /// For a shortage. A fixed block still keeps out of most movable buffers, and of a larger idle one,
    /// which the next request may need whole.
    pub fn take_any(&mut self, wish: Wish) -> Option<Found> {
        let found = [wish.is_movable, !wish.is_movable].into_iter().find_map(|is_among_movable| {
            self.take_free_range(is_among_movable, Search::Complete, wish, |_, _| true)
        });
        found.or_else(|| {
            let key @ (size, _) = self.smallest_idle(wish.least)?;
            let may_split = wish.is_movable && self.is_divisible && self.sizes.may_share(wish.wanted, size);
            if may_split || is_tight(size, wish) { self.take_idle(key, wish) } else { None }
        })
    }

    /// A movable block in a buffer that is in use, from a free range that is `accepted`.
    pub fn take_elsewhere(
        &mut self,
        size: usize,
        is_accepted: impl Fn(&Range<usize>) -> bool,
    ) -> Option<Found> {
        let wish = Wish::block(size, true);
        [true, false].into_iter().find_map(|is_among_movable| {
            self.take_free_range(is_among_movable, Search::Complete, wish, |_, free| is_accepted(free))
        })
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

/// Whether a buffer is too little larger than the block to look for a better one.
fn is_tight(buffer: usize, wish: Wish) -> bool {
    buffer <= wish.wanted + wish.wanted / 4
}
