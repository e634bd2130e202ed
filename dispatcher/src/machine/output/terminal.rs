//! The dispatcher's side of a job's terminal: output and exits in, standard input out.

use std::collections::BTreeMap;

use cmde_protocol::channel::{Entry, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::limits::{FRAGMENT_BYTES, WINDOW_BYTES};
use cmde_protocol::output::Lengths;
use cmde_protocol::{ChannelId, ComponentId, Epoch, IncarnationNumber, Owner, Rank};

use crate::machine::{Change, Job, Ready, Send};
use crate::records::Attempt;

/// Input is kept until the job ends, for a new attempt.
const INPUT_BYTES: u64 = 4 << 30;
/// Fragments of input that are read before a rank asks for them.
const INPUT_AHEAD: u64 = 8;

/// What is forgotten with the dispatcher's process, and learnt again.
#[derive(Default)]
pub struct Terminal {
    /// The term of the primary that output is read from.
    output_term: Option<Epoch>,
    credit_owed: u64,
    /// Bytes that are stored, and can be trimmed from the channel.
    untrimmed_bytes: u64,
    /// A follower holds output back until a savepoint releases it.
    is_held_by_a_follower: bool,
    is_blocked_on_input: bool,
    feeds: BTreeMap<Rank, Feed>,
}

/// The input of one rank that has asked for it.
#[derive(Default)]
struct Feed {
    term: Option<Epoch>,
    wanted: u64,
    sent: u64,
    stable: u64,
}

impl Terminal {
    pub fn want_input(&mut self, rank: Rank, fragment: u64) {
        let wanted = &mut self.feeds.entry(rank).or_default().wanted;
        *wanted = fragment.saturating_add(INPUT_AHEAD).max(*wanted);
    }

    pub fn input_wanted(&self) -> u64 {
        self.feeds.values().map(|feed| feed.wanted).max().unwrap_or(0)
    }

    pub fn set_blocked_on_input(&mut self, is_blocked: bool) {
        self.is_blocked_on_input = is_blocked;
    }

    pub(super) fn is_held_by_a_follower(&self) -> bool {
        self.is_held_by_a_follower
    }

    pub(super) fn note_release(&mut self) {
        self.is_held_by_a_follower = false;
    }

    /// Returns the source of the reply's `bytes`, if they are output.
    pub fn take_reply(&mut self, reply: Reply, bytes: usize) -> Option<Source> {
        if let Owner::Rank(rank) = reply.channel.owner {
            let feed = self.feeds.get_mut(&rank).filter(|feed| feed.term == Some(reply.term))?;
            match reply.body {
                ReplyBody::Stable { source: Source::Input, next, .. } => {
                    (feed.stable, feed.sent) = (next, feed.sent.max(next))
                }
                ReplyBody::Gap(Source::Input) => feed.sent = feed.stable,
                _ => {}
            }
        } else if let ReplyBody::Deliver { source: source @ Source::Output(..), .. } = reply.body
            && Some(reply.term) == self.output_term
        {
            self.credit_owed += bytes as u64;
            self.untrimmed_bytes += bytes as u64;
            return Some(source);
        }
        None
    }

    /// Whether rank 0 waits for more than the `stored` fragments of input, and so for its user.
    pub fn awaits_input(&self, stored: u64) -> bool {
        self.is_blocked_on_input && self.input_wanted() >= stored + INPUT_AHEAD
    }
}

impl Job {
    /// A follower that `holds_beyond` all that is released waits for a savepoint.
    pub fn note_follower(&mut self, holds_beyond: Option<Lengths>) {
        self.terminal.is_held_by_a_follower |=
            holds_beyond == Some(self.record.output.released.lengths);
    }

    /// The link to a channel memory is up, and whatever was sent on an earlier one may be lost.
    pub fn note_connected(&mut self, server: ComponentId) {
        let Some(Attempt { plan, .. }) = self.record.current() else { return };
        let is_there = |owner| plan.route(owner).is_some_and(|(primary, _)| primary == server);
        self.terminal
            .feeds
            .iter_mut()
            .for_each(|(rank, feed)| _ = feed.term.take_if(|_| is_there(Owner::Rank(*rank))));
        self.terminal.output_term.take_if(|_| is_there(Owner::Terminal));
    }

    /// Moves past a fragment, unless it has been read before.
    pub fn advance_cursor(&mut self, source: Source, seq: u64) -> bool {
        let Some(Attempt { cursors, .. }) = self.edit().current_mut() else { return false };
        let found = cursors.binary_search_by_key(&source, |(source, _)| *source);
        let place = found.unwrap_or_else(|place| {
            cursors.insert(place, (source, 0));
            place
        });
        let next = &mut cursors[place].1;
        let is_next = *next == seq;
        *next += u64::from(is_next);
        is_next
    }

    /// Stores the fragment if it is the next. Fails with the cause if the job cannot go on.
    pub fn store_input(
        &mut self,
        fragment: u64,
        bytes: &[u8],
        ready: &mut Ready,
    ) -> Result<(), String> {
        if fragment != self.record.input_end.next || bytes.len() > FRAGMENT_BYTES {
            return Ok(());
        }
        let record = self.edit();
        record.input_bytes += bytes.len() as u64;
        if record.input_bytes > INPUT_BYTES {
            let most = INPUT_BYTES >> 30;
            return Err(format!(
                "standard input is over its limit of {most} GiB: have the program read a file"
            ));
        }
        let run = record.input_end.extend_with_record(bytes).bytes;
        ready.changes.push(Change::Input { job: self.id(), fragment, run });
        Ok(())
    }

    /// Trims what is stored, gives credit for it, and passes input on.
    pub fn serve_terminal(&mut self, is_tick: bool, has_room: bool, ready: &mut Ready) {
        let job = self.id();
        let reader_lags = self.has_a_lagging_reader();
        let Some(Attempt { plan, cursors, .. }) = self.record.current() else { return };
        let (terminal, Some(output)) = (&mut self.terminal, plan.route(Owner::Terminal)) else {
            return;
        };
        let mut request = |body| {
            let channel = ChannelId { attempt: plan.attempt, owner: Owner::Terminal };
            let (server, term) = output;
            let request = Request { channel, term, incarnation: IncarnationNumber(0), body };
            ready.sends.push(Send::ChannelMemory(server, request.into()));
        };
        if terminal.output_term.replace(output.1) != Some(output.1) {
            // The last trimming may have been lost too.
            (terminal.credit_owed, terminal.untrimmed_bytes) = (0, cursors.len() as u64);
            request(RequestBody::Subscribe(cursors.clone()));
        }

        // Each tick trims all, so that a channel that is full is never left with what has been read.
        let least_bytes = if is_tick { 1 } else { WINDOW_BYTES / 16 };
        if terminal.untrimmed_bytes >= least_bytes {
            terminal.untrimmed_bytes = 0;
            request(RequestBody::Log(Entry::Trim(cursors.clone())));
        }
        if terminal.credit_owed >= WINDOW_BYTES / 4 && has_room && !reader_lags {
            request(RequestBody::Credit(std::mem::take(&mut terminal.credit_owed)));
        }
        for (&rank, feed) in &mut terminal.feeds {
            let owner = Owner::Rank(rank);
            let Some((server, term)) = plan.route(owner) else { continue };
            if feed.term.replace(term) != Some(term) {
                feed.sent = feed.stable;
            }
            let fragments = feed.sent
                ..self.record.input_end.next.min(feed.wanted).min(feed.stable + INPUT_AHEAD);
            if !fragments.is_empty() {
                feed.sent = fragments.end;
                ready.sends.push(Send::Input {
                    server,
                    channel: ChannelId { attempt: plan.attempt, owner },
                    term,
                    job,
                    fragments,
                });
            }
        }
    }
}
