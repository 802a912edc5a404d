//! The library's own threads, and cancellation of the program's.

use super::placement::{self, Placed};
use super::priority;
use super::signals::with_signals_blocked;
use crate::error::{Result, with_panics_silenced};
use crate::sync::assert_may_block;
use std::ffi::{c_int, c_void};
use std::io::{Error as IoError, Result as IoResult};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

pub fn id() -> i32 {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

pub fn main_id() -> i32 {
    std::process::id().cast_signed()
}

pub fn is_main() -> bool {
    id() == main_id()
}

/// Keeps a `pthread_cancel` pending until `work` is over, since it would unwind through the library.
///
/// It stands around whatever may reach a cancellation point on a thread of the program: files, sleeps,
/// joins, driver calls and the program's own callbacks. Locks and condition variables have none.
#[inline]
pub fn uncancellable<R>(work: impl FnOnce() -> R) -> R {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }
    struct Restore(c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut 0);
        }
    }
    let mut previous = Restore(0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous.0);
    work()
}

/// Runs a new thread's work, without the affinity and the priority of whoever happened to create it.
fn run_as_own_thread(work: impl FnOnce()) {
    let _placed = Placed::enter();
    priority::follow_main_thread();
    with_panics_silenced(work);
}

/// Starts a thread that leaves the process's signals to the program's own threads.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // Native kernels run on these threads, and C code expects the usual stack.
    let builder = std::thread::Builder::new().name(name.into()).stack_size(8 << 20);
    // The new thread takes its CPUs from the placement, which this makes if there is none yet.
    placement::threads();
    let has_begun = Arc::new(AtomicBool::new(false));
    let start = {
        let has_begun = has_begun.clone();
        move || {
            has_begun.store(true, Relaxed);
            run_as_own_thread(work);
        }
    };
    with_signals_blocked(|| builder.spawn(start))
        .inspect(|thread| placement::place_new_thread(thread, &has_begun))
        .map_err(|cause| error!(OutOfMemory, "cannot start a thread: {cause}"))
}

/// Lets one thread sleep until another wakes it. A wake-up that comes first is not lost.
#[derive(Default)]
#[cfg_attr(all(test, shuttle), expect(dead_code, reason = "models have their own"))]
pub struct Parker(crate::sync::SpinLock<Option<std::thread::Thread>>);

#[cfg(not(all(test, shuttle)))]
impl Parker {
    /// Makes this thread the one that sleeps here.
    pub fn attach(&self) {
        let thread = std::thread::current();
        *self.0.lock() = Some(thread);
    }

    pub fn detach(&self) {
        *self.0.lock() = None;
    }

    pub fn park(&self) {
        std::thread::park();
    }

    /// False if no thread is attached.
    pub fn unpark(&self) -> bool {
        let thread = self.0.lock().clone();
        thread.inspect(std::thread::Thread::unpark).is_some()
    }
}

/// Runs `here` on this thread and `there` on a new one, if one can be started. When `here` is over,
/// calls `stop` and waits for the new thread.
///
/// A thread of the standard library starts by taking the dynamic loader's lock. Waiting for one would
/// hang a call that comes from the constructor of a plugin.
pub(super) fn run_beside<H, T: Send>(
    here: impl FnOnce() -> H,
    there: impl FnOnce() -> T + Send,
    stop: impl FnOnce(),
) -> (H, IoResult<T>) {
    extern "C" fn start(task: *mut c_void) -> *mut c_void {
        // SAFETY: this is the task below, which outlives the thread.
        run_as_own_thread(unsafe { &mut *task.cast::<&mut dyn FnMut()>() });
        null_mut()
    }
    assert_may_block();
    let (mut there, mut outcome, mut thread) = (Some(there), None, 0);
    let mut task: &mut dyn FnMut() = &mut || outcome = there.take().map(AssertUnwindSafe).map(catch_unwind);
    let task = (&raw mut task).cast();
    // SAFETY: what the task uses is `Send`, and nothing unwinds before the thread is joined.
    let code = with_signals_blocked(|| unsafe { libc::pthread_create(&mut thread, null(), start, task) });
    let own_outcome = catch_unwind(AssertUnwindSafe(here));
    stop();
    if code == 0 {
        // SAFETY: the thread was started, and is joined once.
        uncancellable(|| unsafe { libc::pthread_join(thread, null_mut()) });
    }
    let result = own_outcome.unwrap_or_else(|panic| resume_unwind(panic));
    let other = outcome.map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)));
    (result, other.ok_or(IoError::from_raw_os_error(code)))
}

/// Runs `work` on a new thread, and waits for it.
pub(super) fn run_on_another<R: Send>(work: impl FnOnce() -> R + Send) -> IoResult<R> {
    run_beside(|| (), work, || ()).1
}

/// Runs `work` on this thread and on new ones, up to `count` in all, and waits for them.
pub(super) fn run_on_several(count: usize, work: &(dyn Fn() + Sync)) {
    if count <= 1 {
        return work();
    }
    // Threads that cannot be started leave their share to the others.
    let _ = run_beside(|| run_on_several(count - count / 2, work), || run_on_several(count / 2, work), || ());
}
