//! A started device, and what all backends on it share.
#![allow(unsafe_code)]

use super::heap::{Heap, Policy, WaitMode};
use super::submission::SpareQueue;
use super::{LARGEST_STAGING, Pool};
use crate::error::Result;
use crate::framework::native::{self, Native};
use crate::framework::{Context, Device, Framework, Pace, Queue, Space};
use crate::stream::{Stream, StreamSet, Timeline};
use crate::sync::{Mutex, SpinLock, rank};
use crate::sys::process::PerProcess;
use crate::sys::stack::with_usual_room;
use once_cell::sync::OnceCell;
use std::any::Any;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

/// Each slab holds the largest ring and a few small leases, and all of them less than 128 MiB.
const STAGING: Policy = Policy::Fixed { slab: LARGEST_STAGING + (8 << 20), slabs: 3 };

/// What the layer above keeps for each engine.
pub trait EngineState: Any + Send + Sync {
    /// Gives its idle memory back to the driver.
    fn release_idle(&self);
}

pub struct Engine {
    pub device: &'static Device,
    state: OnceCell<Box<dyn EngineState>>,
    pub(super) staging: Arc<Heap>,
    pub(super) scratch: Arc<Heap>,
    #[expect(clippy::vec_box, reason = "each call moves one out and back")]
    pub(super) spare_queues: SpinLock<Vec<Box<SpareQueue>>>,
    default_stream: OnceCell<Option<Stream>>,
    whole_device: OnceCell<Option<Stream>>,
    zeroing_stream: OnceCell<Stream>,
    pub streams: Arc<StreamSet>,
    stream_count: Arc<AtomicUsize>,
    /// The pools that have an owner.
    pools: Mutex<Vec<Weak<Pool>>, { rank::CATALOG }>,
    pub context: Arc<dyn Context>,
}

struct Engines {
    native: Arc<Engine>,
    others: Mutex<Vec<Weak<Engine>>, { rank::CATALOG }>,
}

impl Default for Engines {
    fn default() -> Self {
        Self { native: Engine::new(native::device(), Arc::new(Native)), others: Mutex::default() }
    }
}

static ENGINES: PerProcess<Engines> = PerProcess::new();

impl Engine {
    fn new(device: &'static Device, context: Arc<dyn Context>) -> Arc<Self> {
        with_usual_room(|| {
            Arc::new(Self {
                device,
                state: OnceCell::new(),
                staging: Heap::new(context.clone(), Space::Pinned, STAGING).into(),
                scratch: Heap::new(context.clone(), Space::Device, Policy::Growing { limit: None }).into(),
                spare_queues: SpinLock::default(),
                default_stream: OnceCell::new(),
                whole_device: OnceCell::new(),
                zeroing_stream: OnceCell::new(),
                streams: Arc::default(),
                stream_count: Arc::default(),
                pools: Mutex::default(),
                context,
            })
        })
    }

    /// Copies between any two kinds of host memory run here.
    pub fn native() -> &'static Arc<Self> {
        &ENGINES.get().native
    }

    /// The engine for `device` in a raw context.
    ///
    /// # Safety
    /// The context holds the device, and outlives the result.
    pub unsafe fn open(device: &'static Device, context: usize) -> Result<Arc<Self>> {
        if device.framework == Framework::Native {
            return Ok(Self::native().clone());
        }
        // Dropped after the lock, since the last reference to an engine may be among them.
        let mut open = Vec::new();
        let mut engines = ENGINES.get().others.lock();
        open.extend(engines.iter().filter_map(Weak::upgrade));
        engines.retain(|engine| engine.strong_count() > 0);
        let is_it = |engine: &&Arc<Self>| {
            std::ptr::eq(engine.device, device)
                && engine.context.raw() == context
                && engine.context.is_alive()
        };
        if let Some(engine) = open.iter().find(is_it) {
            return Ok(engine.clone());
        }
        // SAFETY: the caller's promise is the same.
        let engine = Self::new(device, unsafe { device.open(context) }?);
        engines.push(Arc::downgrade(&engine));
        Ok(engine)
    }

    /// A stream that belongs to `set`, on a new queue unless one is given.
    pub fn new_stream(&self, set: &Arc<StreamSet>, queue: Option<Box<dyn Queue>>) -> Result<Stream> {
        let queue = queue.map_or_else(|| self.context.new_queue(Pace::Background), Ok)?;
        Stream::new(self.context.clone(), queue, self.stream_count.clone(), set.clone())
    }

    /// A stream that does not count among the program's, whose number decides how often they are fenced.
    fn own_stream(&self, queue: Box<dyn Queue>, set: &Arc<StreamSet>) -> Result<Stream> {
        Stream::new(self.context.clone(), queue, Arc::default(), set.clone())
    }

    /// Where the caller's own work goes: on its stream, or else on the framework's default one.
    pub fn timeline_for<'a>(&'a self, stream: Option<&'a Stream>) -> Result<Option<&'a Timeline>> {
        stream.map_or_else(|| self.default_timeline(), |stream| Ok(Some(stream.timeline())))
    }

    /// Where callers that name no stream put their own work, if the framework has such a place.
    pub fn default_timeline(&self) -> Result<Option<&Timeline>> {
        let open = || self.context.default_queue().map(|queue| self.own_stream(queue, &self.streams));
        Ok(self.default_stream.get_or_try_init(|| open().transpose())?.as_ref().map(Stream::timeline))
    }

    /// Stands for every stream of the context, if the framework can wait for them all. It is in a set
    /// of its own, so that synchronizing a backend does not wait for other people's work.
    pub fn whole_device(&self) -> Result<Option<&Timeline>> {
        let open = || self.context.whole_device_queue().map(|queue| self.own_stream(queue, &Arc::default()));
        Ok(self.whole_device.get_or_try_init(|| open().transpose())?.as_ref().map(Stream::timeline))
    }

    /// Where memory is zeroed when that must not happen on its first user's stream.
    pub fn zeroing_timeline(&self) -> Result<&Timeline> {
        let open = || self.own_stream(self.context.new_queue(Pace::Background)?, &self.streams);
        self.zeroing_stream.get_or_try_init(open).map(Stream::timeline)
    }

    /// Made on first use. Every caller names the same type.
    pub fn state<T: EngineState + Default>(&self) -> &T {
        let state: &dyn Any = &**self.state.get_or_init(|| Box::new(T::default()));
        state.downcast_ref().expect("an engine has one type of state")
    }

    pub(super) fn add_pool(&self, pool: &Arc<Pool>) {
        self.pools.lock().push(Arc::downgrade(pool));
    }

    pub(super) fn remove_pool(&self, pool: &Arc<Pool>) {
        let mut pools = self.pools.lock();
        pools.retain(|other| other.as_ptr() != Arc::as_ptr(pool));
        if pools.is_empty() {
            drop(pools);
            self.release_idle(WaitMode::Poll);
        }
    }

    fn release_idle(&self, wait_mode: WaitMode) {
        self.scratch.trim(wait_mode);
        self.staging.trim(wait_mode);
        if let Some(state) = self.state.get() {
            state.release_idle();
        }
        self.streams.sweep();
    }

    /// Returns the engine's own idle memory to the driver.
    pub fn trim(&self) {
        self.release_idle(WaitMode::Poll);
        self.context.finish_releases();
    }

    /// Returns all idle memory on the device to the driver, which has refused something.
    pub fn return_all_idle(&self) {
        self.context.finish_releases();
        self.pools().iter().for_each(|pool| pool.return_idle(WaitMode::Wait));
        self.release_idle(WaitMode::Wait);
    }

    /// The same from inside an operation, for which other streams may be waiting.
    pub fn return_finished_idle(&self) {
        self.pools().iter().for_each(|pool| pool.on_device.return_idle(WaitMode::Poll));
        self.context.finish_releases();
    }

    fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Engine {
    /// Leaves nothing to release, since the program may destroy a context that it lent.
    fn drop(&mut self) {
        self.release_idle(WaitMode::Wait);
        self.context.finish_releases();
    }
}
