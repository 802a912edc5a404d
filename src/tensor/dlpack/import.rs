//! Another library's array as a tensor.

use super::*;
use crate::error::Result;
use crate::framework::{Framework, Owner, Place, Space};
use crate::memory::Allocation;
use crate::stream::Stream;
use crate::sys::foreign::call_program;
use crate::tensor::storage::Storage;
use crate::tensor::{Dtype, MAX_RANK, MemoryNode, Tensor, size_of_shape};
use std::sync::Arc;

impl Managed {
    /// # Safety
    /// Shape and strides are null, or have `rank` items.
    unsafe fn dense_shape(&self) -> Result<SmallVec<usize, 4>> {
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
            .collect::<std::result::Result<SmallVec<_, 4>, _>>();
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
    stream_owner: Owner,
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
    Stream::check_not_capturing(stream, "import a tensor")?;

    let space = if source.device_type == CUDA_HOST { Space::Pinned } else { Space::Device };
    // SAFETY: the caller vouches for the memory until its deleter runs.
    let allocation = unsafe { Allocation::adopt(home.pool.share(), place, size, space) }?;
    let on = if source.device_type == CPU {
        stream.map(Stream::timeline)
    } else {
        node.engine().timeline_for(stream)?
    };
    // The producer may write even what the library may only read.
    let producer = allocation.add_owner(0..size, on, true).keeping(stream_owner, node.engine());
    let storage = Storage::import(allocation.clone(), home, producer, source.flags & READ_ONLY != 0);
    let registered = register(Tensor { storage, range: 0..size, dtype, shape })?;

    let (deleter, address) = (source.deleter, managed as usize);
    if let Some(deleter) = deleter {
        // SAFETY: the producer's own deleter, called once.
        let delete = move || unsafe { deleter(address as *mut Managed) };
        allocation.set_release(Box::new(move || call_program(delete)));
    }
    Ok(registered)
}
