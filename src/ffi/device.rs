//! Devices.

use super::arguments::{Out, write_list};
use super::constants::*;
use super::guard;
use super::handles::co_device;
use crate::backend::list_devices;
use crate::error::{Result, Status};
use crate::framework::{Device, Framework};
use crate::registry::{Handle, Kind};
use std::ffi::{c_char, c_void};

#[repr(C)]
pub struct co_device_info {
    pub framework: co_framework,
    pub r#type: co_device_type,
    /// The index of the OpenCL platform, else 0.
    pub platform: u32,
    /// CUDA's ordinal, or the index in the platform.
    pub ordinal: u32,
    pub compute_units: u64,
    pub memory_bytes: u64,
    pub max_alloc_bytes: u64,
    /// The `cl_device_id`, else null.
    pub raw: *mut c_void,
    pub name: [c_char; 256],
    pub platform_name: [c_char; 256],
    pub reserved: [u64; 16],
}

impl co_device {
    /// Devices are never freed, so the handle is just the framework and the place in its list.
    pub(super) fn of(device: &Device) -> Self {
        Self { id: Handle::new(Kind::Device as u8, 0, device.framework as u32 + 1, device.index as u32).0 }
    }

    pub(super) fn get(self) -> Result<&'static Device> {
        let handle = Handle(self.id);
        let invalid = || handle.invalid(Kind::Device as u8);
        let framework = Framework::ALL.get((handle.generation() as usize).wrapping_sub(1));
        let framework = framework.filter(|_| handle.kind() == Kind::Device as u8).ok_or_else(invalid)?;
        let devices = framework
            .devices()
            .map_err(|error| if error.status() == Status::Forked { error } else { invalid() })?;
        devices
            .get(handle.index() as usize)
            .filter(|device| Self::of(device).id == self.id)
            .ok_or_else(invalid)
    }
}

fn c_name(text: &str) -> [c_char; 256] {
    let end = (0..256.min(text.len() + 1)).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
    std::array::from_fn(|index| if index < end { text.as_bytes()[index] as c_char } else { 0 })
}

/// Lists a framework's devices, or with `CO_AUTO` those of all that are available. A framework with
/// no driver or no device is `CO_ERR_UNAVAILABLE`, and the message says why.
///
/// Lists write up to `capacity` items, and always report the whole `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_devices(
    framework: co_framework,
    out: *mut co_device,
    capacity: usize,
    count: *mut usize,
) -> co_status {
    guard(|| {
        write_list(out, capacity, count, || {
            Ok(list_devices(FRAMEWORKS.decode(framework)?)?.into_iter().map(co_device::of).collect())
        })
    })
}

/// Describes a device without starting it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_device_get_info(device: co_device, out: *mut co_device_info) -> co_status {
    guard(|| {
        let (device, out) = (device.get()?, Out::new(out, "out")?);
        out.set(co_device_info {
            framework: FRAMEWORKS.encode(Some(device.framework)),
            r#type: DEVICE_TYPES.encode(Some(device.kind)),
            platform: device.platform,
            ordinal: device.ordinal,
            compute_units: device.compute_units,
            memory_bytes: device.memory_bytes as u64,
            max_alloc_bytes: device.max_alloc_bytes as u64,
            raw: if device.framework == Framework::OpenCl { device.raw as _ } else { std::ptr::null_mut() },
            name: c_name(&device.name),
            platform_name: c_name(&device.platform_name),
            reserved: [0; 16],
        })
    })
}
