//! Many pieces in one trip through the pipeline.

use super::Direction;
use super::pipeline::{self, DeviceSide, HostSide};
use super::route::{End, Route};
use super::sides::Scratch;
use crate::error::{Result, try_with_capacity};
use crate::framework::native::bytes::{self, Stores, copy_here};
use crate::framework::{Layout, Piece, Place, TABLE_BYTES_PER_PIECE, WIDEST_WORD};
use crate::memory::{Engine, Submission, Use, ordered};
use crate::shard::Shard;
use crate::sync::SpinLock;
use crate::sys::process::PerProcess;
use crate::trace;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

/// One trip takes this many spans, which bounds its table.
const SPANS_PER_TRIP: usize = 1 << 16;
/// Longer pieces are cut, so that the device's threads share a list evenly.
const LONGEST_SPAN: usize = 256 << 10;
/// A piece this long gains nothing from company.
const ALONE_FROM: usize = 32 << 20;

struct Span {
    inner: Place,
    host: usize,
    /// Where it ends in the packed form.
    end: usize,
}

/// Spans whose memory is valid for the length of the call.
struct Trip(Vec<Span>);

/// The list of an earlier trip, since fresh memory of this size costs more than filling it.
static SPARE_SPANS: PerProcess<SpinLock<Vec<Span>>> = PerProcess::new();

impl Drop for Trip {
    fn drop(&mut self) {
        self.0.clear();
        std::mem::swap(&mut self.0, &mut SPARE_SPANS.get().lock());
    }
}

impl Trip {
    fn new() -> Self {
        Self(std::mem::take(&mut SPARE_SPANS.get().lock()))
    }

    fn size(&self) -> usize {
        self.0.last().map_or(0, |span| span.end)
    }

    /// For each span in `packed`: its two places, its offset from the start of `packed`, and its size.
    fn parts(&self, packed: Range<usize>) -> impl Iterator<Item = (Place, usize, usize, usize)> {
        let first = self.0.partition_point(|span| span.end <= packed.start);
        let mut start = first.checked_sub(1).map_or(0, |before| self.0[before].end);
        self.0[first..].iter().map_while(move |span| {
            let (from, to) = (start.max(packed.start), span.end.min(packed.end));
            let skipped = from - std::mem::replace(&mut start, span.end);
            (from < to)
                .then(|| (span.inner.after(skipped), span.host + skipped, from - packed.start, to - from))
        })
    }

    fn count_parts(&self, packed: &Range<usize>) -> usize {
        self.0.partition_point(|span| span.end < packed.end) + 1
            - self.0.partition_point(|span| span.end <= packed.start)
    }

    /// Copies the spans, which are all of `engine`, and forgets them.
    fn run(&mut self, engine: &Engine, direction: Direction) -> Result {
        let size = self.size();
        let result = match self.0.first().map(|span| span.inner) {
            None => Ok(()),
            Some(Place::Host(_)) => {
                self.copy_on_host(direction);
                Ok(())
            }
            Some(_) if engine.device.traits.shares_host_memory => engine.submit(None, |submission| {
                self.parts(0..size).try_for_each(|(inner, host, _, size)| {
                    let (dst, src) = direction.arrange(inner, Place::Host(host));
                    // SAFETY: both are valid until the submission has finished.
                    unsafe { submission.queue.copy(dst, src, size) }
                })
            }),
            Some(_) => engine.submit(None, |submission| {
                pipeline::run(submission, direction, size, self, &Scatter::new(submission, self))
            }),
        };
        self.0.clear();
        result
    }

    fn copy_on_host(&self, direction: Direction) {
        let (size, stores) = (self.size(), Stores::for_size(self.size()));
        bytes::in_shares(size, bytes::SHARE, |share| {
            for (inner, host, _, size) in self.parts(share) {
                let (dst, src) = direction.arrange(inner.address(), host);
                // SAFETY: both are valid, and no two destinations overlap.
                unsafe { copy_here(dst, src, size, stores) };
            }
            bytes::publish(stores);
        });
    }
}

impl HostSide for Trip {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: usize, stores: Stores) -> Result {
        for (_, host, offset, size) in self.parts(packed) {
            let (dst, src) = direction.arrange(staging + offset, host);
            // SAFETY: the span is valid, and the pipeline gave this thread that much staging.
            unsafe { copy_here(dst, src, size, stores) };
        }
        Ok(())
    }
}

struct Scatter<'a> {
    trip: &'a Trip,
    scratch: Scratch,
    /// Pinned memory that no list has used yet.
    table: Cell<Option<Range<usize>>>,
}

impl<'a> Scatter<'a> {
    fn new(submission: &Submission, trip: &'a Trip) -> Self {
        // Each piece of the pipeline may cut one span in two.
        let room = (trip.0.len() + trip.size() / pipeline::SMALLEST_GRANULE + 1) * TABLE_BYTES_PER_PIECE;
        let table =
            submission.engine.device.traits.has_copy_kernels.then(|| submission.staging(room)).flatten();
        let is_aligned =
            || trip.0.iter().all(|span| (span.inner.address() | span.end).is_multiple_of(WIDEST_WORD));
        let scratch = if table.is_some() && !is_aligned() {
            Scratch::lease(submission, trip.size())
        } else {
            Scratch::NONE
        };
        Self { trip, scratch, table: Cell::new(table.map(|table| table..table + room)) }
    }

    fn take_table(&self, pieces: usize) -> Option<usize> {
        let free = self.table.take().filter(|free| free.len() >= pieces * TABLE_BYTES_PER_PIECE)?;
        self.table.set(Some(free.start + pieces * TABLE_BYTES_PER_PIECE..free.end));
        Some(free.start)
    }
}

impl DeviceSide for Scatter<'_> {
    fn enqueue(
        &self,
        submission: &Submission,
        direction: Direction,
        packed: Range<usize>,
        staging: usize,
    ) -> Result {
        self.scratch.pass(submission, direction, staging, packed.len(), |between| {
            // SAFETY: the pipeline gave this call that much staging.
            let mapped = |_| unsafe { submission.engine.context.expose(between, packed.len(), false) }.ok();
            let mapped = submission.engine.device.traits.has_copy_kernels.then_some(()).and_then(mapped);
            let between = mapped.as_ref().map_or(between, |(address, _)| Place::device(*address));
            let piece = |(inner, _, offset, size)| {
                let (dst, src) = direction.arrange(inner, between.after(offset));
                Piece { dst, src, size }
            };
            let mut pieces = self.trip.parts(packed.clone()).map(piece);
            let table = self.take_table(self.trip.count_parts(&packed)).filter(|_| between.host().is_none());
            // SAFETY: spans, scratch and table are valid until the submission has finished.
            unsafe {
                match table {
                    Some(table) => submission.queue.copy_list(&mut pieces, table),
                    None => {
                        pieces.try_for_each(|piece| submission.queue.copy(piece.dst, piece.src, piece.size))
                    }
                }
            }
        })
    }
}

/// Whether any two of the ranges share a byte.
fn any_overlap(ranges: impl ExactSizeIterator<Item = (Place, usize)> + Clone) -> Result<bool> {
    // Bare addresses sort several times faster, and settle it if no two are as close as the longest range.
    let (mut starts, mut longest) = (try_with_capacity(ranges.len())?, 0);
    starts.extend(
        ranges.clone().inspect(|range| longest = range.1.max(longest)).map(|(place, _)| place.address()),
    );
    starts.sort_unstable();
    if starts.windows(2).all(|pair| pair[1] - pair[0] >= longest) {
        return Ok(false);
    }
    let mut sorted = try_with_capacity(ranges.len())?;
    sorted.extend(ranges.filter(|(_, size)| *size > 0));
    sorted.sort_unstable_by_key(|(place, _)| *place);
    Ok(sorted.windows(2).any(|pair| pair[0].0.after(pair[0].1) > pair[1].0))
}

fn copy_alone(direction: Direction, used: &Use, host: usize) -> Result {
    let inner = End::new(Layout::linear(used.place(), used.range.len()), Some(used.allocation));
    let (dst, src) =
        direction.arrange(inner, End::new(Layout::linear(Place::Host(host), used.range.len()), None));
    Route::choose(dst, src).run(None)
}

/// Where destinations overlap, the later segment wins.
///
/// # Safety
/// Each host address is valid for the size of the use at its index until this returns.
pub unsafe fn copy_batch(
    direction: Direction,
    uses: &[Use],
    hosts: impl ExactSizeIterator<Item = usize> + Clone,
) -> Result {
    let _span = trace::span("transfer", uses.iter().map(|used| used.range.len()).sum(), || "batch".into());
    let pieces = || uses.iter().zip(hosts.clone());
    let destination = |(used, host): (&Use, usize)| {
        (direction.arrange(used.place(), Place::Host(host)).0, used.range.len())
    };
    let keeps_order = uses.len() <= 2 || any_overlap(pieces().map(destination))?;
    ordered(uses, None, || {
        let mut trips: Vec<(&Arc<Engine>, Trip)> = Vec::new();
        for (used, host) in pieces().filter(|(used, _)| !used.range.is_empty()) {
            let (place, size) = (used.place(), used.range.len());
            if keeps_order || size >= ALONE_FROM || place.overlaps(size, Place::Host(host), size) {
                copy_alone(direction, used, host)?;
                continue;
            }
            let engine = if place.host().is_some() { Engine::native() } else { used.allocation.engine() };
            let index = trips.iter().position(|(other, _)| Arc::ptr_eq(other, engine)).unwrap_or_else(|| {
                trips.push((engine, Trip::new()));
                trips.len() - 1
            });
            let trip = &mut trips[index].1;
            let before = trip.size();
            for at in (0..size).step_by(LONGEST_SPAN) {
                trip.0.push(Span {
                    inner: place.after(at),
                    host: host + at,
                    end: before + size.min(at + LONGEST_SPAN),
                });
            }
            if trip.0.len() >= SPANS_PER_TRIP {
                trip.run(engine, direction)?;
            }
        }
        trips.iter_mut().try_for_each(|(engine, trip)| trip.run(engine, direction))
    })?;
    for run in uses.chunk_by(|a, b| std::ptr::eq(a.allocation.pool(), b.allocation.pool())) {
        let (bytes_in, bytes_out) = direction.arrange(run.iter().map(|used| used.range.len()).sum(), 0);
        run[0].allocation.pool().count_traffic(&mut Shard::mine(), bytes_in, bytes_out);
    }
    Ok(())
}
