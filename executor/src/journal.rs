//! A rank's journal: its files are taken back before it starts, and each image begins a new interval.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use cmde_file_undo::{Begun, Found, Halt, OpenFile, Origin, Place, Point, Recorder, Settings};
use cmde_mailbox::{Gate, REPLAY_FD};
use cmde_protocol::control::Start;
use cmde_protocol::control_page::{BEGUN_FD, UNWATCHED_FD};
use cmde_protocol::determinant::Determinant;
use cmde_protocol::step::Ticket;
use cmde_protocol::{SavepointId, codec};
use cmde_snapshot::{Confinement, Error, Given, UsedFile};
use cmde_syscalls::{Caller, Scope};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::process::Notice;
use crate::supervisor::Notices;
use crate::watcher::{is_out_of_room, notice_of};
use crate::{Config, workspace};

/// Beside the mailbox's descriptors. The journal knows by it whether a process of this incarnation is left.
const ALIVE_FD: i32 = 1004;
/// Nothing under these is a rank's work, but for shared memory.
const KERNELS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// Shared by the rank's own thread and the one that watches its calls.
#[derive(Clone)]
pub struct Journal(Arc<Shared>);

struct Shared {
    /// `None` under `--no-journal`, or in a private directory.
    place: Option<Place>,
    /// `None` also if the journal cannot be made. The rank then must not be restored once it has changed a file.
    recorder: Option<Mutex<Recorder>>,
    settings: Settings,
    /// cmde's own directories.
    unfollowed: Vec<PathBuf>,
    /// libmp's, as programs are told of it.
    library_directory: PathBuf,
    /// The rank chooses its paths, so all that is done with them is enclosed in this.
    confinement: Option<Confinement>,
    notices: Notices,
    interval: AtomicU64,
    has_mappings: AtomicBool,
    /// What has changed, and must be durable before the next image counts.
    unsynced: Mutex<BTreeSet<PathBuf>>,
}

/// Gives the rank the file in which it counts its changes through MPI-IO, and puts what its forerunners had
/// begun after the replay's log. With no journal, nobody reads that file.
fn give_begun(begun: Option<Begun>, given: &mut Given, gate: &Gate) -> std::io::Result<()> {
    let Some(Begun { file, earlier, is_ahead }) = begun else {
        given.push((BEGUN_FD, memfd_create("cmde-begun", MemfdFlags::CLOEXEC)?));
        return Ok(());
    };
    for (_, log) in given.iter().filter(|(number, _)| *number == REPLAY_FD && !earlier.is_empty()) {
        let encode = |&changes| codec::encode(&Determinant::Begun(changes));
        File::from(log.try_clone()?).write_all(&Vec::from_iter(earlier.iter().flat_map(encode)))?;
    }
    // A savepoint before the rank's next MPI call would leave those changes outside any undo.
    is_ahead.then(|| gate.note_replay());
    given.push((BEGUN_FD, file.into()));
    Ok(())
}

impl Journal {
    /// Takes the rank's files back to `origin`.
    pub fn take_over(
        start: &Start,
        config: &Config,
        origin: Origin,
        given: &mut Given,
        (notices, gate): (&Notices, &Gate),
    ) -> Result<Self, Notice> {
        let Start { spec, incarnation, .. } = start;
        let (journal, confinement) =
            (spec.journal.as_ref().map(Path::new), config.confinement_of(start));
        // The journal may be inside the job's directory, and would hide that it is missing.
        let place = journal
            .filter(|_| Path::new(&spec.directory).is_dir())
            .map(|job| Place::new(job, incarnation.rank.0));
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let settings = Settings {
            ranks: start.ranks,
            directory: real(spec.directory.as_ref()),
            is_script: spec.script().is_some(),
            is_durable: config.is_durable,
            has_changed_files: start.has_changed_files,
        };
        let take_over = |place| {
            let stamp = cmde_file_undo::stamp(*incarnation);
            let work = || Recorder::take_over(place, stamp, origin, settings.clone());
            let (recorder, alive) = Confinement::enclose(confinement.as_ref(), work)??;
            let unwatched = recorder.unwatched().try_clone()?.into();
            let begun = || Begun::take_over(place, stamp, origin);
            Ok((recorder, alive, unwatched, Confinement::enclose(confinement.as_ref(), begun)??))
        };
        let mut begun = None;
        let recorder = match place.as_ref().map(take_over).transpose() {
            Ok(taken) => taken.map(|(recorder, alive, unwatched, changes)| {
                given.extend([(ALIVE_FD, alive.into()), (UNWATCHED_FD, unwatched)]);
                begun = Some(changes);
                Mutex::new(recorder)
            }),
            Err(Halt::Fenced) => {
                return Err(Notice::Delayed("another executor is taking its files back".into()));
            }
            Err(Halt::Journal(error)) if is_out_of_room(&error) => {
                let reason = format!("the journal of its files cannot be written: {error}");
                return Err(Notice::Delayed(reason));
            }
            Err(Halt::Journal(_))
                if !start.has_changed_files
                    && place.as_ref().is_some_and(|place| !place.directory().exists()) =>
            {
                None
            }
            Err(Halt::Unsure(cause)) if origin != Origin::Start => {
                return Err(Notice::UnusableImage(cause));
            }
            Err(halt) => return Err(notice_of(incarnation.rank, halt)),
        };
        give_begun(begun, given, gate).map_err(Notice::NotStarted)?;
        let root = workspace::root(start);
        let own = [
            journal.and_then(Path::parent),
            Some(&config.library_directory),
            Some(&root),
            confinement.as_ref().map(|_| Path::new(cmde_snapshot::SHARED_MEMORY)),
        ];
        let unfollowed = own.into_iter().flatten().map(real).collect();
        Ok(Self(Arc::new(Shared {
            place,
            recorder,
            settings,
            unfollowed,
            library_directory: config.library_directory.clone(),
            confinement,
            notices: notices.clone(),
            interval: 0.into(),
            has_mappings: (origin != Origin::Start).into(),
            unsynced: Mutex::default(),
        })))
    }

    /// How much of the rank's calls has to be watched.
    pub fn scope(&self, start: &Start) -> Scope {
        match self.0.place {
            None if start.spec.inputs.is_some() => Scope::Devices,
            None if start.ranks > 1 => Scope::Libraries,
            None => Scope::Random,
            _ if matches!(self.with(|recorder| Ok(recorder.hides_lengths())), Ok(Some(true))) => {
                Scope::Lengths
            }
            _ => Scope::Files,
        }
    }

    pub fn for_snapshots(&self) -> Option<Arc<dyn cmde_snapshot::Journal>> {
        self.0.recorder.as_ref().map(|_| Arc::new(self.clone()) as _)
    }

    /// `None` if there is no recorder.
    fn with<T: Send>(
        &self,
        work: impl FnOnce(&mut Recorder) -> Result<T, Halt> + Send,
    ) -> Result<Option<T>, Halt> {
        let Some(recorder) = &self.0.recorder else { return Ok(None) };
        let locked = || work(&mut recorder.lock().unwrap_or_else(PoisonError::into_inner));
        Confinement::enclose(self.0.confinement.as_ref(), locked)?.map(Some)
    }

    /// As [`Recorder::record`].
    pub fn record<T: Send>(
        &self,
        is_of_mpi_io: bool,
        work: impl FnOnce(&mut Recorder) -> Result<T, Halt> + Send,
    ) -> Result<Option<T>, Halt> {
        self.with(|recorder| {
            let outcome = recorder.record(is_of_mpi_io, work);
            recorder.take_wish_for_image().then(|| self.0.notices.send(Notice::WantsImage));
            outcome
        })
    }

    /// The loader looks for every library in libmp's directory first.
    pub fn is_installed(&self, path: &Path) -> bool {
        path.starts_with(&self.0.library_directory) || self.0.settings.is_installed(path)
    }

    /// Python's compiled modules are only a cache, which any rank may fill.
    pub fn follows(&self, path: &Path) -> bool {
        let is_kernels =
            KERNELS.iter().any(|top| path.starts_with(top)) && !path.starts_with("/dev/shm");
        self.0.place.is_some()
            && !is_kernels
            && !self.0.unfollowed.iter().any(|own| path.starts_with(own))
            && !path.iter().any(|name| name == "__pycache__")
    }

    /// Goes up at each image.
    pub fn interval(&self) -> u64 {
        self.0.interval.load(SeqCst)
    }

    /// Whether the rank may have a file mapped for writing.
    pub fn has_mappings(&self) -> bool {
        self.0.has_mappings.load(SeqCst)
    }

    pub fn note_mapping(&self) {
        self.0.has_mappings.store(true, SeqCst);
    }

    pub fn tell_of_a_change(&self) {
        self.0.notices.send(Notice::ChangesFiles);
    }

    /// Begins the next interval, while the rank is stopped with so many requests made.
    pub fn cut(
        &self,
        savepoint: Option<SavepointId>,
        used: Vec<UsedFile>,
        requests: u64,
    ) -> Result<Option<Point>, Error> {
        let (mut open, mut written) = (Vec::new(), Vec::new());
        for UsedFile { path: inside, process, reads, writes, mapped } in used {
            let path = Caller::new(process).outside(&inside);
            written.extend(path.clone().filter(|_| writes));
            match path {
                Some(path) if self.follows(&path) => {
                    open.push(OpenFile { path: path.into(), reads, mapped })
                }
                None if writes && self.0.recorder.is_some() => {
                    return Err(Error::Unsupported(format!(
                        "it writes {}, which has no name outside its container",
                        inside.display()
                    )));
                }
                _ => {}
            }
        }
        self.0.has_mappings.store(open.iter().any(|file| file.mapped.is_some()), SeqCst);
        let cut = self.with(|recorder| {
            for OpenFile { path, .. } in open.iter().filter(|file| file.mapped.is_some()) {
                if recorder.has_another_writer(path.as_ref())? {
                    return Err(Halt::Unsure(format!(
                        "it shares memory with another rank through {}",
                        path.display()
                    )));
                }
            }
            recorder.cut(savepoint, open, requests)
        });
        let cut = cut.map_err(|halt| match halt {
            Halt::Journal(cause) => {
                Error::System { action: "writing the journal of its files".into(), cause }
            }
            Halt::Unsure(cause) => Error::Unsupported(cause),
            _ => Error::NotNow("its files are another incarnation's"),
        });
        let (point, changed) = cut?.unzip();
        self.0.interval.fetch_add(1, SeqCst);
        // With no recorder, only what is open is known.
        self.unsynced().extend(changed.unwrap_or_else(|| written.into_iter().collect()));
        Ok(point)
    }

    fn unsynced(&self) -> std::sync::MutexGuard<'_, BTreeSet<PathBuf>> {
        self.0.unsynced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An image, or the rank's end, counts on what has been written. That must not be lost with this host's cache.
    pub fn sync(&self) -> std::io::Result<()> {
        let is_durable = self.0.settings.is_durable && self.0.recorder.is_some();
        let sync = || {
            let mut unsynced = self.unsynced();
            let sync_file = |path: &PathBuf| cmde_file_undo::sync_file(path, is_durable);
            unsynced.iter().try_for_each(sync_file).map(|()| unsynced.clear())
        };
        Confinement::enclose(self.0.confinement.as_ref(), sync)?
    }

    /// The last image has been committed. `savepoints` are those that are kept, if that is known.
    pub fn compact(&self, savepoints: Option<Vec<SavepointId>>) {
        // The rank's calls go on meanwhile. A journal that is not compacted is only larger.
        if let Ok(Some(compact)) = self.with(|recorder| Ok(recorder.note_stored(savepoints))) {
            let _ = Confinement::enclose(self.0.confinement.as_ref(), compact);
        }
    }

    pub fn note_end_of_step(&self, ticket: Ticket) {
        if let Some(recorder) = &self.0.recorder {
            recorder.lock().unwrap_or_else(PoisonError::into_inner).note_end_of_step(ticket.0);
        }
    }

    /// As [`Recorder::catch_up`].
    pub fn catch_up(&self, requests: u64, is_past_its_messages: bool) -> Result<bool, Halt> {
        Ok(self.with(|recorder| recorder.catch_up(requests, is_past_its_messages))?.unwrap_or(true))
    }

    /// The rank has ended with status 0.
    pub fn finish(&self) -> Result<(), Halt> {
        let changed = self.with(Recorder::finish)?;
        self.unsynced().extend(changed.into_iter().flatten());
        Ok(self.sync()?)
    }

    pub fn close(&self, requests: u64) {
        let _ = self.with(|recorder| {
            recorder.close(requests);
            Ok(())
        });
    }
}

impl cmde_snapshot::Journal for Journal {
    fn keeps(&self, file: &Path) -> bool {
        let found = File::open(file).and_then(Found::of).ok().filter(|found| found.links == 1);
        let id = found.and_then(|found| found.id());
        id.zip(self.0.place.as_ref()).is_some_and(|(id, place)| place.keeps(id))
    }

    fn is_shared(&self, path: &Path) -> bool {
        matches!(self.with(|recorder| recorder.is_shared(path)), Ok(Some(true)))
    }
}
