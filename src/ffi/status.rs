//! Statuses and messages.

use super::constants::{co_status, co_status_value};
use crate::error::{Error, Status};
use crate::sys::{hooks, last_error};
use std::ffi::c_char;

// Every entry point needs `remember`, so a static link keeps these too.
hooks::at_load_and_exit!(on_load, super::lifecycle::on_exit);

extern "C" fn on_load() {
    hooks::prepare();
    // PoCL compiles on its own threads, and registers that compiler's exit handlers at any time.
    hooks::before_exit_handlers(crate::stream::drain_at_exit);
}

#[cold]
#[inline(never)]
pub(super) fn remember(error: Error) -> co_status {
    last_error::set(&error.to_string());
    error.status() as co_status
}

/// Asserts that each `Status` has its constant's number, and defines `name_of`.
macro_rules! statuses {
    ($($status:ident = $constant:ident,)*) => {
        $(const _: () = assert!(Status::$status as co_status == co_status_value::$constant as co_status);)*
        // A status that is missing from the list does not compile.
        const _: fn(Status) = |($(Status::$status)|*)| ();

        /// The name ends with a zero.
        fn name_of(status: co_status) -> &'static str {
            match status {
                0 => "CO_OK\0",
                $(_ if status == Status::$status as co_status => concat!(stringify!($constant), "\0"),)*
                _ => "unknown status\0",
            }
        }
    };
}

statuses! {
    InvalidArgument = CO_ERR_INVALID_ARGUMENT,
    InvalidHandle = CO_ERR_INVALID_HANDLE,
    StaleHandle = CO_ERR_STALE_HANDLE,
    OutOfRange = CO_ERR_OUT_OF_RANGE,
    OutOfMemory = CO_ERR_OUT_OF_MEMORY,
    Unavailable = CO_ERR_UNAVAILABLE,
    WrongBackend = CO_ERR_WRONG_BACKEND,
    ConflictingConfig = CO_ERR_CONFLICTING_CONFIG,
    ReadOnly = CO_ERR_READ_ONLY,
    Busy = CO_ERR_BUSY,
    Build = CO_ERR_BUILD,
    Device = CO_ERR_DEVICE,
    Io = CO_ERR_IO,
    Forked = CO_ERR_FORKED,
    Unsupported = CO_ERR_UNSUPPORTED,
    Internal = CO_ERR_INTERNAL,
}

/// The name of the status's constant, such as "CO_ERR_BUSY". Never null.
#[unsafe(no_mangle)]
pub extern "C" fn co_status_name(status: co_status) -> *const c_char {
    name_of(status).as_ptr().cast()
}

/// The message of this thread's latest failure, valid until its next one. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn co_last_error() -> *const c_char {
    last_error::get()
}

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn co_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
