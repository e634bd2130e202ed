//! The real platform: links to other components, and Linux processes with their mailboxes and pipes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::Context;

use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_mailbox::WINDOW_SEGMENT_FD;
use cmde_mailbox::{ExecutorSide, FOR_THE_OUTBOX, Mailbox, NodeSegment, REPLAY_FD, Settings};
use cmde_protocol::channel::{Cut, ImageRecord};
use cmde_protocol::client::Update;
use cmde_protocol::conduct;
use cmde_protocol::control::Report;
use cmde_protocol::job::Route;
use cmde_protocol::limits::RANKS_BEYOND_SLOTS;
use cmde_protocol::path::{Call, Contact, Grant};
use cmde_protocol::step::{Answer, Errand, Question};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{AttemptId, ComponentId, Frame, ImageId, Incarnation, Transport};
use cmde_snapshot::Lent;
use cmde_transport::{Alarm, Connection, Member, Stores};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::brake::Brake;
use crate::budget::Budget;
use crate::dialler::Miss;
use crate::pipes::{self, Pipes};
use crate::process::{Notice, Occasion, Platform, Process};
use crate::rank::RankMachine;
use crate::signals::Signals;
use crate::step_channel::StepChannel;
use crate::supervisor::{Command, Notices, Presence, Supervisor};
use crate::threads::Threads;
use crate::windows::Windows;
use crate::workspace::Courier;
use crate::{Config, image};

/// A rank keeps this part of its log's quota in messages that no receive has asked for yet.
const UNEXPECTED_PART_OF_QUOTA: u64 = 16;

/// Launches wait while more ranks than this are still ending, since each holds its descriptors until then.
const MOST_ENDING: usize = 32;
/// One that takes longer is stuck, as on a file system that hangs, and is no longer waited for.
const ENDING_PATIENCE: Duration = Duration::from_secs(60);

/// What all ranks of an executor share.
pub struct Linux {
    pub member: Member,
    pub config: Config,
    pub stores: Stores,
    pub courier: Courier,
    pub turns: image::Turns,
    /// The budget of memory, then that of the disk.
    pub budgets: [Budget; 2],
    pub shared_memory: BTreeMap<AttemptId, (NodeSegment, Arc<Windows>)>,
    pub notices: mpsc::UnboundedSender<(Incarnation, Notice)>,
    /// Each incarnation's download of a chunk of a savepoint's messages.
    pub downloads: BTreeMap<Incarnation, JoinSet<()>>,
    /// The supervisors of forgotten incarnations, and since when.
    pub ending: Vec<(Presence, Instant)>,
    pub threads: Threads,
    /// The cluster's, by this executor's own credentials.
    pub transport: Transport,
    pub calls: JoinSet<(Call, Result<Connection, Miss>)>,
}

/// A launched process tree.
pub struct Handle {
    /// Of its first process.
    pub pidfd: OwnedFd,
    pub reaper: i32,
}

pub struct Attached {
    pub mailbox: Mailbox,
    pipes: Pipes,
    step_channel: Option<StepChannel>,
    supervisor: Sender<Command>,
    supervisors_presence: Option<Presence>,
    brake: Brake,
    lent: Lent,
    /// Held from the launch until the process is seen to end.
    pidfd: Option<AsyncFd<OwnedFd>>,
    /// Taken when the job's last signal comes. `pidfd` is then the reaper's, which ends with the last process.
    reaper: Option<Pid>,
    has_private_directory: bool,
    ended: Alarm,
    /// An image's upload or download, which ends with the process.
    transfer: JoinSet<()>,
    in_flight: Option<mpsc::UnboundedSender<image::InFlight>>,
    stores: Stores,
    notices: Notices,
}

impl Linux {
    fn notices_of(&self, incarnation: Incarnation) -> Notices {
        Notices { incarnation, sender: self.notices.clone() }
    }

    /// Lets go of those that have ended.
    fn count_ending(&mut self) -> usize {
        self.ending
            .retain(|(presence, since)| !presence.is_over() && since.elapsed() < ENDING_PATIENCE);
        self.ending.len()
    }
}

impl Platform for Linux {
    type Process = Attached;

    fn send(&mut self, server: ComponentId, frame: Frame) {
        self.member.channel_memories.send(&mut self.member.hub, server, frame)
    }

    fn report(&mut self, report: Report) {
        self.member.report(report)
    }

    fn dial(&mut self, call: Call, contact: Contact) {
        let (network, transport) = (self.member.network.clone(), self.transport);
        self.calls.spawn(async move {
            let outcome = network.dial_path(&contact, transport, call).await;
            let miss = |error| match error {
                cmde_transport::Error::Refused(_) => Miss::Refused,
                error => {
                    tracing::info!("{} cannot be called for a direct path: {error}", contact.id);
                    Miss::Unreached
                }
            };
            (call, outcome.map_err(miss))
        });
    }

    fn launch(
        &mut self,
        machine: &RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
    ) -> io::Result<Option<Attached>> {
        if self.count_ending() > MOST_ENDING {
            return Ok(None);
        }
        let start = &machine.start;
        let Incarnation { attempt, rank, .. } = start.incarnation;
        let (ranks, slots) = (start.ranks, self.config.slots);
        let (node_segment, windows) = match self.shared_memory.entry(attempt) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let most_places = slots + u32::from(start.spec.oversubscribes) * RANKS_BEYOND_SLOTS;
                place.insert((NodeSegment::new(ranks.min(slots), most_places)?, Windows::new()?))
            }
        };
        let windows = windows.clone();
        let settings = Settings {
            incarnation: start.incarnation,
            use_shm_queues: start.spec.route == Route::Auto,
            hard_clocks: start.hard_clocks,
            ignores_divergence: machine.ignores_divergence(),
            never_replays: machine.never_replays(),
            unexpected_budget_bytes: start.spec.log_quota_bytes / UNEXPECTED_PART_OF_QUOTA,
            ranks,
            world: start.world,
        };
        let beginning = Cut::default();
        let cut = image.as_ref().map_or(&beginning, |image| &image.cut);
        let Some((mut mailbox, mut given)) = Mailbox::new(node_segment, &settings, cut)? else {
            return Ok(None);
        };
        mailbox.halt_after(machine.halt_after());
        let pipes = Pipes::new(&mut given)?;
        let step_channel = start.spec.script().map(|_| StepChannel::new(&mut given)).transpose()?;
        let mut log = File::from(memfd_create("cmde-replay", MemfdFlags::CLOEXEC)?);
        log.write_all(replay)?;
        given.extend([
            (REPLAY_FD, log.into()),
            (WINDOW_SEGMENT_FD, windows.file.try_clone()?.into()),
        ]);
        let mut transfer = JoinSet::new();
        let fetched = image.map(|image| {
            let (sink, fetched) = mpsc::channel(image::CHUNKS_IN_FLIGHT);
            let (stores, turns) = (self.stores.clone(), self.turns.clone());
            transfer.spawn(image::download(stores, turns, rank, image.manifest, sink));
            fetched
        });
        let (brake, notices) = (Brake::default(), self.notices_of(start.incarnation));
        let lent = Lent::default();
        let supervisor = Supervisor {
            lent: lent.clone(),
            start: start.clone(),
            config: self.config.clone(),
            gate: mailbox.gate(),
            brake: brake.clone(),
            notices: notices.clone(),
            courier: self.courier.clone(),
            turns: self.turns.clone(),
            confinement: self.config.confinement_of(start),
            budgets: self.budgets.clone(),
            workspace: None,
            windows,
            known_files: Default::default(),
            signals: Signals::new(start),
            parcels: Default::default(),
            submissions: Default::default(),
        };
        let (supervisor, presence) = supervisor.spawn(&self.threads, fetched, given)?;
        Ok(Some(Attached {
            mailbox,
            pipes,
            step_channel,
            supervisor,
            supervisors_presence: Some(presence),
            brake,
            lent,
            pidfd: None,
            reaper: None,
            has_private_directory: start.spec.inputs.is_some(),
            ended: Alarm::default(),
            transfer,
            in_flight: None,
            stores: self.stores.clone(),
            notices,
        }))
    }

    fn fetch_chunk(&mut self, incarnation: Incarnation, hash: ChunkHash) {
        let (notices, mut task) = (self.notices_of(incarnation), JoinSet::new());
        let download = image::download_chunk(self.stores.clone(), incarnation.rank, hash);
        task.spawn(async move { notices.send(download.await) });
        self.downloads.insert(incarnation, task);
    }

    fn forget(&mut self, incarnation: Incarnation, process: Option<Attached>) {
        let presence = process.and_then(|mut process| process.supervisors_presence.take());
        self.ending.extend(presence.map(|presence| (presence, Instant::now())));
        self.count_ending();
        self.downloads.remove(&incarnation);
    }
}

impl Process for Attached {
    type Handle = Handle;
    type Wire = OwnedFd;

    fn mailbox(&mut self) -> &mut impl ExecutorSide {
        &mut self.mailbox
    }

    fn handle_launched(&mut self, Handle { pidfd, reaper }: Handle, has_first_library: bool) {
        self.reaper = Pid::from_raw(reaper);
        if !has_first_library {
            self.mailbox.announce();
        }
        self.pidfd = pipes::watch(pidfd).ok();
        if self.pidfd.is_none() {
            self.kill(false);
        }
    }

    fn kill(&mut self, is_final: bool) {
        if let Some((pidfd, _)) = self.pidfd.take().zip(self.reaper) {
            // The supervisor may be busy with an image. The signal fails only if the process has gone.
            let _ = pidfd_send_signal(pidfd.get_ref(), Signal::KILL);
        }
        self.transfer.abort_all();
        let _ = self.supervisor.send(Command::End { is_final });
    }

    fn stop(&mut self) {
        self.brake.set();
        let _ = self.supervisor.send(Command::Stop);
    }

    fn resume(&mut self) {
        self.brake.release();
    }

    fn signal(&mut self, signals: &[conduct::Signal]) {
        // The reaper's id is its own until the supervisor has been told of the end.
        if let Some(reaper) = self
            .reaper
            .filter(|_| self.pidfd.is_some() && signals.iter().any(|signal| signal.is_last))
            && let Ok(pidfd) =
                pidfd_open(reaper, PidfdFlags::empty()).map_err(Into::into).and_then(pipes::watch)
        {
            (self.pidfd, self.reaper, self.ended) = (Some(pidfd), None, Alarm::default());
        }
        let _ = self.supervisor.send(Command::Signal(signals.into()));
    }

    fn take_image(&mut self, id: ImageId, occasion: Occasion) {
        if occasion.then_stop {
            self.brake.set();
        }
        // This queue stays short: the machine sends one chunk, and waits.
        let (sender, in_flight) = mpsc::unbounded_channel();
        (self.in_flight, self.transfer) = (Some(sender), JoinSet::new());
        let (stores, supervisor) = (self.stores.clone(), self.supervisor.clone());
        let notices = self.notices.clone();
        self.transfer.spawn(image::upload(stores, id, supervisor, occasion, in_flight, notices));
    }

    fn store_in_flight(&mut self, chunk: Option<(ChunkHash, Bytes)>, is_last: bool) {
        // The upload ends early only with its process.
        let _ = self.in_flight.as_ref().map(|upload| upload.send((chunk, is_last)));
    }

    fn end_savepoint(&mut self) {
        self.in_flight = None;
    }

    fn catch_up(&mut self, is_past_its_messages: bool) {
        let _ = self.supervisor.send(Command::CatchUp { is_past_its_messages });
    }

    fn vet(&mut self) {
        let _ = self.supervisor.send(Command::Vet);
    }

    fn hand_over(&mut self, grant: Grant, socket: OwnedFd) -> io::Result<()> {
        self.lent.add(&socket)?;
        self.mailbox.hand_over(&grant, &socket)
    }

    fn stage_out(&mut self) {
        let _ = self.supervisor.send(Command::StageOut);
    }

    fn answer(&mut self, answer: Box<Answer>) {
        let Some(step_channel) = &self.step_channel else { return };
        if let Ok(Update { exit_code: None, .. }) = answer.outcome {
            return step_channel.answers.put(&answer);
        }
        let _ = self.supervisor.send(Command::EndStep(answer, step_channel.answers.clone()));
    }

    fn read_output(&mut self) -> [Vec<u8>; 2] {
        self.pipes.output.each_mut().map(|pipe| pipe.drain())
    }

    fn unread_input(&self) -> usize {
        self.pipes.unread_input()
    }

    fn close_input(&mut self) {
        self.pipes.close_input();
    }

    fn poll_is_alive(&mut self, context: &mut Context<'_>) -> bool {
        let Some(pidfd) = &self.pidfd else { return false };
        if self.ended.poll(context, |context| pidfd.poll_read_ready(context)).is_ready() {
            self.kill(false);
        }
        self.pidfd.is_some()
    }

    fn poll_write_input(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Option<usize> {
        self.pipes.poll_write_input(context, bytes)
    }

    fn poll_doorbell(&mut self, context: &mut Context<'_>) -> bool {
        let doorbell = &mut self.pipes.doorbell;
        doorbell.poll(context) && {
            // Only a poll that finds nothing has the task woken.
            let is_for_the_outbox = doorbell.drain().contains(&FOR_THE_OUTBOX);
            (!is_for_the_outbox).then(|| context.waker().wake_by_ref());
            is_for_the_outbox
        }
    }

    fn poll_output(&mut self, context: &mut Context<'_>) -> bool {
        self.pipes.output.each_mut().map(|pipe| pipe.poll(context)).contains(&true)
    }

    fn poll_questions(&mut self, context: &mut Context<'_>) -> Option<Vec<Question>> {
        let mut questions = self.step_channel.as_mut()?.poll(context)?;
        for first in questions.iter().filter(|question| question.starts_a_job()) {
            let _ = self.supervisor.send(Command::NoteStep(first.ticket));
        }
        let answers = &self.step_channel.as_ref()?.answers;
        for first in questions
            .extract_if(.., |question| self.has_private_directory && question.command.is_some())
        {
            let _ = self.supervisor.send(Command::PackStep(Box::new(first), answers.clone()));
        }
        let is_of_queue = |one: &mut Question| matches!(one.more.errand, Some(Errand::Queue(_)));
        for question in questions.extract_if(.., is_of_queue) {
            let _ = self.supervisor.send(Command::AskOfQueue(Box::new(question)));
        }
        Some(questions)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.kill(false);
    }
}
