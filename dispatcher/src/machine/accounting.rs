//! What jobs use, and the limits on it. Time that a fault has taken is not held against a job.

use cmde_protocol::conduct::Signal;
use cmde_protocol::job::{Usage, exit_status};
use cmde_protocol::setback::Setback;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{Incarnation, JobId};

use super::Dispatcher;
use crate::records::{Failure, Spent};

/// A dispatcher that runs looks at the clock several times within this.
const SLEEP_MS: u64 = 1_000;

impl Dispatcher {
    /// If this process has stood still since `before_ms`, so has its machine, most likely.
    pub(super) fn account_for_sleep(&mut self, before_ms: u64) {
        let now_ms = self.now_ms();
        for id in if now_ms - before_ms > SLEEP_MS { self.jobs.running_ids() } else { Vec::new() } {
            self.job(id).edit().spent.excuse_sleep(before_ms, now_ms);
        }
    }

    /// The job, and the script that it is a step of, which answers for it.
    fn answerable(&self, id: JobId) -> Vec<JobId> {
        let script = self.jobs[&id].record.step().map(|step| step.script);
        [id].into_iter().chain(script.filter(|script| self.jobs.is_open(*script))).collect()
    }

    fn charge(&mut self, id: JobId, change: impl Fn(&mut Spent)) {
        self.answerable(id).into_iter().for_each(|id| change(&mut self.job(id).edit().spent));
    }

    pub(super) fn enforce_time_limit(&mut self, id: JobId) {
        let Some(limit_ms) = self.jobs.get(&id).and_then(|job| job.spec.resources.time_ms) else {
            return;
        };
        // A recovery is excused when it is over, and a silent executor may turn out to need one.
        let is_heard = |executor| self.members.is_heard(executor, self.now_ms());
        let all = self.steps.open_of(id).into_iter().chain([id]);
        let mut ranks = all.flat_map(|id| &self.jobs[&id].record.ranks);
        if self.jobs[&id].time_left_ms(self.now_ms()) == Some(0)
            && ranks.all(|rank| {
                rank.finished || (rank.pid.is_some() && rank.executor.is_some_and(is_heard))
            })
        {
            self.conclude(id, Failure::TimeLimit { ms: limit_ms });
        }
    }

    /// For `srun --wait`. The time starts afresh after a fault.
    pub(super) fn enforce_wait(&mut self, id: JobId) {
        let (now_ms, Some(job)) = (self.now_ms(), self.jobs.get_mut(&id)) else { return };
        let (Some(wait_ms), ranks) = (job.spec.conduct.wait_ms, &job.record.ranks) else { return };
        let counts = ranks.iter().any(|rank| rank.finished)
            && ranks.iter().all(|rank| rank.finished || rank.pid.is_some());
        job.first_exit_ms = job.first_exit_ms.or(Some(now_ms)).filter(|_| counts);
        if job.first_exit_ms.is_some_and(|at_ms| at_ms + wait_ms <= now_ms) {
            let reason = format!(
                "ranks still ran {} s after the first had exited: raise --wait",
                wait_ms / 1_000
            );
            self.conclude(id, Failure::Rank(exit_status::SIGNAL + Signal::KILL, reason));
        }
    }

    pub(super) fn note_usage(&mut self, id: JobId, incarnation: Incarnation, usage: Usage) {
        let known = &mut self.job(id).record.edit_figures().ranks[incarnation.rank.index()].usage;
        let cpu_ms = usage.cpu_ms.saturating_sub(known.cpu_ms);
        let peak_bytes = known.peak_bytes.max(usage.peak_bytes);
        *known = Usage { cpu_ms: known.cpu_ms + cpu_ms, peak_bytes, ..usage };
        for id in self.answerable(id) {
            let all = self.steps.open_of(id).into_iter().chain([id]);
            let ranks = all.flat_map(|id| &self.jobs[&id].record.ranks);
            let (bytes, peak_bytes) = ranks.fold((0u64, 0u64), |(bytes, peak), rank| {
                let Usage { memory_bytes, peak_bytes, .. } = rank.usage;
                (bytes.saturating_add(memory_bytes), peak.saturating_add(peak_bytes))
            });
            let job = self.job(id);
            let spent = &mut job.record.edit_figures().spent;
            spent.cpu_ms = spent.cpu_ms.saturating_add(cpu_ms);
            spent.peak_bytes = spent.peak_bytes.max(peak_bytes);
            if let Some(limit) = job.spec.resources.memory_bytes.filter(|&limit| bytes > limit) {
                let (used, limit) = (bytes.div_ceil(1 << 20), limit >> 20);
                self.conclude(id, Failure::MemoryLimit { used, limit });
            }
        }
    }

    /// To be called while the rank still has its process.
    pub(super) fn account_for_death(&mut self, id: JobId, incarnation: Incarnation) {
        let (rank, now_ms) =
            (&self.jobs[&id].record.ranks[incarnation.rank.index()], self.now_ms());
        // If all ranks go back, that is what loses the work.
        let goes_alone =
            rank.pid.is_some() && self.jobs[&id].setback_of(incarnation.rank, false).is_none();
        let lost_ms = if goes_alone { now_ms.saturating_sub(rank.saved_ms) } else { 0 };
        self.job(id).mark(now_ms, What::Rank(incarnation.rank, Turn::Died { lost_ms }));
        self.charge(id, |spent| {
            spent.restarts += 1;
            spent.lost_work_ms += lost_ms;
        });
    }

    /// A member goes back with one that has died, whose restart is counted already.
    pub(super) fn account_for_going_back(&mut self, id: JobId, lost_ms: u64) {
        self.charge(id, |spent| spent.lost_work_ms += lost_ms);
    }

    pub(super) fn account_for_start(&mut self, id: JobId, incarnation: Incarnation) {
        let now_ms = self.now_ms();
        let rank = &mut self.job(id).edit().ranks[incarnation.rank.index()];
        let from_ms = std::mem::replace(&mut rank.saved_ms, now_ms);
        if incarnation.number.0 > 1 {
            self.charge(id, |spent| spent.excuse(from_ms, now_ms));
        }
    }

    /// All ranks are about to go back to the newest savepoint, or the start.
    pub(super) fn account_for_return(&mut self, id: JobId, cause: Setback) {
        let (now_ms, job) = (self.now_ms(), &self.jobs[&id]);
        let from_ms = job.record.spent.saved_ms;
        let lost_ms = now_ms.saturating_sub(from_ms) * u64::from(job.ranks());
        self.job(id).mark(now_ms, What::WentBack { cause: Some(cause), lost_ms });
        self.charge(id, |spent| {
            spent.excuse(from_ms, now_ms);
            spent.restarts += 1;
            spent.lost_work_ms += lost_ms;
        });
    }
}
