//! The clients that wait for news of a job.

use std::collections::BTreeMap;

use cmde_protocol::client::{Follow, Update};
use cmde_protocol::output::Revision;
use cmde_protocol::step::Ticket;
use cmde_protocol::{Incarnation, LinkId};

use crate::machine::{Jobs, Ready, Send};

#[derive(Default)]
pub struct Followers(BTreeMap<LinkId, Follow>);

impl Followers {
    pub fn add(&mut self, link: LinkId, follow: Follow) {
        self.0.insert(link, follow);
    }

    pub fn remove(&mut self, link: LinkId) {
        self.0.remove(&link);
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.0.keys().copied()
    }

    pub fn answer(&mut self, jobs: &Jobs, ready: &mut Ready) {
        self.0.retain(|&link, follow| {
            update(jobs, link, follow, None).map(|news| ready.sends.push(news)).is_none()
        });
    }
}

/// `None` if the follower would rather wait.
pub fn update(
    jobs: &Jobs,
    link: LinkId,
    follow: &Follow,
    step: Option<(Incarnation, Ticket, u64)>,
) -> Option<Send> {
    let record = jobs.record(follow.job)?;
    let stored = &record.output;
    // A script cannot take back what it has read.
    let is_held = step.is_some() && !record.has_ended();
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
    let input_wanted = jobs.get(&follow.job).map_or(0, |job| job.terminal.input_wanted());
    let has_news = !output.is_empty()
        || follow.holds_beyond.is_some_and(|known| known != revision.released)
        || follow.event < next_event
        || follow.input_wanted.is_some_and(|known| known < input_wanted);
    if follow.wait && !has_news && !record.has_ended() {
        return None;
    }
    let events_seen = follow.event.saturating_sub(record.events_dropped) as usize;
    let update = Update {
        output: Vec::new(),
        next_output: end,
        output_dropped: revision.dropped_to.is_some(),
        events: record.events.iter().skip(events_seen).cloned().collect(),
        next_event,
        input_stored: record.input_end.next,
        input_wanted,
        exit_code: record.exit_code(),
    };
    let hidden = stored.hidden.clone();
    let step = step.map(|(script, ticket, serial)| {
        (script, ticket, serial, record.step().map_or(0, |step| step.number))
    });
    Some(Send::Update { link, job: follow.job, output, hidden, update, revision, step })
}
