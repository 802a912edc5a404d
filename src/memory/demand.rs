//! What a heap has learnt of its program, and so how much it may hold. Plain arithmetic.
//!
//! The shares were chosen on the traces in `bench/traces`.

use super::decay::IDLE_TIME;
use super::rounds::Rounds;
use std::time::Instant;

/// When the heap grows, it sheds idle buffers down to this share of the peak.
const MOST_RESERVED_PERCENT: usize = 118;
/// A block may split a much larger idle buffer while the buffers in use stay within this share of the
/// peak, and their free ranges within the second. Neither can be shed when a larger request comes.
const MOST_IN_USE_PERCENT: usize = 110;
const MOST_UNUSED_PERCENT: usize = 20;
/// In place of the second, where what the block leaves is too small for another like it.
const MOST_LEFT_OVER_PERCENT: usize = 10;

/// A heap's bytes at one moment.
#[derive(Clone, Copy)]
pub struct Usage {
    pub live: usize,
    /// The buffers that hold a block.
    pub in_use: usize,
}

#[derive(Default)]
pub struct Demand {
    /// So much is not worth a call of the driver.
    trifle: usize,
    peak: usize,
    pub rounds: Rounds,
    /// What was reserved when a surplus last went back, and when that last mattered.
    returned: Option<(usize, Instant)>,
    /// What was reserved again after that. It is no surplus any more.
    refetched: usize,
    /// A surplus of this size has been found harmless.
    harmless: usize,
    /// The surplus was large, so all of it goes back until the heap next grows.
    pub is_draining: bool,
}

impl Demand {
    pub fn new(trifle: usize) -> Self {
        Self { trifle, ..Self::default() }
    }

    pub fn note_live(&mut self, live: usize) {
        self.peak = self.peak.max(live);
    }

    /// Whether `size` bytes may be taken from an idle buffer of `buffer` bytes.
    pub fn may_split(&self, usage: Usage, size: usize, buffer: usize) -> bool {
        let in_use = usage.in_use + buffer;
        let most_unused = if buffer / 2 < size { MOST_LEFT_OVER_PERCENT } else { MOST_UNUSED_PERCENT };
        buffer - size <= self.trifle
            || (in_use <= self.peak / 100 * MOST_IN_USE_PERCENT
                && in_use.saturating_sub(usage.live + size) <= self.peak / 100 * most_unused)
    }

    /// The most that may be reserved with idle buffers among it.
    pub fn most_reserved(&self) -> usize {
        (self.peak / 100 * MOST_RESERVED_PERCENT).max(self.peak + self.trifle)
    }

    /// Comes before a request may grow the heap. A surplus that was not soon needed again teaches nothing.
    pub fn forget_old_surplus(&mut self) -> bool {
        let is_old = self.returned.is_some_and(|(_, at)| at.elapsed() > IDLE_TIME);
        if is_old {
            (self.returned, self.rounds) = Default::default();
        }
        is_old
    }

    /// The heap has grown to `reserved` bytes.
    pub fn note_growth(&mut self, reserved: usize, is_in_loop: bool) {
        self.is_draining = false;
        if let Some((before, at)) = &mut self.returned {
            // Far more than went back is a new need, which may again be for once.
            let again = if is_in_loop { reserved } else { reserved.min(*before + *before / 4 + self.trifle) };
            (self.refetched, *at) = (self.refetched.max(again), Instant::now());
        }
    }

    /// The part of `unused` bytes that is a surplus worth looking at, or 0.
    pub fn surplus(&self, reserved: usize, unused: usize) -> usize {
        let surplus = unused.min(reserved.saturating_sub(self.refetched));
        let ignored = if self.is_draining { self.trifle } else { self.trifle.max(self.harmless) };
        if surplus > ignored { surplus } else { 0 }
    }

    pub fn note_harmless(&mut self, surplus: usize) {
        self.harmless = surplus + surplus / 8;
    }

    /// The surplus is going back. Gives what stays reserved.
    pub fn note_return(&mut self, reserved: usize) -> usize {
        let before = self.returned.filter(|_| self.is_draining).map_or(0, |(before, _)| before);
        self.returned = Some((before.max(reserved), Instant::now()));
        self.is_draining = true;
        self.refetched
    }

    /// Memory has gone back because it lay unused, or on request, so what called for it no longer holds.
    /// A program that `is_active` may be in a loop that uses the rest.
    pub fn forget_beyond(&mut self, reserved: usize, is_active: bool) {
        *self = Self {
            peak: self.peak.min(reserved),
            refetched: self.refetched.min(reserved),
            rounds: if is_active { std::mem::take(&mut self.rounds) } else { Rounds::default() },
            ..Self::new(self.trifle)
        };
    }
}
