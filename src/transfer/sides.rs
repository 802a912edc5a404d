//! Boxes as the two sides of the pipeline. Their layouts are valid until the submission's work is over.

use super::Direction;
use super::pipeline::{DeviceSide, HostSide, LARGEST_PIECE};
use super::within::copy_box;
use crate::error::Result;
use crate::framework::native::bytes::{Stores, copy_rows_here};
use crate::framework::{Layout, Place, WIDEST_WORD};
use crate::memory::Submission;
use std::ops::Range;

pub struct HostBox(Layout);

impl HostBox {
    pub fn new(layout: Layout) -> Self {
        Self(layout.simplified())
    }
}

impl HostSide for HostBox {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: usize, stores: Stores) -> Result {
        for (part, staged) in self.0.packed_at(packed, Place::Host(staging)) {
            let (dst, src) = direction.arrange(staged, part);
            // SAFETY: the box is valid, and the pipeline gave this thread that much staging.
            unsafe { copy_rows_here(&dst, &src, stores) };
        }
        Ok(())
    }
}

/// Scattered bytes cross the bus packed, into scratch, since the device rearranges them much faster.
pub struct Scratch(Option<Place>);

impl Scratch {
    pub const NONE: Self = Self(None);

    /// For a transfer of `size` bytes. A device that is full does without.
    pub fn lease(submission: &Submission, size: usize) -> Self {
        let has_bus = !submission.engine.device.traits.shares_host_memory;
        Self(has_bus.then(|| submission.scratch(size.min(LARGEST_PIECE)).ok()).flatten())
    }

    /// Moves `size` bytes to or from staging. `rearrange` copies between their packed form, at the
    /// place it is given, and where they belong.
    pub fn pass(
        &self,
        submission: &Submission,
        direction: Direction,
        staging: usize,
        size: usize,
        rearrange: impl FnOnce(Place) -> Result,
    ) -> Result {
        let Some(scratch) = self.0 else { return rearrange(Place::Host(staging)) };
        let (dst, src) =
            direction.arrange(Layout::linear(scratch, size), Layout::linear(Place::Host(staging), size));
        match direction {
            Direction::In => copy_box(submission, &dst, &src).and_then(|()| rearrange(scratch)),
            Direction::Out => rearrange(scratch).and_then(|()| copy_box(submission, &dst, &src)),
        }
    }
}

pub struct DeviceBox {
    layout: Layout,
    scratch: Scratch,
}

impl DeviceBox {
    pub fn new(submission: &Submission, layout: Layout) -> Self {
        let layout = layout.simplified();
        let all_bits = layout.place.address() | layout.extent[0] | layout.pitch[0] | layout.pitch[1];
        let is_direct = layout.is_linear()
            || (submission.engine.device.traits.has_copy_kernels && all_bits.is_multiple_of(WIDEST_WORD));
        Self {
            scratch: if is_direct { Scratch::NONE } else { Scratch::lease(submission, layout.size()) },
            layout,
        }
    }
}

impl DeviceSide for DeviceBox {
    fn enqueue(
        &self,
        submission: &Submission,
        direction: Direction,
        packed: Range<usize>,
        staging: usize,
    ) -> Result {
        self.scratch.pass(submission, direction, staging, packed.len(), |between| {
            self.layout.packed_at(packed.clone(), between).try_for_each(|(part, staged)| {
                let (dst, src) = direction.arrange(part, staged);
                copy_box(submission, &dst, &src)
            })
        })
    }
}
