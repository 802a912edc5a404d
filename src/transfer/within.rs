//! Copies that one queue does by itself, with what drivers refuse made up from what they accept.
//! The two sides of each have one extent, and are not empty.

use super::span::Span;
use crate::error::{Error, Result, Status};
use crate::framework::Layout;
use crate::memory::{Engine, Submission};

/// A linear copy onto itself goes through this much scratch at a time.
const SCRATCH_STEP: usize = 32 << 20;

/// Whether the stretches of an engine's memory that two boxes cover share a byte.
#[inline(always)]
pub fn may_overlap(engine: &Engine, a: Span, b: Span) -> bool {
    let start = |span: Span| span.place.comparable(&engine.device.traits);
    start(a).overlaps(a.span(), start(b), b.span())
}

/// Queues a copy between two boxes of one extent.
///
/// # Safety
/// They are apart and not empty, and valid until the submission's work is over.
pub unsafe fn copy_box(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    // SAFETY: the caller's promise is the same.
    unsafe { copy(submission, Span::new(*dst), Span::new(*src)) }
}

/// Queues a copy between two spans that are apart.
#[inline]
pub fn copy(submission: &Submission, dst: Span, src: Span) -> Result {
    assert!(dst.extent == src.extent, "the sides of a copy differ in extent");
    if dst.is_linear() {
        // SAFETY: both are spans of this size.
        return unsafe { submission.queue.copy(dst.place, src.place, dst.size()) };
    }
    copy_rows(submission, dst, src)
}

#[inline(never)]
fn copy_rows(submission: &Submission, dst: Span, src: Span) -> Result {
    if try_strided(submission, dst, src)? {
        return Ok(());
    }
    // Drivers may refuse a box whose last row ends with the buffer, since its pitch would not fit.
    let last_row = dst.size() - dst.extent[0];
    for packed in [0..last_row, last_row..dst.size()] {
        for (to, from) in dst.parts(packed.clone()).zip(src.parts(packed)) {
            if !try_strided(submission, to, from)? {
                to.rows().zip(from.rows()).try_for_each(|(to, from)| copy(submission, to, from))?;
            }
        }
    }
    Ok(())
}

/// False if the driver refuses these boxes.
fn try_strided(submission: &Submission, dst: Span, src: Span) -> Result<bool> {
    // SAFETY: both are spans of one extent.
    match unsafe { submission.queue.copy_strided(&dst, &src) } {
        Err(error) if error.status() == Status::Unsupported => Ok(false),
        result => result.map(|()| true),
    }
}

/// Like `copy`, as the submission's last work. A blocking one is then over.
#[inline(always)]
pub fn copy_last(submission: &Submission, dst: Span, src: Span) -> Result {
    if !(submission.is_blocking() && dst.is_linear() && dst.extent == src.extent) {
        return copy(submission, dst, src);
    }
    // SAFETY: both are spans of this size.
    unsafe { submission.queue.copy_now(dst.place, src.place, dst.size()) }?;
    submission.note_finished();
    Ok(())
}

/// Like `copy_last`, but as if all of the source were read before the destination is written.
#[inline(always)]
pub fn copy_overlapping(submission: &Submission, dst: Span, src: Span) -> Result {
    let is_memmove = dst.is_linear() && dst.place.host().is_some();
    if is_memmove || !may_overlap(submission.engine, dst, src) {
        copy_last(submission, dst, src)
    } else {
        copy_through_scratch(submission, dst, src)
    }
}

#[cold]
fn copy_through_scratch(submission: &Submission, dst: Span, src: Span) -> Result {
    if *dst == *src {
        return Ok(());
    }
    let size = dst.size();
    let lease = |most: usize| Span::scratch(submission, size.min(most));
    // On a device that is nearly full, a linear copy makes do with less.
    let scratch = if dst.is_linear() {
        lease(SCRATCH_STEP).or_else(|_| lease(SCRATCH_STEP / 128))
    } else {
        lease(size)
    }?;
    let mut steps: Vec<_> = super::steps(size, scratch.size()).collect();
    // Each step must be read before another overwrites it.
    if dst.place.address() > src.place.address() {
        steps.reverse();
    }
    let mut has_written = false;
    let mut copy_all = || {
        for (to, from) in
            steps.iter().flat_map(|packed| dst.parts(packed.clone()).zip(src.parts(packed.clone())))
        {
            copy(submission, scratch.shaped(to.extent), from)?;
            has_written = true;
            copy(submission, to, scratch.shaped(to.extent))?;
        }
        Ok(())
    };
    // A second try would read what the first has written.
    copy_all().map_err(|error: Error| if has_written { error.for_good() } else { error })
}
