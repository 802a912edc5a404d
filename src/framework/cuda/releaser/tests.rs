use super::*;
use crate::framework::on_drop;
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, ThreadId};

const FIRST: ContextKey = ContextKey { device_index: 0, raw: 1, id: 1 };
const SECOND: ContextKey = ContextKey { id: 2, ..FIRST };

/// With both contexts open. Without a thread, only the test's own calls drop anything.
fn new_releaser(has_thread: bool) -> &'static Releaser {
    let releaser: &Releaser = Box::leak(Box::default());
    releaser.state.lock().has_thread = !has_thread;
    releaser.start_thread().unwrap();
    releaser.open(FIRST);
    releaser.open(SECOND);
    releaser
}

/// An owner, and where it tells which thread dropped it.
fn watched() -> (Owner, Receiver<ThreadId>) {
    let (sender, receiver) = channel();
    (on_drop(move || _ = sender.send(thread::current().id())), receiver)
}

fn put_off(releaser: &'static Releaser, context: ContextKey, size: usize) -> Receiver<ThreadId> {
    let (owner, dropped) = watched();
    releaser.release_later(context, owner, size);
    dropped
}

#[test]
fn the_thread_drops_what_was_put_off() {
    let releaser = new_releaser(true);
    for size in [1, MOST_PENDING_BYTES] {
        assert_ne!(put_off(releaser, FIRST, size).recv().unwrap(), thread::current().id());
    }
    assert_eq!(releaser.state.lock().due, None);
}

#[test]
fn much_memory_is_due_at_once() {
    let (releaser, start) = (new_releaser(false), Instant::now());
    put_off(releaser, FIRST, MOST_PENDING_BYTES - 1);
    assert!(releaser.state.lock().due.unwrap() >= start + DELAY);
    put_off(releaser, SECOND, 1);
    assert!(releaser.state.lock().due.unwrap() <= Instant::now());
}

#[test]
fn closing_a_context_ends_its_delays_alone() {
    let releaser = new_releaser(false);
    let (first, second) = (put_off(releaser, FIRST, 1), put_off(releaser, SECOND, 1));
    assert!(first.try_recv().is_err());
    releaser.close(FIRST);
    assert!(first.try_recv().is_ok());
    assert!(put_off(releaser, FIRST, 1).try_recv().is_ok());
    assert!(second.try_recv().is_err());
}

#[test]
fn finishing_waits_for_a_drop_that_has_begun() {
    let releaser = new_releaser(true);
    let ((first, has_begun), (last, has_ended)) = (watched(), watched());
    let pause = on_drop(|| thread::sleep(Duration::from_millis(50)));
    releaser.release_graph_owner(FIRST, Box::new((first, pause, last)));
    has_begun.recv().unwrap();
    releaser.finish(Kind::GraphOwner, |_| true);
    assert!(has_ended.try_recv().is_ok());
}

#[test]
fn a_graph_owner_may_hold_the_last_reference_to_its_context() {
    let releaser = new_releaser(true);
    let (buffer, (last, has_ended)) = (put_off(releaser, FIRST, 1), watched());
    let context = on_drop(move || {
        releaser.finish(Kind::GraphOwner, |_| true);
        releaser.close(FIRST);
    });
    releaser.release_graph_owner(FIRST, Box::new((context, last)));
    has_ended.recv().unwrap();
    assert!(buffer.try_recv().is_ok());
}

#[test]
fn nested_finishes_do_not_wait_for_their_own_thread() {
    let (releaser, (last, has_ended)) = (new_releaser(false), watched());
    let finisher = |kind| on_drop(move || releaser.finish(kind, |_| true));
    releaser.release_graph_owner(FIRST, finisher(Kind::DriverObject));
    releaser.release_later(FIRST, Box::new((finisher(Kind::GraphOwner), last)), 1);
    releaser.close(FIRST);
    assert!(has_ended.try_recv().is_ok());
}
