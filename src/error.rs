//! A failure is a status for programs and a message for people.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The numbers are those of `co_status`, as `ffi::status` asserts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InvalidArgument = 1,
    InvalidHandle,
    StaleHandle,
    OutOfRange,
    OutOfMemory,
    Unavailable,
    WrongBackend,
    ConflictingConfig,
    ReadOnly,
    Busy,
    Build,
    Device,
    Io,
    Forked,
    Unsupported,
    Internal,
}

/// Boxed, so that a successful `Result<()>` is one register.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    status: Status,
    message: String,
    refused_bytes: Option<usize>,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(status: Status, message: fmt::Arguments) -> Self {
        Self(Box::new(Details { status, message: message.to_string(), refused_bytes: None }))
    }

    pub fn status(&self) -> Status {
        self.0.status
    }

    /// Puts what was being done in front of the message.
    #[cold]
    pub fn during(mut self, activity: impl fmt::Display) -> Self {
        self.0.message = format!("{activity}: {self}");
        self
    }

    /// Some if a driver lacked device memory, and the operation may be repeated once there is more.
    /// 0 where the driver does not say how much.
    pub fn refused_bytes(&self) -> Option<usize> {
        self.0.refused_bytes
    }

    /// Sets `refused_bytes`, if memory is what ran out.
    pub fn refusing(mut self, bytes: usize) -> Self {
        self.0.refused_bytes = (self.status() == Status::OutOfMemory).then_some(bytes);
        self
    }

    /// Says that the operation must not be repeated, as when a part of it has run.
    pub fn for_good(mut self) -> Self {
        self.0.refused_bytes = None;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Status::$status, format_args!($($message)+))
    };
}

macro_rules! ensure {
    ($condition:expr, $status:ident, $($message:tt)+) => {
        if !$condition {
            return Err(error!($status, $($message)+));
        }
    };
}

/// An empty vector for a count that the caller chose, where running out must not abort.
pub fn try_with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "no host memory for {count} items"))?;
    Ok(items)
}

/// Runs `work`, and turns a panic into an error.
#[inline(always)]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mark = Mark::new(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    drop(mark);
    outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(error!(Internal, "a bug in Coaster: {}", text.unwrap_or("unknown panic")))
    })
}

/// The shared library has a panic hook of its own, and spares its calls the thread-local below.
static SHARES_HOOK: AtomicBool = AtomicBool::new(false);
// Whether this thread is running the library's code. No destructor, so it also works at exit.
thread_local!(static IS_IN_LIBRARY: Cell<bool> = const { Cell::new(false) });

/// A Rust program that links the library statically shares its panic hook. A panic's file does not tell
/// whose it is, since both have a `src` folder, so the thread keeps track.
pub fn silence_own_panics(is_linked_statically: bool) {
    SHARES_HOOK.store(is_linked_statically, Relaxed);
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if cfg!(test) || (is_linked_statically && !IS_IN_LIBRARY.get()) {
            print(panic);
        }
    }));
}

/// Runs the library's own code.
pub fn with_panics_silenced<R>(work: impl FnOnce() -> R) -> R {
    let _mark = Mark::new(true);
    work()
}

/// Runs the program's code from within the library.
#[inline]
pub fn with_panics_printed<R>(work: impl FnOnce() -> R) -> R {
    let _mark = Mark::new(false);
    work()
}

/// Sets `IS_IN_LIBRARY` until it is dropped, where the hook is shared.
struct Mark {
    outer: Option<bool>,
}

impl Mark {
    #[inline(always)]
    fn new(is_library: bool) -> Self {
        Self { outer: if SHARES_HOOK.load(Relaxed) { Some(Self::exchange(is_library)) } else { None } }
    }

    #[cold]
    #[inline(never)]
    fn exchange(is_library: bool) -> bool {
        IS_IN_LIBRARY.replace(is_library)
    }
}

impl Drop for Mark {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(outer) = self.outer {
            Self::exchange(outer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_librarys_own_panics_are_silenced() {
        let error = catch_panic::<()>(|| {
            let seen = (with_panics_printed(|| IS_IN_LIBRARY.get()), IS_IN_LIBRARY.get());
            with_panics_printed(|| panic!("{seen:?}"))
        });
        assert_eq!(error.unwrap_err().to_string(), "a bug in Coaster: (false, true)");
        assert!(!IS_IN_LIBRARY.get());
    }
}
