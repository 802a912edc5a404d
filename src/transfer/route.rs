//! The fastest way between two places.

use super::sides::{DeviceBox, HostBox};
use super::{Direction, across, direct, pipeline, within};
use crate::error::{Result, Status};
use crate::framework::{Layout, Space};
use crate::memory::{Allocation, Engine, Submission};
use crate::stream::Timeline;
use std::sync::Arc;

/// Bytes that stay valid until the work on them is over.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub layout: Layout,
    /// The engine of device or pinned memory, else the native one.
    pub engine: &'a Arc<Engine>,
    pub is_pinned: bool,
}

impl<'a> End<'a> {
    #[inline]
    pub fn new(layout: Layout, allocation: Option<&'a Allocation>) -> Self {
        let engine = allocation.map_or_else(|| Engine::native(), Allocation::engine);
        let is_pinned = allocation
            .is_some_and(|allocation| allocation.space == Space::Pinned && !allocation.is_adopted());
        Self { layout, engine, is_pinned }
    }

    #[inline]
    fn is_host(&self) -> bool {
        self.layout.place.host().is_some()
    }
}

#[derive(Clone, Copy)]
enum Way<'a> {
    /// Both ends are memory of one engine; host memory counts as the native one's.
    Within(&'a Engine),
    /// One end is the host's.
    Bus(&'a Arc<Engine>, Direction),
    /// Two devices of a framework that copies between them.
    Peers,
    Across,
}

pub struct Route<'a> {
    dst: End<'a>,
    src: End<'a>,
    way: Way<'a>,
}

impl<'a> Route<'a> {
    #[inline(always)]
    pub fn choose(dst: End<'a>, src: End<'a>) -> Self {
        let way = match (dst.is_host(), src.is_host()) {
            (true, true) => Way::Within(Engine::native()),
            (false, true) => Way::Bus(dst.engine, Direction::In),
            (true, false) => Way::Bus(src.engine, Direction::Out),
            _ if Arc::ptr_eq(dst.engine, src.engine) => Way::Within(dst.engine),
            _ if dst.layout.is_linear() && dst.engine.context.is_peer(&*src.engine.context) => Way::Peers,
            _ => Way::Across,
        };
        Self { dst, src, way }
    }

    /// Whether the device's queue copies to or from the host's end at full speed.
    #[inline]
    fn reaches_host(&self, engine: &Arc<Engine>, direction: Direction) -> bool {
        let (_, host) = direction.arrange(&self.dst, &self.src);
        (host.is_pinned && Arc::ptr_eq(host.engine, engine))
            || engine.context.reaches(host.layout.place.address(), host.layout.span())
    }

    #[inline]
    pub fn is_direct_on(&self, timeline: &Timeline) -> bool {
        match self.way {
            Way::Within(engine) => timeline.is_on(&engine.context),
            Way::Bus(engine, direction) => {
                timeline.is_on(&engine.context) && self.reaches_host(engine, direction)
            }
            Way::Peers => {
                timeline.is_on(&self.dst.engine.context) || timeline.is_on(&self.src.engine.context)
            }
            Way::Across => false,
        }
    }

    pub fn is_upload_on(&self, timeline: &Timeline) -> bool {
        matches!(self.way, Way::Bus(engine, Direction::In) if timeline.is_on(&engine.context))
    }

    /// Queues the copy on a timeline for which it is direct, or else runs it to its end.
    #[inline]
    pub fn run(&self, on: Option<&Timeline>) -> Result {
        let (dst, src) = (&self.dst.layout, &self.src.layout);
        match self.way {
            Way::Within(engine) => engine.submit(on, |submission| within::move_box(submission, dst, src)),
            Way::Bus(engine, direction) => {
                if on.is_none() && !direct::suits(engine, dst) && !self.reaches_host(engine, direction) {
                    return self.run_staged(None);
                }
                match engine.submit(on, |submission| within::copy_last(submission, dst, src)) {
                    Err(error) if error.status() == Status::Unsupported && on.is_none() => {
                        self.run_staged(None)
                    }
                    result => result,
                }
            }
            Way::Peers => {
                let is_on_source = on.is_some_and(|timeline| timeline.is_on(&self.src.engine.context));
                let engine = if is_on_source { self.src.engine } else { self.dst.engine };
                let [to, from] = [&self.dst, &self.src].map(|end| (&*end.engine.context, end.layout.place));
                // SAFETY: both ends stay valid until the work is over.
                engine.submit(on, |submission| unsafe { submission.queue.copy_between(to, from, dst.size()) })
            }
            Way::Across => across::copy(&self.dst, &self.src),
        }
    }

    /// Through staging, so that a host source is free on return even if work stays on `on`.
    #[inline(never)]
    pub fn run_staged(&self, on: Option<&Timeline>) -> Result {
        let (engine, direction) = match self.way {
            Way::Bus(engine, direction) => (engine, direction),
            _ => (Engine::native(), Direction::In),
        };
        let (inner, outer) = direction.arrange(self.dst.layout, self.src.layout);
        let stage = |submission: &Submission| {
            pipeline::run(
                submission,
                direction,
                inner.size(),
                &HostBox::new(outer),
                &DeviceBox::new(submission, inner),
            )
        };
        engine.submit(on, stage)
    }
}
