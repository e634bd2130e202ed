//! Until a replay has caught up, other ranks wait before they touch what it changed, or change what it
//! looked at.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::claim::Use;
use crate::claims::Key;
use crate::place::{Place, listed, load, present, store};

#[derive(Default, Serialize, Deserialize)]
pub struct Behind {
    pub looked: BTreeSet<Key>,
    pub changed: BTreeSet<Key>,
    /// Listings that it has changed, and that others may go on changing.
    pub added: BTreeSet<Key>,
    /// The files that it may have gone on reading after its last call that is known of.
    pub read: BTreeSet<Key>,
    /// Likewise, those that it may have gone on writing through a mapping.
    pub mapped: BTreeSet<Key>,
    /// Beyond this, the replay is taken to be waiting for the one who waits for it.
    pub patience_ms: u64,
}

/// Whether a use has to wait.
pub enum Wait {
    For {
        rank: u32,
        patience_ms: u64,
    },
    /// No, though some replay concerns the object.
    NotThisUse,
    NoReplay,
}

fn directory(place: &Place) -> PathBuf {
    place.job.join("behind")
}

fn path(place: &Place, (rank, stamp): (u32, u64)) -> PathBuf {
    directory(place).join(format!("{rank}-{stamp}"))
}

/// By rank and stamp.
fn replays(place: &Place) -> io::Result<Vec<(u32, u64)>> {
    listed(&directory(place), |name| {
        let (rank, stamp) = name.split_once('-')?;
        Some((rank.parse().ok()?, stamp.parse().ok()?))
    })
}

impl Behind {
    /// It takes over from an earlier replay of the rank that never caught up.
    pub fn announce(&mut self, place: &Place, stamp: u64) -> io::Result<()> {
        let is_earlier = |&(rank, earlier): &(u32, u64)| rank == place.rank && earlier < stamp;
        let earlier = Vec::from_iter(replays(place)?.into_iter().filter(is_earlier));
        for &replay in &earlier {
            let Self { looked, changed, added, read, mapped, patience_ms } =
                load(&path(place, replay))?;
            self.read.extend(read);
            self.mapped.extend(mapped);
            self.looked.extend(looked);
            self.changed.extend(changed);
            self.added.extend(added);
            self.patience_ms = self.patience_ms.max(patience_ms);
        }
        fs::create_dir_all(directory(place))?;
        store(&path(place, (place.rank, stamp)), self, false)?;
        earlier.into_iter().try_for_each(|(_, stamp)| Self::withdraw(place, stamp))
    }

    pub fn withdraw(place: &Place, stamp: u64) -> io::Result<()> {
        present(fs::remove_file(path(place, (place.rank, stamp)))).map(drop)
    }

    /// The replay is past every call that is known of, so others wait only at what it may use without one.
    pub fn narrow(place: &Place, stamp: u64) -> io::Result<()> {
        let path = path(place, (place.rank, stamp));
        match load(&path)? {
            Self { read, mapped, .. } if read.is_empty() && mapped.is_empty() => {
                Self::withdraw(place, stamp)
            }
            Self { read, mapped, patience_ms, .. } => store(
                &path,
                &Self {
                    looked: read.clone(),
                    changed: mapped.clone(),
                    read,
                    mapped,
                    patience_ms,
                    ..Self::default()
                },
                false,
            ),
        }
    }

    pub fn withdraw_all(place: &Place) -> io::Result<()> {
        present(fs::remove_dir_all(directory(place))).map(drop)
    }

    pub fn wait(place: &Place, key: Key, usage: Use) -> io::Result<Wait> {
        let mut wait = Wait::NoReplay;
        for replay @ (rank, _) in replays(place)? {
            let Self { looked, changed, added, patience_ms, .. } = load(&path(place, replay))?;
            let [looked, changed, added] = [looked, changed, added].map(|keys| keys.contains(&key));
            let is_in_the_way = match usage {
                Use::Look | Use::Read => changed || added,
                Use::Change | Use::Write | Use::Add => changed || looked,
            };
            if is_in_the_way && rank != place.rank {
                return Ok(Wait::For { rank, patience_ms });
            } else if looked || changed || added {
                wait = Wait::NotThisUse;
            }
        }
        Ok(wait)
    }
}
