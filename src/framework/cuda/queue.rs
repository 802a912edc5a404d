//! CUDA streams and events.

use super::api::{Code, INVALID_VALUE, NOT_READY, SUCCESS, cu};
use super::context::{CudaContext, Handle, Shared};
use super::copy_kernels::CopyKernels;
use crate::error::Result;
use crate::framework::{Context, Fence, Layout, Owner, Piece, Place, Queue, concrete, unsupported};
use cuda_driver_sys::*;
use std::any::Any;
use std::sync::Arc;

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
        // SAFETY: destroys that stream, once; the driver lets its work finish.
        let owner = handle.owner(move |api| _ = unsafe { (api.cuStreamDestroy_v2)(stream as CUstream) });
        Ok(Self { stream, _owner: Some(owner), shared })
    }

    pub fn legacy(shared: Arc<Shared>) -> Self {
        Self { stream: 0, _owner: None, shared }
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
            let (handle, mut context, mut capture) = (shared.handle, std::ptr::null_mut(), 0u32);
            let _current = handle.enter()?;
            // SAFETY: the caller vouches for the stream; the status is received as an integer.
            unsafe { cu!(handle.api, cuStreamIsCapturing(stream as CUstream, (&raw mut capture).cast())) }?;
            ensure!(capture == 0, Unsupported, "stream {stream:#x} is under graph capture");
            // SAFETY: likewise; the driver writes one handle.
            unsafe { cu!(handle.api, cuStreamGetCtx(stream as CUstream, &mut context)) }?;
            ensure!(
                context == handle.raw(),
                WrongBackend,
                "stream {stream:#x} belongs to another CUDA context"
            );
        }
        Ok(Self { stream, _owner: None, shared })
    }

    #[inline]
    pub fn stream(&self) -> CUstream {
        self.stream as CUstream
    }

    #[inline]
    fn handle(&self) -> Handle {
        self.shared.handle
    }

    fn copy_kernels(&self) -> Result<&CopyKernels> {
        self.shared.copy_kernels.get_or_try_init(|| CopyKernels::load(self.handle()))
    }

    /// # Safety
    /// As for `Queue::copy`. The context is current.
    #[inline]
    unsafe fn enqueue_copy(&self, dst: Place, src: Place, size: usize) -> Result {
        let (api, to, from) = (self.handle().api, dst.address(), src.address());
        // SAFETY: the caller vouches for both ranges.
        let (code, function): (Code, _) = unsafe {
            match (dst, src) {
                (_, Place::Host(_)) => {
                    ((api.cuMemcpyHtoDAsync_v2)(to as _, from as _, size, self.stream()), "cuMemcpyHtoDAsync")
                }
                (Place::Host(_), _) => {
                    ((api.cuMemcpyDtoHAsync_v2)(to as _, from as _, size, self.stream()), "cuMemcpyDtoHAsync")
                }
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
    /// As for `Queue::copy_strided`, with one side on the host. The context is current.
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
            let code = unsafe { (self.handle().api.cuMemcpy2DAsync_v2)(&copy, self.stream()) };
            ensure!(
                code != INVALID_VALUE,
                Unsupported,
                "cuMemcpy2DAsync refused {rows} rows of {width} bytes"
            );
            self.handle().api.check(code, "cuMemcpy2DAsync")?;
        }
        Ok(())
    }

    fn record_event(&self, is_timed: bool) -> Result<Arc<dyn Fence>> {
        let api = self.handle().api;
        let _current = self.handle().enter()?;
        let spare = if is_timed { None } else { self.shared.spare_events.lock().pop() };
        let mut event = spare.unwrap_or(0) as CUevent;
        if event.is_null() {
            let flags = if is_timed { 0 } else { CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
            // SAFETY: the driver writes one handle.
            unsafe { cu!(api, cuEventCreate(&mut event, flags)) }?;
        }
        let fence = Arc::new(CudaFence { event: event as usize, is_timed, shared: self.shared.clone() });
        // SAFETY: both are alive, and of this context.
        unsafe { cu!(api, cuEventRecord(event, self.stream())) }?;
        Ok(fence)
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> Result<usize> {
        Ok(self.stream)
    }

    unsafe fn copy(&self, dst: Place, src: Place, size: usize) -> Result {
        let _current = self.handle().enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.enqueue_copy(dst, src, size) }
    }

    unsafe fn copy_now(&self, dst: Place, src: Place, size: usize) -> Result {
        let _current = self.handle().enter()?;
        // SAFETY: the caller's promise is the same, and the stream is alive.
        unsafe {
            self.enqueue_copy(dst, src, size)?;
            cu!(self.handle().api, cuStreamSynchronize(self.stream()))
        }
    }

    unsafe fn copy_strided(&self, dst: &Layout, src: &Layout) -> Result {
        let handle = self.handle();
        let _current = handle.enter()?;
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
            match (for_kernel(dst), for_kernel(src)) {
                (Some(dst), Some(src)) => self.copy_kernels()?.copy_box(self.stream(), &dst, &src),
                _ => self.copy_by_engine(dst, src),
            }
        }
    }

    unsafe fn copy_list(&self, pieces: &mut dyn Iterator<Item = Piece>, table: usize) -> Result {
        let _current = self.handle().enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.copy_kernels()?.copy_list(self.stream(), pieces, table) }
    }

    unsafe fn copy_between(
        &self,
        dst: (&dyn Context, Place),
        src: (&dyn Context, Place),
        size: usize,
    ) -> Result {
        let [to, from] = [dst.0, src.0].map(|context| concrete::<CudaContext>(context).handle().raw());
        let (dst, src) = (dst.1.address() as CUdeviceptr, src.1.address() as CUdeviceptr);
        let _current = self.handle().enter()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { cu!(self.handle().api, cuMemcpyPeerAsync(dst, to, src, from, size, self.stream())) }
    }

    unsafe fn fill(&self, dst: Place, size: usize, pattern: &[u8]) -> Result {
        let (api, at, stream) = (self.handle().api, dst.address() as CUdeviceptr, self.stream());
        let _current = self.handle().enter()?;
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
        self.record_event(false)
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        self.record_event(true)
    }

    fn wait(&self, fence: &Arc<dyn Fence>) -> Result<bool> {
        let Some(fence) = (&**fence as &dyn Any).downcast_ref::<CudaFence>() else { return Ok(false) };
        let _current = self.handle().enter()?;
        // SAFETY: both are alive; a stream may wait for an event of another context.
        unsafe { cu!(self.handle().api, cuStreamWaitEvent(self.stream(), fence.event(), 0)) }.map(|()| true)
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the stream is alive.
        let query = |_current| unsafe { (self.handle().api.cuStreamQuery)(self.stream()) } == SUCCESS;
        self.handle().enter().is_ok_and(query)
    }

    fn finish(&self) -> Result {
        let _current = self.handle().enter()?;
        // SAFETY: the stream is alive.
        unsafe { cu!(self.handle().api, cuStreamSynchronize(self.stream())) }
    }
}

struct CudaFence {
    event: usize,
    is_timed: bool,
    shared: Arc<Shared>,
}

impl CudaFence {
    fn event(&self) -> CUevent {
        self.event as CUevent
    }
}

impl Fence for CudaFence {
    fn is_done(&self) -> Result<bool> {
        let api = self.shared.handle.api;
        let _current = self.shared.handle.enter()?;
        // SAFETY: the event is alive.
        match unsafe { (api.cuEventQuery)(self.event()) } {
            NOT_READY => Ok(false),
            code => api.check(code, "cuEventQuery").map(|()| true),
        }
    }

    fn wait(&self) -> Result {
        let _current = self.shared.handle.enter()?;
        // SAFETY: the event is alive.
        unsafe { cu!(self.shared.handle.api, cuEventSynchronize(self.event())) }
    }

    fn seconds_since(&self, start: &dyn Fence) -> Result<f64> {
        let (start, mut milliseconds) = (concrete::<Self>(start).event(), 0.0);
        let _current = self.shared.handle.enter()?;
        // SAFETY: both events are alive, and the driver writes one float.
        unsafe { cu!(self.shared.handle.api, cuEventElapsedTime(&mut milliseconds, start, self.event())) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        if self.is_timed {
            let _current = self.shared.handle.enter();
            // SAFETY: the event is ours; the driver frees a pending one when it completes.
            unsafe { (self.shared.handle.api.cuEventDestroy_v2)(self.event()) };
        } else {
            // A wait that is already queued is not affected when the event is recorded again.
            self.shared.spare_events.lock().push(self.event);
        }
    }
}
