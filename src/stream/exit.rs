//! Work that is still queued when the process exits.

use super::timeline::TIMELINES;
use crate::framework::Framework;
use crate::sync::poll;
use crate::sys::process::{self, PerProcess};
use once_cell::sync::OnceCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Start,
    /// The first builds may come from a cache, and not start the compiler.
    Build,
}

/// Exit handlers run in reverse order, so the drain is registered anew after each step at which a
/// driver may have registered its own. They do that early on, and handlers cannot be removed.
pub fn drain_before_drivers_exit(framework: Framework, step: Step) {
    static COUNTS: [[AtomicUsize; 2]; 3] = [const { [const { AtomicUsize::new(0) }; 2] }; 3];
    let most = if step == Step::Start { 1 } else { 32 };
    if COUNTS[framework as usize][step as usize].fetch_add(1, Relaxed) < most {
        process::at_exit(drain_at_exit);
    }
}

/// Gives threads that run queued work on the CPU time to finish before the process takes their
/// drivers apart. CUDA copes by itself, and work that is stuck must not keep the process alive.
pub extern "C" fn drain_at_exit() {
    static DEADLINE: PerProcess<OnceCell<Instant>> = PerProcess::new();
    let deadline = *DEADLINE.get().get_or_init(|| Instant::now() + Duration::from_secs(4));
    for timeline in TIMELINES.handles().filter_map(|handle| TIMELINES.find(handle)) {
        if timeline.context().device().framework != Framework::Cuda {
            let tick = timeline.now().tick;
            poll(deadline.saturating_duration_since(Instant::now()), || {
                timeline.has_reached(tick).unwrap_or(true)
            });
        }
    }
}
