//! Allocations, and the pools that they come from.
//!
//! An `Engine` is a started device, shared by all backends on it. A `Pool` is one backend's memory
//! there: two `Heap`s, for device and pinned memory, and a `Ledger`. A `Block` from a pool is plain
//! data; it becomes an `Allocation` once work or views need to share it.

mod aliases;
mod allocation;
mod arena;
mod budget;
mod decay;
mod deferred;
mod demand;
mod engine;
mod graph;
mod heap;
mod ledger;
mod ordering;
mod outcome;
mod owners;
mod pool;
mod raw_use;
mod rounds;
mod sizes;
mod store;
mod submission;
mod tracker;
mod zeroing;

pub use allocation::{Allocation, Anchorage, Release, View};
pub use engine::{Engine, EngineState};
pub use heap::{Location, Policy, Shortfall};
pub use ordering::{Access, Use, conflicts, ordered, ordered_job};
pub use owners::Ownership;
pub use pool::{Block, Pool, PoolOwner, Request, Stats};
pub use submission::{LARGEST_STAGING, Submission};
