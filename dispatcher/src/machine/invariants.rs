//! What holds after every event. The simulator and the tests check it.

use std::collections::BTreeSet;

use cmde_protocol::ring::{Copies, Plan};

use super::{Dispatcher, Job, Timer};
use crate::records::{CutOf, Kind, Phase, RankRecord, StoredOutput};

fn check_copies(Copies { holders, term, .. }: &Copies, plan: &Plan) {
    let servers = BTreeSet::from_iter(holders.iter().map(|holder| holder.server));
    assert_eq!(servers.len(), holders.len(), "a server has two copies of a channel");
    assert!(holders.first().is_none_or(|primary| primary.is_filled), "a primary is not filled");
    assert!(servers.is_empty() || *term <= plan.epoch, "a term is ahead of its epoch");
}

impl Dispatcher {
    /// Panics if the state is one that no order of events should lead to.
    pub fn check_invariants(&self) {
        self.members.check_invariants(&self.timers);
        self.jobs.check_invariants();
        self.scheduler.check_invariants(&self.jobs);
        for timer in self.timers.all() {
            if let Timer::Submitter(id) | Timer::SavepointServers(id) = timer {
                assert!(self.jobs.is_open(id), "{timer:?} has outlived its job");
            }
        }
        for id in self.transcripts.jobs() {
            assert!(self.jobs.is_open(id), "a job ends after its files");
        }
        for (script, step) in self.steps.all_open() {
            assert_eq!(self.jobs[&step].record.step().map(|step| step.script), Some(script));
        }
        for job in self.jobs.open() {
            self.check_phase(job);
            self.check_ranks(job);
            self.check_history(job);
        }
    }

    fn check_phase(&self, job: &Job) {
        let (id, record) = (job.id(), &job.record);
        let is_given = id.number <= self.numbers.last_job;
        assert!(is_given, "job {id} has a number that has not been given");
        assert_eq!(matches!(record.kind, Kind::Array(_)), job.array.is_some(), "job {id}");
        let has_its_array = id.array().is_none_or(|array| self.jobs.is_open(array));
        assert!(has_its_array, "task {id} has outlived its array");
        assert_eq!(record.current().is_some(), record.spent.running_since_ms.is_some(), "job {id}");
        match record.phase() {
            Phase::Running(attempt) | Phase::Stopping(attempt, _) => {
                let may_run = job.array.is_none() && record.dependencies.is_empty();
                assert!(may_run, "job {id} may not run");
                assert!(attempt.plan.attempt <= self.numbers.last_attempt, "job {id}");
                attempt.plan.channels.iter().for_each(|copies| check_copies(copies, &attempt.plan));
            }
            Phase::Closing(_) => {
                assert!(self.transcripts.is_open(id), "job {id} closes for nothing")
            }
            Phase::Queued | Phase::Suspended(_) => {
                assert!(!job.is_to_be_suspended(), "job {id} keeps a suspender waiting");
                assert!(!job.saves.is_under_way(), "job {id} takes a savepoint of no ranks");
                assert!(
                    job.groups.ids().next().is_none(),
                    "a cut of job {id} has outlived its attempt"
                );
            }
            Phase::Ended { .. } => unreachable!("job {id} is open"),
        }
    }

    fn check_ranks(&self, job: &Job) {
        let (id, Some(attempt)) = (job.id(), job.record.current()) else { return };
        let ranks = job.record.spawns.last().map_or(job.spec.ranks, |spawn| spawn.ranks.end);
        assert_eq!(
            (job.record.ranks.len() as u32, attempt.plan.ranks()),
            (ranks, ranks),
            "job {id}"
        );
        for (rank, record) in job.record.each_rank() {
            let RankRecord { executor, pid, finished, incarnation, member, .. } = record;
            if let Some(member) = member {
                let first = job.member(member.group).map(|first| first.group);
                assert!(
                    member.group <= rank && first == Some(member.group),
                    "rank {rank} of job {id} is in no group"
                );
                assert!(
                    !(member.is_going_back && pid.is_some()),
                    "rank {rank} of job {id} runs ahead of its group"
                );
                let is_kept = |cut: &CutOf| job.cut_ids().any(|kept| kept == cut.id);
                assert!(
                    member.cuts.iter().all(is_kept),
                    "a cut of rank {rank} of job {id} has been dropped"
                );
            }
            let Some(executor) = executor else {
                assert!(pid.is_none(), "rank {rank} of job {id} has a process and no executor");
                continue;
            };
            let is_started = !finished && incarnation.0 > 0;
            assert!(is_started, "rank {rank} of job {id} holds a slot for nothing");
            let is_up = self.members.is_up(*executor);
            assert!(is_up, "rank {rank} of job {id} is on {executor}, which is lost");
            let may_speak = attempt.executors.contains(executor);
            assert!(may_speak, "{executor} may not speak of its own rank");
        }
    }

    fn check_history(&self, job: &Job) {
        let (id, kept) = (job.id(), job.saves.kept());
        let StoredOutput { start, end, released, .. } = job.record.output;
        assert!(start.offset <= end.offset, "job {id} has dropped more than it has printed");
        let is_stored = |stream: usize| released.lengths[stream] <= end.lengths[stream];
        assert!(is_stored(0) && is_stored(1), "job {id} has released output that is not stored");
        assert!(kept.is_sorted_by_key(|savepoint| savepoint.id), "job {id}");
        for savepoint in kept {
            assert!(savepoint.id <= self.numbers.last_savepoint && savepoint.job == id, "job {id}");
            let parts = savepoint.parts.len();
            assert_eq!(parts, savepoint.printed.len(), "a savepoint of job {id} lacks a rank");
            let saved_bytes = savepoint.output().bytes();
            assert!(saved_bytes <= end.bytes(), "job {id} has withdrawn saved output");
        }
    }
}
