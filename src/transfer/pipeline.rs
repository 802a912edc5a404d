//! Moves bytes between the host and a device through a ring of pinned memory.
//!
//! The transfer is one packed run of bytes, cut into granules. Threads claim granules in order and
//! copy them between the ring and the host's side. The calling thread alone talks to the driver: it
//! queues pieces of several granules, and opens further granules to the threads as fences pass.
//! When helpers are few it copies too, so one core is enough.

use super::Direction;
use crate::error::{Error, Result};
use crate::framework::native::bytes::{COPY_THREADS, Stores, publish};
use crate::framework::{Fence, retry_wait};
use crate::memory::{LARGEST_STAGING, Submission};
use crate::shard::Padded;
use crate::sync::{Backoff, poll};
use crate::sys::pages::Pages;
use crate::workers::{self, HelperGroup};
use once_cell::sync::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub const SMALLEST_GRANULE: usize = 32 << 10;
const LARGEST_GRANULE: usize = 128 << 10;
pub const LARGEST_PIECE: usize = 8 << 20;
const SMALLEST_RING: usize = 2 << 20;
/// Each thread must have this much to do.
const BYTES_PER_THREAD: usize = 64 << 10;
/// More threads than the bus needs slow it down: their bursts take its share of memory, and it runs at
/// half speed on lines that they still cache. So the group has this size, unless it falls behind.
const USUAL_THREADS: usize = 8;
const MORE_THREADS: usize = 12;
/// A long upload is packed with ordinary stores while it is this far ahead of the bus. They have then
/// reached the shared cache when the device reads them, which spares it main memory.
const CACHED_LEAD: usize = 16 << 20;
/// Not so its end, which nothing would push out of the cores' own caches.
const STREAMED_END: usize = 20 << 20;
const LONG_UPLOAD: usize = 128 << 20;
/// With this many helpers, the leader does better to watch the bus than to copy.
const ENOUGH_HELPERS: usize = 4;

pub trait HostSide: Sync {
    /// Copies these packed bytes to staging, or for `Out` from it.
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: usize, stores: Stores) -> Result;
}

pub trait DeviceSide {
    /// Queues the copy of these packed bytes from staging, or for `Out` to it.
    fn enqueue(
        &self,
        submission: &Submission,
        direction: Direction,
        packed: Range<usize>,
        staging: usize,
    ) -> Result;
}

/// What the threads share. Counts are in granules.
struct Ring<'a> {
    host: &'a dyn HostSide,
    direction: Direction,
    size: usize,
    granule: usize,
    count: usize,
    address: usize,
    /// For each slot, one more than the last granule that a thread finished there.
    slots: Box<[AtomicUsize]>,
    claimed: Padded<AtomicUsize>,
    /// Granules below this may be claimed.
    open: Padded<AtomicUsize>,
    /// How many helpers should leave.
    surplus: AtomicUsize,
    failure: OnceCell<Error>,
}

impl Ring<'_> {
    fn bytes(&self, granules: Range<usize>) -> Range<usize> {
        granules.start * self.granule..self.size.min(granules.end * self.granule)
    }

    fn staging(&self, granule: usize) -> usize {
        self.address + granule % self.slots.len() * self.granule
    }

    fn is_long_upload(&self) -> bool {
        self.direction == Direction::In && self.size >= LONG_UPLOAD
    }

    fn fewest_threads(&self) -> usize {
        match self.direction {
            // A thread that left would strand what it has packed in its own cache.
            _ if self.is_long_upload() => COPY_THREADS,
            // An upload that fits the ring has no fences to tell that it is behind.
            Direction::In if self.slots.len() == self.count => MORE_THREADS,
            _ => USUAL_THREADS,
        }
    }

    fn stores(&self, granule: usize) -> Stores {
        let lead = (granule + self.slots.len()).saturating_sub(self.open.0.load(Relaxed)) * self.granule;
        let is_midway = self.is_long_upload() && granule * self.granule + STREAMED_END < self.size;
        if is_midway && lead >= CACHED_LEAD { Stores::Cached } else { Stores::Streaming }
    }

    fn is_over(&self) -> bool {
        self.claimed.0.load(Relaxed) == self.count || self.failure.get().is_some()
    }

    fn backlog(&self) -> usize {
        self.open.0.load(Acquire).saturating_sub(self.claimed.0.load(Relaxed))
    }

    /// False if no granule is open.
    fn copy_one(&self) -> bool {
        let claim = |next| (next < self.open.0.load(Acquire)).then_some(next + 1);
        let Ok(granule) = self.claimed.0.fetch_update(Relaxed, Relaxed, claim) else { return false };
        let stores = self.stores(granule);
        let copied = self.host.exchange(
            self.direction,
            self.bytes(granule..granule + 1),
            self.staging(granule),
            stores,
        );
        publish(stores);
        match copied {
            Ok(()) => self.slots[granule % self.slots.len()].store(granule + 1, Release),
            Err(error) => drop(self.failure.set(error)),
        }
        true
    }

    /// Leaves when the device stalls; the leader invites helpers again when it moves.
    fn help(&self) {
        while poll(workers::LINGER, || self.is_over() || self.backlog() > 0) && !self.is_over() {
            self.copy_one();
            if self.surplus.fetch_update(Relaxed, Relaxed, |surplus| surplus.checked_sub(1)).is_ok() {
                return;
            }
        }
    }
}

struct Leader<'a, 'queue> {
    ring: &'a Ring<'a>,
    submission: &'a Submission<'queue>,
    device: &'a dyn DeviceSide,
    group: &'a HelperGroup<'a>,
    threads: usize,
    /// Granules below this are copied on the host's side.
    copied: usize,
    /// Granules below this are in the queue.
    queued: usize,
    /// Fences, each with the value that `Ring::open` takes when it has passed.
    in_flight: VecDeque<(usize, Arc<dyn Fence>)>,
}

impl Leader<'_, '_> {
    fn is_upload(&self) -> bool {
        self.ring.direction == Direction::In
    }

    /// The end of the next piece, if it can be queued now. The bus idles for microseconds between
    /// pieces, but the first and last cannot overlap with copying; so they grow, and shrink again.
    fn next_piece(&self) -> Option<usize> {
        let (ring, slots) = (self.ring, self.ring.slots.len());
        let smallest = self.submission.engine.device.traits.worthwhile_copy.div_ceil(ring.granule);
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
        let ring = self.ring;
        let left = ring.bytes(ring.claimed.0.load(Relaxed)..ring.count).len();
        ring.surplus.store((self.group.helpers() + 1).saturating_sub(self.threads), Relaxed);
        self.group.invite(self.threads.min(left / BYTES_PER_THREAD).saturating_sub(1));
    }

    /// Called as a fence passes.
    fn resize_group(&mut self) {
        let ring = self.ring;
        let (is_behind, is_ahead) = match ring.direction {
            Direction::In => (self.in_flight.len() < 2, self.in_flight.len() > 2),
            Direction::Out => (ring.backlog() > ring.slots.len() / 3, ring.backlog() == 0),
        };
        self.threads = (self.threads + usize::from(is_behind) - usize::from(is_ahead))
            .clamp(ring.fewest_threads(), COPY_THREADS);
    }

    fn enqueue(&mut self, end: usize) -> Result {
        let (ring, slots) = (self.ring, self.ring.slots.len());
        self.device.enqueue(
            self.submission,
            ring.direction,
            ring.bytes(self.queued..end),
            ring.staging(self.queued),
        )?;
        if !self.is_upload() {
            self.in_flight.push_back((end, self.submission.queue.record()?));
        } else if self.queued + slots < ring.count {
            self.in_flight.push_back((ring.count.min(end + slots), self.submission.queue.record()?));
        }
        self.queued = end;
        Ok(())
    }

    fn retire(&mut self) {
        if let Some((open, _)) = self.in_flight.pop_front() {
            self.resize_group();
            self.ring.open.0.store(open, Release);
            self.invite();
        }
    }

    fn lead(&mut self) -> Result {
        let (ring, mut backoff) = (self.ring, Backoff::default());
        // A download's first piece should be on its way while helpers wake.
        if let Some(end) = self.next_piece() {
            self.enqueue(end)?;
        }
        self.invite();
        loop {
            while ring.slots[self.copied % ring.slots.len()].load(Acquire) == self.copied + 1 {
                self.copied += 1;
            }
            if let Some(error) = ring.failure.get() {
                return Err(error.clone());
            }
            if self.queued == ring.count && self.copied == ring.count {
                return Ok(());
            }
            let piece = self.next_piece();
            // While threads have nothing to copy, news of the bus matters more than a longer queue.
            let is_starved = ring.backlog() <= self.group.helpers();
            let fence = self.in_flight.front().map(|(_, fence)| fence);
            if (piece.is_none() || is_starved) && fence.map_or(Ok(false), |fence| fence.is_done())? {
                self.retire();
            } else if let Some(end) = piece {
                self.enqueue(end)?;
            } else if (fence.is_none() || self.group.helpers() < ENOUGH_HELPERS) && ring.copy_one() {
            } else if let Some(fence) =
                fence.filter(|_| !self.is_upload() || self.copied == ring.open.0.load(Relaxed))
            {
                fence.wait()?;
                self.retire();
            } else {
                self.group.check();
                backoff.pause();
                continue;
            }
            backoff = Backoff::default();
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
) -> Result {
    let granule = (size / 32).clamp(SMALLEST_GRANULE, LARGEST_GRANULE).next_power_of_two();
    let wanted = size.min(LARGEST_STAGING);
    // Concurrent transfers settle for less, and when staging runs out, for ordinary memory.
    let mut rooms = [wanted, wanted / 4].into_iter().filter(|room| *room == size || *room >= SMALLEST_RING);
    let mut unpinned = None;
    let (address, room) = match rooms.find_map(|room| Some((submission.staging(room)?, room))) {
        Some(staging) => staging,
        None => (unpinned.insert(Pages::map(size.min(SMALLEST_RING))?).address(), size.min(SMALLEST_RING)),
    };
    let count = size.div_ceil(granule);
    let slots = if room == size { count } else { room / granule };
    let ring = Ring {
        host,
        direction,
        size,
        granule,
        count,
        address,
        slots: (0..slots).map(|_| AtomicUsize::new(0)).collect(),
        claimed: Padded(0.into()),
        open: Padded(if direction == Direction::In { slots } else { 0 }.into()),
        surplus: 0.into(),
        failure: OnceCell::new(),
    };
    let result = workers::with_helpers(&|| ring.help(), |group| {
        let threads = ring.fewest_threads();
        let mut leader = Leader {
            ring: &ring,
            submission,
            device,
            group,
            threads,
            copied: 0,
            queued: 0,
            in_flight: VecDeque::new(),
        };
        // Helpers stop at a failure.
        leader.lead().inspect_err(|error| drop(ring.failure.set(error.clone())))
    });
    if unpinned.is_some() {
        return result.and(retry_wait(|| submission.queue.finish()));
    }
    if direction == Direction::Out && result.is_ok() {
        submission.note_finished();
    }
    result
}
