//! Compiling CUDA C with NVRTC, which is loaded at run time.

use crate::error::Result;
use crate::sys::library::{Library, Loaded, function_table, text};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

type Unit = *mut c_void;
type GetSize = unsafe extern "C" fn(Unit, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Unit, *mut u8) -> c_int;
type Names = *const *const c_char;

function_table!(Nvrtc {
    nvrtcCreateProgram:
        unsafe extern "C" fn(*mut Unit, *const c_char, *const c_char, c_int, Names, Names) -> c_int,
    nvrtcDestroyProgram: unsafe extern "C" fn(*mut Unit) -> c_int,
    nvrtcCompileProgram: unsafe extern "C" fn(Unit, c_int, Names) -> c_int,
    nvrtcGetErrorString: unsafe extern "C" fn(c_int) -> *const c_char,
    nvrtcGetProgramLogSize: GetSize,
    nvrtcGetProgramLog: GetBytes,
    nvrtcGetCUBINSize: GetSize,
    nvrtcGetCUBIN: GetBytes,
    nvrtcGetPTXSize: GetSize,
    nvrtcGetPTX: GetBytes,
});

fn load() -> Result<Nvrtc> {
    const NAMES: [&str; 4] = ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"];
    let toolkit =
        PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into())).join("lib64");
    let mut paths = NAMES.map(PathBuf::from).into_iter().chain([toolkit.join(NAMES[0])]);
    let library = paths.find_map(|path| Library::open(path.as_os_str()).ok()).ok_or_else(|| {
        error!(
            Unavailable,
            "found none of {} on the library path or in {}",
            NAMES.join(", "),
            toolkit.display()
        )
    })?;
    Nvrtc::load(&library)
}

struct Compilation(&'static Nvrtc, Unit);

impl Compilation {
    fn output(&self, get_size: GetSize, get_bytes: GetBytes) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the unit is alive, and the vector has the size that NVRTC asked for.
        unsafe {
            get_size(self.1, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                get_bytes(self.1, bytes.as_mut_ptr());
            }
            bytes
        }
    }

    fn check(&self, code: c_int) -> Result {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for any code.
        let name = unsafe { CStr::from_ptr((self.0.nvrtcGetErrorString)(code)) }.to_string_lossy();
        let log = text(&self.output(self.0.nvrtcGetProgramLogSize, self.0.nvrtcGetProgramLog));
        Err(error!(Build, "{name}:\n{log}"))
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: destroys our own unit; NVRTC refuses a null one.
        unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
    }
}

/// Gives a cubin, since a driver rejects PTX that is newer than itself; PTX only if the options ask.
pub fn compile(source: &CStr, options: &str, architecture: usize) -> Result<Vec<u8>> {
    static NVRTC: Loaded<Nvrtc> = Loaded::new("NVRTC");
    let nvrtc = NVRTC.get(load)?;
    let mut words = shlex::split(options)
        .ok_or_else(|| error!(InvalidArgument, "unbalanced quotes in the options: {options}"))?;
    if !words.iter().any(|word| word.starts_with("-arch") || word.starts_with("--gpu-architecture")) {
        words.push(format!("-arch=sm_{architecture}"));
    }
    let words: Vec<_> = words.into_iter().filter_map(|word| CString::new(word).ok()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();

    let mut unit = Compilation(nvrtc, null_mut());
    // SAFETY: all strings are terminated and outlive the calls.
    unsafe {
        let code = (nvrtc.nvrtcCreateProgram)(
            &mut unit.1,
            source.as_ptr(),
            c"program.cu".as_ptr(),
            0,
            null(),
            null(),
        );
        unit.check(code)?;
        unit.check((nvrtc.nvrtcCompileProgram)(unit.1, pointers.len() as c_int, pointers.as_ptr()))?;
    }
    let cubin = unit.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
    Ok(if cubin.is_empty() { unit.output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) } else { cubin })
}
