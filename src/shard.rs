//! Sixteen locks for the whole process, chosen by thread.
//!
//! One shard lock guards that shard's part of every registry and every pool, so allocating costs a
//! single atomic exchange on a cache line that other threads leave alone. Holding any shard also
//! keeps shared registry entries alive (see `SharedRegistry::peek`).
//!
//! A thread holds one shard at a time, or several taken in order by `lock_set`. Under a shard it
//! never calls a driver, blocks, or drops an object that might take a shard.
#![allow(unsafe_code)]

use crate::sync::{RawSpinLock, rank};
use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const SHARDS: usize = 16;

/// Two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
#[derive(Default)]
pub struct Padded<T>(pub T);

static LOCKS: [Padded<RawSpinLock>; SHARDS] = [const { Padded(RawSpinLock::new()) }; SHARDS];

/// Proof that one shard is locked.
pub struct Shard(usize);

impl Shard {
    /// Locks the calling thread's shard.
    #[inline(always)]
    pub fn mine() -> Self {
        Self::lock(my_index())
    }

    #[inline(always)]
    pub fn lock(index: usize) -> Self {
        rank::check_order(rank::SHARD);
        LOCKS[index % SHARDS].0.lock();
        rank::note_locked(rank::SHARD);
        Self(index)
    }

    /// Locks each shard whose bit is set.
    pub fn lock_set(bits: u32) -> smallvec::SmallVec<Self, SHARDS> {
        (0..SHARDS).filter(|index| bits & 1 << index != 0).map(Self::lock).collect()
    }

    #[inline(always)]
    pub fn index(&self) -> usize {
        self.0 % SHARDS
    }
}

impl Drop for Shard {
    #[inline(always)]
    fn drop(&mut self) {
        rank::note_unlocked(rank::SHARD);
        LOCKS[self.index()].0.unlock();
    }
}

#[inline(always)]
pub fn my_index() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    #[cfg(all(test, shuttle))]
    if let Some(task) = crate::sync::task() {
        return task % SHARDS;
    }
    // No destructor, so it is still there inside `atexit`.
    thread_local!(static INDEX: Cell<usize> = const { Cell::new(SHARDS) });
    INDEX.with(|index| {
        if index.get() == SHARDS {
            index.set(NEXT.fetch_add(1, Relaxed) % SHARDS);
        }
        index.get()
    })
}

/// Returns once every thread that holds a shard now has let go of it.
pub fn wait_for_holders() {
    rank::assert_may_block();
    LOCKS.iter().for_each(|lock| lock.0.wait_until_free());
}

/// For a forked child, where the holders no longer exist and what they guarded is never used again.
pub fn unlock_all() {
    LOCKS.iter().for_each(|lock| lock.0.unlock());
}

/// One value for each shard, guarded by that shard's lock.
#[derive(Default)]
pub struct PerShard<T>([Padded<UnsafeCell<T>>; SHARDS]);

// SAFETY: a value is reached only through its shard's lock.
unsafe impl<T: Send> Sync for PerShard<T> {}

impl<T> PerShard<T> {
    pub const fn filled(value: T) -> Self
    where
        T: Copy,
    {
        // SAFETY: `UnsafeCell<T>` has the layout of `T`, and `Padded` only aligns its one field.
        unsafe {
            let mut cells = std::mem::MaybeUninit::<Self>::zeroed();
            let mut index = 0;
            while index < SHARDS {
                cells.as_mut_ptr().cast::<Padded<T>>().add(index).cast::<T>().write(value);
                index += 1;
            }
            cells.assume_init()
        }
    }

    #[inline(always)]
    pub fn get<'a>(&'a self, shard: &'a mut Shard) -> &'a mut T {
        // SAFETY: the shard is locked, and borrowed exclusively for as long as the result lives.
        unsafe { &mut *self.0[shard.index()].0.get() }
    }
}
