//! Bytes that are known to exist, so that safe code may move them.

use crate::error::Result;
use crate::framework::{Layout, Place};
use crate::memory::{Submission, Use};
use crate::sys::pages::Pages;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

/// A box of bytes that stays valid for `'a`, and until the work that was queued on it has run.
#[derive(Clone, Copy)]
pub struct Span<'a>(Layout, PhantomData<&'a ()>);

impl Deref for Span<'_> {
    type Target = Layout;
    #[inline]
    fn deref(&self) -> &Layout {
        &self.0
    }
}

impl<'a> Span<'a> {
    /// # Safety
    /// The bytes stay valid as the type says, and are writable if they become a destination.
    #[inline]
    pub unsafe fn new(layout: Layout) -> Self {
        Self(layout, PhantomData)
    }

    #[inline]
    pub fn of(used: &Use<'a>) -> Self {
        // SAFETY: a use lies within its allocation, which is not reused before its work is over.
        unsafe { Self::new(Layout::linear(used.place(), used.range.len())) }
    }

    pub fn scratch(submission: &'a Submission, size: usize) -> Result<Self> {
        // SAFETY: the lease lasts until the submission's work is over.
        Ok(unsafe { Self::new(Layout::linear(submission.scratch(size)?, size)) })
    }

    pub fn staging(submission: &'a Submission, size: usize) -> Option<Self> {
        // SAFETY: the lease lasts until the submission's work is over.
        Some(unsafe { Self::new(Layout::linear(Place::Host(submission.staging(size)?), size)) })
    }

    /// Some bytes of a linear span.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(self.is_linear() && range.end <= self.extent[0], "a slice lies outside its span");
        Self(Layout::linear(self.place.after(range.start), range.len()), self.1)
    }

    /// The first bytes of a linear span, as a box without gaps.
    pub fn shaped(self, extent: [usize; 3]) -> Self {
        Self(Layout::dense(self.slice(0..extent.iter().product()).place, extent), self.1)
    }

    /// See `Layout::simplify_pair`.
    #[inline(always)]
    pub fn simplify_pair(a: &mut Self, b: &mut Self) {
        assert!(a.extent == b.extent, "the sides of a copy differ in extent");
        Layout::simplify_pair(&mut a.0, &mut b.0);
    }

    pub fn simplified(self) -> Self {
        Self(self.0.simplified(), self.1)
    }

    /// The boxes that make up a range of the packed form.
    #[inline]
    pub fn parts(&self, packed: Range<usize>) -> impl Iterator<Item = Self> {
        assert!(packed.end <= self.size(), "a part lies outside its span");
        self.0.parts(packed).map(|(_, part)| Self(part, PhantomData))
    }

    /// Pairs each of the `parts` with its packed form in the linear span `buffer`.
    #[inline]
    pub fn packed_in(&self, packed: Range<usize>, buffer: Self) -> impl Iterator<Item = (Self, Self)> {
        let mut next = buffer.slice(0..packed.len()).place;
        self.parts(packed).map(move |part| {
            let dense = Self(Layout::dense(next, part.extent), PhantomData);
            next = next.after(part.size());
            (part, dense)
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = Self> {
        self.0.rows().map(|row| Self(Layout::linear(row, self.extent[0]), PhantomData))
    }

    /// The same pinned bytes, at the address that the submission's device has for them.
    pub fn mapped(self, submission: &Submission) -> Result<Self> {
        // SAFETY: the bytes are allocated.
        let (address, owner) = unsafe { submission.engine.context.expose(self.place, self.span(), false) }?;
        ensure!(
            owner.is_none(),
            Unsupported,
            "{} has no addresses for host memory",
            submission.engine.device
        );
        Ok(Self(Layout { place: Place::device(address), ..self.0 }, self.1))
    }
}

/// Host memory between the two ends of a transfer: pinned staging, or ordinary pages if none is left.
pub struct HostBuffer<'a> {
    span: Span<'a>,
    unpinned: Option<Pages>,
}

impl<'a> HostBuffer<'a> {
    /// Staging of the first of `sizes` that is left, or else pages of `unpinned_size`. Work that uses
    /// pages must be over before the result is dropped.
    pub fn lease(
        submission: &'a Submission,
        sizes: impl IntoIterator<Item = usize>,
        unpinned_size: usize,
    ) -> Result<Self> {
        if let Some(span) = sizes.into_iter().find_map(|size| Span::staging(submission, size)) {
            return Ok(Self { span, unpinned: None });
        }
        let pages = Pages::map(unpinned_size)?;
        // SAFETY: the span is lent out only for as long as the pages are borrowed.
        let span = unsafe { Span::new(Layout::linear(Place::Host(pages.address()), unpinned_size)) };
        Ok(Self { span, unpinned: Some(pages) })
    }

    pub fn span(&self) -> Span<'_> {
        self.span
    }

    pub fn is_pinned(&self) -> bool {
        self.unpinned.is_none()
    }
}
