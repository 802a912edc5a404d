//! A CUDA context and its memory.

use super::api::{Api, CONTEXT_IS_DESTROYED, Current, INVALID_CONTEXT, SUCCESS, cu};
use super::barrier::{Barrier, WholeDeviceQueue};
use super::copy_kernels::CopyKernels;
use super::queue::CudaQueue;
use super::releaser::{Kind, releaser};
use crate::error::{Result, Status};
use crate::framework::{Buffer, Context, Device, Haste, Language, Owner, Pace, Place, Program, Queue};
use crate::framework::{Space, on_drop};
use crate::sys::foreign::call_driver;
use crate::sys::pages::Pages;
use cuda_driver_sys::{CUpointer_attribute::*, *};
use parking_lot::Mutex;
use std::any::Any;
use std::sync::Arc;

/// A context. Whoever made one promised that it outlives every copy, though it may be reset.
#[derive(Clone, Copy)]
pub struct Handle {
    pub api: &'static Api,
    pub device: &'static Device,
    raw: usize,
    /// A primary context keeps its address when it is reset, but gets a new id.
    id: u64,
}

/// Names one context, from its start to its reset.
#[derive(Clone, Copy, PartialEq)]
pub struct ContextKey {
    pub device_index: usize,
    pub raw: usize,
    pub id: u64,
}

impl Handle {
    /// # Safety
    /// `raw` is a context of `device` that outlives the result and all that it makes.
    pub unsafe fn new(api: &'static Api, device: &'static Device, raw: usize) -> Self {
        let mut id = 0;
        if let Some(resets) = &api.resets {
            // SAFETY: the caller vouches for the context, and the driver writes one integer.
            unsafe { (resets.cuCtxGetId)(raw as CUcontext, &mut id) };
        }
        Self { api, device, raw, id }
    }

    /// False after a reset. The driver has then destroyed all that was made in the context, and may
    /// have given the same addresses to new objects.
    #[inline]
    pub fn is_alive(self) -> bool {
        let (Some(resets), mut id) = (&self.api.resets, 0) else { return true };
        // SAFETY: the context outlives its handles, and the driver writes one integer.
        match unsafe { (resets.cuCtxGetId)(self.raw(), &mut id) } {
            SUCCESS => id == self.id,
            code => code != CONTEXT_IS_DESTROYED && code != INVALID_CONTEXT,
        }
    }

    pub fn key(self) -> ContextKey {
        ContextKey { device_index: self.device.index, raw: self.raw, id: self.id }
    }

    pub fn raw(self) -> CUcontext {
        self.raw as CUcontext
    }

    #[inline]
    pub fn enter(self) -> Result<Current<'static>> {
        ensure!(self.is_alive(), Device, "{} has been reset since this backend was made", self.device);
        // SAFETY: the context outlives its handles.
        unsafe { self.api.enter(self.raw()) }
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<usize> {
        self.api.attribute(self.device.raw as CUdevice, attribute)
    }

    /// Runs `release` in the context, unless a reset or the driver's exit has done its job. A failure
    /// there has no remedy.
    pub fn release(self, release: impl FnOnce(&Api)) {
        if let Ok(_current) = self.enter() {
            release(self.api);
        }
    }

    /// Calls `Handle::release` when the result is dropped.
    pub fn owner(self, release: impl FnOnce(&Api) + Send + Sync + 'static) -> Owner {
        on_drop(move || self.release(release))
    }

    /// As `owner`, for a release that waits for the whole device. Dropping the result does not.
    pub fn owner_released_later(self, release: impl FnOnce(&Api) + Send + Sync + 'static) -> Owner {
        on_drop(move || releaser().release_later(self.key(), self.owner(release), 0))
    }

    pub fn allocate(self, size: usize) -> Result<CUdeviceptr> {
        let (_current, mut pointer) = (self.enter()?, 0);
        // SAFETY: the driver writes one pointer.
        unsafe { cu!(self.api, cuMemAlloc_v2(&mut pointer, size)) }?;
        Ok(pointer)
    }

    /// # Safety
    /// The memory outlives the result.
    pub unsafe fn pin(self, host: usize, size: usize) -> Result<Owner> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        let _current = self.enter()?;
        // SAFETY: the caller keeps the memory alive until the registration is dropped.
        unsafe { cu!(self.api, cuMemHostRegister_v2(host as _, size, flags)) }?;
        // SAFETY: ends that registration, once.
        Ok(self.owner(move |api| _ = unsafe { call_driver(|| (api.cuMemHostUnregister)(host as _)) }))
    }

    /// The address at which kernels see pinned host memory. The context is current.
    pub fn mapped(self, host: usize) -> Result<usize> {
        let mut pointer = 0;
        // SAFETY: the driver only looks the address up, and writes one pointer.
        unsafe { cu!(self.api, cuMemHostGetDevicePointer_v2(&mut pointer, host as _, 0)) }?;
        Ok(pointer as usize)
    }

    /// What the driver knows of an address; all zeros for ordinary memory.
    fn locate(self, address: usize) -> Result<Located> {
        let mut found = Located::default();
        let mut names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values = [
            (&raw mut found.memory_type).cast(),
            (&raw mut found.ordinal).cast(),
            (&raw mut found.start).cast(),
            (&raw mut found.size).cast(),
        ];
        let _current = self.enter()?;
        // SAFETY: each value has the type that the driver documents for its attribute.
        unsafe {
            cu!(self.api, cuPointerGetAttributes(4, names.as_mut_ptr(), values.as_mut_ptr(), address as _))
        }?;
        Ok(found)
    }

    pub fn is_pinned(self, host: usize, size: usize) -> bool {
        let is_host = |found: &Located| found.memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32;
        self.locate(host).is_ok_and(|found| is_host(&found) && found.bytes_from(host) >= size)
    }
}

#[derive(Default)]
struct Located {
    memory_type: u32,
    ordinal: u32,
    start: usize,
    size: usize,
}

impl Located {
    fn bytes_from(&self, address: usize) -> usize {
        address.checked_sub(self.start).map_or(0, |offset| self.size.saturating_sub(offset))
    }
}

/// What the queues of one context have in common.
pub struct Shared {
    pub handle: Handle,
    /// Events without timing that no fence uses.
    pub spare_events: Mutex<Vec<usize>>,
    /// None where the driver compiles no PTX.
    pub copy_kernels: Option<CopyKernels>,
    pub barrier: Barrier,
}

impl Drop for Shared {
    fn drop(&mut self) {
        for event in self.spare_events.get_mut().drain(..) {
            self.handle.release(|api| {
                // SAFETY: the event is ours, and no fence has it.
                _ = unsafe { call_driver(|| (api.cuEventDestroy_v2)(event as CUevent)) };
            });
        }
    }
}

pub struct CudaContext {
    shared: Arc<Shared>,
    /// Contexts to which direct access has been asked for.
    peers: Mutex<Vec<ContextKey>>,
}

impl CudaContext {
    pub fn open(handle: Handle) -> Result<Self> {
        // Loading waits for the whole device, which no copy should have to do.
        let copy_kernels = match CopyKernels::load(handle) {
            Err(error) if error.status() == Status::OutOfMemory => return Err(error),
            loaded => loaded.ok(),
        };
        let shared =
            Shared { handle, spare_events: Mutex::default(), copy_kernels, barrier: Barrier::new(handle)? };
        releaser().open(handle.key());
        Ok(Self { shared: Arc::new(shared), peers: Mutex::default() })
    }

    pub fn handle(&self) -> Handle {
        self.shared.handle
    }

    fn allocate_once(&self, space: Space, size: usize) -> Result<Buffer> {
        let handle = self.handle();
        if space == Space::Pinned {
            // Several times faster than `cuMemHostAlloc`, which faults small pages in on one thread.
            // Shared like its memory, so that a fork neither copies it nor parts it from the device.
            let pages = Pages::map_shared(size)?;
            // SAFETY: the tuple drops the registration before the pages.
            let registration = unsafe { handle.pin(pages.address(), size) }?;
            return Ok(Buffer {
                place: Place::Host(pages.address()),
                _owner: Box::new((registration, pages)),
            });
        }
        let pointer = handle.allocate(size)?;
        // SAFETY: frees that pointer, once.
        let _owner = handle.owner(move |api| _ = unsafe { call_driver(|| (api.cuMemFree_v2)(pointer)) });
        Ok(Buffer { place: Place::device(pointer as usize), _owner })
    }

    /// Without direct access the driver copies through the host, so a failure here loses only speed.
    fn open_path_to(&self, peer: Handle) -> Result {
        let (own, mut peers, mut is_possible) = (self.handle(), self.peers.lock(), 0);
        if !peers.contains(&peer.key()) {
            peers.push(peer.key());
            let _current = own.enter()?;
            // SAFETY: both devices and contexts are alive, and the driver writes one integer.
            unsafe {
                cu!(
                    own.api,
                    cuDeviceCanAccessPeer(&mut is_possible, own.device.raw as _, peer.device.raw as _)
                )?;
                if is_possible != 0 {
                    cu!(own.api, cuCtxEnablePeerAccess(peer.raw(), 0))?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        releaser().close(self.handle().key());
    }
}

impl Context for CudaContext {
    fn device(&self) -> &'static Device {
        self.handle().device
    }

    fn raw(&self) -> usize {
        self.handle().raw
    }

    fn is_alive(&self) -> bool {
        self.handle().is_alive()
    }

    fn allocate(&self, space: Space, size: usize) -> Result<Buffer> {
        let is_same_device = |other: ContextKey| other.device_index == self.device().index;
        match self.allocate_once(space, size) {
            Err(error) if error.status() == Status::OutOfMemory => {
                // The caller may hold locks that a graph's owners need, so those are left alone.
                releaser().finish(Kind::DriverObject, is_same_device);
                self.allocate_once(space, size)
            }
            result => result,
        }
    }

    fn free_bytes(&self) -> Option<usize> {
        let (_current, mut free, mut total) = (self.handle().enter().ok()?, 0, 0);
        // SAFETY: the driver writes two integers.
        unsafe { cu!(self.handle().api, cuMemGetInfo_v2(&mut free, &mut total)) }.ok().map(|()| free)
    }

    fn reaches(&self, host: usize, size: usize) -> bool {
        self.handle().is_pinned(host, size)
    }

    fn new_queue(&self, _pace: Pace) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(self.shared.clone())?))
    }

    unsafe fn borrow_queue(&self, raw: usize) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { CudaQueue::borrow(self.shared.clone(), raw) }?))
    }

    fn default_queue(&self) -> Option<Box<dyn Queue>> {
        Some(Box::new(CudaQueue::legacy(self.shared.clone())))
    }

    fn whole_device_queue(&self) -> Option<Box<dyn Queue>> {
        Some(Box::new(WholeDeviceQueue(self.shared.clone())))
    }

    fn release_later(&self, owner: Owner, size: usize) {
        releaser().release_later(self.handle().key(), owner, size);
    }

    fn hasten_releases(&self, haste: Haste) {
        releaser().hasten(haste);
    }

    fn finish_releases(&self) {
        for kind in [Kind::GraphOwner, Kind::DriverObject] {
            releaser().finish(kind, |context| context == self.handle().key());
        }
    }

    unsafe fn check_buffer(&self, raw: usize, size: usize) -> Result {
        let (found, device) = (self.handle().locate(raw)?, self.device());
        let is_device = found.memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        ensure!(is_device, InvalidArgument, "{raw:#x} is not CUDA device memory");
        ensure!(
            found.ordinal == device.ordinal,
            WrongBackend,
            "{raw:#x} is on cuda device {}, not {device}",
            found.ordinal
        );
        // Mapped ranges may lie side by side, so the last byte may belong to another.
        let is_long_enough = found.bytes_from(raw) >= size || {
            let next = self.handle().locate(found.start + found.size)?;
            next.size > 0 && self.handle().locate(raw.saturating_add(size - 1))?.size > 0
        };
        ensure!(
            is_long_enough,
            OutOfRange,
            "the allocation has {} bytes from {raw:#x}, not {size}",
            found.bytes_from(raw)
        );
        Ok(())
    }

    unsafe fn expose(&self, place: Place, _size: usize, _is_whole: bool) -> Result<(usize, Option<Owner>)> {
        let Place::Host(host) = place else { return Ok((place.address(), None)) };
        let _current = self.handle().enter()?;
        let pointer = self
            .handle()
            .mapped(host)
            .map_err(|why| error!(Unsupported, "{host:#x} is not pinned: {why}"))?;
        Ok((pointer, None))
    }

    fn is_peer(&self, other: &dyn Context) -> bool {
        let Some(other) = (other as &dyn Any).downcast_ref::<Self>() else { return false };
        if !self.is_alive() || !other.is_alive() {
            return false;
        }
        let _ = (self.open_path_to(other.handle()), other.open_path_to(self.handle()));
        true
    }

    fn build(&self, language: Language, code: &[u8], options: &str) -> Result<Arc<dyn Program>> {
        super::program::build(self.handle(), language, code, options)
    }
}
