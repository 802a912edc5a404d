//! Which queued work reads or writes which bytes of one allocation.
//!
//! Uses are kept by timeline, and a use is replaced only by one that is known to run after it. So
//! calls that race on the same bytes can never make an unfinished use be forgotten.

use super::{Point, Points, Timeline};
use crate::intervals::{Intervals, covers, hull, overlap};
use crate::registry::Handle;
use crate::shard::Shard;
use rangemap::RangeMap;
use smallvec::SmallVec;
use std::ops::Range;

const FEW_TRACKS: usize = 4;

/// The latest tick that touched each byte.
#[derive(Default)]
struct Ticks {
    hull: Range<usize>,
    /// 0 while nothing is recorded.
    latest: u64,
    /// Empty while `latest` holds for all of the hull.
    by_range: RangeMap<usize, u64>,
}

impl Ticks {
    #[inline(always)]
    fn insert(&mut self, range: Range<usize>, tick: u64) {
        if self.latest == 0 || covers(&range, &self.hull) {
            if !self.by_range.is_empty() {
                self.by_range.clear();
            }
            (self.hull, self.latest) = (range, tick.max(self.latest));
        } else {
            self.insert_part(range, tick);
        }
    }

    #[inline(never)]
    fn insert_part(&mut self, range: Range<usize>, tick: u64) {
        // Threads that share a stream may record out of order.
        let tick = tick.max(self.latest);
        let touches = range.start <= self.hull.end && self.hull.start <= range.end;
        if !(self.by_range.is_empty() && tick == self.latest && touches) {
            if self.by_range.is_empty() {
                self.by_range.insert(self.hull.clone(), self.latest);
            }
            self.by_range.insert(range.clone(), tick);
        }
        (self.hull, self.latest) = (hull(&self.hull, &range), tick);
    }

    fn latest_in(&self, range: &Range<usize>) -> u64 {
        if !overlap(range, &self.hull) {
            0
        } else if self.by_range.is_empty() || covers(range, &self.hull) {
            self.latest
        } else {
            self.by_range.overlapping(range).map(|(_, tick)| *tick).max().unwrap_or(0)
        }
    }
}

/// The uses on one timeline.
#[derive(Default)]
struct Track {
    timeline: Handle,
    reads: Ticks,
    writes: Ticks,
    /// Ranges that the caller uses through a raw pointer, by the handle that lent it; true if it writes.
    raw: Intervals<bool>,
}

impl Track {
    #[inline]
    fn ticks(&mut self, writes: bool) -> &mut Ticks {
        if writes { &mut self.writes } else { &mut self.reads }
    }

    fn recorded(&self) -> Point {
        Point { timeline: self.timeline, tick: self.reads.latest.max(self.writes.latest) }
    }

    /// The point behind all of its uses; `NONE` if they are known to be done.
    fn last(&self, held: &Shard) -> Point {
        if self.raw.is_empty() { self.recorded() } else { Point::open(self.timeline) }.ended(held)
    }
}

/// An operation that is about to touch the allocation.
pub struct Visit {
    pub range: Range<usize>,
    /// The bytes that count as touched, which some drivers make the whole buffer.
    pub reach: Range<usize>,
    pub writes: bool,
    /// Its timeline, or `NONE` if the caller waits.
    pub on: Handle,
    /// After library work on another stream the caller must ask for its raw pointer again. That ends
    /// the raw use, so that later work need not wait for all that follows it on its stream. This is
    /// the identity of the stream that such work is on.
    pub ends_raw_use_off: Option<u64>,
}

#[derive(Default)]
pub struct Hazards(Vec<Track>);

impl Hazards {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    fn track(&mut self, timeline: Handle) -> &mut Track {
        let index = self.0.iter().position(|track| track.timeline == timeline);
        let index = index.unwrap_or_else(|| self.add_track(timeline));
        &mut self.0[index]
    }

    #[inline(never)]
    fn add_track(&mut self, timeline: Handle) -> usize {
        self.0.reserve_exact(1);
        self.0.push(Track { timeline, ..Track::default() });
        self.0.len() - 1
    }

    /// Takes over what the memory's earlier owner left running.
    pub fn inherit(&mut self, point: Point, range: Range<usize>) {
        self.track(point.timeline).writes.insert(range, point.tick);
    }

    #[inline]
    pub fn record(&mut self, timeline: &Timeline, tick: u64, reach: Range<usize>, writes: bool) {
        let ticks = self.track(timeline.handle()).ticks(writes);
        if ticks.latest <= timeline.done() {
            ticks.latest = 0;
        }
        ticks.insert(reach.clone(), tick);
        if writes && self.0.len() > FEW_TRACKS {
            self.forget_superseded(timeline, tick, &reach);
        }
    }

    /// Forgets the tracks that a write has waited for, and overwritten all of.
    #[cold]
    fn forget_superseded(&mut self, timeline: &Timeline, tick: u64, written: &Range<usize>) {
        self.0.retain(|track| {
            let is_within = [&track.reads, &track.writes]
                .iter()
                .all(|ticks| ticks.latest == 0 || covers(written, &ticks.hull));
            !(track.raw.is_empty()
                && is_within
                && timeline.waited_at(track.recorded()).is_some_and(|waited| waited <= tick))
        });
    }

    pub fn open_raw(&mut self, timeline: Handle, lender: Handle, range: Range<usize>, writes: bool) {
        let raw = &mut self.track(timeline).raw;
        match raw.get_mut(&range, lender.0) {
            Some(wrote) => *wrote |= writes,
            None => raw.insert(range, lender.0, writes),
        }
    }

    /// Returns the points behind that use, and whether it wrote.
    pub fn end_raw(&mut self, lender: Handle, range: Range<usize>) -> (Points, bool) {
        let (mut ends, mut has_written) = (Points::default(), false);
        for track in &mut self.0 {
            if let Some(writes) = track.raw.remove(&range, lender.0) {
                let end = Point::open(track.timeline).ended(&Shard::mine());
                if !end.is_none() {
                    track.ticks(writes).insert(range.clone(), end.tick);
                }
                ends.add(end);
                has_written |= writes;
            }
        }
        (ends, has_written)
    }

    /// Adds the points that `visit` must wait for.
    #[inline(always)]
    pub fn conflicts(&mut self, visit: Visit, points: &mut Points) {
        if self.0.iter().any(|track| track.timeline != visit.on) {
            self.conflicts_elsewhere(&{ visit }, points);
        }
    }

    #[inline(never)]
    fn conflicts_elsewhere(&mut self, visit: &Visit, points: &mut Points) {
        let held = Shard::mine();
        self.0.retain(|track| track.timeline == visit.on || !track.last(&held).is_none());
        for track in self.0.iter_mut().filter(|track| track.timeline != visit.on) {
            let read = if visit.writes { track.reads.latest_in(&visit.reach) } else { 0 };
            let tick = read.max(track.writes.latest_in(&visit.reach));
            points.add(Point { timeline: track.timeline, tick }.ended(&held));

            let overlapping =
                track.raw.overlapping(&visit.reach).map(|(lender, range, writes)| (lender, range, *writes));
            let raw: SmallVec<_, 2> = overlapping.filter(|(.., writes)| *writes || visit.writes).collect();
            let now = if raw.is_empty() { Point::NONE } else { Point::open(track.timeline).ended(&held) };
            points.add(now);
            for (lender, range, writes) in raw {
                let is_elsewhere = |identity| Timeline::identity_of(track.timeline, &held) != Some(identity);
                if visit.ends_raw_use_off.is_some_and(is_elsewhere)
                    && !now.is_none()
                    && overlap(&range, &visit.range)
                {
                    track.raw.remove(&range, lender);
                    track.ticks(writes).insert(range, now.tick);
                }
            }
        }
    }

    /// The points behind every use that may still be running.
    pub fn all(&self) -> Points {
        let mut points = Points::default();
        if !self.0.is_empty() {
            let held = Shard::mine();
            self.0.iter().for_each(|track| points.add(track.last(&held)));
        }
        points
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn ticks_match_a_tick_for_each_byte(
            uses in prop::collection::vec((0..40usize, 1..24usize, 0..2u64), 1..20),
            query in (0..40usize, 1..24usize),
        ) {
            let (mut ticks, mut bytes, mut clock) = (Ticks::default(), [0; 64], 1);
            for (start, size, step) in uses {
                clock += step;
                ticks.insert(start..start + size, clock);
                bytes[start..start + size].fill(clock);
            }
            let range = query.0..query.0 + query.1;
            prop_assert_eq!(ticks.latest_in(&range), *bytes[range].iter().max().unwrap());
        }
    }
}
