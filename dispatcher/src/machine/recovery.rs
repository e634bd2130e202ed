//! What happens when a rank, an executor or a whole attempt is lost.

use cmde_protocol::control::{Order, RankReport};
use cmde_protocol::job::exit_status;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::{AttemptId, ComponentId, ImageId, JobId, Life, Rank};

use super::{Change, Dispatcher};

/// Deaths in a row with no new image, message or line of output, after which a job is given up.
pub(super) const FRUITLESS_DEATHS: u32 = 10;
const ATTEMPTS: u32 = 10;

impl Dispatcher {
    /// The job that `life` is the current incarnation in, and the executor that has it.
    pub(super) fn current(&self, life: Life) -> Option<(JobId, ComponentId)> {
        let id = *self.running.get(&life.attempt)?;
        let rank = self.jobs[&id].record.ranks.get(life.rank.index())?;
        rank.executor
            .filter(|_| rank.incarnation == life.incarnation)
            .map(|executor| (id, executor))
    }

    pub(super) fn handle_rank_report(
        &mut self,
        executor: ComponentId,
        life: Life,
        report: RankReport,
    ) {
        let Some((id, _)) = self.current(life).filter(|(_, holder)| *holder == executor) else {
            return;
        };
        let (now_ms, rank) = (self.now_ms, life.rank);
        let job = self.job(id);
        match report {
            RankReport::Started { pid, image, replayed } => {
                let record = &mut job.edit().ranks[rank.index()];
                record.reason = None;
                // A lost executor cannot tell how far its ranks had got, but their logs can.
                if replayed > record.longest_replay {
                    (record.longest_replay, record.fruitless_deaths) = (replayed, 0);
                }
                if record.pid.replace(pid) != Some(pid) && life.incarnation.0 > 1 {
                    let origin = image.map_or("began again".into(), |image| {
                        format!("was restored from image {image}")
                    });
                    let message = format!(
                        "rank {rank} {origin} on {executor}, and replays {replayed} messages"
                    );
                    let event = job.note(now_ms, EventKind::RankRecovered, message);
                    (event.rank, event.executor) = (Some(rank.0), Some(executor.to_string()));
                    (event.image, event.replayed) =
                        (image.map(|image| image.to_string()), Some(replayed));
                }
            }
            RankReport::Waiting(reason) => {
                job.note(now_ms, EventKind::Waiting, format!("rank {rank} waits: {reason}")).rank =
                    Some(rank.0);
                job.edit().ranks[rank.index()].reason = Some(reason);
            }
            RankReport::Warning(message) => {
                job.note(now_ms, EventKind::Warning, message).rank = Some(rank.0)
            }
            RankReport::InputWanted(piece) => job.terminal.want_input(piece),
            RankReport::Failed { status, reason } => {
                self.vacate(life);
                self.conclude(id, JobState::Failed, status, reason, 0);
            }
            RankReport::Killed { progress } => {
                let event = job.note(
                    now_ms,
                    EventKind::RankKilled,
                    format!("rank {rank} was killed on {executor}"),
                );
                (event.rank, event.executor) = (Some(rank.0), Some(executor.to_string()));
                self.handle_death(id, life, progress);
            }
        }
    }

    /// Takes an incarnation off its executor, which frees the slot.
    pub(super) fn vacate(&mut self, life: Life) {
        let Some((id, executor)) = self.current(life) else { return };
        self.order(executor, Order::Forget(life));
        let record = &mut self.job(id).edit().ranks[life.rank.index()];
        (record.executor, record.pid) = (None, None);
        self.should_place = true;
    }

    fn handle_death(&mut self, id: JobId, life: Life, progress: u64) {
        self.vacate(life);
        let record = &mut self.job(id).edit().ranks[life.rank.index()];
        (record.sent, record.consumed) = Default::default();
        if progress > record.progress {
            (record.progress, record.fruitless_deaths) = (progress, 0);
        }
        record.fruitless_deaths += 1;
        if record.fruitless_deaths >= FRUITLESS_DEATHS {
            let reason = format!(
                "rank {} died {FRUITLESS_DEATHS} times with no progress: see whether it runs out of memory, or checkpoint more often",
                life.rank
            );
            self.conclude(id, JobState::Failed, exit_status::GAVE_UP, reason, 0);
        }
    }

    /// The executor has lost all its ranks but those in `kept`.
    pub(super) fn handle_executor_lost(&mut self, executor: ComponentId, kept: &[Life]) {
        for id in self.running.values().copied().collect::<Vec<_>>() {
            let now_ms = self.now_ms;
            let job = self.job(id);
            let lost = job
                .placed()
                .into_iter()
                .filter(|(life, holder)| *holder == executor && !kept.contains(life));
            let lost: Vec<Life> = lost.map(|(life, _)| life).collect();
            let ranks: Vec<String> = lost.iter().map(|life| life.rank.to_string()).collect();
            let message = match &ranks[..] {
                [] => continue,
                [rank] => format!("executor {executor} was lost, with rank {rank}"),
                ranks => format!("executor {executor} was lost, with ranks {}", ranks.join(", ")),
            };
            job.note(now_ms, EventKind::ExecutorLost, message).executor =
                Some(executor.to_string());
            lost.into_iter().for_each(|life| self.handle_death(id, life, 0));
        }
    }

    /// Squares what a joining executor holds with what it should hold.
    pub(super) fn reconcile(&mut self, executor: ComponentId, lives: &[Life]) {
        let mut kept = Vec::new();
        for &life in lives {
            match self.current(life) {
                Some((_, holder)) if holder == executor => kept.push(life),
                _ => self.order(executor, Order::Forget(life)),
            }
        }
        // Ranks of an attempt that is not open have yet to be sent.
        let unopened = self
            .jobs
            .values()
            .filter(|job| job.record.current.as_ref().is_some_and(|attempt| !attempt.is_open));
        kept.extend(unopened.flat_map(|job| job.placed()).map(|(life, _)| life));
        self.handle_executor_lost(executor, &kept);
    }

    pub(super) fn handle_images(
        &mut self,
        attempt: AttemptId,
        rank: Rank,
        kept: Vec<ImageId>,
        committed: u64,
    ) {
        let Some(&id) = self.running.get(&attempt) else { return };
        if let Some(record) = self.job(id).edit().ranks.get_mut(rank.index()) {
            if committed > record.checkpoints {
                (record.longest_replay, record.fruitless_deaths) = (0, 0);
            }
            (record.images, record.checkpoints) = (kept, committed);
            self.live_images_changed = true;
        }
    }

    pub(super) fn handle_channel_memory_lost(&mut self, server: ComponentId) {
        let plans = self.running.values().filter_map(|id| self.jobs[id].plan());
        let affected = plans.filter(|plan| plan.ring.iter().any(|member| member.id == server));
        for attempt in affected.map(|plan| plan.attempt).collect::<Vec<_>>() {
            self.begin_again(attempt, &format!("channel memory {server} was lost"));
        }
    }

    /// A clock reading that was not yet stable is the one cause that cmde can take away.
    pub(super) fn handle_divergence(&mut self, attempt: AttemptId, how: &str) {
        let Some(&id) = self.running.get(&attempt) else { return };
        if !std::mem::replace(&mut self.job(id).edit().hard_clocks, true) {
            return self.begin_again(attempt, &format!("a replay diverged: {how}"));
        }
        let reason = format!(
            "a replay diverged again: {how}; the program depends on something that is not logged, such as its process id or /dev/urandom"
        );
        self.conclude(id, JobState::Failed, exit_status::GAVE_UP, reason, 0);
    }

    /// Local recovery is impossible, so the job starts over and its output is made afresh.
    pub(super) fn begin_again(&mut self, attempt: AttemptId, cause: &str) {
        let Some(&id) = self.running.get(&attempt).filter(|id| !self.jobs[id].is_ending()) else {
            return;
        };
        if self.jobs[&id].record.attempt >= ATTEMPTS {
            return self.conclude(
                id,
                JobState::Failed,
                exit_status::GAVE_UP,
                format!("{cause}, in the last of {ATTEMPTS} attempts"),
                0,
            );
        }
        self.close_attempt(id);
        let now_ms = self.now_ms;
        let job = self.job(id);
        job.note(
            now_ms,
            EventKind::NewAttempt,
            format!("{cause}; the job begins again from its start, and so does its output"),
        );
        let record = job.edit();
        record.attempt += 1;
        record.ranks.clear();
        (record.output_start, record.attempt_output_start) = (record.output_end, record.output_end);
        let before = record.output_end;
        self.ready.changes.push(Change::DropOutput { job: id, before });
    }
}
