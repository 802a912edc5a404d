//! The CPU: memory from the kernel, and queues that are threads.

pub mod bytes;
mod function;
mod queue;

pub use function::{NativeFn, from_function};

use super::catalog::Driver;
use super::{Buffer, Context, Device, DeviceType, Framework, Language, Owner, Pace, Place, Program, Queue};
use super::{Space, Traits};
use crate::error::Result;
use crate::sys::pages::Pages;
use crate::sys::{machine, placement};
use once_cell::race::OnceBox;
use std::sync::Arc;

pub struct Native;

pub fn device() -> &'static Device {
    static DEVICE: OnceBox<Device> = OnceBox::new();
    DEVICE.get_or_init(|| {
        let memory_bytes = machine::memory_bytes();
        Box::new(Device {
            framework: Framework::Native,
            index: 0,
            kind: DeviceType::Cpu,
            platform: 0,
            ordinal: 0,
            compute_units: placement::threads() as u64,
            memory_bytes,
            max_alloc_bytes: memory_bytes,
            raw: 0,
            name: machine::processor_name().unwrap_or_else(|| "CPU".into()),
            platform_name: "Native".into(),
            uuid: None,
            traits: Traits {
                is_divisible: true,
                shares_host_memory: true,
                worthwhile_copy: 1,
                inlines_small_uploads: true,
                has_copy_kernels: false,
                exports_buffers: false,
                pins_in_place: false,
            },
        })
    })
}

impl Driver for Native {
    fn devices(&self) -> Result<&'static [Device]> {
        Ok(std::slice::from_ref(device()))
    }

    fn start(&self, _device: &Device) -> Result<usize> {
        Ok(0)
    }

    unsafe fn devices_of(&self, _context: usize) -> Result<Vec<&'static Device>> {
        super::unsupported("raw contexts")
    }

    unsafe fn open(&self, _device: &'static Device, _context: usize) -> Result<Arc<dyn Context>> {
        Ok(Arc::new(Native))
    }
}

impl Context for Native {
    fn device(&self) -> &'static Device {
        device()
    }

    fn raw(&self) -> usize {
        0
    }

    fn allocate(&self, _space: Space, size: usize) -> Result<Buffer> {
        Pages::map(size).map(Buffer::of_pages)
    }

    fn reaches(&self, _host: usize, _size: usize) -> bool {
        true
    }

    fn new_queue(&self, pace: Pace) -> Result<Box<dyn Queue>> {
        Ok(Box::new(match pace {
            Pace::Background => queue::NativeQueue::threaded(),
            Pace::Foreground => queue::NativeQueue::INLINE,
        }))
    }

    unsafe fn expose(&self, place: Place, _size: usize, _is_whole: bool) -> Result<(usize, Option<Owner>)> {
        Ok((place.address(), None))
    }

    fn build(&self, language: Language, _code: &[u8], _options: &str) -> Result<Arc<dyn Program>> {
        Err(error!(WrongBackend, "a native backend cannot build {language:?}; use co_kernel_from_function"))
    }
}

/// A queue that runs each operation within its call.
pub fn inline_queue() -> &'static dyn Queue {
    static QUEUE: queue::NativeQueue = queue::NativeQueue::INLINE;
    &QUEUE
}
