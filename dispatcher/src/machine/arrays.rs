//! An array is one job in the queue, however many tasks it has. Each task becomes a job of its own
//! when there is room for it.

use cmde_protocol::JobId;
use cmde_protocol::job::{JobSpec, exit_status};
use cmde_protocol::limits::OPEN_JOBS;
use cmde_protocol::status::{EventKind, JobState, TaskCounts};

use super::{Dispatcher, Job};
use crate::records::JobRecord;

impl Job {
    /// The number of the task that is to begin next, if one may.
    pub(super) fn next_task(&self) -> Option<u32> {
        let (array, tasks) = (self.array.as_ref()?, self.record.tasks.as_ref()?);
        let first = array.numbers.first_from(tasks.next);
        std::iter::successors(first, |task| array.numbers.first_from(task + 1))
            .find(|task| !tasks.withdrawn.contains(task))
            .filter(|_| tasks.halt.is_none() && self.record.state != JobState::Suspended)
    }
}

impl Dispatcher {
    pub(super) fn spec_of_task(&self, id: JobId) -> Option<JobSpec> {
        let job = self.jobs.get(&id.array()?)?;
        Some(job.array.as_ref()?.task(&job.spec, id))
    }

    pub(super) fn open_tasks(&self, array: JobId) -> impl Iterator<Item = JobId> {
        self.jobs.range(array.family()).map(|(id, _)| *id).filter(move |id| *id != array)
    }

    pub(super) fn task_counts(&self, record: &JobRecord) -> Option<TaskCounts> {
        let tasks = record.tasks.as_ref()?;
        let (total, completed, failed) = (tasks.total, tasks.completed, tasks.failed);
        let running = self.open_tasks(record.id).count() as u32;
        let not_started = total - completed - failed - running;
        Some(TaskCounts { total, not_started, running, completed, failed })
    }

    pub(super) fn throttle(&self, id: JobId) -> Option<String> {
        let at_once = self.jobs[&id].array.as_ref()?.at_once?;
        let is_full = self.open_tasks(id).count() >= at_once as usize;
        is_full.then(|| format!("it runs at most {at_once} tasks at once"))
    }

    /// What stands for a task that has no record: it has not begun, or never will.
    pub(super) fn unbegun_task(&self, id: JobId) -> Option<JobRecord> {
        let array = self.kept_record(id.array()?).filter(|array| array.tasks.is_some())?;
        let record = JobRecord {
            id,
            name: array.name.clone(),
            account: array.account.clone(),
            submitted_ms: array.submitted_ms,
            attempt: 1,
            ..JobRecord::default()
        };
        let Some(job) = self.jobs.get(&array.id) else {
            let (state, exit_code) = (JobState::Cancelled, Some(exit_status::CANCELLED));
            let reason = Some("its array has ended without running such a task".into());
            return Some(JobRecord { state, exit_code, reason, ..record });
        };
        let reason = array.reason.clone().or(Some("it waits for its turn in the array".into()));
        job.array.as_ref()?.numbers.contains(id.task?).then_some(JobRecord { reason, ..record })
    }

    fn make_task(&mut self, id: JobId) -> Option<()> {
        let record = JobRecord { reason: None, ..self.unbegun_task(id)? };
        self.jobs.insert(id, Job::new(record, self.spec_of_task(id)?));
        Some(())
    }

    /// Makes the next task a job. `None` if this is no array.
    pub(super) fn begin_task(&mut self, array: JobId) -> Option<JobId> {
        let (now_ms, task) = (self.now_ms, self.jobs[&array].next_task()?);
        self.make_task(array.with_task(task))?;
        let record = self.job(array).edit();
        (record.state, record.reason) = (JobState::Running, None);
        record.started_ms.get_or_insert(now_ms);
        let tasks = record.tasks.as_mut()?;
        (tasks.next, tasks.withdrawn) = (task + 1, tasks.withdrawn.split_off(&task));
        Some(array.with_task(task))
    }

    /// Makes a task that has not begun a job, for the caller to cancel.
    pub(super) fn withdraw_task(&mut self, id: JobId) -> Result<(), String> {
        let (Some(array), Some(task)) = (id.array(), id.task) else { return Ok(()) };
        let Some(tasks) = &mut self.job(array).edit().tasks else { return Ok(()) };
        if tasks.withdrawn.len() >= OPEN_JOBS {
            return Err(format!(
                "{OPEN_JOBS} of its tasks are cancelled already: cancel all of {array}"
            ));
        }
        tasks.withdrawn.insert(task);
        self.make_task(id);
        Ok(())
    }

    /// No more tasks begin, and those that have are ended.
    pub(super) fn halt_array(&mut self, array: JobId, state: JobState, exit_code: i32) {
        if let Some(tasks) = &mut self.job(array).edit().tasks {
            tasks.halt = Some((state, exit_code));
        }
        for id in Vec::from_iter(self.open_tasks(array)) {
            self.conclude(id, state, exit_code, "its array was cancelled".into(), 0);
        }
        self.finish_array_if_done(array);
    }

    pub(super) fn count_ended_task(&mut self, ended: &JobRecord) {
        let (Some(array), Some(task)) = (ended.id.array(), ended.id.task) else { return };
        let record = self.job(array).edit();
        record.spent.add(&ended.spent);
        record.has_strayed |= ended.has_strayed;
        let Some(tasks) = &mut record.tasks else { return };
        if ended.state == JobState::Completed {
            tasks.completed += 1;
        } else {
            tasks.failed += 1;
            let (exit_code, reason) = (ended.exit_code.unwrap_or(1), ended.reason.clone());
            let failure = Some((task, ended.state, exit_code, reason.unwrap_or_default()));
            tasks.first_failure = tasks.first_failure.take().into_iter().chain(failure).min();
        }
        self.finish_array_if_done(array);
    }

    fn finish_array_if_done(&mut self, id: JobId) {
        let Some(tasks) = self.jobs.get(&id).and_then(|job| job.record.tasks.clone()) else {
            return;
        };
        let is_done = tasks.halt.is_some() || tasks.completed + tasks.failed == tasks.total;
        if !is_done || self.open_tasks(id).next().is_some() {
            return;
        }
        let (state, exit_code) = match (tasks.halt, tasks.first_failure) {
            (Some(end), _) => end,
            (None, None) => (JobState::Completed, 0),
            (None, Some((task, state, exit_code, cause))) => {
                let reason = format!(
                    "{} of {} tasks did not complete, first {id}_{task}: {cause}; `cmde tasks {id}` lists them, and `cmde rerun {id}` runs them again",
                    tasks.failed, tasks.total
                );
                let (now_ms, job) = (self.now_ms, self.job(id));
                job.note(now_ms, EventKind::Failed, reason.clone());
                job.edit().reason = Some(reason);
                (state, exit_code)
            }
        };
        self.retire(id, state, exit_code);
    }
}
