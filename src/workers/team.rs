//! The worker threads, and the board on which groups post their open places.
//!
//! Workers are ranked, and a place goes to the first idle one. Repeated jobs thus run on the same
//! few cores, whose caches turn over, while the other workers sleep on.

use super::{HelperGroup, LINGER, cores};
use crate::error::catch_panic;
use crate::sync::{AtomicU64, SpinLock, poll};
use crate::sys::thread;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

#[cfg(all(test, shuttle))]
use super::model::Parker;
#[cfg(not(all(test, shuttle)))]
use crate::sys::thread::Parker;

/// A worker's state, also before its thread has been started.
const ASLEEP: u64 = 0;
const WATCHING: u64 = 1;
const WORKING: u64 = 2;

#[derive(Default)]
pub struct Worker {
    state: AtomicU64,
    pub parker: Parker,
}

struct Posting {
    /// It lives only until it has withdrawn the posting and its helpers have left.
    group: &'static HelperGroup<'static>,
    places: u64,
}

pub struct Team {
    /// One for each core but the caller's.
    pub workers: Vec<Worker>,
    linger: Duration,
    board: SpinLock<Vec<Posting>>,
    /// The places on the board, so that idle workers can watch without its lock.
    open_places: AtomicU64,
    /// Callers and helpers at work. Workers stay out when the cores are taken.
    busy_cores: AtomicU64,
}

impl Default for Team {
    fn default() -> Self {
        Self::new(cores() - 1, LINGER)
    }
}

impl Team {
    pub fn new(size: usize, linger: Duration) -> Self {
        Self {
            workers: (0..size).map(|_| Worker::default()).collect(),
            linger,
            board: SpinLock::default(),
            open_places: AtomicU64::new(0),
            busy_cores: AtomicU64::new(0),
        }
    }

    pub fn size(&self) -> usize {
        self.workers.len()
    }

    pub fn occupy_core(&self) {
        self.busy_cores.fetch_add(1, Relaxed);
    }

    pub fn vacate_core(&self) {
        self.busy_cores.fetch_sub(1, Relaxed);
    }

    /// Replaces the group's posting.
    ///
    /// # Safety
    /// The group stays where it is until it has been withdrawn and has no helpers.
    pub unsafe fn post(&'static self, group: &HelperGroup, places: usize) {
        let mut board = self.board.lock();
        self.remove(group, &mut board);
        if places > 0 {
            // SAFETY: the caller keeps the group alive while a worker can reach it.
            let group = unsafe { &*std::ptr::from_ref(group).cast() };
            board.push(Posting { group, places: places as u64 });
            self.open_places.fetch_add(places as u64, SeqCst);
            drop(board);
            // Each worker that arrives wakes more, so the caller pays for one only.
            self.wake(1);
        }
    }

    /// No more helpers join the group after this.
    pub fn withdraw(&self, group: &HelperGroup) {
        self.remove(group, &mut self.board.lock());
    }

    fn remove(&self, group: &HelperGroup, board: &mut Vec<Posting>) {
        if let Some(index) = board.iter().position(|posting| std::ptr::addr_eq(posting.group, group)) {
            self.open_places.fetch_sub(board.swap_remove(index).places, SeqCst);
        }
    }

    /// The workers that the open places are meant for.
    fn wanted(&self) -> impl Iterator<Item = &Worker> {
        let idle_cores = (self.size() as u64 + 1).saturating_sub(self.busy_cores.load(Relaxed));
        let places = self.open_places.load(SeqCst).min(idle_cores);
        self.workers.iter().filter(|worker| worker.state.load(SeqCst) != WORKING).take(places as usize)
    }

    /// Wakes up to `count` of the wanted workers, and starts those that have no thread yet.
    fn wake(&'static self, count: usize) {
        let claim =
            |worker: &&Worker| worker.state.compare_exchange(ASLEEP, WATCHING, SeqCst, SeqCst).is_ok();
        for worker in self.wanted().filter(claim).take(count) {
            if !worker.parker.unpark() && thread::spawn("coaster-worker", || self.serve(worker)).is_err() {
                worker.state.store(ASLEEP, SeqCst);
            }
        }
    }

    fn serve(&'static self, me: &Worker) {
        me.parker.attach();
        loop {
            self.help_once(me);
        }
    }

    /// Waits for a place, and runs its task unless another worker or a withdrawal comes first.
    pub fn help_once(&'static self, me: &Worker) {
        me.state.store(WATCHING, SeqCst);
        self.wait_until_wanted(me);
        me.state.store(WORKING, SeqCst);
        let Some(group) = self.take_place() else { return };
        self.wake(2);
        let run = || {
            (group.task)();
            Ok(())
        };
        if catch_panic(run).is_err() {
            group.has_panicked.store(true, Relaxed);
        }
        // Before the group learns of it, so that its next job finds this worker idle.
        me.state.store(WATCHING, SeqCst);
        self.vacate_core();
        group.helpers.fetch_sub(1, Release);
    }

    fn wait_until_wanted(&self, me: &Worker) {
        let is_wanted =
            || self.open_places.load(SeqCst) > 0 && self.wanted().any(|worker| std::ptr::eq(worker, me));
        while !poll(self.linger, is_wanted) {
            me.state.store(ASLEEP, SeqCst);
            // A place that was posted before that store has woken nobody, so look once more.
            while me.state.load(SeqCst) == ASLEEP && !is_wanted() {
                me.parker.park();
            }
            me.state.store(WATCHING, SeqCst);
        }
    }

    /// Joins the group that has the fewest helpers.
    fn take_place(&self) -> Option<&'static HelperGroup<'static>> {
        let mut board = self.board.lock();
        let open = board.iter_mut().filter(|posting| posting.places > 0);
        let posting = open.min_by_key(|posting| posting.group.helpers())?;
        posting.places -= 1;
        posting.group.helpers.fetch_add(1, Relaxed);
        self.open_places.fetch_sub(1, SeqCst);
        self.occupy_core();
        Some(posting.group)
    }
}
