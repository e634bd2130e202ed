//! One incarnation's state machine joined to its process, mailbox and pipes.

mod launch;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::task::Context;

use cmde_mailbox::{Commons, Mailbox};
use cmde_protocol::client::Update;
use cmde_protocol::control::RankReport;
use cmde_protocol::job::exit_status;
use cmde_protocol::terminal::Stream;
use cmde_protocol::{AttemptId, ImageId};
use cmde_snapshot::Exit;
use cmde_transport::{Alarm, Stores};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::brake::Brake;
use crate::budget::Budget;
use crate::capture::Occasion;
use crate::desk::Desk;
use crate::pipes::Pipes;
use crate::rank::{Death, Deed, Pause, RankMachine};
use crate::supervisor::{Command, Notice, Notices};
use crate::workspace::Courier;
use crate::{Config, image};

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
            (Deed::Answer(answer), Some(Attached { desk: Some(desk), supervisor, .. })) => {
                match answer.outcome {
                    Ok(Update { exit_code: None, .. }) => desk.answers.put(&answer),
                    _ => _ = supervisor.send(Command::EndStep(answer, desk.answers.clone())),
                }
            }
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
            Notice::ChangesFiles => machine.tell(RankReport::ChangesFiles),
            Notice::WantsImage => machine.want_a_fresh_image(),
            Notice::AwaitsInput(is_awaited) => machine.set_awaits_input(is_awaited),
            Notice::Fenced => self.process.iter_mut().for_each(|process| process.kill(false)),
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
                    Notice::Failed(reason) | Notice::FilesUnsure(reason) => {
                        machine.fail(exit_status::GAVE_UP, reason)
                    }
                    Notice::Delayed(reason) => machine.handle_launch_delayed(reason, now_ms),
                    Notice::FileConflict(cause) => machine.handle_file_conflict(cause),
                    Notice::DamagedImage(cause) => machine.handle_unusable_image(&cause, true),
                    Notice::UnusableImage(cause) => machine.handle_unusable_image(&cause, false),
                    _ => machine.handle_killed_at_launch(),
                }
            }
        }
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
        if let Some(process) = self.process.as_ref().filter(|_| machine.has_caught_up())
            && !std::mem::replace(&mut self.has_caught_up, true)
        {
            let _ = process.supervisor.send(Command::CatchUp);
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
            for first in questions.iter().filter(|question| question.command.is_some()) {
                let _ = process.supervisor.send(Command::NoteStep(first.ticket));
            }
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
