//! A moment in a stream that the caller can wait for and time.

use super::Stream;
use crate::error::Result;
use crate::framework::{Context, Fence, Pace, retry_wait};
use crate::trace;
use once_cell::sync::OnceCell;
use std::sync::Arc;

pub struct Event {
    /// The job that records `fence`, if the stream's companion was still at work.
    on_host: Option<Arc<dyn Fence>>,
    fence: Arc<OnceCell<Arc<dyn Fence>>>,
    context: Arc<dyn Context>,
}

impl Event {
    pub fn record(stream: &Stream) -> Result<Self> {
        Stream::check_not_capturing(Some(stream), "record an event")?;
        let (main, fence) = (stream.timeline(), Arc::new(OnceCell::new()));
        let context = main.context().clone();
        let on_device = main.queue().record_timed()?;
        let Some(companion) = stream.companion.get().filter(|companion| !companion.queue().is_idle()) else {
            return Ok(Self { on_host: None, fence: Arc::new(on_device.into()), context });
        };
        // The time is taken on the device, after both halves, so that all events share one clock.
        let (slot, queue) = (fence.clone(), context.new_queue(Pace::Background)?);
        companion.queue().run(Box::new(move || {
            retry_wait(|| on_device.wait())?;
            slot.get_or_try_init(|| queue.record_timed())?.wait()
        }))?;
        Ok(Self { on_host: Some(companion.queue().record_timed()?), fence, context })
    }

    fn fence(&self) -> &dyn Fence {
        &**self.fence.get().expect("the host's half is done")
    }

    pub fn is_done(&self) -> Result<bool> {
        Ok(self.on_host.as_ref().map_or(Ok(true), |job| job.is_done())? && self.fence().is_done()?)
    }

    pub fn wait(&self) -> Result {
        let _span = trace::span("wait", 0, || "wait for an event".into());
        self.on_host.as_ref().map_or(Ok(()), |job| job.wait())?;
        self.fence().wait()
    }

    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        let (first, second) = (start.context.device(), self.context.device());
        ensure!(
            Arc::ptr_eq(&start.context, &self.context),
            WrongBackend,
            "the events are of two contexts, on {first} and {second}"
        );
        start.wait()?;
        self.wait()?;
        self.fence().seconds_since(start.fence())
    }
}
