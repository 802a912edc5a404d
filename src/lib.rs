//! Coaster manages memory on the CPU, OpenCL and CUDA behind a C ABI.
//!
//! The modules are layers, listed here from the bottom up; calls go down only.
//! `docs/architecture.md` is the tour, and `include/coaster.h` the API reference.

#[macro_use]
mod error;

mod intervals;

mod sync;

mod shard;

mod sys;

mod registry;

mod trace;

mod workers;

mod framework;

mod stream;

mod memory;

mod transfer;

mod tensor;

mod mem;

mod kernel;

mod backend;

mod ffi;

/// Makes a property test repeat the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0xC0A57E2);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
