//! The message of each thread's latest failure.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Unlike a Rust thread-local with a destructor, a key's value is still there inside `atexit`.
static KEY: AtomicU32 = AtomicU32::new(u32::MAX);

pub(super) fn prepare() {
    let mut key = 0;
    // SAFETY: writes one key, whose values come from `strndup`.
    if unsafe { libc::pthread_key_create(&mut key, Some(libc::free)) } == 0 {
        KEY.store(key, Relaxed);
    }
}

pub fn set(message: &str) {
    let key = KEY.load(Relaxed);
    // SAFETY: the key's value is null or this thread's own copy; a missing key is refused.
    unsafe {
        let old = libc::pthread_getspecific(key);
        let new = libc::strndup(message.as_ptr().cast(), message.len()).cast();
        let is_stored = libc::pthread_setspecific(key, new) == 0;
        libc::free(if is_stored { old } else { new });
    }
}

/// Never null, and valid until this thread's next `set`.
pub fn get() -> *const c_char {
    // SAFETY: only reads this thread's value; a missing key gives null.
    let message = unsafe { libc::pthread_getspecific(KEY.load(Relaxed)) };
    if message.is_null() { c"".as_ptr() } else { message.cast() }
}
