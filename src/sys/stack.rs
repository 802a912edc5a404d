//! A larger stack for the length of one call.
//!
//! The call stays on its thread, which holds the current CUDA context and perhaps the loader's lock.

use std::cell::Cell;

const SPARE_STACK_BYTES: usize = 8 << 20;
/// A stack that is not its thread's own, such as a coroutine's, is taken to have this much left.
const USUAL_ROOM: usize = 64 << 10;

// The lowest address and the size of the thread's own stack. No destructor, so it also works at exit.
thread_local!(static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) });

/// Runs an ordinary driver call, or code of the library that has kilobytes of locals.
#[inline]
pub fn with_usual_room<R>(work: impl FnOnce() -> R) -> R {
    with_room(USUAL_ROOM, work)
}

/// Runs `work` with that much stack.
#[inline]
pub(super) fn with_room<R>(bytes: usize, work: impl FnOnce() -> R) -> R {
    if room() >= bytes { in_own_frame(work) } else { on_spare_stack(work) }
}

/// Keeps the locals of `work` out of the frame that asks for room.
#[inline(never)]
fn in_own_frame<R>(work: impl FnOnce() -> R) -> R {
    work()
}

fn room() -> usize {
    let (lowest, size) = STACK.get().unwrap_or_else(find_stack);
    let room = (&raw const size as usize).wrapping_sub(lowest);
    if room < size { room } else { USUAL_ROOM }
}

#[cold]
fn find_stack() -> (usize, usize) {
    let (mut lowest, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only once they have been filled in.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut lowest, &mut size);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    STACK.set(Some((lowest as usize, size)));
    (lowest as usize, size)
}

#[cold]
#[inline(never)]
fn on_spare_stack<R>(work: impl FnOnce() -> R) -> R {
    stacker::grow(SPARE_STACK_BYTES, work)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;
    use std::panic::{catch_unwind, resume_unwind};

    #[inline(never)]
    fn use_a_mebibyte() -> usize {
        black_box(&mut [1u8; 1 << 20]).iter().map(|byte| usize::from(*byte)).sum()
    }

    #[test]
    fn a_small_stack_gets_room_and_passes_on_results_and_panics() {
        let small = std::thread::Builder::new().stack_size(32 << 10).spawn(|| {
            assert!(room() < 1 << 20);
            assert_eq!(with_room(2 << 20, || with_room(2 << 20, use_a_mebibyte)), 1 << 20);
            let panic = catch_unwind(|| with_room(2 << 20, || resume_unwind(Box::new(7)))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&7));
            assert!(room() < 1 << 20);
        });
        small.unwrap().join().unwrap();
    }
}
