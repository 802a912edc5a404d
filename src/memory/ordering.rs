//! Makes every operation behave as if all earlier ones had finished.
//!
//! An operation names its uses. Memory that still owes its zeros gets them, the operation waits for
//! what conflicts, and if it stays in a queue its own uses are recorded for those that follow.
#![allow(unsafe_code)]

use super::Allocation;
use super::allocation::State;
use crate::error::Result;
use crate::framework::{Framework, Place, retry_wait};
use crate::registry::Handle;
use crate::stream::{Points, Timeline, Visit};
use crate::sync::SpinGuard;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
    /// Every byte is overwritten, so the old ones do not matter.
    Discard,
}

impl Access {
    #[inline]
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// A range that lies within its allocation.
#[derive(Clone)]
pub struct Use<'a> {
    pub allocation: &'a Allocation,
    pub range: Range<usize>,
    pub access: Access,
}

impl Use<'_> {
    #[inline]
    pub fn place(&self) -> Place {
        self.allocation.place.after(self.range.start)
    }

    #[inline]
    fn reach(&self) -> Range<usize> {
        if self.allocation.is_divisible { self.range.clone() } else { 0..self.allocation.size }
    }

    #[inline]
    fn visit(&self, on: Option<&Timeline>, ends_raw_use: bool) -> Visit {
        let ends_raw_use_off = on.filter(|_| ends_raw_use).map(Timeline::identity);
        let on = on.map_or(Handle::NONE, Timeline::handle);
        Visit {
            range: self.range.clone(),
            reach: self.reach(),
            writes: self.access.writes(),
            on,
            ends_raw_use_off,
        }
    }

    #[inline]
    fn replaces_all(&self) -> bool {
        self.access == Access::Discard && self.range.len() == self.allocation.size
    }
}

#[inline(always)]
fn wait(points: &Points, on: Option<&Timeline>) -> Result {
    points.iter().try_for_each(|point| on.map_or_else(|| point.wait(), |timeline| timeline.wait_for(*point)))
}

/// Under the allocation's lock, so that no other use can come before the zeros.
#[cold]
fn zero(used: &Use, state: &mut State, on: Option<&Timeline>) -> Result {
    let allocation = used.allocation;
    let engine =
        if allocation.place.host().is_some() { super::Engine::native() } else { allocation.engine() };
    // Zeros for the rest must not make other streams wait behind this one's backlog.
    let is_partial = used.range.len() < allocation.size && state.hazards.is_empty();
    let can_fill = |timeline: &&Timeline| match allocation.place {
        Place::Host(_) => timeline.context().device().framework == Framework::Native,
        Place::Device { .. } => timeline.is_on(&engine.context),
    };
    let on = on.filter(|timeline| can_fill(timeline) && !is_partial);
    let (all, mut points) =
        (Use { allocation, range: 0..allocation.size, access: Access::Discard }, Points::default());
    state.hazards.conflicts(all.visit(on, false), &mut points);
    wait(&points, on)?;
    // SAFETY: the allocation is alive, and the use is recorded if the fill stays in a queue.
    engine
        .submit(on, |submission| unsafe { submission.queue.fill(allocation.place, allocation.size, &[0]) })?;
    if let Some(timeline) = on {
        state.hazards.record(timeline, timeline.now().tick, all.range, true);
    }
    state.needs_zeroing = false;
    Ok(())
}

/// What an operation must wait for, and the allocations whose zeroing it makes needless.
#[derive(Default)]
struct Plan<'a> {
    points: Points,
    unzeroed: Vec<&'a Allocation>,
}

impl<'a> Plan<'a> {
    #[inline(always)]
    fn gather(&mut self, uses: &[Use<'a>], on: Option<&Timeline>, ends_raw_use: bool) -> Result {
        let mut replaces_unzeroed = false;
        let mut locked: Option<(&Allocation, SpinGuard<State, 12>)> = None;
        for used in uses.iter().filter(|used| !used.range.is_empty()) {
            // A batch often has one allocation for many pieces in a row.
            locked.take_if(|(allocation, _)| !std::ptr::eq(*allocation, used.allocation));
            let (_, state) = locked.get_or_insert_with(|| (used.allocation, used.allocation.state.lock()));
            if state.needs_zeroing && used.replaces_all() {
                replaces_unzeroed = true;
            } else if state.needs_zeroing {
                zero(used, state, on)?;
            }
            state.hazards.conflicts(used.visit(on, ends_raw_use), &mut self.points);
        }
        drop(locked);
        if replaces_unzeroed {
            self.skip_zeroing(uses);
        }
        Ok(())
    }

    /// Comes last, since the same operation may also read what it replaces.
    #[inline(never)]
    fn skip_zeroing(&mut self, uses: &[Use<'a>]) {
        let replaced = uses.iter().filter(|used| used.replaces_all()).map(|used| used.allocation);
        self.unzeroed
            .extend(replaced.filter(|allocation| std::mem::take(&mut allocation.state.lock().needs_zeroing)));
    }

    /// A write that failed must not leave an earlier owner's bytes to be read.
    #[inline]
    fn conclude<R>(&self, result: Result<R>) -> Result<R> {
        result.inspect_err(|_| {
            self.unzeroed.iter().for_each(|allocation| allocation.state.lock().needs_zeroing = true)
        })
    }
}

#[inline(always)]
fn record(uses: &[Use], timeline: &Timeline) {
    let tick = timeline.stamp().tick;
    for used in uses.iter().filter(|used| !used.range.is_empty()) {
        used.allocation.state.lock().hazards.record(timeline, tick, used.reach(), used.access.writes());
    }
}

/// Runs `work` in order. It queues on `on` and nowhere else; without `on`, it is done when it returns.
#[inline]
pub fn ordered<R>(uses: &[Use], on: Option<&Timeline>, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut plan = Plan::default();
    let result = plan.gather(uses, on, on.is_some()).and_then(|()| wait(&plan.points, on)).and_then(|()| {
        let result = work();
        // Also after a failure, which may have left a part of the work in the queue.
        on.inspect(|timeline| record(uses, timeline));
        result
    });
    plan.conclude(result)
}

/// Runs `job` in order on the thread of the native timeline `on`. The job gets the outcome of its
/// waits, and its result is the timeline's.
pub fn ordered_job(
    uses: &[Use],
    on: &Timeline,
    job: impl FnOnce(Result) -> Result + Send + 'static,
) -> Result {
    // The job may fail long after this call, too late to have skipped zeros made up.
    uses.iter().try_for_each(|used| used.queue_zeros(on))?;
    let mut plan = Plan::default();
    plan.gather(uses, Some(on), true)?;
    // Now and not in the job, when a fence could come to lie behind work that waits for the job.
    let fences: Vec<_> =
        plan.points.iter().filter_map(|point| point.fence().transpose()).collect::<Result<_>>()?;
    on.queue().run(Box::new(move || job(fences.iter().try_for_each(|fence| retry_wait(|| fence.wait())))))?;
    record(uses, on);
    Ok(())
}

/// Like `ordered`, for work of the caller's own, which `begin` records.
pub(super) fn prepare(used: &Use, on: Option<&Timeline>, begin: impl FnOnce() -> Result) -> Result {
    let mut plan = Plan::default();
    let result = plan.gather(std::slice::from_ref(used), on, false).and_then(|()| wait(&plan.points, on));
    plan.conclude(result.and_then(|()| begin()))
}

/// What a blocking operation might have to wait for. Asks no driver.
pub fn conflicts(uses: &[Use]) -> Points {
    let mut points = Points::default();
    uses.iter().for_each(|used| {
        used.allocation.state.lock().hazards.conflicts(used.visit(None, false), &mut points)
    });
    points
}

impl Use<'_> {
    /// Gives the allocation the zeros that it owes: on `on` where that suits, else at once.
    pub fn queue_zeros(&self, on: &Timeline) -> Result {
        let mut state = self.allocation.state.lock();
        if state.needs_zeroing { zero(self, &mut state, Some(on)) } else { Ok(()) }
    }

    /// Waits until the host may use these bytes.
    pub fn wait(&self) -> Result {
        ordered(std::slice::from_ref(self), None, || Ok(()))
    }
}
