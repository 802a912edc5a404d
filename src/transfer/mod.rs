//! Moving bytes between any two places.
//!
//! `route` picks the way and runs it, `pipeline` stages ordinary memory through pinned memory for
//! all of copies, batches and files, and this module decides when and on which thread.
#![allow(unsafe_code)]

mod across;
mod batch;
mod direct;
mod file;
mod fill;
mod pipeline;
mod region;
mod route;
mod sides;
mod within;

pub use batch::copy_batch;
pub use file::copy_file;
pub use fill::fill;
pub use region::Region;
pub use within::copy_box;

use crate::error::{Result, Status};
use crate::framework::{Framework, Layout, Place};
use crate::memory::{Access, Allocation, Engine, Use, conflicts, ordered, ordered_job};
use crate::shard::Shard;
use crate::stream::{Point, Stream, Timeline};
use crate::trace;
use route::{End, Route};
use std::sync::Arc;

/// Less than this is done sooner than a background thread is woken for it.
const WORTH_A_THREAD: usize = 256 << 10;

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
    layout: Layout,
    /// None for the caller's own memory.
    used: Option<Use<'a>>,
}

impl<'a> Side<'a> {
    #[inline]
    pub fn of(used: Use<'a>) -> Self {
        Self { layout: Layout::linear(used.place(), used.range.len()), used: Some(used) }
    }

    /// # Safety
    /// The bytes are valid, and for a destination writable, until the copy returns.
    #[inline]
    pub unsafe fn callers(layout: Layout) -> Self {
        Self { layout, used: None }
    }

    fn allocation(&self) -> Option<&'a Allocation> {
        self.used.as_ref().map(|used| used.allocation)
    }

    #[inline]
    fn end(&self) -> End<'a> {
        End::new(self.layout, self.allocation())
    }

    fn name(&self) -> &'static str {
        self.allocation().map_or("host", |allocation| allocation.engine().device.framework.name())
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
        Layout::simplify_pair(&mut dst.layout, &mut src.layout);
        Self { route: Route::choose(dst.end(), src.end()), dst, src }
    }

    /// Runs `start` with the copy's uses, and accounts for it.
    #[inline(always)]
    fn accounted(&self, start: impl FnOnce(&[Use]) -> Result) -> Result {
        let size = self.dst.layout.size();
        let _span = trace::span("transfer", size, || format!("{} to {}", self.src.name(), self.dst.name()));
        let both;
        let uses = match (&self.src.used, &self.dst.used) {
            (Some(src), Some(dst)) => {
                both = [src.clone(), dst.clone()];
                &both
            }
            (None, one) | (one, None) => one.as_slice(),
        };
        start(uses).map(|()| count_traffic(self.dst.allocation(), self.src.allocation(), size))
    }

    /// Without a stream, returns when the copy is done. The caller's memory is free on return.
    #[inline(never)]
    pub fn start(&self, stream: Option<&Stream>) -> Result {
        self.accounted(|uses| {
            check_stream(stream, uses)?;
            let size = self.dst.layout.size();
            let Some(stream) = stream.filter(|_| size > 0) else {
                return if size == 0 { Ok(()) } else { ordered(uses, None, || self.route.run(None)) };
            };
            let main = stream.timeline();
            if self.src.used.is_none() {
                return self.start_from_caller(uses, stream);
            }
            if self.route.is_direct_on(main) {
                return ordered(uses, Some(main), || self.route.run(Some(main)));
            }
            match background(Some(stream), uses, size) {
                Some(thread) => {
                    // Zeros for the device go to its own queue, where they do not hold the caller up.
                    let is_on_main = |used: &&Use| {
                        used.place().host().is_none() && main.is_on(&used.allocation.engine().context)
                    };
                    uses.iter().filter(is_on_main).try_for_each(|used| used.queue_zeros(main))?;
                    self.as_job(uses, thread, |outcome| outcome)
                }
                None if self.route.is_upload_on(main) => self.upload_after_source(uses, main),
                None => ordered(uses, None, || self.route.run(None)),
            }
        })
    }

    /// The pipeline reads its source within the call, and leaves the rest in the queue.
    fn upload_after_source(&self, uses: &[Use], on: &Timeline) -> Result {
        let (src, dst) = uses.split_at(uses.len() - 1);
        ordered(src, None, || ordered(dst, Some(on), || self.route.run_staged(Some(on))))
    }

    #[inline(never)]
    fn start_from_caller(&self, uses: &[Use], stream: &Stream) -> Result {
        if self.dst.layout.place.host().is_none() {
            return self.upload_after_source(uses, stream.timeline());
        }
        // Host memory takes the bytes at once, unless that means waiting; then they are set aside.
        let thread = (!conflicts(uses).is_empty()).then(|| stream.host_timeline()).flatten();
        let set_aside = |thread| ordered(uses, Some(thread), || self.route.run_staged(Some(thread)));
        thread.map_or_else(|| ordered(uses, None, || self.route.run(None)), set_aside)
    }

    fn as_job(
        &self,
        uses: &[Use],
        thread: &Timeline,
        report: impl FnOnce(Result) -> Result + Send + 'static,
    ) -> Result {
        // The job holds engines but no allocation, so that freeing adopted memory waits for it.
        let detach = |end: End| (end.layout, end.engine.clone(), end.is_pinned);
        let (dst, src) = (detach(self.dst.end()), detach(self.src.end()));
        ordered_job(uses, thread, move |waited| {
            let _span = trace::span("transfer", dst.0.size(), || "background copy".into());
            fn attach((layout, engine, is_pinned): &(Layout, Arc<Engine>, bool)) -> End<'_> {
                End { layout: *layout, engine, is_pinned: *is_pinned }
            }
            report(waited.and_then(|()| Route::choose(attach(&dst), attach(&src)).run(None)))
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
    let (place, size, engine) = (used.place(), used.range.len(), used.allocation.engine());
    if stream.is_none()
        && place.host().is_none()
        && size.wrapping_sub(1) < direct::ALWAYS_UP_TO
        && !trace::is_on()
    {
        match ordered(std::slice::from_ref(&used), None, || {
            direct::copy(engine, direction, place, host, size)
        }) {
            Err(error) if error.status() == Status::Unsupported => {}
            result => {
                let (dst, src) = direction.arrange(Some(used.allocation), None);
                return result.map(|()| count_traffic(dst, src, size));
            }
        }
    }
    // SAFETY: the caller's promise is the same.
    let outer = unsafe { Side::callers(Layout::linear(Place::Host(host), used.range.len())) };
    let (dst, src) = direction.arrange(Side::of(used), outer);
    Transfer::new(dst, src).start(stream)
}

/// Between two ranges of one size.
#[inline(always)]
pub fn copy_linear(dst: Use, src: Use, stream: Option<&Stream>) -> Result {
    let (to, from, size) = (dst.place(), src.place(), dst.range.len());
    let is_on_device = |timeline: &&Timeline| {
        let pool = dst.allocation.pool();
        to.host().or(from.host()).is_none()
            && std::ptr::eq(pool, src.allocation.pool())
            && timeline.is_on(&pool.engine.context)
    };
    // The commonest copy to queue needs no route, and its cost is all in the call.
    match stream.map(Stream::timeline).filter(is_on_device) {
        Some(on) if size > 0 && !to.overlaps(size, from, size) && !trace::is_on() => {
            // SAFETY: both ranges are apart and of this queue's device, and their uses are recorded.
            ordered(&[src, dst], Some(on), || unsafe { on.queue().copy(to, from, size) })
        }
        _ => Transfer::new(Side::of(dst), Side::of(src)).start(stream),
    }
}
