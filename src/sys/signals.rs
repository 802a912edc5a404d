//! The program's signals, which neither the library's threads nor its drivers may take over.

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
        libc::pthread_sigmask(libc::SIG_SETMASK, &callers, std::ptr::null_mut());
        result
    }
}
