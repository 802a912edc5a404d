//! Seeing replicas off: to the host, or to another place on their node.

use super::moves::{MoveMode, Purpose, ReplicaMemory, request_for};
use super::order::Victim;
use super::state::{Eviction, ReplicaId, Step, Target};
use super::storage::{Executor, Storage};
use super::{MemoryNode, Tensor, with_room};
use crate::error::Result;
use crate::trace;
use rangemap::RangeSet;
use std::ops::Range;
use std::sync::Arc;

const ALL: Range<usize> = 0..usize::MAX;

impl Victim {
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
            && (self.replica, self.address) == (other.replica, other.address)
    }

    /// False if it must stay.
    pub fn evict(&self, node: &Arc<MemoryNode>, waits: bool) -> Result<bool> {
        self.storage.evict(self.replica, &ALL, node, MoveMode::Queued(node), waits)
    }

    /// Moves it to a free range of the pool that is outside `avoided`. False if that was not done.
    pub fn relocate(&self, node: &Arc<MemoryNode>, avoided: &RangeSet<usize>) -> bool {
        let (storage, place, _transit) = (&self.storage, node.describe(), node.order.transit());
        let range = storage.with_state(|state| state.range_worth_moving(self.replica, place));
        let block = range.as_ref().and_then(|range| {
            node.pool.allocate_elsewhere(request_for(range), |free| !avoided.overlaps(free))
        });
        let Some((range, block)) = range.zip(block) else { return false };
        let _span = trace::span("evict", self.size, || format!("move within {}", node.engine().device));
        let (memory, mut has_begun) = (ReplicaMemory::of_block(block, node, storage, &range), false);
        let executor =
            Executor { mode: MoveMode::Queued(node), purpose: Purpose::Relocation, ..Executor::BLOCKING };
        let moved = storage.run(&executor, |state, _| {
            let is_first = !std::mem::replace(&mut has_begun, true);
            Ok(if is_first { state.plan_relocation(self.replica, &range, &memory) } else { Step::Done(true) })
        });
        matches!(moved, Ok(Some(true)))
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
        let executor = Executor { mode, waits, allocate: &allocate, purpose: Purpose::Eviction(node) };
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
            let evict = || self.storage.evict(replica, &self.range, node, MoveMode::Background(node), true);
            let has_left = with_room(|| [node.engine()], evict)?;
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
