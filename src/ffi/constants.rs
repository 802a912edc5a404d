//! The API's constants. They cross the boundary as plain integers, which `decode` checks.

use crate::error::Result;
use crate::framework::{DeviceType, Framework, Language};
use crate::memory::Access;
use crate::tensor::Dtype;

/// `CO_OK`, or one of `co_status_value` with a message in `co_last_error`.
pub type co_status = i32;

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "errors carry their numbers; these are the names that C sees")]
pub enum co_status_value {
    CO_OK = 0,
    /// A null pointer, an unknown constant, or arguments that do not fit together.
    CO_ERR_INVALID_ARGUMENT = 1,
    /// Zero, never issued, or of another kind.
    CO_ERR_INVALID_HANDLE = 2,
    /// Already freed.
    CO_ERR_STALE_HANDLE = 3,
    /// A range that passes the end of its memory, or whose end overflows.
    CO_ERR_OUT_OF_RANGE = 4,
    CO_ERR_OUT_OF_MEMORY = 5,
    /// No driver, or no device that matches.
    CO_ERR_UNAVAILABLE = 6,
    /// The object belongs to another device or framework.
    CO_ERR_WRONG_BACKEND = 7,
    CO_ERR_CONFLICTING_CONFIG = 8,
    CO_ERR_READ_ONLY = 9,
    /// A loan or a view is in the way.
    CO_ERR_BUSY = 10,
    /// The message holds the compiler's log.
    CO_ERR_BUILD = 11,
    /// The driver failed.
    CO_ERR_DEVICE = 12,
    CO_ERR_IO = 13,
    /// The handle or the driver belongs to the parent of this forked process.
    CO_ERR_FORKED = 14,
    CO_ERR_UNSUPPORTED = 15,
    /// A bug in Coaster.
    CO_ERR_INTERNAL = 16,
}

/// One of `co_framework_value`.
pub type co_framework = u32;

#[repr(C)]
#[derive(Clone, Copy)]
pub enum co_framework_value {
    CO_AUTO = 0,
    CO_NATIVE = 1,
    CO_OPENCL = 2,
    CO_CUDA = 3,
}

/// One of `co_device_type_value`.
pub type co_device_type = u32;

#[repr(C)]
#[derive(Clone, Copy)]
pub enum co_device_type_value {
    CO_DEVICE_ANY = 0,
    CO_DEVICE_CPU = 0x11,
    CO_DEVICE_GPU,
    CO_DEVICE_ACCELERATOR,
    CO_DEVICE_OTHER,
}

#[repr(C)]
pub enum co_mem_flag {
    /// Host memory that the device reaches at the speed of the bus; see `co_mem_as_native`.
    CO_MEM_PINNED = 0x100,
    /// The contents are arbitrary, and may be those of memory that was freed.
    CO_MEM_UNINITIALIZED = 0x200,
    /// On imports and loans only.
    CO_MEM_READ_ONLY = 0x400,
}

/// One of `co_access_value`.
pub type co_access = u32;

#[repr(C)]
#[derive(Clone, Copy)]
pub enum co_access_value {
    CO_READ_WRITE = 0,
    CO_READ = 0x21,
    /// The old contents are lost: overwrite all of them.
    CO_DISCARD,
}

/// One of `co_dtype_value`.
pub type co_dtype = u32;

#[repr(C)]
#[derive(Clone, Copy)]
pub enum co_dtype_value {
    CO_U8 = 0x41,
    CO_U16,
    CO_U32,
    CO_U64,
    CO_I8,
    CO_I16,
    CO_I32,
    CO_I64,
    CO_F16,
    CO_BF16,
    CO_F32,
    CO_F64,
    CO_C64,
    CO_C128,
    CO_BOOL,
    /// DLPack's `float8_e4m3fn`.
    CO_F8_E4M3,
    CO_F8_E5M2,
}

#[repr(C)]
pub enum co_advice {
    /// For an import: its producer leaves the bytes alone until the deleter runs. Copies elsewhere are
    /// then kept between loans, and the write-back may wait until the end.
    CO_ADVICE_EXCLUSIVE = 1,
    /// Evict these bytes only when nothing else is left.
    CO_ADVICE_KEEP = 2,
}

#[repr(C)]
#[allow(dead_code, reason = "checked below, and otherwise for C alone")]
pub enum co_limit {
    CO_MAX_RANK = 16,
    /// In bytes, without the terminator.
    CO_MAX_LABEL = 255,
    CO_MAX_ARGS = 256,
}

const _: () = assert!(co_limit::CO_MAX_RANK as usize == crate::tensor::MAX_RANK);

/// One of `co_language_value`.
pub type co_language = u32;

#[repr(C)]
#[derive(Clone, Copy)]
pub enum co_language_value {
    CO_OPENCL_C = 0x31,
    /// Compiled by NVRTC, which is loaded on first use.
    CO_CUDA_C,
    /// PTX, a cubin or a fatbin.
    CO_CUDA_BINARY,
}

/// The library's meaning of each value of one C type.
pub(super) struct Codes<T: 'static>(&'static str, &'static [(u32, T)]);

impl<T: Copy + PartialEq> Codes<T> {
    #[inline(always)]
    pub(super) fn decode(&self, code: u32) -> Result<T> {
        let found = self.1.iter().find(|entry| entry.0 == code);
        found
            .map(|entry| entry.1)
            .ok_or_else(|| error!(InvalidArgument, "{code} ({code:#x}) is no {}", self.0))
    }

    pub(super) fn find(&self, value: T) -> Option<u32> {
        self.1.iter().find(|entry| entry.1 == value).map(|entry| entry.0)
    }

    pub(super) fn encode(&self, value: T) -> u32 {
        self.find(value).expect("the table is complete")
    }
}

macro_rules! codes {
    ($table:ident: $meaning:ty = $name:literal, $values:ident { $($code:ident => $value:expr,)* }) => {
        pub(super) const $table: Codes<$meaning> = Codes($name, &[$(($values::$code as u32, $value),)*]);
    };
}

codes!(FRAMEWORKS: Option<Framework> = "co_framework", co_framework_value {
    CO_AUTO => None,
    CO_NATIVE => Some(Framework::Native),
    CO_OPENCL => Some(Framework::OpenCl),
    CO_CUDA => Some(Framework::Cuda),
});

codes!(DEVICE_TYPES: Option<DeviceType> = "co_device_type", co_device_type_value {
    CO_DEVICE_ANY => None,
    CO_DEVICE_CPU => Some(DeviceType::Cpu),
    CO_DEVICE_GPU => Some(DeviceType::Gpu),
    CO_DEVICE_ACCELERATOR => Some(DeviceType::Accelerator),
    CO_DEVICE_OTHER => Some(DeviceType::Other),
});

codes!(ACCESSES: Access = "co_access", co_access_value {
    CO_READ_WRITE => Access::ReadWrite,
    CO_READ => Access::Read,
    CO_DISCARD => Access::Discard,
});

codes!(LANGUAGES: Language = "co_language", co_language_value {
    CO_OPENCL_C => Language::OpenClC,
    CO_CUDA_C => Language::CudaC,
    CO_CUDA_BINARY => Language::CudaBinary,
});

codes!(DTYPES: Dtype = "co_dtype", co_dtype_value {
    CO_U8 => Dtype::U8,
    CO_U16 => Dtype::U16,
    CO_U32 => Dtype::U32,
    CO_U64 => Dtype::U64,
    CO_I8 => Dtype::I8,
    CO_I16 => Dtype::I16,
    CO_I32 => Dtype::I32,
    CO_I64 => Dtype::I64,
    CO_F16 => Dtype::F16,
    CO_BF16 => Dtype::BF16,
    CO_F32 => Dtype::F32,
    CO_F64 => Dtype::F64,
    CO_C64 => Dtype::C64,
    CO_C128 => Dtype::C128,
    CO_BOOL => Dtype::BOOL,
    CO_F8_E4M3 => Dtype::F8_E4M3,
    CO_F8_E5M2 => Dtype::F8_E5M2,
});

pub(super) const PINNED: u32 = co_mem_flag::CO_MEM_PINNED as u32;
pub(super) const UNINITIALIZED: u32 = co_mem_flag::CO_MEM_UNINITIALIZED as u32;
pub(super) const READ_ONLY: u32 = co_mem_flag::CO_MEM_READ_ONLY as u32;
