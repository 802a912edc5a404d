//! Waiting for all earlier work of a context, on streams that the library may never have seen.
//!
//! `cuCtxSynchronize` would invalidate every graph capture in the context. `cuMemFree` waits for the
//! same work and harms none, so a barrier frees a small buffer.

use super::api::cu;
use super::context::{Handle, Shared};
use crate::error::{Result, Status};
use crate::framework::{ALIGNMENT, Fence, Layout, Place, Queue, unsupported};
use crate::sys::foreign::call_driver;
use cuda_driver_sys::CUdeviceptr;
use parking_lot::Mutex;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// One to free, ready even when the device is full, and one that keeps the driver from unmapping
/// their page each time, which takes 25 times as long.
const BUFFERS: usize = 2;

/// The number of the first barrier that covers some work.
#[derive(Clone, Copy, PartialEq)]
pub struct Ticket(u64);

pub struct Barrier {
    handle: Handle,
    /// Locked for the length of a barrier.
    buffers: Mutex<Vec<CUdeviceptr>>,
    started: AtomicU64,
    completed: AtomicU64,
}

impl Barrier {
    pub fn new(handle: Handle) -> Result<Self> {
        let barrier = Self { handle, buffers: Mutex::default(), started: 0.into(), completed: 0.into() };
        barrier.refill(&mut barrier.buffers.lock())?;
        Ok(barrier)
    }

    /// Stands for everything queued so far.
    pub fn ticket(&self) -> Ticket {
        Ticket(self.started.load(SeqCst) + 1)
    }

    pub fn has_passed(&self, ticket: Ticket) -> bool {
        self.completed.load(SeqCst) >= ticket.0
    }

    pub fn wait(&self, ticket: Ticket) -> Result {
        if self.has_passed(ticket) {
            return Ok(());
        }
        let _current = self.handle.enter()?;
        let mut buffers = self.buffers.lock();
        if self.has_passed(ticket) {
            return Ok(());
        }
        let buffer = buffers.pop().map_or_else(|| self.handle.allocate(ALIGNMENT), Ok)?;
        let number = self.started.fetch_add(1, SeqCst) + 1;
        // SAFETY: the buffer is ours, and has left the list.
        unsafe { cu!(self.handle.api, cuMemFree_v2(buffer)) }?;
        // This also reports a fault in the work that was waited for.
        match self.refill(&mut buffers) {
            Err(error) if error.status() != Status::OutOfMemory => return Err(error),
            _ => self.completed.store(number, SeqCst),
        }
        Ok(())
    }

    fn refill(&self, buffers: &mut Vec<CUdeviceptr>) -> Result {
        while buffers.len() < BUFFERS {
            buffers.push(self.handle.allocate(ALIGNMENT)?);
        }
        Ok(())
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        for buffer in self.buffers.get_mut().drain(..) {
            // SAFETY: the buffer is ours, and has left the list.
            self.handle.release(|api| _ = unsafe { call_driver(|| (api.cuMemFree_v2)(buffer)) });
        }
    }
}

/// Passes only when someone waits for it, or for a later one.
pub struct WholeDeviceFence {
    ticket: Ticket,
    shared: Arc<Shared>,
}

impl WholeDeviceFence {
    pub fn record(shared: &Arc<Shared>) -> Arc<dyn Fence> {
        Arc::new(Self { ticket: shared.barrier.ticket(), shared: shared.clone() })
    }
}

impl Fence for WholeDeviceFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.shared.barrier.has_passed(self.ticket))
    }

    fn wait(&self) -> Result {
        self.shared.barrier.wait(self.ticket)
    }

    fn passes_with(&self, earlier: &dyn Fence) -> bool {
        (earlier as &dyn Any).downcast_ref::<Self>().is_some_and(|earlier| earlier.ticket == self.ticket)
    }

    fn seconds_since(&self, _start: &dyn Fence) -> Result<f64> {
        unsupported("timing of the whole device")
    }
}

pub struct WholeDeviceQueue(pub Arc<Shared>);

impl Queue for WholeDeviceQueue {
    unsafe fn copy(&self, _dst: Place, _src: Place, _size: usize) -> Result {
        unsupported("copy without a stream")
    }

    unsafe fn copy_strided(&self, _dst: &Layout, _src: &Layout) -> Result {
        unsupported("copy without a stream")
    }

    unsafe fn fill(&self, _dst: Place, _size: usize, _pattern: &[u8]) -> Result {
        unsupported("fill without a stream")
    }

    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(WholeDeviceFence::record(&self.0))
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        unsupported("timing of the whole device")
    }

    fn wait(&self, _fence: &Arc<dyn Fence>) -> Result<bool> {
        Ok(false)
    }

    fn finish(&self) -> Result {
        self.0.barrier.wait(self.0.barrier.ticket())
    }
}
