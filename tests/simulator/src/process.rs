//! A rank's process: libmp's real [`Endpoint`] under a drawn program.

use cmde_libmp::engine::{Completion, Pattern, Polled, Question, RequestId, Turn};
use cmde_libmp::{Asking, Endpoint};
use cmde_mailbox::RankSide;
use cmde_protocol::Rank;
use cmde_protocol::determinant::Answer;
use cmde_protocol::fragment::{self, Envelope};
use cmde_protocol::limits::{FRAGMENT_BYTES, MIB};
use cmde_protocol::pmi::Call;
use rand::Rng;
use rand_pcg::Pcg64;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::files::{Point, Visit};
use crate::mailbox::Mailbox;
use crate::program::{Access, Op};
use crate::srun::Srun;

const OUTBOX_BYTES: usize = MIB;
const POLL_TRIES: u64 = 6;

/// What a rank has done, as its program saw it: peers, tags and digests, lines, and files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    pub sent: Vec<(Rank, i32, u64)>,
    pub received: Vec<(Rank, i32, u64)>,
    pub lines: Vec<String>,
    pub input: Vec<u8>,
    pub visits: Vec<Visit>,
    /// What each of a script's steps has printed.
    pub step_outputs: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub struct Process {
    endpoint: Endpoint<Vec<u8>, Mailbox>,
    next_op: usize,
    /// How far the op has come: fragments sent, or tries made.
    steps: u64,
    request: Option<RequestId>,
    posted: Vec<Option<RequestId>>,
    digest: u64,
    clock: i64,
    last_source: Rank,
    has_found: bool,
    served: u64,
    owes_answer: bool,
    srun: Option<Srun>,
    asking: Option<Asking>,
    pub transcript: Transcript,
    /// Where the undo log stood at the image.
    pub point: Point,
}

#[derive(PartialEq)]
pub enum Pace {
    After(u64),
    Blocked,
    /// The process waits for its executor to answer a call that uses a file.
    FileCall,
    Exited,
}

impl Process {
    /// A process at the program's start.
    pub fn new(mailbox: Mailbox) -> Self {
        let rank = mailbox.rank();
        Self {
            endpoint: Endpoint::new(mailbox),
            next_op: 0,
            steps: 0,
            request: None,
            posted: Vec::new(),
            digest: rank.0.into(),
            clock: 0,
            last_source: rank,
            has_found: false,
            served: 0,
            owes_answer: false,
            srun: None,
            asking: None,
            transcript: Transcript::default(),
            point: Point::default(),
        }
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.endpoint.mailbox
    }

    pub fn mailbox_mut(&mut self) -> &mut Mailbox {
        &mut self.endpoint.mailbox
    }

    /// Comes to a safe point, as it does for an image.
    pub fn pause(&mut self) {
        if self.mailbox().has_been_entered {
            self.endpoint.leave();
        }
    }

    pub fn image(&mut self) -> Self {
        let mailbox = std::mem::take(self.mailbox_mut());
        let image = self.clone();
        *self.mailbox_mut() = mailbox;
        image
    }

    pub fn restore(&mut self, image: &Self) {
        *self.mailbox_mut() = std::mem::replace(self, image.clone()).endpoint.mailbox;
    }

    /// Runs from one safe point to the next.
    pub fn step(&mut self, ops: &[Op], random: &mut Pcg64, now_ms: u64) -> Pace {
        let Some(op) = ops.get(self.next_op) else { return Pace::Exited };
        if self.mailbox().outbox_bytes > OUTBOX_BYTES {
            self.mailbox_mut().has_rung = true;
            return Pace::Blocked;
        }
        assert!(self.endpoint.enter().is_ok());
        if matches!(op, Op::WaitAny | Op::Poll { .. } | Op::Serve { .. }) {
            self.endpoint.take_in();
        }
        while !self.mailbox().awaits_end {
            let pace = self.perform(op, random, now_ms);
            self.endpoint.flush();
            let request = [self.request];
            let awaited = if request[0].is_some() {
                Question::All(&request)
            } else {
                Question::Any(&self.posted)
            };
            match pace {
                _ if self.endpoint.mailbox.awaits_end => {}
                Some(Pace::Blocked) if self.asking.is_some() => {
                    if !self.endpoint.take_in() {
                        return Pace::Blocked;
                    }
                }
                Some(Pace::Blocked) if op.is_of_mpi() && self.endpoint.advance(awaited) => {}
                Some(pace) => return pace,
                None => {
                    self.endpoint.leave();
                    (self.next_op, self.steps) = (self.next_op + 1, 0);
                    return Pace::After(if let Op::Compute(ms) = op { *ms } else { 0 });
                }
            }
        }
        Pace::Blocked
    }

    /// `None` when the op is done.
    fn perform(&mut self, op: &Op, random: &mut Pcg64, now_ms: u64) -> Option<Pace> {
        let pattern = |source, tag| Pattern { context: 0, source, tag: Some(tag) };
        match *op {
            Op::Send { to, tag, bytes, synchronous } => {
                return self.send(to, tag, bytes, synchronous);
            }
            Op::Receive { from, tag, bytes } => {
                let engine = &mut self.endpoint.engine;
                let post = || engine.post(pattern(from, tag), vec![0; bytes], true);
                self.request.get_or_insert_with(post);
                return self.finish_request();
            }
            Op::Post { from, tag, bytes } => {
                self.posted.retain(Option::is_some);
                let request =
                    self.endpoint.engine.post(pattern(Some(from), tag), vec![0; bytes], true);
                self.posted.push(Some(request));
            }
            // One request alone is waited for by name, which is no race.
            Op::WaitAny if self.request.is_some() || self.posted.len() == 1 => {
                self.request = self.request.or_else(|| self.posted.pop()?);
                return self.finish_request();
            }
            Op::WaitAny => {
                let Polled::Yes(Answer::Chosen(place)) =
                    self.endpoint.engine.poll(Question::Any(&self.posted), true)
                else {
                    return Some(Pace::Blocked);
                };
                self.request = self.posted[place as usize].take();
                return self.finish_request();
            }
            Op::Poll { from, tag } => {
                self.has_found =
                    match self.endpoint.engine.poll(Question::Probe(pattern(from, tag)), false) {
                        Polled::Wait => return Some(Pace::Blocked),
                        polled => polled != Polled::No,
                    };
                self.steps += 1;
                if !self.has_found && self.steps < POLL_TRIES {
                    return Some(Pace::After(random.random_range(0..4 * self.steps)));
                }
                self.mix(self.steps);
            }
            Op::Serve { tag, at_least } => return self.serve(tag, at_least),
            Op::IfFound => self.next_op += usize::from(!self.has_found),
            Op::IfLucky => self.next_op += usize::from(random.random_bool(0.5)),
            Op::Unlogged => self.mix(random.random()),
            Op::Random => {
                let mut bytes: [u8; 8] = random.random();
                self.endpoint.engine.determinant_log.draw_random(&mut bytes);
                self.mix(u64::from_le_bytes(bytes));
            }
            Op::Clock => {
                self.clock = self.endpoint.engine.determinant_log.read_clock(0, now_ms as i64)
            }
            Op::ReadInput(bytes) if self.endpoint.mailbox.input.len() < bytes => {
                return Some(Pace::Blocked);
            }
            Op::ReadInput(bytes) => {
                self.transcript.input.extend(self.endpoint.mailbox.input.drain(..bytes));
                self.mix(xxh3_64(&self.transcript.input));
            }
            Op::Print => {
                let (rank, number) = (self.endpoint.engine.rank(), self.transcript.lines.len());
                let line = format!("{rank} {number} {:x} {}", self.digest, self.clock);
                self.endpoint.mailbox.output.extend(line.bytes().chain([b'\n']));
                self.endpoint.mailbox.has_rung = true;
                self.transcript.lines.push(line);
            }
            Op::Srun(ref command) => {
                let number = self.transcript.step_outputs.len() as u64;
                let srun = self.srun.get_or_insert_with(|| Srun::new(number));
                if let Some(ms) = srun.ask(command, &mut self.endpoint.mailbox) {
                    return Some(Pace::After(ms));
                }
                let output = self.srun.take()?.output;
                self.mix(xxh3_64(&output));
                self.transcript.step_outputs.push(output);
            }
            Op::File(_) => return Some(Pace::FileCall),
            Op::Ask(ref call) => {
                let endpoint = &mut self.endpoint;
                let asking = self.asking.get_or_insert_with(|| endpoint.begin_asking(call.clone()));
                let Some(reply) = endpoint.look_for_reply(asking) else {
                    return Some(Pace::Blocked);
                };
                self.asking = None;
                // The other replies depend on where ranks are.
                if let Call::Spawn(_) = call {
                    self.mix(reply.expect("a spawn within the limits is granted").into());
                }
            }
            Op::Meet(rank) => _ = self.endpoint.engine.meet(rank),
            Op::Compute(_) => {}
        }
        None
    }

    fn serve(&mut self, tag: i32, at_least: u64) -> Option<Pace> {
        if self.owes_answer {
            let receiving = (self.steps == 0).then(|| self.finish_request()).flatten();
            if let Some(pace) = receiving.or_else(|| self.send(None, tag, 8, false)) {
                return Some(pace);
            }
            (self.owes_answer, self.steps) = (false, 0);
            self.served += 1;
        }
        let Self { endpoint, request, owes_answer, served, .. } = self;
        let engine = &mut endpoint.engine;
        engine.serve(Some(Pattern { context: 0, source: None, tag: Some(tag) }));
        let never = Question::Any(&[]);
        match engine.take_turn((*served < at_least).then_some(never)) {
            Turn::Serve(message) => {
                engine.set_aside(message);
                (*request, *owes_answer) = (Some(engine.post_probed(message, vec![0; 8])), true);
                Some(Pace::After(0))
            }
            Turn::Wait => Some(Pace::Blocked),
            Turn::Over | Turn::Resume(_) => None,
        }
    }

    /// Sends a fragment at a time, so that an image may fall inside a message.
    fn send(
        &mut self,
        to: Option<Rank>,
        tag: i32,
        bytes: usize,
        synchronous: bool,
    ) -> Option<Pace> {
        let destination = to.unwrap_or(self.last_source);
        let kind = if synchronous { fragment::SYNCHRONOUS } else { fragment::DATA };
        let source = self.endpoint.engine.rank().0;
        let envelope = Envelope {
            context: 0,
            message_bytes: bytes as u64,
            source,
            destination: destination.0,
            tag,
            kind,
        };
        let (index, value) = (self.steps, self.digest.to_le_bytes());
        if index == envelope.fragments() {
            return self.finish_request();
        }
        if index == 0 {
            let is_full = self.mailbox().is_full(destination);
            self.request = Some(self.endpoint.engine.open_send(destination, synchronous, is_full));
            self.transcript.sent.push((destination, tag, xxh3_64(&value.repeat(bytes / 8))));
        }
        if index > 0 {
            self.endpoint.take_in();
        }
        if !self.endpoint.may_send(&envelope, index as u32) {
            self.steps = envelope.fragments();
            self.endpoint.defer(
                self.request?,
                (envelope, index as u32),
                value.repeat(bytes / 8),
                None,
            );
            return Some(Pace::After(0));
        }
        self.steps += 1;
        let payload =
            value.repeat((bytes - index as usize * FRAGMENT_BYTES).min(FRAGMENT_BYTES) / 8);
        self.endpoint.send_fragment(envelope, index as u32, &payload);
        Some(Pace::After(0))
    }

    pub fn is_in_mpi(&self, ops: &[Op]) -> bool {
        let Mailbox { awaits_end, outbox_bytes, .. } = self.mailbox();
        ops.get(self.next_op).is_some_and(Op::is_of_mpi)
            && !awaits_end
            && *outbox_bytes <= OUTBOX_BYTES
    }

    pub fn next_access(&self, ops: &[Op]) -> Option<Access> {
        if let Op::File(access) = ops.get(self.next_op)? { Some(*access) } else { None }
    }

    /// Completes the op that makes this access.
    pub fn visit(&mut self, access: Access, contents: &mut u64) {
        let found = *contents;
        self.mix(found);
        if access.is_update {
            *contents = self.digest;
        }
        self.transcript.visits.push(Visit { access, found, left: *contents });
        self.next_op += 1;
    }

    fn mix(&mut self, value: u64) {
        self.digest = xxh3_64_with_seed(&value.to_le_bytes(), self.digest);
    }

    fn finish_request(&mut self) -> Option<Pace> {
        let request = self.request?;
        let Some(completion) = self.endpoint.engine.completion(request) else {
            return Some(Pace::Blocked);
        };
        if let (Completion::Received { envelope, .. }, Some(bytes)) =
            (completion, self.endpoint.engine.release(request))
        {
            let digest = xxh3_64(&bytes);
            self.last_source = Rank(envelope.source);
            self.transcript.received.push((self.last_source, envelope.tag, digest));
            self.mix(digest ^ u64::from(envelope.source));
        }
        self.request = None;
        None
    }
}
