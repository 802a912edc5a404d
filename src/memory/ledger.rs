//! Exact statistics with no counter that threads share.
//!
//! Each shard has an allowance, and the allowances add up to the peak. While every shard stays
//! within its own, there is no new peak. One that goes over locks the others and deals them anew.

use crate::shard::{PerShard, Shard};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// `count` and `bytes` lie apart, or the compiler updates both with one wide access, which stalls.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tally {
    pub count: usize,
    pub allowance: usize,
    pub bytes: usize,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The pool has no owner, and each block holds a reference to it.
    pub is_closed: bool,
}

#[derive(Default)]
pub struct Ledger {
    tallies: PerShard<Tally>,
    /// One bit for each shard that has an allowance.
    dealt_to: AtomicU32,
}

impl Ledger {
    #[inline(always)]
    pub fn tally<'a>(&'a self, shard: &'a mut Shard) -> &'a mut Tally {
        self.tallies.get(shard)
    }

    /// Whether `add` needs no `deal` afterwards.
    #[inline(always)]
    pub fn has_room(&self, shard: &mut Shard, size: usize) -> bool {
        let is_alone = |index: usize| self.dealt_to.load(SeqCst) == 1 << index;
        let (index, tally) = (shard.index(), self.tally(shard));
        tally.bytes.saturating_add(size) <= tally.allowance || is_alone(index)
    }

    /// Only after `has_room`.
    #[inline(always)]
    pub fn add(&self, shard: &mut Shard, size: usize) {
        let tally = self.tally(shard);
        tally.count += 1;
        tally.bytes += size;
        tally.allowance = tally.allowance.max(tally.bytes);
    }

    /// Adds to the calling thread's shard, whose index it returns.
    pub fn add_and_deal(&self, size: usize) -> usize {
        let mut shard = Shard::mine();
        let index = shard.index();
        if self.has_room(&mut shard, size) {
            self.add(&mut shard, size);
            return index;
        }
        drop(shard);
        let mut shards = loop {
            let bits = self.dealt_to.fetch_or(1 << index, SeqCst) | 1 << index;
            let shards = Shard::lock_set(bits);
            if self.dealt_to.load(SeqCst) == bits {
                break shards;
            }
        };
        let (mut peak, mut live, mut busy) = (0, 0, 0);
        for shard in &mut shards {
            let is_mine = shard.index() == index;
            let tally = self.tally(shard);
            (tally.count, tally.bytes) =
                (tally.count + usize::from(is_mine), tally.bytes + if is_mine { size } else { 0 });
            (peak, live, busy) =
                (peak + tally.allowance, live + tally.bytes, busy + usize::from(tally.count > 0));
        }
        let slack = peak.saturating_sub(live);
        for shard in &mut shards {
            let remainder = if shard.index() == index { slack % busy } else { 0 };
            let tally = self.tally(shard);
            tally.allowance = tally.bytes + remainder + if tally.count > 0 { slack / busy } else { 0 };
        }
        index
    }

    /// Returns whether the pool is closed.
    #[inline(always)]
    pub fn remove(&self, shard: &mut Shard, size: usize) -> bool {
        let tally = self.tally(shard);
        tally.count -= 1;
        tally.bytes -= size;
        tally.is_closed
    }

    /// Visits every tally at one moment.
    pub fn for_each(&self, mut visit: impl FnMut(&mut Tally)) {
        Shard::lock_set(u32::MAX).iter_mut().for_each(|shard| visit(self.tally(shard)));
    }
}
