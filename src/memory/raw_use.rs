//! Memory that the caller works on through its own pointer.
#![allow(unsafe_code)]

use super::ordering::prepare;
use super::{Allocation, Use};
use crate::error::Result;
use crate::framework::{Context, Owner};
use crate::registry::Handle;
use crate::stream::Timeline;
use std::ops::Range;

impl Use<'_> {
    /// Orders earlier work before the caller's own on `on`, or waits for it. Until `end_raw_use`, what
    /// the caller queues there, or else on the device's default stream, comes before later work.
    pub fn begin_raw_use(&self, lender: Handle, on: Option<&Timeline>) -> Result {
        prepare(self, on, || self.note_raw_use(lender, on))
    }

    /// The second half of `begin_raw_use`, for memory that the library has not touched yet.
    pub fn note_raw_use(&self, lender: Handle, on: Option<&Timeline>) -> Result {
        let on = if on.is_some() { on } else { self.allocation.engine().default_timeline()? };
        if let Some(timeline) = on.filter(|_| !self.range.is_empty()) {
            let hazards = &mut self.allocation.state.lock().hazards;
            hazards.open_raw(timeline.handle(), lender, self.range.clone(), self.access.writes());
        }
        Ok(())
    }

    /// What `context`'s kernels take for these bytes, and what keeps that valid.
    #[inline]
    pub fn expose_to(&self, context: &dyn Context) -> Result<(usize, Option<Owner>)> {
        if self.range.is_empty() {
            return Ok((0, None));
        }
        // SAFETY: the range lies within the allocation.
        unsafe { context.expose(self.place(), self.range.len(), self.range.len() == self.allocation.size) }
    }

    /// The pointer or `cl_mem` for these bytes, valid until `end_raw_use`.
    pub fn expose(&self, lender: Handle) -> Result<usize> {
        let mut state = self.allocation.state.lock();
        if let Some((raw, _)) = state.exposed.get(&lender.0) {
            return Ok(*raw);
        }
        let (raw, owner) = self.expose_to(&*self.allocation.engine().context)?;
        state.exposed.extend(owner.map(|owner| (lender.0, (raw, owner))));
        Ok(raw)
    }
}

impl Allocation {
    pub fn end_raw_use(&self, lender: Handle, range: Range<usize>) {
        let mut state = self.state.lock();
        state.hazards.end_raw(lender, range);
        let _exposed = state.exposed.remove(&lender.0);
        drop(state);
    }
}
