//! The process's index of adopted and exported memory, by address. Through it, work on one allocation
//! is ordered against work on another that names the same bytes.

use super::tracker::Tracker;
use super::{Allocation, Anchorage};
use crate::framework::Place;
use crate::intervals::{Intervals, intersection};
use crate::sync::Mutex;
use crate::sys::process::PerProcess;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Address space 0 is the one that the host and CUDA share. Each `cl_mem` is another.
static INDEX: PerProcess<Mutex<BTreeMap<usize, Intervals<Arc<Tracker>>>>> = PerProcess::new();

/// The address space of these bytes of the allocation, and their addresses in it.
fn locate(allocation: &Allocation, range: &Range<usize>) -> (usize, Range<usize>) {
    let (space, start) = match allocation.details.lock().in_parent_buffer.unwrap_or(allocation.place) {
        Place::Device { buffer, offset } if !allocation.is_divisible => (buffer, offset),
        place => (0, place.address()),
    };
    (space, start + range.start..start + range.end)
}

fn id_of(allocation: &Allocation) -> u64 {
    Arc::as_ptr(&allocation.tracker) as u64
}

pub fn add(allocation: &Allocation) {
    let (space, addresses) = locate(allocation, &(0..allocation.size));
    if addresses.is_empty() {
        return;
    }
    let mut index = INDEX.get().lock();
    let listed = index.entry(space).or_default();
    for (_, _, other) in listed.overlapping(&addresses) {
        for tracker in [other, &allocation.tracker] {
            tracker.with_company(|company| company.has_aliases = true);
        }
    }
    listed.insert(addresses, id_of(allocation), allocation.tracker.clone());
}

pub fn remove(allocation: &Allocation) {
    let (space, addresses) = locate(allocation, &(0..allocation.size));
    let mut index = INDEX.get().lock();
    if let Some(listed) = index.get_mut(&space) {
        listed.remove(&addresses, id_of(allocation));
        if listed.is_empty() {
            index.remove(&space);
        }
    }
}

/// The trackers of the other allocations that name some of these bytes, each with those bytes in its
/// own offsets.
pub fn of(allocation: &Allocation, range: &Range<usize>) -> Vec<(Arc<Tracker>, Range<usize>)> {
    if !allocation.tracker.with_company(|company| company.has_aliases) {
        return Vec::new();
    }
    let (space, addresses) = locate(allocation, range);
    let index = INDEX.get().lock();
    let listed = index.get(&space).into_iter().flat_map(|listed| listed.overlapping(&addresses));
    let in_own_offsets = |(_, held, tracker): (u64, Range<usize>, &Arc<Tracker>)| {
        let shared = intersection(&held, &addresses);
        (tracker.clone(), shared.start - held.start..shared.end - held.start)
    };
    listed.filter(|(id, ..)| *id != id_of(allocation)).map(in_own_offsets).collect()
}

impl Allocation {
    pub fn set_importer(&self, tensor: Weak<dyn Anchorage>) {
        self.tracker.with_company(|company| company.importer = Some(tensor));
    }

    /// Whether another tensor has imported some of these bytes, and rules out a write loan of them.
    pub fn has_rival_import(&self, range: &Range<usize>, is_in_place: bool) -> bool {
        of(self, range).iter().any(|(tracker, bytes)| {
            let importer = tracker.with_company(|company| company.importer.clone());
            let tensor = importer.and_then(|tensor| tensor.upgrade());
            tensor.is_some_and(|tensor| tensor.rivals_other_import(bytes, is_in_place))
        })
    }
}
