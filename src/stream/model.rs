//! Points and hazards under every schedule that shuttle tries, on a queue that runs nothing unasked.
#![allow(unsafe_code)]

use super::*;
use crate::framework::{Fence, Layout, Place};
use crate::sync::{AtomicU64, SpinLock, explore};
use shuttle::thread::spawn;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
struct Counts {
    queued: AtomicU64,
    ran: AtomicU64,
}

struct Lazy(Arc<Counts>);
struct LazyFence(Arc<Counts>, u64);

impl Fence for LazyFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.0.ran.load(SeqCst) >= self.1)
    }

    fn wait(&self) -> Result {
        self.0.ran.fetch_max(self.1, SeqCst);
        Ok(())
    }

    fn seconds_since(&self, _: &dyn Fence) -> Result<f64> {
        unreachable!("nothing is timed")
    }
}

impl Queue for Lazy {
    unsafe fn copy(&self, _: Place, _: Place, _: usize) -> Result {
        unreachable!("work is only counted")
    }

    unsafe fn copy_strided(&self, _: &Layout, _: &Layout) -> Result {
        unreachable!("work is only counted")
    }

    unsafe fn fill(&self, _: Place, _: usize, _: &[u8]) -> Result {
        unreachable!("work is only counted")
    }

    fn record(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(LazyFence(self.0.clone(), self.0.queued.load(SeqCst))))
    }

    fn record_timed(&self) -> Result<Arc<dyn Fence>> {
        self.record()
    }

    fn wait(&self, _: &Arc<dyn Fence>) -> Result<bool> {
        Ok(false)
    }

    fn is_idle(&self) -> bool {
        self.0.queued.load(SeqCst) <= self.0.ran.load(SeqCst)
    }

    fn finish(&self) -> Result {
        self.record()?.wait()
    }
}

fn lazy_timeline() -> (Arc<Timeline>, Arc<Counts>) {
    let counts = Arc::<Counts>::default();
    (Timeline::open(Arc::new(Native), Box::new(Lazy(counts.clone())), Arc::default(), None).unwrap(), counts)
}

#[test]
fn a_point_is_behind_its_work_whoever_makes_the_mark() {
    explore(|| {
        let (timeline, counts) = lazy_timeline();
        let users = [false, false, true].map(|finishes| {
            let (timeline, counts) = (timeline.clone(), counts.clone());
            spawn(move || {
                let number = counts.queued.fetch_add(1, SeqCst) + 1;
                if finishes { timeline.finish() } else { timeline.stamp().wait() }.unwrap();
                assert!(counts.ran.load(SeqCst) >= number);
            })
        });
        users.into_iter().for_each(|user| user.join().unwrap());
        timeline.forget();
    });
}

#[test]
fn racing_writes_and_closed_streams_forget_no_use() {
    explore(|| {
        let hazards = Arc::new(SpinLock::<_>::new(Hazards::default()));
        let writers = [0..8, 4..12].map(|range| {
            let hazards = hazards.clone();
            spawn(move || {
                let ((timeline, counts), mut points) = (lazy_timeline(), Points::default());
                let (reach, on) = (range.clone(), timeline.handle());
                let visit = Visit { range: range.clone(), reach, writes: true, on, ends_raw_use_off: None };
                hazards.lock().conflicts(visit, &mut points);
                points.iter().for_each(|point| timeline.wait_for(*point).unwrap());
                counts.queued.fetch_add(1, SeqCst);
                let tick = timeline.stamp().tick;
                hazards.lock().record(&timeline, tick, range, true);
                timeline.close();
                (timeline, counts)
            })
        });
        let writers = writers.map(|writer| writer.join().unwrap());
        let points = hazards.lock().all();
        points.iter().for_each(|point| point.wait().unwrap());
        for (timeline, counts) in writers {
            assert_eq!(counts.ran.load(SeqCst), 1);
            timeline.forget();
        }
    });
}
