//! Environment variables.

use std::ffi::CStr;
use std::path::PathBuf;

/// A variable's value, trimmed and in lower case. Empty counts as unset.
pub fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}

/// A variable that turns something on or off.
pub fn switch(name: &str) -> Option<bool> {
    setting(name).map(|value| !matches!(value.as_str(), "0" | "off" | "no" | "false"))
}

/// A variable that names a file or a folder. Empty counts as unset.
pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The name of the parallel job that this process is a rank of, if its launcher gives one.
pub fn job() -> Option<String> {
    // A step of one task may be a shell, whose commands are unrelated.
    let slurm_step = || {
        setting("SLURM_STEP_NUM_TASKS").filter(|tasks| tasks != "1")?;
        Some(format!("{}.{}", setting("SLURM_JOB_ID")?, setting("SLURM_STEP_ID")?))
    };
    setting("PMIX_NAMESPACE").or_else(slurm_step)
}

/// Undoes what `work` writes into the text of a variable. A new value that is set meanwhile stays.
pub fn preserving_text<R>(name: &CStr, work: impl FnOnce() -> R) -> R {
    // SAFETY: the name is terminated.
    let find = || unsafe { libc::getenv(name.as_ptr()) };
    let text = find();
    if text.is_null() {
        return work();
    }
    // SAFETY: a variable's text is terminated, and is copied at once.
    let original = unsafe { CStr::from_ptr(text) }.to_owned();
    let result = work();
    // SAFETY: the text is still the variable's, and is written only if `work` has written to it.
    unsafe {
        if find() == text && CStr::from_ptr(text) != &*original {
            text.copy_from_nonoverlapping(original.as_ptr(), original.count_bytes());
        }
    }
    result
}
