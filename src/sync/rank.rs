//! The order of the locks, which debug builds check.
//!
//! A thread takes locks from the top of this list down. Sleeping locks come first, and may be held
//! across a driver call. Spin locks guard plain data: nothing under one may block.

/// A lock's place in the order.
pub type Rank = u8;

/// The buffer between CUDA and OpenCL, for the length of a copy.
pub const BRIDGE: Rank = 1;
/// One allocation's first zeroing.
pub const ZEROING: Rank = 2;
/// The lists of engines, of pools and of memory nodes.
pub const CATALOG: Rank = 3;
pub const STREAM_SET: Rank = 4;
/// A heap's buffers and deferred frees.
pub const HEAP: Rank = 5;
/// A timeline's fences.
pub const TIMELINE: Rank = 6;
/// A sleeping lock under which only spin locks are taken.
pub const SLEEPING_LEAF: Rank = 7;

/// A tensor's state machine. The first of the spin locks.
pub const TENSOR: Rank = 8;
/// A memory node's order of eviction.
pub const EVICTION_ORDER: Rank = 9;
/// An allocation's record of uses.
pub const TRACKER: Rank = 10;
/// Several may be held, in the order of their indices.
pub const SHARD: Rank = 11;
/// A spin lock under which nothing else is taken.
pub const LEAF: Rank = 12;

#[cfg(all(debug_assertions, not(shuttle)))]
mod checks {
    use super::*;
    use std::cell::Cell;

    // How many locks of each rank this thread holds. No destructor, so it also works at exit.
    thread_local!(static HELD: [Cell<u8>; LEAF as usize + 1] = const { [const { Cell::new(0) }; _] });

    fn innermost() -> Rank {
        HELD.with(|held| held.iter().rposition(|count| count.get() > 0).unwrap_or(0) as Rank)
    }

    #[track_caller]
    pub fn check_order(rank: Rank) {
        let held = innermost();
        let is_in_order = held < rank || (held, rank) == (SHARD, SHARD);
        assert!(is_in_order, "a lock of rank {rank} was taken under one of rank {held}");
    }

    pub fn note_locked(rank: Rank) {
        HELD.with(|held| held[rank as usize].update(|count| count + 1));
    }

    pub fn note_unlocked(rank: Rank) {
        HELD.with(|held| held[rank as usize].update(|count| count - 1));
    }

    /// Stands before each wait, driver call, and access to the caller's memory.
    #[track_caller]
    pub fn assert_may_block() {
        let held = innermost();
        assert!(held < TENSOR, "work that may block was started under a spin lock of rank {held}");
    }
}

// A model's threads share one real thread, and with it the counts.
#[cfg(not(all(debug_assertions, not(shuttle))))]
mod checks {
    pub fn check_order(_rank: super::Rank) {}
    pub fn note_locked(_rank: super::Rank) {}
    pub fn note_unlocked(_rank: super::Rank) {}
    pub fn assert_may_block() {}
}

pub use checks::{assert_may_block, check_order, note_locked, note_unlocked};

#[cfg(all(test, debug_assertions, not(shuttle)))]
mod tests {
    use super::*;
    use crate::sync::{Mutex, SpinLock};

    #[test]
    #[should_panic = "rank 5 was taken under one of rank 6"]
    fn locks_out_of_order_are_caught() {
        let (outer, inner) = (Mutex::<(), HEAP>::new(()), Mutex::<(), TIMELINE>::new(()));
        drop((outer.lock(), inner.lock()));
        drop((inner.lock(), outer.lock()));
    }

    #[test]
    #[should_panic = "under a spin lock"]
    fn a_wait_under_a_spin_lock_is_caught() {
        let lock = SpinLock::<()>::new(());
        let _guard = lock.lock();
        crate::sync::poll(std::time::Duration::ZERO, || true);
    }
}
