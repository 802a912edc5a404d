//! Places on timelines, as plain data.

use super::timeline::{Asker, END, TIMELINES};
use crate::error::Result;
use crate::framework::{Context, Fence, Framework, retry_wait};
use crate::registry::Handle;
use crate::shard::Shard;
use smallvec::SmallVec;
use std::sync::Arc;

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

    /// `is_over` for the library's own threads. It queues nothing on a stream that the program may
    /// capture, and so may miss that the work is over.
    pub fn is_seen_to_be_over(self) -> bool {
        TIMELINES.find(self.timeline).is_none_or(|timeline| timeline.is_seen_to_have_reached(self.tick))
    }

    /// Has the context's own thread wait for the whole device, after which the point is seen to be over.
    pub fn settle_in_background(self) {
        TIMELINES.find(self.timeline).inspect(|timeline| timeline.finish_in_background());
    }

    /// None if its work is done.
    pub fn framework(self) -> Option<Framework> {
        TIMELINES.peek(self.timeline, &Shard::mine()).map(|timeline| timeline.context().device().framework)
    }

    pub fn wait(self) -> Result {
        TIMELINES.find(self.timeline).map_or(Ok(()), |timeline| timeline.wait(self.tick))
    }

    /// Waits in order to reuse memory, for which failed work is as good as finished work.
    pub fn settle(self) {
        let _ = retry_wait(|| self.wait());
    }

    /// A fence behind the point, or None if it is done.
    pub fn fence(self) -> Result<Option<Arc<dyn Fence>>> {
        let Some(timeline) = TIMELINES.find(self.timeline) else { return Ok(None) };
        Ok(timeline.fence_for(self.tick, Asker::Queue)?.map(|mark| mark.1))
    }
}

/// At most one point for each timeline.
#[derive(Clone, Default)]
pub struct Points(SmallVec<Point, 4>);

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
            let mut others = self.0.iter().filter(|other| other.timeline != last.timeline);
            let tick =
                others.try_fold(last.tick, |tick, other| Some(tick.max(timeline.waited_at(*other)?)))?;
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
