//! Stand-ins that let shuttle switch threads at each access. Its own atomics cannot be statics that
//! outlive one execution, and the shards and registries are.

use std::cell::Cell;
use std::sync::atomic::Ordering;

pub use super::SpinLock as Mutex;

thread_local!(static IS_EXPLORING: Cell<bool> = const { Cell::new(false) });

/// The running task's number, inside `explore`.
pub fn task() -> Option<usize> {
    IS_EXPLORING.get().then(shuttle::current::get_current_task).flatten().map(usize::from)
}

fn switch() {
    if task().is_some() && !std::thread::panicking() {
        shuttle::thread::sleep(std::time::Duration::ZERO);
    }
}

pub fn yield_now() -> bool {
    task().inspect(|_| shuttle::thread::yield_now()).is_some()
}

#[derive(Default)]
pub struct AtomicU64(std::sync::atomic::AtomicU64);

macro_rules! switching {
    ($($name:ident($($value:ident)?) -> $result:ty;)*) => {
        $(pub fn $name(&self, $($value: u64,)? ordering: Ordering) -> $result {
            switch();
            self.0.$name($($value,)? ordering)
        })*
    };
}

impl AtomicU64 {
    pub const fn new(value: u64) -> Self {
        Self(std::sync::atomic::AtomicU64::new(value))
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        switch();
        self.0.compare_exchange(old, new, success, failure)
    }

    switching! {
        load() -> u64;
        store(value) -> ();
        swap(value) -> u64;
        fetch_add(value) -> u64;
        fetch_sub(value) -> u64;
        fetch_max(value) -> u64;
    }
}

/// Runs `scenario` under many seeded schedules. They share the process's shards, so one at a time.
pub fn explore(scenario: impl Fn() + Send + Sync + 'static) {
    static ONE_AT_A_TIME: super::SleepingMutex<()> = super::SleepingMutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    IS_EXPLORING.set(true);
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, 20_000), config).run(scenario);
    IS_EXPLORING.set(false);
}
