//! The runs that a script starts with `srun`. A step outlives the loss of its script. An `srun` that
//! is restored, or that a replay starts again, has the same ticket, and by that finds its step, with
//! the output and the status that are stored.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::client::Follow;
use cmde_protocol::control::Order;
use cmde_protocol::job::{JobSpec, Resources, exit_status};
use cmde_protocol::limits::PIECE_BYTES;
use cmde_protocol::status::JobState;
use cmde_protocol::step::{Answer, Command, NOT_IN_PRIVATE, Question, Ticket};
use cmde_protocol::{JobId, Life, Role, SavepointId, codec, journal};

use super::Dispatcher;
use super::rooms::{Demand, Room, Rooms};
use crate::records::{JobRecord, Step};

#[derive(Default)]
pub(super) struct Steps {
    /// By script. They are kept until that ends.
    known: BTreeMap<JobId, BTreeMap<Ticket, JobId>>,
    open: BTreeMap<JobId, BTreeSet<JobId>>,
    /// By step, those that wait for news. The first on a desk is answered at once, since each
    /// repetition of that costs an image.
    questions: BTreeMap<JobId, (Life, Question, bool)>,
}

impl Steps {
    pub fn note(&mut self, record: &JobRecord) {
        let Some(step) = record.step else { return };
        let open = self.open.entry(step.script).or_default();
        match record.state.has_ended() {
            true => open.remove(&record.id),
            false => open.insert(record.id),
        };
        self.known.entry(step.script).or_default().insert(step.ticket, record.id);
    }
}

/// Leaves out the environment, some of which is another on each executor.
fn hash_of(command: &Command) -> u64 {
    let Command { program, arguments, directory, ranks, cores, container, input, .. } = command;
    let encoded = codec::encode(&(program, arguments, directory, ranks, cores, container, input));
    let mut first = [0; 8];
    blake3::Hasher::new().update(&encoded).finalize_xof().fill(&mut first);
    u64::from_le_bytes(first)
}

impl Dispatcher {
    pub(super) fn open_steps(&self, script: JobId) -> Vec<JobId> {
        self.steps.open.get(&script).into_iter().flatten().copied().collect()
    }

    pub(super) fn handle_question(&mut self, script: JobId, life: Life, mut question: Question) {
        let (Question { ticket, serial, .. }, is_first) = (&question, question.command.is_some());
        let (ticket, serial) = (*ticket, *serial);
        let known = self.steps.known.get(&script).and_then(|known| known.get(&ticket));
        let step = match (known, question.command.take()) {
            (Some(&id), command) => self.find_step_again(script, id, command, question.output),
            (None, Some(command)) if question.output == 0 => {
                // The script has got past the `srun` of each of these, or will never come to it.
                for open in self.open_steps(script) {
                    self.job(open).reached_by = Some(life);
                }
                self.begin_step(script, *command, ticket)
            }
            (None, _) => Err("the dispatcher no longer knows of its run".into()),
        };
        match (step, self.current(life)) {
            (Ok(id), _) => {
                if let Some(job) = self.jobs.get_mut(&id) {
                    (job.reached_by, job.asked_ms) = (Some(life), Some(self.now_ms));
                    job.taken_by_script = question.output;
                }
                if question.gives_up {
                    self.cancel_step(id, "its srun was told to end");
                }
                self.steps.questions.insert(id, (life, question, is_first));
            }
            (Err(cause), Some((_, executor))) => {
                let answer = Answer { ticket, serial, outcome: Err(cause) };
                self.order(executor, Order::Step(life, Box::new(answer)));
            }
            (Err(_), None) => {}
        }
    }

    /// A script that cannot be given what it was given before fails, whatever it would make of a
    /// failed `srun`.
    fn find_step_again(
        &mut self,
        script: JobId,
        id: JobId,
        command: Option<Box<Command>>,
        from: u64,
    ) -> Result<JobId, String> {
        let Some(record) = self.kept_record(id) else { return Ok(id) };
        let first = record.step.and_then(|step| step.command_hash);
        let reason = if first.zip(command).is_some_and(|(hash, again)| hash != hash_of(&again)) {
            format!(
                "a replay of the script diverged: it asks for another run where it had started job {id}, which cannot be undone; submit it again"
            )
        } else if from < record.output.start.offset {
            format!(
                "the script has gone back, and job {id} has printed more than is kept for it: have that run write to a file"
            )
        } else {
            return Ok(id);
        };
        self.conclude(script, JobState::Failed, exit_status::GAVE_UP, reason.clone(), 0);
        Err(reason)
    }

    fn begin_step(
        &mut self,
        script: JobId,
        command: Command,
        ticket: Ticket,
    ) -> Result<JobId, String> {
        let command_hash = Some(hash_of(&command));
        let job = &self.jobs[&script];
        if job.spec.script().is_none() || job.is_ending() {
            return Err(format!("job {script} is ending, or is no script"));
        } else if job.spec.inputs.is_some() {
            return Err(NOT_IN_PRIVATE.into());
        }
        let (held_ranks, held_cores) = (job.spec.seats(), job.spec.resources.cores_per_rank);
        let cores = command.cores.unwrap_or(held_cores).max(1);
        let each = Room::new(cores, 0);
        let demand = Demand { each, ..self.demand(script) };
        let most = match job.record.seats.len() == held_ranks as usize {
            true => Rooms::of(&job.record.seats, Room::seat(&job.spec)).seats(&demand),
            false => held_ranks * held_cores / cores,
        };
        let ranks = command.ranks.unwrap_or(most.max(1));
        if ranks > most {
            return Err(format!(
                "job {script} holds room for {most} ranks of {cores} slots each, and {ranks} were asked for: submit it with a larger --ntasks or --cpus-per-task"
            ));
        }
        let is_pinned = job.spec.resources.is_pinned && held_ranks > 1;
        let mut spec = JobSpec {
            name: command.name,
            program: command.program,
            arguments: command.arguments,
            directory: command.directory,
            environment: command.environment,
            container: command.container,
            ranks,
            resources: Resources { cores_per_rank: cores, is_pinned, ..Resources::default() },
            step_of: Some(script),
            dependencies: Vec::new(),
            outputs: Vec::new(),
            transcript: None,
            program_hash: None,
            ..job.spec.clone()
        };
        spec.chaos.retain(|fault| held_ranks > 1 && fault.check_ranks(ranks).is_ok());
        let open = self.open_steps(script);
        let is_taken =
            |name: &_| open.iter().any(|step| self.jobs[step].spec.journal.as_ref() == Some(name));
        spec.journal =
            spec.journal.map(|own| journal::of_step(&own, is_taken, self.cluster.last_job));
        let uncut = job.saves.uncut().unwrap_or(SavepointId(self.cluster.last_savepoint.0 + 1));
        let id = self.enqueue(spec)?;
        self.job(id).record.step =
            Some(Step { script, ticket, anchor_savepoint: uncut, command_hash });
        self.steps.note(&self.jobs[&id].record);
        for (piece, bytes) in (0..).zip(command.input.chunks(PIECE_BYTES).chain([&[][..]])) {
            self.handle_input(id, piece, bytes);
        }
        Ok(id)
    }

    /// `rooms` are the script's. Steps that wait start in their order.
    pub(super) fn place_steps(&mut self, script: JobId, mut rooms: Rooms) {
        let mut steps = self.open_steps(script);
        for job in steps.iter().map(|id| &self.jobs[id]) {
            rooms.take(&job.seats(), Room::seat(&job.spec));
        }
        steps.sort_by_key(|id| self.jobs[id].record.current.is_none());
        let mut is_blocked = false;
        for id in steps {
            let demand = self.demand(id);
            if self.jobs[&id].record.state == JobState::Pending {
                is_blocked |= !rooms.fits(&demand);
                let busy = is_blocked.then(|| format!("the slots of job {script} are in use"));
                match self.obstacle(id).or(busy) {
                    None if self.awaits_its_anchor(id, script) => is_blocked = true,
                    Some(reason) => self.keep_waiting(id, reason),
                    None => self.begin_attempt(id),
                }
            }
            is_blocked |= !self.place_ranks(id, &demand, &mut rooms).1.is_empty();
        }
    }

    /// Without a savepoint that has its `srun`, a stop of the whole cluster would have the script
    /// do again what came before the step.
    fn awaits_its_anchor(&mut self, id: JobId, script: JobId) -> bool {
        let JobRecord { step, started_ms, .. } = self.jobs[&id].record;
        let has_store = self.up(Role::CheckpointServer).next().is_some();
        let saves = &mut self.job(script).saves;
        let waits = has_store
            && started_ms.is_none()
            && step.is_some_and(|step| !saves.is_past_waiting_for(step.anchor_savepoint));
        if waits {
            saves.hurry_unless_failing();
        }
        waits
    }

    pub(super) fn answer_steps(&mut self) {
        for (id, (life, question, is_first)) in std::mem::take(&mut self.steps.questions) {
            let link = self.current(life).and_then(|(_, host)| self.presence.get(&host)?.link);
            let Some(link) = link else { continue };
            let Question { ticket, serial, output, event, .. } = question;
            let follow = Follow {
                job: id,
                output: Some(output),
                event,
                wait: !is_first,
                // What it has been given is never withdrawn.
                rollbacks: u64::MAX,
                ..Follow::default()
            };
            match self.update(link, &follow, Some((life, ticket, serial))) {
                Some(update) => self.ready.sends.push(update),
                None => drop(self.steps.questions.insert(id, (life, question, is_first))),
            }
        }
    }

    fn cancel_step(&mut self, id: JobId, cause: &str) {
        if self.jobs.contains_key(&id) {
            let reason = format!("the run was cancelled, because {cause}");
            self.conclude(id, JobState::Cancelled, exit_status::CANCELLED, reason, 0);
        }
    }

    pub(super) fn end_steps(&mut self, script: JobId) {
        self.open_steps(script)
            .into_iter()
            .for_each(|id| self.cancel_step(id, "its script has ended"));
        self.steps.known.remove(&script);
    }

    /// An `srun` repeats its question all the while that it lives and its script runs. A script
    /// that has gone back may take any time to come to it again.
    pub(super) fn cancel_unattended_steps(&mut self) {
        self.steps.open.retain(|_, open| !open.is_empty());
        let (now_ms, grace_ms) = (self.now_ms, self.grace_ms());
        for (script, open) in self.steps.open.clone() {
            let rank = self.jobs.get(&script).and_then(|job| job.record.ranks.first());
            let host = rank.and_then(|rank| self.presence.get(&rank.pid.and(rank.executor)?));
            let could_ask = host.is_some_and(|presence| self.is_heard(presence));
            for id in open {
                let is_reached = self.jobs[&id].reached_by.and_then(|life| self.current(life));
                let asked_ms = &mut self.job(id).asked_ms;
                asked_ms.take_if(|_| !could_ask || is_reached.is_none());
                if *asked_ms.get_or_insert(now_ms) + grace_ms <= now_ms {
                    self.cancel_step(id, "its srun has gone");
                }
            }
        }
    }
}
