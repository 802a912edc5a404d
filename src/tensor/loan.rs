//! A range of a tensor that stays on one site until the loan is dropped.

use super::rooms::Pace;
use super::storage::{RoomKey, State, Storage, room_request};
use super::{Site, Tensor};
use crate::error::Result;
use crate::memory::{Access, Allocation, View};
use std::ops::Range;
use std::sync::Arc;

pub struct LoanRecord {
    pub room: RoomKey,
    /// The address of the room's site.
    pub site: usize,
    pub writes: bool,
    /// The caller has its address, so it cannot move to another room.
    is_fixed: bool,
}

pub struct Loan {
    storage: Arc<Storage>,
    range: Range<usize>,
    id: u64,
    pub access: Access,
    /// Its write takes effect when it ends.
    commits_on_drop: bool,
    /// Stands in for the room of an empty range.
    nothing: Option<Arc<Allocation>>,
}

impl Loan {
    #[inline]
    pub(super) fn begin(tensor: &Tensor, site: &Arc<Site>, access: Access, commits: bool) -> Result<Self> {
        let (storage, range, writes) = (&tensor.storage, &tensor.range, access.writes());
        ensure!(!writes || !storage.is_read_only, ReadOnly, "the tensor was imported as read-only");
        let loan = |id, nothing| Self {
            storage: storage.clone(),
            range: range.clone(),
            id,
            access,
            commits_on_drop: false,
            nothing,
        };
        if range.is_empty() {
            let nothing = Allocation::adopt(
                site.pool.share(),
                site.allocate(room_request(range))?.place(),
                0,
                room_request(range).space,
            );
            return Ok(loan(0, Some(Arc::new(nothing))));
        }
        let id = storage.with_room(range, site, access, |state, key| {
            if access != Access::Discard {
                state.fill(&key, range, Pace::Blocking)?;
            }
            if commits || !writes {
                state.outdate_and_shed(&key, range, writes);
            }
            state.room(&key).loans += 1;
            let id = state.new_id();
            state.loans.insert(
                range.clone(),
                id,
                LoanRecord { room: key, site: Arc::as_ptr(site) as usize, writes, is_fixed: false },
            );
            Ok(id)
        })?;
        Ok(loan(id, None))
    }

    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// For a loan from `Tensor::reserve`, once its work is under way.
    #[inline]
    pub fn commit(&mut self) {
        self.commits_on_drop = self.access.writes();
    }

    /// Where the bytes are now. They stay there while the view lives, and if `fixes`, for good.
    #[inline]
    pub fn view(&self, fixes: bool) -> View {
        let (size, is_read_only) = (self.range.len(), !self.access.writes());
        if let Some(nothing) = &self.nothing {
            return View { allocation: nothing.clone(), offset: 0, size, is_read_only };
        }
        let mut state = self.storage.state.lock();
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
        self.storage.state.lock().label = label;
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.storage.label()
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.storage.state.lock();
        if let Some(record) = state.loans.remove(&self.range, self.id) {
            state.room(&record.room).loans -= 1;
            if self.commits_on_drop {
                state.outdate_and_shed(&record.room, &self.range, true);
            }
        }
    }
}

impl State {
    fn loans_in(&self, key: &RoomKey, mut visit: impl FnMut(u64, &Range<usize>, &LoanRecord)) {
        self.loans.overlapping(&key.range, |id, range, loan| {
            if loan.room == *key {
                visit(id, range, loan);
            }
        });
    }

    pub(super) fn check_loans_can_leave(&self, key: &RoomKey) -> Result {
        let mut fixed = None;
        self.loans_in(key, |_, range, loan| fixed = fixed.take().or(loan.is_fixed.then(|| range.clone())));
        fixed.map_or(Ok(()), |range| {
            Err(error!(
                Busy,
                "bytes {range:?} of the tensor are on loan at an address that has no room around it for this \
                 overlapping loan; acquire the larger range first"
            ))
        })
    }

    /// Moves all of a room's loans to a room that covers it.
    pub(super) fn move_loans(&mut self, from: &RoomKey, to: &RoomKey) -> Result {
        let mut loans = Vec::new();
        self.loans_in(from, |id, range, loan| loans.push((id, range.clone(), loan.writes)));
        let filled = loans.iter().try_for_each(|(_, range, _)| self.fill(to, range, Pace::Blocking));
        for (id, range, writes) in loans {
            // After a failure the loans stay, and what they may still write must be valid nowhere else.
            let key = if filled.is_ok() { to } else { from };
            self.room(from).loans -= 1;
            self.room(key).loans += 1;
            self.loans.get_mut(&range, id).expect("just listed").room = key.clone();
            if writes && filled.is_ok() {
                self.rooms_in(&range, |other, _| other != to)
                    .iter()
                    .for_each(|other| self.room(other).valid.remove(range.clone()));
            } else if writes && self.room(from).holds(&range) {
                self.room(to).valid.remove(range);
            }
        }
        filled
    }
}
