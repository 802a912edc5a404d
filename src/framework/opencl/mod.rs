//! OpenCL, through the system's ICD loader. Each device has a context of its own.

mod api;
mod context;
mod flush;
mod import;
mod program;
mod queue;
mod rectangle;
mod side_effects;

use super::catalog::Driver;
use super::{Context, Device, DeviceType, Framework, Traits};
use crate::error::Result;
use crate::sys::library::{Library, Loaded};
use crate::sys::machine;
use api::{Api, cl_info, cl_make};
use once_cell::sync::OnceCell;
use opencl_sys::*;
use side_effects::{preserving_driver_list, preserving_handlers};
use std::ptr::null_mut;
use std::sync::Arc;

pub struct OpenCl;

struct System {
    library: Library,
    api: Api,
    platforms: Vec<usize>,
    devices: Vec<Device>,
    contexts: Vec<OnceCell<usize>>,
}

fn system() -> Result<&'static System> {
    static SYSTEM: Loaded<System> = Loaded::new("OpenCL");
    SYSTEM.get(|| preserving_handlers(|| preserving_driver_list(load)))
}

fn load() -> Result<System> {
    let library = api::open_library()?;
    let api = Api::load(&library)?;
    // SAFETY: `ids` gives the list the capacity that it states.
    let platforms = ids(|capacity, list, count| unsafe { (api.clGetPlatformIDs)(capacity, list, count) });
    ensure!(!platforms.is_empty(), Unavailable, "the loader lists no platform");
    let mut devices = Vec::new();
    for (number, platform) in (0..).zip(&platforms) {
        // SAFETY: likewise, and the loader listed the platform.
        let list = |capacity, list, count| unsafe {
            (api.clGetDeviceIDs)(*platform as _, CL_DEVICE_TYPE_ALL, capacity, list, count)
        };
        for (ordinal, raw) in (0..).zip(ids(list)) {
            // One broken driver must not hide the devices of the others.
            devices.extend(describe(&api, (number, *platform), (ordinal, raw), devices.len()).ok());
        }
    }
    ensure!(!devices.is_empty(), Unavailable, "none of the {} platforms has a device", platforms.len());
    if devices.iter().any(|device| device.platform_name == "Oclgrind") {
        api::take_turns();
    }
    crate::sys::process::at_exit(api::note_exit);
    Ok(System { library, api, platforms, contexts: vec![OnceCell::new(); devices.len()], devices })
}

/// The drivers report an empty list as an error.
fn ids(list: impl Fn(cl_uint, *mut *mut std::ffi::c_void, *mut cl_uint) -> cl_int) -> Vec<usize> {
    let mut count = 0;
    if list(0, null_mut(), &mut count) != CL_SUCCESS || count == 0 {
        return Vec::new();
    }
    let mut ids = vec![0usize; count as usize];
    if list(count, ids.as_mut_ptr().cast(), null_mut()) == CL_SUCCESS { ids } else { Vec::new() }
}

fn describe(
    api: &Api,
    (number, platform): (u32, usize),
    (ordinal, raw): (u32, usize),
    index: usize,
) -> Result<Device> {
    let device = raw as cl_device_id;
    // SAFETY: the driver listed both ids, and each value has the type that the specification gives it.
    unsafe {
        let bytes = |name| {
            cl_info!(info_value, api, clGetDeviceInfo(device, name)).map(|bytes: cl_ulong| bytes as usize)
        };
        let number_of =
            |name| -> Result<cl_uint> { cl_info!(info_value, api, clGetDeviceInfo(device, name)) };
        let type_bits: cl_device_type = cl_info!(info_value, api, clGetDeviceInfo(device, CL_DEVICE_TYPE))?;
        // A simulator claims every type, and should not be picked as a GPU.
        let kinds = [
            (CL_DEVICE_TYPE_CPU, DeviceType::Cpu),
            (CL_DEVICE_TYPE_GPU, DeviceType::Gpu),
            (CL_DEVICE_TYPE_ACCELERATOR, DeviceType::Accelerator),
        ];
        let extensions = cl_info!(info_text, api, clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS))?;
        let has = |extension| extensions.split(' ').any(|name| name == extension);
        let can_import = has("cl_khr_device_uuid") && has("cl_khr_external_memory_opaque_fd");
        let shares_host_memory =
            number_of(CL_DEVICE_HOST_UNIFIED_MEMORY).is_ok_and(|unified| unified != CL_FALSE);
        // Drivers report the machine's memory, even in a container that may use less.
        let most_bytes = if shares_host_memory { machine::memory_bytes() } else { usize::MAX };
        Ok(Device {
            framework: Framework::OpenCl,
            index,
            kind: kinds.iter().find(|(bit, _)| type_bits & bit != 0).map_or(DeviceType::Other, |kind| kind.1),
            platform: number,
            ordinal,
            compute_units: number_of(CL_DEVICE_MAX_COMPUTE_UNITS)?.into(),
            memory_bytes: bytes(CL_DEVICE_GLOBAL_MEM_SIZE)?.min(most_bytes),
            max_alloc_bytes: bytes(CL_DEVICE_MAX_MEM_ALLOC_SIZE)?.min(most_bytes),
            raw,
            name: cl_info!(info_text, api, clGetDeviceInfo(device, CL_DEVICE_NAME))?,
            platform_name: cl_info!(info_text, api, clGetPlatformInfo(platform as _, CL_PLATFORM_NAME))?,
            uuid: can_import
                .then(|| cl_info!(info_value, api, clGetDeviceInfo(device, CL_DEVICE_UUID_KHR)).ok())
                .flatten(),
            traits: Traits {
                is_divisible: false,
                worthwhile_copy: 512 << 10,
                inlines_small_uploads: false,
                has_copy_kernels: false,
                exports_buffers: false,
                pins_in_place: false,
                shares_host_memory,
            },
        })
    }
}

impl Driver for OpenCl {
    fn devices(&self) -> Result<&'static [Device]> {
        Ok(&system()?.devices)
    }

    fn start(&self, device: &Device) -> Result<usize> {
        let system = system()?;
        let properties = [
            CL_CONTEXT_PLATFORM as cl_context_properties,
            system.platforms[device.platform as usize] as _,
            0,
        ];
        let id = device.raw as cl_device_id;
        // SAFETY: the properties are terminated, and name the device's own platform.
        let create = || unsafe {
            cl_make!(system.api, clCreateContext(properties.as_ptr(), 1, &id, None, null_mut()))
        };
        system.contexts[device.index]
            .get_or_try_init(|| preserving_handlers(create).map(|raw| raw as usize))
            .copied()
    }

    unsafe fn devices_of(&self, context: usize) -> Result<Vec<&'static Device>> {
        let system = system()?;
        // SAFETY: the caller vouches for the context; the value is a list of ids.
        let ids: Vec<usize> =
            unsafe { cl_info!(info_list, system.api, clGetContextInfo(context as _, CL_CONTEXT_DEVICES)) }?;
        Ok(ids.iter().filter_map(|id| system.devices.iter().find(|device| device.raw == *id)).collect())
    }

    unsafe fn open(&self, device: &'static Device, context: usize) -> Result<Arc<dyn Context>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(unsafe { context::ClContext::new(system()?, device, context) }?))
    }
}
