//! Taking tensors off a node. A room loses its bytes only after they are safe elsewhere.

use super::node::{MemoryNode, PARKED};
use super::rooms::Urgency;
use super::storage::{Room, RoomKey, State, Storage, room_request};
use crate::error::Result;
use crate::intervals::{covers, intersection};
use crate::memory::Allocation;
use crate::registry::Handle;
use crate::trace;
use rangemap::RangeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Rooms on one node that may overlap a new one before they are compacted.
const TOLERATED_OVERLAP: usize = 3;

impl State {
    /// The room's valid bytes in `range` that none of the other rooms that `count` has.
    fn missing_elsewhere(
        &mut self,
        key: &RoomKey,
        range: &Range<usize>,
        counts: impl Fn(&Room) -> bool,
    ) -> RangeSet<usize> {
        let mut only: RangeSet<_> =
            self.room(key).valid.overlapping(range).map(|valid| intersection(valid, range)).collect();
        self.rooms.overlapping(range, |id, _, other| {
            if id != key.id && counts(other) {
                other.valid.overlapping(range).for_each(|valid| only.remove(valid.clone()));
            }
        });
        only
    }

    /// The bytes of `range` that no other room has, and that are not known to be zeros.
    fn only_copy(&mut self, key: &RoomKey, range: &Range<usize>) -> RangeSet<usize> {
        let mut only = self.missing_elsewhere(key, range, |_| true);
        self.written.gaps(range).for_each(|zeros| only.remove(zeros));
        only
    }

    /// A host room on another node that has the first byte of `piece`. If there is none, a new one
    /// takes what none has of `range` around it, so that such rooms never overlap.
    fn refuge(
        &mut self,
        node: &Arc<MemoryNode>,
        piece: &Range<usize>,
        range: &Range<usize>,
    ) -> Result<RoomKey> {
        let is_refuge =
            |_: &RoomKey, room: &Room| room.allocation.place.host().is_some() && !room.is_on(node);
        let rooms = self.rooms_in(&(piece.start..piece.start + 1), is_refuge);
        if let Some(key) = rooms.iter().max_by_key(|key| (!self.room(key).node.is_spill, key.range.end)) {
            return Ok(key.clone());
        }
        let mut gap = range.clone();
        for RoomKey { range: taken, .. } in self.rooms_in(range, is_refuge) {
            if taken.start < piece.start {
                gap.start = gap.start.max(taken.end)
            } else {
                gap.end = gap.end.min(taken.start)
            }
        }
        let block = node.spill().pool.allocate(room_request(&gap))?;
        Ok(self.add_room(node.spill(), gap, Allocation::from_block(block, Handle::NONE)))
    }

    /// Before another room is made for `range`: if many overlap it, as with a sliding window, those
    /// that have little of their own are cut down to that.
    pub(super) fn compact(&mut self, range: &Range<usize>, node: &Arc<MemoryNode>) {
        let mut rooms = self.rooms_in(range, |key, room| {
            room.is_on(node) && room.loans == 0 && !room.is_home() && !covers(range, &key.range)
        });
        if rooms.len() <= TOLERATED_OVERLAP {
            return;
        }
        rooms.sort_by_key(|key| self.room(key).last_used);
        for key in rooms {
            let own = self.missing_elsewhere(&key, &key.range, |room| room.is_on(node));
            if self.is_moving(&key.range) || own.iter().map(Range::len).sum::<usize>() > key.range.len() / 2 {
                continue;
            }
            let keep = |piece: Range<usize>| {
                let smaller = Allocation::from_block(node.pool.allocate(room_request(&piece))?, Handle::NONE);
                let smaller = self.add_room(node, piece.clone(), smaller);
                self.fill(&smaller, &piece, Urgency::Blocking)
            };
            // If that fails, the room stays as it is.
            if own.into_iter().try_for_each(keep).is_ok() {
                self.rooms.remove(&key.range, key.id);
            }
        }
    }

    /// For a room whose last loan has ended, and that eviction had to pass over.
    #[cold]
    pub(super) fn reconsider(&mut self, key: &RoomKey) {
        let room = self.room(key);
        let node = room.node.clone();
        if !room.is_home() {
            room.relist(room.last_used);
        }
        if node.is_departing.load(SeqCst) && !self.is_needed(key, &key.range) {
            // A room that cannot be evicted keeps the node alive.
            let _ = self.evict(key, &key.range, &node, Urgency::Blocking);
        }
    }

    /// Whether a loan needs these bytes of the room, or is about to overwrite them elsewhere.
    fn is_needed(&mut self, key: &RoomKey, range: &Range<usize>) -> bool {
        let mut rivals = Vec::new();
        self.loans.overlapping(range, |_, lent, loan| {
            rivals.extend(
                (loan.room == *key || loan.writes).then(|| (intersection(lent, range), loan.room == *key)),
            );
        });
        let room = self.room(key);
        room.is_home() || rivals.iter().any(|(lent, is_here)| *is_here || room.valid.overlaps(lent))
    }

    /// Gives up `range` of a room that does not need it, and the room if nothing is left.
    fn evict(
        &mut self,
        key: &RoomKey,
        range: &Range<usize>,
        node: &Arc<MemoryNode>,
        urgency: Urgency,
    ) -> Result {
        self.steady = None;
        self.settle(range);
        let only = self.only_copy(key, range);
        let _span = trace::span("evict", only.iter().map(Range::len).sum(), || {
            format!("evict from {}", node.engine().device)
        });
        for mut piece in only {
            while !piece.is_empty() {
                let refuge = self.refuge(node, &piece, range)?;
                let part = intersection(&piece, &refuge.range);
                self.fill(&refuge, &part, urgency).map_err(|error| error.during("evicting a tensor"))?;
                node.evicted_bytes.fetch_add(part.len() as u64, Relaxed);
                piece.start = part.end;
            }
        }
        if self.is_moving(range) {
            self.room(key).leaving.insert(range.clone());
            node.leaving.lock().push_back((
                self.storage.clone(),
                key.clone(),
                node.thread()?.timeline().now(),
            ));
            return Ok(());
        }
        let room = self.room(key);
        room.valid.remove(range.clone());
        room.leaving.remove(range.clone());
        if room.valid.is_empty() && room.loans == 0 {
            self.rooms.remove(&key.range, key.id);
        }
        Ok(())
    }
}

impl Storage {
    pub fn evict(&self, range: &Range<usize>, node: &Arc<MemoryNode>) -> Result {
        node.finish_evictions(false)?;
        let mut state = self.state.lock();
        let rooms = state.rooms_in(range, |_, room| room.is_on(node) && !room.is_home());
        let is_needed = rooms.iter().any(|key| state.is_needed(key, &intersection(&key.range, range)));
        ensure!(!is_needed, Busy, "some of bytes {range:?} of the tensor are on loan");
        rooms.iter().try_for_each(|key| {
            state.evict(key, &intersection(&key.range, range), node, Urgency::Background(node))
        })
    }

    /// Evicts the unlent rooms on `node` that overlap `range` and are larger.
    pub fn leave_larger_rooms(&self, range: &Range<usize>, node: &Arc<MemoryNode>) -> Result {
        let mut state = self.state.lock();
        for key in state.rooms_in(range, |key, room| room.is_on(node) && key.range.len() > range.len()) {
            if !state.is_needed(&key, &key.range) {
                state.evict(&key, &key.range, node, Urgency::Queued(node))?;
            }
        }
        Ok(())
    }
}

impl MemoryNode {
    /// Completes evictions that ran on a thread: all, or those whose copies are over. True if any.
    pub(super) fn finish_evictions(self: &Arc<Self>, waits: bool) -> Result<bool> {
        let count = self.leaving.lock().len();
        for _ in 0..count {
            let mut leaving = self.leaving.lock();
            let is_due = leaving.front().is_some_and(|(_, _, end)| waits || end.is_over());
            let Some((storage, key, _)) = is_due.then(|| leaving.pop_front()).flatten() else { break };
            drop(leaving);
            let Some(storage) = storage.upgrade() else { continue };
            let mut state = storage.state.lock();
            let ranges = state.rooms.get_mut(&key.range, key.id).map(|room| room.leaving.clone());
            for range in ranges.into_iter().flatten() {
                let is_there = state.rooms.get_mut(&key.range, key.id).is_some();
                if is_there && (waits || !state.is_under_way(&range)) && !state.is_needed(&key, &range) {
                    state.evict(&key, &range, self, Urgency::Blocking)?;
                }
            }
        }
        Ok(count > 0)
    }

    /// Evicts the least recently used room that is not on loan. False if there is none.
    pub(super) fn evict_oldest(self: &Arc<Self>) -> Result<bool> {
        if self.finish_evictions(true)? {
            return Ok(true);
        }
        // Each room comes up at most twice: under an old stamp, and under its true one.
        let turns = 2 * self.rooms.lock().len();
        for _ in 0..turns {
            let first = self.rooms.lock().first_key_value().map(|(listing, room)| (*listing, room.clone()));
            let Some((listing, (storage, range))) = first.filter(|(listing, _)| listing.0 != PARKED) else {
                break;
            };
            let Some(storage) = storage.upgrade() else {
                // It is being dropped, which gives the room back in a moment.
                std::thread::yield_now();
                return Ok(true);
            };
            let (mut state, key) = (storage.state.lock(), RoomKey { range, id: listing.2 });
            let Some(room) = state.rooms.get_mut(&key.range, key.id) else { return Ok(true) };
            if room.loans > 0 {
                room.relist(PARKED);
            } else if room.last_used > room.listing.0 {
                room.relist(room.last_used);
            } else if state.is_needed(&key, &key.range) {
                state.room(&key).relist(self.tick());
            } else {
                return state.evict(&key, &key.range, self, Urgency::Queued(self)).map(|()| true);
            }
        }
        Ok(false)
    }

    /// For when no backend names the node any more. Rooms with the only copy of anything stay, unless
    /// the context is borrowed, and may go away.
    pub fn close(self: &Arc<Self>, is_borrowed: bool) {
        self.is_closed.store(true, SeqCst);
        self.is_departing.store(is_borrowed, SeqCst);
        for (storage, key) in self.listed_rooms() {
            let mut state = storage.state.lock();
            let is_free =
                state.rooms.get_mut(&key.range, key.id).is_some() && !state.is_needed(&key, &key.range);
            if is_free
                && (is_borrowed
                    || (!state.is_moving(&key.range) && state.only_copy(&key, &key.range).is_empty()))
            {
                // A room that cannot be evicted keeps the node alive.
                let _ = state.evict(&key, &key.range, self, Urgency::Blocking);
            }
        }
    }
}
