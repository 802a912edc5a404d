//! Which bytes of a batch's destinations a later piece overwrites, so that they need no copy.

use crate::error::{Result, try_with_capacity};
use crate::framework::Place;
use std::collections::BinaryHeap;
use std::ops::Range;

/// What is left of the pieces whose destinations overlap. No two parts share a byte.
#[derive(Default)]
pub struct Trimmed {
    /// By the piece's index. Empty if no destinations can overlap.
    is_trimmed: Vec<bool>,
    /// The index of a trimmed piece, and a range of its bytes that no later piece overwrites.
    pub parts: Vec<(usize, Range<usize>)>,
}

/// A piece's destination. Sorting puts these in the order of memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Destination {
    /// None for host memory.
    buffer: Option<usize>,
    start: usize,
    end: usize,
    index: usize,
}

impl Trimmed {
    /// Takes the place and size of each destination, in the batch's order.
    pub fn new(destinations: impl ExactSizeIterator<Item = (Place, usize)> + Clone) -> Result<Self> {
        let (mut trimmed, count) = (Self::default(), destinations.len());
        let mut suspects = find_suspects(destinations)?;
        if suspects.is_empty() {
            return Ok(trimmed);
        }
        trimmed.is_trimmed = try_with_capacity(count)?;
        trimmed.is_trimmed.resize(count, false);
        // Each piece adds a part, and may cut one of an earlier piece in two.
        trimmed.parts = try_with_capacity(2 * suspects.len())?;
        suspects.sort_unstable_by_key(|piece| (piece.buffer, piece.start));
        let mut covering = BinaryHeap::new();
        for in_one_buffer in suspects.chunk_by(|a, b| a.buffer == b.buffer) {
            trimmed.sweep(in_one_buffer, &mut covering);
        }
        Ok(trimmed)
    }

    #[inline]
    pub fn contains(&self, index: usize) -> bool {
        self.is_trimmed.get(index) == Some(&true)
    }

    /// Walks through memory, and gives each stretch to the latest of the pieces that cover it.
    fn sweep(&mut self, sorted: &[Destination], covering: &mut BinaryHeap<(usize, usize, usize)>) {
        for (position, piece) in sorted.iter().enumerate() {
            let next_start = sorted.get(position + 1).map_or(usize::MAX, |next| next.start);
            if covering.is_empty() && piece.end <= next_start {
                continue;
            }
            self.is_trimmed[piece.index] = true;
            covering.push((piece.index, piece.start, piece.end));
            let mut at = piece.start;
            while let Some(&(index, start, end)) = covering.peek() {
                if end <= at {
                    covering.pop();
                } else if at < next_start {
                    self.add_part(index, at - start..end.min(next_start) - start);
                    at = end.min(next_start);
                } else {
                    break;
                }
            }
        }
    }

    fn add_part(&mut self, index: usize, bytes: Range<usize>) {
        match self.parts.last_mut() {
            Some((last, part)) if *last == index && part.end == bytes.start => part.end = bytes.end,
            _ => self.parts.push((index, bytes)),
        }
    }
}

/// The destinations that start closer to another than the longest is long. Only those can overlap,
/// and finding them takes only a sort of bare addresses, which is several times faster.
fn find_suspects(
    destinations: impl ExactSizeIterator<Item = (Place, usize)> + Clone,
) -> Result<Vec<Destination>> {
    let (mut starts, mut longest) = (try_with_capacity(destinations.len())?, 0);
    for (place, size) in destinations.clone() {
        starts.push(place.address());
        longest = longest.max(size);
    }
    starts.sort_unstable();
    let close_pairs = || starts.windows(2).filter(|pair| pair[1] - pair[0] < longest);
    let pairs = close_pairs().count();
    if pairs == 0 {
        return Ok(Vec::new());
    }
    // Where many are close, looking each one up would cost more than it saves.
    let suspects_all = pairs > starts.len() / 16;
    let close: Vec<usize> =
        if suspects_all { Vec::new() } else { close_pairs().flatten().copied().collect() };
    let mut suspects = try_with_capacity(if suspects_all { starts.len() } else { close.len() })?;
    for (index, (place, size)) in destinations.enumerate() {
        if size > 0 && (suspects_all || close.binary_search(&place.address()).is_ok()) {
            let (buffer, start) = match place {
                Place::Host(address) => (None, address),
                Place::Device { buffer, offset } => (Some(buffer), offset),
            };
            suspects.push(Destination { buffer, start, end: start + size, index });
        }
    }
    Ok(suspects)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn each_byte_is_written_once_by_its_last_piece(
            pieces in prop::collection::vec((0..3usize, 0..20_000usize, 0..24usize), 0..120),
            room in prop::sample::select(vec![8, 200, 20_000]),
        ) {
            let place = |(buffer, offset, size): &(usize, usize, usize)| match buffer {
                0 => (Place::Host(offset % room), *size),
                _ => (Place::Device { buffer: *buffer, offset: offset % room }, *size),
            };
            let trimmed = Trimmed::new(pieces.iter().map(place)).unwrap();
            let bytes_of = |(index, bytes): (usize, Range<usize>)| {
                let start = place(&pieces[index]).0;
                bytes.map(move |byte| (start.after(byte), (index, byte)))
            };
            let whole = || pieces.iter().map(|piece| 0..piece.2).enumerate();
            let expected: BTreeMap<_, _> = whole().flat_map(bytes_of).collect();
            let copied = whole().filter(|(index, _)| !trimmed.contains(*index)).chain(trimmed.parts.clone());
            let mut written: Vec<_> = copied.flat_map(bytes_of).collect();
            written.sort();
            prop_assert_eq!(written, Vec::from_iter(expected));
        }
    }

    #[test]
    fn one_repeated_destination_leaves_the_other_pieces_whole() {
        let rows = (0..20_000).map(|row: usize| (Place::Host(if row == 15_000 { 7 } else { row } * 64), 64));
        let trimmed = Trimmed::new(rows).unwrap();
        assert_eq!(Vec::from_iter((0..20_000).filter(|row| trimmed.contains(*row))), [7, 15_000]);
        assert_eq!(trimmed.parts, [(15_000, 0..64)]);
    }
}
