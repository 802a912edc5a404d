//! What a memory handle stands for: a range of an allocation, or of a loan.

use super::Loan;
use crate::error::Result;
use crate::memory::{Allocation, View};
use std::sync::Arc;

#[derive(Clone)]
pub enum Backing {
    Allocation(Arc<Allocation>),
    /// Looked up on each use, since a loan may move until its address is given out.
    Loan(Arc<Loan>),
}

#[derive(Clone)]
pub struct Operand {
    pub backing: Backing,
    pub offset: usize,
    pub size: usize,
    pub is_read_only: bool,
    pub is_view: bool,
    /// Its handle has lent a raw pointer.
    pub is_in_raw_use: bool,
}

impl Operand {
    fn new(backing: Backing, size: usize, is_read_only: bool) -> Self {
        Self { backing, offset: 0, size, is_read_only, is_view: false, is_in_raw_use: false }
    }

    pub fn of_allocation(allocation: Allocation, is_read_only: bool) -> Self {
        let size = allocation.size;
        Self::new(Backing::Allocation(Arc::new(allocation)), size, is_read_only)
    }

    #[inline]
    pub fn of_loan(loan: Loan) -> Self {
        let (size, is_read_only) = (loan.size(), !loan.access.writes());
        Self::new(Backing::Loan(Arc::new(loan)), size, is_read_only)
    }

    pub fn narrowed(self, offset: usize, size: usize) -> Result<Self> {
        View::check_range(self.size, offset, size)?;
        Ok(Self { offset: self.offset + offset, size, is_view: true, is_in_raw_use: false, ..self })
    }

    /// Holds the bytes for one call. With `fixes`, they keep their address for good.
    #[inline(always)]
    pub fn hold(self, fixes: bool) -> Held {
        let (size, is_read_only) = (self.size, self.is_read_only);
        match self.backing {
            Backing::Allocation(allocation) => {
                Held { view: View { allocation, offset: self.offset, size, is_read_only }, _loan: None }
            }
            Backing::Loan(loan) => {
                let whole = loan.view(fixes);
                Held { view: View { offset: whole.offset + self.offset, size, ..whole }, _loan: Some(loan) }
            }
        }
    }

    /// Looks at where the bytes are now.
    pub fn peek<R>(&self, look: impl FnOnce(&View) -> R) -> R {
        look(&self.clone().hold(false))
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
}

/// A view, and the loan that must not end before the call does.
pub struct Held {
    view: View,
    _loan: Option<Arc<Loan>>,
}

impl std::ops::Deref for Held {
    type Target = View;
    #[inline]
    fn deref(&self) -> &View {
        &self.view
    }
}
