//! Splits slabs into ranges and merges them again, in constant time (TLSF).
//!
//! A free range carries at most one point, which its next owner must wait for. Neighbours whose
//! points are on two timelines stay apart, as strays, until `merge_strays` learns that one is over.

use crate::framework::ALIGNMENT;
use crate::stream::{Point, Points};

/// Each power of two is cut into 32 bins, so a fit wastes at most 3%.
const FINE_BITS: u32 = 5;
const FINE: usize = 1 << FINE_BITS;
const COARSE: usize = 20;
pub const LARGEST_SLAB: usize = 1 << 30;
const NONE: u32 = u32::MAX;
const CLEAN: [u32; 2] = [0; 2];

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Node {
    address: usize,
    /// In multiples of `ALIGNMENT`.
    units: u32,
    is_free: bool,
    is_stray: bool,
    bin: u16,
    /// The neighbours in the slab.
    lower: u32,
    higher: u32,
    /// The neighbours in the bin; `next` also chains spare nodes.
    previous: u32,
    next: u32,
    /// The units, from its start, that `pending` matters for; `CLEAN` if none.
    busy: [u32; 2],
    pending: Point,
}

pub struct Piece {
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
    spare: u32,
    bins: Bins,
    /// The first node of each slab. A merge keeps the lower node, so these never change.
    slabs: Vec<u32>,
    strays: Vec<u32>,
    pub size: usize,
    pub used: usize,
}

impl Default for Arena {
    fn default() -> Self {
        let bins = Bins { coarse: 0, fine: [0; 32], heads: [NONE; COARSE * FINE] };
        Self { nodes: Vec::new(), spare: NONE, bins, slabs: Vec::new(), strays: Vec::new(), size: 0, used: 0 }
    }
}

/// The one point that stands for both, if there is one.
#[inline(always)]
fn join(a: Point, b: Point) -> Option<Point> {
    if a.timeline == b.timeline || a.is_none() || b.is_none() {
        Some(if a.tick > b.tick { a } else { b })
    } else {
        None
    }
}

impl Arena {
    #[inline(always)]
    fn list(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        let bin = bin_of(node.units);
        let next = std::mem::replace(&mut self.bins.heads[bin], index);
        (node.is_free, node.bin, node.previous, node.next) = (true, bin as u16, NONE, next);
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
        node.is_free = false;
        let (bin, previous, next) = (usize::from(node.bin), node.previous, node.next);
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
        if self.nodes.try_reserve(1).is_err() {
            return false;
        }
        let (lower, higher, previous, next) = (NONE, NONE, NONE, NONE);
        let (is_free, is_stray, pending) = (false, false, Point::NONE);
        self.nodes.push(Node {
            address: 0,
            units: 0,
            is_free,
            is_stray,
            bin: 0,
            lower,
            higher,
            previous,
            next,
            busy: CLEAN,
            pending,
        });
        self.spare = self.nodes.len() as u32 - 1;
        true
    }

    /// Lists a new free range between two neighbours. There must be a spare node.
    #[inline(always)]
    fn add_range(&mut self, address: usize, units: u32, [lower, higher]: [u32; 2], pending: Point) -> u32 {
        let index = self.spare;
        let node = &mut self.nodes[index as usize];
        self.spare = node.next;
        (node.address, node.units, node.lower, node.higher, node.pending) =
            (address, units, lower, higher, pending);
        if let Some(higher) = self.nodes.get_mut(higher as usize) {
            higher.lower = index;
        }
        self.list(index);
        index
    }

    /// `size` is a multiple of `ALIGNMENT`, up to `LARGEST_SLAB`.
    pub fn add_slab(&mut self, address: usize, size: usize) -> bool {
        let has_room = self.has_spare_node();
        if has_room {
            let first = self.add_range(address, (size / ALIGNMENT) as u32, [NONE; 2], Point::NONE);
            self.nodes[first as usize].busy = CLEAN;
            self.slabs.push(first);
            self.size += size;
        }
        has_room
    }

    /// `size` is from 1 to `LARGEST_SLAB`.
    #[inline(always)]
    pub fn allocate(&mut self, size: usize) -> Option<Piece> {
        let units = size.div_ceil(ALIGNMENT) as u32;
        let bin = bin_of(units);
        let mut index = self.bins.heads[bin];
        if self.nodes.get(index as usize).is_none_or(|node| node.units < units) {
            index = self.bins.heads[self.bins.above(bin)?];
        }
        if !self.has_spare_node() {
            return None;
        }
        self.unlist(index);
        let node = &mut self.nodes[index as usize];
        let (address, left, higher, pending, [from, to]) =
            (node.address, node.units - units, node.higher, node.pending, node.busy);
        if left > 0 {
            (node.units, node.higher) = (units, self.spare);
            let (was_stray, pending) = (node.is_stray, if to > units { pending } else { Point::NONE });
            let rest = self.add_range(address + units as usize * ALIGNMENT, left, [index, higher], pending);
            self.nodes[rest as usize].busy = [from.saturating_sub(units), to.saturating_sub(units)];
            if was_stray {
                self.note_stray(rest);
            }
        }
        self.used += units as usize * ALIGNMENT;
        Some(Piece { address, node: index, pending: if from < units { pending } else { Point::NONE } })
    }

    #[inline(always)]
    pub fn free(&mut self, index: u32, pending: Point) {
        let node = &mut self.nodes[index as usize];
        node.busy = if pending.is_none() { CLEAN } else { [0, node.units] };
        self.used -= node.units as usize * ALIGNMENT;
        self.merge_and_list(index, pending);
    }

    #[inline(always)]
    fn merge_and_list(&mut self, mut index: u32, mut pending: Point) {
        let Node { lower, higher, .. } = self.nodes[index as usize];
        let mut is_stray = false;
        for neighbour in [higher, lower] {
            let Some(other) = self.nodes.get(neighbour as usize).filter(|other| other.is_free) else {
                continue;
            };
            let Some(joined) = join(pending, other.pending) else {
                is_stray = true;
                continue;
            };
            (pending, is_stray) = (joined, is_stray | other.is_stray);
            self.unlist(neighbour);
            let (kept, gone) = if neighbour == higher { (index, neighbour) } else { (neighbour, index) };
            self.absorb(kept, gone);
            index = kept;
        }
        self.nodes[index as usize].pending = pending;
        self.list(index);
        if is_stray {
            self.note_stray(index);
        }
    }

    #[inline(always)]
    fn absorb(&mut self, kept: u32, gone: u32) {
        let node = &mut self.nodes[gone as usize];
        let (units, higher, [from, to]) = (node.units, node.higher, node.busy);
        node.next = std::mem::replace(&mut self.spare, gone);
        let node = &mut self.nodes[kept as usize];
        if to > 0 {
            node.busy = [if node.busy == CLEAN { node.units + from } else { node.busy[0] }, node.units + to];
        }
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

    /// The points that keep free neighbours apart.
    pub fn stray_points(&self) -> Points {
        let mut points = Points::default();
        for node in self.strays.iter().map(|index| &self.nodes[*index as usize]).filter(|node| node.is_free) {
            let around =
                [node.lower, node.higher].into_iter().filter_map(|index| self.nodes.get(index as usize));
            around.chain([node]).filter(|node| node.is_free).for_each(|node| points.add(node.pending));
        }
        points
    }

    /// Merges what `over`, points that are done, no longer keeps apart.
    pub fn merge_strays(&mut self, over: &[Point]) {
        let is_over =
            |point: Point| over.iter().any(|over| over.timeline == point.timeline && over.tick >= point.tick);
        let mut strays = std::mem::take(&mut self.strays);
        for index in strays.clone() {
            self.nodes[index as usize].is_stray = false;
            let Node { lower, higher, is_free, .. } = self.nodes[index as usize];
            for index in [lower, index, higher].into_iter().filter(|_| is_free) {
                if let Some(node) =
                    self.nodes.get_mut(index as usize).filter(|node| node.is_free && is_over(node.pending))
                {
                    (node.pending, node.busy) = (Point::NONE, CLEAN);
                }
            }
        }
        while let Some(index) = strays.pop() {
            let Node { is_free, pending, lower, units, .. } = self.nodes[index as usize];
            if is_free {
                self.unlist(index);
                self.merge_and_list(index, pending);
                // What it merged into may now fit its next neighbour too.
                let merged = if self.nodes[index as usize].is_free { index } else { lower };
                if merged != index || self.nodes[index as usize].units != units {
                    strays.push(merged);
                }
            }
        }
    }

    /// Removes the slabs that are wholly free, and gives their addresses and points.
    pub fn take_idle_slabs(&mut self) -> Vec<(usize, Point)> {
        let nodes = &self.nodes;
        let is_idle =
            |first: &mut u32| nodes[*first as usize].is_free && nodes[*first as usize].higher == NONE;
        let idle: Vec<_> = self.slabs.extract_if(.., is_idle).collect();
        let take = |index| {
            self.unlist(index);
            let node = &mut self.nodes[index as usize];
            node.next = std::mem::replace(&mut self.spare, index);
            self.size -= node.units as usize * ALIGNMENT;
            (node.address, node.pending)
        };
        let taken = idle.into_iter().map(take).collect();
        if self.slabs.is_empty() {
            *self = Self::default();
        }
        taken
    }
}

#[cfg(test)]
mod tests;
