//! Freeing a heap's blocks, and taking back those that had to wait for their work.

use super::{Heap, Location, WHOLE, WaitMode};
use crate::framework::Framework;
use crate::memory::store::Deferred;
use crate::shard::Shard;
use crate::stream::{Point, Points};
use std::sync::atomic::Ordering::Relaxed;

/// With more deferred than this, and than half of the heap, an allocation waits rather than grow it.
const DEFERRAL_ALLOWANCE: usize = 256 << 20;
/// A block in quarantine counts as at least this much, so that the allowance also bounds their number.
const SMALLEST_QUARANTINE_CHARGE: usize = 64 << 10;
const DEFERRALS_PER_REAP: usize = 256;

impl WaitMode {
    pub(super) fn for_threads(point: Point) -> Self {
        if point.framework() == Some(Framework::Native) { Self::Wait } else { Self::Poll }
    }

    pub(super) fn is_over(self, point: Point) -> bool {
        if self == Self::Wait {
            point.settle();
        }
        self == Self::Wait || point.is_over()
    }
}

impl Heap {
    /// Succeeds if the block is from the shard's arena, and may be reused after `pending`, which is
    /// on this heap's device.
    #[inline(always)]
    pub fn free_in(&self, shard: &mut Shard, location: Location, pending: Point) -> bool {
        let is_here = usize::from(location.arena) == shard.index() && (pending.is_none() || !self.is_host);
        match self.arenas.get(shard) {
            Some(arena) if is_here => arena.free(location.node, pending),
            _ => return false,
        }
        true
    }

    pub fn free(&self, location: Location, size: usize, mut points: Points) {
        let joined = if points.is_empty() || self.is_host { None } else { points.joined(&self.context) };
        match (joined, points.pop()) {
            (None, Some(first)) => self.defer(location, size, first, points),
            _ => self.put_back(location, joined.unwrap_or(Point::NONE)),
        }
    }

    /// Frees memory that nobody gets before `first` and `others` are over.
    pub fn defer(&self, location: Location, size: usize, first: Point, others: Points) {
        self.set_aside(first, Deferred { location, size, others, is_reusable: true });
    }

    fn set_aside(&self, first: Point, deferred: Deferred) {
        let mut store = self.store.lock();
        store.defer(first, deferred);
        if store.deferrals.is_multiple_of(DEFERRALS_PER_REAP) {
            drop(store);
            self.reap(WaitMode::Poll);
        }
    }

    /// Frees memory that streams unknown to the library may use until `points` are over. No next owner
    /// inherits that wait.
    pub fn quarantine(&self, location: Location, size: usize, mut points: Points) {
        let first = points.pop().unwrap_or(Point::NONE);
        self.defer(location, size.max(SMALLEST_QUARANTINE_CHARGE), first, points);
    }

    /// Frees a whole buffer to the driver once `points` are over. The driver itself keeps it for any
    /// other work in its queues.
    pub fn discard(&self, location: Location, size: usize, mut points: Points) {
        assert!(location.arena == WHOLE, "a range of a slab cannot be discarded");
        match points.pop() {
            Some(first) => {
                self.set_aside(first, Deferred { location, size, others: points, is_reusable: false })
            }
            None => self.release(location.address, WaitMode::Poll),
        }
    }

    fn put_back(&self, location: Location, pending: Point) {
        if location.arena == WHOLE {
            self.store.lock().put_idle(location.address, pending);
        } else {
            self.free_in(&mut Shard::lock(location.arena.into()), location, pending);
        }
    }

    pub fn deferred_bytes(&self) -> usize {
        self.store.lock().deferred_bytes
    }

    /// Takes back deferred memory whose work is over.
    pub fn reap(&self, wait_mode: WaitMode) {
        self.reap_if(|point| wait_mode.is_over(point));
    }

    pub(super) fn reap_if(&self, is_over: impl Fn(Point) -> bool) {
        // Bounded, since other threads may defer memory as fast as this one takes it back.
        let mut budget = self.deferred_bytes();
        while budget > 0 {
            let mut over = self.store.lock().deferred_points();
            over.retain(|point| is_over(*point));
            if over.is_empty() {
                return;
            }
            budget = budget.saturating_sub(over.into_iter().map(|point| self.take_back(point)).sum());
        }
    }

    /// Passes on what waited for `over`, and returns how many bytes that has freed.
    fn take_back(&self, over: Point) -> usize {
        let (taken, mut freed) = (self.store.lock().take_deferred(over), 0);
        for mut deferred in taken {
            match deferred.others.pop() {
                Some(next) => self.store.lock().defer(next, deferred),
                None => {
                    freed += deferred.size;
                    if deferred.is_reusable {
                        self.put_back(deferred.location, Point::NONE);
                    } else {
                        self.release(deferred.location.address, WaitMode::Poll);
                    }
                }
            }
        }
        freed
    }

    /// If too much memory is deferred, waits for the oldest and takes it back. Otherwise false.
    pub(super) fn wait_for_excess_deferral(&self) -> bool {
        let store = self.store.lock();
        if store.deferred_bytes <= DEFERRAL_ALLOWANCE.max(self.reserved.load(Relaxed) / 2) {
            return false;
        }
        let oldest = store.deferred_points()[0];
        drop(store);
        oldest.settle();
        self.take_back(oldest);
        true
    }

    /// Makes all freed memory whose work is over ready for any request.
    pub(super) fn reclaim(&self, wait_mode: WaitMode) {
        self.reap(wait_mode);
        for index in self.arena_shards().filter(|_| !self.is_host) {
            let points = self.with_arena(index, |arena| arena.stray_points()).unwrap_or_default();
            let over: Vec<_> = points.iter().copied().filter(|point| wait_mode.is_over(*point)).collect();
            self.with_arena(index, |arena| arena.merge_strays(&over));
        }
    }
}
