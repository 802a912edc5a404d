use super::*;
use crate::memory::Location;
use crate::registry::Handle;
use proptest::prelude::*;

const SLAB: usize = 64 * ALIGNMENT;

fn with_slabs(ranges: impl IntoIterator<Item = Range<usize>>) -> Arena {
    let mut arena = Arena::default();
    for range in ranges {
        arena.add_slab(IdleSlab { range, pending: Point::NONE, source: Location::NOWHERE }).unwrap();
    }
    arena
}

impl Arena {
    /// The slabs are tiled without gaps, the bins hold exactly the free ranges, and the sums agree.
    fn check(&self) {
        let (mut size, mut used, mut free) = (0, 0, Vec::new());
        for first in self.slabs.values().map(|slab| &slab.first) {
            let (mut index, mut lower, mut address) = (*first, NONE, self.nodes[*first as usize].address);
            while let Some(node) = self.nodes.get(index as usize) {
                assert_eq!((node.address, node.lower), (address, lower));
                let bytes = node.units as usize * ALIGNMENT;
                if node.is_free() {
                    free.push((bin_of(node.units), index))
                } else {
                    used += bytes
                }
                (size, address, lower, index) = (size + bytes, address + bytes, index, node.higher);
            }
        }
        assert_eq!((size, used), (self.size, self.used));

        let mut listed = Vec::new();
        for (bin, head) in self.bins.heads.iter().enumerate() {
            assert_eq!(self.bins.fine[bin / FINE] >> (bin % FINE) & 1 == 1, *head != NONE);
            assert_eq!(self.bins.coarse >> (bin / FINE) & 1 == 1, self.bins.fine[bin / FINE] != 0);
            let (mut index, mut previous) = (*head, NONE);
            while let Some(node) = self.nodes.get(index as usize) {
                assert_eq!(node.previous, previous);
                listed.push((bin, index));
                (previous, index) = (index, node.next);
            }
        }
        free.sort();
        listed.sort();
        assert_eq!(free, listed);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn ranges_never_overlap_or_lose_a_point(
        steps in prop::collection::vec((0..5usize, 1..3000usize, 0..4u64), 1..150),
    ) {
        let mut arena = with_slabs([0..SLAB, SLAB..2 * SLAB]);
        // For each unit: None while it is owned, else what its next owner must wait for.
        let mut units = [Some(Point::NONE); 128];
        let mut live = Vec::new();
        for (tick, (action, size, timeline)) in (1..).zip(steps) {
            let point = if timeline == 0 { Point::NONE } else { Point { timeline: Handle(timeline), tick } };
            if action < 2 {
                let Some(piece) = arena.allocate(size) else { continue };
                let range = piece.address / ALIGNMENT..(piece.address + size).div_ceil(ALIGNMENT);
                for unit in &mut units[range.clone()] {
                    let needed = unit.take().expect("handed out twice");
                    let Point { timeline, tick } = piece.pending;
                    prop_assert!(needed.is_none() || (needed.timeline == timeline && needed.tick <= tick));
                }
                live.push((piece.node, range));
            } else if action == 4 {
                arena.merge_strays(&[point]);
                let over = units.iter_mut().flatten().filter(|unit| unit.timeline == point.timeline);
                over.for_each(|unit| *unit = Point::NONE);
            } else if !live.is_empty() {
                let (node, range) = live.swap_remove(size % live.len());
                arena.free(node, point);
                units[range].fill(Some(point));
            }
            arena.check();
        }
        live.into_iter().for_each(|(node, _)| _ = arena.free(node, Point::NONE));
        let points = arena.stray_points();
        arena.merge_strays(&points);
        arena.check();
        prop_assert_eq!(arena.take_idle_slabs().len(), 2);
    }
}

#[test]
fn the_largest_slab_can_be_taken_whole() {
    let mut arena = with_slabs(Some(4096..4096 + LARGEST_SLAB));
    assert_eq!(arena.allocate(LARGEST_SLAB).map(|piece| piece.address), Some(4096));
    assert!(arena.allocate(1).is_none());
}

#[test]
fn a_freed_range_in_use_holds_up_only_its_own_bytes() {
    let (mut arena, point) = (with_slabs(Some(0..SLAB)), Point { timeline: Handle(1), tick: 1 });
    let [below, used] = [1, 2].map(|units| arena.allocate(units * ALIGNMENT).unwrap());
    arena.free(below.node, Point::NONE);
    arena.free(used.node, point);
    let waits = [(); 4].map(|()| arena.allocate(ALIGNMENT).unwrap().pending);
    assert_eq!(waits, [Point::NONE, point, point, Point::NONE]);
}

#[test]
fn a_slab_is_unused_only_if_nobody_had_it_between_two_looks() {
    let mut arena = with_slabs(Some(0..SLAB));
    assert!(arena.take_unused_slabs(10, 5).is_empty());
    let block = arena.allocate(1).unwrap();
    arena.free(block.node, Point::NONE);
    assert!(arena.take_unused_slabs(15, 10).is_empty());
    assert_eq!(arena.take_unused_slabs(20, 15).len(), 1);
}

#[test]
fn a_search_finds_the_range_that_the_head_of_its_bin_hides() {
    let mut arena = with_slabs([0..129 * ALIGNMENT, SLAB * 4..SLAB * 4 + 128 * ALIGNMENT]);
    assert!(arena.allocate(129 * ALIGNMENT).is_none());
    assert_eq!(arena.find(129 * ALIGNMENT, Search::Quick, |_| true).map(|found| found.1.start), Some(0));
    assert!(arena.find(129 * ALIGNMENT, Search::Quick, |free| free.start > 0).is_none());
}

#[test]
fn only_a_complete_search_visits_every_range() {
    let arena = with_slabs((0..1000).map(|index| index * SLAB..(index + 1) * SLAB));
    for (search, expected) in [(Search::Quick, QUICK_VISITS), (Search::Complete, 1000)] {
        let visits = std::cell::Cell::new(0);
        assert!(arena.find(1, search, |_| visits.replace(visits.get() + 1) == usize::MAX).is_none());
        assert_eq!(visits.get(), expected);
    }
}
