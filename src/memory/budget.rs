//! A container's memory, which all heaps of host memory share. Past it the process would be killed.

use crate::error::Result;
use crate::framework::{Owner, on_drop};
use crate::sys::machine;
use crate::sys::process::PerProcess;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub struct Budget {
    limit: usize,
    taken: AtomicUsize,
}

struct Container(Option<Budget>);

impl Default for Container {
    fn default() -> Self {
        Self(machine::container_bytes().map(Budget::new))
    }
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, taken: 0.into() }
    }

    pub fn of_container() -> Option<&'static Self> {
        static CONTAINER: PerProcess<Container> = PerProcess::new();
        CONTAINER.get().0.as_ref()
    }

    pub fn room(&self) -> usize {
        self.limit - self.taken.load(SeqCst)
    }

    /// Takes `size` bytes until the result is dropped.
    pub fn take(&'static self, size: usize) -> Result<Owner> {
        let limit = self.limit;
        self.taken
            .try_update(SeqCst, SeqCst, |taken| (size <= limit - taken).then(|| taken + size))
            .map_err(|taken| {
                error!(OutOfMemory, "no room: pools hold {taken} of the container's {limit} bytes")
            })?;
        Ok(on_drop(move || _ = self.taken.fetch_sub(size, SeqCst)))
    }
}
