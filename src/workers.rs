//! Threads that help a caller with one job, such as a large copy.
//!
//! The caller always works too, and never waits for a helper that has not begun. So a job is no
//! slower for helpers that are asleep, busy, or could not be started.
//!
//! This file is the caller's side. `team` is the workers' side.
#![allow(unsafe_code)]

#[cfg(all(test, shuttle))]
mod model;
mod team;

pub use crate::sys::machine::cores;

use crate::sync::{AtomicU64, Backoff, assert_may_block};
use crate::sys::process::PerProcess;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use team::Team;

/// How long a helper looks for more work before it sleeps: about the time that waking it takes.
pub const LINGER: Duration = Duration::from_micros(200);

static TEAM: PerProcess<Team> = PerProcess::new();

/// The helpers of one job.
pub struct HelperGroup<'a> {
    team: &'static Team,
    task: &'a (dyn Fn() + Sync),
    /// How many are running the task.
    helpers: AtomicU64,
    has_invited: AtomicBool,
    has_panicked: AtomicBool,
}

impl HelperGroup<'_> {
    /// Asks for helpers until `wanted` are at work. Each runs the task once.
    pub fn invite(&self, wanted: usize) {
        self.check();
        let places = wanted.min(self.team.size()).saturating_sub(self.helpers());
        if places == 0 && !self.has_invited.load(Relaxed) {
            return;
        }
        if !self.has_invited.swap(true, Relaxed) {
            self.team.occupy_core();
        }
        // SAFETY: `with_team` keeps the group in place, and dismisses it before the task's borrow ends.
        unsafe { self.team.post(self, places) };
    }

    pub fn helpers(&self) -> usize {
        self.helpers.load(Acquire) as usize
    }

    /// Passes a helper's panic on to the caller, which might otherwise wait for its share for ever.
    pub fn check(&self) {
        assert!(!self.has_panicked.load(Relaxed), "a worker thread panicked");
    }
}

/// Ends a group's invitation and waits for its helpers, also when the caller panics.
struct Dismissal<'a>(&'a HelperGroup<'a>);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        let group = self.0;
        if group.has_invited.load(Relaxed) {
            group.team.withdraw(group);
            let mut backoff = Backoff::default();
            while group.helpers() > 0 {
                backoff.pause();
            }
            group.team.vacate_core();
        }
    }
}

/// Runs `lead`, which may invite helpers to run `task`, and returns when all have left.
pub fn with_helpers<R>(task: &(dyn Fn() + Sync), lead: impl FnOnce(&HelperGroup) -> R) -> R {
    with_team(TEAM.get(), task, lead)
}

fn with_team<R>(team: &'static Team, task: &(dyn Fn() + Sync), lead: impl FnOnce(&HelperGroup) -> R) -> R {
    assert_may_block();
    let helpers = AtomicU64::new(0);
    let group = HelperGroup { team, task, helpers, has_invited: false.into(), has_panicked: false.into() };
    let dismissal = Dismissal(&group);
    let result = lead(&group);
    drop(dismissal);
    group.check();
    result
}

/// Calls `work` for each index below `count`, on up to `threads` threads.
pub fn for_each(count: usize, threads: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let claim = || Some(next.fetch_add(1, Relaxed)).filter(|index| *index < count);
    let task = || {
        while let Some(index) = claim() {
            work(index);
        }
    };
    with_helpers(&task, |group| {
        group.invite(threads.min(count).saturating_sub(1));
        task();
    });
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
                        for_each(count, usize::MAX, |index| _ = visits[index].fetch_add(1, Relaxed));
                        assert!(visits.iter().all(|visits| visits.load(Relaxed) == 1));
                    }
                });
            }
        });
    }
}
