//! OpenCL programs and their kernels.

use super::api::{self, Object, check, cl, cl_info, cl_make};
use super::context::Shared;
use super::queue::ClQueue;
use super::side_effects::preserving_handlers;
use crate::error::{Result, Status};
use crate::framework::program::clean_source;
use crate::framework::{Arg, Function, Grid, Limits, Parameter, Program, Queue, Signature, concrete};
use opencl_sys::*;
use parking_lot::Mutex;
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::Arc;

struct ClProgram {
    program: Object,
    shared: Arc<Shared>,
}

pub fn build(shared: Arc<Shared>, code: &[u8], options: &str) -> Result<Arc<dyn Program>> {
    let (api, device, source) = (shared.api, shared.id(), clean_source(code)?);
    // Without the argument information, a value passed for a buffer would crash the driver.
    let options = options.replace(['\r', '\n', '\t'], " ");
    let options = CString::new(format!("-cl-kernel-arg-info {}", options.trim())).unwrap_or_default();
    // SAFETY: the strings are terminated, the device is the context's, and the new reference is ours.
    unsafe {
        let raw =
            cl_make!(api, clCreateProgramWithSource(shared.context.raw(), 1, &mut source.as_ptr(), null()))?;
        let program = Object::new(raw, api.clReleaseProgram);
        let built = preserving_handlers(|| {
            cl!(api, clBuildProgram(raw, 1, &device, options.as_ptr(), None, null_mut()))
        });
        // The compiler has just registered its own exit handlers, and ours must run before them.
        static AFTER_COMPILER: std::sync::Once = std::sync::Once::new();
        AFTER_COMPILER.call_once(|| crate::sys::process::at_exit(api::note_exit));
        match built {
            Ok(()) => Ok(Arc::new(ClProgram { program, shared })),
            Err(why) if why.status() == Status::Build => {
                let log = cl_info!(info_text, api, clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG));
                Err(error!(Build, "{why}:\n{}", log.unwrap_or_default()))
            }
            Err(why) => Err(why),
        }
    }
}

/// The size of a built-in scalar or vector type.
fn size_of_type(name: &str) -> Option<usize> {
    let scalar = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let size = match scalar {
        "char" | "uchar" => 1,
        "short" | "ushort" | "half" => 2,
        "int" | "uint" | "float" => 4,
        "long" | "ulong" | "double" => 8,
        _ => return None,
    };
    match &name[scalar.len()..] {
        "" => Some(size),
        lanes @ ("2" | "3" | "4" | "8" | "16") => {
            Some(size * lanes.parse::<usize>().ok()?.next_power_of_two())
        }
        _ => None,
    }
}

impl ClProgram {
    fn parameter(&self, kernel: &Object, index: cl_uint) -> Result<Parameter> {
        let (api, kernel) = (self.shared.api, kernel.raw());
        // SAFETY: the kernel is alive and has this argument; the values have these types.
        let (space, name): (cl_kernel_arg_address_qualifier, _) = unsafe {
            let space = cl_info!(
                info_value,
                api,
                clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER)
            )?;
            (space, cl_info!(info_text, api, clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_TYPE_NAME))?)
        };
        Ok(match space {
            CL_KERNEL_ARG_ADDRESS_LOCAL => Parameter::Local,
            CL_KERNEL_ARG_ADDRESS_PRIVATE if name == "sampler_t" => Parameter::Other("a sampler"),
            CL_KERNEL_ARG_ADDRESS_PRIVATE => Parameter::Value(size_of_type(&name)),
            _ if name.starts_with("image") && name.ends_with("_t") => Parameter::Other("an image"),
            _ => Parameter::Memory,
        })
    }

    fn signature(&self, kernel: &Object) -> Result<Signature> {
        let (api, device, raw) = (self.shared.api, self.shared.id(), kernel.raw());
        // SAFETY: kernel and device are alive, and each value has the type that the specification gives it.
        unsafe {
            let count: cl_uint = cl_info!(info_value, api, clGetKernelInfo(raw, CL_KERNEL_NUM_ARGS))?;
            let extents: Vec<usize> =
                cl_info!(info_list, api, clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES))?;
            let local_bytes: cl_ulong =
                cl_info!(info_value, api, clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE))?;
            let taken: cl_ulong =
                cl_info!(info_value, api, clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_LOCAL_MEM_SIZE))?;
            let required = cl_info!(
                info_value,
                api,
                clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE)
            )?;
            let limits = Limits {
                group_items: cl_info!(
                    info_value,
                    api,
                    clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_WORK_GROUP_SIZE)
                )?,
                group_extent: std::array::from_fn(|axis| extents.get(axis).copied().unwrap_or(1)),
                groups: [u32::MAX as usize; 3],
                local_bytes: local_bytes.saturating_sub(taken) as usize,
                required_group: Some(required).filter(|group: &[usize; 3]| group[0] != 0),
            };
            let parameters = (0..count).map(|index| self.parameter(kernel, index)).collect::<Result<_>>()?;
            Ok(Signature {
                parameters: Some(parameters),
                local_is_parameter: true,
                chooses_group: true,
                limits,
            })
        }
    }
}

impl Program for ClProgram {
    fn function(self: Arc<Self>, name: &CStr) -> Result<Arc<dyn Function>> {
        let (api, mut code) = (self.shared.api, 0);
        // SAFETY: the program is alive and built, and the name is terminated.
        let raw =
            api::in_turn(|| unsafe { (api.clCreateKernel)(self.program.raw(), name.as_ptr(), &mut code) });
        ensure!(code != CL_INVALID_KERNEL_NAME, InvalidArgument, "the program has no kernel named {name:?}");
        check(code, "clCreateKernel")?;
        // SAFETY: the new reference is ours.
        let kernel = unsafe { Object::new(raw, api.clReleaseKernel) };
        Ok(Arc::new(ClFunction {
            signature: self.signature(&kernel)?,
            kernel: Mutex::new(kernel),
            program: self,
        }))
    }
}

struct ClFunction {
    /// Arguments are state of the kernel object, from setting them until it is queued.
    kernel: Mutex<Object>,
    signature: Signature,
    program: Arc<ClProgram>,
}

impl Function for ClFunction {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    unsafe fn launch(&self, queue: &dyn Queue, grid: &Grid, args: &[Arg]) -> Result {
        let (api, queue, kernel) = (self.program.shared.api, concrete::<ClQueue>(queue), self.kernel.lock());
        for (index, arg) in (0..).zip(args) {
            let (size, value) = match arg {
                Arg::Memory(buffer) => (size_of::<cl_mem>(), (&raw const *buffer).cast()),
                Arg::Value(bytes) => (bytes.len(), bytes.as_ptr().cast()),
                Arg::Local(size) => (*size, null()),
            };
            // SAFETY: the caller checked each argument's kind, and the driver copies the value.
            unsafe { cl!(api, clSetKernelArg(kernel.raw(), index, size, value)) }
                .map_err(|why| why.during(format_args!("argument {index}, of {size} bytes")))?;
        }
        let (rank, global) = (grid.rank as cl_uint, grid.global.as_ptr());
        let local = grid.local.as_ref().map_or(null(), |local| local.as_ptr());
        // SAFETY: the caller vouches for the kernel and its memory.
        unsafe {
            cl!(
                api,
                clEnqueueNDRangeKernel(
                    queue.handle(),
                    kernel.raw(),
                    rank,
                    null(),
                    global,
                    local,
                    0,
                    null(),
                    null_mut()
                )
            )
        }?;
        drop(kernel);
        queue.submit();
        Ok(())
    }
}
