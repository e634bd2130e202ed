//! The thread that owns one rank's processes. ptrace and the parent-death signal both belong to a
//! thread, so this one starts them, takes their images and reaps them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self as blocking, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_mailbox::Gate;
use cmde_protocol::control::Start;
use cmde_protocol::job::Usage;
use cmde_protocol::{Life, SavepointId};
use cmde_rollback::{Custodian, Origin};
use cmde_snapshot::{Confinement, Error, Exit, Family, Given, History, Restoring, Setting};
use tokio::sync::mpsc;

use crate::brake::Brake;
use crate::budget::Budget;
use crate::capture::{Captured, Occasion};
use crate::cores::Cores;
use crate::rank::{ImageFailure, StoredImage};
use crate::workspace::{self, Courier, Known, Workspace};
use crate::{Config, Manifest, files, launch};

/// How often a rank's use is measured, with a limit on its memory and without.
const LIMITED_METER_PERIOD: Duration = Duration::from_millis(100);
const METER_PERIOD: Duration = Duration::from_secs(1);
/// It is told when it has moved by this part of the limit, and otherwise after this time.
const NOTABLE_PART_OF_LIMIT: u64 = 64;
const REPORT_PERIOD: Duration = Duration::from_secs(5);

/// What the event loop hears from a rank's thread and tasks.
pub enum Notice {
    Launched {
        pid: u32,
        pidfd: OwnedFd,
    },
    NotStarted(io::Error),
    /// Why it cannot start yet.
    Delayed(String),
    /// Its files cannot go back unless all ranks do.
    FileConflict(String),
    Warning(String),
    DamagedImage(String),
    /// The image is whole, but does not fit what is on this host now.
    UnusableImage(String),
    KilledAtLaunch,
    /// Every thread is stopped, until the answer says whether to take the image.
    Paused(blocking::Sender<bool>),
    ImageStored(Result<StoredImage, ImageFailure>),
    InFlightStored(SavepointId, Result<(), String>),
    Chunk(Bytes),
    Usage(Usage),
    Harvested(Result<(), String>),
    /// Its files cannot be brought or delivered.
    Failed(String),
    Ended(Exit, Usage),
}

#[derive(Clone)]
pub struct Notices {
    pub life: Life,
    /// Holds at most a few for each rank, since each answers something that the loop asked for.
    pub sender: mpsc::UnboundedSender<(Life, Notice)>,
}

impl Notices {
    pub fn send(&self, notice: Notice) {
        // It fails only while the executor is ending.
        let _ = self.sender.send((self.life, notice));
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
    /// Stop the process, if the brake is still set. Between images, since a stop would spoil one.
    Stop,
    /// Deliver the outputs as they are now.
    Harvest,
    /// Kill the process if it still runs, and tell how it ended. If `is_final`, no life follows.
    End {
        is_final: bool,
    },
}

pub struct Supervisor {
    pub start: Start,
    pub config: Config,
    pub gate: Gate,
    pub brake: Brake,
    pub notices: Notices,
    pub courier: Courier,
    /// The rank chooses or controls its paths, so whatever is done with them is enclosed in this too.
    pub confinement: Option<Confinement>,
    pub budgets: [Budget; 2],
    pub custodian: Option<Custodian>,
    pub workspace: Option<Workspace>,
    pub known_files: Known,
}

/// For when there is no process, and so no command means anything.
fn is_given_up(commands: &blocking::Receiver<Command>) -> bool {
    commands.try_iter().for_each(drop);
    matches!(commands.try_recv(), Err(TryRecvError::Disconnected))
}

impl Supervisor {
    /// The processes are ended when the last sender is dropped.
    pub fn spawn(
        mut self,
        image: Option<mpsc::Receiver<Fetched>>,
        given: Given,
    ) -> io::Result<blocking::Sender<Command>> {
        let (commands, queue) = blocking::channel();
        std::thread::Builder::new().name(format!("rank-{}", self.start.life.rank)).spawn(
            move || {
                let last = self.supervise(image, given, &queue).unwrap_or_else(|failure| failure);
                // The rank's place must be free by the time that its successor is started.
                drop((self.gate, self.workspace));
                self.budgets.iter().for_each(|budget| budget.forget(self.start.life));
                self.notices.send(last);
            },
        )?;
        Ok(commands)
    }

    fn supervise(
        &mut self,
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
        let is_pinned = resources.is_pinned && spec.seats() == spec.ranks;
        let cores = is_pinned.then(|| Cores::claim(resources.cores_per_rank)).flatten();
        let mut family = match image {
            None => self.start_program(given, cores.as_ref(), commands)?,
            Some(fetched) => self.restore(fetched, given, cores.as_ref())?,
        };
        let Ok(pidfd) = family.pidfd() else { return Err(Notice::KilledAtLaunch) };
        self.notices.send(Notice::Launched { pid: family.id(), pidfd });
        let (mut history, mut told) = (History::default(), (Instant::now(), Usage::default()));
        let period = if limit_bytes.or(self.config.most_bytes[0]).is_some() {
            LIMITED_METER_PERIOD
        } else {
            METER_PERIOD
        };
        let (mut measure_at, mut peak_bytes) = (Instant::now() + period, 0);
        let mut disk_at = Instant::now();
        let is_final = loop {
            if measure_at <= Instant::now() {
                let usage = family.usage();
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
            match commands.recv_timeout(measure_at.saturating_duration_since(Instant::now())) {
                Ok(Command::Capture(occasion, sink)) => {
                    let last = self
                        .capture(&mut family, &mut history, occasion, &sink)
                        .unwrap_or_else(Captured::Failed);
                    self.gate.open();
                    // If the upload has been given up, so has the image.
                    let _ = sink.blocking_send(last);
                }
                Ok(Command::Stop) => {
                    if family.at_rest(|pidfds| self.brake.apply(pidfds, || ())).is_err() {
                        self.brake.apply(family.pidfds(), || ());
                    }
                }
                Ok(Command::Harvest) => {
                    let outcome = self.deliver_outputs(|_| false);
                    self.notices
                        .send(Notice::Harvested(outcome.map_err(|error| error.to_string())));
                }
                Ok(Command::End { is_final }) => break is_final,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break false,
            }
        };
        let exit = family.end();
        if let (Exit::Code(_), Some(place)) = (exit, files::place(&self.start)) {
            let _ = Confinement::enclose(self.confinement.as_ref(), || place.note_caught_up());
        }
        if is_final || exit != Exit::Signal(nix::libc::SIGKILL) {
            self.deliver_last_outputs(commands)?;
        }
        let usage = family.usage();
        Ok(Notice::Ended(exit, Usage { peak_bytes: peak_bytes.max(usage.peak_bytes), ..usage }))
    }

    /// The disk is measured only at `disk_at`, since that walks the rank's directory.
    fn check_budgets(&self, memory_bytes: u64, disk_at: &mut Instant) -> Result<(), Notice> {
        let (Start { life, spec, .. }, [most_memory, most_disk]) =
            (&self.start, self.config.most_bytes);
        let overdrawn = |most: u64, what| {
            let (rank, most) = (life.rank, most >> 20);
            Err(Notice::Failed(format!(
                "rank {rank} has taken its executor over the {most} MiB {what}"
            )))
        };
        let reserved_bytes = spec.resources.memory_bytes.unwrap_or(0) / u64::from(spec.seats());
        if let Some(most) = most_memory
            && self.budgets[0].is_overdrawn_by(*life, [memory_bytes, reserved_bytes], most)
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
            if self.budgets[1].is_overdrawn_by(*life, [bytes, 0], most) {
                return overdrawn(
                    most,
                    "of disk that its owner allows: write less, or choose other executors with --partition",
                );
            }
        }
        Ok(())
    }

    /// Tries again while the depot fails, for as long as `is_wanted`.
    fn deliver_outputs(
        &self,
        is_wanted: impl FnMut(&cmde_parcel::Error) -> bool,
    ) -> Result<(), cmde_parcel::Error> {
        let Some(path) = workspace::private_directory(&self.start) else { return Ok(()) };
        self.courier.deliver_outputs(&self.start, &path, self.confinement.as_ref(), is_wanted)
    }

    fn deliver_last_outputs(
        &mut self,
        commands: &blocking::Receiver<Command>,
    ) -> Result<(), Notice> {
        let (rank, mut has_warned) = (self.start.life.rank, false);
        let outcome = self.deliver_outputs(|error| {
            if !std::mem::replace(&mut has_warned, true) {
                self.notices.send(Notice::Warning(format!(
                    "rank {rank} waits to deliver its outputs: {error}"
                )));
            }
            !is_given_up(commands)
        });
        match (outcome, &mut self.workspace) {
            (Err(error), Some(workspace)) => {
                // The depot fails for good only when the rank has been replaced.
                workspace.is_kept = !matches!(error, cmde_parcel::Error::Depot(_));
                Err(Notice::Failed(format!(
                    "rank {rank} cannot deliver its outputs: {error}; they are left in {} on {}",
                    workspace::root(&self.start).display(),
                    cmde_transport::Member::host_name()
                )))
            }
            _ => Ok(()),
        }
    }

    fn take_files_back(&mut self, origin: Origin, given: &mut Given) -> Result<Setting, Notice> {
        let Self { start, notices, confinement, .. } = self;
        let taken = Confinement::enclose(confinement.as_ref(), || {
            files::take_back(start, origin, given, notices)
        });
        self.custodian = taken.map_err(Notice::NotStarted)??;
        let stamp = self.custodian.as_ref().map(|_| cmde_rollback::stamp(self.start.life));
        Ok(Setting {
            has_namespaces: self.config.has_namespaces,
            stamp,
            has_copied_files: self.start.spec.inputs.is_some(),
            confinement: self.confinement.clone(),
        })
    }

    fn start_program(
        &mut self,
        mut given: Given,
        cores: Option<&Cores>,
        commands: &blocking::Receiver<Command>,
    ) -> Result<Family, Notice> {
        if let Some(directory) = workspace::private_directory(&self.start) {
            let brought =
                self.courier.bring_inputs(&self.start, &directory, |_| !is_given_up(commands));
            let rank = self.start.life.rank;
            brought.map_err(|error| {
                Notice::Failed(format!("rank {rank} cannot get its inputs: {error}"))
            })?;
        }
        let setting = self.take_files_back(Origin::Start, &mut given)?;
        let launch = launch::describe(&self.start, &self.config);
        let spawn = || Family::spawn(launch, &given, setting, launch::process_id(&self.start));
        Cores::pass_on(cores, spawn).map_err(|error| match error.raw_os_error() {
            Some(nix::libc::ESRCH) => Notice::KilledAtLaunch,
            _ => Notice::NotStarted(error),
        })
    }

    fn restore(
        &mut self,
        mut fetched: mpsc::Receiver<Fetched>,
        mut given: Given,
        cores: Option<&Cores>,
    ) -> Result<Family, Notice> {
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
        self.start.cpu = self.start.cpu | manifest.cpu;
        let setting = self.take_files_back(Origin::Image(manifest.files), &mut given)?;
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
        for layer in &manifest.layers {
            match fetched.blocking_recv() {
                Some(Fetched::Chunk(bytes)) => restoring.fill(layer, &bytes).map_err(failed)?,
                other => return Err(interrupted(other)),
            }
        }
        restoring.finish().map_err(failed)
    }
}
