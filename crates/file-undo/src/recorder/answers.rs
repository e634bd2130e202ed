//! Answers that are logged, so that a replay gets them too: processor times and free space, and what
//! other ranks' work may change without harm, such as the names in a directory.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;
use std::sync::Arc;

use cmde_protocol::codec;
use serde::{Deserialize, Serialize};

use crate::claim::{Claim, Footprint};
use crate::claims::Key;
use crate::log::Log;
use crate::record::Record;

/// Of further kinds, such as the listings of still more directories, none is logged.
const KINDS: usize = 4096;
/// A longer listing is not logged.
const LISTED_NAMES: usize = 10_000;

/// An entry of a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: OsString,
    pub inode: u64,
    /// `d_type`.
    pub kind: u8,
}

#[derive(Default)]
pub struct Answers {
    pub counts: BTreeMap<Key, u64>,
    /// Those that earlier incarnations had, by kind and number.
    logged: BTreeMap<(Key, u64), Arc<[u8]>>,
    /// An answer that is the same as the last of its kind in a log is left empty there.
    last: HashMap<Key, Arc<[u8]>>,
    /// The directories for which the log stands in once others have changed them, with the rank's use
    /// of each. With none, it always does.
    pub recalled: BTreeMap<Key, Option<Footprint>>,
    /// The logged listing that is being read, for each of those.
    reading: HashMap<Key, Arc<[Listed]>>,
}

fn list(directory: &Path, hidden: &[OsString]) -> Option<Vec<Listed>> {
    let listed = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let kind = match entry.file_type().ok()? {
            kind if kind.is_file() => libc::DT_REG,
            kind if kind.is_dir() => libc::DT_DIR,
            _ => libc::DT_UNKNOWN,
        };
        Some(Listed { name: entry.file_name(), inode: entry.ino(), kind })
    };
    let own =
        [".", ".."].map(|name| Some(Listed { name: name.into(), inode: 1, kind: libc::DT_DIR }));
    let entries = fs::read_dir(directory).ok()?.take(LISTED_NAMES).map(listed);
    let mut entries: Vec<Listed> = own.into_iter().chain(entries).collect::<Option<_>>()?;
    let is_whole = entries.len() < LISTED_NAMES;
    entries.retain(|entry| !hidden.contains(&entry.name));
    is_whole.then_some(entries)
}

impl Answers {
    /// Takes an answer from the log of an earlier incarnation, in the order of that.
    pub fn load(&mut self, key: Key, number: u64, bytes: &[u8]) {
        let bytes =
            self.last.get(&key).filter(|_| bytes.is_empty()).cloned().unwrap_or(bytes.into());
        self.last.insert(key, bytes.clone());
        self.logged.insert((key, number), bytes);
    }

    /// A restore from the image that begins this log needs those that have not been given yet.
    pub fn begin_log(&mut self, log: &mut Log) -> io::Result<()> {
        self.last.clear();
        self.logged
            .retain(|(key, number), _| self.counts.get(key).is_none_or(|count| number >= count));
        let logged = self.logged.clone();
        let outcome = logged
            .into_iter()
            .try_for_each(|((key, number), bytes)| self.log(log, key, number, bytes));
        self.last.clear();
        outcome
    }

    fn log(&mut self, log: &mut Log, key: Key, number: u64, answer: Arc<[u8]>) -> io::Result<()> {
        let bytes = if self.last.get(&key) == Some(&answer) { Vec::new() } else { answer.to_vec() };
        log.add(Record::Answer { key, number, bytes })?;
        self.last.insert(key, answer);
        Ok(())
    }

    /// The next of this kind, if an earlier incarnation has had it.
    pub fn recall(&mut self, key: Key) -> Option<Arc<[u8]>> {
        let answer = self.logged.remove(&(key, self.counts.get(&key).copied().unwrap_or(0)))?;
        *self.counts.entry(key).or_default() += 1;
        Some(answer)
    }

    /// Returns whether it has been logged.
    pub fn add(&mut self, log: &mut Log, key: Key, answer: &[u8]) -> io::Result<bool> {
        let count = self.counts.get(&key).copied();
        if count.is_none() && self.counts.len() >= KINDS {
            return Ok(false);
        }
        self.log(log, key, count.unwrap_or(0), answer.into())?;
        *self.counts.entry(key).or_default() += 1;
        Ok(true)
    }

    /// The rank begins to read a directory. Returns whether a replay can have that from the log.
    pub fn begin_listing(
        &mut self,
        log: &mut Log,
        directory: &Path,
        claim: &Claim,
        hidden: &[OsString],
    ) -> io::Result<bool> {
        let key = Key::listing(directory);
        self.reading.remove(&key);
        if !hidden.is_empty() {
            self.reading.extend(list(directory, hidden).map(|entries| (key, entries.into())));
        }
        let Some(logged) = self.recall(key) else {
            let listing = list(directory, hidden).map(|entries| codec::encode(&entries));
            return listing.map_or(Ok(false), |listing| self.add(log, key, &listing));
        };
        let is_outdated = |footprint: Footprint| claim.is_outdated(log.place.rank, &footprint);
        if self.recalled.get(&key).is_some_and(|footprint| footprint.is_none_or(is_outdated)) {
            let entries: Vec<Listed> = codec::decode(&logged).map_err(io::Error::other)?;
            self.reading.insert(key, entries.into());
        }
        Ok(true)
    }

    pub fn listing(&self, directory: &Path) -> Option<Arc<[Listed]>> {
        self.reading.get(&Key::listing(directory)).cloned()
    }

    /// The replay has caught up, so a listing that it has not asked for would be out of date.
    pub fn stop_recalling_listings(&mut self) {
        self.recalled.clear();
    }
}
