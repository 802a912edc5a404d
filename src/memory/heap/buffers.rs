//! Taking a heap's buffers from the driver, and giving them back.
//!
//! A driver may wait for the whole device when it frees a buffer. So unless the caller asks to wait,
//! buffers go back through `Context::release_later`.

use super::{Heap, Location, Policy, Suballocation, WaitMode};
use crate::error::Result;
use crate::framework::{Buffer, Device, Framework, Space, on_drop, retry_wait};
use crate::memory::decay;
use crate::memory::store::{Chunk, Store, Wish};
use crate::stream::Point;
use crate::sync::Backoff;
use once_cell::sync::OnceCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Bytes that count in `Heap::releasing` until this is dropped.
struct Releasing(Arc<AtomicUsize>, usize);

impl Drop for Releasing {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

/// Counts its thread in `Heap::handlers` until it is dropped.
pub(super) struct Handling<'a>(&'a Heap);

impl Drop for Handling<'_> {
    fn drop(&mut self) {
        self.0.handlers.fetch_sub(1, SeqCst);
        self.0.has_fewer_handlers.notify_all();
    }
}

impl Heap {
    /// Comes before free memory is taken off its lists, so that no other thread takes the heap for full.
    pub(super) fn handle_free_memory(&self) -> Handling<'_> {
        self.handlers.fetch_add(1, SeqCst);
        Handling(self)
    }

    /// Takes a new buffer for the block, and sheds the idle ones that the demand then leaves no room for.
    pub(super) fn grow(&self, mut wish: Wish) -> Result<Suballocation> {
        let mut store = self.store.lock();
        if store.demand.forget_old_surplus() {
            wish.earlier = None;
        }
        let will_shed = self.reserved.load(Relaxed) + wish.wanted > store.demand.most_reserved();
        let size = store.buffer_for(wish, will_shed && store.idle_bytes > 0).min(self.capacity());
        drop(store);
        // In this order, since a driver that is busy with a release would keep this thread waiting.
        let found = self.grow_by(size.max(wish.least), wish)?;
        let (_handling, mut store) = (self.handle_free_memory(), self.store.lock());
        let excess = self.reserved.load(Relaxed).saturating_sub(store.demand.most_reserved());
        if excess > 0 && store.idle_bytes > 0 && !matches!(self.policy, Policy::Fixed { .. }) {
            // A loop would only ask again for what it has used in its last round.
            let shed = store
                .take_oldest(excess, |_, frees| wish.earlier.is_none_or(|earlier| frees <= earlier.frees));
            drop(store);
            self.release_in_background(shed, WaitMode::Poll);
        }
        Ok(found)
    }

    pub(super) fn grow_by(&self, size: usize, wish: Wish) -> Result<Suballocation> {
        let address = self.reserve(size, || self.context.allocate(self.space, size))?;
        let take = |store: &mut Store, wish: Wish| {
            store.demand.note_growth(self.reserved.load(Relaxed), wish.earlier.is_some());
            store.take_from_buffer(address, Point::NONE, wish)
        };
        let found = self.take(wish, take);
        let found =
            found.ok_or_else(|| error!(OutOfMemory, "no host memory to keep track of another block"))?;
        Ok(Suballocation { is_zeroed: self.context.device().framework == Framework::Native, ..found })
    }

    pub(super) fn allocate_unpooled(&self, size: usize) -> Result<Suballocation> {
        let device = self.context.device();
        let is_ordinary = self.is_host && device.traits.shares_host_memory;
        let allocate =
            || if is_ordinary { Buffer::from_malloc(size) } else { self.context.allocate(self.space, size) };
        let address = self
            .reserve(size, allocate)
            .map_err(|error| error.during(format_args!("allocating {size} bytes on {device}")))?;
        let found = self.store.lock().take_from_buffer(address, Point::NONE, Wish::block(size, false));
        Ok(found.expect("it is taken whole").0)
    }

    /// Takes `size` bytes from the driver.
    fn reserve(&self, size: usize, allocate: impl FnOnce() -> Result<Buffer>) -> Result<usize> {
        let limit = self.limit;
        let claim =
            self.reserved.try_update(SeqCst, SeqCst, |held| (size <= limit - held).then(|| held + size));
        claim
            .map_err(|held| error!(OutOfMemory, "no room: {held} of the limit of {limit} bytes are taken"))?;
        // The limit also covers buffers that are still on their way back to the driver.
        let mut backoff = Backoff::default();
        while self.reserved.load(SeqCst) + self.releasing.load(SeqCst) > limit {
            self.context.finish_releases();
            backoff.pause();
        }
        let share = self.budget.map(|budget| budget.take(size)).transpose();
        let (_share, buffer) = share.and_then(|share| Ok((share, allocate()?))).map_err(|error| {
            self.reserved.fetch_sub(size, Relaxed);
            // Room on the device is no help to host memory.
            if self.space == Space::Device { error.refusing(size) } else { error.for_good() }
        })?;
        let address = buffer.place.address();
        let chunk = Chunk { pin: OnceCell::new(), size, buffer: Arc::new(buffer), _share };
        self.store.lock().chunks.insert(address, Arc::new(chunk));
        self.driver_allocations.fetch_add(1, Relaxed);
        Ok(address)
    }

    /// Takes a buffer off the books. Dropping the result gives it to the driver.
    fn remove(&self, address: usize) -> (Arc<Chunk>, Releasing) {
        let chunk = self.store.lock().chunks.remove(&address).expect("the buffer is the heap's");
        let size = chunk.size;
        self.releasing.fetch_add(size, SeqCst);
        self.reserved.fetch_sub(size, SeqCst);
        (chunk, Releasing(self.releasing.clone(), size))
    }

    /// Its work is over.
    fn release(&self, address: usize, wait_mode: WaitMode) {
        let removed = self.remove(address);
        if wait_mode != WaitMode::Wait {
            let size = removed.0.size;
            self.context.release_later(Box::new(removed), size);
        }
    }

    /// Frees a block that is a whole buffer, and whose work is over, to the driver.
    pub(super) fn release_block(&self, location: Location, wait_mode: WaitMode) {
        let _handling = self.handle_free_memory();
        self.store.lock().note_whole_freed(location.address);
        self.release(location.address, wait_mode);
    }

    /// Releases the buffers without waiting. One that is still in use stays, unless the context's own
    /// thread can wait for it.
    pub(super) fn release_in_background(&self, buffers: Vec<(usize, Point)>, wait_mode: WaitMode) {
        let all_work = self.context.whole_device_queue().and_then(|queue| queue.record().ok());
        for (address, pending) in buffers {
            match all_work.clone().filter(|_| !pending.is_none()) {
                Some(fence) => {
                    // Work that has failed runs no more.
                    let (wait, removed) =
                        (on_drop(move || _ = retry_wait(|| fence.wait())), self.remove(address));
                    let size = removed.0.size;
                    self.context.release_later(Box::new((wait, removed)), size);
                }
                None if wait_mode.is_over(pending) => self.release(address, wait_mode),
                // As the oldest, so that the next tick tries again.
                None => self.store.lock().put_idle(address, pending, 0),
            }
        }
    }

    /// Returns idle memory to the driver, and forgets the demand for it.
    pub fn trim(&self, wait_mode: WaitMode) {
        self.return_idle(wait_mode);
        self.store.lock().demand.forget_beyond(self.reserved.load(Relaxed), false);
    }

    /// Returns idle memory to the driver.
    pub fn return_idle(&self, wait_mode: WaitMode) {
        self.release_idle(wait_mode);
        if wait_mode == WaitMode::Wait && self.handlers.load(SeqCst) > 0 {
            self.has_fewer_handlers.wait_until(Duration::ZERO, || self.handlers.load(SeqCst) == 0);
            self.release_idle(wait_mode);
        }
        // Only for its own buffers, since a release waits for the whole device.
        if wait_mode == WaitMode::Wait && self.releasing.load(SeqCst) > 0 {
            self.context.finish_releases();
        }
    }

    fn release_idle(&self, wait_mode: WaitMode) {
        let _handling = self.handle_free_memory();
        self.gather_free_memory(wait_mode);
        let idle = self.store.lock().take_oldest(usize::MAX, |_, _| true);
        for (address, pending) in idle {
            if wait_mode.is_over(pending) {
                self.release(address, wait_mode);
            } else {
                self.store.lock().put_idle(address, pending, decay::now());
            }
        }
    }

    /// Pins the buffer that holds the caller's block at `address`, until it goes back to its driver.
    pub fn pin(&self, address: usize, device: &'static Device) {
        let store = self.store.lock();
        let Some((&start, chunk)) = store.chunks.range(..=address).next_back() else { return };
        let chunk = chunk.clone();
        drop(store);
        chunk.pin.get_or_init(|| {
            crate::sys::pages::hide_from_children(start, chunk.size);
            device.pin(chunk.buffer.clone(), chunk.size).ok()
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
