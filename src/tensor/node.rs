//! A pool that makes room by evicting tensors.

use super::storage::{RoomKey, Storage};
use crate::error::{Result, Status};
use crate::framework::Space;
use crate::memory::{Block, Engine, PoolOwner, Request};
use crate::stream::{Point, Stream};
use crate::sync::Mutex;
use crate::sys::process::PerProcess;
use once_cell::sync::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// When a room was last known to be used, then its storage's address and its id.
pub(super) type Listing = (u64, usize, u64);

/// The stamp of a room that cannot be evicted: imported memory, or one whose loans have not ended.
pub(super) const PARKED: u64 = u64::MAX;

/// A room's storage and range.
type Listed = (Weak<Storage>, Range<usize>);
/// A room that is being evicted, and the point behind its copies.
type Leaving = (Weak<Storage>, RoomKey, Point);

pub struct MemoryNode {
    /// Oldest first. A use only stamps its room, which is listed anew when it comes up for eviction.
    pub(super) rooms: Mutex<BTreeMap<Listing, Listed>>,
    /// Evictions whose copy runs on `thread`, and whose room goes once that has succeeded.
    pub(super) leaving: Mutex<VecDeque<Leaving>>,
    clock: AtomicU64,
    pub evicted_bytes: AtomicU64,
    /// No backend names it any more.
    pub(super) is_closed: AtomicBool,
    /// It is closed and its context is the caller's, so rooms leave as soon as they can.
    pub(super) is_departing: AtomicBool,
    /// It only holds what others have evicted.
    pub(super) is_spill: bool,
    spill: OnceCell<Arc<MemoryNode>>,
    inbound: OnceCell<Stream>,
    outbound: OnceCell<Stream>,
    thread: OnceCell<Stream>,
    pub pool: PoolOwner,
}

static NODES: PerProcess<Mutex<Vec<Weak<MemoryNode>>>> = PerProcess::new();

impl MemoryNode {
    pub fn new(engine: Arc<Engine>, limit: Option<usize>) -> Arc<Self> {
        let node = Self::build(engine, limit, false);
        let mut nodes = NODES.get().lock();
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(&node));
        node
    }

    fn build(engine: Arc<Engine>, limit: Option<usize>, is_spill: bool) -> Arc<Self> {
        Arc::new(Self {
            rooms: Mutex::default(),
            leaving: Mutex::default(),
            clock: 0.into(),
            evicted_bytes: 0.into(),
            is_closed: false.into(),
            is_departing: false.into(),
            is_spill,
            spill: OnceCell::new(),
            inbound: OnceCell::new(),
            outbound: OnceCell::new(),
            thread: OnceCell::new(),
            pool: PoolOwner::new(engine, limit),
        })
    }

    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        &self.pool.engine
    }

    #[inline]
    pub fn check_stream(&self, stream: Option<&Stream>) -> Result {
        let other = stream
            .map(|stream| stream.timeline().context())
            .filter(|other| !Arc::ptr_eq(other, &self.engine().context));
        other.map_or(Ok(()), |other| {
            Err(error!(
                WrongBackend,
                "the stream is on {}, not in this context of {}",
                other.device(),
                self.engine().device
            ))
        })
    }

    /// Tells nodes apart for as long as they live.
    #[inline]
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    /// Threads that race may get the same time, which only blurs the order of eviction.
    #[inline]
    pub(super) fn tick(&self) -> u64 {
        let now = self.clock.load(Relaxed) + 1;
        self.clock.store(now, Relaxed);
        now
    }

    /// Host memory for this node's tensors, outside its limit.
    pub(super) fn spill(&self) -> &Arc<Self> {
        self.spill.get_or_init(|| Self::build(Engine::native().clone(), None, true))
    }

    fn stream<'a>(&self, slot: &'a OnceCell<Stream>, engine: &Engine) -> Result<&'a Stream> {
        slot.get_or_try_init(|| engine.new_stream(&self.pool.streams, None))
    }

    pub(super) fn inbound(&self) -> Result<&Stream> {
        self.stream(&self.inbound, self.engine())
    }

    pub(super) fn outbound(&self) -> Result<&Stream> {
        self.stream(&self.outbound, self.engine())
    }

    pub(super) fn thread(&self) -> Result<&Stream> {
        self.stream(&self.thread, Engine::native())
    }

    pub fn allocate(self: &Arc<Self>, request: Request) -> Result<Block> {
        let may_fit = request.space == Space::Device && request.size <= self.pool.capacity();
        loop {
            match self.pool.allocate(request) {
                Err(error) if error.status() == Status::OutOfMemory && may_fit => {}
                result => return result,
            }
            if !self.make_room(request.size)? {
                // Another thread may have evicted the last room meanwhile.
                return self.pool.allocate(request);
            }
        }
    }

    /// Evicts one room: this node's, or if the device itself is full, another's on it.
    fn make_room(self: &Arc<Self>, size: usize) -> Result<bool> {
        if self.evict_oldest()? {
            return Ok(true);
        }
        if self.engine().device.traits.shares_host_memory || !self.pool.is_within_limit(size) {
            return Ok(false);
        }
        let nodes: Vec<_> = NODES.get().lock().iter().filter_map(Weak::upgrade).collect();
        let mut neighbours = nodes.iter().filter(|node| Arc::ptr_eq(node.engine(), self.engine()));
        neighbours.try_fold(false, |has_evicted, node| Ok(has_evicted || node.evict_oldest()?))
    }

    pub fn synchronize(self: &Arc<Self>) -> Result {
        let (own, default) = (self.pool.streams.synchronize(), self.engine().streams.synchronize());
        own.and(default).and(self.finish_evictions(true).map(drop))
    }

    pub fn trim(self: &Arc<Self>) -> Result {
        self.finish_evictions(true)?;
        self.pool.trim();
        self.spill.get().inspect(|spill| spill.pool.trim());
        self.engine().trim();
        Ok(())
    }

    pub(super) fn listed_rooms(&self) -> Vec<(Arc<Storage>, RoomKey)> {
        let rooms = self.rooms.lock();
        let room = |(listing, (storage, range)): (&Listing, &Listed)| {
            Some((storage.upgrade()?, RoomKey { range: range.clone(), id: listing.2 }))
        };
        rooms.iter().filter_map(room).collect()
    }

    /// The size and label of each tensor's room, and whether its memory is adopted.
    pub fn describe_rooms(&self) -> Vec<(usize, Option<Box<str>>, bool)> {
        let describe = |(storage, key): (Arc<Storage>, RoomKey)| {
            let is_home = storage.state.lock().rooms.get_mut(&key.range, key.id)?.is_home();
            Some((key.range.len(), storage.label(), is_home))
        };
        self.listed_rooms().into_iter().filter_map(describe).collect()
    }
}
