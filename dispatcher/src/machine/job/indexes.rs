//! Ways to the few open jobs that an event concerns, so that its cost does not grow with the queue.

use std::collections::BTreeSet;

use cmde_protocol::JobId;

use super::Job;

/// An account, a name, and a job that has both.
type Named = (String, String, JobId);

#[derive(Debug, Default, PartialEq)]
pub struct Indexes {
    /// Only a job that has had an attempt can hold room, devices or savepoints.
    pub begun: BTreeSet<JobId>,
    pub attached: BTreeSet<JobId>,
    /// Each job or task that is depended on, with a job that depends on it.
    dependents: BTreeSet<(JobId, JobId)>,
    names: BTreeSet<Named>,
}

fn named(job: &Job, id: JobId) -> Named {
    (job.spec.account.clone(), job.spec.name.clone(), id)
}

/// A task has its array's name and dependencies, and a step neither.
fn was_submitted(job: &Job) -> bool {
    job.id().task.is_none() && job.record.step().is_none()
}

impl Indexes {
    pub fn add(&mut self, job: &Job) {
        let id = job.id();
        self.begun.extend((job.array.is_none() && job.record.started_ms.is_some()).then_some(id));
        self.attached.extend(job.spec.attached.then_some(id));
        if was_submitted(job) {
            self.dependents.extend(job.spec.dependencies.iter().map(|on| (on.job, id)));
            self.names.insert(named(job, id));
        }
    }

    pub fn remove(&mut self, job: &Job) {
        let id = job.id();
        self.begun.remove(&id);
        self.attached.remove(&id);
        if was_submitted(job) {
            job.spec.dependencies.iter().for_each(|on| _ = self.dependents.remove(&(on.job, id)));
            self.names.remove(&named(job, id));
        }
    }

    /// The job or one of its tasks, each time with an open job that depends on that.
    pub fn dependents(&self, id: JobId) -> impl Iterator<Item = (JobId, JobId)> {
        let from_it = self.dependents.range((id, JobId::new(0))..).copied();
        from_it.take_while(move |(on, _)| id.and_tasks().contains(on))
    }

    /// The newest of the account's open jobs that have this one's name, and are older.
    pub fn earlier_namesake(&self, job: &Job) -> Option<JobId> {
        let [first, own] = [0, job.id().number].map(|number| named(job, JobId::new(number)));
        self.names.range(first..own).next_back().map(|(.., id)| *id)
    }
}
