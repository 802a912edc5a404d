use super::*;
use crate::error::Status;

const MEM: u8 = Kind::Mem as u8;

fn status_of(registry: &Registry<u32, MEM>, handle: Handle) -> Option<Status> {
    registry.lock(handle).err().map(|error| error.status())
}

#[test]
fn tells_stale_from_never_issued() {
    static REGISTRY: Registry<u32, MEM> = Registry::new();
    let old = REGISTRY.insert(1).unwrap();
    assert_eq!(REGISTRY.lock(old).unwrap().remove().0, 1);
    let new = REGISTRY.insert(2).unwrap();
    assert_eq!((new.index(), *REGISTRY.lock(new).unwrap().value()), (old.index(), 2));
    assert_eq!(status_of(&REGISTRY, old), Some(Status::StaleHandle));

    let future = Handle::new(MEM, new.shard(), (new.generation() + 1) & LAST_GENERATION, new.index());
    let other_shard = Handle::new(MEM, new.shard() ^ 1, new.generation(), new.index());
    let other_kind = Handle::new(MEM + 1, new.shard(), new.generation(), new.index());
    for handle in [Handle::NONE, Handle(u64::MAX), new.vacated(), future, other_shard, other_kind] {
        assert_eq!(status_of(&REGISTRY, handle), Some(Status::InvalidHandle), "{handle}");
    }
}

#[test]
fn retires_a_slot_whose_generations_ran_out() {
    static REGISTRY: Registry<u32, MEM> = Registry::new();
    let first = REGISTRY.insert(1).unwrap();
    REGISTRY.lock(first).unwrap().remove();
    let worn =
        Handle::new(0, first.shard(), first.generation().wrapping_sub(3) & LAST_GENERATION, first.index());
    REGISTRY.slot(first.index()).unwrap().handle.store(worn.0, Relaxed);

    let last = REGISTRY.insert(2).unwrap();
    assert_eq!((last.index(), REGISTRY.ordinal(last)), (first.index(), LAST_GENERATION));
    REGISTRY.lock(last).unwrap().remove();
    assert_ne!(REGISTRY.insert(3).unwrap().index(), first.index());
    assert_eq!(status_of(&REGISTRY, last), Some(Status::StaleHandle));
}

#[test]
fn lists_live_handles_across_pages() {
    static REGISTRY: Registry<u32, MEM> = Registry::new();
    let mut handles: Vec<_> = (0..3 * PAGE_SLOTS).map(|value| REGISTRY.insert(value).unwrap()).collect();
    REGISTRY.lock(handles.remove(5000)).unwrap().remove();
    assert_eq!(REGISTRY.handles().collect::<Vec<_>>(), handles);
}

#[test]
fn a_slot_that_moved_to_another_shard_returns_to_its_own() {
    static REGISTRY: Registry<u32, MEM> = Registry::new();
    let handle = REGISTRY.insert(1).unwrap();
    let other = (handle.shard() + 1) % SHARDS;
    let in_use = REGISTRY.lock_on(handle, other).unwrap().keep_in_use().unwrap();
    let entry = REGISTRY.lock_on(handle, handle.shard()).unwrap();
    assert!(entry.shard.index() == other && entry.keep_in_use().is_none());
    drop((entry, in_use));
    assert_eq!(REGISTRY.lock_to_remove(handle).unwrap().remove().0, 1);
    assert_eq!(REGISTRY.insert(2).unwrap().index(), handle.index());
}
