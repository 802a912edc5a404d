//! Makes every operation behave as if all earlier ones had finished.
//!
//! An operation names its uses. Memory that still owes its zeros gets them, the operation waits for
//! what conflicts, and if it stays in a queue its own uses are recorded for those that follow.

use super::outcome::{BackgroundWrite, Outcome};
use super::owners::Partner;
use super::tracker::Tracker;
use super::{Allocation, aliases, graph};
use crate::error::{Error, Result, catch_panic};
use crate::framework::{Fence, Framework, Place, retry_wait};
use crate::registry::Handle;
use crate::stream::{Point, Points, Timeline, Visit};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
    /// Some of the bytes are overwritten, and none is read. Equal numbers stand for the same bytes.
    Patch(u32),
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
    pub allocation: &'a Arc<Allocation>,
    pub range: Range<usize>,
    pub access: Access,
}

impl Allocation {
    /// The bytes that count as touched by work on `range`.
    #[inline]
    pub(super) fn reach(&self, range: &Range<usize>) -> Range<usize> {
        if self.is_divisible { range.clone() } else { 0..self.size }
    }
}

impl Use<'_> {
    #[inline]
    pub fn place(&self) -> Place {
        self.allocation.place.after(self.range.start)
    }

    #[inline]
    pub(super) fn visit(&self, on: Option<&Timeline>, ends_raw_use: bool) -> Visit {
        Visit {
            range: self.range.clone(),
            reach: self.allocation.reach(&self.range),
            writes: self.access.writes(),
            on: on.map_or(Handle::NONE, Timeline::handle),
            ends_raw_use_off: on.filter(|_| ends_raw_use).map(Timeline::identity),
        }
    }

    /// Orders earlier work before the caller's own on `on`, or waits for it.
    pub fn order_for_caller(&self, on: Option<&Timeline>) -> Result {
        let mut dependencies = Dependencies::default();
        dependencies.gather(std::slice::from_ref(self), on, false)?;
        dependencies.wait(on)?;
        dependencies.run(|| Ok(()))
    }
}

#[inline]
pub(super) fn wait(points: &Points, on: Option<&Timeline>) -> Result {
    points.iter().try_for_each(|point| on.map_or_else(|| point.wait(), |timeline| timeline.wait_for(*point)))
}

/// What one operation depends on.
#[derive(Default)]
pub(super) struct Dependencies<'a> {
    pub points: Points,
    pub partners: Vec<Partner>,
    /// The timeline of owners that are not to be waited for.
    pub ignores_owner: Option<Handle>,
    /// The background work whose results it reads.
    inputs: Vec<Outcome>,
    /// Bytes that it overwrites, and that background work may have spoiled.
    overwritten: Vec<(Arc<Tracker>, Range<usize>)>,
    /// The allocations whose zeroing it makes needless.
    unzeroed: SmallVec<&'a Allocation, 1>,
}

impl<'a> Dependencies<'a> {
    #[inline(always)]
    pub fn gather(&mut self, uses: &[Use<'a>], on: Option<&Timeline>, ends_raw_use: bool) -> Result {
        // A batch often has one allocation for many pieces in a row.
        for run in uses.chunk_by(|a, b| Arc::ptr_eq(a.allocation, b.allocation)) {
            let (allocation, mut run) = (run[0].allocation, run.iter().filter(|used| !used.range.is_empty()));
            let mut usage = allocation.tracker.usage.lock();
            if usage.needs_zeroing {
                drop(usage);
                match run.clone().find(|used| !used.replaces_all()) {
                    Some(used) => used.zero(on)?,
                    None => self.unzeroed.extend(run.clone().next().map(|_| &**allocation)),
                }
                usage = allocation.tracker.usage.lock();
            }
            run.clone()
                .for_each(|used| usage.hazards.conflicts(used.visit(on, ends_raw_use), &mut self.points));
            if usage.company.is_some() {
                drop(usage);
                run.try_for_each(|used| self.gather_company(used, on))?;
            }
        }
        Ok(())
    }

    /// Adds the owners, the unconfirmed writes and the aliases of the used bytes.
    #[cold]
    pub fn gather_company(&mut self, used: &Use, on: Option<&Timeline>) -> Result {
        let (own, aliases) = (&used.allocation.tracker, aliases::of(used.allocation, &used.range));
        for (tracker, range) in &aliases {
            let visit = Visit { range: range.clone(), reach: range.clone(), ..used.visit(on, false) };
            tracker.usage.lock().hazards.conflicts(visit, &mut self.points);
        }
        let mut owners = SmallVec::<Handle, 2>::new();
        for (tracker, range) in aliases.into_iter().chain([(own.clone(), used.range.clone())]) {
            tracker.with_company(|company| {
                owners.extend(company.owners_of(&range, used.access.writes()));
                for (bytes, write) in company.unconfirmed_in(&range) {
                    match used.access {
                        Access::Discard => self.overwritten.push((tracker.clone(), bytes)),
                        Access::Patch(_) if used.access == write.access => {
                            self.overwritten.push((tracker.clone(), bytes))
                        }
                        // On a thread its own outcome takes the place of that one, and must include it.
                        Access::Patch(_) if !on.is_some_and(Timeline::is_native) => {}
                        _ => self.inputs.push(write.outcome),
                    }
                }
            });
        }
        owners.retain(|owner| Some(*owner) != self.ignores_owner);
        owners.into_iter().try_for_each(|owner| self.add_partner(owner, used, on))
    }

    #[inline]
    pub fn wait(&self, on: Option<&Timeline>) -> Result {
        wait(&self.points, on)?;
        if self.inputs.is_empty() { Ok(()) } else { Outcome::check_all(&self.inputs) }
    }

    /// Runs or queues the operation itself.
    #[inline]
    fn run<R>(&mut self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        // The same operation may have read, and so zeroed, what it also replaces.
        self.unzeroed.retain(|allocation| std::mem::take(&mut allocation.tracker.usage.lock().needs_zeroing));
        let result = work();
        if result.is_err() {
            // A write that failed must not leave an earlier owner's bytes to be read.
            self.unzeroed.iter().for_each(|allocation| allocation.tracker.usage.lock().needs_zeroing = true);
            return result;
        }
        for (tracker, range) in &self.overwritten {
            tracker.with_company(|company| company.unconfirmed.remove(range.clone()));
        }
        result
    }

    /// The fences behind those of its points that are not done and `are_wanted`.
    fn fences(&self, are_wanted: impl Fn(&&Point) -> bool) -> Result<Vec<Arc<dyn Fence>>> {
        self.points.iter().filter(are_wanted).filter_map(|point| point.fence().transpose()).collect()
    }

    /// Queues `job` on a native timeline. It gets the result of waiting for `fences` and of the work
    /// that it reads from. If it fails, the bytes that `uses` write are spoiled.
    fn queue_job(
        &mut self,
        uses: &[Use],
        on: &Timeline,
        fences: Vec<Arc<dyn Fence>>,
        job: impl FnOnce(Result) -> Result + Send + 'static,
    ) -> Result {
        let (outcome, inputs) = (Outcome::default(), std::mem::take(&mut self.inputs));
        let reported = outcome.clone();
        let wait = move || {
            fences.iter().try_for_each(|fence| retry_wait(|| fence.wait()))?;
            Outcome::check_all(&inputs)
        };
        on.queue().run(Box::new(move || reported.set(catch_panic(|| job(wait())))))?;
        for (tracker, range) in self.overwritten.drain(..) {
            tracker.with_company(|company| company.unconfirmed.remove(range));
        }
        for used in uses.iter().filter(|used| used.access.writes() && !used.range.is_empty()) {
            let tracker = &used.allocation.tracker;
            let write = BackgroundWrite { outcome: outcome.clone(), access: used.access };
            tracker.with_company(|company| company.unconfirmed.insert(used.range.clone(), write));
        }
        Ok(())
    }

    /// A thread goes on after work that it waited for has failed. So what it computes from that work
    /// is confirmed only by a check that runs behind it.
    #[cold]
    fn queue_check(&mut self, uses: &[Use], on: &Timeline) -> Result {
        let fences =
            self.fences(|point| point.framework().is_some_and(|other| other != Framework::Native))?;
        if fences.is_empty()
            && self.inputs.iter().all(Outcome::is_known)
            && Outcome::check_all(&self.inputs).is_ok()
        {
            return Ok(());
        }
        self.queue_job(uses, on, fences, |waited| waited)
    }

    /// Records the uses of an operation that was just queued, and hands them back to their owners.
    #[inline]
    fn record(&self, uses: &[Use], on: &Timeline) -> Result {
        let end = on.stamp();
        for used in uses.iter().filter(|used| !used.range.is_empty()) {
            let reach = used.allocation.reach(&used.range);
            used.allocation.tracker.usage.lock().hazards.record(on, end.tick, reach, used.access.writes());
        }
        if self.partners.is_empty() { Ok(()) } else { self.hand_back(end) }
    }
}

/// Runs `work` in order. It queues on `on` and nowhere else; without `on`, it is done when it returns.
#[inline]
pub fn ordered<R>(uses: &[Use], on: Option<&Timeline>, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut dependencies = Dependencies::default();
    let capturing = on.filter(|timeline| timeline.queue().is_capturing());
    match capturing {
        Some(timeline) => graph::prepare(uses, timeline)?,
        None => {
            dependencies.gather(uses, on, on.is_some())?;
            dependencies.wait(on)?;
        }
    }
    let result = dependencies.run(work);
    let Some(timeline) = on.filter(|_| capturing.is_none()) else { return result };
    let may_be_spoiled = !(dependencies.points.is_empty() && dependencies.inputs.is_empty());
    let is_checked = may_be_spoiled && result.is_ok() && timeline.is_native();
    let checked = if is_checked { dependencies.queue_check(uses, timeline) } else { Ok(()) };
    // Also after a failure, which may have left a part of the work in the queue.
    let recorded = dependencies.record(uses, timeline);
    result.and_then(|value| checked.and(recorded).map(|()| value).map_err(Error::for_good))
}

/// Runs `job` in order on the thread of the native timeline `on`. The job gets the outcome of its
/// waits, and its result is the timeline's.
pub fn ordered_job(
    uses: &[Use],
    on: &Timeline,
    job: impl FnOnce(Result) -> Result + Send + 'static,
) -> Result {
    // The job may fail long after this call, and its owner may then discard the bytes and look at them.
    uses.iter().try_for_each(|used| used.queue_zeros(on))?;
    let mut dependencies = Dependencies::default();
    dependencies.gather(uses, Some(on), true)?;
    // Now and not in the job, when a fence could come to lie behind work that waits for the job.
    let fences = dependencies.fences(|_| true)?;
    dependencies.queue_job(uses, on, fences, job)?;
    dependencies.record(uses, on)
}

/// The library's own work that a blocking operation might have to wait for. Asks no driver.
pub fn conflicts(uses: &[Use]) -> Points {
    let mut points = Points::default();
    for used in uses {
        used.allocation.tracker.usage.lock().hazards.conflicts(used.visit(None, false), &mut points);
    }
    points
}
