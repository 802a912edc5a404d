//! What the ordering of work knows about one allocation.

use super::Anchorage;
use super::outcome::BackgroundWrite;
use crate::intervals::Intervals;
use crate::stream::Hazards;
use crate::sync::{Mutex, SpinLock, rank};
use rangemap::RangeMap;
use std::sync::Weak;

/// Apart from the allocation, so that its aliases can consult it without keeping that alive.
#[derive(Default)]
pub struct Tracker {
    pub usage: SpinLock<Usage, { rank::TRACKER }>,
    /// Held by the one thread that gives the allocation its zeros.
    pub zeroing: Mutex<(), { rank::ZEROING }>,
}

#[derive(Default)]
pub struct Usage {
    pub hazards: Hazards,
    /// Until the first use, which zeroes it unless it is sure to overwrite it all.
    pub needs_zeroing: bool,
    /// None for most allocations, which then need nothing but their hazards.
    pub company: Option<Box<Company>>,
}

#[derive(Default)]
pub struct Company {
    /// Outside owners that only read, and those that write, under the handle of their timeline.
    pub owners: [Intervals<usize>; 2],
    /// Bytes whose last writer ran in the background, and is not known to have succeeded.
    pub unconfirmed: RangeMap<usize, BackgroundWrite>,
    /// Another allocation names some of the same bytes.
    pub has_aliases: bool,
    /// The tensor whose imported memory it is.
    pub importer: Option<Weak<dyn Anchorage>>,
}

impl Tracker {
    pub fn with_company<R>(&self, change: impl FnOnce(&mut Company) -> R) -> R {
        let mut usage = self.usage.lock();
        let result = change(usage.company.get_or_insert_default());
        usage.company.take_if(|company| !company.has_owners_or_aliases() && company.unconfirmed.is_empty());
        result
    }
}
