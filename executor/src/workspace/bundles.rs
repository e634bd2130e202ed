//! The executor's cache of bundles. Each is unpacked once, under the hash of its archive, and ranks only read it.
//!
//! Beside each lies a file with its size. Its lock is shared by the ranks that use the bundle, and its time is of the last use.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cmde_protocol::control::Start;
use cmde_protocol::job::Bundle;
use cmde_protocol::staging;
use cmde_staging::{Error, at};

use super::{Courier, remove_all};
use crate::Config;

const DIRECTORY: &str = "bundles";
const NOTE: &str = "size";

/// Each of the job's, with its archive and its place in the cache.
pub fn bundles<'a>(
    start: &'a Start,
    config: &'a Config,
) -> impl Iterator<Item = (&'a Bundle, &'a staging::File, PathBuf)> {
    start.spec.bundles.iter().filter_map(|bundle| {
        let archive =
            start.spec.inputs.iter().flatten().find(|file| file.path == bundle.archive())?;
        let name = blake3::hash(archive.chunks.as_flattened()).to_hex();
        Some((bundle, archive, config.state_directory.join(DIRECTORY).join(&name[..32])))
    })
}

/// Removes those that no rank uses, oldest first, until the rest take no more than `bytes`.
fn make_room(cache: &Path, bytes: u64) -> io::Result<()> {
    let described = |entry: fs::DirEntry| {
        let path = Some(entry.path())
            .filter(|path| path.extension().is_some_and(|ending| ending == NOTE))?;
        Some((
            entry.metadata().ok()?.modified().ok()?,
            fs::read_to_string(&path).ok()?.parse::<u64>().ok()?,
            path,
        ))
    };
    let mut all = Vec::from_iter(cache.read_dir()?.flatten().filter_map(described));
    all.sort();
    let mut used: u64 = all.iter().map(|(_, size, _)| size).sum();
    for (_, size, path) in all {
        let note = File::options().write(true).open(&path)?;
        if used > bytes && note.try_lock().is_ok() {
            note.set_len(0)?;
            remove_all(&path.with_extension(""));
            used -= size;
        }
    }
    match used > bytes {
        true => Err(io::Error::other(
            "the bundles that are in use leave it no room: submit it again later",
        )),
        false => Ok(()),
    }
}

impl Courier {
    /// The bundles stay for as long as the result lives.
    pub fn bring_bundles(
        &self,
        start: &Start,
        config: &Config,
        mut is_wanted: impl FnMut(&Error) -> bool,
    ) -> Result<Vec<File>, Error> {
        let limit_bytes = config.most_bytes[1]
            .map_or(2 * cmde_protocol::limits::STAGED_BYTES, |disk| {
                disk / super::CACHE_PART_OF_DISK
            });
        let mut bring = |archive: &staging::File, directory: &Path| {
            let (cache, failed) = (config.state_directory.join(DIRECTORY), at(directory));
            fs::create_dir_all(&cache).map_err(&failed)?;
            let mut note = File::options()
                .append(true)
                .create(true)
                .open(directory.with_extension(NOTE))
                .map_err(&failed)?;
            // One rank at a time looks, so that nobody removes a bundle between its unpacking and its use.
            let turn =
                File::open(&cache).and_then(|turn| turn.lock().map(|()| turn)).map_err(&failed)?;
            note.lock_shared().map_err(&failed)?;
            if note.metadata().map_err(&failed)?.len() == 0 {
                let bytes = archive.bytes;
                let room = limit_bytes.checked_sub(bytes).ok_or(Error::Refused(format!(
                    "it takes {} MiB, and this executor's owner allows {}: make it smaller, or choose other executors with --partition", bytes >> 20, limit_bytes >> 20)))?;
                make_room(&cache, room).map_err(&failed)?;
                remove_all(directory);
                let packed = cache.join("archive");
                self.persist(None, &mut is_wanted, async |staging| {
                    staging.cache = None;
                    staging.fetch(archive, &packed).await
                })?;
                let file = File::open(&packed)
                    .and_then(|file| fs::remove_file(&packed).map(|()| file))
                    .map_err(&failed)?;
                if file.metadata().map_err(&failed)?.len() != bytes {
                    return Err(Error::Refused(
                        "its size is not as the job says: submit it again".into(),
                    ));
                }
                cmde_staging::bundle::unpack(file, directory)
                    .inspect_err(|_| remove_all(directory))
                    .map_err(&failed)?;
                // After a crash of this host, the note must not vouch for files that were never written.
                config
                    .is_durable
                    .then(|| rustix::fs::syncfs(&turn))
                    .transpose()
                    .map_err(|errno| failed(errno.into()))?;
                write!(note, "{bytes}").map_err(&failed)?;
            }
            note.set_modified(SystemTime::now()).map(|()| note).map_err(&failed)
        };
        bundles(start, config).map(|(_, archive, directory)| bring(archive, &directory)).collect()
    }
}
