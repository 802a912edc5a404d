//! The thread that gives back what pools have left unused. It ticks only while some pool has such memory.

use super::Pool;
use crate::error::catch_panic;
use crate::sync::{Mutex, Notifier, poll, rank};
use crate::sys::process::{self, PerProcess};
use crate::sys::stack::with_usual_room;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

/// Memory is back with the driver when it has lain unused for this long.
pub const IDLE_TIME: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);
/// Two fewer than fit: it takes one to notice an idle slab, and the release needs time too.
pub const IDLE_TICKS: u64 = (IDLE_TIME.as_millis() / TICK.as_millis()) as u64 - 2;
const EXIT_WAIT: Duration = Duration::from_secs(2);

static CLOCK: AtomicU64 = AtomicU64::new(IDLE_TICKS);

/// The time in ticks. It stands still while there is nothing to watch.
#[inline]
pub fn now() -> u64 {
    CLOCK.load(Relaxed)
}

/// A pool, locked while the thread works on it.
type Watched = Arc<Mutex<Option<Arc<Pool>>, { rank::CATALOG }>>;

#[derive(Default)]
struct Decay {
    pools: Mutex<Vec<Watched>, { rank::CATALOG }>,
    is_needed: AtomicBool,
    has_need: Notifier,
    has_thread: AtomicBool,
    is_ticking: AtomicBool,
    is_exiting: AtomicBool,
}

static DECAY: PerProcess<Decay> = PerProcess::new();

/// While this lives, the pool decays. Afterwards the thread has no hold on it, nor on its context.
pub struct Watch(Watched);

impl Watch {
    pub fn new(pool: Arc<Pool>) -> Self {
        // Exit handlers run in reverse order, so this one comes before that of the pool's driver.
        static HAS_EXIT_HANDLER: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
        if !HAS_EXIT_HANDLER[pool.engine.device.framework as usize].swap(true, Relaxed) {
            process::at_exit(stop_at_exit);
        }
        let watched = Watched::default();
        *watched.lock() = Some(pool);
        DECAY.get().pools.lock().push(watched.clone());
        Self(watched)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        DECAY.get().pools.lock().retain(|other| !Arc::ptr_eq(other, &self.0));
        let pool = self.0.lock().take();
        drop(pool);
    }
}

/// Comes after memory has been freed.
pub fn wake() {
    let decay = DECAY.get();
    if decay.is_needed.load(SeqCst) || decay.is_needed.swap(true, SeqCst) {
        return;
    }
    if decay.has_thread.swap(true, SeqCst) {
        decay.has_need.notify_one();
    } else if with_usual_room(|| process::spawn("coaster-decay", || decay.serve())).is_err() {
        // The next free tries again.
        decay.has_thread.store(false, SeqCst);
        decay.is_needed.store(false, SeqCst);
    }
}

impl Decay {
    fn serve(&self) {
        loop {
            self.has_need.wait_until(Duration::ZERO, || self.is_needed.load(SeqCst));
            std::thread::sleep(TICK);
            // Before the pools are looked at, so that no later free goes unnoticed.
            self.is_needed.store(false, SeqCst);
            self.is_ticking.store(true, SeqCst);
            if !self.is_exiting.load(SeqCst) && self.tick() {
                self.is_needed.store(true, SeqCst);
            }
            self.is_ticking.store(false, SeqCst);
        }
    }

    /// True if anything is left to watch.
    fn tick(&self) -> bool {
        CLOCK.fetch_add(1, Relaxed);
        let (pools, mut has_more) = (self.pools.lock().clone(), false);
        for watched in pools {
            if let Some(pool) = &*watched.lock() {
                has_more |= catch_panic(|| Ok(pool.decay())).unwrap_or(false);
            }
        }
        has_more
    }
}

/// Keeps the thread out of drivers that are being taken apart.
extern "C" fn stop_at_exit() {
    let decay = DECAY.get();
    decay.is_exiting.store(true, SeqCst);
    poll(EXIT_WAIT, || !decay.is_ticking.load(SeqCst));
}
