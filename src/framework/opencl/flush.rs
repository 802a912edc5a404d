//! Getting queued commands started, which OpenCL promises only after a flush.
//!
//! On a GPU a flush adds a quarter to the cost of a command. A lone command is flushed at once; in a
//! burst, a thread flushes for all of them a moment later.

use super::api::{Api, Object, cl, is_exiting};
use super::context::Shared;
use crate::error::Result;
use crate::sync::SpinLock;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Commands this close to a flush count as a burst.
const BURST: Duration = Duration::from_micros(20);
const DELAY: Duration = Duration::from_micros(100);

pub struct Flushable {
    pub object: Object,
    flushed_at: SpinLock<Instant>,
    /// A flush is on its way, and has not begun.
    is_promised: AtomicBool,
}

impl Flushable {
    pub fn new(object: Object) -> Self {
        Self { object, flushed_at: SpinLock::new(Instant::now()), is_promised: false.into() }
    }

    pub fn flush(&self, api: &Api) -> Result {
        // SAFETY: the queue is alive.
        unsafe { cl!(api, clFlush(self.object.raw())) }.map(|()| *self.flushed_at.lock() = Instant::now())
    }

    /// The commands stand even if the flush fails, and the next wait flushes again.
    #[inline]
    pub fn flush_soon(self: &Arc<Self>, shared: &Shared) {
        if self.is_promised.load(SeqCst) {
            return;
        }
        let is_burst = shared.device.kind == crate::framework::DeviceType::Gpu
            && self.flushed_at.lock().elapsed() < BURST;
        if !(is_burst && self.promise(shared)) {
            let _ = self.flush(shared.api);
        }
    }

    fn promise(self: &Arc<Self>, shared: &Shared) -> bool {
        // A queue that is released meanwhile is flushed by that.
        let (queue, api) = (Arc::downgrade(self), shared.api);
        self.is_promised.store(true, SeqCst);
        let queued = shared.flusher.run(Box::new(move || {
            std::thread::sleep(DELAY);
            if let Some(queue) = queue.upgrade() {
                queue.is_promised.store(false, SeqCst);
                if !is_exiting() {
                    let _ = queue.flush(api);
                }
            }
            Ok(())
        }));
        queued.inspect_err(|_| self.is_promised.store(false, SeqCst)).is_ok()
    }
}
