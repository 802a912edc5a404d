//! Loading a driver at run time.

use crate::error::Result;
use crate::sys::process;
use once_cell::sync::OnceCell;
use std::error::Error;
use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Never unloaded: drivers keep threads and exit handlers.
pub struct Library(ManuallyDrop<libloading::Library>);

fn reason(failure: libloading::Error) -> String {
    failure.source().map_or_else(|| failure.to_string(), ToString::to_string)
}

impl Library {
    pub fn open(name: &OsStr) -> Result<Self> {
        // SAFETY: the names are those of drivers, which are made to be loaded.
        let library = unsafe { libloading::Library::new(name) };
        library
            .map(|library| Self(ManuallyDrop::new(library)))
            .map_err(|why| error!(Unavailable, "{}", reason(why)))
    }

    /// # Safety
    /// `F` is the symbol's function pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }
            .map(|symbol| *symbol)
            .map_err(|why| error!(Unavailable, "{}", reason(why)))
    }
}

/// Declares a table of a library's functions, with a `load` that resolves them all.
macro_rules! function_table {
    ($table:ident { $($name:ident: $signature:ty,)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: $signature,)*
        }

        impl $table {
            pub fn load(library: &$crate::sys::library::Library) -> $crate::error::Result<Self> {
                // SAFETY: each signature is the one in the library's header.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use function_table;

/// A driver that is loaded once, and refused to the children of a process that has started it.
pub struct Loaded<T> {
    name: &'static str,
    /// One more than the epoch that began to load it.
    started_in: AtomicU32,
    is_absent: std::sync::atomic::AtomicBool,
    value: OnceCell<Result<T>>,
}

impl<T> Loaded<T> {
    pub const fn new(name: &'static str) -> Self {
        let is_absent = std::sync::atomic::AtomicBool::new(false);
        Self { name, started_in: AtomicU32::new(0), is_absent, value: OnceCell::new() }
    }

    pub fn get(&self, load: impl FnOnce() -> Result<T>) -> Result<&T> {
        let (name, now) = (self.name, process::epoch() + 1);
        let started_in = self.started_in.compare_exchange(0, now, SeqCst, SeqCst).err().unwrap_or(now);
        ensure!(
            started_in == now || self.is_absent.load(SeqCst),
            Forked,
            "{name} was started before this process was forked"
        );
        let value = self.value.get_or_init(load).as_ref();
        self.is_absent.store(value.is_err(), SeqCst);
        value.map_err(|why| error!(Unavailable, "{name} is unavailable: {why}"))
    }
}

/// The text that a driver wrote into `bytes`.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).trim().to_owned()
}
