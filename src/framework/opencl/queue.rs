//! OpenCL command queues and events.

use super::api::{Api, Object, check, cl, cl_info};
use super::context::Shared;
use super::flush::Flushable;
use crate::error::Result;
use crate::framework::{Fence, Layout, Pace, Place, Queue, concrete, unsupported};
use once_cell::sync::OnceCell;
use opencl_sys::*;
use parking_lot::Mutex;
use std::any::Any;
use std::ptr::{null, null_mut};
use std::sync::Arc;

pub struct ClQueue {
    queue: Arc<Flushable>,
    pace: Pace,
    /// Profiling slows every command down, so timed events go to a queue of their own.
    timing: OnceCell<Timing>,
    shared: Arc<Shared>,
}

struct Timing {
    queue: Arc<Flushable>,
    /// NVIDIA's driver gives a marker no time of its own, so a few bytes are filled here instead.
    target: Object,
}

/// NVIDIA's fill never ends from 4 GiB on.
const LONGEST_FILL: usize = 1 << 30;

impl ClQueue {
    pub fn new(shared: Arc<Shared>, queue: Object, pace: Pace) -> Self {
        Self { queue: Arc::new(Flushable::new(queue)), pace, timing: OnceCell::new(), shared }
    }

    #[inline]
    pub fn handle(&self) -> cl_command_queue {
        self.queue.object.raw()
    }

    /// Follows each command.
    #[inline]
    pub fn submit(&self) {
        if self.pace == Pace::Background {
            self.queue.flush_soon(&self.shared);
        }
    }

    /// # Safety
    /// As for `Queue::copy`.
    unsafe fn enqueue_copy(&self, dst: Place, src: Place, size: usize, blocking: cl_bool) -> Result {
        let (api, queue) = (self.shared.api, self.handle());
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match (dst, src) {
                (Place::Device { buffer, offset }, Place::Host(host)) => {
                    cl!(
                        api,
                        clEnqueueWriteBuffer(
                            queue,
                            buffer as _,
                            blocking,
                            offset,
                            size,
                            host as _,
                            0,
                            null(),
                            null_mut()
                        )
                    )
                }
                (Place::Host(host), Place::Device { buffer, offset }) => {
                    cl!(
                        api,
                        clEnqueueReadBuffer(
                            queue,
                            buffer as _,
                            blocking,
                            offset,
                            size,
                            host as _,
                            0,
                            null(),
                            null_mut()
                        )
                    )
                }
                (Place::Device { buffer: to, offset: at }, Place::Device { buffer: from, offset }) => {
                    cl!(
                        api,
                        clEnqueueCopyBuffer(
                            queue,
                            from as _,
                            to as _,
                            offset,
                            at,
                            size,
                            0,
                            null(),
                            null_mut()
                        )
                    )
                }
                (Place::Host(_), Place::Host(_)) => unsupported("copy within the host"),
            }
        }
    }

    /// # Safety
    /// `event` is a new event of `queue`.
    unsafe fn fence(&self, queue: &Arc<Flushable>, event: cl_event) -> ClFence {
        let (api, context) = (self.shared.api, self.shared.context.raw() as usize);
        // SAFETY: the caller gives its reference up.
        let event = unsafe { Object::new(event, api.clReleaseEvent) };
        ClFence { api, event, context, unflushed: Mutex::new(Some(queue.clone())) }
    }

    fn marker(&self) -> Result<ClFence> {
        let mut event = null_mut();
        // SAFETY: the queue is alive, and the event is new.
        let fence = unsafe {
            cl!(self.shared.api, clEnqueueMarkerWithWaitList(self.handle(), 0, null(), &mut event))?;
            self.fence(&self.queue, event)
        };
        match self.pace {
            Pace::Background => self.submit(),
            Pace::Foreground => fence.flush()?,
        }
        Ok(fence)
    }
}

impl Queue for ClQueue {
    fn raw(&self) -> Result<usize> {
        Ok(self.handle() as usize)
    }

    unsafe fn copy(&self, dst: Place, src: Place, size: usize) -> Result {
        // SAFETY: the caller's promise is the same.
        unsafe { self.enqueue_copy(dst, src, size, CL_FALSE) }.map(|()| self.submit())
    }

    unsafe fn copy_now(&self, dst: Place, src: Place, size: usize) -> Result {
        // Drivers take ordinary memory faster in a blocking write, and pinned memory in the other kind.
        let blocks = src.host().is_none_or(|host| !self.shared.is_mapped(host, size));
        // SAFETY: the caller's promise is the same.
        unsafe { self.enqueue_copy(dst, src, size, if blocks { CL_TRUE } else { CL_FALSE }) }?;
        // A blocking write may return once it has taken its source.
        if dst.host().is_some() { Ok(()) } else { self.finish() }
    }

    unsafe fn copy_strided(&self, dst: &Layout, src: &Layout) -> Result {
        // SAFETY: the caller's promise is the same.
        let result = unsafe { super::rectangle::copy(self.shared.api, self.handle(), dst, src) };
        self.submit();
        result
    }

    unsafe fn fill(&self, dst: Place, size: usize, pattern: &[u8]) -> Result {
        let (Place::Device { buffer, offset }, 1..=128) = (dst, pattern.len()) else {
            return unsupported("such fill");
        };
        let is_aligned = |width: usize| (offset | size).is_multiple_of(width);
        if !pattern.len().is_power_of_two() || !is_aligned(pattern.len()) {
            return unsupported("fill with such a pattern");
        }
        // Drivers store one pattern at a time, so a wider one is faster.
        let wide: [u8; 16] = std::array::from_fn(|index| pattern[index & (pattern.len() - 1)]);
        let pattern = if pattern.len() < wide.len() && is_aligned(wide.len()) { &wide } else { pattern };
        let (api, queue, bytes) = (self.shared.api, self.handle(), pattern.as_ptr().cast());
        for at in (0..size).step_by(LONGEST_FILL) {
            let (offset, size) = (offset + at, LONGEST_FILL.min(size - at));
            // SAFETY: the caller vouches for the range, and the driver copies the pattern.
            unsafe {
                cl!(
                    api,
                    clEnqueueFillBuffer(
                        queue,
                        buffer as _,
                        bytes,
                        pattern.len(),
                        offset,
                        size,
                        0,
                        null(),
                        null_mut()
                    )
                )
            }?;
        }
        self.submit();
        Ok(())
    }

    unsafe fn hold_import(&self, buffer: Place, hold: bool) -> Result {
        let Some(importer) = &self.shared.importer else { return unsupported("import of memory") };
        // SAFETY: the caller vouches for the buffer.
        unsafe { importer.hold(self.handle(), buffer.address() as cl_mem, hold) }
    }

    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(self.marker()?))
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        let open = || {
            let queue = Arc::new(Flushable::new(self.shared.create_queue(CL_QUEUE_PROFILING_ENABLE)?));
            Ok(Timing { queue, target: self.shared.create_buffer(0, 4)? })
        };
        let (Timing { queue, target }, after) = (self.timing.get_or_try_init(open)?, self.marker()?);
        after.flush()?;
        let (raw, zero, mut event) = (queue.object.raw(), c"".as_ptr().cast(), null_mut());
        // SAFETY: queue, buffer and event are alive and of one context, and the fill fits.
        let timed: Arc<dyn Fence> = Arc::new(unsafe {
            cl!(
                self.shared.api,
                clEnqueueFillBuffer(raw, target.raw(), zero, 1, 0, 4, 1, &after.event.raw(), &mut event)
            )?;
            self.fence(queue, event)
        });
        // Later work must not start before the time is taken.
        self.wait(&timed)?;
        Ok(timed)
    }

    fn wait(&self, fence: &Arc<dyn Fence>) -> Result<bool> {
        let fence = (&**fence as &dyn Any).downcast_ref::<ClFence>();
        let Some(fence) = fence.filter(|fence| fence.context == self.shared.context.raw() as usize) else {
            return Ok(false);
        };
        fence.flush()?;
        // SAFETY: queue and event are alive, and of one context.
        unsafe {
            cl!(
                self.shared.api,
                clEnqueueBarrierWithWaitList(self.handle(), 1, &fence.event.raw(), null_mut())
            )
        }?;
        Ok(true)
    }

    fn finish(&self) -> Result {
        // SAFETY: the queue is alive.
        unsafe { cl!(self.shared.api, clFinish(self.handle())) }
    }
}

struct ClFence {
    api: &'static Api,
    event: Object,
    context: usize,
    /// Its queue, until that has been flushed for it.
    unflushed: Mutex<Option<Arc<Flushable>>>,
}

impl ClFence {
    /// Needed before another queue waits for it, or the host asks after it.
    fn flush(&self) -> Result {
        let mut unflushed = self.unflushed.lock();
        unflushed.as_ref().map_or(Ok(()), |queue| queue.flush(self.api)).map(|()| *unflushed = None)
    }

    fn nanoseconds(&self) -> Result<cl_ulong> {
        // SAFETY: the event is alive, and the value has this type.
        unsafe {
            cl_info!(
                info_value,
                self.api,
                clGetEventProfilingInfo(self.event.raw(), CL_PROFILING_COMMAND_END)
            )
        }
    }
}

impl Fence for ClFence {
    fn is_done(&self) -> Result<bool> {
        self.flush()?;
        // SAFETY: the event is alive, and the value has this type.
        let status: cl_int = unsafe {
            cl_info!(
                info_value,
                self.api,
                clGetEventInfo(self.event.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS)
            )
        }?;
        check(status.min(CL_SUCCESS), "a queued command")?;
        // A status alone is no synchronization point: it promises nothing about memory.
        if status == CL_COMPLETE { self.wait().map(|()| true) } else { Ok(false) }
    }

    fn wait(&self) -> Result {
        // SAFETY: the event is alive. The call flushes its queue.
        unsafe { cl!(self.api, clWaitForEvents(1, &self.event.raw())) }
    }

    fn seconds_since(&self, start: &dyn Fence) -> Result<f64> {
        Ok(self.nanoseconds()?.wrapping_sub(concrete::<Self>(start).nanoseconds()?).cast_signed() as f64
            / 1e9)
    }
}
