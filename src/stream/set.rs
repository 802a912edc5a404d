//! The timelines of one owner, kept until their work is done.

use super::{Points, Step, Timeline, drain_before_drivers_exit};
use crate::error::{Error, Result};
use crate::framework::{Context, Owner, Queue, retry_wait};
use crate::sync::{Mutex, rank};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

#[derive(Default)]
struct Members {
    open: BTreeMap<u64, Arc<Timeline>>,
    closed: Vec<Arc<Timeline>>,
    /// Things that queued work still needs.
    retained: Vec<(Points, Owner)>,
    /// How many of both the last sweep left.
    unswept: usize,
    /// The first failure on a closed timeline that nobody has heard of.
    failure: Option<Error>,
}

/// Dropping it waits for what is left.
#[derive(Default)]
pub struct StreamSet(Mutex<Members, { rank::STREAM_SET }>);

impl StreamSet {
    pub(super) fn open(
        &self,
        context: Arc<dyn Context>,
        queue: Box<dyn Queue>,
        siblings: Arc<AtomicUsize>,
        serves: Option<&Timeline>,
    ) -> Result<Arc<Timeline>> {
        drain_before_drivers_exit(context.device().framework, Step::Start);
        let timeline = Timeline::open(context, queue, siblings, serves)?;
        self.0.lock().open.insert(timeline.handle().0, timeline.clone());
        Ok(timeline)
    }

    pub(super) fn close(&self, timeline: &Arc<Timeline>) {
        timeline.close();
        let mut members = self.0.lock();
        members.open.remove(&timeline.handle().0);
        members.closed.push(timeline.clone());
        drop(members);
        self.sweep_if_due();
    }

    /// Drops `owner` some time after `points` are over.
    pub fn retain(&self, points: Points, owner: Owner) {
        self.0.lock().retained.push((points, owner));
        self.sweep_if_due();
    }

    /// Keeps the cost flat behind a busy stream, where a sweep finds nothing.
    fn sweep_if_due(&self) {
        let members = self.0.lock();
        let is_due =
            members.unswept < 8 || members.closed.len() + members.retained.len() >= 2 * members.unswept;
        drop(members);
        if is_due {
            self.sweep();
        }
    }

    /// Lets go of what has finished.
    pub fn sweep(&self) {
        let mut members = self.0.lock();
        let closed: Vec<_> = members.closed.extract_if(.., |timeline| timeline.end().is_over()).collect();
        let is_over = |(points, _): &mut (Points, Owner)| points.iter().all(|point| point.is_over());
        let _released: Vec<_> = members.retained.extract_if(.., is_over).collect();
        members.unswept = members.closed.len() + members.retained.len();
        for failure in closed.iter().filter_map(|timeline| timeline.queue().take_failure().err()) {
            members.failure.get_or_insert(failure);
        }
        drop(members);
        closed.iter().for_each(|timeline| timeline.forget());
    }

    /// Waits for everything queued so far, and reports the first failure that was not reported yet.
    pub fn synchronize(&self) -> Result {
        let members = self.0.lock();
        let open: Vec<_> = members.open.values().map(|timeline| (timeline.clone(), timeline.now())).collect();
        let closed = members.closed.clone();
        drop(members);
        let mut result = Ok(());
        for (timeline, now) in open {
            result = result.and(now.wait()).and(timeline.queue().take_failure());
        }
        for timeline in closed {
            result = result.and(retry_wait(|| timeline.end().wait()).inspect_err(|_| timeline.forget()));
        }
        self.sweep();
        result.and(self.0.lock().failure.take().map_or(Ok(()), Err))
    }
}

impl Drop for StreamSet {
    fn drop(&mut self) {
        let members = self.0.get_mut();
        members.retained.iter().flat_map(|(points, _)| points.iter()).for_each(|point| point.settle());
        for timeline in &members.closed {
            timeline.end().settle();
            timeline.forget();
        }
    }
}
