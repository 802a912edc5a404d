//! What Coaster needs from a driver. `native`, `opencl` and `cuda` implement it and know nothing of
//! the layers above, where validation, pooling, staging and ordering are written once.
//!
//! A method that a driver cannot serve for these arguments returns `Unsupported`; the caller then
//! does all of the work in a slower way.
#![allow(unsafe_code)]

mod catalog;
mod cuda;
mod layout;
pub mod native;
mod opencl;
mod program;

pub use catalog::{Device, DeviceType, Framework, Traits};
pub use layout::{Layout, Place};
pub use program::{
    Arg, DeclaredType, Element, Function, Grid, Language, Limits, Parameter, ParameterKind, Program,
    Signature,
};

use crate::error::Result;
use crate::sys::pages::Pages;
use std::any::Any;
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Every allocation starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// The widest access of a device's copy kernels.
pub const WIDEST_WORD: usize = 16;

/// Gives something back to a driver when it is dropped.
pub type Owner = Box<dyn Any + Send + Sync>;

pub fn on_drop(action: impl FnOnce() + Send + Sync + 'static) -> Owner {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            if let Some(action) = self.0.take() {
                action();
            }
        }
    }
    Box::new(OnDrop(Some(action)))
}

/// Memory from a driver.
pub struct Buffer {
    pub place: Place,
    pub _owner: Owner,
}

impl Buffer {
    fn of_pages(pages: Pages) -> Self {
        Self { place: Place::Host(pages.address()), _owner: Box::new(pages) }
    }

    /// Host memory from the C library, which memory checkers watch. `size` is not 0.
    pub fn from_malloc(size: usize) -> Result<Self> {
        let refusal = || error!(OutOfMemory, "the C library has no room for {size} bytes");
        let layout = std::alloc::Layout::from_size_align(size, ALIGNMENT).map_err(|_| refusal())?;
        // SAFETY: the layout is not empty.
        let address = NonZero::new(unsafe { std::alloc::alloc(layout) } as usize).ok_or_else(refusal)?.get();
        // SAFETY: frees that memory, once, with its layout.
        let _owner = on_drop(move || unsafe { std::alloc::dealloc(address as *mut u8, layout) });
        Ok(Self { place: Place::Host(address), _owner })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Device,
    /// Host memory that the device reaches at the speed of the bus.
    Pinned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Work makes progress with no further call.
    Background,
    /// Work may run as early as its own call, or as late as the next `record` or `finish`.
    Foreground,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Haste {
    Start,
    /// Also returns only when they are done, unless the device's work holds them up.
    WaitIfIdle,
}

/// One of many small copies within a device.
pub struct Piece {
    pub dst: Place,
    pub src: Place,
    pub size: usize,
}

/// The pinned bytes that `Queue::copy_list` may use for each piece.
pub const TABLE_BYTES_PER_PIECE: usize = 24;

fn unsupported<T>(what: &str) -> Result<T> {
    Err(error!(Unsupported, "this framework has no {what}"))
}

/// A device that has been started.
pub trait Context: Any + Send + Sync {
    fn device(&self) -> &'static Device;

    /// The driver's own context, or 0.
    fn raw(&self) -> usize;

    /// False once the program has reset the device. `raw` may then name a new context.
    fn is_alive(&self) -> bool {
        true
    }

    /// False if a call that nobody has asked for could collide with the program's own calls of the driver.
    fn is_thread_safe(&self) -> bool {
        true
    }

    fn allocate(&self, space: Space, size: usize) -> Result<Buffer>;

    /// The device memory that nobody has, if the driver tells.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// Whether queues copy to and from this host memory at full speed and in the background.
    fn reaches(&self, host: usize, size: usize) -> bool;

    fn new_queue(&self, pace: Pace) -> Result<Box<dyn Queue>>;

    /// # Safety
    /// `raw` is the driver's queue, and outlives the result's last operation.
    unsafe fn borrow_queue(&self, _raw: usize) -> Result<Box<dyn Queue>> {
        unsupported("raw streams")
    }

    /// The queue on which callers that name none put their own work, if there is one.
    fn default_queue(&self) -> Option<Box<dyn Queue>> {
        None
    }

    /// A queue that stands for every stream of the context, those that the library has never seen
    /// too. It runs nothing and waits for nothing. Its fences pass when all earlier work is over.
    fn whole_device_queue(&self) -> Option<Box<dyn Queue>> {
        None
    }

    /// Drops `owner`, which holds `size` bytes of the driver's, without making the caller wait for
    /// the device's other work.
    fn release_later(&self, owner: Owner, _size: usize) {
        drop(owner);
    }

    /// Puts nothing that `release_later` has taken off any longer.
    fn hasten_releases(&self, _haste: Haste) {}

    /// Completes what `release_later` put off, and drops what graphs have let go of. The caller holds
    /// no lock.
    fn finish_releases(&self) {}

    /// Checks that the caller's device memory is this context's, and holds `size` bytes.
    ///
    /// # Safety
    /// `raw` is a device pointer or a live `cl_mem`.
    unsafe fn check_buffer(&self, _raw: usize, _size: usize) -> Result {
        unsupported("device memory")
    }

    /// The same place, in the outermost buffer that holds it.
    ///
    /// # Safety
    /// The place is allocated.
    unsafe fn in_parent_buffer(&self, place: Place) -> Result<Place> {
        Ok(place)
    }

    /// What the device's kernels take for these bytes, and what keeps that valid. `is_whole`
    /// says that nothing else uses their buffer.
    ///
    /// # Safety
    /// The bytes are allocated.
    unsafe fn expose(&self, place: Place, size: usize, is_whole: bool) -> Result<(usize, Option<Owner>)>;

    /// Whether `Queue::copy_between` takes `other`'s memory.
    fn is_peer(&self, _other: &dyn Context) -> bool {
        false
    }

    /// Opens what `Device::export_buffer` made. Uses of it stand between two calls of `Queue::hold_import`.
    fn import_buffer(&self, _exported: OwnedFd, _size: usize) -> Result<Buffer> {
        unsupported("import of memory")
    }

    fn build(&self, language: Language, code: &[u8], options: &str) -> Result<Arc<dyn Program>>;
}

/// Runs operations in order.
///
/// For each `unsafe` operation, the sizes are not 0, and the places are valid, belong to the host or
/// to this queue's context, and stay so until the operation has run. Source and destination do not
/// overlap, and only the native queue takes two host places. Under capture, `copy` also takes a peer's.
pub trait Queue: Any + Send + Sync {
    /// The driver's own queue.
    fn raw(&self) -> Result<usize> {
        unsupported("raw streams")
    }

    /// Says that the caller has the driver's queue, and so may start a graph capture on it.
    fn note_exposed(&self) {}

    /// Whether a capture may begin on it at any moment.
    fn is_exposed(&self) -> bool {
        false
    }

    /// Whether operations are being recorded into a graph instead of run. Free unless exposed.
    fn is_capturing(&self) -> bool {
        false
    }

    /// Drops `owner`, with no lock held, once the graph that is being captured can run no more.
    fn keep_for_graph(&self, _owner: Owner) -> Result {
        unsupported("graphs")
    }

    unsafe fn copy(&self, dst: Place, src: Place, size: usize) -> Result;

    /// Returns when the copy is done.
    unsafe fn copy_now(&self, dst: Place, src: Place, size: usize) -> Result {
        // SAFETY: the caller's promise is the same.
        unsafe { self.copy(dst, src, size) }?;
        self.finish()
    }

    /// Both layouts have the same extent.
    unsafe fn copy_strided(&self, dst: &Layout, src: &Layout) -> Result;

    /// `table` is pinned memory, for this call's use until the copies have run. `Unsupported` leaves
    /// every piece in the iterator.
    unsafe fn copy_list(&self, _pieces: &mut dyn Iterator<Item = Piece>, _table: usize) -> Result {
        unsupported("lists of copies")
    }

    /// One side is this queue's context, and the other a peer of it.
    unsafe fn copy_between(
        &self,
        _dst: (&dyn Context, Place),
        _src: (&dyn Context, Place),
        _size: usize,
    ) -> Result {
        unsupported("peers")
    }

    /// `size` is a multiple of the pattern's.
    unsafe fn fill(&self, dst: Place, size: usize, pattern: &[u8]) -> Result;

    /// Takes or gives up the right to use an imported buffer.
    unsafe fn hold_import(&self, _buffer: Place, _hold: bool) -> Result {
        Ok(())
    }

    /// The first failure of a job since this was last asked. Until then, timed fences behind that job
    /// report it too. Other fences pass, and later work runs.
    fn take_failure(&self) -> Result {
        Ok(())
    }

    /// Runs host code in turn.
    fn run(&self, _job: Box<dyn FnOnce() -> Result + Send>) -> Result {
        unsupported("host jobs")
    }

    /// A fence behind everything queued so far.
    fn record(&self) -> Result<Arc<dyn Fence>>;

    /// The same, for `Fence::seconds_since`.
    fn record_timed(&self) -> Result<Arc<dyn Fence>>;

    /// Makes later work wait for `fence`. False if this queue cannot wait for such a fence.
    fn wait(&self, fence: &Arc<dyn Fence>) -> Result<bool>;

    /// True only if nothing is left to run. False is always allowed.
    fn is_idle(&self) -> bool {
        false
    }

    fn finish(&self) -> Result;
}

/// A place in a queue.
pub trait Fence: Any + Send + Sync {
    fn is_done(&self) -> Result<bool>;

    fn wait(&self) -> Result;

    /// Both fences are timed, done, and of one context.
    fn seconds_since(&self, start: &dyn Fence) -> Result<f64>;

    /// Whether it passes at the same moment as the fence before it in its queue, which is then needless.
    fn passes_with(&self, _earlier: &dyn Fence) -> bool {
        false
    }
}

/// Reports a wait's failure, but repeats it first. Memory is reused after a wait, so it must not end
/// early on a passing failure; a device that keeps failing runs nothing any more.
pub fn retry_wait(mut wait: impl FnMut() -> Result) -> Result {
    wait().inspect_err(|_| drop(wait().or_else(|_| wait())))
}

/// The concrete type behind one of the traits above, where the layers above guarantee it.
fn concrete<T: Any>(object: &dyn Any) -> &T {
    object.downcast_ref().expect("objects of two frameworks were mixed")
}
