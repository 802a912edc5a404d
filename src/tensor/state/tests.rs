//! Random requests against the machine alone, with vectors for memory. Jobs stay in flight, and fail,
//! at random. Every byte that a loan shows is compared with a plain array.

use super::jobs::Move;
use super::*;
use crate::error::Status;
use crate::intervals::{covers, overlap};
use proptest::prelude::*;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

const SIZE: usize = 24;
const GARBAGE: u32 = u32::MAX;

const fn node(id: usize, kind: NodeKind) -> Node {
    Node { id, kind, hardware: if matches!(kind, NodeKind::Device) { id as u64 } else { 0 } }
}

const NODES: [Node; 3] = [node(0, NodeKind::Host), node(1, NodeKind::Device), node(2, NodeKind::Device)];
const SPILL: Node = node(3, NodeKind::Spill);

#[derive(Clone)]
struct Cells(Node, Rc<RefCell<Vec<u32>>>);

impl Cells {
    fn new(node: Node, size: usize, value: u32) -> Self {
        Self(node, Rc::new(RefCell::new(vec![value; size])))
    }
}

impl Memory for Cells {
    type Background = ();

    fn node(&self) -> Node {
        self.0
    }

    fn tick(&self, _last_used: u64) -> (u64, u64) {
        (1, 0)
    }

    fn is_orphaned(&self) -> bool {
        false
    }
}

struct World {
    state: State<Cells>,
    expected: Vec<u32>,
    last_value: u32,
    /// Each loan, and whether it has yet to write the bytes that it did not fetch.
    loans: Vec<(LoanId, bool)>,
    in_flight: Vec<Job<Cells>>,
    /// Loans that have ended, and whose write-back waits for a job.
    unreturned: Vec<Range<usize>>,
    /// The outside owner's memory, where it starts, and the bytes that it uses.
    owner: Option<(Cells, usize, Range<usize>)>,
    listed: BTreeSet<(ReplicaId, u64)>,
}

fn execute(moves: &[Move<Cells>]) {
    for Move { to: (to, at), from, size } in moves {
        let read = |(from, offset): &(Cells, usize)| from.1.borrow()[*offset..offset + size].to_vec();
        let values = from.as_ref().map_or_else(|| vec![0; *size], read);
        to.1.borrow_mut()[*at..at + size].copy_from_slice(&values);
    }
}

impl World {
    fn new(is_import: bool) -> Self {
        let mut state = State::new();
        let owner = is_import.then(|| (Cells::new(NODES[0], SIZE, 0), 0, 0..SIZE));
        owner.as_ref().inspect(|(memory, ..)| state.import(memory.clone(), SIZE));
        let (loans, in_flight, unreturned, listed) = Default::default();
        Self { state, expected: vec![0; SIZE], last_value: 0, loans, in_flight, unreturned, owner, listed }
    }

    /// None if the plan has to wait, is refused, or `lingers` with its job in flight.
    fn run<R>(
        &mut self,
        allocate_on: Node,
        lingers: bool,
        plan: impl Fn(&mut State<Cells>, Turn) -> Result<Step<Cells, R>>,
    ) -> Option<R> {
        let mut turn = Turn::LAST;
        for _ in 0..10 {
            match plan(&mut self.state, turn) {
                Err(error) => {
                    assert_eq!(error.status(), Status::Busy, "{error}");
                    return None;
                }
                Ok(Step::Done(value)) => return Some(value),
                Ok(Step::Wait(_)) => return None,
                Ok(Step::Allocate(ranges)) => {
                    for range in ranges {
                        self.state.add_replica(Cells::new(allocate_on, range.len(), GARBAGE), range);
                    }
                }
                Ok(Step::Run(job)) if lingers => {
                    self.in_flight.push(job);
                    return None;
                }
                Ok(Step::Run(job)) => {
                    execute(&job.moves);
                    self.state.commit(&job.id, true);
                    turn = Turn::FIRST;
                }
            }
        }
        panic!("the plan makes no progress");
    }

    fn acquire(&mut self, request: Request, lingers: bool, defers: bool) {
        let repeated = self.state.lend_again(&request.range, request.node.id, request.writes);
        let id = repeated.or_else(|| {
            self.run(request.node, lingers, |state, turn| {
                Ok(state.plan_access(&request, turn)?.map(|replica| state.lend(&request, replica, defers)))
            })
        });
        if let Some(id) = id {
            self.loans.push((id, !request.reads));
            if !request.reads && !defers {
                assert!(self.use_loan(self.loans.len() - 1, false));
            }
        }
    }

    /// Checks the loan's bytes, and overwrites them if it may. False if it has to wait.
    fn use_loan(&mut self, index: usize, fixes: bool) -> bool {
        let (id, is_unfetched) = self.loans[index];
        let Step::Done(offset) = self.state.plan_use(id, fixes) else { return false };
        let (range, writes) = (self.state.loans[id].range.clone(), self.state.loans[id].writes);
        let memory = self.state.memory_of(id).clone();
        let cells = &mut memory.1.borrow_mut()[offset..offset + range.len()];
        if !is_unfetched {
            assert_eq!(cells, &self.expected[range.clone()], "a loan of {range:?}");
        }
        if writes {
            self.last_value += 1;
            cells.fill(self.last_value);
            self.expected[range].fill(self.last_value);
            self.loans[index].1 = false;
        }
        self.state.commit_write(id);
        self.state.end_use(id);
        true
    }

    fn end_loan(&mut self, index: usize) {
        let rest = self.state.end_loan(self.loans.swap_remove(index).0);
        self.unreturned.extend(rest.map(|(.., range)| range));
        assert!(!self.state.remove_handle());
    }

    fn write_back(&mut self) {
        for range in std::mem::take(&mut self.unreturned) {
            if self.run(SPILL, false, |state, _| state.plan_write_back(&range)).is_none() {
                self.unreturned.push(range);
            }
        }
    }

    fn finish_job(&mut self, index: usize, succeeds: bool) {
        let job = self.in_flight.swap_remove(index);
        if succeeds {
            execute(&job.moves);
        }
        self.state.commit(&job.id, succeeds);
    }

    fn evict(&mut self, node: Node, range: Range<usize>, target: Target, lingers: bool) {
        for (replica, held) in self.state.replicas_on(node, &range) {
            let (allocate_on, range) =
                if target == Target::SameNode { (node, held) } else { (SPILL, range.clone()) };
            let eviction = Eviction { replica, node, range, target };
            self.run(allocate_on, lingers, |state, turn| state.plan_eviction(&eviction, turn));
        }
    }

    fn relocate(&mut self, node: Node, range: Range<usize>, lingers: bool) {
        for (replica, held) in self.state.replicas_on(node, &range) {
            let memory = Cells::new(node, held.len(), GARBAGE);
            if let Step::Run(job) = self.state.plan_relocation(replica, &held, &memory) {
                self.in_flight.push(job);
                if !lingers {
                    self.finish_job(self.in_flight.len() - 1, true);
                }
            }
        }
    }

    /// A graph takes the bytes of a write loan.
    fn anchor(&mut self, index: usize) {
        let id = self.loans[index].0;
        if self.owner.is_none() && self.state.loans[id].writes && self.use_loan(index, false) {
            let (memory, loan) = (self.state.memory_of(id).clone(), &self.state.loans[id]);
            let (start, range) = (loan.replica_range.start, loan.range.clone());
            self.state.anchor(&range, |other| Rc::ptr_eq(&other.1, &memory.1)).unwrap();
            self.owner = Some((memory, start, range));
        }
    }

    /// The owner reads and writes a byte that is not on loan.
    fn let_owner_work(&mut self, byte: usize) {
        let Some((memory, start, _)) = self.owner.as_ref().filter(|owner| owner.2.contains(&byte)) else {
            return;
        };
        let is_lent = self.state.loans.iter().any(|(_, loan)| loan.range.contains(&byte));
        let bytes = byte..byte + 1;
        if !is_lent && self.unreturned.is_empty() && !self.state.schedule.is_claimed(&bytes) {
            let cell = &mut memory.1.borrow_mut()[byte - start];
            assert_eq!(*cell, self.expected[byte], "the owner's byte {byte}");
            self.last_value += 1;
            (*cell, self.expected[byte]) = (self.last_value, self.last_value);
        }
    }

    fn check_invariants(&mut self) {
        for event in self.state.take_events() {
            match event {
                Event::Listed { replica, from, to, .. } => {
                    assert!(from.is_none_or(|from| self.listed.remove(&(replica, from))));
                    self.listed.insert((replica, to));
                }
                Event::Removed { replica, from, .. } => assert!(self.listed.remove(&(replica, from))),
                Event::Progress => {}
            }
        }
        let state = &self.state;
        state.replicas.check(SIZE);
        for (id, _) in &self.listed {
            let replica = &state.replicas[*id];
            let is_held = state.homes.is_home(*id) || state.loans.iter().any(|(_, loan)| loan.replica == *id);
            assert!(is_held || replica.listed_at != PARKED, "replica {id} can never be evicted");
            let is_trusted = |byte: &usize| !state.is_live(&(*byte..byte + 1)) || state.homes.is_home(*id);
            for byte in replica.valid.iter().flat_map(Range::clone).filter(is_trusted) {
                assert_eq!(
                    replica.memory.1.borrow()[byte - replica.range.start],
                    self.expected[byte],
                    "byte {byte}"
                );
            }
        }
        for (id, loan) in state.loans.iter() {
            let replica = &state.replicas[loan.replica];
            assert!(replica.range == loan.replica_range && covers(&replica.range, &loan.range));
            if !state.uncommitted.contains(&id) {
                assert!(replica.holds(&loan.range));
                assert!(!loan.writes || state.replicas.runs(&loan.range).iter().all(|run| run.1.len() == 1));
            }
            for (_, other) in state.loans.iter().filter(|(_, other)| overlap(&other.range, &loan.range)) {
                assert!(other.replica == loan.replica || !(loan.writes || other.writes));
            }
        }
    }

    fn step(&mut self, (action, choice, start, length): (u8, usize, usize, usize)) {
        let (range, node) = (start..SIZE.min(start + length), NODES[choice % 3]);
        let (flag, other_flag) = (choice & 4 != 0, choice & 8 != 0);
        let loan = choice.checked_rem(self.loans.len());
        match (action, loan) {
            (0..=1, _) => self.acquire(Request { range, node, reads: true, writes: false }, flag, false),
            (2..=3, _) => self.acquire(Request { range, node, reads: true, writes: true }, flag, other_flag),
            (4, _) => self.acquire(Request { range, node, reads: false, writes: true }, false, other_flag),
            (5..=6, Some(loan)) => _ = self.use_loan(loan, flag && other_flag),
            (7..=10, Some(loan)) => self.end_loan(loan),
            (11..=13, _) if !self.in_flight.is_empty() => {
                self.finish_job(choice % self.in_flight.len(), flag || other_flag)
            }
            (14, _) => self.evict(node, range, if other_flag { Target::Host } else { Target::Spill }, flag),
            (15, _) => {
                self.evict(node, range, if other_flag { Target::SameNode } else { Target::None }, flag)
            }
            (16, Some(loan)) if flag && other_flag => self.anchor(loan),
            (17, _) if flag => {
                for (replica, _) in self.state.replicas_on(node, &range) {
                    self.state.judge_victim(replica, node, self.state.replicas[replica].listed_at);
                }
            }
            (19, _) => self.relocate(node, range, flag),
            (20, _) if flag => self.state.keep(&range),
            _ => self.let_owner_work(start),
        }
        self.write_back();
        self.check_invariants();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]
    #[test]
    fn every_loan_shows_the_latest_bytes(
        is_import in prop::bool::weighted(0.3),
        steps in prop::collection::vec((0..21u8, 0..48usize, 0..SIZE, 1..SIZE), 1..150),
    ) {
        let mut world = World::new(is_import);
        steps.into_iter().for_each(|step| world.step(step));
        while !world.in_flight.is_empty() {
            world.finish_job(0, true);
        }
        while !world.loans.is_empty() {
            world.end_loan(0);
        }
        world.write_back();
        (0..SIZE).for_each(|byte| world.let_owner_work(byte));
        world.acquire(Request { range: 0..SIZE, node: NODES[1], reads: true, writes: false }, false, false);
        prop_assert!(world.use_loan(0, false));
        world.check_invariants();
    }
}

#[test]
fn requests_wait_only_for_overlapping_bytes_and_in_order() {
    let mut world = World::new(false);
    let read = |range, node: usize| Request { range, node: NODES[node], reads: true, writes: false };
    let waits = |world: &mut World, range, turn| {
        matches!(world.state.plan_access(&read(range, 2), turn), Ok(Step::Wait(_)))
    };
    world.acquire(read(0..8, 1), true, false);
    assert!(waits(&mut world, 4..12, Turn::LAST) && !waits(&mut world, 8..12, Turn::LAST));

    let (mut first, mut second) = (None, None);
    let first_turn = world.state.wait_in_line(&mut first, 4..12);
    let second_turn = world.state.wait_in_line(&mut second, 10..16);
    world.finish_job(0, true);
    assert!(waits(&mut world, 10..16, second_turn) && !waits(&mut world, 4..12, first_turn));
    world.state.leave_line(&mut first);
    assert!(!waits(&mut world, 10..16, second_turn) && waits(&mut world, 15..20, Turn::LAST));
}

#[test]
fn a_job_does_not_move_the_loan_that_took_the_id_of_its_own() {
    let mut world = World::new(false);
    let write = |range| Request { range, node: NODES[1], reads: true, writes: true };
    for start in [0, 12] {
        world.acquire(write(start..start + 2), false, false);
        assert!(world.use_loan(0, false));
        world.acquire(write(start..start + 6), true, false);
        if start == 0 {
            world.end_loan(0);
        }
    }
    for _ in 0..2 {
        world.finish_job(0, true);
        world.check_invariants();
    }
    assert!(world.use_loan(0, false));
}
