//! A loan that another library holds.

use super::*;
use crate::error::Result;
use crate::framework::{Framework, Owner, Place};
use crate::memory::{Access, Allocation, Ownership};
use crate::stream::Stream;
use crate::sys::process::Entrusted;
use crate::tensor::{Loan, MemoryNode, Tensor};
use std::sync::Arc;

struct Export {
    managed: Managed,
    shape: Vec<i64>,
    strides: Vec<i64>,
    consumer: Option<(Ownership, Arc<Allocation>)>,
    _loan: Loan,
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Some((consumer, allocation)) = self.consumer.take() {
            // A deleter has nobody to tell.
            let _ = consumer.end_for_consumer(&allocation);
        }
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

/// A loan that its deleter ends. `stream` is where the consumer will use it, and
/// `stream_owner` keeps that alive.
pub fn export(
    tensor: &Tensor,
    node: &Arc<MemoryNode>,
    access: Access,
    stream: Option<&Stream>,
    stream_owner: Owner,
) -> Result<*mut Managed> {
    node.check_stream(stream)?;
    Stream::check_not_capturing(stream, "export a tensor")?;
    let loan = tensor.acquire(node, access)?;
    let view = loan.begin_use(true)?;
    loan.end_use();
    let (used, device) = (view.all(access)?, node.engine().device);
    let (device_type, device_id, data, byte_offset) = match (used.place(), device.framework) {
        (Place::Host(host), Framework::Cuda) => (CUDA_HOST, 0, host, 0),
        (Place::Host(host), _) => (CPU, 0, host, 0),
        (Place::Device { buffer, offset }, Framework::OpenCl) => {
            (OPENCL, device.index as i32, buffer, offset as u64)
        }
        (place, _) => (CUDA, device.ordinal as i32, place.address(), 0),
    };
    let on = if device_type == CPU { None } else { node.engine().timeline_for(stream)? };
    // A consumer may read pinned memory on the host as well as on its stream.
    let consumer = used.hand_over(on, stream.is_none() || used.place().host().is_some())?;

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
    let consumer = Some((consumer.keeping(stream_owner, node.engine()), view.allocation.clone()));
    let export = Box::into_raw(Entrusted::new(Export { managed, shape, strides, consumer, _loan: loan }));
    // SAFETY: the box was just released, and nobody else has it yet.
    unsafe {
        let managed = &raw mut (*export).value.managed;
        ((*managed).manager, (*managed).shape, (*managed).strides) =
            (export.cast(), (*export).value.shape.as_ptr(), (*export).value.strides.as_ptr());
        Ok(managed)
    }
}
