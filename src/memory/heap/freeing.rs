//! Freeing a heap's blocks, and taking back those that had to wait for their work.

use super::{Heap, Location, Policy, WaitMode};
use crate::framework::Framework;
use crate::memory::arena::Arena;
use crate::memory::decay;
use crate::memory::deferred::Deferred;
use crate::memory::store::WHOLE;
use crate::shard::Shard;
use crate::stream::{Point, Points};
use std::sync::atomic::Ordering::Relaxed;

/// With more deferred than this, and than half of the heap, an allocation waits rather than grow it.
const DEFERRAL_ALLOWANCE: usize = 256 << 20;
/// A block in quarantine counts as at least this much, so that the allowance also bounds their number.
const SMALLEST_QUARANTINE_CHARGE: usize = 64 << 10;
const DEFERRALS_PER_REAP: usize = 256;
/// An arena reports a free when its use has fallen by this much, or by half.
const REPORT_STEP: usize = 32 << 20;

impl WaitMode {
    pub(super) fn for_threads(point: Point) -> Self {
        if point.framework() == Some(Framework::Native) { Self::Wait } else { Self::Poll }
    }

    pub(super) fn is_over(self, point: Point) -> bool {
        match self {
            Self::Wait => {
                point.settle();
                true
            }
            Self::Poll => point.is_over(),
            Self::Background => point.is_seen_to_be_over(),
        }
    }
}

impl Heap {
    /// Succeeds if the block is from the shard's arena, and may be reused after `pending`, which is
    /// on this heap's device, and if the heap need not hear of it.
    #[inline(always)]
    pub fn free_in(&self, shard: &mut Shard, location: Location, pending: Point) -> bool {
        let is_here = usize::from(location.arena) == shard.index() && (pending.is_none() || !self.is_host);
        match self.arenas.get(shard) {
            Some(arena) if is_here && arena.used > arena.reports_up_to => {
                _ = arena.free(location.node, pending)
            }
            _ => return false,
        }
        true
    }

    pub fn free(&self, location: Location, size: usize, mut points: Points) {
        if matches!(self.policy, Policy::Unpooled { .. }) {
            points.iter().for_each(|point| point.settle());
            self.release_block(location, WaitMode::Wait);
            return self.note_free(location, size);
        }
        let joined = if points.is_empty() || self.is_host { None } else { points.joined(&self.context) };
        match (joined, points.pop()) {
            (None, Some(first)) => self.defer(location, size, first, points),
            _ if self.put_back(location, joined.unwrap_or(Point::NONE)) => self.note_free(location, size),
            _ => {}
        }
    }

    /// Frees memory that nobody gets before `first` and `others` are over.
    pub fn defer(&self, location: Location, size: usize, first: Point, others: Points) {
        self.set_aside(first, Deferred { location, size, others, is_reusable: true });
        self.note_free(location, size);
    }

    fn set_aside(&self, first: Point, deferred: Deferred) {
        let mut store = self.store.lock();
        store.deferrals.add(first, deferred);
        let is_due = store.deferrals.count.is_multiple_of(DEFERRALS_PER_REAP);
        drop(store);
        if is_due {
            self.reap(WaitMode::Poll);
        }
    }

    /// Frees memory that streams unknown to the library may use until `points` are over. No next owner
    /// inherits that wait.
    pub fn quarantine(&self, location: Location, size: usize, mut points: Points) {
        if matches!(self.policy, Policy::Unpooled { .. }) {
            return self.free(location, size, points);
        }
        let first = points.pop().unwrap_or(Point::NONE);
        let charge = size.max(SMALLEST_QUARANTINE_CHARGE);
        self.set_aside(first, Deferred { location, size: charge, others: points, is_reusable: true });
        self.note_free(location, size);
    }

    /// Frees a whole buffer to the driver once `points` are over. The driver itself keeps it for any
    /// other work in its queues.
    pub fn discard(&self, location: Location, size: usize, mut points: Points) {
        assert!(location.arena == WHOLE, "a range of a slab cannot be discarded");
        if matches!(self.policy, Policy::Unpooled { .. }) {
            return self.free(location, size, points);
        }
        match points.pop() {
            Some(first) => {
                self.set_aside(first, Deferred { location, size, others: points, is_reusable: false })
            }
            None => self.release_block(location, WaitMode::Poll),
        }
        self.note_free(location, size);
    }

    /// True if the heap should hear of it.
    fn put_back(&self, location: Location, pending: Point) -> bool {
        let Some(index) = location.shard() else {
            self.store.lock().put_back(location, pending, decay::now());
            return true;
        };
        let free = |arena: &mut Arena| {
            let reports = arena.used <= arena.reports_up_to;
            arena.free(location.node, pending);
            if reports {
                arena.reports_up_to = arena.used - REPORT_STEP.min(arena.used / 2);
            }
            reports
        };
        self.with_arena(index, free).expect("the block's arena exists")
    }

    /// Moves the idle slabs of the shards' arenas to the store, and counts what is used of the others.
    pub(super) fn gather_idle_slabs(&self) {
        let (_handling, mut slabs) = (self.handle_free_memory(), Vec::new());
        self.arena_shards().for_each(|index| {
            slabs.extend(self.with_arena(index, Arena::take_idle_slabs).unwrap_or_default())
        });
        let (used, mut store) = (self.used_in_slabs(), self.store.lock());
        slabs.into_iter().for_each(|slab| store.put_back_slab(slab, decay::now()));
        store.used_in_slabs = used;
        let live = store.usage().live;
        store.demand.note_live(live);
    }

    pub(super) fn used_in_slabs(&self) -> usize {
        self.arena_shards().filter_map(|index| self.with_arena(index, |arena| arena.used)).sum()
    }

    pub fn deferred_bytes(&self) -> usize {
        self.store.lock().deferrals.bytes
    }

    /// Takes back deferred memory whose work is over.
    pub fn reap(&self, wait_mode: WaitMode) {
        self.reap_if(|point| wait_mode.is_over(point));
    }

    pub(super) fn reap_if(&self, is_over: impl Fn(Point) -> bool) {
        // Bounded, since other threads may defer memory as fast as this one takes it back.
        let mut budget = self.deferred_bytes();
        while budget > 0 {
            let mut over = self.store.lock().deferrals.points();
            over.retain(|point| is_over(*point));
            if over.is_empty() {
                return;
            }
            budget = budget.saturating_sub(over.into_iter().map(|point| self.take_back(point)).sum());
        }
    }

    /// Passes on what waited for `over`, and returns how many bytes that has freed.
    fn take_back(&self, over: Point) -> usize {
        let _handling = self.handle_free_memory();
        let (taken, mut freed) = (self.store.lock().deferrals.take(over), 0);
        for mut deferred in taken {
            match deferred.others.pop() {
                Some(next) => self.store.lock().deferrals.add(next, deferred),
                None => {
                    freed += deferred.size;
                    if deferred.is_reusable {
                        self.put_back(deferred.location, Point::NONE);
                    } else {
                        self.release_block(deferred.location, WaitMode::Poll);
                    }
                }
            }
        }
        freed
    }

    /// If too much memory is deferred, waits for the oldest and takes it back. Otherwise false.
    pub(super) fn wait_for_excess_deferral(&self) -> bool {
        let store = self.store.lock();
        if store.deferrals.bytes <= DEFERRAL_ALLOWANCE.max(self.reserved.load(Relaxed) / 2) {
            return false;
        }
        let oldest = store.deferrals.points()[0];
        drop(store);
        oldest.settle();
        self.take_back(oldest);
        true
    }

    /// Makes all freed memory whose work is over ready for any request.
    pub(super) fn reclaim(&self, wait_mode: WaitMode) {
        self.reap(wait_mode);
        self.merge_strays(wait_mode);
    }

    /// Like `reclaim`, and leaves all that is free in the store, in as few ranges as can be.
    pub(super) fn gather_free_memory(&self, wait_mode: WaitMode) {
        self.reclaim(wait_mode);
        self.gather_idle_slabs();
        // A slab's last work may keep it apart from its new neighbours.
        self.merge_strays(wait_mode);
    }

    fn merge_strays(&self, wait_mode: WaitMode) {
        if self.is_host {
            return;
        }
        let mut over = self.stray_points();
        over.retain(|point| wait_mode.is_over(*point));
        self.arena_shards().for_each(|index| _ = self.with_arena(index, |arena| arena.merge_strays(&over)));
        self.store.lock().merge_strays(&over);
    }

    /// The points that keep free neighbours apart, in any arena.
    pub(super) fn stray_points(&self) -> Vec<Point> {
        let mut points = self.store.lock().stray_points().to_vec();
        for index in self.arena_shards() {
            points.extend(self.with_arena(index, |arena| arena.stray_points()).unwrap_or_default().iter());
        }
        points
    }
}
