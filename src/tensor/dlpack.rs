//! Sharing tensors with other libraries through DLPack 1.x.
#![allow(unsafe_code)]

use super::storage::Storage;
use super::{Dtype, Loan, MAX_RANK, MemoryNode, Tensor, size_of_shape};
use crate::error::Result;
use crate::framework::{Framework, Place, Space};
use crate::memory::{Access, Allocation, Use};
use crate::registry::Handle;
use crate::stream::Stream;
use crate::sys::process::Entrusted;
use smallvec::SmallVec;
use std::ffi::c_void;
use std::sync::Arc;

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
fn dense_strides(shape: &[usize]) -> SmallVec<[i64; 4]> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().map(|extent| (*extent).max(1) as i64).product())
        .collect()
}

struct Export {
    managed: Managed,
    shape: Vec<i64>,
    strides: Vec<i64>,
    loan: Loan,
}

impl Export {
    /// No handle has the bits of an address, so this names the export's raw use.
    fn lender(&self) -> Handle {
        Handle(std::ptr::from_ref(self) as u64)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let view = self.loan.view(false);
        view.allocation.end_raw_use(self.lender(), view.offset..view.offset + view.size);
    }
}

unsafe extern "C" fn delete_export(managed: *mut Managed) {
    // SAFETY: the consumer calls this once, with what `export` gave it.
    unsafe {
        Entrusted::<Export>::give_back(
            managed.as_ref().map_or(std::ptr::null_mut(), |managed| managed.manager.cast()),
        )
    }
}

/// A loan that its deleter ends. `stream` is where the consumer will use it.
pub fn export(
    tensor: &Tensor,
    node: &Arc<MemoryNode>,
    access: Access,
    stream: Option<&Stream>,
) -> Result<*mut Managed> {
    node.check_stream(stream)?;
    let loan = tensor.acquire(node, access)?;
    let (view, device) = (loan.view(true), node.engine().device);
    let (device_type, device_id, data, byte_offset) = match (view.place(), device.framework) {
        (Place::Host(host), Framework::Cuda) => (CUDA_HOST, 0, host, 0),
        (Place::Host(host), _) => (CPU, 0, host, 0),
        (Place::Device { buffer, offset }, Framework::OpenCl) => {
            (OPENCL, device.index as i32, buffer, offset as u64)
        }
        (place, _) => (CUDA, device.ordinal as i32, place.address(), 0),
    };
    let shape: Vec<_> = tensor.shape.iter().map(|extent| *extent as i64).collect();
    let strides = dense_strides(&tensor.shape).into_vec();
    let managed = Managed {
        version: VERSION,
        manager: std::ptr::null_mut(),
        deleter: Some(delete_export),
        flags: if access.writes() { 0 } else { READ_ONLY },
        data: data as *mut c_void,
        device_type,
        device_id,
        rank: shape.len() as i32,
        code: tensor.dtype.code,
        bits: tensor.dtype.bits,
        lanes: 1,
        shape: std::ptr::null(),
        strides: std::ptr::null(),
        byte_offset,
    };
    let export = Entrusted::new(Export { managed, shape, strides, loan });
    let used = view.all(access)?;
    match device_type {
        CPU => used.wait()?,
        // The consumer may read it on the host as well as on its stream.
        CUDA_HOST => used
            .wait()
            .and_then(|()| used.note_raw_use(export.value.lender(), stream.map(Stream::timeline)))?,
        _ => used.begin_raw_use(export.value.lender(), stream.map(Stream::timeline))?,
    }
    let export = Box::into_raw(export);
    // SAFETY: the box was just released, and nobody else has it yet.
    unsafe {
        let managed = &raw mut (*export).value.managed;
        ((*managed).manager, (*managed).shape, (*managed).strides) =
            (export.cast(), (*export).value.shape.as_ptr(), (*export).value.strides.as_ptr());
        Ok(managed)
    }
}

impl Managed {
    /// # Safety
    /// Shape and strides are null, or have `rank` items.
    unsafe fn dense_shape(&self) -> Result<SmallVec<[usize; 4]>> {
        let rank = usize::try_from(self.rank).ok().filter(|rank| *rank <= MAX_RANK);
        let rank =
            rank.ok_or_else(|| error!(InvalidArgument, "rank {} is not from 0 to {MAX_RANK}", self.rank))?;
        ensure!(rank == 0 || !self.shape.is_null(), InvalidArgument, "the shape is null");
        let list = |items: *const i64| {
            // SAFETY: the caller vouches for the length.
            (!items.is_null()).then(|| unsafe { std::slice::from_raw_parts(items, rank) })
        };
        let extents = list(self.shape).unwrap_or_default();
        let shape = extents
            .iter()
            .map(|extent| usize::try_from(*extent))
            .collect::<std::result::Result<SmallVec<_>, _>>();
        let shape = shape.map_err(|_| error!(InvalidArgument, "shape {extents:?} has a negative extent"))?;
        let is_empty = size_of_shape(Dtype { code: self.code, bits: self.bits }, &shape)? == 0;
        if let Some(strides) = list(self.strides).filter(|_| !is_empty) {
            let dense = dense_strides(&shape);
            let is_dense = (0..rank).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis]);
            ensure!(
                is_dense,
                Unsupported,
                "strides {strides:?} are not dense and row-major for shape {extents:?}"
            );
        }
        Ok(shape)
    }

    /// Where the bytes are, and the node whose memory they are.
    ///
    /// # Safety
    /// `data` is what DLPack says it is.
    unsafe fn locate<'a>(
        &self,
        node: &'a Arc<MemoryNode>,
        size: usize,
    ) -> Result<(Place, &'a Arc<MemoryNode>)> {
        let (data, offset, device) = (self.data as usize, self.byte_offset as usize, node.engine().device);
        let end = offset.checked_add(size).filter(|end| data.checked_add(*end).is_some());
        let end = end.ok_or_else(|| error!(OutOfRange, "{size} bytes at byte offset {offset} overflow"))?;
        ensure!(data != 0 || size == 0, InvalidArgument, "the data pointer is null");
        let (place, checked_size) = match (self.device_type, device.framework) {
            (CPU | CUDA_HOST, Framework::Native) | (CUDA_HOST, Framework::Cuda) => {
                return Ok((Place::Host(data + offset), node));
            }
            (CPU | CUDA_HOST, _) => return Ok((Place::Host(data + offset), node.spill())),
            (CUDA, Framework::Cuda) if self.device_id == device.ordinal as i32 => ((data + offset, 0), size),
            (OPENCL, Framework::OpenCl) => ((data, offset), end),
            (kind @ (CUDA | OPENCL), _) => {
                let name = if kind == CUDA { "cuda" } else { "opencl" };
                return Err(error!(
                    WrongBackend,
                    "the memory is on {name} device {}, and the backend on {device}", self.device_id
                ));
            }
            (other, _) => {
                return Err(error!(
                    Unsupported,
                    "DLPack device type {other} is not host, CUDA or OpenCL memory"
                ));
            }
        };
        if size > 0 {
            // SAFETY: the caller vouches for the pointer or `cl_mem`.
            unsafe { node.engine().context.check_buffer(place.0, checked_size) }?;
        }
        Ok((Place::Device { buffer: place.0, offset: place.1 }, node))
    }
}

/// Makes the producer's memory the tensor's home. `register` gets the tensor; unless that succeeds,
/// the deleter is never called.
///
/// # Safety
/// `managed` is a valid DLPack tensor.
pub unsafe fn import<R>(
    managed: *mut Managed,
    node: &Arc<MemoryNode>,
    stream: Option<&Stream>,
    is_known: impl Fn(Dtype) -> bool,
    register: impl FnOnce(Tensor) -> Result<R>,
) -> Result<R> {
    // SAFETY: the version comes first in every layout.
    let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
    ensure!(major == VERSION[0], Unsupported, "DLPack version {major}.{minor} is not 1.x");
    // SAFETY: the caller vouches for a tensor of this version.
    let source = unsafe { &*managed };
    let (dtype, lanes) = (Dtype { code: source.code, bits: source.bits }, source.lanes);
    ensure!(
        is_known(dtype) && lanes == 1,
        Unsupported,
        "DLPack type {dtype:?} with {lanes} lanes has no co_dtype"
    );
    // SAFETY: likewise.
    let shape = unsafe { source.dense_shape() }?;
    let size = size_of_shape(dtype, &shape)?;
    // SAFETY: likewise.
    let (place, home) = unsafe { source.locate(node, size) }?;
    node.check_stream(stream)?;

    let space = if source.device_type == CUDA_HOST { Space::Pinned } else { Space::Device };
    let (deleter, address) = (source.deleter, managed as usize);
    // SAFETY: the producer's own deleter, called once.
    let delete = move || deleter.into_iter().for_each(|deleter| unsafe { deleter(address as *mut Managed) });
    let allocation = Allocation::adopt(home.pool.share(), place, size, space);
    let is_read_only = source.flags & READ_ONLY != 0;
    if source.device_type != CPU || stream.is_some() {
        // Even a reader here must wait for the producer's writes.
        let all = Use { allocation: &allocation, range: 0..size, access: Access::ReadWrite };
        all.note_raw_use(Handle::NONE, stream.map(Stream::timeline))?;
    }
    let storage = Storage::new(is_read_only);
    let mut state = storage.state.lock();
    let key = state.add_room(home, 0..size, allocation);
    if size > 0 {
        state.outdate_and_shed(&key, &key.range, true);
    }
    let allocation = state.room(&key).allocation.clone();
    state.home = Some(key);
    drop(state);
    let registered = register(Tensor { storage, range: 0..size, dtype, shape })?;
    allocation.set_release(Box::new(delete));
    Ok(registered)
}
