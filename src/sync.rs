//! Locks that stay usable in a forked child.
//!
//! `parking_lot` keeps its waiters in one table for the process, which a child inherits with the
//! entries of threads that no longer exist. It therefore guards only the state of drivers, which a
//! child may not use. Everything else takes these locks, whose state is the lock word alone.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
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
pub struct SleepingMutex<T>(std::sync::Mutex<T>);

impl<T> SleepingMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> std::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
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
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

/// Polls for at most `patience`, for waits that usually end sooner than a sleeping thread wakes.
pub fn poll(patience: Duration, mut ready: impl FnMut() -> bool) -> bool {
    if ready() {
        return true;
    }
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    while start.elapsed() < patience {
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

/// For state that is nearly always held for nanoseconds.
#[derive(Default)]
pub struct SpinLock<T> {
    lock: RawSpinLock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { lock: RawSpinLock::new(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.lock.lock();
        // SAFETY: just locked.
        unsafe { self.guard() }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        // SAFETY: just locked.
        self.lock.try_lock().then(|| unsafe { self.guard() })
    }

    /// # Safety
    /// This thread has taken the lock, and hands it to the guard.
    #[inline(always)]
    unsafe fn guard(&self) -> SpinGuard<'_, T> {
        // SAFETY: the lock is held until the guard, and with it this reference, is gone.
        SpinGuard { lock: &self.lock, value: unsafe { &mut *self.value.get() } }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

pub struct SpinGuard<'a, T> {
    lock: &'a RawSpinLock,
    value: &'a mut T,
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.unlock();
    }
}

/// Lets threads sleep until another announces a change. Ringing is one load while nobody sleeps.
#[derive(Default)]
pub struct Bell {
    sleepers: std::sync::atomic::AtomicUsize,
    lock: SleepingMutex<()>,
    condvar: std::sync::Condvar,
}

impl Bell {
    /// Polls for `patience`, then sleeps. What `ready` reads must be written and read as `SeqCst`.
    pub fn wait_until(&self, patience: Duration, ready: impl Fn() -> bool) {
        while !poll(patience, &ready) {
            let guard = self.lock.lock();
            self.sleepers.fetch_add(1, SeqCst);
            if !ready() {
                drop(self.condvar.wait(guard));
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }

    pub fn ring_one(&self) {
        self.ring(std::sync::Condvar::notify_one);
    }

    pub fn ring_all(&self) {
        self.ring(std::sync::Condvar::notify_all);
    }

    fn ring(&self, notify: fn(&std::sync::Condvar)) {
        if self.sleepers.load(SeqCst) != 0 {
            drop(self.lock.lock());
            notify(&self.condvar);
        }
    }
}
