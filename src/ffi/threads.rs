//! The library's threads.

use super::arguments::list;
use super::constants::co_status;
use super::guard;
use crate::workers;

/// Sets the most threads that share a copy or a native kernel, the calling one included, and the CPUs
/// that the library's threads run on. A `count` of 0 means $COASTER_THREADS, or else one for each CPU.
/// A `cpu_count` of 0 means $COASTER_CPUS, or else the CPUs that the process was given.
/// It holds for the whole process, and may be called at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_set_threads(count: usize, cpus: *const u32, cpu_count: usize) -> co_status {
    guard(|| workers::set_threads(count, list(cpus, cpu_count, "cpus")?))
}
