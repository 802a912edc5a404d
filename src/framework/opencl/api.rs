//! The functions of `libOpenCL.so.1` that Coaster calls: OpenCL 1.2.

use crate::error::{Error, Result, Status};
use crate::sys::foreign::call_driver;
use crate::sys::library::{self, Library, text};
use opencl_sys::cl_function_types::*;
use opencl_sys::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The crate's function types are optional pointers; a loaded table has no gaps.
pub trait Required {
    type Function;
}

impl<F> Required for Option<F> {
    type Function = F;
}

macro_rules! table {
    ($($name:ident: $signature:ty,)*) => {
        crate::sys::library::function_table!(Api { $($name: <$signature as Required>::Function,)* });
    };
}

table! {
    clGetPlatformIDs: clGetPlatformIDs_t,
    clGetPlatformInfo: clGetPlatformInfo_t,
    clGetDeviceIDs: clGetDeviceIDs_t,
    clGetDeviceInfo: clGetDeviceInfo_t,
    clGetExtensionFunctionAddressForPlatform: clGetExtensionFunctionAddressForPlatform_t,
    clCreateContext: clCreateContext_t,
    clRetainContext: clRetainContext_t,
    clReleaseContext: clReleaseContext_t,
    clGetContextInfo: clGetContextInfo_t,
    clCreateCommandQueue: clCreateCommandQueue_t,
    clRetainCommandQueue: clRetainCommandQueue_t,
    clReleaseCommandQueue: clReleaseCommandQueue_t,
    clGetCommandQueueInfo: clGetCommandQueueInfo_t,
    clFlush: clFlush_t,
    clFinish: clFinish_t,
    clCreateBuffer: clCreateBuffer_t,
    clCreateSubBuffer: clCreateSubBuffer_t,
    clReleaseMemObject: clReleaseMemObject_t,
    clGetMemObjectInfo: clGetMemObjectInfo_t,
    clEnqueueReadBuffer: clEnqueueReadBuffer_t,
    clEnqueueWriteBuffer: clEnqueueWriteBuffer_t,
    clEnqueueCopyBuffer: clEnqueueCopyBuffer_t,
    clEnqueueReadBufferRect: clEnqueueReadBufferRect_t,
    clEnqueueWriteBufferRect: clEnqueueWriteBufferRect_t,
    clEnqueueCopyBufferRect: clEnqueueCopyBufferRect_t,
    clEnqueueFillBuffer: clEnqueueFillBuffer_t,
    clEnqueueMapBuffer: clEnqueueMapBuffer_t,
    clEnqueueUnmapMemObject: clEnqueueUnmapMemObject_t,
    clEnqueueMarkerWithWaitList: clEnqueueMarkerWithWaitList_t,
    clEnqueueBarrierWithWaitList: clEnqueueBarrierWithWaitList_t,
    clEnqueueNDRangeKernel: clEnqueueNDRangeKernel_t,
    clWaitForEvents: clWaitForEvents_t,
    clGetEventInfo: clGetEventInfo_t,
    clGetEventProfilingInfo: clGetEventProfilingInfo_t,
    clReleaseEvent: clReleaseEvent_t,
    clCreateProgramWithSource: clCreateProgramWithSource_t,
    clBuildProgram: clBuildProgram_t,
    clGetProgramBuildInfo: clGetProgramBuildInfo_t,
    clReleaseProgram: clReleaseProgram_t,
    clCreateKernel: clCreateKernel_t,
    clGetKernelInfo: clGetKernelInfo_t,
    clGetKernelArgInfo: clGetKernelArgInfo_t,
    clGetKernelWorkGroupInfo: clGetKernelWorkGroupInfo_t,
    clSetKernelArg: clSetKernelArg_t,
    clReleaseKernel: clReleaseKernel_t,
}

pub fn open_library() -> Result<Library> {
    Library::open(library::OPENCL.as_ref())
}

#[inline]
pub fn check(code: cl_int, function: &str) -> Result {
    if code == CL_SUCCESS { Ok(()) } else { Err(failure(code, function)) }
}

#[cold]
fn failure(code: cl_int, function: &str) -> Error {
    use Status::*;
    macro_rules! named {
        ($($name:ident => $status:ident,)*) => {
            match code {
                $($name => ($status, stringify!($name)),)*
                _ => (Device, "an error"),
            }
        };
    }
    let (status, name) = named! {
        CL_MEM_OBJECT_ALLOCATION_FAILURE => OutOfMemory,
        CL_OUT_OF_HOST_MEMORY => OutOfMemory,
        CL_INVALID_BUFFER_SIZE => OutOfMemory,
        CL_INVALID_ARG_SIZE => InvalidArgument,
        CL_INVALID_ARG_VALUE => InvalidArgument,
        CL_INVALID_KERNEL_ARGS => InvalidArgument,
        CL_INVALID_WORK_GROUP_SIZE => InvalidArgument,
        CL_INVALID_WORK_ITEM_SIZE => InvalidArgument,
        CL_INVALID_GLOBAL_WORK_SIZE => InvalidArgument,
        CL_BUILD_PROGRAM_FAILURE => Build,
        CL_INVALID_BUILD_OPTIONS => Build,
        CL_COMPILER_NOT_AVAILABLE => Unavailable,
        CL_MISALIGNED_SUB_BUFFER_OFFSET => Unsupported,
        CL_OUT_OF_RESOURCES => Device,
        CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST => Device,
        CL_DEVICE_NOT_AVAILABLE => Device,
        CL_INVALID_VALUE => Device,
        CL_INVALID_CONTEXT => Device,
        CL_INVALID_COMMAND_QUEUE => Device,
        CL_INVALID_MEM_OBJECT => Device,
        CL_INVALID_OPERATION => Device,
    };
    let error = Error::new(status, format_args!("{function} failed with {name} ({code})"));
    if code == CL_MEM_OBJECT_ALLOCATION_FAILURE { error.refusing(0) } else { error }
}

static NEEDS_TURNS: AtomicBool = AtomicBool::new(false);

/// From now on one thread at a time calls OpenCL. For Oclgrind, which is not thread-safe.
pub fn take_turns() {
    NEEDS_TURNS.store(true, Relaxed);
}

pub fn needs_turns() -> bool {
    NEEDS_TURNS.load(Relaxed)
}

/// Every call on a context, or on what it holds, is made through here.
#[inline]
pub fn in_turn<R>(call: impl FnOnce() -> R) -> R {
    static TURN: parking_lot::ReentrantMutex<()> = parking_lot::ReentrantMutex::new(());
    call_driver(|| {
        let _turn = needs_turns().then(|| TURN.lock());
        call()
    })
}

/// Calls a function that returns its code.
macro_rules! cl {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $crate::framework::opencl::api::check(
            $crate::framework::opencl::api::in_turn(|| ($api.$name)($($argument),*)),
            stringify!($name),
        )
    };
}

/// Calls a function that returns a pointer, and takes the place for its code last.
macro_rules! cl_make {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        let mut code = 0;
        let made = $crate::framework::opencl::api::in_turn(|| ($api.$name)($($argument,)* &mut code));
        $crate::framework::opencl::api::check(code, stringify!($name)).map(|()| made)
    }};
}

/// Calls a `clGet*Info` function for a `$kind`: `info_value`, `info_list` or `info_text`.
macro_rules! cl_info {
    ($kind:ident, $api:expr, $name:ident($($argument:expr),*)) => {
        $crate::framework::opencl::api::$kind(|size, value, needed| {
            $crate::framework::opencl::api::cl!($api, $name($($argument,)* size, value, needed))
        })
    };
}
pub(super) use {cl, cl_info, cl_make};

pub fn info_value<T: Default>(query: impl Fn(usize, *mut c_void, *mut usize) -> Result) -> Result<T> {
    let mut value = T::default();
    query(size_of::<T>(), (&raw mut value).cast(), std::ptr::null_mut()).map(|()| value)
}

pub fn info_list<T: Default + Clone>(
    query: impl Fn(usize, *mut c_void, *mut usize) -> Result,
) -> Result<Vec<T>> {
    let mut size = 0;
    query(0, std::ptr::null_mut(), &mut size)?;
    let mut items = vec![T::default(); size.div_ceil(size_of::<T>())];
    if size > 0 {
        query(size, items.as_mut_ptr().cast(), std::ptr::null_mut())?;
    }
    Ok(items)
}

pub fn info_text(query: impl Fn(usize, *mut c_void, *mut usize) -> Result) -> Result<String> {
    info_list(query).map(|bytes| text(&bytes))
}

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// From now on objects are left to the operating system: their driver's statics may be gone.
pub extern "C" fn note_exit() {
    IS_EXITING.store(true, Relaxed);
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(Relaxed)
}

/// One reference to an OpenCL object.
pub struct Object {
    raw: usize,
    release: unsafe extern "C" fn(*mut c_void) -> cl_int,
}

impl Object {
    /// # Safety
    /// The caller gives up one reference to `raw`, which `release` ends.
    pub unsafe fn new(raw: *mut c_void, release: unsafe extern "C" fn(*mut c_void) -> cl_int) -> Self {
        Self { raw: raw as usize, release }
    }

    #[inline]
    pub fn raw(&self) -> *mut c_void {
        self.raw as *mut c_void
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if !is_exiting() {
            // SAFETY: ends our own reference; the driver keeps the object while commands use it.
            in_turn(|| unsafe { (self.release)(self.raw()) });
        }
    }
}
