//! Taking a heap's buffers from the driver, and giving them back.
//!
//! A driver may wait for the whole device when it frees a buffer. So unless the caller asks to wait,
//! buffers go back through `Context::release_later`.
#![allow(unsafe_code)]

use super::{Heap, Location, Policy, Suballocation, WaitMode};
use crate::error::Result;
use crate::framework::{ALIGNMENT, Device, Framework};
use crate::memory::arena::{Arena, LARGEST_SLAB};
use crate::memory::store::Chunk;
use crate::shard::Shard;
use crate::stream::Point;
use crate::sync::Backoff;
use once_cell::sync::OnceCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The unit in which drivers and the kernel hand out large memory.
const PAGE: usize = 2 << 20;
const USUAL_SLAB: usize = 16 << 20;
/// Idle whole buffers may add this much to twice the peak.
const IDLE_ALLOWANCE: usize = 64 << 20;

/// Bytes that count in `Heap::releasing` until this is dropped.
struct Releasing(Arc<AtomicUsize>, usize);

impl Drop for Releasing {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

impl Heap {
    /// Large enough to keep driver calls rare, and small enough that the last one wastes little.
    pub(super) fn slab_size(&self) -> usize {
        if let Policy::Fixed { slab, .. } = self.policy {
            return slab;
        }
        let share =
            self.reserved.load(Relaxed) / 32 / self.arena_shards.load(Relaxed).count_ones().max(1) as usize;
        let size = share.clamp(USUAL_SLAB, LARGEST_SLAB).min(self.limit / 32);
        size - size % if size >= PAGE { PAGE } else { ALIGNMENT }
    }

    pub(super) fn rescale(&self) {
        let divides_up_to = match self.policy {
            Policy::Fixed { slab, .. } => slab,
            _ if self.is_host || self.context.device().traits.is_divisible => self.slab_size() / 4,
            _ => 0,
        };
        self.divides_up_to.store(divides_up_to, Relaxed);
    }

    /// Rounded up so that similar requests can share a buffer, unless that would eat into a limit.
    pub(super) fn whole_size(&self, size: usize) -> usize {
        let is_limited = matches!(self.policy, Policy::Growing { limit: Some(_) });
        let step = if is_limited { 0 } else { (1 << size.ilog2() >> 3).min(PAGE) };
        size.next_multiple_of(step.max(ALIGNMENT)).min(self.capacity())
    }

    pub(super) fn grow(&self, size: usize) -> Result<Suballocation> {
        if !self.divides(size) {
            let mut store = self.store.lock();
            store.peak_bytes =
                store.peak_bytes.max(self.reserved.load(Relaxed).saturating_sub(store.idle_bytes) + size);
            let kept_bytes = store.peak_bytes + IDLE_ALLOWANCE;
            let surplus = store.take_oldest(kept_bytes);
            drop(store);
            self.release_if_over(surplus, WaitMode::Poll);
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
            self.release(address, WaitMode::Poll);
        } else if let Some(suballocation) = self.cut(&mut shard, size) {
            return Ok(suballocation);
        }
        Err(error!(OutOfMemory, "no host memory to keep track of another allocation"))
    }

    pub(super) fn add_whole(&self, size: usize, rounded: usize) -> Result<Suballocation> {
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
            self.reserved.fetch_update(SeqCst, SeqCst, |held| (size <= limit - held).then(|| held + size));
        claim.map_err(|held| {
            error!(
                OutOfMemory,
                "no room for {asked} bytes on {device}: {held} of the limit of {limit} are taken"
            )
        })?;
        // The limit also covers buffers that are still on their way back to the driver.
        let mut backoff = Backoff::default();
        while self.reserved.load(SeqCst) + self.releasing.load(SeqCst) > limit {
            self.context.finish_releases();
            backoff.pause();
        }
        let buffer = self.context.allocate(self.space, size).map_err(|error| {
            self.reserved.fetch_sub(size, Relaxed);
            error.during(format_args!("allocating {asked} bytes on {device}"))
        })?;
        let address = buffer.place.address();
        self.store
            .lock()
            .chunks
            .insert(address, Arc::new(Chunk { pin: OnceCell::new(), size, _buffer: buffer }));
        self.driver_allocations.fetch_add(1, Relaxed);
        self.rescale();
        Ok(address)
    }

    pub(super) fn release(&self, address: usize, wait_mode: WaitMode) {
        let Some(chunk) = self.store.lock().chunks.remove(&address) else { return };
        let size = chunk.size;
        self.releasing.fetch_add(size, SeqCst);
        self.reserved.fetch_sub(size, SeqCst);
        self.rescale();
        let owner = (chunk, Releasing(self.releasing.clone(), size));
        match wait_mode {
            WaitMode::Wait => drop(owner),
            WaitMode::Poll => self.context.release_later(Box::new(owner), size),
        }
    }

    /// Releases each of these buffers whose work is over, and keeps the others as idle.
    fn release_if_over(&self, buffers: Vec<(usize, Point)>, wait_mode: WaitMode) {
        for (address, pending) in buffers {
            if wait_mode.is_over(pending) {
                self.release(address, wait_mode);
            } else {
                self.store.lock().put_idle(address, pending);
            }
        }
    }

    /// Returns idle memory to the driver.
    pub fn trim(&self, wait_mode: WaitMode) {
        self.release_idle(wait_mode);
        // Only for its own buffers, since a release waits for the whole device.
        if wait_mode == WaitMode::Wait && self.releasing.load(SeqCst) > 0 {
            self.context.finish_releases();
        }
    }

    fn release_idle(&self, wait_mode: WaitMode) {
        self.reclaim(wait_mode);
        let mut idle = self.store.lock().take_oldest(0);
        for index in self.arena_shards() {
            idle.extend(self.with_arena(index, Arena::take_idle_slabs).unwrap_or_default());
        }
        self.release_if_over(idle, wait_mode);
    }

    /// Pins the buffer that holds the caller's block at `address`, until it goes back to its driver.
    pub fn pin(&self, address: usize, device: &'static Device) {
        let store = self.store.lock();
        let Some((&start, chunk)) = store.chunks.range(..=address).next_back() else { return };
        let chunk = chunk.clone();
        drop(store);
        chunk.pin.get_or_init(|| {
            crate::sys::pages::hide_from_children(start, chunk.size);
            // SAFETY: the chunk drops the pin before its buffer.
            unsafe { device.pin(start, chunk.size) }.ok()
        });
    }
}

/// A dropped heap whose memory was still in use. Dropping this waits for that work.
struct Draining(Heap);

impl Drop for Draining {
    fn drop(&mut self) {
        self.0.release_idle(WaitMode::Wait);
        self.0.store.get_mut().chunks.clear();
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // A job on a thread holds the engine, and must not be the one to drop it and wait for itself.
        self.reap_if(|point| WaitMode::for_threads(point).is_over(point));
        self.release_idle(WaitMode::Poll);
        if !self.store.get_mut().chunks.is_empty() {
            let size = self.reserved.load(Relaxed);
            crate::sys::stack::with_usual_room(|| {
                let in_use =
                    std::mem::replace(self, Self::new(self.context.clone(), self.space, self.policy));
                self.context.release_later(Box::new(Draining(in_use)), size);
            });
        }
    }
}
