//! Answering the command line.

use bytes::Bytes;
use cmde_protocol::client::{Follow, Reply, Request, Update};
use cmde_protocol::job::exit_status;
use cmde_protocol::status::JobState;
use cmde_protocol::{JobId, LinkId};

use super::{Dispatcher, Send};
use crate::records::JobRecord;

pub(super) fn no_such_job(id: JobId) -> String {
    format!("there is no job {id}: `cmde status` lists the jobs")
}

impl Dispatcher {
    pub fn handle_request(&mut self, link: LinkId, request: Request, payload: Bytes) {
        let reply = match request {
            Request::Submit { spec, ticket } => self.submit(*spec, ticket).map(|id| {
                self.note_owner(id, link, 0);
                Reply::Submitted(id)
            }),
            Request::Suspend(id) => match self.check_open(id) {
                Ok(()) => return self.suspend(id, link),
                Err(reason) => Err(reason),
            },
            Request::Resume(id) => self.check_open(id).map(|()| {
                self.resume(id);
                Reply::Done
            }),
            Request::Drain { component, within_ms } => {
                self.drain(component, within_ms).map(|()| Reply::Done)
            }
            Request::Status(job) => self.status(job).map(Reply::Status),
            Request::Images(job) => {
                self.list_images(job).map(|images| Reply::Images(images, self.stores()))
            }
            Request::Cancel(id) => self.cancel(id, "the job was cancelled").map(|()| Reply::Done),
            Request::Follow(follow) if self.record(follow.job).is_none() => {
                Err(no_such_job(follow.job))
            }
            Request::Follow(follow) => {
                if follow.input_wanted.is_some() {
                    self.note_owner(follow.job, link, follow.output.unwrap_or(0));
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
            None => Ok(()),
            Some(_) => Err(format!("job {id} has ended: `cmde status {id}` tells how")),
        }
    }

    pub(super) fn record(&self, id: JobId) -> Option<&JobRecord> {
        self.jobs.get(&id).map(|job| &job.record).or_else(|| self.ended.get(&id))
    }

    /// A job that has ended already stays as it is.
    fn cancel(&mut self, id: JobId, reason: &str) -> Result<(), String> {
        if self.record(id).ok_or_else(|| no_such_job(id))?.exit_code.is_none() {
            self.conclude(id, JobState::Cancelled, exit_status::CANCELLED, reason.into(), 0);
        }
        Ok(())
    }

    pub(super) fn client_left(&mut self, link: LinkId, is_local: bool) {
        self.followers.remove(&link);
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
            match self.update(link, &follow) {
                Some(update) => self.ready.sends.push(update),
                None => drop(self.followers.insert(link, follow)),
            }
        }
    }

    /// `None` if the follower would rather wait.
    fn update(&self, link: LinkId, follow: &Follow) -> Option<Send> {
        let record = self.record(follow.job)?;
        let from = follow.output.unwrap_or(record.output_end);
        let output = from.max(record.output_start)..record.output_end;
        let next_event = record.events_dropped + record.events.len() as u64;
        let input_wanted = self.jobs.get(&follow.job).map_or(0, |job| job.terminal.input_wanted);
        let has_news = !output.is_empty()
            || follow.event < next_event
            || follow.input_wanted.is_some_and(|known| known < input_wanted);
        if follow.wait && !has_news && record.exit_code.is_none() {
            return None;
        }
        let update = Update {
            output: Vec::new(),
            next_output: record.output_end,
            output_dropped: from.max(record.attempt_output_start) < record.output_start,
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
        Some(Send::Update { link, job: follow.job, output, update })
    }
}
