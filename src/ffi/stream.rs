//! Streams and events.

use super::arguments::Out;
use super::constants::co_status;
use super::guard;
use super::handles::*;
use crate::error::Result;
use crate::framework::Queue;
use crate::registry::Handle;
use crate::stream::Event;
use crate::tensor::{MemoryNode, with_room};
use std::sync::Arc;

impl co_stream {
    /// On a new queue, or on one of the caller's.
    pub(super) fn open(node: Arc<MemoryNode>, borrowed: Option<Box<dyn Queue>>) -> Result<Self> {
        let is_borrowed = borrowed.is_some();
        let stream = node.engine().new_stream(&node.pool.streams, borrowed)?;
        if is_borrowed {
            stream.expose()?;
        }
        STREAMS.insert(NodeStream { stream, node }).map(|handle| Self { id: handle.0 })
    }
}

/// Makes a stream on the backend's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_stream_new(backend: co_backend, out: *mut co_stream) -> co_status {
    guard(|| {
        let (out, node) = (Out::new(out, "out")?, backend.node()?);
        out.set(with_room(|| [node.engine()], || co_stream::open(node.clone(), None))?)
    })
}

/// Waits for everything that is queued on the stream. It reports a background failure once.
#[unsafe(no_mangle)]
pub extern "C" fn co_stream_synchronize(stream: co_stream) -> co_status {
    guard(|| STREAMS.get(Handle(stream.id))?.stream.synchronize())
}

/// The stream's work runs on, and all raw use on it ends.
#[unsafe(no_mangle)]
pub extern "C" fn co_stream_free(stream: co_stream) -> co_status {
    guard(|| free(stream.id, |handle| STREAMS.remove(handle).map(drop)))
}

/// Makes an event that is done when everything queued on the stream so far is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_event_record(stream: co_stream, out: *mut co_event) -> co_status {
    guard(|| {
        let (held, out) = (STREAMS.get(Handle(stream.id))?, Out::new(out, "out")?);
        let event = with_room(|| [held.node.engine()], || Event::record(&held.stream))?;
        out.set(co_event { id: EVENTS.insert(event)?.0 })
    })
}

/// Asks without waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_event_is_done(event: co_event, out: *mut bool) -> co_status {
    guard(|| Out::new(out, "out")?.set(EVENTS.get(Handle(event.id))?.is_done()?))
}

/// Waits for the event.
#[unsafe(no_mangle)]
pub extern "C" fn co_event_synchronize(event: co_event) -> co_status {
    guard(|| EVENTS.get(Handle(event.id))?.wait())
}

/// Waits for two events of one device, and gives the time between them on that device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_event_elapsed(start: co_event, end: co_event, seconds: *mut f64) -> co_status {
    guard(|| {
        let (start, end) = (EVENTS.get(Handle(start.id))?, EVENTS.get(Handle(end.id))?);
        Out::new(seconds, "seconds")?.set(end.seconds_since(&start)?)
    })
}

/// The event need not be done.
#[unsafe(no_mangle)]
pub extern "C" fn co_event_free(event: co_event) -> co_status {
    guard(|| free(event.id, |handle| EVENTS.remove(handle).map(drop)))
}
