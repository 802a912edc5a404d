//! A native queue: a thread that runs jobs in order, or the caller itself.

use super::bytes;
use crate::error::{Error, Result, catch_panic};
use crate::framework::{Fence, Layout, Place, Queue, concrete, retry_wait};
use crate::sync::{Notifier, SpinLock};
use crate::sys::process;
use once_cell::sync::OnceCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const SPIN_TIME: Duration = Duration::from_micros(50);

type Job = Box<dyn FnOnce() -> Result + Send>;

/// The first job that failed since the last report, by its number.
type Failure = Arc<OnceCell<(u64, Error)>>;

#[derive(Default)]
struct Backlog {
    jobs: SpinLock<VecDeque<Job>>,
    queued: AtomicU64,
    finished: AtomicU64,
    is_closed: AtomicBool,
    failure: SpinLock<Failure>,
    has_work: Notifier,
    has_progress: Notifier,
}

impl Backlog {
    fn serve(&self) {
        for number in 1.. {
            self.has_work
                .wait_until(SPIN_TIME, || self.queued.load(SeqCst) >= number || self.is_closed.load(SeqCst));
            let Some(job) = self.jobs.lock().pop_front() else { return };
            if let Err(error) = catch_panic(job) {
                let _ = self.failure.lock().set((number, error.during("background work")));
            }
            self.finished.store(number, SeqCst);
            self.has_progress.notify_all();
        }
    }

    fn is_done(&self, number: u64) -> bool {
        self.finished.load(SeqCst) >= number
    }

    fn wait(&self, number: u64) {
        self.has_progress.wait_until(SPIN_TIME, || self.is_done(number));
    }
}

pub struct NativeQueue {
    /// None runs each job inline.
    backlog: Option<Arc<Backlog>>,
    /// Started by the first job.
    thread: OnceCell<JoinHandle<()>>,
}

impl NativeQueue {
    #[allow(clippy::declare_interior_mutable_const)]
    pub const INLINE: Self = Self { backlog: None, thread: OnceCell::new() };

    pub fn threaded() -> Self {
        Self { backlog: Some(Arc::default()), thread: OnceCell::new() }
    }

    pub fn is_inline(&self) -> bool {
        self.backlog.is_none()
    }

    #[inline]
    pub fn submit(&self, job: impl FnOnce() -> Result + Send + 'static) -> Result {
        let Some(backlog) = &self.backlog else { return job() };
        self.thread.get_or_try_init(|| {
            let backlog = backlog.clone();
            process::spawn("coaster-stream", move || backlog.serve())
        })?;
        let job = Box::new(job);
        let mut jobs = backlog.jobs.lock();
        jobs.push_back(job);
        backlog.queued.fetch_add(1, SeqCst);
        drop(jobs);
        backlog.has_work.notify_one();
        Ok(())
    }

    fn fence(&self, time: Option<Arc<OnceCell<Instant>>>) -> Arc<dyn Fence> {
        let backlog = self.backlog.clone().unwrap_or_default();
        let failure = time.as_ref().map(|_| backlog.failure.lock().clone());
        Arc::new(NativeFence { number: backlog.queued.load(SeqCst), backlog, time, failure })
    }
}

impl Queue for NativeQueue {
    unsafe fn copy(&self, dst: Place, src: Place, size: usize) -> Result {
        // SAFETY: the caller's promise is the same.
        unsafe { self.copy_strided(&Layout::linear(dst, size), &Layout::linear(src, size)) }
    }

    unsafe fn copy_strided(&self, dst: &Layout, src: &Layout) -> Result {
        let (dst, src) = (*dst, *src);
        self.submit(move || {
            // SAFETY: the caller keeps both valid until the job has run.
            unsafe { bytes::copy(&dst, &src) };
            Ok(())
        })
    }

    unsafe fn fill(&self, dst: Place, size: usize, pattern: &[u8]) -> Result {
        let mut own = smallvec::SmallVec::<u8, 32>::new();
        own.try_reserve_exact(pattern.len())
            .map_err(|_| error!(OutOfMemory, "no host memory for the pattern"))?;
        own.extend(pattern);
        self.submit(move || {
            // SAFETY: the caller keeps the range valid until the job has run.
            unsafe { bytes::fill(dst.address(), size, &own) };
            Ok(())
        })
    }

    fn run(&self, job: Job) -> Result {
        self.submit(job)
    }

    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(self.fence(None))
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        let time = Arc::new(OnceCell::new());
        if self.is_idle() {
            time.get_or_init(Instant::now);
        } else {
            let time = time.clone();
            self.submit(move || {
                time.get_or_init(Instant::now);
                Ok(())
            })?;
        }
        Ok(self.fence(Some(time)))
    }

    fn wait(&self, fence: &Arc<dyn Fence>) -> Result<bool> {
        let fence = fence.clone();
        self.submit(move || retry_wait(|| fence.wait())).map(|()| true)
    }

    fn take_failure(&self) -> Result {
        let Some(backlog) = &self.backlog else { return Ok(()) };
        let mut failure = backlog.failure.lock();
        let Some((_, error)) = failure.get().cloned() else { return Ok(()) };
        *failure = Failure::default();
        Err(error)
    }

    fn is_idle(&self) -> bool {
        self.backlog.as_ref().is_none_or(|backlog| {
            backlog.is_done(backlog.queued.load(SeqCst)) && backlog.failure.lock().get().is_none()
        })
    }

    fn finish(&self) -> Result {
        self.backlog.as_ref().inspect(|backlog| backlog.wait(backlog.queued.load(SeqCst)));
        Ok(())
    }
}

impl Drop for NativeQueue {
    fn drop(&mut self) {
        if let (Some(backlog), Some(thread)) = (&self.backlog, self.thread.take()) {
            backlog.is_closed.store(true, SeqCst);
            backlog.has_work.notify_one();
            if thread.thread().id() != std::thread::current().id() {
                // The thread catches its jobs' panics.
                let _ = crate::sys::thread::uncancellable(|| thread.join());
            }
        }
    }
}

struct NativeFence {
    backlog: Arc<Backlog>,
    number: u64,
    time: Option<Arc<OnceCell<Instant>>>,
    failure: Option<Failure>,
}

impl NativeFence {
    fn time(&self) -> Instant {
        *self.time.as_ref().and_then(|time| time.get()).expect("the fence is timed and done")
    }
}

impl Fence for NativeFence {
    fn is_done(&self) -> Result<bool> {
        if self.backlog.is_done(self.number) { self.wait().map(|()| true) } else { Ok(false) }
    }

    fn wait(&self) -> Result {
        self.backlog.wait(self.number);
        match self.failure.as_ref().and_then(|failure| failure.get()) {
            Some((failed, error)) if *failed <= self.number => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn seconds_since(&self, start: &dyn Fence) -> Result<f64> {
        let (start, end) = (concrete::<Self>(start).time(), self.time());
        Ok((end - start).as_secs_f64() - (start - end).as_secs_f64())
    }
}
