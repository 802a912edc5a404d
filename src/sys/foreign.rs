//! Calling drivers, and the program's own functions, on a thread that may be the program's.
//!
//! Such a thread may have a cancellation pending, and a stack of only 16 KiB.

use super::stack::{with_room, with_usual_room};
use super::thread::uncancellable;
use crate::sync::assert_may_block;

/// Makes an ordinary call of a driver.
#[inline]
pub fn call_driver<R>(call: impl FnOnce() -> R) -> R {
    assert_may_block();
    uncancellable(|| with_usual_room(call))
}

/// Loads or starts a driver, or runs a compiler. Those take far more stack.
pub fn call_compiler<R>(call: impl FnOnce() -> R) -> R {
    assert_may_block();
    uncancellable(|| with_room(1 << 20, call))
}

/// Calls a function of the program, such as a native kernel or a deleter.
#[inline]
pub fn call_program<R>(call: impl FnOnce() -> R) -> R {
    assert_may_block();
    uncancellable(|| crate::error::with_panics_printed(call))
}
