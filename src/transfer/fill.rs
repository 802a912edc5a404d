//! Repeating a pattern of any size.

use super::sides::{DeviceBox, HostBox};
use super::within::copy_box;
use super::{Direction, background, check_stream, pipeline};
use crate::error::{Result, Status};
use crate::framework::{Layout, Place};
use crate::memory::{Engine, Submission, Use, ordered};
use crate::stream::Stream;
use crate::trace;

/// A pattern that the driver refuses is uploaded repeated to about this size, and then doubled.
const SEED: usize = 64 << 10;

pub fn fill(used: Use, pattern: &[u8], stream: Option<&Stream>) -> Result {
    let (uses, size) = (std::slice::from_ref(&used), used.range.len());
    check_stream(stream, uses)?;
    if size == 0 {
        return Ok(());
    }
    ensure!(
        size.is_multiple_of(pattern.len()),
        InvalidArgument,
        "{size} bytes is no multiple of the pattern's {} bytes",
        pattern.len()
    );
    let _span = trace::span("transfer", size, || format!("fill on {}", used.allocation.engine().device));
    let (engine, on) = match used.place() {
        Place::Host(_) => (Engine::native(), background(stream, uses, size)),
        Place::Device { .. } => (used.allocation.engine(), stream.map(Stream::timeline)),
    };
    ordered(uses, on, || {
        engine.submit(on, |submission| fill_on(submission, used.place(), size, shortest(pattern)))
    })
}

/// Halves a pattern that repeats itself, since drivers know only short ones.
#[inline]
fn shortest(mut pattern: &[u8]) -> &[u8] {
    loop {
        match pattern.split_at(pattern.len() / 2) {
            (first, second) if first == second => pattern = first,
            _ => return pattern,
        }
    }
}

#[inline]
fn fill_on(submission: &Submission, dst: Place, size: usize, pattern: &[u8]) -> Result {
    // SAFETY: the range is in use until the work is over, and a multiple of the pattern.
    match unsafe { submission.queue.fill(dst, size, pattern) } {
        Err(error) if error.status() == Status::Unsupported => {
            fill_by_doubling(submission, dst, size, pattern)
        }
        result => result,
    }
}

fn fill_by_doubling(submission: &Submission, dst: Place, size: usize, pattern: &[u8]) -> Result {
    let repeats = (size.min(SEED) / pattern.len()).max(1);
    let source = Layout {
        place: Place::Host(pattern.as_ptr() as usize),
        extent: [pattern.len(), repeats, 1],
        pitch: [0; 2],
    };
    let mut filled = source.size();
    pipeline::run(
        submission,
        Direction::In,
        filled,
        &HostBox::new(source),
        &DeviceBox::new(submission, Layout::linear(dst, filled)),
    )?;
    while filled < size {
        let step = filled.min(size - filled);
        copy_box(submission, &Layout::linear(dst.after(filled), step), &Layout::linear(dst, step))?;
        filled += step;
    }
    Ok(())
}
