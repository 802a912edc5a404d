//! Bringing a room up to date, and outdating the others.

use super::node::{MemoryNode, PARKED};
use super::storage::{Room, RoomKey, State};
use crate::error::Result;
use crate::intervals::intersection;
use crate::memory::{Access, Allocation, Use};
use crate::stream::{Point, Stream};
use crate::transfer::{self, Side, Transfer};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Less than this crosses the bus about as fast from ordinary memory.
const WORTH_PINNING: usize = 1 << 20;

/// How a move runs. The node is the one that asked for it, whose streams it takes.
#[derive(Clone, Copy)]
pub enum Urgency<'a> {
    Blocking,
    /// In a device's queue if it can be, else blocking.
    Queued(&'a MemoryNode),
    /// In a device's queue if it can be, else on a thread.
    Background(&'a MemoryNode),
}

/// A copy on a thread. Unlike one in a device's queue it may fail while the device lives on, so its
/// source is kept until it is settled.
pub struct Move {
    to: RoomKey,
    end: Point,
    has_succeeded: Arc<AtomicBool>,
}

/// The lower, the cheaper it is to copy between the two.
fn distance(a: &Room, b: &Room) -> u8 {
    let (first, second) = (a.node.engine().device, b.node.engine().device);
    match (a.allocation.place.host(), b.allocation.place.host()) {
        _ if a.is_on(&b.node) => 0,
        (Some(_), Some(_)) => 1,
        (None, None) if first.is_same_hardware(second) => 1,
        (None, None) => 3,
        _ => 2,
    }
}

fn bytes_of<'a>(allocation: &'a Allocation, key: &RoomKey, range: &Range<usize>, access: Access) -> Use<'a> {
    Use { allocation, range: range.start - key.range.start..range.end - key.range.start, access }
}

impl State {
    /// Waits for the moves in `range`, and takes back the validity of those that failed.
    #[inline]
    pub fn settle(&mut self, range: &Range<usize>) {
        if self.moves.is_empty() {
            return;
        }
        let mut moves = Vec::new();
        self.moves.overlapping(range, |id, range, _| moves.push((range.clone(), id)));
        for (range, id) in moves {
            let Some(Move { to, end, has_succeeded }) = self.moves.remove(&range, id) else { continue };
            end.settle();
            if let Some(room) = self.rooms.get_mut(&to.range, to.id).filter(|_| !has_succeeded.load(SeqCst)) {
                room.valid.remove(range);
            }
        }
    }

    pub fn is_moving(&self, range: &Range<usize>) -> bool {
        let mut is_moving = false;
        self.moves.overlapping(range, |_, _, _| is_moving = true);
        is_moving
    }

    /// Whether `settle` would have to wait.
    pub fn is_under_way(&self, range: &Range<usize>) -> bool {
        let mut is_under_way = false;
        self.moves.overlapping(range, |_, _, pending| is_under_way |= !pending.end.is_over());
        is_under_way
    }

    /// Makes `range`, which is settled, valid in the room, moving only what is missing.
    #[inline]
    pub fn fill(&mut self, key: &RoomKey, range: &Range<usize>, urgency: Urgency) -> Result {
        if self.room(key).holds(range) { Ok(()) } else { self.fill_gaps(key, range, urgency) }
    }

    fn fill_gaps(&mut self, key: &RoomKey, range: &Range<usize>, urgency: Urgency) -> Result {
        let missing = |state: &mut Self| state.room(key).valid.gaps(range).collect::<Vec<_>>();
        let stream = if let Urgency::Background(node) = urgency { Some(node.inbound()?) } else { None };
        let gaps = missing(self);
        for zeros in gaps.iter().flat_map(|gap| self.written.gaps(gap)).collect::<Vec<_>>() {
            let room = self.room(key);
            transfer::fill(bytes_of(&room.allocation, key, &zeros, Access::Discard), &[0], stream)?;
            room.valid.insert(zeros);
        }
        for gap in missing(self) {
            let (mut sources, mut own) = (Vec::new(), None);
            self.rooms.overlapping(&gap, |id, range, room| {
                if id == key.id {
                    own = Some(room)
                } else {
                    sources.push((RoomKey { range: range.clone(), id }, room))
                }
            });
            sources.sort_by_key(|(_, room)| own.map(|own| distance(own, room)));
            for source in sources.into_iter().map(|(key, _)| key).collect::<Vec<_>>() {
                let (wanted, valid): (Vec<_>, _) = (
                    self.room(key).valid.gaps(&intersection(&gap, &source.range)).collect(),
                    &self.room(&source).valid,
                );
                let held = wanted
                    .iter()
                    .flat_map(|gap| valid.overlapping(gap).map(move |valid| intersection(valid, gap)));
                held.collect::<Vec<_>>()
                    .into_iter()
                    .try_for_each(|piece| self.copy(key, &source, piece, urgency))?;
            }
        }
        ensure!(
            self.room(key).holds(range),
            Internal,
            "no copy of bytes {:?} of the tensor is left",
            missing(self)
        );
        Ok(())
    }

    fn copy(&mut self, to: &RoomKey, from: &RoomKey, range: Range<usize>, urgency: Urgency) -> Result {
        let (dst, src) = (self.room(to).allocation.clone(), self.room(from).allocation.clone());
        for (key, host, device) in [(to, &dst, &src), (from, &src, &dst)] {
            let crosses = host.place.host().is_some() && device.place.host().is_none();
            if crosses && self.room(key).node.is_spill && device.engine().device.traits.pins_in_place {
                let is_again = std::mem::replace(&mut self.room(key).has_crossed, true);
                if !matches!(urgency, Urgency::Blocking) || (is_again && range.len() >= WORTH_PINNING) {
                    host.pin(device.engine().device);
                }
            }
        }
        let sides = (bytes_of(&dst, to, &range, Access::Discard), bytes_of(&src, from, &range, Access::Read));
        let copy = Transfer::new(Side::of(sides.0), Side::of(sides.1));
        let stream: Option<&Stream> = match urgency {
            Urgency::Blocking => None,
            Urgency::Queued(node) | Urgency::Background(node) => {
                let is_inbound = std::ptr::eq(&*self.room(to).node, node);
                Some(if is_inbound { node.inbound()? } else { node.outbound()? })
            }
        };
        match (stream.filter(|stream| copy.is_prompt_on(stream.timeline())), urgency) {
            (None, Urgency::Background(node)) => {
                let (thread, has_succeeded) = (node.thread()?.timeline(), Arc::new(AtomicBool::new(false)));
                let outcome = has_succeeded.clone();
                copy.start_on_thread(thread, move |result| outcome.store(result.is_ok(), SeqCst))?;
                let id = self.new_id();
                self.moves.insert(
                    range.clone(),
                    id,
                    Move { to: to.clone(), end: thread.stamp(), has_succeeded },
                );
            }
            (stream, _) => copy.start(stream)?,
        }
        self.room(to).valid.insert(range);
        Ok(())
    }

    /// After `range` was used in the room: a write makes that the only copy, and rooms that can be
    /// of no further use go.
    #[inline]
    pub fn outdate_and_shed(&mut self, key: &RoomKey, range: &Range<usize>, writes: bool) {
        self.steady = None;
        if writes {
            if !self.room(key).holds(range) {
                self.room(key).valid.insert(range.clone());
            }
            if self.written.get(&range.start).is_none_or(|written| written.end < range.end) {
                self.written.insert(range.clone());
            }
        }
        let node = &self.room(key).node;
        let (node, is_host) =
            (Arc::as_ptr(node), node.engine().device.framework == crate::framework::Framework::Native);
        // A room on another backend stays even when it is outdated, for when the bytes return.
        let is_expendable = |room: &Room| {
            let has_no_future = room.node.is_closed.load(SeqCst) || (room.node.is_spill && is_host);
            (Arc::as_ptr(&room.node) == node || has_no_future) && room.loans == 0 && !room.is_home()
        };
        let is_affected = |other: &RoomKey, room: &Room| {
            other.id != key.id
                && ((writes && !room.valid.is_empty() && room.valid.overlaps(range)) || is_expendable(room))
        };
        for other in self.rooms_in(range, is_affected) {
            let room = self.room(&other);
            if writes {
                room.valid.remove(range.clone());
                // It is the first to go, since that costs nothing.
                if room.valid.is_empty() && room.listing.0 != PARKED {
                    room.last_used = 0;
                    room.relist(0);
                }
            }
            if is_expendable(room) {
                let valid: Vec<_> = room.valid.iter().cloned().collect();
                if valid.iter().all(|valid| self.room(key).holds(valid)) && !self.is_moving(&other.range) {
                    self.rooms.remove(&other.range, other.id);
                }
            }
        }
    }
}
