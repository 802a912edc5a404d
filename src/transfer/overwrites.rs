//! Which bytes of a batch's destinations a later piece overwrites, so that they need no copy.

use crate::error::{Result, try_with_capacity};
use crate::framework::{Place, Traits};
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

struct Destination {
    /// None for host memory.
    buffer: Option<usize>,
    start: usize,
    end: usize,
    index: usize,
}

impl Trimmed {
    /// `destination` gives the place and size for each index below `count`, which is not 0, and
    /// `traits` those of its device.
    pub fn new(
        count: usize,
        destination: impl Fn(usize) -> (Place, usize),
        traits: impl Fn(usize) -> &'static Traits,
    ) -> Result<Self> {
        let mut trimmed = Self::default();
        let mut suspects = find_suspects(count, destination, traits)?;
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

/// The destinations that start closer to another than the longest is long. Only those can overlap.
///
/// Single words sort several times faster than places. So each key holds the low bits of an address
/// above the piece's index. Addresses then lie on a circle, which at worst adds a suspect.
fn find_suspects(
    count: usize,
    destination: impl Fn(usize) -> (Place, usize),
    traits: impl Fn(usize) -> &'static Traits,
) -> Result<Vec<Destination>> {
    let index_bits = count.ilog2() + 1;
    let index_mask = (1 << index_bits) - 1;
    let (mut keys, mut longest) = (try_with_capacity(count)?, 0);
    keys.extend((0..count).map(|index| {
        let (place, size) = destination(index);
        longest = longest.max(size);
        place.address() << index_bits | index
    }));
    keys.sort_unstable();
    let is_close = |low: usize, high: usize| (high | index_mask).wrapping_sub(low) >> index_bits < longest;
    let mut suspects = Vec::new();
    let mut is_near_previous = is_close(keys[count - 1], keys[0]);
    for (position, key) in keys.iter().enumerate() {
        let is_near_next = is_close(*key, *keys.get(position + 1).unwrap_or(&keys[0]));
        if is_near_previous || is_near_next {
            let index = key & index_mask;
            let (place, size) = destination(index);
            let (buffer, start) = match place.comparable(traits(index)) {
                Place::Host(address) => (None, address),
                Place::Device { buffer, offset } => (Some(buffer), offset),
            };
            suspects.try_reserve(1).map_err(|_| error!(OutOfMemory, "no host memory for {count} pieces"))?;
            suspects.push(Destination { buffer, start, end: start + size, index });
        }
        is_near_previous = is_near_next;
    }
    Ok(suspects)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::framework::native;
    use proptest::prelude::*;
    use std::collections::BTreeMap;
    use std::sync::LazyLock;

    /// A device whose buffers are apart, whatever their numbers.
    static UNDIVIDED: LazyLock<Traits> =
        LazyLock::new(|| Traits { is_divisible: false, ..native::device().traits });

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn each_byte_is_written_once_by_its_last_piece(
            pieces in prop::collection::vec((0..3usize, 0..20_000usize, 0..24usize), 1..120),
            // The second base puts the pieces around a point where their keys wrap.
            base in prop::sample::select(vec![0, (1 << 63) - 100]),
            room in prop::sample::select(vec![8, 200, 20_000]),
        ) {
            let place = |(buffer, offset, size): &(usize, usize, usize)| match buffer {
                0 => (Place::Host(base + offset % room), *size),
                _ => (Place::Device { buffer: *buffer, offset: base + offset % room }, *size),
            };
            let trimmed = Trimmed::new(pieces.len(), |index| place(&pieces[index]), |_| &UNDIVIDED).unwrap();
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
        let row = |row: usize| (Place::Host(if row == 15_000 { 7 } else { row } * 64), 64);
        let trimmed = Trimmed::new(20_000, row, |_| &UNDIVIDED).unwrap();
        assert_eq!(Vec::from_iter((0..20_000).filter(|row| trimmed.contains(*row))), [7, 15_000]);
        assert_eq!(trimmed.parts, [(15_000, 0..64)]);
    }
}
