//! A rank's process: libmp's real engine, a drawn program, and a model of the mailbox.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use cmde_libmp::engine::{
    Completion, Effect, Engine, Pattern, Polled, Question, RequestId, Turn, Watch,
};
use cmde_protocol::channel::Cut;
use cmde_protocol::control::Start;
use cmde_protocol::determinant::Answer;
use cmde_protocol::fragment::{self, Envelope, Header, Mark};
use cmde_protocol::job::OnDivergence;
use cmde_protocol::limits::{FRAGMENT_BYTES, MIB};
use cmde_protocol::outbound::Outbound;
use cmde_protocol::{IncarnationNumber, Rank, codec};
use rand::Rng;
use rand_pcg::Pcg64;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::files::{Point, Visit};
use crate::program::{Access, Op};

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
}

/// All that an image holds.
#[derive(Clone)]
pub struct Memory {
    pub engine: Engine<Vec<u8>>,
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
    pub transcript: Transcript,
    /// Where the undo log stood at the image.
    pub point: Point,
}

pub enum Record {
    Fragment { needs: u64, bytes: Vec<u8> },
    Delivered { to: IncarnationNumber, bytes: Vec<u8> },
    Attached,
    Determinant(Vec<u8>),
    Parked(Rank, Range<u64>),
    Unparked(Rank, Range<u64>),
    Fetch(Rank, Range<u64>),
    Diverged(String),
    Strayed(String),
    Stalled(Vec<u8>),
}

impl Record {
    pub fn outbound(&self) -> Outbound<'_> {
        match self {
            Record::Fragment { needs, bytes } => Outbound::Fragment { needs: *needs, bytes },
            Record::Delivered { to, bytes } => Outbound::Delivered { to: *to, bytes },
            Record::Attached => Outbound::Attached(1),
            Record::Determinant(bytes) => Outbound::Determinant(bytes),
            Record::Parked(rank, fragments) => Outbound::Parked(*rank, fragments.clone()),
            Record::Unparked(rank, fragments) => Outbound::Unparked(*rank, fragments.clone()),
            Record::Fetch(rank, fragments) => Outbound::Fetch(*rank, fragments.clone()),
            Record::Diverged(how) => Outbound::Diverged(how.as_bytes()),
            Record::Strayed(how) => Outbound::Strayed(how.as_bytes()),
            Record::Stalled(bytes) => Outbound::Stalled(bytes),
        }
    }
}

/// The mailbox and the pipes, which are no part of an image.
#[derive(Default)]
pub struct RankSegment {
    pub outbox: Vec<Record>,
    pub outbox_bytes: usize,
    pub inbox: VecDeque<Vec<u8>>,
    pub shm_queue: VecDeque<Vec<u8>>,
    pub consumed: BTreeMap<Rank, Mark>,
    pub polls: u64,
    /// The count of requests that libmp publishes: as of its last return, or one more in a stall.
    pub requests: u64,
    pub stable_determinants: u64,
    pub full: BTreeSet<Rank>,
    pub is_nudged: bool,
    pub has_rung: bool,
    pub output: Vec<u8>,
    pub input: VecDeque<u8>,
}

pub struct Process {
    pub memory: Memory,
    pub rank_segment: RankSegment,
    /// The determinants to replay, until the process first calls MPI.
    replay: Option<Vec<u8>>,
    watch: Watch,
    has_diverged: bool,
}

/// Gives a released fragment to its receiver if they share a shared-memory queue, and says which incarnation that is.
pub type ShmQueues<'a> = &'a mut dyn FnMut(Rank, &[u8]) -> Option<IncarnationNumber>;

#[derive(PartialEq)]
pub enum Pace {
    After(u64),
    Blocked,
    /// The process waits for its executor to answer a call that uses a file.
    FileCall,
    Exited,
}

impl Process {
    /// A process at the program's start, with the mailbox of `cut` if an image is to be restored.
    pub fn new(start: &Start, cut: Option<&Cut>, replay: &[u8], budget_bytes: u64) -> Self {
        let rank = start.incarnation.rank;
        let consumed = cut.iter().flat_map(|cut| cut.consumed.iter().copied()).collect();
        let mut memory = Memory {
            engine: Engine::new(rank, start.spec.ranks, budget_bytes),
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
            transcript: Transcript::default(),
            point: Point::default(),
        };
        memory.engine.determinant_log.hard_clocks = start.hard_clocks;
        memory.engine.determinant_log.ignores_divergence =
            start.spec.on_divergence == OnDivergence::Ignore;
        let rank_segment = RankSegment { consumed, ..RankSegment::default() };
        Self {
            memory,
            rank_segment,
            replay: Some(replay.to_vec()),
            watch: Watch::default(),
            has_diverged: false,
        }
    }

    /// The settings of this incarnation hold over those in the image.
    pub fn restore(&mut self, image: &Memory) {
        let fresh = std::mem::replace(&mut self.memory, image.clone()).engine.determinant_log;
        let determinant_log = &mut self.memory.engine.determinant_log;
        determinant_log.hard_clocks = fresh.hard_clocks;
        determinant_log.ignores_divergence = fresh.ignores_divergence;
    }

    /// Runs from one safe point to the next.
    pub fn step(
        &mut self,
        ops: &[Op],
        shm_queues: ShmQueues<'_>,
        random: &mut Pcg64,
        now_ms: u64,
    ) -> Pace {
        let Some(op) = ops.get(self.memory.next_op) else { return Pace::Exited };
        if self.has_diverged || self.rank_segment.outbox_bytes > OUTBOX_BYTES {
            self.rank_segment.has_rung = true;
            return Pace::Blocked;
        }
        if let Some(replay) = self.replay.take() {
            let mut rest = &replay[..];
            self.memory
                .engine
                .reincarnate(std::iter::from_fn(|| codec::decode_next(&mut rest).ok()));
            self.rank_segment.outbox.push(Record::Attached);
        }
        let is_waiting =
            matches!(op, Op::Receive { .. } | Op::WaitAny | Op::Poll { .. } | Op::Serve { .. })
                || self.memory.request.is_some();
        let was_nudged = is_waiting && self.take_in();
        self.flush(shm_queues);
        let pace = if self.has_diverged {
            Some(Pace::Blocked)
        } else {
            self.perform(op, shm_queues, random, now_ms)
        };
        self.flush(shm_queues);
        if was_nudged && pace == Some(Pace::Blocked) {
            let Memory { engine, request, posted, .. } = &self.memory;
            let request = [*request];
            let awaited =
                if request[0].is_some() { Question::All(&request) } else { Question::Any(posted) };
            if let Some(stall) = self.watch.look(engine, awaited) {
                self.rank_segment.requests = engine.requests_made();
                self.rank_segment.outbox.push(Record::Stalled(codec::encode(&stall)));
            }
        }
        pace.unwrap_or_else(|| {
            self.rank_segment.requests = self.memory.engine.requests_made();
            (self.memory.next_op, self.memory.steps) = (self.memory.next_op + 1, 0);
            Pace::After(if let Op::Compute(ms) = op { *ms } else { 0 })
        })
    }

    /// Returns whether the executor has nudged.
    fn take_in(&mut self) -> bool {
        let (engine, rank_segment) = (&mut self.memory.engine, &mut self.rank_segment);
        for bytes in rank_segment.shm_queue.drain(..).chain(rank_segment.inbox.drain(..)) {
            fragment::fragments(&bytes).for_each(|fragment| engine.accept(fragment));
        }
        if rank_segment.is_nudged {
            engine.review_waiting_sends(|peer| rank_segment.full.contains(&peer));
        }
        std::mem::take(&mut rank_segment.is_nudged)
    }

    /// `None` when the op is done.
    fn perform(
        &mut self,
        op: &Op,
        shm_queues: ShmQueues<'_>,
        random: &mut Pcg64,
        now_ms: u64,
    ) -> Option<Pace> {
        let memory = &mut self.memory;
        let pattern = |source, tag| Pattern { context: 0, source, tag: Some(tag) };
        match *op {
            Op::Send { to, tag, bytes, synchronous } => {
                return self.send(to, tag, bytes, synchronous, shm_queues);
            }
            Op::Receive { from, tag, bytes } => {
                let engine = &mut memory.engine;
                let post = || engine.post(pattern(from, tag), vec![0; bytes], true);
                memory.request.get_or_insert_with(post);
                return memory.finish_request();
            }
            Op::Post { from, tag, bytes } => {
                memory.posted.retain(Option::is_some);
                let request = memory.engine.post(pattern(Some(from), tag), vec![0; bytes], true);
                memory.posted.push(Some(request));
            }
            // One request alone is waited for by name, which is no race.
            Op::WaitAny if memory.request.is_some() || memory.posted.len() == 1 => {
                memory.request = memory.request.or_else(|| memory.posted.pop()?);
                return memory.finish_request();
            }
            Op::WaitAny => {
                let Polled::Yes(Answer::Complete(places)) =
                    memory.engine.poll(Question::Any(&memory.posted), true)
                else {
                    return Some(Pace::Blocked);
                };
                memory.request = memory.posted[places[0] as usize].take();
                return memory.finish_request();
            }
            Op::Poll { from, tag } => {
                memory.has_found =
                    match memory.engine.poll(Question::Probe(pattern(from, tag)), false) {
                        Polled::Wait => return Some(Pace::Blocked),
                        polled => polled != Polled::No,
                    };
                memory.steps += 1;
                if !memory.has_found && memory.steps < POLL_TRIES {
                    return Some(Pace::After(random.random_range(0..4 * memory.steps)));
                }
                memory.mix(memory.steps);
            }
            Op::Serve { tag, at_least } => return self.serve(tag, at_least, shm_queues),
            Op::IfFound => memory.next_op += usize::from(!memory.has_found),
            Op::IfLucky => memory.next_op += usize::from(random.random_bool(0.5)),
            Op::Unlogged => memory.mix(random.random()),
            Op::Random => {
                let mut bytes: [u8; 8] = random.random();
                memory.engine.determinant_log.draw_random(&mut bytes);
                memory.mix(u64::from_le_bytes(bytes));
            }
            Op::Clock => memory.clock = memory.engine.determinant_log.read_clock(0, now_ms as i64),
            Op::ReadInput(bytes) if self.rank_segment.input.len() < bytes => {
                return Some(Pace::Blocked);
            }
            Op::ReadInput(bytes) => {
                memory.transcript.input.extend(self.rank_segment.input.drain(..bytes));
                memory.mix(xxh3_64(&memory.transcript.input));
            }
            Op::Print => {
                let (rank, number) = (memory.engine.rank(), memory.transcript.lines.len());
                let line = format!("{rank} {number} {:x} {}", memory.digest, memory.clock);
                self.rank_segment.output.extend(line.bytes().chain([b'\n']));
                self.rank_segment.has_rung = true;
                memory.transcript.lines.push(line);
            }
            Op::File(_) => return Some(Pace::FileCall),
            Op::Compute(_) => {}
        }
        None
    }

    fn serve(&mut self, tag: i32, at_least: u64, shm_queues: ShmQueues<'_>) -> Option<Pace> {
        if self.memory.owes_answer {
            let receiving =
                (self.memory.steps == 0).then(|| self.memory.finish_request()).flatten();
            if let Some(pace) = receiving.or_else(|| self.send(None, tag, 8, false, shm_queues)) {
                return Some(pace);
            }
            (self.memory.owes_answer, self.memory.steps) = (false, 0);
            self.memory.served += 1;
        }
        let Memory { engine, request, owes_answer, served, .. } = &mut self.memory;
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
        shm_queues: ShmQueues<'_>,
    ) -> Option<Pace> {
        let memory = &mut self.memory;
        let destination = to.unwrap_or(memory.last_source);
        let kind = if synchronous { fragment::SYNCHRONOUS } else { fragment::DATA };
        let source = memory.engine.rank().0;
        let envelope = Envelope {
            context: 0,
            message_bytes: bytes as u64,
            source,
            destination: destination.0,
            tag,
            kind,
        };
        let (index, value) = (memory.steps, memory.digest.to_le_bytes());
        if index == envelope.fragments() {
            return memory.finish_request();
        }
        if index == 0 {
            let is_full = self.rank_segment.full.contains(&destination);
            memory.request = Some(memory.engine.open_send(destination, synchronous, is_full));
            memory.transcript.sent.push((destination, tag, xxh3_64(&value.repeat(bytes / 8))));
        }
        memory.steps += 1;
        let payload =
            value.repeat((bytes - index as usize * FRAGMENT_BYTES).min(FRAGMENT_BYTES) / 8);
        let (header, needs) = memory.engine.number(envelope, index as u32, &payload);
        self.flush(shm_queues);
        self.hand_over(&header, &payload, needs, shm_queues);
        Some(Pace::After(0))
    }

    fn hand_over(
        &mut self,
        header: &Header,
        payload: &[u8],
        needs: u64,
        shm_queues: ShmQueues<'_>,
    ) {
        let (rank_segment, bytes) = (&mut self.rank_segment, [header.as_bytes(), payload].concat());
        rank_segment.outbox_bytes += bytes.len();
        let is_released = needs <= rank_segment.stable_determinants;
        match is_released.then(|| shm_queues(Rank(header.envelope.destination), &bytes)).flatten() {
            Some(to) if header.envelope.is_numbered() => {
                rank_segment.outbox.push(Record::Delivered { to, bytes })
            }
            Some(_) => {}
            None => {
                rank_segment.outbox.push(Record::Fragment { needs, bytes });
                rank_segment.has_rung = true;
            }
        }
    }

    fn flush(&mut self, shm_queues: ShmQueues<'_>) {
        self.memory
            .engine
            .take_consumed(|peer, mark| _ = self.rank_segment.consumed.insert(peer, mark));
        while !self.has_diverged
            && let Some(effect) = self.memory.engine.next_effect()
        {
            let rank_segment = &mut self.rank_segment;
            rank_segment.has_rung |= matches!(effect, Effect::Fetch(..) | Effect::Diverged(_));
            match effect {
                Effect::Polls(polls) => rank_segment.polls = polls,
                Effect::Observe(determinant) => {
                    rank_segment.outbox.push(Record::Determinant(codec::encode(&determinant)))
                }
                Effect::Note { header, needs } => self.hand_over(&header, &[], needs, shm_queues),
                Effect::Parked(peer, fragments) => {
                    rank_segment.outbox.push(Record::Parked(peer, fragments))
                }
                Effect::Unparked(peer, fragments) => {
                    rank_segment.outbox.push(Record::Unparked(peer, fragments))
                }
                Effect::Fetch(peer, fragments) => {
                    rank_segment.outbox.push(Record::Fetch(peer, fragments))
                }
                Effect::Strayed(how) => rank_segment.outbox.push(Record::Strayed(how)),
                Effect::Diverged(how) => {
                    rank_segment.outbox.push(Record::Diverged(how));
                    self.has_diverged = true;
                }
            }
        }
    }
}

impl Memory {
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
        let Some(completion) = self.engine.completion(request) else { return Some(Pace::Blocked) };
        if let (Completion::Received { envelope, .. }, Some(bytes)) =
            (completion, self.engine.release(request))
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
