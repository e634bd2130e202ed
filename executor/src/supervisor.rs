//! The thread that owns one rank's process. ptrace and the parent-death signal both belong to a
//! thread, so this one starts the process, takes its images and reaps it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc as blocking;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_mailbox::Gate;
use cmde_protocol::pool::Buffer;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Life, SavepointId};
use cmde_snapshot::{
    CHUNK_BYTES, Description, Error, Exit, Extent, Given, Launch, Process, Restoring,
};
use tokio::sync::mpsc;

use crate::brake::Brake;
use crate::rank::{ImageFailure, StoredImage};

/// A rank leaves libmp within microseconds, unless it has no core or waits for its channel.
const PAUSE_PATIENCE: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_micros(100);

/// What the event loop hears from a rank's thread and tasks.
pub enum Notice {
    Launched {
        pid: u32,
        pidfd: OwnedFd,
    },
    NotStarted(io::Error),
    /// No checkpoint server that may have the image answers.
    ImageOutOfReach(String),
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

/// An image on its way out of the process.
pub enum Captured {
    Chunk(Extent, ChunkHash, Bytes),
    Done(Box<Description>),
    Failed(Error),
}

/// An image on its way in: its description, then its chunks, then `Done`.
pub enum Fetched {
    Description(Box<Description>),
    Chunk(Extent, Bytes),
    Done,
    Failed(Notice),
}

pub enum Origin {
    Program(Launch),
    Image(mpsc::Receiver<Fetched>),
}

pub enum Command {
    Capture(mpsc::Sender<Captured>),
    /// Stop the process, if the brake is still set. Between images, since a stop would spoil one.
    Stop,
    /// Kill the process if it still runs, and tell how it ended.
    End,
}

/// The process is ended when the last sender is dropped.
pub fn spawn(
    origin: Origin,
    given: Given,
    gate: Gate,
    brake: Brake,
    notices: Notices,
) -> io::Result<blocking::Sender<Command>> {
    let (commands, queue) = blocking::channel();
    std::thread::Builder::new().name(format!("rank-{}", notices.life.rank)).spawn(move || {
        let last = supervise(origin, given, &gate, &brake, &queue, &notices)
            .unwrap_or_else(|failure| failure);
        // The rank's place must be free by the time that its successor is started.
        drop(gate);
        notices.send(last);
    })?;
    Ok(commands)
}

fn supervise(
    origin: Origin,
    given: Given,
    gate: &Gate,
    brake: &Brake,
    commands: &blocking::Receiver<Command>,
    notices: &Notices,
) -> Result<Notice, Notice> {
    let mut process = match origin {
        Origin::Program(launch) => Process::spawn(&launch, &given).map_err(Notice::NotStarted)?,
        Origin::Image(fetched) => restore(fetched, &given)?,
    };
    drop(given);
    let Ok(pidfd) = process.pidfd() else { return Err(Notice::KilledAtLaunch) };
    notices.send(Notice::Launched { pid: process.id(), pidfd });
    loop {
        let sink = match commands.recv() {
            Ok(Command::Capture(sink)) => sink,
            Ok(Command::Stop) => {
                let pid = process.id();
                if process
                    .at_rest(|| brake.apply(pid))
                    .is_err_and(|error| !matches!(error, Error::Ended))
                {
                    brake.apply(pid);
                }
                continue;
            }
            Ok(Command::End) | Err(_) => break,
        };
        let last =
            capture(&mut process, gate, brake, &sink, notices).unwrap_or_else(Captured::Failed);
        gate.open();
        // If the upload has been given up, so has the image.
        let _ = sink.blocking_send(last);
    }
    Ok(Notice::Ended(process.end()))
}

fn restore(mut fetched: mpsc::Receiver<Fetched>, given: &Given) -> Result<Process, Notice> {
    let failed = |error| match error {
        Error::Ended => Notice::KilledAtLaunch,
        error if error.is_shortage() => Notice::ImageOutOfReach(error.to_string()),
        error => Notice::UnusableImage(error.to_string()),
    };
    let interrupted = |part| match part {
        Some(Fetched::Failed(notice)) => notice,
        _ => Notice::KilledAtLaunch,
    };
    let description = match fetched.blocking_recv() {
        Some(Fetched::Description(description)) => description,
        other => return Err(interrupted(other)),
    };
    let mut restoring = Restoring::begin(&description, given).map_err(failed)?;
    loop {
        match fetched.blocking_recv() {
            Some(Fetched::Chunk(extent, bytes)) => {
                restoring.fill(&extent, &bytes).map_err(failed)?
            }
            Some(Fetched::Done) => return restoring.finish().map_err(failed),
            other => return Err(interrupted(other)),
        }
    }
}

fn capture(
    process: &mut Process,
    gate: &Gate,
    brake: &Brake,
    sink: &mpsc::Sender<Captured>,
    notices: &Notices,
) -> Result<Captured, Error> {
    const INSIDE: Error = Error::NotNow("it did not reach a safe point in MPI");
    gate.close();
    let began = Instant::now();
    while gate.rank_is_inside() {
        if began.elapsed() > PAUSE_PATIENCE || sink.is_closed() {
            return Err(INSIDE);
        }
        std::thread::sleep(PAUSE_POLL);
    }
    let pid = process.id();
    let at_pause = || {
        // It may have been stopped just as it was finding the gate closed.
        if gate.rank_is_inside() {
            return Err(INSIDE);
        }
        let (answer, answered) = blocking::channel();
        notices.send(Notice::Paused(answer));
        let is_wanted = answered.recv().unwrap_or(false);
        gate.open();
        if is_wanted { Ok(()) } else { Err(Error::NotNow("it is still replaying")) }
    };
    let (mut capture, ()) = process.capture(at_pause, || brake.apply(pid))?;
    loop {
        let mut buffer = Buffer::new(CHUNK_BYTES);
        let chunk = buffer.as_mut().try_into().expect("the buffer has that size");
        let Some(extent) = capture.next_chunk(chunk)? else { break };
        let bytes = buffer.freeze().slice(..extent.bytes());
        if sink.blocking_send(Captured::Chunk(extent, blake3::hash(&bytes).into(), bytes)).is_err()
        {
            return Err(Error::NotNow("the upload was given up"));
        }
    }
    Ok(Captured::Done(Box::new(capture.description.clone())))
}
