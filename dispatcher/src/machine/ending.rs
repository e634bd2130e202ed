//! A job's end.

use cmde_protocol::clause::Clause;
use cmde_protocol::control::Order;
use cmde_protocol::job::{OnDivergence, Usage, exit_status};
use cmde_protocol::piece::Mark;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::terminal::Exit;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{JobId, Life, Rank, Role};

use super::{Change, Dispatcher, Job};
use crate::records::Ending;

/// When one rank fails after `MPI_Finalize`, the others have this long to print and exit.
const FINALIZED_GRACE_MS: u64 = 500;
/// Stopped ranks have this long to deliver their last output.
const STOP_MS: u64 = 2_000;
/// Or this long, with the files of a private directory.
const STOP_WITH_FILES_MS: u64 = 60_000;

impl Dispatcher {
    /// The exit of an incarnation that has been replaced counts for nothing.
    pub(super) fn handle_exit(&mut self, life: Life, exit: Exit, finalized: bool, usage: Usage) {
        let Some((id, executor)) = self.current(life) else { return };
        self.note_usage(id, life, Usage { memory_bytes: 0, ..usage });
        self.note_scribe(id, executor);
        self.vacate(life);
        let (rank, now_ms) = (life.rank, self.now_ms);
        self.job(id).mark(now_ms, What::Rank(rank, Turn::Finished));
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
        let is_halted = job.record.tasks.as_ref().is_some_and(|tasks| tasks.halt.is_some());
        if job.is_ending() || is_halted || job.record.closing.is_some() {
            return;
        }
        let kind =
            if state == JobState::Cancelled { EventKind::Cancelled } else { EventKind::Failed };
        job.note(now_ms, kind, reason.clone());
        job.edit().reason = Some(reason);
        if job.array.is_some() {
            return self.halt_array(id, state, exit_code);
        }
        let stop_at_ms = now_ms + grace_ms;
        let stop_ms = if job.spec.inputs.is_some() { STOP_WITH_FILES_MS } else { STOP_MS };
        match &mut job.edit().current {
            Some(attempt) => {
                attempt.ending = Some(Ending {
                    state,
                    exit_code,
                    stop_at_ms: Some(stop_at_ms),
                    deadline_ms: stop_at_ms + stop_ms,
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
        self.end_steps(id);
        if !self.transcripts.contains_key(&id) {
            return self.close_without_files(id, state, exit_code);
        }
        let record = self.job(id).edit();
        (record.state, record.closing) = (JobState::Running, Some((state, exit_code)));
        record.seats.clear();
        self.should_place = true;
    }

    /// A job whose output is not in its files has not completed.
    pub(super) fn close_without_files(&mut self, id: JobId, state: JobState, exit_code: i32) {
        let (now_ms, job) = (self.now_ms, self.job(id));
        let Some(failure) = job.record.files.failure.clone() else {
            return self.retire(id, state, exit_code);
        };
        job.note(now_ms, EventKind::Failed, failure.clone());
        job.edit().reason.get_or_insert(failure);
        match state {
            JobState::Completed => self.retire(id, JobState::Failed, exit_status::GAVE_UP),
            state => self.retire(id, state, exit_code),
        }
    }

    /// The job has no attempt, and nothing more is to be done for it.
    pub(super) fn retire(&mut self, id: JobId, state: JobState, exit_code: i32) {
        let Some(mut job) = self.jobs.remove(&id) else { return };
        job.note_unused_faults(self.now_ms);
        self.ready.changes.extend(job.take_moments());
        let Job { mut record, saves, spec, array, .. } = job;
        self.transcripts.remove(&id);
        if let Some(journal) =
            spec.journal.filter(|_| record.started_ms.is_some() && array.is_none())
        {
            self.broadcast(Role::Executor, &Order::DiscardJournal(journal));
        }
        self.ready.changes.extend(saves.ids().map(Change::DropSavepoint));
        self.images.note_freed();
        (record.seats, record.closing, record.dependencies, record.faults) = Default::default();
        (record.files, record.output.passed_to_script) = Default::default();
        record.reason.take_if(|_| state == JobState::Completed);
        (record.state, record.exit_code, record.ended_ms) =
            (state, Some(exit_code), Some(self.now_ms));
        for rank in &mut record.ranks {
            (rank.executor, rank.pid, rank.images, rank.sent, rank.consumed) = Default::default();
            rank.is_replaying = false;
            if !rank.finished {
                rank.reason = Some("the job has ended".into());
            }
        }
        self.ready.changes.extend([Change::Job(Box::new(record.clone())), Change::DropInput(id)]);
        self.steps.note(&record);
        self.just_ended.push((id, state));
        self.count_ended_task(&record);
        match id.task {
            Some(_) => self.ended_tasks.insert(id, record),
            None => self.ended.insert(id, record),
        };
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
