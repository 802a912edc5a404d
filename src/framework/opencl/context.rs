//! One device of an OpenCL context, and its memory.

use super::System;
use super::api::{self, Api, Object, cl, cl_info, cl_make};
use super::import::Importer;
use super::queue::ClQueue;
use crate::error::Result;
use crate::framework::native::Native;
use crate::framework::{
    ALIGNMENT, Buffer, Context, Device, Language, Owner, Pace, Place, Program, Queue, Space,
};
use crate::sys::pages::Pages;
use once_cell::sync::OnceCell;
use opencl_sys::*;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// What the queues and programs of one context have in common.
pub struct Shared {
    pub api: &'static Api,
    pub device: &'static Device,
    pub context: Object,
    pub importer: Option<Importer>,
    /// A thread for the flushes that queues put off.
    pub flusher: Box<dyn Queue>,
    /// For mapping and committing buffers, so that neither waits behind anyone's work.
    service: OnceCell<Object>,
    /// The sizes of the mapped buffers, by address.
    pinned: RwLock<BTreeMap<usize, usize>>,
    sub_buffer_alignment: usize,
}

impl Shared {
    pub fn id(&self) -> cl_device_id {
        self.device.raw as cl_device_id
    }

    pub fn create_queue(&self, properties: cl_command_queue_properties) -> Result<Object> {
        // SAFETY: the context holds the device, and the new reference is ours.
        unsafe {
            let queue = cl_make!(self.api, clCreateCommandQueue(self.context.raw(), self.id(), properties))?;
            Ok(Object::new(queue, self.api.clReleaseCommandQueue))
        }
    }

    pub fn is_mapped(&self, host: usize, size: usize) -> bool {
        self.pinned.read().range(..=host).next_back().is_some_and(|(at, held)| host + size <= at + held)
    }

    fn service(&self) -> Result<cl_command_queue> {
        self.service.get_or_try_init(|| self.create_queue(0)).map(Object::raw)
    }

    pub fn create_buffer(&self, flags: cl_mem_flags, size: usize) -> Result<Object> {
        // SAFETY: no host pointer is involved, and the new reference is ours.
        unsafe {
            let buffer = cl_make!(
                self.api,
                clCreateBuffer(self.context.raw(), CL_MEM_READ_WRITE | flags, size, null_mut())
            )?;
            Ok(Object::new(buffer, self.api.clReleaseMemObject))
        }
    }
}

/// The only host memory that a discrete device's driver reaches at bus speed is its own, mapped.
struct Mapping {
    buffer: Object,
    address: usize,
    shared: Arc<Shared>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.shared.pinned.write().remove(&self.address);
        if let Some(queue) = self.shared.service.get().filter(|_| !api::is_exiting()) {
            let (api, queue) = (self.shared.api, queue.raw());
            // SAFETY: ends our own mapping, whose users are gone.
            unsafe {
                let (buffer, address) = (self.buffer.raw(), self.address as _);
                let _ = cl!(api, clEnqueueUnmapMemObject(queue, buffer, address, 0, null(), null_mut()));
                let _ = cl!(api, clFinish(queue));
            }
        }
    }
}

pub struct ClContext(Arc<Shared>);

impl ClContext {
    /// # Safety
    /// `raw` is a live context that holds `device`.
    pub(super) unsafe fn new(system: &'static System, device: &'static Device, raw: usize) -> Result<Self> {
        let api = &system.api;
        // SAFETY: the caller vouches for both, and the retained reference is ours.
        let (alignment_bits, context): (cl_uint, _) = unsafe {
            let bits =
                cl_info!(info_value, api, clGetDeviceInfo(device.raw as _, CL_DEVICE_MEM_BASE_ADDR_ALIGN))?;
            cl!(api, clRetainContext(raw as _))?;
            (bits, Object::new(raw as _, api.clReleaseContext))
        };
        Ok(Self(Arc::new(Shared {
            api,
            device,
            context,
            importer: device.uuid.and_then(|_| Importer::load(system, device)),
            flusher: Native.new_queue(Pace::Background)?,
            service: OnceCell::new(),
            pinned: RwLock::default(),
            sub_buffer_alignment: (alignment_bits as usize / 8).max(1),
        })))
    }

    /// Drivers put off the real allocation, and its failure, until first use. The pool must know now.
    fn allocate_on_device(&self, size: usize) -> Result<Buffer> {
        let (buffer, api, queue) = (self.0.create_buffer(0, size)?, self.0.api, self.0.service()?);
        static ZERO: u8 = 0;
        // SAFETY: writes one static byte into the new buffer.
        unsafe {
            let source = (&raw const ZERO).cast();
            cl!(
                api,
                clEnqueueWriteBuffer(queue, buffer.raw(), CL_FALSE, 0, 1, source, 0, null(), null_mut())
            )?;
            crate::framework::retry_wait(|| cl!(api, clFinish(queue)))?;
        }
        Ok(Buffer { place: Place::device(buffer.raw() as usize), _owner: Box::new(buffer) })
    }

    /// Mappings nearly always start on a page, so `slack` for aligning one comes only on a second try.
    fn allocate_mapped(&self, size: usize, slack: usize) -> Result<Buffer> {
        let (size, queue, access) = (size + slack, self.0.service()?, CL_MAP_READ | CL_MAP_WRITE);
        let buffer = self.0.create_buffer(CL_MEM_ALLOC_HOST_PTR, size)?;
        // SAFETY: maps the whole of the new buffer.
        let address = unsafe {
            cl_make!(
                self.0.api,
                clEnqueueMapBuffer(queue, buffer.raw(), CL_TRUE, access, 0, size, 0, null(), null_mut())
            )
        }? as usize;
        self.0.pinned.write().insert(address, size);
        let mapping = Mapping { buffer, address, shared: self.0.clone() };
        if slack == 0 && !address.is_multiple_of(ALIGNMENT) {
            drop(mapping);
            return self.allocate_mapped(size, ALIGNMENT);
        }
        Ok(Buffer { place: Place::Host(address.next_multiple_of(ALIGNMENT)), _owner: Box::new(mapping) })
    }

    /// # Safety
    /// `buffer` is alive, and `name` is a size or a handle.
    unsafe fn buffer_info(&self, buffer: usize, name: cl_mem_info) -> Result<usize> {
        // SAFETY: the caller vouches for both.
        unsafe { cl_info!(info_value, self.0.api, clGetMemObjectInfo(buffer as cl_mem, name)) }
    }
}

impl Context for ClContext {
    fn device(&self) -> &'static Device {
        self.0.device
    }

    fn raw(&self) -> usize {
        self.0.context.raw() as usize
    }

    fn is_thread_safe(&self) -> bool {
        !api::needs_turns()
    }

    fn allocate(&self, space: Space, size: usize) -> Result<Buffer> {
        match space {
            Space::Device => self.allocate_on_device(size),
            Space::Pinned if self.device().traits.shares_host_memory => {
                Pages::map(size).map(Buffer::of_pages)
            }
            Space::Pinned => self.allocate_mapped(size, 0),
        }
    }

    fn reaches(&self, host: usize, size: usize) -> bool {
        self.device().traits.shares_host_memory || self.0.is_mapped(host, size)
    }

    fn new_queue(&self, pace: Pace) -> Result<Box<dyn Queue>> {
        Ok(Box::new(ClQueue::new(self.0.clone(), self.0.create_queue(0)?, pace)))
    }

    unsafe fn borrow_queue(&self, raw: usize) -> Result<Box<dyn Queue>> {
        ensure!(raw != 0, InvalidArgument, "the OpenCL queue is null");
        let (api, queue) = (self.0.api, raw as cl_command_queue);
        // SAFETY: the caller vouches for the queue; each value asked for has 64 bits.
        unsafe {
            let info =
                |name| -> Result<usize> { cl_info!(info_value, api, clGetCommandQueueInfo(queue, name)) };
            let is_ours =
                info(CL_QUEUE_CONTEXT)? == self.raw() && info(CL_QUEUE_DEVICE)? == self.device().raw;
            ensure!(is_ours, WrongBackend, "queue {raw:#x} belongs to another OpenCL context or device");
            let is_in_order = info(CL_QUEUE_PROPERTIES)? as u64 & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0;
            ensure!(is_in_order, Unsupported, "queue {raw:#x} runs out of order");
            cl!(api, clRetainCommandQueue(queue))?;
            Ok(Box::new(ClQueue::new(
                self.0.clone(),
                Object::new(queue, api.clReleaseCommandQueue),
                Pace::Background,
            )))
        }
    }

    unsafe fn check_buffer(&self, raw: usize, size: usize) -> Result {
        // SAFETY: the caller vouches for the buffer.
        let (context, held) =
            unsafe { (self.buffer_info(raw, CL_MEM_CONTEXT)?, self.buffer_info(raw, CL_MEM_SIZE)?) };
        ensure!(context == self.raw(), WrongBackend, "cl_mem {raw:#x} belongs to another OpenCL context");
        ensure!(size <= held, OutOfRange, "cl_mem {raw:#x} has {held} bytes, not {size}");
        Ok(())
    }

    unsafe fn in_parent_buffer(&self, place: Place) -> Result<Place> {
        let Place::Device { buffer, offset } = place else { return Ok(place) };
        // SAFETY: the caller vouches for the buffer.
        unsafe {
            Ok(match self.buffer_info(buffer, CL_MEM_ASSOCIATED_MEMOBJECT)? {
                0 => place,
                parent => Place::Device {
                    buffer: parent,
                    offset: offset + self.buffer_info(buffer, CL_MEM_OFFSET)?,
                },
            })
        }
    }

    unsafe fn expose(&self, place: Place, size: usize, is_whole: bool) -> Result<(usize, Option<Owner>)> {
        if let (Place::Device { buffer, offset: 0 }, true) = (place, is_whole) {
            return Ok((buffer, None));
        }
        // SAFETY: the caller vouches for the range, and the new reference is ours.
        unsafe {
            // Sub-buffers do not nest, and an adopted buffer may be one.
            let Place::Device { buffer, offset } = self.in_parent_buffer(place)? else {
                return Err(error!(Unsupported, "OpenCL has no cl_mem for host memory"));
            };
            let alignment = self.0.sub_buffer_alignment;
            ensure!(
                offset.is_multiple_of(alignment),
                Unsupported,
                "offset {offset} is no multiple of the {alignment} bytes that {} needs",
                self.device()
            );
            let region = cl_buffer_region { origin: offset, size };
            let kind = CL_BUFFER_CREATE_TYPE_REGION;
            let window = cl_make!(
                self.0.api,
                clCreateSubBuffer(buffer as cl_mem, 0, kind, (&raw const region).cast())
            )?;
            Ok((window as usize, Some(Box::new(Object::new(window, self.0.api.clReleaseMemObject)))))
        }
    }

    fn import_buffer(&self, exported: OwnedFd, size: usize) -> Result<Buffer> {
        let Some(importer) = &self.0.importer else {
            return crate::framework::unsupported("import of memory");
        };
        importer.import(&self.0, exported, size)
    }

    fn build(&self, language: Language, code: &[u8], options: &str) -> Result<Arc<dyn Program>> {
        ensure!(language == Language::OpenClC, WrongBackend, "{} cannot build {language:?}", self.device());
        super::program::build(self.0.clone(), code, options)
    }
}
