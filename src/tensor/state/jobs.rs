//! Moves that are in flight, and the requests that wait for them.
//!
//! A job claims a range. Nothing else plans on those bytes until it is committed, and requests that
//! had to wait go on in the order of their arrival.

use super::loans::LoanId;
use super::replicas::{Fetch, ReplicaId};
use super::{Event, Memory, Node, State, Step};
use crate::intervals::{Intervals, covers};
use rangemap::RangeSet;
use std::num::NonZeroU64;
use std::ops::Range;

/// A request's place in line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(u64);

impl Turn {
    /// Waits for jobs, but not for other requests. A request has it once its own job is committed.
    pub const FIRST: Self = Self(0);
    /// That of a request that has just arrived.
    pub const LAST: Self = Self(u64::MAX);
}

/// A request that waits in line.
pub struct Ticket {
    turn: Turn,
    range: Range<usize>,
}

#[derive(Clone)]
pub struct JobId {
    number: u64,
    range: Range<usize>,
}

/// Bytes to copy, or to zero if there is no source. Each side is memory and an offset in it.
pub struct Move<M> {
    pub to: (M, usize),
    pub from: Option<(M, usize)>,
    pub size: usize,
}

/// What to execute with no lock held.
pub struct Job<M> {
    pub id: JobId,
    pub moves: Vec<Move<M>>,
    /// Loans wait for it, so it must not be left to the background.
    pub moves_loans: bool,
}

/// What a job changes when it is committed.
#[derive(Default)]
pub(super) struct Changes {
    pub fetches: Vec<Fetch>,
    /// The replica that a request is getting ready, and the loans that join it there.
    pub destination: Option<ReplicaId>,
    pub joining: Vec<LoanId>,
    /// The replica that is being evicted, and the bytes that it gives up.
    pub leaving: Option<(ReplicaId, RangeSet<usize>)>,
}

struct InFlight<B> {
    changes: Changes,
    /// Tells how a job ends that no call is running any more.
    background: Option<B>,
}

pub(super) struct Schedule<B> {
    jobs: Intervals<InFlight<B>>,
    waiting: Intervals,
    last_number: u64,
}

impl<B> Default for Schedule<B> {
    fn default() -> Self {
        Self { jobs: Intervals::default(), waiting: Intervals::default(), last_number: 0 }
    }
}

impl<B> Schedule<B> {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn is_claimed(&self, range: &Range<usize>) -> bool {
        self.jobs.overlaps(range)
    }

    pub fn may_proceed(&self, range: &Range<usize>, turn: Turn) -> bool {
        !self.is_claimed(range) && self.waiting.overlapping(range).all(|(other, ..)| Turn(other) >= turn)
    }

    /// Whether a job is bringing all of `range` to the replica.
    pub fn is_arriving(&self, replica: ReplicaId, range: &Range<usize>) -> bool {
        let mut jobs = self.jobs.overlapping(range);
        jobs.any(|(_, claimed, job)| job.changes.destination == Some(replica) && covers(&claimed, range))
    }

    /// Whether a job counts on what the replica already has of `range`.
    pub fn is_preparing(&self, replica: ReplicaId, range: &Range<usize>) -> bool {
        self.jobs.overlapping(range).any(|(.., job)| job.changes.destination == Some(replica))
    }

    /// Forgets the jobs, so that committing them does nothing.
    pub fn clear(&mut self) {
        self.jobs = Intervals::default();
    }
}

impl<M: Memory> State<M> {
    pub(super) fn start<R>(&mut self, range: Range<usize>, changes: Changes) -> Step<M, R> {
        let side = |id: ReplicaId, range: &Range<usize>| {
            (self.replicas[id].memory.clone(), range.start - self.replicas[id].range.start)
        };
        let moves = changes.fetches.iter().map(|Fetch { to, from, range }| Move {
            to: side(*to, range),
            from: from.map(|from| side(from, range)),
            size: range.len(),
        });
        let (moves, moves_loans) = (moves.collect(), !changes.joining.is_empty());
        let number = self.schedule.next_number();
        changes.joining.iter().for_each(|loan| self.loans[*loan].moved_by = NonZeroU64::new(number));
        self.schedule.jobs.insert(range.clone(), number, InFlight { changes, background: None });
        Step::Run(Job { id: JobId { number, range }, moves, moves_loans })
    }

    /// Ends a job. One that failed changes nothing, and one that has ended before is ignored.
    pub fn commit(&mut self, id: &JobId, has_succeeded: bool) {
        self.settle();
        let Some(InFlight { changes, .. }) = self.schedule.jobs.remove(&id.range, id.number) else { return };
        self.note_progress();
        let fetches = if has_succeeded { &changes.fetches[..] } else { &[] };
        fetches.iter().for_each(|fetch| self.replicas.validate(fetch.to, &fetch.range));

        let destination = changes.destination.filter(|_| has_succeeded);
        let mut changed: RangeSet<_> = fetches.iter().map(|fetch| fetch.range.clone()).collect();
        for loan in changes.joining {
            let is_open = self.loans.end_move(loan, id.number);
            let Some(replica) = destination.filter(|_| is_open) else { continue };
            let left = self.loans.move_to(loan, replica, self.replicas[replica].range.clone());
            self.unpark(left);
            let moved = &self.loans[loan];
            changed.insert(moved.range.clone());
            if moved.writes && !self.uncommitted.contains(&loan) {
                self.replicas.write(replica, &moved.range);
            }
        }
        if let Some(replica) = destination {
            self.drop_redundant_replicas(replica, &changed);
        }
        if let Some((replica, ranges)) = changes.leaving.filter(|_| has_succeeded) {
            self.give_up(replica, &ranges);
        }
    }

    /// Leaves a job to run on. Whoever needs its bytes waits for `background`, and commits it.
    pub fn detach(&mut self, id: &JobId, background: M::Background) {
        if let Some(job) = self.schedule.jobs.get_mut(&id.range, id.number) {
            job.background = Some(background);
            self.note_progress();
        }
    }

    pub fn background_job(&self, range: &Range<usize>) -> Option<(JobId, M::Background)> {
        let mut jobs = self.schedule.jobs.overlapping(range);
        jobs.find_map(|(number, range, job)| Some((JobId { number, range }, job.background.clone()?)))
    }

    /// Lets replicas on `node` keep `range`, though their eviction is under way.
    pub(super) fn call_off_evictions(&mut self, node: Node, range: &Range<usize>) {
        let jobs: Vec<_> =
            self.schedule.jobs.overlapping(range).map(|(number, range, _)| (number, range)).collect();
        for (number, claimed) in jobs {
            let job = self.schedule.jobs.get_mut(&claimed, number).expect("just listed");
            if let Some((replica, leaving)) = &mut job.changes.leaving
                && self.replicas[*replica].node == node
            {
                leaving.remove(range.clone());
            }
        }
    }

    /// Puts a request in line for `range`. One that is in line keeps its turn.
    pub fn wait_in_line(&mut self, ticket: &mut Option<Ticket>, range: Range<usize>) -> Turn {
        let turn = ticket.as_ref().map_or_else(|| Turn(self.schedule.next_number()), |old| old.turn);
        if ticket.as_ref().is_none_or(|old| old.range != range) {
            self.leave_line(ticket);
            self.schedule.waiting.insert(range.clone(), turn.0, ());
            *ticket = Some(Ticket { turn, range });
        }
        turn
    }

    pub fn leave_line(&mut self, ticket: &mut Option<Ticket>) {
        if let Some(Ticket { turn, range }) = ticket.take() {
            self.schedule.waiting.remove(&range, turn.0);
            self.note_progress();
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        if !self.schedule.waiting.is_empty() {
            self.replicas.events.push(Event::Progress);
        }
    }
}
