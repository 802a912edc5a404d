//! Kernels for copies that the copy engines do slowly: narrow rows, and many small pieces.
//! They are PTX text, which the driver compiles when a context is opened.

use super::context::Handle;
use super::program::{Module, Shape};
use crate::error::Result;
use crate::framework::{Layout, Piece, TABLE_BYTES_PER_PIECE, WIDEST_WORD};
use cuda_driver_sys::CUstream;
use std::ffi::CString;

const THREADS: usize = 256;
/// Enough to fill any device; each thread loops over what is left.
const BLOCKS: usize = 32768;

/// For words of 1, 2, 4, 8 and 16 bytes: the type of the access, and its registers.
const WORDS: [(&str, &str); 5] =
    [("u8", "w0"), ("u16", "w0"), ("b32", "w0"), ("v2.b32", "{w0, w1}"), ("v4.b32", "{w0, w1, w2, w3}")];

fn source() -> String {
    let boxes = WORDS.iter().enumerate().map(|(shift, (kind, word))| {
        let template = include_str!("copy_box.ptx");
        template.replace("$BYTES", &(1 << shift).to_string()).replace("$TYPE", kind).replace("$WORD", word)
    });
    format!(
        ".version 6.0\n.target sm_50\n.address_size 64\n{}{}\0",
        boxes.collect::<String>(),
        include_str!("copy_list.ptx")
    )
}

pub struct CopyKernels {
    module: Module,
    boxes: Vec<usize>,
    list: usize,
}

impl CopyKernels {
    pub fn load(handle: Handle) -> Result<Self> {
        // SAFETY: the text is terminated.
        let module = unsafe { Module::load(handle, source().as_ptr()) }?;
        let name = |shift| CString::new(format!("coaster_copy_rect_{}", 1 << shift)).unwrap_or_default();
        let boxes = (0..WORDS.len()).map(|shift| module.entry(&name(shift))).collect::<Result<_>>()?;
        Ok(Self { boxes, list: module.entry(c"coaster_copy_list")?, module })
    }

    /// # Safety
    /// Both boxes are valid at device addresses until the copy has run. The context is current.
    pub unsafe fn copy_box(&self, stream: CUstream, dst: &Layout, src: &Layout) -> Result {
        let [width, rows, slices] = dst.extent;
        let (to, from) = (dst.place.address(), src.place.address());
        let all_bits = [to, from, width]
            .iter()
            .chain(&dst.pitch)
            .chain(&src.pitch)
            .fold(WIDEST_WORD, |all, bits| all | bits);
        let shift = all_bits.trailing_zeros() as usize;
        let words = width >> shift;

        let across = words.next_power_of_two().min(THREADS);
        let x = words.div_ceil(across).min(BLOCKS);
        let y = rows.div_ceil(THREADS / across).min(BLOCKS / x);
        let z = slices.min(BLOCKS / (x * y));
        let shape = Shape { blocks: [x, y, z], threads: [across, THREADS / across, 1], shared_bytes: 0 };
        let values = [to, from, words, rows, slices, dst.pitch[0], dst.pitch[1], src.pitch[0], src.pitch[1]];
        // SAFETY: these are the kernel's nine parameters, and it stays within the boxes.
        unsafe {
            self.module.launch(
                self.boxes[shift],
                stream,
                &shape,
                &values.each_ref().map(|v| (&raw const *v).cast()),
            )
        }
    }

    /// # Safety
    /// As for `Queue::copy_list`. The context is current.
    pub unsafe fn copy_list(
        &self,
        stream: CUstream,
        pieces: &mut dyn Iterator<Item = Piece>,
        table: usize,
    ) -> Result {
        const _: () = assert!(size_of::<[usize; 3]>() == TABLE_BYTES_PER_PIECE);
        let (mut count, mut largest) = (0, 0);
        for piece in pieces {
            // SAFETY: the caller gave the table room for every piece.
            unsafe {
                (table as *mut [usize; 3]).add(count).write([
                    piece.dst.address(),
                    piece.src.address(),
                    piece.size,
                ])
            };
            (count, largest) = (count + 1, piece.size.max(largest));
        }
        let sharers = largest.div_ceil(THREADS * 64).min(2048 / count).max(1);
        let shape = Shape { blocks: [count, sharers, 1], threads: [THREADS, 1, 1], shared_bytes: 0 };
        let table = self.module.handle.mapped(table)?;
        // SAFETY: this is the kernel's one parameter, and the caller vouches for the pieces.
        unsafe { self.module.launch(self.list, stream, &shape, &[(&raw const table).cast()]) }
    }
}
