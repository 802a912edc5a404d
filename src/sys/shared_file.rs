//! A text file that the processes of one run add to. It always ends with the same closing text.
//!
//! Locks on two of its bytes tell who is writing, and whether any process still has it open. They belong
//! to the open file and not to the process, so two copies of the library exclude each other too.

use super::hooks::load_time;
use super::thread::uncancellable;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const WRITING: libc::off_t = 0;
const IN_USE: libc::off_t = 1;

pub struct SharedFile {
    path: PathBuf,
    ending: &'static str,
    /// Holds the lock on `IN_USE`, or is the pipe or device that the path names.
    file: File,
    is_regular: bool,
}

impl SharedFile {
    /// Adds `first_line` to an empty file, or in place of an earlier run's text. Gives the file's first line.
    ///
    /// The text is this run's if its writers are still alive, if they wrote it after this library was
    /// loaded, or if `is_this_run` accepts its first line.
    pub fn open(
        path: &Path,
        first_line: &str,
        ending: &'static str,
        is_this_run: impl FnOnce(&str) -> bool,
    ) -> Result<(Self, String)> {
        uncancellable(|| {
            let is_regular = std::fs::metadata(path).map_or(true, |metadata| metadata.is_file());
            let file =
                File::options().read(is_regular).write(true).create(true).truncate(false).open(path)?;
            let shared = Self { path: std::path::absolute(path)?, ending, file, is_regular };
            if !is_regular {
                (&shared.file).write_all(first_line.as_bytes())?;
                return Ok((shared, first_line.into()));
            }
            let first_line = while_writing(&shared.file, || shared.join(first_line, is_this_run))?;
            Ok((shared, first_line))
        })
    }

    fn join(&self, first_line: &str, is_this_run: impl FnOnce(&str) -> bool) -> Result<String> {
        let is_in_use = lock(&self.file, libc::F_OFD_SETLK, libc::F_WRLCK, IN_USE)
            .is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock);
        let _ = lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, IN_USE);
        let is_recent = (load_time()..=SystemTime::now()).contains(&self.file.metadata()?.modified()?);
        let found = BufReader::new((&self.file).take(4096)).lines().next().and_then(Result::ok);
        match found {
            Some(found) if self.has_ending() && (is_in_use || is_recent || is_this_run(&found)) => Ok(found),
            _ => {
                self.file.set_len(0)?;
                self.write_at(&self.file, first_line.as_bytes(), 0)?;
                Ok(first_line.into())
            }
        }
    }

    fn ending_offset(&self, file: &File) -> Result<u64> {
        Ok(file.metadata()?.len().saturating_sub(self.ending.len() as u64))
    }

    fn has_ending(&self) -> bool {
        let mut found = vec![0; self.ending.len()];
        let read = self.ending_offset(&self.file).and_then(|at| self.file.read_exact_at(&mut found, at));
        read.is_ok() && found == self.ending.as_bytes()
    }

    fn write_at(&self, file: &File, text: &[u8], offset: u64) -> Result<()> {
        file.write_all_at(&[text, self.ending.as_bytes()].concat(), offset)?;
        // The kernel's own stamp is too coarse to compare with `load_time`. Only the owner may set it.
        let _ = file.set_modified(SystemTime::now());
        Ok(())
    }

    /// Puts `text` before the ending.
    pub fn add(&self, text: &[u8]) -> Result<()> {
        uncancellable(|| {
            if !self.is_regular {
                return (&self.file).write_all(text);
            }
            // Forked children share `self.file`, and would keep its lock if this process died while writing.
            let file = File::options().write(true).open(&self.path)?;
            while_writing(&file, || {
                let offset = self.ending_offset(&file)?;
                self.write_at(&file, text, offset).inspect_err(|_| {
                    // A full disk loses this text, and not the file's ending.
                    let _ = file.set_len(offset).and_then(|()| self.write_at(&file, b"", offset));
                })
            })
        })
    }

    pub fn close(self) -> Result<()> {
        let Self { mut file, ending, is_regular, .. } = self;
        uncancellable(move || if is_regular { Ok(()) } else { file.write_all(ending.as_bytes()) })
    }
}

/// A file system without locks still serves a single process.
fn while_writing<R>(file: &File, write: impl FnOnce() -> R) -> R {
    let is_interrupted = |cause: std::io::Error| cause.kind() == ErrorKind::Interrupted;
    while lock(file, libc::F_OFD_SETLKW, libc::F_WRLCK, WRITING).is_err_and(is_interrupted) {}
    let result = write();
    let _ = lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, WRITING);
    result
}

fn lock(file: &File, command: i32, kind: i32, byte: libc::off_t) -> Result<()> {
    let range =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the call only reads the range.
    let is_locked = unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } == 0;
    if is_locked { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
