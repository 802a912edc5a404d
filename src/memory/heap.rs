//! One kind of memory from one device, cached within a limit.
//!
//! Blocks come from the `Store`. Small ones that never move come from the arena of the caller's shard
//! instead, whose slabs are blocks of the store. Freed device memory is reused at once, with the point
//! that its next owner must wait for; host memory, and memory with several such points, is deferred
//! until its work is over.

mod buffers;
mod freeing;
mod room;
mod surplus;
#[cfg(test)]
mod tests;

pub use room::Shortfall;

use super::arena::{Arena, Cut, IdleSlab, Search};
use super::budget::Budget;
use super::decay;
use super::sizes::Sizes;
use super::store::{Found, Store, WHOLE, Wish};
use crate::error::{Result, Status};
use crate::framework::{ALIGNMENT, Context, Device, Framework, Place, Space, native};
use crate::shard::{PerShard, SHARDS, Shard, my_index};
use crate::stream::Point;
use crate::sync::{Mutex, Notifier, rank};
use crate::sys::stack::with_usual_room;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// Where in a heap a block is.
#[derive(Clone, Copy)]
#[repr(C, packed(1))]
pub struct Location {
    pub address: usize,
    pub(super) node: u32,
    /// The shard whose arena holds it, or a constant of the store.
    pub(super) arena: u8,
}

impl Location {
    /// For size 0.
    pub const NOWHERE: Self = Self { address: 0, node: 0, arena: WHOLE };

    pub(super) fn shard(self) -> Option<usize> {
        Some(usize::from(self.arena)).filter(|index| *index < SHARDS)
    }
}

pub struct Suballocation {
    pub location: Location,
    pub pending: Point,
    pub is_zeroed: bool,
}

impl Suballocation {
    #[inline(always)]
    pub(super) fn of(Cut { address, node, pending }: Cut, arena: u8) -> Self {
        Self { location: Location { address, node, arena }, pending, is_zeroed: false }
    }
}

/// Whether to wait for queued work in order to get its memory back.
#[derive(Clone, Copy, PartialEq)]
pub enum WaitMode {
    Wait,
    Poll,
    /// As `Poll`, on a thread of the library's, which must keep off the program's streams.
    Background,
}

#[derive(Clone, Copy)]
pub enum Policy {
    /// The heap follows its demand. The limit is the device's own unless one is given.
    Growing { limit: Option<usize> },
    /// Everything is cut from a few equal slabs, which all threads share.
    Fixed { slab: usize, slabs: usize },
    /// Each block is a buffer of its exact size, and is really freed, so that sanitizers see misuse.
    Unpooled { limit: Option<usize> },
}

impl Policy {
    pub(super) fn unlimited(self) -> Self {
        match self {
            Self::Unpooled { .. } => Self::Unpooled { limit: None },
            _ => Self::Growing { limit: None },
        }
    }
}

pub struct Heap {
    /// Requests from 1 to this many bytes go to a shard's arena.
    divides_up_to: usize,
    pub is_host: bool,
    arenas: PerShard<Option<Box<Arena>>>,
    /// One bit for each shard that has had an arena.
    arena_shards: AtomicU32,
    store: Mutex<Store, { rank::HEAP }>,
    pub reserved: AtomicUsize,
    /// Bytes that are no longer reserved, but that the context has yet to give back to the driver.
    releasing: Arc<AtomicUsize>,
    /// Threads that have taken free memory off its lists, to give it back or to list it again.
    handlers: AtomicUsize,
    has_fewer_handlers: Notifier,
    /// What it shares with all other heaps of host memory, in a container.
    budget: Option<&'static Budget>,
    pub driver_allocations: AtomicUsize,
    policy: Policy,
    sizes: Sizes,
    limit: usize,
    /// Whose memory it is.
    source: &'static Device,
    space: Space,
    context: Arc<dyn Context>,
}

impl Heap {
    pub fn new(context: Arc<dyn Context>, space: Space, policy: Policy) -> Self {
        let device = context.device();
        let is_host = space == Space::Pinned || device.framework == Framework::Native;
        let source = if is_host { native::device() } else { device };
        let own_limit = match policy {
            Policy::Growing { limit } | Policy::Unpooled { limit } => limit,
            Policy::Fixed { slab, slabs } => Some(slab * slabs),
        };
        let limit = own_limit.unwrap_or(usize::MAX).min(source.memory_bytes);
        let sizes = Sizes::new(limit, own_limit.is_some());
        let is_divisible = source.traits.is_divisible && !matches!(policy, Policy::Unpooled { .. });
        let divides_up_to = match policy {
            Policy::Fixed { slab, .. } => slab,
            _ if is_divisible => sizes.usual_slab / 4,
            _ => 0,
        };
        Self {
            divides_up_to,
            is_host,
            arenas: PerShard::default(),
            arena_shards: 0.into(),
            store: Mutex::new(Store::new(sizes, is_divisible)),
            reserved: 0.into(),
            releasing: Arc::default(),
            handlers: 0.into(),
            has_fewer_handlers: Notifier::default(),
            budget: Budget::of_container().filter(|_| source.traits.shares_host_memory),
            driver_allocations: 0.into(),
            policy,
            sizes,
            limit,
            source,
            space,
            context,
        }
    }

    #[inline(always)]
    pub fn place(&self, location: Location) -> Place {
        if self.is_host { Place::Host(location.address) } else { Place::device(location.address) }
    }

    /// The largest request that could ever be met.
    pub fn capacity(&self) -> usize {
        self.limit.min(self.source.max_alloc_bytes)
    }

    #[inline(always)]
    fn divides(&self, size: usize) -> bool {
        size.wrapping_sub(1) < self.divides_up_to
    }

    /// Succeeds if the shard's arena has room.
    #[inline(always)]
    pub fn allocate_in(&self, shard: &mut Shard, size: usize) -> Option<Suballocation> {
        if self.divides(size) { self.cut(shard, size) } else { None }
    }

    #[inline(always)]
    fn cut(&self, shard: &mut Shard, size: usize) -> Option<Suballocation> {
        let arena = shard.index() as u8;
        Some(Suballocation::of(self.arenas.get(shard).as_mut()?.allocate(size)?, arena))
    }

    fn home(&self) -> usize {
        if matches!(self.policy, Policy::Fixed { .. }) { 0 } else { my_index() }
    }

    fn arena_shards(&self) -> impl Iterator<Item = usize> {
        let bits = self.arena_shards.load(Relaxed);
        (0..SHARDS).filter(move |index| bits & 1 << index != 0)
    }

    fn with_arena<R>(&self, index: usize, work: impl FnOnce(&mut Arena) -> R) -> Option<R> {
        self.arenas.get(&mut Shard::lock(index)).as_deref_mut().map(work)
    }

    /// A range of any shard's arena that `may_lend`.
    fn borrow(
        &self,
        size: usize,
        search: Search,
        may_lend: impl Fn(&Arena) -> bool,
    ) -> Option<Suballocation> {
        self.arena_shards().find_map(|index| {
            let borrow = |arena: &mut Arena| {
                let (node, _) = may_lend(arena).then(|| arena.find(size, search, |_| true))??;
                arena.cut(node, size)
            };
            Some(Suballocation::of(self.with_arena(index, borrow)??, index as u8))
        })
    }

    /// Tries each source of memory, from the cheapest to the dearest. `size` is not 0.
    pub fn allocate(&self, size: usize, is_movable: bool, wait_mode: WaitMode) -> Result<Suballocation> {
        ensure!(size <= self.capacity(), OutOfMemory, "{}", self.why_too_large(size));
        if matches!(self.policy, Policy::Unpooled { .. }) {
            return with_usual_room(|| self.allocate_unpooled(size));
        }
        let aligned = size.next_multiple_of(ALIGNMENT);
        let wish = if self.divides(size) && !is_movable {
            if let Some(found) = self.cut(&mut Shard::lock(self.home()), size) {
                return Ok(found);
            }
            self.wish_for_slab(aligned)
        } else {
            let mut store = self.store.lock();
            let wish = store.wish_for(aligned, is_movable);
            let found =
                if wish.earlier.is_some() { store.take_as_earlier(wish) } else { store.take_fitting(wish) };
            if let Some((found, _)) = found {
                return Ok(found);
            }
            wish
        };
        with_usual_room(|| self.allocate_after_miss(size, wish, wait_mode)).map_err(|error| {
            error.during(format_args!("allocating {size} bytes on {}", self.context.device()))
        })
    }

    fn wish_for_slab(&self, size: usize) -> Wish {
        let wanted = match self.policy {
            Policy::Fixed { slab, .. } => slab,
            _ => {
                self.sizes.slab(size, 4 * size, self.with_arena(self.home(), |arena| arena.size).unwrap_or(0))
            }
        };
        Wish { wanted, is_slab: true, ..self.store.lock().recognize(size, false) }
    }

    fn allocate_after_miss(&self, size: usize, wish: Wish, wait_mode: WaitMode) -> Result<Suballocation> {
        loop {
            self.reclaim(WaitMode::Poll);
            if let Some(found) = self.find_cached(wish) {
                return Ok(found);
            }
            // Where memory is freed faster than its work runs, waiting keeps the heap from growing for ever.
            if wait_mode != WaitMode::Wait || !self.wait_for_excess_deferral() {
                break;
            }
        }
        match self.grow(wish) {
            Err(error) if error.status() == Status::OutOfMemory => {
                self.allocate_in_shortage(size, wish, wait_mode)
            }
            result => result,
        }
    }

    /// Cached memory that suits the request well.
    fn find_cached(&self, wish: Wish) -> Option<Suballocation> {
        if wish.is_slab {
            // Borrowing saves memory but shares a lock, so only an arena with much to spare lends.
            let may_lend =
                |arena: &Arena| arena.size - arena.used > self.sizes.usual_slab.max(arena.size / 8);
            let own = self.cut(&mut Shard::lock(self.home()), wish.least);
            let found = own.or_else(|| self.borrow(wish.least, Search::Quick, may_lend));
            if let Some(found) = found.or_else(|| self.take(wish, Store::take_fitting)) {
                return Some(found);
            }
        }
        self.gather_idle_slabs();
        self.take(wish, Store::take_fitting)
    }

    fn allocate_in_shortage(&self, size: usize, wish: Wish, wait_mode: WaitMode) -> Result<Suballocation> {
        let take_any = || {
            self.take(wish, Store::take_any).or_else(|| self.borrow(wish.least, Search::Complete, |_| true))
        };
        if let Some(found) = take_any() {
            return Ok(found);
        }
        self.gather_free_memory(wait_mode);
        if let Some(found) = take_any() {
            return Ok(found);
        }
        let reserved = self.reserved.load(Relaxed);
        self.return_idle(wait_mode);
        if self.reserved.load(Relaxed) < reserved
            && let Ok(found) = self.grow(wish)
        {
            return Ok(found);
        }
        // A buffer of the exact size may fit where a slab or a rounded one does not.
        let exact = |size| self.grow_by(size, Wish::block(size, wish.is_movable));
        exact(if self.is_over_limit(wish.least) { size } else { wish.least })
    }

    /// Takes a block from the store. If it is a slab, the request is cut from it.
    fn take(
        &self,
        wish: Wish,
        take: impl FnOnce(&mut Store, Wish) -> Option<Found>,
    ) -> Option<Suballocation> {
        let (block, size) = take(&mut self.store.lock(), wish)?;
        if !wish.is_slab {
            return Some(block);
        }
        let (start, home) = (block.location.address, self.home());
        let slab = || IdleSlab { range: start..start + size, pending: block.pending, source: block.location };
        self.arena_shards.fetch_or(1 << home, Relaxed);
        let mut shard = Shard::lock(home);
        let arena = self.arenas.get(&mut shard).get_or_insert_default();
        let Some(node) = arena.add_slab(slab()) else {
            drop(shard);
            self.store.lock().put_back_slab(slab(), decay::now());
            return None;
        };
        Some(Suballocation::of(arena.cut(node, wish.least)?, home as u8))
    }

    #[cold]
    fn why_too_large(&self, size: usize) -> String {
        let what =
            if self.limit < self.source.max_alloc_bytes { "the memory limit" } else { "the largest buffer" };
        format!("{size} bytes is more than {what} of {} bytes on {}", self.capacity(), self.context.device())
    }
}
