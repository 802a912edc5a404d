//! The rhythm in which a replica is used, which tells a loop from other use. Times are its node's.
//!
//! Uses that follow one another closely make one *visit*, as when a layer is prefetched and then
//! read by two kernels.

/// Two periods that differ by no more than this part are the same.
const TOLERANCE: u64 = 16;

pub fn is_same_period(a: u64, b: u64) -> bool {
    a.abs_diff(b) <= a / TOLERANCE
}

/// Whether a loop of `period` would have come back within `time`.
pub fn outlasts_period(time: u64, period: u64) -> bool {
    time > period && !is_same_period(period, time)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct History {
    pub last_used: u64,
    pub visit_began: u64,
    /// From the start of the visit before to that of this one, and how long the one before took.
    period: u64,
    earlier_visit: u64,
    /// The period before that, or 0.
    earlier_period: u64,
}

impl History {
    pub fn starting(now: u64) -> Self {
        Self { last_used: now, visit_began: now, period: 0, earlier_visit: 0, earlier_period: 0 }
    }

    /// A use after more than `pause` begins a new visit.
    #[inline]
    pub fn note_use(&mut self, now: u64, pause: u64) {
        if now.saturating_sub(self.last_used) > pause {
            self.earlier_period = self.period;
            (self.period, self.earlier_visit) = (self.period_until(now), self.visit());
            self.visit_began = now;
        }
        self.last_used = now;
    }

    /// The period, if the next visit began `now`.
    pub fn period_until(&self, now: u64) -> u64 {
        now.saturating_sub(self.visit_began)
    }

    fn visit(&self) -> u64 {
        self.last_used.saturating_sub(self.visit_began)
    }

    /// Whether it is in a loop of `period`, and this round is done with it.
    pub fn has_had_its_turn(&self, period: u64, now: u64) -> bool {
        // One that used to come round much sooner is in an inner loop, which may just have begun again.
        is_same_period(period, self.period)
            && (self.earlier_period == 0 || self.earlier_period >= period / 2)
            && self.visit() <= self.earlier_visit + period / TOLERANCE + 1
            && self.period_until(now) >= self.earlier_visit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_lasts_as_long_as_the_one_before() {
        let mut history = History::starting(0);
        [3, 6, 100, 103].into_iter().for_each(|now| history.note_use(now, 20));
        assert!(!history.has_had_its_turn(100, 104));
        history.note_use(106, 20);
        assert!(history.has_had_its_turn(100, 107) && history.has_had_its_turn(104, 107));
        assert!(!history.has_had_its_turn(120, 107));
    }

    #[test]
    fn what_is_used_all_the_time_is_in_no_loop() {
        let mut history = History::starting(0);
        (100..150).step_by(5).for_each(|now| history.note_use(now, 20));
        assert!(!history.has_had_its_turn(100, 150));
    }
}
