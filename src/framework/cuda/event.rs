//! CUDA events, as fences.
//!
//! Another thread may begin and end a graph capture just around the recording of an event. The driver
//! then refuses the event as an invalid value, and a barrier takes its place.

use super::api::{INVALID_VALUE, NOT_READY, cu};
use super::barrier::Ticket;
use super::context::Shared;
use crate::error::Result;
use crate::framework::{Fence, concrete};
use crate::sys::foreign::call_driver;
use cuda_driver_sys::*;
use std::sync::Arc;

pub struct Event {
    raw: usize,
    is_timed: bool,
    ticket: Ticket,
    shared: Arc<Shared>,
}

impl Event {
    /// # Safety
    /// The stream is alive, and its context is `shared`'s and current.
    pub unsafe fn record(shared: &Arc<Shared>, stream: CUstream, is_timed: bool) -> Result<Self> {
        let api = shared.handle.api;
        let spare = if is_timed { None } else { shared.spare_events.lock().pop() };
        let mut raw = spare.unwrap_or(0) as CUevent;
        if raw.is_null() {
            let flags = if is_timed { 0 } else { CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
            // SAFETY: the driver writes one handle.
            unsafe { cu!(api, cuEventCreate(&mut raw, flags)) }?;
        }
        let event =
            Self { raw: raw as usize, is_timed, ticket: shared.barrier.ticket(), shared: shared.clone() };
        // SAFETY: both are alive, and of this context.
        unsafe { cu!(api, cuEventRecord(raw, stream)) }?;
        Ok(event)
    }

    /// Makes the stream's later work wait for the event. False if only the host can wait for it.
    ///
    /// # Safety
    /// The stream is alive, and its context is current.
    pub unsafe fn hold_back(&self, stream: CUstream) -> Result<bool> {
        let handle = self.shared.handle;
        if !handle.is_alive() {
            return Ok(false);
        }
        // SAFETY: both are alive; a stream may wait for an event of another context.
        match unsafe { call_driver(|| (handle.api.cuStreamWaitEvent)(stream, self.raw(), 0)) } {
            INVALID_VALUE => Ok(false),
            code => handle.api.check(code, "cuStreamWaitEvent").map(|()| true),
        }
    }

    fn raw(&self) -> CUevent {
        self.raw as CUevent
    }
}

impl Fence for Event {
    fn is_done(&self) -> Result<bool> {
        let api = self.shared.handle.api;
        let _current = self.shared.handle.enter()?;
        // SAFETY: the event is alive.
        match unsafe { call_driver(|| (api.cuEventQuery)(self.raw())) } {
            NOT_READY => Ok(false),
            INVALID_VALUE => Ok(self.shared.barrier.has_passed(self.ticket)),
            code => api.check(code, "cuEventQuery").map(|()| true),
        }
    }

    fn wait(&self) -> Result {
        let api = self.shared.handle.api;
        let _current = self.shared.handle.enter()?;
        // SAFETY: the event is alive.
        match unsafe { call_driver(|| (api.cuEventSynchronize)(self.raw())) } {
            INVALID_VALUE => self.shared.barrier.wait(self.ticket),
            code => api.check(code, "cuEventSynchronize"),
        }
    }

    fn seconds_since(&self, start: &dyn Fence) -> Result<f64> {
        let (start, mut milliseconds) = (concrete::<Self>(start).raw(), 0.0);
        let _current = self.shared.handle.enter()?;
        // SAFETY: both events are alive, and the driver writes one float.
        unsafe { cu!(self.shared.handle.api, cuEventElapsedTime(&mut milliseconds, start, self.raw())) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.is_timed {
            self.shared.handle.release(|api| {
                // SAFETY: the event is ours; the driver frees a pending one when it completes.
                _ = unsafe { call_driver(|| (api.cuEventDestroy_v2)(self.raw())) };
            });
        } else {
            // A wait that is already queued is not affected when the event is recorded again.
            self.shared.spare_events.lock().push(self.raw);
        }
    }
}
