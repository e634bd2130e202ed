//! Which waiting job starts next. Accounts take turns by their fair share, and an account's own jobs
//! go by priority and then by age.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::{JobId, Role};

use super::backfill::{Backfill, Wait};
use super::rooms::{Demand, Rooms};
use super::{Dispatcher, Job};

/// So many jobs that have to wait are looked past, for one that can start.
const DEPTH: usize = 256;
const SHARE_HALF_LIFE_MS: f64 = 24.0 * 3_600_000.0;
/// A core that is held now weighs as this much past use, so that accounts alternate within a round.
const HELD_CORE_MS: f64 = 60_000.0;

pub(super) const BEHIND: &str = "an earlier job is waiting";

#[derive(Default)]
struct Line {
    share_ms: f64,
    /// The first is last. A job that has run before goes ahead of all that have not.
    jobs: Vec<(bool, i32, Reverse<JobId>)>,
}

struct Lines(Vec<Line>);

impl Lines {
    /// The line whose turn it is, and its first job.
    fn front(&mut self) -> Option<(&mut Line, JobId)> {
        let firsts = self.0.iter_mut().filter_map(|line| Some((*line.jobs.last()?, line)));
        let ((.., Reverse(id)), line) =
            firsts.min_by_key(|((has_run, _, Reverse(id)), line)| {
                (!has_run, line.share_ms as u64, *id)
            })?;
        Some((line, id))
    }
}

impl Job {
    fn cores(&self) -> f64 {
        f64::from(self.spec.seats()) * f64::from(self.spec.resources.cores_per_rank)
    }

    pub(super) fn is_queued(&self) -> bool {
        let is_waiting = match self.array {
            Some(_) => self.next_task().is_some(),
            None => self.record.state == JobState::Pending,
        };
        is_waiting && self.record.dependencies.is_empty() && self.record.step.is_none()
    }
}

impl Dispatcher {
    fn held_cores(&self) -> impl Iterator<Item = (&String, f64)> {
        let jobs = self.running.values().map(|id| &self.jobs[id]);
        jobs.filter(|job| job.record.step.is_none()).map(|job| (&job.spec.account, job.cores()))
    }

    /// They are stored with the next change of the cluster, since to lose a little is no harm.
    pub(super) fn update_shares(&mut self) {
        let ms = (self.now_ms - std::mem::replace(&mut self.shares_at_ms, self.now_ms)) as f64;
        let mut shares = std::mem::take(&mut self.cluster.shares_ms);
        shares.retain(|_, share| {
            *share *= (-ms / SHARE_HALF_LIFE_MS).exp2();
            *share >= 1.0
        });
        for (account, cores) in self.held_cores() {
            *shares.entry(account.clone()).or_default() += cores * ms;
        }
        self.cluster.shares_ms = shares;
    }

    fn lines(&self, is_wanted: impl Fn(&Job) -> bool) -> Lines {
        let mut lines: BTreeMap<&String, Line> = BTreeMap::new();
        for (&id, job) in
            self.jobs.iter().rev().filter(|(_, job)| is_wanted(job) && job.is_queued())
        {
            let has_run = job.array.is_none() && job.record.started_ms.is_some();
            let line = lines.entry(&job.spec.account).or_default();
            line.jobs.push((has_run, job.spec.priority, Reverse(id)));
        }
        for (account, cores) in self.held_cores() {
            lines.entry(account).and_modify(|line| line.share_ms += cores * HELD_CORE_MS);
        }
        for (account, line) in &mut lines {
            line.share_ms += self.cluster.shares_ms.get(*account).unwrap_or(&0.0);
            line.jobs.sort();
        }
        Lines(lines.into_values().collect())
    }

    pub(super) fn start_queued(&mut self, mut backfill: Backfill) {
        // Misfits do not count towards the depth, so a long queue of them must not be judged each time.
        if !self.up(Role::Executor).eq(&self.misfits_among) {
            self.misfits_among = self.up(Role::Executor).cloned().collect();
            self.jobs.values_mut().for_each(|job| job.is_misfit = false);
        }
        let mut lines = self.lines(|job| job.is_dirty || !job.is_misfit);
        let (present, mut passed) = (self.present_rooms(), 0);
        while passed < DEPTH
            && let Some((line, id)) = lines.front()
        {
            let demand = self.demand(id);
            let misfit = self.misfit(id, &demand, &present);
            self.job(id).is_misfit = misfit.is_some();
            let outcome = match misfit.or_else(|| self.obstacle(id)) {
                Some(reason) => Err(reason),
                None if !self.jobs[&id].record.seats.is_empty() => Ok(None),
                None => backfill.admit(&demand).map(Some).map_err(|wait| {
                    passed += 1;
                    self.explain(id, wait)
                }),
            };
            match outcome {
                Ok(lease) => {
                    line.share_ms += self.jobs[&id].cores() * HELD_CORE_MS;
                    let id = self.begin_task(id).unwrap_or(id);
                    self.start(id, lease, &mut backfill);
                    if id
                        .array()
                        .and_then(|array| self.jobs.get(&array))
                        .is_some_and(Job::is_queued)
                        && line.jobs.last().is_some_and(|(.., first)| first.0 != id)
                    {
                        continue;
                    }
                }
                Err(reason) => self.keep_waiting(id, reason),
            }
            line.jobs.pop();
        }
    }

    pub(super) fn keep_waiting(&mut self, id: JobId, reason: String) {
        let (now_ms, job) = (self.now_ms, self.job(id));
        // An array that has begun waits anew at each task.
        if job.record.state == JobState::Pending && job.record.reason.as_ref() != Some(&reason) {
            job.note(now_ms, EventKind::Waiting, format!("the job waits: {reason}"));
            job.edit().reason = Some(reason);
        }
    }

    fn explain(&self, id: JobId, wait: Wait) -> String {
        let job = &self.jobs[&id];
        match (wait, job.spec.resources.memory_bytes) {
            (Wait::Room, None) => format!("it needs {} free slots", job.cores()),
            (Wait::Room, Some(bytes)) => {
                format!("it needs {} free slots and {} MiB", job.cores(), bytes >> 20)
            }
            (Wait::ItsTurn, _) => BEHIND.into(),
            (Wait::Recovery, _) => "ranks that have lost their process go first".into(),
        }
    }

    /// What keeps a job from beginning, whatever room there is.
    pub(super) fn obstacle(&mut self, id: JobId) -> Option<String> {
        if let Some(reason) = self.missing_savepoint(id).or_else(|| self.throttle(id)) {
            return Some(reason);
        }
        let mut memories = self.linked(Role::ChannelMemory).map(|member| member.id);
        let is_there =
            memories.any(|id| !self.is_avoided(id) && self.is_vouched_for(&self.presence[&id]));
        (!is_there).then(|| "no channel memory has joined".into())
    }

    /// Why the executors that are `present` could not hold the job even if they were empty. Such
    /// a job holds up no other.
    pub(super) fn misfit(&self, id: JobId, demand: &Demand, present: &Rooms) -> Option<String> {
        let (resources, ranks) = (&self.jobs[&id].spec.resources, demand.ranks);
        if present.fits(demand) {
            return None;
        }
        let (seats, cores) = (present.seats(demand), resources.cores_per_rank);
        let labels = Vec::from_iter(resources.labels.iter().map(|any| any.join(" or ")));
        let place = match labels.is_empty() {
            true => "the cluster".into(),
            false => format!("the partition {}", labels.join(" and ")),
        };
        let mut labelled =
            self.up(Role::Executor).filter(|one| resources.is_content_with(&one.labels));
        let unable = labelled.find_map(|one| one.abilities.lack(&self.jobs[&id].spec));
        let lack = match resources.memory_bytes {
            _ if unable.is_some() => {
                format!(
                    "{place} has room for {seats} of its {ranks} ranks on an executor that {}",
                    unable?
                )
            }
            _ if !labels.is_empty() && demand.executors.is_empty() => {
                format!("no executor is labelled {}", labels.join(" and "))
            }
            None if cores == 1 => format!("it needs {ranks} slots, and {place} has {seats}"),
            None => {
                format!("it has {ranks} ranks of {cores} slots each, and {place} can hold {seats}")
            }
            Some(bytes) => format!(
                "it has {ranks} ranks of {cores} slots and {} MiB each, and {place} can hold {seats}",
                (bytes / u64::from(ranks.max(1))) >> 20
            ),
        };
        Some(format!("{lack}; it starts when more executors join"))
    }

    /// How many of a queued array's tasks could begin at once. One, for any other job.
    pub(super) fn startable(&self, id: JobId) -> usize {
        let job = &self.jobs[&id];
        let at_once = job.array.as_ref().and_then(|array| array.at_once).unwrap_or(u32::MAX);
        let counts = self.task_counts(&job.record);
        counts.map_or(1, |counts| {
            counts.not_started.min(at_once.saturating_sub(counts.running)) as usize
        })
    }

    /// For the first jobs of the queue, and the next task of each array among them.
    pub(super) fn expected_starts(&self) -> BTreeMap<JobId, u64> {
        let (mut lines, present) = (self.lines(|_| true), self.present_rooms());
        let (mut ids, mut demands) = (Vec::new(), Vec::new());
        while ids.len() < DEPTH
            && let Some((line, id)) = lines.front()
        {
            let (job, demand) = (&self.jobs[&id], self.demand(id));
            let count =
                if present.fits(&demand) { self.startable(id).min(DEPTH - ids.len()) } else { 0 };
            ids.extend(std::iter::repeat_n(id, count));
            demands.extend(std::iter::repeat_n(demand, count));
            line.share_ms += job.cores() * HELD_CORE_MS;
            line.jobs.pop();
        }
        let starts =
            Backfill::new(self.now_ms, self.open_rooms(), self.leases()).forecast(&demands);
        ids.into_iter().zip(starts).rev().filter_map(|(id, start)| Some((id, start?))).collect()
    }
}
