//! What PTX text tells of its kernels, and the driver does not.

use crate::framework::{DeclaredType, Element};
use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Entry {
    /// One for each parameter.
    pub types: Vec<DeclaredType>,
    pub required_group: Option<[usize; 3]>,
}

/// By the kernel's symbol.
pub type Entries = BTreeMap<String, Entry>;

/// Judging the text is left to the driver.
pub fn entries(ptx: &str) -> Entries {
    let (mut entries, mut tokens) = (Entries::new(), tokens(ptx));
    while tokens.any(|token| token == ".entry") {
        let Some(name) = tokens.next() else { break };
        let mut header = Vec::new();
        for token in tokens.by_ref() {
            match token {
                "{" => {
                    entries.insert(name.into(), entry(&header));
                    break;
                }
                // This ends a declaration, unless it ends a pragma.
                ";" if header.last() != Some(&".pragma") => break,
                _ => header.push(token),
            }
        }
    }
    entries
}

/// `header` has the tokens between a kernel's name and its body.
fn entry(header: &[&str]) -> Entry {
    let types = header.split(|token| *token == ".param").skip(1).map(parameter_type).collect();
    let required_group = header.split(|token| *token == ".reqntid").nth(1).and_then(|rest| {
        let mut extents = rest.iter().map_while(|token| integer(token));
        Some([extents.next()?, extents.next().unwrap_or(1), extents.next().unwrap_or(1)])
    });
    Entry { types, required_group }
}

/// A pointer is a `.u64` like any other. Structs are arrays, and `.b32` and its like have no type.
fn parameter_type(declaration: &[&str]) -> DeclaredType {
    let typed = declaration.iter().find_map(|token| match *token {
        ".u16" | ".s16" => Some((*token, Element::Short)),
        ".u32" | ".s32" => Some((*token, Element::Int)),
        ".u64" | ".s64" => Some((*token, Element::Long)),
        ".f16" => Some((*token, Element::Half)),
        ".f32" => Some((*token, Element::Float)),
        ".f64" => Some((*token, Element::Double)),
        _ => None,
    });
    let (name, element) =
        typed.filter(|_| !declaration.contains(&"[")).unwrap_or(("untyped", Element::Opaque));
    DeclaredType { name: name.into(), element, is_pointer: false }
}

/// A positive literal, in any of PTX's bases.
fn integer(token: &str) -> Option<usize> {
    let token = token.trim_end_matches('U');
    let (digits, radix) = match token.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&token[2..], 16),
        [b'0', b'b' | b'B', ..] => (&token[2..], 2),
        [b'0', ..] => (token, 8),
        _ => (token, 10),
    };
    usize::from_str_radix(digits, radix).ok().filter(|value| *value > 0)
}

/// Words, directives and punctuation, without comments, strings and commas.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    const SKIPPED: [(&str, &str); 3] = [("//", "\n"), ("/*", "*/"), ("\"", "\"")];
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '%');
    std::iter::from_fn(move || {
        loop {
            rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == ',');
            let Some((start, end)) = SKIPPED.iter().find(|(start, _)| rest.starts_with(start)) else { break };
            rest = rest[start.len()..].split_once(end)?.1;
        }
        let first = rest.chars().next()?;
        let mut after = &rest[first.len_utf8()..];
        if first == '.' || is_in_word(first) {
            after = after.trim_start_matches(is_in_word);
        }
        let token = &rest[..rest.len() - after.len()];
        rest = after;
        Some(token)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Element::*;

    const PTX: &str = r#"
        .file 1 "/src/*/é.cu" // .entry commented(.param .f32 x) {
        .func helper(.param .f64 x) { ret; }
        .extern .entry declared(.param .f64 x);
        .visible .entry first(.param .u64 .ptr .global .align 4 p, /* .param .f64 old, */ .param.f32 a,
            .param .align 4 .u32 pair[2], .param .b32 bits, .param .s32 n)
        .pragma "nounroll"; .reqntid 0x10, 010 .minnctapersm 2
        { .param .f64 argument; ld.param.f32 %f, [a]; }
        .entry $second .maxntid 64 { ret; }"#;

    #[test]
    fn finds_types_and_groups_of_defined_kernels() {
        let entries = entries(PTX);
        assert_eq!(entries.keys().collect::<Vec<_>>(), ["$second", "first"]);
        let elements: Vec<_> = entries["first"].types.iter().map(|declared| declared.element).collect();
        assert_eq!(elements, [Long, Float, Opaque, Opaque, Int]);
        assert_eq!(entries["first"].required_group, Some([16, 8, 1]));
        assert!(entries["$second"].types.is_empty() && entries["$second"].required_group.is_none());
    }

    #[test]
    fn text_that_is_cut_off_gives_whole_entries_or_none() {
        for (end, _) in PTX.char_indices() {
            assert!(entries(&PTX[..end]).get("first").is_none_or(|first| first.types.len() == 5));
        }
    }
}
