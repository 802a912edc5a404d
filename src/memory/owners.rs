//! Outside owners: a DLPack producer or consumer, or a graph. Unlike the holder of a raw pointer, an
//! owner cannot ask again. So each operation on its bytes waits for the owner's stream, and that
//! stream then waits for the operation.

use super::ordering::Dependencies;
use super::tracker::{Company, Tracker};
use super::{Access, Allocation, Engine, Use, aliases};
use crate::error::Result;
use crate::framework::{Framework, Owner};
use crate::registry::Handle;
use crate::stream::{Point, Timeline};
use std::ops::Range;
use std::sync::Arc;

/// An owner's part in the ordering of some bytes, which ends when this is dropped.
pub struct Ownership {
    tracker: Arc<Tracker>,
    range: Range<usize>,
    /// `NONE` if the owner has no stream.
    timeline: Handle,
    writes: bool,
    _stream: Option<Owner>,
}

impl Allocation {
    pub fn add_owner(&self, range: Range<usize>, on: Option<&Timeline>, writes: bool) -> Ownership {
        let timeline = on.map_or(Handle::NONE, Timeline::handle);
        if !range.is_empty() {
            self.tracker.with_company(|company| company.owners[usize::from(writes)].add(&range, timeline.0));
        }
        Ownership { tracker: self.tracker.clone(), range, timeline, writes, _stream: None }
    }

    /// Where an owner works now. Once the handle of its stream is freed, that may be any stream of a
    /// device that can wait for them all. Elsewhere it is what was queued until then.
    fn timeline_of_owner(&self, timeline: Handle) -> Result<Option<Arc<Timeline>>> {
        if timeline == Handle::NONE {
            return Ok(None);
        }
        match Timeline::find_open(timeline) {
            None => Ok(Timeline::find(self.engine().whole_device()?.map_or(timeline, Timeline::handle))),
            open => Ok(open),
        }
    }
}

impl Use<'_> {
    /// Gives these bytes to a consumer that works on `on`, after earlier work. If `waits`, that work
    /// is over on return.
    pub fn hand_over(&self, on: Option<&Timeline>, waits: bool) -> Result<Ownership> {
        self.order_for_caller(on.filter(|_| !waits))?;
        let allocation = self.allocation;
        let was_exported = std::mem::replace(&mut allocation.details.lock().was_exported, true);
        if !was_exported && !allocation.is_adopted() {
            aliases::add(allocation);
        }
        Ok(allocation.add_owner(self.range.clone(), on, self.access.writes()))
    }

    /// Makes the owners of these bytes wait for `end`, which lies behind work that is not the library's.
    pub(super) fn hand_back_to_owners(&self, end: Point) -> Result {
        let mut dependencies = Dependencies::default();
        // Nothing can make an owner on any stream wait, and that work is not ours to finish.
        dependencies.ignores_owner = self.allocation.engine().whole_device()?.map(Timeline::handle);
        dependencies.gather_company(self, Timeline::find_open(end.timeline).as_deref())?;
        dependencies.hand_back(end)
    }
}

impl Ownership {
    /// On OpenCL nothing can stand in for the owner's queue, and the library holds a reference to that.
    /// So there `stream` keeps its timeline open, even once its handle is freed.
    pub fn keeping(mut self, stream: Owner, engine: &Engine) -> Self {
        self._stream = (engine.device.framework == Framework::OpenCl).then_some(stream);
        self
    }

    /// Ends it, and orders later work behind what the owner has queued so far. Gives that point.
    fn end_after_its_work(self, allocation: &Allocation) -> Result<Point> {
        let timeline = allocation.timeline_of_owner(self.timeline)?.filter(|_| !self.range.is_empty());
        let Some(timeline) = timeline else { return Ok(Point::NONE) };
        let (end, reach) = (timeline.mark_now(), allocation.reach(&self.range));
        self.tracker.usage.lock().hazards.record(&timeline, end.tick, reach, self.writes);
        Ok(end)
    }

    /// Ends it for a producer that will leave the bytes alone.
    pub fn end_for_producer(self, allocation: &Allocation) -> Result {
        let own_work = self.tracker.usage.lock().hazards.all();
        let end = self.end_after_its_work(allocation)?;
        if own_work.iter().all(|own| own.timeline != end.timeline) {
            allocation.details.lock().producers_end = end;
        }
        Ok(())
    }

    /// Ends it for a consumer, which may have used the bytes on streams that it never named.
    pub fn end_for_consumer(mut self, allocation: &Arc<Allocation>) -> Result {
        let access = if self.writes { Access::ReadWrite } else { Access::Read };
        let used = Use { allocation, range: self.range.clone(), access };
        let named = Timeline::find_open(self.timeline).map(|timeline| timeline.now());
        if let Ok(Some(device)) = allocation.engine().whole_device() {
            self = allocation.add_owner(self.range.clone(), Some(device), self.writes);
        }
        self.end_after_its_work(allocation)?;
        // The producer of an import goes on where the consumer has stopped.
        named.filter(|_| allocation.is_adopted()).map_or(Ok(()), |end| used.hand_back_to_owners(end))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let (range, id) = (&self.range, self.timeline.0);
        self.tracker.with_company(|company| company.owners[usize::from(self.writes)].subtract(range, id));
    }
}

impl Company {
    pub fn has_owners_or_aliases(&self) -> bool {
        self.has_aliases || self.owners.iter().any(|owners| !owners.is_empty())
    }

    /// The timelines of the owners that conflict with a use.
    pub fn owners_of(&self, range: &Range<usize>, writes: bool) -> impl Iterator<Item = Handle> {
        let conflicting = self.owners[usize::from(!writes)..].iter();
        conflicting.flat_map(|owners| owners.overlapping(range)).map(|(timeline, ..)| Handle(timeline))
    }
}

/// An owner that one operation must be ordered with.
pub(super) struct Partner {
    handle: Handle,
    /// None if it has no stream, or has the operation's.
    timeline: Option<Arc<Timeline>>,
    /// The program's own thread may use the bytes as soon as the call returns.
    is_on_host: bool,
}

impl Dependencies<'_> {
    pub(super) fn add_partner(&mut self, handle: Handle, used: &Use, on: Option<&Timeline>) -> Result {
        let (allocation, is_host_memory) = (used.allocation, used.place().host().is_some());
        if let Some(known) = self.partners.iter_mut().find(|partner| partner.handle == handle) {
            known.is_on_host |= is_host_memory;
            return Ok(());
        }
        let timeline = allocation.timeline_of_owner(handle)?;
        let is_on_host = is_host_memory || timeline.is_none();
        let is_same_queue = |owner: &Timeline| {
            on.is_some_and(|on| on.is_on(owner.context()) && on.identity() == owner.identity())
        };
        let timeline = timeline.filter(|owner| !is_same_queue(owner));
        timeline.as_ref().inspect(|owner| self.points.add(owner.now()));
        self.partners.push(Partner { handle, timeline, is_on_host });
        Ok(())
    }

    /// Makes the owners wait for `end`. Where one cannot, the caller does.
    pub(super) fn hand_back(&self, end: Point) -> Result {
        self.partners.iter().try_for_each(|partner| match &partner.timeline {
            _ if partner.is_on_host => end.wait(),
            Some(timeline) => timeline.wait_for(end),
            None => Ok(()),
        })
    }
}
