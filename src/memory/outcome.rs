//! A failure of background work stays with the bytes that it spoiled, until they are overwritten.

use super::tracker::Company;
use super::{Access, Use};
use crate::error::{Error, Result};
use crate::intervals::intersection;
use once_cell::sync::OnceCell;
use rangemap::RangeSet;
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
        self.0.get_or_init(|| result.map_err(Error::for_good)).clone()
    }

    pub fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    fn failure(&self) -> Option<&Error> {
        self.0.get()?.as_ref().err()
    }

    /// Fails if one of the jobs is known to have failed.
    pub fn check_all(outcomes: &[Self]) -> Result {
        let failure = outcomes.iter().find_map(Self::failure);
        failure
            .map_or(Ok(()), |error| Err(error.clone().during("these bytes were spoiled by background work")))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct BackgroundWrite {
    pub outcome: Outcome,
    pub access: Access,
}

impl Company {
    /// The writes in `range` that have failed or may yet fail. Forgets those that have succeeded.
    pub fn unconfirmed_in(&mut self, range: &Range<usize>) -> Vec<(Range<usize>, BackgroundWrite)> {
        let writes = self.unconfirmed.overlapping(range);
        let mut writes: Vec<_> = writes.map(|(bytes, write)| (bytes.clone(), write.clone())).collect();
        for (bytes, _) in writes.extract_if(.., |(_, write)| matches!(write.outcome.0.get(), Some(Ok(())))) {
            self.unconfirmed.remove(bytes);
        }
        writes.into_iter().map(|(bytes, write)| (intersection(&bytes, range), write)).collect()
    }
}

impl Use<'_> {
    /// Spoils the bytes of `copy` whose originals here are known to be spoiled. Returns them, as offsets
    /// in either range.
    pub fn pass_on_failures(&self, copy: &Use) -> RangeSet<usize> {
        let mut usage = self.allocation.tracker.usage.lock();
        let writes = usage.company.as_mut().map(|company| company.unconfirmed_in(&self.range));
        drop(usage);
        let mut spoiled = RangeSet::new();
        for (bytes, write) in
            writes.into_iter().flatten().filter(|(_, write)| write.outcome.failure().is_some())
        {
            let (start, end) = (bytes.start - self.range.start, bytes.end - self.range.start);
            let copied = copy.range.start + start..copy.range.start + end;
            copy.allocation.tracker.with_company(|company| company.unconfirmed.insert(copied, write));
            spoiled.insert(start..end);
        }
        spoiled
    }
}
