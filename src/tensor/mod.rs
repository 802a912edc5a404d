//! Arrays that are copied to whichever backend asks for them.
//!
//! A `Tensor` is a shape over a range of a `Storage`. The storage has replicas: allocations on
//! `MemoryNode`s, each for some range. Every request takes three steps. `state` plans the moves under
//! the storage's lock, `moves` executes them with no lock held, and `state` commits them.

pub mod dlpack;
mod eviction;
mod loan;
mod moves;
mod node;
mod order;
mod room;
mod shortage;
mod state;
mod storage;

pub use loan::{LaunchLoan, Loan};
pub use node::MemoryNode;
pub use shortage::{ShortageHook, with_room};

use crate::error::Result;
use crate::intervals::{covers, hull, overlap};
use moves::MoveMode;
use smallvec::SmallVec;
use state::Request;
use std::ops::Range;
use std::sync::Arc;
use storage::{Storage, StorageHandle};

pub const MAX_RANK: usize = 16;

/// An element type, in DLPack's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype {
    pub code: u8,
    pub bits: u8,
}

impl Dtype {
    pub const U8: Self = Self { code: 1, bits: 8 };
    pub const U16: Self = Self { code: 1, bits: 16 };
    pub const U32: Self = Self { code: 1, bits: 32 };
    pub const U64: Self = Self { code: 1, bits: 64 };
    pub const I8: Self = Self { code: 0, bits: 8 };
    pub const I16: Self = Self { code: 0, bits: 16 };
    pub const I32: Self = Self { code: 0, bits: 32 };
    pub const I64: Self = Self { code: 0, bits: 64 };
    pub const F16: Self = Self { code: 2, bits: 16 };
    pub const BF16: Self = Self { code: 4, bits: 16 };
    pub const F32: Self = Self { code: 2, bits: 32 };
    pub const F64: Self = Self { code: 2, bits: 64 };
    pub const C64: Self = Self { code: 5, bits: 64 };
    pub const C128: Self = Self { code: 5, bits: 128 };
    pub const BOOL: Self = Self { code: 6, bits: 8 };
    /// The finite variant, `float8_e4m3fn`, which is the one that GPUs have.
    pub const F8_E4M3: Self = Self { code: 10, bits: 8 };
    pub const F8_E5M2: Self = Self { code: 12, bits: 8 };

    pub fn size(self) -> usize {
        usize::from(self.bits / 8)
    }
}

pub struct Tensor {
    storage: StorageHandle,
    pub range: Range<usize>,
    pub dtype: Dtype,
    pub shape: SmallVec<usize, 4>,
}

fn size_of_shape(dtype: Dtype, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, InvalidArgument, "rank {} is more than {MAX_RANK}", shape.len());
    // An empty tensor's strides must not overflow either.
    let stride = shape.iter().try_fold(dtype.size(), |size, extent| size.checked_mul((*extent).max(1)));
    let size = stride.filter(|size| isize::try_from(*size).is_ok()).ok_or_else(|| {
        error!(
            InvalidArgument,
            "the size of shape {shape:?} with elements of {} bytes overflows",
            dtype.size()
        )
    })?;
    Ok(if shape.contains(&0) { 0 } else { size })
}

impl Tensor {
    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Result<Self> {
        Ok(Self {
            range: 0..size_of_shape(dtype, shape)?,
            storage: Storage::new(false),
            dtype,
            shape: shape.into(),
        })
    }

    pub fn slice(&self, begin: usize, end: usize) -> Result<Self> {
        let Some(&extent) = self.shape.first() else {
            return Err(error!(InvalidArgument, "a tensor of rank 0 has no axis to slice"));
        };
        ensure!(
            begin <= end && end <= extent,
            OutOfRange,
            "slice {begin}..{end} is not within an extent of {extent}"
        );
        let (step, mut shape) = (self.range.len().checked_div(extent).unwrap_or(0), self.shape.clone());
        shape[0] = end - begin;
        let range = self.range.start + begin * step..self.range.start + end * step;
        Ok(Self { storage: self.storage.another()?, range, dtype: self.dtype, shape })
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let (size, held) = (size_of_shape(self.dtype, shape)?, self.range.len());
        ensure!(
            size == held,
            InvalidArgument,
            "shape {shape:?} has {size} bytes, but {:?} has {held}",
            self.shape
        );
        Ok(Self {
            storage: self.storage.another()?,
            range: self.range.clone(),
            dtype: self.dtype,
            shape: shape.into(),
        })
    }

    pub fn label(&self) -> Option<Box<str>> {
        self.storage.label()
    }

    /// Gives up the handle now, even if a call on another thread still holds the tensor. Reports a
    /// failure to give an import's producer the latest bytes.
    pub fn close(&self) -> Result {
        self.storage.close()
    }

    /// Takes an import's producer at its word that it leaves these bytes alone.
    pub fn make_exclusive(&self) -> Result {
        self.storage.make_exclusive(&self.range)
    }

    /// Has these bytes evicted only when nothing else is left.
    pub fn keep(&self) {
        if !self.range.is_empty() {
            self.storage.with_state(|state| state.keep(&self.range));
        }
    }

    /// Keeps its replicas on `node` from being the next to be evicted.
    pub fn touch(&self, node: &MemoryNode) {
        if !self.range.is_empty() {
            self.storage.with_state(|state| state.touch(node.describe(), &self.range));
        }
    }

    /// Live bytes only get their room, since their owner may change them before the loan.
    pub fn prefetch(&self, node: &Arc<MemoryNode>) -> Result {
        node.commit_finished_jobs();
        let range = self.range.clone();
        if range.is_empty() || self.storage.with_state(|state| state.touch(node.describe(), &range)) {
            return Ok(());
        }
        let reads = !self.storage.with_state(|state| state.is_live(&range));
        let request = Request { range, node: node.describe(), reads, writes: false };
        self.storage.access(&request, node, MoveMode::Background(node), |_, _| ()).map(drop)
    }

    /// Makes one replica for itself and the `others` that overlap it, so that no loan has to move later.
    pub fn make_room_with(&self, others: &[&Self], node: &Arc<MemoryNode>) -> Result {
        let mut range = self.range.clone();
        let widens = |other: &Self, range: &Range<usize>| {
            Arc::ptr_eq(&other.storage, &self.storage)
                && overlap(&other.range, range)
                && !covers(range, &other.range)
        };
        while let Some(other) = others.iter().find(|other| widens(other, &range)) {
            range = hull(&range, &other.range);
        }
        if range == self.range {
            return Ok(());
        }
        let request = Request { range, node: node.describe(), reads: false, writes: false };
        self.storage.access(&request, node, MoveMode::Blocking, |_, _| ()).map(drop)
    }
}
