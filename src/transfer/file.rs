//! A file as the host's side of a transfer. The descriptor's own offset is left alone.

use super::pipeline::{self, HostSide};
use super::sides::DeviceBox;
use super::{Direction, count_traffic};
use crate::error::Result;
use crate::framework::native::bytes::{COPY_THREADS, Stores};
use crate::framework::{Layout, Place};
use crate::memory::{Use, ordered};
use crate::sync::Mutex;
use crate::sys::process::PerProcess;
use crate::{trace, workers};
use once_cell::sync::OnceCell;
use std::fs::File;
use std::io::{Error as IoError, Result as IoResult};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

/// What one thread reads or writes at a time, where no staging is involved.
const SHARE: usize = 1 << 20;

struct FileRange {
    file: ManuallyDrop<File>,
    descriptor: RawFd,
    offset: u64,
}

impl FileRange {
    /// Refuses what is known to fail, before any byte moves.
    fn open(direction: Direction, descriptor: RawFd, offset: u64, size: usize) -> Result<Self> {
        let end = offset.checked_add(size as u64).filter(|end| i64::try_from(*end).is_ok());
        let end = end.ok_or_else(|| error!(OutOfRange, "{size} bytes at file offset {offset} overflow"))?;
        // SAFETY: only reads the descriptor's flags, and fails if it is not open.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFL) };
        ensure!(flags != -1, Io, "descriptor {descriptor}: {}", IoError::last_os_error());
        // SAFETY: the descriptor is open, and the file is never dropped, so it stays the caller's.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        let metadata = file.metadata().map_err(|cause| error!(Io, "descriptor {descriptor}: {cause}"))?;
        match direction {
            Direction::Out => {
                ensure!(
                    flags & libc::O_APPEND == 0,
                    Io,
                    "descriptor {descriptor} is in append mode, which ignores offsets"
                );
            }
            Direction::In => ensure!(
                !metadata.is_file() || metadata.len() >= end,
                Io,
                "the file is too short: it ends at byte {}, before {size} bytes at offset {offset}",
                metadata.len()
            ),
        }
        Ok(Self { file, descriptor, offset })
    }

    /// Runs `transfer` with `O_DIRECT` off, for a piece that is not aligned for it. A second descriptor
    /// would not do: closing it drops the process's locks on the file.
    fn buffered(&self, transfer: impl FnOnce() -> IoResult<()>) -> IoResult<()> {
        static TURN: PerProcess<Mutex<()>> = PerProcess::new();
        let _turn = TURN.get().lock();
        // SAFETY: the descriptor is open, and gets its own flags back.
        unsafe {
            let flags = libc::fcntl(self.descriptor, libc::F_GETFL);
            libc::fcntl(self.descriptor, libc::F_SETFL, flags & !libc::O_DIRECT);
            let result = transfer();
            libc::fcntl(self.descriptor, libc::F_SETFL, flags);
            result
        }
    }

    fn in_parallel(&self, direction: Direction, host: usize, size: usize) -> Result {
        let failure = OnceCell::new();
        workers::for_each(size.div_ceil(SHARE), COPY_THREADS, |index| {
            let share = index * SHARE..size.min((index + 1) * SHARE);
            if failure.get().is_none()
                && let Err(error) =
                    self.exchange(direction, share.clone(), host + share.start, Stores::Cached)
            {
                let _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl HostSide for FileRange {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: usize, _: Stores) -> Result {
        let (at, size) = (self.offset + packed.start as u64, packed.len());
        // SAFETY: these bytes are this thread's to read, and for `In` to write.
        let transfer = || unsafe {
            match direction {
                Direction::In => {
                    self.file.read_exact_at(std::slice::from_raw_parts_mut(staging as *mut u8, size), at)
                }
                Direction::Out => {
                    self.file.write_all_at(std::slice::from_raw_parts(staging as *const u8, size), at)
                }
            }
        };
        let result = transfer().or_else(|cause| {
            if cause.raw_os_error() == Some(libc::EINVAL) { self.buffered(transfer) } else { Err(cause) }
        });
        let verb = direction.arrange("read", "write").0;
        result.map_err(|cause| {
            let hint = if cause.raw_os_error() == Some(libc::ESPIPE) {
                "; a pipe or socket has no offsets"
            } else {
                ""
            };
            error!(
                Io,
                "cannot {verb} {size} bytes at offset {at} of descriptor {}: {cause}{hint}", self.descriptor
            )
        })
    }
}

pub fn copy_file(direction: Direction, used: Use, descriptor: RawFd, offset: u64) -> Result {
    let (size, place) = (used.range.len(), used.place());
    if size == 0 {
        return Ok(());
    }
    let file = FileRange::open(direction, descriptor, offset, size)?;
    let _span = trace::span("transfer", size, || direction.arrange("from a file", "to a file").0.into());
    ordered(std::slice::from_ref(&used), None, || match place {
        Place::Host(host) => file.in_parallel(direction, host, size),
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
