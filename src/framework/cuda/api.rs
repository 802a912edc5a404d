//! The functions of `libcuda.so.1` that Coaster calls.
//!
//! `cuda-driver-sys` describes CUDA 10.2, and its enums lack later values. Whatever the driver
//! writes is therefore received as an integer.

use crate::error::{Error, Result, Status};
use crate::sys::library::{Library, function_table};
use cuda_driver_sys::*;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub type Code = c_uint;
pub const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
pub const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;
pub const INVALID_VALUE: Code = CUresult::CUDA_ERROR_INVALID_VALUE as Code;
pub const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
pub const INVALID_CONTEXT: Code = CUresult::CUDA_ERROR_INVALID_CONTEXT as Code;
pub const CONTEXT_IS_DESTROYED: Code = CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED as Code;
pub const CAPTURE_IMPLICIT: Code = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as Code;

pub const CAPTURE_NONE: c_uint = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint;
pub const CAPTURE_ACTIVE: c_uint = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint;
const RELAXED_MODE: c_uint = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;

/// Checks each signature against the crate's, which leaves no reference for the linker.
macro_rules! checked_table {
    ($table:ident { $($name:ident($($argument:ty),*);)* }) => {
        function_table!($table { $($name: unsafe extern "C" fn($($argument),*) -> Code,)* });
        $(const _: unsafe extern "C" fn($($argument),*) -> CUresult = cuda_driver_sys::$name;)*
    };
}

checked_table!(Functions {
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid(*mut CUuuid, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemsetD16Async(CUdeviceptr, u16, usize, CUstream);
    cuMemsetD32Async(CUdeviceptr, u32, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamQuery(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void
    );
});

checked_table!(VirtualMemory {
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
    cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemExportToShareableHandle(*mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, u64);
});

function_table!(ErrorNames {
    cuGetErrorName: unsafe extern "C" fn(Code, *mut *const c_char) -> Code,
});

// Since CUDA 11.3.
function_table!(UserObjects {
    cuStreamGetCaptureInfo_v2:
        unsafe extern "C" fn(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut c_void, *mut usize) -> Code,
    cuUserObjectCreate:
        unsafe extern "C" fn(*mut UserObject, *mut c_void, Destructor, c_uint, c_uint) -> Code,
    cuUserObjectRelease: unsafe extern "C" fn(UserObject, c_uint) -> Code,
    cuGraphRetainUserObject: unsafe extern "C" fn(CUgraph, UserObject, c_uint, c_uint) -> Code,
});
type UserObject = *mut c_void;
type Destructor = unsafe extern "C" fn(*mut c_void);

// Since CUDA 12.0.
function_table!(Resets {
    cuCtxGetId: unsafe extern "C" fn(CUcontext, *mut u64) -> Code,
    cuDevicePrimaryCtxRelease_v2: unsafe extern "C" fn(CUdevice) -> Code,
});

// Since CUDA 12.4.
function_table!(ParameterInfo {
    cuFuncGetParamInfo: unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> Code,
});

pub struct Api {
    functions: Functions,
    error_names: ErrorNames,
    pub virtual_memory: Option<VirtualMemory>,
    pub user_objects: Option<UserObjects>,
    pub resets: Option<Resets>,
    pub parameter_info: Option<ParameterInfo>,
}

impl std::ops::Deref for Api {
    type Target = Functions;
    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// Calls a function of `$api`, or of one of its optional tables, and names it in the error.
macro_rules! cu {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.check($crate::sys::foreign::call_driver(|| ($api.$name)($($argument),*)), stringify!($name))
    };
    ($api:expr, $table:ident.$name:ident($($argument:expr),*)) => {
        $api.check($crate::sys::foreign::call_driver(|| ($table.$name)($($argument),*)), stringify!($name))
    };
}
pub(super) use cu;

impl Api {
    pub fn load() -> Result<Self> {
        let library = Library::open(crate::sys::library::CUDA.as_ref())?;
        Ok(Self {
            functions: Functions::load(&library)?,
            error_names: ErrorNames::load(&library)?,
            virtual_memory: VirtualMemory::load(&library).ok(),
            user_objects: UserObjects::load(&library).ok(),
            resets: Resets::load(&library).ok(),
            parameter_info: ParameterInfo::load(&library).ok(),
        })
    }

    #[inline]
    pub fn check(&self, code: Code, function: &str) -> Result {
        if code == SUCCESS { Ok(()) } else { Err(self.failure(code, function)) }
    }

    #[cold]
    fn failure(&self, code: Code, function: &str) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver sets the pointer to a static string, or fails for an unknown code.
        let name = unsafe {
            let is_known = (self.error_names.cuGetErrorName)(code, &mut name) == SUCCESS && !name.is_null();
            if is_known { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        let status = if code == OUT_OF_MEMORY { Status::OutOfMemory } else { Status::Device };
        Error::new(status, format_args!("{function} failed with {} ({code})", name.to_string_lossy()))
            .refusing(0)
    }

    pub fn attribute(&self, device: CUdevice, attribute: CUdevice_attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cu!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }?;
        Ok(value.max(0) as usize)
    }

    /// Until the result is dropped, this thread's calls harm no graph capture on another stream. In the
    /// default mode, an allocation, a query or a wait would invalidate it.
    #[inline]
    pub fn relax(&self) -> Result<Current<'_>> {
        crate::sync::assert_may_block();
        let mut mode = RELAXED_MODE;
        // SAFETY: the driver exchanges one integer.
        let code = unsafe { (self.cuThreadExchangeStreamCaptureMode)((&raw mut mode).cast()) };
        self.check(code, "cuThreadExchangeStreamCaptureMode")?;
        Ok(Current { api: self, callers_mode: mode, has_pushed: false })
    }

    /// As `relax`, and makes `context` current too.
    ///
    /// # Safety
    /// The context is alive.
    #[inline]
    pub unsafe fn enter(&self, context: CUcontext) -> Result<Current<'_>> {
        let (mut entered, mut current) = (self.relax()?, std::ptr::null_mut());
        // SAFETY: the driver writes one handle, and the caller vouches for the context.
        unsafe {
            self.check((self.cuCtxGetCurrent)(&mut current), "cuCtxGetCurrent")?;
            if current != context {
                cu!(self, cuCtxPushCurrent_v2(context))?;
                entered.has_pushed = true;
            }
        }
        Ok(entered)
    }
}

/// Puts the thread's context and capture mode back as they were.
pub struct Current<'a> {
    api: &'a Api,
    callers_mode: c_uint,
    has_pushed: bool,
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: undoes what `enter` and `relax` did on this thread.
        unsafe {
            if self.has_pushed {
                (self.api.cuCtxPopCurrent_v2)(&mut std::ptr::null_mut());
            }
            if self.callers_mode != RELAXED_MODE {
                (self.api.cuThreadExchangeStreamCaptureMode)((&raw mut self.callers_mode).cast());
            }
        }
    }
}
