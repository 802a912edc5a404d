//! Copies on the native engine, against the same copies done byte by byte.

use super::segments::SegmentList;
use super::*;
use crate::memory::LARGEST_STAGING;
use crate::workers::Help;
use proptest::prelude::*;

fn noise(size: usize, seed: u32) -> Vec<u8> {
    (0..size as u32).map(|index| ((index ^ seed).wrapping_mul(0x9E37_79B1) >> 24) as u8).collect()
}

/// A box whose place is an offset.
fn with_gaps(offset: usize, extent: [usize; 3], gaps: [usize; 2]) -> Layout {
    let row = extent[0] + gaps[0];
    Layout { place: Place::Host(offset), extent, pitch: [row, row * extent[1] + gaps[1]] }
}

fn whole(bytes: &mut [u8]) -> Span<'_> {
    // SAFETY: the bytes are borrowed, and every copy here blocks.
    unsafe { Span::new(Layout::linear(Place::Host(bytes.as_mut_ptr() as usize), bytes.len())) }
}

fn box_in(bytes: Span, layout: Layout) -> Span {
    let offset = layout.place.address();
    // SAFETY: the box lies within the slice.
    unsafe { Span::new(Layout { place: bytes.slice(offset..offset + layout.span()).place, ..layout }) }
}

fn copied(dst: &[u8], to: Layout, src: &[u8], from: Layout) -> Vec<u8> {
    let (mut result, width) = (dst.to_vec(), to.extent[0]);
    for (to, from) in to.rows().zip(from.rows()) {
        result[to.address()..][..width].copy_from_slice(&src[from.address()..][..width]);
    }
    result
}

fn check_staged_copy(direction: Direction, to: Layout, from: Layout) {
    let (mut dst, mut src) = (noise(to.span() + 9, 1), noise(from.span() + 9, 2));
    let expected = copied(&dst, to, &src, from);
    let (device, host) = direction.arrange(box_in(whole(&mut dst), to), box_in(whole(&mut src), from));
    bus::copy_staged(Engine::native(), None, direction, device, host).unwrap();
    assert!(dst == expected, "wrong bytes from {from:?} to {to:?}");
}

#[test]
fn a_staged_copy_longer_than_the_ring_arrives() {
    let extent = [1_000_003, LARGEST_STAGING / 1_000_003 + 4, 1];
    for direction in [Direction::In, Direction::Out] {
        check_staged_copy(direction, with_gaps(1, extent, [0, 0]), with_gaps(2, extent, [5, 0]));
    }
}

#[test]
#[should_panic = "outside its span"]
fn a_slice_cannot_leave_its_span() {
    whole(&mut [0; 8]).slice(4..9);
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn a_staged_box_arrives(
        is_upload: bool, extent in [1..3000usize, 1..40, 1..4], offsets in [0..9usize, 0..9],
        dst_gaps in [0..3usize, 0..3], src_gaps in [0..3usize, 0..3],
    ) {
        let direction = if is_upload { Direction::In } else { Direction::Out };
        let (to, from) = (with_gaps(offsets[0], extent, dst_gaps), with_gaps(offsets[1], extent, src_gaps));
        check_staged_copy(direction, to, from);
    }

    #[test]
    fn an_overlapping_copy_reads_before_it_writes(
        extent in [1..9usize, 1..5, 1..4], offsets in [0..40usize, 0..40],
        dst_gaps in [0..3usize, 0..3], src_gaps in [0..3usize, 0..3],
    ) {
        let (to, from) = (with_gaps(offsets[0], extent, dst_gaps), with_gaps(offsets[1], extent, src_gaps));
        let mut bytes = noise(200, 3);
        let expected = copied(&bytes, to, &bytes, from);
        let all = whole(&mut bytes);
        Transfer::new(Side::callers(box_in(all, to)), Side::callers(box_in(all, from))).start(None).unwrap();
        prop_assert_eq!(bytes, expected);
    }

    #[test]
    fn a_segment_list_packs_any_range(
        sizes in prop::collection::vec(1..50usize, 1..20), cuts in [0..1000usize, 0..1000],
    ) {
        let (mut inner, mut host, mut list) = (vec![0; 1000], noise(1000, 4), SegmentList::new());
        let ranges: Vec<_> = sizes.iter().zip((0..20).rev()).map(|(size, at)| at * 50..at * 50 + size).collect();
        let packed: Vec<u8> = ranges.iter().flat_map(|range| &host[range.clone()]).copied().collect();
        let (inner, host) = (whole(&mut inner), whole(&mut host));
        ranges.into_iter().for_each(|range| list.push(inner.slice(range.clone()), host.slice(range)));
        let [a, b] = cuts.map(|cut| cut % (packed.len() + 1));
        let (wanted, mut staging) = (a.min(b)..a.max(b), vec![0; a.abs_diff(b)]);
        let stores = crate::framework::native::bytes::Stores::Cached;
        ring::HostSide::exchange(&list, Direction::In, wanted.clone(), whole(&mut staging), stores).unwrap();
        prop_assert_eq!(&staging, &packed[wanted]);
    }
}

#[test]
fn a_copy_is_split_where_its_rest_from_helpers_ends() {
    const SIZE: usize = (64 << 20) + 3;
    let mut source = noise(SIZE, 1);
    for direction in [Direction::In, Direction::Out] {
        let mut target = vec![0u8; SIZE];
        let payoff = &state_of(Engine::native()).payoffs[direction as usize];
        // A twin account tells how long the rest is. All but 5 MiB of it is then used up.
        let twin = Payoff::default();
        [payoff, &twin].iter().for_each(|payoff| payoff.record(SIZE, Help::default(), SIZE));
        let rest = twin.bytes_without_help(usize::MAX);
        payoff.bytes_without_help(rest - (5 << 20));
        let (device, host) = direction.arrange(whole(&mut target), whole(&mut source));
        bus::copy_large(Engine::native(), direction, device, host).unwrap();
        assert!(target == source);
    }
}
