//! A tensor's open loans, and which of them conflict with a request.
//!
//! Two loans conflict if they overlap and either one writes. Loans that conflict are in one replica,
//! so that each sees the other's writes.

use super::replicas::ReplicaId;
use crate::intervals::Intervals;
use rangemap::RangeSet;
use slab::Slab;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::ops::Range;

pub type LoanId = usize;

pub struct Loan {
    pub range: Range<usize>,
    pub replica: ReplicaId,
    /// The range of that replica.
    pub replica_range: Range<usize>,
    pub writes: bool,
    /// The caller has its address, so it cannot move to another replica.
    pub is_fixed: bool,
    /// The number of the job that is taking it to another replica. No use may begin meanwhile.
    pub moved_by: Option<NonZeroU64>,
    /// Calls that work on its memory right now. It cannot move meanwhile.
    pub uses: usize,
}

/// The loans that read, or those that write.
#[derive(Default)]
struct Index {
    /// The replicas that have such loans. Through them a search passes over the loans of the
    /// request's own replica, however many there are.
    replicas: Intervals,
    /// The loans, by the id of their replica.
    loans: Vec<Intervals>,
}

#[derive(Default)]
pub struct Loans {
    all: Slab<Loan>,
    /// The latest loan is indexed only when another request comes, since most end before that.
    unindexed: Option<LoanId>,
    /// Those that read, and those that write.
    indices: [Index; 2],
}

impl std::ops::Index<LoanId> for Loans {
    type Output = Loan;
    #[inline]
    fn index(&self, id: LoanId) -> &Loan {
        &self.all[id]
    }
}

impl std::ops::IndexMut<LoanId> for Loans {
    #[inline]
    fn index_mut(&mut self, id: LoanId) -> &mut Loan {
        &mut self.all[id]
    }
}

impl Loans {
    #[inline]
    pub fn open(
        &mut self,
        range: Range<usize>,
        replica: ReplicaId,
        replica_range: Range<usize>,
        writes: bool,
    ) -> LoanId {
        self.index_latest();
        let loan = Loan { range, replica, replica_range, writes, is_fixed: false, moved_by: None, uses: 0 };
        *self.unindexed.insert(self.all.insert(loan))
    }

    #[inline]
    pub fn close(&mut self, id: LoanId) -> Loan {
        if self.unindexed.take_if(|latest| *latest == id).is_none() {
            self.remove_from_index(id);
        }
        self.all.remove(id)
    }

    /// Comes before any search.
    #[inline]
    pub fn index_latest(&mut self) {
        if let Some(id) = self.unindexed.take() {
            self.add_to_index(id);
        }
    }

    fn add_to_index(&mut self, id: LoanId) {
        let loan = &self.all[id];
        let index = &mut self.indices[usize::from(loan.writes)];
        if index.loans.len() <= loan.replica {
            index.loans.resize_with(loan.replica + 1, Intervals::default);
        }
        if index.loans[loan.replica].is_empty() {
            index.replicas.insert(loan.replica_range.clone(), loan.replica as u64, ());
        }
        index.loans[loan.replica].insert(loan.range.clone(), id as u64, ());
    }

    fn remove_from_index(&mut self, id: LoanId) {
        let loan = &self.all[id];
        let index = &mut self.indices[usize::from(loan.writes)];
        index.loans[loan.replica].remove(&loan.range, id as u64);
        if index.loans[loan.replica].is_empty() {
            index.replicas.remove(&loan.replica_range, loan.replica as u64);
        }
    }

    /// Ends the move of a loan by `job`. False if the loan has ended, and its id may be another's.
    pub fn end_move(&mut self, id: LoanId, job: u64) -> bool {
        self.all.get_mut(id).and_then(|loan| loan.moved_by.take_if(|mover| mover.get() == job)).is_some()
    }

    /// Gives the replica that the loan has left.
    pub fn move_to(&mut self, id: LoanId, replica: ReplicaId, replica_range: Range<usize>) -> ReplicaId {
        self.remove_from_index(id);
        self.all[id].replica_range = replica_range;
        let left = std::mem::replace(&mut self.all[id].replica, replica);
        self.add_to_index(id);
        left
    }

    /// The indices of the loans that conflict with a read, or with a write.
    fn conflicting(&self, writes: bool) -> &[Index] {
        debug_assert!(self.unindexed.is_none());
        &self.indices[usize::from(!writes)..]
    }

    /// The replica's loans that share a byte with `range`.
    pub fn in_replica(&self, replica: ReplicaId, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let loans = self.conflicting(true).iter().filter_map(move |index| index.loans.get(replica));
        loans.flat_map(|loans| loans.overlapping(range)).map(|(_, range, _)| range)
    }

    pub fn is_lent(&self, replica: ReplicaId, range: &Range<usize>) -> bool {
        self.in_replica(replica, range).next().is_some()
    }

    /// For each replica that has loans in conflict with a request, those loans.
    fn conflicts(
        &self,
        range: &Range<usize>,
        writes: bool,
    ) -> impl Iterator<Item = impl Iterator<Item = LoanId>> {
        self.conflicting(writes).iter().flat_map(move |index| {
            index.replicas.overlapping(range).map(move |(replica, ..)| {
                index.loans[replica as usize].overlapping(range).map(|(id, ..)| id as LoanId)
            })
        })
    }

    /// A loan or two from each replica that has loans in conflict with a request.
    pub fn rivals(&self, range: &Range<usize>, writes: bool) -> impl Iterator<Item = &Loan> {
        self.conflicts(range, writes).filter_map(|mut loans| loans.next()).map(|id| &self[id])
    }

    pub fn writing(&self, range: &Range<usize>) -> impl Iterator<Item = &Loan> {
        self.conflicts(range, false).flatten().map(|id| &self[id])
    }

    /// The bytes around `range` that are on loan for writing.
    pub fn being_written(&self, range: &Range<usize>) -> RangeSet<usize> {
        self.writing(range).map(|loan| loan.range.clone()).collect()
    }

    /// The loans that must share a replica with a request: those that conflict with it, those that
    /// conflict with them, and so on.
    pub fn bound_to(&self, range: &Range<usize>, writes: bool) -> BTreeSet<LoanId> {
        let (mut bound, mut unsearched) = (BTreeSet::new(), vec![(range.clone(), writes)]);
        // No byte is searched twice for the same kind of conflict.
        let mut searched = [RangeSet::new(), RangeSet::new()];
        while let Some((range, writes)) = unsearched.pop() {
            let searched = &mut searched[usize::from(writes)];
            for gap in searched.gaps(&range) {
                for id in self.conflicts(&gap, writes).flatten() {
                    if bound.insert(id) {
                        unsearched.push((self[id].range.clone(), self[id].writes));
                    }
                }
            }
            searched.insert(range);
        }
        bound
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = (LoanId, &Loan)> {
        self.all.iter()
    }
}
