//! Backends.

use super::arguments::{Out, check_reserved, list, reference, write_list};
use super::constants::*;
use super::guard;
use super::handles::*;
use crate::backend::{Backend, Selection, report};
use crate::error::Result;
use crate::tensor::MemoryNode;
use std::ffi::{c_char, c_void};

/// A backend holds the matching devices of one platform: the first with a matching GPU, else the
/// first with any match. `devices` with `device_type` or `platforms` is `CO_ERR_CONFLICTING_CONFIG`.
#[repr(C)]
pub struct co_backend_config {
    /// `CO_AUTO`: that of `devices`, else $COASTER_FRAMEWORK, else CUDA, an OpenCL GPU, native.
    pub framework: co_framework,
    pub device_type: co_device_type,
    /// The indices of the OpenCL platforms to choose from, in order of preference.
    pub platforms: *const u32,
    pub platform_count: usize,
    /// Exactly these devices, which are of one platform.
    pub devices: *const co_device,
    pub device_count: usize,
    /// The most device memory to reserve on each device, in bytes; 0 for what the device has.
    pub memory_limit: u64,
    pub reserved: [u64; 8],
}

/// For a backend's first device.
#[repr(C)]
pub struct co_stats {
    /// Allocations, pinned ones and tensors' copies included; not views or adopted memory.
    pub live_count: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    /// What the pool holds from the driver, in use or idle.
    pub reserved_bytes: u64,
    pub driver_allocations: u64,
    /// Bytes copied in from elsewhere: the caller, a file or another backend.
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The part of `bytes_out` that eviction wrote back.
    pub evicted_bytes: u64,
    pub reserved: [u64; 8],
}

impl co_backend {
    pub(super) fn register(backend: Backend) -> Result<Self> {
        BACKENDS.insert(backend).map(|handle| Self { id: handle.0 })
    }
}

fn configured(config: &co_backend_config) -> Result<Backend> {
    check_reserved(&config.reserved, "config")?;
    let selection = Selection {
        framework: FRAMEWORKS.decode(config.framework)?,
        kind: DEVICE_TYPES.decode(config.device_type)?,
        platforms: list(config.platforms, config.platform_count, "config.platforms")?,
        devices: list(config.devices, config.device_count, "config.devices")?
            .iter()
            .map(|device| device.get())
            .collect::<Result<_>>()?,
    };
    Backend::new(&selection, usize::try_from(config.memory_limit).ok().filter(|limit| *limit > 0))
}

/// Makes a backend; a null `config` means the defaults. Each device starts on first use, CUDA's in
/// its primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_new(config: *const co_backend_config, out: *mut co_backend) -> co_status {
    guard(|| {
        let out = Out::new(out, "out")?;
        let backend = if config.is_null() {
            Backend::new(&Selection::default(), None)
        } else {
            configured(reference(config, "config")?)
        };
        out.set(co_backend::register(backend?)?)
    })
}

/// What was made from the backend stays valid. Freeing the last of it all waits for its work.
#[unsafe(no_mangle)]
pub extern "C" fn co_backend_free(backend: co_backend) -> co_status {
    guard(|| free(backend.id, |handle| BACKENDS.remove(handle).map(drop)))
}

/// Lists the backend's devices, as `co_devices` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_devices(
    backend: co_backend,
    out: *mut co_device,
    capacity: usize,
    count: *mut usize,
) -> co_status {
    guard(|| {
        let backend = backend.get()?;
        write_list(out, capacity, count, || Ok(backend.devices().map(co_device::of).collect()))
    })
}

/// Work goes to a backend's first device. This gives a backend for another of its devices, which
/// shares that device's pool and limit with the original.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_select(
    backend: co_backend,
    index: usize,
    out: *mut co_backend,
) -> co_status {
    guard(|| {
        let (backend, out) = (backend.get()?, Out::new(out, "out")?);
        out.set(co_backend::register(backend.select(index)?)?)
    })
}

/// Waits for the backend's streams, prefetches and evictions, on all of its devices.
#[unsafe(no_mangle)]
pub extern "C" fn co_backend_synchronize(backend: co_backend) -> co_status {
    guard(|| backend.get()?.for_each_node(MemoryNode::synchronize))
}

/// Returns idle memory to the driver, after waiting for work that still uses freed memory.
#[unsafe(no_mangle)]
pub extern "C" fn co_backend_trim(backend: co_backend) -> co_status {
    guard(|| backend.get()?.for_each_node(MemoryNode::trim))
}

/// Has `release` called when a device of the backend, or its `memory_limit`, is full: once for a request,
/// before the library evicts or fails, so that another allocator can release its cache. It runs on the
/// requesting thread with no lock held, may call the library, and must not throw or jump out. `needed`
/// is the size of the request, or a guess where the driver does not say. Scattered small blocks may not
/// make room for a large one, so release all that you can.
///
/// Null removes it, as does freeing the backend. Both wait for calls of it on other threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_on_shortage(
    backend: co_backend,
    release: Option<unsafe extern "C" fn(needed: usize, user: *mut c_void)>,
    user: *mut c_void,
) -> co_status {
    let user = user as usize;
    // SAFETY: the caller vouches for the function and its argument, on any thread.
    let call = release.map(|release| move |needed| unsafe { release(needed, user as *mut c_void) });
    guard(|| backend.get().map(|backend| backend.on_shortage(call)))
}

/// The statistics, exact at one moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_get_stats(backend: co_backend, out: *mut co_stats) -> co_status {
    guard(|| {
        let ((stats, evicted_bytes), out) = (backend.get()?.stats(), Out::new(out, "out")?);
        out.set(co_stats {
            live_count: stats.live_count,
            live_bytes: stats.live_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            reserved_bytes: stats.reserved_bytes,
            driver_allocations: stats.driver_allocations,
            bytes_in: stats.bytes_in,
            bytes_out: stats.bytes_out,
            evicted_bytes,
            reserved: [0; 8],
        })
    })
}

/// The statistics and every live allocation with its label, as JSON. Like `snprintf`, it writes at
/// most `capacity` bytes with the terminator, and `length` gets the whole length without it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_backend_report(
    backend: co_backend,
    out: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> co_status {
    guard(|| {
        let (backend, length) = (backend.get()?, Out::new(length, "length")?);
        ensure!(
            !out.is_null() || capacity == 0,
            InvalidArgument,
            "out is null, with a capacity of {capacity}"
        );
        let text = report(&backend);
        if let Some(room) = capacity.checked_sub(1) {
            let size = room.min(text.len());
            // SAFETY: the caller vouches for `capacity` bytes.
            unsafe {
                out.copy_from_nonoverlapping(text.as_ptr().cast(), size);
                out.add(size).write(0);
            }
        }
        length.set(text.len())
    })
}
