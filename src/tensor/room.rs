//! Making room in a full pool.
//!
//! Free bytes are of use only in a row, or as whole buffers that can go back to the driver. So a *plan*
//! names the place first, and nothing is evicted without one. The place's residents then move into
//! free ranges, which the replicas that are next in the order of eviction leave for them.

mod plan;

use super::MemoryNode;
use super::order::Victim;
use crate::error::{Error, Result};
use crate::framework::ALIGNMENT;
use crate::memory::Shortfall;
use plan::{Plan, Search};
use std::collections::BTreeSet;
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

/// One request's efforts.
#[derive(Default)]
pub struct RoomMaker {
    /// Replicas whose bytes could not be saved, by address, and why.
    stuck: BTreeSet<usize>,
    failure: Option<Error>,
    has_evicted: bool,
    fruitless_rounds: usize,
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

    /// Empties buffers of `size` bytes on the node's device. False if there are none to empty.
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
        let search = |node, window| Search::new(node, window, spares_kept, &stuck);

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
