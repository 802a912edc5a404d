//! Tensors.

use super::arguments::{Out, check_flags, list};
use super::constants::*;
use super::guard;
use super::handles::*;
use crate::error::Result;
use crate::mem::{self, Operand};
use crate::registry::Handle;
use crate::tensor::dlpack::{self, Managed as DLManagedTensorVersioned};
use crate::tensor::{MAX_RANK, Tensor};
use std::sync::Arc;

#[repr(C)]
pub struct co_tensor_info {
    pub dtype: co_dtype,
    pub rank: u32,
    /// Row-major and dense; `CO_MAX_RANK` entries, of which those past `rank` are 0.
    pub shape: [usize; 16],
    /// In bytes.
    pub size: usize,
    pub reserved: [u64; 8],
}

impl co_tensor {
    #[inline]
    fn get(self) -> Result<Arc<Tensor>> {
        TENSORS.get(Handle(self.id))
    }

    fn register(tensor: Tensor) -> Result<Self> {
        TENSORS.insert(tensor).map(|handle| Self { id: handle.0 })
    }
}

fn shape_of<'a>(shape: *const usize, rank: usize) -> Result<&'a [usize]> {
    ensure!(rank <= MAX_RANK, InvalidArgument, "rank {rank} is more than {MAX_RANK}");
    list(shape, rank, "shape")
}

/// Makes a tensor of zeros. It takes memory only where it is acquired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_new(
    dtype: co_dtype,
    shape: *const usize,
    rank: usize,
    out: *mut co_tensor,
) -> co_status {
    guard(|| {
        Out::new(out, "out")?
            .set(co_tensor::register(Tensor::zeros(DTYPES.decode(dtype)?, shape_of(shape, rank)?)?)?)
    })
}

/// Its slices, reshapes and loans stay valid. The last free of an import reports a write-back that
/// failed, and frees the handle all the same.
#[unsafe(no_mangle)]
pub extern "C" fn co_tensor_free(tensor: co_tensor) -> co_status {
    guard(|| free(tensor.id, |handle| TENSORS.remove(handle)?.close()))
}

/// Describes a tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_get_info(tensor: co_tensor, out: *mut co_tensor_info) -> co_status {
    guard(|| {
        let tensor = tensor.get()?;
        Out::new(out, "out")?.set(co_tensor_info {
            dtype: DTYPES.encode(tensor.dtype),
            rank: tensor.shape.len() as u32,
            shape: std::array::from_fn(|axis| tensor.shape.get(axis).copied().unwrap_or(0)),
            size: tensor.range.len(),
            reserved: [0; 8],
        })
    })
}

/// The indices `begin <= i < end` of the first axis, as a tensor that shares its parent's state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_slice(
    tensor: co_tensor,
    begin: usize,
    end: usize,
    out: *mut co_tensor,
) -> co_status {
    guard(|| Out::new(out, "out")?.set(co_tensor::register(tensor.get()?.slice(begin, end)?)?))
}

/// The same bytes in another shape of the same size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_reshape(
    tensor: co_tensor,
    shape: *const usize,
    rank: usize,
    out: *mut co_tensor,
) -> co_status {
    guard(|| Out::new(out, "out")?.set(co_tensor::register(tensor.get()?.reshape(shape_of(shape, rank)?)?)?))
}

/// Lends the up-to-date bytes on `backend` until `co_free(*out)`. A slice takes room and moves bytes
/// for itself alone.
///
/// Loans may overlap on one backend; on two, only if both read, else `CO_ERR_BUSY`. It is also
/// `CO_ERR_BUSY` to need more room around a slice whose loan has given out a raw pointer, unless
/// both read: acquire the larger range first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_acquire(
    tensor: co_tensor,
    backend: co_backend,
    access: co_access,
    out: *mut co_mem,
) -> co_status {
    guard(|| {
        let (access, out) = (ACCESSES.decode(access)?, Out::new(out, "out")?);
        let at_once = BACKENDS.with(Handle(backend.id), |backend, shard| {
            let node = backend.started_node()?;
            mem::lend_again_in(
                shard,
                |shard| TENSORS.peek(Handle(tensor.id), shard).map(Arc::as_ref),
                node,
                access,
            )
        });
        let anew = || mem::register(Operand::of_loan(tensor.get()?.acquire(&backend.node()?, access)?));
        out.set(co_mem { id: at_once.flatten().map_or_else(anew, Ok)?.0 })
    })
}

/// Starts to bring the bytes to `backend`, and returns. Bytes on a write loan elsewhere are
/// `CO_ERR_BUSY`. Those of a live import or a graph only get their room, as each loan fetches them anew.
#[unsafe(no_mangle)]
pub extern "C" fn co_tensor_prefetch(tensor: co_tensor, backend: co_backend) -> co_status {
    guard(|| tensor.get()?.prefetch(&backend.node()?))
}

/// Starts to take the bytes off `backend`, and returns. Those that have no other copy go to the host.
/// Bytes on loan there, or held by a graph, are `CO_ERR_BUSY`. An import cannot leave the backend
/// whose memory it is: that is `CO_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn co_tensor_evict(tensor: co_tensor, backend: co_backend) -> co_status {
    guard(|| {
        let (tensor, backend) = (tensor.get()?, backend.get()?);
        backend.started_node().map_or(Ok(()), |node| tensor.evict(node))
    })
}

/// Tells the library more about the tensor's bytes, with the bits of `co_advice`. Advice lasts for
/// as long as the bytes do, and does nothing where it does not apply.
#[unsafe(no_mangle)]
pub extern "C" fn co_tensor_advise(tensor: co_tensor, advice: u32) -> co_status {
    guard(|| {
        let (exclusive, keep) = (co_advice::CO_ADVICE_EXCLUSIVE as u32, co_advice::CO_ADVICE_KEEP as u32);
        let tensor = tensor.get()?;
        check_flags(advice, exclusive | keep)?;
        if advice & keep != 0 {
            tensor.keep();
        }
        if advice & exclusive == 0 { Ok(()) } else { tensor.make_exclusive() }
    })
}

/// Exports a loan on `backend`, which its deleter ends. `CO_READ` sets the read-only flag.
///
/// `stream` is the consumer's; on CUDA, `CO_BLOCKING` stands for the legacy default stream. For as long
/// as the export lives, library work on its bytes waits for that stream, which then waits for the work.
/// On host memory, a call is done with those bytes when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_to_dlpack(
    tensor: co_tensor,
    backend: co_backend,
    access: co_access,
    stream: co_stream,
    out: *mut *mut DLManagedTensorVersioned,
) -> co_status {
    guard(|| {
        let (tensor, node, stream) = (tensor.get()?, backend.node()?, stream.or_blocking()?);
        Out::new(out, "out")?.set(dlpack::export(
            &tensor,
            &node,
            ACCESSES.decode(access)?,
            stream.get(),
            Box::new(stream.clone()),
        )?)
    })
}

/// Imports host memory, or memory of the backend's device, without a copy. `stream` is the
/// producer's, and is ordered as in `co_tensor_to_dlpack`. Strides that are not dense are
/// `CO_ERR_UNSUPPORTED`.
///
/// The import is live: the producer may use its memory whenever no loan is open, and finds the
/// library's writes there when a loan or a launch has ended. A prefetch starts the next loan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_tensor_from_dlpack(
    managed: *mut DLManagedTensorVersioned,
    backend: co_backend,
    stream: co_stream,
    out: *mut co_tensor,
) -> co_status {
    guard(|| {
        let (node, stream, out) = (backend.node()?, stream.or_blocking()?, Out::new(out, "out")?);
        ensure!(!managed.is_null(), InvalidArgument, "managed is null");
        let is_known = |dtype| DTYPES.find(dtype).is_some();
        // SAFETY: the caller vouches for its tensor.
        out.set(unsafe {
            dlpack::import(
                managed,
                &node,
                stream.get(),
                Box::new(stream.clone()),
                is_known,
                co_tensor::register,
            )
        }?)
    })
}
