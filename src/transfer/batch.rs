//! Many copies between the library's memory and the caller's, as one.

use super::overwrites::Trimmed;
use super::route::{Endpoint, Route};
use super::segments::SegmentList;
use super::span::Span;
use super::{Direction, count_traffic};
use crate::error::{Result, try_with_capacity};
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
    native: &'a Arc<Engine>,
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
        let engine = if is_host { self.native } else { piece.allocation.engine() };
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
    hosts: impl ExactSizeIterator<Item = usize>,
) -> Result {
    let total = |uses: &[Use]| uses.iter().map(|used| used.range.len()).sum();
    let _span = trace::span("transfer", total(uses), || "batch".into());
    let mut addresses = try_with_capacity(hosts.len())?;
    addresses.extend(hosts);
    let addresses = &addresses[..uses.len()];
    let piece = move |index: usize| {
        let used = &uses[index];
        // SAFETY: the caller vouches for its memory, and every copy is over on return.
        let host = unsafe { Span::new(Layout::linear(Place::Host(addresses[index]), used.range.len())) };
        Piece { allocation: used.allocation, inner: Span::of(used), host }
    };
    ordered(uses, None, || copy_pieces(direction, uses.len(), piece))?;
    let is_one_pool = |a: &Allocation, b: &Allocation| std::ptr::eq(a, b) || std::ptr::eq(a.pool(), b.pool());
    for run in uses.chunk_by(|a, b| is_one_pool(a.allocation, b.allocation)) {
        let (dst, src) = direction.arrange::<Option<&Allocation>>(Some(run[0].allocation), None);
        count_traffic(dst, src, total(run));
    }
    Ok(())
}

fn copy_pieces<'a>(
    direction: Direction,
    count: usize,
    piece_at: impl Fn(usize) -> Piece<'a> + Copy,
) -> Result {
    let mut batch = Batch { direction, native: Engine::native(), lists: Vec::new() };
    let is_few = count <= 2;
    let destination = move |index| {
        let Piece { inner, host, .. } = piece_at(index);
        (direction.arrange(inner.place, host.place).0, inner.size())
    };
    let traits = |index| &piece_at(index).allocation.engine().device.traits;
    let trimmed = if is_few { Trimmed::default() } else { Trimmed::new(count, destination, traits)? };
    for index in 0..count {
        match piece_at(index) {
            piece if piece.inner.size() == 0 => {}
            // The parts of a piece that overlaps itself could overwrite each other's source. So it is
            // copied whole, before the parts of later pieces.
            piece if is_few || piece.overlaps_itself() => batch.copy_alone(piece)?,
            _ if trimmed.contains(index) => {}
            piece => batch.add(piece)?,
        }
    }
    for (index, bytes) in trimmed.parts {
        let piece = piece_at(index);
        if !piece.overlaps_itself() {
            batch.add(Piece {
                inner: piece.inner.slice(bytes.clone()),
                host: piece.host.slice(bytes),
                ..piece
            })?;
        }
    }
    batch.lists.iter_mut().try_for_each(|(engine, list)| list.run(engine, direction))
}
