//! The ring of staging memory that the threads of one transfer share.
//!
//! The transfer is one packed run of bytes, cut into granules, which take turns in the ring's slots.
//! Threads claim the open granules in order, and copy them between their slots and the host's side.

use super::Direction;
use super::span::Span;
use crate::error::{Error, Result};
use crate::framework::native::bytes::{Stores, publish};
use crate::shard::Padded;
use crate::sync::assert_may_block;
use once_cell::sync::OnceCell;
#[cfg(all(test, shuttle))]
use shuttle::sync::atomic::AtomicUsize;
use std::ops::{Range, RangeInclusive};
#[cfg(not(all(test, shuttle)))]
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// Threads count the caller. Those beyond what the bus needs waste CPU time, and even slow the bus down:
/// they take its share of memory bandwidth, and it runs at half speed on lines that they still cache.
const DOWNLOAD_THREADS: usize = 5;
const UPLOAD_THREADS: usize = 7;
/// A group that falls behind grows up to here.
const MOST_THREADS: usize = 10;
/// Below this size much of the time goes to the first and last pieces, which more threads shorten.
const SHORT_TRANSFER: usize = 16 << 20;
const SHORT_DOWNLOAD_THREADS: usize = 8;
const SHORT_UPLOAD_THREADS: usize = 12;
/// How long a helper waits for the bus before it leaves. It is invited again when the bus moves on.
const PATIENCE: Duration = Duration::from_micros(20);
/// A long upload is packed with ordinary stores while it is this far ahead of the bus. They have then
/// reached the shared cache when the device reads them, which spares it main memory.
const CACHED_LEAD: usize = 16 << 20;
/// The end of a long upload is streamed, since no later stores would push it out of the cores' caches.
const STREAMED_END: usize = 20 << 20;
const LONG_UPLOAD: usize = 128 << 20;

pub trait HostSide: Sync {
    /// Copies these packed bytes to staging, or for `Out` from it.
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: Span, stores: Stores) -> Result;
}

/// Counts are in granules.
pub struct Ring<'a> {
    host: &'a dyn HostSide,
    pub direction: Direction,
    size: usize,
    pub granule: usize,
    pub count: usize,
    buffer: Span<'a>,
    /// For each slot, one more than the last granule that a thread finished there.
    slots: Box<[AtomicUsize]>,
    claimed: Padded<AtomicUsize>,
    /// Granules below this may be claimed.
    open: Padded<AtomicUsize>,
    /// How many helpers should leave.
    surplus: AtomicUsize,
    failure: OnceCell<Error>,
}

impl<'a> Ring<'a> {
    pub fn new(
        host: &'a dyn HostSide,
        direction: Direction,
        size: usize,
        granule: usize,
        buffer: Span<'a>,
    ) -> Self {
        let count = size.div_ceil(granule);
        let slots = if buffer.size() == size { count } else { buffer.size() / granule };
        Self {
            host,
            direction,
            size,
            granule,
            count,
            buffer,
            slots: (0..slots).map(|_| AtomicUsize::new(0)).collect(),
            claimed: Padded(0.into()),
            open: Padded(if direction == Direction::In { slots } else { 0 }.into()),
            surplus: 0.into(),
            failure: OnceCell::new(),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self, granules: Range<usize>) -> Range<usize> {
        granules.start * self.granule..self.size.min(granules.end * self.granule)
    }

    /// The slots of granules that do not wrap around the ring's end.
    pub fn staging(&self, granules: Range<usize>) -> Span<'a> {
        let start = granules.start % self.slots.len() * self.granule;
        self.buffer.slice(start..start + self.bytes(granules).len())
    }

    pub fn is_copied(&self, granule: usize) -> bool {
        self.slots[granule % self.slots.len()].load(Acquire) == granule + 1
    }

    pub fn opened(&self) -> usize {
        self.open.0.load(Relaxed)
    }

    pub fn open_up_to(&self, end: usize) {
        self.open.0.store(end, Release);
    }

    pub fn unclaimed_bytes(&self) -> usize {
        self.bytes(self.claimed.0.load(Relaxed)..self.count).len()
    }

    pub fn dismiss(&self, helpers: usize) {
        self.surplus.store(helpers, Relaxed);
    }

    /// Stops all threads. The first failure is the transfer's.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
    }

    pub fn check(&self) -> Result {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn is_long_upload(&self) -> bool {
        self.direction == Direction::In && self.size >= LONG_UPLOAD
    }

    /// How many threads the transfer starts with, and how many it may grow to.
    pub fn threads(&self) -> RangeInclusive<usize> {
        let fewest = match self.direction {
            // A thread that left would strand what it has packed in its own cache.
            _ if self.is_long_upload() => MOST_THREADS,
            Direction::In if self.size < SHORT_TRANSFER => SHORT_UPLOAD_THREADS,
            Direction::Out if self.size < SHORT_TRANSFER => SHORT_DOWNLOAD_THREADS,
            Direction::In => UPLOAD_THREADS,
            Direction::Out => DOWNLOAD_THREADS,
        };
        fewest..=fewest.max(MOST_THREADS)
    }

    fn stores(&self, granule: usize) -> Stores {
        let lead = (granule + self.slots.len()).saturating_sub(self.opened()) * self.granule;
        let is_midway = self.is_long_upload() && granule * self.granule + STREAMED_END < self.size;
        if is_midway && lead >= CACHED_LEAD { Stores::Cached } else { Stores::Streaming }
    }

    pub fn is_over(&self) -> bool {
        self.claimed.0.load(Relaxed) == self.count || self.failure.get().is_some()
    }

    /// The granules that are open and not claimed.
    pub fn backlog(&self) -> usize {
        self.open.0.load(Acquire).saturating_sub(self.claimed.0.load(Relaxed))
    }

    /// False if no granule is open.
    pub fn copy_one(&self) -> bool {
        let open = self.open.0.load(Acquire);
        let claim = |next| (next < open).then_some(next + 1);
        let Ok(granule) = self.claimed.0.try_update(Relaxed, Relaxed, claim) else { return false };
        let stores = self.stores(granule);
        let (bytes, staging) = (self.bytes(granule..granule + 1), self.staging(granule..granule + 1));
        assert_may_block();
        let copied = self.host.exchange(self.direction, bytes, staging, stores);
        publish(stores);
        match copied {
            Ok(()) => self.slots[granule % self.slots.len()].store(granule + 1, Release),
            Err(error) => self.fail(error),
        }
        true
    }

    /// One step of a helper. False if it should leave.
    pub fn help(&self) -> bool {
        let start = Instant::now();
        while !self.is_over() && start.elapsed() < PATIENCE {
            if self.copy_one() {
                return self.surplus.try_update(Relaxed, Relaxed, |surplus| surplus.checked_sub(1)).is_err();
            }
            // Never a yield, after which the caller might wait a time slice for this helper to leave.
            std::hint::spin_loop();
        }
        false
    }
}
