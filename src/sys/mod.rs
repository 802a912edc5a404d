//! Everything that talks to the operating system.
#![allow(unsafe_code)]

pub mod library;
pub mod pages;
pub mod process;
