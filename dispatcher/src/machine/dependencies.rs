//! Jobs that wait for the end of others. One whose condition can no longer be met is cancelled.

use std::collections::VecDeque;

use cmde_protocol::JobId;
use cmde_protocol::job::{After, Dependency};
use cmde_protocol::status::JobState;

use super::Dispatcher;
use crate::records::{Failure, JobRecord};

pub(super) fn awaited(record: &JobRecord) -> Option<String> {
    let first = record.dependencies.first()?.job;
    Some(match record.dependencies.len() - 1 {
        0 => format!("it depends on job {first}"),
        others => format!("it depends on job {first} and {others} more"),
    })
}

impl Dispatcher {
    /// Takes note of the dependencies that had ended before the job was submitted.
    pub(super) fn look_back(&mut self, id: JobId) {
        let end = |dependency: &Dependency| {
            let state = self.jobs.record(dependency.job)?.state();
            state.has_ended().then_some((dependency.job, state))
        };
        let dependencies = &self.jobs[&id].record.dependencies;
        for (ended, state) in Vec::from_iter(dependencies.iter().filter_map(end)) {
            self.tell_dependent(id, ended, state);
        }
    }

    /// It works through a list, and not by recursion, since a chain of cancellations may be as long as the queue.
    pub(super) fn tell_dependents(&mut self) {
        let mut just_ended = VecDeque::from(self.jobs.take_just_ended());
        while let Some((ended, state)) = just_ended.pop_front() {
            for (on, id) in self.jobs.dependents(ended) {
                // An array's tasks have ended before it, so any that is still awaited never began.
                let state = if on == ended { state } else { JobState::Cancelled };
                self.tell_dependent(id, on, state);
            }
            just_ended.extend(self.jobs.take_just_ended());
        }
    }

    fn tell_dependent(&mut self, id: JobId, ended: JobId, end: JobState) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let settled = Vec::from_iter(job.edit().dependencies.extract_if(.., |on| on.job == ended));
        self.scheduler.wake();
        let unmet = if end == JobState::Completed { After::NotOk } else { After::Ok };
        if settled.iter().any(|on| on.after == unmet) {
            self.conclude(id, Failure::Dependency { job: ended, end });
        }
    }
}
