//! The dispatcher's side of a job's terminal: output and exits in, standard input out.

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_protocol::channel::{Entry, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::job::exit_status;
use cmde_protocol::limits::{MIB, PIECE_BYTES, WINDOW_BYTES};
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::terminal::{Position, Record, Stream};
use cmde_protocol::{
    ChannelId, ComponentId, Epoch, Incarnation, JobId, Life, Owner, Rank, codec, piece,
};

use super::echo::Echo;
use super::{Change, Dispatcher, Send};

/// Of a job that prints more, the newest is kept.
const OUTPUT_KEPT_BYTES: u64 = 1 << 30;
/// An attached job's output waits in its channel when the submitter is this far behind.
const OWNER_LAG_BYTES: u64 = 16 * MIB as u64;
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
    echoes: BTreeMap<Rank, [Echo; 2]>,
    pub input_wanted: u64,
    input_sent: u64,
    input_stable: u64,
}

impl Terminal {
    pub fn want_input(&mut self, piece: u64) {
        self.input_wanted = self.input_wanted.max(piece.saturating_add(INPUT_AHEAD));
    }
}

/// The part of `text`, which begins `at`, that comes after what has been `printed`. A replayed
/// line is known by its number, whatever it says.
pub(super) fn unprinted(text: &[u8], mut at: Position, printed: Position) -> &[u8] {
    let mut rest = text;
    while at.line < printed.line {
        let Some(end) = rest.iter().position(|&byte| byte == b'\n') else { return &[] };
        (rest, at) = (&rest[end + 1..], Position { line: at.line + 1, column: 0 });
    }
    if at.line > printed.line {
        return rest;
    }
    // A line that is shorter this time still has to be ended.
    let line = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
    &rest[line.min(printed.column.saturating_sub(at.column) as usize)..]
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
                            Ok(record) => {
                                self.handle_record(id, Life { attempt, rank, incarnation }, record)
                            }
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

    fn handle_record(&mut self, id: JobId, life: Life, record: Record) {
        let is_current = self.current(life).is_some();
        if let Record::Text { stream, at, text } = &record {
            self.compare_with_printed(id, life.rank, *stream, *at, text);
        }
        let job = self.job(id).edit();
        let Some(rank) = job.ranks.get_mut(life.rank.index()) else { return };
        match record {
            Record::Exit { exit, finalized, usage } => {
                self.handle_exit(life, exit, finalized, usage)
            }
            Record::Tally { sent, consumed } if is_current => {
                rank.sent.extend(sent);
                rank.consumed.extend(consumed);
            }
            Record::Tally { .. } => {}
            Record::Strayed(how) => self.handle_strayed(life.attempt, &how),
            // From any incarnation: a later one may begin from an image that was taken after it.
            Record::Text { stream, at, text } => {
                let printed = &mut rank.printed[stream as usize];
                let fresh = text.slice_ref(unprinted(&text, at, *printed));
                if fresh.is_empty() {
                    return;
                }
                *printed = at.after(&text);
                rank.fruitless_deaths = 0;
                let offset = job.output_end;
                job.output_end += fresh.len() as u64;
                let is_over = job.output_end - job.output_start > OUTPUT_KEPT_BYTES;
                if is_over {
                    job.output_start += OUTPUT_KEPT_BYTES / 16;
                }
                let drop_oldest =
                    is_over.then_some(Change::DropOutput { job: id, offsets: 0..job.output_start });
                self.ready.changes.extend(drop_oldest.into_iter().chain([Change::Output {
                    job: id,
                    offset,
                    stream,
                    text: fresh,
                }]));
            }
        }
    }

    fn compare_with_printed(
        &mut self,
        id: JobId,
        rank: Rank,
        stream: Stream,
        at: Position,
        text: &[u8],
    ) {
        let (now_ms, job) = (self.now_ms, self.job(id));
        let Some(record) = job.record.ranks.get(rank.index()) else { return };
        let echo = &mut job.terminal.echoes.entry(rank).or_default()[stream as usize];
        let changed = echo.hear(text, at, record.printed[stream as usize]);
        if !changed.is_empty() {
            let message = format!(
                "in a replay, rank {rank} printed other lines than before; its output lacks {}",
                changed.join(", ")
            );
            job.note(now_ms, EventKind::ReplayDiffers, message).rank = Some(rank.0);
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
        let owner_lags = job.owner.is_some_and(|(_, taken)| {
            job.record.output_end.saturating_sub(taken) > OWNER_LAG_BYTES
        });
        if terminal.credit_owed >= WINDOW_BYTES / 4 && !owner_lags {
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
