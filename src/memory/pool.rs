//! One backend's memory on one device.
//!
//! A block refers to its pool without counting, which would make all threads write to one cache
//! line. The owner keeps the pool alive; when it goes, it leaves one reference for each live block.
#![allow(unsafe_code)]

use super::Engine;
use super::decay::Watch;
use super::heap::{Heap, Location, Policy, Suballocation, WaitMode};
use super::ledger::Ledger;
use crate::error::{Result, Status};
use crate::framework::{Device, Place, Space};
use crate::shard::Shard;
use crate::stream::{Point, Points, StreamSet};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy)]
pub struct Request {
    pub size: usize,
    pub space: Space,
    pub is_zeroed: bool,
    /// It is for a tensor's replica, which can be moved or evicted.
    pub is_movable: bool,
}

#[derive(Default)]
pub struct Stats {
    pub live_count: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub reserved_bytes: u64,
    pub driver_allocations: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

pub struct Pool {
    pub on_device: Heap,
    pinned: Box<Heap>,
    ledger: Ledger,
    pub streams: Arc<StreamSet>,
    pub engine: Arc<Engine>,
}

impl Pool {
    #[inline(always)]
    fn heap(&self, space: Space) -> &Heap {
        if space == Space::Pinned { &self.pinned } else { &self.on_device }
    }

    fn heaps(&self) -> [&Heap; 2] {
        [&self.pinned, &self.on_device]
    }

    pub(super) fn return_idle(&self, wait_mode: WaitMode) {
        self.heaps().iter().for_each(|heap| heap.return_idle(wait_mode));
    }

    /// One tick of the decay thread. True if there is memory left to watch.
    pub(super) fn decay(&self) -> bool {
        self.engine.context.is_thread_safe()
            && (self.pinned.decay() | self.on_device.decay() | self.engine.scratch.decay())
    }

    pub fn trim(&self) {
        self.heaps().iter().for_each(|heap| heap.trim(WaitMode::Wait));
        self.streams.sweep();
    }

    #[inline]
    pub fn count_traffic(&self, shard: &mut Shard, bytes_in: usize, bytes_out: usize) {
        let tally = self.ledger.tally(shard);
        tally.bytes_in += bytes_in as u64;
        tally.bytes_out += bytes_out as u64;
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.ledger.for_each(|tally| {
            stats.live_count += tally.count as u64;
            stats.live_bytes += tally.bytes as u64;
            stats.peak_live_bytes += tally.allowance as u64;
            stats.bytes_in += tally.bytes_in;
            stats.bytes_out += tally.bytes_out;
        });
        for heap in self.heaps() {
            stats.reserved_bytes += heap.reserved.load(Relaxed) as u64;
            stats.driver_allocations += heap.driver_allocations.load(Relaxed) as u64;
        }
        stats
    }
}

/// The only way to allocate from a pool.
pub struct PoolOwner {
    pool: Arc<Pool>,
    _watch: Watch,
}

impl PoolOwner {
    /// A limit in `policy` is for the device's memory alone.
    pub fn new(engine: Arc<Engine>, policy: Policy) -> Self {
        let heap = |space, policy| Heap::new(engine.context.clone(), space, policy);
        let (on_device, pinned) =
            (heap(Space::Device, policy), heap(Space::Pinned, policy.unlimited()).into());
        let pool =
            Arc::new(Pool { on_device, pinned, ledger: Ledger::default(), streams: Arc::default(), engine });
        pool.engine.add_pool(&pool);
        Self { _watch: Watch::new(pool.clone()), pool }
    }

    pub fn share(&self) -> Arc<Pool> {
        self.pool.clone()
    }

    #[inline(always)]
    fn block(&self, request: Request, suballocation: Suballocation, tally: usize) -> Block {
        Block {
            pool: NonNull::new(Arc::as_ptr(&self.pool).cast_mut()).expect("an Arc is not null"),
            size: request.size,
            pending: suballocation.pending,
            location: suballocation.location,
            tally: tally as u8,
            space: request.space,
            needs_zeroing: request.is_zeroed && !suballocation.is_zeroed,
        }
    }

    /// Succeeds if it needs nothing but the shard.
    #[inline(always)]
    pub fn allocate_in(&self, shard: &mut Shard, request: Request) -> Option<Block> {
        if !self.ledger.has_room(shard, request.size) {
            return None;
        }
        let suballocation = self.heap(request.space).allocate_in(shard, request.size)?;
        self.ledger.add(shard, request.size);
        Some(self.block(request, suballocation, shard.index()))
    }

    pub fn allocate(&self, request: Request) -> Result<Block> {
        let (heap, size) = (self.heap(request.space), request.size);
        let suballocation = if size == 0 {
            Suballocation { location: Location::NOWHERE, pending: Point::NONE, is_zeroed: true }
        } else {
            let allocate = || heap.allocate(size, request.is_movable, WaitMode::Wait);
            allocate().or_else(|error| {
                if error.status() != Status::OutOfMemory || size > heap.capacity() || heap.is_over_limit(size)
                {
                    return Err(error);
                }
                // The driver is full, perhaps of what others on this device have cached.
                self.engine.return_all_idle();
                allocate()
            })?
        };
        Ok(self.block(request, suballocation, self.ledger.add_and_deal(size)))
    }

    /// See `Heap::allocate_elsewhere`.
    pub fn allocate_elsewhere(
        &self,
        request: Request,
        is_accepted: impl Fn(&Range<usize>) -> bool,
    ) -> Option<Block> {
        let suballocation = self.on_device.allocate_elsewhere(request.size, is_accepted)?;
        Some(self.block(request, suballocation, self.ledger.add_and_deal(request.size)))
    }
}

impl std::ops::Deref for PoolOwner {
    type Target = Pool;
    #[inline(always)]
    fn deref(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for PoolOwner {
    fn drop(&mut self) {
        self.ledger.for_each(|tally| {
            tally.is_closed = true;
            (0..tally.count).for_each(|_| std::mem::forget(self.share()));
        });
        self.return_idle(WaitMode::Poll);
        self.engine.remove_pool(&self.pool);
    }
}

/// Memory from a pool, which gets it back on drop.
pub struct Block {
    pool: NonNull<Pool>,
    pub size: usize,
    /// What an earlier owner left running on it, or open raw use by this one.
    pub pending: Point,
    pub(super) location: Location,
    /// The shard whose tally counts it.
    tally: u8,
    pub space: Space,
    pub needs_zeroing: bool,
}

// SAFETY: the pointer stands for a shared reference to a pool, which is `Sync`.
unsafe impl Send for Block {}
// SAFETY: likewise.
unsafe impl Sync for Block {}

impl Block {
    #[inline(always)]
    pub fn pool(&self) -> &Pool {
        // SAFETY: the pool outlives every block that its ledger counts.
        unsafe { self.pool.as_ref() }
    }

    #[inline(always)]
    pub fn place(&self) -> Place {
        self.pool().heap(self.space).place(self.location)
    }

    /// Lets `device` copy to and from this host memory directly, if it can.
    pub fn pin(&self, device: &'static Device) {
        self.pool().heap(self.space).pin(self.location.address, device);
    }

    /// Frees the block if that needs nothing but the shard, as it mostly does.
    ///
    /// # Safety
    /// After success the block is forgotten.
    #[inline(always)]
    pub unsafe fn try_free_in(&self, shard: &mut Shard) -> bool {
        let pool = self.pool();
        let pending = if self.pending.is_none() { Point::NONE } else { self.pending.ended(shard) };
        let is_freed = usize::from(self.tally) == shard.index()
            && !pool.ledger.tally(shard).is_closed
            && pool.heap(self.space).free_in(shard, self.location, pending);
        if is_freed {
            pool.ledger.remove(shard, self.size);
        }
        is_freed
    }

    /// Frees the block, on which the work before `points` may still be running.
    pub fn free_after(self, points: Points, was_exported: bool) {
        ManuallyDrop::new(self).release(points, was_exported);
    }

    /// Must be the block's last use.
    fn release(&self, points: Points, was_exported: bool) {
        let (pool, heap) = (self.pool(), self.pool().heap(self.space));
        match (self.size, was_exported && !heap.is_host) {
            (0, _) => {}
            (size, false) => heap.free(self.location, size, points),
            (size, true) if pool.engine.device.traits.is_divisible => {
                heap.quarantine(self.location, size, points)
            }
            // Only the driver knows when the consumer's queues are done with a buffer.
            (size, true) => heap.discard(self.location, size, points),
        }
        if pool.ledger.remove(&mut Shard::lock(self.tally.into()), self.size) {
            // Nothing will be allocated here again.
            heap.return_idle(WaitMode::Poll);
            // SAFETY: the owner left one reference for this block.
            unsafe { Arc::decrement_strong_count(self.pool.as_ptr()) };
        }
    }
}

impl Drop for Block {
    #[inline(never)]
    fn drop(&mut self) {
        let mut points = Points::default();
        points.add(self.pending.ended(&Shard::mine()));
        self.release(points, false);
    }
}
