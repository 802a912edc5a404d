//! Blocking copies between devices that no single queue can do.

use super::route::{Endpoint, Route};
use super::sides::copy_packed;
use super::span::{HostBuffer, Span};
use super::{Direction, steps};
use crate::error::{Result, Status};
use crate::framework::{Buffer, Layout};
use crate::memory::Engine;
use crate::sys::process;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

const SMALLEST_BRIDGE: usize = 2 << 20;
/// Each step makes the device switch between the two drivers, so steps are large.
const LARGEST_BRIDGE: usize = 256 << 20;
const RELAY_STEP: usize = 8 << 20;
const RELAY_SLOTS: usize = 3;

/// Device memory that two frameworks have open, kept by the engine that imported it.
#[derive(Default)]
pub enum Bridge {
    #[default]
    Unbuilt,
    Impossible,
    Open {
        imported: Buffer,
        exported: Buffer,
        size: usize,
    },
}

#[inline(never)]
pub fn copy(dst: &Endpoint, src: &Endpoint) -> Result {
    let (a, b) = (dst.engine.device, src.engine.device);
    let is_one_device = a.framework != b.framework && a.is_same_hardware(b);
    if is_one_device && process::switch("COASTER_INTEROP") != Some(false) && over_bridge(dst, src)? {
        return Ok(());
    }
    through_host(dst, src)
}

fn build_bridge(exporter: &Engine, importer: &Engine, size: usize) -> Result<Bridge> {
    let (exported, descriptor) = exporter.device.export_buffer(size)?;
    Ok(Bridge::Open {
        imported: crate::sys::thread::uncancellable(|| importer.context.import_buffer(descriptor, size))?,
        exported,
        size,
    })
}

/// False if the two drivers cannot share memory.
fn over_bridge(dst: &Endpoint, src: &Endpoint) -> Result<bool> {
    let is_export = src.engine.device.traits.exports_buffers;
    let (exporter, importer) = if is_export { (src.engine, dst.engine) } else { (dst.engine, src.engine) };
    let wanted = dst.span.size().clamp(SMALLEST_BRIDGE, LARGEST_BRIDGE).next_power_of_two();
    let mut bridge = super::state_of(importer).bridge.lock();
    if matches!(*bridge, Bridge::Unbuilt) || matches!(*bridge, Bridge::Open { size, .. } if size < wanted) {
        match build_bridge(exporter, importer, wanted) {
            Ok(built) => *bridge = built,
            Err(error) if error.status() == Status::OutOfMemory => {}
            Err(_) => *bridge = Bridge::Impossible,
        }
    }
    let Bridge::Open { imported, exported, size } = &*bridge else { return Ok(false) };
    let copy_step = |endpoint: &Endpoint, direction, packed| {
        let is_imported = Arc::ptr_eq(endpoint.engine, importer);
        let place = if is_imported { imported.place } else { exported.place };
        // SAFETY: the lock keeps the bridge until the blocking submission is over.
        let buffer = unsafe { Span::new(Layout::linear(place, *size)) };
        endpoint.engine.submit(None, |submission| {
            if !is_imported {
                return copy_packed(submission, direction, endpoint.span, packed, buffer);
            }
            // SAFETY: the buffer was imported into this submission's context.
            let hold = |hold| unsafe { submission.queue.hold_import(place, hold) };
            hold(true)?;
            copy_packed(submission, direction, endpoint.span, packed, buffer).and(hold(false))
        })
    };
    for packed in steps(dst.span.size(), *size) {
        copy_step(src, Direction::Out, packed.clone())?;
        copy_step(dst, Direction::In, packed)?;
    }
    Ok(true)
}

fn through_host(dst: &Endpoint, src: &Endpoint) -> Result {
    let room = dst.span.size().min(RELAY_STEP * RELAY_SLOTS);
    // A device that can use only its own staging provides it, and the other pins that too if it can.
    let traits = src.engine.device.traits;
    let (owner, guest) =
        if traits.pins_in_place || traits.shares_host_memory { (dst, src) } else { (src, dst) };
    owner.engine.submit(None, |lender| {
        let slots = HostBuffer::lease(lender, [room], room)?;
        let (address, guest) = (slots.span().place.address(), guest.engine);
        if slots.is_pinned() && guest.device.traits.pins_in_place && !guest.context.reaches(address, room) {
            lender.share_staging(address, guest.device);
        }
        relay(dst, src, slots.span())
    })
}

/// Downloads run ahead into a few slots while this thread uploads the one before.
fn relay(dst: &Endpoint, src: &Endpoint, slots: Span) -> Result {
    let slot = |packed: &Range<usize>| slots.slice(packed.start % slots.size()..slots.size());
    src.engine.submit(None, |submission| {
        let mut downloads = steps(dst.span.size(), RELAY_STEP).map(|packed| -> Result<_> {
            copy_packed(submission, Direction::Out, src.span, packed.clone(), slot(&packed))?;
            Ok((packed, submission.queue.record()?))
        });
        let mut arriving = downloads.by_ref().take(RELAY_SLOTS).collect::<Result<VecDeque<_>>>()?;
        while let Some((packed, fence)) = arriving.pop_front() {
            fence.wait()?;
            for (to, from) in dst.span.packed_in(packed.clone(), slot(&packed)) {
                Route::choose(Endpoint { span: to, ..*dst }, Endpoint::new(from, None)).run(None)?;
            }
            arriving.extend(downloads.next().transpose()?);
        }
        Ok(())
    })
}
