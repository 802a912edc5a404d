//! C functions as kernels, spread over the cores.

use super::queue::NativeQueue;
use crate::error::{Error, Result};
use crate::framework::{Arg, Function, Grid, Limits, Queue, Signature, concrete};
use crate::sys::foreign::call_program;
use crate::workers::{self, HelperGroup};
use smallvec::SmallVec;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

pub type NativeFn = unsafe extern "C" fn(begin: *const usize, end: *const usize, args: *const *mut c_void);

/// Less work than this is over before helpers could shorten it.
const WORTH_SHARING_SECONDS: f32 = 10e-6;
/// More tiles than threads even out late helpers and uneven items.
const TILES_PER_THREAD: usize = 16;
/// A shorter measurement says more about the clock and the call than about the kernel.
const WORTH_TIMING_SECONDS: f32 = 1e-6;
/// Alone, the caller runs one tile, and then this many times more in each call. So it soon notices a
/// launch that is long, and a short one takes few calls.
const GROWTH: usize = 8;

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
    args: SmallVec<Bound, 6>,
    values: SmallVec<u8, 32>,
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
                    launch.values.extend(bytes);
                    (Bound::Value(bytes.len()), bytes.len())
                }
            };
            launch.args.push(bound);
            launch.frame_lines += lines(size);
        }
        Ok(launch)
    }

    /// Runs the boxes that `claim` hands out.
    fn work(&self, mut claim: impl FnMut() -> Option<Tiles>) -> Result {
        let (mut frame, mut pointers) = (SmallVec::<Line, 4>::new(), SmallVec::<*mut c_void, 8>::new());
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
            while let Some(Tiles { begin, end, .. }) = claim() {
                // SAFETY: whoever launched it vouches for the function, and the pointers outlive the call.
                unsafe { (self.function)(begin.as_ptr(), end.as_ptr(), pointers.as_ptr()) };
            }
        });
        Ok(())
    }

    /// Calls helpers at once if the last launch's cost says so, else as soon as this one proves long.
    fn run(&self, item_cost: &AtomicU32) -> Result {
        let items: f32 = self.grid.global.iter().map(|count| *count as f32).product();
        let tiling = Tiling::new(&self.grid, workers::cores() * TILES_PER_THREAD);
        let (tiles, next) = (tiling.cuts.iter().product(), AtomicUsize::new(0));
        let claim = || Some(next.fetch_add(1, Relaxed)).filter(|tile| *tile < tiles);
        let claim_one = || claim().map(|tile| tiling.take(tile, 1));
        let help = || {
            // A helper without room for its frame leaves its tiles to the others.
            let _ = self.work(claim_one);
            false
        };
        let lead = |group: &HelperGroup| {
            let mut is_shared = f32::from_bits(item_cost.load(Relaxed)) * items > WORTH_SHARING_SECONDS;
            if is_shared {
                group.invite(tiles - 1);
            }
            let (start, mut own_tiles) = (Instant::now(), 0);
            let projected = |seconds: f32, own_tiles: usize| seconds / own_tiles as f32 * tiles as f32;
            self.work(|| {
                if !is_shared && (1..tiles).contains(&own_tiles) {
                    let seconds = start.elapsed().as_secs_f32();
                    if seconds > WORTH_TIMING_SECONDS && projected(seconds, own_tiles) > WORTH_SHARING_SECONDS
                    {
                        is_shared = true;
                        next.store(own_tiles, Relaxed);
                        group.invite(tiles - own_tiles - 1);
                    }
                }
                let alone =
                    || (own_tiles < tiles).then(|| tiling.take(own_tiles, (own_tiles * GROWTH).max(1)));
                let taken = if is_shared { claim_one() } else { alone() }?;
                own_tiles += taken.count;
                Some(taken)
            })?;
            item_cost.store((projected(start.elapsed().as_secs_f32(), own_tiles) / items).to_bits(), Relaxed);
            Ok(())
        };
        workers::with_helpers(&help, lead).0
    }
}

/// Consecutive tiles that form a box of items.
struct Tiles {
    count: usize,
    begin: [usize; 3],
    end: [usize; 3],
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

    /// The largest box of at most `most` tiles that starts with `first`.
    fn take(&self, mut first: usize, mut most: usize) -> Tiles {
        let mut tiles = Tiles { count: 1, begin: [0; 3], end: self.group };
        for axis in (0..3).filter(|axis| self.groups[*axis] > 1) {
            let (cuts, groups) = (self.cuts[axis], self.groups[axis]);
            let edge = |cut: usize| (groups / cuts * cut + cut.min(groups % cuts)) * self.group[axis];
            let (start, length) = (first % cuts, most.min(cuts - first % cuts));
            (tiles.begin[axis], tiles.end[axis]) = (edge(start), edge(start + length));
            tiles.count *= length;
            // Only whole rows can be joined along the next axis.
            most = if length == cuts { most / cuts } else { 1 };
            first /= cuts;
        }
        tiles
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn boxes_of_any_length_cover_each_item_once(
            global in [1..12usize, 1..12, 1..12],
            wanted in 1..300usize,
            lengths in prop::collection::vec(1..80usize, 1..5),
        ) {
            let tiling = Tiling::new(&Grid { global, local: None, rank: 3 }, wanted);
            let (mut visits, mut next) = (vec![0; global.iter().product()], 0);
            for most in lengths.into_iter().cycle() {
                if next == tiling.cuts.iter().product::<usize>() {
                    break;
                }
                let Tiles { count, begin, end } = tiling.take(next, most);
                prop_assert!((1..=most).contains(&count));
                for (item, visits) in visits.iter_mut().enumerate() {
                    let at = [item % global[0], item / global[0] % global[1], item / global[0] / global[1]];
                    *visits += usize::from((0..3).all(|axis| (begin[axis]..end[axis]).contains(&at[axis])));
                }
                next += count;
            }
            prop_assert!(visits.iter().all(|visits| *visits == 1));
        }
    }
}
