//! Turns what a rank wrote to its outbox into runs, one batch at a time.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use cmde_protocol::channel::Source;
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::job::exit_status;
use cmde_protocol::limits::{PIECE_BYTES, RUN_BYTES};
use cmde_protocol::observation::Observation;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::piece::{Gathering, Mark, Piece};
use cmde_protocol::terminal::Record;
use cmde_protocol::{Incarnation, Owner, Rank, codec};

use super::outgoing::Queued;
use super::{Action, RankMachine, Stage};

/// The stream of a rank's observations. The rank counts them one by one, and they travel in pieces.
#[derive(Default)]
pub struct Observations {
    pub end: Mark,
    unsent: Vec<u8>,
    made: u64,
    stable: u64,
    /// For each unstable piece, the number after it and how many had been made by then.
    pieces: VecDeque<(u64, u64)>,
    polls_closed: u64,
    /// The last program that has taken its part of the log, and the last that has a part in it.
    program_attached: u32,
    program_logged: u32,
}

impl Observations {
    pub fn after(end: Mark) -> Self {
        Self { end, ..Self::default() }
    }

    pub fn note_logged_program(&mut self, program: u32) {
        self.program_logged = self.program_logged.max(program);
    }

    /// Returns how many of the rank's observations are stable.
    pub fn handle_stable(&mut self, next: u64) -> u64 {
        while let Some(&(end, made)) = self.pieces.front()
            && end <= next
        {
            self.stable = made;
            self.pieces.pop_front();
        }
        self.stable
    }

    /// The piece up to which the stream must be stable, for the first `count` observations to be.
    fn covering(&self, count: u64) -> u64 {
        if count <= self.stable {
            return 0;
        }
        let place = self.pieces.partition_point(|&(_, made)| made < count);
        self.pieces
            .get(place)
            .map_or(self.end.next + u64::from(!self.unsent.is_empty()), |&(end, _)| end)
    }

    /// Where a restore from an image taken now must start reading. `None` while the process holds
    /// only a part of the log, as a wrapper does before it runs the program.
    pub fn resume_point(&self, began_at: u64) -> Option<u64> {
        match self.program_attached {
            0 => Some(began_at),
            attached => (attached >= self.program_logged).then_some(self.end.next),
        }
    }
}

/// A run whose pieces are still in the outbox.
struct Open<'a> {
    pieces: Gathering<'a>,
    delivered: Option<Incarnation>,
    needs: u64,
}

type Gathered<'a> = BTreeMap<Rank, Open<'a>>;

impl RankMachine {
    pub fn handle_outbox(&mut self, records: &mut dyn Iterator<Item = Outbound<'_>>) {
        let mut gathered = Gathered::new();
        for record in records {
            if !matches!(self.stage, Stage::Running) {
                return;
            }
            match record {
                Outbound::Piece { needs, bytes } => {
                    self.gather(&mut gathered, bytes, None, self.observations.covering(needs))
                }
                Outbound::Delivered { to, bytes } => self.gather(&mut gathered, bytes, Some(to), 0),
                Outbound::Observation(bytes) => {
                    self.add_observation(bytes);
                    self.observations.made += 1;
                }
                Outbound::Attached(program) => {
                    self.observations.program_attached = program;
                    self.add_own_observation(&Observation::Program(program));
                }
                Outbound::Parked(sender, pieces) => {
                    self.parked.entry(sender).or_default().insert(pieces)
                }
                Outbound::Unparked(sender, pieces) => {
                    self.parked.entry(sender).or_default().remove(pieces)
                }
                Outbound::Fetch(sender, pieces) => self.fetch(Source::Rank(sender), pieces),
                Outbound::Stalled(bytes) => self.note_stall(bytes),
                Outbound::Strayed(how) => self.send_record(&Record::Strayed(self.in_own_name(how))),
                Outbound::Diverged(how) => {
                    let how = self.in_own_name(how);
                    return self.give_up(Some(Report::Diverged(self.life().attempt, how)));
                }
            }
        }
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        // First, so that they are on their way before anything that follows from them.
        self.flush_observations();
        for (destination, open) in gathered {
            self.queue_run(destination, open);
        }
    }

    fn in_own_name(&self, text: &[u8]) -> String {
        let text = &text[..text.len().min(PIECE_BYTES / 4)];
        format!("rank {}: {}", self.life().rank, String::from_utf8_lossy(text))
    }

    fn note_stall(&mut self, bytes: &[u8]) {
        let Ok(stall) = codec::decode(bytes) else { return self.handle_corrupt_mailbox() };
        let report = Report::Rank(self.life(), RankReport::Stalled(stall));
        self.actions.push(Action::Report(self.stalled.insert(report).clone()));
    }

    pub fn handle_corrupt_mailbox(&mut self) {
        let reason = format!(
            "rank {} overwrote the memory that it shares with its executor: look for a stray pointer",
            self.life().rank
        );
        self.fail(exit_status::GAVE_UP, reason);
    }

    #[inline(always)]
    fn gather<'a>(
        &mut self,
        gathered: &mut Gathered<'a>,
        bytes: &'a [u8],
        delivered: Option<Incarnation>,
        needs: u64,
    ) {
        let Some(piece) = self.checked_piece(bytes) else { return self.handle_corrupt_mailbox() };
        let (header, destination) = (&piece.header, Rank(piece.header.envelope.destination));
        if !header.envelope.is_numbered() {
            return self.outgoing.push_note(
                Owner::Rank(destination),
                Bytes::copy_from_slice(bytes),
                needs,
                &mut self.actions,
            );
        }
        match gathered.get_mut(&destination) {
            Some(open)
                if open.pieces.end() == header.start()
                    && open.pieces.bytes() < RUN_BYTES
                    && (open.delivered, open.needs) == (delivered, needs) =>
            {
                open.pieces.push(piece)
            }
            _ => self.begin_run(gathered, piece, delivered, needs),
        }
    }

    #[inline(never)]
    fn begin_run<'a>(
        &mut self,
        gathered: &mut Gathered<'a>,
        first: Piece<'a>,
        delivered: Option<Incarnation>,
        needs: u64,
    ) {
        let destination = Rank(first.header.envelope.destination);
        if let Some(closed) = gathered.remove(&destination) {
            self.flush_observations();
            self.queue_run(destination, closed);
        }
        if self.sent.get(&destination).copied().unwrap_or_default() != first.header.start() {
            return self.handle_corrupt_mailbox();
        }
        gathered.insert(destination, Open { pieces: Gathering::new(first), delivered, needs });
    }

    #[inline(always)]
    fn checked_piece<'a>(&self, mut bytes: &'a [u8]) -> Option<Piece<'a>> {
        let piece = Piece::take(&mut bytes)?;
        let (own, envelope) = (self.life().rank.0, piece.header.envelope);
        let is_sound = bytes.is_empty()
            && envelope.source == own
            && envelope.destination != own
            && envelope.destination < self.start.spec.ranks;
        is_sound.then_some(piece)
    }

    fn queue_run(&mut self, destination: Rank, Open { pieces, delivered, needs }: Open<'_>) {
        self.sent.insert(destination, pieces.end());
        self.outgoing.push(
            Owner::Rank(destination),
            Queued { run: pieces.finish(), delivered, needs },
            &mut self.actions,
        );
    }

    fn add_observation(&mut self, bytes: &[u8]) {
        if bytes.len() > PIECE_BYTES {
            return self.handle_corrupt_mailbox();
        }
        if self.observations.unsent.len() + bytes.len() > PIECE_BYTES {
            self.flush_observations();
        }
        self.observations.unsent.extend_from_slice(bytes);
    }

    fn add_own_observation(&mut self, observation: &Observation) {
        self.add_observation(&codec::encode(observation));
    }

    fn flush_observations(&mut self) {
        let observations = &mut self.observations;
        if observations.unsent.is_empty() {
            return;
        }
        let run = observations.end.extend_with_record(&observations.unsent);
        observations.unsent.clear();
        observations.pieces.push_back((run.end.next, observations.made));
        self.outgoing.push(
            Owner::Rank(self.life().rank),
            Queued { run, delivered: None, needs: 0 },
            &mut self.actions,
        );
    }

    /// Logs that the rank's first `polls` polls are all accounted for. The count must have been read
    /// before the outbox was last drained, so that every successful one among them is logged.
    pub fn close_polls(&mut self, polls: u64) {
        if matches!(self.stage, Stage::Running) && polls > self.observations.polls_closed {
            self.observations.polls_closed = polls;
            self.add_own_observation(&Observation::PollsUntil(polls));
            self.flush_observations();
        }
    }
}
