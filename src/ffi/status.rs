//! Statuses and messages.

use super::constants::{co_status, co_status_value};
use crate::error::Error;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Unlike a Rust thread-local with a destructor, a key's value is still there inside `atexit`.
static MESSAGE_KEY: AtomicU32 = AtomicU32::new(u32::MAX);

/// Beside `remember`, which every function refers to, so that a static link keeps these too.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = super::lifecycle::on_exit;

extern "C" fn on_load() {
    let mut key = 0;
    // SAFETY: writes one key, whose values come from `strndup`.
    if unsafe { libc::pthread_key_create(&mut key, Some(libc::free)) } == 0 {
        MESSAGE_KEY.store(key, Relaxed);
    }
    crate::sys::process::prepare();
    // PoCL compiles on its own threads, and registers that compiler's exit handlers at any time.
    crate::sys::process::before_exit_handlers(crate::stream::drain_at_exit);
}

#[cold]
#[inline(never)]
pub(super) fn remember(error: Error) -> co_status {
    let (message, key) = (error.to_string(), MESSAGE_KEY.load(Relaxed));
    // SAFETY: the key's value is null or this thread's own copy; a missing key is refused.
    unsafe {
        let (old, new) =
            (libc::pthread_getspecific(key), libc::strndup(message.as_ptr().cast(), message.len()));
        libc::free(if libc::pthread_setspecific(key, new.cast()) == 0 { old } else { new.cast() });
    }
    error.status() as co_status
}

/// The name of the status's constant, such as "CO_ERR_BUSY". Never null.
#[unsafe(no_mangle)]
pub extern "C" fn co_status_name(status: co_status) -> *const c_char {
    macro_rules! names {
        ($($name:ident)*) => {
            [$((co_status_value::$name as co_status, concat!(stringify!($name), "\0")),)*]
        };
    }
    let names = names!(
        CO_OK CO_ERR_INVALID_ARGUMENT CO_ERR_INVALID_HANDLE CO_ERR_STALE_HANDLE CO_ERR_OUT_OF_RANGE
        CO_ERR_OUT_OF_MEMORY CO_ERR_UNAVAILABLE CO_ERR_WRONG_BACKEND CO_ERR_CONFLICTING_CONFIG
        CO_ERR_READ_ONLY CO_ERR_BUSY CO_ERR_BUILD CO_ERR_DEVICE CO_ERR_IO CO_ERR_FORKED CO_ERR_UNSUPPORTED
        CO_ERR_INTERNAL
    );
    names
        .iter()
        .find(|(value, _)| *value == status)
        .map_or("unknown status\0", |(_, name)| name)
        .as_ptr()
        .cast()
}

/// The message of this thread's latest failure, valid until its next one. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn co_last_error() -> *const c_char {
    // SAFETY: only reads this thread's value; a missing key gives null.
    let message = unsafe { libc::pthread_getspecific(MESSAGE_KEY.load(Relaxed)) };
    if message.is_null() { <&CStr>::default().as_ptr() } else { message.cast() }
}

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn co_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
