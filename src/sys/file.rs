//! Positional I/O on the caller's descriptor. Its position, its flags and the process's locks on the
//! file stay as they are.

use super::pages::{Pages, page_size};
use super::thread::{self, uncancellable};
use crate::error::{Error, Result};
use crate::sync::assert_may_block;
use std::fs::File;
use std::io::{Error as IoError, ErrorKind, Result as IoResult};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

/// The size of a buffer that stands in for memory which `O_DIRECT` refuses.
const BOUNCE_BYTES: usize = 1 << 20;

/// Bytes of a file. Threads may move different parts of it at once.
pub struct FileRange {
    file: ManuallyDrop<File>,
    flags: i32,
    offset: u64,
}

impl FileRange {
    /// Refuses what is known to fail, before any byte moves.
    pub fn for_reading(descriptor: RawFd, offset: u64, size: usize) -> Result<Self> {
        let range = Self::new(descriptor, offset, size)?;
        let metadata =
            range.file.metadata().map_err(|cause| error!(Io, "descriptor {descriptor}: {cause}"))?;
        ensure!(
            !metadata.is_file() || metadata.len() >= offset + size as u64,
            Io,
            "the file is too short: it ends at byte {}, before {size} bytes at offset {offset}",
            metadata.len()
        );
        Ok(range)
    }

    /// Refuses what is known to fail, before any byte moves.
    pub fn for_writing(descriptor: RawFd, offset: u64, size: usize) -> Result<Self> {
        let range = Self::new(descriptor, offset, size)?;
        let appends = range.flags & libc::O_APPEND != 0;
        ensure!(!appends, Io, "descriptor {descriptor} is in append mode, which ignores offsets");
        Ok(range)
    }

    fn new(descriptor: RawFd, offset: u64, size: usize) -> Result<Self> {
        let fits = offset.checked_add(size as u64).is_some_and(|end| i64::try_from(end).is_ok());
        ensure!(fits, OutOfRange, "{size} bytes at file offset {offset} overflow");
        // SAFETY: only reads the descriptor's flags, and fails if it is not open.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFL) };
        ensure!(flags != -1, Io, "descriptor {descriptor}: {}", IoError::last_os_error());
        // SAFETY: the descriptor is open, and the file is never dropped, so it stays the caller's.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        Ok(Self { file, flags, offset })
    }

    /// Fills `bytes` from `start` bytes into the range.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> Result {
        assert_may_block();
        let (at, size) = (self.offset + start as u64, bytes.len());
        let result = uncancellable(|| match self.file.read_exact_at(bytes, at) {
            Err(cause) if self.is_refused_as_direct(&cause) => self.read_bounced(at, bytes),
            result => result,
        });
        result.map_err(|cause| self.failure("read", size, at, cause))
    }

    /// Stores `bytes` at `start` bytes into the range.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Result {
        assert_may_block();
        let at = self.offset + start as u64;
        let is_whole_pages = (at as usize | bytes.len()).is_multiple_of(page_size());
        let result = uncancellable(|| match self.file.write_all_at(bytes, at) {
            Err(cause) if !self.is_refused_as_direct(&cause) => Err(cause),
            Err(_) if is_whole_pages => self.write_bounced(at, bytes),
            Err(_) => self.write_cached(at, bytes),
            Ok(()) => Ok(()),
        });
        result.map_err(|cause| self.failure("write", bytes.len(), at, cause))
    }

    /// `O_DIRECT` takes only aligned transfers, and no memory that a driver has mapped.
    fn is_refused_as_direct(&self, cause: &IoError) -> bool {
        self.flags & libc::O_DIRECT != 0 && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
    }

    /// Reads the whole pages around the bytes.
    fn read_bounced(&self, mut at: u64, mut bytes: &mut [u8]) -> IoResult<()> {
        let mut bounce = bounce_buffer()?;
        while !bytes.is_empty() {
            let skipped = at as usize % page_size();
            let wanted = (skipped + bytes.len()).next_multiple_of(page_size()).min(BOUNCE_BYTES);
            let got = match self.file.read_at(&mut bounce.bytes()[..wanted], at - skipped as u64) {
                Ok(got) if got > skipped => (got - skipped).min(bytes.len()),
                Ok(_) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(cause),
            };
            bytes[..got].copy_from_slice(&bounce.bytes()[skipped..][..got]);
            (at, bytes) = (at + got as u64, &mut bytes[got..]);
        }
        Ok(())
    }

    fn write_bounced(&self, at: u64, bytes: &[u8]) -> IoResult<()> {
        let mut bounce = bounce_buffer()?;
        for (piece, at) in bytes.chunks(BOUNCE_BYTES).zip((at..).step_by(BOUNCE_BYTES)) {
            let aligned = &mut bounce.bytes()[..piece.len()];
            aligned.copy_from_slice(piece);
            self.file.write_all_at(aligned, at)?;
        }
        Ok(())
    }

    /// Writes through a second descriptor that lacks `O_DIRECT`. Rewriting whole blocks instead would
    /// undo a neighbour's writes and lengthen the file.
    ///
    /// Closing a descriptor drops the record locks that its table of descriptors holds on the file. So
    /// this one lives on a thread with a table of its own.
    fn write_cached(&self, at: u64, bytes: &[u8]) -> IoResult<()> {
        // The caller's number in this /proc, which may belong to another namespace.
        let caller = std::fs::canonicalize("/proc/thread-self").unwrap_or_else(|_| "/proc/self".into());
        let path = caller.join(format!("fd/{}", self.file.as_raw_fd()));
        let reopen = || {
            leave_descriptor_table()?;
            File::options().write(true).custom_flags(self.flags & libc::O_SYNC).open(&path)
        };
        let explain = |cause| {
            IoError::other(format!(
                "they are not aligned for O_DIRECT, and the file cannot be reopened: {cause}"
            ))
        };
        thread::run_on_another(|| reopen().map_err(explain)?.write_all_at(bytes, at))?
    }

    fn failure(&self, verb: &str, size: usize, at: u64, cause: IoError) -> Error {
        let descriptor = self.file.as_raw_fd();
        let is_pipe = cause.kind() == ErrorKind::NotSeekable;
        let hint = if is_pipe { "; a pipe or socket has no offsets" } else { "" };
        error!(Io, "cannot {verb} {size} bytes at offset {at} of descriptor {descriptor}: {cause}{hint}")
    }
}

/// Hidden, since a fork during a direct read can leave its bytes in the child's copy of a page.
fn bounce_buffer() -> IoResult<Pages> {
    Pages::map(BOUNCE_BYTES).map(Pages::hidden_from_children).map_err(|_| ErrorKind::OutOfMemory.into())
}

/// Gives this thread a table of descriptors of its own.
fn leave_descriptor_table() -> IoResult<()> {
    // Linux has `close_range` since 5.9, and containers often forbid `unshare`.
    // SAFETY: both calls leave the other threads' table alone, and this thread uses no descriptor of it.
    let has_left = unsafe {
        libc::syscall(libc::SYS_close_range, 0u32, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0
            || libc::unshare(libc::CLONE_FILES) == 0
    };
    if has_left { Ok(()) } else { Err(IoError::last_os_error()) }
}
