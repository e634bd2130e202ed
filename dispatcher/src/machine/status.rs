//! The cluster and its jobs, as users see them.

use cmde_protocol::status::{ComponentState, ComponentStatus, JobStatus, RankStatus, Status};
use cmde_protocol::{JobId, Owner, Rank, Role};

use super::Dispatcher;
use super::clients::no_such_job;
use crate::records::{JobRecord, MemberRecord, RankRecord};

/// A listing has every open job, and the newest ended ones up to this many jobs and ranks together.
/// Any job can still be asked for by its id.
const ENDED_ROWS_LISTED: usize = 20_000;

impl Dispatcher {
    pub(super) fn status(&self, job: Option<JobId>) -> Result<Status, String> {
        let components = self.cluster.members.iter().map(component).collect();
        if let Some(id) = job {
            let record = self.record(id).ok_or_else(|| no_such_job(id))?;
            return Ok(Status {
                components,
                jobs: vec![JobStatus {
                    events: record.events.iter().cloned().collect(),
                    ..self.job_status(record)
                }],
            });
        }
        let mut rows = 0;
        let ended = self.ended.values().rev().take_while(|record| {
            rows += 1 + record.ranks.len();
            rows <= ENDED_ROWS_LISTED
        });
        let mut records: Vec<&JobRecord> =
            ended.chain(self.jobs.values().map(|job| &job.record)).collect();
        records.sort_by_key(|record| record.id);
        Ok(Status {
            components,
            jobs: records.into_iter().map(|record| self.job_status(record)).collect(),
        })
    }

    fn job_status(&self, record: &JobRecord) -> JobStatus {
        let warnings =
            self.jobs.get(&record.id).map(|job| job.warnings.clone()).unwrap_or_default();
        job_status(record, warnings)
    }
}

fn component(member: &MemberRecord) -> ComponentStatus {
    ComponentStatus {
        id: member.id.to_string(),
        role: member.id.role,
        host: member.host.clone(),
        pid: member.pid,
        state: match member.drain_until_ms {
            _ if !member.is_up => ComponentState::Lost,
            Some(_) => ComponentState::Draining,
            None => ComponentState::Up,
        },
        slots: (member.id.role == Role::Executor).then_some(member.slots),
    }
}

fn job_status(record: &JobRecord, mut warnings: Vec<String>) -> JobStatus {
    let rank_status = |(rank, own): (u32, &RankRecord)| {
        let owner = Owner::Rank(Rank(rank));
        let copies = record.current.iter().filter_map(|attempt| attempt.plan.copies(owner));
        RankStatus {
            rank,
            executor: own.executor.map(|executor| executor.to_string()),
            pid: own.pid,
            incarnation: own.incarnation.0,
            checkpoints: own.checkpoints,
            channel: copies
                .flat_map(|copies| copies.filled())
                .map(|server| server.to_string())
                .collect(),
            finished: own.finished,
            reason: own.reason.clone(),
        }
    };
    if record.has_strayed {
        warnings.push("a divergence was ignored, so the result may be wrong".into());
    }
    JobStatus {
        id: record.id.to_string(),
        name: record.name.clone(),
        state: record.state,
        reason: record.reason.clone(),
        attempt: record.attempt,
        savepoints: record.savepoints,
        warnings,
        exit_code: record.exit_code,
        submitted_ms: record.submitted_ms,
        started_ms: record.started_ms,
        ended_ms: record.ended_ms,
        ranks: (0..).zip(&record.ranks).map(rank_status).collect(),
        events: Vec::new(),
    }
}
