//! Adding slabs to an arena, looking into them, and taking out those that are idle.

use super::{Arena, Claim, NONE, UNUSED};
use crate::framework::ALIGNMENT;
use crate::memory::heap::Location;
use crate::stream::Point;
use std::ops::Range;

pub(super) struct Slab {
    /// A merge keeps the lower node, so this never changes.
    pub first: u32,
    size: usize,
    /// The block that it is, if it is not a buffer of the driver's.
    source: Location,
    /// When `take_unused_slabs` marked it.
    unused_since: u64,
}

pub struct IdleSlab {
    pub range: Range<usize>,
    pub pending: Point,
    pub source: Location,
}

/// A block, or a free range.
pub struct Extent {
    pub range: Range<usize>,
    pub is_free: bool,
}

impl Arena {
    /// Gives the slab's node, unless the host has no memory for one. The size is a multiple of
    /// `ALIGNMENT`, up to `LARGEST_SLAB`.
    pub fn add_slab(&mut self, IdleSlab { range, pending, source }: IdleSlab) -> Option<u32> {
        let (size, units) = (range.len(), (range.len() / ALIGNMENT) as u32);
        let claim = (!pending.is_none()).then_some(Claim { pending, from: 0, to: units });
        let first = self.has_spare_node().then(|| self.add_range(range.start, units, [NONE; 2], claim))?;
        self.slabs.insert(range.start, Slab { first, size, source, unused_since: 0 });
        self.size += size;
        self.reports_up_to = usize::MAX;
        Some(first)
    }

    pub fn has_slab(&self, start: usize) -> bool {
        self.slabs.contains_key(&start)
    }

    /// The slab that holds `address`.
    pub fn slab_around(&self, address: usize) -> Range<usize> {
        let (start, slab) = self.slabs.range(..=address).next_back().expect("the address is in a slab");
        *start..start + slab.size
    }

    /// In the order of addresses: a block, and what lies within `reach` bytes of it in its slab.
    pub fn extents_around(&self, mut index: u32, reach: usize) -> Vec<Extent> {
        let block = self.nodes[index as usize].range();
        while let Some(lower) = self.nodes.get(self.nodes[index as usize].lower as usize)
            && block.start - lower.range().end < reach
        {
            index = self.nodes[index as usize].lower;
        }
        std::iter::successors(self.nodes.get(index as usize), |node| self.nodes.get(node.higher as usize))
            .take_while(|node| node.address < block.end.saturating_add(reach))
            .map(|node| Extent { range: node.range(), is_free: node.is_free() })
            .collect()
    }

    fn is_idle_slab(&self, index: u32) -> bool {
        let node = &self.nodes[index as usize];
        node.is_free() && (node.lower, node.higher) == (NONE, NONE)
    }

    pub fn has_idle_slab(&self) -> bool {
        self.slabs.values().any(|slab| self.is_idle_slab(slab.first))
    }

    /// Removes the node's slab if the node is all of it, and free.
    pub fn take_if_idle(&mut self, index: u32) -> Option<IdleSlab> {
        let (range, pending) = (self.nodes[index as usize].range(), self.pending(index));
        let source = self.is_idle_slab(index).then(|| self.slabs.remove(&range.start))??.source;
        self.unlist(index);
        self.nodes[index as usize].next = std::mem::replace(&mut self.spare, index);
        self.size -= range.len();
        Some(IdleSlab { range, pending, source })
    }

    fn take_idle_among(&mut self, firsts: Vec<u32>) -> Vec<IdleSlab> {
        let taken = firsts.into_iter().filter_map(|first| self.take_if_idle(first)).collect();
        if self.slabs.is_empty() && !self.nodes.is_empty() {
            *self = Self::default();
        }
        taken
    }

    pub fn take_idle_slabs(&mut self) -> Vec<IdleSlab> {
        self.take_idle_among(self.slabs.values().map(|slab| slab.first).collect())
    }

    /// Removes the slabs that were idle in a call at or before `latest`, and have been ever since.
    pub fn take_unused_slabs(&mut self, now: u64, latest: u64) -> Vec<IdleSlab> {
        let mut unused = Vec::new();
        for slab in self.slabs.values_mut() {
            let node = &mut self.nodes[slab.first as usize];
            if node.is_free() && node.higher == NONE {
                if node.bin & UNUSED == 0 {
                    (node.bin, slab.unused_since) = (node.bin | UNUSED, now);
                }
                unused.extend((slab.unused_since <= latest).then_some(slab.first));
            }
        }
        self.take_idle_among(unused)
    }
}
