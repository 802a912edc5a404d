//! The zeros that a new allocation owes. They are written at its first use, unless that overwrites
//! them all.

use super::{Access, Engine, Use};
use crate::error::Result;
use crate::stream::{Points, Timeline};
use std::sync::Arc;

/// Less host memory than this is zeroed sooner than a thread is woken for it.
const WORTH_A_THREAD: usize = 256 << 10;

impl Use<'_> {
    /// Gives the allocation its zeros if it still owes them, ahead of work on `on`.
    pub fn queue_zeros(&self, on: &Timeline) -> Result {
        if self.allocation.tracker.usage.lock().needs_zeroing { self.zero(Some(on)) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn replaces_all(&self) -> bool {
        self.access == Access::Discard && self.range.len() == self.allocation.size
    }

    #[cold]
    #[allow(unsafe_code)]
    pub(super) fn zero(&self, on: Option<&Timeline>) -> Result {
        let (allocation, tracker) = (self.allocation, &self.allocation.tracker);
        let _turn = tracker.zeroing.lock();
        let (all, mut earlier) =
            (Use { allocation, range: 0..allocation.size, access: Access::Discard }, Points::default());
        let mut usage = tracker.usage.lock();
        if !usage.needs_zeroing {
            return Ok(());
        }
        usage.hazards.conflicts(all.visit(None, false), &mut earlier);
        drop(usage);

        let engine = if allocation.place.host().is_some() { Engine::native() } else { allocation.engine() };
        let on = on.map_or(Ok(None), |on| self.timeline_for_zeros(engine, on, !earlier.is_empty()))?;
        super::ordering::wait(&earlier, on)?;
        // SAFETY: the allocation is alive, and the use is recorded if the fill stays in a queue.
        engine.submit(on, |submission| unsafe {
            submission.queue.fill(allocation.place, allocation.size, &[0])
        })?;
        let tick = on.map(|timeline| (timeline, timeline.stamp().tick));
        let mut usage = tracker.usage.lock();
        tick.inspect(|(timeline, tick)| usage.hazards.record(timeline, *tick, all.range.clone(), true));
        usage.needs_zeroing = false;
        Ok(())
    }

    /// Where the zeros go for a use on `on`. None if the caller writes them.
    fn timeline_for_zeros<'a>(
        &self,
        engine: &'a Arc<Engine>,
        on: &'a Timeline,
        follows_work: bool,
    ) -> Result<Option<&'a Timeline>> {
        let (size, is_host) = (self.allocation.size, self.allocation.place.host().is_some());
        let can_fill = if is_host { on.is_native() } else { on.is_on(&engine.context) };
        // Users of the other parts must not wait behind this stream's backlog.
        if can_fill && (self.range.len() == size || follows_work) {
            return Ok(Some(on));
        }
        // The engine's stream serves all allocations, so it must never wait for the work on one.
        let suits_engine = !follows_work && (!is_host || (can_fill && size >= WORTH_A_THREAD));
        suits_engine.then(|| engine.zeroing_timeline()).transpose()
    }
}
