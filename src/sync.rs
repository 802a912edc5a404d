//! Locks that stay usable in a forked child.
//!
//! `parking_lot` keeps its waiters in one table for the process, which a child inherits with the
//! entries of threads that no longer exist. It therefore guards only the state of drivers, which a
//! child may not use. Everything else takes these locks, whose state is the lock word alone.
#![allow(unsafe_code)]

pub mod rank;

pub use rank::assert_may_block;

use rank::Rank;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

#[cfg(all(test, shuttle))]
mod model;
#[cfg(all(test, shuttle))]
pub use model::{AtomicU64, Mutex, explore, task};
#[cfg(not(all(test, shuttle)))]
pub use {self::SleepingMutex as Mutex, std::sync::atomic::AtomicU64};

/// A mutex without poisoning: a panic is reported by the call that had it.
#[derive(Default)]
pub struct SleepingMutex<T, const RANK: Rank = { rank::SLEEPING_LEAF }>(std::sync::Mutex<T>);

impl<T, const RANK: Rank> SleepingMutex<T, RANK> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T, RANK> {
        rank::check_order(RANK);
        let guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        rank::note_locked(RANK);
        MutexGuard(guard)
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct MutexGuard<'a, T, const RANK: Rank>(std::sync::MutexGuard<'a, T>);

impl<T, const RANK: Rank> Deref for MutexGuard<'_, T, RANK> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T, const RANK: Rank> DerefMut for MutexGuard<'_, T, RANK> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T, const RANK: Rank> Drop for MutexGuard<'_, T, RANK> {
    fn drop(&mut self) {
        rank::note_unlocked(RANK);
    }
}

/// Paces a loop that waits for another thread: it spins, then yields, then naps.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            #[cfg(all(test, shuttle))]
            _ if model::yield_now() => {}
            ..200 => std::hint::spin_loop(),
            200..1200 => std::thread::yield_now(),
            _ => nap(Duration::from_micros(50)),
        }
    }
}

/// Unlike `sleep`, this is no point at which a thread can be cancelled.
fn nap(time: Duration) {
    let (lock, never) = (std::sync::Mutex::new(()), std::sync::Condvar::new());
    drop(lock.lock().map(|guard| never.wait_timeout(guard, time).is_ok()));
}

/// Polls for at most `spin_time`, for waits that usually end sooner than a sleeping thread wakes.
pub fn poll(spin_time: Duration, mut ready: impl FnMut() -> bool) -> bool {
    assert_may_block();
    if ready() {
        return true;
    }
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    while start.elapsed() < spin_time {
        backoff.pause();
        if ready() {
            return true;
        }
    }
    false
}

/// Costs one atomic exchange per use, where a mutex costs two.
#[derive(Default)]
pub struct RawSpinLock(AtomicU64);

impl RawSpinLock {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    #[inline(always)]
    pub fn try_lock(&self) -> bool {
        self.0.swap(1, SeqCst) == 0
    }

    #[inline(always)]
    pub fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[cold]
    fn lock_contended(&self) {
        let mut backoff = Backoff::default();
        while self.0.load(Relaxed) != 0 || !self.try_lock() {
            backoff.pause();
        }
    }

    #[inline(always)]
    pub fn unlock(&self) {
        self.0.store(0, Release);
    }

    /// Returns once whoever holds the lock now has let go.
    pub fn wait_until_free(&self) {
        let mut backoff = Backoff::default();
        while self.0.load(SeqCst) != 0 {
            backoff.pause();
        }
        std::sync::atomic::fence(Acquire);
    }
}

/// For plain data that is nearly always held for nanoseconds.
#[derive(Default)]
pub struct SpinLock<T, const RANK: Rank = { rank::LEAF }> {
    lock: RawSpinLock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send, const RANK: Rank> Sync for SpinLock<T, RANK> {}

impl<T, const RANK: Rank> SpinLock<T, RANK> {
    pub const fn new(value: T) -> Self {
        Self { lock: RawSpinLock::new(), value: UnsafeCell::new(value) }
    }

    #[inline]
    #[track_caller]
    pub fn lock(&self) -> SpinGuard<'_, T, RANK> {
        rank::check_order(RANK);
        self.lock.lock();
        rank::note_locked(RANK);
        SpinGuard(self, PhantomData)
    }

    /// It never waits, so it may be called out of order.
    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T, RANK>> {
        self.lock.try_lock().then(|| {
            rank::note_locked(RANK);
            SpinGuard(self, PhantomData)
        })
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

/// The marker makes it `Sync` only if the value is.
pub struct SpinGuard<'a, T, const RANK: Rank>(&'a SpinLock<T, RANK>, PhantomData<&'a mut T>);

impl<T, const RANK: Rank> Deref for SpinGuard<'_, T, RANK> {
    type Target = T;
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock, and the reference does not outlive it.
        unsafe { &*self.0.value.get() }
    }
}

impl<T, const RANK: Rank> DerefMut for SpinGuard<'_, T, RANK> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and the guard is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T, const RANK: Rank> Drop for SpinGuard<'_, T, RANK> {
    #[inline]
    fn drop(&mut self) {
        rank::note_unlocked(RANK);
        self.0.lock.unlock();
    }
}

/// Lets threads sleep until another announces a change. That is one load while nobody sleeps.
#[derive(Default)]
pub struct Notifier {
    sleepers: std::sync::atomic::AtomicUsize,
    lock: std::sync::Mutex<()>,
    condvar: std::sync::Condvar,
}

impl Notifier {
    /// Polls for `spin_time`, then sleeps. What `ready` reads must be written and read as `SeqCst`.
    pub fn wait_until(&self, spin_time: Duration, ready: impl Fn() -> bool) {
        while !poll(spin_time, &ready) {
            let guard = self.lock.lock();
            self.sleepers.fetch_add(1, SeqCst);
            if let (Ok(guard), false) = (guard, ready()) {
                drop(self.condvar.wait(guard));
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }

    pub fn notify_one(&self) {
        self.notify(std::sync::Condvar::notify_one);
    }

    pub fn notify_all(&self) {
        self.notify(std::sync::Condvar::notify_all);
    }

    fn notify(&self, wake: fn(&std::sync::Condvar)) {
        if self.sleepers.load(SeqCst) != 0 {
            drop(self.lock.lock());
            wake(&self.condvar);
        }
    }
}
