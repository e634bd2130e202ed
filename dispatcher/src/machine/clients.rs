//! Answering the command line.

use std::borrow::Cow;

use bytes::Bytes;
use cmde_protocol::client::{Follow, Reply, Request, Update};
use cmde_protocol::job::exit_status;
use cmde_protocol::output::Revision;
use cmde_protocol::status::JobState;
use cmde_protocol::step::Ticket;
use cmde_protocol::{JobId, Life, LinkId};

use super::{Change, Dispatcher, Send};
use crate::records::JobRecord;

pub fn no_such_job(id: JobId) -> String {
    format!("there is no job {id}: `cmde status` lists the jobs")
}

impl Dispatcher {
    pub fn handle_request(&mut self, link: LinkId, request: Request, payload: Bytes) {
        let reply = match request {
            Request::Submit { spec, ticket } => self.submit(*spec, ticket, link).map(|id| {
                self.note_owner(id, link, 0);
                Reply::Submitted(id)
            }),
            Request::Suspend(id)
                if self.jobs.get(&id).is_some_and(|job| job.record.closing.is_some()) =>
            {
                Err(format!("job {id} is ending"))
            }
            Request::Suspend(id) => match self.check_open(id) {
                Ok(()) if !self.open_steps(id).is_empty() => Err(format!(
                    "job {id} is a script whose run is under way: suspend that, which is job {}",
                    self.open_steps(id)[0]
                )),
                Ok(()) => return self.suspend(id, link),
                Err(reason) => Err(reason),
            },
            Request::Resume(id) => self.check_open(id).map(|()| {
                self.resume(id);
                self.release_parts_of(id);
                Reply::Done
            }),
            Request::Drain { component, within_ms } => {
                self.drain(component, within_ms).map(|()| Reply::Done)
            }
            Request::Chaos { job, faults, ticket } => {
                self.add_faults(job, faults, ticket).map(|()| Reply::Done)
            }
            Request::CheckFaults(faults) => self.check_faults(&faults).map(|()| Reply::Done),
            Request::Status(job) => self.status(job, None).map(Reply::Status),
            Request::Components => Ok(Reply::Status(self.components())),
            Request::Harvest(id) => return self.harvest(id, link),
            Request::Purge(id) => self.purge(id).map(|()| Reply::Done),
            Request::Shortfall(shape) => Ok(Reply::Shortfall(self.shortfall(&shape))),
            Request::History { .. }
            | Request::Tasks { .. }
            | Request::Timeline { .. }
            | Request::Spec(_)
            | Request::Invite(_)
            | Request::Members
            | Request::Revoke { .. } => Err("that is answered from the database".into()),
            Request::Images(job) => self.images_reply(job, None),
            Request::Cancel(id) => self.cancel(id, "the job was cancelled").map(|()| Reply::Done),
            Request::Follow(follow) if self.record(follow.job).is_none() => {
                Err(no_such_job(follow.job))
            }
            Request::Follow(follow) => {
                if follow.input_wanted.is_some() {
                    self.note_owner(follow.job, link, follow.output.unwrap_or(u64::MAX));
                }
                if let Some(job) = self.jobs.get_mut(&follow.job) {
                    job.terminal.is_held_by_a_follower |=
                        follow.holds_beyond == Some(job.record.output.released.lengths);
                }
                self.followers.insert(link, follow);
                return;
            }
            Request::Attend { job, taken } => return self.note_owner(job, link, taken),
            Request::Input { job, piece } => {
                if self
                    .jobs
                    .get(&job)
                    .is_some_and(|job| job.owner.is_some_and(|(owner, _)| owner == link))
                {
                    self.handle_input(job, piece, &payload);
                }
                return;
            }
        };
        self.ready.sends.push(Send::Link(link, reply.unwrap_or_else(Reply::Refused).into()));
    }

    /// Of one job, or of all that `account` has.
    pub fn images_reply(&self, job: Option<JobId>, account: Option<&str>) -> Result<Reply, String> {
        let mut images = self.list_images(job)?;
        images.retain(|image| account.is_none_or(|account| self.is_owned_by(image.job, account)));
        Ok(Reply::Images(images, self.stores()))
    }

    fn note_owner(&mut self, id: JobId, link: LinkId, taken: u64) {
        // What was sent on an earlier link may be read after what was sent on a later one.
        let is_later = |job: &&mut super::Job| {
            job.spec.attached && job.owner.is_none_or(|(known, _)| known <= link)
        };
        if let Some(job) = self.jobs.get_mut(&id).filter(is_later) {
            (job.owner, job.owner_due_ms) = (Some((link, taken)), None);
        }
    }

    fn check_open(&self, id: JobId) -> Result<(), String> {
        match self.record(id).ok_or_else(|| no_such_job(id))?.exit_code {
            None if self.jobs.contains_key(&id) => Ok(()),
            None => Err(format!("task {id} has not begun: name its array, {}", id.number)),
            Some(_) => Err(format!("job {id} has ended: `cmde status {id}` tells how")),
        }
    }

    /// A task that has ended is known only if it has been [recalled](Self::recall).
    pub fn kept_record(&self, id: JobId) -> Option<&JobRecord> {
        let open = self.jobs.get(&id).map(|job| &job.record);
        open.or_else(|| self.ended.get(&id)).or_else(|| self.ended_tasks.get(&id))
    }

    /// Before each request, it must be given the stored record of any task that the request names
    /// and that it has not kept.
    pub fn recall(&mut self, task: JobRecord) {
        self.ended_tasks.insert(task.id, task);
    }

    pub(super) fn record(&self, id: JobId) -> Option<Cow<'_, JobRecord>> {
        self.kept_record(id).map(Cow::Borrowed).or_else(|| self.unbegun_task(id).map(Cow::Owned))
    }

    /// A job that has ended already stays as it is.
    fn cancel(&mut self, id: JobId, reason: &str) -> Result<(), String> {
        let record = self.record(id).ok_or_else(|| no_such_job(id))?;
        if record.exit_code.is_some() {
            return Ok(());
        }
        if !self.jobs.contains_key(&id) {
            self.withdraw_task(id)?;
        }
        self.conclude(id, JobState::Cancelled, exit_status::CANCELLED, reason.into(), 0);
        // With no executor, these would wait for ever for their output to be written.
        if self.up(cmde_protocol::Role::Executor).next().is_none() {
            let closing = self
                .jobs
                .range(id.family())
                .filter_map(|(id, job)| Some((*id, job.record.closing?)));
            for (id, (state, exit_code)) in Vec::from_iter(closing) {
                let failure = format!(
                    "it was cancelled before its output was written: `cmde logs {id}` prints that"
                );
                self.job(id).edit().files.failure = Some(failure);
                self.close_without_files(id, state, exit_code);
            }
        }
        Ok(())
    }

    fn purge(&mut self, id: JobId) -> Result<(), String> {
        let whole = id.array().unwrap_or(id);
        if self.record(whole).ok_or_else(|| no_such_job(id))?.exit_code.is_none() {
            return Err(format!("job {whole} has not ended: wait for it, or cancel it"));
        }
        let needs_it =
            |job: &&super::Job| job.spec.dependencies.iter().any(|on| on.job.number == id.number);
        if let Some(job) = self.jobs.values().find(needs_it) {
            return Err(format!("job {} depends on it: wait for that to end", job.record.id));
        }
        let Some(record) = self.ended.get_mut(&whole) else { return Err(no_such_job(id)) };
        if let Some(step) = record.step.filter(|step| self.jobs.contains_key(&step.script)) {
            return Err(format!(
                "job {} may need its output again: wait for that to end",
                step.script
            ));
        }
        record.is_purged = true;
        self.ready.changes.extend([Change::Job(Box::new(record.clone())), Change::Purge(id)]);
        Ok(())
    }

    pub(super) fn client_left(&mut self, link: LinkId, is_local: bool) {
        self.followers.remove(&link);
        self.harvests.remove(&link);
        let due_ms = self.now_ms + if is_local { 0 } else { self.grace_ms() };
        for job in self.jobs.values_mut() {
            if job.owner.take_if(|(owner, _)| *owner == link).is_some() {
                job.owner_due_ms = Some(due_ms);
            }
        }
        self.cancel_orphans();
    }

    pub(super) fn cancel_orphans(&mut self) {
        let now_ms = self.now_ms;
        let orphans = self.jobs.values_mut().filter_map(|job| {
            job.owner_due_ms.take_if(|due| *due <= now_ms).map(|_| job.record.id)
        });
        for id in orphans.collect::<Vec<_>>() {
            let reason = "the job was cancelled, because its `cmde run` has gone";
            self.conclude(id, JobState::Cancelled, exit_status::CANCELLED, reason.into(), 0);
        }
    }

    pub(super) fn answer_followers(&mut self) {
        for (link, follow) in std::mem::take(&mut self.followers) {
            match self.update(link, &follow, None) {
                Some(update) => self.ready.sends.push(update),
                None => drop(self.followers.insert(link, follow)),
            }
        }
    }

    /// `None` if the follower would rather wait.
    pub(super) fn update(
        &self,
        link: LinkId,
        follow: &Follow,
        step: Option<(Life, Ticket, u64)>,
    ) -> Option<Send> {
        let record = self.record(follow.job)?;
        let stored = &record.output;
        // A script cannot take back what it has read.
        let is_held = step.is_some() && record.exit_code.is_none();
        let end = if is_held { stored.released } else { stored.end }.offset;
        let withdrawal =
            follow.output.and_then(|offset| stored.withdrawal_for(offset, follow.rollbacks));
        let from = withdrawal.map(|mark| mark.offset).or(follow.output).unwrap_or(end);
        let output = from.max(stored.start.offset)..end;
        let revision = Revision {
            rollbacks: stored.rollbacks,
            withdrawn_to: withdrawal.map(|mark| mark.lengths),
            dropped_to: (from < stored.start.offset).then_some(stored.start.lengths),
            released: stored.released.lengths,
        };
        let next_event = record.events_dropped + record.events.len() as u64;
        let input_wanted = self.jobs.get(&follow.job).map_or(0, |job| job.terminal.input_wanted);
        let has_news = !output.is_empty()
            || follow.holds_beyond.is_some_and(|known| known != revision.released)
            || follow.event < next_event
            || follow.input_wanted.is_some_and(|known| known < input_wanted);
        if follow.wait && !has_news && record.exit_code.is_none() {
            return None;
        }
        let update = Update {
            output: Vec::new(),
            next_output: end,
            output_dropped: revision.dropped_to.is_some(),
            events: record
                .events
                .iter()
                .skip(follow.event.saturating_sub(record.events_dropped) as usize)
                .cloned()
                .collect(),
            next_event,
            input_stored: record.input_end.next,
            input_wanted,
            exit_code: record.exit_code,
        };
        let hidden = stored.hidden.clone();
        Some(Send::Update { link, job: follow.job, output, hidden, update, revision, step })
    }
}
