//! Taking a job in: whole, or not at all.

use cmde_protocol::client::{Refusal, Reply};
use cmde_protocol::job::{Dependency, JobSpec};
use cmde_protocol::limits::OPEN_JOBS;
use cmde_protocol::{JobId, LinkId};

use super::{Change, Dispatcher, Send, no_such_job};
use crate::records::{JobRecord, Kind};

impl Dispatcher {
    pub(super) fn submit(
        &mut self,
        spec: JobSpec,
        ticket: u64,
        link: Option<LinkId>,
    ) -> Result<JobId, Refusal> {
        // A submitter that has had no answer asks again.
        if let Some(id) = self.jobs.with_ticket(ticket) {
            return Ok(id);
        }
        if let Some(on) = spec.dependencies.iter().find(|on| self.jobs.record(on.job).is_none()) {
            return Err(format!("the dependency cannot be met: {}", no_such_job(on.job)).into());
        }
        let is_purged = |on: &&Dependency| {
            self.jobs.kept_record(JobId::new(on.job.number)).is_some_and(|record| record.is_purged)
        };
        if let Some(on) = spec.dependencies.iter().find(is_purged).filter(|_| spec.inputs.is_some())
        {
            return Err(format!(
                "the outputs of job {} have been purged: drop the dependency, and name them as --inputs",
                on.job
            ).into());
        }
        // A submitter that stays hears of a wait with the job's other events.
        let is_told_later = spec.attached;
        let id = self.enqueue(Kind::of(&spec), JobSpec { step_of: None, ..spec }, ticket)?;
        let capacity = self.capacity();
        let misfit = capacity.misfit(id, &capacity.demand(id), &capacity.present_rooms());
        self.look_back(id);
        let notice = match self.jobs.kept_record(id).filter(|record| record.has_ended()) {
            Some(record) => record.reason.clone(),
            None => misfit.map(|reason| format!("job {id} waits: {reason}")),
        };
        let notice = notice.filter(|_| !is_told_later).map(Reply::Notice);
        self.ready
            .sends
            .extend(link.zip(notice).map(|(link, notice)| Send::Link(link, notice.into())));
        self.jobs
            .get(&id)
            .is_some_and(|job| job.spec.terms.is_held && !job.has_an_outcome())
            .then(|| self.mark_suspended(id));
        Ok(id)
    }

    pub(super) fn enqueue(
        &mut self,
        kind: Kind,
        spec: JobSpec,
        ticket: u64,
    ) -> Result<JobId, Refusal> {
        spec.check()?;
        if spec.step_of.is_none() {
            self.chaos.check(&spec.chaos, &self.members)?;
        }
        if self.jobs.open().len() >= OPEN_JOBS {
            return Err(format!(
                "the queue holds its limit of {OPEN_JOBS} jobs: wait for some to end, or submit many as one array"
            ).into());
        }
        self.numbers.edit().last_job += 1;
        let id = JobId::new(self.numbers.last_job);
        let mut record =
            JobRecord::new(id, kind, spec.name.clone(), spec.account.clone(), self.now_ms());
        (record.ticket, record.dependencies) = (ticket, spec.dependencies.clone());
        self.ready.changes.push(Change::Submit(id, Box::new(spec.clone())));
        self.steps.note(&record);
        self.jobs.add(record, spec);
        self.scheduler.wake();
        Ok(id)
    }
}
