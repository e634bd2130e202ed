//! Undoes the logs of version 1, which a job has if it was begun by the first release. They know files
//! by their paths, and are named `NUMBER-STAMP` or `NUMBER-STAMP-SAVEPOINT`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cmde_protocol::{SavepointId, codec};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_128;

use crate::place::{Place, listed, open_or_create, present};
use crate::{Halt, system};

const MAGIC: [u8; 8] = *b"CMDEUND\x01";
const HEADER_BYTES: u64 = 16;
const ENTRY_BYTES: u64 = 16 * 1024;
/// Flags of a claim: another job writes the file, or MPI-IO does.
const FLAGS_OFFSET: usize = 28;
const FOREIGN: u8 = 4;
const EXEMPT: u8 = 8;

#[derive(Deserialize)]
struct Entry {
    path: OsString,
    sequence: u64,
    fact: Fact,
}

#[derive(Deserialize)]
enum Fact {
    Was {
        state: State,
        _directory: Option<u64>,
    },
    /// These bytes follow the entry.
    Held(Range<u64>),
    Destroyed,
    Seen {
        _glance: Option<(u64, i64, i64)>,
    },
}

#[derive(Deserialize)]
enum State {
    Absent,
    Directory { mode: u32 },
    Link(OsString),
    File { len: u64, mode: u32, _inode: u64, _sample: u64 },
    Other,
}

/// The held bytes are each in a log, at an offset.
#[derive(Default)]
struct Undo {
    was: Option<State>,
    held: Vec<(Range<u64>, PathBuf, u64)>,
}

/// Takes all ranks back to a savepoint, or else the start.
pub fn undo(place: &Place, savepoint: Option<SavepointId>) -> Result<(), Halt> {
    let mut logs = Vec::new();
    for rank in place.all_ranks()? {
        let parse = |name: &str| {
            name.split('-')
                .map(|part| part.parse().ok())
                .collect::<Option<Vec<u64>>>()
                .map(|point| (point, name.to_owned()))
        };
        let points = listed(&rank.directory(), parse)?.into_iter();
        let since =
            points.skip_while(|(point, _)| savepoint.is_some_and(|id| point.get(2) != Some(&id.0)));
        logs.extend(since.map(|(_, name)| rank.directory().join(name)));
    }
    let failed =
        |error| Halt::Unsure(format!("its journal of version 1 cannot be undone: {error}"));
    apply(place, &logs).map_err(failed)?;
    Ok(logs.iter().rev().try_for_each(fs::remove_file)?)
}

fn entries(log: &Path) -> io::Result<Vec<(Entry, u64)>> {
    let (file, damaged) = (File::open(log)?, || {
        io::Error::other(format!("{} is damaged or incomplete", log.display()))
    });
    let (header, metadata) = (system::read(&file, 0..HEADER_BYTES)?, file.metadata()?);
    let end = u64::from_le_bytes(bytemuck::pod_read_unaligned(&header[8..]));
    if header[..8] != MAGIC || end > metadata.len() || metadata.mode() & 0o111 == 0o100 {
        return Err(damaged());
    }
    let (mut entries, mut offset) = (Vec::new(), HEADER_BYTES);
    while offset < end {
        let len = u32::from_le_bytes(bytemuck::pod_read_unaligned(&system::read(
            &file,
            offset..offset + 4,
        )?));
        let start = offset + 4 + ENTRY_BYTES.min(len.into());
        let entry: Entry =
            codec::decode(&system::read(&file, offset + 4..start)?).map_err(|_| damaged())?;
        let held = if let Fact::Held(range) = &entry.fact {
            range.end.saturating_sub(range.start)
        } else {
            0
        };
        offset = start.checked_add(held).filter(|&next| next <= end).ok_or_else(damaged)?;
        entries.push((entry, start));
    }
    Ok(entries)
}

fn apply(place: &Place, logs: &[PathBuf]) -> io::Result<()> {
    let mut all = Vec::new();
    for log in logs {
        all.extend(entries(log)?.into_iter().map(|(entry, offset)| (entry, log, offset)));
    }
    all.sort_by_key(|(entry, ..)| entry.sequence);
    let mut paths = BTreeMap::<PathBuf, Undo>::new();
    for (Entry { path, fact, .. }, log, offset) in all {
        let claim = format!("claims/{:032x}", xxh3_128(path.as_encoded_bytes()));
        let flags = present(fs::read(place.job.with_file_name(claim)))?
            .and_then(|claim| claim.get(FLAGS_OFFSET).copied());
        let (flags, undo) = (flags.unwrap_or(0), paths.entry(path.clone().into()).or_default());
        match fact {
            _ if flags & EXEMPT != 0 => {}
            Fact::Was { state: State::File { len, .. }, .. }
                if flags & FOREIGN != 0 && fs::metadata(&path)?.len() != len =>
            {
                return Err(io::Error::other(format!("another job writes {} too", path.display())));
            }
            _ if flags & FOREIGN != 0 => {}
            Fact::Was { state, .. } => _ = undo.was.get_or_insert(state),
            Fact::Held(range) => undo.held.push((range, log.clone(), offset)),
            Fact::Destroyed | Fact::Seen { .. } => {}
        }
    }
    for (path, undo) in paths.iter().rev() {
        let Ok(now) = fs::symlink_metadata(path) else { continue };
        match undo.was {
            None | Some(State::Other) => {}
            Some(State::Directory { .. }) if now.is_dir() => {}
            Some(State::File { .. }) if now.is_file() => {}
            // One with others' files in it stays.
            _ if now.is_dir() => _ = fs::remove_dir(path),
            _ => fs::remove_file(path)?,
        }
    }
    for (path, Undo { was, held }) in &paths {
        match *was {
            Some(State::Directory { mode }) if !path.exists() => fs::create_dir_all(path)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))?,
            Some(State::Link(ref target)) => symlink(target, path)?,
            Some(State::File { len, mode, .. }) => {
                let (is_absent, file) = (!path.exists(), open_or_create(path)?);
                for (range, log, offset) in held.iter().rev() {
                    for block in system::blocks(range.clone()) {
                        let start = offset + (block.start - range.start);
                        let bytes = system::read(
                            &File::open(log)?,
                            start..start + (block.end - block.start),
                        )?;
                        file.write_all_at(&bytes, block.start)?;
                    }
                }
                file.set_len(len)?;
                is_absent
                    .then(|| file.set_permissions(Permissions::from_mode(mode)))
                    .transpose()?;
            }
            _ => {}
        }
    }
    Ok(())
}
