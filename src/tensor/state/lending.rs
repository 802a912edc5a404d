//! Finding the replica that serves a request, and the life of a loan.

use super::jobs::Changes;
use super::loans::Loan;
use super::replicas::Expected;
use super::{LoanId, Memory, Node, PARKED, ReplicaId, State, Step, Turn};
use crate::error::Result;
use crate::intervals::{covers, hull, overlap};
use rangemap::RangeSet;
use smallvec::SmallVec;
use std::ops::Range;

/// A wish to use a range, which is not empty, on a node.
#[derive(Clone)]
pub struct Request {
    pub range: Range<usize>,
    pub node: Node,
    pub reads: bool,
    pub writes: bool,
}

/// A request that would get the same answer again. Loops repeat most requests, so this is what makes
/// a loan cost tens of nanoseconds.
pub(super) struct Recent {
    range: Range<usize>,
    node: usize,
    replica: ReplicaId,
    has_written: bool,
}

/// Where a request can be served.
struct Placement {
    /// The range that its replica must cover.
    range: Range<usize>,
    replica: Option<ReplicaId>,
    /// The loans that must move there.
    joining: Vec<LoanId>,
}

impl<M: Memory> State<M> {
    fn place(&self, request: &Request) -> Result<Placement> {
        let (range, mut rivals) = (request.range.clone(), SmallVec::<&Loan, 2>::new());
        for rival in self.loans.rivals(&request.range, request.writes) {
            let (bytes, purpose) = (&rival.range, if rival.writes { "writing" } else { "reading" });
            ensure!(
                self.replicas[rival.replica].node == request.node,
                Busy,
                "bytes {bytes:?} of the tensor are on loan for {purpose} to another backend, or exported there"
            );
            rivals.push(rival);
        }
        if let Some(first) = rivals.first()
            && covers(&first.replica_range, &range)
            && rivals.iter().all(|rival| rival.replica == first.replica)
        {
            return Ok(Placement { range, replica: Some(first.replica), joining: Vec::new() });
        }

        let bound =
            if rivals.is_empty() { Default::default() } else { self.loans.bound_to(&range, request.writes) };
        let needed = bound.iter().fold(range.clone(), |needed, loan| hull(&needed, &self.loans[*loan].range));
        let replica = self.replicas.covering(request.node, &needed).max_by_key(|id| {
            let staying = || bound.iter().map(|loan| &self.loans[*loan]).filter(|loan| loan.replica == *id);
            let keeps_fixed_loan = staying().any(|loan| self.is_fixed(loan));
            (keeps_fixed_loan, staying().count(), self.homes.is_home(*id), self.replicas[*id].holds(&range))
        });
        let joining: Vec<_> =
            bound.into_iter().filter(|loan| Some(self.loans[*loan].replica) != replica).collect();
        if let Some(fixed) = joining.iter().map(|loan| &self.loans[*loan]).find(|loan| self.is_fixed(loan)) {
            return Err(error!(
                Busy,
                "bytes {:?} of the tensor are on loan at an address that has no room around it for bytes \
                 {range:?}; acquire the larger range first",
                fixed.range
            ));
        }
        Ok(Placement { range: needed, replica, joining })
    }

    fn is_fixed(&self, loan: &Loan) -> bool {
        loan.is_fixed || self.homes.is_anchored(loan.replica, &loan.range)
    }

    /// Gets a replica ready for the request: large enough, and with the bytes that it reads.
    pub fn plan_access(&mut self, request: &Request, turn: Turn) -> Result<Step<M, ReplicaId>> {
        self.check_open()?;
        self.settle();
        let Placement { range, replica, joining } = self.place(request)?;
        self.call_off_evictions(request.node, &range);
        if !self.schedule.may_proceed(&range, turn) || joining.iter().any(|loan| self.loans[*loan].uses > 0) {
            return Ok(Step::Wait(range));
        }
        let Some(replica) = replica else { return Ok(Step::Allocate(vec![range])) };
        self.replicas.touch(replica, Expected::Soon);
        // A request that has just run its job has the owner's latest bytes. Other copies may be older.
        let is_fresh = turn == Turn::FIRST;
        if !is_fresh && self.homes.has_live_bytes() {
            self.outdate_copies(&range);
        }

        let mut fetches = Vec::new();
        let mut wanted: RangeSet<_> = joining.iter().map(|loan| self.loans[*loan].range.clone()).collect();
        if request.reads {
            self.commit_discards(&request.range);
            wanted.insert(request.range.clone());
            if !is_fresh {
                self.plan_refresh(replica, &request.range, &mut fetches);
                fetches.iter().for_each(|fetch| wanted.remove(fetch.range.clone()));
            }
        }
        wanted.iter().try_for_each(|range| self.replicas.plan_fill(replica, range, &mut fetches))?;
        if fetches.is_empty() && joining.is_empty() {
            return Ok(Step::Done(replica));
        }
        Ok(self.start(range, Changes { fetches, destination: Some(replica), joining, leaving: None }))
    }

    /// A launch on another thread may be overwriting bytes that it never fetched. Fetching them now
    /// would undo its work, so its write takes effect early.
    fn commit_discards(&mut self, range: &Range<usize>) {
        let is_discard = |id: &LoanId| {
            let loan = &self.loans[*id];
            overlap(&loan.range, range) && loan.uses > 0 && !self.replicas[loan.replica].holds(&loan.range)
        };
        for id in self.uncommitted.iter().copied().filter(is_discard).collect::<Vec<_>>() {
            self.commit_write(id);
        }
        self.recent = None;
    }

    /// Counts as a use of the replicas on `node` that cover `range`. True if one has the bytes, or is
    /// getting them.
    pub fn touch(&mut self, node: Node, range: &Range<usize>) -> bool {
        self.call_off_evictions(node, range);
        let mut is_there = false;
        for id in self.replicas.covering(node, range).collect::<SmallVec<_, 2>>() {
            is_there |=
                self.replicas.touch(id, Expected::Soon).holds(range) || self.schedule.is_arriving(id, range);
        }
        is_there
    }

    /// Opens a loan in the replica that `plan_access` has just given. If `defers`, its write outdates
    /// other replicas only with `commit_write`.
    pub fn lend(&mut self, request: &Request, replica: ReplicaId, defers: bool) -> LoanId {
        let is_deferred = defers && request.writes;
        if !is_deferred {
            self.take_effect(replica, &request.range, request.writes);
        }
        let id = self.open_loan(replica, &request.range, request.writes);
        self.uncommitted.extend(is_deferred.then_some(id));
        id
    }

    /// Opens a loan if the request repeats the latest one.
    #[inline(always)]
    pub fn lend_again(&mut self, range: &Range<usize>, node: usize, writes: bool) -> Option<LoanId> {
        let recent = self.recent.as_ref()?;
        let is_repeat = recent.range == *range && recent.node == node && (recent.has_written || !writes);
        let replica = recent.replica;
        is_repeat.then(|| self.open_loan(replica, range, writes))
    }

    #[inline(always)]
    fn open_loan(&mut self, replica: ReplicaId, range: &Range<usize>, writes: bool) -> LoanId {
        self.handles += 1;
        self.loans.open(range.clone(), replica, self.replicas[replica].range.clone(), writes)
    }

    fn take_effect(&mut self, replica: ReplicaId, range: &Range<usize>, writes: bool) {
        if writes {
            let changed = self.replicas.write(replica, range);
            self.drop_redundant_replicas(replica, &changed);
        }
        // An outside owner may change its bytes between any two loans.
        if !self.homes.has_live_bytes() && self.schedule.may_proceed(range, Turn::LAST) {
            let node = self.replicas[replica].node.id;
            self.recent = Some(Recent { range: range.clone(), node, replica, has_written: writes });
        }
    }

    #[inline]
    pub fn commit_write(&mut self, id: LoanId) {
        if let Some(index) = self.uncommitted.iter().position(|other| *other == id) {
            self.uncommitted.swap_remove(index);
            self.settle();
            self.take_effect(self.loans[id].replica, &self.loans[id].range.clone(), true);
        }
    }

    /// Gives the loan's offset in its memory. The loan stays in place until `end_use`, and if
    /// `fixes`, for good.
    #[inline]
    pub fn plan_use(&mut self, id: LoanId, fixes: bool) -> Step<M, usize> {
        let is_uncommitted = self.uncommitted.contains(&id);
        let loan = &mut self.loans[id];
        // A job may be fetching the bytes that an uncommitted loan is about to overwrite.
        if loan.moved_by.is_some() || (is_uncommitted && self.schedule.is_claimed(&loan.range)) {
            return Step::Wait(loan.range.clone());
        }
        loan.uses += 1;
        loan.is_fixed |= fixes;
        Step::Done(loan.range.start - loan.replica_range.start)
    }

    #[inline]
    pub fn end_use(&mut self, id: LoanId) {
        self.loans[id].uses -= 1;
        self.note_progress();
    }

    /// The memory that the loan is in at this moment.
    pub fn memory_of(&self, id: LoanId) -> &M {
        &self.replicas[self.loans[id].replica].memory
    }

    /// Closes a loan, but for its handle. Gives its replica and range if `plan_write_back` or an
    /// eviction from an orphaned node may be due.
    #[inline(always)]
    pub fn end_loan(&mut self, id: LoanId) -> Option<(ReplicaId, M, Range<usize>)> {
        let loan = self.loans.close(id);
        self.uncommitted.retain(|other| *other != id);
        self.note_progress();
        let replica = self.replicas.touch(loan.replica, Expected::No);
        let needs_more = self.homes.has_live_bytes() || replica.memory.is_orphaned();
        let rest = needs_more.then(|| (loan.replica, replica.memory.clone(), loan.range));
        if replica.listed_at == PARKED {
            self.unpark(loan.replica);
        }
        rest
    }
}
