//! Keeps the program's signal handlers, which drivers built on LLVM replace.

use parking_lot::Mutex;

/// Runs `work`, then puts back each handler that changed meanwhile.
pub fn preserving_handlers<R>(work: impl FnOnce() -> R) -> R {
    /// A second thread would take the driver's handlers for the program's.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let before: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    let result = work();
    for (signal, old) in before {
        // PoCL needs its own handler to survive a kernel's division by zero, if the program has none.
        let is_drivers = signal == libc::SIGFPE && old.sa_sigaction == libc::SIG_DFL;
        if action(signal).sa_sigaction != old.sa_sigaction && !is_drivers {
            // SAFETY: installs what was installed before.
            unsafe { libc::sigaction(signal, &old, std::ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: i32) -> libc::sigaction {
    // SAFETY: the struct is plain data, and the call only reads the handler.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}
