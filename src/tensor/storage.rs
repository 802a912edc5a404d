//! The state that a tensor shares with its slices: its rooms, and which of them serves a request.

use super::MemoryNode;
use super::aliasing::Lent;
use super::loan::LoanRecord;
use super::node::{Listing, PARKED};
use super::rooms::{Move, Urgency};
use crate::error::Result;
use crate::framework::Space;
use crate::intervals::{Intervals, covers, hull};
use crate::memory::{Access, Allocation, Request};
use crate::registry::Handle;
use crate::sync::{Backoff, SpinLock};
use rangemap::RangeSet;
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::{Arc, Weak};

#[derive(Clone, PartialEq, Eq)]
pub struct RoomKey {
    pub range: Range<usize>,
    pub id: u64,
}

/// Space on one node for one range of the storage.
pub struct Room {
    pub allocation: Arc<Allocation>,
    /// In the storage's offsets. Bytes that are still arriving count, since work on them waits.
    pub valid: RangeSet<usize>,
    pub loans: usize,
    pub last_used: u64,
    /// Bytes whose eviction has begun, and that nobody has asked for since.
    pub leaving: RangeSet<usize>,
    /// Host memory is worth pinning once it crosses the bus a second time.
    pub has_crossed: bool,
    pub listing: Listing,
    pub node: Arc<MemoryNode>,
}

impl Room {
    /// Imported memory, which is never evicted, and gets the latest bytes at the end.
    pub fn is_home(&self) -> bool {
        self.allocation.is_adopted()
    }

    #[inline]
    pub fn holds(&self, range: &Range<usize>) -> bool {
        self.valid.get(&range.start).is_some_and(|valid| valid.end >= range.end)
    }

    /// Moves it to another place in its node's order of eviction.
    #[cold]
    pub fn relist(&mut self, stamp: u64) {
        let mut rooms = self.node.rooms.lock();
        if let Some(listed) = rooms.remove(&self.listing) {
            self.listing.0 = stamp;
            rooms.insert(self.listing, listed);
        }
    }

    #[inline]
    pub fn is_on(&self, node: &Arc<MemoryNode>) -> bool {
        Arc::ptr_eq(&self.node, node)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.node.rooms.lock().remove(&self.listing);
    }
}

/// The latest request, for as long as repeating it would change nothing.
pub struct Steady {
    pub range: Range<usize>,
    pub room: RoomKey,
    /// The id of the room's node.
    pub node: usize,
    /// No other room has any of the bytes, so a write changes nothing either.
    pub is_only_copy: bool,
}

pub struct State {
    /// Cleared by whatever changes which bytes are valid where.
    pub steady: Option<Steady>,
    pub rooms: Intervals<Room>,
    /// Loans that overlap, unless both only read, are in one room.
    pub loans: Intervals<LoanRecord>,
    pub moves: Intervals<Move>,
    pub written: RangeSet<usize>,
    pub home: Option<RoomKey>,
    pub label: Option<Box<str>>,
    pub storage: Weak<Storage>,
    last_id: u64,
}

pub struct Storage {
    pub state: SpinLock<State>,
    pub is_read_only: bool,
}

/// Where a request can be served.
struct Choice {
    /// The range that its room must cover.
    range: Range<usize>,
    room: Option<RoomKey>,
    /// Loans that must join it there.
    joining: Vec<Lent>,
}

impl State {
    #[inline]
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    #[inline(always)]
    pub fn room(&mut self, key: &RoomKey) -> &mut Room {
        self.rooms.get_mut(&key.range, key.id).expect("the room exists")
    }

    /// The rooms that overlap `range` and pass `filter`.
    #[inline]
    pub fn rooms_in(
        &self,
        range: &Range<usize>,
        filter: impl Fn(&RoomKey, &Room) -> bool,
    ) -> SmallVec<[RoomKey; 4]> {
        let mut keys = SmallVec::new();
        self.rooms.overlapping(range, |id, range, room| {
            keys.extend(Some(RoomKey { range: range.clone(), id }).filter(|key| filter(key, room)));
        });
        keys
    }

    pub fn add_room(
        &mut self,
        node: &Arc<MemoryNode>,
        range: Range<usize>,
        allocation: Allocation,
    ) -> RoomKey {
        let (id, last_used) = (self.new_id(), node.tick());
        let listing =
            (if allocation.is_adopted() { PARKED } else { last_used }, self.storage.as_ptr() as usize, id);
        node.rooms.lock().insert(listing, (self.storage.clone(), range.clone()));
        let (allocation, valid, node) = (Arc::new(allocation), RangeSet::new(), node.clone());
        let room = Room {
            allocation,
            valid,
            loans: 0,
            last_used,
            leaving: RangeSet::new(),
            has_crossed: false,
            listing,
            node,
        };
        self.rooms.insert(range.clone(), id, room);
        RoomKey { range, id }
    }

    fn choose(&self, range: &Range<usize>, node: &Arc<MemoryNode>, access: Access) -> Result<Choice> {
        let mut joining = self.loans_bound_to(range, node, access.writes())?;
        let needed = joining.iter().fold(range.clone(), |needed, lent| hull(&needed, &lent.range));
        let mut best = None;
        self.rooms.overlapping(range, |id, held, room| {
            if room.is_on(node) && covers(held, &needed) {
                let staying = || joining.iter().filter(|lent| lent.record.room.id == id);
                let merit = (
                    staying().any(|lent| lent.record.is_fixed),
                    staying().count(),
                    room.is_home(),
                    room.holds(range),
                );
                if best.as_ref().is_none_or(|(most, _)| merit > *most) {
                    best = Some((merit, RoomKey { range: held.clone(), id }));
                }
            }
        });
        let room = best.map(|(_, key)| key);
        joining.retain(|lent| Some(&lent.record.room) != room.as_ref());
        if let Some(Lent { range: fixed, .. }) = joining.iter().find(|lent| lent.record.is_fixed) {
            return Err(error!(
                Busy,
                "bytes {fixed:?} of the tensor are on loan at an address that has no room around it for bytes \
                 {range:?}; acquire the larger range first"
            ));
        }
        Ok(Choice { range: needed, room, joining })
    }
}

pub fn room_request(range: &Range<usize>) -> Request {
    Request { size: range.len(), space: Space::Device, is_zeroed: false }
}

impl Storage {
    pub fn new(is_read_only: bool) -> Arc<Self> {
        Arc::new_cyclic(|storage| {
            let (rooms, loans, moves, written) = Default::default();
            let state = State {
                steady: None,
                rooms,
                loans,
                moves,
                written,
                home: None,
                label: None,
                storage: storage.clone(),
                last_id: 0,
            };
            Self { state: SpinLock::new(state), is_read_only }
        })
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.state.lock().label.clone()
    }

    /// Runs `work` under the lock, with a room on `node` in which `range`, which is not empty, may
    /// be used with `access`.
    #[inline]
    pub fn with_room<R>(
        &self,
        range: &Range<usize>,
        node: &Arc<MemoryNode>,
        access: Access,
        work: impl FnOnce(&mut State, RoomKey) -> Result<R>,
    ) -> Result<R> {
        let (mut spare, mut backoff) = (None, Backoff::default());
        loop {
            let mut state = self.state.lock();
            state.steady = None;
            let choice = state.choose(range, node, access)?;
            state.settle(&choice.range);
            // A call on another thread has looked a loan up, and is still using its room.
            if choice
                .joining
                .iter()
                .any(|lent| Arc::strong_count(&state.room(&lent.record.room).allocation) > 1)
            {
                drop(state);
                backoff.pause();
                continue;
            }
            let key = match (choice.room, spare.take()) {
                (Some(key), _) => key,
                (None, Some((covered, block))) if covered == choice.range => {
                    state.compact(&covered, node);
                    state.add_room(node, covered, Allocation::from_block(block, Handle::NONE))
                }
                (None, unfit) => {
                    drop((state, unfit));
                    let block = node.allocate(room_request(&choice.range))?;
                    spare = Some((choice.range, block));
                    continue;
                }
            };
            let room = state.room(&key);
            room.last_used = node.tick();
            room.leaving.remove(choice.range.clone());
            if access != Access::Discard {
                state.commit_discards(range);
            }
            state.move_loans(&choice.joining, &key)?;
            return work(&mut state, key);
        }
    }

    /// Counts as a use of the rooms on `node` that cover `range`. True if one has the bytes, or is
    /// getting them.
    pub fn touch(&self, range: &Range<usize>, node: &Arc<MemoryNode>) -> bool {
        let (mut state, mut is_there) = (self.state.lock(), false);
        for key in state.rooms_in(range, |key, room| room.is_on(node) && covers(&key.range, range)) {
            let room = state.room(&key);
            room.last_used = node.tick();
            room.leaving.remove(range.clone());
            is_there |= room.holds(range);
        }
        is_there
    }

    pub fn prefetch(&self, range: &Range<usize>, node: &Arc<MemoryNode>) -> Result {
        if range.is_empty() || self.touch(range, node) {
            return Ok(());
        }
        self.with_room(range, node, Access::Read, |state, key| {
            state.fill(&key, range, Urgency::Background(node))?;
            state.outdate_and_shed(&key, range, false);
            Ok(())
        })
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let Some(home) = state.home.clone() else { return };
        if !home.range.is_empty() {
            state.settle(&home.range);
            // Nobody is left to tell if the device that has the latest bytes is gone.
            let _ = crate::framework::retry_wait(|| state.fill(&home, &home.range, Urgency::Blocking));
        }
        // The producer's deleter comes last, since it may destroy a context that the nodes borrow.
        let _last = state.room(&home).allocation.clone();
        state.rooms = Intervals::default();
    }
}
