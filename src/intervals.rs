//! A map from byte ranges, which may overlap, to values.

use std::collections::BTreeMap;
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

/// Sorts ranges by the magnitude of their length, then by start. A search looks back one magnitude
/// per level, so a few long ranges do not slow down searches among many short ones.
type Key = (u32, usize, u64);

fn key(range: &Range<usize>, id: u64) -> Key {
    (range.len().max(1).ilog2(), range.start, id)
}

/// Up to this many entries stand in a plain list, which is several times faster than the tree.
const LISTED: usize = 4;

/// An entry is named by its range and an id, which tells equal ranges apart.
pub struct Intervals<V> {
    listed: Vec<(u64, Range<usize>, V)>,
    tree: BTreeMap<Key, (Range<usize>, V)>,
    /// One bit for each level that the tree has held since it was last empty.
    levels: u64,
}

impl<V> Default for Intervals<V> {
    fn default() -> Self {
        Self { listed: Vec::new(), tree: BTreeMap::new(), levels: 0 }
    }
}

impl<V> Intervals<V> {
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.tree.is_empty()
    }

    /// The entry must not be there yet.
    #[inline(always)]
    pub fn insert(&mut self, range: Range<usize>, id: u64, value: V) {
        if self.listed.len() < LISTED {
            // Most maps hold one entry for good, and there may be millions of them.
            self.listed.reserve_exact(1);
            self.listed.push((id, range, value));
        } else {
            self.insert_in_tree(range, id, value);
        }
    }

    #[inline(never)]
    fn insert_in_tree(&mut self, range: Range<usize>, id: u64, value: V) {
        let key = key(&range, id);
        self.levels |= 1 << key.0;
        self.tree.insert(key, (range, value));
    }

    #[inline(always)]
    fn position(&self, range: &Range<usize>, id: u64) -> Option<usize> {
        self.listed.iter().position(|entry| entry.0 == id && entry.1 == *range)
    }

    #[inline(always)]
    pub fn remove(&mut self, range: &Range<usize>, id: u64) -> Option<V> {
        match self.position(range, id) {
            Some(index) => Some(self.listed.swap_remove(index).2),
            None => self.remove_from_tree(key(range, id)),
        }
    }

    #[inline(never)]
    fn remove_from_tree(&mut self, key: Key) -> Option<V> {
        let (_, value) = self.tree.remove(&key)?;
        if self.tree.is_empty() {
            self.levels = 0;
        }
        Some(value)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, range: &Range<usize>, id: u64) -> Option<&mut V> {
        match self.position(range, id) {
            Some(index) => Some(&mut self.listed[index].2),
            None => self.get_in_tree(range, id),
        }
    }

    #[inline(never)]
    fn get_in_tree(&mut self, range: &Range<usize>, id: u64) -> Option<&mut V> {
        self.tree.get_mut(&key(range, id)).map(|entry| &mut entry.1)
    }

    /// Calls `visit` with each entry that shares a byte with `range`.
    #[inline]
    pub fn overlapping<'a>(
        &'a self,
        range: &Range<usize>,
        mut visit: impl FnMut(u64, &'a Range<usize>, &'a V),
    ) {
        for (id, held, value) in &self.listed {
            if overlap(held, range) {
                visit(*id, held, value);
            }
        }
        let mut levels = self.levels;
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            let earliest = range.start.saturating_sub(usize::MAX >> (usize::BITS - 1 - level));
            for (key, (held, value)) in self.tree.range((level, earliest, 0)..(level, range.end, 0)) {
                if overlap(held, range) {
                    visit(key.2, held, value);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn any_range() -> impl Strategy<Value = Range<usize>> {
        (0..3000usize, 0..12u32, 0..2048usize).prop_map(|(start, shift, size)| start..start + (size >> shift))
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
            let mut found = Vec::new();
            intervals.overlapping(&query, |id, _, _| found.push(id));
            found.sort();
            let kept = (0..).zip(&ranges).filter(|(id, range)| id % 3 != 0 && overlap(range, &query));
            prop_assert_eq!(found, kept.map(|(id, _)| id).collect::<Vec<u64>>());
        }
    }
}
