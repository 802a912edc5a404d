//! Generational-index tables that turn handles into objects.
//!
//! Slots come in pages that are never freed or moved, so any 64-bit value can be looked up safely.
//! A slot is guarded by the shard that issued it, unless `lock_on` has moved it to another.
//!
//! A slot's generation grows with each use; one that runs out is retired, so no handle is issued twice.
//! Generations start at a random number, so that a handle from another process names nothing here.
#![allow(unsafe_code)]

mod handle;
#[cfg(all(test, shuttle))]
mod model;
mod shared;
#[cfg(test)]
mod tests;

pub use handle::{Handle, Kind, kind_name};
pub use shared::SharedRegistry;

use crate::error::{Error, Result};
use crate::shard::{Padded, PerShard, SHARDS, Shard};
use crate::sync::{AtomicU64, Backoff};
use crate::sys::{process, random_u32};
use handle::{INDEX_BITS, LAST_GENERATION};
use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32};

const PAGE_SLOTS: u32 = 4096;
const PAGES: u32 = (1 << INDEX_BITS) / PAGE_SLOTS;

/// All zeros is a slot that was never used.
struct Slot<T> {
    /// The live handle, or the last one `vacated`.
    handle: AtomicU64,
    /// The shard whose lock guards it. Changed only under that lock.
    guard: AtomicU8,
    content: UnsafeCell<Content<T>>,
}

/// One more than a vacant slot's index.
type Link = Option<NonZeroU32>;

#[inline(always)]
fn link(index: u32) -> Link {
    NonZeroU32::new(index + 1)
}

union Content<T> {
    value: ManuallyDrop<T>,
    next_vacant: Link,
}

struct Page<T> {
    slots: AtomicPtr<Slot<T>>,
    /// A forked child leaves the pages of earlier epochs alone.
    epoch: AtomicU32,
    /// The generation before the first.
    origin: AtomicU32,
}

/// The slots that a shard can hand out: a list of used ones, then the rest of its latest page.
#[derive(Clone, Copy)]
struct Vacancies {
    epoch: u32,
    first_vacant: Link,
    next_unused: u32,
}

const NO_VACANCIES: Vacancies = Vacancies { epoch: 0, first_vacant: None, next_unused: 0 };

/// Holds values in place; a lookup locks the value's shard. `KIND` is a `Kind`.
pub struct Registry<T, const KIND: u8> {
    pages: [Page<T>; PAGES as usize],
    page_count: AtomicU32,
    vacancies: PerShard<Vacancies>,
    /// For each shard, 0 or the one handle that a thread is using with no lock held.
    in_use: [Padded<AtomicU64>; SHARDS],
}

// SAFETY: values are reached by one thread at a time, except through `SharedRegistry`, which holds
// only `Sync` ones.
unsafe impl<T: Send, const KIND: u8> Sync for Registry<T, KIND> {}

impl<T, const KIND: u8> Registry<T, KIND> {
    pub const fn new() -> Self {
        Self {
            pages: [const {
                Page {
                    slots: AtomicPtr::new(std::ptr::null_mut()),
                    epoch: AtomicU32::new(0),
                    origin: AtomicU32::new(0),
                }
            }; PAGES as usize],
            page_count: AtomicU32::new(0),
            vacancies: PerShard::filled(NO_VACANCIES),
            in_use: [const { Padded(AtomicU64::new(0)) }; SHARDS],
        }
    }

    /// The slot at `index`, if this process made it.
    #[inline(always)]
    fn slot(&self, index: u32) -> Option<&Slot<T>> {
        let page = &self.pages[(index / PAGE_SLOTS % PAGES) as usize];
        let slots = page.slots.load(Acquire);
        // SAFETY: a published page holds `PAGE_SLOTS` slots and is never freed.
        (!slots.is_null() && page.epoch.load(Relaxed) == process::epoch())
            .then(|| unsafe { &*slots.add((index % PAGE_SLOTS) as usize) })
    }

    #[inline(always)]
    fn live_slot(&self, handle: Handle) -> Option<&Slot<T>> {
        self.slot(handle.index()).filter(|slot| handle.kind() == KIND && slot.handle.load(SeqCst) == handle.0)
    }

    /// How many handles the slot had issued with this one.
    #[inline(always)]
    fn ordinal(&self, handle: Handle) -> u32 {
        let origin = self.pages[(handle.index() / PAGE_SLOTS) as usize].origin.load(Relaxed);
        handle.generation().wrapping_sub(origin) & LAST_GENERATION
    }

    #[cold]
    fn why_missing(&self, handle: Handle) -> Error {
        let name = kind_name(KIND).unwrap_or("internal");
        let page_exists = !self.pages[(handle.index() / PAGE_SLOTS) as usize].slots.load(Acquire).is_null();
        if handle.kind() != KIND || !page_exists {
            return handle.invalid(KIND);
        }
        let Some(slot) = self.slot(handle.index()) else {
            return error!(Forked, "{name} handle {handle} belongs to the parent of this forked process");
        };
        let latest = Handle(slot.handle.load(Acquire));
        let was_issued = latest != Handle::NONE && (1..=self.ordinal(latest)).contains(&self.ordinal(handle));
        if was_issued && latest.shard() == handle.shard() {
            error!(StaleHandle, "{name} handle {handle} was already freed")
        } else {
            handle.invalid(KIND)
        }
    }

    /// Makes sure that `shard` has a vacant slot, so that the value need only be made afterwards.
    #[inline(always)]
    pub fn vacancy<'a>(&'a self, shard: &'a mut Shard) -> Result<Vacancy<'a, T, KIND>> {
        let (home, vacancies) = (shard.index(), self.vacancies.get(shard));
        let index = match vacancies.first_vacant {
            Some(link) if vacancies.epoch == process::epoch() => link.get() - 1,
            _ => self.open_slot(vacancies, home)?,
        };
        let slot = self.slot(index).expect("vacant slots are on this process's pages");
        Ok(Vacancy { registry: self, slot, index, shard })
    }

    /// Moves a slot that was never used to the vacant list.
    fn open_slot(&self, vacancies: &mut Vacancies, shard: usize) -> Result<u32> {
        if vacancies.epoch != process::epoch() {
            *vacancies = Vacancies { epoch: process::epoch(), ..NO_VACANCIES };
        }
        if vacancies.next_unused.is_multiple_of(PAGE_SLOTS) {
            vacancies.next_unused = self.add_page()? * PAGE_SLOTS;
        }
        let index = vacancies.next_unused;
        let slot = self.slot(index).expect("the page was added");
        // SAFETY: the slot is vacant, and its shard is locked.
        unsafe { (*slot.content.get()).next_vacant = None };
        let origin = self.pages[(index / PAGE_SLOTS) as usize].origin.load(Relaxed);
        slot.guard.store(shard as u8, Relaxed);
        slot.handle.store(Handle::new(0, shard, origin, index).0, Relaxed);
        vacancies.next_unused += 1;
        vacancies.first_vacant = link(index);
        Ok(index)
    }

    #[cold]
    fn add_page(&self) -> Result<u32> {
        let layout = Layout::new::<[Slot<T>; PAGE_SLOTS as usize]>();
        // SAFETY: the layout is not empty, and zeroed slots are valid.
        let slots = unsafe { std::alloc::alloc_zeroed(layout) };
        ensure!(!slots.is_null(), OutOfMemory, "no host memory for more handles");
        let claim =
            self.page_count.try_update(Relaxed, Relaxed, |count| (count < PAGES).then_some(count + 1));
        let Ok(number) = claim else {
            // SAFETY: just allocated with this layout, and not published.
            unsafe { std::alloc::dealloc(slots, layout) };
            return Err(error!(OutOfMemory, "all {} handles of this kind are in use", PAGES * PAGE_SLOTS));
        };
        self.pages[number as usize].epoch.store(process::epoch(), Relaxed);
        self.pages[number as usize].origin.store(random_u32() & LAST_GENERATION, Relaxed);
        self.pages[number as usize].slots.store(slots.cast(), Release);
        Ok(number)
    }

    pub fn insert(&self, value: T) -> Result<Handle> {
        // The shard is released before a refused value is dropped.
        let mut shard = Shard::mine();
        Ok(self.vacancy(&mut shard)?.fill(value))
    }

    #[inline(always)]
    pub fn lock(&self, handle: Handle) -> Result<Entry<'_, T, KIND>> {
        while let Some(slot) = self.live_slot(handle) {
            let shard = Shard::lock(slot.guard.load(Relaxed).into());
            if usize::from(slot.guard.load(Acquire)) == shard.index() && slot.handle.load(Acquire) == handle.0
            {
                return Ok(Entry { registry: self, slot, handle, shard });
            }
        }
        Err(self.why_missing(handle))
    }

    /// Like `lock`, but moves the slot to `shard`, so that threads which use different handles share
    /// no lock. While another thread has it in use, it stays where it is.
    #[inline(always)]
    pub fn lock_on(&self, handle: Handle, shard: usize) -> Result<Entry<'_, T, KIND>> {
        loop {
            let entry = self.lock(handle)?;
            if entry.shard.index() == shard || entry.is_in_use() {
                return Ok(entry);
            }
            entry.slot.guard.store(shard as u8, Release);
        }
    }

    /// Like `lock`, for `Entry::remove`: the slot is back on its own shard, and not in use.
    #[inline(always)]
    pub fn lock_to_remove(&self, handle: Handle) -> Result<Entry<'_, T, KIND>> {
        loop {
            let entry = self.lock(handle)?;
            if entry.shard.index() == handle.shard() && !entry.is_in_use() {
                return Ok(entry);
            }
            drop(entry);
            self.bring_home(handle);
        }
    }

    #[cold]
    fn bring_home(&self, handle: Handle) {
        let mut backoff = Backoff::default();
        while self.lock_on(handle, handle.shard()).is_ok_and(|entry| entry.is_in_use()) {
            backoff.pause();
        }
    }

    /// Takes the value out of a slot whose handle was vacated, and lists the slot for reuse.
    ///
    /// # Safety
    /// `shard` is the slot's, the value is still there, and nothing refers to it.
    #[inline(always)]
    unsafe fn recycle(&self, slot: &Slot<T>, handle: Handle, shard: &mut Shard) -> T {
        // SAFETY: the caller vouches for exclusive access to the value.
        let content = unsafe { &mut *slot.content.get() };
        // SAFETY: likewise, and the slot counts as vacant from here on.
        let value = unsafe { ManuallyDrop::take(&mut content.value) };
        if self.ordinal(handle) < LAST_GENERATION {
            content.next_vacant =
                std::mem::replace(&mut self.vacancies.get(shard).first_vacant, link(handle.index()));
        }
        value
    }

    /// The handles that are live, give or take those that other threads make or free meanwhile.
    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        let slots = (0..self.page_count.load(Acquire) * PAGE_SLOTS).filter_map(|index| self.slot(index));
        slots.map(|slot| Handle(slot.handle.load(Acquire))).filter(|handle| handle.kind() == KIND)
    }
}

const _: () = assert!(SHARDS <= 16, "a handle has four bits for its shard");

pub struct Vacancy<'a, T, const KIND: u8> {
    registry: &'a Registry<T, KIND>,
    slot: &'a Slot<T>,
    index: u32,
    shard: &'a mut Shard,
}

impl<T, const KIND: u8> Vacancy<'_, T, KIND> {
    #[inline(always)]
    pub fn handle(&self) -> Handle {
        let generation = (Handle(self.slot.handle.load(Relaxed)).generation() + 1) & LAST_GENERATION;
        Handle::new(KIND, self.shard.index(), generation, self.index)
    }

    /// The shard must not be used for this registry meanwhile.
    #[inline(always)]
    pub fn shard(&mut self) -> &mut Shard {
        self.shard
    }

    #[inline(always)]
    pub fn fill(self, value: T) -> Handle {
        let handle = self.handle();
        // SAFETY: the slot is vacant, so it holds a link and nobody else reads it; its shard is locked.
        unsafe {
            self.registry.vacancies.get(self.shard).first_vacant = (*self.slot.content.get()).next_vacant;
            self.slot.content.get().write(Content { value: ManuallyDrop::new(value) });
        }
        self.slot.handle.store(handle.0, Release);
        handle
    }
}

/// A live value, with its shard locked.
pub struct Entry<'a, T, const KIND: u8> {
    registry: &'a Registry<T, KIND>,
    slot: &'a Slot<T>,
    handle: Handle,
    shard: Shard,
}

/// Keeps a handle from being removed until it is dropped.
pub struct InUse<'a>(&'a AtomicU64);

impl Drop for InUse<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl<'a, T, const KIND: u8> Entry<'a, T, KIND> {
    #[inline(always)]
    fn is_in_use(&self) -> bool {
        self.registry.in_use[self.shard.index()].0.load(Acquire) == self.handle.0
    }

    /// Keeps the value alive after the entry is dropped, for no atomic exchange. None if another thread
    /// of this shard is doing the same.
    #[inline(always)]
    pub fn keep_in_use(&self) -> Option<InUse<'a>> {
        let in_use = &self.registry.in_use[self.shard.index()].0;
        (in_use.load(Acquire) == 0).then(|| {
            in_use.store(self.handle.0, Relaxed);
            InUse(in_use)
        })
    }

    #[inline(always)]
    pub fn value(&mut self) -> &mut T {
        self.parts().0
    }

    #[inline(always)]
    pub fn parts(&mut self) -> (&mut T, &mut Shard) {
        // SAFETY: the slot is live and its shard locked, so this entry alone reaches the value.
        (unsafe { &mut (*self.slot.content.get()).value }, &mut self.shard)
    }

    /// For an entry from `lock_to_remove`. The caller releases the shard before it drops the value.
    #[inline(always)]
    pub fn remove(mut self) -> (T, Shard) {
        self.slot.handle.store(self.handle.vacated().0, Release);
        // SAFETY: the slot was live, and this entry, which holds its shard, is consumed.
        (unsafe { self.registry.recycle(self.slot, self.handle, &mut self.shard) }, self.shard)
    }
}
