//! Threads that help a caller with one job, such as a large copy.
//!
//! The caller always works too, and waits only for helpers that have a piece of its work in hand. So a
//! job is no slower for helpers that are asleep, busy, or could not be started. Helpers do all their
//! yielding and sleeping outside a job, and `payoff` notices when they lose their cores in one.
//!
//! This file is the caller's side. `team` is the workers' side.
#![allow(unsafe_code)]

#[cfg(all(test, shuttle))]
mod model;
mod payoff;
mod team;

pub use payoff::{Help, Payoff};

use crate::error::Result;
use crate::sync::{AtomicU64, Backoff, assert_may_block};
use crate::sys::process::PerProcess;
use crate::sys::{placement, priority};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use team::Team;

/// How long a worker looks for another job before it sleeps: about the time that waking it takes.
pub const LINGER: Duration = Duration::from_micros(100);
/// A helper that is running ends a piece of a copy within this time.
const SHORT_WAIT: Duration = Duration::from_micros(200);

static TEAM: PerProcess<Team> = PerProcess::new();

/// The most threads that work on one job, the caller's included.
pub fn cores() -> usize {
    TEAM.get().size() + 1
}

/// See `placement::choose`.
pub fn set_threads(count: usize, cpus: &[u32]) -> Result {
    placement::choose(count, cpus).map(|()| TEAM.get().follow_placement())
}

/// See `placement::read_variables`.
pub fn read_variables() -> Result {
    placement::read_variables().map(|()| TEAM.get().follow_placement())
}

/// Does one piece of a job. False if the helper should leave.
type Task<'a> = &'a (dyn Fn() -> bool + Sync);

/// The helpers of one job.
pub struct HelperGroup<'a> {
    team: &'static Team,
    task: Task<'a>,
    /// How many are running the task.
    helpers: AtomicU64,
    delay_micros: AtomicUsize,
    /// The caller's, once it has invited helpers.
    niceness: OnceLock<i32>,
    has_panicked: AtomicBool,
}

impl HelperGroup<'_> {
    /// Asks for helpers until `wanted` are at work. Each repeats the task until that gives false.
    pub fn invite(&self, wanted: usize) {
        self.check();
        let places = wanted.min(self.team.size()).saturating_sub(self.helpers());
        if places == 0 && self.niceness.get().is_none() {
            return;
        }
        let niceness = self.niceness.get_or_init(|| {
            self.team.occupy_core();
            priority::niceness(0)
        });
        // SAFETY: `with_team` keeps the group in place, and dismisses it before the task's borrow ends.
        unsafe { self.team.post(self, places, *niceness) };
    }

    pub fn helpers(&self) -> usize {
        self.helpers.load(Acquire) as usize
    }

    /// Begins a wait for helpers to finish the pieces that they have in hand.
    pub fn wait(&self) -> HelperWait<'_> {
        HelperWait { delay_micros: &self.delay_micros, start: Instant::now(), backoff: Backoff::default() }
    }

    /// Passes a helper's panic on to the caller, which might otherwise wait for its share for ever.
    pub fn check(&self) {
        assert!(!self.has_panicked.load(Relaxed), "a worker thread panicked");
    }
}

/// Paces a caller's wait, and counts it as a delay if it is long.
pub struct HelperWait<'a> {
    delay_micros: &'a AtomicUsize,
    start: Instant,
    backoff: Backoff,
}

impl HelperWait<'_> {
    pub fn pause(&mut self) {
        // It only spins at first: on a busy core, a yield would cost the caller a whole time slice.
        if self.start.elapsed() < SHORT_WAIT {
            self.backoff = Backoff::default();
        }
        self.backoff.pause();
    }
}

impl Drop for HelperWait<'_> {
    fn drop(&mut self) {
        let waited = self.start.elapsed();
        if waited > SHORT_WAIT {
            self.delay_micros.fetch_add(waited.as_micros() as usize, Relaxed);
        }
    }
}

/// Ends a group's invitation and waits for its helpers, also when the caller panics.
struct Dismissal<'a>(&'a HelperGroup<'a>);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        let group = self.0;
        if group.niceness.get().is_some() {
            group.team.withdraw(group);
            let mut wait = group.wait();
            while group.helpers() > 0 {
                wait.pause();
            }
            group.team.vacate_core();
        }
    }
}

/// Runs `lead`, which may invite helpers to run `task`, and returns when all have left. Also gives
/// the time by which helpers have held the caller up.
pub fn with_helpers<R>(task: Task, lead: impl FnOnce(&HelperGroup) -> R) -> (R, Duration) {
    with_team(TEAM.get(), task, lead)
}

fn with_team<R>(team: &'static Team, task: Task, lead: impl FnOnce(&HelperGroup) -> R) -> (R, Duration) {
    assert_may_block();
    let (helpers, delay_micros, niceness, has_panicked) = Default::default();
    let group = HelperGroup { team, task, helpers, delay_micros, niceness, has_panicked };
    let dismissal = Dismissal(&group);
    let result = lead(&group);
    drop(dismissal);
    group.check();
    (result, Duration::from_micros(group.delay_micros.into_inner() as u64))
}

/// Calls `work` for consecutive ranges of `share` that make up `size`, on up to `threads` threads.
pub fn for_each_share(size: usize, share: usize, threads: usize, work: impl Fn(Range<usize>) + Sync) -> Help {
    let next = AtomicUsize::new(0);
    let do_one = || {
        let start = next.fetch_add(share, Relaxed);
        let range = start..size.min(start + share);
        (start < size).then(|| work(range.clone())).map(|()| range.len())
    };
    let (own_bytes, delay) = with_helpers(&|| do_one().is_some(), |group| {
        group.invite(threads.min(size.div_ceil(share)).saturating_sub(1));
        std::iter::from_fn(do_one).sum::<usize>()
    });
    Help { bytes: size - own_bytes, delay }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_jobs_each_visit_every_index_once() {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for count in 0..200 {
                        let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        for_each_share(count, 3, usize::MAX, |share| {
                            visits[share].iter().for_each(|visits| _ = visits.fetch_add(1, Relaxed));
                        });
                        assert!(visits.iter().all(|visits| visits.load(Relaxed) == 1));
                    }
                });
            }
        });
    }
}
