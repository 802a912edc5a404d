//! Callers and workers under every schedule that shuttle tries.

use super::team::{Team, Worker};
use super::with_team;
use crate::sync::{AtomicU64, Backoff, explore};
use shuttle::thread::spawn;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Never wakes by itself, so a lost wake-up ends the model at shuttle's limit of steps.
#[derive(Default)]
pub struct Parker {
    is_attached: AtomicU64,
    token: AtomicU64,
}

impl Parker {
    pub fn attach(&self) {
        self.is_attached.store(1, SeqCst);
    }

    pub fn detach(&self) {
        self.is_attached.store(0, SeqCst);
    }

    pub fn park(&self) {
        wait_until(|| self.token.swap(0, SeqCst) == 1);
    }

    pub fn unpark(&self) -> bool {
        self.token.store(1, SeqCst);
        self.is_attached.load(SeqCst) == 1
    }
}

fn wait_until(is_ready: impl Fn() -> bool) {
    let mut backoff = Backoff::default();
    while !is_ready() {
        backoff.pause();
    }
}

/// Runs `jobs` beside the workers. A last job then needs every worker at once, which fails if one of them
/// has missed its wake-up or a count has gone wrong.
fn with_workers(count: u64, jobs: impl FnOnce(&'static Team)) {
    let team: &Team = Box::leak(Box::new(Team::new(count as usize, Duration::ZERO, Duration::ZERO)));
    let arrived = Arc::new(AtomicU64::new(0));
    let start = |worker: &'static Worker| {
        let arrived = arrived.clone();
        worker.parker.attach();
        spawn(move || {
            while arrived.load(SeqCst) < count {
                assert!(team.wait_until_wanted(worker, true));
                team.help_once(worker);
            }
        })
    };
    let threads: Vec<_> = team.workers.iter().map(start).collect();
    jobs(team);
    let wait_for_all = || wait_until(|| arrived.load(SeqCst) == count);
    let arrive = || {
        arrived.fetch_add(1, SeqCst);
        wait_for_all();
        false
    };
    with_team(team, &arrive, |group| {
        group.invite(count as usize);
        wait_for_all();
    });
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// Asks for `invitations` in turn. Its counts are leaked, so that a late helper fails an assertion.
fn short_job(team: &'static Team, invitations: &[usize]) {
    let [begun, ended, is_over] = Box::leak(Box::<[AtomicU64; 3]>::default());
    let task = || {
        begun.fetch_add(1, SeqCst);
        assert_eq!(is_over.load(SeqCst), 0);
        // The first piece ends a turn with work left, which opens its place again.
        ended.fetch_add(1, SeqCst) == 0
    };
    with_team(team, &task, |group| invitations.iter().for_each(|wanted| group.invite(*wanted)));
    is_over.store(1, SeqCst);
    assert_eq!(begun.load(SeqCst), ended.load(SeqCst));
    assert!(ended.load(SeqCst) <= invitations.iter().sum::<usize>() as u64 + 1);
}

#[test]
fn a_worker_that_is_falling_asleep_misses_no_invitation() {
    explore(|| with_workers(1, |team| short_job(team, &[1])));
}

#[test]
fn no_helper_outlasts_its_job() {
    explore(|| with_workers(2, |team| short_job(team, &[2, 0, 1])));
}

#[test]
fn two_callers_share_the_workers() {
    explore(|| {
        with_workers(2, |team| {
            let other = spawn(move || short_job(team, &[1, 1]));
            short_job(team, &[2]);
            other.join().unwrap();
        });
    });
}
