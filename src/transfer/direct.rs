//! Blocking copies that are too small to stage: which they are, and their shortest way.

use super::Direction;
use crate::error::Result;
use crate::framework::{Layout, Place};
use crate::memory::{BOUNCE_BYTES, Engine};

/// Up to here the driver's own handling of ordinary memory is as fast as staging.
pub const ALWAYS_UP_TO: usize = 384 << 10;
/// Up to here it is faster than staging whose threads and caches have gone cold.
const AFTER_A_PAUSE_UP_TO: usize = 2 << 20;
/// For a strided copy the driver also pays for each row.
const MOST_ROWS: usize = 64;

/// Whether to leave a blocking copy of ordinary memory to the driver. Ask once for each copy.
#[inline(always)]
pub fn suits(engine: &Engine, layout: &Layout) -> bool {
    let size = layout.size();
    layout.extent[1] * layout.extent[2] <= MOST_ROWS
        && (size <= ALWAYS_UP_TO || (size <= AFTER_A_PAUSE_UP_TO && engine.note_copy_and_check_pause()))
}

/// Both places are valid for `size` bytes, which is not 0.
#[inline(always)]
pub fn copy(engine: &Engine, direction: Direction, device: Place, host: usize, size: usize) -> Result {
    let traits = &engine.device.traits;
    let most = match direction {
        _ if traits.shares_host_memory => 0,
        Direction::In => {
            if traits.inlines_small_uploads {
                0
            } else {
                BOUNCE_BYTES
            }
        }
        // The device writes slowly to lines that this core has just read.
        Direction::Out => BOUNCE_BYTES / 8,
    };
    engine.submit(None, |submission| {
        // Drivers start microseconds sooner on pinned memory.
        let bounce = (size <= most).then(|| submission.bounce()).flatten();
        let (dst, src) = direction.arrange(device, Place::Host(bounce.unwrap_or(host)));
        // SAFETY: the places are valid, and the bounce buffer is this submission's and large enough.
        unsafe {
            if let (Some(bounce), Direction::In) = (bounce, direction) {
                (bounce as *mut u8).copy_from_nonoverlapping(host as *const u8, size);
            }
            submission.queue.copy_now(dst, src, size)?;
            if let (Some(bounce), Direction::Out) = (bounce, direction) {
                (host as *mut u8).copy_from_nonoverlapping(bounce as *const u8, size);
            }
        }
        submission.note_finished();
        Ok(())
    })
}
