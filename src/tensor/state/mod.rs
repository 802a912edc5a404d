//! The state that a tensor shares with its slices, as a pure machine: it copies nothing, allocates
//! no replica and never waits. Each `plan_` method either finishes, or returns the `Step` that its
//! caller must take, with no lock held, before it asks again.
//!
//! These hold between any two calls, and `tests.rs` checks them:
//! 1. Each byte that was ever written is valid in some replica.
//! 2. A loan's bytes are valid in its replica, and those of a write loan nowhere else. A launch's
//!    write loan is exempt until it is committed, and so is a loan that an outside owner has outdated.
//! 3. Loans that conflict are in one replica.
//! 4. A replica stays for as long as a loan, a job or an outside owner needs it.

mod eviction;
mod history;
mod homes;
mod jobs;
mod lending;
mod loans;
mod replicas;
#[cfg(test)]
mod tests;

pub use eviction::{Eviction, Target, Verdict};
pub use history::{History, is_same_period, outlasts_period};
pub use jobs::{Job, JobId, Move, Turn};
pub use lending::Request;
pub use loans::LoanId;
pub use replicas::ReplicaId;

use crate::error::Result;
use homes::Homes;
use jobs::Schedule;
use lending::Recent;
use loans::Loans;
use replicas::Replicas;
use std::ops::Range;

/// The place in the order of eviction of a replica that cannot be evicted.
pub const PARKED: u64 = u64::MAX;
/// What is added to the place of a replica that is evicted only when nothing else is left.
pub const KEPT: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Device,
    Host,
    /// Host memory that only takes what other nodes evict.
    Spill,
}

/// What the machine knows of a memory node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: usize,
    pub kind: NodeKind,
    /// Equal for nodes between which nothing crosses a bus.
    pub hardware: u64,
}

/// Where a replica keeps its bytes. The machine only hands it on.
pub trait Memory: Clone {
    /// Tells the end of moves that run in the background.
    type Background: Clone;

    fn node(&self) -> Node;

    /// For a use after one at `last_used`: the time on the node's clock, which orders eviction, and the
    /// pause for `History::note_use`.
    fn tick(&self, last_used: u64) -> (u64, u64);

    /// Whether no backend names the node any more.
    fn is_orphaned(&self) -> bool;
}

pub enum Step<M, R> {
    Done(R),
    /// Allocate these ranges, and pass each to `add_replica`.
    Allocate(Vec<Range<usize>>),
    /// Execute the moves, and then `commit` or `detach` the job.
    Run(Job<M>),
    /// Wait until a job or a use of these bytes has ended.
    Wait(Range<usize>),
}

impl<M, R> Step<M, R> {
    #[inline]
    pub fn map<T>(self, finish: impl FnOnce(R) -> T) -> Step<M, T> {
        match self {
            Self::Done(value) => Step::Done(finish(value)),
            Self::Allocate(ranges) => Step::Allocate(ranges),
            Self::Run(job) => Step::Run(job),
            Self::Wait(range) => Step::Wait(range),
        }
    }
}

/// What the world must learn of a change.
pub enum Event<M> {
    /// The replica has a new place in its node's order of eviction.
    Listed {
        memory: M,
        replica: ReplicaId,
        from: Option<u64>,
        to: u64,
    },
    Removed {
        memory: M,
        replica: ReplicaId,
        from: u64,
    },
    /// Requests that wait should plan again.
    Progress,
}

pub struct State<M: Memory> {
    /// The latest request, until anything else happens.
    recent: Option<Recent>,
    /// The tensors, loans and graphs that refer to the state.
    handles: usize,
    replicas: Replicas<M>,
    loans: Loans,
    /// Write loans of launches that have not started, and so have not outdated other replicas.
    uncommitted: Vec<LoanId>,
    homes: Homes,
    schedule: Schedule<M::Background>,
}

impl<M: Memory> State<M> {
    /// A tensor of zeros, with one handle.
    pub fn new() -> Self {
        let (replicas, loans, uncommitted, homes, schedule) = Default::default();
        Self { recent: None, handles: 1, replicas, loans, uncommitted, homes, schedule }
    }

    /// Begins every method that searches the loans, or changes what a request would find.
    fn settle(&mut self) {
        self.recent = None;
        self.loans.index_latest();
    }

    /// A call may have looked its tensor up just before another thread freed it.
    fn check_open(&self) -> Result {
        ensure!(self.handles > 0, StaleHandle, "the tensor was freed during the call");
        Ok(())
    }

    pub fn add_handle(&mut self) -> Result {
        self.check_open().map(|()| self.handles += 1)
    }

    /// True for the last one, after which `plan_close` is due.
    #[inline]
    pub fn remove_handle(&mut self) -> bool {
        self.handles -= 1;
        if self.handles == 0 {
            self.settle();
        }
        self.handles == 0
    }

    pub fn add_replica(&mut self, memory: M, range: Range<usize>) {
        self.settle();
        self.replicas.add(memory, range);
    }

    /// The replica's memory and range, if it is still on `node`.
    pub fn replica(&self, id: ReplicaId, node: Node) -> Option<(&M, Range<usize>)> {
        self.replicas.find(id, node).map(|replica| (&replica.memory, replica.range.clone()))
    }

    /// The replicas on `node` that share a byte with `range`, with their ranges.
    pub fn replicas_on(&self, node: Node, range: &Range<usize>) -> Vec<(ReplicaId, Range<usize>)> {
        self.replicas.overlapping(node, range).map(|id| (id, self.replicas[id].range.clone())).collect()
    }

    pub fn memory_on_each_node(&self) -> Vec<M> {
        let any_on = |node| self.replicas.overlapping(node, &(0..usize::MAX)).next();
        self.replicas.nodes().filter_map(any_on).map(|id| self.replicas[id].memory.clone()).collect()
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.replicas.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<Event<M>> {
        std::mem::take(&mut self.replicas.events)
    }
}
