//! Fences, post and start, and locks. Each call blocks until what it begins has begun.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use cmde_protocol::fragment::Purpose;

use super::Window;
use super::access::Fetch;
use super::target::{self, *};
use crate::engine::Question;
use crate::mpi::collective::team::Team;
use crate::mpi::endpoint::{Destination, Route};
use crate::mpi::progress::{self, run};
use crate::mpi::{Communicator, Group, Mpi, Result, Shared};

/// The tag of the news that a target has posted.
const POSTED: i32 = 1;

/// A window's state as an origin.
#[derive(Default)]
pub struct Epochs {
    is_fenced: bool,
    has_accessed_since_fence: bool,
    started: Option<Shared<Group>>,
    /// By rank: whether the lock was asked for, as it is not under `MPI_MODE_NOCHECK`.
    locks: BTreeMap<usize, bool>,
    has_locked_all: bool,
    /// The ranks that may not yet have served all that they were sent.
    unconfirmed: BTreeSet<usize>,
    fetches: BTreeMap<usize, VecDeque<Rc<Fetch>>>,
}

impl Epochs {
    pub(super) fn check_reaches(&self, comm: &Communicator, rank: usize) -> Result {
        let is_started = |group: &Shared<Group>| group.rank_of(comm.local.members[rank]).is_some();
        ensure!(
            self.locks.contains_key(&rank)
                || self.is_fenced
                || self.started.as_ref().is_some_and(is_started),
            RmaSync,
            "no epoch is open to rank {rank}: call MPI_Win_fence, MPI_Win_start or MPI_Win_lock first"
        );
        Ok(())
    }

    /// A rank has one access epoch at a time, but for locks on different ranks. A fence begins one only if accesses follow.
    fn check_no_access(&self, nor_locks: bool) -> Result {
        ensure!(
            self.started.is_none(),
            RmaSync,
            "the window is started: call MPI_Win_complete first"
        );
        ensure!(
            !nor_locks || self.locks.is_empty(),
            RmaSync,
            "this rank holds a lock: unlock it first"
        );
        ensure!(
            !self.has_accessed_since_fence,
            RmaSync,
            "there are accesses since the last fence: call MPI_Win_fence first"
        );
        Ok(())
    }

    pub(super) fn note_access(&mut self) {
        self.has_accessed_since_fence |= self.is_fenced;
    }

    /// Notes an access that `rank` has yet to confirm.
    pub(super) fn note_unconfirmed(&mut self, rank: usize) {
        self.unconfirmed.insert(rank);
    }

    /// Notes an access that has an answer. Commands are served in order, so the answer confirms those
    /// before it, unless the window is dynamic and may have refused them.
    pub(super) fn note_fetch(&mut self, rank: usize, fetch: Rc<Fetch>, is_dynamic: bool) {
        self.await_later(rank, fetch);
        if !is_dynamic {
            self.unconfirmed.remove(&rank);
        }
    }

    fn await_later(&mut self, rank: usize, fetch: Rc<Fetch>) {
        let fetches = self.fetches.entry(rank).or_default();
        // An epoch may last for the whole run.
        while fetches.front().is_some_and(|fetch| fetch.has_succeeded()) {
            fetches.pop_front();
        }
        fetches.push_back(fetch);
    }
}

/// The ranks that a flush or an unlock concerns.
#[derive(Clone, Copy)]
pub enum Targets {
    All,
    /// `None` stands for `MPI_PROC_NULL`.
    One(Option<i32>),
}

impl Window {
    fn command(&self, mpi: Mpi, rank: usize, verb: u16, wants_answer: bool) {
        if wants_answer {
            let fetch = Fetch::new(mpi, self, rank, Destination::Own(CONSENT.into()));
            self.epochs.borrow_mut().await_later(rank, fetch);
        }
        let window = self.comm.number.get();
        let command =
            Command { window, verb, wants_answer: wants_answer.into(), ..Command::default() };
        let route = target::route(self.comm.local.members[rank]);
        mpi.endpoint().send_and_forget(route, bytemuck::bytes_of(&command));
    }

    /// Waits for the answers from one rank, or from all. It makes the same polls however many have come.
    fn await_answers(&self, mpi: Mpi, rank: Option<usize>) -> Result {
        // They stay listed meanwhile, since another thread's flush must wait for them too.
        let ranks = rank.map_or(0..usize::MAX, |rank| rank..rank + 1);
        let fetches: Vec<Rc<Fetch>> = self
            .epochs
            .borrow()
            .fetches
            .range(ranks.clone())
            .flat_map(|(_, fetches)| fetches)
            .cloned()
            .collect();
        // The last is the likeliest to be missing, and ends each look soonest.
        let ids: Vec<_> = fetches.iter().rev().map(|fetch| Some(fetch.id)).collect();
        progress::serve_and_block(mpi, Some(Question::All(&ids)), |endpoint| {
            fetches.iter().try_for_each(|fetch| endpoint.wait(fetch.id).map(drop))
        });
        let awaited = BTreeSet::from_iter(ids);
        for (_, listed) in self.epochs.borrow_mut().fetches.range_mut(ranks) {
            listed.retain(|fetch| !awaited.contains(&Some(fetch.id)));
        }
        self.epochs.borrow_mut().fetches.retain(|_, listed| !listed.is_empty());
        fetches.iter().try_for_each(|fetch| fetch.check())
    }

    /// Completes at their targets the accesses to one rank, or to all.
    fn confirm(&self, mpi: Mpi, rank: Option<usize>) -> Result {
        let ranks = match (&mut self.epochs.borrow_mut().unconfirmed, rank) {
            (all, Some(rank)) => all.take(&rank).into_iter().collect(),
            (all, None) => std::mem::take(all),
        };
        ranks.into_iter().for_each(|rank| self.command(mpi, rank, CONFIRM, true));
        self.await_answers(mpi, rank)
    }

    pub(super) fn check_no_epoch(&self) -> Result {
        let epochs = self.epochs.borrow();
        ensure!(
            epochs.locks.is_empty() && epochs.started.is_none() && self.exposure.epoch().is_none(),
            RmaSync,
            "an epoch is still open: unlock, complete or wait first"
        );
        Ok(())
    }

    pub fn fence(&self, mpi: Mpi, is_last: bool) -> Result {
        self.check_no_epoch()?;
        let confirmed = self.confirm(mpi, None);
        run(mpi, self.comm.team(mpi).barrier())?;
        let mut epochs = self.epochs.borrow_mut();
        (epochs.is_fenced, epochs.has_accessed_since_fence) = (!is_last, false);
        confirmed
    }

    fn check_within(&self, group: &Group) -> Result {
        let is_within = self.comm.local.contains(group);
        ensure!(is_within, Group, "the group has a rank that the window lacks");
        Ok(())
    }

    pub fn post(&self, mpi: Mpi, origins: &Group) -> Result {
        self.check_within(origins)?;
        ensure!(self.exposure.epoch().is_none(), RmaSync, "the window is posted already");
        let mut endpoint = mpi.endpoint();
        let request = endpoint.engine.own_request();
        if origins.size() == 0 {
            endpoint.engine.complete_own(request);
        }
        self.exposure.begin_epoch(origins.size(), request);
        let context = self.comm.context(Purpose::OneSided);
        for &destination in &origins.members {
            endpoint.send_and_forget(Route { destination, context, tag: POSTED }, &[][..]);
        }
        Ok(())
    }

    pub fn start(&self, mpi: Mpi, targets: Shared<Group>) -> Result {
        self.check_within(&targets)?;
        self.epochs.borrow().check_no_access(true)?;
        let (group, context) = (self.comm.local.clone(), self.comm.context(Purpose::OneSided));
        let team = Team::new(mpi, group, self.comm.rank, context, POSTED);
        for &target in &targets.members {
            run(mpi, team.receive(target, 0))?;
        }
        let mut epochs = self.epochs.borrow_mut();
        (epochs.started, epochs.is_fenced) = (Some(targets), false);
        Ok(())
    }

    pub fn complete(&self, mpi: Mpi) -> Result {
        let Some(targets) = self.epochs.borrow_mut().started.take() else {
            fail!(RmaSync, "MPI_Win_start has not been called")
        };
        let local = &self.comm.local;
        for rank in targets.members.iter().filter_map(|&member| local.rank_of(member)) {
            self.epochs.borrow_mut().unconfirmed.remove(&rank);
            self.command(mpi, rank, COMPLETE, false);
        }
        progress::await_copies_within(mpi, 0);
        self.await_answers(mpi, None)
    }

    /// Returns whether the exposure has ended. That is no race, since only logged steps end it.
    pub fn end_exposure(&self, mpi: Mpi, blocking: bool) -> Result<bool> {
        let Some(request) = self.exposure.epoch() else {
            fail!(RmaSync, "MPI_Win_post has not been called")
        };
        if blocking {
            progress::wait(mpi, request);
        } else {
            sync(mpi);
            mpi.endpoint().note_failed_poll(&|_| "other ranks to complete their epochs".into());
        }
        let Some(has_refused) = self.exposure.end_epoch() else {
            return Ok(false);
        };
        mpi.endpoint().engine.release(request);
        progress::await_copies_within(mpi, 0);
        ensure!(!has_refused, RmaRange, "another rank reached outside the memory of this window");
        Ok(true)
    }

    fn acquire(&self, mpi: Mpi, ranks: Range<usize>, verb: u16, is_asked: bool) -> Result {
        let mut epochs = self.epochs.borrow_mut();
        epochs.check_no_access(false)?;
        let is_free = epochs.locks.range(ranks.clone()).next().is_none();
        ensure!(is_free, RmaSync, "this rank holds that lock already");
        epochs.locks.extend(ranks.clone().map(|rank| (rank, is_asked)));
        (epochs.has_locked_all, epochs.is_fenced) = (verb == LOCK_WITH_ALL, false);
        drop(epochs);
        // One by one, so as not to deadlock with a rank that takes several in their order.
        ranks.filter(|_| is_asked).try_for_each(|rank| {
            self.command(mpi, rank, verb, true);
            self.await_answers(mpi, Some(rank))
        })
    }

    /// A rank that watches memory which it shares waits for no message.
    pub fn sync(&self, mpi: Mpi) {
        sync(mpi);
        if self.shared.is_none() {
            mpi.endpoint().note_failed_poll(&|_| "an access to its window".into());
        }
    }

    /// Checks a rank, if it is not `MPI_PROC_NULL`.
    pub(super) fn target(&self, rank: Option<i32>) -> Result<Option<usize>> {
        rank.map(|rank| self.comm.local.place(rank.into())).transpose()
    }

    /// `is_asked` is false under `MPI_MODE_NOCHECK`. A bad assertion counts only if there is a target.
    pub fn lock(
        &self,
        mpi: Mpi,
        is_exclusive: bool,
        rank: Option<i32>,
        is_asked: Result<bool>,
    ) -> Result {
        let verb = if is_exclusive { LOCK_EXCLUSIVE } else { LOCK_SHARED };
        self.target(rank)?.map_or(Ok(()), |rank| self.acquire(mpi, rank..rank + 1, verb, is_asked?))
    }

    pub fn lock_all(&self, mpi: Mpi, is_asked: bool) -> Result {
        self.acquire(mpi, 0..self.comm.size(), LOCK_WITH_ALL, is_asked)
    }

    fn check_locked(&self, rank: Option<usize>) -> Result {
        let locks = &self.epochs.borrow().locks;
        let is_locked = rank.map_or(!locks.is_empty(), |rank| locks.contains_key(&rank));
        ensure!(is_locked, RmaSync, "this rank does not hold the lock: call MPI_Win_lock first");
        Ok(())
    }

    pub fn unlock(&self, mpi: Mpi, targets: Targets) -> Result {
        let Some(rank) = self.targets(targets)? else { return Ok(()) };
        ensure!(
            self.epochs.borrow().has_locked_all == rank.is_none(),
            RmaSync,
            "MPI_Win_unlock goes with MPI_Win_lock, and MPI_Win_unlock_all with MPI_Win_lock_all"
        );
        for rank in rank.map_or(0..self.comm.size(), |rank| rank..rank + 1) {
            let mut epochs = self.epochs.borrow_mut();
            epochs.has_locked_all = false;
            if epochs.locks.remove(&rank) == Some(true) {
                let wants_answer = epochs.unconfirmed.remove(&rank);
                drop(epochs);
                self.command(mpi, rank, UNLOCK, wants_answer);
            }
        }
        progress::await_copies_within(mpi, 0);
        self.confirm(mpi, rank)
    }

    /// Checks that this rank holds the locks. Gives `None` for no rank, and `Some(None)` for all.
    fn targets(&self, targets: Targets) -> Result<Option<Option<usize>>> {
        let rank = match targets {
            Targets::All => None,
            Targets::One(None) => return Ok(None),
            Targets::One(rank) => self.target(rank)?,
        };
        self.check_locked(rank).map(|()| Some(rank))
    }

    pub fn flush(&self, mpi: Mpi, targets: Targets, is_local: bool) -> Result {
        let Some(rank) = self.targets(targets)? else { return Ok(()) };
        if rank == Some(self.comm.rank) {
            // The program may be watching its own memory.
            std::thread::yield_now();
        }
        if is_local { self.await_answers(mpi, rank) } else { self.confirm(mpi, rank) }
    }
}

/// Programs call this in a loop, while they wait for another rank's put.
fn sync(mpi: Mpi) {
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    std::thread::yield_now();
    progress::serve(mpi, None);
}
