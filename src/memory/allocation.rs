//! Memory that work and views share.

use super::{Access, Block, Engine, Pool, Use};
use crate::error::Result;
use crate::framework::{Device, Owner, Place, Space};
use crate::registry::Handle;
use crate::stream::Hazards;
use crate::sync::SpinLock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// Gives adopted memory back to the caller.
pub type Release = Box<dyn FnOnce() + Send + Sync>;

enum Source {
    Pool(Block),
    Adopted(Arc<Pool>),
    /// Only while it is dropped.
    Gone,
}

#[derive(Default)]
pub(super) struct State {
    pub hazards: Hazards,
    /// Until the first use, which zeroes it unless it is sure to overwrite it all.
    pub needs_zeroing: bool,
    release: Option<Release>,
    pub label: Option<Box<str>>,
    /// What `Context::expose` gave for a view, by the view's handle.
    pub exposed: BTreeMap<u64, (usize, Owner)>,
}

pub struct Allocation {
    pub place: Place,
    pub size: usize,
    pub space: Space,
    /// Whether work on two ranges of it may run at once.
    pub(super) is_divisible: bool,
    pub(super) state: SpinLock<State>,
    source: Source,
}

impl Allocation {
    fn new(place: Place, size: usize, space: Space, state: State, source: Source) -> Self {
        let mut allocation =
            Self { place, size, space, is_divisible: true, state: SpinLock::new(state), source };
        allocation.is_divisible = place.host().is_some() || allocation.engine().device.traits.is_divisible;
        allocation
    }

    /// `lender` is the handle through which the block may be in raw use.
    pub fn from_block(block: Block, lender: Handle) -> Self {
        let mut state = State { needs_zeroing: block.needs_zeroing, ..State::default() };
        if block.pending.is_open() {
            state.hazards.open_raw(block.pending.timeline, lender, 0..block.size, true);
        } else if !block.pending.is_none() {
            state.hazards.inherit(block.pending, 0..block.size);
        }
        Self::new(block.place(), block.size, block.space, state, Source::Pool(block))
    }

    /// Memory of the caller's. It is not the library's to release until `set_release` says how.
    pub fn adopt(pool: Arc<Pool>, place: Place, size: usize, space: Space) -> Self {
        Self::new(place, size, space, State::default(), Source::Adopted(pool))
    }

    pub fn set_release(&self, release: Release) {
        self.state.lock().release = Some(release);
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
        self.state.lock().label.clone()
    }

    /// It never blocks, so a shard may be held.
    pub fn try_label(&self) -> Option<Option<Box<str>>> {
        self.state.try_lock().map(|state| state.label.clone())
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        self.state.lock().label = label;
    }

    /// True only if there is nothing to wait for or to zero. It never blocks, so a shard may be held.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.state.try_lock().is_some_and(|state| !state.needs_zeroing && state.hazards.is_empty())
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.source, Source::Adopted(..))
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
        let state = self.state.get_mut();
        let points = state.hazards.all();
        state.exposed.clear();
        match std::mem::replace(&mut self.source, Source::Gone) {
            Source::Pool(block) => block.free_after(points),
            Source::Adopted(pool) => {
                points.iter().for_each(|point| point.settle());
                // First, since the caller may destroy a borrowed context in its callback.
                drop(pool);
                state.release.take().into_iter().for_each(|release| release());
            }
            Source::Gone => {}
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
