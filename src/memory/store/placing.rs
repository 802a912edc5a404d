//! Choosing the buffer, or the free range, from which a block is taken.

use super::{FIXED, FIXED_AMONG_MOVABLE, IdleKey, MOVABLE, Store};
use crate::framework::ALIGNMENT;
use crate::memory::arena::{Arena, IdleSlab, LARGEST_SLAB, Search};
use crate::memory::decay;
use crate::memory::heap::{Location, Suballocation};
use crate::memory::rounds::{Placement, Signature};
use crate::memory::sizes::Sizes;
use crate::stream::Point;
use std::cmp::Reverse;
use std::ops::Range;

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

impl Store {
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
}

/// Whether a buffer is too little larger than the block to look for a better one.
fn is_tight(buffer: usize, wish: Wish) -> bool {
    buffer <= wish.wanted + wish.wanted / 4
}
