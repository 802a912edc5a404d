//! Loading a driver at run time.

use super::{foreign, process};
use crate::error::Result;
use once_cell::sync::OnceCell;
use std::error::Error;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

pub const CUDA: &str = "libcuda.so.1";
pub const NVRTC: [&str; 4] = ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"];
pub const OPENCL: &str = "libOpenCL.so.1";

/// Never unloaded: drivers keep threads and exit handlers.
pub struct Library(ManuallyDrop<libloading::Library>);

fn reason(failure: libloading::Error) -> String {
    failure.source().map_or_else(|| failure.to_string(), ToString::to_string)
}

impl Library {
    pub fn open(name: &OsStr) -> Result<Self> {
        // A driver would bring a second C library with it, which cannot start threads.
        ensure!(!is_static_program(), Unavailable, "a fully static program cannot load {}", name.display());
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
    is_absent: AtomicBool,
    value: OnceCell<Result<T>>,
}

impl<T> Loaded<T> {
    pub const fn new(name: &'static str) -> Self {
        let is_absent = AtomicBool::new(false);
        Self { name, started_in: AtomicU32::new(0), is_absent, value: OnceCell::new() }
    }

    pub fn get(&self, load: impl FnOnce() -> Result<T>) -> Result<&T> {
        let (name, now) = (self.name, process::epoch() + 1);
        let started_in = self.started_in.compare_exchange(0, now, SeqCst, SeqCst).err().unwrap_or(now);
        ensure!(
            started_in == now || self.is_absent.load(SeqCst),
            Forked,
            "{name} was started before this process was forked; use exec, or Python's \"spawn\""
        );
        let value = self.value.get_or_init(|| foreign::call_compiler(load)).as_ref();
        self.is_absent.store(value.is_err(), SeqCst);
        value.map_err(|why| error!(Unavailable, "{name} is unavailable: {why}"))
    }
}

/// Shows `visit` the program and each loaded library, until it answers true. Unlike `dladdr`, this does
/// not wait for a thread that is running a library's constructors.
fn any_object(mut visit: impl FnMut(&libc::dl_phdr_info, &[libc::Elf64_Phdr]) -> bool) -> bool {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info, &[libc::Elf64_Phdr]) -> bool;
    unsafe extern "C" fn step(object: *mut libc::dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and hands back the pointer below.
        unsafe {
            let segments = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            (*visit.cast::<Visit>())(&*object, segments).into()
        }
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `step` gets the type of pointer that it expects, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) != 0 }
}

fn is_static_program() -> bool {
    !any_object(|_, segments| segments.iter().any(|segment| segment.p_type == libc::PT_INTERP))
}

/// The name, without its folder, of the library that holds `address`. It is empty for the program itself.
pub(super) fn file_name_at(address: usize) -> Option<String> {
    let mut path = None;
    any_object(|object, segments| {
        let offset = (address as u64).wrapping_sub(object.dlpi_addr);
        let holds = |segment: &libc::Elf64_Phdr| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz;
        if segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD).any(holds) {
            // SAFETY: the name is terminated, and the object stays loaded during the visit.
            path = Some(unsafe { CStr::from_ptr(object.dlpi_name) }.to_string_lossy().into_owned());
        }
        path.is_some()
    });
    path?.rsplit('/').next().map(String::from)
}

/// The libraries that are already loaded and whose file names start so.
pub(super) fn loaded_with_prefix(prefix: &str) -> Vec<Library> {
    let mut paths = Vec::new();
    any_object(|object, _| {
        // SAFETY: the name is terminated, and the object stays loaded during the visit.
        let path = unsafe { CStr::from_ptr(object.dlpi_name) }.to_string_lossy();
        if path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix)) {
            paths.push(path.into_owned());
        }
        false
    });
    // SAFETY: nothing is loaded, so no constructor runs.
    let open = |path| unsafe {
        libloading::os::unix::Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    };
    paths.iter().flat_map(open).map(|library| Library(ManuallyDrop::new(library.into()))).collect()
}

/// The text that a driver wrote into `bytes`.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).trim().to_owned()
}
