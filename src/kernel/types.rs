//! Refusing an argument whose bytes the kernel would read as another type.

use super::Argument;
use crate::error::{Error, Result};
use crate::framework::{DeclaredType, Element, Parameter};
use crate::tensor::Dtype;

/// How a pointer travels to a kernel.
const ADDRESS: Dtype = Dtype::U64;

/// Whether a kernel that reads `element` gets the numbers that the program meant.
#[inline]
fn can_read(element: Element, dtype: Dtype) -> bool {
    let is_meant = match element {
        Element::Opaque => true,
        Element::Bool => dtype == Dtype::BOOL,
        Element::SignedShort => matches!(dtype, Dtype::I16 | Dtype::U16),
        Element::Int => matches!(dtype, Dtype::I32 | Dtype::U32),
        Element::Long => matches!(dtype, Dtype::I64 | Dtype::U64),
        Element::Float8E4M3 => dtype == Dtype::F8_E4M3,
        Element::Float8E5M2 => dtype == Dtype::F8_E5M2,
        // A language that lacks 16-bit floats keeps them in unsigned shorts, on either side of a launch.
        Element::Short => matches!(dtype, Dtype::I16 | Dtype::U16 | Dtype::F16 | Dtype::BF16),
        Element::Half => matches!(dtype, Dtype::F16 | Dtype::U16),
        Element::BFloat16 => matches!(dtype, Dtype::BF16 | Dtype::U16),
        // A complex number is two of its parts.
        Element::Float => matches!(dtype, Dtype::F32 | Dtype::C64),
        Element::Double => matches!(dtype, Dtype::F64 | Dtype::C128),
    };
    // Bytes may hold anything.
    is_meant || matches!(dtype, Dtype::U8 | Dtype::I8)
}

/// `stated` is the type that the caller gives the argument. What has no known type passes.
#[inline]
pub fn check(index: usize, arg: &Argument, stated: Option<Dtype>, parameter: &Parameter) -> Result {
    let Some(declared) = &parameter.declared else { return Ok(()) };
    let dtype = match arg {
        Argument::Local(_) => return Ok(()),
        Argument::Tensor(tensor, _) => stated.or(Some(tensor.dtype)),
        _ => stated,
    };
    // CUDA lets a number stand for a pointer, and memory for its address.
    let (element, passed) = match (matches!(arg, Argument::Value(_)), declared.is_pointer) {
        (true, true) => (Element::Long, dtype),
        (false, false) => (declared.element, Some(ADDRESS)),
        _ => (declared.element, dtype),
    };
    if passed.is_none_or(|passed| can_read(element, passed)) {
        return Ok(());
    }
    Err(misread(index, arg, dtype, declared))
}

#[cold]
fn misread(index: usize, arg: &Argument, dtype: Option<Dtype>, declared: &DeclaredType) -> Error {
    let kind = match arg {
        Argument::Tensor(..) => "a tensor",
        Argument::Value(_) => "a value",
        _ => "memory",
    };
    let of_type = dtype.map(|dtype| format!(" of type {}", name_of(dtype))).unwrap_or_default();
    error!(InvalidArgument, "argument {index} is {kind}{of_type}, but the parameter is {}", declared.name)
}

/// As NumPy and PyTorch spell it.
fn name_of(dtype: Dtype) -> String {
    let family = match dtype {
        Dtype::BOOL => return "bool".into(),
        Dtype::F8_E4M3 => return "float8_e4m3fn".into(),
        Dtype::F8_E5M2 => return "float8_e5m2".into(),
        Dtype::BF16 => "bfloat",
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => "int",
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => "uint",
        Dtype::C64 | Dtype::C128 => "complex",
        _ => "float",
    };
    format!("{family}{}", dtype.bits)
}
