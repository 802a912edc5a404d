//! Threads that help a caller with one job, such as a large copy.
//!
//! The caller always works too, and never waits for a helper that has not begun. So a job is no
//! slower for helpers that are asleep, busy, or could not be started.
//!
//! Workers are ranked, and a place goes to the first idle one. Repeated jobs thus run on the same
//! few cores, whose caches turn over, while the other workers sleep on.
#![allow(unsafe_code)]

use crate::sync::{Backoff, SpinLock, poll};
use crate::sys::process::{self, PerProcess};
use once_cell::race::OnceBox;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::thread::Thread;
use std::time::Duration;

pub use crate::sys::machine::cores;

/// How long a helper looks for more work before it sleeps: about the time that waking it takes.
pub const LINGER: Duration = Duration::from_micros(200);

#[derive(Default)]
struct Team {
    board: SpinLock<Vec<Posting>>,
    /// The places on the board, so that idle helpers can watch without its lock.
    open_places: AtomicUsize,
    /// Callers and helpers at work. Helpers stay out when the cores are taken.
    working: AtomicUsize,
    workers: OnceBox<Vec<Worker>>,
}

/// A worker's state, also before its thread has been started.
const ASLEEP: u8 = 0;
const WATCHING: u8 = 1;
const WORKING: u8 = 2;

#[derive(Default)]
struct Worker {
    state: AtomicU8,
    thread: OnceBox<Thread>,
}

struct Posting {
    /// Its lifetime is a fiction: the group withdraws the posting and awaits its helpers on drop.
    group: &'static HelperGroup<'static>,
    places: usize,
}

static TEAM: PerProcess<Team> = PerProcess::new();

impl Team {
    fn workers(&self) -> &[Worker] {
        self.workers.get_or_init(|| Box::new((1..cores()).map(|_| Worker::default()).collect()))
    }

    /// The workers that the open places are meant for.
    fn wanted(&'static self) -> impl Iterator<Item = &'static Worker> {
        let places = self.open_places.load(SeqCst).min(cores().saturating_sub(self.working.load(Relaxed)));
        self.workers().iter().filter(|worker| worker.state.load(SeqCst) != WORKING).take(places)
    }

    /// Wakes up to `count` of them. Each arrival does the same, so the caller pays for one only.
    fn rouse(&'static self, count: usize) {
        let is_roused =
            |worker: &&Worker| worker.state.compare_exchange(ASLEEP, WATCHING, SeqCst, SeqCst).is_ok();
        for worker in self.wanted().filter(is_roused).take(count) {
            match worker.thread.get() {
                Some(thread) => thread.unpark(),
                None if process::spawn("coaster-worker", || self.serve(worker)).is_ok() => {}
                None => worker.state.store(ASLEEP, SeqCst),
            }
        }
    }

    fn wait_until_wanted(&'static self, me: &Worker) {
        let is_wanted =
            || self.open_places.load(SeqCst) > 0 && self.wanted().any(|worker| std::ptr::eq(worker, me));
        while !poll(LINGER, is_wanted) {
            me.state.store(ASLEEP, SeqCst);
            while me.state.load(SeqCst) == ASLEEP && !is_wanted() {
                std::thread::park();
            }
            me.state.store(WATCHING, SeqCst);
        }
    }

    fn take_place(&self) -> Option<&'static HelperGroup<'static>> {
        let mut board = self.board.lock();
        let open = board.iter_mut().filter(|posting| posting.places > 0);
        let posting = open.min_by_key(|posting| posting.group.helpers.load(Relaxed))?;
        posting.places -= 1;
        posting.group.helpers.fetch_add(1, Relaxed);
        self.open_places.fetch_sub(1, SeqCst);
        self.working.fetch_add(1, Relaxed);
        Some(posting.group)
    }

    fn serve(&'static self, me: &Worker) {
        me.thread.get_or_init(|| Box::new(std::thread::current()));
        loop {
            me.state.store(WATCHING, SeqCst);
            self.wait_until_wanted(me);
            me.state.store(WORKING, SeqCst);
            let Some(group) = self.take_place() else { continue };
            self.rouse(2);
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(group.task)).is_err() {
                group.panicked.store(true, Relaxed);
            }
            // Before the group learns of it, so that its next job finds this worker idle.
            me.state.store(WATCHING, SeqCst);
            self.working.fetch_sub(1, Relaxed);
            group.helpers.fetch_sub(1, Release);
        }
    }
}

/// The helpers of one job.
pub struct HelperGroup<'a> {
    task: &'a (dyn Fn() + Sync),
    helpers: AtomicUsize,
    posted: AtomicBool,
    panicked: AtomicBool,
}

impl HelperGroup<'_> {
    /// Asks for helpers until `wanted` are at work. Each runs the task once.
    pub fn invite(&self, wanted: usize) {
        self.check();
        let places = wanted.min(cores() - 1).saturating_sub(self.helpers());
        if places == 0 && !self.posted.load(Relaxed) {
            return;
        }
        let team = TEAM.get();
        if !self.posted.swap(true, Relaxed) {
            team.working.fetch_add(1, Relaxed);
        }
        let mut board = team.board.lock();
        self.withdraw(team, &mut board);
        if places == 0 {
            return;
        }
        // SAFETY: `with_helpers` keeps the group in place, and dismisses it before the task's borrow ends.
        board.push(Posting { group: unsafe { &*std::ptr::from_ref(self).cast() }, places });
        team.open_places.fetch_add(places, SeqCst);
        drop(board);
        team.rouse(1);
    }

    pub fn helpers(&self) -> usize {
        self.helpers.load(Acquire)
    }

    /// Passes a helper's panic on to the caller, which might otherwise wait for its share for ever.
    pub fn check(&self) {
        assert!(!self.panicked.load(Relaxed), "a worker thread panicked");
    }

    fn withdraw(&self, team: &Team, board: &mut Vec<Posting>) {
        if let Some(index) = board.iter().position(|posting| std::ptr::addr_eq(posting.group, self)) {
            team.open_places.fetch_sub(board.swap_remove(index).places, SeqCst);
        }
    }
}

struct Dismissal<'a>(&'a HelperGroup<'a>);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        if self.0.posted.load(Relaxed) {
            let team = TEAM.get();
            self.0.withdraw(team, &mut team.board.lock());
            let mut backoff = Backoff::default();
            while self.0.helpers() > 0 {
                backoff.pause();
            }
            team.working.fetch_sub(1, Relaxed);
        }
    }
}

/// Runs `lead`, which may invite helpers to run `task`, and returns when all have left.
pub fn with_helpers<R>(task: &(dyn Fn() + Sync), lead: impl FnOnce(&HelperGroup) -> R) -> R {
    let group = HelperGroup { task, helpers: 0.into(), posted: false.into(), panicked: false.into() };
    let dismissal = Dismissal(&group);
    let result = lead(&group);
    drop(dismissal);
    group.check();
    result
}

/// Calls `work` for each index below `count`, on up to `threads` threads.
pub fn for_each(count: usize, threads: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let task = || {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|index| *index < count)
            .for_each(&work);
    };
    with_helpers(&task, |group| {
        group.invite(threads.min(count).saturating_sub(1));
        task();
        group.invite(0);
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
