//! Checking the boxes of a strided copy.

use super::Side;
use super::span::Span;
use crate::error::Result;
use crate::framework::{Layout, Place};
use crate::memory::{Access, View};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// One side of a strided copy, as the caller gave it.
pub struct Region {
    pub extent: [usize; 3],
    pub offset: usize,
    /// 0 stands for dense.
    pub pitch: [usize; 2],
    pub is_destination: bool,
}

impl Region {
    /// The pitches and the span, if nothing overflows.
    fn measure(&self) -> Option<([usize; 2], usize)> {
        let [width, rows, slices] = self.extent;
        let row = if self.pitch[0] == 0 || rows == 1 && self.pitch[1] != 0 { width } else { self.pitch[0] };
        let slice_span = row.checked_mul(rows - 1)?.checked_add(width)?;
        let slice = match self.pitch[1] {
            _ if slices == 1 => slice_span,
            0 => row.checked_mul(rows)?,
            pitch => pitch,
        };
        let span = slice.checked_mul(slices - 1)?.checked_add(slice_span)?;
        let size = width.checked_mul(rows)?.checked_mul(slices)?;
        (span.checked_add(self.offset)?.max(size) <= isize::MAX as usize).then_some(([row, slice], span))
    }

    fn layout(&self, start: Place) -> Result<(Layout, usize)> {
        let (extent, given, offset) = (self.extent, self.pitch, self.offset);
        if extent.contains(&0) {
            return Ok((Layout::linear(start, 0), 0));
        }
        let (pitch, span) = self.measure().ok_or_else(|| {
            error!(OutOfRange, "a region of {extent:?} with pitches {given:?} at offset {offset} overflows")
        })?;
        ensure!(
            !self.is_destination || is_free_of_overlap(extent, pitch),
            InvalidArgument,
            "the destination's rows overlap one another: extent {extent:?}, pitches {pitch:?}"
        );
        Ok((Layout { place: start, extent, pitch }, span))
    }

    pub fn in_memory<'a>(&self, view: &'a View) -> Result<Side<'a>> {
        let (layout, span) = self.layout(view.place())?;
        let access = match self.is_destination {
            false => Access::Read,
            true if span == layout.size() => Access::Discard,
            true => Access::Patch(hash_of((
                layout.place.after(self.offset).address(),
                layout.extent,
                layout.pitch,
            ))),
        };
        let used = view.part(self.offset, span, access)?;
        // SAFETY: the box lies within the range that was just checked.
        let span = unsafe { Span::new(Layout { place: used.place(), ..layout }) };
        Ok(Side { span, used: Some(used) })
    }

    /// # Safety
    /// The bytes are valid, and for a destination writable, until the copy returns.
    pub unsafe fn in_callers(&self, host: usize) -> Result<Side<'static>> {
        let (layout, span) = self.layout(Place::Host(host.wrapping_add(self.offset)))?;
        ensure!(host != 0 || span == 0, InvalidArgument, "the host pointer is null");
        ensure!(
            span == 0 || host.checked_add(self.offset + span).is_some(),
            OutOfRange,
            "the region runs past the end of memory"
        );
        // SAFETY: the caller's promise is the same.
        Ok(Side::callers(unsafe { Span::new(layout) }))
    }
}

fn hash_of(value: impl Hash) -> u32 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value) as u32
}

/// True if the axis with the smaller pitch nests within the other, as in an array or its transpose.
fn is_free_of_overlap([width, rows, slices]: [usize; 3], [row, slice]: [usize; 2]) -> bool {
    let mut axes = [(row, rows), (slice, slices)];
    axes.sort();
    let mut axes = axes.into_iter().filter(|(_, count)| *count > 1);
    axes.try_fold(width, |span, (pitch, count)| (pitch >= span).then(|| span + pitch * (count - 1))).is_some()
}
