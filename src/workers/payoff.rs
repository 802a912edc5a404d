//! Whether helpers have lately been worth it, for one kind of copy.
//!
//! On a busy machine they come late, or lose their core with a piece in hand. So each copy books what they
//! saved and what they cost, in bytes that one core would copy in that time. When the credit runs out,
//! copies do without helpers for so long that the loss hardly counts, and then try again.

use crate::sync::SpinLock;
use std::time::{Duration, Instant};

/// About what one core copies.
const BYTES_PER_MICROSECOND: usize = 10_000;
/// What a try may lose. It covers the first copies, during which the helpers wake.
const FIRST_CREDIT: usize = 8 << 20;
/// Enough to forgive an idle machine one lost time slice.
const MOST_CREDIT: usize = 64 << 20;
/// For each byte that a try has lost, this many are copied without helpers.
const REST_PER_LOSS: usize = 64;
/// After this long, the machine's load may be another.
const LONGEST_REST: Duration = Duration::from_millis(500);
/// A lost time slice ruins many short copies but no long one, so sizes have accounts of their own.
const SIZE_CLASSES: [usize; 4] = [1 << 20, 4 << 20, 16 << 20, 64 << 20];

/// What the helpers of one job did.
#[derive(Clone, Copy, Default)]
pub struct Help {
    pub bytes: usize,
    /// How long the caller waited for helpers that had stopped.
    pub delay: Duration,
}

#[derive(Clone, Copy)]
enum Account {
    Trying { credit: usize },
    Resting { bytes: usize, until: Instant },
}

impl Default for Account {
    fn default() -> Self {
        Self::Trying { credit: FIRST_CREDIT }
    }
}

#[derive(Default)]
pub struct Payoff([SpinLock<Account>; SIZE_CLASSES.len() + 1]);

impl Payoff {
    fn account(&self, size: usize) -> &SpinLock<Account> {
        &self.0[SIZE_CLASSES.partition_point(|least| *least <= size)]
    }

    /// How many of a copy's first bytes should do without helpers. Ask once for each copy.
    pub fn bytes_without_help(&self, size: usize) -> usize {
        let mut account = self.account(size).lock();
        let Account::Resting { bytes, until } = *account else { return 0 };
        let owed = if Instant::now() < until { bytes } else { 0 };
        *account =
            if owed > size { Account::Resting { bytes: owed - size, until } } else { Account::default() };
        // A short remainder is not worth a second start.
        if owed >= size / 2 { size } else { owed }
    }

    /// Books a copy of `size` bytes. `overhead` is what the way with helpers has cost the caller itself.
    pub fn record(&self, size: usize, help: Help, overhead: usize) {
        let cost = overhead + help.delay.as_micros() as usize * BYTES_PER_MICROSECOND;
        let mut account = self.account(size).lock();
        let Account::Trying { credit } = *account else { return };
        *account = match cost.checked_sub(credit + help.bytes) {
            None => Account::Trying { credit: (credit + help.bytes - cost).min(MOST_CREDIT) },
            Some(debt) => Account::Resting {
                bytes: (FIRST_CREDIT + debt) * REST_PER_LOSS,
                until: Instant::now() + LONGEST_REST,
            },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 1 << 20;
    const HELPED: Help = Help { bytes: SIZE / 2, delay: Duration::ZERO };
    const HELD_UP: Help = Help { bytes: SIZE / 2, delay: Duration::from_millis(3) };

    /// The share of 10,000 copies that try helpers, if the nth that does fares as `outcome` says.
    fn share_of_tries(overhead: usize, outcome: impl Fn(usize) -> Help) -> f64 {
        let (payoff, mut tries) = (Payoff::default(), 0);
        for _ in 0..10_000 {
            if payoff.bytes_without_help(SIZE) == 0 {
                payoff.record(SIZE, outcome(tries), overhead);
                tries += 1;
            }
        }
        tries as f64 / 10_000.0
    }

    #[test]
    fn a_slow_start_and_rare_delays_are_forgiven() {
        let outcome = |nth| match nth {
            ..5 => Help::default(),
            _ if nth % 1000 == 0 => HELD_UP,
            _ => HELPED,
        };
        assert_eq!(share_of_tries(SIZE / 4, outcome), 1.0);
    }

    #[test]
    fn helpers_that_are_absent_or_stop_are_tried_rarely_but_again() {
        assert!((0.01..0.05).contains(&share_of_tries(SIZE / 2, |_| Help::default())));
        assert!((0.0002..0.001).contains(&share_of_tries(0, |_| HELD_UP)));
    }

    #[test]
    fn a_rest_spares_other_sizes_and_the_end_of_a_long_copy() {
        let payoff = Payoff::default();
        payoff.record(64 * SIZE, Help::default(), FIRST_CREDIT);
        assert_eq!(payoff.bytes_without_help(SIZE), 0);
        assert_eq!(payoff.bytes_without_help(4 << 30), FIRST_CREDIT * REST_PER_LOSS);
        assert_eq!(payoff.bytes_without_help(4 << 30), 0);
    }
}
