//! What an undo had to leave in place, hidden from the replay until that has made it again.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rangemap::RangeSet;

use crate::claims::{Claims, Key};
use crate::identity::place_of;
use crate::record::{Append, Digest, Left, Pending};
use crate::{FileId, Found, Halt, system};

struct LeftFile {
    path: PathBuf,
    appends: VecDeque<Pending>,
    blanks: RangeSet<u64>,
}

#[derive(Default)]
pub struct Leftovers {
    /// As in [`Left`].
    pub absent: BTreeMap<OsString, u64>,
    files: BTreeMap<FileId, LeftFile>,
}

fn unsure(path: &Path) -> Halt {
    Halt::Unsure(format!(
        "after a fault it did not write to {} what it had written before, and other programs' bytes follow that",
        path.display()
    ))
}

impl Leftovers {
    pub fn new(left: Left, rank: u32) -> Self {
        let own = left.files.into_iter().filter(|((owner, _), _)| *owner == rank);
        let files = own.map(|((_, id), file)| {
            let (appends, blanks) = (file.appends.into(), file.blanks.into_iter().collect());
            (id, LeftFile { path: file.path.into(), appends, blanks })
        });
        Self { absent: left.names, files: files.collect() }
    }

    pub fn has_appends(&self) -> bool {
        self.files.values().any(|file| !file.appends.is_empty())
    }

    /// Until this rank or another has made the name again.
    pub fn is_absent(&mut self, claims: &Claims, path: &Path) -> Result<bool, Halt> {
        let Some(&version) = self.absent.get(path.as_os_str()) else { return Ok(false) };
        let is_absent = claims.get(Key::name(path))?.version() == version;
        if !is_absent {
            self.absent.remove(path.as_os_str());
        }
        Ok(is_absent)
    }

    /// The names in this directory that are to be taken for absent.
    pub fn absent_in(&mut self, claims: &Claims, directory: &Path) -> Result<Vec<OsString>, Halt> {
        let paths = self.absent.keys().map(PathBuf::from);
        let mut names = Vec::new();
        for path in Vec::from_iter(paths.filter(|path| path.parent() == Some(directory))) {
            if self.is_absent(claims, &path)? {
                names.extend(path.file_name().map(OsString::from));
            }
        }
        Ok(names)
    }

    /// The length that the rank saw before its next append, if that is in the file already.
    pub fn length(&self, id: FileId) -> Option<u64> {
        Some(self.files.get(&id)?.appends.front()?.seen)
    }

    /// The parts of the file that are this append, if it is the next to be made again.
    pub fn matching(
        &self,
        id: FileId,
        file: &File,
        digest: &Digest,
    ) -> io::Result<Option<Vec<Append>>> {
        let Some(left) = self.files.get(&id).filter(|left| !left.appends.is_empty()) else {
            return Ok(None);
        };
        let (file, mut parts) = (File::open(place_of(file))?, Vec::new());
        let (mut wanted, mut hasher) = (digest.len, crc32fast::Hasher::new());
        for Pending { range, seen } in &left.appends {
            let len = wanted.min(range.end - range.start);
            if len == 0 {
                break;
            }
            let part = Append::at(&file, range.start..range.start + len, *seen)?;
            hasher.combine(&crc32fast::Hasher::new_with_initial_len(part.checksum, len));
            parts.push(part);
            wanted -= len;
        }
        Ok((wanted == 0 && hasher.finalize() == digest.hasher.clone().finalize()).then_some(parts))
    }

    /// The replay has made these again.
    pub fn pass_over(&mut self, claims: &Claims, id: FileId, parts: &[Append]) -> Result<(), Halt> {
        let Some(LeftFile { appends, .. }) = self.files.get_mut(&id) else { return Ok(()) };
        for part in parts {
            let Some(Pending { range, .. }) = appends.pop_front() else { break };
            let rest = part.range().end..range.end;
            if !rest.is_empty() {
                appends.push_front(Pending { seen: rest.start, range: rest });
            }
        }
        if appends.is_empty() { leave(claims, id) } else { Ok(()) }
    }

    pub fn note_write(&mut self, id: FileId, bytes: Range<u64>) {
        if let Some(file) = self.files.get_mut(&id).filter(|_| !bytes.is_empty()) {
            file.blanks.remove(bytes);
        }
    }

    /// The replay will not make the file's other appends again. They are cut off, if nobody else's follow.
    pub fn give_up_appends(&mut self, claims: &Claims, id: FileId) -> Result<(), Halt> {
        let Some(LeftFile { path, appends, .. }) = self.files.get_mut(&id) else { return Ok(()) };
        let Some(start) = appends.front().map(|first| first.range.start) else { return Ok(()) };
        let file = File::options().write(true).open(&*path).map_err(|_| unsure(path))?;
        let _alone = system::Lease::take(&file, true);
        let own: u64 = appends.iter().map(|pending| pending.range.end - pending.range.start).sum();
        let found = Found::of(&file)?;
        if found.id() != Some(id) || found.len != start + own {
            return Err(unsure(path));
        }
        file.set_len(start)?;
        appends.clear();
        leave(claims, id)
    }

    /// The rank has ended.
    pub fn finish(&mut self, claims: &Claims) -> Result<(), Halt> {
        Vec::from_iter(self.files.keys().copied())
            .into_iter()
            .try_for_each(|id| self.give_up_appends(claims, id))?;
        let unwritten = self.files.values().find(|file| !file.blanks.is_empty());
        unwritten.map_or(Ok(()), |file| Err(unsure(&file.path)))
    }

    /// Each file with the appends and the blanks that are left in it.
    pub fn files(
        &self,
    ) -> impl Iterator<Item = (FileId, &Path, &VecDeque<Pending>, &RangeSet<u64>)> {
        self.files.iter().map(|(id, file)| (*id, &*file.path, &file.appends, &file.blanks))
    }
}

fn leave(claims: &Claims, id: FileId) -> Result<(), Halt> {
    claims.update(Key::contents(id), |claim| {
        claim.appenders = claim.appenders.saturating_sub(1);
        Ok(())
    })
}
