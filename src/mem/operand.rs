//! What a memory handle stands for: a range of an allocation, or of a loan.

use crate::error::Result;
use crate::memory::{Allocation, View};
use crate::tensor::Loan;
use std::sync::Arc;

/// It has no weak count, which saves a tenth of a loan's time.
type SharedLoan = triomphe::Arc<Loan>;

#[derive(Clone)]
pub enum Backing {
    Allocation(Arc<Allocation>),
    /// Looked up on each use, since a loan may move until its address is given out.
    Loan(SharedLoan),
}

#[derive(Clone)]
pub struct Operand {
    pub backing: Backing,
    pub offset: usize,
    pub size: usize,
    pub is_read_only: bool,
    pub(super) is_view: bool,
    /// Its handle has lent a raw pointer.
    pub(super) is_in_raw_use: bool,
}

impl Operand {
    fn new(backing: Backing, size: usize, is_read_only: bool) -> Self {
        Self { backing, offset: 0, size, is_read_only, is_view: false, is_in_raw_use: false }
    }

    pub(super) fn of_allocation(allocation: Arc<Allocation>, is_read_only: bool) -> Self {
        let size = allocation.size;
        Self::new(Backing::Allocation(allocation), size, is_read_only)
    }

    #[inline]
    pub fn of_loan(loan: Loan) -> Self {
        let (size, is_read_only) = (loan.size, !loan.access.writes());
        Self::new(Backing::Loan(SharedLoan::new(loan)), size, is_read_only)
    }

    pub(super) fn narrowed(self, offset: usize, size: usize) -> Result<Self> {
        View::check_range(self.size, offset, size)?;
        Ok(Self { offset: self.offset + offset, size, is_view: true, is_in_raw_use: false, ..self })
    }

    /// None for a loan.
    #[inline]
    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        match &self.backing {
            Backing::Allocation(allocation) => Some(allocation),
            Backing::Loan(_) => None,
        }
    }

    /// Holds the bytes for one call. With `fixes`, they keep their address for good.
    #[inline(always)]
    pub fn hold(self, fixes: bool) -> Result<Held> {
        let Self { backing, offset, size, is_read_only, .. } = self;
        Ok(match backing {
            Backing::Allocation(allocation) => {
                Held { view: View { allocation, offset, size, is_read_only }, _use: None }
            }
            Backing::Loan(loan) => {
                let whole = loan.begin_use(fixes)?;
                Held {
                    view: View { offset: whole.offset + offset, size, ..whole },
                    _use: Some(LoanUse(loan)),
                }
            }
        })
    }

    /// Looks at the allocation that the bytes are in at this moment, perhaps under a spin lock.
    pub fn peek<R>(&self, look: impl FnOnce(&Arc<Allocation>) -> R) -> R {
        match &self.backing {
            Backing::Allocation(allocation) => look(allocation),
            Backing::Loan(loan) => loan.peek(look),
        }
    }

    pub fn set_label(&self, label: Option<Box<str>>) {
        match &self.backing {
            Backing::Allocation(allocation) => allocation.set_label(label),
            Backing::Loan(loan) => loan.set_label(label),
        }
    }

    pub fn label(&self) -> Option<Box<str>> {
        match &self.backing {
            Backing::Allocation(allocation) => allocation.label(),
            Backing::Loan(loan) => loan.label(),
        }
    }

    /// Like dropping it, but reports bytes that did not reach their owner.
    #[inline]
    pub(super) fn release(self) -> Result {
        match self.backing {
            Backing::Loan(loan) => {
                // Nearly always the only reference, which takes no atomic write to find out.
                let last = SharedLoan::try_unique(loan).map_or_else(SharedLoan::into_unique, Some);
                last.map_or(Ok(()), |mut loan| loan.end())
            }
            Backing::Allocation(allocation) => allocation.release(),
        }
    }
}

struct LoanUse(SharedLoan);

impl Drop for LoanUse {
    fn drop(&mut self) {
        self.0.end_use();
    }
}

/// A view, and the loan that must neither move nor end before the call does.
pub struct Held {
    view: View,
    _use: Option<LoanUse>,
}

impl std::ops::Deref for Held {
    type Target = View;
    #[inline]
    fn deref(&self) -> &View {
        &self.view
    }
}
