//! The fastest path between two places.

use super::span::Span;
use super::{Direction, across, bus, within};
use crate::error::Result;
use crate::framework::Space;
use crate::memory::{Allocation, Engine};
use crate::stream::Timeline;
use std::sync::Arc;

/// The source or the destination of a copy.
#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    pub span: Span<'a>,
    /// The engine of device or pinned memory, else the native one.
    pub engine: &'a Arc<Engine>,
    pub is_pinned: bool,
}

impl<'a> Endpoint<'a> {
    /// The caller's own memory has no allocation.
    #[inline]
    pub fn new(span: Span<'a>, allocation: Option<&'a Allocation>) -> Self {
        let engine = allocation.map_or_else(|| Engine::native(), Allocation::engine);
        let is_pinned = allocation
            .is_some_and(|allocation| allocation.space == Space::Pinned && !allocation.is_adopted());
        Self { span, engine, is_pinned }
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        self.span.place.host().is_some()
    }

    /// Whether `engine`'s queues copy to and from this host memory at full speed.
    #[inline]
    pub fn is_reached_by(&self, engine: &Engine) -> bool {
        (self.is_pinned && std::ptr::eq(&**self.engine, engine))
            || engine.context.reaches(self.span.place.address(), self.span.span())
    }
}

#[derive(Clone, Copy)]
enum Path<'a> {
    /// Both endpoints are memory of one engine; host memory counts as the native one's.
    Within(&'a Engine),
    /// One endpoint is host memory.
    Bus(&'a Engine, Direction),
    /// Two devices of a framework that copies between them.
    Peers,
    /// Any other two devices.
    Across,
}

pub struct Route<'a> {
    pub dst: Endpoint<'a>,
    pub src: Endpoint<'a>,
    path: Path<'a>,
}

impl<'a> Route<'a> {
    #[inline(always)]
    pub fn choose(dst: Endpoint<'a>, src: Endpoint<'a>) -> Self {
        let path = match (dst.is_host(), src.is_host()) {
            (true, true) => Path::Within(Engine::native()),
            (false, true) => Path::Bus(dst.engine, Direction::In),
            (true, false) => Path::Bus(src.engine, Direction::Out),
            _ if Arc::ptr_eq(dst.engine, src.engine) => Path::Within(dst.engine),
            _ if dst.span.is_linear() && dst.engine.context.is_peer(&*src.engine.context) => Path::Peers,
            _ => Path::Across,
        };
        Self { dst, src, path }
    }

    /// Whether `timeline`'s queue can do the copy by itself.
    #[inline]
    pub fn is_direct_on(&self, timeline: &Timeline) -> bool {
        match self.path {
            Path::Within(engine) => timeline.is_on(&engine.context),
            Path::Bus(engine, direction) => {
                let (_, host) = direction.arrange(&self.dst, &self.src);
                timeline.is_on(&engine.context) && host.is_reached_by(engine)
            }
            Path::Peers => {
                timeline.is_on(&self.dst.engine.context) || timeline.is_on(&self.src.engine.context)
            }
            Path::Across => false,
        }
    }

    pub fn is_upload_on(&self, timeline: &Timeline) -> bool {
        matches!(self.path, Path::Bus(engine, Direction::In) if timeline.is_on(&engine.context))
    }

    /// Queues the copy on a timeline for which it is direct, or else runs it to its end.
    #[inline]
    pub fn run(&self, on: Option<&Timeline>) -> Result {
        let (dst, src) = (self.dst.span, self.src.span);
        match self.path {
            Path::Within(engine) => {
                engine.submit(on, |submission| within::copy_overlapping(submission, dst, src))
            }
            Path::Bus(engine, _) if on.is_some() => {
                engine.submit(on, |submission| within::copy(submission, dst, src))
            }
            Path::Bus(engine, direction) => {
                let (device, host) = direction.arrange(&self.dst, &self.src);
                if bus::suits_driver(engine, &dst) || host.is_reached_by(engine) {
                    bus::copy_by_driver(engine, direction, device.span, host.span, false)
                } else {
                    bus::copy_large(engine, direction, device.span, host.span)
                }
            }
            Path::Peers => {
                let is_on_source = on.is_some_and(|timeline| timeline.is_on(&self.src.engine.context));
                let engine = if is_on_source { self.src.engine } else { self.dst.engine };
                let [to, from] = [&self.dst, &self.src].map(|side| (&*side.engine.context, side.span.place));
                // SAFETY: both are linear spans of this size.
                engine.submit(on, |submission| unsafe { submission.queue.copy_between(to, from, dst.size()) })
            }
            Path::Across => across::copy(&self.dst, &self.src),
        }
    }

    /// Through staging, so that a host source is free on return even if work stays on `on`.
    pub fn run_staged(&self, on: Option<&Timeline>) -> Result {
        let (engine, direction) = match self.path {
            Path::Bus(engine, direction) => (engine, direction),
            _ => (&**Engine::native(), Direction::In),
        };
        let (device, host) = direction.arrange(self.dst.span, self.src.span);
        bus::copy_staged(engine, on, direction, device, host).map(drop)
    }
}
