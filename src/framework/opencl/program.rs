//! OpenCL programs and their kernels.

use super::api::{self, Object, check, cl, cl_info, cl_make};
use super::context::Shared;
use super::queue::ClQueue;
use super::side_effects::preserving_handlers;
use crate::error::{Result, Status};
use crate::framework::program::clean_source;
use crate::framework::{
    Arg, DeclaredType, Element, Function, Grid, Limits, Parameter, ParameterKind, Program, Queue, Signature,
    concrete,
};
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

/// The element and the size of a built-in scalar or vector type.
fn built_in_type(name: &str) -> Option<(Element, usize)> {
    let scalar = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let (element, size) = match scalar {
        "char" | "uchar" => (Element::Opaque, 1),
        "short" => (Element::SignedShort, 2),
        "ushort" => (Element::Short, 2),
        "int" | "uint" => (Element::Int, 4),
        "long" | "ulong" => (Element::Long, 8),
        "half" => (Element::Half, 2),
        "float" => (Element::Float, 4),
        "double" => (Element::Double, 8),
        _ => return None,
    };
    let lanes = match &name[scalar.len()..] {
        "" => 1,
        "2" => 2,
        "3" | "4" => 4,
        "8" => 8,
        "16" => 16,
        _ => return None,
    };
    Some((element, size * lanes))
}

/// `name` is the driver's, which has no qualifiers and leaves typedefs as they are.
fn parameter_of(space: cl_kernel_arg_address_qualifier, name: String) -> Parameter {
    let pointee = name.strip_suffix('*').map(str::trim_end);
    let (is_pointer, built_in) = (pointee.is_some(), built_in_type(pointee.unwrap_or(&name)));
    let kind = match space {
        CL_KERNEL_ARG_ADDRESS_LOCAL => ParameterKind::Local,
        CL_KERNEL_ARG_ADDRESS_PRIVATE if name == "sampler_t" => ParameterKind::Other("a sampler"),
        CL_KERNEL_ARG_ADDRESS_PRIVATE => ParameterKind::Value(built_in.map(|(_, size)| size)),
        _ if name.starts_with("image") && name.ends_with("_t") => ParameterKind::Other("an image"),
        _ => ParameterKind::Memory,
    };
    Parameter { kind, declared: built_in.map(|(element, _)| DeclaredType { name, element, is_pointer }) }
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
        Ok(parameter_of(space, name))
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
                // Not the kernel's own limit, which NVIDIA gives as 256 though it runs larger groups.
                group_items: cl_info!(
                    info_value,
                    api,
                    clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_GROUP_SIZE)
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
        // SAFETY: kernel and device are alive, and the value is a size.
        let promised_group_items = unsafe {
            cl_info!(
                info_value,
                api,
                clGetKernelWorkGroupInfo(raw, self.shared.id(), CL_KERNEL_WORK_GROUP_SIZE)
            )
        }?;
        Ok(Arc::new(ClFunction {
            signature: self.signature(&kernel)?,
            promised_group_items,
            kernel: Mutex::new(kernel),
            program: self,
        }))
    }
}

struct ClFunction {
    /// Arguments are state of the kernel object, from setting them until it is queued.
    kernel: Mutex<Object>,
    signature: Signature,
    /// The driver runs groups of this many items for sure, and judges larger ones at the launch.
    promised_group_items: usize,
    program: Arc<ClProgram>,
}

/// A driver refuses a group that needs too many registers with a code that does not say so.
fn check_launch(code: cl_int, group: Option<[usize; 3]>, promised_items: usize) -> Result {
    let Err(why) = check(code, "clEnqueueNDRangeKernel") else { return Ok(()) };
    match (code, group) {
        (CL_INVALID_WORK_GROUP_SIZE | CL_OUT_OF_RESOURCES, Some(group))
            if group.iter().product::<usize>() > promised_items =>
        {
            Err(error!(
                InvalidArgument,
                "local size {group:?} is too large for this kernel, which is sure to run \
                 groups of {promised_items} items: {why}"
            ))
        }
        _ => Err(why),
    }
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
        let code = api::in_turn(|| unsafe {
            (api.clEnqueueNDRangeKernel)(
                queue.handle(),
                kernel.raw(),
                rank,
                null(),
                global,
                local,
                0,
                null(),
                null_mut(),
            )
        });
        check_launch(code, grid.local, self.promised_group_items)?;
        drop(kernel);
        queue.submit();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blames_the_group_only_if_it_is_larger_than_promised() {
        let status = |code, group| check_launch(code, group, 256).map_err(|why| why.status());
        assert_eq!(status(CL_SUCCESS, Some([32, 32, 1])), Ok(()));
        assert_eq!(status(CL_OUT_OF_RESOURCES, Some([32, 32, 1])), Err(Status::InvalidArgument));
        assert_eq!(status(CL_OUT_OF_RESOURCES, Some([16, 16, 1])), Err(Status::Device));
        assert_eq!(status(CL_OUT_OF_RESOURCES, None), Err(Status::Device));
        assert_eq!(status(CL_OUT_OF_HOST_MEMORY, Some([32, 32, 1])), Err(Status::OutOfMemory));
    }
}
