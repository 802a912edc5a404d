//! A queue with a clock, and points on it.
//!
//! The clock counts marks: fences, and waits for the whole queue. It advances before the mark is
//! made, and an operation reads it after it was queued. So the mark numbered `clock + 1` is behind
//! that operation whoever makes it, and naming a point needs no lock and no driver call.

use crate::error::Result;
use crate::framework::{Context, Fence, Framework, Queue, insist};
use crate::process::PerProcess;
use crate::registry::{Handle, Kind, SharedRegistry};
use crate::shard::Shard;
use crate::sync::{AtomicU64, Mutex, poll};
use crate::trace;
use once_cell::sync::OnceCell;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A timeline leaves this table only when its work is done.
static TIMELINES: SharedRegistry<Timeline, { Kind::Timeline as u8 }> = SharedRegistry::new();

/// The tick of a closed timeline's last mark, and of raw use that has not ended.
const END: u64 = u64::MAX;
/// Finished fences are looked for when this many have piled up.
const FENCE_BATCH: usize = 64;
/// After this many operations that nobody has waited for, only every few get a fence of their own.
const FENCED_UNHEEDED: usize = 64;
const FENCE_SPACING: usize = 16;
const REMEMBERED_WAITS: usize = 8;

/// Everything that was queued on a timeline before its mark number `tick`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub timeline: Handle,
    pub tick: u64,
}

impl Point {
    pub const NONE: Self = Self { timeline: Handle::NONE, tick: 0 };

    /// Stands for all that is queued until `ended` is called.
    #[inline]
    pub fn open(timeline: Handle) -> Self {
        Self { timeline, tick: END }
    }

    #[inline]
    pub fn is_none(self) -> bool {
        self.timeline == Handle::NONE
    }

    #[inline]
    pub fn is_open(self) -> bool {
        self.tick == END
    }

    /// Fixes an open point at the present. `NONE` if the work is known to be done.
    #[inline]
    pub fn ended(self, held: &Shard) -> Self {
        match TIMELINES.peek(self.timeline, held) {
            Some(timeline) if timeline.done() < self.tick => {
                if self.is_open() {
                    timeline.now()
                } else {
                    self
                }
            }
            _ => Self::NONE,
        }
    }

    /// May ask the driver. Work that failed counts as not over, so that only `settle` gives it up.
    pub fn is_over(self) -> bool {
        TIMELINES.find(self.timeline).is_none_or(|timeline| timeline.has_reached(self.tick).unwrap_or(false))
    }

    /// None if its work is done.
    pub fn framework(self) -> Option<Framework> {
        TIMELINES.peek(self.timeline, &Shard::mine()).map(|timeline| timeline.context.device().framework)
    }

    pub fn wait(self) -> Result {
        TIMELINES.find(self.timeline).map_or(Ok(()), |timeline| timeline.wait(self.tick))
    }

    /// Waits in order to reuse memory, for which failed work is as good as finished work.
    pub fn settle(self) {
        let _ = insist(|| self.wait());
    }

    /// A fence behind the point, or None if it is done.
    pub fn fence(self) -> Result<Option<Arc<dyn Fence>>> {
        let Some(timeline) = TIMELINES.find(self.timeline) else { return Ok(None) };
        Ok(timeline.fence_for(self.tick, Asker::Queue)?.map(|mark| mark.1))
    }
}

/// At most one point for each timeline.
#[derive(Default)]
pub struct Points(SmallVec<[Point; 4]>);

impl Points {
    #[inline]
    pub fn add(&mut self, point: Point) {
        match self.0.iter_mut().find(|held| held.timeline == point.timeline) {
            Some(held) => held.tick = held.tick.max(point.tick),
            None if point.is_none() => {}
            None => self.0.push(point),
        }
    }

    pub fn pop(&mut self) -> Option<Point> {
        self.0.pop()
    }

    /// One point of `context` that stands for them all, if the waits between them allow it.
    pub fn joined(&self, context: &Arc<dyn Context>) -> Option<Point> {
        self.0.iter().find_map(|last| {
            let timeline = TIMELINES.find(last.timeline).filter(|timeline| timeline.is_on(context))?;
            let waits = &timeline.marks.lock().waits;
            let mut others = self.0.iter().filter(|other| other.timeline != last.timeline);
            let tick = others.try_fold(last.tick, |tick, other| Some(tick.max(waited_at(waits, *other)?)))?;
            Some(Point { tick, ..*last })
        })
    }
}

impl std::ops::Deref for Points {
    type Target = [Point];
    fn deref(&self) -> &[Point] {
        &self.0
    }
}

type Mark = (u64, Arc<dyn Fence>);

#[derive(Default)]
struct Marks {
    fences: VecDeque<Mark>,
    prune_at: usize,
    /// Points of other timelines that this one has waited for, and at which tick of its own.
    waits: VecDeque<(Point, u64)>,
}

fn waited_at(waits: &VecDeque<(Point, u64)>, point: Point) -> Option<u64> {
    waits
        .iter()
        .find(|(waited, _)| waited.timeline == point.timeline && waited.tick >= point.tick)
        .map(|wait| wait.1)
}

#[derive(PartialEq)]
enum Asker {
    Queue,
    Host,
    Poll,
}

pub struct Timeline {
    handle: Handle,
    /// Equal for timelines that the caller sees as one stream.
    identity: u64,
    clock: AtomicU64,
    done: AtomicU64,
    /// Someone has had to wait for a fence that was recorded late.
    is_watched: AtomicBool,
    /// Operations since someone last had to wait for one.
    unheeded: AtomicUsize,
    siblings: Arc<AtomicUsize>,
    marks: Mutex<Marks>,
    queue: Box<dyn Queue>,
    context: Arc<dyn Context>,
}

impl Timeline {
    /// A companion takes the identity of the timeline that it serves.
    pub(super) fn open(
        context: Arc<dyn Context>,
        queue: Box<dyn Queue>,
        siblings: Arc<AtomicUsize>,
        serves: Option<&Self>,
    ) -> Result<Arc<Self>> {
        // CUDA has two names for its legacy stream, 0 and 1.
        let identity = serves.map(Self::identity).or_else(|| queue.raw().ok().map(|raw| raw.max(1) as u64));
        let mut parts = Some((context, queue, siblings));
        TIMELINES.insert_with(|handle| {
            let (context, queue, siblings) = parts.take().expect("called once");
            siblings.fetch_add(1, Relaxed);
            Self {
                handle,
                identity: identity.unwrap_or(handle.0),
                clock: AtomicU64::new(0),
                done: AtomicU64::new(0),
                is_watched: false.into(),
                unheeded: 0.into(),
                siblings,
                marks: Mutex::default(),
                queue,
                context,
            }
        })
    }

    #[inline]
    pub fn identity(&self) -> u64 {
        self.identity
    }

    pub(super) fn identity_of(handle: Handle, held: &Shard) -> Option<u64> {
        TIMELINES.peek(handle, held).map(|timeline| timeline.identity)
    }

    /// Whether the point with this tick is behind `other` too.
    pub(super) fn covers(&self, tick: u64, other: Point) -> bool {
        waited_at(&self.marks.lock().waits, other).is_some_and(|waited| waited <= tick)
    }

    /// Makes the last mark. The queue is not used again, so a borrowed one may go.
    pub(super) fn close(&self) {
        self.siblings.fetch_sub(1, Relaxed);
        let mut marks = self.marks.lock();
        if !self.queue.is_idle() {
            match self.queue.record() {
                Ok(fence) => return marks.fences.push_back((END, fence)),
                Err(_) => drop(insist(|| self.queue.finish())),
            }
        }
        self.done.store(END, SeqCst);
    }

    /// The point behind all of a closed timeline's work.
    pub(super) fn end(&self) -> Point {
        Point::open(self.handle)
    }

    pub(super) fn forget(&self) {
        let _ = TIMELINES.remove(self.handle);
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    #[inline]
    pub fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    #[inline]
    pub fn context(&self) -> &Arc<dyn Context> {
        &self.context
    }

    #[inline]
    pub fn is_on(&self, context: &Arc<dyn Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }

    /// The latest tick that is known to be done.
    #[inline]
    pub fn done(&self) -> u64 {
        self.done.load(SeqCst)
    }

    /// The point behind everything queued so far.
    #[inline]
    pub fn now(&self) -> Point {
        Point { timeline: self.handle, tick: self.clock.load(SeqCst) + 1 }
    }

    /// The point of an operation that was just queued. Where others are likely to wait for it, its
    /// fence is recorded at once: a late one would make them wait for later work too.
    #[inline]
    pub fn stamp(&self) -> Point {
        let point = self.now();
        if self.siblings.load(Relaxed) > 1 || self.is_watched.load(Relaxed) {
            // Threads that race may lose a count, which only shifts the next fence.
            let unheeded = self.unheeded.load(Relaxed);
            self.unheeded.store(unheeded + 1, Relaxed);
            if unheeded < FENCED_UNHEEDED || unheeded.is_multiple_of(FENCE_SPACING) {
                // If this fails, whoever needs the fence records it and hears why.
                let _ = self.mark(&mut self.marks.lock());
            }
        }
        point
    }

    fn advance(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst) + 1
    }

    #[inline(never)]
    fn mark(&self, marks: &mut Marks) -> Result {
        if marks.fences.len() >= marks.prune_at.max(FENCE_BATCH) {
            let finished = marks.fences.partition_point(|(_, fence)| fence.is_done().unwrap_or(false));
            if let Some((tick, _)) = marks.fences.drain(..finished).next_back() {
                self.done.fetch_max(tick, SeqCst);
            }
            marks.prune_at = marks.fences.len() + FENCE_BATCH.max(marks.fences.len() / 2);
        }
        let tick = self.advance();
        marks.fences.push_back((tick, self.queue.record()?));
        Ok(())
    }

    fn fence_for(&self, tick: u64, asker: Asker) -> Result<Option<Mark>> {
        let mut marks = self.marks.lock();
        let done = self.done();
        if done >= tick {
            return Ok(None);
        }
        if asker != Asker::Poll {
            self.unheeded.store(0, Relaxed);
        }
        let finished = marks.fences.partition_point(|mark| mark.0 <= done);
        marks.fences.drain(..finished);
        let index = marks.fences.partition_point(|mark| mark.0 < tick);
        if let Some(mark) = marks.fences.get(index) {
            return Ok(Some(mark.clone()));
        }
        if asker != Asker::Queue {
            let tick = self.advance();
            if self.queue.is_idle() {
                self.done.fetch_max(tick, SeqCst);
                return Ok(None);
            }
        }
        if asker != Asker::Poll {
            self.is_watched.store(true, Relaxed);
        }
        self.mark(&mut marks)?;
        Ok(marks.fences.back().cloned())
    }

    fn has_reached(&self, tick: u64) -> Result<bool> {
        let Some((tick, fence)) = self.fence_for(tick, Asker::Poll)? else { return Ok(true) };
        let is_done = fence.is_done()?;
        if is_done {
            self.done.fetch_max(tick, SeqCst);
        }
        Ok(is_done)
    }

    fn wait(&self, tick: u64) -> Result {
        // Accepted work still runs when the driver has no fence left to give.
        let wait_without_fence = |_: &_| {
            let marks = self.marks.lock();
            if marks.fences.back().is_none_or(|mark| mark.0 != END) && self.done() != END {
                let _ = self.finish();
            }
        };
        let mark = self.fence_for(tick, Asker::Host).inspect_err(wait_without_fence)?;
        mark.map_or(Ok(()), |(tick, fence)| self.block(tick, || fence.wait()))
    }

    fn block(&self, tick: u64, wait: impl FnOnce() -> Result) -> Result {
        let _span = trace::span("wait", 0, || format!("wait for {}", self.context.device()));
        wait().map(|()| _ = self.done.fetch_max(tick, SeqCst))
    }

    /// Waits for everything queued so far. Only for a timeline that is open.
    pub fn finish(&self) -> Result {
        self.block(self.advance(), || self.queue.finish())
    }

    /// Orders later work behind `point`. Blocks if the queue cannot wait for that framework.
    pub fn wait_for(&self, point: Point) -> Result {
        if point.timeline == self.handle || waited_at(&self.marks.lock().waits, point).is_some() {
            return Ok(());
        }
        let Some(other) = TIMELINES.find(point.timeline) else { return Ok(()) };
        let Some((tick, fence)) = other.fence_for(point.tick, Asker::Queue)? else { return Ok(()) };
        if !self.queue.wait(&fence)? {
            return other.block(tick, || fence.wait());
        }
        let waits = &mut self.marks.lock().waits;
        if waits.len() == REMEMBERED_WAITS {
            waits.pop_front();
        }
        waits.push_back((Point { tick, ..point }, self.now().tick));
        Ok(())
    }
}

/// Gives threads that run queued work on the CPU time to finish before the process takes their
/// drivers apart. CUDA copes by itself, and work that is stuck must not keep the process alive.
pub extern "C" fn drain_at_exit() {
    static DEADLINE: PerProcess<OnceCell<Instant>> = PerProcess::new();
    let deadline = *DEADLINE.get().get_or_init(|| Instant::now() + Duration::from_secs(4));
    for timeline in TIMELINES.handles().filter_map(|handle| TIMELINES.find(handle)) {
        if timeline.context.device().framework != Framework::Cuda {
            let tick = timeline.now().tick;
            poll(deadline.saturating_duration_since(Instant::now()), || {
                timeline.has_reached(tick).unwrap_or(true)
            });
        }
    }
}
