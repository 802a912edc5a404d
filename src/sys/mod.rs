//! Everything that talks to the operating system.
#![allow(unsafe_code)]

mod cgroup;
mod cpu_set;
pub mod environment;
pub mod file;
pub mod foreign;
pub mod hooks;
pub mod last_error;
pub mod library;
pub mod machine;
mod openmp;
pub mod pages;
pub mod placement;
pub mod priority;
pub mod process;
mod random;
pub mod shared_file;
pub mod signals;
pub mod stack;
pub mod thread;

#[allow(unused_imports)]
pub use random::random_u32;
