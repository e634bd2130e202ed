//! The thread that owns one rank's processes. ptrace and the parent-death signal both belong to a
//! thread, so this one starts them, takes their images and reaps them.

use std::io;
use std::sync::mpsc::{self as blocking, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Weak};

use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_file_undo::{Halt, Origin, Recorder};
use cmde_mailbox::Gate;
use cmde_protocol::Incarnation;
use cmde_protocol::conduct::Signal;
use cmde_protocol::control::Start;
use cmde_protocol::job::Usage;
use cmde_protocol::step::Question;
use cmde_protocol::step::{Answer, Ticket};
use cmde_snapshot::{
    Confinement, Error, Exit, Given, History, Lent, ProcessTree, Restoring, Setting, SpareReaper,
};
use cmde_syscalls::Scope;
use rustix::process::{Resource, getrlimit};
use tokio::sync::mpsc;

use crate::brake::Brake;
use crate::budget::Budget;
use crate::capture::Captured;
use crate::cores::Cores;
use crate::image::Turns;
use crate::journal::Journal;
use crate::linux::Handle;
use crate::process::{Notice, Occasion};
use crate::signals::Signals;
use crate::step_channel::Answers;
use crate::submissions::Submissions;
use crate::threads::Threads;
use crate::watcher::{Chance, FileCalls, Watcher, notice_of};
use crate::windows::Windows;
use crate::workspace::Parcels;
use crate::workspace::{self, Courier, Known, Workspace};
use crate::{Config, Manifest, command_line};

/// How often a rank's use is measured, with a limit on its memory and without.
const LIMITED_METER_PERIOD: Duration = Duration::from_millis(100);
const METER_PERIOD: Duration = Duration::from_secs(1);
/// A rank's use of memory is reported when it has moved by this part of the limit, and otherwise
/// after this period.
const NOTABLE_PART_OF_LIMIT: u64 = 64;
const REPORT_PERIOD: Duration = Duration::from_secs(5);
/// How often the supervisor looks whether the rank waits for its input, or its replay has caught up.
const INPUT_PERIOD: Duration = Duration::from_millis(200);
const CATCH_UP_POLL: Duration = Duration::from_millis(3);
const SIGNAL_POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Notices {
    pub incarnation: Incarnation,
    /// The queue holds few notices for each rank, since each answers something that the loop asked for.
    pub sender: mpsc::UnboundedSender<(Incarnation, Notice)>,
}

impl Notices {
    pub fn send(&self, notice: Notice) {
        // It fails only while the executor is ending.
        let _ = self.sender.send((self.incarnation, notice));
    }
}

/// An image on its way in: its manifest, and then the chunk of each layer.
pub enum Fetched {
    Manifest(Box<Manifest>),
    Chunk(Bytes),
    Failed(Notice),
}

pub enum Command {
    Capture(Occasion, mpsc::Sender<Captured>),
    /// Stop the process, if the brake is still set. A stop would spoil an image, so it waits for it.
    Stop,
    /// The rank's replay may be over, as in [`Recorder::catch_up`].
    CatchUp {
        is_past_its_messages: bool,
    },
    Vet,
    /// The script is about to begin a step.
    NoteStep(Ticket),
    /// A step's first question, which has yet to be given the script's private directory.
    PackStep(Box<Question>, Answers),
    /// A question about the queue, which has yet to be told how far the script's submissions have got.
    AskOfQueue(Box<Question>),
    Signal(Vec<Signal>),
    /// The journal must know of a step's end before the script does.
    EndStep(Box<Answer>, Answers),
    /// Deliver the outputs as they are now.
    StageOut,
    /// Kill the process if it still runs, and tell how it ended. If `is_final`, no incarnation follows.
    End {
        is_final: bool,
    },
}

pub struct Supervisor {
    pub start: Start,
    pub config: Config,
    pub gate: Gate,
    pub brake: Brake,
    pub lent: Lent,
    pub notices: Notices,
    pub courier: Courier,
    pub turns: Turns,
    /// The rank chooses or controls its paths, so whatever is done with them is enclosed in this too.
    pub confinement: Option<Confinement>,
    pub budgets: [Budget; 2],
    pub workspace: Option<Workspace>,
    pub known_files: Known,
    pub windows: Arc<Windows>,
    pub signals: Signals,
    pub parcels: Parcels,
    pub submissions: Submissions,
}

/// What follows a rank's system calls, for as long as it has processes.
pub struct Watched {
    pub journal: Journal,
    pub watcher: Watcher,
    pub has_first_library: bool,
    /// Another program is listening to the rank's calls, and a process tree can have only one listener.
    is_nested: bool,
}

impl Watched {
    pub fn note_if_unwatched(&self) -> Result<(), Halt> {
        let cause = || {
            "it runs under another program that watches system calls, so its files are not followed"
                .into()
        };
        let note = |recorder: &mut Recorder| recorder.note_unfollowed(cause());
        self.is_nested.then(|| self.journal.record(false, note)).transpose().map(drop)
    }
}

/// Tells whether a supervisor is still at work.
pub struct Presence(Weak<()>);

impl Presence {
    pub fn is_over(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Whether the driver has dropped the rank. Commands are discarded, since there is no process.
fn is_given_up(commands: &blocking::Receiver<Command>) -> bool {
    commands.try_iter().for_each(drop);
    matches!(commands.try_recv(), Err(TryRecvError::Disconnected))
}

impl Supervisor {
    /// The processes are ended when the last sender is dropped.
    pub fn spawn(
        mut self,
        threads: &Threads,
        image: Option<mpsc::Receiver<Fetched>>,
        given: Given,
    ) -> io::Result<(blocking::Sender<Command>, Presence)> {
        let ((commands, queue), at_work) = (blocking::channel(), Arc::new(()));
        let presence = Presence(Arc::downgrade(&at_work));
        let name = format!("rank-{}", self.start.incarnation.rank);
        let array = self.start.job.array().filter(|_| image.is_none());
        let work = move |spare: &mut Option<SpareReaper>| -> Box<dyn FnOnce()> {
            let last =
                self.supervise(spare, image, given, &queue).unwrap_or_else(|failure| failure);
            // The rank's place must be free by the time that its successor is started.
            drop((self.gate, self.workspace));
            self.budgets.iter().for_each(|budget| budget.forget(self.start.incarnation));
            Box::new(move || {
                self.notices.send(last);
                drop(at_work);
            })
        };
        threads.run(name, array, Box::new(work))?;
        Ok((commands, presence))
    }

    fn supervise(
        &mut self,
        spare: &mut Option<SpareReaper>,
        image: Option<mpsc::Receiver<Fetched>>,
        mut given: Given,
        commands: &blocking::Receiver<Command>,
    ) -> Result<Notice, Notice> {
        let made = Workspace::make(&self.start, &self.config, &mut given);
        self.workspace = made.map_err(|error| {
            let root = workspace::root(&self.start);
            Notice::Failed(format!(
                "an executor cannot make {}: {error}; choose another place with --scratch",
                root.display()
            ))
        })?;
        let (spec, resources) = (&self.start.spec, &self.start.spec.resources);
        let limit_bytes = resources.memory_bytes;
        // A script for several ranks leaves their cores to them.
        let is_pinned = resources.is_pinned && spec.ntasks() == spec.ranks;
        let cores = is_pinned.then(|| Cores::claim(resources.cores_per_rank)).flatten();
        let feeds_input = spec.attached && self.start.incarnation.rank.0 == 0;
        let bundles =
            self.courier.bring_bundles(&self.start, &self.config, |_| !is_given_up(commands));
        let _bundles = bundles.map_err(|error| {
            Notice::Failed(format!(
                "rank {} cannot get its software: {error}",
                self.start.incarnation.rank
            ))
        })?;
        let (mut processes, watched) = match image {
            None => self.start_program(spare.take(), given, cores.as_ref(), commands)?,
            Some(fetched) => self.restore(fetched, given, cores.as_ref(), commands)?,
        };
        let Ok(pidfd) = processes.pidfd() else { return Err(Notice::KilledAtLaunch) };
        let (pid, has_first_library) = (processes.id(), watched.has_first_library);
        watched.watcher.note_launch();
        let handle = Handle { pidfd, reaper: processes.reaper_id() };
        self.notices.send(Notice::Launched { pid, handle, has_first_library });
        let (mut history, mut told) = (History::default(), (Instant::now(), Usage::default()));
        let period = if limit_bytes.or(self.config.most_bytes[0]).is_some() {
            LIMITED_METER_PERIOD
        } else {
            METER_PERIOD
        };
        let (mut measure_at, mut peak_bytes) = (Instant::now() + period, 0);
        let (mut disk_at, mut input_at) = (Instant::now(), Instant::now() + INPUT_PERIOD);
        let (mut awaits_input, mut catching_up, mut failure) = (false, None, None);
        let is_final = loop {
            if measure_at <= Instant::now() {
                let usage = processes.usage();
                (measure_at, peak_bytes) =
                    (Instant::now() + period, peak_bytes.max(usage.peak_bytes));
                self.check_budgets(usage.memory_bytes, &mut disk_at)?;
                let moved_bytes = usage.memory_bytes.abs_diff(told.1.memory_bytes);
                let is_notable = |limit| {
                    moved_bytes > limit / NOTABLE_PART_OF_LIMIT || usage.memory_bytes > limit
                };
                if limit_bytes.is_some_and(is_notable) || told.0.elapsed() >= REPORT_PERIOD {
                    told = (Instant::now(), Usage { peak_bytes, ..usage });
                    self.notices.send(Notice::Usage(told.1));
                }
            }
            if feeds_input && input_at <= Instant::now() {
                input_at = Instant::now() + INPUT_PERIOD;
                if std::mem::replace(&mut awaits_input, processes.is_reading(0)) != awaits_input {
                    self.notices.send(Notice::AwaitsInput(awaits_input));
                }
            }
            if let Some(is_past_its_messages) = catching_up {
                let requests =
                    if watched.has_first_library { u64::MAX } else { self.gate.requests() };
                let caught_up = watched.journal.catch_up(requests, is_past_its_messages);
                if caught_up.map_err(|halt| self.halted(halt))? {
                    catching_up = None;
                }
            }
            // With an image after the signal, a replay need not have it at another moment.
            self.signals.give(&mut processes).then(|| self.notices.send(Notice::WantsImage));
            let catch_up_at = catching_up.map(|_| Instant::now() + CATCH_UP_POLL);
            let signal_at = self.signals.are_owed().then(|| Instant::now() + SIGNAL_POLL);
            let due = [feeds_input.then_some(input_at), catch_up_at, signal_at];
            let wake_at = due.into_iter().flatten().fold(measure_at, Instant::min);
            match commands.recv_timeout(wake_at.saturating_duration_since(Instant::now())) {
                Ok(Command::Capture(occasion, sink)) => {
                    let last = self
                        .capture(&mut processes, &watched, &mut history, occasion, &sink)
                        .unwrap_or_else(Captured::Failed);
                    self.gate.open();
                    // If the upload has been given up, so has the image.
                    let _ = sink.blocking_send(last);
                }
                Ok(Command::Stop) => {
                    if processes.at_rest(|pidfds| self.brake.apply(pidfds)).is_err() {
                        self.brake.apply(processes.pidfds());
                    }
                }
                Ok(Command::CatchUp { is_past_its_messages }) => {
                    catching_up = Some(is_past_its_messages)
                }
                Ok(Command::Vet) => {
                    self.notices.send(Notice::Vetted(processes.could_be_captured()))
                }
                Ok(Command::AskOfQueue(mut question)) => {
                    question.more.last_submitted = self.submissions.last;
                    self.notices.send(Notice::Asked(question));
                }
                Ok(Command::NoteStep(ticket)) => {
                    self.submissions.note_question(ticket);
                    let noted =
                        watched.journal.record(false, |recorder| recorder.note_step(ticket.0));
                    noted.map_err(|halt| self.halted(halt))?;
                }
                Ok(Command::PackStep(question, answers)) => self.pack_step(question, &answers),
                Ok(Command::EndStep(answer, answers)) => {
                    watched.journal.note_end_of_step(answer.ticket);
                    self.submissions.note_answer(&answer);
                    failure = self.unpack_step(*answer, &answers).err();
                    if failure.is_some() {
                        break true;
                    }
                }
                Ok(Command::Signal(sent)) => self.signals.sent = sent,
                Ok(Command::StageOut) => {
                    let outcome =
                        self.deliver_outputs(|_| false).map_err(|error| error.to_string());
                    self.notices.send(Notice::StagedOut(outcome));
                }
                Ok(Command::End { is_final }) => break is_final,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break false,
            }
        };
        let exit;
        (exit, *spare) = processes.end_and_spare();
        let Watched { journal, watcher, .. } = watched;
        drop(watcher);
        let finished = if exit == Exit::Code(0) { journal.finish() } else { Ok(()) };
        journal.close(self.gate.requests());
        finished.map_err(|halt| self.halted(halt))?;
        if is_final || exit != Exit::Signal(nix::libc::SIGKILL) {
            self.deliver_last_outputs(commands)?;
        }
        if let Some(cause) = failure {
            return Err(Notice::Failed(cause));
        }
        let usage = processes.usage();
        Ok(Notice::Ended(exit, Usage { peak_bytes: peak_bytes.max(usage.peak_bytes), ..usage }))
    }

    /// The disk is measured only at `disk_at`, since that walks the rank's directory.
    fn check_budgets(&self, memory_bytes: u64, disk_at: &mut Instant) -> Result<(), Notice> {
        let (Start { incarnation, spec, .. }, [most_memory, most_disk]) =
            (&self.start, self.config.most_bytes);
        let overdrawn = |most: u64, what| {
            let (rank, most) = (incarnation.rank, most >> 20);
            let reason = format!("rank {rank} has taken its executor over the {most} MiB {what}");
            Err(Notice::Failed(reason))
        };
        let reserved_bytes = spec.resources.memory_bytes.unwrap_or(0) / u64::from(spec.ntasks());
        if let Some(most) = most_memory
            && self.budgets[0].is_overdrawn_by(*incarnation, [memory_bytes, reserved_bytes], most)
            // A job that has a limit is ended by that.
            && spec.resources.memory_bytes.is_none()
        {
            return overdrawn(
                most,
                "of memory that its owner allows: give --mem, so that it is placed where it fits",
            );
        }
        if let Some(most) = most_disk.map(|disk| disk - disk / workspace::CACHE_PART_OF_DISK)
            && self.workspace.is_some()
            && *disk_at <= Instant::now()
        {
            *disk_at = Instant::now() + METER_PERIOD;
            let bytes = workspace::bytes_used(&workspace::root(&self.start));
            if self.budgets[1].is_overdrawn_by(*incarnation, [bytes, 0], most) {
                return overdrawn(
                    most,
                    "of disk that its owner allows: write less, or choose other executors with --partition",
                );
            }
        }
        Ok(())
    }

    /// Tries again while the staging store fails, for as long as `is_wanted`.
    fn deliver_outputs(
        &self,
        is_wanted: impl FnMut(&cmde_staging::Error) -> bool,
    ) -> Result<(), cmde_staging::Error> {
        let Some(path) = workspace::private_directory(&self.start) else { return Ok(()) };
        self.courier.deliver_outputs(&self.start, &path, self.confinement.as_ref(), is_wanted)
    }

    fn deliver_last_outputs(
        &mut self,
        commands: &blocking::Receiver<Command>,
    ) -> Result<(), Notice> {
        let (rank, mut has_warned) = (self.start.incarnation.rank, false);
        let outcome = self.deliver_outputs(|error| {
            if !std::mem::replace(&mut has_warned, true) {
                let warning = format!("rank {rank} waits to deliver its outputs: {error}");
                self.notices.send(Notice::Warning(warning));
            }
            !is_given_up(commands)
        });
        match (outcome, &mut self.workspace) {
            (Err(error), Some(workspace)) => {
                // The staging store fails for good only when the rank has been replaced.
                workspace.is_kept = !matches!(error, cmde_staging::Error::StagingStore(_));
                Err(Notice::Failed(format!(
                    "rank {rank} cannot deliver its outputs: {error}; they are left in {} on {}",
                    workspace::root(&self.start).display(),
                    cmde_transport::Member::host_name()
                )))
            }
            _ => Ok(()),
        }
    }

    fn halted(&self, halt: Halt) -> Notice {
        notice_of(self.start.incarnation.rank, halt)
    }

    /// Takes the rank's files back to its image or its start, and makes ready to follow its calls.
    fn watch(
        &self,
        image: Option<&Manifest>,
        given: &mut Given,
    ) -> Result<(Setting, Watched), Notice> {
        let Self { start, config, notices, gate, .. } = self;
        let origin = image.map_or(Origin::Start, Manifest::origin);
        let journal = Journal::take_over(start, config, origin, given, (notices, gate))?;
        let has_first_library = image.is_some_and(|image| image.has_first_library);
        let calls = FileCalls::new(journal.clone(), gate.clone(), has_first_library);
        let chance =
            image.and_then(|image| image.chance.clone()).map_or_else(|| Chance::new(start), Ok);
        let started = chance.and_then(|chance| {
            Watcher::start(
                journal.scope(start),
                start.ranks > 1,
                calls,
                chance,
                notices.clone(),
                given,
            )
        });
        let (watcher, filter) = started.map_err(Notice::NotStarted)?;
        let setting = Setting {
            has_namespaces: config.has_namespaces,
            filter: Some(filter),
            journal: journal.for_snapshots(),
            has_copied_files: start.spec.inputs.is_some(),
            confinement: self.confinement.clone(),
            lent: self.lent.clone(),
            endowment: command_line::endowment(start),
        };
        Ok((setting, Watched { journal, watcher, has_first_library, is_nested: false }))
    }

    /// Checks that the filter is in place. The rank's first process must have been started.
    fn check_watched(&self, mut watched: Watched) -> Result<Watched, Notice> {
        match watched.watcher.installation() {
            Err(error) if watched.journal.scope(&self.start) >= Scope::Files => {
                watched.is_nested = error.kind() == io::ErrorKind::ResourceBusy;
                if !watched.is_nested {
                    return Err(Notice::FilesUnsure(format!(
                        "an executor cannot watch a rank's system calls ({error}), and so could not take its files back: allow seccomp there, or give --no-journal"
                    )));
                }
                watched.note_if_unwatched().map(|()| watched).map_err(|halt| self.halted(halt))
            }
            _ => Ok(watched),
        }
    }

    /// A program whose stack is cut short would only crash.
    fn warn_of_limits(&self) {
        let limits =
            self.start.spec.conduct.inheritance.iter().flat_map(|inheritance| &inheritance.limits);
        let asked = limits
            .filter(|(resource, _)| *resource == nix::libc::RLIMIT_STACK)
            .map(|(_, bytes)| *bytes)
            .max();
        if let Some(most) = getrlimit(Resource::Stack).maximum.filter(|&most| Some(most) < asked) {
            self.notices.send(Notice::Warning(format!("an executor allows stacks of {} KiB, which is less than the job's `ulimit -s`: raise its hard limit", most >> 10)));
        }
    }

    fn start_program(
        &mut self,
        spare: Option<SpareReaper>,
        mut given: Given,
        cores: Option<&Cores>,
        commands: &blocking::Receiver<Command>,
    ) -> Result<(ProcessTree, Watched), Notice> {
        if let Some(directory) = workspace::private_directory(&self.start) {
            let brought =
                self.courier.bring_inputs(&self.start, &directory, |_| !is_given_up(commands));
            let rank = self.start.incarnation.rank;
            brought.map_err(|error| {
                Notice::Failed(format!("rank {rank} cannot get its inputs: {error}"))
            })?;
        }
        let (setting, watched) = self.watch(None, &mut given)?;
        self.warn_of_limits();
        let launch = command_line::describe(&self.start, &self.config);
        let id = command_line::process_id(&self.start);
        let spawned = Cores::pass_on(cores, || match self.start.job.array() {
            Some(_) => ProcessTree::spawn_in_turn(spare, launch, &given, setting, id),
            None => ProcessTree::spawn(launch, &given, setting, id),
        });
        let processes = spawned.map_err(|error| match error.raw_os_error() {
            Some(nix::libc::ESRCH) => Notice::KilledAtLaunch,
            _ => Notice::NotStarted(error),
        })?;
        // The watcher then sees its socket close, if the process was killed before it sent its listener.
        drop(given);
        Ok((processes, self.check_watched(watched)?))
    }

    fn restore(
        &mut self,
        mut fetched: mpsc::Receiver<Fetched>,
        mut given: Given,
        cores: Option<&Cores>,
        commands: &blocking::Receiver<Command>,
    ) -> Result<(ProcessTree, Watched), Notice> {
        let failed = |error| match error {
            Error::Ended => Notice::KilledAtLaunch,
            error if error.is_shortage() => {
                Notice::Delayed(format!("its image cannot be restored yet: {error}"))
            }
            error => Notice::UnusableImage(error.to_string()),
        };
        let interrupted = |part| match part {
            Some(Fetched::Failed(notice)) => notice,
            _ => Notice::KilledAtLaunch,
        };
        let manifest = match fetched.blocking_recv() {
            Some(Fetched::Manifest(manifest)) => manifest,
            other => return Err(interrupted(other)),
        };
        if !self.config.cpu.covers(manifest.cpu) {
            let lacked = manifest.cpu.without(self.config.cpu).names().join(", ");
            return Err(Notice::UnusableImage(format!("it needs a processor with {lacked}")));
        }
        if manifest.devices != self.start.devices {
            return Err(Notice::UnusableImage("it had been given other devices".into()));
        }
        (self.signals.given, self.submissions.last) = (manifest.signals, manifest.last_submitted);
        self.start.cpu = self.start.cpu | manifest.cpu;
        let (setting, watched) = self.watch(Some(&manifest), &mut given)?;
        if let (Some(tree), Some(directory)) =
            (&manifest.tree, workspace::private_directory(&self.start))
        {
            let mut interruption = None;
            let write = || {
                tree.write(&directory, || match fetched.blocking_recv() {
                    Some(Fetched::Chunk(bytes)) => Ok(bytes),
                    other => {
                        interruption = Some(interrupted(other));
                        Err(io::ErrorKind::UnexpectedEof.into())
                    }
                })
            };
            Confinement::enclose(self.confinement.as_ref(), write).flatten().map_err(|error| {
                let cause = format!("its private directory cannot be made again: {error}");
                interruption.unwrap_or(match error.kind() {
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                        Notice::Delayed(cause)
                    }
                    _ => Notice::UnusableImage(cause),
                })
            })?;
        }
        let begin = || Restoring::begin(&manifest.description, &given, setting);
        let mut restoring = Cores::pass_on(cores, begin).map_err(failed)?;
        let watched = self.check_watched(watched)?;
        let (rank, sharers) = (self.start.incarnation.rank, self.start.sharers);
        let is_filled = sharers.is_some_and(|sharers| self.windows.is_filled(sharers, rank));
        restoring.common = self.windows.area(rank).map_err(Notice::NotStarted)?;
        for layer in &manifest.layers {
            match fetched.blocking_recv() {
                Some(Fetched::Chunk(_)) if is_filled && layer.is_common() => {}
                Some(Fetched::Chunk(bytes)) => restoring.fill(layer, &bytes).map_err(failed)?,
                other => return Err(interrupted(other)),
            }
        }
        if sharers.is_some_and(|sharers| {
            !self.windows.await_restores(sharers, rank, || is_given_up(commands))
        }) {
            return Err(Notice::KilledAtLaunch);
        }
        Ok((restoring.finish().map_err(failed)?, watched))
    }
}
