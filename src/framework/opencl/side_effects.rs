//! Undoes what OpenCL's loaders and drivers do to the program around them.

use crate::sys::{environment, foreign, signals};

/// Some loaders split `OCL_ICD_FILENAMES` in place, which hides all drivers but the first from the
/// program's child processes. This puts the separators back after `work`.
pub fn preserving_driver_list<R>(work: impl FnOnce() -> R) -> R {
    environment::preserving_text(c"OCL_ICD_FILENAMES", work)
}

/// Stands around loads, new contexts and builds, where drivers built on LLVM replace signal handlers.
pub fn preserving_handlers<R>(work: impl FnOnce() -> R) -> R {
    foreign::call_compiler(|| signals::undoing_driver_handlers(is_driver, work))
}

/// Whether a library is part of an OpenCL driver or of its compiler. Any other is the program's.
fn is_driver(file_name: &str) -> bool {
    // "ocl" covers PoCL, Oclgrind, and the drivers of AMD and of Intel's CPUs.
    const PARTS: [&str; 8] =
        ["llvm", "clang", "opencl", "ocl", "libnvidia", "libamd_comgr", "libigc", "libigd"];
    let file_name = file_name.to_lowercase();
    PARTS.iter().any(|part| file_name.contains(part))
}
