//! Blocking copies between devices that no single queue can do.

use super::route::{End, Route};
use super::within::copy_box;
use crate::error::{Result, Status};
use crate::framework::{Fence, Place};
use crate::memory::{Bridge, Engine, Submission};
use crate::sys::pages::Pages;
use crate::sys::process;
use std::ops::Range;
use std::sync::Arc;

const SMALLEST_BRIDGE: usize = 2 << 20;
/// Each step makes the device switch between the two drivers, so steps are large.
const LARGEST_BRIDGE: usize = 256 << 20;
const RELAY_STEP: usize = 8 << 20;
const RELAY_SLOTS: usize = 3;

#[inline(never)]
pub fn copy(dst: &End, src: &End) -> Result {
    let (a, b) = (dst.engine.device, src.engine.device);
    let is_one_device = a.framework != b.framework && a.is_same_hardware(b);
    if is_one_device && process::switch("COASTER_INTEROP") != Some(false) && over_bridge(dst, src)? {
        return Ok(());
    }
    through_host(dst, src)
}

fn steps(size: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..size).step_by(step).map(move |start| start..size.min(start + step))
}

fn build_bridge(exporter: &Engine, importer: &Engine, size: usize) -> Result<Bridge> {
    let (exported, descriptor) = exporter.device.export_buffer(size)?;
    Ok(Bridge::Open { imported: importer.context.import_buffer(descriptor, size)?, exported, size })
}

/// Through device memory that both drivers have open. False if there is none.
fn over_bridge(dst: &End, src: &End) -> Result<bool> {
    let is_export = src.engine.device.traits.exports_buffers;
    let (exporter, importer) = if is_export { (src.engine, dst.engine) } else { (dst.engine, src.engine) };
    let wanted = dst.layout.size().clamp(SMALLEST_BRIDGE, LARGEST_BRIDGE).next_power_of_two();
    let mut bridge = importer.bridge.lock();
    if matches!(*bridge, Bridge::Unbuilt) || matches!(*bridge, Bridge::Open { size, .. } if size < wanted) {
        match build_bridge(exporter, importer, wanted) {
            Ok(built) => *bridge = built,
            Err(error) if error.status() == Status::OutOfMemory => {}
            Err(_) => *bridge = Bridge::Impossible,
        }
    }
    let Bridge::Open { imported, exported, size } = &*bridge else { return Ok(false) };
    let on_bridge = |engine: &Arc<Engine>, work: &dyn Fn(&Submission, Place) -> Result| {
        engine.submit(None, |submission| {
            if Arc::ptr_eq(engine, exporter) {
                return work(submission, exported.place);
            }
            // SAFETY: the buffer was imported into this submission's context, and the lock keeps it.
            let hold = |hold| unsafe { submission.queue.hold_import(imported.place, hold) };
            hold(true).and_then(|()| work(submission, imported.place).and(hold(false)))
        })
    };
    for packed in steps(dst.layout.size(), *size) {
        on_bridge(src.engine, &|submission, bridge| {
            src.layout
                .packed_at(packed.clone(), bridge)
                .try_for_each(|(from, to)| copy_box(submission, &to, &from))
        })?;
        on_bridge(dst.engine, &|submission, bridge| {
            dst.layout
                .packed_at(packed.clone(), bridge)
                .try_for_each(|(to, from)| copy_box(submission, &to, &from))
        })?;
    }
    Ok(true)
}

/// Downloads run ahead into a few slots while this thread uploads the one before.
fn through_host(dst: &End, src: &End) -> Result {
    let size = dst.layout.size();
    let (step, room) = (size.min(RELAY_STEP), size.min(RELAY_STEP * RELAY_SLOTS));
    // The slots come from the side that reaches nothing but its own; the other pins them if it can.
    let traits = src.engine.device.traits;
    let (owner, guest) =
        if traits.pins_in_place || traits.shares_host_memory { (dst, src) } else { (src, dst) };
    owner.engine.submit(None, |lender| {
        let mut unpinned = None;
        let slots = match lender.staging(room) {
            Some(slots) => slots,
            None => unpinned.insert(Pages::map(room)?).address(),
        };
        if unpinned.is_none()
            && guest.engine.device.traits.pins_in_place
            && !guest.engine.context.reaches(slots, room)
        {
            lender.share_staging(slots, guest.engine.device);
        }
        let slot = |packed: &Range<usize>| Place::Host(slots + packed.start % (step * RELAY_SLOTS));
        src.engine.submit(None, |submission| {
            let download = |packed: Range<usize>| -> Result<(Range<usize>, Arc<dyn Fence>)> {
                src.layout
                    .packed_at(packed.clone(), slot(&packed))
                    .try_for_each(|(from, to)| copy_box(submission, &to, &from))?;
                Ok((packed, submission.queue.record()?))
            };
            let mut ahead = steps(size, step).map(download);
            let mut arriving =
                ahead.by_ref().take(RELAY_SLOTS).collect::<Result<std::collections::VecDeque<_>>>()?;
            while let Some((packed, fence)) = arriving.pop_front() {
                fence.wait()?;
                for (to, from) in dst.layout.packed_at(packed.clone(), slot(&packed)) {
                    Route::choose(End { layout: to, ..*dst }, End::new(from, None)).run(None)?;
                }
                arriving.extend(ahead.next().transpose()?);
            }
            Ok(())
        })
    })
}
