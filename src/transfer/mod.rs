//! Moving bytes between any two places.
//!
//! This module decides when a copy runs and on which thread, and `route` picks its path. `pipeline`
//! stages ordinary memory through pinned memory, for copies, batches and files alike.
#![allow(unsafe_code)]

mod across;
mod batch;
mod bus;
mod capture;
mod file;
mod fill;
mod overwrites;
mod pipeline;
mod region;
mod ring;
mod route;
mod segments;
mod sides;
mod span;
#[cfg(test)]
mod tests;
mod within;

pub use batch::copy_batch;
pub use file::copy_file;
pub use fill::fill;
pub use region::Region;
pub use within::copy_box;

use crate::error::{Error, Result};
use crate::framework::{Framework, Layout, Place};
use crate::memory::{Access, Allocation, Engine, EngineState, Use, conflicts, ordered, ordered_job};
use crate::shard::Shard;
use crate::stream::{Point, Stream, Timeline};
use crate::sync::{Mutex, SpinLock, assert_may_block, rank};
use crate::trace;
use crate::workers::Payoff;
use across::Bridge;
use route::{Endpoint, Route};
use span::Span;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Instant;

/// Less than this is done sooner than a background thread is woken for it.
const WORTH_A_THREAD: usize = 256 << 10;

/// What transfers keep for each engine.
#[derive(Default)]
struct State {
    bridge: Mutex<Bridge, { rank::BRIDGE }>,
    /// How many have been asked for.
    bounce_buffers: AtomicUsize,
    last_mid_sized_copy: SpinLock<Option<Instant>>,
    /// Of staging, for each direction.
    payoffs: [Payoff; 2],
}

impl EngineState for State {
    fn release_idle(&self) {
        *self.bridge.lock() = Bridge::Unbuilt;
    }
}

fn state_of(engine: &Engine) -> &State {
    engine.state()
}

/// Consecutive ranges of at most `step` bytes that make up `size`.
fn steps(size: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..size).step_by(step).map(move |start| start..size.min(start + step))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the caller into the library's memory.
    In,
    Out,
}

impl Direction {
    /// Orders the library's side and the caller's as destination and source.
    #[inline]
    pub fn arrange<T>(self, inner: T, outer: T) -> (T, T) {
        if self == Self::In { (inner, outer) } else { (outer, inner) }
    }

    /// How a transfer uses the library's memory.
    #[inline]
    pub fn access(self) -> Access {
        if self == Self::In { Access::Discard } else { Access::Read }
    }
}

/// One side of a copy, whose bytes are known to exist.
pub struct Side<'a> {
    span: Span<'a>,
    /// None for the caller's own memory.
    used: Option<Use<'a>>,
}

impl<'a> Side<'a> {
    #[inline]
    pub fn of(used: Use<'a>) -> Self {
        Self { span: Span::of(&used), used: Some(used) }
    }

    #[inline]
    fn callers(span: Span<'a>) -> Self {
        Self { span, used: None }
    }

    #[inline]
    fn allocation(&self) -> Option<&'a Allocation> {
        Some(self.used.as_ref()?.allocation)
    }

    #[inline]
    fn endpoint(&self) -> Endpoint<'a> {
        Endpoint::new(self.span, self.allocation())
    }
}

/// Fails unless the stream is on the device of one of the operands.
#[inline(always)]
pub fn check_stream(stream: Option<&Stream>, uses: &[Use]) -> Result {
    let Some(timeline) = stream.map(Stream::timeline) else { return Ok(()) };
    ensure!(
        uses.iter().any(|used| timeline.is_on(&used.allocation.engine().context)),
        WrongBackend,
        "the stream is on {}, and the memory on {}",
        timeline.context().device(),
        uses.iter().map(|used| used.allocation.engine().device.to_string()).collect::<Vec<_>>().join(" and ")
    );
    Ok(())
}

/// Counts bytes that enter or leave a backend's memory; within one, those that cross its bus.
#[inline(always)]
fn count_traffic(dst: Option<&Allocation>, src: Option<&Allocation>, size: usize) {
    let is_one_pool = dst.zip(src).is_some_and(|(dst, src)| std::ptr::eq(dst.pool(), src.pool()));
    let is_host = |side: Option<&Allocation>| side.is_none_or(|side| side.place.host().is_some());
    if is_one_pool && is_host(dst) == is_host(src) {
        return;
    }
    let mut shard = Shard::mine();
    for (side, bytes_in, bytes_out) in [(dst, size, 0), (src, 0, size)] {
        if let Some(allocation) = side.filter(|_| !is_one_pool || !is_host(side)) {
            allocation.pool().count_traffic(&mut shard, bytes_in, bytes_out);
        }
    }
}

/// Runs `start` under a name in the trace, and counts its traffic. None stands for the caller's side.
#[inline(always)]
fn accounted(
    dst: Option<&Allocation>,
    src: Option<&Allocation>,
    size: usize,
    name: impl FnOnce() -> String,
    start: impl FnOnce() -> Result,
) -> Result {
    let _span = trace::span("transfer", size, name);
    start()?;
    count_traffic(dst, src, size);
    Ok(())
}

#[cold]
fn copy_name(dst: Option<&Allocation>, src: Option<&Allocation>) -> String {
    let name = |side: Option<&Allocation>| side.map_or("host", |side| side.engine().device.framework.name());
    format!("{} to {}", name(src), name(dst))
}

/// The thread on which a stream does host work, if this work is worth sending there.
fn background<'a>(stream: Option<&'a Stream>, uses: &[Use], size: usize) -> Option<&'a Timeline> {
    let is_native = |stream: &Stream| stream.timeline().context().device().framework == Framework::Native;
    stream
        .filter(|stream| is_native(stream) || size >= WORTH_A_THREAD || !conflicts(uses).is_empty())?
        .host_timeline()
}

/// A checked copy with its route.
pub struct Transfer<'a> {
    dst: Side<'a>,
    src: Side<'a>,
    route: Route<'a>,
}

impl<'a> Transfer<'a> {
    /// Both sides have the same extent.
    #[inline(always)]
    pub fn new(mut dst: Side<'a>, mut src: Side<'a>) -> Self {
        Span::simplify_pair(&mut dst.span, &mut src.span);
        Self { route: Route::choose(dst.endpoint(), src.endpoint()), dst, src }
    }

    /// Runs `start` with the copy's uses, and accounts for it.
    #[inline(always)]
    fn accounted(&self, start: impl FnOnce(&[Use]) -> Result) -> Result {
        let both;
        let uses = match (&self.src.used, &self.dst.used) {
            (Some(src), Some(dst)) => {
                both = [src.clone(), dst.clone()];
                &both
            }
            (None, one) | (one, None) => one.as_slice(),
        };
        let (dst, src) = (self.dst.allocation(), self.src.allocation());
        accounted(dst, src, self.dst.span.size(), || copy_name(dst, src), || start(uses))
    }

    /// Without a stream, returns when the copy is done. The caller's memory is free on return.
    #[inline(never)]
    pub fn start(&self, stream: Option<&Stream>) -> Result {
        self.accounted(|uses| {
            check_stream(stream, uses)?;
            match stream {
                _ if self.dst.span.size() == 0 => Ok(()),
                None => self.run_blocking(uses),
                Some(stream) if self.src.used.is_none() => self.start_from_caller(uses, stream),
                Some(stream) => self.start_on(uses, stream),
            }
        })
    }

    #[inline(always)]
    fn run_blocking(&self, uses: &[Use]) -> Result {
        ordered(uses, None, || self.route.run(None))
    }

    #[inline]
    fn start_on(&self, uses: &[Use], stream: &Stream) -> Result {
        let main = stream.timeline();
        if main.queue().is_capturing() {
            return capture::record_copy(&self.route, uses, main);
        }
        if self.route.is_direct_on(main) {
            return ordered(uses, Some(main), || self.route.run(Some(main)));
        }
        match background(Some(stream), uses, self.dst.span.size()) {
            Some(thread) => {
                // Zeros for the device go to its own queue, where they do not hold the caller up.
                for used in uses {
                    if used.place().host().is_none() && main.is_on(&used.allocation.engine().context) {
                        used.queue_zeros(main)?;
                    }
                }
                self.as_job(uses, thread, |outcome| outcome)
            }
            None if self.route.is_upload_on(main) => self.upload_after_source(uses, main),
            None => self.run_blocking(uses),
        }
    }

    /// The pipeline reads its source within the call, and leaves the rest in the queue.
    fn upload_after_source(&self, uses: &[Use], on: &Timeline) -> Result {
        let (src, dst) = uses.split_at(uses.len() - 1);
        ordered(src, None, || ordered(dst, Some(on), || self.route.run_staged(Some(on))))
    }

    #[inline(never)]
    fn start_from_caller(&self, uses: &[Use], stream: &Stream) -> Result {
        if stream.timeline().queue().is_capturing() {
            return Err(capture::refusal("it takes the caller's bytes now; use co_copy from pinned memory"));
        }
        if !self.route.dst.is_host() {
            return self.upload_after_source(uses, stream.timeline());
        }
        // Host memory takes the bytes at once, unless that means waiting; then they are set aside.
        let thread = (!conflicts(uses).is_empty()).then(|| stream.host_timeline()).flatten();
        match thread {
            Some(thread) => ordered(uses, Some(thread), || self.route.run_staged(Some(thread))),
            None => self.run_blocking(uses),
        }
    }

    fn as_job(
        &self,
        uses: &[Use],
        thread: &Timeline,
        report: impl FnOnce(Result) -> Result + Send + 'static,
    ) -> Result {
        // The job holds engines but no allocation, so that freeing adopted memory waits for it.
        let sides = [self.route.dst, self.route.src]
            .map(|side| (*side.span, Arc::clone(side.engine), side.is_pinned));
        ordered_job(uses, thread, move |waited| {
            let [dst, src] = sides.each_ref().map(|(layout, engine, is_pinned)| {
                // SAFETY: the job's uses are recorded, so its bytes are not reused until it is over.
                Endpoint { span: unsafe { Span::new(*layout) }, engine, is_pinned: *is_pinned }
            });
            let _span = trace::span("transfer", dst.span.size(), || "background copy".into());
            let copy = || Route::choose(dst, src).run(None);
            // Evicting from this thread could wait for a move that is queued behind this job.
            let again = |error: Error| {
                error.refused_bytes().ok_or(error)?;
                [dst, src].iter().for_each(|side| side.engine.return_finished_idle());
                copy()
            };
            report(waited.and_then(|()| copy().or_else(again)))
        })
    }

    /// Whether `timeline`'s queue can do all of it by itself, the waits included.
    pub fn is_prompt_on(&self, timeline: &Timeline) -> bool {
        let own = timeline.context().device().framework;
        let is_foreign = |point: &Point| {
            own != Framework::Native
                && point.framework().is_some_and(|other| other != own)
                && !point.is_over()
        };
        let waits = |side: &Side| conflicts(side.used.as_slice()).iter().any(is_foreign);
        self.route.is_direct_on(timeline) && !waits(&self.dst) && !waits(&self.src)
    }

    /// Runs the copy, which is not empty, on the thread of a native timeline. Its outcome goes to
    /// `report` and not to the timeline.
    pub fn start_on_thread(&self, thread: &Timeline, report: impl FnOnce(Result) + Send + 'static) -> Result {
        self.accounted(|uses| {
            self.as_job(uses, thread, |outcome| {
                report(outcome);
                Ok(())
            })
        })
    }
}

/// Between a range of the library's memory and the caller's.
///
/// # Safety
/// `host` is valid for the range's size until this returns.
#[inline(always)]
pub unsafe fn copy_with_caller(
    direction: Direction,
    used: Use,
    host: usize,
    stream: Option<&Stream>,
) -> Result {
    let size = used.range.len();
    // SAFETY: the caller vouches for its memory, and no work on it stays queued.
    let outer = move || unsafe { Span::new(Layout::linear(Place::Host(host), size)) };
    // A small blocking copy needs no route, whose cost would show.
    if stream.is_none() && used.place().host().is_none() && (1..=bus::SMALL_COPY).contains(&size) {
        let (dst, src) = direction.arrange::<Option<&Allocation>>(Some(used.allocation), None);
        let copy =
            || bus::copy_by_driver(used.allocation.engine(), direction, Span::of(&used), outer(), true);
        let start = || ordered(std::slice::from_ref(&used), None, copy);
        return accounted(dst, src, size, || copy_name(dst, src), start);
    }
    let (dst, src) = direction.arrange(Side::of(used), Side::callers(outer()));
    Transfer::new(dst, src).start(stream)
}

/// Between two ranges of one size.
#[inline(always)]
pub fn copy_linear(dst: Use, src: Use, stream: Option<&Stream>) -> Result {
    // The commonest copy to queue needs no route. A graph records it as it is, and it is no traffic.
    if let Some(on) = stream.map(Stream::timeline) {
        let (to, from, size) = (Span::of(&dst), Span::of(&src), dst.range.len());
        let (allocation, pool): (&Allocation, _) = (dst.allocation, dst.allocation.pool());
        if to.place.host().or(from.place.host()).is_none()
            && std::ptr::eq(pool, src.allocation.pool())
            && on.is_on(&pool.engine.context)
            && (1..=from.size()).contains(&size)
            && !within::may_overlap(&pool.engine, to, from)
        {
            assert_may_block();
            let _span = trace::span("transfer", size, || copy_name(Some(allocation), Some(allocation)));
            let (to, from) = (to.place, from.place);
            // SAFETY: both are spans of this size on this queue's device, and apart.
            return ordered(&[src, dst], Some(on), || unsafe { on.queue().copy(to, from, size) });
        }
    }
    Transfer::new(Side::of(dst), Side::of(src)).start(stream)
}
