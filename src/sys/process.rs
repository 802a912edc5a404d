//! Forks. A child leaves what its parent made alone, and makes its own.

use crate::error::catch_panic;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

pub use super::environment::{setting, switch};
pub use super::hooks::at_exit;
pub use super::thread::spawn;
pub use std::process::id;

static EPOCH: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the process that loaded the library and this one.
#[inline(always)]
pub fn epoch() -> u32 {
    EPOCH.load(Relaxed)
}

pub(super) fn watch_forks() {
    extern "C" fn in_child() {
        EPOCH.fetch_add(1, Relaxed);
        crate::shard::unlock_all();
    }
    // SAFETY: the handler only stores to atomics, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// A lazy static that a forked child makes anew, leaving the parent's copy untouched.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: published values are leaked, so the pointer is null or valid for good.
            match unsafe { current.as_ref() } {
                Some((made_in, value)) if *made_in == epoch() => return value,
                _ => self.renew(current),
            }
        }
    }

    #[cold]
    fn renew(&self, stale: *mut (u32, T)) {
        let fresh = Box::into_raw(Box::new((epoch(), T::default())));
        if self.0.compare_exchange(stale, fresh, AcqRel, Acquire).is_err() {
            // SAFETY: the box lost the race, so no other thread has seen it.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

/// A value that foreign code holds by pointer, and gives back through a callback.
pub struct Entrusted<T> {
    pub value: T,
    epoch: u32,
}

impl<T> Entrusted<T> {
    pub fn new(value: T) -> Box<Self> {
        Box::new(Self { value, epoch: epoch() })
    }

    /// Drops it, except in a forked child, which leaves its parent's state alone.
    ///
    /// # Safety
    /// `entrusted` is null or the box from `new`, and is given back once.
    pub unsafe fn give_back(entrusted: *mut Self) {
        // SAFETY: the caller vouches for the pointer.
        let _ = catch_panic(|| unsafe {
            if !entrusted.is_null() && (*entrusted).epoch == epoch() {
                drop(Box::from_raw(entrusted));
            }
            Ok(())
        });
    }
}

/// Runs `work` in a forked child, which exits with its result. It must not take a lock.
#[cfg(test)]
pub(super) fn status_of_child(work: impl FnOnce() -> u8) -> u8 {
    let mut status = 0;
    // SAFETY: the child never returns into the test harness, and the parent waits for that child alone.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(work().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert!(libc::WIFEXITED(status));
    libc::WEXITSTATUS(status) as u8
}
