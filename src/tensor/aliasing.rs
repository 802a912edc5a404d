//! Loans that overlap must see each other's writes, so they share a room, moving there if need be.

use super::MemoryNode;
use super::loan::LoanRecord;
use super::rooms::Urgency;
use super::storage::{RoomKey, State};
use crate::error::Result;
use crate::intervals::covers;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

pub struct Lent {
    id: u64,
    pub range: Range<usize>,
    pub record: LoanRecord,
}

impl State {
    /// The loans that must share a room with a request: those that conflict with it, with those, and
    /// so on.
    pub(super) fn loans_bound_to(
        &self,
        range: &Range<usize>,
        node: &Arc<MemoryNode>,
        writes: bool,
    ) -> Result<Vec<Lent>> {
        let (mut bound, mut seen, mut request) =
            (Vec::<Lent>::new(), BTreeSet::new(), Some((range.clone(), writes)));
        let mut followed = 0;
        while let Some((reach, reach_writes)) = request {
            self.loans.overlapping(&reach, |id, lent, record| {
                if (reach_writes || record.writes) && seen.insert(id) {
                    bound.push(Lent { id, range: lent.clone(), record: record.clone() });
                }
            });
            // A loan that lies within the request, and does no more, binds nothing further.
            let binds_more = |lent: &Lent| !covers(range, &lent.range) || (lent.record.writes && !writes);
            let next = (followed..bound.len()).find(|index| binds_more(&bound[*index]));
            request = next
                .inspect(|index| followed = index + 1)
                .map(|index| (bound[index].range.clone(), bound[index].record.writes));
        }
        let rival = bound.iter().find(|lent| lent.record.node != node.id());
        if let Some(Lent { range, record, .. }) = rival {
            let purpose = if record.writes { "writing" } else { "reading" };
            return Err(error!(
                Busy,
                "bytes {range:?} of the tensor are on loan for {purpose} to another backend"
            ));
        }
        Ok(bound)
    }

    /// A launch on another thread may be overwriting bytes that it never fetched. Fetching them now
    /// would undo its work, so its write takes effect early.
    pub(super) fn commit_discards(&mut self, range: &Range<usize>) {
        let mut writers = Vec::new();
        self.loans.overlapping(range, |_, lent, record| {
            writers.extend(record.writes.then(|| (record.room.clone(), lent.clone())))
        });
        for (key, lent) in writers {
            if !self.room(&key).holds(&lent) {
                self.outdate_and_shed(&key, &lent, true);
            }
        }
    }

    /// Moves loans, all or none, to a room that covers them.
    pub(super) fn move_loans(&mut self, loans: &[Lent], to: &RoomKey) -> Result {
        let filled = loans.iter().try_for_each(|lent| self.fill(to, &lent.range, Urgency::Blocking));
        for Lent { id, range, record } in loans {
            // What a loan may still write must be valid nowhere else.
            let stays_in = if filled.is_ok() { to } else { &record.room };
            if record.writes && self.room(stays_in).holds(range) {
                self.rooms_in(range, |other, _| other != stays_in)
                    .iter()
                    .for_each(|other| self.room(other).valid.remove(range.clone()));
            }
            if filled.is_ok() {
                self.loans.get_mut(range, *id).expect("just listed").room = to.clone();
                self.room(to).loans += 1;
            }
        }
        filled.map(|()| loans.iter().for_each(|lent| self.leave(&lent.record.room)))
    }
}
