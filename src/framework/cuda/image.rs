//! Compiled CUDA code. The driver takes no size with it, so a cut-off file must be caught here.

use crate::error::Result;

const ELF: &[u8] = b"\x7FELF";
const FATBIN: &[u8] = &0xBA55_ED50u32.to_le_bytes();

pub fn is_binary(code: &[u8]) -> bool {
    code.starts_with(ELF) || code.starts_with(FATBIN)
}

/// The size that the headers claim, or None if they are cut off themselves.
fn claimed_size(code: &[u8]) -> Option<u64> {
    let field = |at: usize, size: usize| {
        code.get(at..at + size)
            .map(|bytes| bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    };
    if code.starts_with(FATBIN) {
        return field(6, 2)?.checked_add(field(8, 8)?);
    }
    let table_end =
        |offset, entry_size| field(offset, 8)?.checked_add(field(entry_size, 2)? * field(entry_size + 2, 2)?);
    let (segments, sections) = (table_end(0x20, 0x36)?, table_end(0x28, 0x3A)?);
    Some(segments.max(sections))
}

/// A checked copy, aligned as the driver's parser expects.
pub fn aligned_copy(code: &[u8]) -> Result<Vec<u64>> {
    let is_whole = claimed_size(code).is_some_and(|size| size <= code.len() as u64);
    ensure!(is_whole, Build, "the cubin or fatbin is cut off after {} bytes", code.len());
    let mut words = crate::error::try_with_capacity(code.len().div_ceil(8))?;
    words.extend(code.chunks(8).map(|chunk| {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        u64::from_ne_bytes(word)
    }));
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_an_image_shorter_than_its_header_claims() {
        let fatbin = [FATBIN, &[1, 0, 16, 0], &24u64.to_le_bytes(), &[0; 24]].concat();
        let mut elf = [ELF, &[0; 188]].concat();
        (elf[0x28], elf[0x3A], elf[0x3C]) = (64, 64, 2);
        for image in [fatbin, elf] {
            assert!(aligned_copy(&image).is_ok());
            assert!((4..image.len()).all(|size| aligned_copy(&image[..size]).is_err()));
        }
    }
}
