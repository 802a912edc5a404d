//! A map from byte ranges, which may overlap, to values.

use iset::IntervalMap;
use std::ops::Range;

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

pub fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

pub fn intersection(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// An offset and an entry's id. With the id in its start, equal ranges are distinct keys of the tree.
type Bound = (usize, u64);

fn key(range: &Range<usize>, id: u64) -> Range<Bound> {
    (range.start, id)..(range.end, 0)
}

/// Up to this many entries stand in a plain list, which is several times faster than the tree.
const LISTED: usize = 4;

/// An entry is named by its range, which is not empty, and an id. A search takes a logarithm of the
/// size for each entry that it gives.
pub struct Intervals<V = ()> {
    listed: Vec<(u64, Range<usize>, V)>,
    tree: Option<Box<IntervalMap<Bound, V>>>,
}

impl<V> Default for Intervals<V> {
    fn default() -> Self {
        Self { listed: Vec::new(), tree: None }
    }
}

impl<V> Intervals<V> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.tree.is_none()
    }

    /// The entry must not be there yet.
    pub fn insert(&mut self, range: Range<usize>, id: u64, value: V) {
        if self.listed.len() < LISTED {
            // Most maps hold one entry for good, and there may be millions of them.
            self.listed.reserve_exact(1);
            self.listed.push((id, range, value));
        } else {
            self.tree.get_or_insert_default().insert(key(&range, id), value);
        }
    }

    fn position(&self, range: &Range<usize>, id: u64) -> Option<usize> {
        self.listed.iter().position(|entry| entry.0 == id && entry.1 == *range)
    }

    pub fn remove(&mut self, range: &Range<usize>, id: u64) -> Option<V> {
        if let Some(index) = self.position(range, id) {
            return Some(self.listed.swap_remove(index).2);
        }
        let value = self.tree.as_mut().filter(|_| !range.is_empty())?.remove(key(range, id));
        self.tree.take_if(|tree| tree.is_empty());
        value
    }

    pub fn get_mut(&mut self, range: &Range<usize>, id: u64) -> Option<&mut V> {
        match self.position(range, id) {
            Some(index) => Some(&mut self.listed[index].2),
            None => self.tree.as_mut()?.get_mut(key(range, id)),
        }
    }

    /// The id, range and value of each entry that shares a byte with `range`.
    pub fn overlapping(
        &self,
        range: &Range<usize>,
    ) -> impl Iterator<Item = (u64, Range<usize>, &V)> + use<'_, V> {
        let tree = self.tree.as_ref().filter(|_| !range.is_empty());
        let in_tree = tree.map(|tree| tree.iter(key(range, 0))).into_iter().flatten();
        let range = range.clone();
        let listed = self.listed.iter().filter(move |entry| overlap(&entry.1, &range));
        listed
            .map(|(id, range, value)| (*id, range.clone(), value))
            .chain(in_tree.map(|(key, value)| (key.start.1, key.start.0..key.end.0, value)))
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        !self.is_empty() && self.overlapping(range).next().is_some()
    }
}

/// Each entry counts how often it was added.
impl Intervals<usize> {
    pub fn add(&mut self, range: &Range<usize>, id: u64) {
        match self.get_mut(range, id) {
            Some(count) => *count += 1,
            None => self.insert(range.clone(), id, 1),
        }
    }

    pub fn subtract(&mut self, range: &Range<usize>, id: u64) {
        match self.get_mut(range, id) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.remove(range, id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn any_range() -> impl Strategy<Value = Range<usize>> {
        (0..3000usize, 0..12u32, 0..2048usize)
            .prop_map(|(start, shift, size)| start..start + 1 + (size >> shift))
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn finds_what_a_scan_finds(ranges in prop::collection::vec(any_range(), 0..60), query in any_range()) {
            let mut intervals = Intervals::default();
            for (id, range) in (0..).zip(&ranges) {
                intervals.insert(range.clone(), id, id);
            }
            for (id, range) in (0..).zip(&ranges).step_by(3) {
                prop_assert_eq!(intervals.remove(range, id), Some(id));
            }
            let mut found: Vec<_> = intervals.overlapping(&query).map(|(id, ..)| id).collect();
            found.sort();
            let kept = (0..).zip(&ranges).filter(|(id, range)| id % 3 != 0 && overlap(range, &query));
            prop_assert_eq!(found, kept.map(|(id, _)| id).collect::<Vec<u64>>());
        }
    }
}
