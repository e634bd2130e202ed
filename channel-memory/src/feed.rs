//! What a primary sends to one mirror. A fill begins with the log's outline, and new entries go at
//! once, so the older runs can follow at the link's pace while the rank works on.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{Mirror, MirrorBody};
use cmde_protocol::control::Report;
use cmde_protocol::{ChannelId, ComponentId, Epoch, Frame};

use crate::log::Log;
use crate::machine::Action;

pub struct Feed {
    channel: ChannelId,
    pub server: ComponentId,
    pub pairing: Epoch,
    fill: u32,
    /// The mirror has the entries before this.
    pub confirmed: u64,
    /// The places of the older runs that are yet to be sent. `None` once the mirror has been told
    /// that there are no more.
    older: Option<Range<u64>>,
    sent_bytes: u64,
    taken_bytes: u64,
    pub is_whole: bool,
}

impl Feed {
    pub fn new(channel: ChannelId, server: ComponentId, pairing: Epoch) -> Self {
        Self {
            channel,
            server,
            pairing,
            fill: 0,
            confirmed: 0,
            older: None,
            sent_bytes: 0,
            taken_bytes: 0,
            is_whole: false,
        }
    }

    pub fn send(&self, body: MirrorBody, payload: Bytes) -> Action {
        let message =
            Mirror { channel: self.channel, pairing: self.pairing, fill: self.fill, body };
        Action::ToMirror(self.server, Frame::carrying(message, payload))
    }

    /// `log` has the entries before `index`.
    pub fn begin(&mut self, log: &Log, index: u64) -> Action {
        self.fill += 1;
        (self.older, self.sent_bytes, self.taken_bytes) = (Some(0..log.outline.next_place), 0, 0);
        self.send(MirrorBody::Begin { outline: Box::new(log.outline.clone()), index }, Bytes::new())
    }

    /// A run that has been trimmed meanwhile is passed over, as the mirror would have trimmed it.
    pub fn send_older(
        &mut self,
        log: &Log,
        window_bytes: u64,
        actions: &mut Vec<Action>,
    ) -> io::Result<()> {
        while self.sent_bytes.saturating_sub(self.taken_bytes) < window_bytes
            && let Some(places) = self.older.take()
        {
            let next = log.runs_from(places.start).next().filter(|(place, _)| *place < places.end);
            let Some((place, stored)) = next else {
                actions.push(self.send(MirrorBody::Whole, Bytes::new()));
                break;
            };
            let run = stored.load()?;
            self.older = Some(place + 1..places.end);
            self.sent_bytes += run.bytes.len() as u64;
            let body =
                MirrorBody::Older { place, source: stored.source, delivered: stored.delivered };
            actions.push(self.send(body, run.bytes));
        }
        Ok(())
    }

    pub fn handle_answer(&mut self, answer: Mirror, actions: &mut Vec<Action>) {
        let MirrorBody::Copied { next, older_bytes, is_whole } = answer.body else { return };
        if (answer.pairing, answer.fill) != (self.pairing, self.fill) {
            return;
        }
        self.confirmed = self.confirmed.max(next.unwrap_or(0));
        self.taken_bytes = self.taken_bytes.max(older_bytes);
        if is_whole && !std::mem::replace(&mut self.is_whole, true) {
            actions.extend(self.filled().map(Action::Report));
        }
    }

    /// The primary has waited for this mirror since the fill began.
    pub fn filled(&self) -> Option<Report> {
        let Self { channel, server: mirror, pairing, .. } = *self;
        self.is_whole.then_some(Report::Filled { channel, mirror, pairing })
    }
}
