//! Taking tensors off a site. A room loses its bytes only after they are safe elsewhere.

use super::Site;
use super::rooms::Pace;
use super::storage::{RoomKey, State, Storage, room_request};
use crate::error::Result;
use crate::intervals::{covers, intersection};
use crate::memory::Allocation;
use crate::registry::Handle;
use crate::trace;
use rangemap::RangeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

impl State {
    /// The bytes of `range` that no other room has, and that are not known to be zeros.
    fn only_copy(&mut self, key: &RoomKey, range: &Range<usize>) -> RangeSet<usize> {
        let mut only: RangeSet<_> =
            self.room(key).valid.overlapping(range).map(|valid| intersection(valid, range)).collect();
        self.written.gaps(range).for_each(|zeros| only.remove(zeros));
        self.rooms.overlapping(range, |id, _, other| {
            other
                .valid
                .overlapping(range)
                .filter(|_| id != key.id)
                .for_each(|valid| only.remove(valid.clone()));
        });
        only
    }

    /// A host room on another site that covers `piece`; a new one, for all of `range`, if none does.
    fn refuge(&mut self, site: &Arc<Site>, piece: &Range<usize>, range: &Range<usize>) -> Result<RoomKey> {
        let rooms = self.rooms_in(piece, |key, room| {
            room.allocation.place.host().is_some() && !room.is_on(site) && covers(&key.range, piece)
        });
        if let Some(key) = rooms.iter().min_by_key(|key| self.room(key).site.is_spill) {
            return Ok(key.clone());
        }
        let block = site.spill().pool.allocate(room_request(range))?;
        Ok(self.add_room(site.spill(), range.clone(), Allocation::from_block(block, Handle::NONE)))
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
    fn evict(&mut self, key: &RoomKey, range: &Range<usize>, site: &Arc<Site>, pace: Pace) -> Result {
        self.steady = None;
        self.settle(range);
        let only = self.only_copy(key, range);
        let _span = trace::span("evict", only.iter().map(Range::len).sum(), || {
            format!("evict from {}", site.engine().device)
        });
        for piece in only {
            let refuge = self.refuge(site, &piece, range)?;
            self.fill(&refuge, &piece, pace).map_err(|error| error.during("evicting a tensor"))?;
            site.evicted_bytes.fetch_add(piece.len() as u64, Relaxed);
        }
        if self.is_moving(range) {
            self.room(key).is_leaving = true;
            site.leaving.lock().push((self.storage.clone(), key.clone(), range.clone()));
            return Ok(());
        }
        let room = self.room(key);
        room.valid.remove(range.clone());
        if room.valid.is_empty() && room.loans == 0 {
            self.rooms.remove(&key.range, key.id);
        }
        Ok(())
    }
}

impl Storage {
    pub fn evict(&self, range: &Range<usize>, site: &Arc<Site>) -> Result {
        let mut state = self.state.lock();
        let rooms = state.rooms_in(range, |_, room| room.is_on(site) && !room.is_home());
        let is_needed = rooms.iter().any(|key| state.is_needed(key, &intersection(&key.range, range)));
        ensure!(!is_needed, Busy, "some of bytes {range:?} of the tensor are on loan");
        rooms.iter().try_for_each(|key| {
            state.evict(key, &intersection(&key.range, range), site, Pace::Background(site))
        })
    }
}

impl Site {
    /// Completes the evictions that ran on a thread. True if there were any.
    pub(super) fn finish_evictions(self: &Arc<Self>) -> Result<bool> {
        let leaving = std::mem::take(&mut *self.leaving.lock());
        for (storage, key, range) in &leaving {
            let Some(storage) = storage.upgrade() else { continue };
            let mut state = storage.state.lock();
            if state.rooms.get_mut(&key.range, key.id).is_some_and(|room| room.is_leaving)
                && !state.is_needed(key, range)
            {
                state.evict(key, range, self, Pace::Blocking)?;
            }
        }
        Ok(!leaving.is_empty())
    }

    /// Evicts the least recently used room that is not on loan. False if there is none.
    pub(super) fn evict_oldest(self: &Arc<Self>) -> Result<bool> {
        if self.finish_evictions()? {
            return Ok(true);
        }
        // Each room comes up at most twice: under an old stamp, and under its true one.
        let turns = 2 * self.rooms.lock().len();
        for _ in 0..turns {
            let first = self.rooms.lock().first_key_value().map(|(listing, room)| (*listing, room.clone()));
            let Some((listing, (weak, range))) = first else { break };
            // Its storage is being dropped, which gives the room back.
            let Some(storage) = weak.upgrade() else {
                self.rooms.lock().remove(&listing);
                return Ok(true);
            };
            let (mut state, key) = (storage.state.lock(), RoomKey { range, id: listing.2 });
            let Some(room) = state.rooms.get_mut(&key.range, key.id) else { return Ok(true) };
            if room.last_used <= listing.0 {
                if !state.is_needed(&key, &key.range) {
                    return state.evict(&key, &key.range, self, Pace::Queued(self)).map(|()| true);
                }
                state.room(&key).last_used = self.tick();
            }
            let (room, mut rooms) = (state.room(&key), self.rooms.lock());
            rooms.remove(&room.listing);
            room.listing.0 = room.last_used;
            rooms.insert(room.listing, (weak, key.range));
        }
        Ok(false)
    }

    /// For when no backend names the site any more. Rooms with the only copy of anything stay, unless
    /// the context is borrowed, and may go away.
    pub fn close(self: &Arc<Self>, is_borrowed: bool) {
        self.is_closed.store(true, SeqCst);
        for (storage, key) in self.listed_rooms() {
            let mut state = storage.state.lock();
            let is_free =
                state.rooms.get_mut(&key.range, key.id).is_some() && !state.is_needed(&key, &key.range);
            if is_free
                && (is_borrowed
                    || (!state.is_moving(&key.range) && state.only_copy(&key, &key.range).is_empty()))
            {
                // A room that cannot be evicted keeps the site alive.
                let _ = state.evict(&key, &key.range, self, Pace::Blocking);
            }
        }
    }
}
