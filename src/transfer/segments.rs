//! A list of small copies for one engine, as the two sides of the pipeline.

use super::Direction;
use super::pipeline::{self, DeviceSide};
use super::ring::HostSide;
use super::sides::Packer;
use super::span::Span;
use crate::error::{Result, Status};
use crate::framework::native::bytes::{self, Stores, copy_here};
use crate::framework::{Piece, Place, TABLE_BYTES_PER_PIECE, WIDEST_WORD};
use crate::memory::{Engine, Submission};
use crate::sync::{SpinLock, assert_may_block};
use crate::sys::process::PerProcess;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

/// A list with this many segments is run, which bounds its table.
const MOST_SEGMENTS: usize = 1 << 16;
/// Longer copies are cut, so that the device's threads share a list evenly.
const LONGEST_SEGMENT: usize = 256 << 10;

struct Segment {
    inner: Place,
    host: usize,
    /// Where it ends in the packed form.
    end: usize,
}

/// Each segment stands for two spans. No two destinations overlap.
pub struct SegmentList<'a>(Vec<Segment>, PhantomData<Span<'a>>);

/// The storage of an earlier list, since fresh memory of this size costs more than filling it.
static SPARE_STORAGE: PerProcess<SpinLock<Vec<Segment>>> = PerProcess::new();

impl Drop for SegmentList<'_> {
    fn drop(&mut self) {
        self.0.clear();
        std::mem::swap(&mut self.0, &mut SPARE_STORAGE.get().lock());
    }
}

impl<'a> SegmentList<'a> {
    pub fn new() -> Self {
        Self(std::mem::take(&mut SPARE_STORAGE.get().lock()), PhantomData)
    }

    /// Adds a copy between two linear spans.
    #[inline(always)]
    pub fn push(&mut self, inner: Span<'a>, host: Span<'a>) {
        let (before, size, mut start) = (self.size(), inner.extent[0].min(host.extent[0]), 0);
        while start < size {
            let end = size.min(start + LONGEST_SEGMENT);
            self.0.push(Segment {
                inner: inner.place.after(start),
                host: host.place.address() + start,
                end: before + end,
            });
            start = end;
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST_SEGMENTS
    }

    fn size(&self) -> usize {
        self.0.last().map_or(0, |segment| segment.end)
    }

    /// For each segment in `packed`: its two places, its offset from the start of `packed`, and its size.
    fn parts(&self, packed: Range<usize>) -> impl Iterator<Item = (Place, usize, usize, usize)> {
        let first = self.0.partition_point(|segment| segment.end <= packed.start);
        let mut start = first.checked_sub(1).map_or(0, |before| self.0[before].end);
        self.0[first..].iter().map_while(move |segment| {
            let (from, to) = (start.max(packed.start), segment.end.min(packed.end));
            let skipped = from - std::mem::replace(&mut start, segment.end);
            (from < to).then(|| {
                (segment.inner.after(skipped), segment.host + skipped, from - packed.start, to - from)
            })
        })
    }

    fn count_parts(&self, packed: &Range<usize>) -> usize {
        self.0.partition_point(|segment| segment.end < packed.end) + 1
            - self.0.partition_point(|segment| segment.end <= packed.start)
    }

    /// Copies the segments, which are all of `engine`, and forgets them.
    pub fn run(&mut self, engine: &Engine, direction: Direction) -> Result {
        let size = self.size();
        match self.0.first().map(|segment| segment.inner) {
            None => {}
            Some(Place::Host(_)) => self.copy_on_host(direction),
            Some(_) if engine.device.traits.shares_host_memory => engine.submit(None, |submission| {
                self.parts(0..size).try_for_each(|(inner, host, _, size)| {
                    let (dst, src) = direction.arrange(inner, Place::Host(host));
                    // SAFETY: both lie in the segment's spans.
                    unsafe { submission.queue.copy(dst, src, size) }
                })
            })?,
            Some(_) => engine.submit(None, |submission| {
                pipeline::run(submission, direction, size, self, &Scatter::new(submission, self)).map(drop)
            })?,
        }
        self.0.clear();
        Ok(())
    }

    fn copy_on_host(&self, direction: Direction) {
        assert_may_block();
        let (size, stores) = (self.size(), Stores::for_size(self.size()));
        bytes::in_shares(size, bytes::SHARE, |share| {
            for (inner, host, _, size) in self.parts(share) {
                let (dst, src) = direction.arrange(inner.address(), host);
                // SAFETY: both lie in the segment's spans, and no two destinations overlap.
                unsafe { copy_here(dst, src, size, stores) };
            }
            bytes::publish(stores);
        });
    }
}

impl HostSide for SegmentList<'_> {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: Span, stores: Stores) -> Result {
        let staging = staging.slice(0..packed.len()).place.address();
        for (_, host, offset, size) in self.parts(packed) {
            let (dst, src) = direction.arrange(staging + offset, host);
            // SAFETY: one lies in the segment's span, and the other in the staging span.
            unsafe { copy_here(dst, src, size, stores) };
        }
        Ok(())
    }
}

/// The device's side of a list.
struct Scatter<'a> {
    list: &'a SegmentList<'a>,
    packer: Packer<'a>,
    /// Pinned memory for `Queue::copy_list` that no call has used yet.
    table: Cell<Option<Span<'a>>>,
}

impl<'a> Scatter<'a> {
    fn new(submission: &'a Submission<'a>, list: &'a SegmentList) -> Self {
        // Each piece of the pipeline may cut one segment in two.
        let room = (list.0.len() + list.size() / pipeline::SMALLEST_GRANULE + 1) * TABLE_BYTES_PER_PIECE;
        let has_kernels = submission.engine.device.traits.has_copy_kernels;
        let table = if has_kernels { Span::staging(submission, room) } else { None };
        let is_aligned =
            |segment: &Segment| (segment.inner.address() | segment.end).is_multiple_of(WIDEST_WORD);
        let wants_scratch = table.is_some() && !list.0.iter().all(is_aligned);
        Self { list, packer: Packer::new(submission, list.size(), wants_scratch), table: Cell::new(table) }
    }

    fn take_table(&self, pieces: usize) -> Option<usize> {
        let size = pieces * TABLE_BYTES_PER_PIECE;
        let free = self.table.take().filter(|free| free.size() >= size)?;
        self.table.set(Some(free.slice(size..free.size())));
        Some(free.place.address())
    }

    /// Queues the copies between the segments in `packed` and their packed form in `buffer`.
    fn rearrange(&self, direction: Direction, packed: Range<usize>, buffer: Span) -> Result {
        let (submission, buffer) = (self.packer.submission, buffer.slice(0..packed.len()));
        let has_kernels = submission.engine.device.traits.has_copy_kernels;
        let buffer = if has_kernels { buffer.mapped(submission).unwrap_or(buffer) } else { buffer };
        let mut pieces = self.list.parts(packed.clone()).map(|(inner, _, offset, size)| {
            let (dst, src) = direction.arrange(inner, buffer.place.after(offset));
            Piece { dst, src, size }
        });
        if let (Some(table), None) = (self.take_table(self.list.count_parts(&packed)), buffer.place.host()) {
            // SAFETY: the pieces lie in spans, and the table has room for them all.
            match unsafe { submission.queue.copy_list(&mut pieces, table) } {
                Err(error) if error.status() == Status::Unsupported => {}
                result => return result,
            }
        }
        // SAFETY: the pieces lie in spans.
        pieces.try_for_each(|piece| unsafe { submission.queue.copy(piece.dst, piece.src, piece.size) })
    }
}

impl DeviceSide for Scatter<'_> {
    fn enqueue(&self, direction: Direction, packed: Range<usize>, staging: Span) -> Result {
        self.packer.pass(direction, staging, |buffer| self.rearrange(direction, packed, buffer))
    }
}
