//! Operations that a CUDA graph records, to run them later and at any time.
//!
//! All that such an operation must wait for is done outside the capture, before it is recorded. From
//! then on the graph keeps the memory alive, and is an owner of it that may use any stream.

use super::ordering::Dependencies;
use super::{Access, Allocation, Anchorage, Ownership, Use};
use crate::error::Result;
use crate::framework::Owner;
use crate::stream::Timeline;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// A graph's hold on one operand. The anchor goes last, as it may end the tensor's life.
struct Hold {
    _ownership: Ownership,
    _allocation: Arc<Allocation>,
    _anchor: Option<Owner>,
}

impl Allocation {
    /// Says that it is a replica, which begins at `start` of its tensor.
    pub fn set_tensor(&self, tensor: Weak<dyn Anchorage>, start: usize) {
        self.details.lock().tensor = Some((tensor, start));
    }

    fn anchor(&self, range: &Range<usize>) -> Result<Option<Owner>> {
        let replica_of = self.details.lock().tensor.clone();
        let Some((Some(tensor), start)) = replica_of.map(|(tensor, start)| (tensor.upgrade(), start)) else {
            return Ok(None);
        };
        tensor.anchor(self, start + range.start..start + range.end).map(Some)
    }
}

/// Gets the operands ready for an operation that is about to be recorded on `on`.
#[cold]
pub(super) fn prepare(uses: &[Use], on: &Timeline) -> Result {
    // The graph may never run, so even a discarding write leaves its zeros owed.
    let kept = |used: &Use| if used.access.writes() { Access::ReadWrite } else { Access::Read };
    let uses: Vec<_> = uses
        .iter()
        .filter(|used| !used.range.is_empty())
        .map(|used| Use { access: kept(used), ..used.clone() })
        .collect();
    let Some(engine) =
        uses.iter().map(|used| used.allocation.engine()).find(|engine| on.is_on(&engine.context))
    else {
        return Ok(());
    };
    let any_stream = engine.whole_device()?;
    let mut dependencies = Dependencies::default();
    dependencies.ignores_owner = any_stream.map(Timeline::handle);
    dependencies.gather(&uses, None, false)?;
    dependencies.wait(None)?;

    let hold = |used: &Use| {
        Ok(Hold {
            _anchor: used.allocation.anchor(&used.range)?,
            _ownership: used.allocation.add_owner(used.range.clone(), any_stream, used.access.writes()),
            _allocation: used.allocation.clone(),
        })
    };
    let holds: Vec<Hold> = uses.iter().map(hold).collect::<Result<_>>()?;
    on.queue().keep_for_graph(Box::new(holds))
}
