//! Boxes as the two sides of the pipeline.

use super::pipeline::{DeviceSide, LARGEST_PIECE};
use super::ring::HostSide;
use super::span::Span;
use super::{Direction, within};
use crate::error::Result;
use crate::framework::WIDEST_WORD;
use crate::framework::native::bytes::{Stores, copy_rows_here};
use crate::memory::Submission;
use std::ops::Range;

pub struct HostBox<'a>(Span<'a>);

impl<'a> HostBox<'a> {
    pub fn new(span: Span<'a>) -> Self {
        Self(span.simplified())
    }
}

impl HostSide for HostBox<'_> {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: Span, stores: Stores) -> Result {
        for (part, staged) in self.0.packed_in(packed, staging) {
            let (dst, src) = direction.arrange(staged, part);
            // SAFETY: both are spans of host memory with one extent, and staging is apart from all else.
            unsafe { copy_rows_here(&dst, &src, stores) };
        }
        Ok(())
    }
}

/// Queues the copy from a range of a box's packed form to a linear buffer, or for `In` the reverse.
pub fn copy_packed(
    submission: &Submission,
    direction: Direction,
    span: Span,
    packed: Range<usize>,
    buffer: Span,
) -> Result {
    span.packed_in(packed, buffer).try_for_each(|(part, dense)| {
        let (dst, src) = direction.arrange(part, dense);
        within::copy(submission, dst, src)
    })
}

/// Scattered bytes cross the bus packed, into scratch, since the device rearranges them much faster.
pub struct Packer<'a> {
    pub submission: &'a Submission<'a>,
    scratch: Option<Span<'a>>,
}

impl<'a> Packer<'a> {
    /// For a transfer of `size` bytes. A device that is full does without scratch.
    pub fn new(submission: &'a Submission<'a>, size: usize, wants_scratch: bool) -> Self {
        let leases = wants_scratch && !submission.engine.device.traits.shares_host_memory;
        let scratch = if leases { Span::scratch(submission, size.min(LARGEST_PIECE)).ok() } else { None };
        Self { submission, scratch }
    }

    /// Moves bytes to or from `staging`. `rearrange` copies between their packed form, in the span
    /// that it is given, and where they belong.
    pub fn pass(
        &self,
        direction: Direction,
        staging: Span,
        rearrange: impl FnOnce(Span) -> Result,
    ) -> Result {
        let Some(scratch) = self.scratch else { return rearrange(staging) };
        let scratch = scratch.slice(0..staging.size());
        match direction {
            Direction::In => {
                within::copy(self.submission, scratch, staging).and_then(|()| rearrange(scratch))
            }
            Direction::Out => {
                rearrange(scratch).and_then(|()| within::copy(self.submission, staging, scratch))
            }
        }
    }
}

pub struct DeviceBox<'a> {
    span: Span<'a>,
    packer: Packer<'a>,
}

impl<'a> DeviceBox<'a> {
    pub fn new(submission: &'a Submission<'a>, span: Span<'a>) -> Self {
        let span = span.simplified();
        let all_bits = span.place.address() | span.extent[0] | span.pitch[0] | span.pitch[1];
        let is_direct = span.is_linear()
            || (submission.engine.device.traits.has_copy_kernels && all_bits.is_multiple_of(WIDEST_WORD));
        Self { span, packer: Packer::new(submission, span.size(), !is_direct) }
    }
}

impl DeviceSide for DeviceBox<'_> {
    fn enqueue(&self, direction: Direction, packed: Range<usize>, staging: Span) -> Result {
        let rearrange =
            |buffer: Span| copy_packed(self.packer.submission, direction, self.span, packed, buffer);
        self.packer.pass(direction, staging, rearrange)
    }
}
