//! `COASTER_TRACE=file`: a timeline in the Chrome trace format, which Perfetto opens.

use crate::sync::SleepingMutex;
use crate::sys::thread;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

struct Trace {
    file: BufWriter<File>,
    origin: Instant,
}

static ENABLED: AtomicBool = AtomicBool::new(false);
static TRACE: SleepingMutex<Option<Trace>> = SleepingMutex::new(None);
/// Only the process that opened the file writes to it.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Opens the file if one is asked for. Called for each new backend; the first call decides.
pub fn start() -> crate::error::Result {
    let Some(path) = std::env::var_os("COASTER_TRACE").filter(|path| !path.is_empty()) else { return Ok(()) };
    if OWNER.load(Relaxed) != 0 {
        return Ok(());
    }
    let mut trace = TRACE.lock();
    if trace.is_none() {
        let failed = |cause| error!(Io, "cannot write COASTER_TRACE={}: {cause}", path.display());
        let mut file = BufWriter::new(File::create(&path).map_err(failed)?);
        let pid = std::process::id();
        write!(file, r#"[{{"ph":"M","name":"process_name","pid":{pid},"args":{{"name":"Coaster"}}}}"#)
            .map_err(failed)?;
        *trace = Some(Trace { file, origin: Instant::now() });
        OWNER.store(pid, Relaxed);
        ENABLED.store(true, Relaxed);
    }
    Ok(())
}

pub fn finish() {
    if OWNER.load(Relaxed) == std::process::id()
        && let Some(mut trace) = TRACE.lock().take()
    {
        // The process is ending, so there is nobody to tell of a full disk.
        let _ = trace.file.write_all(b"\n]\n").and_then(|()| trace.file.flush());
    }
}

/// Records the time until it is dropped.
pub struct Span {
    category: &'static str,
    name: String,
    bytes: usize,
    start: Instant,
}

#[inline(always)]
pub fn is_on() -> bool {
    ENABLED.load(Relaxed)
}

/// One load and a branch while tracing is off.
#[inline(always)]
pub fn span(category: &'static str, bytes: usize, name: impl FnOnce() -> String) -> Option<Box<Span>> {
    is_on().then(|| Box::new(Span { category, name: name(), bytes, start: Instant::now() }))
}

impl Drop for Span {
    #[cold]
    fn drop(&mut self) {
        let (duration, pid) = (self.start.elapsed(), std::process::id());
        if OWNER.load(Relaxed) == pid
            && let Some(trace) = TRACE.lock().as_mut()
        {
            let event = serde_json::json!({
                "ph": "X", "cat": self.category, "name": self.name, "pid": pid, "tid": thread::id(),
                "ts": self.start.duration_since(trace.origin).as_nanos() as f64 / 1e3,
                "dur": duration.as_nanos() as f64 / 1e3,
                "args": { "bytes": self.bytes },
            });
            // A trace that cannot be written must not fail the work that it describes.
            let _ = write!(trace.file, ",\n{event}");
        }
    }
}
