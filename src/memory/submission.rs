//! The queue that one operation runs on, and the temporary memory that it needs there.

use super::Engine;
use super::heap::{Heap, Location, WaitMode};
use crate::error::Result;
use crate::framework::{Buffer, Device, Framework, Pace, Place, Queue, Space, native, retry_wait};
use crate::stream::{Point, Points, Timeline};
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::Ordering::Relaxed;

pub const LARGEST_STAGING: usize = 32 << 20;
pub const BOUNCE_BYTES: usize = 64 << 10;
/// With the staging slabs, these stay within 128 MiB of pinned memory.
const MOST_BOUNCES: usize = 64;
/// Direct I/O needs whole pages.
const STAGING_ALIGNMENT: usize = 4096;
/// A caller that queues work faster than it runs waits once this much scratch is tied up.
const PENDING_SCRATCH: usize = 256 << 20;

/// A heap, and the place and size of a block from it.
type Lease<'a> = (&'a Heap, Location, usize);

/// A queue for one blocking call at a time, so that none waits behind unrelated work.
pub(super) struct SpareQueue {
    queue: Box<dyn Queue>,
    bounce: OnceCell<Option<Buffer>>,
}

pub struct Submission<'a> {
    pub engine: &'a Engine,
    pub queue: &'a dyn Queue,
    /// None if the caller waits for the work.
    timeline: Option<&'a Timeline>,
    spare: Option<&'a SpareQueue>,
    is_finished: Cell<bool>,
    leases: RefCell<Vec<Lease<'a>>>,
}

impl Engine {
    #[inline(always)]
    fn take_spare_queue(&self) -> Result<Box<SpareQueue>> {
        let spare = self.spare_queues.lock().pop();
        spare.map_or_else(
            || {
                Ok(Box::new(SpareQueue {
                    queue: self.context.new_queue(Pace::Foreground)?,
                    bounce: OnceCell::new(),
                }))
            },
            Ok,
        )
    }

    /// Runs `work` on `timeline`, which is this engine's; without one, on a spare queue to its end.
    #[inline(always)]
    pub fn submit<R>(
        &self,
        timeline: Option<&Timeline>,
        work: impl FnOnce(&Submission) -> Result<R>,
    ) -> Result<R> {
        crate::sync::assert_may_block();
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
        result.and_then(|value| finished.map(|()| value))
    }
}

impl<'a> Submission<'a> {
    pub fn is_blocking(&self) -> bool {
        self.timeline.is_none()
    }

    /// Says that nothing is left in the queue, and that nothing more will be put there.
    pub fn note_finished(&self) {
        self.is_finished.set(true);
    }

    /// `BOUNCE_BYTES` of pinned memory that come with a blocking submission, and cost nothing to get.
    #[inline]
    pub fn bounce(&self) -> Option<usize> {
        let pin = || {
            let may_pin = self.engine.bounce_attempts.fetch_add(1, Relaxed) < MOST_BOUNCES;
            may_pin.then(|| self.engine.context.allocate(Space::Pinned, BOUNCE_BYTES).ok()).flatten()
        };
        self.spare?.bounce.get_or_init(pin).as_ref().map(|buffer| buffer.place.address())
    }

    /// Never waits for other streams, which may themselves be waiting for this submission.
    fn lease(&self, heap: &'a Heap, size: usize) -> Result<Place> {
        let suballocation = heap.allocate(size, WaitMode::Poll).or_else(|error| {
            self.wait_for_own_work().ok_or(error).and_then(|()| heap.allocate(size, WaitMode::Poll))
        })?;
        self.leases.borrow_mut().push((heap, suballocation.location, size));
        Ok(heap.place(suballocation.location))
    }

    fn wait_for_own_work(&self) -> Option<()> {
        self.timeline?.now().wait().ok()
    }

    /// Device memory until the submission's work is over.
    pub fn scratch(&self, size: usize) -> Result<Place> {
        let scratch = &self.engine.scratch;
        if scratch.deferred_bytes() > PENDING_SCRATCH {
            scratch.reap(WaitMode::Poll);
            (scratch.deferred_bytes() > PENDING_SCRATCH).then(|| self.wait_for_own_work());
        }
        self.lease(scratch, size).or_else(|_| {
            self.engine.trim_pools(WaitMode::Poll);
            self.engine.context.finish_releases();
            self.lease(scratch, size)
        })
    }

    /// Pinned memory until the submission's work is over, if any is left.
    pub fn staging(&self, size: usize) -> Option<usize> {
        self.lease(&self.engine.staging, size.next_multiple_of(STAGING_ALIGNMENT)).ok().map(Place::address)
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
        while let Some((heap, location, size)) = self.leases.get_mut().pop() {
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
