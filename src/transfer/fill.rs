//! Repeating a pattern of any size.

use super::route::Endpoint;
use super::sides::{DeviceBox, HostBox};
use super::span::Span;
use super::{Direction, background, capture, check_stream, pipeline, within};
use crate::error::{Result, Status};
use crate::framework::native::bytes;
use crate::framework::{Layout, Place};
use crate::memory::{Engine, LARGEST_STAGING, Submission, Use, ordered};
use crate::stream::{Stream, Timeline};
use crate::sync::assert_may_block;
use crate::trace;

/// A pattern that the driver refuses is uploaded repeated to about this size, and then doubled.
const SEED: usize = 64 << 10;
/// A graph keeps its seed in staging memory for life, so that one is small.
const RECORDED_SEED: usize = 4 << 10;

pub fn fill(used: Use, pattern: &[u8], stream: Option<&Stream>) -> Result {
    let (uses, dst, size) = (std::slice::from_ref(&used), Span::of(&used), used.range.len());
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
    let (pattern, timeline) = (shortest(pattern), stream.map(Stream::timeline));
    if let Some(timeline) = timeline.filter(|timeline| timeline.queue().is_capturing()) {
        return record_fill(&used, pattern, timeline);
    }
    let (engine, on) = match dst.place {
        Place::Host(_) => (Engine::native(), background(stream, uses, size)),
        Place::Device { .. } => (used.allocation.engine(), timeline),
    };
    ordered(uses, on, || engine.submit(on, |submission| fill_span(submission, dst, pattern, upload_seed)))
}

#[cold]
fn record_fill(used: &Use, pattern: &[u8], timeline: &Timeline) -> Result {
    let dst = Endpoint::new(Span::of(used), Some(used.allocation));
    capture::check_reach(dst.engine, &dst)?;
    ordered(std::slice::from_ref(used), Some(timeline), || {
        dst.engine.submit(Some(timeline), |submission| {
            fill_span(submission, dst.span.mapped(submission)?, pattern, record_seed)
        })
    })
}

/// Halves a pattern that repeats itself, since drivers know only short ones.
#[inline]
fn shortest(mut pattern: &[u8]) -> &[u8] {
    assert_may_block();
    loop {
        match pattern.split_at(pattern.len() / 2) {
            (first, second) if first == second => pattern = first,
            _ => return pattern,
        }
    }
}

/// If the driver refuses the pattern, `seed` fills the start and returns how much, which is then doubled.
#[inline(always)]
fn fill_span(
    submission: &Submission,
    dst: Span,
    pattern: &[u8],
    seed: fn(&Submission, Span, &[u8]) -> Result<usize>,
) -> Result {
    // SAFETY: the span is linear, and a multiple of the pattern.
    let mut filled = match unsafe { submission.queue.fill(dst.place, dst.size(), pattern) } {
        Err(error) if error.status() == Status::Unsupported => seed(submission, dst, pattern)?,
        result => return result,
    };
    while filled < dst.size() {
        let step = filled.min(dst.size() - filled);
        within::copy(submission, dst.slice(filled..filled + step), dst.slice(0..step))?;
        filled += step;
    }
    Ok(())
}

/// How often to repeat the pattern for a seed of about `most` bytes.
fn repeats(dst: Span, pattern: &[u8], most: usize) -> usize {
    (dst.size().min(most) / pattern.len()).max(1)
}

#[inline(never)]
fn upload_seed(submission: &Submission, dst: Span, pattern: &[u8]) -> Result<usize> {
    let (place, extent) =
        (Place::Host(pattern.as_ptr() as usize), [pattern.len(), repeats(dst, pattern, SEED), 1]);
    // SAFETY: each row is the pattern, which the pipeline only reads, and only within its call.
    let seed = unsafe { Span::new(Layout { place, extent, pitch: [0; 2] }) };
    let device = DeviceBox::new(submission, dst.slice(0..seed.size()));
    pipeline::run(submission, Direction::In, seed.size(), &HostBox::new(seed), &device)?;
    Ok(seed.size())
}

fn record_seed(submission: &Submission, dst: Span, pattern: &[u8]) -> Result<usize> {
    let size = pattern.len() * repeats(dst, pattern, RECORDED_SEED);
    let seed = if size <= LARGEST_STAGING { Span::staging(submission, size) } else { None };
    let seed = seed.ok_or_else(|| {
        capture::refusal(format_args!("no staging memory is left for a pattern of {} bytes", pattern.len()))
    })?;
    // SAFETY: the span is host memory that nothing else uses, and a multiple of the pattern.
    unsafe { bytes::fill(seed.place.address(), size, pattern) };
    within::copy(submission, dst.slice(0..size), seed.mapped(submission)?)?;
    Ok(size)
}
