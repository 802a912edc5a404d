//! Replicas that an outside owner uses without asking: an import's memory, and what a graph holds.
//!
//! Such a replica is the *home* of those bytes, and they are *live*: the owner may read or write them
//! whenever they are not on loan. So the end of each loan brings them home and outdates the copies.

use super::jobs::Changes;
use super::loans::Loan;
use super::replicas::Fetch;
use super::{Memory, PARKED, ReplicaId, State, Step, Turn};
use crate::error::Result;
use crate::intervals::{Intervals, intersection};
use rangemap::{RangeMap, RangeSet};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Homes {
    /// The producer's memory, which covers the tensor.
    import: Option<ReplicaId>,
    /// The bytes of it that the producer may still use.
    live: RangeSet<usize>,
    /// The ranges that graphs use, under the id of their replica.
    anchors: Intervals<usize>,
    anchors_by_replica: BTreeMap<ReplicaId, usize>,
}

impl Homes {
    pub fn import(&self) -> Option<ReplicaId> {
        self.import
    }

    pub fn is_home(&self, replica: ReplicaId) -> bool {
        self.import == Some(replica) || self.anchors_by_replica.contains_key(&replica)
    }

    pub fn is_anchored(&self, replica: ReplicaId, range: &Range<usize>) -> bool {
        self.anchors.overlapping(range).any(|(id, ..)| id == replica as u64)
    }

    #[inline]
    pub fn has_live_bytes(&self) -> bool {
        !self.live.is_empty() || !self.anchors.is_empty()
    }

    /// The live parts of `range`, each with its home.
    pub fn live_in(&self, range: &Range<usize>) -> RangeMap<usize, ReplicaId> {
        let imported = self.live.overlapping(range).filter_map(|live| Some((live.clone(), self.import?)));
        let anchored = self.anchors.overlapping(range).map(|(id, anchored, _)| (anchored, id as ReplicaId));
        imported.chain(anchored).map(|(live, home)| (intersection(&live, range), home)).collect()
    }
}

impl<M: Memory> State<M> {
    /// Makes `memory` the home of all `size` bytes of a new tensor.
    pub fn import(&mut self, memory: M, size: usize) {
        let replica = self.replicas.add(memory, 0..size);
        self.replicas.relist(replica, PARKED);
        self.replicas.write(replica, &(0..size));
        self.homes.import = Some(replica);
        self.homes.live.insert(0..size);
    }

    /// Takes the producer's promise to leave `range` alone. True if it has given up all bytes.
    pub fn make_exclusive(&mut self, range: &Range<usize>) -> bool {
        self.settle();
        self.outdate_copies(range);
        self.homes.live.remove(range.clone());
        self.homes.live.is_empty()
    }

    /// Makes the replica that `is_it`, in which `range` is on loan, the home of those bytes for a graph.
    pub fn anchor(&mut self, range: &Range<usize>, is_it: impl Fn(&M) -> bool) -> Result<(ReplicaId, &M)> {
        self.settle();
        let covering = |node| self.replicas.covering(node, range);
        let replica = self.replicas.nodes().flat_map(covering).find(|id| is_it(&self.replicas[*id].memory));
        let replica =
            replica.ok_or_else(|| error!(Internal, "bytes {range:?} of the tensor are not on loan"))?;
        if let Some((bytes, home)) = self.homes.live_in(range).into_iter().find(|(_, home)| *home != replica)
        {
            let why = if self.homes.import == Some(home) {
                "are imported from memory elsewhere, which a replay would not read or write; advise CO_ADVICE_EXCLUSIVE"
            } else {
                "are held by a graph at another address; before any capture, acquire the whole tensor once"
            };
            return Err(error!(
                Unsupported,
                "the graph being captured cannot use bytes {bytes:?} of the tensor: they {why}"
            ));
        }
        self.replicas.note_written(range);
        self.homes.anchors.add(range, replica as u64);
        *self.homes.anchors_by_replica.entry(replica).or_default() += 1;
        self.handles += 1;
        Ok((replica, &self.replicas[replica].memory))
    }

    /// Undoes `anchor`, but for its handle.
    pub fn remove_anchor(&mut self, replica: ReplicaId, range: &Range<usize>) {
        self.settle();
        // Copies that are still on loan may be older than the last replay.
        let held: Vec<_> = self.replicas[replica].valid.overlapping(range).cloned().collect();
        held.iter().for_each(|held| _ = self.replicas.write(replica, &intersection(held, range)));
        self.homes.anchors.subtract(range, replica as u64);
        match self.homes.anchors_by_replica.get_mut(&replica) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.homes.anchors_by_replica.remove(&replica),
        }
        self.unpark(replica);
    }

    /// Adds what a new loan in `replica` must get from the home of its live bytes. Their owner may have
    /// changed them at any time, so no copy is trusted.
    pub(super) fn plan_refresh(&self, replica: ReplicaId, range: &Range<usize>, fetches: &mut Vec<Fetch>) {
        for (bytes, home) in self.homes.live_in(range).into_iter().filter(|(_, home)| *home != replica) {
            let mut stale = RangeSet::from([bytes.clone()]);
            let newer = self.replicas[home].valid.gaps(&bytes).chain(self.loans.being_written(&bytes));
            newer.for_each(|newer| stale.remove(newer));
            fetches.extend(stale.into_iter().map(|range| Fetch { to: replica, from: Some(home), range }));
        }
    }

    pub fn is_live(&self, range: &Range<usize>) -> bool {
        self.homes.live.overlaps(range) || self.homes.anchors.overlaps(range)
    }

    /// The live parts of `range` that their home lacks. What is still on loan for writing is left out,
    /// as it comes home when that loan ends.
    fn unreturned(&self, range: &Range<usize>) -> Vec<(Range<usize>, ReplicaId)> {
        let mut unreturned = Vec::new();
        for (bytes, home) in self.homes.live_in(range) {
            for stale in self.replicas[home].valid.gaps(&bytes) {
                unreturned.extend(self.loans.being_written(&stale).gaps(&stale).map(|bytes| (bytes, home)));
            }
        }
        unreturned
    }

    /// After a loan of `range`: brings its live bytes home, and outdates the copies that are not on loan.
    pub fn plan_write_back(&mut self, range: &Range<usize>) -> Result<Step<M, ()>> {
        self.settle();
        let (unreturned, mut fetches) = (self.unreturned(range), Vec::new());
        if unreturned.is_empty() {
            self.outdate_copies(range);
            return Ok(Step::Done(()));
        }
        if !self.schedule.may_proceed(range, Turn::FIRST) {
            return Ok(Step::Wait(range.clone()));
        }
        unreturned
            .iter()
            .try_for_each(|(bytes, home)| self.replicas.plan_fill(*home, bytes, &mut fetches))?;
        Ok(self.start(range.clone(), Changes { fetches, ..Changes::default() }))
    }

    /// After a write-back whose failure is reported. A later one would overwrite what the owner writes next.
    pub fn abandon_write_back(&mut self, range: &Range<usize>) {
        self.settle();
        self.unreturned(range).iter().for_each(|(bytes, home)| _ = self.replicas.write(*home, bytes));
    }

    /// Whether a write loan here and one of another import of these bytes would undo each other by a
    /// write-back. A loan in place whose address was given out may be that import's producer.
    pub fn rivals_other_import(&mut self, range: &Range<usize>, is_other_in_place: bool) -> bool {
        self.settle();
        let is_rival =
            |loan: &Loan| Some(loan.replica) != self.homes.import || !(is_other_in_place || loan.is_fixed);
        let mut live = self.homes.live.overlapping(range).map(|live| intersection(live, range));
        live.any(|live| self.loans.writing(&live).any(is_rival))
    }

    /// Outdates the copies of live bytes that their home has, unless a loan or a job needs them.
    pub(super) fn outdate_copies(&mut self, range: &Range<usize>) {
        for (bytes, home) in self.homes.live_in(range) {
            for (run, holders) in self.replicas.runs(&bytes).into_iter().filter(|run| run.1.contains(&home)) {
                for copy in holders {
                    if copy != home && !self.schedule.is_preparing(copy, &run) {
                        let lent: RangeSet<_> = self.loans.in_replica(copy, &run).collect();
                        lent.gaps(&run).for_each(|unlent| self.replicas.invalidate(copy, &unlent));
                    }
                }
            }
        }
    }

    /// After the last handle: gives an import's producer the latest bytes.
    pub fn plan_close(&mut self) -> Result<Step<M, ()>> {
        self.settle();
        let Some(home) = self.homes.import else { return Ok(Step::Done(())) };
        let (range, mut fetches) = (self.replicas[home].range.clone(), Vec::new());
        if self.schedule.is_claimed(&range) {
            return Ok(Step::Wait(range));
        }
        self.replicas.plan_fill(home, &range, &mut fetches)?;
        Ok(if fetches.is_empty() {
            Step::Done(())
        } else {
            self.start(range, Changes { fetches, ..Changes::default() })
        })
    }

    /// Removes every replica. Jobs that are still in flight keep the memory that they use.
    pub fn clear(&mut self) {
        self.replicas.clear();
        self.schedule.clear();
        self.homes = Homes::default();
        self.note_progress();
    }
}
