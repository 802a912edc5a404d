//! Copies between a device and ordinary host memory: staged if helpers make that faster, and else left to
//! the driver.

use super::sides::{DeviceBox, HostBox};
use super::span::Span;
use super::{Direction, pipeline, within};
use crate::error::{Result, Status};
use crate::framework::{Layout, Place, Space};
use crate::memory::{Engine, Submission};
use crate::stream::Timeline;
use crate::workers::{self, Help};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Up to here the driver's own handling of ordinary memory is as fast as staging.
pub const SMALL_COPY: usize = 192 << 10;
/// Up to here it is faster than staging whose helpers have to be woken.
const SHORT_COPY: usize = 384 << 10;
/// Up to here it is faster than staging whose threads and caches have gone cold.
const MID_SIZED_COPY: usize = 2 << 20;
/// After this long, helpers sleep deeply and caches hold other things.
const PAUSE: Duration = Duration::from_millis(2);
/// For a strided copy the driver also pays for each row.
const MOST_ROWS: usize = 64;
const BOUNCE_BYTES: usize = 64 << 10;
/// With the staging slabs, these stay within 128 MiB of pinned memory.
const MOST_BOUNCE_BUFFERS: usize = 64;

/// Whether to leave a blocking copy of ordinary memory to the driver. Ask once for each copy.
#[inline]
pub fn suits_driver(engine: &Engine, layout: &Layout) -> bool {
    let size = layout.size();
    has_few_rows(layout)
        && (size <= SMALL_COPY
            || workers::cores() == 1
            || (size <= MID_SIZED_COPY && is_first_after_pause(engine, size)))
}

fn has_few_rows(layout: &Layout) -> bool {
    layout.extent[1] * layout.extent[2] <= MOST_ROWS
}

fn is_first_after_pause(engine: &Engine, size: usize) -> bool {
    let (now, pause) = (Instant::now(), if size <= SHORT_COPY { workers::LINGER } else { PAUSE });
    let last = super::state_of(engine).last_mid_sized_copy.lock().replace(now);
    last.is_none_or(|last| now - last > pause)
}

/// A blocking copy that is staged, unless staging has lately been slower than the driver.
pub fn copy_large(engine: &Engine, direction: Direction, mut device: Span, mut host: Span) -> Result {
    if !has_few_rows(&device) {
        return copy_staged(engine, None, direction, device, host).map(drop);
    }
    let (payoff, size) = (&super::state_of(engine).payoffs[direction as usize], device.size());
    let unhelped = payoff.bytes_without_help(size);
    if unhelped == size {
        return copy_by_driver(engine, direction, device, host, false);
    }
    if unhelped > 0 && device.is_linear() {
        copy_by_driver(engine, direction, device.slice(0..unhelped), host.slice(0..unhelped), false)?;
        (device, host) = (device.slice(unhelped..size), host.slice(unhelped..size));
    }
    let help = copy_staged(engine, None, direction, device, host)?;
    // What one thread stages alone takes up to half as long again as the driver's copy.
    payoff.record(size, help, (device.size() - help.bytes) / 2);
    Ok(())
}

/// Pinned memory for a small copy to pass through, since drivers start microseconds sooner on it.
#[inline(always)]
fn bounce_buffer<'a>(submission: &'a Submission, direction: Direction, size: usize) -> Option<Span<'a>> {
    let (engine, traits) = (submission.engine, &submission.engine.device.traits);
    let most = match direction {
        Direction::In if traits.inlines_small_uploads => 0,
        Direction::In => BOUNCE_BYTES,
        // The device writes slowly to lines that this core has just read.
        Direction::Out => BOUNCE_BYTES / 8,
    };
    if size > most || traits.shares_host_memory {
        return None;
    }
    let buffer = submission.queue_buffer(|| {
        let may_pin = super::state_of(engine).bounce_buffers.fetch_add(1, Relaxed) < MOST_BOUNCE_BUFFERS;
        if may_pin { engine.context.allocate(Space::Pinned, BOUNCE_BYTES).ok() } else { None }
    })?;
    // SAFETY: the buffer is large enough, and this blocking submission's alone.
    Some(unsafe { Span::new(Layout::linear(Place::Host(buffer.place.address()), size)) })
}

/// A blocking copy by the driver, or staged if it refuses. With `may_bounce` the spans are linear.
#[inline(always)]
pub fn copy_by_driver(
    engine: &Engine,
    direction: Direction,
    device: Span,
    host: Span,
    may_bounce: bool,
) -> Result {
    let result = engine.submit(
        None,
        #[inline(always)]
        |submission| {
            let bounce = if may_bounce { bounce_buffer(submission, direction, host.size()) } else { None };
            let copy_on_host = |dst: Span, src: Span| {
                let (to, from) = (dst.place.address() as *mut u8, src.place.address() as *const u8);
                // SAFETY: both are linear spans of host memory, of one size.
                unsafe { to.copy_from_nonoverlapping(from, dst.extent[0]) };
            };
            if let (Some(bounce), Direction::In) = (bounce, direction) {
                copy_on_host(bounce, host);
            }
            let (dst, src) = direction.arrange(device, bounce.unwrap_or(host));
            within::copy_last(submission, dst, src)?;
            if let (Some(bounce), Direction::Out) = (bounce, direction) {
                copy_on_host(host, bounce);
            }
            Ok(())
        },
    );
    match result {
        Err(error) if error.status() == Status::Unsupported => {
            copy_staged(engine, None, direction, device, host).map(drop)
        }
        result => result,
    }
}

/// The host's bytes are done with on return, even if work stays queued on `on`.
#[inline(never)]
pub fn copy_staged(
    engine: &Engine,
    on: Option<&Timeline>,
    direction: Direction,
    device: Span,
    host: Span,
) -> Result<Help> {
    engine.submit(on, |submission| {
        let device_side = DeviceBox::new(submission, device);
        pipeline::run(submission, direction, device.size(), &HostBox::new(host), &device_side)
    })
}
