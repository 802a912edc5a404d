//! Ranges of a tensor that stay on one node for as long as they are held.

use super::moves::{MoveMode, ReplicaMemory, request_for};
use super::state::{LoanId, ReplicaId, Request, Step};
use super::storage::{Executor, State, Storage, StorageHandle};
use super::{MemoryNode, Tensor};
use crate::error::Result;
use crate::framework::Owner;
use crate::memory::{Access, Allocation, Anchorage, View};
use crate::registry::Handle;
use std::ops::Range;
use std::sync::Arc;

/// A loan's memory, and its offset there.
type Located = (Arc<Allocation>, usize);

#[inline]
fn plan_use(state: &mut State, id: LoanId, fixes: bool) -> Step<ReplicaMemory, Located> {
    state.plan_use(id, fixes).map(|offset| (state.memory_of(id).allocation.clone(), offset))
}

impl Storage {
    fn begin_use(self: &Arc<Self>, id: LoanId, fixes: bool) -> Result<Located> {
        if let Step::Done(located) = self.with_state(|state| plan_use(state, id, fixes)) {
            return Ok(located);
        }
        let located = self.run(&Executor::BLOCKING, |state, _| Ok(plan_use(state, id, fixes)))?;
        Ok(located.expect("the executor waits"))
    }

    /// Ends a loan and its handle. `last_change` runs under the same lock. If nobody hears of a failed
    /// write-back, the bytes are kept for the next one.
    #[inline]
    fn end_loan(
        self: &Arc<Self>,
        id: LoanId,
        is_heard: bool,
        last_change: impl FnOnce(&mut State),
    ) -> Result {
        let mut rest = None;
        let is_last = self.with_state(|state| {
            last_change(state);
            rest = state.end_loan(id);
            rest.is_none() && state.remove_handle()
        });
        match rest {
            Some((replica, memory, range)) => self.finish_loan(replica, memory, &range, is_heard),
            None if is_last => self.close(),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn finish_loan(
        self: &Arc<Self>,
        replica: ReplicaId,
        memory: ReplicaMemory,
        range: &Range<usize>,
        is_heard: bool,
    ) -> Result {
        let ReplicaMemory { node, allocation } = memory;
        drop(allocation);
        let written_back = self.write_back(|state| state.plan_write_back(range));
        if written_back.is_err() && is_heard {
            self.with_state(|state| state.abandon_write_back(range));
        }
        self.leave_if_orphaned(replica, &node);
        drop(node);
        written_back.and(self.remove_handle())
    }
}

impl Tensor {
    /// The tensor is not empty.
    #[inline(never)]
    fn lend(&self, node: &Arc<MemoryNode>, access: Access, defers: bool) -> Result<LoanId> {
        let (reads, writes) = (access != Access::Discard, access.writes());
        if writes && let Some(import) = self.storage.imported_memory() {
            ensure!(
                !import.has_rival_import(&self.range, std::ptr::eq(import.pool(), &*node.pool)),
                Busy,
                "another import of bytes {:?} of this memory is on loan for writing, and one write-back \
                 would undo the other; import the memory once, and slice that tensor",
                self.range
            );
        }
        let request = Request { range: self.range.clone(), node: node.describe(), reads, writes };
        let grant = |state: &mut State, replica| state.lend(&request, replica, defers);
        Ok(self.storage.access(&request, node, MoveMode::Blocking, grant)?.expect("the moves block"))
    }

    fn check_access(&self, access: Access) -> Result {
        ensure!(
            !access.writes() || !self.storage.is_read_only,
            ReadOnly,
            "the tensor was imported as read-only"
        );
        Ok(())
    }

    /// Lends the bytes on `node`. For a write, copies elsewhere are outdated from now on.
    pub fn acquire(&self, node: &Arc<MemoryNode>, access: Access) -> Result<Loan> {
        self.check_access(access)?;
        let lent = if self.range.is_empty() {
            Lent::Nothing { memory: empty_allocation(node)?, _tensor: self.storage.another()? }
        } else {
            Lent::Bytes(self.lend(node, access, false)?)
        };
        Ok(Loan { storage: Arc::clone(&self.storage), lent, size: self.range.len(), access })
    }

    /// `acquire`, if the request repeats the latest one. It never waits, so a shard may be held.
    #[inline]
    pub fn try_acquire_again(&self, node: &MemoryNode, access: Access) -> Option<Loan> {
        let id =
            self.storage.try_with_state(|state| state.lend_again(&self.range, node.id(), access.writes()))?;
        Some(Loan {
            storage: Arc::clone(&self.storage),
            lent: Lent::Bytes(id),
            size: self.range.len(),
            access,
        })
    }

    /// Like `acquire`, but copies elsewhere stay valid unless the launch starts.
    pub fn lend_to_launch(&self, node: &Arc<MemoryNode>, access: Access) -> Result<LaunchLoan<'_>> {
        self.check_access(access)?;
        let (id, located) = if self.range.is_empty() {
            (None, Some((empty_allocation(node)?, 0)))
        } else {
            (Some(self.lend(node, access, true)?), None)
        };
        Ok(LaunchLoan { storage: &self.storage, id, located })
    }

    /// `lend_to_launch` and `LaunchLoan::begin_use`, if the request repeats the latest one.
    #[inline]
    pub fn try_lend_to_launch_again(&self, node: &MemoryNode, access: Access) -> Option<LaunchLoan<'_>> {
        self.storage.try_with_state(|state| {
            let id = state.lend_again(&self.range, node.id(), access.writes())?;
            let Step::Done(located) = plan_use(state, id, false) else {
                unreachable!("a new loan is not moving")
            };
            Some(LaunchLoan { storage: &self.storage, id: Some(id), located: Some(located) })
        })
    }
}

fn empty_allocation(node: &Arc<MemoryNode>) -> Result<Arc<Allocation>> {
    Ok(Allocation::from_block(node.pool.allocate(request_for(&(0..0)))?, Handle::NONE))
}

enum Lent {
    Bytes(LoanId),
    /// An empty range, which needs no replica.
    Nothing {
        memory: Arc<Allocation>,
        _tensor: StorageHandle,
    },
    Ended,
}

pub struct Loan {
    lent: Lent,
    storage: Arc<Storage>,
    pub size: usize,
    pub access: Access,
}

impl Loan {
    /// Where the bytes are. They stay there until `end_use`, and if `fixes`, for good.
    pub fn begin_use(&self, fixes: bool) -> Result<View> {
        let (allocation, offset) = match &self.lent {
            Lent::Bytes(id) => self.storage.begin_use(*id, fixes)?,
            _ => (self.peek(Arc::clone), 0),
        };
        Ok(View { allocation, offset, size: self.size, is_read_only: !self.access.writes() })
    }

    pub fn end_use(&self) {
        if let Lent::Bytes(id) = self.lent {
            self.storage.with_state(|state| state.end_use(id));
        }
    }

    /// Looks at the memory that the loan is in at this moment, under a spin lock.
    pub fn peek<R>(&self, look: impl FnOnce(&Arc<Allocation>) -> R) -> R {
        match &self.lent {
            Lent::Bytes(id) => self.storage.with_state(|state| look(&state.memory_of(*id).allocation)),
            Lent::Nothing { memory, .. } => look(memory),
            Lent::Ended => unreachable!("the loan is open"),
        }
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        self.storage.set_label(label);
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.storage.label()
    }

    /// Ends the loan, as dropping it would, and reports a write-back that failed.
    #[inline(always)]
    pub fn end(&mut self) -> Result {
        self.end_once(true)
    }

    #[inline(always)]
    fn end_once(&mut self, is_heard: bool) -> Result {
        let Lent::Bytes(id) = self.lent else { return Ok(()) };
        self.lent = Lent::Ended;
        self.storage.end_loan(id, is_heard, |_| ())
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        let _ = self.end_once(false);
    }
}

/// A loan for one launch, which keeps its tensor alive by itself.
pub struct LaunchLoan<'a> {
    storage: &'a Arc<Storage>,
    /// None for an empty range, and once it has ended.
    id: Option<LoanId>,
    /// Set while it is in use.
    located: Option<Located>,
}

impl LaunchLoan<'_> {
    /// Comes after all of the launch's loans, since a later one may have to move this one.
    pub fn begin_use(&mut self) -> Result {
        if let Some(id) = self.id {
            self.located = Some(self.storage.begin_use(id, false)?);
        }
        Ok(())
    }

    #[inline]
    pub fn locate(&self) -> &Located {
        self.located.as_ref().expect("the loan is in use")
    }

    /// If the launch `has_started`, its write outdates the other copies.
    #[inline]
    pub fn end(&mut self, has_started: bool) -> Result {
        let was_in_use = self.located.take().is_some();
        let Some(id) = self.id.take() else { return Ok(()) };
        self.storage.end_loan(id, has_started, |state| {
            if has_started {
                state.commit_write(id);
            }
            if was_in_use {
                state.end_use(id);
            }
        })
    }
}

impl Drop for LaunchLoan<'_> {
    #[inline]
    fn drop(&mut self) {
        let _ = self.end(false);
    }
}

/// A graph's hold on bytes of one replica.
struct Anchor {
    replica: ReplicaId,
    range: Range<usize>,
    node: Arc<MemoryNode>,
    storage: StorageHandle,
}

impl Anchorage for Storage {
    fn anchor(self: Arc<Self>, allocation: &Allocation, range: Range<usize>) -> Result<Owner> {
        let is_it = |memory: &ReplicaMemory| std::ptr::eq(&*memory.allocation, allocation);
        let (replica, node) = self.with_state(|state| {
            state.anchor(&range, is_it).map(|(replica, memory)| (replica, memory.node.clone()))
        })?;
        Ok(Box::new(Anchor { replica, range, node, storage: StorageHandle::counted(self) }))
    }

    fn rivals_other_import(self: Arc<Self>, range: &Range<usize>, is_other_in_place: bool) -> bool {
        self.with_state(|state| state.rivals_other_import(range, is_other_in_place))
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        self.storage.with_state(|state| state.remove_anchor(self.replica, &self.range));
        self.storage.leave_if_orphaned(self.replica, &self.node);
    }
}
