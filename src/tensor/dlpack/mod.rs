//! Sharing tensors with other libraries through DLPack 1.x.
#![allow(unsafe_code)]

mod export;
mod import;

pub use export::export;
pub use import::import;

use smallvec::SmallVec;
use std::ffi::c_void;

const VERSION: [u32; 2] = [1, 3];
const READ_ONLY: u64 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const OPENCL: i32 = 4;

/// `DLManagedTensorVersioned`, with its `DLTensor` spelled out.
#[repr(C)]
pub struct Managed {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// In elements, for a shape whose size has been checked.
fn dense_strides(shape: &[usize]) -> SmallVec<i64, 4> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().map(|extent| (*extent).max(1) as i64).product())
        .collect()
}
