//! The memory of replicas, and executing the moves between them.

use super::MemoryNode;
use super::state::{Memory, Move, Node, NodeKind};
use super::storage::Storage;
use crate::error::Result;
use crate::framework::Space;
use crate::memory::{Access, Allocation, Block, Engine, Request, Use, conflicts};
use crate::registry::Handle;
use crate::stream::{Points, Stream};
use crate::transfer::{self, Side, Transfer};
use once_cell::sync::OnceCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

#[derive(Clone)]
pub struct ReplicaMemory {
    pub allocation: Arc<Allocation>,
    pub node: Arc<MemoryNode>,
}

pub fn request_for(range: &Range<usize>) -> Request {
    Request { size: range.len(), space: Space::Device, is_zeroed: false, is_movable: true }
}

impl ReplicaMemory {
    /// `start` is where the allocation begins in the storage.
    pub fn new(
        allocation: Arc<Allocation>,
        node: &Arc<MemoryNode>,
        storage: &Arc<Storage>,
        start: usize,
    ) -> Self {
        allocation.set_tensor(Arc::<Storage>::downgrade(storage), start);
        Self { allocation, node: node.clone() }
    }

    pub fn of_block(
        block: Block,
        node: &Arc<MemoryNode>,
        storage: &Arc<Storage>,
        range: &Range<usize>,
    ) -> Self {
        Self::new(Allocation::from_block(block, Handle::NONE), node, storage, range.start)
    }

    fn bytes(&self, offset: usize, size: usize, access: Access) -> Use<'_> {
        Use { allocation: &self.allocation, range: offset..offset + size, access }
    }
}

impl Memory for ReplicaMemory {
    type Background = Background;

    fn node(&self) -> Node {
        self.node.describe()
    }

    #[inline]
    fn tick(&self, last_used: u64) -> (u64, u64) {
        self.node.order.tick(last_used)
    }

    #[inline]
    fn is_orphaned(&self) -> bool {
        self.node.is_orphaned()
    }
}

/// How moves run. The node is the one that asked for them, whose streams they take.
#[derive(Clone, Copy)]
pub enum MoveMode<'a> {
    Blocking,
    /// In a device's queue if they can be, else blocking.
    Queued(&'a MemoryNode),
    /// In a device's queue if they can be, else on a thread.
    Background(&'a MemoryNode),
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Request,
    /// From this node.
    Eviction(&'a MemoryNode),
    Relocation,
}

/// Moves on a thread. Unlike those in a device's queue they may fail while the device lives on, so
/// they are committed only when they are over.
#[derive(Clone, Default)]
pub struct Background {
    ends: Points,
    has_failed: Arc<AtomicBool>,
}

impl Background {
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.has_failed, &other.has_failed)
    }

    pub fn is_over(&self) -> bool {
        self.ends.iter().all(|end| end.is_over())
    }

    /// True if they succeeded.
    pub fn wait(&self) -> bool {
        self.ends.iter().for_each(|end| end.settle());
        !self.has_failed.load(SeqCst)
    }
}

/// Streams of each kind. The first is for moves that can start at once.
const STREAMS: usize = 4;

/// Where a node's moves run.
#[derive(Default)]
pub struct MoveStreams {
    inbound: [OnceCell<Stream>; STREAMS],
    outbound: [OnceCell<Stream>; STREAMS],
    threads: [OnceCell<Stream>; STREAMS],
}

/// A move that must wait for queued work holds up those behind it. So it takes another stream than
/// moves that need not wait, and mostly another than those that wait for other work.
fn stream_index(uses: &[Use]) -> usize {
    let unfinished = conflicts(uses).iter().copied().find(|point| !point.is_over());
    unfinished.map_or(0, |point| 1 + point.timeline.index() as usize % (STREAMS - 1))
}

fn open<'a>(stream: &'a OnceCell<Stream>, engine: &Engine, node: &MemoryNode) -> Result<&'a Stream> {
    stream.get_or_try_init(|| engine.new_stream(&node.pool.streams, None))
}

/// Gives what is still running on threads, if anything.
pub fn execute(
    moves: Vec<Move<ReplicaMemory>>,
    mode: MoveMode,
    purpose: Purpose,
) -> Result<Option<Background>> {
    let mut background = None;
    let is_request = matches!(purpose, Purpose::Request);
    let moves = if is_request { moves } else { moves.into_iter().flat_map(unspoiled_parts).collect() };
    for Move { to: (to, at), from, size } in moves {
        let destination = to.bytes(at, size, Access::Discard);
        match (from, mode) {
            (None, MoveMode::Background(node)) => {
                let stream = &node.streams.inbound[stream_index(std::slice::from_ref(&destination))];
                transfer::fill(destination, &[0], Some(open(stream, node.engine(), node)?))?;
            }
            (None, _) => transfer::fill(destination, &[0], None)?,
            (Some((from, offset)), MoveMode::Blocking) => {
                Transfer::new(Side::of(destination), Side::of(from.bytes(offset, size, Access::Read)))
                    .start(None)?;
            }
            (Some((from, offset)), MoveMode::Queued(node) | MoveMode::Background(node)) => {
                pin_spill_memory(&to, &from);
                pin_spill_memory(&from, &to);
                let uses = [destination, from.bytes(offset, size, Access::Read)];
                let on_thread = matches!(mode, MoveMode::Background(_)).then_some(&mut background);
                start_copy(uses, node, std::ptr::eq(&*to.node, node), on_thread)?;
            }
        }
        if let Purpose::Eviction(node) = purpose {
            node.evicted_bytes.fetch_add(size as u64, Relaxed);
        }
    }
    Ok(background)
}

/// Spoiled bytes cannot be read, yet must not keep a replica from leaving. They stay spoiled in the
/// destination, and the rest is moved.
fn unspoiled_parts(whole: Move<ReplicaMemory>) -> Vec<Move<ReplicaMemory>> {
    let Move { to: (to, at), from: Some((from, offset)), size } = &whole else { return vec![whole] };
    let spoiled =
        from.bytes(*offset, *size, Access::Read).pass_on_failures(&to.bytes(*at, *size, Access::Discard));
    let part = |part: Range<usize>| Move {
        to: (to.clone(), at + part.start),
        from: Some((from.clone(), offset + part.start)),
        size: part.len(),
    };
    spoiled.gaps(&(0..*size)).map(part).collect()
}

/// In a queue of the node's device if that can do it all, else `on_thread` if that is given.
fn start_copy(
    uses: [Use; 2],
    node: &MemoryNode,
    is_inbound: bool,
    on_thread: Option<&mut Option<Background>>,
) -> Result {
    let (index, streams) = (stream_index(&uses), &node.streams);
    let stream = if is_inbound { &streams.inbound[index] } else { &streams.outbound[index] };
    let [destination, source] = uses.map(Side::of);
    let copy = Transfer::new(destination, source);
    let stream = match open(stream, node.engine(), node) {
        // A full device has no room for another stream until this move has made some.
        Err(error) if error.refused_bytes().is_some() => return copy.start(None),
        stream => stream?,
    };
    if copy.is_prompt_on(stream.timeline()) {
        return copy.start(Some(stream));
    }
    let Some(background) = on_thread.map(Option::get_or_insert_default) else { return copy.start(None) };
    let (thread, has_failed) =
        (open(&streams.threads[index], Engine::native(), node)?.timeline(), background.has_failed.clone());
    copy.start_on_thread(thread, move |result| _ = has_failed.fetch_or(result.is_err(), SeqCst))?;
    background.ends.add(thread.stamp());
    Ok(())
}

/// Other host memory is never pinned, because the program may have its address and fork.
fn pin_spill_memory(host: &ReplicaMemory, other: &ReplicaMemory) {
    let device = other.node.engine().device;
    if host.node().kind == NodeKind::Spill && device.traits.pins_in_place {
        host.allocation.pin(device);
    }
}
