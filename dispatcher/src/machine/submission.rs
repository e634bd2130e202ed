//! Taking a job in: whole, or not at all.

use cmde_protocol::client::Reply;
use cmde_protocol::job::{Dependency, JobSpec};
use cmde_protocol::limits::OPEN_JOBS;
use cmde_protocol::{JobId, LinkId};

use super::clients::no_such_job;
use super::{Change, Dispatcher, Job, Send};
use crate::records::{JobRecord, Tasks};

impl Dispatcher {
    pub(super) fn submit(
        &mut self,
        spec: JobSpec,
        ticket: u64,
        link: LinkId,
    ) -> Result<JobId, String> {
        // A submitter that has had no answer asks again.
        if let Some(&id) = self.tickets.get(&ticket) {
            return Ok(id);
        }
        if let Some(unknown) = spec.dependencies.iter().find(|on| self.record(on.job).is_none()) {
            return Err(format!("the dependency cannot be met: {}", no_such_job(unknown.job)));
        }
        let is_purged = |on: &&Dependency| {
            self.kept_record(JobId::new(on.job.number)).is_some_and(|record| record.is_purged)
        };
        if let Some(on) = spec.dependencies.iter().find(is_purged).filter(|_| spec.inputs.is_some())
        {
            return Err(format!(
                "the outputs of job {} have been purged: drop the dependency, and name them as --inputs",
                on.job
            ));
        }
        // One that stays hears of it with the job's other events.
        let is_told_later = spec.attached;
        let id = self.enqueue(JobSpec { step_of: None, ..spec })?;
        self.job(id).record.ticket = ticket;
        self.tickets.insert(ticket, id);
        let misfit = self.misfit(id, &self.demand(id), &self.present_rooms());
        self.look_back(id);
        let notice = match self.ended.get(&id) {
            Some(record) => record.reason.clone(),
            None => misfit.map(|reason| format!("job {id} waits: {reason}")),
        };
        let notice = notice.filter(|_| !is_told_later).map(Reply::Notice);
        self.ready.sends.extend(notice.map(|notice| Send::Link(link, notice.into())));
        Ok(id)
    }

    pub(super) fn enqueue(&mut self, spec: JobSpec) -> Result<JobId, String> {
        spec.check()?;
        if spec.step_of.is_none() {
            self.check_faults(&spec.chaos)?;
        }
        if self.jobs.len() >= OPEN_JOBS {
            return Err(format!(
                "the queue holds its limit of {OPEN_JOBS} jobs: wait for some to end, or submit many as one array"
            ));
        }
        self.cluster.last_job += 1;
        let id = JobId::new(self.cluster.last_job);
        let total = spec.array.as_ref().map(|array| array.numbers.count());
        let record = JobRecord {
            id,
            name: spec.name.clone(),
            account: spec.account.clone(),
            submitted_ms: self.now_ms,
            attempt: 1,
            dependencies: spec.dependencies.clone(),
            tasks: total.map(|total| Tasks { total, ..Tasks::default() }),
            ..JobRecord::default()
        };
        self.ready.changes.push(Change::Submit(id, Box::new(spec.clone())));
        self.jobs.insert(id, Job { is_dirty: true, ..Job::new(record, spec) });
        (self.cluster_is_dirty, self.should_place) = (true, true);
        Ok(id)
    }
}
