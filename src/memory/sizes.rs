//! How large a heap's buffers and slabs are, and which blocks may share one.

use crate::framework::ALIGNMENT;

/// The unit in which drivers and the kernel hand out large memory.
const PAGE: usize = 2 << 20;
const USUAL_SLAB: usize = 16 << 20;
const LARGEST_SLAB: usize = 64 << 20;
/// Slabs are this part of their arena or of a limit, and leave at most this part over.
const SMALL_PART: usize = 32;

#[derive(Clone, Copy)]
pub struct Sizes {
    /// Smaller blocks share buffers. Larger ones get their own, which can go back as soon as they do.
    pub usual_slab: usize,
    largest_slab: usize,
    is_limited: bool,
    limit: usize,
}

impl Sizes {
    /// `is_limited` says that the limit is the user's, from which rounding would take room.
    pub fn new(limit: usize, is_limited: bool) -> Self {
        let largest_slab = (limit / SMALL_PART / ALIGNMENT * ALIGNMENT).min(LARGEST_SLAB);
        Self { usual_slab: largest_slab.min(USUAL_SLAB), largest_slab, is_limited, limit }
    }

    /// Whether what a fixed block leaves of a buffer might be missed under the user's limit.
    pub fn is_near_limit(&self, reserved: usize) -> bool {
        self.is_limited && reserved > self.limit / 2
    }

    /// A slab for blocks of `size`, of at least `least` bytes, in an arena that has `held` bytes.
    /// An arena starts small, and doubles until its slabs have the usual size.
    pub fn slab(&self, size: usize, least: usize, held: usize) -> usize {
        let target = held.max(least).min((held / SMALL_PART).clamp(self.usual_slab, self.largest_slab));
        if self.usual_slab < PAGE {
            return (target / size).max(1) * size;
        }
        // Programs ask for one size many times, so the slab should be a multiple of it.
        let first = target.max(size).next_multiple_of(PAGE);
        let candidates = (first..=first.max(2 * target)).step_by(PAGE);
        let left_over = |slab: &usize| (slab % size * 1024 / slab).max(1024 / SMALL_PART);
        let slab = candidates.min_by_key(left_over).unwrap_or(first);
        if self.is_limited { slab / size * size } else { slab }
    }

    /// A buffer for one block. While sizes `are_changing`, it has room for a somewhat larger one.
    pub fn own_buffer(&self, size: usize, are_changing: bool) -> usize {
        let eighth = 1 << size.ilog2() >> 3;
        let step = match (self.is_limited, are_changing) {
            (true, _) => 0,
            (false, true) => eighth,
            (false, false) => eighth.min(PAGE),
        };
        size.next_multiple_of(step.max(ALIGNMENT))
    }

    /// A block that outlives its neighbours keeps all of their buffer reserved, so it must not be tiny
    /// beside that.
    pub fn may_share(&self, size: usize, buffer: usize) -> bool {
        buffer <= (2 * self.largest_slab).max(size.saturating_mul(SMALL_PART))
    }

    /// Whether anything could use what `size` bytes leave of a buffer.
    pub fn leaves_room(size: usize, buffer: usize) -> bool {
        buffer.saturating_sub(size) > buffer / SMALL_PART
    }
}
