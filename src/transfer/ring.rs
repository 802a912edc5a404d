//! The ring of staging memory that the threads of one transfer share.
//!
//! The transfer is one packed run of bytes, cut into granules, which take turns in the ring's slots.
//! Threads claim the open granules in order, and copy them between their slots and the host's side.

use super::Direction;
use super::span::Span;
use crate::error::{Error, Result};
use crate::framework::native::bytes::{COPY_THREADS, Stores, publish};
use crate::shard::Padded;
use crate::sync::{assert_may_block, poll};
use crate::workers;
use once_cell::sync::OnceCell;
#[cfg(all(test, shuttle))]
use shuttle::sync::atomic::AtomicUsize;
use std::ops::Range;
#[cfg(not(all(test, shuttle)))]
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The group has this size unless it falls behind. More threads would slow the bus down, since they take
/// its share of memory bandwidth, and it runs at half speed on lines that they still cache.
const USUAL_THREADS: usize = 8;
const MORE_THREADS: usize = 12;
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

    pub fn fewest_threads(&self) -> usize {
        match self.direction {
            // A thread that left would strand what it has packed in its own cache.
            _ if self.is_long_upload() => COPY_THREADS,
            // An upload that fits the ring has no fences to tell that it is behind.
            Direction::In if self.slots.len() == self.count => MORE_THREADS,
            _ => USUAL_THREADS,
        }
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
        let Ok(granule) = self.claimed.0.fetch_update(Relaxed, Relaxed, claim) else { return false };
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

    /// A helper's part. It leaves when the device stalls, and is invited again when that moves on.
    pub fn help(&self) {
        while poll(workers::LINGER, || self.is_over() || self.backlog() > 0) && !self.is_over() {
            self.copy_one();
            if self.surplus.fetch_update(Relaxed, Relaxed, |surplus| surplus.checked_sub(1)).is_ok() {
                return;
            }
        }
    }
}
