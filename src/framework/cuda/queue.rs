//! CUDA streams.
//!
//! Once the caller has a stream, any thread may begin a graph capture on it at any moment. A query or
//! a synchronize of the stream would invalidate that capture, so such a stream is watched through
//! events. While it captures, its earlier work can only be waited for with the whole device's.

use super::api::{CAPTURE_IMPLICIT, CAPTURE_NONE, Code, Current, INVALID_VALUE, SUCCESS, cu};
use super::barrier::WholeDeviceFence;
use super::context::{CudaContext, Handle, Shared};
use super::event::Event;
use super::graph;
use crate::error::Result;
use crate::framework::{Context, Fence, Layout, Owner, Piece, Place, Queue, concrete, unsupported};
use crate::sys::foreign::call_driver;
use cuda_driver_sys::*;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;
/// The copy engines spend a fixed time on each row; below this width a kernel is faster.
const WIDE_ROW: usize = 1024;
/// They also need a call for each slice.
const LARGE_SLICE: usize = 256 << 10;
/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` on every device since Fermi.
const MAX_PITCH: usize = i32::MAX as usize;

pub struct CudaQueue {
    stream: usize,
    /// The caller may begin a capture on it. Never so for the legacy stream, which cannot capture.
    is_exposed: AtomicBool,
    /// None for a stream of the caller's.
    _owner: Option<Owner>,
    shared: Arc<Shared>,
}

impl CudaQueue {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let (handle, mut stream) = (shared.handle, std::ptr::null_mut());
        let _current = handle.enter()?;
        // SAFETY: the driver writes one handle.
        unsafe {
            cu!(handle.api, cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        }?;
        let stream = stream as usize;
        let owner = handle.owner(move |api| {
            // SAFETY: destroys that stream, once; the driver lets its work finish.
            _ = unsafe { call_driver(|| (api.cuStreamDestroy_v2)(stream as CUstream)) };
        });
        Ok(Self { stream, is_exposed: false.into(), _owner: Some(owner), shared })
    }

    pub fn legacy(shared: Arc<Shared>) -> Self {
        Self { stream: 0, is_exposed: false.into(), _owner: None, shared }
    }

    /// # Safety
    /// `stream` is a stream, and outlives the result's last operation.
    pub unsafe fn borrow(shared: Arc<Shared>, stream: usize) -> Result<Self> {
        ensure!(
            stream != PER_THREAD_STREAM,
            Unsupported,
            "CUDA's per-thread stream differs from thread to thread"
        );
        if stream > LEGACY_STREAM {
            let (handle, mut context) = (shared.handle, std::ptr::null_mut());
            let _current = handle.enter()?;
            // SAFETY: the caller vouches for the stream, and the driver writes one handle.
            unsafe { cu!(handle.api, cuStreamGetCtx(stream as CUstream, &mut context)) }?;
            ensure!(
                context == handle.raw(),
                WrongBackend,
                "stream {stream:#x} belongs to another CUDA context"
            );
        }
        Ok(Self { stream, is_exposed: (stream > LEGACY_STREAM).into(), _owner: None, shared })
    }

    #[inline]
    pub fn stream(&self) -> CUstream {
        self.stream as CUstream
    }

    #[inline]
    fn handle(&self) -> Handle {
        self.shared.handle
    }

    /// The driver's answer, and whether the stream captures. Asking harms no capture.
    fn ask_about_capture(&self) -> (Code, bool) {
        let mut status = CAPTURE_NONE;
        // SAFETY: the stream is alive, and the status is received as an integer.
        let code =
            unsafe { (self.handle().api.cuStreamIsCapturing)(self.stream(), (&raw mut status).cast()) };
        (code, code == SUCCESS && status != CAPTURE_NONE)
    }

    /// Any use of the legacy stream would invalidate a capture on a stream that synchronizes with it.
    /// The context is current.
    #[inline]
    fn is_barred(&self) -> bool {
        self.stream <= LEGACY_STREAM && self.ask_about_capture().0 == CAPTURE_IMPLICIT
    }

    /// Whether a capture keeps the stream from recording or waiting for events. The context is current.
    #[inline]
    fn is_held_by_capture(&self) -> bool {
        self.is_barred() || (self.is_exposed.load(SeqCst) && self.ask_about_capture().1)
    }

    /// Whether the stream itself may be queried or synchronized. The context is current.
    #[inline]
    fn may_be_asked(&self) -> bool {
        !self.is_exposed.load(SeqCst) && !self.is_barred()
    }

    /// Enters the context in order to queue work.
    #[inline]
    pub fn enter(&self) -> Result<Current<'static>> {
        let current = self.handle().enter()?;
        ensure!(
            !self.is_barred(),
            Unsupported,
            "CUDA's legacy stream takes no work while a blocking stream is under graph capture"
        );
        Ok(current)
    }

    /// As `Queue::finish`. The context is current.
    #[inline]
    fn synchronize(&self) -> Result {
        if !self.may_be_asked() {
            return self.record()?.wait();
        }
        // SAFETY: the stream is alive.
        unsafe { cu!(self.handle().api, cuStreamSynchronize(self.stream())) }
    }

    /// # Safety
    /// As for `Queue::copy`. The context is current.
    #[inline]
    unsafe fn enqueue_copy(&self, dst: Place, src: Place, size: usize) -> Result {
        let (api, to, from) = (self.handle().api, dst.address(), src.address());
        // SAFETY: the caller vouches for both ranges.
        let (code, function): (Code, _) = unsafe {
            match (dst, src) {
                (_, Place::Host(_)) => (
                    call_driver(|| (api.cuMemcpyHtoDAsync_v2)(to as _, from as _, size, self.stream())),
                    "cuMemcpyHtoDAsync",
                ),
                (Place::Host(_), _) => (
                    call_driver(|| (api.cuMemcpyDtoHAsync_v2)(to as _, from as _, size, self.stream())),
                    "cuMemcpyDtoHAsync",
                ),
                _ => return cu!(api, cuMemcpyDtoDAsync_v2(to as _, from as _, size, self.stream())),
            }
        };
        // A host range of which only a part is registered ends here.
        ensure!(
            code != INVALID_VALUE,
            Unsupported,
            "{function} refused {size} bytes from {from:#x} to {to:#x}"
        );
        api.check(code, function)
    }

    /// # Safety
    /// As for `Queue::copy_strided`. The context is current.
    unsafe fn copy_by_engine(&self, dst: &Layout, src: &Layout) -> Result {
        let [width, rows, _] = dst.extent;
        if ![dst, src].iter().all(|side| (width..=MAX_PITCH).contains(&side.pitch[0])) {
            return unsupported("copy with such a pitch");
        }
        let memory_type = |side: &Layout| match side.place {
            Place::Host(_) => CUmemorytype::CU_MEMORYTYPE_HOST,
            Place::Device { .. } => CUmemorytype::CU_MEMORYTYPE_DEVICE,
        };
        for (to, from) in dst.slices().zip(src.slices()) {
            let copy = CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: memory_type(src),
                srcHost: from.place.address() as _,
                srcDevice: from.place.address() as _,
                srcArray: std::ptr::null_mut(),
                srcPitch: src.pitch[0],
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: memory_type(dst),
                dstHost: to.place.address() as _,
                dstDevice: to.place.address() as _,
                dstArray: std::ptr::null_mut(),
                dstPitch: dst.pitch[0],
                WidthInBytes: width,
                Height: rows,
            };
            // SAFETY: the caller vouches for both boxes.
            let code =
                unsafe { call_driver(|| (self.handle().api.cuMemcpy2DAsync_v2)(&copy, self.stream())) };
            ensure!(
                code != INVALID_VALUE,
                Unsupported,
                "cuMemcpy2DAsync refused {rows} rows of {width} bytes"
            );
            self.handle().api.check(code, "cuMemcpy2DAsync")?;
        }
        Ok(())
    }

    /// None while a capture holds the stream.
    fn record_event(&self, is_timed: bool) -> Result<Option<Arc<dyn Fence>>> {
        let _current = self.handle().enter()?;
        if self.is_held_by_capture() {
            return Ok(None);
        }
        // SAFETY: the stream is alive, and of this context.
        let event = unsafe { Event::record(&self.shared, self.stream(), is_timed) };
        // A capture that began meanwhile may have taken the event, and a query would invalidate it.
        if self.is_held_by_capture() {
            return Ok(None);
        }
        Ok(Some(Arc::new(event?)))
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> Result<usize> {
        Ok(self.stream)
    }

    fn is_exposed(&self) -> bool {
        // A capture on another stream may bar the legacy one.
        self.stream <= LEGACY_STREAM || self.is_exposed.load(SeqCst)
    }

    fn note_exposed(&self) {
        self.is_exposed.store(self.stream > LEGACY_STREAM, SeqCst);
    }

    fn is_capturing(&self) -> bool {
        self.is_exposed.load(SeqCst) && self.handle().is_alive() && self.ask_about_capture().1
    }

    fn keep_for_graph(&self, owner: Owner) -> Result {
        // SAFETY: the stream is alive, and of this context.
        unsafe { graph::keep(self.handle(), self.stream(), owner) }
    }

    unsafe fn copy(&self, dst: Place, src: Place, size: usize) -> Result {
        let _current = self.enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.enqueue_copy(dst, src, size) }
    }

    unsafe fn copy_now(&self, dst: Place, src: Place, size: usize) -> Result {
        let _current = self.enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.enqueue_copy(dst, src, size) }?;
        self.synchronize()
    }

    unsafe fn copy_strided(&self, dst: &Layout, src: &Layout) -> Result {
        let handle = self.handle();
        let _current = self.enter()?;
        let [width, rows, slices] = dst.extent;
        let suits_engine =
            width >= WIDE_ROW && src.pitch[0] >= width && (slices == 1 || width * rows >= LARGE_SLICE);
        let for_kernel = |side: &Layout| match side.place {
            Place::Host(host) if !suits_engine && handle.is_pinned(host, side.span()) => {
                handle.mapped(host).ok().map(|pointer| Layout { place: Place::device(pointer), ..*side })
            }
            Place::Host(_) => None,
            Place::Device { .. } => Some(*side),
        };
        // SAFETY: the caller's promise is the same.
        unsafe {
            match (&self.shared.copy_kernels, for_kernel(dst), for_kernel(src)) {
                (Some(kernels), Some(dst), Some(src)) => kernels.copy_box(self.stream(), &dst, &src),
                _ => self.copy_by_engine(dst, src),
            }
        }
    }

    unsafe fn copy_list(&self, pieces: &mut dyn Iterator<Item = Piece>, table: usize) -> Result {
        let Some(kernels) = &self.shared.copy_kernels else { return unsupported("copy kernels") };
        let _current = self.enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { kernels.copy_list(self.stream(), pieces, table) }
    }

    unsafe fn copy_between(
        &self,
        dst: (&dyn Context, Place),
        src: (&dyn Context, Place),
        size: usize,
    ) -> Result {
        let [to, from] = [dst.0, src.0].map(|context| concrete::<CudaContext>(context).handle().raw());
        let (dst, src) = (dst.1.address() as CUdeviceptr, src.1.address() as CUdeviceptr);
        let _current = self.enter()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { cu!(self.handle().api, cuMemcpyPeerAsync(dst, to, src, from, size, self.stream())) }
    }

    unsafe fn fill(&self, dst: Place, size: usize, pattern: &[u8]) -> Result {
        let (api, at, stream) = (self.handle().api, dst.address() as CUdeviceptr, self.stream());
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the range, and each width is used only where it is aligned.
        unsafe {
            match *pattern {
                [a] => cu!(api, cuMemsetD8Async(at, a, size, stream)),
                [a, b] if at.is_multiple_of(2) => {
                    cu!(api, cuMemsetD16Async(at, u16::from_ne_bytes([a, b]), size / 2, stream))
                }
                [a, b, c, d] if at.is_multiple_of(4) => {
                    cu!(api, cuMemsetD32Async(at, u32::from_ne_bytes([a, b, c, d]), size / 4, stream))
                }
                _ => unsupported("fill with such a pattern"),
            }
        }
    }

    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(self.record_event(false)?.unwrap_or_else(|| WholeDeviceFence::record(&self.shared)))
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        self.record_event(true)?
            .ok_or_else(|| error!(Unsupported, "the stream records no event during a graph capture"))
    }

    fn wait(&self, fence: &Arc<dyn Fence>) -> Result<bool> {
        let Some(event) = (&**fence as &dyn Any).downcast_ref::<Event>() else { return Ok(false) };
        let _current = self.handle().enter()?;
        if self.is_held_by_capture() {
            return Ok(false);
        }
        // SAFETY: the stream is alive, and its context is current.
        unsafe { event.hold_back(self.stream()) }
    }

    fn is_idle(&self) -> bool {
        let Ok(_current) = self.handle().enter() else { return false };
        // SAFETY: the stream is alive.
        self.may_be_asked()
            && unsafe { call_driver(|| (self.handle().api.cuStreamQuery)(self.stream())) } == SUCCESS
    }

    fn finish(&self) -> Result {
        let _current = self.handle().enter()?;
        self.synchronize()
    }
}
