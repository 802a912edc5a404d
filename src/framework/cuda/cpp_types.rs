//! The C++ types of a kernel's parameters, read from mangled names.

use super::nvrtc::Compiler;
use super::ptx::Entries;
use crate::framework::{DeclaredType, Element};
use std::ffi::{CStr, CString};

/// An `extern "C"` kernel's symbol has no types, but that of this template, given the kernel's type, has.
/// The blank line ends a last line of the source that is continued.
const PROBE: &[u8] = b"\n\ntemplate <class> __global__ void coaster_probe() {}\n";

/// Replaces the types that PTX gave with those of the source. The source must be parsed a second time,
/// since NVRTC takes name expressions only before it has told which kernels there are.
///
/// The types of PTX stay if NVRTC cannot tell: when it is too old to skip code generation, or when an
/// `extern "C"` kernel is in a namespace.
pub fn ask_compiler(compiler: &Compiler, source: &CStr, entries: &mut Entries) {
    let (mut expressions, mut unmangled) = (Vec::new(), Vec::new());
    for (name, entry) in entries {
        if !entry.types.is_empty() && of_mangled_kernel(name).is_none() {
            expressions.push(CString::new(format!("coaster_probe<decltype({name})>")).unwrap_or_default());
            unmangled.push(entry);
        }
    }
    if unmangled.is_empty() {
        return;
    }
    let source = CString::new([source.to_bytes(), PROBE].concat()).unwrap_or_default();
    let Ok(symbols) = compiler.mangled_names(&source, &expressions) else { return };
    for (entry, symbol) in unmangled.into_iter().zip(symbols) {
        if let Some(types) = of_probe(&symbol) {
            entry.types = types;
        }
    }
}

/// None unless `symbol` is a mangled function's.
pub fn of_mangled_kernel(symbol: &str) -> Option<Vec<DeclaredType>> {
    parameter_types(&demangle(symbol)?)
}

fn of_probe(symbol: &str) -> Option<Vec<DeclaredType>> {
    parameter_types(demangle(symbol)?.strip_suffix(">()")?)
}

fn demangle(symbol: &str) -> Option<String> {
    // Without the prefix, a plain name would be taken for a mangled type.
    if !symbol.starts_with("_Z") {
        return None;
    }
    cpp_demangle::Symbol::new(symbol).ok()?.demangle().ok()
}

/// Splits the parameter list that `function` ends with.
fn parameter_types(function: &str) -> Option<Vec<DeclaredType>> {
    let list = function.strip_suffix(')')?;
    let (mut types, mut depth, mut end) = (Vec::new(), 0usize, list.len());
    for (at, letter) in list.char_indices().rev() {
        match letter {
            '(' | ',' if depth == 0 => {
                if at + 1 < end {
                    types.insert(0, declared_type(list[at + 1..end].trim()));
                }
                if letter == '(' {
                    return Some(types);
                }
                end = at;
            }
            ')' | '>' => depth += 1,
            '(' | '<' => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

fn declared_type(name: &str) -> DeclaredType {
    let pointee = unqualified(name).strip_suffix('*').map(unqualified);
    DeclaredType {
        name: name.into(),
        element: element(pointee.unwrap_or(name)),
        is_pointer: pointee.is_some(),
    }
}

fn unqualified(name: &str) -> &str {
    match name.rsplit_once(' ') {
        Some((rest, "const" | "volatile" | "restrict")) => unqualified(rest),
        _ => name,
    }
}

fn element(name: &str) -> Element {
    // Vectors have one to four lanes, and the widest may name their alignment.
    let vector = name.trim_end_matches("_16a").trim_end_matches("_32a");
    match vector.strip_suffix(['1', '2', '3', '4']).unwrap_or(name) {
        "bool" => Element::Bool,
        "short" => Element::SignedShort,
        "unsigned short" | "ushort" => Element::Short,
        "int" | "unsigned int" | "uint" => Element::Int,
        "long" | "unsigned long" | "ulong" => Element::Long,
        "long long" | "unsigned long long" | "longlong" | "ulonglong" => Element::Long,
        "__half" => Element::Half,
        "__nv_bfloat16" => Element::BFloat16,
        "float" => Element::Float,
        "double" => Element::Double,
        _ => match name {
            "__nv_fp8_e4m3" | "__nv_fp8x2_e4m3" | "__nv_fp8x4_e4m3" => Element::Float8E4M3,
            "__nv_fp8_e5m2" | "__nv_fp8x2_e5m2" | "__nv_fp8x4_e5m2" => Element::Float8E5M2,
            _ if name.ends_with('*') => Element::Long,
            _ => Element::Opaque,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Element::*;

    fn summary(types: Option<Vec<DeclaredType>>) -> Vec<(Element, bool)> {
        types.unwrap().iter().map(|declared| (declared.element, declared.is_pointer)).collect()
    }

    #[test]
    fn reads_a_kernels_own_symbol() {
        // template <class T> void k(T *, const T *, Pair<int, T>, T **, unsigned), for double
        let types = of_mangled_kernel("_Z1kIdEvPT_PKS0_4PairIiS0_EPS1_j");
        assert_eq!(types.as_ref().unwrap()[1].name, "double const*");
        assert_eq!(
            summary(types),
            [(Double, true), (Double, true), (Opaque, false), (Long, true), (Int, false)]
        );
        assert_eq!(summary(of_mangled_kernel("_Z1kv")), []);
        assert!(["f", "k", "_Z", "_Z1k", "_Z9k"].iter().all(|name| of_mangled_kernel(name).is_none()));
    }

    #[test]
    fn reads_the_probes_symbol() {
        // void (float4 *, void (*)(int, float), const volatile __half2 *, bool)
        let types = of_probe("_Z13coaster_probeIFvP6float4PFvifEPVK7__half2bEEvv");
        assert_eq!(summary(types), [(Float, true), (Opaque, false), (Half, true), (Bool, false)]);
    }

    #[test]
    fn tells_built_in_vectors_from_a_programs_own_types() {
        let names = [
            "double4_32a",
            "__nv_bfloat162",
            "__nv_fp8_e4m3",
            "__nv_fp8x2_e5m2",
            "float16",
            "int8",
            "my::float2",
        ];
        assert_eq!(names.map(element), [Double, BFloat16, Float8E4M3, Float8E5M2, Opaque, Opaque, Opaque]);
    }
}
