//! Copies on a stream that is being captured into a graph.
//!
//! A replay runs no code of the library's, so only what the device's queue does by itself can be
//! recorded. Everything else is refused before anything is queued.

use super::route::{Endpoint, Route};
use super::within;
use crate::error::{Error, Result};
use crate::memory::{Engine, Use, ordered};
use crate::stream::Timeline;
use std::fmt::Display;

#[cold]
pub fn refusal(why: impl Display) -> Error {
    error!(Unsupported, "the stream is being captured into a graph, which cannot record this: {why}")
}

/// Fails unless the queues of `engine` can use these bytes.
pub fn check_reach(engine: &Engine, endpoint: &Endpoint) -> Result {
    let (own, other) = (engine.device, endpoint.engine);
    if endpoint.is_host() {
        if !endpoint.is_reached_by(engine) {
            return Err(refusal(format_args!("it uses ordinary host memory, not pinned for {own}")));
        }
    } else if !std::ptr::eq(engine, &**other) && !engine.context.is_peer(&*other.context) {
        return Err(refusal(format_args!("it uses memory of {}, which {own} cannot reach", other.device)));
    }
    Ok(())
}

/// Records a copy on `timeline`, which is on the device of one of its endpoints.
#[cold]
pub fn record_copy(route: &Route, uses: &[Use], timeline: &Timeline) -> Result {
    let Route { dst, src, .. } = route;
    let (own, other) = if timeline.is_on(&dst.engine.context) { (dst, src) } else { (src, dst) };
    let engine = own.engine;
    check_reach(engine, own)?;
    check_reach(engine, other)?;
    let has_peer = !other.is_host() && !timeline.is_on(&other.engine.context);
    if has_peer && own.is_host() {
        let device = other.engine.device;
        return Err(refusal(format_args!("a copy between the host and {device} needs a stream there")));
    }
    ordered(uses, Some(timeline), || {
        engine.submit(Some(timeline), |submission| match (dst.is_host(), src.is_host()) {
            // CUDA cannot capture its peer copy, but a plain copy takes a peer's addresses too.
            _ if has_peer => {
                let mut rows = dst.span.rows().zip(src.span.rows());
                rows.try_for_each(|(to, from)| within::copy(submission, to, from))
            }
            (true, true) => within::copy_overlapping(
                submission,
                dst.span.mapped(submission)?,
                src.span.mapped(submission)?,
            ),
            _ => within::copy_overlapping(submission, dst.span, src.span),
        })
    })
}
