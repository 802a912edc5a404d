//! Everything that talks to the operating system.
#![allow(unsafe_code)]

pub mod file;
pub mod library;
pub mod machine;
pub mod pages;
pub mod process;
mod random;
pub mod signals;
pub mod thread;

#[allow(unused_imports)]
pub use random::random_u32;
