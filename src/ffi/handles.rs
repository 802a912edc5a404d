//! The handle types, and the registries behind them.

use crate::backend::Backend;
use crate::error::{Result, Status};
use crate::kernel::{Kernel, Program};
use crate::mem::{self, Held, Operand};
use crate::registry::{Handle, Kind, SharedRegistry};
use crate::stream::{Event, Stream};
use crate::tensor::{MemoryNode, Tensor};
use std::sync::Arc;

/// A device. It keeps one handle for the life of the process.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_device {
    pub id: u64,
}

/// A pool of memory on a device.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_backend {
    pub id: u64,
}

/// Bytes on one backend, 256-byte aligned, at an address that never moves; or a view of them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_mem {
    pub id: u64,
}

/// A queue of work that runs in the background.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_stream {
    pub id: u64,
}

/// A moment in a stream.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_event {
    pub id: u64,
}

/// One array, copied to whichever backend asks for it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_tensor {
    pub id: u64,
}

/// Compiled code on one backend.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_program {
    pub id: u64,
}

/// A function that `co_launch` runs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct co_kernel {
    pub id: u64,
}

/// A stream, and the backend's node that it keeps alive.
pub(super) struct NodeStream {
    pub stream: Stream,
    pub node: Arc<MemoryNode>,
}

pub(super) static BACKENDS: SharedRegistry<Backend, { Kind::Backend as u8 }> = SharedRegistry::new();
pub(super) static STREAMS: SharedRegistry<NodeStream, { Kind::Stream as u8 }> = SharedRegistry::new();
pub(super) static EVENTS: SharedRegistry<Event, { Kind::Event as u8 }> = SharedRegistry::new();
pub(super) static TENSORS: SharedRegistry<Tensor, { Kind::Tensor as u8 }> = SharedRegistry::new();
pub(super) static PROGRAMS: SharedRegistry<Program, { Kind::Program as u8 }> = SharedRegistry::new();
pub(super) static KERNELS: SharedRegistry<Kernel, { Kind::Kernel as u8 }> = SharedRegistry::new();

impl co_backend {
    pub(super) fn get(self) -> Result<Arc<Backend>> {
        BACKENDS.get(Handle(self.id))
    }

    #[inline]
    pub(super) fn node(self) -> Result<Arc<MemoryNode>> {
        let started = BACKENDS.with(Handle(self.id), |backend, _| backend.started_node().cloned()).flatten();
        started.map_or_else(|| self.get()?.node().cloned(), Ok)
    }
}

impl co_mem {
    #[inline(always)]
    pub(super) fn operand(self) -> Result<Operand> {
        mem::operand(Handle(self.id))
    }

    #[inline(always)]
    pub(super) fn hold(self) -> Result<Held> {
        self.operand()?.hold(false)
    }
}

/// A stream, or none for `CO_BLOCKING`.
#[derive(Clone)]
pub(super) struct StreamArgument(Option<Arc<NodeStream>>);

impl StreamArgument {
    #[inline]
    pub(super) fn get(&self) -> Option<&Stream> {
        self.0.as_ref().map(|held| &held.stream)
    }
}

impl co_stream {
    #[inline]
    pub(super) fn or_blocking(self) -> Result<StreamArgument> {
        (self.id != 0).then(|| STREAMS.get(Handle(self.id))).transpose().map(StreamArgument)
    }
}

/// Freeing does nothing for the zero handle, and for one that a fork inherited.
#[inline(always)]
pub(super) fn free(id: u64, remove: impl FnOnce(Handle) -> Result) -> Result {
    if id == 0 {
        return Ok(());
    }
    remove(Handle(id)).or_else(|error| if error.status() == Status::Forked { Ok(()) } else { Err(error) })
}
