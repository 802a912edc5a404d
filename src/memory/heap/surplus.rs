//! Giving back what the program no longer uses: a large surplus at once, and the rest as it ages.

use super::{Heap, Location, Policy, WaitMode};
use crate::framework::Haste;
use crate::memory::decay::{self, IDLE_TICKS};
use crate::sys::stack::with_usual_room;
use std::sync::atomic::Ordering::Relaxed;

/// A surplus is large if the device has less than this many times as much to give to others.
const AMPLE_ROOM: usize = 2;

impl Heap {
    /// Comes after a block was freed, with no lock held.
    pub(super) fn note_free(&self, location: Location, size: usize) {
        let used_in_slabs = location.shard().map(|_| self.used_in_slabs());
        let mut store = self.store.lock();
        store.used_in_slabs = used_in_slabs.unwrap_or(store.used_in_slabs);
        store.note_free(location, size);
        if !matches!(self.policy, Policy::Growing { .. }) {
            return;
        }
        let surplus = store.demand.surplus(self.reserved.load(Relaxed), store.unused_bytes());
        let is_draining = store.demand.is_draining;
        drop(store);
        decay::wake();
        if surplus == 0 {
            return;
        }
        with_usual_room(|| {
            if is_draining || surplus > self.room_on_device() / AMPLE_ROOM {
                self.return_surplus();
            } else {
                self.store.lock().demand.note_harmless(surplus);
            }
        });
    }

    fn return_surplus(&self) {
        let handling = self.handle_free_memory();
        self.gather_free_memory(WaitMode::Poll);
        let (mut store, reserved) = (self.store.lock(), self.reserved.load(Relaxed));
        let kept = store.demand.note_return(reserved);
        let surplus = store.take_oldest(reserved.saturating_sub(kept), |_, _| true);
        drop(store);
        if !surplus.is_empty() {
            self.release_in_background(surplus, WaitMode::Poll);
            drop(handling);
            self.context.hasten_releases(Haste::WaitIfIdle);
        }
    }

    /// One tick of the decay thread. True if there is memory left to watch.
    pub fn decay(&self) -> bool {
        let _handling = self.handle_free_memory();
        self.reclaim(WaitMode::Background);
        let (now, store) = (decay::now(), self.store.lock());
        // With no free for that long, whatever is free now has been for that long.
        let is_quiet = store.freed_at + IDLE_TICKS <= now;
        let latest = if is_quiet { now } else { now - IDLE_TICKS };
        let mut stuck = store.deferrals.points_stuck_since(latest);
        drop(store);
        let strays = self.stray_points();
        stuck.extend(strays.iter().filter(|_| is_quiet));
        stuck.iter().for_each(|point| point.settle_in_background());

        let mut has_idle_slab = false;
        for index in self.arena_shards() {
            let slabs = self.with_arena(index, |arena| {
                let slabs = arena.take_unused_slabs(now, latest);
                has_idle_slab |= arena.has_idle_slab();
                arena.reports_up_to = usize::MAX;
                slabs
            });
            slabs.into_iter().flatten().for_each(|slab| self.store.lock().put_back_slab(slab, latest));
        }
        let unused = self.store.lock().take_oldest(usize::MAX, |since, _| since <= latest);
        if !unused.is_empty() {
            self.release_in_background(unused, WaitMode::Background);
            self.context.hasten_releases(Haste::Start);
            self.store.lock().demand.forget_beyond(self.reserved.load(Relaxed), !is_quiet);
        }
        let store = self.store.lock();
        has_idle_slab || !strays.is_empty() || store.idle_bytes + store.deferrals.bytes > 0
    }
}
