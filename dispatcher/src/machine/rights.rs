//! Who has to do with a job: the account that owns it, and the executors that it was given to.

use cmde_protocol::access::KeyId;
use cmde_protocol::{AttemptId, ComponentId, Incarnation, JobId, Role};

use super::{Dispatcher, Job};

impl Dispatcher {
    pub fn is_owned_by(&self, id: JobId, account: &str) -> bool {
        self.jobs.kept_record(JobId::new(id.number)).is_some_and(|record| record.account == account)
    }

    pub fn key_of(&self, component: ComponentId) -> Option<KeyId> {
        self.members.key_of(component)
    }

    /// The job that `incarnation` is the current incarnation in.
    pub fn job_of(&self, incarnation: Incarnation) -> Option<JobId> {
        self.jobs.current(incarnation).map(|(id, _)| id)
    }

    pub fn is_held_by(&self, incarnation: Incarnation, key: KeyId) -> bool {
        self.jobs.current(incarnation).and_then(|(_, executor)| self.key_of(executor)) == Some(key)
    }

    /// Whether an executor with this key has a rank that gets the outputs of `of`.
    pub fn is_needed_by(&self, of: JobId, key: KeyId) -> bool {
        let script =
            self.jobs.kept_record(of).and_then(|record| record.step()).map(|step| step.script);
        let depends = |job: &&Job| {
            Some(job.id()) == script || job.spec.dependencies.iter().any(|on| on.job == of)
        };
        let mut placed = self.jobs.running().filter(depends).flat_map(Job::placed);
        placed.any(|(incarnation, _)| self.is_held_by(incarnation, key))
    }

    pub(super) fn may_speak_of(&self, from: ComponentId, attempt: AttemptId) -> bool {
        let current = self.jobs.in_attempt(attempt).and_then(|id| self.jobs[&id].record.current());
        from.role == Role::ChannelMemory
            || current.is_some_and(|attempt| attempt.executors.contains(&from))
    }
}
