//! The worker threads, and the board on which groups post their open places.
//!
//! Workers are ranked, and a place goes to the first idle one. Repeated jobs thus run on the same
//! few cores, whose caches turn over, while the other workers sleep on.
//!
//! A worker that inherited a low priority, and may not raise it, ends rather than sleep or help a caller
//! of a higher one. The next caller that wants it starts another.

use super::{HelperGroup, LINGER};
use crate::error::catch_panic;
use crate::sync::{AtomicU64, SpinLock, poll};
use crate::sys::{machine, placement, priority, thread};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

#[cfg(all(test, shuttle))]
use super::model::Parker;
#[cfg(not(all(test, shuttle)))]
use crate::sys::thread::Parker;

/// A helper offers its core to other threads this often, between two pieces. That is sooner than the
/// kernel would take it away in the middle of one.
const TURN: Duration = Duration::from_millis(1);

/// A worker's state, also before its thread has been started.
const ASLEEP: u64 = 0;
const WATCHING: u64 = 1;
const WORKING: u64 = 2;

#[derive(Default)]
pub struct Worker {
    rank: usize,
    state: AtomicU64,
    pub parker: Parker,
}

struct Posting {
    /// It lives only until it has withdrawn the posting and its helpers have left.
    group: &'static HelperGroup<'static>,
    places: u64,
    niceness: i32,
}

pub struct Team {
    /// One for each CPU of the machine. Only the first `size` are used.
    pub workers: Vec<Worker>,
    size: AtomicUsize,
    linger: Duration,
    turn: Duration,
    board: SpinLock<Vec<Posting>>,
    /// The places on the board, so that idle workers can watch without its lock.
    open_places: AtomicU64,
    /// The least of the postings'.
    least_niceness: AtomicI32,
    latest_callers_cpu: AtomicUsize,
    /// Callers and helpers at work. Workers stay out when the cores are taken.
    busy_cores: AtomicU64,
}

impl Default for Team {
    fn default() -> Self {
        let team = Self::new(machine::cpu_count(), LINGER, TURN);
        team.follow_placement();
        team
    }
}

impl Team {
    pub fn new(size: usize, linger: Duration, turn: Duration) -> Self {
        Self {
            workers: (0..size).map(|rank| Worker { rank, ..Worker::default() }).collect(),
            size: size.into(),
            linger,
            turn,
            board: SpinLock::default(),
            open_places: AtomicU64::new(0),
            least_niceness: i32::MAX.into(),
            latest_callers_cpu: usize::MAX.into(),
            busy_cores: AtomicU64::new(0),
        }
    }

    pub fn size(&self) -> usize {
        self.size.load(SeqCst)
    }

    /// Takes the number of threads that is set now. Workers beyond it end.
    pub fn follow_placement(&self) {
        // Another thread may change the number meanwhile, so look again after each change.
        loop {
            let size = (placement::threads() - 1).min(self.workers.len());
            if self.size.swap(size, SeqCst) == size {
                return;
            }
            self.workers[size..].iter().for_each(|worker| _ = worker.parker.unpark());
        }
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
    pub unsafe fn post(&'static self, group: &HelperGroup, places: usize, niceness: i32) {
        self.latest_callers_cpu.store(placement::current_cpu().unwrap_or(usize::MAX), Relaxed);
        // SAFETY: the caller keeps the group alive while a worker can reach it.
        let group = unsafe { &*std::ptr::from_ref(group).cast() };
        self.replace(group, Some(Posting { group, places: places as u64, niceness }));
        // Each worker that arrives wakes more, so the caller pays for one only.
        self.wake(1);
    }

    /// No more helpers join the group after this.
    pub fn withdraw(&self, group: &HelperGroup) {
        self.replace(group, None);
    }

    fn replace(&self, group: &HelperGroup, posting: Option<Posting>) {
        let mut board = self.board.lock();
        board.retain(|posting| !std::ptr::addr_eq(posting.group, group));
        board.extend(posting);
        let least_niceness = board.iter().map(|posting| posting.niceness).min();
        self.least_niceness.store(least_niceness.unwrap_or(i32::MAX), Relaxed);
        self.open_places.store(board.iter().map(|posting| posting.places).sum(), SeqCst);
    }

    /// The workers that the open places are meant for.
    fn wanted(&self) -> impl Iterator<Item = &Worker> {
        let workers = &self.workers[..self.size()];
        let idle_cores = (workers.len() as u64 + 1).saturating_sub(self.busy_cores.load(Relaxed));
        let places = self.open_places.load(SeqCst).min(idle_cores);
        workers.iter().filter(|worker| worker.state.load(SeqCst) != WORKING).take(places as usize)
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
        let niceness = priority::niceness(0);
        let may_sleep = niceness <= priority::niceness(thread::main_id());
        while self.wait_until_wanted(me, may_sleep) && niceness <= self.least_niceness.load(Relaxed) {
            self.avoid_callers_cpu();
            self.help_once(me);
        }
        me.parker.detach();
        me.state.store(ASLEEP, SeqCst);
    }

    /// The kernel may wake a worker on the caller's own CPU, where it would only take the caller's time.
    fn avoid_callers_cpu(&self) {
        if let Some(cpu) =
            placement::current_cpu().filter(|cpu| *cpu == self.latest_callers_cpu.load(Relaxed))
        {
            placement::leave_cpu(cpu);
        }
    }

    /// False if the worker should end.
    pub fn wait_until_wanted(&self, me: &Worker, may_sleep: bool) -> bool {
        let is_surplus = || me.rank >= self.size();
        let has_news = || {
            is_surplus()
                || (self.open_places.load(SeqCst) > 0 && self.wanted().any(|worker| worker.rank == me.rank))
        };
        while !poll(self.linger, has_news) {
            if !may_sleep {
                return false;
            }
            me.state.store(ASLEEP, SeqCst);
            // A place that was posted before that store has woken nobody, so look once more.
            while me.state.load(SeqCst) == ASLEEP && !has_news() {
                me.parker.park();
            }
            me.state.store(WATCHING, SeqCst);
        }
        !is_surplus()
    }

    /// Helps a group for one turn, unless another worker or a withdrawal comes first.
    pub fn help_once(&'static self, me: &Worker) {
        // Before it joins, since a thread that it wakes may take its core.
        self.wake(2);
        let Some(group) = self.take_place(me) else { return };
        let take_turn = || {
            let start = Instant::now();
            while (group.task)() {
                if start.elapsed() >= self.turn {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        let outcome = catch_panic(take_turn);
        if outcome.is_err() {
            group.has_panicked.store(true, Relaxed);
        }
        // Before the group learns of it, so that its next job finds this worker idle.
        me.state.store(WATCHING, SeqCst);
        self.vacate_core();
        let has_work_left = matches!(outcome, Ok(true));
        if has_work_left {
            self.reopen_place(group);
        }
        group.helpers.fetch_sub(1, Release);
        if has_work_left {
            self.wake(1);
            std::thread::yield_now();
        }
    }

    fn reopen_place(&self, group: &HelperGroup) {
        let mut board = self.board.lock();
        if let Some(posting) = board.iter_mut().find(|posting| std::ptr::addr_eq(posting.group, group)) {
            posting.places += 1;
            self.open_places.fetch_add(1, SeqCst);
        }
    }

    /// Joins the group that has the fewest helpers.
    fn take_place(&self, me: &Worker) -> Option<&'static HelperGroup<'static>> {
        let mut board = self.board.lock();
        let open = board.iter_mut().filter(|posting| posting.places > 0);
        let posting = open.min_by_key(|posting| posting.group.helpers())?;
        // Before the place is gone, so that no wanted worker is overlooked in between.
        me.state.store(WORKING, SeqCst);
        posting.places -= 1;
        posting.group.helpers.fetch_add(1, Relaxed);
        self.open_places.fetch_sub(1, SeqCst);
        self.occupy_core();
        Some(posting.group)
    }
}
