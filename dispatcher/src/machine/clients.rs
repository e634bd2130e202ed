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
            Request::Submit(spec) => self.submit(*spec).map(|id| {
                let job = self.job(id);
                job.owner = job.spec.attached.then_some((link, 0));
                Reply::Submitted(id)
            }),
            Request::Status(job) => self.status(job).map(Reply::Status),
            Request::Cancel(id) => {
                self.cancel(id, "the job was cancelled").map(|()| Reply::Cancelled)
            }
            Request::Follow(follow) if self.record(follow.job).is_none() => {
                Err(no_such_job(follow.job))
            }
            Request::Follow(follow) => {
                if let Some(job) = self
                    .jobs
                    .get_mut(&follow.job)
                    .filter(|job| job.spec.attached && follow.input_wanted.is_some())
                {
                    job.owner = Some((link, follow.output.unwrap_or(0)));
                }
                self.followers.insert(link, follow);
                return;
            }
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

    pub(super) fn client_left(&mut self, link: LinkId) {
        self.followers.remove(&link);
        let owned = self.jobs.values_mut().filter_map(|job| {
            job.owner.take_if(|(owner, _)| *owner == link).map(|_| job.record.id)
        });
        for id in owned.collect::<Vec<_>>() {
            self.conclude(
                id,
                JobState::Cancelled,
                exit_status::CANCELLED,
                "the job was cancelled, because its `cmde run` has gone".into(),
                0,
            );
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
