//! An executor's shell: the real [`Host`], joined to modelled processes.

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_executor::host::{Action, Host};
use cmde_executor::rank::{Death, Deed, RankMachine};
use cmde_mailbox::Phase;
use cmde_protocol::channel::ImageRecord;
use cmde_protocol::job::Route;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::terminal::Stream;
use cmde_protocol::{Frame, ImageId, Incarnation, Life, Message, Rank, SavepointId};
use cmde_snapshot::Exit;
use rand::Rng;

use crate::checkers;
use crate::network::{Peer, Signal, Target, targets};
use crate::process::{Pace, Process, Record};
use crate::store::Chunk;
use crate::world::{Event, NodeId, World};

const BATCH_MS: u64 = 25;
/// What an inbox takes before its rank has read it.
const INBOX_PIECES: usize = 16;

/// Something that takes a while.
#[derive(Debug)]
pub enum Task {
    Step,
    Doorbell,
    FileCall,
    Launch { image: Option<Box<ImageRecord>>, replay: Bytes },
    FetchChunk(ChunkHash),
    Capture(ImageId),
    Upload(ImageId),
    StoreInFlight(SavepointId, bool),
    Reap,
}

pub struct Hosted {
    pub process: Process,
    /// A `Step` is on its way, or is owed to it when it runs again.
    pub is_due: bool,
    pub is_braked: bool,
    pub is_stopped: bool,
    pub is_rung: bool,
    pub exit: Option<Exit>,
    pub savepoint: Option<SavepointId>,
    /// Of the newest image, and of a savepoint's messages.
    pub chunks: Vec<(ChunkHash, Chunk)>,
}

#[derive(Default)]
pub struct Executor {
    pub host: Host,
    pub processes: BTreeMap<Life, Hosted>,
}

impl Hosted {
    /// Reads the outbox, and the output too if asked, in the order that the real shell does.
    pub fn collect(&mut self, rank: &mut RankMachine, with_output: bool, now_ms: u64) {
        let seat = &mut self.process.seat;
        (seat.outbox_bytes, seat.has_rung) = (0, false);
        rank.handle_outbox(&mut std::mem::take(&mut seat.outbox).iter().map(Record::outbound));
        if with_output && !seat.output.is_empty() {
            rank.close_polls(seat.polls);
            rank.handle_output(Stream::Stdout, &std::mem::take(&mut seat.output), now_ms);
        }
    }

    pub fn consumed(&self) -> Vec<(Rank, cmde_protocol::piece::Mark)> {
        self.process.seat.consumed.iter().map(|(rank, mark)| (*rank, *mark)).collect()
    }
}

impl World {
    pub fn executor_hears(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        peer: Peer,
        signal: Signal,
    ) {
        let host = &mut executor.host;
        match (peer, signal) {
            (Peer::Dialled(Target::Dispatcher), Signal::Up) => {
                self.report_join(node, host.ranks.keys().copied().collect())
            }
            (Peer::Dialled(Target::Dispatcher), Signal::Down { .. }) => host.handle_disconnected(),
            (Peer::Dialled(Target::Server(server, _)), Signal::Up) => host.handle_connected(server),
            (_, Signal::Frame(Frame { message: Message::Order(order), .. })) => {
                host.handle_order(order, self.now_ms);
                self.keep_links(node, targets(host.servers()));
            }
            (_, Signal::Frame(Frame { message: Message::ChannelReply(reply), payload })) => {
                host.handle_reply(reply, payload, self.now_ms)
            }
            _ => {}
        }
        self.act(node, executor);
    }

    pub fn tick_executor(&mut self, node: NodeId, executor: &mut Executor) {
        executor.host.set_cut_off(!self.reaches_anyone(node));
        executor.host.handle_tick(self.now_ms);
        for life in executor.processes.keys().copied().collect::<Vec<_>>() {
            self.answer_doorbell(node, executor, life);
            if executor.host.ranks.get(&life).is_some_and(RankMachine::has_caught_up) {
                self.files.catch_up(life, executor.processes[&life].process.seat.requests);
            }
        }
        self.act(node, executor);
    }

    pub fn wake(&mut self, node: NodeId, life: Life, hosted: &mut Hosted) {
        if !std::mem::replace(&mut hosted.is_due, true) && !hosted.is_stopped {
            self.soon(1, node, Event::Rank(life, Task::Step));
        }
    }

    pub fn kill_rank(&mut self, node: NodeId, life: Life, hosted: &mut Hosted) {
        if hosted.exit.is_none() {
            hosted.exit = Some(Exit::Signal(9));
            self.soon(3, node, Event::Rank(life, Task::Reap));
        }
    }

    pub fn act(&mut self, node: NodeId, executor: &mut Executor) {
        loop {
            for (&life, hosted) in &mut executor.processes {
                let Some(rank) = executor.host.ranks.get_mut(&life) else { continue };
                let seat = &mut hosted.process.seat;
                let before = (seat.inbox.len(), seat.input.len());
                rank.deliver(|pieces| {
                    let mut taken = 0;
                    while let Some(piece) = pieces.next()
                        && seat.inbox.len() < INBOX_PIECES
                    {
                        seat.inbox.push_back(piece.to_vec());
                        taken += piece.len();
                    }
                    taken
                });
                while let Some(bytes) = rank.unwritten_input().filter(|bytes| !bytes.is_empty()) {
                    seat.input.extend(bytes);
                    rank.handle_input_written(bytes.len());
                }
                if before != (seat.inbox.len(), seat.input.len()) {
                    self.wake(node, life, hosted);
                }
            }
            let actions = executor.host.take_actions();
            if actions.is_empty() {
                break;
            }
            actions.into_iter().for_each(|action| self.perform(node, executor, action));
        }
        if !executor.host.ranks.is_empty() {
            self.tick_by(node, self.now_ms + BATCH_MS);
        }
        if self.nodes[node].end_by_ms.is_some()
            && executor.host.is_idle()
            && !self.is_up(node, Target::Dispatcher)
        {
            self.end(node);
        }
    }

    fn perform(&mut self, node: NodeId, executor: &mut Executor, action: Action) {
        let (life, deed) = match action {
            Action::Channel(server, frame) => return self.send_to_server(node, server, frame),
            Action::Report(report) => return self.report(node, report),
            Action::Forget(life) => {
                if executor.processes.remove(&life).is_some_and(|hosted| hosted.exit.is_none()) {
                    checkers::only_lost_ranks_roll_back(self, node, life);
                }
                return;
            }
            Action::Process(life, deed) => (life, deed),
        };
        let task = |task| Event::Rank(life, task);
        match (deed, executor.processes.get_mut(&life)) {
            (Deed::Launch { image, replay }, _) => {
                self.soon(20, node, task(Task::Launch { image, replay }))
            }
            (Deed::FetchChunk(hash), _) => self.soon(10, node, task(Task::FetchChunk(hash))),
            (_, None) | (Deed::Deliver, _) => {}
            (Deed::Harvest | Deed::Answer(_) | Deed::HaltAfter(_), _) => {
                unreachable!("simulated jobs have no staged files, steps or faults of their own")
            }
            (Deed::TakeImage { id, savepoint, then_stop }, Some(hosted)) => {
                (hosted.savepoint, hosted.is_braked) = (savepoint, hosted.is_braked || then_stop);
                self.soon(8, node, task(Task::Capture(id)));
            }
            (Deed::StoreInFlight { chunk, is_last }, Some(hosted)) => {
                hosted.chunks.extend(chunk.map(|(hash, pieces)| (hash, Chunk::Pieces(pieces))));
                if let Some(savepoint) = hosted.savepoint {
                    self.soon(20, node, task(Task::StoreInFlight(savepoint, is_last)));
                }
            }
            (Deed::EndSavepoint, Some(hosted)) => hosted.savepoint = None,
            (Deed::Stop, Some(hosted)) => {
                (hosted.is_braked, hosted.is_stopped) = (true, true);
                self.mark("a rank was paused on an executor that reached nobody");
            }
            (Deed::Continue, Some(hosted)) => {
                if std::mem::take(&mut hosted.is_stopped) {
                    hosted.is_due = false;
                    self.wake(node, life, hosted);
                }
                hosted.is_braked = false;
            }
            (Deed::Kill, Some(hosted)) => self.kill_rank(node, life, hosted),
            (Deed::Subscribe, Some(hosted)) => executor
                .host
                .ranks
                .get_mut(&life)
                .into_iter()
                .for_each(|rank| rank.subscribe(&hosted.consumed())),
            (Deed::StableObservations(count), Some(hosted)) => {
                hosted.process.seat.stable_observations = count
            }
            (Deed::Full(peer, true), Some(hosted)) => {
                hosted.process.seat.full.insert(peer);
                self.mark("a channel was over its quota");
            }
            (Deed::Full(peer, false), Some(hosted))
                if !hosted.process.seat.full.contains(&peer) => {}
            (deed @ (Deed::Full(..) | Deed::Nudge), Some(hosted)) => {
                hosted.process.seat.full.retain(|&peer| deed != Deed::Full(peer, false));
                hosted.process.seat.is_nudged = true;
                self.wake(node, life, hosted);
            }
        }
    }

    pub fn run_task(&mut self, node: NodeId, executor: &mut Executor, life: Life, task: Task) {
        match task {
            Task::Step => return self.step(node, executor, life),
            Task::Doorbell => self.answer_doorbell(node, executor, life),
            Task::FileCall => self.answer_file_call(node, executor, life),
            Task::Launch { image, replay } => {
                self.launch(node, executor, life, image.as_deref(), &replay)
            }
            Task::FetchChunk(hash) => {
                if let Some(Chunk::Pieces(pieces)) =
                    self.fetch(node, &mut executor.host, life, hash)
                {
                    executor
                        .host
                        .ranks
                        .get_mut(&life)
                        .into_iter()
                        .for_each(|rank| rank.handle_chunk(pieces.clone()));
                    self.mark("messages in flight came back from a savepoint");
                }
            }
            Task::Reap => self.reap(executor, life),
            Task::Capture(_) | Task::Upload(_) | Task::StoreInFlight(..) => {
                self.save(node, executor, life, task)
            }
        }
        self.act(node, executor);
    }

    fn step(&mut self, node: NodeId, executor: &mut Executor, life: Life) {
        let Some(mut hosted) = executor.processes.remove(&life) else { return };
        let (program, mut woken) = (self.scenario.program.clone(), Vec::new());
        let (has_lanes, mut is_lane_full) =
            (self.scenario.spec.route == Route::Auto, self.random.random_bool(0.1));
        let mut lanes = |rank, piece: &[u8]| {
            let at = |incarnation| Life { rank, incarnation: Incarnation(incarnation), ..life };
            let (receiver, other) =
                executor.processes.range_mut(at(0)..=at(u32::MAX)).next_back()?;
            if !has_lanes
                || std::mem::take(&mut is_lane_full)
                || other.process.seat.lane.len() >= INBOX_PIECES
            {
                return None;
            }
            other.process.seat.lane.push_back(piece.to_vec());
            woken.push(*receiver);
            Some(receiver.incarnation)
        };
        if hosted.exit.is_none() && !hosted.is_stopped {
            let mut pace = Pace::After(0);
            while pace == Pace::After(0) && self.random.random_bool(0.9) {
                pace = hosted.process.step(
                    &program.ops[life.rank.index()],
                    &mut lanes,
                    &mut self.random,
                    self.now_ms,
                );
            }
            hosted.is_due = pace != Pace::Blocked;
            match pace {
                Pace::After(ms) => self.schedule(ms, node, Event::Rank(life, Task::Step)),
                Pace::Blocked => {}
                Pace::FileCall => self.schedule(0, node, Event::Rank(life, Task::FileCall)),
                Pace::Exited => {
                    hosted.exit = Some(Exit::Code(0));
                    self.ledger.transcripts.insert(life, hosted.process.memory.transcript.clone());
                    self.soon(3, node, Event::Rank(life, Task::Reap));
                }
            }
            if hosted.process.seat.has_rung && !std::mem::replace(&mut hosted.is_rung, true) {
                self.soon(1, node, Event::Rank(life, Task::Doorbell));
            }
        }
        executor.processes.insert(life, hosted);
        for receiver in woken {
            executor
                .processes
                .get_mut(&receiver)
                .into_iter()
                .for_each(|other| self.wake(node, receiver, other));
        }
    }

    fn answer_doorbell(&mut self, node: NodeId, executor: &mut Executor, life: Life) {
        let (Some(rank), Some(hosted)) =
            (executor.host.ranks.get_mut(&life), executor.processes.get_mut(&life))
        else {
            return;
        };
        hosted.is_rung = false;
        if hosted.exit.is_none() && rank.has_room() {
            let was_filling = hosted.process.seat.outbox_bytes > 64 * 1024;
            hosted.collect(rank, rank.has_room_for_output(), self.now_ms);
            checkers::buffers_are_bounded(self, rank);
            if was_filling {
                self.wake(node, life, hosted);
            }
        }
    }

    fn reap(&mut self, executor: &mut Executor, life: Life) {
        let (Some(rank), Some(mut hosted)) =
            (executor.host.ranks.get_mut(&life), executor.processes.remove(&life))
        else {
            return;
        };
        let Some(exit) = hosted.exit else { return };
        self.files.close(life, hosted.process.seat.requests, exit == Exit::Code(0));
        if rank.is_fault(exit) {
            rank.salvage_outbox(&mut hosted.process.seat.outbox.iter().map(Record::outbound));
        } else {
            hosted.collect(rank, true, self.now_ms);
        }
        let phase = if exit == Exit::Code(0) { Phase::Finalized } else { Phase::Initialized };
        rank.handle_death(Death { exit, phase, consumed: hosted.consumed() }, self.now_ms);
    }
}
