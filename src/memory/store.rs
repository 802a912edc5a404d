//! The driver's buffers that a heap holds, and the freed memory that is not in an arena.

use super::heap::Location;
use crate::framework::{Buffer, Owner};
use crate::registry::Handle;
use crate::stream::{Point, Points};
use once_cell::sync::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// A slab, or a buffer that is handed out whole.
pub struct Chunk {
    /// The outcome of pinning it in place, once tried. Dropped before the buffer.
    pub pin: OnceCell<Option<Owner>>,
    pub size: usize,
    pub _buffer: Buffer,
}

/// Memory that waits for its work before it can be reused.
pub struct Deferred {
    pub location: Location,
    pub size: usize,
    pub others: Points,
    /// False if it then goes back to the driver.
    pub is_reusable: bool,
}

#[derive(Default)]
pub struct Store {
    pub chunks: BTreeMap<usize, Arc<Chunk>>,
    /// Whole buffers that nobody has, by size and then by when they were freed.
    idle: BTreeMap<(usize, u64), (usize, Point)>,
    idle_sizes_by_age: BTreeMap<u64, usize>,
    pub idle_bytes: usize,
    /// The most that was reserved and not idle.
    pub peak_bytes: usize,
    frees: u64,
    /// For each timeline, in the order of freeing.
    deferred: Vec<(Handle, VecDeque<(u64, Deferred)>)>,
    pub deferred_bytes: usize,
    pub deferrals: usize,
}

impl Store {
    pub fn put_idle(&mut self, address: usize, pending: Point) {
        let size = self.chunks[&address].size;
        self.frees += 1;
        self.idle.insert((size, self.frees), (address, pending));
        self.idle_sizes_by_age.insert(self.frees, size);
        self.idle_bytes += size;
    }

    fn remove_idle(&mut self, key: (usize, u64)) -> Option<(usize, Point)> {
        self.idle_sizes_by_age.remove(&key.1);
        self.idle_bytes -= key.0;
        self.idle.remove(&key)
    }

    /// The smallest idle buffer of `size` to `largest` bytes.
    pub fn take_fitting(&mut self, size: usize, largest: usize) -> Option<(usize, Point)> {
        let (key, _) = self.idle.range((size, 0)..=(largest, u64::MAX)).next()?;
        self.remove_idle(*key)
    }

    /// The buffers that have been idle longest, until no more than `kept_bytes` are left.
    pub fn take_oldest(&mut self, kept_bytes: usize) -> Vec<(usize, Point)> {
        let next = || {
            let (age, size) =
                self.idle_sizes_by_age.first_key_value().filter(|_| self.idle_bytes > kept_bytes)?;
            self.remove_idle((*size, *age))
        };
        std::iter::from_fn(next).collect()
    }

    pub fn defer(&mut self, point: Point, deferred: Deferred) {
        self.deferred_bytes += deferred.size;
        self.deferrals += 1;
        match self.deferred.iter_mut().find(|(timeline, _)| *timeline == point.timeline) {
            Some((_, queue)) => queue.push_back((point.tick, deferred)),
            None => self.deferred.push((point.timeline, [(point.tick, deferred)].into())),
        }
    }

    /// What the oldest deferred memory of each timeline waits for.
    pub fn deferred_points(&self) -> Vec<Point> {
        let first = |(timeline, queue): &(Handle, VecDeque<(u64, _)>)| {
            Some(Point { timeline: *timeline, tick: queue.front()?.0 })
        };
        self.deferred.iter().filter_map(first).collect()
    }

    /// The oldest deferred memory that waited for `over`, which is done.
    pub fn take_deferred(&mut self, over: Point) -> Vec<Deferred> {
        let Some(index) = self.deferred.iter().position(|(timeline, _)| *timeline == over.timeline) else {
            return Vec::new();
        };
        let queue = &mut self.deferred[index].1;
        let count = queue.iter().take_while(|(tick, _)| *tick <= over.tick).count();
        let taken: Vec<_> = queue.drain(..count).map(|(_, deferred)| deferred).collect();
        if queue.is_empty() {
            self.deferred.swap_remove(index);
        }
        self.deferred_bytes -= taken.iter().map(|deferred| deferred.size).sum::<usize>();
        taken
    }
}
