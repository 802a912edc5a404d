//! A range of a tensor that stays on one node until the loan is dropped.

use super::node::PARKED;
use super::rooms::Urgency;
use super::storage::{RoomKey, State, Steady, Storage, room_request};
use super::{MemoryNode, Tensor};
use crate::error::Result;
use crate::memory::{Access, Allocation, View};
use crate::sync::SpinGuard;
use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone)]
pub struct LoanRecord {
    pub room: RoomKey,
    /// The id of the room's node.
    pub node: usize,
    pub writes: bool,
    /// The caller has its address, so it cannot move to another room.
    pub is_fixed: bool,
}

/// `S` holds the storage: a launch only borrows it.
pub struct Loan<S: Borrow<Storage> = Arc<Storage>> {
    storage: S,
    range: Range<usize>,
    id: u64,
    pub access: Access,
    /// Its write has yet to outdate the other copies.
    is_uncommitted: bool,
    commits_on_drop: bool,
    /// Stands in for the room of an empty range.
    nothing: Option<Arc<Allocation>>,
}

pub type BriefLoan<'a> = Loan<&'a Storage>;

/// Cheaper than a loan for as long as it takes to queue work: the storage simply stays locked.
pub struct Latch<'a> {
    state: SpinGuard<'a, State, 12>,
    room: RoomKey,
}

impl<'a> Latch<'a> {
    /// Succeeds if the request repeats the latest one. It never waits, so a launch may take several.
    #[inline(always)]
    pub fn try_take(tensor: &'a Tensor, node: &MemoryNode, access: Access) -> Option<Self> {
        let mut state = tensor.storage.state.try_lock()?;
        let room = state.steady_room(&tensor.range, node, access.writes())?;
        state.room(&room).last_used = node.tick();
        Some(Self { state, room })
    }

    /// The room's memory, and the offset of `tensor` in it.
    #[inline(always)]
    pub fn locate(&mut self, tensor: &Tensor) -> (&Allocation, usize) {
        (&self.state.room(&self.room).allocation, tensor.range.start - self.room.range.start)
    }
}

impl State {
    #[inline(always)]
    fn lend(&mut self, key: RoomKey, range: &Range<usize>, node: &MemoryNode, writes: bool) -> u64 {
        let (id, node_id) = (self.new_id(), node.id());
        self.loans.insert(
            range.clone(),
            id,
            LoanRecord { room: key.clone(), node: node_id, writes, is_fixed: false },
        );
        self.room(&key).loans += 1;
        id
    }

    #[inline(always)]
    fn steady_room(&self, range: &Range<usize>, node: &MemoryNode, writes: bool) -> Option<RoomKey> {
        let steady = self.steady.as_ref().filter(|_| self.loans.is_empty())?;
        let is_same = steady.range == *range && steady.node == node.id();
        (is_same && (steady.is_only_copy || !writes)).then(|| steady.room.clone())
    }

    fn commit(&mut self, key: &RoomKey, range: &Range<usize>, writes: bool) {
        self.outdate_and_shed(key, range, writes);
        let node = self.room(key).node.id();
        self.steady = Some(Steady { range: range.clone(), room: key.clone(), node, is_only_copy: writes });
    }
}

impl<S: Borrow<Storage>> Loan<S> {
    #[inline(always)]
    fn new(storage: S, range: &Range<usize>, id: u64, access: Access, is_uncommitted: bool) -> Self {
        Self {
            storage,
            range: range.clone(),
            id,
            access,
            is_uncommitted,
            commits_on_drop: false,
            nothing: None,
        }
    }

    /// Succeeds if the request repeats the latest one. It never waits, so a shard may be held.
    #[inline(always)]
    pub(super) fn try_repeat(
        tensor: &Tensor,
        storage: impl FnOnce() -> S,
        node: &MemoryNode,
        access: Access,
    ) -> Option<Self> {
        let (mut state, range) = (tensor.storage.state.try_lock()?, &tensor.range);
        let key = state.steady_room(range, node, access.writes())?;
        let id = state.lend(key, range, node, access.writes());
        Some(Self::new(storage(), range, id, access, false))
    }

    /// `commits` says whether a write outdates the other copies at once.
    #[inline(never)]
    pub(super) fn begin(
        storage: S,
        range: &Range<usize>,
        node: &Arc<MemoryNode>,
        access: Access,
        commits: bool,
    ) -> Result<Self> {
        let writes = access.writes();
        ensure!(!writes || !storage.borrow().is_read_only, ReadOnly, "the tensor was imported as read-only");
        if range.is_empty() {
            let request = room_request(range);
            let nothing =
                Allocation::adopt(node.pool.share(), node.allocate(request)?.place(), 0, request.space);
            let mut loan = Self::new(storage, range, 0, access, false);
            loan.nothing = Some(Arc::new(nothing));
            return Ok(loan);
        }
        let is_uncommitted = writes && !commits;
        let id = storage.borrow().with_room(range, node, access, |state, key| {
            if access != Access::Discard {
                state.fill(&key, range, Urgency::Blocking)?;
            }
            if !is_uncommitted {
                state.commit(&key, range, writes);
            }
            Ok(state.lend(key, range, node, writes))
        })?;
        Ok(Self::new(storage, range, id, access, is_uncommitted))
    }

    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// For a loan from `Tensor::reserve`, once its work is under way.
    #[inline]
    pub fn commit(&mut self) {
        self.commits_on_drop = self.is_uncommitted;
    }

    /// Where the bytes are now. They stay there while the view lives, and if `fixes`, for good.
    #[inline]
    pub fn view(&self, fixes: bool) -> View {
        let (size, is_read_only) = (self.range.len(), !self.access.writes());
        if let Some(nothing) = &self.nothing {
            return View { allocation: nothing.clone(), offset: 0, size, is_read_only };
        }
        let mut state = self.storage.borrow().state.lock();
        let record = state.loans.get_mut(&self.range, self.id).expect("the loan is recorded");
        record.is_fixed |= fixes;
        let key = record.room.clone();
        View {
            allocation: state.room(&key).allocation.clone(),
            offset: self.range.start - key.range.start,
            size,
            is_read_only,
        }
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        self.storage.borrow().state.lock().label = label;
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.storage.borrow().label()
    }
}

impl<S: Borrow<Storage>> Drop for Loan<S> {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.storage.borrow().state.lock();
        if let Some(record) = state.loans.remove(&self.range, self.id) {
            if self.commits_on_drop {
                state.commit(&record.room, &self.range, true);
            }
            state.leave(&record.room);
        }
    }
}

impl State {
    /// Ends one loan's stay in a room.
    #[inline(always)]
    pub(super) fn leave(&mut self, key: &RoomKey) {
        let room = self.room(key);
        (room.loans, room.last_used) = (room.loans - 1, room.node.tick());
        if room.loans == 0 && (room.listing.0 == PARKED || room.node.is_departing.load(Relaxed)) {
            self.reconsider(key);
        }
    }
}
