//! Undoes what OpenCL's loaders and drivers do to the program around them.

use parking_lot::Mutex;
use std::ffi::CStr;

/// Some loaders split `OCL_ICD_FILENAMES` in place, which hides all drivers but the first from the
/// program's child processes. This puts the separators back after `work`.
pub fn preserving_driver_list<R>(work: impl FnOnce() -> R) -> R {
    const NAME: &CStr = c"OCL_ICD_FILENAMES";
    // SAFETY: the result is null or a terminated string, and is copied at once.
    let (list, original) = unsafe {
        let list = libc::getenv(NAME.as_ptr());
        (list, (!list.is_null()).then(|| CStr::from_ptr(list).to_owned()))
    };
    let result = work();
    // SAFETY: the string is still the variable's, and is written only if the loader has written to it.
    unsafe {
        if let Some(original) =
            original.filter(|text| libc::getenv(NAME.as_ptr()) == list && CStr::from_ptr(list) != &**text)
        {
            list.copy_from_nonoverlapping(original.as_ptr(), original.count_bytes());
        }
    }
    result
}

/// Drivers built on LLVM replace signal handlers. This puts back each one that `work` changed.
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
