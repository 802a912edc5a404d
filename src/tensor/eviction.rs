//! Choosing which replicas leave a node, and seeing them off.

use super::moves::{MoveMode, ReplicaMemory, request_for};
use super::state::{Eviction, PARKED, ReplicaId, Target, Verdict};
use super::storage::{Executor, Storage};
use super::{MemoryNode, Tensor};
use crate::error::Result;
use crate::sync::{SpinLock, rank};
use crate::trace;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// So many of the oldest replicas that queued work still uses are looked at anew by every eviction.
const LOOK_AHEAD: usize = 8;

const ALL: Range<usize> = 0..usize::MAX;

/// When a replica was last known to be used, then its storage's address and its id.
type Listing = (u64, usize, ReplicaId);

/// A node's replicas, least recently used first.
#[derive(Default)]
pub struct EvictionOrder {
    listed: SpinLock<BTreeMap<Listing, Weak<Storage>>, { rank::EVICTION_ORDER }>,
    /// The latest replica behind those that was found in use. Searches go on from it, to stay linear.
    searched_to: SpinLock<Listing>,
    /// Replicas that are unlisted, and whose memory is about to return to the pool.
    returning: AtomicUsize,
}

impl EvictionOrder {
    pub fn replicas(&self) -> Vec<(Arc<Storage>, ReplicaId)> {
        let listed = self.listed.lock();
        listed.iter().filter_map(|(listing, storage)| Some((storage.upgrade()?, listing.2))).collect()
    }

    fn next_after(&self, cursor: Bound<Listing>) -> Option<(Listing, Weak<Storage>)> {
        let listed = self.listed.lock();
        let (listing, storage) = listed.range((cursor, Unbounded)).next()?;
        (listing.0 != PARKED).then(|| (*listing, storage.clone()))
    }
}

/// The memory of a removed replica. Dropping it gives that back to the pool.
pub struct Unlisted(Option<ReplicaMemory>);

impl ReplicaMemory {
    pub fn unlist(self, storage: &Arc<Storage>, replica: ReplicaId, from: u64) -> Unlisted {
        self.node.order.returning.fetch_add(1, SeqCst);
        self.node.order.listed.lock().remove(&(from, Arc::as_ptr(storage) as usize, replica));
        Unlisted(Some(self))
    }
}

impl Drop for Unlisted {
    fn drop(&mut self) {
        if let Some(ReplicaMemory { allocation, node }) = self.0.take() {
            drop(allocation);
            node.order.returning.fetch_sub(1, SeqCst);
        }
    }
}

impl MemoryNode {
    pub(super) fn list(&self, storage: &Arc<Storage>, replica: ReplicaId, from: Option<u64>, to: u64) {
        let (mut listed, address) = (self.order.listed.lock(), Arc::as_ptr(storage) as usize);
        let moved = from.and_then(|from| listed.remove(&(from, address, replica)));
        listed.insert((to, address, replica), moved.unwrap_or_else(|| Arc::downgrade(storage)));
    }

    /// Evicts the least recently used replica that is not on loan, and waits only if none is idle.
    /// False if there is no room to be made.
    pub(super) fn evict_one(self: &Arc<Self>) -> Result<bool> {
        if self.commit_finished_jobs() {
            return Ok(true);
        }
        let mut failure = None;
        let mut evict = |storage: &Arc<Storage>, replica, waits| {
            // The first try may be what finds out that background work has spoiled some bytes.
            let evict = || storage.evict(replica, &ALL, self, MoveMode::Queued(self), waits);
            let result = evict().or_else(|_| evict());
            // A replica that cannot be saved must not keep the others from leaving.
            result.map_err(|error| failure = Some(error)).unwrap_or(false)
        };
        // Those that queued work still uses, and those that another thread is moving.
        let (mut working, mut moving, mut cursor) = (Vec::new(), Vec::new(), Unbounded);
        // Where eviction goes into the device's queue, a busy victim makes nobody wait.
        let is_queued = self.engine().device.traits.pins_in_place;
        while (working.len() < LOOK_AHEAD || !is_queued)
            && let Some((listing @ (listed_at, _, replica), storage)) = self.order.next_after(cursor)
        {
            cursor = Excluded(listing);
            let Some(storage) = storage.upgrade() else { continue };
            let is_idle =
                match storage.with_state(|state| state.judge_victim(replica, self.describe(), listed_at)) {
                    Verdict::Moved => continue,
                    Verdict::Busy => None,
                    Verdict::Evictable(memory) => Some(memory.allocation.is_idle()),
                };
            match is_idle {
                Some(true) if evict(&storage, replica, false) => return Ok(true),
                Some(false) if working.len() == LOOK_AHEAD => *self.order.searched_to.lock() = listing,
                Some(false) => {
                    working.push((storage, replica));
                    if working.len() == LOOK_AHEAD {
                        cursor = Excluded(listing.max(*self.order.searched_to.lock()));
                    }
                }
                _ => moving.push((storage, replica)),
            }
        }
        if working.iter().chain(&moving).any(|(storage, replica)| evict(storage, *replica, true)) {
            return Ok(true);
        }
        let was_missed =
            working.is_empty() && moving.is_empty() && self.order.next_after(Unbounded).is_some();
        if was_missed || self.order.returning.load(SeqCst) > 0 {
            std::thread::yield_now();
            return Ok(true);
        }
        failure.map_or(Ok(false), Err)
    }
}

impl Storage {
    /// Takes `range` out of a replica, to the host where it has no other copy. False if it must stay.
    fn evict(
        self: &Arc<Self>,
        replica: ReplicaId,
        range: &Range<usize>,
        node: &Arc<MemoryNode>,
        mode: MoveMode,
        waits: bool,
    ) -> Result<bool> {
        let _span = trace::span("evict", 0, || format!("evict from {}", node.engine().device));
        let is_queued = !matches!(mode, MoveMode::Blocking) && node.engine().device.traits.pins_in_place;
        let target = if is_queued { Target::Spill } else { Target::Host };
        let eviction = Eviction { replica, node: node.describe(), range: range.clone(), target };
        let allocate = |range: &Range<usize>| self.allocate_on(node.spill(), range);
        let executor = Executor { mode, waits, allocate: &allocate, evicts_from: Some(node) };
        let has_left = self.run(&executor, |state, turn| state.plan_eviction(&eviction, turn));
        Ok(has_left.map_err(|error| error.during("evicting a tensor"))?.unwrap_or(waits))
    }

    /// Evicts nothing to make room.
    fn allocate_on(self: &Arc<Self>, node: &Arc<MemoryNode>, range: &Range<usize>) -> Result<ReplicaMemory> {
        Ok(ReplicaMemory::of_block(node.pool.allocate(request_for(range))?, node, self, range))
    }

    /// Removes a replica if that is cheap by `target`'s rule, and nobody is working on it.
    fn try_remove(self: &Arc<Self>, replica: ReplicaId, node: &Arc<MemoryNode>, target: Target) {
        let eviction = Eviction { replica, node: node.describe(), range: ALL, target };
        let allocate = |range: &Range<usize>| self.allocate_on(node, range);
        let executor = Executor { waits: false, allocate: &allocate, ..Executor::BLOCKING };
        // If this fails, the replica stays as it is.
        let _ = self.run(&executor, |state, turn| state.plan_eviction(&eviction, turn));
    }

    /// Before another replica is made for `range`: cuts those that crowd it down to what they alone hold.
    pub(super) fn compact(self: &Arc<Self>, range: &Range<usize>, node: &Arc<MemoryNode>) {
        for replica in self.with_state(|state| state.crowding(node.describe(), range)) {
            self.try_remove(replica, node, Target::SameNode);
        }
    }

    /// Once no backend names a node, a replica stays there only as the last copy of something, and in
    /// a borrowed context not even so.
    pub(super) fn leave_if_orphaned(self: &Arc<Self>, replica: ReplicaId, node: &Arc<MemoryNode>) {
        match (node.is_orphaned(), node.is_borrowed) {
            (false, _) => {}
            (true, false) => self.try_remove(replica, node, Target::None),
            // A replica that cannot be evicted keeps the node alive.
            (true, true) => _ = self.evict(replica, &ALL, node, MoveMode::Blocking, true),
        }
    }
}

impl Tensor {
    /// Starts to take the tensor's bytes off `node`.
    pub fn evict(&self, node: &Arc<MemoryNode>) -> Result {
        node.commit_finished_jobs();
        let replicas = self.storage.with_state(|state| {
            state.check_evictable(node.describe(), &self.range)?;
            Ok(state.replicas_on(node.describe(), &self.range))
        })?;
        for (replica, _) in replicas {
            let has_left =
                self.storage.evict(replica, &self.range, node, MoveMode::Background(node), true)?;
            ensure!(has_left, Busy, "some of bytes {:?} of the tensor are on loan", self.range);
        }
        Ok(())
    }

    /// Evicts the replicas on `node` that would make a loan of it hold more memory than its size.
    pub fn evict_larger_replicas(&self, node: &Arc<MemoryNode>) -> Result {
        for (replica, range) in
            self.storage.with_state(|state| state.replicas_on(node.describe(), &self.range))
        {
            if range.len() > self.range.len() {
                self.storage.evict(replica, &ALL, node, MoveMode::Queued(node), true)?;
            }
        }
        Ok(())
    }
}
