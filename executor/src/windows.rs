//! The memory of an attempt's shared windows on this executor.
//!
//! A window lies in the *area* of its first rank, and is in that rank's images alone. So its sharers all stand
//! still while any area is read, and none runs before all areas are filled. Their threads *meet* for that.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cmde_protocol::limits::{RANKS, WINDOW_AREA_BYTES};
use cmde_protocol::pmi::Sharers;
use cmde_protocol::{Rank, SavepointId};
use cmde_snapshot::Common;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getrlimit};

const SEGMENT_BYTES: u64 = RANKS as u64 * WINDOW_AREA_BYTES;
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Windows {
    pub file: File,
    /// The newest of each node.
    meetings: Mutex<BTreeMap<Rank, Meeting>>,
    changed: Condvar,
}

#[derive(Default)]
struct Meeting {
    /// `None` for the restore.
    savepoint: Option<SavepointId>,
    arrived: BTreeSet<Rank>,
    /// How many of those have yet to read their areas.
    readers: usize,
    /// A sharer has run on before all had read.
    is_spoilt: bool,
}

/// A rank's part in the meeting for a savepoint. It must be dropped before the rank runs on.
pub struct Attendance {
    windows: Arc<Windows>,
    node: Rank,
    savepoint: SavepointId,
    is_reading: bool,
}

impl Windows {
    /// Under a limit on the size of files the segment stays empty, and libmp refuses to share.
    pub fn new() -> io::Result<Arc<Self>> {
        let file = File::from(memfd_create(
            "cmde-window-segment",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        if getrlimit(Resource::Fsize).current.is_none_or(|most| most >= SEGMENT_BYTES) {
            file.set_len(SEGMENT_BYTES)?;
        }
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Arc::new(Self { file, meetings: Mutex::default(), changed: Condvar::new() }))
    }

    pub fn area(&self, rank: Rank) -> io::Result<Option<Common>> {
        let start = u64::from(rank.0) * WINDOW_AREA_BYTES;
        let is_there = self.file.metadata()?.len() > 0;
        is_there.then(|| Ok((self.file.try_clone()?, start..start + WINDOW_AREA_BYTES))).transpose()
    }

    fn meetings(&self) -> MutexGuard<'_, BTreeMap<Rank, Meeting>> {
        self.meetings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, node: Rank, savepoint: Option<SavepointId>, work: impl FnOnce(&mut Meeting)) {
        let mut meetings = self.meetings();
        let meeting = meetings.entry(node).or_default();
        if meeting.savepoint < savepoint {
            *meeting = Meeting { savepoint, ..Meeting::default() };
        }
        if meeting.savepoint == savepoint {
            work(meeting);
        }
        self.changed.notify_all();
    }

    /// Waits until `outcome` has one. False if the caller `gives_up` first.
    fn wait(
        &self,
        node: Rank,
        mut gives_up: impl FnMut() -> bool,
        outcome: impl Fn(&Meeting) -> Option<bool>,
    ) -> bool {
        let mut meetings = self.meetings();
        loop {
            match outcome(&meetings[&node]) {
                Some(outcome) => return outcome,
                None if gives_up() => return false,
                None => {}
            }
            meetings = self
                .changed
                .wait_timeout(meetings, LOOK_EVERY)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }

    /// Whether the rank's area has been filled. If its launch is tried again, others may be using that by then.
    pub fn is_filled(&self, Sharers { node, .. }: Sharers, rank: Rank) -> bool {
        self.meetings().get(&node).is_some_and(|meeting| meeting.arrived.contains(&rank))
    }

    /// The rank's area is filled. Waits until all are, and returns whether that has come about.
    pub fn await_restores(
        &self,
        Sharers { node, ranks }: Sharers,
        rank: Rank,
        gives_up: impl FnMut() -> bool,
    ) -> bool {
        self.change(node, None, |meeting| _ = meeting.arrived.insert(rank));
        self.wait(node, gives_up, |meeting| {
            (meeting.arrived.len() >= ranks as usize).then_some(true)
        })
    }

    /// The rank stands still. Waits until all its sharers do, unless one runs on.
    pub fn await_pauses(
        self: &Arc<Self>,
        (savepoint, Sharers { node, ranks }): (SavepointId, Sharers),
        rank: Rank,
        gives_up: impl FnMut() -> bool,
    ) -> Option<Attendance> {
        self.change(node, Some(savepoint), |meeting| {
            meeting.arrived.insert(rank);
            meeting.readers += 1;
        });
        let attendance = Attendance { windows: self.clone(), node, savepoint, is_reading: true };
        let outcome =
            |meeting: &Meeting| match meeting.savepoint != Some(savepoint) || meeting.is_spoilt {
                true => Some(false),
                false => (meeting.arrived.len() >= ranks as usize).then_some(true),
            };
        self.wait(node, gives_up, outcome).then_some(attendance)
    }
}

impl Attendance {
    /// The rank's area has been read. Waits until all have, and returns whether every sharer has stood still so long.
    pub fn finish(mut self) -> bool {
        self.is_reading = false;
        self.windows.change(self.node, Some(self.savepoint), |meeting| meeting.readers -= 1);
        let outcome = |meeting: &Meeting| match meeting.savepoint != Some(self.savepoint)
            || meeting.is_spoilt
        {
            true => Some(false),
            false => (meeting.readers == 0).then_some(true),
        };
        self.windows.wait(self.node, || false, outcome)
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.windows.change(self.node, Some(self.savepoint), |meeting| {
            meeting.is_spoilt |= self.is_reading
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARERS: Sharers = Sharers { node: Rank(0), ranks: 2 };

    #[test]
    fn a_sharer_that_has_run_on_spoils_its_savepoint_and_not_the_next() {
        let windows = Windows::new().unwrap();
        for rank in [0, 1] {
            assert!(windows.await_pauses((SavepointId(1), SHARERS), Rank(rank), || true).is_none());
        }
        let attend = |rank| {
            windows.await_pauses((SavepointId(2), SHARERS), Rank(rank), || false).unwrap().finish()
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| attend(1));
            assert!(attend(0) && other.join().unwrap());
        });
    }

    #[test]
    fn no_sharer_runs_before_every_area_is_filled() {
        let windows = Windows::new().unwrap();
        assert!(!windows.await_restores(SHARERS, Rank(0), || true));
        assert!(!windows.await_restores(SHARERS, Rank(0), || true), "a second try counts twice");
        assert!(windows.is_filled(SHARERS, Rank(0)) && !windows.is_filled(SHARERS, Rank(1)));
        assert!(windows.await_restores(SHARERS, Rank(1), || true));
    }
}
