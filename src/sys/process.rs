//! Living inside someone else's process: forks, exit, signals, panics and settings.
#![allow(unsafe_code)]

use crate::error::catch_panic;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

pub use super::thread::spawn;

static EPOCH: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the process that loaded the library and this one.
#[inline(always)]
pub fn epoch() -> u32 {
    EPOCH.load(Relaxed)
}

/// Runs once, when the library is loaded.
pub fn prepare() {
    extern "C" fn in_child() {
        EPOCH.fetch_add(1, Relaxed);
        crate::shard::unlock_all();
    }
    // SAFETY: the handler only stores to atomics, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };

    // A static link may share the hook with the program's own Rust code, whose panics still print.
    let print = std::panic::take_hook();
    let source_folder = file!().trim_end_matches("sys/process.rs");
    std::panic::set_hook(Box::new(move |panic| {
        if cfg!(test) || !panic.location().is_some_and(|at| at.file().starts_with(source_folder)) {
            print(panic);
        }
    }));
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
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|(made_in, _)| *made_in == epoch()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((epoch(), T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box lost the race, so no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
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

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays callable.
    unsafe { libc::atexit(handler) };
}

/// An environment variable, trimmed and in lower case. Empty counts as unset.
pub fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}

/// An environment variable that turns something on or off.
pub fn switch(name: &str) -> Option<bool> {
    setting(name).map(|value| !matches!(value.as_str(), "0" | "off" | "no" | "false"))
}

/// Runs `handler` at exit ahead of every `atexit` handler, even those registered later, since the C
/// library destroys the exiting thread's locals first. Only the main thread can arrange it, once.
pub fn before_exit_handlers(handler: extern "C" fn()) {
    struct OnDrop(std::cell::Cell<Option<extern "C" fn()>>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            self.0.get().into_iter().for_each(|handler| handler());
        }
    }
    thread_local!(static FIRST: OnDrop = const { OnDrop(std::cell::Cell::new(None)) });
    if super::thread::is_main() {
        let _ = FIRST.try_with(|first| first.0.set(Some(handler)));
    }
}
