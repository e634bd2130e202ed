//! The runs that a script starts with `srun`. A step outlives the loss of its script. An `srun` that
//! is restored, or that a replay starts again, has the same ticket, and by that finds its step, with
//! the output and the status that are stored.

use std::collections::BTreeSet;

use cmde_protocol::client::Follow;
use cmde_protocol::conduct::{Conduct, Reach, Signal};
use cmde_protocol::control::Order;
use cmde_protocol::job::{JobSpec, Resources, Terms};
use cmde_protocol::limits::FRAGMENT_BYTES;
use cmde_protocol::limits::SIGNALS;
use cmde_protocol::step::{Answer, Command, Options, Question, Ticket};
use cmde_protocol::{Incarnation, JobId, Role, SavepointId, codec, journal};

use super::Dispatcher;
use super::job::Srun;
use super::output::update;
use super::scheduler::{Demand, Room, Rooms};
use crate::records::{Failure, Kind, Phase, Step};

/// Leaves out the environment, some of which is another on each executor.
fn hash_of(command: &Command) -> u64 {
    let Command { program, arguments, directory, ranks, cores, container, input, .. } = command;
    let encoded = codec::encode(&(program, arguments, directory, ranks, cores, container, input));
    let mut first = [0; 8];
    blake3::Hasher::new().update(&encoded).finalize_xof().fill(&mut first);
    u64::from_le_bytes(first)
}

impl Dispatcher {
    pub(super) fn handle_question(
        &mut self,
        script: JobId,
        incarnation: Incarnation,
        mut question: Question,
    ) {
        let Question { ticket, serial, .. } = question;
        if let Some(errand) = question.more.errand.take() {
            let outcome = self.run_errand(script, ticket, errand, question.more.last_submitted);
            return self
                .answer_at_once(incarnation, Answer { ticket, serial, outcome, step: None });
        }
        let is_first = question.command.is_some();
        let known = self.steps.with_ticket(script, ticket);
        let step = match (known, question.command.take()) {
            (Some(id), command) => self.find_step_again(script, id, command, question.output),
            (None, Some(command)) if question.output == 0 => {
                // The script has got past the `srun` of each of these, or will never come to it.
                for open in self.steps.open_of(script) {
                    self.job(open).srun.reached_by = Some(incarnation);
                }
                self.begin_step(
                    script,
                    *command,
                    *question.more.options.take().unwrap_or_default(),
                    ticket,
                )
            }
            (None, _) => Err("the dispatcher no longer knows of its run".into()),
        };
        match step {
            Ok(id) => {
                if let Some(job) = self.jobs.get_mut(&id) {
                    let asked_ms = Some(self.timers.now_ms());
                    job.srun =
                        Srun { reached_by: Some(incarnation), asked_ms, taken: question.output };
                }
                self.jobs.is_open(id).then(|| self.pass_on(id, &mut question));
                if question.gives_up {
                    self.cancel_step(id, Failure::SrunEnded);
                }
                self.steps.ask(id, (incarnation, question, is_first));
            }
            Err(cause) => self.answer_at_once(
                incarnation,
                Answer { ticket, serial, outcome: Err(cause), step: None },
            ),
        }
    }

    fn answer_at_once(&mut self, script: Incarnation, answer: Answer) {
        if let Some((_, executor)) = self.jobs.current(script) {
            self.order(executor, Order::Step(script, Box::new(answer)));
        }
    }

    /// The input and the signals that an `srun` has for its step. What the step has had before is passed over.
    fn pass_on(&mut self, id: JobId, Question { ticket, more, .. }: &mut Question) {
        for (nth, &number) in (1..).zip(more.signals.iter().take(SIGNALS)) {
            self.signal(
                id,
                Signal {
                    number,
                    reach: Reach::All,
                    is_last: false,
                    ticket: ticket.0.wrapping_add(nth),
                },
            );
        }
        let Some((first, fragments)) = more.input.take() else { return };
        for (fragment, bytes) in (first..).zip(fragments) {
            self.jobs.is_open(id).then(|| self.handle_input(id, fragment, &bytes));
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
        let Some(record) = self.jobs.kept_record(id) else { return Ok(id) };
        let first = record.step().and_then(|step| step.command_hash);
        let failure = if first.zip(command).is_some_and(|(hash, again)| hash != hash_of(&again)) {
            Failure::OtherStep(id)
        } else if from < record.output.start.offset {
            Failure::StepOutputDropped(id)
        } else {
            return Ok(id);
        };
        self.conclude(script, failure.clone());
        Err(failure.to_string())
    }

    /// The output that one of the script's `srun`s has asked for cannot be read.
    pub fn handle_lost_output_of_step(&mut self, script: Incarnation, cause: String) {
        if let Some((id, _)) = self.jobs.current(script) {
            self.conclude(id, Failure::StepOutputLost(cause));
        }
    }

    /// How many ranks of so many cores the script holds room for.
    pub(super) fn room_for_a_step(&self, script: JobId, cores: u32) -> u32 {
        let Some(job) = self.jobs.get(&script) else { return 0 };
        let (held_ranks, held) = (job.spec.ntasks(), job.record.script_placements());
        // An executor that has just been lost is replaced, and still counts.
        if held.len() != held_ranks as usize {
            return held_ranks * job.spec.resources.cores_per_rank / cores;
        }
        let executors = Vec::from_iter(BTreeSet::from_iter(job.placements()));
        let demand = Demand {
            each: Room::new(cores, 0),
            executors,
            caps: None,
            ..self.capacity().demand(script)
        };
        Rooms::of(held, Room::of_rank(&job.spec)).placements(&demand)
    }

    fn begin_step(
        &mut self,
        script: JobId,
        command: Command,
        options: Options,
        ticket: Ticket,
    ) -> Result<JobId, String> {
        let command_hash = Some(hash_of(&command));
        let job = &self.jobs[&script];
        if !job.record.is_script() || job.is_stopping() {
            return Err(format!("job {script} is ending, or is no script"));
        } else if job.spec.inputs.is_some() != options.files.is_some() {
            return Err("the script's private directory has not come with its run".into());
        }
        let usual = job
            .spec
            .nodes
            .as_ref()
            .map_or(job.spec.resources.cores_per_rank, |nodes| nodes.cores_per_task);
        // More ranks than the script has tasks share out the cores of those, unless they have asked for their own.
        let fits = |&cores: &u32| {
            command.ranks.is_none_or(|ranks| ranks <= self.room_for_a_step(script, cores))
        };
        let cores = command.cores.or((1..=usual).rfind(fits)).unwrap_or(1).max(1);
        let most = self.room_for_a_step(script, cores);
        let ranks = command.ranks.unwrap_or(most.max(1));
        if ranks > most && !options.conduct.overlaps {
            return Err(format!(
                "job {script} holds room for {most} ranks of {cores} slots each, and {ranks} were asked for: submit it with a larger --ntasks or --cpus-per-task"
            ));
        }
        let is_pinned =
            job.spec.resources.is_pinned && job.spec.ntasks() > 1 && !options.conduct.overlaps;
        let number = self.steps.count_of(script);
        let Options { conduct, time_ms, warning, devices, has_more_input, files } = options;
        let mut spec = JobSpec {
            name: command.name,
            program: command.program,
            arguments: command.arguments,
            directory: command.directory,
            environment: command.environment,
            container: command.container,
            ranks,
            resources: Resources {
                cores_per_rank: cores,
                is_pinned,
                time_ms,
                devices,
                ..Resources::default()
            },
            conduct: Conduct { step: number, ..conduct },
            terms: Terms { warning, grace_ms: job.spec.terms.grace_ms, ..Terms::default() },
            inputs: files,
            chaos: Vec::new(),
            step_of: Some(script),
            dependencies: Vec::new(),
            outputs: Vec::new(),
            transcript: None,
            program_hash: None,
            universe_size: job.spec.universe_size.or(Some(most)),
            ..job.spec.clone()
        };
        if let Some(need) =
            spec.resources.devices.as_ref().filter(|_| !self.has_devices_for(script, &spec, &[]))
        {
            return Err(format!(
                "job {script} holds too little for a run that asks for {need}: submit it with a larger --gres"
            ));
        }
        let open = self.steps.open_of(script);
        let is_taken =
            |name: &_| open.iter().any(|step| self.jobs[step].spec.journal.as_ref() == Some(name));
        spec.journal =
            spec.journal.map(|own| journal::of_step(&own, is_taken, self.numbers.last_job));
        let uncut = job.saves.uncut().unwrap_or(SavepointId(self.numbers.last_savepoint.0 + 1));
        let step = Step { script, ticket, anchor_savepoint: uncut, command_hash, number };
        let id = self.enqueue(Kind::Step(step), spec, 0).map_err(|refusal| refusal.message)?;
        for (fragment, bytes) in (0..)
            .zip(command.input.chunks(FRAGMENT_BYTES).chain((!has_more_input).then_some(&[][..])))
        {
            self.handle_input(id, fragment, bytes);
        }
        Ok(id)
    }

    /// `rooms` are the script's. Steps that wait start in their order.
    pub(super) fn place_steps(&mut self, script: JobId, mut rooms: Rooms) {
        let mut steps = self.steps.open_of(script);
        for job in steps.iter().map(|id| &self.jobs[id]) {
            rooms.take(&job.placements(), Room::of_rank(&job.spec));
        }
        steps.sort_by_key(|id| self.jobs[id].record.current().is_none());
        let mut is_blocked = false;
        for &id in &steps {
            let mut demand = self.capacity().demand(id);
            demand.executors.retain(|executor| rooms.0.contains_key(executor));
            if *self.jobs[&id].record.phase() == Phase::Queued {
                let spec = &self.jobs[&id].spec;
                is_blocked |= !rooms.fits(&demand) || !self.has_devices_for(script, spec, &steps);
                let busy = (is_blocked && !spec.conduct.overlaps)
                    .then(|| format!("the slots of job {script} are in use"));
                match self.obstacle(id).or(busy) {
                    None if self.halt.is_some() || self.awaits_its_anchor(id, script) => {
                        is_blocked = true
                    }
                    Some(reason) => self.jobs[&id].keep_waiting(reason, self.timers.now_ms()),
                    None => self.begin_attempt(id),
                }
            }
            is_blocked |= !self.place_ranks(id, &demand, &mut rooms).1.is_empty();
        }
    }

    /// Without a savepoint that has its `srun`, a stop of the whole cluster would have the script
    /// do again what came before the step.
    fn awaits_its_anchor(&mut self, id: JobId, script: JobId) -> bool {
        let (step, started_ms) = (self.jobs[&id].record.step(), self.jobs[&id].record.started_ms);
        let has_store = self.members.has_any(Role::CheckpointServer);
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
        self.steps.settle_questions(|id, &(incarnation, ref question, is_first)| {
            let link =
                self.jobs.current(incarnation).and_then(|(_, host)| self.members.link_of(host));
            let Some(link) = link else { return true };
            let Question { ticket, serial, output, event, ref more, .. } = *question;
            let follow = Follow {
                job: id,
                output: Some(output),
                event,
                wait: !is_first,
                input_wanted: more.input_wanted,
                // What a script has been given is never withdrawn.
                rollbacks: u64::MAX,
                ..Follow::default()
            };
            let news = update(&self.jobs, link, &follow, Some((incarnation, ticket, serial)));
            news.map(|news| self.ready.sends.push(news)).is_some()
        });
    }

    fn cancel_step(&mut self, id: JobId, failure: Failure) {
        self.jobs.is_open(id).then(|| self.conclude(id, failure));
    }

    pub(super) fn end_steps(&mut self, script: JobId) {
        for id in self.steps.open_of(script) {
            self.cancel_step(id, Failure::ScriptEnded);
        }
        self.steps.forget(script);
    }

    /// An `srun` repeats its question all the while that it lives and its script runs. A script
    /// that has gone back may take any time to come to it again.
    pub(super) fn cancel_unattended_steps(&mut self) {
        let (now_ms, grace_ms) = (self.now_ms(), self.members.grace_ms());
        for (script, id) in self.steps.all_open() {
            let rank = self.jobs.get(&script).and_then(|job| job.record.ranks.first());
            let host = rank.and_then(|rank| rank.pid.and(rank.executor));
            let could_ask = host.is_some_and(|host| self.members.is_heard(host, now_ms));
            let reached_by = self.jobs[&id].srun.reached_by;
            let is_reached = reached_by.is_some_and(|by| self.jobs.current(by).is_some());
            let asked_ms = &mut self.job(id).srun.asked_ms;
            asked_ms.take_if(|_| !could_ask || !is_reached);
            if *asked_ms.get_or_insert(now_ms) + grace_ms <= now_ms {
                self.cancel_step(id, Failure::SrunGone);
            }
        }
    }
}
