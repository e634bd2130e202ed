//! The dispatcher's side of a job's terminal: output and exits in, standard input out.

use bytes::Bytes;
use cmde_protocol::channel::{Entry, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::job::exit_status;
use cmde_protocol::limits::{PIECE_BYTES, WINDOW_BYTES};
use cmde_protocol::status::JobState;
use cmde_protocol::terminal::{Exit, Record};
use cmde_protocol::{
    ChannelId, ComponentId, Epoch, Incarnation, JobId, Life, Owner, Rank, codec, piece,
};

use super::{Change, Dispatcher, Send};

/// Input is kept until the job ends, for a new attempt.
const INPUT_BYTES: u64 = 4 << 30;
/// Pieces of input that are read before rank 0 asks for them.
const INPUT_AHEAD: u64 = 8;

/// What is forgotten with the dispatcher's process, and learnt again.
#[derive(Default)]
pub(super) struct Terminal {
    /// The terms of the primaries that output is read from, and input is sent to.
    output_term: Option<Epoch>,
    input_term: Option<Epoch>,
    credit_owed: u64,
    /// Bytes that are stored, and can be trimmed from the channel.
    untrimmed_bytes: u64,
    /// Set now and then, so that a channel that is full is never left with what has been read.
    pub trim_is_due: bool,
    /// A follower holds output back until a savepoint releases it.
    pub is_held_by_a_follower: bool,
    pub is_blocked_on_input: bool,
    pub input_wanted: u64,
    input_sent: u64,
    input_stable: u64,
}

impl Terminal {
    pub fn want_input(&mut self, piece: u64) {
        self.input_wanted = self.input_wanted.max(piece.saturating_add(INPUT_AHEAD));
    }

    /// Whether rank 0 waits for more than the `stored` pieces of input, and so for its user.
    pub fn awaits_input(&self, stored: u64) -> bool {
        self.is_blocked_on_input && self.input_wanted >= stored + INPUT_AHEAD
    }
}

impl Dispatcher {
    /// The link to a channel memory is up, and whatever was sent on an earlier one may be lost.
    pub fn handle_channel_memory_connected(&mut self, server: ComponentId) {
        for id in self.running_jobs() {
            let job = self.job(id);
            let is_there = |owner| {
                job.plan()
                    .and_then(|plan| plan.route(owner))
                    .is_some_and(|(primary, _)| primary == server)
            };
            let (has_input, has_output) =
                (is_there(Owner::Rank(Rank(0))), is_there(Owner::Terminal));
            job.terminal.input_term.take_if(|_| has_input);
            job.terminal.output_term.take_if(|_| has_output);
        }
    }

    pub fn handle_channel_reply(&mut self, reply: Reply, payload: Bytes) {
        let attempt = reply.channel.attempt;
        let Some(&id) = self.running.get(&attempt) else { return };
        let terminal = &mut self.job(id).terminal;
        let term = if reply.channel.owner == Owner::Terminal {
            terminal.output_term
        } else {
            terminal.input_term
        };
        if term != Some(reply.term) {
            return;
        }
        match reply.body {
            ReplyBody::Stable { source: Source::Input, next, .. } => {
                (terminal.input_stable, terminal.input_sent) =
                    (next, terminal.input_sent.max(next));
            }
            ReplyBody::Gap(Source::Input) => terminal.input_sent = terminal.input_stable,
            ReplyBody::Deliver { source: source @ Source::Output(rank, incarnation), .. } => {
                terminal.credit_owed += payload.len() as u64;
                terminal.untrimmed_bytes += payload.len() as u64;
                for piece in piece::pieces(&payload) {
                    if self.running.contains_key(&attempt)
                        && self.advance_cursor(id, source, piece.header.seq)
                    {
                        match codec::decode(piece.payload) {
                            Ok(record) => self.handle_record(
                                id,
                                Life { attempt, rank, incarnation },
                                record,
                                &payload,
                            ),
                            Err(error) => self.begin_again(
                                attempt,
                                &format!("the output of rank {rank} cannot be read: {error}"),
                            ),
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// Moves past a piece, unless it has been read before.
    fn advance_cursor(&mut self, id: JobId, source: Source, seq: u64) -> bool {
        let Some(attempt) = &mut self.job(id).edit().current else { return false };
        let place = attempt
            .cursors
            .binary_search_by_key(&source, |(source, _)| *source)
            .unwrap_or_else(|place| {
                attempt.cursors.insert(place, (source, 0));
                place
            });
        let next = &mut attempt.cursors[place].1;
        let is_next = *next == seq;
        *next += u64::from(is_next);
        is_next
    }

    /// `run` has the record in it.
    fn handle_record(&mut self, id: JobId, life: Life, record: Record<&[u8]>, run: &Bytes) {
        let is_current = self.current(life).is_some();
        let job = self.job(id).edit();
        let Some(rank) = job.ranks.get_mut(life.rank.index()) else { return };
        match record {
            Record::Exit { exit, finalized, usage, output } => {
                match self.unfinished_stream(life, output) {
                    Some(stream) if exit == Exit::Code(0) && !self.jobs[&id].is_ending() => {
                        self.handle_other_output(id, life, stream)
                    }
                    _ => self.handle_exit(life, exit, finalized, usage),
                }
            }
            Record::Tally { sent, consumed } if is_current => {
                rank.sent.extend(sent);
                rank.consumed.extend(consumed);
            }
            Record::Tally { .. } => {}
            Record::Strayed(how) => self.handle_strayed(life.attempt, &how),
            Record::Text { stream, at, text } => {
                self.handle_text(id, life, stream, at, run.slice_ref(text))
            }
        }
    }

    pub(super) fn handle_input(&mut self, id: JobId, piece: u64, bytes: &[u8]) {
        let job = self.job(id);
        if piece != job.record.input_end.next || bytes.len() > PIECE_BYTES {
            return;
        }
        let record = job.edit();
        record.input_bytes += bytes.len() as u64;
        if record.input_bytes > INPUT_BYTES {
            let reason = format!(
                "standard input is over its limit of {} GiB: have the program read a file",
                INPUT_BYTES >> 30
            );
            return self.conclude(id, JobState::Failed, exit_status::GAVE_UP, reason, 0);
        }
        let run = record.input_end.extend_with_record(bytes).bytes;
        self.ready.changes.push(Change::Input { job: id, piece, run });
    }

    /// Trims what is stored, gives credit for it, and passes input on.
    pub(super) fn serve_terminal(&mut self, id: JobId) {
        let job = self.job(id);
        let reader_lags = job.has_a_lagging_reader();
        let Some(attempt) = &job.record.current else { return };
        let (terminal, reader) = (&mut job.terminal, Owner::Rank(Rank(0)));
        let channel = |owner| ChannelId { attempt: attempt.plan.attempt, owner };
        let (Some(output), Some(input)) =
            (attempt.plan.route(Owner::Terminal), attempt.plan.route(reader))
        else {
            return;
        };
        let mut requests = Vec::new();
        if terminal.output_term.replace(output.1) != Some(output.1) {
            // The last trimming may have been lost too.
            (terminal.credit_owed, terminal.untrimmed_bytes) = (0, attempt.cursors.len() as u64);
            requests.push(RequestBody::Subscribe(attempt.cursors.clone()));
        }
        if terminal.input_term.replace(input.1) != Some(input.1) {
            terminal.input_sent = terminal.input_stable;
        }
        let least_bytes =
            if std::mem::take(&mut terminal.trim_is_due) { 1 } else { WINDOW_BYTES / 16 };
        if terminal.untrimmed_bytes >= least_bytes {
            terminal.untrimmed_bytes = 0;
            requests.push(RequestBody::Log(Entry::Trim(attempt.cursors.clone())));
        }
        if terminal.credit_owed >= WINDOW_BYTES / 4 && !reader_lags {
            requests.push(RequestBody::Credit(std::mem::take(&mut terminal.credit_owed)));
        }
        let pieces = terminal.input_sent
            ..job
                .record
                .input_end
                .next
                .min(terminal.input_wanted)
                .min(terminal.input_stable + INPUT_AHEAD);
        let request = |body| Request {
            channel: channel(Owner::Terminal),
            term: output.1,
            incarnation: Incarnation(0),
            body,
        };
        let mut sends: Vec<_> = requests
            .into_iter()
            .map(|body| Send::ChannelMemory(output.0, request(body).into()))
            .collect();
        if !pieces.is_empty() {
            terminal.input_sent = pieces.end;
            sends.push(Send::Input {
                server: input.0,
                channel: channel(reader),
                term: input.1,
                job: id,
                pieces,
            });
        }
        self.ready.sends.extend(sends);
    }
}
