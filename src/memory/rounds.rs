//! Recognizing a loop, so that each round can place its blocks as the one before did.

use rustc_hash::FxHashMap;

/// A loop with more different requests than this is not recognized.
const MOST_REQUESTS: usize = 50_000;

/// A request that comes again with the same signature is taken for one of a loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature {
    pub size: usize,
    pub is_movable: bool,
    /// The bytes of the other blocks.
    pub beside: usize,
}

/// Where a block was put.
#[derive(Clone, Copy)]
pub struct Placement {
    pub buffer_size: usize,
    /// The buffer held no other block.
    pub was_idle: bool,
    /// How often a buffer had fallen idle by then.
    pub frees: u64,
}

#[derive(Default)]
pub struct Rounds(FxHashMap<Signature, Placement>);

impl Rounds {
    pub fn earlier(&self, signature: Signature) -> Option<Placement> {
        self.0.get(&signature).copied()
    }

    pub fn note(&mut self, signature: Signature, placement: Placement) {
        if self.0.len() >= MOST_REQUESTS {
            self.0.clear();
        }
        if self.0.try_reserve(1).is_ok() {
            self.0.insert(signature, placement);
        }
    }
}
