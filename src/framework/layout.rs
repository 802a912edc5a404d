//! Where bytes are: a place, and the rows and slices that start there.

use super::Traits;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host(usize),
    /// `buffer` is a device pointer or a `cl_mem`.
    Device {
        buffer: usize,
        offset: usize,
    },
}

impl Place {
    #[inline]
    pub fn device(buffer: usize) -> Self {
        Self::Device { buffer, offset: 0 }
    }

    #[inline]
    pub fn after(self, bytes: usize) -> Self {
        match self {
            Self::Host(address) => Self::Host(address + bytes),
            Self::Device { buffer, offset } => Self::Device { buffer, offset: offset + bytes },
        }
    }

    #[inline]
    pub fn host(self) -> Option<usize> {
        match self {
            Self::Host(address) => Some(address),
            Self::Device { .. } => None,
        }
    }

    /// The pointer, or at offset 0 the `cl_mem`.
    #[inline]
    pub fn address(self) -> usize {
        match self {
            Self::Host(address) => address,
            Self::Device { buffer, offset } => buffer + offset,
        }
    }

    /// The form in which to compare it. Where a device has addresses, two buffers may cover one byte.
    #[inline]
    pub fn comparable(self, traits: &Traits) -> Self {
        match self {
            Self::Device { .. } if traits.is_divisible => Self::Device { buffer: 0, offset: self.address() },
            _ => self,
        }
    }

    /// Whether `size` bytes here share one with `other_size` bytes at `other`.
    #[inline]
    pub fn overlaps(self, size: usize, other: Self, other_size: usize) -> bool {
        self < other.after(other_size) && other < self.after(size)
    }
}

/// A box of bytes. Its packed form is its rows, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub place: Place,
    /// Bytes in a row, rows in a slice, and slices.
    pub extent: [usize; 3],
    /// The distance between rows, and between slices.
    pub pitch: [usize; 2],
}

impl Layout {
    #[inline]
    pub fn linear(place: Place, size: usize) -> Self {
        Self::dense(place, [size, 1, 1])
    }

    #[inline]
    pub fn dense(place: Place, extent: [usize; 3]) -> Self {
        Self { place, extent, pitch: [extent[0], extent[0] * extent[1]] }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.extent[0] * self.extent[1] * self.extent[2]
    }

    /// From the first byte to just past the last, for a box that is not empty.
    #[inline]
    pub fn span(&self) -> usize {
        self.extent[0] + (self.extent[1] - 1) * self.pitch[0] + (self.extent[2] - 1) * self.pitch[1]
    }

    #[inline]
    pub fn is_linear(&self) -> bool {
        self.extent[1] == 1 && self.extent[2] == 1
    }

    /// Describes two boxes of one extent with as few axes as both allow.
    #[inline(always)]
    pub fn simplify_pair(a: &mut Self, b: &mut Self) {
        if !a.is_linear() && a.size() > 0 {
            Self::merge_axes(a, b);
        }
    }

    fn merge_axes(a: &mut Self, b: &mut Self) {
        let mut axes = [(a.extent[0], 1, 1), (1, 0, 0), (1, 0, 0)];
        let mut last = 0;
        for axis in (1..3).filter(|axis| a.extent[*axis] > 1) {
            let next = (a.extent[axis], a.pitch[axis - 1], b.pitch[axis - 1]);
            let (count, a_step, b_step) = axes[last];
            if (next.1, next.2) == (count * a_step, count * b_step) {
                axes[last].0 *= next.0;
            } else {
                last += 1;
                axes[last] = next;
            }
        }
        for unused in last + 1..3 {
            let (count, a_step, b_step) = axes[unused - 1];
            axes[unused] = (1, count * a_step, count * b_step);
        }
        a.extent = axes.map(|axis| axis.0);
        b.extent = a.extent;
        a.pitch = [axes[1].1, axes[2].1];
        b.pitch = [axes[1].2, axes[2].2];
    }

    pub fn simplified(mut self) -> Self {
        let mut packed = Self::dense(self.place, self.extent);
        Self::simplify_pair(&mut self, &mut packed);
        self
    }

    /// The at most five boxes that make up `packed`, each with its offset in the packed form.
    #[inline]
    pub fn parts(&self, packed: Range<usize>) -> impl Iterator<Item = (usize, Self)> {
        let [width, rows, _] = self.extent;
        let mut at = packed.start;
        std::iter::from_fn(move || {
            let left = packed.end.checked_sub(at).filter(|left| *left > 0)?;
            let (column, row, slice) = (at % width, at / width % rows, at / width / rows);
            let extent = if column > 0 || left < width {
                [left.min(width - column), 1, 1]
            } else if row > 0 || left < width * rows {
                [width, (left / width).min(rows - row), 1]
            } else {
                [width, rows, left / (width * rows)]
            };
            let place = self.place.after(column + row * self.pitch[0] + slice * self.pitch[1]);
            let part = (at, Self { place, extent, pitch: self.pitch });
            at += part.1.size();
            Some(part)
        })
    }

    pub fn slices(&self) -> impl Iterator<Item = Self> {
        let extent = [self.extent[0], self.extent[1], 1];
        (0..self.extent[2]).map(move |slice| Self {
            place: self.place.after(slice * self.pitch[1]),
            extent,
            ..*self
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = Place> {
        self.slices()
            .flat_map(|slice| (0..slice.extent[1]).map(move |row| slice.place.after(row * slice.pitch[0])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn addresses(layout: &Layout) -> Vec<usize> {
        layout.rows().flat_map(|row| row.address()..row.address() + layout.extent[0]).collect()
    }

    fn layout(extent: [usize; 3], gaps: [usize; 2]) -> Layout {
        let row = extent[0] + gaps[0];
        Layout { place: Place::Host(100), extent, pitch: [row, row * extent[1] + gaps[1]] }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn simplifying_keeps_every_byte_in_order(
            extent in [1..4usize, 1..4, 1..4], a_gaps in [0..2usize, 0..2], b_gaps in [0..2usize, 0..2],
        ) {
            let (mut a, mut b) = (layout(extent, a_gaps), layout(extent, b_gaps));
            let before = (addresses(&a), addresses(&b));
            Layout::simplify_pair(&mut a, &mut b);
            prop_assert_eq!((addresses(&a), addresses(&b)), before);
            prop_assert_eq!(a.is_linear(), a.span() == a.size() && b.span() == b.size());
        }

        #[test]
        fn parts_cover_a_packed_range(extent in [1..6usize, 1..6, 1..6], cuts in [0..216usize, 0..216]) {
            let whole = layout(extent, [2, 3]);
            let [a, b] = cuts.map(|cut| cut % (whole.size() + 1));
            let packed = a.min(b)..a.max(b);
            let covered: Vec<_> = whole.parts(packed.clone()).flat_map(|(_, part)| addresses(&part)).collect();
            prop_assert_eq!(&covered, &addresses(&whole)[packed.clone()]);
            prop_assert!(whole.parts(packed).count() <= 5);
        }
    }
}
