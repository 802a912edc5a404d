//! Finding the place to clear. Nothing here moves a replica.

use crate::tensor::MemoryNode;
use crate::tensor::order::Victim;
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;

/// What to clear on one node.
#[derive(Default)]
pub struct Plan {
    pub ranges: RangeSet<usize>,
    pub residents: Vec<Victim>,
    /// The bytes of whole buffers among the ranges.
    pub buffer_bytes: usize,
    /// The buffer in which it makes room for the block, if it does not just empty buffers.
    pub window_in: Option<usize>,
}

/// A range of a buffer that can be cleared, and who is in it.
type Part = (Range<usize>, Option<Victim>);

/// One look at a node's buffers.
pub struct Search<'a> {
    node: &'a MemoryNode,
    /// The bytes that must lie in a row, if that is of any use.
    window: Option<usize>,
    spares_kept: bool,
    stuck: &'a BTreeSet<usize>,
    /// The residents of what has been looked at.
    seen: BTreeSet<usize>,
    /// The replicas that alone keep slabs of plain memory from going back, and the bytes of those slabs.
    pub lodgers: Vec<Victim>,
    pub lodged_bytes: usize,
}

impl<'a> Search<'a> {
    pub fn new(
        node: &'a MemoryNode,
        window: Option<usize>,
        spares_kept: bool,
        stuck: &'a BTreeSet<usize>,
    ) -> Self {
        Self { node, window, spares_kept, stuck, seen: BTreeSet::new(), lodgers: Vec::new(), lodged_bytes: 0 }
    }

    /// The cheapest window around the replica at `address`, or else its buffer if that can be emptied.
    fn plan_around(&mut self, address: usize) -> Option<Plan> {
        let movable = |address| {
            let found = self.node.victim_at(address);
            found.filter(|(victim, _)| !(self.stuck.contains(&address) || victim.is_kept && self.spares_kept))
        };
        let (_, memory) = self.seen.insert(address).then(|| movable(address))??;
        let reach = self.window.unwrap_or(usize::MAX);
        let around = self.node.pool.on_device.neighbourhood(memory.allocation.location()?, reach);
        let middle = around.extents.iter().position(|extent| extent.range.start == address)?;
        let part = |index: usize| {
            let (range, is_free) = (around.extents[index].range.clone(), around.extents[index].is_free);
            let resident = if is_free { None } else { Some(movable(range.start)?.0) };
            Some((range, resident))
        };
        let mut run: Vec<Part> = (0..middle).rev().map_while(part).collect();
        run.reverse();
        run.extend((middle..around.extents.len()).map_while(part));

        let plan_of = |parts: &[Part]| Plan {
            ranges: parts.iter().map(|part| part.0.clone()).collect(),
            residents: parts.iter().filter_map(|part| part.1.clone()).collect(),
            ..Plan::default()
        };
        if let Some(window) = self.window.and_then(|size| cheapest_window(&run, size, address)) {
            return Some(Plan { window_in: Some(around.buffer.start), ..plan_of(window) });
        }
        let whole = plan_of(&run);
        self.seen.extend(whole.residents.iter().map(|resident| resident.address));
        let is_all = whole.ranges.gaps(&around.buffer).next().is_none();
        if is_all && !around.is_drivers {
            self.lodgers.extend(whole.residents.iter().cloned());
            self.lodged_bytes += around.buffer.len();
        }
        (is_all && around.is_drivers).then(|| Plan { buffer_bytes: around.buffer.len(), ..whole })
    }

    /// A window in a buffer that has fixed blocks already.
    pub fn plan_in_mixed_buffer(&mut self) -> Option<Plan> {
        for mut rest in self.node.pool.on_device.mixed_buffers() {
            while let Some(address) = self.node.order.first_address_in(rest.clone()) {
                match self.plan_around(address) {
                    Some(plan) if plan.window_in.is_some() => return Some(plan),
                    _ => rest.start = address + 1,
                }
            }
        }
        None
    }

    /// Follows the order of eviction to a window, or until whole buffers hold `bytes`. It may find less.
    pub fn plan(&mut self, bytes: usize) -> Plan {
        let mut plan = Plan::default();
        self.node.offer_victims(|victim, _| {
            match self.plan_around(victim.address) {
                Some(found) if found.window_in.is_some() => plan = found,
                Some(found) => {
                    plan.ranges.extend(found.ranges);
                    plan.residents.extend(found.residents);
                    plan.buffer_bytes += found.buffer_bytes;
                }
                None => {}
            }
            plan.window_in.is_some() || plan.buffer_bytes >= bytes
        });
        plan
    }
}

/// The neighbours that cover `size` bytes, and the part at `anchor`, with the fewest bytes of residents.
fn cheapest_window(run: &[Part], size: usize, anchor: usize) -> Option<&[Part]> {
    let cost = |part: &Part| part.1.as_ref().map_or(0, |resident| resident.size);
    let (mut first, mut sum, mut best) = (0, 0, None::<(usize, &[Part])>);
    for (last, part) in run.iter().enumerate() {
        sum += cost(part);
        while first < last && run[first].0.start < anchor && part.0.end - run[first + 1].0.start >= size {
            sum -= cost(&run[first]);
            first += 1;
        }
        let is_window = part.0.end > anchor && part.0.end - run[first].0.start >= size;
        if is_window && best.is_none_or(|(least, _)| sum < least) {
            best = Some((sum, &run[first..=last]));
        }
    }
    best.map(|(_, window)| window)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::storage::Storage;
    use std::sync::Arc;

    #[test]
    fn the_cheapest_window_holds_its_anchor_and_the_most_free_bytes() {
        let storage = Storage::new(false);
        let part = |range: Range<usize>, is_taken: bool| {
            let (address, size, storage) = (range.start, range.len(), Arc::clone(&storage));
            (range, is_taken.then_some(Victim { storage, replica: 0, address, size, is_kept: false }))
        };
        let run = [
            part(0..40, false),
            part(40..50, true),
            part(50..60, true),
            part(60..65, false),
            part(65..90, true),
        ];
        let window = |size, anchor| {
            cheapest_window(&run, size, anchor).map(|parts| parts[0].0.start..parts[parts.len() - 1].0.end)
        };
        assert_eq!(window(10, 50), Some(50..60));
        assert_eq!(window(15, 50), Some(50..65));
        assert_eq!(window(30, 50), Some(0..60));
        assert_eq!(window(30, 65), Some(60..90));
        assert_eq!(window(91, 50), None);
    }
}
