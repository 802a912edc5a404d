//! The thread that drops what its owner must not drop itself.
//!
//! Freeing memory or unloading a module waits for the whole device, and stalls other threads'
//! launches meanwhile. Such releases are put off, and then done together. What a graph has let go of
//! comes from a thread of the driver's, which may not call the driver, and is dropped at once.

use super::context::ContextKey;
use crate::error::{Result, catch_panic};
use crate::framework::{Haste, Owner};
use crate::sys::process::{self, PerProcess};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long releases are put off, unless they hold `MOST_PENDING_BYTES`.
const DELAY: Duration = Duration::from_secs(2);
const MOST_PENDING_BYTES: usize = 32 << 20;
/// A release that takes longer than this, and than the second for each GiB, is waiting for the device.
const USUAL_RELEASE_TIME: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(2)];
/// A device that is stuck must not keep the process alive.
const EXIT_WAIT: Duration = Duration::from_secs(2);

/// While it drops an owner, a thread waits only for owners of a later kind.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Kind {
    /// Objects of the library that a graph kept. Dropping them may take any lock.
    GraphOwner,
    /// Objects of the driver. Dropping them needs no lock that a caller of `Context::allocate` may hold.
    DriverObject,
}

#[derive(Clone, Copy)]
struct Label {
    serial: u64,
    kind: Kind,
    context: ContextKey,
    size: usize,
}

#[derive(Default)]
struct State {
    /// By kind, oldest first.
    pending: [VecDeque<(Label, Owner)>; 2],
    being_dropped: Vec<Label>,
    next_serial: u64,
    /// The size of the pending driver objects, and when they are dropped.
    pending_bytes: usize,
    due: Option<Instant>,
    /// The serial of a release that was found to be waiting for the device.
    held_up: Option<u64>,
    open_contexts: Vec<ContextKey>,
    has_thread: bool,
    is_exiting: bool,
}

impl State {
    fn push(&mut self, kind: Kind, context: ContextKey, owner: Owner, size: usize) {
        self.pending[kind as usize]
            .push_back((Label { serial: self.next_serial, kind, context, size }, owner));
        self.next_serial += 1;
        self.pending_bytes += size;
    }

    fn take(&mut self, kind: Kind, is_wanted: impl Fn(&Label) -> bool) -> Option<(Label, Owner)> {
        let list = &mut self.pending[kind as usize];
        let (label, owner) = list.remove(list.iter().position(|(label, _)| is_wanted(label))?)?;
        self.pending_bytes -= label.size;
        if self.pending[Kind::DriverObject as usize].is_empty() {
            self.due = None;
        }
        Some((label, owner))
    }
}

#[derive(Default)]
pub struct Releaser {
    state: Mutex<State>,
    has_work: Condvar,
    has_dropped: Condvar,
}

// The latest kind of owner that this thread is in the middle of dropping.
thread_local!(static DROPPING: Cell<Option<Kind>> = const { Cell::new(None) });

pub fn releaser() -> &'static Releaser {
    static RELEASER: PerProcess<Releaser> = PerProcess::new();
    RELEASER.get()
}

impl Releaser {
    /// Lets releases be put off until `close`.
    pub fn open(&self, context: ContextKey) {
        self.state.lock().open_contexts.push(context);
    }

    /// Completes the context's releases. Later ones are done at once, since it may then be destroyed.
    pub fn close(&self, context: ContextKey) {
        let mut state = self.state.lock();
        if let Some(index) = state.open_contexts.iter().position(|open| *open == context) {
            state.open_contexts.swap_remove(index);
        }
        drop(state);
        self.finish(Kind::DriverObject, |other| other == context);
    }

    pub fn start_thread(&'static self) -> Result {
        let mut state = self.state.lock();
        if !state.has_thread {
            process::spawn("coaster-release", || self.serve())?;
            state.has_thread = true;
            // Registered after the driver's own handler, so it runs before it.
            process::at_exit(stop_at_exit);
        }
        Ok(())
    }

    pub fn release_later(&'static self, context: ContextKey, owner: Owner, size: usize) {
        if DROPPING.get() == Some(Kind::DriverObject) || self.start_thread().is_err() {
            return drop(owner);
        }
        let mut state = self.state.lock();
        if !state.open_contexts.contains(&context) {
            drop(state);
            return drop(owner);
        }
        state.push(Kind::DriverObject, context, owner, size);
        let is_much = state.pending_bytes >= MOST_PENDING_BYTES;
        if is_much || state.due.is_none() {
            state.due = Some(Instant::now() + if is_much { Duration::ZERO } else { DELAY });
            self.has_work.notify_one();
        }
    }

    /// Starts the releases that were put off.
    pub fn hasten(&self, haste: Haste) {
        let mut state = self.state.lock();
        state.due = state.due.map(|_| Instant::now());
        self.has_work.notify_one();
        if haste == Haste::Start || DROPPING.get().is_some() {
            return;
        }
        // No call tells whether a device is idle without breaking captures, so the releases' pace must.
        let end = state.next_serial;
        loop {
            let pending = state.pending[Kind::DriverObject as usize].front().map(|(label, _)| label);
            let mut open = state.being_dropped.iter().chain(pending);
            let Some(&next) = open.find(|label| label.kind == Kind::DriverObject && label.serial < end)
            else {
                return;
            };
            let patience = USUAL_RELEASE_TIME[0] + USUAL_RELEASE_TIME[1] * (next.size >> 30) as u32;
            let has_begun = !state.being_dropped.is_empty() || state.is_exiting;
            if state.held_up == Some(next.serial)
                || (self.has_dropped.wait_for(&mut state, patience).timed_out() && has_begun)
            {
                state.held_up = Some(next.serial);
                return;
            }
        }
    }

    /// Neither calls the driver nor waits for it. The thread has been started.
    pub fn release_graph_owner(&self, context: ContextKey, owner: Owner) {
        self.state.lock().push(Kind::GraphOwner, context, owner, 0);
        self.has_work.notify_one();
    }

    /// Drops the chosen contexts' pending owners of that kind, and waits for those that other threads
    /// are dropping.
    pub fn finish(&self, kind: Kind, is_chosen: impl Fn(ContextKey) -> bool) {
        let mut state = self.state.lock();
        let end = state.next_serial;
        let is_wanted = |label: &Label| label.kind == kind && label.serial < end && is_chosen(label.context);
        while let Some(entry) = state.take(kind, is_wanted) {
            self.drop_unlocked(&mut state, entry);
        }
        // Inside such a drop, the thread would wait for itself.
        let may_wait = DROPPING.get().is_none_or(|outer| outer < kind);
        while may_wait && state.being_dropped.iter().any(is_wanted) {
            self.has_dropped.wait(&mut state);
        }
    }

    fn drop_unlocked(&self, state: &mut MutexGuard<State>, (label, owner): (Label, Owner)) {
        state.being_dropped.push(label);
        let outer = DROPPING.get();
        if outer < Some(label.kind) {
            DROPPING.set(Some(label.kind));
        }
        let _ = MutexGuard::unlocked(state, || {
            catch_panic(|| {
                drop(owner);
                Ok(())
            })
        });
        DROPPING.set(outer);
        state.being_dropped.retain(|other| other.serial != label.serial);
        self.has_dropped.notify_all();
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        while !state.is_exiting {
            let mut next = state.take(Kind::GraphOwner, |_| true);
            if next.is_none() && state.due.is_some_and(|due| due <= Instant::now()) {
                next = state.take(Kind::DriverObject, |_| true);
            }
            match (next, state.due) {
                (Some(entry), _) => self.drop_unlocked(&mut state, entry),
                (None, Some(due)) => _ = self.has_work.wait_until(&mut state, due),
                (None, None) => self.has_work.wait(&mut state),
            }
        }
    }
}

/// Keeps the thread out of a driver that is being taken apart.
extern "C" fn stop_at_exit() {
    let releaser = releaser();
    let mut state = releaser.state.lock();
    state.is_exiting = true;
    releaser.has_dropped.wait_while_for(&mut state, |state| !state.being_dropped.is_empty(), EXIT_WAIT);
}

#[cfg(test)]
mod tests;
