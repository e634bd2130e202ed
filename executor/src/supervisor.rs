//! The thread that owns one rank's processes. ptrace and the parent-death signal both belong to a
//! thread, so this one starts them, takes their images and reaps them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc as blocking;

use bytes::Bytes;
use cmde_mailbox::Gate;
use cmde_protocol::control::Start;
use cmde_protocol::{Life, SavepointId};
use cmde_rollback::{Custodian, Origin};
use cmde_snapshot::{Error, Exit, Family, Given, History, Restoring, Setting};
use tokio::sync::mpsc;

use crate::brake::Brake;
use crate::capture::{Captured, Occasion};
use crate::rank::{ImageFailure, StoredImage};
use crate::{Config, Manifest, files, launch};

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
    Ended(Exit),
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
    /// Kill the process if it still runs, and tell how it ended.
    End,
}

pub struct Supervisor {
    pub start: Start,
    pub config: Config,
    pub gate: Gate,
    pub brake: Brake,
    pub notices: Notices,
    pub custodian: Option<Custodian>,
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
                drop(self.gate);
                self.notices.send(last);
            },
        )?;
        Ok(commands)
    }

    fn supervise(
        &mut self,
        image: Option<mpsc::Receiver<Fetched>>,
        given: Given,
        commands: &blocking::Receiver<Command>,
    ) -> Result<Notice, Notice> {
        let mut family = match image {
            None => self.start_program(given)?,
            Some(fetched) => self.restore(fetched, given)?,
        };
        let Ok(pidfd) = family.pidfd() else { return Err(Notice::KilledAtLaunch) };
        self.notices.send(Notice::Launched { pid: family.id(), pidfd });
        let mut history = History::default();
        loop {
            match commands.recv() {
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
                Ok(Command::End) | Err(_) => break,
            }
        }
        let exit = family.end();
        if let (Exit::Code(_), Some(place)) = (exit, files::place(&self.start)) {
            place.note_caught_up();
        }
        Ok(Notice::Ended(exit))
    }

    fn take_files_back(&mut self, origin: Origin, given: &mut Given) -> Result<Setting, Notice> {
        self.custodian = files::take_back(&self.start, origin, given, &self.notices)?;
        let stamp = self.custodian.as_ref().map(|_| cmde_rollback::stamp(self.start.life));
        Ok(Setting { has_namespaces: self.config.has_namespaces, stamp })
    }

    fn start_program(&mut self, mut given: Given) -> Result<Family, Notice> {
        let setting = self.take_files_back(Origin::Start, &mut given)?;
        let launch = launch::describe(&self.start, &self.config.library_directory);
        Family::spawn(launch, &given, setting, launch::process_id(&self.start)).map_err(|error| {
            match error.raw_os_error() {
                Some(nix::libc::ESRCH) => Notice::KilledAtLaunch,
                _ => Notice::NotStarted(error),
            }
        })
    }

    fn restore(
        &mut self,
        mut fetched: mpsc::Receiver<Fetched>,
        mut given: Given,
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
        let mut restoring =
            Restoring::begin(&manifest.description, &given, setting).map_err(failed)?;
        for layer in &manifest.layers {
            match fetched.blocking_recv() {
                Some(Fetched::Chunk(bytes)) => restoring.fill(layer, &bytes).map_err(failed)?,
                other => return Err(interrupted(other)),
            }
        }
        restoring.finish().map_err(failed)
    }
}
