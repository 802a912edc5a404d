//! CUDA, through the driver API. Every call leaves the thread's current context and capture mode as
//! they were, and harms no graph capture.

mod api;
mod barrier;
mod context;
mod copy_kernels;
mod cpp_types;
mod event;
mod export;
mod graph;
mod image;
mod nvrtc;
mod program;
mod ptx;
mod queue;
mod releaser;

use super::catalog::Driver;
use super::{Buffer, Context, Device, DeviceType, Framework, Owner, Traits, on_drop};
use crate::error::Result;
use crate::sys::foreign::{call_compiler, call_driver};
use crate::sys::library::{Loaded, text};
use api::{Api, cu};
use context::{CudaContext, Handle};
use cuda_driver_sys::{CUcontext, CUdevice, CUdevice_attribute::*, CUuuid};
use parking_lot::Mutex;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub struct Cuda;

struct System {
    api: Api,
    devices: Vec<Device>,
    /// By device: the context, once the library has retained it.
    primary_contexts: Vec<Mutex<Option<usize>>>,
}

fn system() -> Result<&'static System> {
    static SYSTEM: Loaded<System> = Loaded::new("CUDA");
    SYSTEM.get(|| {
        let (api, mut count) = (Api::load()?, 0);
        // SAFETY: the driver writes one integer.
        unsafe { cu!(api, cuInit(0)).and_then(|()| cu!(api, cuDeviceGetCount(&mut count))) }?;
        ensure!(count > 0, Unavailable, "the driver lists no device");
        let devices: Vec<_> = (0..count).map(|ordinal| describe(&api, ordinal)).collect::<Result<_>>()?;
        Ok(System { api, primary_contexts: devices.iter().map(|_| Mutex::default()).collect(), devices })
    })
}

fn describe(api: &Api, ordinal: i32) -> Result<Device> {
    let (mut raw, mut memory_bytes, mut name, mut uuid) = (0, 0, [0u8; 256], CUuuid { bytes: [0; 16] });
    // SAFETY: each call writes no more than the variable that it is given.
    unsafe {
        cu!(api, cuDeviceGet(&mut raw, ordinal))?;
        cu!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, raw))?;
        cu!(api, cuDeviceTotalMem_v2(&mut memory_bytes, raw))?;
        cu!(api, cuDeviceGetUuid(&mut uuid, raw))?;
    }
    Ok(Device {
        framework: Framework::Cuda,
        index: ordinal as usize,
        kind: DeviceType::Gpu,
        platform: 0,
        ordinal: ordinal as u32,
        compute_units: api.attribute(raw, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u64,
        memory_bytes,
        // Contexts take some of the memory for themselves.
        max_alloc_bytes: memory_bytes - (memory_bytes / 8).min(2 << 30),
        raw: raw as usize,
        name: text(&name),
        platform_name: "NVIDIA CUDA".into(),
        uuid: Some(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])),
        traits: Traits {
            is_divisible: true,
            shares_host_memory: false,
            worthwhile_copy: 256 << 10,
            inlines_small_uploads: true,
            has_copy_kernels: true,
            exports_buffers: true,
            pins_in_place: true,
        },
    })
}

impl Cuda {
    fn primary(&self, device: &'static Device) -> Result<Handle> {
        // SAFETY: the primary context stays retained for the life of the process.
        Ok(unsafe { Handle::new(&system()?.api, device, self.start(device)?) })
    }
}

impl Driver for Cuda {
    fn devices(&self) -> Result<&'static [Device]> {
        Ok(&system()?.devices)
    }

    fn start(&self, device: &Device) -> Result<usize> {
        let System { api, primary_contexts, .. } = system()?;
        let (_relaxed, raw) = (api.relax()?, device.raw as CUdevice);
        let mut retained = primary_contexts[device.index].lock();
        if let Some(context) = *retained {
            let (mut flags, mut is_active) = (0, 0);
            // SAFETY: the driver listed the device, and writes two integers.
            unsafe { cu!(api, cuDevicePrimaryCtxGetState(raw, &mut flags, &mut is_active)) }?;
            if is_active != 0 {
                return Ok(context);
            }
            // It has been reset. The old retain still counts, but only a new one starts it again.
            *retained = None;
            if let Some(resets) = &api.resets {
                // SAFETY: the driver allows a release after a reset.
                unsafe { call_driver(|| (resets.cuDevicePrimaryCtxRelease_v2)(raw)) };
            }
        }
        let mut context = std::ptr::null_mut();
        // SAFETY: the driver listed the device, and writes one handle.
        call_compiler(|| unsafe { cu!(api, cuDevicePrimaryCtxRetain(&mut context, raw)) })?;
        Ok(*retained.insert(context as usize))
    }

    unsafe fn devices_of(&self, context: usize) -> Result<Vec<&'static Device>> {
        let (system, mut raw) = (system()?, 0);
        // SAFETY: the caller vouches for the context, and the driver writes one integer.
        unsafe {
            let _current = system.api.enter(context as CUcontext)?;
            cu!(system.api, cuCtxGetDevice(&mut raw))?;
        }
        Ok(system.devices.iter().filter(|device| device.raw == raw as usize).collect())
    }

    unsafe fn open(&self, device: &'static Device, context: usize) -> Result<Arc<dyn Context>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(CudaContext::open(unsafe { Handle::new(&system()?.api, device, context) })?))
    }

    fn pin(&self, device: &'static Device, host: Arc<Buffer>, size: usize) -> Result<Owner> {
        let handle = self.primary(device)?;
        // SAFETY: the pair drops the registration before the memory.
        let pinned = (unsafe { handle.pin(host.place.address(), size) }?, host);
        Ok(on_drop(move || releaser::releaser().release_later(handle.key(), Box::new(pinned), size)))
    }

    fn export_buffer(&self, device: &'static Device, size: usize) -> Result<(Buffer, OwnedFd)> {
        export::export_buffer(self.primary(device)?, size)
    }
}
