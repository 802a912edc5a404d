//! C functions as kernels, spread over the cores.

use super::queue::NativeQueue;
use crate::error::{Error, Result};
use crate::framework::{Arg, Function, Grid, Limits, Queue, Signature, concrete};
use crate::sys::foreign::call_program;
use crate::workers;
use smallvec::SmallVec;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

pub type NativeFn = unsafe extern "C" fn(begin: *const usize, end: *const usize, args: *const *mut c_void);

/// Less work than this is over before helpers could shorten it.
const WORTH_SHARING_SECONDS: f32 = 10e-6;
/// More tiles than threads even out late helpers and uneven items.
const TILES_PER_THREAD: usize = 16;
/// A launch that is expected to be short is cut only enough to notice if it is not.
const TILES_WHEN_SHORT: usize = 4;

/// Values and scratch are aligned for any vector type.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "kernels read it through pointers")] [u8; 64]);

fn lines(bytes: usize) -> usize {
    bytes.div_ceil(size_of::<Line>())
}

struct NativeFunction {
    function: NativeFn,
    signature: Signature,
    /// The bits of an `f32`: the seconds that an item took in the last launch.
    item_cost: Arc<AtomicU32>,
}

pub fn from_function(function: NativeFn) -> Arc<dyn Function> {
    let limits = Limits {
        group_items: usize::MAX,
        group_extent: [usize::MAX; 3],
        groups: [usize::MAX; 3],
        local_bytes: 1 << 30,
        required_group: None,
    };
    let signature = Signature { parameters: None, local_is_parameter: true, chooses_group: true, limits };
    Arc::new(NativeFunction { function, signature, item_cost: Arc::new(f32::INFINITY.to_bits().into()) })
}

impl Function for NativeFunction {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    unsafe fn launch(&self, queue: &dyn Queue, grid: &Grid, args: &[Arg]) -> Result {
        let launch = Launch::new(self.function, grid, args)?;
        let queue = concrete::<NativeQueue>(queue);
        if queue.is_inline() {
            return launch.run(&self.item_cost);
        }
        let item_cost = self.item_cost.clone();
        queue.submit(move || launch.run(&item_cost))
    }
}

/// An argument whose bytes, if it has any of its own, each thread keeps in its frame.
#[derive(Clone, Copy)]
enum Bound {
    Memory(usize),
    /// The next this many bytes of `Launch::values`.
    Value(usize),
    Local(usize),
}

/// Made only by `launch`, whose caller vouches for the function and its memory.
struct Launch {
    function: NativeFn,
    grid: Grid,
    args: SmallVec<[Bound; 6]>,
    values: SmallVec<[u8; 32]>,
    frame_lines: usize,
}

fn no_memory<E>(_: E) -> Error {
    error!(OutOfMemory, "no host memory for the values and local memory")
}

impl Launch {
    #[inline]
    fn new(function: NativeFn, grid: &Grid, args: &[Arg]) -> Result<Self> {
        let mut launch =
            Self { function, grid: *grid, args: SmallVec::new(), values: SmallVec::new(), frame_lines: 0 };
        for arg in args {
            let (bound, size) = match *arg {
                Arg::Memory(address) => (Bound::Memory(address), 0),
                Arg::Local(size) => (Bound::Local(size), size),
                Arg::Value(bytes) => {
                    launch.values.try_reserve(bytes.len()).map_err(no_memory)?;
                    launch.values.extend_from_slice(bytes);
                    (Bound::Value(bytes.len()), bytes.len())
                }
            };
            launch.args.push(bound);
            launch.frame_lines += lines(size);
        }
        Ok(launch)
    }

    /// Runs the tiles that `claim` hands out.
    fn work(&self, tiling: &Tiling, mut claim: impl FnMut() -> Option<usize>) -> Result {
        let (mut frame, mut pointers) = (SmallVec::<[Line; 4]>::new(), SmallVec::<[*mut c_void; 8]>::new());
        frame.try_reserve_exact(self.frame_lines).map_err(no_memory)?;
        let (mut free, mut value) = (frame.as_mut_ptr(), self.values.as_ptr());
        for arg in &self.args {
            pointers.push(if let Bound::Memory(address) = *arg { address as _ } else { free.cast() });
            if let Bound::Value(size) = *arg {
                // SAFETY: `new` counted this argument into both the values and the frame.
                unsafe { free.cast::<u8>().copy_from_nonoverlapping(value, size) };
                value = value.wrapping_add(size);
            }
            if let Bound::Value(size) | Bound::Local(size) = *arg {
                free = free.wrapping_add(lines(size));
            }
        }
        call_program(|| {
            while let Some(tile) = claim() {
                let (begin, end) = tiling.bounds(tile);
                // SAFETY: whoever launched it vouches for the function, and the pointers outlive the call.
                unsafe { (self.function)(begin.as_ptr(), end.as_ptr(), pointers.as_ptr()) };
            }
        });
        Ok(())
    }

    /// Calls helpers at once if the last launch's cost says so, else after a first tile that is slow.
    fn run(&self, item_cost: &AtomicU32) -> Result {
        let items: f32 = self.grid.global.iter().map(|count| *count as f32).product();
        let expected = f32::from_bits(item_cost.load(Relaxed)) * items;
        let is_long = expected > WORTH_SHARING_SECONDS;
        let tiling = Tiling::new(
            &self.grid,
            if is_long { workers::cores() * TILES_PER_THREAD } else { TILES_WHEN_SHORT },
        );
        let tiles = tiling.cuts.iter().product();
        let (next, is_shared) = (AtomicUsize::new(0), AtomicBool::new(false));
        let claim = || Some(next.fetch_add(1, Relaxed)).filter(|tile| *tile < tiles);
        // A helper without room for its frame leaves its tiles to the others.
        workers::with_helpers(&|| drop(self.work(&tiling, claim)), |group| {
            let share_if_worth = |seconds: f32| {
                if seconds > WORTH_SHARING_SECONDS && !is_shared.swap(true, Relaxed) {
                    group.invite(tiles - 1);
                }
            };
            share_if_worth(expected);
            let (start, mut own_tiles) = (Instant::now(), 0);
            let projected = |own_tiles| start.elapsed().as_secs_f32() / own_tiles as f32 * tiles as f32;
            self.work(&tiling, || {
                if own_tiles == 1 {
                    share_if_worth(projected(1));
                }
                claim().inspect(|_| own_tiles += 1)
            })?;
            item_cost.store((projected(own_tiles) / items).to_bits(), Relaxed);
            Ok(())
        })
    }
}

/// Cuts a grid into boxes of whole groups, along its outer axes first so that rows stay long.
struct Tiling {
    groups: [usize; 3],
    group: [usize; 3],
    cuts: [usize; 3],
}

impl Tiling {
    fn new(grid: &Grid, mut wanted: usize) -> Self {
        let group = grid.local.unwrap_or([1; 3]);
        let groups = std::array::from_fn(|axis| grid.global[axis] / group[axis]);
        let mut cuts = [1; 3];
        for axis in (0..3).rev() {
            cuts[axis] = wanted.min(groups[axis]);
            wanted = wanted.div_ceil(cuts[axis]);
        }
        Self { groups, group, cuts }
    }

    fn bounds(&self, mut tile: usize) -> ([usize; 3], [usize; 3]) {
        let (mut begin, mut end) = ([0; 3], self.group);
        for axis in (0..3).filter(|axis| self.groups[*axis] > 1) {
            let (cuts, groups) = (self.cuts[axis], self.groups[axis]);
            let edge = |cut: usize| (groups / cuts * cut + cut.min(groups % cuts)) * self.group[axis];
            (begin[axis], end[axis]) = (edge(tile % cuts), edge(tile % cuts + 1));
            tile /= cuts;
        }
        (begin, end)
    }
}
