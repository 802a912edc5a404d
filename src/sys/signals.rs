//! The program's signals, which neither the library's threads nor its drivers may take over.

use super::{library, thread};
use std::ptr::{null, null_mut};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// Threads that `start` creates inherit the mask, and so get only the signals of their own faults.
pub(super) fn with_signals_blocked<R>(start: impl FnOnce() -> R) -> R {
    // SAFETY: the sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut blocked, mut callers) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGPROF] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut callers);
        let result = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &callers, null_mut());
        result
    }
}

/// Undoes each handler that is installed during `work` and whose code lies in a driver's library.
///
/// The program may install a handler meanwhile, which the driver then replaces. To learn of that one,
/// a thread looks at the handlers every millisecond.
pub fn undoing_driver_handlers<R>(is_driver: fn(file_name: &str) -> bool, work: impl FnOnce() -> R) -> R {
    let mut handlers = Handlers { kept: (1..32).map(|signal| (signal, action(signal))).collect(), is_driver };
    let (is_over, ended) = (Mutex::new(false), Condvar::new());
    let watch = || {
        let period = Duration::from_millis(1);
        let wait = || ended.wait_timeout_while(is_over.lock().ok()?, period, |is_over| !*is_over).ok();
        while wait().is_some_and(|(_, end)| end.timed_out()) {
            handlers.review();
        }
    };
    let stop = || {
        is_over.lock().into_iter().for_each(|mut is_over| *is_over = true);
        ended.notify_one();
    };
    let (result, _) = thread::run_beside(work, watch, stop);
    handlers.review();
    result
}

struct Handlers {
    /// What the program last chose for each signal.
    kept: Vec<(i32, libc::sigaction)>,
    is_driver: fn(&str) -> bool,
}

impl Handlers {
    fn review(&mut self) {
        for (signal, kept) in &mut self.kept {
            let current = action(*signal);
            let is_drivers = current.sa_sigaction != kept.sa_sigaction
                && library::file_name_at(current.sa_sigaction).is_some_and(|name| (self.is_driver)(&name));
            // PoCL needs its own handler to survive a kernel's division by zero, if the program has none.
            let is_needed = *signal == libc::SIGFPE && kept.sa_sigaction == libc::SIG_DFL;
            if !is_drivers {
                *kept = current;
            } else if !is_needed {
                let replaced = exchange(*signal, kept);
                if replaced.sa_sigaction != current.sa_sigaction {
                    // Another handler came in since `current` was read.
                    exchange(*signal, &replaced);
                }
            }
        }
    }
}

fn action(signal: i32) -> libc::sigaction {
    exchange(signal, null())
}

/// Gives the signal's action, and installs `new` unless that is null.
fn exchange(signal: i32, new: *const libc::sigaction) -> libc::sigaction {
    // SAFETY: the struct is plain data, and only what was installed before is installed again.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal, new, &mut old);
        old
    }
}
