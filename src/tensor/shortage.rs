//! Trying again when a device is full: first without idle memory, then after the program's own hook,
//! then without tensors.

use super::MemoryNode;
use super::room::{Need, RoomMaker};
use crate::error::{Error, Result, Status};
use crate::framework::Space;
use crate::memory::{Block, Engine, Request};
use crate::sync::{Notifier, SpinLock};
use crate::sys::foreign::call_program;
use crate::sys::stack::with_usual_room;
use std::borrow::Borrow;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// The room that is made first where a driver does not say what it lacks. It doubles with each refusal.
const FIRST_GUESS: usize = 2 << 20;
/// By then the guess is beyond any device. Without an end, an attempt that brings a tensor to the device
/// could go on evicting just that one.
const MOST_STEPS: u32 = 24;

/// Gets the bytes that are needed.
pub type Release = Box<dyn Fn(usize) + Send + Sync>;

/// The program's function that frees memory on a full device.
#[derive(Default)]
pub struct ShortageHook {
    current: SpinLock<Option<Arc<Registered>>>,
    has_returned: Notifier,
}

struct Registered {
    release: Release,
    running: AtomicUsize,
}

// The hook that this thread is running.
thread_local!(static ENTERED: Cell<*const Registered> = const { Cell::new(std::ptr::null()) });

impl ShortageHook {
    /// Returns when no other thread is running the old function.
    pub fn set(&self, release: Option<Release>) {
        let new = release.map(|release| Arc::new(Registered { release, running: 0.into() }));
        let old = std::mem::replace(&mut *self.current.lock(), new);
        if let Some(old) = old {
            let own = usize::from(ENTERED.get() == Arc::as_ptr(&old));
            self.has_returned.wait_until(Duration::ZERO, || old.running.load(SeqCst) == own);
        }
    }

    /// False if there is none to call. A shortage within a hook calls none.
    fn call(&self, needed: usize) -> bool {
        let current = self.current.lock();
        let Some(hook) = current.clone().filter(|_| ENTERED.get().is_null()) else { return false };
        hook.running.fetch_add(1, SeqCst);
        drop(current);
        ENTERED.set(Arc::as_ptr(&hook));
        call_program(|| (hook.release)(needed));
        ENTERED.set(std::ptr::null());
        hook.running.fetch_sub(1, SeqCst);
        self.has_returned.notify_all();
        true
    }
}

fn call_hooks(nodes: &[Arc<MemoryNode>], needed: usize) -> bool {
    nodes.iter().filter(|node| node.hook.call(needed)).count() > 0
}

impl MemoryNode {
    pub fn allocate(self: &Arc<Self>, request: Request) -> Result<Block> {
        match self.pool.allocate(request) {
            Err(error) if self.may_make_room(request, &error) => {
                with_usual_room(|| self.allocate_when_full(request))
            }
            result => result,
        }
        .map_err(Error::for_good)
    }

    fn may_make_room(&self, request: Request, error: &Error) -> bool {
        error.status() == Status::OutOfMemory
            && request.space == Space::Device
            && request.size <= self.pool.on_device.capacity()
    }

    #[cold]
    fn allocate_when_full(self: &Arc<Self>, request: Request) -> Result<Block> {
        let Request { size, is_movable, .. } = request;
        let mut asked = if self.pool.on_device.is_over_limit(size) { Vec::new() } else { self.neighbours() };
        asked.insert(0, self.clone());
        let mut is_worth_a_try = call_hooks(&asked, size);
        drop(asked);
        let mut maker = RoomMaker::default();
        loop {
            if std::mem::replace(&mut is_worth_a_try, true) {
                match self.pool.allocate(request) {
                    Err(error) if self.may_make_room(request, &error) => {}
                    result => return result,
                }
            }
            if !maker.make_room(self, Need::Block { size, is_movable })? {
                // Another thread may have freed something meanwhile.
                return self.pool.allocate(request).map_err(|error| self.pool.on_device.explain(error, size));
            }
        }
    }
}

/// Runs `attempt`, and again after each step that makes room for what a driver has refused it.
/// `engines` are those that it works on. The caller holds no lock.
#[inline(always)]
pub fn with_room<T, E: IntoIterator<Item: Borrow<Arc<Engine>>>>(
    engines: impl Fn() -> E,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut step = 0;
    loop {
        match attempt() {
            Err(error) => relieve(error, engines(), &mut step)?,
            result => return result,
        }
    }
}

/// Takes the next step, or gives the error back if none is left.
#[cold]
#[inline(never)]
fn relieve(error: Error, engines: impl IntoIterator<Item: Borrow<Arc<Engine>>>, step: &mut u32) -> Result {
    let Some(refused) = error.refused_bytes().filter(|_| *step < MOST_STEPS) else {
        return Err(error.for_good());
    };
    // Evicting to the host frees nothing where that is the device's memory too.
    let engines: Vec<_> = engines.into_iter().collect();
    let discrete = engines
        .iter()
        .map(Borrow::borrow)
        .filter(|engine: &&Arc<Engine>| !engine.device.traits.shares_host_memory);
    let Some(engine) = discrete.min_by_key(|engine| engine.context.free_bytes()) else { return Err(error) };
    let nodes = MemoryNode::all_on(engine);
    *step += 1;
    if *step == 2 && !call_hooks(&nodes, refused.max(FIRST_GUESS)) {
        *step += 1;
    }
    if *step > 2 {
        let missing = engine.context.free_bytes().map_or(refused, |free| refused.saturating_sub(free));
        let guess = FIRST_GUESS << (*step - 3);
        let Some(node) = nodes.first() else { return Err(error.for_good()) };
        let evict = |size| with_usual_room(|| RoomMaker::default().empty_buffers(node, size));
        // A guess may be more than is left, and what is left may be enough.
        let has_room =
            if missing > 0 { evict(missing) } else { (0..=guess.ilog2()).rev().any(|bits| evict(1 << bits)) };
        if !has_room {
            return Err(error.for_good());
        }
    }
    with_usual_room(|| engine.return_all_idle());
    Ok(())
}
