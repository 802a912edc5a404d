//! Making room in a full pool.
//!
//! Free bytes are of use only in a row, or as whole buffers that can go back to the driver. So a *plan*
//! names the place first, and nothing is evicted without one. The place's residents then move into
//! free ranges, which the replicas that are next in the order of eviction leave for them.

use super::MemoryNode;
use super::order::Victim;
use crate::error::{Error, Result};
use crate::framework::ALIGNMENT;
use crate::memory::Shortfall;
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// So many rounds may evict nothing while other threads change the pool.
const FRUITLESS_ROUNDS: usize = 64;

/// What a request lacks.
#[derive(Clone, Copy)]
pub enum Need {
    /// A block of the pool.
    Block { size: usize, is_movable: bool },
    /// Room in the driver.
    Buffers { size: usize },
}

/// What to clear on one node.
#[derive(Default)]
struct Plan {
    ranges: RangeSet<usize>,
    residents: Vec<Victim>,
    /// The bytes of whole buffers among the ranges.
    buffer_bytes: usize,
    /// The buffer in which it makes room for the block, if it does not just empty buffers.
    window_in: Option<usize>,
}

/// A range of a buffer that can be cleared, and who is in it.
type Part = (Range<usize>, Option<Victim>);

/// One request's efforts.
#[derive(Default)]
pub struct RoomMaker {
    /// Replicas whose bytes could not be saved, by address, and why.
    stuck: BTreeSet<usize>,
    failure: Option<Error>,
    has_evicted: bool,
    fruitless_rounds: usize,
}

/// One look at a node's buffers.
struct Search<'a> {
    node: &'a MemoryNode,
    /// The bytes that must lie in a row, if that is of any use.
    window: Option<usize>,
    spares_kept: bool,
    stuck: &'a BTreeSet<usize>,
    /// The residents of what has been looked at.
    seen: BTreeSet<usize>,
    /// The replicas that alone keep slabs of plain memory from going back, and the bytes of those slabs.
    lodgers: Vec<Victim>,
    lodged_bytes: usize,
}

impl Search<'_> {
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
    fn plan_in_mixed_buffer(&mut self) -> Option<Plan> {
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
    fn plan(&mut self, bytes: usize) -> Plan {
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

impl RoomMaker {
    /// One round, for a request to `node` that has just failed. False if there is no room to be made.
    pub fn make_room(&mut self, node: &Arc<MemoryNode>, need: Need) -> Result<bool> {
        if node.commit_finished_jobs() {
            return Ok(true);
        }
        let (changes, had_transit) = (node.order.changes(), node.order.has_transit());
        self.has_evicted = false;
        let has_acted = self.evict_one_that_suffices(node, need)
            || self.plan_and_clear(node, need, true)
            || self.plan_and_clear(node, need, false);
        if !has_acted && (had_transit || node.order.has_transit()) {
            std::thread::yield_now();
            return Ok(true);
        }
        self.fruitless_rounds += usize::from(!self.has_evicted);
        if (has_acted || node.order.changes() != changes) && self.fruitless_rounds <= FRUITLESS_ROUNDS {
            return Ok(true);
        }
        self.failure.take().map_or(Ok(false), Err)
    }

    /// Empties buffers of `size` bytes on the node's device, as far as one round can. False if there are none.
    pub fn empty_buffers(mut self, node: &Arc<MemoryNode>, size: usize) -> bool {
        let in_use = || {
            MemoryNode::all_on(node.engine())
                .iter()
                .map(|node| node.pool.on_device.bytes_in_use())
                .sum::<usize>()
        };
        let before = in_use();
        while self.make_room(node, Need::Buffers { size }).unwrap_or(false) {
            if self.has_evicted || in_use() < before {
                return true;
            }
        }
        false
    }

    /// A tensor mostly fits where the next victim was, and then needs no plan.
    fn evict_one_that_suffices(&mut self, node: &Arc<MemoryNode>, need: Need) -> bool {
        let Need::Block { size, is_movable: true } = need else { return false };
        node.offer_victims(|victim, waits| {
            victim.size < size || victim.is_kept || self.evict(node, victim, waits)
        });
        self.has_evicted
    }

    /// False if there is no plan.
    fn plan_and_clear(&mut self, node: &Arc<MemoryNode>, need: Need, spares_kept: bool) -> bool {
        let heap = &node.pool.on_device;
        let (size, window, Shortfall { under_limit, on_device }) = match need {
            Need::Block { size, .. } => (size, Some(size.next_multiple_of(ALIGNMENT)), heap.shortfall(size)),
            Need::Buffers { size } => (size, None, Shortfall { under_limit: 0, on_device: size }),
        };
        let (stuck, missing) = (self.stuck.clone(), under_limit.max(on_device));
        let search = |node, window| Search {
            node,
            window,
            spares_kept,
            stuck: &stuck,
            seen: BTreeSet::new(),
            lodgers: Vec::new(),
            lodged_bytes: 0,
        };

        let is_fixed = matches!(need, Need::Block { is_movable: false, .. });
        let in_mixed = is_fixed.then(|| search(node, window).plan_in_mixed_buffer()).flatten();
        if is_fixed && in_mixed.is_none() && heap.mix_any(size) {
            return true;
        }
        let mut own_search = search(node, window);
        let own = in_mixed.unwrap_or_else(|| own_search.plan(missing));
        if let Some(buffer) = own.window_in {
            is_fixed.then(|| heap.mix(buffer));
            self.clear(node, own, size, missing);
            return true;
        }

        // Where the device itself is full, other backends on it make room too.
        let mut found = own.buffer_bytes;
        let may_ask_others =
            (under_limit..missing).contains(&found) && !node.engine().device.traits.shares_host_memory;
        let (others, mut plans) =
            (if may_ask_others { node.neighbours() } else { Vec::new() }, vec![(node, own)]);
        for other in &others {
            if found < missing {
                let plan = search(other, None).plan(missing - found);
                found += plan.buffer_bytes;
                plans.push((other, plan));
            }
        }
        if found < missing {
            let would_help = found + own_search.lodged_bytes >= missing;
            return would_help && own_search.lodgers.iter().any(|lodger| self.evict(node, lodger, true));
        }
        for (node, plan) in plans {
            let bytes = plan.buffer_bytes;
            self.clear(node, plan, size.min(bytes), missing.min(bytes));
        }
        true
    }

    /// Empties the plan's ranges for a request of `size` bytes, or stops when buffers of `enough` bytes
    /// have fallen idle. It evicts no more than twice the size and one replica.
    fn clear(&mut self, node: &Arc<MemoryNode>, plan: Plan, size: usize, enough: usize) {
        let heap = &node.pool.on_device;
        let resident_bytes = plan.residents.iter().map(|resident| resident.size).sum();
        // What may be evicted beside the residents that have yet to leave.
        let mut allowance = (2 * size).saturating_sub(resident_bytes).cast_signed();
        let addresses: BTreeSet<_> = plan.residents.iter().map(|resident| resident.address).collect();
        let goal = heap.bytes_in_use().checked_sub(enough);
        for resident in &plan.residents {
            while node.victim_at(resident.address).is_some_and(|(found, _)| found.is_same(resident)) {
                if goal.is_some_and(|goal| heap.bytes_in_use() <= goal) {
                    return;
                }
                if resident.relocate(node, &plan.ranges) {
                    allowance += resident.size.cast_signed();
                    break;
                }
                let next = self.next_victim(node).filter(|next| {
                    // One that is as large makes room for the resident, which then is not evicted.
                    let refund = if next.size >= resident.size { resident.size } else { 0 };
                    addresses.contains(&next.address)
                        || resident.is_kept
                        || (next.size - refund).cast_signed() <= allowance
                });
                let victim = next.as_ref().unwrap_or(resident);
                if !self.evict(node, victim, true) {
                    return;
                }
                if !addresses.contains(&victim.address) {
                    allowance -= victim.size.cast_signed();
                }
            }
        }
    }

    fn next_victim(&self, node: &MemoryNode) -> Option<Victim> {
        let mut next = None;
        node.offer_victims(|victim, _| {
            next = (!self.stuck.contains(&victim.address)).then(|| victim.clone());
            next.is_some()
        });
        next.filter(|victim| !victim.is_kept)
    }

    /// True if it has left.
    fn evict(&mut self, node: &Arc<MemoryNode>, victim: &Victim, waits: bool) -> bool {
        if self.stuck.contains(&victim.address) {
            return false;
        }
        // The first try may be what finds out that background work has spoiled some bytes.
        let has_left =
            victim.evict(node, waits).or_else(|_| victim.evict(node, waits)).unwrap_or_else(|error| {
                // A replica that cannot be saved must not keep the others from leaving.
                self.stuck.insert(victim.address);
                self.failure = Some(error);
                false
            });
        self.has_evicted |= has_left;
        has_left
    }
}
