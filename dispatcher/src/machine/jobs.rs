//! A job's submission and its end.

use cmde_protocol::clause::Clause;
use cmde_protocol::control::Order;
use cmde_protocol::job::{JobSpec, OnDivergence, exit_status};
use cmde_protocol::limits::OPEN_JOBS;
use cmde_protocol::piece::Mark;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::terminal::Exit;
use cmde_protocol::{JobId, Life, Rank, Role};

use super::{Change, Dispatcher, Job};
use crate::records::{Ending, JobRecord};

/// When one rank fails after `MPI_Finalize`, the others have this long to print and exit.
const FINALIZED_GRACE_MS: u64 = 500;
/// Stopped ranks have this long to deliver their last output.
const STOP_MS: u64 = 2_000;

impl Dispatcher {
    pub(super) fn submit(&mut self, spec: JobSpec, ticket: u64) -> Result<JobId, String> {
        // A submitter that has had no answer asks again.
        let mut known = self
            .jobs
            .values()
            .map(|job| &job.record)
            .chain(self.ended.values().rev().take(OPEN_JOBS));
        if let Some(record) = known.find(|record| record.ticket == ticket) {
            return Ok(record.id);
        }
        spec.check()?;
        self.check_targets(&spec)?;
        if self.jobs.len() >= OPEN_JOBS {
            return Err(format!(
                "the queue holds its limit of {OPEN_JOBS} jobs: wait for some to end"
            ));
        }
        if !spec.chaos.is_empty() && !self.settings.allows_chaos {
            return Err(
                "this cluster takes no injected faults: start its dispatcher with --allow-chaos"
                    .into(),
            );
        }
        self.cluster.last_job.0 += 1;
        let id = self.cluster.last_job;
        let record = JobRecord {
            id,
            ticket,
            name: spec.name.clone(),
            state: JobState::Pending,
            reason: None,
            exit_code: None,
            submitted_ms: self.now_ms,
            started_ms: None,
            ended_ms: None,
            attempt: 1,
            current: None,
            fruitless_attempts: 0,
            savepoints: 0,
            hard_clocks: false,
            cpu: Default::default(),
            has_strayed: false,
            ranks: Vec::new(),
            events: Default::default(),
            events_dropped: 0,
            output_start: 0,
            output_end: 0,
            attempt_output_start: 0,
            input_end: Default::default(),
            input_bytes: 0,
            faults_due_ms: Vec::new(),
        };
        self.ready.changes.push(Change::Submit(id, Box::new(spec.clone())));
        self.jobs.insert(id, Job { is_dirty: true, ..Job::new(record, spec) });
        (self.cluster_is_dirty, self.should_place) = (true, true);
        Ok(id)
    }

    /// The exit of an incarnation that has been replaced counts for nothing.
    pub(super) fn handle_exit(&mut self, life: Life, exit: Exit, finalized: bool) {
        let Some((id, executor)) = self.current(life) else { return };
        self.vacate(life);
        let rank = life.rank;
        let record = &mut self.job(id).edit().ranks[rank.index()];
        (record.finished, record.reason) = (true, Some(format!("it has ended, on {executor}")));
        let (status, reason) = match exit {
            Exit::Code(0) | Exit::Stopped => return self.complete_if_finished(id, life),
            Exit::Code(code) => (code, format!("rank {rank} exited with status {code}")),
            Exit::Signal(signal) => (
                exit_status::SIGNAL + signal,
                format!("rank {rank} was ended by {}", signal_name(signal)),
            ),
            // An exit status has eight bits, and a failure must not come out as success.
            Exit::Aborted(code) => (
                if code != 0 && code & 0xff == 0 { 1 } else { code & 0xff },
                format!("rank {rank} aborted the job with code {code}"),
            ),
            Exit::Unfinalized => (1, format!("rank {rank} exited without calling MPI_Finalize")),
        };
        self.conclude(
            id,
            JobState::Failed,
            status,
            reason,
            if finalized { FINALIZED_GRACE_MS } else { 0 },
        );
    }

    fn complete_if_finished(&mut self, id: JobId, last: Life) {
        let job = &self.jobs[&id];
        if job.is_ending() || !job.record.ranks.iter().all(|rank| rank.finished) {
            return self.look_for_deadlock(id);
        }
        let tallies: Vec<Tally> =
            job.record.ranks.iter().map(|rank| (&rank.sent[..], &rank.consumed[..])).collect();
        match disagreement(&tallies, true).filter(|_| Clause::AgreeAtEnd.holds()) {
            None => self.finish(id, JobState::Completed, 0),
            Some(how) if job.spec.on_divergence == OnDivergence::Ignore => {
                self.handle_strayed(last.attempt, &how);
                self.finish(id, JobState::Completed, 0)
            }
            Some(how) => self.handle_divergence(last.attempt, &how),
        }
    }

    /// Settles that the job will not complete. The first cause stands.
    pub(super) fn conclude(
        &mut self,
        id: JobId,
        state: JobState,
        exit_code: i32,
        reason: String,
        grace_ms: u64,
    ) {
        let now_ms = self.now_ms;
        let job = self.job(id);
        if job.is_ending() {
            return;
        }
        let kind =
            if state == JobState::Cancelled { EventKind::Cancelled } else { EventKind::Failed };
        job.note(now_ms, kind, reason.clone());
        job.edit().reason = Some(reason);
        let stop_at_ms = now_ms + grace_ms;
        match &mut job.edit().current {
            Some(attempt) => {
                attempt.ending = Some(Ending {
                    state,
                    exit_code,
                    stop_at_ms: Some(stop_at_ms),
                    deadline_ms: stop_at_ms + STOP_MS,
                })
            }
            None => self.finish(id, state, exit_code),
        }
    }

    pub(super) fn advance_ending(&mut self, id: JobId) {
        let now_ms = self.now_ms;
        let job = self.job(id);
        if !job.is_ending() {
            return;
        }
        let placed = job.placed();
        let Some(attempt) = &mut job.record.current else { return };
        let Some(ending) = &mut attempt.ending else { return };
        if placed.is_empty() || ending.deadline_ms <= now_ms {
            let (state, exit_code) = (ending.state, ending.exit_code);
            self.finish(id, state, exit_code);
        } else if ending.stop_at_ms.take_if(|at| *at <= now_ms).is_some() {
            placed.into_iter().for_each(|(life, executor)| self.order(executor, Order::Stop(life)));
        }
    }

    fn finish(&mut self, id: JobId, state: JobState, exit_code: i32) {
        self.close_attempt(id);
        self.answer_suspenders(id, Err(format!("job {id} has ended before it could be suspended")));
        let Some(Job { mut record, saves, spec, .. }) = self.jobs.remove(&id) else { return };
        if let Some(journal) = spec.journal.filter(|_| record.started_ms.is_some()) {
            self.broadcast(Role::Executor, &Order::DiscardJournal(journal));
        }
        self.ready.changes.extend(saves.ids().map(Change::DropSavepoint));
        self.images.has_changed = true;
        (record.state, record.exit_code, record.ended_ms) =
            (state, Some(exit_code), Some(self.now_ms));
        for rank in &mut record.ranks {
            (rank.executor, rank.pid, rank.images, rank.sent, rank.consumed) = Default::default();
            if !rank.finished {
                rank.reason = Some("the job has ended".into());
            }
        }
        self.ready.changes.extend([Change::Job(Box::new(record.clone())), Change::DropInput(id)]);
        self.ended.insert(id, record);
        self.should_place = true;
    }
}

/// What one rank has sent and consumed, each in order of peer.
pub(super) type Tally<'a> = (&'a [(Rank, Mark)], &'a [(Rank, Mark)]);

/// How what a rank consumed differs from what was sent to it, if it does. A rank may leave messages
/// unreceived; their hashes were compared in its channel.
pub(super) fn disagreement(tallies: &[Tally], compares_hashes: bool) -> Option<String> {
    for (receiver, (_, all_consumed)) in (0..).map(Rank).zip(tallies) {
        for (sender, consumed) in *all_consumed {
            let all_sent = tallies.get(sender.index()).map_or(&[][..], |(sent, _)| sent);
            let place = all_sent.binary_search_by_key(&receiver, |(rank, _)| *rank);
            let sent = place.map(|place| all_sent[place].1).unwrap_or_default();
            if consumed.next > sent.next {
                return Some(format!(
                    "rank {sender} ended without sending rank {receiver} message {}, which it had sent before",
                    sent.next
                ));
            }
            if compares_hashes && consumed.next == sent.next && consumed.hash != sent.hash {
                return Some(format!(
                    "what rank {sender} sent to rank {receiver} is not what it had sent before, by message {}",
                    sent.next.saturating_sub(1)
                ));
            }
        }
    }
    None
}

fn signal_name(signal: i32) -> String {
    let name = match signal {
        2 => "SIGINT",
        4 => "SIGILL",
        6 => "SIGABRT",
        7 => "SIGBUS",
        8 => "SIGFPE",
        11 => "SIGSEGV",
        13 => "SIGPIPE",
        15 => "SIGTERM",
        _ => return format!("signal {signal}"),
    };
    format!("signal {signal} ({name})")
}
