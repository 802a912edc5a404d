//! The order in which replicas leave a node.
//!
//! The least recently used go first. In a loop that does not fit, those are just the ones that are
//! needed next. So while evicted replicas come back at one period, the loop's latest go first instead.

use super::MemoryNode;
use super::moves::ReplicaMemory;
use super::state::{History, KEPT, PARKED, ReplicaId, Verdict, is_same_period, outlasts_period};
use super::storage::Storage;
use crate::memory::Allocation;
use crate::sync::{SpinLock, rank};
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

/// So many of the oldest replicas that queued work still uses are looked at anew by every eviction.
const LOOK_AHEAD: usize = 8;
/// A loop's victim is sought among so many of the latest replicas.
const LOOK_BACK: usize = 64;
/// From so many returns in a row, it pays to hold one replica fewer so that loads and kernels overlap.
const LONG_STREAK: usize = 4;

/// When a replica was last known to be used, then its storage's address and its id.
type Listing = (u64, usize, ReplicaId);

#[derive(Default)]
struct Lists {
    by_use: BTreeMap<Listing, Weak<Storage>>,
    /// Those in the pool's memory.
    by_address: BTreeMap<usize, (Weak<Storage>, ReplicaId)>,
    /// How often a replica has come, gone or ceased to be lent.
    changes: u64,
}

#[derive(Clone, Copy, Default)]
struct Returns {
    /// Of the latest bytes to come back: when their visit before that began, and how long ago that was.
    latest: (u64, u64),
    /// Set if the last two came back in their old order, and after as long.
    loop_period: Option<u64>,
    /// How many have come back in quick succession.
    streak: usize,
}

pub struct EvictionOrder {
    lists: SpinLock<Lists, { rank::EVICTION_ORDER }>,
    /// The latest replica behind those that was found in use. Searches go on from it, to stay linear.
    searched_to: SpinLock<Listing>,
    /// Blocks that are not listed, but are about to be, or to return to the pool.
    in_transit: AtomicUsize,
    /// Counts the changes from one replica in use to another.
    clock: AtomicU64,
    /// Half of the time for which an unused replica stays. See `History::note_use`.
    pause: AtomicU64,
    returns: SpinLock<Returns>,
}

impl Default for EvictionOrder {
    fn default() -> Self {
        let (lists, searched_to, in_transit, clock, returns) = Default::default();
        Self { lists, searched_to, in_transit, clock, pause: u64::MAX.into(), returns }
    }
}

/// Counts a block as in transit while it lives.
pub struct Transit<'a>(&'a EvictionOrder);

impl Drop for Transit<'_> {
    fn drop(&mut self) {
        self.0.in_transit.fetch_sub(1, SeqCst);
    }
}

impl EvictionOrder {
    /// The time of a use of the replica that was `last_used` then, and the pause that ends a visit.
    /// Threads that race may get the same time, which only blurs the order.
    #[inline]
    pub fn tick(&self, last_used: u64) -> (u64, u64) {
        let mut now = self.now();
        if now != last_used || now == 0 {
            now += 1;
            self.clock.store(now, Relaxed);
        }
        (now, self.pause.load(Relaxed))
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Evicted bytes are needed again. `history` is theirs from before.
    pub fn note_return(&self, history: History) {
        let (began, period) = (history.visit_began, history.period_until(self.now() + 1));
        let mut returns = self.returns.lock();
        let (other_began, other_period) = std::mem::replace(&mut returns.latest, (began, period));
        let is_quick = (began + period).saturating_sub(other_began + other_period) <= period / 4;
        returns.streak = if is_quick { returns.streak + 1 } else { 1 };
        returns.loop_period = (began > other_began && is_same_period(period, other_period)).then_some(period);
    }

    pub fn transit(&self) -> Transit<'_> {
        self.in_transit.fetch_add(1, SeqCst);
        Transit(self)
    }

    pub fn has_transit(&self) -> bool {
        self.in_transit.load(SeqCst) > 0
    }

    pub fn changes(&self) -> u64 {
        self.lists.lock().changes
    }

    pub fn replicas(&self) -> Vec<(Arc<Storage>, ReplicaId)> {
        let lists = self.lists.lock();
        lists.by_use.iter().filter_map(|(listing, storage)| Some((storage.upgrade()?, listing.2))).collect()
    }

    /// The lowest address of a replica in `range`.
    pub fn first_address_in(&self, range: Range<usize>) -> Option<usize> {
        self.lists.lock().by_address.range(range).next().map(|(address, _)| *address)
    }

    fn next(&self, after: Bound<Listing>, below: u64) -> Option<(Listing, Weak<Storage>)> {
        let lists = self.lists.lock();
        let (listing, storage) = lists.by_use.range((after, Unbounded)).next()?;
        (listing.0 < below).then(|| (*listing, storage.clone()))
    }

    fn latest_below(&self, below: u64) -> Vec<(ReplicaId, Weak<Storage>)> {
        let lists = self.lists.lock();
        let latest = lists.by_use.range(..(below, 0, 0)).rev().take(LOOK_BACK);
        latest.map(|(listing, storage)| (listing.2, storage.clone())).collect()
    }
}

fn pool_address(allocation: &Allocation) -> Option<usize> {
    allocation.location().map(|location| location.address)
}

/// The memory of a removed replica. Dropping it gives that back to the pool.
pub struct Unlisted(Option<ReplicaMemory>);

impl ReplicaMemory {
    pub fn list(&self, storage: &Arc<Storage>, replica: ReplicaId, from: Option<u64>, to: u64) {
        let (mut lists, key) = (self.node.order.lists.lock(), Arc::as_ptr(storage) as usize);
        let moved = from.and_then(|from| lists.by_use.remove(&(from, key, replica)));
        lists.by_use.insert((to, key, replica), moved.unwrap_or_else(|| Arc::downgrade(storage)));
        lists.changes += u64::from(from.is_none_or(|from| from == PARKED));
        if let (None, Some(address)) = (from, pool_address(&self.allocation)) {
            lists.by_address.insert(address, (Arc::downgrade(storage), replica));
        }
    }

    pub fn unlist(self, storage: &Arc<Storage>, replica: ReplicaId, from: u64) -> Unlisted {
        self.node.order.in_transit.fetch_add(1, SeqCst);
        let mut lists = self.node.order.lists.lock();
        lists.by_use.remove(&(from, Arc::as_ptr(storage) as usize, replica));
        pool_address(&self.allocation).and_then(|address| lists.by_address.remove(&address));
        lists.changes += 1;
        drop(lists);
        Unlisted(Some(self))
    }
}

impl Drop for Unlisted {
    fn drop(&mut self) {
        if let Some(ReplicaMemory { allocation, node }) = self.0.take() {
            drop(allocation);
            drop(Transit(&node.order));
        }
    }
}

/// A replica that is not on loan. It does not hold the memory, which may have gone since.
#[derive(Clone)]
pub struct Victim {
    pub storage: Arc<Storage>,
    pub replica: ReplicaId,
    pub address: usize,
    pub size: usize,
    pub is_kept: bool,
}

impl Victim {
    fn new(storage: Arc<Storage>, replica: ReplicaId, memory: &ReplicaMemory, is_kept: bool) -> Self {
        let (address, size) = (memory.allocation.place.address(), memory.allocation.size);
        Self { storage, replica, address, size, is_kept }
    }
}

impl MemoryNode {
    /// The replica at `address` in the pool, if nothing holds it there.
    pub(super) fn victim_at(&self, address: usize) -> Option<(Victim, ReplicaMemory)> {
        let (storage, replica) = self.order.lists.lock().by_address.get(&address)?.clone();
        let storage = storage.upgrade()?;
        let (memory, is_kept) = storage.with_state(|state| state.unlent(replica, self.describe()))?;
        let victim = Victim::new(storage, replica, &memory, is_kept);
        (victim.address == address).then_some((victim, memory))
    }

    /// Offers replicas in the order of eviction, idle ones before busy ones, until one is `taken`. A
    /// replica may be offered twice. The flag says whether it is worth waiting for other threads.
    pub(super) fn offer_victims(&self, mut is_taken: impl FnMut(&Victim, bool) -> bool) -> bool {
        // Where eviction goes into the device's queue, a busy victim makes nobody wait.
        let is_queued = self.engine().device.traits.pins_in_place;
        let (mut working, mut cursor, mut is_oldest) = (0, Unbounded, true);
        while (working < LOOK_AHEAD || !is_queued)
            && let Some((listing, victim, is_idle)) = self.next_victim(&mut cursor, KEPT)
        {
            if std::mem::take(&mut is_oldest)
                && self.offer_victims_of_loop(listing.0, |latest| is_taken(latest, false))
            {
                return true;
            }
            match is_idle {
                Some(true) if is_taken(&victim, false) => return true,
                Some(false) if working == LOOK_AHEAD => *self.order.searched_to.lock() = listing,
                Some(false) => {
                    working += 1;
                    if working == LOOK_AHEAD {
                        cursor = Excluded(listing.max(*self.order.searched_to.lock()));
                    }
                }
                _ => {}
            }
        }
        let mut start = Unbounded;
        for below in [KEPT, PARKED] {
            let (mut cursor, mut moving) = (start, Vec::new());
            let mut is_oldest = below == PARKED;
            while let Some((listing, victim, is_idle)) = self.next_victim(&mut cursor, below) {
                if std::mem::take(&mut is_oldest)
                    && self.offer_victims_of_loop(listing.0, |latest| is_taken(latest, true))
                {
                    return true;
                }
                match is_idle {
                    Some(_) if is_taken(&victim, true) => return true,
                    Some(_) => {}
                    None => moving.push(victim),
                }
            }
            if moving.iter().any(|victim| is_taken(victim, true)) {
                return true;
            }
            start = Bound::Included((KEPT, 0, 0));
        }
        false
    }

    /// With whether it is idle. None stands for a replica that another thread is moving.
    fn next_victim(
        &self,
        cursor: &mut Bound<Listing>,
        below: u64,
    ) -> Option<(Listing, Victim, Option<bool>)> {
        loop {
            let (listing @ (listed_at, _, replica), storage) = self.order.next(*cursor, below)?;
            *cursor = Excluded(listing);
            let Some(storage) = storage.upgrade() else { continue };
            let (memory, is_moving) =
                match storage.with_state(|state| state.judge_victim(replica, self.describe(), listed_at)) {
                    Verdict::Moved => continue,
                    Verdict::Busy(memory) => (memory, true),
                    Verdict::Evictable(memory) => (memory, false),
                };
            let is_idle = (!is_moving).then(|| memory.allocation.is_idle());
            return Some((listing, Victim::new(storage, replica, &memory, listed_at >= KEPT), is_idle));
        }
    }

    /// Offers the replicas that a loop will need last, unless the oldest, which is `listed_at`, has left
    /// the loop. They are to be kept if that one is.
    fn offer_victims_of_loop(&self, listed_at: u64, mut is_taken: impl FnMut(&Victim) -> bool) -> bool {
        let (now, last_used, are_kept) = (self.order.now(), listed_at % KEPT, listed_at >= KEPT);
        // An outdated replica is listed at 0, and tells nothing.
        if last_used == 0 {
            return false;
        }
        let unused_for = now.saturating_sub(last_used);
        self.order.pause.store(unused_for / 2, Relaxed);
        let Returns { loop_period, streak, .. } = *self.order.returns.lock();
        let Some(period) = loop_period.filter(|period| !outlasts_period(unused_for, *period)) else {
            return false;
        };
        let judge = |(replica, storage): (ReplicaId, Weak<Storage>)| {
            let storage = storage.upgrade()?;
            let (memory, is_kept) =
                storage.with_state(|state| state.after_its_turn(replica, self.describe(), period, now))?;
            (is_kept == are_kept)
                .then(|| (Victim::new(storage, replica, &memory, is_kept), memory.allocation.is_idle()))
        };
        let below = if are_kept { PARKED } else { KEPT };
        let mut latest = self.order.latest_below(below).into_iter().filter_map(judge).peekable();
        let in_kernel = latest.next_if(|(_, is_idle)| !is_idle && streak >= LONG_STREAK);
        latest.chain(in_kernel).any(|(victim, _)| is_taken(&victim))
    }
}
