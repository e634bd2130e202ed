//! Which waiting job starts next. Accounts take turns by their fair share, and an account's own jobs
//! go by priority and then by age.

mod backfill;
mod capacity;
mod queue;
mod rooms;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cmde_protocol::{JobId, Role};

pub use self::backfill::{Backfill, Lease, Wait};
pub use self::capacity::{Capacity, lacked_ability, rooms_of};
pub use self::queue::Cause;
use self::queue::{Place, Queue};
pub use self::rooms::{Demand, Room, Rooms};
use super::{Job, Jobs, Membership};
use crate::records::MemberRecord;

/// So many jobs that have to wait are looked past, for one that can start.
pub const DEPTH: usize = 256;
const SHARE_HALF_LIFE_MS: f64 = 24.0 * 3_600_000.0;
/// A core that is held now weighs as this much past use, so that accounts alternate within a round.
const HELD_CORE_MS: f64 = 60_000.0;

pub const BEHIND: &str = "an earlier job is waiting";

/// How far one turn has got through an account's jobs.
pub struct Line {
    account: String,
    share_ms: f64,
    first: Option<Place>,
}

/// The queued jobs, in a line for each account.
pub struct Lines(Vec<Line>);

impl Lines {
    /// The line whose turn it is, and its first job.
    pub fn front(&mut self) -> Option<(&mut Line, JobId)> {
        let firsts = self.0.iter_mut().filter_map(|line| Some((line.first?, line)));
        let ((.., Reverse(id)), line) =
            firsts.min_by_key(|((has_run, _, Reverse(id)), line)| {
                (!has_run, line.share_ms as u64, *id)
            })?;
        Some((line, id))
    }
}

impl Line {
    pub fn charge(&mut self, started: &Job) {
        self.share_ms += cores(started) * HELD_CORE_MS;
    }

    pub fn pop(&mut self, scheduler: &Scheduler) {
        self.first = self.first.and_then(|place| scheduler.queue.behind(&self.account, place));
    }
}

fn cores(job: &Job) -> f64 {
    f64::from(job.spec.ntasks()) * f64::from(job.spec.resources.cores_per_rank)
}

fn held_cores(jobs: &Jobs) -> impl Iterator<Item = (&String, f64)> {
    jobs.running()
        .filter(|job| job.record.step().is_none())
        .map(|job| (&job.spec.account, cores(job)))
}

impl Wait {
    pub fn explain(self, job: &Job) -> String {
        match (self, job.spec.resources.memory_bytes) {
            (Wait::Room, None) => format!("it needs {} free slots", cores(job)),
            (Wait::Room, Some(bytes)) => {
                format!("it needs {} free slots and {} MiB", cores(job), bytes >> 20)
            }
            (Wait::ItsTurn, _) => BEHIND.into(),
            (Wait::Recovery, _) => "ranks that have lost their process go first".into(),
        }
    }
}

pub struct Scheduler {
    /// Whether anything has happened that may let a rank or a job start.
    is_due: bool,
    /// As in [`crate::records::Cluster`]. They are stored with the next change of that, since to lose a
    /// little is no harm.
    shares_ms: BTreeMap<String, f64>,
    shares_at_ms: u64,
    queue: Queue,
    /// The executors that the misfits were too large for.
    misfits_among: Vec<MemberRecord>,
}

impl Scheduler {
    pub fn new(jobs: &Jobs, shares_ms: BTreeMap<String, f64>, now_ms: u64) -> Self {
        let (mut queue, misfits_among) = (Queue::default(), Vec::new());
        jobs.open().for_each(|job| queue.review(job));
        Self { is_due: true, shares_ms, shares_at_ms: now_ms, queue, misfits_among }
    }

    pub fn wake(&mut self) {
        self.is_due = true;
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    pub fn take_turn(&mut self) -> bool {
        std::mem::take(&mut self.is_due)
    }

    pub fn shares_ms(&self) -> &BTreeMap<String, f64> {
        &self.shares_ms
    }

    pub fn update_shares(&mut self, jobs: &Jobs, now_ms: u64) {
        let ms = (now_ms - std::mem::replace(&mut self.shares_at_ms, now_ms)) as f64;
        self.shares_ms.retain(|_, share| {
            *share *= (-ms / SHARE_HALF_LIFE_MS).exp2();
            *share >= 1.0
        });
        for (account, cores) in held_cores(jobs) {
            *self.shares_ms.entry(account.clone()).or_default() += cores * ms;
        }
    }

    /// Such jobs do not count towards [`DEPTH`], so a long queue of them must not be judged each time.
    pub fn set_aside(&mut self, id: JobId, cause: Cause) {
        self.queue.set_aside(id, Some(cause));
    }

    pub fn note_change(&mut self, job: &Job) {
        self.queue.review(job);
    }

    pub fn note_end(&mut self, id: JobId) {
        self.queue.note_end(id);
    }

    pub fn next_begin_ms(&self) -> Option<u64> {
        self.queue.next_begin_ms()
    }

    pub fn lines_to_start(&mut self, jobs: &Jobs, members: &Membership, now_ms: u64) -> Lines {
        if !members.up(Role::Executor).eq(&self.misfits_among) {
            self.misfits_among = members.up(Role::Executor).cloned().collect();
            self.queue.recall(Cause::Misfit..=Cause::Misfit);
        }
        self.queue.recall(Cause::Begin(0)..=Cause::Begin(now_ms));
        jobs.changed().for_each(|job| self.queue.review(job));
        self.lines(jobs)
    }

    fn lines(&self, jobs: &Jobs) -> Lines {
        let mut held = BTreeMap::<_, f64>::new();
        held_cores(jobs).for_each(|(account, cores)| *held.entry(account).or_default() += cores);
        let line = |(account, first): (&String, _)| {
            let held_ms = held.get(account).unwrap_or(&0.0) * HELD_CORE_MS;
            let share_ms = held_ms + self.shares_ms.get(account).unwrap_or(&0.0);
            Line { account: account.clone(), share_ms, first }
        };
        Lines(self.queue.firsts().map(line).collect())
    }

    pub fn check_invariants(&self, jobs: &Jobs) {
        let is_settled = |job: &&Job| !job.record.has_changed();
        let queued = jobs.open().filter(is_settled).filter(|job| job.is_queued());
        let listed = self.queue.ids().map(|id| &jobs[&id]).filter(is_settled);
        assert!(queued.map(Job::id).eq(listed.map(Job::id)), "the queue has the queued jobs");
    }

    /// For the first jobs of the queue, and the next task of each array among them.
    pub fn expected_starts(&self, jobs: &Jobs, capacity: Capacity) -> BTreeMap<JobId, u64> {
        let (mut lines, present) = (self.lines(jobs), capacity.present_rooms());
        let (mut ids, mut demands) = (Vec::new(), Vec::new());
        while ids.len() < DEPTH
            && let Some((line, id)) = lines.front()
        {
            let (job, demand) = (&jobs[&id], capacity.demand(id));
            let count = if job.is_queued() && present.fits(&demand) {
                jobs.startable(id).min(DEPTH - ids.len())
            } else {
                0
            };
            ids.extend(std::iter::repeat_n(id, count));
            demands.extend(std::iter::repeat_n(demand, count));
            line.charge(job);
            line.pop(self);
        }
        let starts = capacity.backfill().forecast(&demands);
        ids.into_iter().zip(starts).rev().filter_map(|(id, start)| Some((id, start?))).collect()
    }
}
