//! Giving replicas up. A replica loses its bytes only after they are safe in another.

use super::jobs::Changes;
use super::replicas::{Expected, Fetch};
use super::{History, Memory, Node, NodeKind, PARKED, ReplicaId, State, Step, Turn};
use crate::error::Result;
use crate::intervals::{covers, intersection, overlap};
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

/// Replicas on one node that may overlap a new one before they are compacted.
const TOLERATED_OVERLAP: usize = 3;

/// Where the bytes go that have no other copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// To replicas in host memory, with new ones on the spill node for the gaps.
    Host,
    /// Likewise, for a device that reaches only spill memory by itself. New spill replicas take the
    /// place of host replicas that are wholly outdated.
    Spill,
    /// To new replicas on the same node that are just large enough, if that saves half of the memory.
    SameNode,
    /// Nowhere: a replica that has such bytes stays.
    None,
}

/// A wish to take `range` out of one replica.
pub struct Eviction {
    pub replica: ReplicaId,
    pub node: Node,
    pub range: Range<usize>,
    pub target: Target,
}

/// What to do with the replica that is next in a node's order of eviction.
pub enum Verdict<M> {
    /// It is gone, or has been listed anew.
    Moved,
    /// Another thread is working on its bytes.
    Busy(M),
    Evictable(M),
}

impl<M: Memory> State<M> {
    /// Uses only stamp a replica, so its listing is brought up to date here.
    pub fn judge_victim(&mut self, id: ReplicaId, node: Node, listed_at: u64) -> Verdict<M> {
        self.settle();
        let replica = self.replicas.find(id, node).filter(|replica| replica.listed_at == listed_at);
        let Some(replica) = replica else { return Verdict::Moved };
        if self.is_held(id) {
            self.replicas.relist(id, PARKED);
        } else if self.replicas.place_of(id) > listed_at {
            self.replicas.relist(id, self.replicas.place_of(id));
        } else if replica.expected == Expected::Soon && listed_at > 0 {
            self.replicas.touch(id, Expected::Still);
            self.replicas.relist(id, self.replicas.place_of(id));
        } else if self.is_busy(id) {
            return Verdict::Busy(replica.memory.clone());
        } else {
            return Verdict::Evictable(replica.memory.clone());
        }
        Verdict::Moved
    }

    fn is_held(&self, id: ReplicaId) -> bool {
        self.homes.is_home(id) || self.loans.is_lent(id, &self.replicas[id].range)
    }

    fn is_busy(&self, id: ReplicaId) -> bool {
        let range = &self.replicas[id].range;
        self.is_needed(id, range) || !self.schedule.may_proceed(range, Turn::LAST)
    }

    /// The replica's memory and whether it is to be kept, unless a loan or an owner holds it.
    pub fn unlent(&mut self, id: ReplicaId, node: Node) -> Option<(M, bool)> {
        self.settle();
        let replica = self.replicas.find(id, node).filter(|_| !self.is_held(id))?;
        Some((replica.memory.clone(), self.replicas.is_kept(id)))
    }

    /// As `unlent`, if it can be evicted and a loop of `period` is done with it for this round.
    pub fn after_its_turn(&mut self, id: ReplicaId, node: Node, period: u64, now: u64) -> Option<(M, bool)> {
        let (memory, is_kept) = self.unlent(id, node)?;
        let replica = &self.replicas[id];
        let is_done = replica.expected == Expected::No && replica.history.has_had_its_turn(period, now);
        (is_done && !self.is_busy(id)).then_some((memory, is_kept))
    }

    pub fn keep(&mut self, range: &Range<usize>) {
        self.replicas.keep(range);
    }

    pub fn history_of_evicted(&self, node: Node, range: &Range<usize>) -> Option<History> {
        self.replicas.history_of_evicted(node, range)
    }

    #[cold]
    pub(super) fn unpark(&mut self, id: ReplicaId) {
        if self.replicas[id].listed_at == PARKED && !self.homes.is_home(id) {
            self.replicas.relist(id, self.replicas[id].history.last_used);
        }
    }

    /// The replica's range, if it holds any bytes.
    pub fn range_worth_moving(&self, id: ReplicaId, node: Node) -> Option<Range<usize>> {
        self.replicas
            .find(id, node)
            .filter(|replica| !replica.valid.is_empty())
            .map(|replica| replica.range.clone())
    }

    /// Moves the replica of `range` to other memory on its node. Gives false if it must stay.
    pub fn plan_relocation(&mut self, id: ReplicaId, range: &Range<usize>, to: &M) -> Step<M, bool> {
        self.settle();
        if self.range_worth_moving(id, to.node()).as_ref() != Some(range)
            || self.is_held(id)
            || self.is_busy(id)
        {
            return Step::Done(false);
        }
        let successor = self.replicas.add_successor(id, to.clone());
        let fetch = |valid: &Range<usize>| Fetch { to: successor, from: Some(id), range: valid.clone() };
        let fetches = self.replicas[id].valid.iter().map(fetch).collect();
        let leaving = Some((id, RangeSet::from([range.clone()])));
        self.start(range.clone(), Changes { fetches, leaving, ..Changes::default() })
    }

    /// Whether these bytes of the replica must stay, or a launch is about to overwrite them elsewhere.
    fn is_needed(&self, id: ReplicaId, range: &Range<usize>) -> bool {
        let mut launches = self.uncommitted.iter().map(|loan| &self.loans[*loan].range);
        self.homes.import() == Some(id)
            || self.homes.is_anchored(id, range)
            || self.loans.is_lent(id, range)
            || launches.any(|lent| overlap(lent, range) && self.replicas[id].valid.overlaps(lent))
    }

    /// Fails unless all of `range` can leave `node`.
    pub fn check_evictable(&mut self, node: Node, range: &Range<usize>) -> Result {
        self.settle();
        for id in self.replicas.overlapping(node, range) {
            ensure!(
                self.homes.import() != Some(id),
                Unsupported,
                "the tensor was imported from this backend's memory, which is its producer's to free"
            );
            let holder = if self.homes.is_anchored(id, range) { "held by a graph" } else { "on loan" };
            ensure!(!self.is_needed(id, range), Busy, "some of bytes {range:?} of the tensor are {holder}");
        }
        Ok(())
    }

    /// Gives true once the bytes have left, and false if they must stay.
    pub fn plan_eviction(&mut self, eviction: &Eviction, turn: Turn) -> Result<Step<M, bool>> {
        self.settle();
        let Eviction { replica: id, node, target, .. } = *eviction;
        let range = self.replicas.find(id, node).map(|replica| intersection(&replica.range, &eviction.range));
        let Some(range) = range.filter(|range| !range.is_empty()) else { return Ok(Step::Done(true)) };
        if self.is_needed(id, &range) {
            return Ok(Step::Done(false));
        }
        if !self.schedule.may_proceed(&range, turn) {
            return Ok(Step::Wait(range));
        }
        let (unique, leaving) = (self.unique_bytes(id, &range, target), RangeSet::from([range.clone()]));
        if unique.is_empty() {
            self.give_up(id, &leaving);
            return Ok(Step::Done(true));
        }
        let is_too_full = unique.iter().map(Range::len).sum::<usize>() > range.len() / 2;
        if target == Target::None || (target == Target::SameNode && is_too_full) {
            return Ok(Step::Done(false));
        }

        let receivers = self.receivers(id, &range, target);
        let missing: Vec<_> = match target {
            Target::SameNode => unique.iter().flat_map(|bytes| receivers.gaps(bytes)).collect(),
            // A whole gap at a time, so that spill replicas are few and never overlap.
            _ => receivers.gaps(&range).filter(|gap| unique.overlaps(gap)).collect(),
        };
        if !missing.is_empty() {
            return Ok(Step::Allocate(missing));
        }
        let mut fetches = Vec::new();
        for bytes in unique.iter() {
            for (room, to) in receivers.overlapping(bytes) {
                fetches.push(Fetch { to: *to, from: Some(id), range: intersection(bytes, room) });
            }
        }
        Ok(self.start(range, Changes { fetches, leaving: Some((id, leaving)), ..Changes::default() }))
    }

    /// The bytes of `range` that would be lost, or lost to the node, without the replica.
    fn unique_bytes(&self, id: ReplicaId, range: &Range<usize>, target: Target) -> RangeSet<usize> {
        let (replica, mut unique) = (&self.replicas[id], RangeSet::new());
        let counts = |other: &ReplicaId| {
            *other != id && (target != Target::SameNode || self.replicas[*other].node == replica.node)
        };
        for valid in replica.valid.overlapping(range) {
            for (run, holders) in self.replicas.runs(&intersection(valid, range)) {
                if !holders.iter().any(counts) {
                    unique.extend(self.replicas.written_in(&run));
                }
            }
        }
        unique
    }

    /// For each byte of `range`, the best replica that could take it from replica `id`.
    fn receivers(
        &mut self,
        id: ReplicaId,
        range: &Range<usize>,
        target: Target,
    ) -> RangeMap<usize, ReplicaId> {
        let own = self.replicas[id].node;
        let mut found: Vec<_> = if target == Target::SameNode {
            let is_within = |other: &ReplicaId| *other != id && covers(range, &self.replicas[*other].range);
            self.replicas.overlapping(own, range).filter(is_within).collect()
        } else {
            let hosts = self.replicas.nodes().filter(|node| node.kind != NodeKind::Device && *node != own);
            hosts.flat_map(|node| self.replicas.overlapping(node, range)).collect()
        };
        if target == Target::Spill {
            let is_outdated = |other: &mut ReplicaId| {
                let replica = &self.replicas[*other];
                replica.node.kind == NodeKind::Host && replica.valid.is_empty() && self.is_unused(*other)
            };
            for outdated in found.extract_if(.., is_outdated).collect::<Vec<_>>() {
                self.replicas.remove(outdated);
            }
        }
        // Later entries cover earlier ones.
        found.sort_by_key(|other| {
            (self.homes.is_home(*other), self.replicas[*other].node.kind == NodeKind::Host)
        });
        found.into_iter().map(|other| (self.replicas[other].range.clone(), other)).collect()
    }

    /// Outdates bytes that are safe elsewhere, and removes the replica if that was all of it.
    pub(super) fn give_up(&mut self, id: ReplicaId, ranges: &RangeSet<usize>) {
        let history = self.replicas[id].history;
        ranges.iter().for_each(|range| self.replicas.invalidate(id, range));
        if self.replicas[id].valid.is_empty() && self.is_unused(id) {
            self.replicas.remember(id, history);
            self.replicas.remove(id);
        }
    }

    fn is_unused(&self, id: ReplicaId) -> bool {
        let range = &self.replicas[id].range;
        !self.homes.is_home(id) && !self.loans.is_lent(id, range) && !self.schedule.is_claimed(range)
    }

    /// After `keeper` has gained the `changed` bytes: removes the replicas around them that it makes
    /// useless. Those on another backend stay even when outdated, for when the bytes return.
    pub(super) fn drop_redundant_replicas(&mut self, keeper: ReplicaId, changed: &RangeSet<usize>) {
        let (kept, mut candidates) = (&self.replicas[keeper], Vec::new());
        for node in self.replicas.nodes() {
            let is_replaced =
                node == kept.node || (node.kind, kept.node.kind) == (NodeKind::Spill, NodeKind::Host);
            let is_expendable = |id: &ReplicaId| is_replaced || self.replicas[*id].memory.is_orphaned();
            for range in changed.iter() {
                candidates.extend(self.replicas.overlapping(node, range).take_while(is_expendable));
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        for id in candidates.into_iter().filter(|id| *id != keeper) {
            if self.is_unused(id)
                && self.replicas[id].valid.iter().all(|valid| self.replicas[keeper].holds(valid))
            {
                self.replicas.remove(id);
            }
        }
    }

    /// The replicas to compact, oldest first, before one more is made for `range`. This bounds the
    /// memory of a sliding window.
    pub fn crowding(&mut self, node: Node, range: &Range<usize>) -> Vec<ReplicaId> {
        self.settle();
        let mut found: Vec<_> = self.replicas.overlapping(node, range).collect();
        found.retain(|id| !covers(range, &self.replicas[*id].range) && self.is_unused(*id));
        if found.len() <= TOLERATED_OVERLAP {
            found.clear();
        }
        found.sort_by_key(|id| self.replicas[*id].history.last_used);
        found
    }
}
