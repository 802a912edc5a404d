//! Opening another driver's device memory, by `cl_khr_external_memory_opaque_fd`.

use super::System;
use super::api::{Object, Required, check, cl_make};
use super::context::Shared;
use crate::error::Result;
use crate::framework::{Buffer, Device, Place};
use opencl_sys::cl_function_types::clCreateBufferWithProperties_t;
use opencl_sys::*;
use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::ptr::{null, null_mut};

type Handover = unsafe extern "C" fn(
    cl_command_queue,
    cl_uint,
    *const cl_mem,
    cl_uint,
    *const cl_event,
    *mut cl_event,
) -> cl_int;

#[allow(non_snake_case)]
pub struct Importer {
    clCreateBufferWithProperties: <clCreateBufferWithProperties_t as Required>::Function,
    acquire: Handover,
    release: Handover,
}

impl Importer {
    pub(super) fn load(system: &System, device: &Device) -> Option<Self> {
        let platform = system.platforms[device.platform as usize] as cl_platform_id;
        // SAFETY: the signatures are those of OpenCL 3.0 and of the extension; null becomes None.
        unsafe {
            let extension = |name: &CStr| {
                let address = (system.api.clGetExtensionFunctionAddressForPlatform)(platform, name.as_ptr());
                std::mem::transmute::<*mut c_void, Option<Handover>>(address)
            };
            Some(Self {
                clCreateBufferWithProperties: system.library.function("clCreateBufferWithProperties").ok()?,
                acquire: extension(c"clEnqueueAcquireExternalMemObjectsKHR")?,
                release: extension(c"clEnqueueReleaseExternalMemObjectsKHR")?,
            })
        }
    }

    pub fn import(&self, shared: &Shared, exported: OwnedFd, size: usize) -> Result<Buffer> {
        let properties: [cl_mem_properties; 6] = [
            CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR.into(),
            exported.as_raw_fd() as u64,
            CL_MEM_DEVICE_HANDLE_LIST_KHR,
            shared.device.raw as u64,
            CL_MEM_DEVICE_HANDLE_LIST_END_KHR,
            0,
        ];
        // SAFETY: the properties are terminated, and the new reference is ours.
        let buffer = unsafe {
            let (context, properties) = (shared.context.raw(), properties.as_ptr());
            let raw = cl_make!(
                self,
                clCreateBufferWithProperties(context, properties, CL_MEM_READ_WRITE, size, null_mut())
            )?;
            Object::new(raw, shared.api.clReleaseMemObject)
        };
        // A successful import hands the descriptor to the driver.
        let _ = exported.into_raw_fd();
        Ok(Buffer { place: Place::device(buffer.raw() as usize), _owner: Box::new(buffer) })
    }

    /// # Safety
    /// The queue is alive, and `buffer` came from `import` in its context.
    pub unsafe fn hold(&self, queue: cl_command_queue, buffer: cl_mem, hold: bool) -> Result {
        let (function, name) = match hold {
            true => (self.acquire, "clEnqueueAcquireExternalMemObjectsKHR"),
            false => (self.release, "clEnqueueReleaseExternalMemObjectsKHR"),
        };
        // SAFETY: the caller vouches for both.
        check(unsafe { function(queue, 1, &buffer, 0, null(), null_mut()) }, name)
    }
}
