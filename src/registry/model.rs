//! The registry under every schedule that shuttle tries.

use super::*;
use crate::error::Status;
use crate::sync::explore;
use shuttle::thread::spawn;
use std::sync::Arc;

const KIND: u8 = Kind::Mem as u8;

struct Watched(Arc<AtomicU64>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_borrowed_object_outlives_racing_frees_of_which_one_succeeds() {
    static REGISTRY: SharedRegistry<Watched, KIND> = SharedRegistry::new();
    explore(|| {
        let drops = Arc::new(AtomicU64::new(0));
        let handle = REGISTRY.insert(Watched(drops.clone())).unwrap();
        // On a thread of its own, so that it holds another shard than the handle's.
        let seen = drops.clone();
        let reader = spawn(move || {
            REGISTRY.with(handle, |_, _| (0..60).for_each(|_| assert_eq!(seen.load(SeqCst), 0)))
        });
        let frees = [(); 2]
            .map(|()| spawn(move || REGISTRY.remove(handle).map(drop).map_err(|error| error.status())));
        reader.join().unwrap();
        let results = frees.map(|free| free.join().unwrap());
        assert!(results.contains(&Ok(())) && results.contains(&Err(Status::StaleHandle)));
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn a_reused_slot_never_answers_to_its_old_handle() {
    static REGISTRY: Registry<u32, KIND> = Registry::new();
    explore(|| {
        let old = REGISTRY.insert(1).unwrap();
        let reader =
            spawn(move || REGISTRY.lock(old).map(|mut entry| *entry.value()).map_err(|error| error.status()));
        REGISTRY.lock(old).unwrap().remove();
        let new = REGISTRY.insert(2).unwrap();
        assert_eq!(new.index(), old.index());
        assert!(matches!(reader.join().unwrap(), Ok(1) | Err(Status::StaleHandle)));
        assert_eq!(REGISTRY.lock(new).unwrap().remove().0, 2);
    });
}

#[test]
fn a_value_in_use_on_another_shard_outlives_a_racing_free() {
    static REGISTRY: Registry<Watched, KIND> = Registry::new();
    explore(|| {
        let drops = Arc::new(AtomicU64::new(0));
        let handle = REGISTRY.insert(Watched(drops.clone())).unwrap();
        let users = [drops.clone(), drops.clone()].map(|seen| {
            spawn(move || {
                let entry = REGISTRY.lock_on(handle, crate::shard::my_index());
                if let Some(_in_use) = entry.ok().and_then(|entry| entry.keep_in_use()) {
                    (0..20).for_each(|_| assert_eq!(seen.load(SeqCst), 0));
                }
            })
        });
        drop(REGISTRY.lock_to_remove(handle).unwrap().remove());
        users.into_iter().for_each(|user| user.join().unwrap());
        assert_eq!(drops.load(SeqCst), 1);
    });
}
