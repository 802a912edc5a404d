//! Compiling CUDA C with NVRTC, which is loaded at run time.

use crate::error::Result;
use crate::sys::foreign::{call_compiler, call_driver};
use crate::sys::library::{Library, Loaded, NVRTC as NAMES, function_table, text};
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
    nvrtcAddNameExpression: unsafe extern "C" fn(Unit, *const c_char) -> c_int,
    nvrtcGetLoweredName: unsafe extern "C" fn(Unit, *const c_char, *mut *const c_char) -> c_int,
    nvrtcGetErrorString: unsafe extern "C" fn(c_int) -> *const c_char,
    nvrtcGetProgramLogSize: GetSize,
    nvrtcGetProgramLog: GetBytes,
    nvrtcGetCUBINSize: GetSize,
    nvrtcGetCUBIN: GetBytes,
    nvrtcGetPTXSize: GetSize,
    nvrtcGetPTX: GetBytes,
});

fn load() -> Result<Nvrtc> {
    let toolkit =
        crate::sys::environment::path("CUDA_HOME").unwrap_or("/usr/local/cuda".into()).join("lib64");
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
        unsafe { call_driver(|| (self.0.nvrtcDestroyProgram)(&mut self.1)) };
    }
}

pub struct Compiled {
    cubin: Vec<u8>,
    pub ptx: Vec<u8>,
}

impl Compiled {
    /// The cubin, since a driver rejects PTX that is newer than itself; PTX only if the options ask.
    pub fn image(&self) -> &[u8] {
        if self.cubin.is_empty() { &self.ptx } else { &self.cubin }
    }
}

/// NVRTC with one program's options.
pub struct Compiler {
    nvrtc: &'static Nvrtc,
    options: Vec<CString>,
}

impl Compiler {
    pub fn new(options: &str, architecture: usize) -> Result<Self> {
        static NVRTC: Loaded<Nvrtc> = Loaded::new("NVRTC");
        let nvrtc = NVRTC.get(load)?;
        let mut words = shlex::split(options)
            .ok_or_else(|| error!(InvalidArgument, "unbalanced quotes in the options: {options}"))?;
        if !words.iter().any(|word| word.starts_with("-arch") || word.starts_with("--gpu-architecture")) {
            words.push(format!("-arch=sm_{architecture}"));
        }
        Ok(Self { nvrtc, options: words.into_iter().filter_map(|word| CString::new(word).ok()).collect() })
    }

    pub fn compile(&self, source: &CStr) -> Result<Compiled> {
        let (nvrtc, unit) = (self.nvrtc, self.run(source, None, &[])?);
        let cubin = unit.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
        Ok(Compiled { cubin, ptx: unit.output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) })
    }

    /// The symbol of each kernel that an expression names. This generates no code.
    pub fn mangled_names(&self, source: &CStr, expressions: &[CString]) -> Result<Vec<String>> {
        let unit = self.run(source, Some(c"-fdevice-syntax-only"), expressions)?;
        let mut names = Vec::new();
        for expression in expressions {
            let mut name = null();
            // SAFETY: the unit is compiled, and on success keeps a terminated name until it is dropped.
            unsafe {
                unit.check(call_driver(|| {
                    (self.nvrtc.nvrtcGetLoweredName)(unit.1, expression.as_ptr(), &mut name)
                }))?;
                names.push(CStr::from_ptr(name).to_string_lossy().into_owned());
            }
        }
        Ok(names)
    }

    fn run(&self, source: &CStr, option: Option<&CStr>, expressions: &[CString]) -> Result<Compilation> {
        let options: Vec<_> =
            self.options.iter().map(CString::as_c_str).chain(option).map(CStr::as_ptr).collect();
        let (nvrtc, file_name) = (self.nvrtc, c"program.cu".as_ptr());
        let mut unit = Compilation(nvrtc, null_mut());
        // SAFETY: all strings are terminated and outlive the calls.
        unsafe {
            let code = call_compiler(|| {
                (nvrtc.nvrtcCreateProgram)(&mut unit.1, source.as_ptr(), file_name, 0, null(), null())
            });
            unit.check(code)?;
            for expression in expressions {
                unit.check(call_compiler(|| (nvrtc.nvrtcAddNameExpression)(unit.1, expression.as_ptr())))?;
            }
            unit.check(call_compiler(|| {
                (nvrtc.nvrtcCompileProgram)(unit.1, options.len() as c_int, options.as_ptr())
            }))?;
        }
        Ok(unit)
    }
}
