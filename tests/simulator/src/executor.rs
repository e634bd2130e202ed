//! An executor: the real [`Driver`] and its machines, on modelled links and processes.

use std::io;
use std::rc::Rc;
use std::task::{Context, Waker};

use bytes::Bytes;
use cmde_executor::driver::Driver;
use cmde_executor::process::{self, Notice, Occasion, Platform};
use cmde_executor::rank::RankMachine;
use cmde_mailbox::{Corrupt, Exchange, ExecutorSide, Phase};
use cmde_protocol::channel::ImageRecord;
use cmde_protocol::conduct;
use cmde_protocol::control::Report;
use cmde_protocol::fragment::{self, Mark};
use cmde_protocol::job::{Recovery, Route, Usage};
use cmde_protocol::outbound::Outbound;
use cmde_protocol::path::{Call, Contact, Grant};
use cmde_protocol::pmi;
use cmde_protocol::step::{Answer, Question};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ComponentId, Frame, ImageId, Incarnation, JobId, Message, Rank, SavepointId};
use cmde_snapshot::Exit;
use rand::Rng;

use crate::checkers;
use crate::mailbox::{Mailbox, Queued, Record};
use crate::network::{Peer, Signal, Target, targets};
use crate::paths::Socket;
use crate::process::{Pace, Process};
use crate::program::Program;
use crate::store::Chunk;
use crate::world::{Event, NodeId, World};

const BATCH_MS: u64 = 25;
/// What an inbox takes before its rank has read it.
const INBOX_FRAGMENTS: usize = 16;
/// What a queue takes of one member's, which is few enough that sends often have to wait.
const QUEUE_FRAGMENTS: usize = 2;

pub type Executor = Driver<Hosted>;

/// Something that takes a while.
#[derive(Debug)]
pub enum Task {
    Step,
    /// One of its direct paths is ready.
    Wake,
    Doorbell,
    FileCall,
    /// Start the process, from the image in this chunk or afresh.
    Launch(Option<ChunkHash>),
    FetchChunk(ChunkHash),
    Capture(ImageId),
    Upload(ImageId),
    StoreInFlight(SavepointId, bool),
    Vet,
    Reap,
}

/// A modelled process, with what the kernel and its supervisor would know of it.
pub struct Hosted {
    pub job: JobId,
    pub program: Rc<Program>,
    pub process: Process,
    is_launched: bool,
    /// A `Step` is on its way, or is owed to the process when it runs again.
    is_due: bool,
    pub is_braked: bool,
    pub is_stopped: bool,
    /// A `Doorbell` is on its way. It stands for the readiness of the output pipe too.
    is_ringing: bool,
    has_rung: bool,
    is_catching_up: bool,
    pub exit: Option<Exit>,
    pub savepoint: Option<SavepointId>,
    pub failed_uploads: usize,
    /// The chunk of the newest image, then those of a savepoint's messages.
    pub chunks: Vec<(ChunkHash, Chunk)>,
    /// Its ends of direct paths.
    sockets: Vec<Socket>,
    /// The members whose incarnations have yet to be looked up.
    new_links: Vec<(Rank, u64)>,
    /// Tasks with their longest delays, and marks, until [`World::settle`] takes them.
    tasks: Vec<(u64, Task)>,
    marks: Vec<&'static str>,
}

impl Hosted {
    pub fn wake(&mut self) {
        if !std::mem::replace(&mut self.is_due, true) && !self.is_stopped {
            self.tasks.push((1, Task::Step));
        }
    }
}

impl Hosted {
    fn path_news(&mut self, peer: Rank) -> &mut (u32, u64) {
        self.wake();
        let mailbox = self.process.mailbox_mut();
        mailbox.has_path_news = true;
        mailbox.paths.entry(peer).or_default()
    }
}

impl process::Process for Hosted {
    type Handle = ();
    type Wire = Socket;

    fn mailbox(&mut self) -> &mut impl ExecutorSide {
        self
    }

    fn handle_launched(&mut self, (): (), _: bool) {
        self.is_launched = true;
        self.tasks.push((30, Task::Step));
    }

    fn kill(&mut self, _is_final: bool) {
        if self.exit.is_none() {
            self.exit = Some(Exit::Signal(9));
            self.tasks.push((3, Task::Reap));
        }
    }

    fn stop(&mut self) {
        (self.is_braked, self.is_stopped) = (true, true);
        self.marks.push("a rank was paused on an executor that reached nobody");
    }

    fn resume(&mut self) {
        if std::mem::take(&mut self.is_stopped) {
            self.is_due = false;
            self.wake();
        }
        self.is_braked = false;
    }

    /// Drawn programs handle no signal.
    fn signal(&mut self, signals: &[conduct::Signal]) {
        if let (None, Some(last)) = (self.exit, signals.last()) {
            self.exit = Some(Exit::Signal(last.number));
            self.tasks.push((3, Task::Reap));
        }
    }

    fn take_image(&mut self, id: ImageId, occasion: Occasion) {
        (self.savepoint, self.failed_uploads) = (occasion.savepoint, occasion.failed_uploads);
        self.is_braked |= occasion.then_stop;
        self.tasks.push((8, Task::Capture(id)));
    }

    fn store_in_flight(&mut self, chunk: Option<(ChunkHash, Bytes)>, is_last: bool) {
        self.chunks.extend(chunk.map(|(hash, fragments)| (hash, Chunk::Fragments(fragments))));
        self.tasks.extend(self.savepoint.map(|id| (20, Task::StoreInFlight(id, is_last))));
    }

    fn end_savepoint(&mut self) {
        self.savepoint = None;
    }

    fn catch_up(&mut self, _: bool) {
        self.is_catching_up = true;
    }

    fn vet(&mut self) {
        self.tasks.push((3, Task::Vet));
    }

    fn hand_over(&mut self, grant: Grant, socket: Socket) -> io::Result<()> {
        self.process.mailbox_mut().courier.push_back((grant, socket.wire.clone()));
        self.sockets.push(socket);
        Ok(())
    }

    fn stage_out(&mut self) {
        unreachable!("simulated jobs have no staged files")
    }

    fn answer(&mut self, answer: Box<Answer>) {
        self.process.mailbox_mut().answers.insert(answer.ticket, *answer);
    }

    fn read_output(&mut self) -> [Vec<u8>; 2] {
        [std::mem::take(&mut self.process.mailbox_mut().output), Vec::new()]
    }

    fn unread_input(&self) -> usize {
        self.process.mailbox().input.len()
    }

    /// A drawn program reads no further than the end of its input.
    fn close_input(&mut self) {}

    fn poll_is_alive(&mut self, _: &mut Context<'_>) -> bool {
        self.is_launched && self.exit.is_none()
    }

    fn poll_write_input(&mut self, _: &mut Context<'_>, bytes: &[u8]) -> Option<usize> {
        self.process.mailbox_mut().input.extend(bytes);
        self.wake();
        Some(bytes.len())
    }

    fn poll_doorbell(&mut self, _: &mut Context<'_>) -> bool {
        std::mem::take(&mut self.has_rung)
    }

    fn poll_output(&mut self, _: &mut Context<'_>) -> bool {
        !self.is_ringing && !self.process.mailbox().output.is_empty()
    }

    fn poll_questions(&mut self, _: &mut Context<'_>) -> Option<Vec<Question>> {
        let questions = std::mem::take(&mut self.process.mailbox_mut().questions);
        (!questions.is_empty()).then_some(questions)
    }
}

impl ExecutorSide for Hosted {
    fn drain<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Iterator<Item = Outbound<'_>>) -> T,
    ) -> Result<T, Corrupt> {
        if std::mem::take(&mut self.process.mailbox_mut().outbox_bytes) > 64 * 1024 {
            self.wake();
        }
        let mailbox = self.process.mailbox_mut();
        mailbox.has_rung = false;
        Ok(consume(&mut std::mem::take(&mut mailbox.outbox).iter().map(Record::outbound)))
    }

    fn deliver<'a>(&mut self, mut fragments: impl Iterator<Item = &'a [u8]>) -> usize {
        let mut taken = 0;
        while let Some(fragment) = fragments.next()
            && self.process.mailbox().inbox.len() < INBOX_FRAGMENTS
        {
            self.process.mailbox_mut().inbox.push_back(fragment.to_vec());
            taken += fragment.len();
            self.wake();
        }
        taken
    }

    fn set_stable_determinants(&mut self, count: u64) {
        self.process.mailbox_mut().stable_determinants = count;
        (!self.sockets.is_empty()).then(|| self.wake());
    }

    fn halt_after(&mut self, _: Option<u64>) {
        unreachable!("simulated jobs have no faults of their own")
    }

    fn halted_after(&self) -> u64 {
        0
    }

    fn set_full(&mut self, peer: Rank, full: bool) {
        if full {
            self.process.mailbox_mut().full.insert(peer);
            self.marks.push("a channel was over its quota");
        } else if self.process.mailbox_mut().full.remove(&peer) {
            self.nudge();
        }
    }

    fn nudge(&mut self) {
        self.process.mailbox_mut().is_nudged = true;
        self.wake();
    }

    fn reply(&mut self, serial: u32, reply: pmi::Reply) {
        self.process.mailbox_mut().reply = pmi::to_word(serial, reply);
        self.nudge();
    }

    fn polls(&self) -> u64 {
        self.process.mailbox().polls
    }

    fn is_replaying(&self) -> bool {
        self.process.mailbox().is_replaying
    }

    fn phase(&self) -> Phase {
        if self.exit == Some(Exit::Code(0)) { Phase::Finalized } else { Phase::Initialized }
    }

    fn carried(&self) -> [u32; 5] {
        [0; 5]
    }

    fn consumed(&self) -> Vec<(Rank, Mark)> {
        self.process.mailbox().consumed.iter().map(|(rank, mark)| (*rank, *mark)).collect()
    }

    fn sent(&self) -> Vec<(Rank, u64)> {
        self.process.mailbox().sent.iter().map(|(rank, count)| (*rank, *count)).collect()
    }

    fn unlog(&mut self, peer: Rank, from: u64) {
        self.new_links.push((peer, from));
    }

    fn end_round(&mut self) -> u64 {
        let round = &self.process.mailbox().round;
        round.replace(round.get() + 1)
    }

    fn set_stable_round(&mut self, round: u64) {
        self.process.mailbox_mut().stable_round = round;
    }

    fn unread(&self) -> io::Result<Vec<u8>> {
        let is_unlogged = |queued: &&Queued| {
            queued.cause.is_some()
                && fragment::fragments(&queued.bytes).all(|one| one.header.envelope.is_numbered())
        };
        Ok(self
            .process
            .mailbox()
            .shm_queue
            .iter()
            .filter(is_unlogged)
            .flat_map(|queued| queued.bytes.clone())
            .collect())
    }

    fn set_clock(&mut self, now_ms: u64) {
        self.process.mailbox_mut().clock_ms = now_ms;
    }

    fn set_path(&mut self, peer: Rank, serial: u32) {
        self.path_news(peer).0 = serial;
    }

    fn set_passed(&mut self, peer: Rank, end: u64) {
        self.path_news(peer).1 = end;
    }

    fn exchange_with(&self, peer: Rank) -> Exchange {
        let Mailbox { sent, acknowledged, consumed, .. } = self.process.mailbox();
        let [sent, acknowledged] =
            [sent, acknowledged].map(|counts| counts.get(&peer).map_or(0, |count| *count));
        Exchange { sent, acknowledged, consumed: consumed.get(&peer).map_or(0, |mark| mark.next) }
    }

    /// Also true of a rank that waits for its input, and so breaks the promise.
    fn awaits_release(&self) -> bool {
        !self.is_due
    }
}

/// The world, as one executor acts on it.
struct Surroundings<'a> {
    world: &'a mut World,
    node: NodeId,
}

impl Platform for Surroundings<'_> {
    type Process = Hosted;

    fn send(&mut self, server: ComponentId, frame: Frame) {
        self.world.send_to_server(self.node, server, frame);
    }

    fn report(&mut self, report: Report) {
        self.world.report(self.node, report);
    }

    fn dial(&mut self, call: Call, contact: Contact) {
        self.world.dial_path(self.node, call, &contact);
    }

    fn launch(
        &mut self,
        rank: &RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
    ) -> io::Result<Option<Hosted>> {
        let (cut, budget_bytes) =
            (image.as_ref().map(|image| &image.cut), self.world.scenario.budget_bytes);
        self.world.ledger.note_launch(&rank.start);
        Ok(Some(Hosted {
            job: rank.start.job,
            program: self.world.scenario.programs[&rank.start.spec.name].clone(),
            process: Process::new(Mailbox::new(
                &rank.start,
                cut,
                replay,
                budget_bytes,
                self.world.round.clone(),
            )),
            is_launched: false,
            is_due: true,
            is_braked: false,
            is_stopped: false,
            is_ringing: false,
            has_rung: false,
            is_catching_up: false,
            exit: None,
            savepoint: None,
            failed_uploads: 0,
            chunks: Vec::new(),
            sockets: Vec::new(),
            new_links: Vec::new(),
            tasks: vec![(20, Task::Launch(image.map(|image| image.manifest[0])))],
            marks: Vec::new(),
        }))
    }

    fn fetch_chunk(&mut self, incarnation: Incarnation, hash: ChunkHash) {
        self.world.soon(10, self.node, Event::Rank(incarnation, Task::FetchChunk(hash)));
    }

    fn forget(&mut self, incarnation: Incarnation, process: Option<Hosted>) {
        let Some(mut hosted) = process else { return };
        self.world.close_sockets(&mut hosted);
        if hosted.is_launched && hosted.exit.is_none() {
            checkers::only_lost_ranks_roll_back(self.world, self.node, incarnation);
        }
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
        let Peer::Dialled(target) = peer else { unreachable!("nobody calls an executor") };
        let host = &mut executor.host;
        match (target, signal) {
            (Target::Dispatcher, Signal::Up) => {
                self.report_join(node, host.ranks.keys().copied().collect())
            }
            (Target::Dispatcher, Signal::Down { .. }) => host.handle_disconnected(),
            (Target::Server(server, _), Signal::Up) => host.handle_connected(server),
            // The link is dialled again, and what it has lost is sent again when it is up.
            (Target::Server(..), Signal::Down { .. }) => {}
            (Target::Dispatcher, Signal::Frame(Frame { message: Message::Order(order), .. })) => {
                host.handle_order(order, self.now_ms);
                self.keep_links(node, targets(host.servers()));
            }
            (
                Target::Server(..),
                Signal::Frame(Frame { message: Message::ChannelReply(reply), payload }),
            ) => host.handle_reply(reply, payload, self.now_ms),
            (target, Signal::Frame(frame)) => unreachable!("{target:?} sent an executor {frame:?}"),
        }
        self.act(node, executor);
    }

    pub fn tick_executor(&mut self, node: NodeId, executor: &mut Executor) {
        if self.scenario.spec.recovery == Recovery::Auto {
            let joins = self.random.random_bool(self.scenario.chance_of_joining);
            executor.host.join_after_ns = if joins { 0 } else { u64::MAX };
        }
        executor.handle_tick(self.reaches_anyone(node), self.now_ms);
        for (incarnation, hosted) in
            executor.processes().filter(|(_, hosted)| hosted.is_catching_up)
        {
            self.files_of(hosted.job).catch_up(incarnation, hosted.process.mailbox().requests);
        }
        self.act(node, executor);
    }

    /// Schedules the tasks that a process has been given.
    fn settle(&mut self, node: NodeId, incarnation: Incarnation, hosted: &mut Hosted) {
        for (most_ms, task) in hosted.tasks.drain(..) {
            self.soon(most_ms, node, Event::Rank(incarnation, task));
        }
        hosted.marks.drain(..).for_each(|mark| self.mark(mark));
    }

    fn close_sockets(&mut self, hosted: &mut Hosted) {
        for path in Vec::from_iter(hosted.sockets.drain(..).map(|socket| socket.path)) {
            self.stir(path);
        }
    }

    pub fn kill_rank(&mut self, node: NodeId, incarnation: Incarnation, hosted: &mut Hosted) {
        process::Process::kill(hosted, false);
        self.settle(node, incarnation, hosted);
    }

    /// Runs the event loop until it would sleep.
    pub fn act(&mut self, node: NodeId, executor: &mut Executor) {
        let (now_ms, mut context) = (self.now_ms, Context::from_waker(Waker::noop()));
        executor.act(&mut Surroundings { world: self, node }, now_ms);
        while executor.poll(&mut context, now_ms) {
            executor.act(&mut Surroundings { world: self, node }, now_ms);
        }
        let here = Vec::from_iter(executor.processes().map(|(incarnation, _)| incarnation));
        for (incarnation, hosted) in executor.processes() {
            for (peer, from) in std::mem::take(&mut hosted.new_links) {
                let member =
                    here.iter().find(|one| (one.attempt, one.rank) == (incarnation.attempt, peer));
                if let Some(member) = member {
                    let mailbox = hosted.process.mailbox_mut();
                    mailbox.links.entry(peer).or_insert((from, member.number));
                    mailbox.members.insert(peer, (0, false));
                }
            }
            self.settle(node, incarnation, hosted);
        }
        executor.host.check_invariants();
        executor.host.ranks.values().for_each(|rank| checkers::buffers_are_bounded(self, rank));
        if !executor.host.ranks.is_empty() {
            self.tick_by(node, now_ms + BATCH_MS);
        }
        if self.nodes[node].end_by_ms.is_some()
            && executor.host.is_idle()
            && !self.is_up(node, Target::Dispatcher)
        {
            self.end(node);
        }
    }

    pub fn run_task(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
        task: Task,
    ) {
        let notice = match task {
            // The executor learns of a step only through the doorbell.
            Task::Step => return self.step(node, executor, incarnation),
            Task::Wake => {
                let Some(hosted) = executor.process(incarnation) else { return };
                hosted.wake();
                return self.settle(node, incarnation, hosted);
            }
            Task::Doorbell => executor.process(incarnation).and_then(|hosted| {
                (hosted.is_ringing, hosted.has_rung) = (false, true);
                None
            }),
            Task::FileCall => self.answer_file_call(node, executor, incarnation),
            Task::Launch(image) => self.launch(node, executor, incarnation, image),
            Task::FetchChunk(hash) => Some(self.fetch_in_flight(node, executor, hash)),
            Task::Capture(id) => self.capture(node, executor, incarnation, id),
            Task::Upload(id) => self.upload_image(node, executor, incarnation, id),
            Task::StoreInFlight(savepoint, is_last) => {
                self.upload_in_flight(node, executor, incarnation, savepoint, is_last)
            }
            Task::Vet => Some(Notice::Vetted(true)),
            Task::Reap => self.reap(executor, incarnation),
        };
        if let Some(notice) = notice {
            executor.handle_notice(incarnation, notice, self.now_ms);
        }
        self.act(node, executor);
    }

    fn step(&mut self, node: NodeId, executor: &mut Executor, incarnation: Incarnation) {
        let mut others = Vec::from_iter(executor.processes());
        let Some(place) = others.iter().position(|(other, _)| *other == incarnation) else {
            return;
        };
        let (_, hosted) = others.swap_remove(place);
        if hosted.exit.is_some() || hosted.is_stopped {
            return;
        }
        // Now and then the queues are full.
        let has_shm_queues =
            self.scenario.spec.route == Route::Auto && self.random.random_bool(0.9);
        others.retain(|(other, hosted)| other.attempt == incarnation.attempt && hosted.is_launched);
        let mailbox = hosted.process.mailbox_mut();
        let is_linked = |other: &Incarnation| {
            mailbox.links.get(&other.rank).is_some_and(|(_, number)| *number == other.number)
        };
        let members = others.iter().filter(|(other, _)| is_linked(other)).map(|(other, hosted)| {
            let Mailbox { shm_queue, is_crowded, .. } = hosted.process.mailbox();
            let queued = shm_queue.iter().filter(|queued| queued.from == incarnation.rank).count();
            (other.rank, (QUEUE_FRAGMENTS.saturating_sub(queued), *is_crowded))
        });
        (mailbox.members, mailbox.awaits_room) = (members.collect(), false);
        let queued = mailbox.shm_queue.len();
        let neighbours = others.iter().rev().filter(|_| has_shm_queues).map(|(other, hosted)| {
            let room = INBOX_FRAGMENTS.saturating_sub(hosted.process.mailbox().shm_queue.len());
            (other.rank, (other.number, room))
        });
        hosted.process.mailbox_mut().neighbours = neighbours.collect();
        let mut pace = Pace::After(0);
        while pace == Pace::After(0) && self.random.random_bool(0.9) {
            let ops = &hosted.program.ops[incarnation.rank.index()];
            pace = hosted.process.step(ops, &mut self.random, self.now_ms);
        }
        for (rank, fragment) in hosted.process.mailbox_mut().delivered.drain(..) {
            let (_, other) =
                others.iter_mut().find(|(other, _)| other.rank == rank).expect("it is a neighbour");
            fragment.cause.inspect(|_| self.mark_once("a message went unlogged"));
            other.process.mailbox_mut().shm_queue.push_back(fragment);
            other.wake();
        }
        let mailbox = hosted.process.mailbox_mut();
        mailbox.awaits_room.then(|| self.mark_once("a send waited for room in a queue"));
        mailbox.is_crowded.then(|| self.mark_once("a rank was crowded"));
        // Outside a step no queue has room, since nothing would carry a fragment over.
        mailbox.neighbours.clear();
        let links = mailbox.links.keys().map(|&peer| (peer, (0, false)));
        mailbox.members = links.collect();
        if mailbox.shm_queue.len() < queued {
            let waiting =
                others.iter_mut().filter(|(_, other)| other.process.mailbox().awaits_room);
            waiting.for_each(|(_, other)| other.wake());
        }
        hosted.sockets.iter().for_each(|socket| self.stir(socket.path));
        // A rank does not sleep on a socket that is ready, and one look reads each only once.
        let is_in_mpi = hosted.process.is_in_mpi(&hosted.program.ops[incarnation.rank.index()]);
        if pace == Pace::Blocked
            && is_in_mpi
            && hosted.sockets.iter().any(|socket| socket.wire.is_readable())
        {
            pace = Pace::After(1);
        }
        hosted.is_due = pace != Pace::Blocked;
        match pace {
            Pace::After(ms) => self.schedule(ms, node, Event::Rank(incarnation, Task::Step)),
            Pace::Blocked => {}
            Pace::FileCall => {
                self.ambush_file_call(node);
                self.schedule(0, node, Event::Rank(incarnation, Task::FileCall))
            }
            Pace::Exited => {
                hosted.exit = Some(Exit::Code(0));
                self.ledger.transcripts.insert(incarnation, hosted.process.transcript.clone());
                self.soon(3, node, Event::Rank(incarnation, Task::Reap));
            }
        }
        if hosted.process.mailbox().has_rung && !std::mem::replace(&mut hosted.is_ringing, true) {
            self.soon(1, node, Event::Rank(incarnation, Task::Doorbell));
        }
        others.into_iter().for_each(|(other, hosted)| self.settle(node, other, hosted));
    }

    fn reap(&mut self, executor: &mut Executor, incarnation: Incarnation) -> Option<Notice<()>> {
        let hosted = executor.process(incarnation)?;
        let exit = hosted.exit?;
        self.close_sockets(hosted);
        if !hosted.is_launched {
            self.mark("a rank was killed at its launch");
            return Some(Notice::KilledAtLaunch);
        }
        self.files_of(hosted.job).close(
            incarnation,
            hosted.process.mailbox().requests,
            exit == Exit::Code(0),
        );
        Some(Notice::Ended(exit, Usage::default()))
    }
}
