//! The frameworks, and the devices that they have.

use super::{Buffer, Context, Owner, cuda, native, opencl, unsupported};
use crate::error::Result;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    Native,
    OpenCl,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceType {
    Cpu,
    Gpu,
    Accelerator,
    Other,
}

/// How the layers above must treat a device's memory.
#[derive(Clone, Copy)]
pub struct Traits {
    /// Device memory has addresses, so ranges of one buffer can be handed out and used apart.
    pub is_divisible: bool,
    /// Staging gains nothing.
    pub shares_host_memory: bool,
    /// The bytes from which a copy over the bus takes longer than starting it.
    pub worthwhile_copy: usize,
    /// A small upload travels inside its command, so pinning its source gains nothing.
    pub inlines_small_uploads: bool,
    /// `Queue::copy_list` may work, and it and strided copies run at the bus's speed on pinned memory
    /// where all is aligned to `WIDEST_WORD`.
    pub has_copy_kernels: bool,
    /// `Device::export_buffer` may work.
    pub exports_buffers: bool,
    /// `Device::pin` may work.
    pub pins_in_place: bool,
}

pub struct Device {
    pub framework: Framework,
    /// The position in the framework's list.
    pub index: usize,
    pub kind: DeviceType,
    pub platform: u32,
    pub ordinal: u32,
    pub compute_units: u64,
    pub memory_bytes: usize,
    pub max_alloc_bytes: usize,
    /// The driver's name for it.
    pub raw: usize,
    pub name: String,
    pub platform_name: String,
    /// Equal where two frameworks drive the same hardware.
    pub uuid: Option<[u8; 16]>,
    pub traits: Traits,
}

/// The entry points of one framework.
pub(super) trait Driver: Sync {
    /// Loads the driver on first use. Never an empty list.
    fn devices(&self) -> Result<&'static [Device]>;

    /// The raw context that the library itself keeps for `device`.
    fn start(&self, device: &Device) -> Result<usize>;

    /// # Safety
    /// `context` is a live context of this driver.
    unsafe fn devices_of(&self, context: usize) -> Result<Vec<&'static Device>>;

    /// # Safety
    /// `context` holds `device`, and outlives the result.
    unsafe fn open(&self, device: &'static Device, context: usize) -> Result<Arc<dyn Context>>;

    fn pin(&self, _device: &'static Device, _host: Arc<Buffer>, _size: usize) -> Result<Owner> {
        unsupported("pinning in place")
    }

    fn export_buffer(&self, _device: &'static Device, _size: usize) -> Result<(Buffer, OwnedFd)> {
        unsupported("export of memory")
    }
}

impl Framework {
    pub const ALL: [Self; 3] = [Self::Native, Self::OpenCl, Self::Cuda];

    fn driver(self) -> &'static dyn Driver {
        match self {
            Self::Native => &native::Native,
            Self::OpenCl => &opencl::OpenCl,
            Self::Cuda => &cuda::Cuda,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::OpenCl => "opencl",
            Self::Cuda => "cuda",
        }
    }

    pub fn devices(self) -> Result<&'static [Device]> {
        self.driver().devices()
    }

    /// # Safety
    /// `context` is a live context of this framework.
    pub unsafe fn devices_of(self, context: usize) -> Result<Vec<&'static Device>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.driver().devices_of(context) }
    }
}

impl Device {
    /// Also true across frameworks.
    pub fn is_same_hardware(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (self.uuid.is_some() && self.uuid == other.uuid)
    }

    /// Starts the device's own raw context, anew after a reset. It stays for the life of the process.
    pub fn start(&self) -> Result<usize> {
        self.framework.driver().start(self)
    }

    /// # Safety
    /// `context` holds this device, and outlives the result.
    pub unsafe fn open(&'static self, context: usize) -> Result<Arc<dyn Context>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.framework.driver().open(self, context) }
    }

    /// Makes `Context::reaches` true for this host memory, in all of the framework's contexts, until
    /// the result is dropped. Dropping it waits for nothing.
    pub fn pin(&'static self, host: Arc<Buffer>, size: usize) -> Result<Owner> {
        self.framework.driver().pin(self, host, size)
    }

    /// Device memory that all of this device's contexts can use, and another driver can open.
    pub fn export_buffer(&'static self, size: usize) -> Result<(Buffer, OwnedFd)> {
        self.framework.driver().export_buffer(self, size)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} device {} ({})", self.framework.name(), self.index, self.name)
    }
}
