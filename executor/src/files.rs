//! A rank's files: taken back before it starts, and noted at each of its images.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cmde_protocol::SavepointId;
use cmde_protocol::control::Start;
use cmde_rollback::{Custodian, Origin, Place, Point, Refusal};
use cmde_snapshot::{Confinement, Error, Given, WrittenFile};
use rustix::process::{Resource, getrlimit};

use crate::supervisor::{Notice, Notices};

/// Beside the mailbox's descriptors. The journal knows by it whether a process of this life is left.
const ALIVE_FD: i32 = 1004;
/// NFS, SMB twice, Lustre, GPFS, Ceph, BeeGFS and FUSE, as `statfs` names them.
const SHARED_SYSTEMS: [u32; 8] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0x6573_5546,
];

pub fn place(start: &Start) -> Option<Place> {
    start.spec.journal.as_ref().map(|journal| Place::new(journal.as_ref(), start.life.rank.0))
}

/// `None` if the rank's files are not followed.
pub fn take_back(
    start: &Start,
    origin: Origin,
    given: &mut Given,
    notices: &Notices,
) -> Result<Option<Custodian>, Notice> {
    let Some(place) = place(start) else { return Ok(None) };
    let directory = place.directory();
    let outcome = match getrlimit(Resource::Locks).maximum {
        // The journal may be inside it, and would hide that it is missing.
        _ if !Path::new(&start.spec.directory).is_dir() => return Ok(None),
        Some(_) => Err(Refusal::NoJournal(std::io::Error::other(
            "the executor's `ulimit -Hx` is not unlimited",
        ))),
        None => Custodian::take_over(place, cmde_rollback::stamp(start.life), origin),
    };
    match outcome {
        Ok((mut custodian, alive)) => {
            given.push((ALIVE_FD, alive.into()));
            custodian.warnings.drain(..).for_each(|warning| notices.send(Notice::Warning(warning)));
            Ok(Some(custodian))
        }
        Err(Refusal::NoJournal(error)) => {
            // It matters only from the first restore on.
            if origin != Origin::Start || start.life.incarnation.0 > 1 {
                let (rank, directory) = (start.life.rank, directory.display());
                notices.send(Notice::Warning(format!(
                    "rank {rank}'s files stay as they are, since it can have no journal in {directory}: {error}; choose another place with --journal"
                )));
            }
            Ok(None)
        }
        Err(Refusal::Busy) => {
            Err(Notice::Delayed("another executor is taking its files back".into()))
        }
        Err(Refusal::Unusable(cause)) if origin != Origin::Start => {
            Err(Notice::UnusableImage(cause))
        }
        Err(Refusal::Conflict(cause) | Refusal::Unusable(cause)) => {
            Err(Notice::FileConflict(cause))
        }
    }
}

/// What is left to do about the files that a rank had open at an image.
#[derive(Default)]
pub struct Cut {
    pub point: Option<Point>,
    /// Other ranks write these too, until they have stopped for the same savepoint.
    pub before_it_runs: Option<Box<dyn FnOnce() + Send>>,
    written: Vec<PathBuf>,
}

impl Cut {
    /// Begins the journal's next interval, while the rank is stopped.
    pub fn new(
        custodian: Option<&mut Custodian>,
        savepoint: Option<SavepointId>,
        files: Vec<WrittenFile>,
        reach: Option<Confinement>,
    ) -> Result<Self, Error> {
        let written = files.iter().map(|file| file.path.clone()).collect();
        let Some(custodian) = custodian else { return Ok(Self { written, ..Self::default() }) };
        let noted =
            Confinement::enclose(reach.as_ref(), || Self::note(custodian, savepoint, files));
        let (point, last) = noted
            .map_err(|cause| Error::System { action: "confining a thread".into(), cause })??;
        let before_it_runs = move || _ = Confinement::enclose(reach.as_ref(), last);
        Ok(Self { point: Some(point), before_it_runs: Some(Box::new(before_it_runs)), written })
    }

    fn note(
        custodian: &mut Custodian,
        savepoint: Option<SavepointId>,
        files: Vec<WrittenFile>,
    ) -> Result<(Point, impl FnOnce() + Send + use<>), Error> {
        let recorder = custodian.recorder();
        for WrittenFile { path, id, is_mapped, .. } in &files {
            if !std::fs::metadata(path).is_ok_and(|outside| (outside.dev(), outside.ino()) == *id) {
                return Err(Error::Unsupported(format!(
                    "it writes {}, which has another name outside its container",
                    path.display()
                )));
            } else if *is_mapped && recorder.is_shared(path) {
                return Err(Error::Unsupported(format!(
                    "it shares memory with another rank through {}",
                    path.display()
                )));
            }
        }
        let point = custodian.cut(savepoint).map_err(|cause| Error::System {
            action: "writing the journal of its files".into(),
            cause,
        })?;
        let mut recorder = custodian.recorder();
        let at_risk = files.into_iter().filter_map(|file| Some((file.path, file.at_risk?)));
        let (shared, own): (Vec<_>, Vec<_>) =
            at_risk.partition(|(path, _)| recorder.is_shared(path));
        // It is refused only if a later life has begun, and this one's images no longer count.
        for (path, bytes) in own {
            let _ = recorder.before_write(&path, bytes).map(|()| recorder.note_left_open(&path));
        }
        Ok((point, move || {
            shared.into_iter().for_each(|(path, _)| _ = recorder.before_write(&path, 0..0))
        }))
    }

    /// The image counts on what has been written, which must not be lost with this host's cache.
    pub fn sync(&self) -> Result<(), Error> {
        let is_remote = |file: &File| {
            rustix::fs::fstatfs(file)
                .is_ok_and(|system| SHARED_SYSTEMS.contains(&(system.f_type as u32)))
        };
        let mut remote =
            self.written.iter().filter_map(|path| File::open(path).ok()).filter(is_remote);
        remote
            .try_for_each(|file| file.sync_data())
            .map_err(|cause| Error::System { action: "flushing its files".into(), cause })
    }
}
