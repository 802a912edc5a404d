//! Checking a grid against a kernel's limits, and choosing its groups.

use crate::error::Result;
use crate::framework::{Grid, Limits, Signature};

/// Groups of this many items keep any GPU busy.
const USUAL_GROUP: usize = 256;
const WARP: usize = 32;

/// None if no item runs.
#[inline]
pub fn resolve(given: [usize; 3], local: [usize; 3], signature: &Signature) -> Result<Option<Grid>> {
    if given[0] == 0 {
        return Ok(None);
    }
    let (global, limits) = (given.map(|items| items.max(1)), &signature.limits);
    let items = global[0].checked_mul(global[1]).and_then(|items| items.checked_mul(global[2]));
    ensure!(items.is_some(), InvalidArgument, "the number of items in a grid of {given:?} overflows");
    let local = match (local, limits.required_group) {
        ([0, 0, 0], None) if signature.chooses_group => None,
        ([0, 0, 0], None) => Some(choose_group(global, limits)),
        ([0, 0, 0], required) => required,
        _ => Some(local.map(|items| items.max(1))),
    };
    if let Some(group) = local {
        check_group(global, group, limits)?;
    }
    let largest_group = local.unwrap_or(limits.group_extent.map(|extent| extent.min(limits.group_items)));
    ensure!(
        (0..3).all(|axis| global[axis] <= limits.groups[axis].saturating_mul(largest_group[axis])),
        InvalidArgument,
        "a grid of {given:?} in groups of {largest_group:?} needs more than the device's {:?} groups",
        limits.groups
    );
    Ok(Some(Grid { global, local, rank: given.iter().rposition(|items| *items > 0).unwrap_or(0) + 1 }))
}

#[inline]
fn check_group(global: [usize; 3], group: [usize; 3], limits: &Limits) -> Result {
    ensure!(
        (0..3).all(|axis| group[axis] == 1 || global[axis].is_multiple_of(group[axis])),
        InvalidArgument,
        "local size {group:?} does not divide global size {global:?}"
    );
    ensure!(
        group.iter().product::<usize>() <= limits.group_items
            && (0..3).all(|axis| group[axis] <= limits.group_extent[axis]),
        InvalidArgument,
        "local size {group:?} is more than the device's {:?}, or than {} items in all",
        limits.group_extent,
        limits.group_items
    );
    let other = limits.required_group.filter(|required| *required != group);
    other.map_or(Ok(()), |required| {
        Err(error!(InvalidArgument, "local size {group:?} is not the required {required:?}"))
    })
}

/// Exactly `global` items must run, so each axis takes a divisor.
#[inline]
fn choose_group(global: [usize; 3], limits: &Limits) -> [usize; 3] {
    // First the least that keeps the number of groups within the device's limit.
    let mut group: [usize; 3] = std::array::from_fn(|axis| match global[axis] {
        items if items <= limits.groups[axis] => 1,
        items => (items.div_ceil(limits.groups[axis])..=limits.group_extent[axis])
            .find(|size| items.is_multiple_of(*size))
            .unwrap_or(1),
    });
    for axis in (0..3).filter(|axis| global[*axis] > 1) {
        let others = group[(axis + 1) % 3] * group[(axis + 2) % 3];
        let most =
            (USUAL_GROUP.min(limits.group_items) / others).min(limits.group_extent[axis]).min(global[axis]);
        let whole_warps = (1..=most / WARP).rev().map(|warps| warps * WARP);
        let best = whole_warps.chain((1..=most).rev()).find(|size| global[axis].is_multiple_of(*size));
        group[axis] = group[axis].max(best.unwrap_or(1));
    }
    group
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA: Limits = Limits {
        group_items: 1024,
        group_extent: [1024, 1024, 64],
        groups: [i32::MAX as usize, 65535, 65535],
        local_bytes: 0,
        required_group: None,
    };

    #[test]
    fn chooses_divisors_within_the_limits() {
        assert_eq!(choose_group([1 << 20, 1, 1], &CUDA), [256, 1, 1]);
        assert_eq!(choose_group([1000, 1, 1], &CUDA), [250, 1, 1]);
        assert_eq!(choose_group([1009, 1, 1], &CUDA), [1, 1, 1]);
        assert_eq!(choose_group([8, 8, 100], &CUDA), [8, 8, 4]);
        assert_eq!(choose_group([256, 1 << 18, 1], &CUDA), [32, 8, 1]);
    }
}
