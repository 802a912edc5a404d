//! Many copies between the library's memory and the caller's, as one.

use super::overwrites::Trimmed;
use super::route::{Endpoint, Route};
use super::segments::SegmentList;
use super::span::Span;
use super::{Direction, count_traffic};
use crate::error::Result;
use crate::framework::{Layout, Place};
use crate::memory::{Allocation, Engine, Use, ordered};
use crate::trace;
use std::sync::Arc;

/// A piece this long gains nothing from being copied together with others.
const ALONE_FROM: usize = 32 << 20;

/// One copy of a batch, or a part of one.
struct Piece<'a> {
    allocation: &'a Allocation,
    inner: Span<'a>,
    host: Span<'a>,
}

impl Piece<'_> {
    #[inline]
    fn overlaps_itself(&self) -> bool {
        self.inner.place.overlaps(self.inner.size(), self.host.place, self.host.size())
    }
}

/// Gathers pieces whose destinations are apart into one list for each engine.
struct Batch<'a> {
    direction: Direction,
    lists: Vec<(&'a Arc<Engine>, SegmentList<'a>)>,
}

impl<'a> Batch<'a> {
    fn copy_alone(&self, piece: Piece) -> Result {
        let inner = Endpoint::new(piece.inner, Some(piece.allocation));
        let (dst, src) = self.direction.arrange(inner, Endpoint::new(piece.host, None));
        Route::choose(dst, src).run(None)
    }

    #[inline(always)]
    fn add(&mut self, piece: Piece<'a>) -> Result {
        if piece.inner.size() >= ALONE_FROM {
            return self.copy_alone(piece);
        }
        let is_host = piece.inner.place.host().is_some();
        let engine = if is_host { Engine::native() } else { piece.allocation.engine() };
        let index =
            self.lists.iter().position(|(other, _)| Arc::ptr_eq(other, engine)).unwrap_or_else(|| {
                self.lists.push((engine, SegmentList::new()));
                self.lists.len() - 1
            });
        let list = &mut self.lists[index].1;
        list.push(piece.inner, piece.host);
        if list.is_full() { list.run(engine, self.direction) } else { Ok(()) }
    }
}

/// Where destinations overlap, the later piece wins.
///
/// # Safety
/// Each host address is valid for the size of the use at its index until this returns.
pub unsafe fn copy_batch(
    direction: Direction,
    uses: &[Use],
    hosts: impl ExactSizeIterator<Item = usize> + Clone,
) -> Result {
    let total = |uses: &[Use]| uses.iter().map(|used| used.range.len()).sum();
    let _span = trace::span("transfer", total(uses), || "batch".into());
    let pieces = uses.iter().zip(hosts).map(|(used, host)| {
        // SAFETY: the caller vouches for its memory, and every copy is over on return.
        let host = unsafe { Span::new(Layout::linear(Place::Host(host), used.range.len())) };
        Piece { allocation: used.allocation, inner: Span::of(used), host }
    });
    ordered(uses, None, || copy_pieces(direction, pieces))?;
    for run in uses.chunk_by(|a, b| std::ptr::eq(a.allocation.pool(), b.allocation.pool())) {
        let (dst, src) = direction.arrange::<Option<&Allocation>>(Some(run[0].allocation), None);
        count_traffic(dst, src, total(run));
    }
    Ok(())
}

fn copy_pieces<'a>(direction: Direction, pieces: impl ExactSizeIterator<Item = Piece<'a>> + Clone) -> Result {
    let mut batch = Batch { direction, lists: Vec::new() };
    if pieces.len() <= 2 {
        return pieces.filter(|piece| piece.inner.size() > 0).try_for_each(|piece| batch.copy_alone(piece));
    }
    let mut trimmed = Trimmed::new(pieces.clone().map(|piece| {
        let inner = piece.inner.place.comparable(&piece.allocation.engine().device.traits);
        (direction.arrange(inner, piece.host.place).0, piece.inner.size())
    }))?;
    for (index, piece) in pieces.clone().enumerate().filter(|(_, piece)| piece.inner.size() > 0) {
        if piece.overlaps_itself() {
            // Its parts could overwrite each other's source. So it is copied whole, before all parts.
            batch.copy_alone(piece)?;
        } else if !trimmed.contains(index) {
            batch.add(piece)?;
        }
    }
    trimmed.parts.sort_unstable_by_key(|(index, _)| *index);
    let mut parts = trimmed.parts.into_iter().peekable();
    for (index, piece) in pieces.enumerate() {
        while let Some((_, bytes)) = parts.next_if(|(owner, _)| *owner == index) {
            if !piece.overlaps_itself() {
                let (inner, host) = (piece.inner.slice(bytes.clone()), piece.host.slice(bytes));
                batch.add(Piece { inner, host, ..piece })?;
            }
        }
        if parts.peek().is_none() {
            break;
        }
    }
    batch.lists.iter_mut().try_for_each(|(engine, list)| list.run(engine, direction))
}
