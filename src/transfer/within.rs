//! Copies that one queue does by itself, with what drivers refuse made up from what they accept.
//! All layouts here are valid until the submission's work is over.

use crate::error::{Result, Status};
use crate::framework::Layout;
use crate::memory::Submission;

/// A linear copy onto itself goes through this much scratch at a time.
const SCRATCH_STEP: usize = 32 << 20;

/// The two do not overlap.
#[inline]
pub fn copy_box(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    if dst.is_linear() {
        // SAFETY: both are valid, apart, and not empty.
        return unsafe { submission.queue.copy(dst.place, src.place, dst.size()) };
    }
    copy_rows(submission, dst, src)
}

#[inline(never)]
fn copy_rows(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    // Drivers may refuse a box whose last row ends with the buffer, since its pitch would not fit.
    try_box(submission, dst, src, || {
        let (size, width) = (dst.size(), dst.extent[0]);
        let parts = |side: &Layout| {
            side.parts(0..size - width).chain(side.parts(size - width..size)).collect::<Vec<_>>()
        };
        parts(dst).iter().zip(parts(src)).try_for_each(|((_, to), (_, from))| {
            let row =
                |(to, from)| copy_box(submission, &Layout::linear(to, width), &Layout::linear(from, width));
            try_box(submission, to, &from, || to.rows().zip(from.rows()).try_for_each(row))
        })
    })
}

fn try_box(
    submission: &Submission,
    dst: &Layout,
    src: &Layout,
    otherwise: impl FnOnce() -> Result,
) -> Result {
    // SAFETY: both are valid, apart, and not empty.
    match unsafe { submission.queue.copy_strided(dst, src) } {
        Err(error) if error.status() == Status::Unsupported => otherwise(),
        result => result,
    }
}

/// Like `copy_box`, as the submission's last work.
#[inline]
pub fn copy_last(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    if !(submission.is_blocking() && dst.is_linear()) {
        return copy_box(submission, dst, src);
    }
    // SAFETY: both are valid, apart, and not empty.
    unsafe { submission.queue.copy_now(dst.place, src.place, dst.size()) }
        .map(|()| submission.note_finished())
}

/// Behaves as if all of the source were read before the destination is written.
#[inline]
pub fn move_box(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    let is_memmove = dst.is_linear() && dst.place.host().is_some();
    if is_memmove || !dst.place.overlaps(dst.span(), src.place, src.span()) {
        copy_last(submission, dst, src)
    } else {
        move_through_scratch(submission, dst, src)
    }
}

#[cold]
fn move_through_scratch(submission: &Submission, dst: &Layout, src: &Layout) -> Result {
    if dst == src {
        return Ok(());
    }
    let size = dst.size();
    let lease = |most: usize| submission.scratch(size.min(most)).map(|scratch| (scratch, size.min(most)));
    // On a device that is nearly full, a linear copy makes do with less.
    let (scratch, step) = if dst.is_linear() {
        lease(SCRATCH_STEP).or_else(|_| lease(SCRATCH_STEP / 128))
    } else {
        lease(size)
    }?;
    let steps = size.div_ceil(step);
    // Start at the end that is overwritten last.
    (0..steps).map(|index| if dst.place < src.place { index } else { steps - 1 - index }).try_for_each(
        |index| {
            let packed = index * step..size.min((index + 1) * step);
            dst.parts(packed.clone()).zip(src.parts(packed)).try_for_each(|((_, to), (_, from))| {
                let between = Layout::dense(scratch, to.extent);
                copy_box(submission, &between, &from).and_then(|()| copy_box(submission, &to, &between))
            })
        },
    )
}
