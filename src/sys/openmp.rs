//! Sees through OpenMP's binding of the main thread, to the CPUs that the process was started with.
//!
//! GCC's runtime binds in its constructor, which may run before this library's. Those of LLVM and Intel
//! bind at the first parallel region.

use super::cpu_set::CpuSet;
use super::environment::{setting, switch};
use super::library::{self, Library};
use super::thread::uncancellable;
use std::ffi::c_int;

pub fn binds_threads() -> bool {
    let lists_places = ["OMP_PLACES", "GOMP_CPU_AFFINITY"].into_iter().any(|name| setting(name).is_some());
    let is_unbound = |types: &str| types.contains("none") || types.contains("disabled");
    switch("OMP_PROC_BIND").unwrap_or(lists_places)
        || setting("KMP_AFFINITY").is_some_and(|types| !is_unbound(&types))
}

/// What the process is known to have had before a runtime bound its threads.
pub fn cpus_before_binding() -> CpuSet {
    uncancellable(|| {
        // A Python process may hold several copies, under names such as libgomp-a34b3233.so.1.
        let runtimes = library::loaded_with_prefix("libgomp");
        runtimes.iter().filter_map(cpus_of_libgomp).fold(cpus_of_all_threads(), CpuSet::union)
    })
}

/// A runtime that has run a parallel region has left a thread in each place that it used.
fn cpus_of_all_threads() -> CpuSet {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
    ids.filter_map(CpuSet::of_thread).fold(CpuSet::default(), CpuSet::union)
}

fn cpus_of_libgomp(runtime: &Library) -> Option<CpuSet> {
    // SAFETY: the signatures are those of the OpenMP specification, and each list has the length that
    // the runtime has given. GCC's runtime only reads what its constructor has stored.
    let (places, original_count) = unsafe {
        // LLVM's runtime is also installed under this name. A question would start it, and bind the asker.
        if runtime.function::<extern "C" fn()>("__kmpc_fork_call").is_ok() {
            return None;
        }
        let count_places: extern "C" fn() -> c_int = runtime.function("omp_get_num_places").ok()?;
        let count_in: extern "C" fn(c_int) -> c_int = runtime.function("omp_get_place_num_procs").ok()?;
        let list: unsafe extern "C" fn(c_int, *mut c_int) =
            runtime.function("omp_get_place_proc_ids").ok()?;
        let count_cpus: extern "C" fn() -> c_int = runtime.function("omp_get_num_procs").ok()?;
        let cpus = (0..count_places()).flat_map(|place| {
            let mut cpus = vec![0; count_in(place) as usize];
            list(place, cpus.as_mut_ptr());
            cpus
        });
        (CpuSet::of(cpus.map(|cpu| cpu as usize)).ok()?, count_cpus() as usize)
    };
    // The places may be only some of the original CPUs, of which the runtime tells just the number.
    // That number shows whether the process had its parent's CPUs, or the whole machine.
    let parents = CpuSet::of_thread(std::os::unix::process::parent_id().cast_signed());
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let fits = |cpus: &CpuSet| cpus.count() == original_count && places.without(*cpus).is_empty();
    let original = [parents, CpuSet::parse(&online).ok()].into_iter().flatten().find(fits);
    (!places.is_empty()).then(|| original.unwrap_or(places))
}
