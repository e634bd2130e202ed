//! The executor's side: taking a rank's journal over, a new interval at each image, and keeping the
//! journal small.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use cmde_protocol::SavepointId;

use crate::Recorder;
use crate::claim;
use crate::log::Log;
use crate::place::{PATIENCE, Place, Point, attempt_of, lock_within, marker_of, open_or_create};
use crate::plan::join;

/// Logs that are no longer needed apart are joined when there are so many, or they are so large.
const SPARE_LOGS: usize = 8;
const SPARE_BYTES: u64 = 16 << 20;

/// What a life begins from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Start,
    /// `None` if files were not followed when it was taken.
    Image(Option<Point>),
}

#[derive(Debug)]
pub enum Refusal {
    /// The files cannot go back to this image. An older one may do.
    Unusable(String),
    /// They can go back only together with those of all other ranks.
    Conflict(String),
    /// Another executor is at work on them.
    Busy,
    /// There is no place for a journal here.
    NoJournal(io::Error),
}

pub struct Custodian {
    pub(crate) place: Place,
    pub(crate) stamp: u64,
    current: Point,
    /// The points of the last two images that were stored.
    stored: [Option<Point>; 2],
    /// What the user should know of the undo.
    pub warnings: Vec<String>,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Unusable(format!("its files cannot be taken back: {error}"))
    }
}

pub(crate) fn locked(path: PathBuf) -> Result<File, Refusal> {
    let file = open_or_create(&path).map_err(Refusal::NoJournal)?;
    if lock_within(&file, PATIENCE) { Ok(file) } else { Err(Refusal::Busy) }
}

impl Custodian {
    /// Takes the rank's files back, or all ranks' if it is the first of a new attempt. The life's
    /// processes must keep the file that it returns open.
    pub fn take_over(place: Place, stamp: u64, origin: Origin) -> Result<(Self, File), Refusal> {
        // What it keeps of the user's files is for the user alone.
        let create = || DirBuilder::new().recursive(true).mode(0o700).create(place.directory());
        // Another job's end may take the directory around it away meanwhile.
        create().or_else(|_| create()).map_err(Refusal::NoJournal)?;
        let mut custodian = Self {
            place,
            stamp,
            current: Point::default(),
            stored: [None; 2],
            warnings: Vec::new(),
        };
        custodian.begin_attempt(origin)?;
        let place = custodian.place.clone();
        let _turn = locked(place.directory().join("lock"))?;
        if let Ok(cause) = fs::read_to_string(place.conflict(stamp)) {
            return Err(Refusal::Conflict(cause));
        } else if place.stamps("began")?.last() > Some(&stamp) {
            return Err(Refusal::Busy);
        }
        let points = place.points()?;
        custodian.current = match origin {
            Origin::Start => Point::default(),
            Origin::Image(Some(point)) if points.contains(&point) => point,
            Origin::Image(Some(point)) if place.stamped("began", point.stamp).exists() => {
                return Err(Refusal::Unusable(
                    "its files have been taken back to before it".into(),
                ));
            }
            Origin::Image(_) => {
                custodian.warnings.push(format!(
                    "rank {}'s files stay as they are, since {} has no journal of them: share that directory",
                    place.rank,
                    place.job.display()
                ));
                custodian.next_point(None)?
            }
        };
        let is_of_this_attempt = |earlier: &u64| attempt_of(*earlier) == attempt_of(stamp);
        if !points.contains(&custodian.current)
            || place.stamps("began")?.iter().any(is_of_this_attempt)
        {
            custodian.undo(&[(place.clone(), custodian.current)], origin, false)?;
        }
        custodian.stored[1] = Some(custodian.current);
        File::create(place.stamped("began", stamp))?;
        let alive = locked(place.stamped("alive", stamp))?;
        custodian.lead_to(custodian.current)?;
        Ok((custodian, alive))
    }

    fn next_point(&self, savepoint: Option<SavepointId>) -> io::Result<Point> {
        let number = self.place.points()?.last().map_or(1, |last| last.number + 1);
        Ok(Point { number, stamp: self.stamp, savepoint })
    }

    fn lead_to(&self, point: Point) -> io::Result<()> {
        let draft = self.place.stamped("draft", self.stamp);
        let _ = fs::remove_file(&draft);
        let _ = fs::remove_file(self.place.stamped("fenced", self.stamp));
        symlink(point.name(), &draft)?;
        fs::rename(draft, self.place.stamped("now", self.stamp))
    }

    /// For the files that the rank has open, in the current interval.
    pub fn recorder(&self) -> Recorder {
        Recorder::new(self.place.clone(), self.stamp, false, |work| work())
    }

    /// Begins a new interval, while no process of the rank runs.
    pub fn cut(&mut self, savepoint: Option<SavepointId>) -> io::Result<Point> {
        // It is gone if a later life has begun.
        fs::symlink_metadata(self.place.stamped("now", self.stamp))?;
        let point = Point { number: self.current.number + 1, stamp: self.stamp, savepoint };
        Log::create(&self.place.log(point))?;
        self.lead_to(point)?;
        self.current = point;
        Ok(point)
    }

    /// The image of the last cut has been committed, and another is about to be taken. Joins the logs that begin at no image which is
    /// kept. `savepoints` are those that are, if that is known.
    pub fn trim(&mut self, savepoints: Option<&[SavepointId]>) -> io::Result<()> {
        self.stored = [self.stored[1], Some(self.current)];
        let is_kept = |point: &Point| {
            Some(*point) >= self.stored[0]
                || point
                    .savepoint
                    .is_some_and(|id| savepoints.is_none_or(|kept| kept.contains(&id)))
        };
        let _turn =
            locked(self.place.directory().join("lock")).map_err(|_| io::ErrorKind::WouldBlock)?;
        fs::symlink_metadata(self.place.stamped("now", self.stamp))?;
        for group in self.place.points()?.chunk_by(|_, next| !is_kept(next)) {
            let logs: Vec<PathBuf> = group.iter().map(|&point| self.place.log(point)).collect();
            let sizes = logs[1..]
                .iter()
                .map(|path| Ok(Log::open(path)?.bytes()))
                .collect::<io::Result<Vec<_>>>()?;
            if sizes.len() >= SPARE_LOGS || sizes.iter().sum::<u64>() >= SPARE_BYTES {
                join(&logs[0], &logs[1..], |_| true)?;
                logs[1..].iter().try_for_each(fs::remove_file)?;
            }
        }
        Ok(())
    }
}

/// Removes the journal of a job that has ended, and the directory around it if that was the last.
pub fn discard(job: &Path) {
    // Of all the executors that are told, one succeeds.
    let (Some(base), Ok(())) = (job.parent(), fs::remove_file(marker_of(job))) else { return };
    let _ = fs::remove_dir_all(job);
    let _ = claim::sweep(job);
    let _ = fs::remove_dir(base);
}
