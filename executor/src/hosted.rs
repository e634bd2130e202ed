//! One incarnation's state machine joined to its process, mailbox and pipes.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::task::Context;

use cmde_mailbox::{Commons, Mailbox, REPLAY_FD, Settings};
use cmde_protocol::channel::{Cut, ImageRecord};
use cmde_protocol::job::{Program, Route, exit_status};
use cmde_protocol::piece::Mark;
use cmde_protocol::store::ImageKey;
use cmde_protocol::terminal::Stream;
use cmde_protocol::{ImageId, Life, Rank, Server};
use cmde_snapshot::Exit;
use cmde_transport::Network;
use nix::errno::Errno;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use crate::pipes::{self, Pipes};
use crate::rank::{Death, Pause, RankMachine};
use crate::supervisor::{self, Command, Notice, Notices, Origin};
use crate::{Config, image, launch};

/// A rank keeps this part of its log's quota in messages that no receive has asked for yet.
const UNEXPECTED_PART_OF_QUOTA: u64 = 16;

/// What all ranks of an executor share.
pub struct Surroundings {
    pub config: Config,
    pub network: Network,
    pub checkpoint_servers: Vec<Server>,
}

pub struct Hosted {
    pub machine: RankMachine,
    notices: Notices,
    process: Option<Attached>,
    /// Set when the outbox should be read and there was no room for it.
    drain_is_due: bool,
}

struct Attached {
    mailbox: Mailbox,
    pipes: Pipes,
    supervisor: Sender<Command>,
    /// From the launch until the process is seen to end.
    pidfd: Option<AsyncFd<OwnedFd>>,
    /// An image's upload or download, which ends with the process.
    transfer: JoinSet<()>,
}

impl Attached {
    fn kill(&mut self) {
        if let Some(pidfd) = self.pidfd.take() {
            // The thread may be busy with an image. This fails only if the process has gone.
            let _ = pidfd_send_signal(pidfd.get_ref(), Signal::KILL);
        }
        self.transfer.abort_all();
        let _ = self.supervisor.send(Command::End);
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Hosted {
    pub fn new(machine: RankMachine, notices: Notices) -> Self {
        Self { machine, notices, process: None, drain_is_due: false }
    }

    pub fn mailbox(&self) -> Option<&Mailbox> {
        self.process.as_ref().map(|process| &process.mailbox)
    }

    pub fn consumed(&self) -> Vec<(Rank, Mark)> {
        self.mailbox().map(Mailbox::consumed).unwrap_or_default()
    }

    pub fn kill(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill();
        }
    }

    pub fn launch(
        &mut self,
        image: Option<ImageRecord>,
        replay: &[u8],
        commons: &Commons,
        around: &Surroundings,
        now_ms: u64,
    ) {
        match self.try_launch(image, replay, commons, around) {
            Ok(None) => self.machine.handle_launch_delayed(
                "its forerunner on this executor is still ending".into(),
                now_ms,
            ),
            Ok(process) => self.process = process,
            Err(error) => self.machine.fail(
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
        image: Option<ImageRecord>,
        replay: &[u8],
        commons: &Commons,
        around: &Surroundings,
    ) -> io::Result<Option<Attached>> {
        let start = &self.machine.start;
        let Life { rank, incarnation, .. } = start.life;
        let settings = Settings {
            rank,
            incarnation,
            use_lanes: start.spec.route == Route::Auto,
            hard_clocks: start.hard_clocks,
            unexpected_budget_bytes: start.plan.log_quota_bytes / UNEXPECTED_PART_OF_QUOTA,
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
        let pipes = Pipes::new(&mut given)?;
        let mut log = File::from(memfd_create("cmde-replay", MemfdFlags::CLOEXEC)?);
        log.write_all(replay)?;
        given.push((REPLAY_FD, log.into()));
        let mut transfer = JoinSet::new();
        let origin = match image {
            None => Origin::Program(launch::describe(start, &around.config.library_directory)),
            Some(image) => {
                let (sink, fetched) = tokio::sync::mpsc::channel(image::CHUNKS_IN_FLIGHT);
                let servers = image::in_order_for(&around.checkpoint_servers, rank);
                transfer.spawn(image::download(
                    around.network.clone(),
                    servers,
                    image.manifest,
                    sink,
                ));
                Origin::Image(fetched)
            }
        };
        let supervisor = supervisor::spawn(origin, given, mailbox.gate(), self.notices.clone())?;
        Ok(Some(Attached { mailbox, pipes, supervisor, pidfd: None, transfer }))
    }

    pub fn take_image(&mut self, id: ImageId, around: &Surroundings) {
        let Some(process) = &mut self.process else { return };
        let (notices, Life { attempt, rank, .. }) = (self.notices.clone(), self.notices.life);
        let servers = image::in_order_for(&around.checkpoint_servers, rank);
        let upload = image::upload(
            around.network.clone(),
            servers,
            ImageKey { attempt, rank, id },
            process.supervisor.clone(),
        );
        process.transfer = JoinSet::new();
        process.transfer.spawn(async move { notices.send(Notice::ImageStored(upload.await)) });
    }

    pub fn handle_notice(&mut self, notice: Notice, now_ms: u64) {
        match notice {
            Notice::Launched { pid, pidfd } => self.handle_launched(pid, pidfd, now_ms),
            Notice::Paused(answer) => drop(answer.send(self.pause(now_ms))),
            Notice::ImageStored(outcome) => self.machine.handle_image_stored(outcome, now_ms),
            Notice::Ended(exit) => self.handle_ended(exit, now_ms),
            failure => {
                self.process = None;
                match failure {
                    Notice::NotStarted(error) => self.handle_not_started(&error),
                    Notice::ImageOutOfReach(cause) => self.machine.handle_launch_delayed(
                        format!("its image is out of reach: {cause}"),
                        now_ms,
                    ),
                    Notice::UnusableImage(cause) => self.machine.handle_unusable_image(&cause),
                    _ => self.machine.handle_killed_at_launch(),
                }
            }
        }
    }

    fn handle_launched(&mut self, pid: u32, pidfd: OwnedFd, now_ms: u64) {
        let Some(process) = &mut self.process else { return };
        process.mailbox.announce();
        process.pidfd = pipes::watch(pidfd).ok();
        if process.pidfd.is_none() {
            process.kill();
        }
        self.machine.handle_launched(pid, now_ms);
    }

    fn handle_not_started(&mut self, error: &io::Error) {
        let spec = &self.machine.start.spec;
        let program = match &spec.program {
            Program::File { path, .. } => path.display().to_string(),
            Program::Builtin(name) => format!("builtin:{name}"),
        };
        let directory = std::path::Path::new(&spec.directory);
        let (status, reason) = match error.kind() {
            _ if !directory.is_dir() => (
                exit_status::GAVE_UP,
                format!("an executor cannot see the directory {}: share it", directory.display()),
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
        self.machine.fail(status, reason);
    }

    fn pause(&mut self, now_ms: u64) -> bool {
        self.collect(true, now_ms);
        let Some(Attached { mailbox, pipes, .. }) = &self.process else { return false };
        self.machine.close_polls(mailbox.polls());
        self.machine.handle_pause(Pause {
            consumed: mailbox.consumed(),
            carried: mailbox.carried(),
            unread_input: pipes.unread_input(),
        })
    }

    fn handle_ended(&mut self, exit: Exit, now_ms: u64) {
        let is_fault = self.machine.is_fault(exit);
        if !is_fault {
            self.collect(true, now_ms);
        }
        let Some(mut process) = self.process.take() else { return };
        if is_fault {
            // If it is corrupt, the replay will do without.
            let _ = process.mailbox.drain(|records| self.machine.salvage_outbox(records));
        }
        let death =
            Death { exit, phase: process.mailbox.phase(), consumed: process.mailbox.consumed() };
        self.machine.handle_death(death, now_ms);
    }

    /// Reads the outbox, and the output pipes too if asked. The order matters: all that caused a
    /// line of output is in the outbox, or the count of polls, by the time that the line is read.
    fn collect(&mut self, with_output: bool, now_ms: u64) {
        let Some(Attached { mailbox, pipes, .. }) = &mut self.process else { return };
        let texts =
            pipes.output.each_mut().map(|pipe| if with_output { pipe.drain() } else { Vec::new() });
        let polls = mailbox.polls();
        self.drain_is_due = false;
        if mailbox.drain(|records| self.machine.handle_outbox(records)).is_err() {
            return self.machine.handle_corrupt_mailbox();
        }
        if texts.iter().any(|text| !text.is_empty()) {
            self.machine.close_polls(polls);
        }
        for (stream, text) in Stream::BOTH.into_iter().zip(texts) {
            self.machine.handle_output(stream, &text, now_ms);
        }
    }

    pub fn handle_tick(&mut self, now_ms: u64, around: &Surroundings) {
        self.drain_is_due = true;
        self.machine.handle_tick(now_ms, !around.checkpoint_servers.is_empty());
    }

    /// Does what the process is ready for, and returns whether there may be more. If not, the task
    /// is woken when there is.
    pub fn poll(&mut self, context: &mut Context<'_>, now_ms: u64) -> bool {
        let Some(process) = &mut self.process else { return false };
        let Some(pidfd) = &process.pidfd else { return false };
        if pidfd.poll_read_ready(context).is_ready() {
            process.kill();
            return false;
        }
        let mut worked = false;
        match self.machine.unwritten_input() {
            None => process.pipes.close_input(),
            Some([]) => {}
            Some(bytes) => {
                if let Some(written) = process.pipes.poll_write_input(context, bytes) {
                    self.machine.handle_input_written(written);
                    worked = true;
                }
            }
        }
        if process.pipes.doorbell.poll(context) {
            process.pipes.doorbell.drain();
            (self.drain_is_due, worked) = (true, true);
        }
        let has_output = self.machine.has_room_for_output()
            && process.pipes.output.each_ref().map(|pipe| pipe.poll(context)).contains(&true);
        if has_output || (self.drain_is_due && self.machine.has_room()) {
            self.collect(has_output, now_ms);
            worked = true;
        }
        worked
    }

    /// Moves what has come for the rank into its inbox.
    pub fn deliver(&mut self) {
        if let Some(process) = &mut self.process {
            self.machine.deliver(|pieces| process.mailbox.deliver(pieces));
        }
    }
}
