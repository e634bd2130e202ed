//! One incarnation's state machine joined to its process, mailbox and pipes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::task::Context;

use cmde_mailbox::{Commons, Mailbox, REPLAY_FD, Settings};
use cmde_protocol::channel::{Cut, ImageRecord};
use cmde_protocol::control::RankReport;
use cmde_protocol::job::{Program, Route, exit_status};
use cmde_protocol::terminal::Stream;
use cmde_protocol::{AttemptId, ImageId, Life};
use cmde_snapshot::Exit;
use cmde_transport::{Alarm, Stores};
use nix::errno::Errno;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::brake::Brake;
use crate::budget::Budget;
use crate::capture::Occasion;
use crate::desk::Desk;
use crate::pipes::{self, Pipes};
use crate::rank::{Death, Deed, Pause, RankMachine};
use crate::supervisor::{Command, Notice, Notices, Supervisor};
use crate::workspace::Courier;
use crate::{Config, files, image};

/// A rank keeps this part of its log's quota in messages that no receive has asked for yet.
const UNEXPECTED_PART_OF_QUOTA: u64 = 16;

/// What all ranks of an executor share.
pub struct Surroundings {
    pub config: Config,
    pub stores: Stores,
    pub courier: Courier,
    /// Of memory, and of the disk.
    pub budgets: [Budget; 2],
    pub commons: BTreeMap<AttemptId, Commons>,
}

pub struct Hosted {
    notices: Notices,
    process: Option<Attached>,
    /// The download of a chunk of a savepoint's messages.
    chunk: JoinSet<()>,
    failed_uploads: usize,
    /// Whether the last try has ended in an image.
    has_image: bool,
    has_caught_up: bool,
    /// Set when the outbox should be read and there was no room for it.
    drain_is_due: bool,
}

struct Attached {
    mailbox: Mailbox,
    pipes: Pipes,
    desk: Option<Desk>,
    supervisor: Sender<Command>,
    brake: Brake,
    /// From the launch until the process is seen to end.
    pidfd: Option<AsyncFd<OwnedFd>>,
    ended: Alarm,
    /// An image's upload or download, which ends with the process.
    transfer: JoinSet<()>,
    in_flight: Option<mpsc::UnboundedSender<image::InFlight>>,
}

impl Attached {
    /// If it `is_final`, the job is ending, and what the rank has made so far is delivered.
    fn kill(&mut self, is_final: bool) {
        if let Some(pidfd) = self.pidfd.take() {
            // The thread may be busy with an image. This fails only if the process has gone.
            let _ = pidfd_send_signal(pidfd.get_ref(), Signal::KILL);
        }
        self.transfer.abort_all();
        let _ = self.supervisor.send(Command::End { is_final });
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.kill(false);
    }
}

impl Hosted {
    pub fn new(notices: Notices) -> Self {
        Self {
            notices,
            process: None,
            chunk: JoinSet::new(),
            failed_uploads: 0,
            has_image: false,
            has_caught_up: false,
            drain_is_due: false,
        }
    }

    pub fn mailbox(&self) -> Option<&Mailbox> {
        self.process.as_ref().map(|process| &process.mailbox)
    }

    pub fn perform(
        &mut self,
        machine: &mut RankMachine,
        deed: Deed,
        around: &mut Surroundings,
        now_ms: u64,
    ) {
        match (deed, &mut self.process) {
            (Deed::Launch { image, replay }, _) => {
                self.launch(machine, image, &replay, around, now_ms)
            }
            (Deed::FetchChunk(hash), _) => {
                let notices = self.notices.clone();
                let download =
                    image::download_chunk(around.stores.clone(), notices.life.rank, hash);
                self.chunk = JoinSet::new();
                self.chunk.spawn(async move { notices.send(download.await) });
            }
            (Deed::TakeImage { id, savepoint, then_stop }, Some(process)) => {
                if then_stop {
                    process.brake.set();
                }
                let kept_savepoints = machine.kept_savepoints.clone();
                self.take_image(
                    id,
                    Occasion { savepoint, kept_savepoints, follows_an_image: self.has_image },
                    around,
                );
            }
            (
                Deed::StoreInFlight { chunk, is_last },
                Some(Attached { in_flight: Some(upload), .. }),
            ) => {
                // The upload ends early only with its process.
                let _ = upload.send((chunk, is_last));
            }
            (Deed::EndSavepoint, Some(process)) => process.in_flight = None,
            (Deed::Stop, Some(process)) => {
                process.brake.set();
                let _ = process.supervisor.send(Command::Stop);
            }
            (Deed::Continue, Some(process)) => process.brake.release(),
            (Deed::Kill, Some(process)) => process.kill(machine.is_stopped()),
            (Deed::Harvest, Some(process)) => _ = process.supervisor.send(Command::Harvest),
            (Deed::Answer(answer), Some(Attached { desk: Some(desk), .. })) => desk.answer(&answer),
            (Deed::Subscribe, Some(process)) => machine.subscribe(&process.mailbox.consumed()),
            (Deed::StableObservations(count), Some(process)) => {
                process.mailbox.set_stable_observations(count)
            }
            (Deed::Full(peer, full), Some(process)) => process.mailbox.set_full(peer, full),
            (Deed::HaltAfter(messages), Some(process)) => process.mailbox.halt_after(messages),
            (Deed::Nudge, Some(process)) => process.mailbox.nudge(),
            _ => {}
        }
    }

    fn launch(
        &mut self,
        machine: &mut RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
        around: &mut Surroundings,
        now_ms: u64,
    ) {
        match self.try_launch(machine, image, replay, around) {
            Ok(None) => machine.handle_launch_delayed(
                "its forerunner on this executor is still ending".into(),
                now_ms,
            ),
            Ok(process) => self.process = process,
            Err(error) => machine.fail(
                exit_status::GAVE_UP,
                format!(
                    "an executor cannot make room for rank {}: {error}",
                    self.notices.life.rank
                ),
            ),
        }
    }

    fn try_launch(
        &self,
        machine: &RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
        around: &mut Surroundings,
    ) -> io::Result<Option<Attached>> {
        let start = &machine.start;
        let Life { attempt, rank, .. } = start.life;
        let ranks = start.spec.ranks;
        let commons = match around.commons.entry(attempt) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Commons::new(ranks, ranks.min(around.config.slots))?)
            }
        };
        let settings = Settings {
            life: start.life,
            use_lanes: start.spec.route == Route::Auto,
            hard_clocks: start.hard_clocks,
            ignores_divergence: machine.ignores_divergence(),
            unexpected_budget_bytes: start.spec.log_quota_bytes / UNEXPECTED_PART_OF_QUOTA,
        };
        let beginning = Cut::default();
        let Some((mailbox, mut given)) = Mailbox::new(
            commons,
            &settings,
            image.as_ref().map_or(&beginning, |image| &image.cut),
        )?
        else {
            return Ok(None);
        };
        mailbox.halt_after(machine.chaos.watch.message);
        let pipes = Pipes::new(&mut given)?;
        let desk = start.spec.script().map(|_| Desk::new(&mut given)).transpose()?;
        let mut log = File::from(memfd_create("cmde-replay", MemfdFlags::CLOEXEC)?);
        log.write_all(replay)?;
        given.push((REPLAY_FD, log.into()));
        let mut transfer = JoinSet::new();
        let fetched = image.map(|image| {
            let (sink, fetched) = mpsc::channel(image::CHUNKS_IN_FLIGHT);
            transfer.spawn(image::download(around.stores.clone(), rank, image.manifest, sink));
            fetched
        });
        let brake = Brake::default();
        let supervisor = Supervisor {
            start: start.clone(),
            config: around.config.clone(),
            gate: mailbox.gate(),
            brake: brake.clone(),
            notices: self.notices.clone(),
            courier: around.courier.clone(),
            confinement: around.config.confinement_of(start),
            budgets: around.budgets.clone(),
            custodian: None,
            workspace: None,
            known_files: Default::default(),
        };
        let supervisor = supervisor.spawn(fetched, given)?;
        Ok(Some(Attached {
            mailbox,
            pipes,
            desk,
            supervisor,
            brake,
            pidfd: None,
            ended: Alarm::default(),
            transfer,
            in_flight: None,
        }))
    }

    fn take_image(&mut self, id: ImageId, occasion: Occasion, around: &Surroundings) {
        let Some(process) = &mut self.process else { return };
        // The machine sends one chunk, and waits.
        let (sender, in_flight) = mpsc::unbounded_channel();
        process.in_flight = Some(sender);
        process.transfer = JoinSet::new();
        process.transfer.spawn(image::upload(
            around.stores.clone(),
            id,
            self.failed_uploads,
            process.supervisor.clone(),
            occasion,
            in_flight,
            self.notices.clone(),
        ));
    }

    pub fn handle_notice(&mut self, machine: &mut RankMachine, notice: Notice, now_ms: u64) {
        match notice {
            Notice::Launched { pid, pidfd } => self.handle_launched(machine, pid, pidfd, now_ms),
            Notice::Paused(answer) => drop(answer.send(self.pause(machine, now_ms))),
            Notice::ImageStored(outcome) => {
                self.has_image = outcome.is_ok();
                self.failed_uploads +=
                    usize::from(outcome.as_ref().is_err_and(|failure| !failure.passing));
                machine.handle_image_stored(outcome, now_ms)
            }
            Notice::InFlightStored(savepoint, outcome) => {
                machine.handle_in_flight_stored(savepoint, outcome)
            }
            Notice::Warning(warning) => machine.warn(warning),
            Notice::Chunk(pieces) => machine.handle_chunk(pieces),
            Notice::Usage(usage) => machine.tell(RankReport::Usage(usage)),
            Notice::Harvested(outcome) => machine.tell(RankReport::Harvested(outcome)),
            Notice::Ended(exit, usage) => {
                machine.usage = usage;
                self.handle_ended(machine, exit, now_ms)
            }
            Notice::Failed(reason) if self.process.is_some() && machine.is_running() => {
                self.collect(machine, true, now_ms);
                self.process = None;
                machine.handle_undelivered(reason, now_ms);
            }
            failure => {
                self.process = None;
                match failure {
                    Notice::NotStarted(error) => self.handle_not_started(machine, &error),
                    Notice::Failed(reason) => machine.fail(exit_status::GAVE_UP, reason),
                    Notice::Delayed(reason) => machine.handle_launch_delayed(reason, now_ms),
                    Notice::FileConflict(cause) => machine.handle_file_conflict(cause),
                    Notice::DamagedImage(cause) => machine.handle_unusable_image(&cause, true),
                    Notice::UnusableImage(cause) => machine.handle_unusable_image(&cause, false),
                    _ => machine.handle_killed_at_launch(),
                }
            }
        }
    }

    fn handle_launched(
        &mut self,
        machine: &mut RankMachine,
        pid: u32,
        pidfd: OwnedFd,
        now_ms: u64,
    ) {
        let Some(process) = &mut self.process else { return };
        process.mailbox.announce();
        process.pidfd = pipes::watch(pidfd).ok();
        if process.pidfd.is_none() {
            process.kill(false);
        }
        machine.handle_launched(pid, now_ms);
    }

    fn handle_not_started(&mut self, machine: &mut RankMachine, error: &io::Error) {
        let spec = &machine.start.spec;
        let program = match &spec.program {
            Program::File { path, .. } => path.display().to_string(),
            Program::Builtin(name) => format!("builtin:{name}"),
            Program::Script(script) => script.interpreter.display().to_string(),
        };
        let directory = std::path::Path::new(&spec.directory);
        let (status, reason) = match error.kind() {
            _ if spec.inputs.is_none() && !directory.is_dir() => (
                exit_status::GAVE_UP,
                format!("an executor cannot see the directory {}: share it, or submit the job with `--files private`", directory.display()),
            ),
            _ if [Errno::EMFILE, Errno::EINVAL].iter().any(|&errno| error.raw_os_error() == Some(errno as i32)) => {
                (exit_status::GAVE_UP, "an executor has too few descriptors: raise its `ulimit -n` to 1024, or 16 for each rank if that is more".into())
            }
            io::ErrorKind::NotFound => (
                exit_status::NO_PROGRAM,
                format!("an executor cannot find {program}, or the interpreter that it names"),
            ),
            _ => (exit_status::NOT_EXECUTABLE, format!("cannot execute {program}: {error}")),
        };
        machine.fail(status, reason);
    }

    fn pause(&mut self, machine: &mut RankMachine, now_ms: u64) -> bool {
        self.collect(machine, true, now_ms);
        let Some(Attached { mailbox, pipes, .. }) = &self.process else { return false };
        machine.close_polls(mailbox.polls());
        machine.handle_pause(
            Pause {
                consumed: mailbox.consumed(),
                carried: mailbox.carried(),
                is_replaying: mailbox.is_replaying(),
                unread_input: pipes.unread_input(),
            },
            now_ms,
        )
    }

    fn handle_ended(&mut self, machine: &mut RankMachine, exit: Exit, now_ms: u64) {
        let is_fault = machine.is_fault(exit);
        if !is_fault {
            self.collect(machine, true, now_ms);
        }
        let Some(mut process) = self.process.take() else { return };
        if is_fault {
            // If it is corrupt, the replay will do without.
            let _ = process.mailbox.drain(|records| machine.salvage_outbox(records));
        }
        let death =
            Death { exit, phase: process.mailbox.phase(), consumed: process.mailbox.consumed() };
        machine.handle_death(death, now_ms);
    }

    /// Reads the outbox, and the output pipes too if asked. The order matters: all that caused a
    /// line of output is in the outbox, or the count of polls, by the time that the line is read.
    fn collect(&mut self, machine: &mut RankMachine, with_output: bool, now_ms: u64) {
        let Some(Attached { mailbox, pipes, .. }) = &mut self.process else { return };
        let texts =
            pipes.output.each_mut().map(|pipe| if with_output { pipe.drain() } else { Vec::new() });
        let polls = mailbox.polls();
        self.drain_is_due = false;
        if mailbox.drain(|records| machine.handle_outbox(records)).is_err() {
            return machine.handle_corrupt_mailbox();
        }
        if texts.iter().any(|text| !text.is_empty()) {
            machine.close_polls(polls);
        }
        for (stream, text) in Stream::BOTH.into_iter().zip(texts) {
            machine.handle_output(stream, &text, now_ms);
        }
    }

    pub fn handle_tick(&mut self, machine: &mut RankMachine) {
        self.mailbox().inspect(|mailbox| machine.handle_halt(mailbox.halted_after()));
        if machine.has_caught_up() && !std::mem::replace(&mut self.has_caught_up, true) {
            let place = files::place(&machine.start);
            tokio::task::spawn_blocking(move || place.map(|place| place.note_caught_up()));
        }
        self.drain_is_due = true;
    }

    /// Does what the process is ready for, and returns whether there may be more. If not, the task
    /// is woken when there is.
    pub fn poll(
        &mut self,
        machine: &mut RankMachine,
        context: &mut Context<'_>,
        now_ms: u64,
    ) -> bool {
        let Some(process) = &mut self.process else { return false };
        let Some(pidfd) = &process.pidfd else { return false };
        if process.ended.poll(context, |context| pidfd.poll_read_ready(context)).is_ready() {
            process.kill(false);
            return false;
        }
        let mut worked = false;
        match machine.unwritten_input() {
            None => process.pipes.close_input(),
            Some([]) => {}
            Some(bytes) => {
                if let Some(written) = process.pipes.poll_write_input(context, bytes) {
                    machine.handle_input_written(written);
                    worked = true;
                }
            }
        }
        if process.pipes.doorbell.poll(context) {
            process.pipes.doorbell.discard();
            (self.drain_is_due, worked) = (true, true);
        }
        if let Some(questions) = process.desk.as_mut().and_then(|desk| desk.poll(context)) {
            questions.into_iter().for_each(|question| machine.handle_question(question));
            worked = true;
        }
        let has_output = machine.has_room_for_output()
            && process.pipes.output.each_mut().map(|pipe| pipe.poll(context)).contains(&true);
        if has_output || (self.drain_is_due && machine.has_room()) {
            self.collect(machine, has_output, now_ms);
            worked = true;
        }
        worked
    }

    /// Moves what has come for the rank into its inbox.
    pub fn deliver(&mut self, machine: &mut RankMachine) {
        if let Some(process) = &mut self.process {
            machine.deliver(|pieces| process.mailbox.deliver(pieces));
        }
    }
}
