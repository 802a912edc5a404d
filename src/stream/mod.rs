//! Streams, and the bookkeeping that orders work across them.
//!
//! A `Timeline` is a driver's queue with a clock. Each operation gets a `Point` on it, which is
//! plain data: memory remembers the points of its uses in `Hazards`, and a later operation waits for
//! those that conflict. A `Stream` is the owner of a timeline.

mod event;
mod exit;
mod hazards;
#[cfg(all(test, shuttle))]
mod model;
mod point;
mod set;
mod timeline;

pub use event::Event;
pub use exit::{Step, drain_at_exit, drain_before_drivers_exit};
pub use hazards::{Hazards, Visit};
pub use point::{Point, Points};
pub use set::StreamSet;
pub use timeline::Timeline;

use crate::error::Result;
use crate::framework::native::Native;
use crate::framework::{Context, Pace, Queue};
use once_cell::sync::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Dropping it waits for nothing: its set keeps the timeline until the work is done.
pub struct Stream {
    main: Arc<Timeline>,
    /// A thread for work that the driver's queue cannot do, such as a download to ordinary memory.
    companion: OnceCell<Arc<Timeline>>,
    /// The caller has the driver's queue, and expects all of the stream's work to be in it.
    is_exposed: AtomicBool,
    set: Arc<StreamSet>,
}

impl Stream {
    /// `siblings` counts the streams whose work may overlap with this one's.
    pub fn new(
        context: Arc<dyn Context>,
        queue: Box<dyn Queue>,
        siblings: Arc<AtomicUsize>,
        set: Arc<StreamSet>,
    ) -> Result<Self> {
        let main = set.open(context, queue, siblings, None)?;
        Ok(Self { main, companion: OnceCell::new(), is_exposed: false.into(), set })
    }

    #[inline]
    pub fn timeline(&self) -> &Timeline {
        &self.main
    }

    /// Where the stream runs host code in the background, unless that would be out of order.
    pub fn host_timeline(&self) -> Option<&Timeline> {
        if self.main.is_native() {
            return Some(&self.main);
        }
        let open = || {
            self.set.open(
                Arc::new(Native),
                Native.new_queue(Pace::Background)?,
                Arc::default(),
                Some(&self.main),
            )
        };
        if self.is_exposed.load(Relaxed) {
            None
        } else {
            self.companion.get_or_try_init(open).ok().map(Arc::as_ref)
        }
    }

    /// The driver's queue, behind which no work of this stream is left outside it.
    pub fn expose(&self) -> Result<usize> {
        let raw = self.main.queue().raw()?;
        self.is_exposed.store(true, Relaxed);
        self.main.queue().note_exposed();
        self.companion.get().map_or(Ok(()), |companion| companion.finish()).map(|()| raw)
    }

    /// Refuses an `action` that a graph cannot record.
    pub fn check_not_capturing(stream: Option<&Self>, action: &str) -> Result {
        let is_capturing = stream.is_some_and(|stream| stream.main.queue().is_capturing());
        ensure!(!is_capturing, Unsupported, "cannot {action} on a stream that is capturing a graph");
        Ok(())
    }

    /// Waits for the stream's work, and reports a failure of it once.
    pub fn synchronize(&self) -> Result {
        Self::check_not_capturing(Some(self), "wait")?;
        let finish = |timeline: &Arc<Timeline>| timeline.finish().and(timeline.queue().take_failure());
        let on_host = self.companion.get().map_or(Ok(()), finish);
        finish(&self.main).and(on_host)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.companion.get().into_iter().chain([&self.main]).for_each(|timeline| self.set.close(timeline));
    }
}
