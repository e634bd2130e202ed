//! What `sbatch`, `squeue`, `scancel` and `scontrol` ask from inside a script. They act for its account.

use cmde_protocol::client::Update;
use cmde_protocol::job::JobSpec;
use cmde_protocol::step::{Errand, Queue, Queued, Ticket};
use cmde_protocol::terminal::Stream;
use cmde_protocol::{JobId, Role, codec, journal};

use super::job::Job;
use super::{Dispatcher, no_such_job};
use crate::records::JobRecord;

impl Dispatcher {
    pub(super) fn run_errand(
        &mut self,
        script: JobId,
        Ticket(ticket): Ticket,
        errand: Errand,
        last_submitted: u64,
    ) -> Result<Update, String> {
        let own = self.jobs[&script].spec.clone();
        if own.script().is_none() {
            return Err(format!("job {script} is no script"));
        }
        let owned = |id: JobId| {
            let id = if self.jobs.record(id).is_some() { id } else { id.as_task() };
            self.is_owned_by(id, &own.account).then_some(id).ok_or_else(|| no_such_job(id))
        };
        let answer = match errand {
            Errand::Queue(also) => {
                let also = also.and_then(|id| owned(id).ok());
                let mut queue = self.queue_of(&own.account, also);
                let future = self.first_to_submit_again(script, last_submitted).unwrap_or(u64::MAX);
                let is_asked_for = |id: JobId| also.is_some_and(|also| also.number == id.number);
                queue.jobs.retain(|job| job.id.number < future || is_asked_for(job.id));
                codec::encode(&queue)
            }
            // A volunteer's machine must not be able to run what it likes in the user's name.
            _ if own.inputs.is_some() => {
                return Err("a script in a private directory cannot submit or cancel jobs: submit them all beforehand, with --dependency".into());
            }
            Errand::Submit(mut spec) => {
                for dependency in &mut spec.dependencies {
                    dependency.job = owned(dependency.job)?;
                }
                if own.oversubscribes {
                    let slots: u32 = self.members.up(Role::Executor).map(|one| one.slots).sum();
                    if spec.ntasks().saturating_mul(spec.resources.cores_per_rank) > slots {
                        return Err(format!(
                            "the job needs more than the {slots} slots of this private cluster: name a cluster"
                        ));
                    }
                    spec.resources.labels.clear();
                }
                let spec = JobSpec {
                    journal: own.journal.map(|beside| journal::fresh(&beside, ticket)),
                    entropy: blake3::keyed_hash(&own.entropy, &ticket.to_le_bytes()).into(),
                    account: own.account,
                    roams: own.roams,
                    oversubscribes: own.oversubscribes,
                    attached: false,
                    inputs: None,
                    ..*spec
                };
                let id = self.submit(spec, ticket, None).map_err(|refusal| refusal.message)?;
                self.jobs
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|job| job.edit().submitted_by = Some(script));
                codec::encode(&id)
            }
            Errand::Signal(id, signal) => {
                self.handle_signal(owned(id)?, signal).map(|()| Vec::new())?
            }
            Errand::Release(id) => {
                let id = owned(id)?;
                self.check_open(id).map(|()| self.resume(id)).map(|()| Vec::new())?
            }
        };
        Ok(Update {
            output: vec![(Stream::Stdout, answer.into())],
            next_output: 0,
            output_dropped: false,
            events: Vec::new(),
            next_event: 0,
            input_stored: 0,
            input_wanted: 0,
            exit_code: Some(0),
        })
    }

    /// The first job that an earlier incarnation of the script has submitted, and the present one has yet to.
    /// That and all later jobs are in the script's future, so its `scancel --name` must not find them.
    fn first_to_submit_again(&self, script: JobId, last_submitted: u64) -> Option<u64> {
        let newest_first = self.jobs.open().rev().map(|job| &*job.record);
        let is_later = |record: &&JobRecord| record.id.number > last_submitted;
        let later = newest_first.take_while(is_later).chain(self.jobs.ended().take_while(is_later));
        let own = later.filter(|record| record.submitted_by == Some(script));
        own.map(|record| record.id.number).min()
    }

    fn queue_of(&self, account: &str, also: Option<JobId>) -> Queue {
        let is_listed = |job: &&Job| job.spec.account == account && job.record.step().is_none();
        let entry = |job: &Job| Queued {
            id: job.id(),
            name: job.spec.name.clone(),
            is_running: job.record.current().is_some() || job.record.closing().is_some(),
            reason: job.record.reason.clone(),
            exit_code: None,
            run_ms: job.record.spent.run_ms_by(self.now_ms()),
            limit_ms: job.spec.resources.time_ms,
            left_ms: job.time_left_ms(self.now_ms()),
            nodes: job.spec.nodes.as_ref().map_or(1, |nodes| nodes.count),
            cores: job.spec.ntasks() * job.spec.resources.cores_per_rank,
            partition: job.spec.resources.labels.last().map_or("all".into(), |any| any.join(",")),
            directory: job.spec.directory.clone(),
            command: job.spec.command().into_iter().next().unwrap_or_default(),
        };
        // An array stands for the tasks that have yet to begin.
        let has_work = |job: &&Job| {
            job.array.is_none()
                || job.next_task().is_some()
                || job.record.is_suspended()
                || Some(job.id()) == also
        };
        let ended =
            also.and_then(|id| self.jobs.kept_record(id)).filter(|record| record.has_ended());
        let ended = ended.map(|record| Queued {
            id: record.id,
            name: record.name.clone(),
            exit_code: record.exit_code(),
            ..Queued::default()
        });
        Queue {
            jobs: self
                .jobs
                .open()
                .filter(is_listed)
                .filter(has_work)
                .map(entry)
                .chain(ended)
                .collect(),
            executors: self
                .members
                .up(Role::Executor)
                .map(|one| (one.slots, one.labels.clone()))
                .collect(),
        }
    }
}
