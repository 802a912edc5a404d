//! A queue with a clock.
//!
//! The clock counts marks: fences, and waits for the whole queue. It advances before the mark is
//! made, and an operation reads it after it was queued. So the mark numbered `clock + 1` is behind
//! that operation whoever makes it, and naming a point needs no lock and no driver call.

use super::Point;
use crate::error::Result;
use crate::framework::{Context, Fence, Framework, Haste, Queue, on_drop, retry_wait};
use crate::registry::{Handle, Kind, SharedRegistry};
use crate::shard::Shard;
use crate::sync::{AtomicU64, Mutex, SpinLock, rank};
use crate::trace;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A timeline leaves this table only when its work is done.
pub(super) static TIMELINES: SharedRegistry<Timeline, { Kind::Timeline as u8 }> = SharedRegistry::new();

/// The tick of a closed timeline's last mark, and of raw use that has not ended.
pub(super) const END: u64 = u64::MAX;
/// Finished fences are looked for when this many have piled up.
const FENCE_BATCH: usize = 64;
/// After this many operations that nobody has waited for, only every few get a fence of their own.
const FENCED_UNHEEDED: usize = 64;
const FENCE_SPACING: usize = 16;
const REMEMBERED_WAITS: usize = 8;

type Mark = (u64, Arc<dyn Fence>);

#[derive(Default)]
struct Marks {
    fences: VecDeque<Mark>,
    prune_at: usize,
    /// Nothing may be queued any more, since a borrowed queue may be gone.
    is_closed: bool,
}

#[derive(PartialEq)]
pub(super) enum Asker {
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
    /// `finish_in_background` is under way.
    is_finishing: AtomicBool,
    siblings: Arc<AtomicUsize>,
    marks: Mutex<Marks, { rank::TIMELINE }>,
    /// Points of other timelines that this one has waited for, and at which tick of its own.
    waits: SpinLock<VecDeque<(Point, u64)>>,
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
                is_finishing: false.into(),
                siblings,
                marks: Mutex::default(),
                waits: SpinLock::default(),
                queue,
                context,
            }
        })
    }

    /// The timeline, unless its stream has been freed and its work is done.
    pub fn find(handle: Handle) -> Option<Arc<Self>> {
        TIMELINES.find(handle)
    }

    /// The timeline, unless its stream has been freed.
    pub fn find_open(handle: Handle) -> Option<Arc<Self>> {
        Self::find(handle).filter(|timeline| !timeline.marks.lock().is_closed)
    }

    #[inline]
    pub fn is_native(&self) -> bool {
        self.context.device().framework == Framework::Native
    }

    #[inline]
    pub fn identity(&self) -> u64 {
        self.identity
    }

    pub(super) fn identity_of(handle: Handle, held: &Shard) -> Option<u64> {
        TIMELINES.peek(handle, held).map(|timeline| timeline.identity)
    }

    /// The tick from which this timeline's points are behind `other` too, if it has waited for that.
    pub(super) fn waited_at(&self, other: Point) -> Option<u64> {
        let waits = self.waits.lock();
        waits
            .iter()
            .find(|(waited, _)| waited.timeline == other.timeline && waited.tick >= other.tick)
            .map(|wait| wait.1)
    }

    /// Makes the last mark. Nothing is queued after it, so a borrowed one may go.
    pub(super) fn close(&self) {
        self.siblings.fetch_sub(1, Relaxed);
        let mut marks = self.marks.lock();
        marks.is_closed = true;
        if !self.queue.is_idle() {
            match self.queue.record() {
                Ok(fence) => return marks.fences.push_back((END, fence)),
                Err(_) => drop(retry_wait(|| self.queue.finish())),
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

    /// The point of an operation that was just queued. Where others are likely to wait for it, a
    /// fence follows it at once or soon: a late one would make them wait for later work too.
    #[inline]
    pub fn stamp(&self) -> Point {
        if self.siblings.load(Relaxed) > 1 || self.is_watched.load(Relaxed) {
            // Threads that race may lose a count, which only shifts the next fence.
            let unheeded = self.unheeded.load(Relaxed);
            self.unheeded.store(unheeded + 1, Relaxed);
            if unheeded < FENCED_UNHEEDED || unheeded.is_multiple_of(FENCE_SPACING) {
                return self.mark_now();
            }
        }
        self.now()
    }

    /// Like `now`, with its fence recorded at once.
    pub fn mark_now(&self) -> Point {
        let (point, mut marks) = (self.now(), self.marks.lock());
        if !marks.is_closed {
            // If this fails, whoever needs the fence records it and hears why.
            let _ = self.mark(&mut marks);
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
        let (tick, fence) = (self.advance(), self.queue.record()?);
        if marks.fences.back().is_some_and(|(_, last)| fence.passes_with(&**last)) {
            marks.fences.pop_back();
        }
        marks.fences.push_back((tick, fence));
        Ok(())
    }

    pub(super) fn fence_for(&self, tick: u64, asker: Asker) -> Result<Option<Mark>> {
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

    pub(super) fn has_reached(&self, tick: u64) -> Result<bool> {
        let Some((tick, fence)) = self.fence_for(tick, Asker::Poll)? else { return Ok(true) };
        let is_done = fence.is_done()?;
        if is_done {
            self.done.fetch_max(tick, SeqCst);
        }
        Ok(is_done)
    }

    pub(super) fn is_seen_to_have_reached(&self, tick: u64) -> bool {
        let has_fence = self.marks.lock().fences.back().is_some_and(|mark| mark.0 >= tick);
        if self.context.is_thread_safe() && (has_fence || !self.queue.is_exposed()) {
            self.has_reached(tick).unwrap_or(false)
        } else {
            self.done() >= tick
        }
    }

    pub(super) fn finish_in_background(&self) {
        let Some(whole_device) = self.context.whole_device_queue() else { return };
        if self.is_finishing.swap(true, SeqCst) {
            return;
        }
        let (handle, tick) = (self.handle, self.advance());
        let finish = move || {
            // Work that has failed runs no more.
            let _ = retry_wait(|| whole_device.finish());
            if let Some(timeline) = Self::find(handle) {
                timeline.done.fetch_max(tick, SeqCst);
                timeline.is_finishing.store(false, SeqCst);
            }
        };
        self.context.release_later(on_drop(finish), 0);
        self.context.hasten_releases(Haste::Start);
    }

    pub(super) fn wait(&self, tick: u64) -> Result {
        // Accepted work still runs when the driver has no fence left to give.
        let wait_without_fence = |_: &_| {
            let marks = self.marks.lock();
            if !marks.is_closed {
                let _ = self.finish();
            }
        };
        let mark = self.fence_for(tick, Asker::Host).inspect_err(wait_without_fence)?;
        mark.map_or(Ok(()), |(tick, fence)| self.block(tick, || fence.wait()))
    }

    fn block(&self, tick: u64, wait: impl FnOnce() -> Result) -> Result {
        rank::assert_may_block();
        let _span = trace::span("wait", 0, || format!("wait for {}", self.context.device()));
        wait().map(|()| _ = self.done.fetch_max(tick, SeqCst))
    }

    /// Waits for everything queued so far. Only for a timeline that is open.
    pub fn finish(&self) -> Result {
        self.block(self.advance(), || self.queue.finish())
    }

    /// Orders later work behind `point`. Blocks if the queue cannot wait for that framework.
    pub fn wait_for(&self, point: Point) -> Result {
        if point.timeline == self.handle || self.waited_at(point).is_some() {
            return Ok(());
        }
        let Some(other) = TIMELINES.find(point.timeline) else { return Ok(()) };
        let Some((tick, fence)) = other.fence_for(point.tick, Asker::Queue)? else { return Ok(()) };
        let marks = self.marks.lock();
        if marks.is_closed || !self.queue.wait(&fence)? {
            drop(marks);
            return other.block(tick, || fence.wait());
        }
        let mut waits = self.waits.lock();
        if waits.len() == REMEMBERED_WAITS {
            waits.pop_front();
        }
        waits.push_back((Point { tick, ..point }, self.now().tick));
        Ok(())
    }
}
