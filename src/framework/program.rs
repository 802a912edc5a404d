//! What Coaster needs from a driver to run kernels.

use super::Queue;
use crate::error::Result;
use std::ffi::CStr;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    OpenClC,
    CudaC,
    CudaBinary,
}

/// Items along each axis, all at least 1.
#[derive(Clone, Copy)]
pub struct Grid {
    pub global: [usize; 3],
    /// None where the driver chooses.
    pub local: Option<[usize; 3]>,
    pub rank: usize,
}

#[derive(Clone, Copy)]
pub enum Arg<'a> {
    /// From `Context::expose`, or 0 for empty memory.
    Memory(usize),
    Value(&'a [u8]),
    Local(usize),
}

/// What the driver or the compiler tells of one parameter.
pub struct Parameter {
    pub kind: ParameterKind,
    pub declared: Option<DeclaredType>,
}

#[derive(Clone, Copy)]
pub enum ParameterKind {
    Memory,
    Local,
    /// A value, with its size if that is known.
    Value(Option<usize>),
    /// A value of this size, or memory if that is the size of a pointer.
    Sized(usize),
    /// A kind that Coaster cannot pass.
    Other(&'static str),
}

/// A parameter's type in the kernel's code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredType {
    /// As the kernel's language spells it.
    pub name: String,
    /// Of the value, or of what it points at. For a vector, that of one lane.
    pub element: Element,
    pub is_pointer: bool,
}

/// How a kernel reads bytes. Integers have either sign, unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// `void`, `char`, a struct, or a name that says nothing.
    Opaque,
    Bool,
    SignedShort,
    /// Apart from `SignedShort`, since programs also keep 16-bit floats in it.
    Short,
    Int,
    Long,
    Float8E4M3,
    Float8E5M2,
    Half,
    BFloat16,
    Float,
    Double,
}

pub struct Limits {
    pub group_items: usize,
    pub group_extent: [usize; 3],
    pub groups: [usize; 3],
    pub local_bytes: usize,
    /// The only group that the kernel was compiled for.
    pub required_group: Option<[usize; 3]>,
}

pub struct Signature {
    /// None if the driver does not tell.
    pub parameters: Option<Vec<Parameter>>,
    /// False where local memory is a property of the launch and takes no parameter.
    pub local_is_parameter: bool,
    /// Whether `Grid::local` may be left out.
    pub chooses_group: bool,
    pub limits: Limits,
}

pub trait Program: Send + Sync {
    fn function(self: Arc<Self>, name: &CStr) -> Result<Arc<dyn Function>>;
}

pub trait Function: Send + Sync {
    fn signature(&self) -> &Signature;

    /// # Safety
    /// `queue` is of the function's context, grid and arguments fit the signature, and the memory and
    /// the function stay valid until it has run.
    unsafe fn launch(&self, queue: &dyn Queue, grid: &Grid, args: &[Arg]) -> Result;
}

/// Source text without the byte-order mark and terminators that editors and `sizeof` add.
pub(super) fn clean_source(code: &[u8]) -> Result<std::ffi::CString> {
    let is_utf16 = code.starts_with(b"\xFF\xFE") || code.starts_with(b"\xFE\xFF");
    ensure!(!is_utf16, InvalidArgument, "the source starts with a UTF-16 byte-order mark; save it as UTF-8");
    let code = code.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(code);
    let end = code.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    let mut text = crate::error::try_with_capacity(end + 1)?;
    text.extend_from_slice(&code[..end]);
    std::ffi::CString::new(text)
        .map_err(|nul| error!(InvalidArgument, "the source has a zero byte at offset {}", nul.nul_position()))
}
