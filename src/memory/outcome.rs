//! A failure of background work stays with the bytes that it spoiled, until they are overwritten.

use super::tracker::Company;
use crate::error::Result;
use once_cell::sync::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// How one job on a thread has ended, once it has.
#[derive(Clone, Default)]
pub struct Outcome(Arc<OnceCell<Result>>);

impl PartialEq for Outcome {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Outcome {}

impl Outcome {
    pub fn set(&self, result: Result) -> Result {
        self.0.get_or_init(|| result).clone()
    }

    pub fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    /// Fails if one of the jobs is known to have failed.
    pub fn check_all(outcomes: &[Self]) -> Result {
        let failure = outcomes.iter().find_map(|outcome| outcome.0.get()?.as_ref().err());
        failure
            .map_or(Ok(()), |error| Err(error.clone().during("these bytes were spoiled by background work")))
    }
}

impl Company {
    /// Adds the outcomes that a read of `range` depends on, and forgets those that were good.
    pub fn unconfirmed_in(&mut self, range: &Range<usize>, outcomes: &mut Vec<Outcome>) {
        let mut confirmed = Vec::new();
        for (bytes, outcome) in self.unconfirmed.overlapping(range) {
            match outcome.0.get() {
                Some(Ok(())) => confirmed.push(bytes.clone()),
                _ => outcomes.push(outcome.clone()),
            }
        }
        confirmed.into_iter().for_each(|bytes| self.unconfirmed.remove(bytes));
    }
}
