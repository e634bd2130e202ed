//! The runs that a script starts with `srun`. A step outlives the loss of its script: the script's
//! image is taken as each step begins, so the restored `srun` finds the step again by its ticket.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::client::Follow;
use cmde_protocol::control::Order;
use cmde_protocol::job::{JobSpec, Resources, exit_status};
use cmde_protocol::limits::PIECE_BYTES;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::step::{Answer, Command, NOT_IN_PRIVATE, Question, Ticket};
use cmde_protocol::{ImageId, JobId, Life, Role, SavepointId, journal};

use super::rooms::{Demand, Room, Rooms};
use super::{Change, Dispatcher};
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
        if !step.is_forgotten {
            self.known.entry(step.script).or_default().insert(step.ticket, record.id);
        }
    }
}

impl Dispatcher {
    pub(super) fn open_steps(&self, script: JobId) -> Vec<JobId> {
        self.steps.open.get(&script).into_iter().flatten().copied().collect()
    }

    pub(super) fn handle_question(
        &mut self,
        script: JobId,
        life: Life,
        mut question: Question,
        anchor: ImageId,
    ) {
        let (Question { ticket, serial, .. }, is_first) = (&question, question.command.is_some());
        let (ticket, serial) = (*ticket, *serial);
        let known = self.steps.known.get(&script).and_then(|known| known.get(&ticket));
        let step = match (known, question.command.take()) {
            (Some(&id), _) => Ok(id),
            (None, Some(command)) if question.output == 0 => {
                self.begin_step(script, *command, ticket, life, anchor)
            }
            (None, _) => {
                Err("its run was given up when the script went back to a savepoint".into())
            }
        };
        match (step, self.current(life)) {
            (Ok(id), _) => {
                self.jobs.entry(id).and_modify(|job| job.asked_ms = Some(self.now_ms));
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

    fn begin_step(
        &mut self,
        script: JobId,
        command: Command,
        ticket: Ticket,
        life: Life,
        anchor: ImageId,
    ) -> Result<JobId, String> {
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
        let anchor = (life.attempt, anchor);
        self.job(id).record.step =
            Some(Step { script, ticket, anchor, anchor_savepoint: uncut, is_forgotten: false });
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

    /// Without a savepoint that has its `srun`, a stop of the whole cluster would run it again.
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
                input_wanted: None,
                wait: !is_first,
            };
            match self.update(link, &follow, Some((life, ticket, serial))) {
                Some(update) => self.ready.sends.push(update),
                None => drop(self.steps.questions.insert(id, (life, question, is_first))),
            }
        }
    }

    /// Gives each of a script's steps to `revise`. Those that it marks as forgotten are ended.
    fn revise_steps(&mut self, script: JobId, revise: impl Fn(&mut Step)) {
        for (ticket, id) in self.steps.known.get(&script).cloned().unwrap_or_default() {
            let open = self.jobs.get_mut(&id).map(|job| &mut job.record);
            let Some(record) = open.or(self.ended.get_mut(&id)) else { continue };
            let before = record.step;
            record.step.iter_mut().for_each(&revise);
            if record.step != before {
                self.ready.changes.push(Change::Job(Box::new(record.clone())));
            }
            if record.step.is_some_and(|step| step.is_forgotten) {
                self.steps.known.entry(script).or_default().remove(&ticket);
                let warning = format!(
                    "the script has no image from after it began job {id}, so it runs that again, on the files as they were left"
                );
                let now_ms = self.now_ms;
                self.job(script).note(now_ms, EventKind::ReplayDiffers, warning);
                self.cancel_step(id, "its script has gone back to before it");
            }
        }
    }

    /// The script has been restored from `image`, or begun again.
    pub(super) fn forget_steps_after(&mut self, script: JobId, life: Life, image: Option<ImageId>) {
        self.revise_steps(script, |step| {
            let (attempt, anchor) = step.anchor;
            let is_of_this_life = (attempt, anchor.incarnation) == (life.attempt, life.incarnation);
            step.is_forgotten = !is_of_this_life && image < Some(anchor);
        });
    }

    /// The script begins an attempt.
    pub(super) fn carry_steps_over(&mut self, script: JobId, origin: Option<SavepointId>) {
        let attempt = self.cluster.last_attempt;
        self.revise_steps(script, |step| {
            step.is_forgotten = origin < Some(step.anchor_savepoint);
            step.anchor = (attempt, ImageId::SAVED);
        });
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

    /// An `srun` repeats its question all the while that it lives and its script runs.
    pub(super) fn cancel_unattended_steps(&mut self) {
        self.steps.open.retain(|_, open| !open.is_empty());
        let (now_ms, grace_ms) = (self.now_ms, self.grace_ms());
        for (script, open) in self.steps.open.clone() {
            let rank = self.jobs.get(&script).and_then(|job| job.record.ranks.first());
            let host = rank.and_then(|rank| self.presence.get(&rank.pid.and(rank.executor)?));
            let could_ask = host.is_some_and(|presence| self.is_heard(presence));
            for id in open {
                let asked_ms = &mut self.job(id).asked_ms;
                asked_ms.take_if(|_| !could_ask);
                if *asked_ms.get_or_insert(now_ms) + grace_ms <= now_ms {
                    self.cancel_step(id, "its srun has gone");
                }
            }
        }
    }
}
