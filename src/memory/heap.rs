//! One kind of memory from one device, cached within a limit.
//!
//! Small requests are ranges of slabs, from the arena of the caller's shard. Large ones, and all on
//! a device whose buffers cannot be divided, get a whole buffer, so that a small block never pins a
//! large buffer. Freed device memory is reused at once, with the point that its next owner must wait
//! for; host memory, and memory with several such points, is deferred until its work is over.

mod buffers;
mod freeing;
#[cfg(test)]
mod tests;

use super::arena::{Arena, LARGEST_SLAB};
use super::store::Store;
use crate::error::{Result, Status};
use crate::framework::{Context, Framework, Place, Space, native};
use crate::shard::{PerShard, SHARDS, Shard, my_index};
use crate::stream::Point;
use crate::sync::{Mutex, rank};
use crate::sys::stack::with_usual_room;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// Where in a heap a block is.
#[derive(Clone, Copy)]
#[repr(C, packed(1))]
pub struct Location {
    pub address: usize,
    node: u32,
    /// The shard whose arena holds it, or `WHOLE`.
    arena: u8,
}

const WHOLE: u8 = u8::MAX;

impl Location {
    /// For size 0.
    pub const NOWHERE: Self = Self { address: 0, node: 0, arena: WHOLE };
}

pub struct Suballocation {
    pub location: Location,
    pub pending: Point,
    pub is_zeroed: bool,
}

/// Whether to wait for queued work in order to get its memory back.
#[derive(Clone, Copy, PartialEq)]
pub enum WaitMode {
    Wait,
    Poll,
}

#[derive(Clone, Copy)]
pub enum Policy {
    /// Slabs grow with the heap. The limit is the device's own unless one is given.
    Growing { limit: Option<usize> },
    /// Everything is cut from a few equal slabs, which all threads share.
    Fixed { slab: usize, slabs: usize },
}

pub struct Heap {
    /// Requests from 1 to this many bytes go to an arena.
    divides_up_to: AtomicUsize,
    pub is_host: bool,
    arenas: PerShard<Option<Box<Arena>>>,
    /// One bit for each shard that has had an arena.
    arena_shards: AtomicU32,
    store: Mutex<Store, { rank::HEAP }>,
    pub reserved: AtomicUsize,
    /// Bytes that are no longer reserved, but that the context has yet to give back to the driver.
    releasing: Arc<AtomicUsize>,
    pub driver_allocations: AtomicUsize,
    policy: Policy,
    limit: usize,
    largest: usize,
    space: Space,
    context: Arc<dyn Context>,
}

impl Heap {
    pub fn new(context: Arc<dyn Context>, space: Space, policy: Policy) -> Self {
        let device = context.device();
        let is_host = space == Space::Pinned || device.framework == Framework::Native;
        let source = if is_host { native::device() } else { device };
        let limit = match policy {
            Policy::Growing { limit } => limit.unwrap_or(usize::MAX).min(source.memory_bytes),
            Policy::Fixed { slab, slabs } => slab * slabs,
        };
        let heap = Self {
            divides_up_to: 0.into(),
            is_host,
            arenas: PerShard::default(),
            arena_shards: 0.into(),
            store: Mutex::default(),
            reserved: 0.into(),
            releasing: Arc::default(),
            driver_allocations: 0.into(),
            policy,
            limit,
            largest: source.max_alloc_bytes,
            space,
            context,
        };
        heap.rescale();
        heap
    }

    #[inline(always)]
    pub fn place(&self, location: Location) -> Place {
        if self.is_host { Place::Host(location.address) } else { Place::device(location.address) }
    }

    /// The largest request that could ever be met.
    pub fn capacity(&self) -> usize {
        self.limit.min(self.largest)
    }

    pub fn is_within_limit(&self, size: usize) -> bool {
        let has_own_limit = matches!(self.policy, Policy::Growing { limit: Some(_) });
        size <= self.capacity() && (!has_own_limit || size <= self.limit - self.reserved.load(Relaxed))
    }

    #[inline(always)]
    fn divides(&self, size: usize) -> bool {
        size.wrapping_sub(1) < self.divides_up_to.load(Relaxed)
    }

    /// Succeeds if the shard's arena has room.
    #[inline(always)]
    pub fn allocate_in(&self, shard: &mut Shard, size: usize) -> Option<Suballocation> {
        if self.divides(size) { self.cut(shard, size) } else { None }
    }

    #[inline(always)]
    fn cut(&self, shard: &mut Shard, size: usize) -> Option<Suballocation> {
        let arena = shard.index() as u8;
        let cut = self.arenas.get(shard).as_mut()?.allocate(size)?;
        Some(Suballocation {
            location: Location { address: cut.address, node: cut.node, arena },
            pending: cut.pending,
            is_zeroed: false,
        })
    }

    fn home(&self) -> usize {
        if matches!(self.policy, Policy::Fixed { .. }) { 0 } else { my_index() }
    }

    fn arena_shards(&self) -> impl Iterator<Item = usize> {
        let bits = self.arena_shards.load(Relaxed);
        (0..SHARDS).filter(move |index| bits & 1 << index != 0)
    }

    /// Cached memory that suits the request well.
    fn reuse(&self, size: usize) -> Option<Suballocation> {
        if self.divides(size) {
            return self.cut(&mut Shard::lock(self.home()), size);
        }
        let (address, pending) =
            self.store.lock().take_fitting(size, self.whole_size(size).max(size + size / 4))?;
        Some(Suballocation { location: Location { address, ..Location::NOWHERE }, pending, is_zeroed: false })
    }

    /// Like `reuse`, after taking back the freed memory whose work is over.
    fn reclaim_and_reuse(&self, size: usize, wait_mode: WaitMode) -> Option<Suballocation> {
        self.reclaim(wait_mode);
        self.reuse(size)
    }

    /// A range of any arena that `may_lend`.
    fn borrow(&self, size: usize, may_lend: impl Fn(&Arena) -> bool) -> Option<Suballocation> {
        if size > LARGEST_SLAB {
            return None;
        }
        self.arena_shards().find_map(|index| {
            let mut shard = Shard::lock(index);
            let arena = self.arenas.get(&mut shard).as_deref()?;
            if may_lend(arena) { self.cut(&mut shard, size) } else { None }
        })
    }

    /// Tries each source of memory, from the cheapest to the dearest. `size` is not 0.
    pub fn allocate(&self, size: usize, wait_mode: WaitMode) -> Result<Suballocation> {
        ensure!(size <= self.capacity(), OutOfMemory, "{}", self.why_too_large(size));
        if let Some(found) = self.find_cached(size) {
            return Ok(found);
        }
        // Where memory is freed faster than its work runs, waiting keeps the heap from growing for ever.
        while wait_mode == WaitMode::Wait && self.wait_for_excess_deferral() {
            if let Some(found) = self.reclaim_and_reuse(size, WaitMode::Poll) {
                return Ok(found);
            }
        }
        match with_usual_room(|| self.grow(size)) {
            Err(error) if error.status() == Status::OutOfMemory => self.allocate_in_shortage(size, wait_mode),
            result => result,
        }
    }

    fn find_cached(&self, size: usize) -> Option<Suballocation> {
        let found = self.reuse(size).or_else(|| self.reclaim_and_reuse(size, WaitMode::Poll));
        if found.is_some() || !self.divides(size) {
            return found;
        }
        // Borrowing saves memory but shares a lock, so only an arena with much to spare lends.
        let slab = self.slab_size();
        self.borrow(size, |arena| arena.size - arena.used > slab.max(arena.size / 8))
    }

    fn allocate_in_shortage(&self, size: usize, wait_mode: WaitMode) -> Result<Suballocation> {
        if let Some(found) = self.borrow(size, |_| true) {
            return Ok(found);
        }
        if let Some(found) = self.reclaim_and_reuse(size, wait_mode).or_else(|| self.borrow(size, |_| true)) {
            return Ok(found);
        }
        self.trim(wait_mode);
        // A buffer of the exact size may fit where a slab or a rounded one does not.
        with_usual_room(|| self.grow(size)).or_else(|_| self.add_whole(size, size))
    }

    fn with_arena<R>(&self, index: usize, work: impl FnOnce(&mut Arena) -> R) -> Option<R> {
        self.arenas.get(&mut Shard::lock(index)).as_deref_mut().map(work)
    }

    #[cold]
    fn why_too_large(&self, size: usize) -> String {
        let what = if self.limit < self.largest { "the memory limit" } else { "the largest buffer" };
        format!("{size} bytes is more than {what} of {} bytes on {}", self.capacity(), self.context.device())
    }
}
