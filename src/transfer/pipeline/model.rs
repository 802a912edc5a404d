//! The ring and its scheduler under every schedule that shuttle tries, with a device that copies as
//! late as its fences allow, or as early as it can.

use super::*;
use crate::framework::native::bytes::Stores;
use crate::framework::{Layout, Place};
use crate::sync::explore;
use shuttle::sync::Mutex;
use shuttle::thread::{scope, yield_now};

/// Granules of one byte, which go around the ring more than twice.
const GRANULES: usize = 10;
const SLOTS: usize = 4;

/// Staging is a table of the granule that each slot holds.
#[derive(Default)]
struct Memory {
    slots: [Option<usize>; SLOTS],
    delivered: Vec<usize>,
    queue: Vec<(Direction, Range<usize>, usize)>,
    pieces_run: usize,
}

impl Memory {
    fn copy(&mut self, fills_slots: bool, granules: Range<usize>, first_slot: usize) {
        for (granule, slot) in granules.zip(first_slot..) {
            let held = std::mem::replace(&mut self.slots[slot], fills_slots.then_some(granule));
            assert_eq!(held, (!fills_slots).then_some(granule), "slot {slot} was used out of turn");
            self.delivered.extend(held);
        }
    }

    fn run_queue(&mut self, pieces: usize) {
        while self.pieces_run < pieces {
            let (direction, granules, slot) = self.queue[self.pieces_run].clone();
            self.copy(direction == Direction::Out, granules, slot);
            self.pieces_run += 1;
        }
    }
}

struct Machine {
    memory: Arc<Mutex<Memory>>,
    is_eager: bool,
    failing_granule: Option<usize>,
}

impl HostSide for Machine {
    fn exchange(&self, direction: Direction, packed: Range<usize>, staging: Span, _: Stores) -> Result {
        ensure!(self.failing_granule != Some(packed.start), Io, "a planted failure");
        self.memory.lock().unwrap().copy(direction == Direction::In, packed, staging.place.address());
        Ok(())
    }
}

impl DeviceSide for Machine {
    fn enqueue(&self, direction: Direction, packed: Range<usize>, staging: Span) -> Result {
        let mut memory = self.memory.lock().unwrap();
        memory.queue.push((direction, packed, staging.place.address()));
        let pieces = if self.is_eager { memory.queue.len() } else { 0 };
        memory.run_queue(pieces);
        Ok(())
    }
}

/// Passes when this many pieces have run.
struct PieceFence(Arc<Mutex<Memory>>, usize);

impl Fence for PieceFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.0.lock().unwrap().pieces_run >= self.1)
    }

    fn wait(&self) -> Result {
        self.0.lock().unwrap().run_queue(self.1);
        Ok(())
    }

    fn seconds_since(&self, _: &dyn Fence) -> Result<f64> {
        unreachable!("nothing is timed")
    }
}

/// The granules that arrived, in order.
fn transfer(direction: Direction, failing_granule: Option<usize>) -> Result<Vec<usize>> {
    let is_eager = shuttle::rand::Rng::r#gen(&mut shuttle::rand::thread_rng());
    let machine = Machine { memory: Arc::default(), is_eager, failing_granule };
    // SAFETY: both sides take the addresses as slot numbers, and touch no memory there.
    let slots = unsafe { Span::new(Layout::linear(Place::Host(0), SLOTS)) };
    let ring = Ring::new(&machine, direction, GRANULES, 1, slots);
    let record_fence = || -> Result<Arc<dyn Fence>> {
        let pieces = machine.memory.lock().unwrap().queue.len();
        Ok(Arc::new(PieceFence(machine.memory.clone(), pieces)))
    };
    scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !ring.is_over() {
                    ring.copy_one();
                    yield_now();
                }
            });
        }
        // The transfer is too small for the scheduler to invite real threads.
        workers::with_helpers(&|| false, |group| {
            Scheduler::new(&ring, &machine, &record_fence, 1, group).run()
        })
        .0
    })?;
    if direction == Direction::In {
        record_fence()?.wait()?;
    }
    let mut delivered = machine.memory.lock().unwrap().delivered.clone();
    delivered.sort();
    Ok(delivered)
}

#[test]
fn each_granule_passes_through_its_slot_once() {
    for direction in [Direction::In, Direction::Out] {
        explore(move || assert_eq!(transfer(direction, None).unwrap(), Vec::from_iter(0..GRANULES)));
    }
}

#[test]
fn a_failure_on_any_thread_ends_the_transfer() {
    for direction in [Direction::In, Direction::Out] {
        explore(move || {
            assert_eq!(transfer(direction, Some(5)).unwrap_err().to_string(), "a planted failure")
        });
    }
}
