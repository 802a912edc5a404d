//! Freed memory that waits for its work before anyone else may have it.

use super::decay;
use super::heap::Location;
use crate::registry::Handle;
use crate::stream::{Point, Points};
use std::collections::VecDeque;

pub struct Deferred {
    pub location: Location,
    pub size: usize,
    pub others: Points,
    /// False if it then goes back to the driver.
    pub is_reusable: bool,
}

/// What waits for one timeline, in the order of freeing.
struct Line {
    timeline: Handle,
    entries: VecDeque<(u64, Deferred)>,
    /// When the line began, or last got shorter.
    moved_at: u64,
}

#[derive(Default)]
pub struct Deferrals {
    lines: Vec<Line>,
    pub bytes: usize,
    /// How many there have ever been.
    pub count: usize,
}

impl Deferrals {
    pub fn add(&mut self, point: Point, deferred: Deferred) {
        self.bytes += deferred.size;
        self.count += 1;
        let (Point { timeline, tick }, moved_at) = (point, decay::now());
        match self.lines.iter_mut().find(|line| line.timeline == timeline) {
            Some(line) => line.entries.push_back((tick, deferred)),
            None => self.lines.push(Line { timeline, entries: [(tick, deferred)].into(), moved_at }),
        }
    }

    /// What the oldest memory of each timeline waits for.
    pub fn points(&self) -> Vec<Point> {
        self.points_stuck_since(u64::MAX)
    }

    /// Those of `points` whose line has not moved after `latest`.
    pub fn points_stuck_since(&self, latest: u64) -> Vec<Point> {
        let first = |line: &Line| Some(Point { timeline: line.timeline, tick: line.entries.front()?.0 });
        self.lines.iter().filter(|line| line.moved_at <= latest).filter_map(first).collect()
    }

    /// The oldest memory that waited for `over`, which is done.
    pub fn take(&mut self, over: Point) -> Vec<Deferred> {
        let Some(index) = self.lines.iter().position(|line| line.timeline == over.timeline) else {
            return Vec::new();
        };
        let line = &mut self.lines[index];
        let count = line.entries.iter().take_while(|(tick, _)| *tick <= over.tick).count();
        let taken: Vec<_> = line.entries.drain(..count).map(|(_, deferred)| deferred).collect();
        line.moved_at = decay::now();
        if line.entries.is_empty() {
            self.lines.swap_remove(index);
        }
        self.bytes -= taken.iter().map(|deferred| deferred.size).sum::<usize>();
        taken
    }
}
