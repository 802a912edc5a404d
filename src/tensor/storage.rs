//! The state that a tensor shares with its slices: its rooms, and which of them serves a request.

use super::Site;
use super::loan::LoanRecord;
use super::rooms::{Move, Pace};
use super::site::Listing;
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

/// Space on one site for one range of the storage.
pub struct Room {
    pub allocation: Arc<Allocation>,
    /// In the storage's offsets. Bytes that are still arriving count, since work on them waits.
    pub valid: RangeSet<usize>,
    pub loans: usize,
    pub last_used: u64,
    /// An eviction of it has begun, and nobody has asked for it since.
    pub is_leaving: bool,
    /// Host memory is worth pinning once it crosses the bus a second time.
    pub has_crossed: bool,
    pub listing: Listing,
    pub site: Arc<Site>,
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

    #[inline]
    pub fn is_on(&self, site: &Arc<Site>) -> bool {
        Arc::ptr_eq(&self.site, site)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.site.rooms.lock().remove(&self.listing);
    }
}

/// The latest request, for as long as repeating it would change nothing.
pub struct Steady {
    pub range: Range<usize>,
    pub room: RoomKey,
    /// The address of the room's site.
    pub site: usize,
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
    /// Rooms with loans that must join it there.
    joining: SmallVec<[RoomKey; 1]>,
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

    pub fn add_room(&mut self, site: &Arc<Site>, range: Range<usize>, allocation: Allocation) -> RoomKey {
        let (id, last_used) = (self.new_id(), site.tick());
        let listing = (last_used, self.storage.as_ptr() as usize, id);
        site.rooms.lock().insert(listing, (self.storage.clone(), range.clone()));
        let (allocation, valid, site) = (Arc::new(allocation), RangeSet::new(), site.clone());
        let room = Room {
            allocation,
            valid,
            loans: 0,
            last_used,
            is_leaving: false,
            has_crossed: false,
            listing,
            site,
        };
        self.rooms.insert(range.clone(), id, room);
        RoomKey { range, id }
    }

    #[inline]
    fn choose(&self, range: &Range<usize>, site: &Arc<Site>, access: Access) -> Result<Choice> {
        let mut choice = Choice { range: range.clone(), room: None, joining: SmallVec::new() };
        let mut rival = None;
        self.loans.overlapping(range, |_, lent, loan| {
            if !loan.writes && !access.writes() {
            } else if loan.site != Arc::as_ptr(site) as usize {
                rival = Some((lent, loan));
            } else if !choice.joining.contains(&loan.room) {
                choice.range = hull(&choice.range, &loan.room.range);
                choice.joining.push(loan.room.clone());
            }
        });
        if let Some((lent, loan)) = rival {
            let purpose = if loan.writes { "writing" } else { "reading" };
            return Err(error!(
                Busy,
                "bytes {lent:?} of the tensor are on loan for {purpose} to another backend"
            ));
        }
        let mut best: Option<(RoomKey, &Room)> = None;
        self.rooms.overlapping(range, |id, held, room| {
            if room.is_on(site) && covers(held, &choice.range) {
                let key = RoomKey { range: held.clone(), id };
                let merit = |key: &RoomKey, room: &Room| {
                    (choice.joining.contains(key), room.is_home(), room.holds(range))
                };
                if best.as_ref().is_none_or(|(other_key, other)| merit(&key, room) > merit(other_key, other))
                {
                    best = Some((key, room));
                }
            }
        });
        choice.room = best.map(|(key, _)| key);
        choice.joining.retain(|key| Some(&*key) != choice.room.as_ref());
        choice.joining.iter().try_for_each(|key| self.check_loans_can_leave(key)).map(|()| choice)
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

    /// Runs `work` under the lock, with a room on `site` in which `range`, which is not empty, may
    /// be used with `access`.
    #[inline]
    pub fn with_room<R>(
        &self,
        range: &Range<usize>,
        site: &Arc<Site>,
        access: Access,
        work: impl FnOnce(&mut State, RoomKey) -> Result<R>,
    ) -> Result<R> {
        let (mut spare, mut backoff) = (None, Backoff::default());
        loop {
            let mut state = self.state.lock();
            state.steady = None;
            let choice = state.choose(range, site, access)?;
            state.settle(&choice.range);
            // A call on another thread has looked a loan up, and is still using its room.
            if choice.joining.iter().any(|key| Arc::strong_count(&state.room(key).allocation) > 1) {
                drop(state);
                backoff.pause();
                continue;
            }
            let key = match (choice.room, spare.take()) {
                (Some(key), _) => key,
                (None, Some((covered, block))) if covered == choice.range => {
                    state.add_room(site, covered, Allocation::from_block(block, Handle::NONE))
                }
                (None, unfit) => {
                    drop((state, unfit));
                    let block = site.allocate(room_request(&choice.range))?;
                    spare = Some((choice.range, block));
                    continue;
                }
            };
            let room = state.room(&key);
            (room.last_used, room.is_leaving) = (site.tick(), false);
            choice.joining.iter().try_for_each(|from| state.move_loans(from, &key))?;
            return work(&mut state, key);
        }
    }

    pub fn prefetch(&self, range: &Range<usize>, site: &Arc<Site>) -> Result {
        if range.is_empty() {
            return Ok(());
        }
        self.with_room(range, site, Access::Read, |state, key| {
            state.fill(&key, range, Pace::Background(site))?;
            state.outdate_and_shed(&key, range, false);
            Ok(())
        })
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if let Some(home) = state.home.clone().filter(|home| !home.range.is_empty()) {
            state.settle(&home.range);
            // Nobody is left to tell if the device that has the latest bytes is gone.
            let _ = crate::framework::insist(|| state.fill(&home, &home.range, Pace::Blocking));
        }
    }
}
