//! Taking a rank's image, on its own thread.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc as blocking;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_file_undo::Point;
use cmde_protocol::SavepointId;
use cmde_protocol::pmi::Sharers;
use cmde_protocol::savepoint::cut_ms;
use cmde_protocol::store::ChunkHash;
use cmde_snapshot::Common;
use cmde_snapshot::SHARED_MEMORY;
use cmde_snapshot::{Confinement, Error, History, Layer, ProcessTree, UsedFile, Witness};
use tokio::sync::mpsc;

use crate::Manifest;
use crate::image::Turn;
use crate::process::{Notice, Occasion};
use crate::supervisor::{Supervisor, Watched};
use crate::watcher::Chance;
use crate::windows::Attendance;
use crate::workspace::{self, Tree};

/// A rank leaves libmp within microseconds, unless it has no core or waits for its channel.
const PAUSE_PATIENCE: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_micros(100);
const GIVEN_UP: Error = Error::NotNow("the upload was given up");
const SHARER_RUNS: Error = Error::NotNow("a rank that shares its windows did not stand still");
const INSIDE: Error = Error::NotNow("it did not reach a safe point in MPI");

/// An image on its way out of the process.
pub enum Captured {
    /// A layer of memory. Its chunk is left out if the last image had that.
    Layer(Layer, Option<Bytes>),
    /// A chunk of the rank's private directory. Its bytes are left out if the last image had them.
    OfAFile(ChunkHash, Option<Bytes>),
    /// The chunks so far are to be stored, and this turn is then over.
    EndOfTurn(Turn),
    /// The manifest, to which the upload adds the layers.
    Done(Box<Manifest>),
    Failed(Error),
}

struct Taking<'a> {
    supervisor: &'a mut Supervisor,
    savepoint: Option<SavepointId>,
    sink: &'a mpsc::Sender<Captured>,
    watched: &'a Watched,
    point: Option<Point>,
    chance: Option<Chance>,
    tree: Option<Tree>,
    sharers: Option<Sharers>,
    /// Held while its area of the shared windows is read.
    attendance: Option<Attendance>,
    is_torn: bool,
    turn: Option<Turn>,
    is_paused: bool,
}

impl Taking<'_> {
    /// Comes before any wait for other ranks, which may themselves be waiting for a turn.
    fn end_turn(&mut self) {
        if let Some(turn) = self.turn.take() {
            let _ = self.sink.blocking_send(Captured::EndOfTurn(turn));
        }
    }
}

fn failed_at(action: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |cause| Error::System { action: action.into(), cause }
}

impl Supervisor {
    pub fn capture(
        &mut self,
        processes: &mut ProcessTree,
        watched: &Watched,
        history: &mut History,
        occasion: Occasion,
        sink: &mpsc::Sender<Captured>,
    ) -> Result<Captured, Error> {
        if !occasion.follows_an_image {
            (*history, self.known_files) = Default::default();
        } else if occasion.follows_a_record {
            watched.journal.compact(occasion.kept_savepoints);
        }
        if watched.watcher.is_keeping_a_call() {
            return Err(Error::NotNow("it is waiting for a file"));
        }
        if processes.has_own_shared_files() {
            return Err(Error::Unsupported(format!("it has files in its own {SHARED_MEMORY}")));
        }
        self.gate.close();
        let began = Instant::now();
        while self.gate.rank_is_inside() {
            if began.elapsed() > PAUSE_PATIENCE || sink.is_closed() {
                return Err(INSIDE);
            }
            std::thread::sleep(PAUSE_POLL);
        }
        let mut taking = Taking {
            supervisor: self,
            savepoint: occasion.savepoint,
            sink,
            watched,
            point: None,
            chance: None,
            tree: None,
            sharers: occasion.sharers,
            attendance: None,
            is_torn: false,
            turn: None,
            is_paused: true,
        };
        let description = processes.capture(history, &mut taking);
        taking.attendance = None;
        taking.end_turn();
        if taking.is_torn {
            return Err(SHARER_RUNS);
        }
        watched.journal.sync().map_err(failed_at("flushing its files"))?;
        Ok(Captured::Done(Box::new(Manifest {
            description: description?,
            layers: Vec::new(),
            cpu: taking.supervisor.start.cpu,
            files: taking.point,
            tree: taking.tree,
            chance: taking.chance,
            has_first_library: watched.has_first_library,
            signals: taking.supervisor.signals.given,
            last_submitted: taking.supervisor.submissions.last,
            devices: taking.supervisor.start.devices.clone(),
        })))
    }
}

impl Witness for Taking<'_> {
    fn at_pause(&mut self, used: Vec<UsedFile>) -> Result<(), Error> {
        let Supervisor { gate, notices, .. } = self.supervisor;
        // It may have been stopped just as it was finding the gate closed.
        if gate.rank_is_inside() {
            return Err(INSIDE);
        }
        let (answer, answered) = blocking::channel();
        notices.send(Notice::Paused(answer));
        let is_wanted = answered.recv().unwrap_or(false);
        gate.open();
        if !is_wanted {
            return Err(Error::NotNow("it is still replaying"));
        }
        let written = used.iter().filter(|file| file.writes);
        let open =
            Vec::from_iter(written.filter_map(|file| Some(file.path.metadata().ok()?.ino())));
        let counted = self.watched.watcher.chance();
        self.chance = Some(counted.map_err(failed_at("counting its random bytes"))?);
        self.point = self.watched.journal.cut(self.savepoint, used, gate.requests())?;
        let noted = self.watched.note_if_unwatched();
        noted.map_err(|_| Error::NotNow("its journal cannot be written"))?;
        let Some(directory) = workspace::private_directory(&self.supervisor.start) else {
            return Ok(());
        };
        self.before_reading()?;
        let Supervisor { known_files, workspace, confinement, .. } = self.supervisor;
        let sink = self.sink;
        let take = |hash, bytes| {
            let sent = sink.blocking_send(Captured::OfAFile(hash, bytes));
            sent.map_err(|_| std::io::Error::other("the upload was given up"))
        };
        let read = || Tree::read(&directory, known_files, &open, take);
        let tree = Confinement::enclose(confinement.as_ref(), read).flatten();
        let tree = tree.map_err(failed_at("reading its private directory"))?;
        if !workspace.as_ref().is_some_and(|workspace| workspace.is_current()) {
            return Err(Error::NotNow("a later incarnation has its directory"));
        }
        self.tree = Some(tree);
        Ok(())
    }

    fn common(&mut self) -> Result<Option<Common>, Error> {
        let Some(meeting) = self.savepoint.zip(self.sharers) else { return Ok(None) };
        self.end_turn();
        let (Supervisor { windows, start, .. }, began) = (&self.supervisor, Instant::now());
        let patience = Duration::from_millis(cut_ms(start.ranks));
        let gives_up = || began.elapsed() > patience || self.sink.is_closed();
        let rank = start.incarnation.rank;
        self.attendance = Some(windows.await_pauses(meeting, rank, gives_up).ok_or(SHARER_RUNS)?);
        windows.area(rank).map_err(failed_at("reading its shared windows"))
    }

    fn at_thaw(&mut self, pidfds: Vec<OwnedFd>) {
        self.end_turn();
        self.is_paused = false;
        self.is_torn = self.attendance.take().is_some_and(|attendance| !attendance.finish());
        self.supervisor.brake.apply(pidfds);
    }

    fn before_reading(&mut self) -> Result<(), Error> {
        if self.turn.is_none() {
            let turn = self.supervisor.turns.for_reading(self.is_paused, self.sink);
            self.turn = Some(turn.ok_or(GIVEN_UP)?);
        }
        Ok(())
    }

    fn take(&mut self, layer: Layer, chunk: Option<Bytes>) -> Result<(), Error> {
        let sent = self.sink.blocking_send(Captured::Layer(layer, chunk));
        sent.map_err(|_| GIVEN_UP)
    }
}
