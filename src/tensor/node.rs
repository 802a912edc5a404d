//! One backend's memory on one device: a pool that makes room by evicting tensors.

use super::moves::{Background, MoveStreams};
use super::order::EvictionOrder;
use super::shortage::ShortageHook;
use super::state::{JobId, Node, NodeKind};
use super::storage::Storage;
use crate::error::Result;
use crate::framework::Framework;
use crate::memory::{Engine, Policy, PoolOwner};
use crate::stream::Stream;
use crate::sync::{Mutex, rank};
use crate::sys::process::PerProcess;
use crate::sys::stack::with_usual_room;
use once_cell::sync::OnceCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

/// A prefetch or an eviction that runs on one of the node's threads, and is still to be committed.
type BackgroundJob = (Weak<Storage>, JobId, Background);

pub struct MemoryNode {
    pub(super) order: EvictionOrder,
    pub(super) hook: Arc<ShortageHook>,
    /// No backend names it any more.
    is_orphaned: AtomicBool,
    /// Its context is the caller's, who may destroy it once the backend is freed.
    pub(super) is_borrowed: bool,
    kind: NodeKind,
    pub evicted_bytes: AtomicU64,
    /// Oldest first.
    background_jobs: Mutex<VecDeque<BackgroundJob>, { rank::CATALOG }>,
    spill: OnceCell<Arc<MemoryNode>>,
    pub(super) streams: MoveStreams,
    pub pool: PoolOwner,
}

/// Each backend's node, beside the address of its engine.
type Nodes = Vec<(usize, Weak<MemoryNode>)>;

static NODES: PerProcess<Mutex<Nodes, { rank::CATALOG }>> = PerProcess::new();

impl MemoryNode {
    pub fn new(engine: Arc<Engine>, policy: Policy, hook: Arc<ShortageHook>, is_borrowed: bool) -> Arc<Self> {
        let kind =
            if engine.device.framework == Framework::Native { NodeKind::Host } else { NodeKind::Device };
        let node = Self::build(engine, policy, hook, kind, is_borrowed);
        let mut nodes = NODES.get().lock();
        nodes.retain(|(_, node)| node.strong_count() > 0);
        nodes.push((Arc::as_ptr(node.engine()) as usize, Arc::downgrade(&node)));
        node
    }

    fn build(
        engine: Arc<Engine>,
        policy: Policy,
        hook: Arc<ShortageHook>,
        kind: NodeKind,
        is_borrowed: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            order: EvictionOrder::default(),
            hook,
            is_orphaned: false.into(),
            is_borrowed,
            kind,
            evicted_bytes: 0.into(),
            background_jobs: Mutex::default(),
            spill: OnceCell::new(),
            streams: MoveStreams::default(),
            pool: with_usual_room(|| PoolOwner::new(engine, policy)),
        })
    }

    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        &self.pool.engine
    }

    #[inline]
    pub fn check_stream(&self, stream: Option<&Stream>) -> Result {
        let Some(timeline) = stream.map(Stream::timeline) else { return Ok(()) };
        ensure!(
            timeline.is_on(&self.engine().context),
            WrongBackend,
            "the stream is on {}, not in this context of {}",
            timeline.context().device(),
            self.engine().device
        );
        Ok(())
    }

    /// Tells nodes apart for as long as they live.
    #[inline]
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub(super) fn describe(&self) -> Node {
        let device = self.engine().device;
        let hardware =
            device.uuid.map_or(std::ptr::from_ref(device) as u64, |uuid| u128::from_ne_bytes(uuid) as u64);
        Node { id: self.id(), kind: self.kind, hardware }
    }

    #[inline]
    pub(super) fn is_orphaned(&self) -> bool {
        self.is_orphaned.load(SeqCst)
    }

    /// Host memory for this node's tensors, outside its limit.
    pub(super) fn spill(&self) -> &Arc<Self> {
        let policy = Policy::Growing { limit: None };
        self.spill.get_or_init(|| {
            Self::build(Engine::native().clone(), policy, Arc::default(), NodeKind::Spill, false)
        })
    }

    pub(super) fn note_background_job(&self, storage: &Arc<Storage>, id: JobId, background: Background) {
        self.background_jobs.lock().push_back((Arc::downgrade(storage), id, background));
    }

    /// Commits the background jobs that `is_due`, up to the first that is not. True if there was one.
    fn commit_jobs(&self, is_due: impl Fn(&Background) -> bool) -> bool {
        let jobs = self.background_jobs.lock();
        let due: Vec<_> = jobs.iter().take_while(|job| is_due(&job.2)).cloned().collect();
        drop(jobs);
        for (storage, id, background) in &due {
            storage.upgrade().inspect(|storage| storage.finish_job(id, background));
            // Only now, so that a thread which synchronizes meanwhile waits for it too.
            let mut jobs = self.background_jobs.lock();
            if jobs.front().is_some_and(|job| job.2.is_same(background)) {
                jobs.pop_front();
            }
        }
        !due.is_empty()
    }

    pub(super) fn commit_finished_jobs(&self) -> bool {
        self.commit_jobs(Background::is_over)
    }

    /// Those of every backend on the engine.
    pub(super) fn all_on(engine: &Arc<Engine>) -> Vec<Arc<Self>> {
        let (engine, nodes) = (Arc::as_ptr(engine) as usize, NODES.get().lock().clone());
        nodes.iter().filter(|node| node.0 == engine).filter_map(|node| node.1.upgrade()).collect()
    }

    pub(super) fn neighbours(&self) -> Vec<Arc<Self>> {
        let mut nodes = Self::all_on(self.engine());
        nodes.retain(|node| node.id() != self.id());
        nodes
    }

    pub fn synchronize(self: &Arc<Self>) -> Result {
        let (own, default) = (self.pool.streams.synchronize(), self.engine().streams.synchronize());
        self.commit_jobs(|_| true);
        own.and(default)
    }

    pub fn trim(self: &Arc<Self>) -> Result {
        self.commit_jobs(|_| true);
        // Graphs give their memory back through this.
        self.engine().context.finish_releases();
        self.pool.trim();
        self.spill.get().inspect(|spill| spill.pool.trim());
        self.engine().trim();
        Ok(())
    }

    /// For when no backend names the node any more.
    pub fn orphan(self: &Arc<Self>) {
        self.is_orphaned.store(true, SeqCst);
        self.commit_finished_jobs();
        for (storage, replica) in self.order.replicas() {
            storage.leave_if_orphaned(replica, self);
        }
    }

    /// The size and label of each replica, and whether its memory is adopted.
    pub fn describe_replicas(&self) -> Vec<(usize, Option<Box<str>>, bool)> {
        let describe = |(storage, id): (Arc<Storage>, _)| {
            let (size, is_adopted) = storage.with_state(|state| {
                let (memory, range) = state.replica(id, self.describe())?;
                Some((range.len(), memory.allocation.is_adopted()))
            })?;
            Some((size, storage.label(), is_adopted))
        };
        self.order.replicas().into_iter().filter_map(describe).collect()
    }
}
