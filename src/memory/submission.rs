//! The queue that one operation runs on, and the temporary memory that it needs there.

use super::Engine;
use super::heap::{Heap, Location, WaitMode};
use crate::error::{Error, Result};
use crate::framework::{Buffer, Device, Framework, Pace, Place, Queue, Space, native, retry_wait};
use crate::stream::{Point, Points, Timeline};
use crate::sync::assert_may_block;
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

pub const LARGEST_STAGING: usize = 32 << 20;
/// Direct I/O needs whole pages.
const STAGING_ALIGNMENT: usize = 4096;
/// A caller that queues work faster than it runs waits once this much scratch is tied up.
const PENDING_SCRATCH: usize = 256 << 20;

/// A block of staging or scratch, and its size.
type Lease = (Space, Location, usize);

/// A block that a graph uses on each replay.
struct GraphLease(Arc<Heap>, Location, usize);

impl Drop for GraphLease {
    fn drop(&mut self) {
        self.0.free(self.1, self.2, Points::default());
    }
}

/// A queue for one blocking call at a time, so that none waits behind unrelated work.
pub(super) struct SpareQueue {
    queue: Box<dyn Queue>,
    buffer: OnceCell<Option<Buffer>>,
}

pub struct Submission<'a> {
    pub engine: &'a Engine,
    pub queue: &'a dyn Queue,
    /// None if the caller waits for the work.
    timeline: Option<&'a Timeline>,
    spare: Option<&'a SpareQueue>,
    is_finished: Cell<bool>,
    leases: RefCell<Vec<Lease>>,
}

impl Engine {
    fn heap(&self, space: Space) -> &Arc<Heap> {
        if space == Space::Pinned { &self.staging } else { &self.scratch }
    }

    #[inline(always)]
    fn take_spare_queue(&self) -> Result<Box<SpareQueue>> {
        if let Some(spare) = self.spare_queues.lock().pop() {
            return Ok(spare);
        }
        Ok(Box::new(SpareQueue { queue: self.context.new_queue(Pace::Foreground)?, buffer: OnceCell::new() }))
    }

    /// Makes sure of a spare queue. A full device may have none to give, and eviction needs one.
    pub fn prepare_spare_queue(&self) -> Result {
        if self.device.framework != Framework::Native {
            let spare = self.take_spare_queue()?;
            self.spare_queues.lock().push(spare);
        }
        Ok(())
    }

    /// Runs `work` on `timeline`, which is this engine's; without one, on a spare queue to its end.
    #[inline(always)]
    pub fn submit<R>(
        &self,
        timeline: Option<&Timeline>,
        work: impl FnOnce(&Submission) -> Result<R>,
    ) -> Result<R> {
        assert_may_block();
        let is_native = self.device.framework == Framework::Native;
        let spare = if timeline.is_none() && !is_native { Some(self.take_spare_queue()?) } else { None };
        let queue = match (timeline, &spare) {
            (Some(timeline), _) => timeline.queue(),
            (None, Some(spare)) => &*spare.queue,
            (None, None) => native::inline_queue(),
        };
        let (is_finished, leases) = Default::default();
        let submission =
            Submission { engine: self, queue, timeline, spare: spare.as_deref(), is_finished, leases };
        let result = work(&submission);
        // Also after a failure: what was queued before it still uses the caller's memory.
        let finished = if timeline.is_some() || submission.is_finished.get() {
            Ok(())
        } else {
            retry_wait(|| queue.finish())
        };
        drop(submission);
        if let Some(queue) = spare {
            self.spare_queues.lock().push(queue);
        }
        result.and_then(|value| finished.map(|()| value).map_err(Error::for_good))
    }
}

impl Submission<'_> {
    pub fn is_blocking(&self) -> bool {
        self.timeline.is_none()
    }

    /// Says that nothing is left in the queue, and that nothing more will be put there.
    pub fn note_finished(&self) {
        self.is_finished.set(true);
    }

    /// A buffer that stays with a blocking submission's queue, so that only its first user makes it.
    #[inline]
    pub fn queue_buffer(&self, make: impl FnOnce() -> Option<Buffer>) -> Option<&Buffer> {
        self.spare?.buffer.get_or_init(make).as_ref()
    }

    fn is_capturing(&self) -> bool {
        self.timeline.is_some() && self.queue.is_capturing()
    }

    /// Never waits for other streams, which may themselves be waiting for this submission.
    fn lease(&self, space: Space, size: usize) -> Result<Place> {
        let heap = self.engine.heap(space);
        let location = match heap.allocate(size, false, WaitMode::Poll) {
            Err(_) if self.wait_for_own_work() => heap.allocate(size, false, WaitMode::Poll),
            result => result,
        }?
        .location;
        if self.is_capturing() {
            self.queue.keep_for_graph(Box::new(GraphLease(heap.clone(), location, size)))?;
        } else {
            self.leases.borrow_mut().push((space, location, size));
        }
        Ok(heap.place(location))
    }

    /// Waits for the stream, so that its earlier leases end. False if there is none that may be waited for.
    fn wait_for_own_work(&self) -> bool {
        !self.is_capturing() && self.timeline.is_some_and(|timeline| timeline.now().wait().is_ok())
    }

    /// Device memory until the submission's work is over, or the graph that records it is gone.
    pub fn scratch(&self, size: usize) -> Result<Place> {
        let scratch = &self.engine.scratch;
        if scratch.deferred_bytes() > PENDING_SCRATCH {
            scratch.reap(WaitMode::Poll);
        }
        if scratch.deferred_bytes() > PENDING_SCRATCH {
            self.wait_for_own_work();
        }
        self.lease(Space::Device, size).or_else(|_| {
            self.engine.return_finished_idle();
            self.lease(Space::Device, size)
        })
    }

    /// Pinned memory for as long as `scratch`, if any is left.
    pub fn staging(&self, size: usize) -> Option<usize> {
        self.lease(Space::Pinned, size.next_multiple_of(STAGING_ALIGNMENT)).ok().map(Place::address)
    }

    /// Lets another framework's device reach staging memory too, if it can.
    pub fn share_staging(&self, address: usize, device: &'static Device) {
        self.engine.staging.pin(address, device);
    }
}

impl Drop for Submission<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.leases.get_mut().is_empty() {
            self.end_leases();
        }
    }
}

impl Submission<'_> {
    fn end_leases(&mut self) {
        while let Some((space, location, size)) = self.leases.get_mut().pop() {
            let heap = self.engine.heap(space);
            match self.timeline {
                // Deferred even on the device: the next user must not wait behind this stream.
                Some(timeline) => heap.defer(location, size, timeline.now(), Points::default()),
                // Deferred so that the next transfer gets other lines: a device writes less than half as
                // fast to those that a core still has in its cache.
                None if heap.is_host => heap.defer(location, size, Point::NONE, Points::default()),
                None => heap.free(location, size, Points::default()),
            }
        }
    }
}
