//! A file as the host's side of a transfer. The descriptor's own offset is left alone.

use super::pipeline::{self, HostSide};
use super::sides::DeviceBox;
use super::{Direction, count_traffic};
use crate::error::Result;
use crate::framework::native::bytes::{COPY_THREADS, Stores};
use crate::framework::{Layout, Place};
use crate::memory::{Use, ordered};
use crate::sys::file::FileRange;
use crate::{trace, workers};
use once_cell::sync::OnceCell;
use std::ops::Range;
use std::os::fd::RawFd;

/// What one thread reads or writes at a time, where no staging is involved.
const SHARE: usize = 1 << 20;

fn in_parallel(file: &FileRange, direction: Direction, host: usize, size: usize) -> Result {
    let failure = OnceCell::new();
    workers::for_each(size.div_ceil(SHARE), COPY_THREADS, |index| {
        let share = index * SHARE..size.min((index + 1) * SHARE);
        if failure.get().is_none()
            && let Err(error) = file.exchange(direction, share.clone(), host + share.start, Stores::Cached)
        {
            let _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

impl HostSide for FileRange {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: usize, _: Stores) -> Result {
        let (start, size) = (packed.start, packed.len());
        // SAFETY: these bytes are this thread's to read, and for `In` to write.
        unsafe {
            match direction {
                Direction::In => self.read(start, std::slice::from_raw_parts_mut(staging as *mut u8, size)),
                Direction::Out => self.write(start, std::slice::from_raw_parts(staging as *const u8, size)),
            }
        }
    }
}

pub fn copy_file(direction: Direction, used: Use, descriptor: RawFd, offset: u64) -> Result {
    let (size, place) = (used.range.len(), used.place());
    if size == 0 {
        return Ok(());
    }
    let file = match direction {
        Direction::In => FileRange::for_reading(descriptor, offset, size)?,
        Direction::Out => FileRange::for_writing(descriptor, offset, size)?,
    };
    let _span = trace::span("transfer", size, || direction.arrange("from a file", "to a file").0.into());
    ordered(std::slice::from_ref(&used), None, || match place {
        Place::Host(host) => in_parallel(&file, direction, host, size),
        Place::Device { .. } => used.allocation.engine().submit(None, |submission| {
            pipeline::run(
                submission,
                direction,
                size,
                &file,
                &DeviceBox::new(submission, Layout::linear(place, size)),
            )
        }),
    })?;
    let (dst, src) = direction.arrange(Some(used.allocation), None);
    count_traffic(dst, src, size);
    Ok(())
}
