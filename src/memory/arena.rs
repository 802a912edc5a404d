//! Splits slabs into ranges and merges them again, in constant time (TLSF).
//!
//! A free range carries at most one point, which its next owner must wait for. Neighbours whose
//! points are on two timelines stay apart, as strays, until `merge_strays` learns that one is over.

mod slabs;
#[cfg(test)]
mod tests;

pub use slabs::{Extent, IdleSlab};

use crate::framework::ALIGNMENT;
use crate::stream::{Point, Points};
use slabs::Slab;
use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Range;

/// Each power of two is cut into 32 bins, so a fit wastes at most 3%.
const FINE_BITS: u32 = 5;
const FINE: usize = 1 << FINE_BITS;
const COARSE: usize = 28;
pub const LARGEST_SLAB: usize = u32::MAX as usize * ALIGNMENT;
const QUICK_VISITS: usize = 8;
const NONE: u32 = u32::MAX;
/// Marks `Node::bin` of an idle slab. Any use of the slab lists the node anew, which clears the mark.
const UNUSED: u16 = 1 << 15;

/// Kept small, since with many blocks the time goes into fetching nodes.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Node {
    address: usize,
    /// In multiples of `ALIGNMENT`.
    units: u32,
    /// The neighbours in the slab.
    lower: u32,
    higher: u32,
    /// The neighbours in the bin, or `NONE`; `next` also chains spare nodes.
    previous: u32,
    next: u32,
    bin: u16,
    state: State,
    is_stray: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Taken,
    Free,
    /// Free, with an entry in `Arena::claims`.
    Claimed,
}

impl Node {
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.state != State::Taken
    }

    fn range(&self) -> Range<usize> {
        self.address..self.address + self.units as usize * ALIGNMENT
    }
}

/// The work that may still use some of a free range.
#[derive(Clone, Copy)]
struct Claim {
    pending: Point,
    /// The units in question, from the start of the range.
    from: u32,
    to: u32,
}

impl Claim {
    /// For what is left when `units` are cut from the start.
    #[inline(always)]
    fn after(self, units: u32) -> Option<Self> {
        (self.to > units).then(|| Self { from: self.from.saturating_sub(units), to: self.to - units, ..self })
    }

    /// For a range of `units` joined with the one above it. None if they are on two timelines.
    #[inline(always)]
    fn join(lower: Option<Self>, units: u32, higher: Option<Self>) -> Option<Option<Self>> {
        match (
            lower,
            higher.map(|higher| Self { from: higher.from + units, to: higher.to + units, ..higher }),
        ) {
            (Some(a), Some(b)) if a.pending.timeline != b.pending.timeline => None,
            (Some(a), Some(b)) => {
                let pending = Point { tick: a.pending.tick.max(b.pending.tick), ..a.pending };
                Some(Some(Self { pending, from: a.from, to: b.to }))
            }
            (a, b) => Some(a.or(b)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// It looks at a few ranges of each size.
    Quick,
    Complete,
}

pub struct Cut {
    pub address: usize,
    pub node: u32,
    pub pending: Point,
}

struct Bins {
    coarse: u32,
    fine: [u32; 32],
    heads: [u32; COARSE * FINE],
}

#[inline(always)]
fn bin_of(units: u32) -> usize {
    let shift = (units | FINE as u32).ilog2() - FINE_BITS;
    shift as usize * FINE + (units >> shift) as usize
}

impl Bins {
    /// The first bin above `bin` that is not empty.
    #[inline(always)]
    fn above(&self, bin: usize) -> Option<usize> {
        let coarse = bin / FINE % 32;
        let same = self.fine[coarse] & (u32::MAX - 1) << (bin % FINE);
        if same != 0 {
            return Some(coarse * FINE + same.trailing_zeros() as usize);
        }
        let higher = (self.coarse & (u32::MAX - 1) << coarse).trailing_zeros() as usize;
        self.fine.get(higher).map(|fine| higher * FINE + fine.trailing_zeros() as usize)
    }
}

pub struct Arena {
    nodes: Vec<Node>,
    /// By node.
    claims: Vec<Claim>,
    spare: u32,
    bins: Bins,
    /// By address.
    slabs: BTreeMap<usize, Slab>,
    strays: Vec<u32>,
    pub size: usize,
    pub used: usize,
    /// The heap wants to hear of a free while no more than this is used.
    pub reports_up_to: usize,
}

impl Default for Arena {
    fn default() -> Self {
        let bins = Bins { coarse: 0, fine: [0; 32], heads: [NONE; COARSE * FINE] };
        Self {
            nodes: Vec::new(),
            claims: Vec::new(),
            spare: NONE,
            bins,
            slabs: BTreeMap::new(),
            strays: Vec::new(),
            size: 0,
            used: 0,
            reports_up_to: usize::MAX,
        }
    }
}

impl Arena {
    #[inline(always)]
    fn claim(&self, index: u32) -> Option<Claim> {
        (self.nodes[index as usize].state == State::Claimed).then(|| self.claims[index as usize])
    }

    fn pending(&self, index: u32) -> Point {
        self.claim(index).map_or(Point::NONE, |claim| claim.pending)
    }

    #[inline(always)]
    fn list(&mut self, index: u32, claim: Option<Claim>) {
        if let Some(claim) = claim {
            self.claims[index as usize] = claim;
        }
        let node = &mut self.nodes[index as usize];
        let bin = bin_of(node.units);
        let next = std::mem::replace(&mut self.bins.heads[bin], index);
        node.state = if claim.is_some() { State::Claimed } else { State::Free };
        (node.bin, node.previous, node.next) = (bin as u16, NONE, next);
        match self.nodes.get_mut(next as usize) {
            Some(next) => next.previous = index,
            None => {
                self.bins.fine[bin / FINE % 32] |= 1 << (bin % FINE);
                self.bins.coarse |= 1 << (bin / FINE);
            }
        }
    }

    #[inline(always)]
    fn unlist(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        node.state = State::Taken;
        let (bin, previous, next) = (usize::from(node.bin & !UNUSED), node.previous, node.next);
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.previous = previous;
        }
        match self.nodes.get_mut(previous as usize) {
            Some(previous) => previous.next = next,
            None => {
                self.bins.heads[bin] = next;
                if next == NONE {
                    let fine = &mut self.bins.fine[bin / FINE % 32];
                    *fine &= !(1 << (bin % FINE));
                    self.bins.coarse &= !(u32::from(*fine == 0) << (bin / FINE));
                }
            }
        }
    }

    /// False if the host has no memory for another node.
    #[inline(always)]
    fn has_spare_node(&mut self) -> bool {
        self.spare != NONE || self.add_spare_node()
    }

    #[cold]
    fn add_spare_node(&mut self) -> bool {
        if self.nodes.try_reserve(1).is_err() || self.claims.try_reserve(1).is_err() {
            return false;
        }
        let [lower, higher, previous, next] = [NONE; 4];
        self.nodes.push(Node {
            address: 0,
            units: 0,
            lower,
            higher,
            previous,
            next,
            bin: 0,
            state: State::Taken,
            is_stray: false,
        });
        self.claims.push(Claim { pending: Point::NONE, from: 0, to: 0 });
        self.spare = self.nodes.len() as u32 - 1;
        true
    }

    /// Lists a new free range between two neighbours. There must be a spare node.
    #[inline(always)]
    fn add_range(
        &mut self,
        address: usize,
        units: u32,
        [lower, higher]: [u32; 2],
        claim: Option<Claim>,
    ) -> u32 {
        let index = self.spare;
        let node = &mut self.nodes[index as usize];
        self.spare = node.next;
        (node.address, node.units, node.lower, node.higher) = (address, units, lower, higher);
        if let Some(higher) = self.nodes.get_mut(higher as usize) {
            higher.lower = index;
        }
        self.list(index, claim);
        index
    }

    /// `size` is from 1 to `LARGEST_SLAB`.
    #[inline(always)]
    pub fn allocate(&mut self, size: usize) -> Option<Cut> {
        let units = size.div_ceil(ALIGNMENT) as u32;
        let bin = bin_of(units);
        let mut index = self.bins.heads[bin];
        if self.nodes.get(index as usize).is_none_or(|node| node.units < units) {
            index = self.bins.heads[self.bins.above(bin)?];
        }
        self.cut(index, size)
    }

    /// One of the smallest free ranges that hold `size` bytes and are `accepted`, and its node.
    pub fn find(
        &self,
        size: usize,
        search: Search,
        is_accepted: impl Fn(&Range<usize>) -> bool,
    ) -> Option<(u32, Range<usize>)> {
        let first_bin = bin_of(u32::try_from(size.div_ceil(ALIGNMENT)).ok()?);
        let most = if search == Search::Quick { QUICK_VISITS } else { usize::MAX };
        let listed = |index: u32| Some(index).filter(|index| *index != NONE);
        let in_bin = |bin: usize| {
            successors(listed(self.bins.heads[bin]), move |index| listed(self.nodes[*index as usize].next))
                .take(most)
        };
        successors(Some(first_bin), |bin| self.bins.above(*bin))
            .flat_map(in_bin)
            .map(|index| (index, self.nodes[index as usize].range()))
            .find(|(_, range)| range.len() >= size && is_accepted(range))
    }

    /// Takes `size` bytes from the start of a free range that holds them.
    #[inline(always)]
    pub fn cut(&mut self, index: u32, size: usize) -> Option<Cut> {
        let units = size.div_ceil(ALIGNMENT) as u32;
        if !self.has_spare_node() {
            return None;
        }
        let claim = self.claim(index);
        self.unlist(index);
        let node = &mut self.nodes[index as usize];
        let (address, left, higher, was_stray) =
            (node.address, node.units - units, node.higher, node.is_stray);
        if left > 0 {
            (node.units, node.higher) = (units, self.spare);
            let claim = claim.and_then(|claim| claim.after(units));
            let rest = self.add_range(address + units as usize * ALIGNMENT, left, [index, higher], claim);
            if was_stray {
                self.note_stray(rest);
            }
        }
        self.used += units as usize * ALIGNMENT;
        let pending = claim.filter(|claim| claim.from < units).map_or(Point::NONE, |claim| claim.pending);
        Some(Cut { address, node: index, pending })
    }

    /// Returns the node that the range has become part of.
    #[inline(always)]
    pub fn free(&mut self, index: u32, pending: Point) -> u32 {
        let units = self.nodes[index as usize].units;
        self.used -= units as usize * ALIGNMENT;
        self.merge_and_list(index, (!pending.is_none()).then_some(Claim { pending, from: 0, to: units }))
    }

    #[inline(always)]
    fn merge_and_list(&mut self, mut index: u32, mut claim: Option<Claim>) -> u32 {
        let Node { lower, higher, units, .. } = self.nodes[index as usize];
        let mut is_stray = false;
        if let Some(other) = self.nodes.get(higher as usize).filter(|other| other.is_free()) {
            let joined = Claim::join(claim, units, self.claim(higher));
            is_stray |= joined.is_none() | other.is_stray;
            if let Some(joined) = joined {
                self.unlist(higher);
                self.absorb(index, higher);
                claim = joined;
            }
        }
        if let Some(other) = self.nodes.get(lower as usize).filter(|other| other.is_free()) {
            let joined = Claim::join(self.claim(lower), other.units, claim);
            is_stray |= joined.is_none() | other.is_stray;
            if let Some(joined) = joined {
                self.unlist(lower);
                self.absorb(lower, index);
                (index, claim) = (lower, joined);
            }
        }
        self.list(index, claim);
        if is_stray {
            self.note_stray(index);
        }
        index
    }

    #[inline(always)]
    fn absorb(&mut self, kept: u32, gone: u32) {
        let node = &mut self.nodes[gone as usize];
        let (units, higher) = (node.units, node.higher);
        node.next = std::mem::replace(&mut self.spare, gone);
        let node = &mut self.nodes[kept as usize];
        (node.units, node.higher) = (node.units + units, higher);
        if let Some(higher) = self.nodes.get_mut(higher as usize) {
            higher.lower = kept;
        }
    }

    #[cold]
    fn note_stray(&mut self, index: u32) {
        if !std::mem::replace(&mut self.nodes[index as usize].is_stray, true) {
            self.strays.push(index);
        }
    }

    /// The free ranges among the strays and their neighbours.
    fn around_strays(&self) -> impl Iterator<Item = u32> {
        let is_free = |index: &u32| self.nodes.get(*index as usize).is_some_and(Node::is_free);
        let around =
            |index: u32| [self.nodes[index as usize].lower, index, self.nodes[index as usize].higher];
        self.strays.iter().copied().filter(is_free).flat_map(around).filter(is_free)
    }

    /// The points that keep free neighbours apart.
    pub fn stray_points(&self) -> Points {
        let mut points = Points::default();
        self.around_strays().for_each(|index| points.add(self.pending(index)));
        points
    }

    /// Merges what `over`, points that are done, no longer keeps apart. Gives the nodes that have grown.
    pub fn merge_strays(&mut self, over: &[Point]) -> Vec<u32> {
        let is_over =
            |point: Point| over.iter().any(|over| over.timeline == point.timeline && over.tick >= point.tick);
        let cleared: Vec<_> = self.around_strays().filter(|index| is_over(self.pending(*index))).collect();
        cleared.into_iter().for_each(|index| self.nodes[index as usize].state = State::Free);
        let (mut strays, mut grown) = (std::mem::take(&mut self.strays), Vec::new());
        strays.iter().for_each(|index| self.nodes[*index as usize].is_stray = false);
        while let Some(index) = strays.pop() {
            let (node, claim) = (self.nodes[index as usize], self.claim(index));
            if node.is_free() {
                self.unlist(index);
                let merged = self.merge_and_list(index, claim);
                // What it merged into may now fit its next neighbour too.
                if self.nodes[merged as usize].units != node.units {
                    strays.push(merged);
                    grown.push(merged);
                }
            }
        }
        grown
    }
}
