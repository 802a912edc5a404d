//! The 64 bits of a handle: kind (4), shard (4), generation (28) and slot index (28).

use crate::error::Error;
use std::fmt;

pub const INDEX_BITS: u32 = 28;
pub const LAST_GENERATION: u32 = (1 << 28) - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device = 1,
    Backend,
    Mem,
    Stream,
    Event,
    Tensor,
    Program,
    Kernel,
    /// Never leaves the library.
    Timeline,
}

pub fn kind_name(kind: u8) -> Option<&'static str> {
    let names = ["device", "backend", "memory", "stream", "event", "tensor", "program", "kernel"];
    names.get(usize::from(kind).wrapping_sub(1)).copied()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(kind: u8, shard: usize, generation: u32, index: u32) -> Self {
        Self(
            u64::from(kind) << 60
                | (shard as u64) << 56
                | u64::from(generation) << INDEX_BITS
                | u64::from(index),
        )
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        (self.0 >> 60) as u8
    }

    #[inline(always)]
    pub fn shard(self) -> usize {
        (self.0 >> 56) as usize & 15
    }

    #[inline(always)]
    pub fn generation(self) -> u32 {
        (self.0 >> INDEX_BITS) as u32 & LAST_GENERATION
    }

    #[inline(always)]
    pub fn index(self) -> u32 {
        self.0 as u32 & ((1 << INDEX_BITS) - 1)
    }

    /// What a vacant slot remembers of its last handle. No lookup matches it, having no kind.
    #[inline(always)]
    pub fn vacated(self) -> Self {
        Self(self.0 << 4 >> 4)
    }

    /// Says why this is no handle of kind `wanted`.
    #[cold]
    pub fn invalid(self, wanted: u8) -> Error {
        let name = kind_name(wanted).unwrap_or("internal");
        match kind_name(self.kind()) {
            _ if self == Self::NONE => error!(InvalidHandle, "the {name} handle is zero"),
            Some(other) if self.kind() != wanted => {
                error!(InvalidHandle, "handle {self} is of kind {other}, not {name}")
            }
            _ => error!(InvalidHandle, "{name} handle {self} was never issued"),
        }
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}
