//! A registry of objects that many threads use at once.

use super::{Handle, Registry};
use crate::error::Result;
use crate::shard::{self, Shard};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// A lookup holds any shard and writes nothing that other threads read. In return, a removal waits
/// until every shard has been free once.
pub struct SharedRegistry<T, const KIND: u8>(Registry<Arc<T>, KIND>);

impl<T: Send + Sync, const KIND: u8> SharedRegistry<T, KIND> {
    pub const fn new() -> Self {
        Self(Registry::new())
    }

    pub fn insert(&self, value: T) -> Result<Handle> {
        self.0.insert(Arc::new(value))
    }

    /// For an object that knows its own handle. `make` runs under a shard.
    pub fn insert_with(&self, make: impl FnOnce(Handle) -> T) -> Result<Arc<T>> {
        let mut shard = Shard::mine();
        let vacancy = self.0.vacancy(&mut shard)?;
        let value = Arc::new(make(vacancy.handle()));
        vacancy.fill(value.clone());
        Ok(value)
    }

    /// Borrows the object for as long as a shard is held.
    #[inline(always)]
    pub fn peek<'a>(&'a self, handle: Handle, _held: &'a Shard) -> Option<&'a Arc<T>> {
        // SAFETY: the slot was live after the shard was taken, so `remove` waits for that shard.
        self.0.live_slot(handle).map(|slot| unsafe { &*(*slot.content.get()).value })
    }

    /// Like `peek`, for callers that also need the shard's own state.
    #[inline(always)]
    pub fn with<R>(&self, handle: Handle, work: impl FnOnce(&T, &mut Shard) -> R) -> Option<R> {
        let mut shard = Shard::mine();
        let value = Arc::as_ptr(self.peek(handle, &shard)?);
        // SAFETY: the shard stays locked until after `work`.
        Some(work(unsafe { &*value }, &mut shard))
    }

    #[inline]
    pub fn find(&self, handle: Handle) -> Option<Arc<T>> {
        self.peek(handle, &Shard::mine()).cloned()
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.get_under(handle, &Shard::mine())
    }

    /// Lets one shard serve several lookups.
    #[inline]
    pub fn get_under(&self, handle: Handle, held: &Shard) -> Result<Arc<T>> {
        self.peek(handle, held).cloned().ok_or_else(|| self.0.why_missing(handle))
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let entry = self.0.lock(handle)?;
        let slot = entry.slot;
        slot.handle.store(handle.vacated().0, SeqCst);
        drop(entry);
        shard::wait_for_holders();
        // SAFETY: only this call vacated the slot, and every thread that saw it live has moved on.
        Ok(unsafe { self.0.recycle(slot, handle, &mut Shard::lock(handle.shard())) })
    }

    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        self.0.handles()
    }
}
