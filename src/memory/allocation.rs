//! Memory that work and views share.

use super::outcome::Outcome;
use super::tracker::Tracker;
use super::{Access, Block, Engine, Location, Pool, Use, aliases};
use crate::error::Result;
use crate::framework::{Device, Owner, Place, Space};
use crate::registry::Handle;
use crate::stream::Point;
use crate::sync::SpinLock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Gives adopted memory back to the caller.
pub type Release = Box<dyn FnOnce() + Send + Sync>;

/// What memory asks of the tensor whose replica it is.
pub trait Anchorage: Send + Sync {
    /// Keeps `range` of the tensor in `allocation`, for a graph, until the result is dropped.
    fn anchor(self: Arc<Self>, allocation: &Allocation, range: Range<usize>) -> Result<Owner>;

    /// Whether its loans of these imported bytes rule out a write loan of another import of them.
    fn rivals_other_import(self: Arc<Self>, range: &Range<usize>, is_other_in_place: bool) -> bool;
}

enum Source {
    Pool(Block),
    Adopted(Arc<Pool>),
    /// Only while it is dropped.
    Gone,
}

#[derive(Default)]
pub(super) struct Details {
    release: Option<Release>,
    label: Option<Box<str>>,
    /// What `Context::expose` gave for a view, by the view's handle.
    pub exposed: BTreeMap<u64, (usize, Owner)>,
    /// Another library has had its address, and `aliases` lists it.
    pub was_exported: bool,
    /// Its place, if it is adopted, by the buffer that any sub-buffer is a part of.
    pub in_parent_buffer: Option<Place>,
    /// The tensor of which it is a replica, and where in that tensor it starts.
    pub tensor: Option<(Weak<dyn Anchorage>, usize)>,
    /// Behind its producer's last work. Uses wait for that, and giving the memory back does not.
    pub producers_end: Point,
    /// The handles that are views of it.
    views: usize,
}

pub struct Allocation {
    pub place: Place,
    pub size: usize,
    pub space: Space,
    /// Whether work on two ranges of it may run at once.
    pub(super) is_divisible: bool,
    pub(super) tracker: Arc<Tracker>,
    pub(super) details: SpinLock<Details>,
    source: Source,
}

impl Allocation {
    fn new(place: Place, size: usize, space: Space, tracker: Tracker, source: Source) -> Arc<Self> {
        let (tracker, details) = (Arc::new(tracker), SpinLock::default());
        let mut allocation = Self { place, size, space, is_divisible: true, tracker, details, source };
        allocation.is_divisible = place.host().is_some() || allocation.engine().device.traits.is_divisible;
        Arc::new(allocation)
    }

    /// `lender` is the handle through which the block may be in raw use.
    pub fn from_block(block: Block, lender: Handle) -> Arc<Self> {
        let mut tracker = Tracker::default();
        let usage = tracker.usage.get_mut();
        usage.needs_zeroing = block.needs_zeroing;
        if block.pending.is_open() {
            usage.hazards.open_raw(block.pending.timeline, lender, 0..block.size, true);
        } else if !block.pending.is_none() {
            usage.hazards.inherit(block.pending, 0..block.size);
        }
        Self::new(block.place(), block.size, block.space, tracker, Source::Pool(block))
    }

    /// Memory of the caller's. It is not the library's to release until `set_release` says how.
    ///
    /// # Safety
    /// `size` bytes at `place` are valid, on the host or in the pool's context, while the result lives.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(pool: Arc<Pool>, place: Place, size: usize, space: Space) -> Result<Arc<Self>> {
        // SAFETY: the caller vouches for the place.
        let in_parent =
            (size > 0).then(|| unsafe { pool.engine.context.in_parent_buffer(place) }).transpose()?;
        let allocation = Self::new(place, size, space, Tracker::default(), Source::Adopted(pool));
        allocation.details.lock().in_parent_buffer = in_parent;
        aliases::add(&allocation);
        Ok(allocation)
    }

    pub fn set_release(&self, release: Release) {
        self.details.lock().release = Some(release);
    }

    #[inline]
    pub fn pool(&self) -> &Pool {
        match &self.source {
            Source::Pool(block) => block.pool(),
            Source::Adopted(pool) => pool,
            Source::Gone => unreachable!("the allocation is being dropped"),
        }
    }

    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        &self.pool().engine
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.details.lock().label.clone()
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        self.details.lock().label = label;
    }

    /// Changes the number of its views by `change`, and returns it.
    pub fn count_views(&self, change: isize) -> usize {
        let mut details = self.details.lock();
        details.views = details.views.wrapping_add_signed(change);
        details.views
    }

    /// True only if there is nothing to wait for or to zero. It never blocks, so a shard may be held.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        let usage = self.tracker.usage.try_lock();
        usage.is_some_and(|usage| !usage.needs_zeroing && usage.hazards.is_empty() && usage.company.is_none())
    }

    /// Whether all work on it is over. Asks the driver.
    pub fn is_idle(&self) -> bool {
        let points = self.tracker.usage.lock().hazards.all();
        points.iter().all(|point| point.is_over())
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.source, Source::Adopted(..))
    }

    /// Drops a handle's reference. The last one gives adopted memory back to the caller, who must hear
    /// of bytes that background work has spoiled.
    pub fn release(self: Arc<Self>) -> Result {
        let Some(adopted) = self.is_adopted().then_some(self).and_then(Arc::into_inner) else {
            return Ok(());
        };
        let (tracker, size) = (adopted.tracker.clone(), adopted.size);
        drop(adopted);
        let writes = tracker.with_company(|company| company.unconfirmed_in(&(0..size)));
        Outcome::check_all(&writes.into_iter().map(|(_, write)| write.outcome).collect::<Vec<_>>())
    }

    /// None for adopted memory.
    pub fn location(&self) -> Option<Location> {
        if let Source::Pool(block) = &self.source { Some(block.location) } else { None }
    }

    /// Lets `device` copy to and from this host memory directly, if it can and the memory is ours.
    pub fn pin(&self, device: &'static Device) {
        if let Source::Pool(block) = &self.source {
            block.pin(device);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let points = self.tracker.usage.lock().hazards.all();
        let details = self.details.get_mut();
        let (release, was_exported) = (details.release.take(), details.was_exported);
        let producers_end = details.producers_end;
        details.exposed.clear();
        if self.is_adopted() {
            points.iter().filter(|point| **point != producers_end).for_each(|point| point.settle());
        }
        if self.is_adopted() || was_exported {
            aliases::remove(self);
        }
        match std::mem::replace(&mut self.source, Source::Gone) {
            Source::Pool(block) => block.free_after(points, was_exported),
            // Before `release`, in which the caller may destroy a borrowed context.
            other => drop(other),
        }
        if let Some(release) = release {
            release();
        }
    }
}

/// A range of an allocation, held for the length of a call.
#[derive(Clone)]
pub struct View {
    pub allocation: Arc<Allocation>,
    pub offset: usize,
    pub size: usize,
    pub is_read_only: bool,
}

impl View {
    #[inline]
    pub fn place(&self) -> Place {
        self.allocation.place.after(self.offset)
    }

    /// Checks a range of `held` bytes.
    #[inline]
    pub fn check_range(held: usize, offset: usize, size: usize) -> Result<Range<usize>> {
        let end = offset.checked_add(size).filter(|end| *end <= held);
        end.map(|end| offset..end).ok_or_else(|| {
            error!(OutOfRange, "{size} bytes at offset {offset} do not fit in memory of {held} bytes")
        })
    }

    #[inline]
    pub fn check_access(is_read_only: bool, size: usize, access: Access) -> Result {
        ensure!(!(is_read_only && access.writes()), ReadOnly, "this memory of {size} bytes is read-only");
        Ok(())
    }

    /// Checks that these bytes exist and allow `access`.
    #[inline]
    pub fn part(&self, offset: usize, size: usize, access: Access) -> Result<Use<'_>> {
        let range = Self::check_range(self.size, offset, size)?;
        Self::check_access(self.is_read_only, self.size, access)?;
        Ok(Use {
            allocation: &self.allocation,
            range: self.offset + range.start..self.offset + range.end,
            access,
        })
    }

    #[inline]
    pub fn all(&self, access: Access) -> Result<Use<'_>> {
        self.part(0, self.size, access)
    }
}
