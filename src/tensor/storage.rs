//! The lock around a tensor's state, and the loop that takes a request from plan to commit.

use super::moves::{self, Background, MoveMode, Purpose, ReplicaMemory};
use super::state::{Event, JobId, ReplicaId, Request, Step, Turn};
use super::{MemoryNode, with_room};
use crate::error::{Result, catch_panic};
use crate::framework::retry_wait;
use crate::memory::{Allocation, Engine, Ownership};
use crate::sync::{Notifier, SpinGuard, SpinLock, rank};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

/// Most waits are for a small move, which ends sooner than a sleeping thread wakes.
const SPIN_TIME: Duration = Duration::from_micros(20);

pub type State = super::state::State<ReplicaMemory>;
type Guard<'a> = SpinGuard<'a, State, { rank::TENSOR }>;

/// What a tensor shares with its slices. Eviction and reports hold it too, so it is the count of
/// handles in the state, and not this object's life, that says when the tensor is gone.
pub struct Storage {
    state: SpinLock<State, { rank::TENSOR }>,
    /// Grows whenever a request that waits should plan again.
    progress: AtomicU64,
    has_progress: Notifier,
    pub is_read_only: bool,
    details: SpinLock<Details>,
}

#[derive(Default)]
struct Details {
    label: Option<Box<str>>,
    producer: Option<Ownership>,
    import: Option<Arc<Allocation>>,
}

/// How the steps of a plan are taken.
pub struct Executor<'a> {
    pub mode: MoveMode<'a>,
    /// Whether to wait for other threads' work on the same bytes, or to give up.
    pub waits: bool,
    pub allocate: &'a dyn Fn(&Range<usize>) -> Result<ReplicaMemory>,
    pub purpose: Purpose<'a>,
}

impl Executor<'_> {
    /// For plans that only move bytes between replicas that exist.
    pub const BLOCKING: Self = Self {
        mode: MoveMode::Blocking,
        waits: true,
        allocate: &|_| Err(error!(Internal, "the plan asked for a replica")),
        purpose: Purpose::Request,
    };
}

impl Storage {
    #[expect(clippy::new_ret_no_self, reason = "a storage begins with one handle")]
    pub fn new(is_read_only: bool) -> StorageHandle {
        let (state, (progress, has_progress, details)) = (SpinLock::new(State::new()), Default::default());
        StorageHandle::counted(Arc::new(Self { state, progress, has_progress, is_read_only, details }))
    }

    /// A storage whose home is the producer's memory, which counts as `node`'s.
    pub fn import(
        allocation: Arc<Allocation>,
        node: &Arc<MemoryNode>,
        producer: Ownership,
        is_read_only: bool,
    ) -> StorageHandle {
        let (storage, size) = (Self::new(is_read_only), allocation.size);
        if size > 0 {
            let memory = ReplicaMemory::new(allocation.clone(), node, &storage, 0);
            storage.with_state(|state| state.import(memory, size));
            allocation.set_importer(Arc::<Self>::downgrade(&storage));
        }
        *storage.details.lock() = Details { label: None, import: Some(allocation), producer: Some(producer) };
        storage
    }

    pub fn imported_memory(&self) -> Option<Arc<Allocation>> {
        self.details.lock().import.clone()
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.details.lock().label.clone()
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        self.details.lock().label = label;
    }

    pub fn make_exclusive(self: &Arc<Self>, range: &Range<usize>) -> Result {
        if range.is_empty() || !self.with_state(|state| state.make_exclusive(range)) {
            return Ok(());
        }
        let mut details = self.details.lock();
        let producer = details.producer.take().zip(details.import.clone());
        drop(details);
        producer.map_or(Ok(()), |(producer, allocation)| producer.end_for_producer(&allocation))
    }

    #[inline]
    pub fn with_state<R>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.unlock(state);
        result
    }

    /// For changes that make no events. It never waits, so a shard may be held.
    #[inline]
    pub fn try_with_state<R>(&self, change: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        change(&mut *self.state.try_lock()?)
    }

    #[inline]
    fn unlock(self: &Arc<Self>, state: Guard) {
        if state.has_events() {
            self.publish_and_unlock(state);
        }
    }

    /// The order of eviction changes under the lock, so that it always agrees with the state.
    #[inline(never)]
    fn publish_and_unlock(self: &Arc<Self>, mut state: Guard) {
        let (mut removed, mut has_progress) = (Vec::new(), false);
        for event in state.take_events() {
            match event {
                Event::Listed { memory, replica, from, to } => memory.list(self, replica, from, to),
                Event::Removed { memory, replica, from } => removed.push(memory.unlist(self, replica, from)),
                Event::Progress => has_progress = true,
            }
        }
        if has_progress {
            self.progress.fetch_add(1, SeqCst);
        }
        drop(state);
        drop(removed);
        if has_progress {
            self.has_progress.notify_all();
        }
    }

    /// Takes the steps that `plan` asks for until it is done. None if the executor gave up, or left
    /// a job to the background.
    pub fn run<R>(
        self: &Arc<Self>,
        executor: &Executor,
        mut plan: impl FnMut(&mut State, Turn) -> Result<Step<ReplicaMemory, R>>,
    ) -> Result<Option<R>> {
        // Declared first, so that memory which is not needed after all is freed with no lock held.
        let (mut allocated_for, mut allocated) = (Vec::new(), Vec::new());
        let (mut state, mut turn, mut ticket) = (self.state.lock(), Turn::LAST, None);
        let result = loop {
            let step = plan(&mut state, turn);
            if !matches!(step, Ok(Step::Wait(_))) {
                state.leave_line(&mut ticket);
            }
            match step {
                Err(error) => break Err(error),
                Ok(Step::Done(value)) => break Ok(Some(value)),
                Ok(Step::Wait(_)) if !executor.waits => break Ok(None),
                Ok(Step::Wait(range)) => {
                    turn = state.wait_in_line(&mut ticket, range.clone());
                    self.wait(state, &range);
                    state = self.state.lock();
                }
                Ok(Step::Allocate(ranges)) if ranges == allocated_for => {
                    for (range, memory) in allocated_for.drain(..).zip(allocated.drain(..)) {
                        state.add_replica(memory, range);
                    }
                }
                Ok(Step::Allocate(ranges)) => {
                    self.unlock(state);
                    allocated.clear();
                    allocated = ranges.iter().map(executor.allocate).collect::<Result<_>>()?;
                    allocated_for = ranges;
                    state = self.state.lock();
                }
                Ok(Step::Run(job)) => {
                    self.unlock(state);
                    let mode = if job.moves_loans { MoveMode::Blocking } else { executor.mode };
                    let outcome = catch_panic(|| moves::execute(job.moves, mode, executor.purpose));
                    if let (Ok(Some(background)), MoveMode::Background(node)) = (&outcome, mode) {
                        self.with_state(|state| state.detach(&job.id, background.clone()));
                        node.note_background_job(self, job.id, background.clone());
                        return Ok(None);
                    }
                    state = self.state.lock();
                    state.commit(&job.id, outcome.is_ok());
                    if let Err(error) = outcome {
                        break Err(error);
                    }
                    // What it has fetched must not be taken away by those who waited meanwhile.
                    turn = Turn::FIRST;
                }
            }
        };
        self.unlock(state);
        result
    }

    /// Unlocks, and returns when something has changed that may concern `range`.
    fn wait(self: &Arc<Self>, state: Guard, range: &Range<usize>) {
        let (job, seen) = (state.background_job(range), self.progress.load(SeqCst));
        self.unlock(state);
        match job {
            Some((id, background)) => self.finish_job(&id, &background),
            None => self.has_progress.wait_until(SPIN_TIME, || self.progress.load(SeqCst) != seen),
        }
    }

    pub fn finish_job(self: &Arc<Self>, id: &JobId, background: &Background) {
        let has_succeeded = background.wait();
        self.with_state(|state| state.commit(id, has_succeeded));
    }

    /// Those on which it has a replica.
    fn engines(self: &Arc<Self>) -> impl Iterator<Item = Arc<Engine>> {
        self.with_state(|state| state.memory_on_each_node())
            .into_iter()
            .map(|memory| memory.node.engine().clone())
    }

    /// Gets a replica on `node` ready for the request, and calls `grant` with it under the lock.
    pub fn access<R>(
        self: &Arc<Self>,
        request: &Request,
        node: &Arc<MemoryNode>,
        mode: MoveMode,
        grant: impl Fn(&mut State, ReplicaId) -> R,
    ) -> Result<Option<R>> {
        let allocate = |range: &Range<usize>| {
            if let Some(history) = self.with_state(|state| state.history_of_evicted(node.describe(), range)) {
                node.order.note_return(history);
            }
            self.compact(range, node);
            Ok(ReplicaMemory::of_block(node.allocate(moves::request_for(range))?, node, self, range))
        };
        let executor = Executor { mode, allocate: &allocate, ..Executor::BLOCKING };
        let plan = |state: &mut State, turn| {
            Ok(state.plan_access(request, turn)?.map(|replica| grant(state, replica)))
        };
        with_room(|| self.engines().chain([node.engine().clone()]), || self.run(&executor, plan))
    }

    /// Runs a plan that brings bytes back to their owner. Nothing else would, so it is tried again.
    pub fn write_back(
        self: &Arc<Self>,
        plan: impl Fn(&mut State) -> Result<Step<ReplicaMemory, ()>>,
    ) -> Result {
        let mut result = Ok(());
        let _ = retry_wait(|| {
            result = with_room(|| self.engines(), || self.run(&Executor::BLOCKING, |state, _| plan(state)))
                .map(drop);
            result.clone()
        });
        result.map_err(|error| error.during("writing a tensor back to its owner's memory"))
    }

    pub fn remove_handle(self: &Arc<Self>) -> Result {
        if self.with_state(State::remove_handle) { self.close() } else { Ok(()) }
    }

    /// Follows the last handle, on its thread.
    #[inline(never)]
    pub fn close(self: &Arc<Self>) -> Result {
        let details = std::mem::take(&mut *self.details.lock());
        let result = if details.import.is_some() { self.write_back(State::plan_close) } else { Ok(()) };
        self.with_state(State::clear);
        // The producer's deleter comes last, since it may destroy a context that the nodes borrow.
        drop(details);
        result
    }
}

/// A reference to a storage that counts as one of its handles, until it is closed or dropped.
pub struct StorageHandle {
    storage: Arc<Storage>,
    is_open: AtomicBool,
}

impl StorageHandle {
    /// For a handle that the state has counted already.
    pub fn counted(storage: Arc<Storage>) -> Self {
        Self { storage, is_open: true.into() }
    }

    pub fn another(&self) -> Result<Self> {
        self.with_state(State::add_handle).map(|()| Self::counted(self.storage.clone()))
    }

    pub fn close(&self) -> Result {
        if self.is_open.swap(false, SeqCst) { self.storage.remove_handle() } else { Ok(()) }
    }
}

impl std::ops::Deref for StorageHandle {
    type Target = Arc<Storage>;
    #[inline]
    fn deref(&self) -> &Arc<Storage> {
        &self.storage
    }
}

impl Drop for StorageHandle {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure.
        let _ = self.close();
    }
}
