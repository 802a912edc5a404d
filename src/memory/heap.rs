//! One kind of memory from one device, cached within a limit.
//!
//! Small requests are ranges of slabs, from the arena of the caller's shard. Large ones, and all on
//! a device whose buffers cannot be divided, get a whole buffer, so that a small block never pins a
//! large buffer. Freed device memory is reused at once, with the point that its next owner must wait
//! for; host memory, and memory with several such points, is deferred until its work is over.
#![allow(unsafe_code)]

use super::arena::{Arena, LARGEST_SLAB};
use super::store::{Chunk, Deferred, Store};
use crate::error::{Result, Status};
use crate::framework::{ALIGNMENT, Context, Device, Framework, Place, Space, native};
use crate::shard::{PerShard, SHARDS, Shard, my_index};
use crate::stream::{Point, Points};
use crate::sync::{Mutex, rank};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// The unit in which drivers and the kernel hand out large memory.
const PAGE: usize = 2 << 20;
const USUAL_SLAB: usize = 16 << 20;
/// Idle whole buffers may add this much to twice the peak.
const IDLE_ALLOWANCE: usize = 64 << 20;
const DEFERRAL_ALLOWANCE: usize = 256 << 20;
const DEFERRALS_PER_REAP: usize = 256;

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

impl WaitMode {
    fn outlasts(self, point: Point) -> bool {
        if self == Self::Wait {
            point.settle();
        }
        self == Self::Wait || point.is_over()
    }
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

    /// Large enough to keep driver calls rare, and small enough that the last one wastes little.
    fn slab_size(&self) -> usize {
        if let Policy::Fixed { slab, .. } = self.policy {
            return slab;
        }
        let share =
            self.reserved.load(Relaxed) / 32 / self.arena_shards.load(Relaxed).count_ones().max(1) as usize;
        let size = share.clamp(USUAL_SLAB, LARGEST_SLAB).min(self.limit / 32);
        size - size % if size >= PAGE { PAGE } else { ALIGNMENT }
    }

    fn rescale(&self) {
        let divides_up_to = match self.policy {
            Policy::Fixed { slab, .. } => slab,
            _ if self.is_host || self.context.device().traits.is_divisible => self.slab_size() / 4,
            _ => 0,
        };
        self.divides_up_to.store(divides_up_to, Relaxed);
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

    /// A range of any arena that `may_lend`.
    fn borrow(&self, size: usize, may_lend: impl Fn(&Arena) -> bool) -> Option<Suballocation> {
        self.arena_shards().filter(|_| size <= LARGEST_SLAB).find_map(|index| {
            let mut shard = Shard::lock(index);
            self.arenas
                .get(&mut shard)
                .as_deref()
                .is_some_and(&may_lend)
                .then(|| self.cut(&mut shard, size))?
        })
    }

    /// `size` is not 0.
    pub fn allocate(&self, size: usize, wait_mode: WaitMode) -> Result<Suballocation> {
        ensure!(size <= self.capacity(), OutOfMemory, "{}", self.why_too_large(size));
        let tidied = |wait_mode| {
            self.reap(wait_mode);
            self.merge_strays(wait_mode);
            self.reuse(size)
        };
        // Borrowing saves memory but shares a lock, so only a well-stocked arena lends at first.
        let slab = self.slab_size();
        let has_plenty = |arena: &Arena| arena.size - arena.used > slab.max(arena.size / 8);
        let borrowed = || self.divides(size).then(|| self.borrow(size, has_plenty))?;
        if let Some(suballocation) = self.reuse(size).or_else(|| tidied(WaitMode::Poll)).or_else(borrowed) {
            return Ok(suballocation);
        }
        while wait_mode == WaitMode::Wait
            && let Some(oldest) = self.excess_deferral()
        {
            oldest.settle();
            self.take_back(oldest);
            if let Some(suballocation) = tidied(WaitMode::Poll) {
                return Ok(suballocation);
            }
        }
        match self.grow(size) {
            Err(error) if error.status() == Status::OutOfMemory => {}
            result => return result,
        }
        let anywhere = || self.borrow(size, |_| true);
        if let Some(suballocation) = anywhere().or_else(|| tidied(wait_mode)).or_else(anywhere) {
            return Ok(suballocation);
        }
        self.trim(wait_mode);
        self.grow(size).or_else(|_| self.add_whole(size, size))
    }

    /// What to wait for rather than grow, where memory is freed faster than its work runs.
    fn excess_deferral(&self) -> Option<Point> {
        let store = self.store.lock();
        let is_excess = store.deferred_bytes > DEFERRAL_ALLOWANCE.max(self.reserved.load(Relaxed) / 2);
        is_excess.then(|| store.deferred_points().first().copied()).flatten()
    }

    #[cold]
    fn why_too_large(&self, size: usize) -> String {
        let what = if self.limit < self.largest { "the memory limit" } else { "the largest buffer" };
        format!("{size} bytes is more than {what} of {} bytes on {}", self.capacity(), self.context.device())
    }

    /// Rounded up so that similar requests can share a buffer, unless that would eat into a limit.
    fn whole_size(&self, size: usize) -> usize {
        let is_limited = matches!(self.policy, Policy::Growing { limit: Some(_) });
        let step = if is_limited { 0 } else { (1 << size.ilog2() >> 3).min(PAGE) };
        size.next_multiple_of(step.max(ALIGNMENT)).min(self.capacity())
    }

    fn grow(&self, size: usize) -> Result<Suballocation> {
        if !self.divides(size) {
            let mut store = self.store.lock();
            store.peak_bytes =
                store.peak_bytes.max(self.reserved.load(Relaxed).saturating_sub(store.idle_bytes) + size);
            let kept_bytes = store.peak_bytes + IDLE_ALLOWANCE;
            let surplus = store.take_oldest(kept_bytes);
            drop(store);
            self.release_idle_wholes(surplus, WaitMode::Poll);
            return self.add_whole(size, self.whole_size(size));
        }
        // An arena starts small, and doubles until its slabs have the full size.
        let held = self.arenas.get(&mut Shard::lock(self.home())).as_ref().map_or(0, |arena| arena.size);
        let slab = match self.policy {
            Policy::Fixed { slab, .. } => slab,
            Policy::Growing { .. } => held.max(4 * size).next_multiple_of(PAGE).min(self.slab_size()),
        };
        let slab = slab.max(size.next_multiple_of(ALIGNMENT));
        let address = self.reserve(size, slab)?;
        self.arena_shards.fetch_or(1 << self.home(), Relaxed);
        let mut shard = Shard::lock(self.home());
        if !self.arenas.get(&mut shard).get_or_insert_default().add_slab(address, slab) {
            drop(shard);
            self.release(address);
        } else if let Some(suballocation) = self.cut(&mut shard, size) {
            return Ok(suballocation);
        }
        Err(error!(OutOfMemory, "no host memory to keep track of another allocation"))
    }

    fn add_whole(&self, size: usize, rounded: usize) -> Result<Suballocation> {
        let location = Location { address: self.reserve(size, rounded)?, ..Location::NOWHERE };
        Ok(Suballocation {
            location,
            pending: Point::NONE,
            is_zeroed: self.context.device().framework == Framework::Native,
        })
    }

    /// Takes `size` bytes from the driver, for a request of `asked` bytes.
    fn reserve(&self, asked: usize, size: usize) -> Result<usize> {
        let (limit, device) = (self.limit, self.context.device());
        let claim =
            self.reserved.fetch_update(Relaxed, Relaxed, |held| (size <= limit - held).then(|| held + size));
        claim.map_err(|held| {
            error!(
                OutOfMemory,
                "no room for {asked} bytes on {device}: {held} of the limit of {limit} are taken"
            )
        })?;
        let buffer = self.context.allocate(self.space, size).map_err(|error| {
            self.reserved.fetch_sub(size, Relaxed);
            error.during(format_args!("allocating {asked} bytes on {device}"))
        })?;
        let address = buffer.place.address();
        self.store.lock().chunks.insert(address, Chunk { pin: None, size, _buffer: buffer });
        self.driver_allocations.fetch_add(1, Relaxed);
        self.rescale();
        Ok(address)
    }

    fn release(&self, address: usize) {
        let chunk = self.store.lock().chunks.remove(&address);
        let size = chunk.map_or(0, |chunk| chunk.size);
        self.reserved.fetch_sub(size, Relaxed);
        self.rescale();
    }

    /// Succeeds if the block is from the shard's arena, and may be reused after `pending`, which is
    /// on this heap's device.
    #[inline(always)]
    pub fn free_in(&self, shard: &mut Shard, location: Location, pending: Point) -> bool {
        let is_here = usize::from(location.arena) == shard.index() && (pending.is_none() || !self.is_host);
        match self.arenas.get(shard) {
            Some(arena) if is_here => arena.free(location.node, pending),
            _ => return false,
        }
        true
    }

    pub fn free(&self, location: Location, size: usize, mut points: Points) {
        let joined = if points.is_empty() || self.is_host { None } else { points.joined(&self.context) };
        match (joined, points.pop()) {
            (None, Some(first)) => self.defer(location, size, first, points),
            _ => self.put_back(location, joined.unwrap_or(Point::NONE)),
        }
    }

    /// Frees memory that nobody gets before `first` and `others` are over.
    pub fn defer(&self, location: Location, size: usize, first: Point, others: Points) {
        let mut store = self.store.lock();
        store.defer(first, Deferred { location, size, others });
        if store.deferrals.is_multiple_of(DEFERRALS_PER_REAP) {
            drop(store);
            self.reap(WaitMode::Poll);
        }
    }

    fn put_back(&self, location: Location, pending: Point) {
        if location.arena == WHOLE {
            self.store.lock().put_idle(location.address, pending);
        } else {
            self.free_in(&mut Shard::lock(location.arena.into()), location, pending);
        }
    }

    pub fn deferred_bytes(&self) -> usize {
        self.store.lock().deferred_bytes
    }

    /// Takes back deferred memory whose work is over.
    pub fn reap(&self, wait_mode: WaitMode) {
        // Bounded, since other threads may defer memory as fast as this one takes it back.
        let mut budget = self.deferred_bytes();
        while budget > 0 {
            let mut over = self.store.lock().deferred_points();
            over.retain(|point| wait_mode.outlasts(*point));
            if over.is_empty() {
                return;
            }
            budget = budget.saturating_sub(over.into_iter().map(|point| self.take_back(point)).sum());
        }
    }

    /// Passes on what waited for `over`, and returns how many bytes that has freed.
    fn take_back(&self, over: Point) -> usize {
        let (taken, mut freed) = (self.store.lock().take_deferred(over), 0);
        for mut deferred in taken {
            match deferred.others.pop() {
                Some(next) => self.store.lock().defer(next, deferred),
                None => {
                    freed += deferred.size;
                    self.put_back(deferred.location, Point::NONE);
                }
            }
        }
        freed
    }

    fn with_arena<R>(&self, index: usize, work: impl FnOnce(&mut Arena) -> R) -> Option<R> {
        self.arenas.get(&mut Shard::lock(index)).as_deref_mut().map(work)
    }

    fn merge_strays(&self, wait_mode: WaitMode) {
        for index in self.arena_shards().filter(|_| !self.is_host) {
            let points = self.with_arena(index, |arena| arena.stray_points()).unwrap_or_default();
            let over: Vec<_> = points.iter().copied().filter(|point| wait_mode.outlasts(*point)).collect();
            self.with_arena(index, |arena| arena.merge_strays(&over));
        }
    }

    fn release_idle_wholes(&self, idle: Vec<(usize, Point)>, wait_mode: WaitMode) {
        for (address, pending) in idle {
            if wait_mode.outlasts(pending) {
                self.release(address)
            } else {
                self.store.lock().put_idle(address, pending)
            }
        }
    }

    /// Returns idle memory to the driver.
    pub fn trim(&self, wait_mode: WaitMode) {
        self.reap(wait_mode);
        self.merge_strays(wait_mode);
        let mut idle = self.store.lock().take_oldest(0);
        idle.extend(
            self.arena_shards().filter_map(|index| self.with_arena(index, Arena::take_idle_slabs)).flatten(),
        );
        self.release_idle_wholes(idle, wait_mode);
    }

    /// Pins the buffer that holds `address` for `device`, until the buffer goes back to its driver.
    pub fn pin(&self, address: usize, device: &'static Device) {
        if let Some((start, chunk)) = self.store.lock().chunks.range_mut(..=address).next_back() {
            crate::sys::pages::hide_from_children(*start, chunk.size);
            // SAFETY: the chunk drops the pin before its buffer.
            chunk.pin.get_or_insert_with(|| unsafe { device.pin(*start, chunk.size) }.ok());
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.trim(WaitMode::Wait);
    }
}
