//! Moves bytes between the host and a device through a ring of pinned memory.
//!
//! Threads copy between the host's side and the `Ring`. The calling thread alone talks to the driver:
//! it queues pieces of several granules, and opens further granules to the threads as fences pass.
//! When helpers are few or behind it copies too, so one core is enough.

#[cfg(all(test, shuttle))]
mod model;

use super::Direction;
use super::ring::{HostSide, Ring};
use super::span::{HostBuffer, Span};
use crate::error::Result;
use crate::framework::{Fence, retry_wait};
use crate::memory::{LARGEST_STAGING, Submission};
use crate::workers::{self, Help, HelperGroup};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub const SMALLEST_GRANULE: usize = 32 << 10;
const LARGEST_GRANULE: usize = 128 << 10;
pub const LARGEST_PIECE: usize = 8 << 20;
const SMALLEST_RING: usize = 2 << 20;
/// Each thread must have this much to do.
const BYTES_PER_THREAD: usize = 32 << 10;
const FEWEST_THREADS: usize = 2;
/// With this many helpers, the calling thread does better to watch the bus, unless they are behind.
const ENOUGH_HELPERS: usize = 4;

pub trait DeviceSide {
    /// Queues the copy of these packed bytes from staging, or for `Out` to it.
    fn enqueue(&self, direction: Direction, packed: Range<usize>, staging: Span) -> Result;
}

/// The calling thread's part. Counts are in granules.
struct Scheduler<'a> {
    ring: &'a Ring<'a>,
    device: &'a dyn DeviceSide,
    record_fence: &'a dyn Fn() -> Result<Arc<dyn Fence>>,
    smallest_piece: usize,
    group: &'a HelperGroup<'a>,
    threads: usize,
    /// The ring's backlog when the last fence passed.
    last_backlog: usize,
    /// How many this thread has copied itself.
    own_granules: usize,
    /// Granules below this are copied on the host's side.
    copied: usize,
    /// Granules below this are in the queue.
    queued: usize,
    /// Fences, each with how many granules are open once it has passed.
    in_flight: VecDeque<(usize, Arc<dyn Fence>)>,
}

impl<'a> Scheduler<'a> {
    fn new(
        ring: &'a Ring,
        device: &'a dyn DeviceSide,
        record_fence: &'a dyn Fn() -> Result<Arc<dyn Fence>>,
        smallest_piece: usize,
        group: &'a HelperGroup,
    ) -> Self {
        Self {
            ring,
            device,
            record_fence,
            smallest_piece,
            group,
            threads: *ring.threads().start(),
            last_backlog: 0,
            own_granules: 0,
            copied: 0,
            queued: 0,
            in_flight: VecDeque::new(),
        }
    }

    fn is_upload(&self) -> bool {
        self.ring.direction == Direction::In
    }

    /// The end of the next piece, if it can be queued now. Large pieces keep the bus busy, but the
    /// first and the last cannot overlap with copying. So pieces grow, and then shrink again.
    fn next_piece(&self) -> Option<usize> {
        let (ring, slots, smallest) = (self.ring, self.ring.slots(), self.smallest_piece);
        let largest =
            if self.is_upload() { LARGEST_PIECE } else { LARGEST_PIECE.min(16 * smallest * ring.granule) };
        let largest = (largest / ring.granule).min(if slots < ring.count { slots / 4 } else { slots });
        let left = (ring.count - self.queued) / 2;
        let wanted = self.queued.min(left).max(smallest).min(largest);
        let wrap = ring.count.min((self.queued / slots + 1) * slots);
        let end = wrap.min(self.queued + wanted);
        match ring.direction {
            _ if self.queued == ring.count => None,
            Direction::In => (end <= self.copied).then(|| self.copied.min(wrap).min(self.queued + largest)),
            Direction::Out => (end <= self.copied + slots).then_some(end),
        }
    }

    fn invite(&self) {
        self.ring.dismiss((self.group.helpers() + 1).saturating_sub(self.threads));
        let left = self.ring.unclaimed_bytes();
        self.group.invite(self.threads.min(left / BYTES_PER_THREAD).saturating_sub(1));
    }

    /// Called as a fence passes.
    fn resize_group(&mut self) {
        let (backlog, bounds) = (self.ring.backlog(), self.ring.threads());
        let (is_behind, is_ahead) = match self.ring.direction {
            Direction::In => (backlog > 0 && self.in_flight.len() < 2, self.in_flight.len() > 2),
            Direction::Out => (backlog > self.last_backlog.max(self.threads), backlog == 0),
        };
        self.last_backlog = backlog;
        // While an invited helper is missing, a further one would come no sooner.
        let grows = is_behind && self.group.helpers() + 1 >= self.threads;
        // Once around the ring, a download has shown what the bus needs, and a slow one needs few.
        let has_settled = !self.is_upload() && self.copied > self.ring.slots();
        let fewest = if has_settled { FEWEST_THREADS } else { *bounds.start() };
        self.threads =
            (self.threads + usize::from(grows) - usize::from(is_ahead)).clamp(fewest, *bounds.end());
    }

    fn should_copy(&self) -> bool {
        let helpers = self.group.helpers();
        self.in_flight.is_empty() || helpers < ENOUGH_HELPERS || self.ring.backlog() > 2 * helpers
    }

    fn enqueue(&mut self, end: usize) -> Result {
        let (ring, slots) = (self.ring, self.ring.slots());
        self.device.enqueue(ring.direction, ring.bytes(self.queued..end), ring.staging(self.queued..end))?;
        if !self.is_upload() {
            self.in_flight.push_back((end, (self.record_fence)()?));
        } else if self.queued + slots < ring.count {
            self.in_flight.push_back((ring.count.min(end + slots), (self.record_fence)()?));
        }
        self.queued = end;
        Ok(())
    }

    fn retire(&mut self) {
        if let Some((open, _)) = self.in_flight.pop_front() {
            self.resize_group();
            self.ring.open_up_to(open);
            self.invite();
        }
    }

    /// Gives the bytes that this thread has copied itself.
    fn run(&mut self) -> Result<usize> {
        // Helpers stop at a failure.
        self.run_until_done().inspect_err(|error| self.ring.fail(error.clone()))?;
        Ok(self.ring.bytes(0..self.own_granules).len())
    }

    fn run_until_done(&mut self) -> Result {
        let (ring, group, mut wait) = (self.ring, self.group, None);
        // A download's first piece should be on its way while helpers wake.
        if let Some(end) = self.next_piece() {
            self.enqueue(end)?;
        }
        self.invite();
        loop {
            while ring.is_copied(self.copied) {
                self.copied += 1;
            }
            ring.check()?;
            if self.queued == ring.count && self.copied == ring.count {
                return Ok(());
            }
            let piece = self.next_piece();
            // While threads have nothing to copy, news of the bus matters more than a longer queue.
            let is_starved = ring.backlog() <= self.group.helpers();
            let fence = self.in_flight.front().map(|(_, fence)| fence);
            if (piece.is_none() || is_starved) && fence.map_or(Ok(false), |fence| fence.is_done())? {
                wait = None;
                self.retire();
            } else if let Some(end) = piece {
                wait = None;
                self.enqueue(end)?;
            } else if self.should_copy() && ring.copy_one() {
                wait = None;
                self.own_granules += 1;
            } else if let Some(fence) = fence.filter(|_| !self.is_upload() || self.copied == ring.opened()) {
                wait = None;
                fence.wait()?;
                self.retire();
            } else {
                group.check();
                wait.get_or_insert_with(|| group.wait()).pause();
            }
        }
    }
}

/// Returns when the host's side is done with. An upload may leave its last pieces in the queue.
pub fn run(
    submission: &Submission,
    direction: Direction,
    size: usize,
    host: &dyn HostSide,
    device: &dyn DeviceSide,
) -> Result<Help> {
    let granule = (size / 32).clamp(SMALLEST_GRANULE, LARGEST_GRANULE).next_power_of_two();
    let wanted = size.min(LARGEST_STAGING);
    // Concurrent transfers settle for less, and when staging runs out, for ordinary memory.
    let sizes = [wanted, wanted / 4].into_iter().filter(|room| *room == size || *room >= SMALLEST_RING);
    let buffer = HostBuffer::lease(submission, sizes, size.min(SMALLEST_RING))?;
    let ring = Ring::new(host, direction, size, granule, buffer.span());
    let smallest_piece = submission.engine.device.traits.worthwhile_copy.div_ceil(granule);
    let (own_bytes, delay) = workers::with_helpers(&|| ring.help(), |group| {
        Scheduler::new(&ring, device, &|| submission.queue.record(), smallest_piece, group).run()
    });
    let result = own_bytes.map(|own_bytes| Help { bytes: size - own_bytes, delay });
    if !buffer.is_pinned() {
        let finished = retry_wait(|| submission.queue.finish());
        return result.and_then(|help| finished.map(|()| help));
    }
    if direction == Direction::Out && result.is_ok() {
        submission.note_finished();
    }
    result
}
