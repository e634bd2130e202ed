//! The dispatcher's side of a job's terminal: output and exits in, standard input out.

use cmde_protocol::channel::{Entry, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::limits::{FRAGMENT_BYTES, WINDOW_BYTES};
use cmde_protocol::output::Lengths;
use cmde_protocol::{ChannelId, ComponentId, Epoch, IncarnationNumber, Owner, Rank};

use crate::machine::{Change, Job, Ready, Send};
use crate::records::Attempt;

/// Input is kept until the job ends, for a new attempt.
const INPUT_BYTES: u64 = 4 << 30;
/// Fragments of input that are read before rank 0 asks for them.
const INPUT_AHEAD: u64 = 8;

/// What is forgotten with the dispatcher's process, and learnt again.
#[derive(Default)]
pub struct Terminal {
    /// The terms of the primaries that output is read from, and input is sent to.
    output_term: Option<Epoch>,
    input_term: Option<Epoch>,
    credit_owed: u64,
    /// Bytes that are stored, and can be trimmed from the channel.
    untrimmed_bytes: u64,
    /// A follower holds output back until a savepoint releases it.
    is_held_by_a_follower: bool,
    is_blocked_on_input: bool,
    input_wanted: u64,
    input_sent: u64,
    input_stable: u64,
}

impl Terminal {
    pub fn want_input(&mut self, fragment: u64) {
        self.input_wanted = self.input_wanted.max(fragment.saturating_add(INPUT_AHEAD));
    }

    pub fn input_wanted(&self) -> u64 {
        self.input_wanted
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
        let is_of_output = reply.channel.owner == Owner::Terminal;
        if Some(reply.term) != if is_of_output { self.output_term } else { self.input_term } {
            return None;
        }
        match reply.body {
            ReplyBody::Stable { source: Source::Input, next, .. } => {
                (self.input_stable, self.input_sent) = (next, self.input_sent.max(next));
            }
            ReplyBody::Gap(Source::Input) => self.input_sent = self.input_stable,
            ReplyBody::Deliver { source: source @ Source::Output(..), .. } => {
                self.credit_owed += bytes as u64;
                self.untrimmed_bytes += bytes as u64;
                return Some(source);
            }
            _ => {}
        }
        None
    }

    /// Whether rank 0 waits for more than the `stored` fragments of input, and so for its user.
    pub fn awaits_input(&self, stored: u64) -> bool {
        self.is_blocked_on_input && self.input_wanted >= stored + INPUT_AHEAD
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
        let route = |owner| self.plan()?.route(owner);
        let is_there = |owner| route(owner).is_some_and(|(primary, _)| primary == server);
        let (has_input, has_output) = (is_there(Owner::Rank(Rank(0))), is_there(Owner::Terminal));
        self.terminal.input_term.take_if(|_| has_input);
        self.terminal.output_term.take_if(|_| has_output);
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
    pub fn serve_terminal(&mut self, is_tick: bool, ready: &mut Ready) {
        let job = self.id();
        let reader_lags = self.has_a_lagging_reader();
        let Some(Attempt { plan, cursors, .. }) = self.record.current() else { return };
        let (terminal, reader) = (&mut self.terminal, Owner::Rank(Rank(0)));
        let (Some(output), Some(input)) = (plan.route(Owner::Terminal), plan.route(reader)) else {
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
        if terminal.input_term.replace(input.1) != Some(input.1) {
            terminal.input_sent = terminal.input_stable;
        }
        // Each tick trims all, so that a channel that is full is never left with what has been read.
        let least_bytes = if is_tick { 1 } else { WINDOW_BYTES / 16 };
        if terminal.untrimmed_bytes >= least_bytes {
            terminal.untrimmed_bytes = 0;
            request(RequestBody::Log(Entry::Trim(cursors.clone())));
        }
        if terminal.credit_owed >= WINDOW_BYTES / 4 && !reader_lags {
            request(RequestBody::Credit(std::mem::take(&mut terminal.credit_owed)));
        }
        let allowed = terminal.input_wanted.min(terminal.input_stable + INPUT_AHEAD);
        let fragments = terminal.input_sent..self.record.input_end.next.min(allowed);
        if !fragments.is_empty() {
            terminal.input_sent = fragments.end;
            let (server, term) = input;
            let channel = ChannelId { attempt: plan.attempt, owner: reader };
            ready.sends.push(Send::Input { server, channel, term, job, fragments });
        }
    }
}
