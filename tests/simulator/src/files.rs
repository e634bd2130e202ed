//! A shared file system with the job's undo logs, and what must be true of its files at the end.
//!
//! The logs are modelled in memory, after `cmde_file_undo::Recorder`. The real [`Claim`] decides
//! whether a rank may go back alone, and the real `RankMachine` says when a replay may be over.

use std::collections::{BTreeMap, BTreeSet};

use cmde_executor::process::Notice;
use cmde_file_undo::claim::{Claim, Footprint, Use};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::Start;
use cmde_protocol::{AttemptId, Incarnation, JobId, Rank, SavepointId};

use crate::executor::{Executor, Task};
use crate::process::Transcript;
use crate::program::{Access, FileId};
use crate::world::{Event, NodeId, World};

/// Others wait for a replay this long, and twice the time that it has to repeat.
const REPLAY_PATIENCE_MS: u64 = 10_000;
const RETRY_MS: u64 = 20;

/// The moment of an image. The default is the job's start.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Point {
    number: usize,
    savepoint: Option<SavepointId>,
}

/// An access, with the file's contents before and after it. Every file begins as zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Visit {
    pub access: Access,
    pub found: u64,
    pub left: u64,
}

/// As `cmde_file_undo::Halt`.
enum Halt {
    Fenced,
    Behind { cause: String, patience_ms: u64 },
    Conflict(String),
    TakenFurtherBack,
}

/// What one incarnation has done to files between an image and the next.
struct Interval {
    incarnation: Incarnation,
    point: Point,
    at_ms: u64,
    /// The version that each hold saw or made, in the order of use.
    holds: Vec<(FileId, Use, u64)>,
    /// Each changed file's first new version, and its contents before that.
    undo: BTreeMap<FileId, (u64, u64)>,
    /// The count of requests at the image, and the count that a replay then had yet to pass.
    progress: u64,
    replays_to: Option<u64>,
    /// The count of requests at the last file call.
    last_call: Option<u64>,
    is_released: bool,
}

/// What an incarnation's executor keeps in memory.
#[derive(Default)]
struct Recorder {
    /// Its current interval's place in the rank's log.
    interval: usize,
    progress: u64,
    replays_to: Option<u64>,
    waiting_since_ms: Option<u64>,
}

/// The files that a replay has yet to get past.
#[derive(Default)]
struct Behind {
    looked: BTreeSet<FileId>,
    changed: BTreeSet<FileId>,
    patience_ms: u64,
}

#[derive(Default)]
pub struct Files {
    contents: BTreeMap<FileId, u64>,
    claims: BTreeMap<FileId, Claim>,
    attempt: Option<AttemptId>,
    logs: BTreeMap<Rank, Vec<Interval>>,
    recorders: BTreeMap<Incarnation, Recorder>,
    /// Each rank's one incarnation that is not fenced.
    current: BTreeMap<Rank, Incarnation>,
    behind: BTreeMap<Rank, Behind>,
}

/// The log from the first interval that `is_wanted`, unless the rank has since gone back to before it.
fn window(log: &[Interval], is_wanted: impl Fn(&Interval) -> bool) -> Option<&[Interval]> {
    let window = &log[log.iter().position(is_wanted)?..];
    window.iter().all(|later| later.point.number >= window[0].point.number).then_some(window)
}

/// If a file has several undo records, the oldest is applied.
fn undo<'a>(contents: &mut BTreeMap<FileId, u64>, intervals: impl Iterator<Item = &'a Interval>) {
    let records = BTreeSet::from_iter(intervals.flat_map(|interval| &interval.undo));
    contents.extend(records.into_iter().rev().map(|(file, (_, before))| (*file, *before)));
}

impl Files {
    fn take_over(&mut self, start: &Start, origin: Point, now_ms: u64) -> Result<(), Halt> {
        let incarnation = start.incarnation;
        if self.attempt > Some(incarnation.attempt) {
            return Err(Halt::Fenced);
        } else if self.attempt.replace(incarnation.attempt) != Some(incarnation.attempt) {
            self.go_back_together(start, origin);
        }
        let log = self.logs.entry(incarnation.rank).or_default();
        let recorder = match log.last().map(|last| last.incarnation) {
            Some(last) if last > incarnation => return Err(Halt::Fenced),
            Some(last) if last.attempt == incarnation.attempt => {
                self.go_back_alone(incarnation, origin, now_ms)?
            }
            _ if origin == Point::default() => Recorder::default(),
            _ => {
                let window = window(log, |interval| interval.point == origin);
                let progress = window.ok_or(Halt::TakenFurtherBack)?[0].progress;
                Recorder { progress, ..Recorder::default() }
            }
        };
        self.current.insert(incarnation.rank, incarnation);
        self.recorders.insert(incarnation, recorder);
        self.begin_interval(incarnation, origin, now_ms);
        Ok(())
    }

    fn go_back_together(&mut self, start: &Start, origin: Point) {
        let is_the_origin = |interval: &Interval| interval.point.savepoint == origin.savepoint;
        let own = self.logs.get(&start.incarnation.rank).and_then(|log| window(log, is_the_origin));
        let windows = self.logs.iter().filter_map(|(rank, log)| match origin.savepoint {
            None => (origin == Point::default()).then_some(&log[..]),
            Some(_) if rank.0 < start.ranks => window(log, is_the_origin),
            // It was spawned after the savepoint.
            Some(_) => {
                let since = own?[0].incarnation.attempt;
                Some(&log[log.partition_point(|interval| interval.incarnation.attempt < since)..])
            }
        });
        undo(&mut self.contents, windows.flatten());
        self.claims.values_mut().for_each(Claim::begin_attempt);
        self.current.clear();
        self.behind.clear();
    }

    fn go_back_alone(
        &mut self,
        incarnation: Incarnation,
        origin: Point,
        now_ms: u64,
    ) -> Result<Recorder, Halt> {
        let (rank, user) = (incarnation.rank, incarnation.rank.0);
        let is_the_origin = |interval: &Interval| {
            interval.point == origin && interval.incarnation.attempt == incarnation.attempt
        };
        let window = window(&self.logs[&rank], is_the_origin).ok_or(Halt::TakenFurtherBack)?;
        let (first, last) = (&window[0], &window[window.len() - 1]);
        self.current.remove(&rank);
        // A replay that never caught up leaves its files to this one.
        let behind = self.behind.entry(rank).or_default();
        behind.patience_ms =
            behind.patience_ms.max(REPLAY_PATIENCE_MS + 2 * (now_ms - first.at_ms));
        let mut footprints = BTreeMap::<FileId, Footprint>::new();
        for &(file, usage, version) in window.iter().flat_map(|interval| &interval.holds) {
            let is_held = !last.is_released && last.holds(file, usage);
            footprints.entry(file).or_default().add(usage, version, is_held);
            if usage.changes() { &mut behind.changed } else { &mut behind.looked }.insert(file);
        }
        for (file, footprint) in &footprints {
            let claim = &self.claims[file];
            if claim.is_outdated(user, footprint) || claim.is_witnessed(user, footprint) {
                return Err(Halt::Conflict(format!("rank {rank} has a conflict over file {file}")));
            }
        }
        undo(&mut self.contents, window.iter());
        let last_call = window.iter().filter_map(|interval| interval.last_call).max();
        let (progress, replays_to) = (first.progress, first.replays_to.max(last_call));
        self.release(rank);
        Ok(Recorder { progress, replays_to, ..Recorder::default() })
    }

    /// Ends the holds of the rank's newest interval.
    fn release(&mut self, rank: Rank) {
        let Some(last) = self.logs.get_mut(&rank).and_then(|log| log.last_mut()) else { return };
        if !std::mem::replace(&mut last.is_released, true) {
            for &(file, hold, _) in &last.holds {
                self.claims.entry(file).or_default().release(rank.0, hold);
            }
        }
    }

    fn begin_interval(&mut self, incarnation: Incarnation, point: Point, at_ms: u64) {
        let log = self.logs.entry(incarnation.rank).or_default();
        let recorder = self.recorders.entry(incarnation).or_default();
        recorder.interval = log.len();
        log.push(Interval {
            incarnation,
            point,
            at_ms,
            holds: Vec::new(),
            undo: BTreeMap::new(),
            progress: recorder.progress,
            replays_to: recorder.replays_to,
            last_call: None,
            is_released: false,
        });
    }

    fn is_current(&self, incarnation: Incarnation) -> bool {
        self.current.get(&incarnation.rank) == Some(&incarnation)
    }

    /// Begins an interval for an image.
    pub fn cut(
        &mut self,
        incarnation: Incarnation,
        savepoint: Option<SavepointId>,
        requests: u64,
        now_ms: u64,
    ) -> Point {
        let recorder = self.recorders.entry(incarnation).or_default();
        recorder.progress = recorder.progress.max(requests);
        let point = Point { number: self.logs[&incarnation.rank].len(), savepoint };
        self.release(incarnation.rank);
        self.begin_interval(incarnation, point, now_ms);
        point
    }

    /// A rank that is fenced, or is kept waiting in a call, cannot be imaged.
    pub fn allows_image(&self, incarnation: Incarnation) -> bool {
        self.is_current(incarnation) && self.recorders[&incarnation].waiting_since_ms.is_none()
    }

    fn note_progress(&mut self, incarnation: Incarnation, requests: u64) {
        let recorder = self.recorders.entry(incarnation).or_default();
        recorder.progress = recorder.progress.max(requests);
        let log = self.logs.entry(incarnation.rank).or_default();
        log[recorder.interval].last_call = Some(recorder.progress);
    }

    /// Lets others go on, if with so many requests the replay is past its forerunners' file calls.
    pub fn catch_up(&mut self, incarnation: Incarnation, requests: u64) {
        if self.is_current(incarnation)
            && let Some(recorder) = self.recorders.get_mut(&incarnation)
            && recorder.replays_to < Some(requests)
        {
            recorder.replays_to = None;
            self.behind.remove(&incarnation.rank);
        }
    }

    /// The incarnation's process is gone, and its executor has seen that.
    pub fn close(&mut self, incarnation: Incarnation, requests: u64, has_finished: bool) {
        if has_finished && self.is_current(incarnation) {
            self.catch_up(incarnation, u64::MAX);
            self.release(incarnation.rank);
        }
        self.note_progress(incarnation, requests.saturating_sub(1));
    }

    /// Records the call, and returns the file's contents.
    fn open(
        &mut self,
        incarnation: Incarnation,
        access: Access,
        requests: u64,
    ) -> Result<&mut u64, Halt> {
        if !self.is_current(incarnation) {
            return Err(Halt::Fenced);
        }
        self.note_progress(incarnation, requests);
        self.hold(incarnation, access.file, Use::Read)?;
        if access.is_update {
            self.hold(incarnation, access.file, Use::Write)?;
        }
        Ok(self.contents.entry(access.file).or_default())
    }

    fn hold(&mut self, incarnation: Incarnation, file: FileId, usage: Use) -> Result<(), Halt> {
        let log = self.logs.entry(incarnation.rank).or_default();
        let interval = &mut log[self.recorders[&incarnation].interval];
        if interval.holds(file, usage) {
            return Ok(());
        }
        let is_in_the_way = |(rank, behind): &(&Rank, &Behind)| {
            **rank != incarnation.rank
                && (behind.changed.contains(&file)
                    || usage.changes() && behind.looked.contains(&file))
        };
        if Clause::WaitForReplay.holds()
            && let Some((rank, behind)) = self.behind.iter().find(is_in_the_way)
        {
            let cause =
                format!("rank {} waited too long for the replay of rank {rank}", incarnation.rank);
            return Err(Halt::Behind { cause, patience_ms: behind.patience_ms });
        }
        let version = self.claims.entry(file).or_default().note(incarnation.rank.0, usage);
        interval.holds.push((file, usage, version));
        if usage.changes() {
            interval.undo.insert(file, (version, self.contents.get(&file).copied().unwrap_or(0)));
        }
        Ok(())
    }

    /// Each access found what the update before it had left, and each file is as its last update
    /// left it. So every update happened once.
    pub fn agree_with(&self, transcripts: &[Transcript]) -> Result<(), String> {
        let mut visits = Vec::from_iter(transcripts.iter().flat_map(|own| &own.visits));
        visits.sort_by_key(|visit| visit.access.turn);
        let mut implied = BTreeMap::new();
        for &Visit { access: Access { file, turn, .. }, found, left } in visits {
            if implied.insert(file, left).unwrap_or(0) != found {
                return Err(format!("access {turn} did not find file {file} as it had been left"));
            }
        }
        let differs = |(file, left): &(&FileId, &u64)| self.contents.get(file) != Some(left);
        implied.iter().find(differs).map_or(Ok(()), |(file, _)| {
            Err(format!("file {file} is not as its last update left it"))
        })
    }
}

impl Interval {
    fn holds(&self, file: FileId, usage: Use) -> bool {
        self.holds.iter().any(|held| (held.0, held.1) == (file, usage))
    }
}

impl World {
    pub fn files_of(&mut self, job: JobId) -> &mut Files {
        self.files.entry(job).or_default()
    }

    /// Takes the files back to `origin`, or says why the incarnation may not begin.
    pub fn take_files_over(&mut self, start: &Start, origin: Point) -> Option<Notice<()>> {
        let now_ms = self.now_ms;
        Some(match self.files_of(start.job).take_over(start, origin, now_ms).err()? {
            Halt::Fenced => Notice::Delayed("a later incarnation has its files".into()),
            Halt::Behind { cause, .. } | Halt::Conflict(cause) => Notice::FileConflict(cause),
            Halt::TakenFurtherBack => {
                Notice::UnusableImage("its files have been taken back to before it".into())
            }
        })
    }

    /// Answers the file call that the rank is making. The executor does that, so not while frozen.
    pub fn answer_file_call(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
    ) -> Option<Notice<()>> {
        let hosted = executor.process(incarnation);
        let hosted = hosted.filter(|hosted| hosted.exit.is_none() && !hosted.is_stopped)?;
        let (process, now_ms) = (&mut hosted.process, self.now_ms);
        let ops = &hosted.program.ops[incarnation.rank.index()];
        let access = process.next_access(ops)?;
        let files = self.files_of(hosted.job);
        let outcome = files.open(incarnation, access, process.mailbox().requests);
        let outcome = outcome.map(|contents| process.visit(access, contents));
        let waiting_since_ms =
            &mut files.recorders.entry(incarnation).or_default().waiting_since_ms;
        let since_ms = waiting_since_ms.take();
        match outcome {
            Ok(()) => {
                if since_ms.is_some() {
                    self.mark("a rank waited for a replay to get past a file");
                }
                self.soon(1, node, Event::Rank(incarnation, Task::Step));
            }
            Err(Halt::Behind { patience_ms, .. })
                if since_ms.is_none_or(|since_ms| now_ms < since_ms + patience_ms) =>
            {
                *waiting_since_ms = since_ms.or(Some(now_ms));
                self.schedule(RETRY_MS, node, Event::Rank(incarnation, Task::FileCall));
            }
            Err(Halt::Behind { cause, .. } | Halt::Conflict(cause)) => {
                return Some(Notice::FileConflict(cause));
            }
            Err(Halt::Fenced | Halt::TakenFurtherBack) => {
                self.mark("an old incarnation was fenced at a file call");
                return Some(Notice::Fenced);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(updates: &[(u64, u64)], contents: u64) -> Result<(), String> {
        let visit = |(turn, &(found, left))| Visit {
            access: Access { file: 0, turn, is_update: true },
            found,
            left,
        };
        let visits = (0..).zip(updates).map(visit).collect();
        let files = Files { contents: [(0, contents)].into(), ..Files::default() };
        files.agree_with(&[Transcript { visits, ..Transcript::default() }])
    }

    #[test]
    fn an_update_that_is_lost_doubled_or_taken_back_is_caught() {
        assert_eq!(judge(&[(0, 1), (1, 2)], 2), Ok(()));
        assert!(judge(&[(0, 1), (0, 2)], 2).is_err());
        assert!(judge(&[(0, 1), (2, 3)], 3).is_err());
        assert!(judge(&[(0, 1), (1, 2)], 1).is_err());
    }
}
