//! The C API: one file for each kind of object. A function checks its pointers, looks its handles up
//! and calls down, all inside `guard`. Its doc comment is its entry in `include/coaster.h`.
//!
//! The caller of every function promises that its pointers are null or valid for what the header says.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod backend;
mod constants;
mod device;
mod handles;
mod kernel;
mod lifecycle;
mod mem;
mod raw;
mod status;
mod stream;
mod tensor;
mod threads;
mod transfer;

use crate::error::{Result, catch_panic};
use constants::co_status;

/// Keeps panics out of C, and turns an error into a status and a message.
#[inline(always)]
fn guard(call: impl FnOnce() -> Result) -> co_status {
    match catch_panic(call) {
        Ok(()) => 0,
        Err(error) => status::remember(error),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    /// With `UPDATE_HEADERS=1`, rewrites them instead.
    #[test]
    fn committed_headers_match_the_source() {
        for name in ["coaster.h", "coaster_ffi.h"] {
            let generated = std::fs::read_to_string(Path::new(env!("OUT_DIR")).join(name)).unwrap();
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("include").join(name);
            if std::env::var_os("UPDATE_HEADERS").is_some() {
                std::fs::write(&path, &generated).unwrap();
            }
            let is_current = std::fs::read_to_string(&path).is_ok_and(|committed| committed == generated);
            assert!(is_current, "include/{name} is out of date: run `UPDATE_HEADERS=1 cargo test`");
        }
    }
}
