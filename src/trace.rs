//! `COASTER_TRACE=file`: a timeline in the Chrome trace format, which Perfetto opens.
//!
//! The file is one JSON array, with an event on each line. The processes of a run share it, and count
//! their times from the origin that its first event gives.

use crate::error::Result;
use crate::sync::SleepingMutex;
use crate::sys::process::{self, PerProcess};
use crate::sys::shared_file::SharedFile;
use crate::sys::{environment, thread};
use serde_json::{Value, json};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, UNIX_EPOCH};

const BUFFER_BYTES: usize = 64 << 10;

static ENABLED: AtomicBool = AtomicBool::new(false);
static TRACE: PerProcess<SleepingMutex<Option<Trace>>> = PerProcess::new();

struct Trace {
    file: SharedFile,
    unwritten: String,
    opened: Instant,
    /// From the run's origin until `opened`.
    opened_after: Duration,
}

impl Trace {
    fn open(path: &Path) -> std::io::Result<Self> {
        let (opened, now) = (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        let job = environment::job();
        let greeting = json!({
            "ph": "M", "name": "process_name", "pid": process::id(),
            "args": { "name": "Coaster", "unix_time_ns": now, "job": job },
        });
        let first_line = format!("[{greeting}");
        let is_this_job = |line: &str| job.is_some() && first_event(line)["args"]["job"] == json!(job);
        let (file, found) = SharedFile::open(path, &first_line, "\n]\n", is_this_job)?;
        let origin = first_event(&found)["args"]["unix_time_ns"].as_u64().unwrap_or(now);
        // Another process may have read its clock later and still have been first.
        let (opened, opened_after) = match now.checked_sub(origin) {
            Some(later) => (opened, Duration::from_nanos(later)),
            None => (Instant::now().min(opened + Duration::from_nanos(origin - now)), Duration::ZERO),
        };
        let mut trace = Self { file, unwritten: String::new(), opened, opened_after };
        if found != first_line {
            trace.add(&greeting);
        }
        Ok(trace)
    }

    fn add(&mut self, event: &Value) {
        self.unwritten += &format!(",\n{event}");
        // Forked children often end by `_exit`, which gives no chance to write later.
        if self.unwritten.len() >= BUFFER_BYTES || process::epoch() > 0 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        // A trace that cannot be written must not fail the work that it describes.
        let _ = self.file.add(self.unwritten.as_bytes());
        self.unwritten.clear();
    }
}

/// Null unless this library wrote the line.
fn first_event(line: &str) -> Value {
    serde_json::from_str(line.trim_matches(['[', ','])).unwrap_or_default()
}

/// Opens the file if one is asked for. Called for each new backend; a process opens only one.
pub fn start() -> Result {
    let Some(path) = environment::path("COASTER_TRACE") else { return Ok(()) };
    let mut trace = TRACE.get().lock();
    if trace.is_none() {
        let failed = |cause| error!(Io, "cannot write COASTER_TRACE={}: {cause}", path.display());
        *trace = Some(Trace::open(&path).map_err(failed)?);
        ENABLED.store(true, Relaxed);
    }
    Ok(())
}

pub fn finish() {
    if is_on()
        && let Some(mut trace) = TRACE.get().lock().take()
    {
        trace.flush();
        // The process is ending, so there is nobody to tell of a failure.
        let _ = trace.file.close();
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
        let duration = self.start.elapsed();
        if let Some(trace) = TRACE.get().lock().as_mut() {
            let start = trace.opened_after + self.start.duration_since(trace.opened);
            let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
            trace.add(&json!({
                "ph": "X", "cat": self.category, "name": self.name, "pid": process::id(), "tid": thread::id(),
                "ts": microseconds(start), "dur": microseconds(duration), "args": { "bytes": self.bytes },
            }));
        }
    }
}
