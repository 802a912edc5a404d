//! Programs, kernels and launches. A launch that is refused changes nothing.
#![allow(unsafe_code)]

mod arguments;
mod grid;
mod holds;
mod types;

pub use arguments::Argument;

use crate::error::Result;
use crate::framework::native::{self, NativeFn};
use crate::framework::{self, Framework, Function, Language};
use crate::memory::{Submission, ordered};
use crate::registry::Handle;
use crate::shard::Shard;
use crate::stream::{Point, Points, Step, Stream, Timeline, drain_before_drivers_exit};
use crate::sync::{SpinLock, rank};
use crate::tensor::{Dtype, MemoryNode, with_room};
use crate::trace;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Program {
    code: Arc<dyn framework::Program>,
    node: Arc<MemoryNode>,
}

impl Program {
    pub fn build(node: Arc<MemoryNode>, language: Language, code: &[u8], options: &str) -> Result<Self> {
        let options = options.trim_start_matches('\u{feff}');
        let code = with_room(|| [node.engine()], || node.engine().context.build(language, code, options))?;
        drain_before_drivers_exit(node.engine().device.framework, Step::Build);
        Ok(Self { code, node })
    }

    pub fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let function = with_room(|| [self.node.engine()], || self.code.clone().function(name))?;
        Ok(Kernel::new(function, name.to_string_lossy().into(), self.node.clone()))
    }
}

pub struct Kernel {
    function: Arc<dyn Function>,
    name: String,
    /// Where it may still be running, and the last of these, which most launches only compare.
    timelines: SpinLock<Vec<Handle>, { rank::TRACKER }>,
    last_timeline: AtomicU64,
    node: Arc<MemoryNode>,
}

impl Kernel {
    fn new(function: Arc<dyn Function>, name: String, node: Arc<MemoryNode>) -> Self {
        Self { function, name, timelines: SpinLock::default(), last_timeline: 0.into(), node }
    }

    pub fn from_function(node: Arc<MemoryNode>, function: NativeFn) -> Result<Self> {
        let device = node.engine().device;
        ensure!(device.framework == Framework::Native, WrongBackend, "a C function cannot run on {device}");
        Ok(Self::new(native::from_function(function), format!("function {function:p}"), node))
    }

    #[inline]
    fn note_launch(&self, timeline: &Timeline) {
        if self.last_timeline.load(Relaxed) != timeline.handle().0 {
            let (mut timelines, held) = (self.timelines.lock(), Shard::mine());
            timelines
                .retain(|other| *other != timeline.handle() && !Point::open(*other).ended(&held).is_none());
            timelines.push(timeline.handle());
            self.last_timeline.store(timeline.handle().0, Relaxed);
        }
    }

    /// `dtypes` are those that the caller states for the arguments, and may be empty.
    ///
    /// # Safety
    /// The kernel touches only what its arguments allow.
    pub unsafe fn launch(
        &self,
        global: [usize; 3],
        local: [usize; 3],
        args: &[Argument],
        dtypes: &[Option<Dtype>],
        stream: Option<&Stream>,
    ) -> Result {
        let (engine, signature, on) =
            (self.node.engine(), self.function.signature(), stream.map(Stream::timeline));
        let refused = |error: crate::error::Error| error.during(format_args!("kernel {}", self.name));
        self.node.check_stream(stream).map_err(refused)?;
        arguments::check(args, dtypes, signature, engine).map_err(refused)?;
        let Some(grid) = grid::resolve(global, local, signature).map_err(refused)? else { return Ok(()) };

        let _span = trace::span("launch", 0, || self.name.clone());
        let is_recorded = on.is_some_and(|timeline| timeline.queue().is_capturing());
        match on {
            Some(timeline) if is_recorded => {
                timeline.queue().keep_for_graph(Box::new((self.function.clone(), engine.clone())))?
            }
            Some(timeline) => self.note_launch(timeline),
            None => {}
        }
        holds::with_uses(args, &self.node, is_recorded, |uses, has_started| {
            let attempt = || {
                let launch = |submission: &Submission| {
                    arguments::with_driver_args(submission, args, uses, |args| {
                        // SAFETY: grid and arguments were checked, the uses keep the memory, and dropping
                        // the kernel keeps the function.
                        unsafe { self.function.launch(submission.queue, &grid, args) }
                            .map_err(refused)
                            .map(|()| *has_started = true)
                    })
                };
                let result = ordered(uses, on, || engine.submit(on, launch));
                result.map_err(|error| if *has_started { error.for_good() } else { error })
            };
            with_room(|| [engine], attempt)
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        let mut points = Points::default();
        self.timelines
            .get_mut()
            .iter()
            .for_each(|timeline| points.add(Point::open(*timeline).ended(&Shard::mine())));
        if !points.is_empty() {
            self.node.engine().streams.retain(points, Box::new(self.function.clone()));
        }
    }
}
