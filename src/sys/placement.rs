//! How many threads the library runs at once, and on which CPUs.
//!
//! `co_set_threads` decides, else the variables, else what the process was given.

use super::cpu_set::CpuSet;
use super::environment::setting;
use super::process::PerProcess;
use super::{cgroup, openmp, thread};
use crate::error::Result;
use std::os::unix::thread::JoinHandleExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

/// Zero and the empty set ask for the defaults.
#[derive(Clone, Copy, Default, PartialEq)]
struct Request {
    threads: usize,
    cpus: CpuSet,
}

#[derive(Clone, Copy)]
struct Placement {
    request: Request,
    /// Counts the calling thread.
    threads: usize,
    cpus: CpuSet,
}

#[derive(Default)]
struct State {
    placement: Option<Placement>,
    thread_ids: Vec<i32>,
}

/// What the program has set. It has no lock, so that a forked child can keep it.
static CHOSEN_THREADS: AtomicUsize = AtomicUsize::new(0);
static CHOSEN_CPUS: [AtomicU64; CpuSet::WORDS] = [const { AtomicU64::new(0) }; CpuSet::WORDS];
static CPUS_AT_LOAD: OnceLock<CpuSet> = OnceLock::new();

/// Threads are started under locks of any rank, so this one has none. Nothing is locked under it.
fn state() -> MutexGuard<'static, State> {
    static STATE: PerProcess<Mutex<State>> = PerProcess::new();
    STATE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

fn main_threads_cpus() -> CpuSet {
    CpuSet::of_thread(thread::main_id()).unwrap_or_default()
}

pub(super) fn remember_cpus_at_load() {
    CPUS_AT_LOAD.get_or_init(main_threads_cpus);
}

/// The main thread's affinity tells what the process was given, unless OpenMP has narrowed it.
fn given_cpus() -> CpuSet {
    if !openmp::binds_threads() {
        return main_threads_cpus();
    }
    let at_load = CPUS_AT_LOAD.get().copied().unwrap_or_default();
    main_threads_cpus().union(at_load).union(openmp::cpus_before_binding())
}

impl Request {
    fn chosen() -> Self {
        let cpus = CpuSet(CHOSEN_CPUS.each_ref().map(|word| word.load(Relaxed)));
        Self { threads: CHOSEN_THREADS.load(Relaxed), cpus }
    }

    /// Takes what is left open from the variables.
    fn with_variables(mut self) -> Result<Self> {
        if let Some(text) = setting("COASTER_THREADS").filter(|_| self.threads == 0) {
            self.threads = text.parse().map_err(|_| {
                error!(InvalidArgument, "COASTER_THREADS is {text:?}, not a number of threads")
            })?;
        }
        if let Some(text) = setting("COASTER_CPUS").filter(|_| self.cpus.is_empty()) {
            self.cpus = CpuSet::parse(&text)
                .and_then(usable)
                .map_err(|why| error!(InvalidArgument, "COASTER_CPUS is {text:?}: {why}"))?;
        }
        Ok(self)
    }

    fn place(self) -> Placement {
        let cpus = if self.cpus.is_empty() { given_cpus() } else { self.cpus };
        // A caller that can run elsewhere leaves all of the CPUs to the workers.
        let cores = cpus.count() + usize::from(!main_threads_cpus().without(cpus).is_empty());
        let limits = [cgroup::core_limit(Path::new("/")), Some(self.threads).filter(|most| *most > 0)];
        Placement {
            request: self,
            threads: limits.into_iter().flatten().fold(cores, usize::min).max(1),
            cpus,
        }
    }
}

/// Only the kernel knows which CPUs are online and in the process's cpuset, so a thread tries them.
fn usable(cpus: CpuSet) -> std::result::Result<CpuSet, String> {
    if cpus.without(main_threads_cpus()).is_empty() {
        return Ok(cpus);
    }
    let granted = thread::run_on_another(|| cpus.confine(0).then(|| CpuSet::of_thread(0)).flatten())
        .map_err(|cause| format!("cannot start a thread to try the CPUs: {cause}"))?;
    match cpus.without(granted.unwrap_or_default()).iter().next() {
        Some(cpu) => Err(format!("CPU {cpu} is absent, offline or outside the process's cpuset")),
        None => Ok(cpus),
    }
}

impl State {
    fn adopt(&mut self, placement: Placement) {
        self.placement = Some(placement);
        for id in &self.thread_ids {
            placement.cpus.confine(*id);
        }
    }
}

/// Zero and an empty list ask for the defaults. Threads that are running move at once.
pub fn choose(threads: usize, cpus: &[u32]) -> Result {
    let cpus = CpuSet::of(cpus.iter().map(|cpu| *cpu as usize))
        .and_then(usable)
        .map_err(|why| error!(InvalidArgument, "cpus: {why}"))?;
    let placement = Request { threads, cpus }.with_variables()?.place();
    let mut state = state();
    CHOSEN_THREADS.store(threads, Relaxed);
    CHOSEN_CPUS.iter().zip(cpus.0).for_each(|(word, bits)| word.store(bits, Relaxed));
    state.adopt(placement);
    Ok(())
}

/// Fails if a variable is malformed, and follows one that has changed.
pub fn read_variables() -> Result {
    let chosen = Request::chosen();
    let request = chosen.with_variables()?;
    if state().placement.is_none_or(|placement| placement.request != request) {
        let placement = request.place();
        let mut state = state();
        if chosen == Request::chosen() {
            state.adopt(placement);
        }
    }
    Ok(())
}

/// The most threads that work at once, the caller's included.
pub fn threads() -> usize {
    if let Some(placement) = state().placement {
        return placement.threads;
    }
    // A malformed variable is reported when a backend is made.
    let placement = Request::chosen().with_variables().unwrap_or_else(|_| Request::chosen()).place();
    state().placement.get_or_insert(placement).threads
}

/// Keeps a thread of the library on the library's CPUs, wherever its creator is pinned.
pub(super) struct Placed(i32);

impl Placed {
    pub fn enter() -> Self {
        state().thread_ids.push(thread::id());
        let placed = || state().placement.map(|placement| placement.cpus);
        // A move may take long, so no lock is held, and the program may choose other CPUs meanwhile.
        loop {
            let cpus = placed();
            cpus.unwrap_or_else(main_threads_cpus).confine(0);
            if cpus == placed() {
                return Self(thread::id());
            }
        }
    }
}

/// Places a new thread from outside. One whose creator is pinned could not run before that gives way.
///
/// `has_begun` becomes true before the thread calls `Placed::enter`.
pub(super) fn place_new_thread(thread: &JoinHandle<()>, has_begun: &AtomicBool) {
    let state = state();
    if let Some(Placement { cpus, .. }) = state.placement.filter(|_| !has_begun.load(Relaxed)) {
        // SAFETY: the thread cannot end while this holds the lock that it has yet to take, and the mask is
        // plain data of the size given.
        unsafe {
            libc::pthread_setaffinity_np(thread.as_pthread_t(), size_of_val(&cpus.0), cpus.0.as_ptr().cast())
        };
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        state().thread_ids.retain(|id| *id != self.0);
    }
}

/// The CPU that this thread was on a moment ago.
pub fn current_cpu() -> Option<usize> {
    // SAFETY: the call takes nothing.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// Moves this thread of the library to another of its CPUs, if it has one.
#[cold]
pub fn leave_cpu(cpu: usize) {
    let placed = |state: &State| state.placement.map(|placement| placement.cpus);
    let before = placed(&state());
    let (Some(own), Ok(left)) = (CpuSet::of_thread(0), CpuSet::of([cpu])) else { return };
    // The move may take long, so no lock is held, and the program may choose other CPUs meanwhile.
    if own.without(left).confine(0) {
        let state = state();
        placed(&state).filter(|now| Some(*now) != before).unwrap_or(own).confine(0);
    }
}
