//! A failure is a status for programs and a message for people.

use std::fmt;

/// The numbers are those of `co_status`.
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
pub struct Error(Box<(Status, String)>);

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(status: Status, message: fmt::Arguments) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    pub fn status(&self) -> Status {
        self.0.0
    }

    /// Puts what was being done in front of the message.
    #[cold]
    pub fn during(self, activity: impl fmt::Display) -> Self {
        Self::new(self.status(), format_args!("{activity}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.1)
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
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(error!(Internal, "a bug in Coaster: {}", text.unwrap_or("unknown panic")))
    })
}
