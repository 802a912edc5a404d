//! A file as the host's side of a transfer. The descriptor's own offset is left alone.

use super::ring::HostSide;
use super::sides::DeviceBox;
use super::span::Span;
use super::{Direction, accounted, pipeline};
use crate::error::Result;
use crate::framework::native::bytes::{COPY_THREADS, Stores};
use crate::memory::{Allocation, Use, ordered};
use crate::sys::file::FileRange;
use crate::workers;
use once_cell::sync::OnceCell;
use std::ops::Range;
use std::os::fd::RawFd;

/// What one thread reads or writes at a time, where no staging is involved.
const SHARE: usize = 1 << 20;

fn in_parallel(file: &FileRange, direction: Direction, host: Span) -> Result {
    let (size, failure) = (host.size(), OnceCell::new());
    workers::for_each_share(size, SHARE, COPY_THREADS, |share| {
        if failure.get().is_none()
            && let Err(error) = file.exchange(direction, share.clone(), host.slice(share), Stores::Cached)
        {
            let _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

impl HostSide for FileRange {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: Span, _: Stores) -> Result {
        let (start, size) = (packed.start, packed.len());
        let staging = staging.slice(0..size).place.host().expect("staging is host memory");
        // SAFETY: these bytes lie in the span, and are this thread's to read, and for `In` to write.
        unsafe {
            match direction {
                Direction::In => self.read(start, std::slice::from_raw_parts_mut(staging as *mut u8, size)),
                Direction::Out => self.write(start, std::slice::from_raw_parts(staging as *const u8, size)),
            }
        }
    }
}

pub fn copy_file(direction: Direction, used: Use, descriptor: RawFd, offset: u64) -> Result {
    let (span, size) = (Span::of(&used), used.range.len());
    if size == 0 {
        return Ok(());
    }
    let file = match direction {
        Direction::In => FileRange::for_reading(descriptor, offset, size)?,
        Direction::Out => FileRange::for_writing(descriptor, offset, size)?,
    };
    let copy = || match span.place.host() {
        Some(_) => in_parallel(&file, direction, span),
        None => used.allocation.engine().submit(None, |submission| {
            pipeline::run(submission, direction, size, &file, &DeviceBox::new(submission, span)).map(drop)
        }),
    };
    let (dst, src) = direction.arrange::<Option<&Allocation>>(Some(used.allocation), None);
    let name = || direction.arrange("from a file", "to a file").0.into();
    accounted(dst, src, size, name, || ordered(std::slice::from_ref(&used), None, copy))
}
