//! A tensor's replicas, and which of them hold which bytes.

use super::{Event, History, KEPT, Memory, Node, NodeKind, PARKED};
use crate::error::Result;
use crate::intervals::{Intervals, covers, intersection};
use rangemap::{RangeMap, RangeSet};
use slab::Slab;
use smallvec::SmallVec;
use std::ops::Range;

pub type ReplicaId = usize;

/// The replicas in which a byte is valid, in the order of their ids.
type Holders = SmallVec<ReplicaId, 2>;

/// Whether a prefetch or a launch has asked for a replica, with no loan ending since.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    No,
    Soon,
    /// Eviction has passed it over once, and will not again.
    Still,
}

/// Memory on one node for one range of the tensor. All ranges are in the tensor's offsets.
pub struct Replica<M> {
    pub memory: M,
    pub node: Node,
    pub range: Range<usize>,
    /// Bytes that a device's queue is still bringing count, since work on them waits for it.
    pub valid: RangeSet<usize>,
    pub history: History,
    pub expected: Expected,
    /// Its place in its node's order of eviction, which may lag behind `Replicas::place_of`.
    pub listed_at: u64,
}

impl<M> Replica<M> {
    pub fn holds(&self, range: &Range<usize>) -> bool {
        self.valid.get(&range.start).is_some_and(|valid| valid.end >= range.end)
    }
}

/// Bytes that one replica gets from another, or as zeros.
pub struct Fetch {
    pub to: ReplicaId,
    pub from: Option<ReplicaId>,
    pub range: Range<usize>,
}

pub struct Replicas<M> {
    all: Slab<Replica<M>>,
    /// By node, so that a search on one node never visits the replicas of another.
    by_node: SmallVec<(Node, Intervals), 2>,
    /// The same facts as each replica's `valid`, found by byte.
    holders: RangeMap<usize, Holders>,
    /// Each of these bytes has a holder. All others are zeros, and need none.
    written: RangeSet<usize>,
    /// Few tensors have any.
    notes: Option<Box<Notes>>,
    pub events: Vec<Event<M>>,
}

/// What eviction remembers of bytes, in whichever replica they are.
#[derive(Default)]
struct Notes {
    kept: RangeSet<usize>,
    /// The node from which they were last evicted, and their history there.
    evicted: RangeMap<usize, (usize, History)>,
}

impl<M> Default for Replicas<M> {
    fn default() -> Self {
        let (all, by_node, holders, written, notes, events) = Default::default();
        Self { all, by_node, holders, written, notes, events }
    }
}

impl<M> std::ops::Index<ReplicaId> for Replicas<M> {
    type Output = Replica<M>;
    #[inline]
    fn index(&self, id: ReplicaId) -> &Replica<M> {
        &self.all[id]
    }
}

/// The lower, the cheaper it is to copy between the two.
fn distance(a: Node, b: Node) -> u8 {
    match (a.kind, b.kind) {
        _ if a == b => 0,
        _ if a.hardware == b.hardware => 1,
        (NodeKind::Device, NodeKind::Device) => 3,
        _ => 2,
    }
}

impl<M: Memory> Replicas<M> {
    /// An id that was kept while the lock was open may be gone, or name a replica on another node.
    pub fn find(&self, id: ReplicaId, node: Node) -> Option<&Replica<M>> {
        self.all.get(id).filter(|replica| replica.node == node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        self.by_node.iter().map(|(node, _)| *node)
    }

    /// The replicas on `node` that share a byte with `range`.
    pub fn overlapping(
        &self,
        node: Node,
        range: &Range<usize>,
    ) -> impl Iterator<Item = ReplicaId> + use<'_, M> {
        let index = self.by_node.iter().find(|entry| entry.0 == node);
        index.map(|(_, index)| index.overlapping(range)).into_iter().flatten().map(|(id, ..)| id as ReplicaId)
    }

    /// The replicas on `node` that have room for all of `range`.
    pub fn covering(&self, node: Node, range: &Range<usize>) -> impl Iterator<Item = ReplicaId> {
        self.overlapping(node, &(range.start..range.start + 1)).filter(|id| covers(&self[*id].range, range))
    }

    pub fn add(&mut self, memory: M, range: Range<usize>) -> ReplicaId {
        let (now, pause) = memory.tick(0);
        let mut history = self.history_of_evicted(memory.node(), &range).unwrap_or(History::starting(now));
        history.note_use(now, pause);
        self.insert(memory, range, history, Expected::Soon)
    }

    /// Adds an empty replica that takes the place of replica `id` in the order of eviction.
    pub fn add_successor(&mut self, id: ReplicaId, memory: M) -> ReplicaId {
        self.insert(memory, self[id].range.clone(), self[id].history, self[id].expected)
    }

    fn insert(&mut self, memory: M, range: Range<usize>, history: History, expected: Expected) -> ReplicaId {
        let (node, listed_at) = (memory.node(), history.last_used);
        // Most tensors have one replica for good, and there may be millions of them.
        self.all.reserve_exact(usize::from(self.all.capacity() < 2));
        let id = self.all.vacant_key();
        self.events.push(Event::Listed { memory: memory.clone(), replica: id, from: None, to: listed_at });
        if !self.nodes().any(|other| other == node) {
            self.by_node.push((node, Intervals::default()));
        }
        self.index_of(node).insert(range.clone(), id as u64, ());
        self.all.insert(Replica { memory, node, range, valid: RangeSet::new(), history, expected, listed_at })
    }

    pub fn keep(&mut self, range: &Range<usize>) {
        self.notes.get_or_insert_default().kept.insert(range.clone());
    }

    pub fn is_kept(&self, id: ReplicaId) -> bool {
        let mut kept = self.notes.iter().flat_map(|notes| notes.kept.overlapping(&self[id].range));
        kept.any(|kept| self[id].valid.overlaps(kept))
    }

    /// Where the replica belongs in its node's order of eviction, if it is not parked.
    pub fn place_of(&self, id: ReplicaId) -> u64 {
        self[id].history.last_used + if self.is_kept(id) { KEPT } else { 0 }
    }

    /// Comes before an evicted replica is removed.
    pub fn remember(&mut self, id: ReplicaId, history: History) {
        let Replica { range, node, .. } = &self.all[id];
        self.notes.get_or_insert_default().evicted.insert(range.clone(), (node.id, history));
    }

    pub fn history_of_evicted(&self, node: Node, range: &Range<usize>) -> Option<History> {
        let (id, history) = self.notes.as_ref()?.evicted.get(&range.start)?;
        (*id == node.id).then_some(*history)
    }

    fn index_of(&mut self, node: Node) -> &mut Intervals {
        &mut self.by_node.iter_mut().find(|entry| entry.0 == node).expect("the node has an index").1
    }

    pub fn remove(&mut self, id: ReplicaId) {
        self.invalidate(id, &self[id].range.clone());
        let Replica { memory, node, range, listed_at, .. } = self.all.remove(id);
        self.index_of(node).remove(&range, id as u64);
        self.by_node.retain(|(_, index)| !index.is_empty());
        self.events.push(Event::Removed { memory, replica: id, from: listed_at });
    }

    /// Removes all of them, with no regard for their bytes.
    pub fn clear(&mut self) {
        let old = std::mem::take(self);
        self.events = old.events;
        for (id, Replica { memory, listed_at, .. }) in old.all {
            self.events.push(Event::Removed { memory, replica: id, from: listed_at });
        }
    }

    #[inline]
    pub fn touch(&mut self, id: ReplicaId, expected: Expected) -> &Replica<M> {
        let replica = &mut self.all[id];
        let (now, pause) = replica.memory.tick(replica.history.last_used);
        // A use belongs to the visit of its prefetch, however early that came.
        replica.history.note_use(now, if replica.expected == Expected::No { pause } else { u64::MAX });
        replica.expected = expected;
        replica
    }

    /// Moves a replica to another place in its node's order of eviction.
    pub fn relist(&mut self, id: ReplicaId, to: u64) {
        let replica = &mut self.all[id];
        let from = Some(std::mem::replace(&mut replica.listed_at, to));
        self.events.push(Event::Listed { memory: replica.memory.clone(), replica: id, from, to });
    }

    /// The runs of `range` that are valid anywhere, each with its holders.
    pub fn runs(&self, range: &Range<usize>) -> Vec<(Range<usize>, Holders)> {
        let runs = self.holders.overlapping(range);
        runs.map(|(run, holders)| (intersection(run, range), holders.clone())).collect()
    }

    /// The parts of `range` that are not known to be zeros.
    pub fn written_in(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.written.overlapping(range).map(|written| intersection(written, range))
    }

    pub fn note_written(&mut self, range: &Range<usize>) {
        if self.written.gaps(range).next().is_some() {
            self.written.insert(range.clone());
        }
    }

    /// Makes the replica one more holder of `range`.
    pub fn validate(&mut self, id: ReplicaId, range: &Range<usize>) {
        let unheld: Vec<_> = self.holders.gaps(range).map(|gap| (gap, Holders::new())).collect();
        for (run, mut holders) in self.runs(range).into_iter().chain(unheld) {
            if let Err(place) = holders.binary_search(&id) {
                holders.insert(place, id);
                self.holders.insert(run, holders);
            }
        }
        self.all[id].valid.insert(range.clone());
    }

    /// Makes the replica no holder of `range`.
    pub fn invalidate(&mut self, id: ReplicaId, range: &Range<usize>) {
        let held: Vec<_> =
            self[id].valid.overlapping(range).map(|valid| intersection(valid, range)).collect();
        for held in held {
            for (run, mut holders) in self.runs(&held) {
                holders.retain(|holder| *holder != id);
                if holders.is_empty() {
                    self.holders.remove(run);
                } else {
                    self.holders.insert(run, holders);
                }
            }
            self.outdate(id, held);
        }
    }

    /// A replica that holds nothing any more is the first to be evicted, since that costs nothing.
    fn outdate(&mut self, id: ReplicaId, range: Range<usize>) {
        let replica = &mut self.all[id];
        replica.valid.remove(range);
        if replica.valid.is_empty() && replica.listed_at != PARKED {
            replica.history.last_used = 0;
            self.relist(id, 0);
        }
    }

    /// Makes the replica the only holder of `range`, and returns the parts in which that is news.
    pub fn write(&mut self, id: ReplicaId, range: &Range<usize>) -> RangeSet<usize> {
        self.note_written(range);
        let mut changed: RangeSet<_> = self.holders.gaps(range).collect();
        for (run, holders) in self.runs(range) {
            for other in holders.into_iter().filter(|other| *other != id) {
                self.outdate(other, run.clone());
                changed.insert(run.clone());
            }
        }
        if !changed.is_empty() {
            self.holders.insert(range.clone(), Holders::from([id]));
            self.all[id].valid.insert(range.clone());
        }
        changed
    }

    /// Adds what makes `range` valid in the replica: only what is missing, from the nearest holders.
    pub fn plan_fill(&self, to: ReplicaId, range: &Range<usize>, fetches: &mut Vec<Fetch>) -> Result {
        let node = self[to].node;
        for gap in self[to].valid.gaps(range) {
            fetches.extend(self.written.gaps(&gap).map(|zeros| Fetch { to, from: None, range: zeros }));
            for written in self.written_in(&gap) {
                let is_held = self.holders.gaps(&written).next().is_none();
                ensure!(is_held, Internal, "no copy of bytes {written:?} of the tensor is left");
                for (run, holders) in self.runs(&written) {
                    let from = holders.into_iter().min_by_key(|holder| distance(node, self[*holder].node));
                    match fetches.last_mut() {
                        Some(last) if (last.to, last.from, last.range.end) == (to, from, run.start) => {
                            last.range.end = run.end;
                        }
                        _ => fetches.push(Fetch { to, from, range: run }),
                    }
                }
            }
        }
        Ok(())
    }

    /// Panics unless `holders`, `written` and the indices agree with the replicas.
    #[cfg(test)]
    pub fn check(&self, size: usize) {
        for byte in 0..size {
            let valid = self.all.iter().filter(|(_, replica)| replica.valid.contains(&byte));
            let holders: Holders = valid.map(|(id, _)| id).collect();
            assert_eq!(self.holders.get(&byte), Some(&holders).filter(|holders| !holders.is_empty()));
            assert!(!holders.is_empty() || !self.written.contains(&byte), "byte {byte} is lost");
        }
        for (id, replica) in &self.all {
            assert!(replica.valid.iter().all(|valid| covers(&replica.range, valid)));
            assert!(self.covering(replica.node, &replica.range).any(|found| found == id));
        }
    }
}
