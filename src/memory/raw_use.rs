//! Memory that the caller works on through its own pointer.
#![allow(unsafe_code)]

use super::{Access, Use, graph};
use crate::error::Result;
use crate::framework::{Context, Owner};
use crate::registry::Handle;
use crate::stream::{Stream, Timeline};

impl Use<'_> {
    /// Orders earlier work before the caller's own on `stream`, or waits for it. Until `end_raw_use`,
    /// what the caller queues there, or else on the device's default stream, comes before later work.
    pub fn begin_raw_use(&self, lender: Handle, stream: Option<&Stream>) -> Result {
        let on = stream.map(Stream::timeline);
        if let Some(timeline) = on.filter(|timeline| timeline.queue().is_capturing()) {
            return graph::prepare(std::slice::from_ref(self), timeline);
        }
        let callers = self.allocation.engine().timeline_for(stream)?;
        self.order_for_caller(on)?;
        self.note_raw_use(lender, callers);
        Ok(())
    }

    /// The second half of `begin_raw_use`, for memory that the library has not touched yet.
    pub fn note_raw_use(&self, lender: Handle, on: Option<&Timeline>) {
        if let Some(timeline) = on.filter(|_| !self.range.is_empty()) {
            let hazards = &mut self.allocation.tracker.usage.lock().hazards;
            hazards.open_raw(timeline.handle(), lender, self.range.clone(), self.access.writes());
        }
    }

    /// Ends the raw use of these bytes through `lender`, whatever its access was. Their outside owners
    /// then wait for it.
    pub fn end_raw_use(&self, lender: Handle) -> Result {
        let exposed = self.allocation.details.lock().exposed.remove(&lender.0);
        drop(exposed);
        let mut usage = self.allocation.tracker.usage.lock();
        let (ends, has_written) = usage.hazards.end_raw(lender, self.range.clone());
        if usage.company.is_none() {
            return Ok(());
        }
        drop(usage);
        let used = Use { access: if has_written { Access::ReadWrite } else { Access::Read }, ..self.clone() };
        ends.iter().try_for_each(|end| used.hand_back_to_owners(*end))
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
        let details = &self.allocation.details;
        if let Some((raw, _)) = details.lock().exposed.get(&lender.0) {
            return Ok(*raw);
        }
        let (raw, mut owner) = self.expose_to(&*self.allocation.engine().context)?;
        if owner.is_none() {
            return Ok(raw);
        }
        // Of two threads that race, the first wins, and the other's object goes once the lock is open.
        let raw =
            details.lock().exposed.entry(lender.0).or_insert_with(|| (raw, owner.take().expect("checked"))).0;
        Ok(raw)
    }
}
