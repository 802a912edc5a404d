#![allow(unsafe_code)]

use super::*;
use crate::framework::native::Native;
use crate::framework::{Buffer, Device, Framework, Language, Owner, Pace, Program, Queue};
use crate::stream::{Points, Stream};
use proptest::prelude::*;
use std::sync::mpsc;

const MIB: usize = 1 << 20;

/// Native memory from a driver that, like CUDA's, releases nothing until it is told to finish.
#[derive(Default)]
struct LateDriver {
    /// The size of each buffer that was made, for as long as it exists.
    buffers: Mutex<Vec<std::sync::Weak<usize>>>,
    most_held: AtomicUsize,
    put_off: Mutex<Vec<Owner>>,
    /// In place of the CPU.
    device: Option<&'static Device>,
}

impl LateDriver {
    fn held(&self) -> usize {
        self.buffers.lock().iter().filter_map(|size| size.upgrade()).map(|size| *size).sum()
    }
}

impl Context for LateDriver {
    fn device(&self) -> &'static Device {
        self.device.unwrap_or(native::device())
    }

    fn raw(&self) -> usize {
        0
    }

    fn allocate(&self, space: Space, size: usize) -> Result<Buffer> {
        let (buffer, counted) = (Native.allocate(space, size)?, Arc::new(size));
        self.buffers.lock().push(Arc::downgrade(&counted));
        self.most_held.fetch_max(self.held(), Relaxed);
        Ok(Buffer { place: buffer.place, _owner: Box::new((buffer, counted)) })
    }

    fn release_later(&self, owner: Owner, _size: usize) {
        self.put_off.lock().push(owner);
    }

    fn finish_releases(&self) {
        let owners = std::mem::take(&mut *self.put_off.lock());
        drop(owners);
    }

    fn reaches(&self, _: usize, _: usize) -> bool {
        unreachable!("a heap copies nothing")
    }

    fn new_queue(&self, _: Pace) -> Result<Box<dyn Queue>> {
        unreachable!("a heap runs nothing")
    }

    unsafe fn expose(&self, _: Place, _: usize, _: bool) -> Result<(usize, Option<Owner>)> {
        unreachable!("a heap runs nothing")
    }

    fn build(&self, _: Language, _: &[u8], _: &str) -> Result<Arc<dyn Program>> {
        unreachable!("a heap runs nothing")
    }
}

fn new_heap(limit: Option<usize>) -> (Heap, Arc<LateDriver>) {
    let driver = Arc::<LateDriver>::default();
    (Heap::new(driver.clone(), Space::Device, Policy::Growing { limit }), driver)
}

fn allocate(heap: &Heap, size: usize) -> Location {
    heap.allocate(size, false, WaitMode::Wait).unwrap().location
}

/// A stream that passes for a GPU's, and whose work is over when the sender is dropped.
fn stalled_stream() -> (Stream, mpsc::Sender<()>) {
    let (name, platform_name) = Default::default();
    let gpu =
        Box::leak(Box::new(Device { framework: Framework::Cuda, name, platform_name, ..*native::device() }));
    let context = Arc::new(LateDriver { device: Some(gpu), ..LateDriver::default() });
    let queue = Native.new_queue(Pace::Background).unwrap();
    let stream = Stream::new(context, queue, Arc::default(), Arc::default()).unwrap();
    let (sender, receiver) = mpsc::channel();
    let stall = move || {
        let _ = receiver.recv();
        Ok(())
    };
    stream.timeline().queue().run(Box::new(stall)).unwrap();
    (stream, sender)
}

fn behind(stream: &Stream) -> Points {
    let mut points = Points::default();
    points.add(stream.timeline().now());
    points
}

#[test]
fn only_a_trim_that_waits_finishes_releases() {
    let (heap, driver) = new_heap(None);
    heap.free(allocate(&heap, 8 * MIB), 8 * MIB, Points::default());
    heap.trim(WaitMode::Poll);
    assert_eq!((heap.reserved.load(Relaxed), driver.held()), (0, 8 * MIB));
    heap.trim(WaitMode::Wait);
    assert_eq!(driver.held(), 0);
}

#[test]
fn heaps_share_a_containers_memory() {
    let budget = &*Box::leak(Box::new(Budget::new(64 * MIB)));
    let [first, second] = [(); 2].map(|()| {
        let mut heap = Heap::new(Arc::new(Native), Space::Device, Policy::Growing { limit: None });
        heap.budget = Some(budget);
        heap
    });
    let held = allocate(&first, 40 * MIB);
    let refusal = second.allocate(40 * MIB, true, WaitMode::Wait).err().unwrap();
    assert!(refusal.to_string().contains("41943040 of the container's 67108864 bytes"), "{refusal}");
    first.free(held, 40 * MIB, Points::default());
    second.free(allocate(&second, 40 * MIB), 40 * MIB, Points::default());
    assert_eq!(budget.room(), 64 * MIB);
}

#[test]
fn a_discarded_buffer_is_not_kept() {
    let (heap, driver) = new_heap(None);
    heap.discard(allocate(&heap, 8 * MIB), 8 * MIB, Points::default());
    driver.finish_releases();
    assert_eq!((heap.reserved.load(Relaxed), driver.held()), (0, 0));
}

#[test]
fn quarantined_memory_is_reused_only_after_its_work() {
    let ((heap, _driver), (stream, stall)) = (new_heap(None), stalled_stream());
    let first = allocate(&heap, 8 * MIB);
    heap.quarantine(first, 8 * MIB, behind(&stream));
    assert_ne!({ allocate(&heap, 8 * MIB).address }, { first.address });
    drop(stall);
    stream.synchronize().unwrap();
    assert_eq!({ allocate(&heap, 8 * MIB).address }, { first.address });
}

#[test]
fn many_tiny_blocks_fill_the_quarantine() {
    let ((heap, _driver), (stream, stall)) = (new_heap(None), stalled_stream());
    for _ in 0..4096 {
        heap.quarantine(allocate(&heap, 1), 1, behind(&stream));
    }
    assert!(!heap.wait_for_excess_deferral());
    heap.quarantine(allocate(&heap, 1), 1, behind(&stream));
    drop(stall);
    assert!(heap.wait_for_excess_deferral());
    assert!(!heap.wait_for_excess_deferral());
}

#[test]
fn dropping_a_heap_leaves_the_wait_to_the_context() {
    let ((heap, driver), (stream, stall)) = (new_heap(None), stalled_stream());
    heap.free(allocate(&heap, 8 * MIB), 8 * MIB, behind(&stream));
    drop(heap);
    assert_eq!(driver.held(), 8 * MIB);
    drop(stall);
    driver.finish_releases();
    assert_eq!(driver.held(), 0);
}

/// The last round in which the heap called the driver. A step allocates a size, or frees a live block.
fn last_round_with_a_call(steps: &[(bool, u32, usize)], smallest: u32) -> usize {
    let (heap, driver) = new_heap(None);
    let mut has_calls = |_: &usize| {
        let (before, mut live) = (heap.driver_allocations.load(Relaxed), Vec::new());
        for &(allocates, magnitude, random) in steps {
            let size = (1 << (smallest + magnitude)) + random % (1 << (smallest + magnitude));
            if allocates || live.is_empty() {
                live.push((allocate(&heap, size), size));
            } else {
                let (location, size) = live.swap_remove(random % live.len());
                heap.free(location, size, Points::default());
            }
        }
        live.into_iter().for_each(|(location, size)| heap.free(location, size, Points::default()));
        let has_released = !driver.put_off.lock().is_empty();
        driver.finish_releases();
        has_released || heap.driver_allocations.load(Relaxed) > before
    };
    (1..10).filter(&mut has_calls).last().unwrap_or(0)
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn a_loop_soon_makes_no_driver_call(
        steps in prop::collection::vec((prop::bool::weighted(0.6), 0..7u32, any::<usize>()), 1..100),
        smallest in 10..25u32,
    ) {
        // Slabs come and go between the large blocks, and so may need a few rounds more to settle.
        let most_rounds = if 1 << smallest > 4 * MIB { 3 } else { 6 };
        prop_assert!(last_round_with_a_call(&steps, smallest) <= most_rounds);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn blocks_are_apart_and_the_driver_never_holds_more_than_the_limit(
        steps in prop::collection::vec((0..8usize, 0..25u32, any::<usize>()), 1..60),
    ) {
        const LIMIT: usize = 64 * MIB;
        let (heap, driver) = new_heap(Some(LIMIT));
        let mut live: Vec<(Location, usize)> = Vec::new();
        for (action, magnitude, random) in steps {
            match action {
                0 => heap.trim(WaitMode::Poll),
                1..4 if !live.is_empty() => {
                    let (location, size) = live.swap_remove(random % live.len());
                    let free = if action == 1 { Heap::quarantine } else { Heap::free };
                    free(&heap, location, size, Points::default());
                }
                _ => {
                    let size = (1 << magnitude) + random % (1 << magnitude);
                    let Ok(Suballocation { location, .. }) = heap.allocate(size, random % 2 == 0, WaitMode::Wait) else {
                        prop_assert!(heap.reserved.load(Relaxed) + size > LIMIT);
                        continue;
                    };
                    let overlaps = |(other, other_size): &(Location, usize)| {
                        heap.place(location).overlaps(size, heap.place(*other), *other_size)
                    };
                    prop_assert!(!live.iter().any(overlaps));
                    live.push((location, size));
                }
            }
        }
        live.into_iter().for_each(|(location, size)| heap.free(location, size, Points::default()));
        heap.trim(WaitMode::Wait);
        prop_assert_eq!(driver.held(), 0);
        prop_assert!(driver.most_held.load(Relaxed) <= LIMIT);
    }
}
