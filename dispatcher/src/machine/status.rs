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
                    ..job_status(record)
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
        Ok(Status { components, jobs: records.into_iter().map(job_status).collect() })
    }
}

fn component(member: &MemberRecord) -> ComponentStatus {
    ComponentStatus {
        id: member.id.to_string(),
        role: member.id.role,
        host: member.host.clone(),
        pid: member.pid,
        state: if member.is_up { ComponentState::Up } else { ComponentState::Lost },
        slots: (member.id.role == Role::Executor).then_some(member.slots),
    }
}

fn job_status(record: &JobRecord) -> JobStatus {
    let rank_status = |(rank, own): (u32, &RankRecord)| {
        let owner = Owner::Rank(Rank(rank));
        let copies = record
            .current
            .iter()
            .flat_map(|attempt| [Some(attempt.plan.primary(owner)), attempt.plan.mirror(owner)]);
        RankStatus {
            rank,
            executor: own.executor.map(|executor| executor.to_string()),
            pid: own.pid,
            incarnation: own.incarnation.0,
            checkpoints: own.checkpoints,
            channel: copies.flatten().map(|server| server.id.to_string()).collect(),
            finished: own.finished,
            reason: own.reason.clone(),
        }
    };
    JobStatus {
        id: record.id.to_string(),
        name: record.name.clone(),
        state: record.state,
        reason: record.reason.clone(),
        attempt: record.attempt,
        savepoints: 0,
        exit_code: record.exit_code,
        submitted_ms: record.submitted_ms,
        started_ms: record.started_ms,
        ended_ms: record.ended_ms,
        ranks: (0..).zip(&record.ranks).map(rank_status).collect(),
        events: Vec::new(),
    }
}
