//! Finding the file behind a descriptor that is written to. Writes come in runs, and to open entries of
//! `/proc` for each would cost more than all else, so those stay open while a run lasts.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use cmde_rollback::{FileId, Found};
use cmde_syscalls::{Caller, Descriptors, Inode, Opening, OpeningSource};

/// Of callers, and of files. At this many they are forgotten.
const MOST: usize = 16;

/// A regular file that has a name.
pub struct Open {
    pub file: Arc<File>,
    pub id: FileId,
    pub len: u64,
}

struct Known {
    inode: Inode,
    /// While this is open, the inode's number goes to no other file.
    file: Arc<File>,
    id: FileId,
    opening: OpeningSource,
}

#[derive(Default)]
pub struct Run {
    callers: HashMap<Caller, Descriptors>,
    files: HashMap<(Caller, i32), Known>,
    /// By device.
    are_remote: HashMap<u64, bool>,
}

impl Run {
    pub fn is_under_way(&self) -> bool {
        !self.callers.is_empty()
    }

    /// A file that is removed meanwhile keeps its room until then.
    pub fn end(&mut self) {
        self.callers.clear();
        self.files.clear();
    }

    pub fn file(&mut self, caller: Caller, descriptor: i32) -> io::Result<Option<Open>> {
        if self.callers.len().max(self.files.len()) == MOST {
            self.end();
        }
        // A thread may have the id of one that has ended.
        let status = match self.callers.get(&caller).map(|known| known.status(descriptor)) {
            Some(Ok(status)) => status,
            _ => {
                self.files.retain(|(other, _), _| *other != caller);
                let entry = self.callers.entry(caller).insert_entry(caller.descriptors()?);
                entry.get().status(descriptor)?
            }
        };
        let Some((inode, len)) = status else { return Ok(None) };
        if let Some(known) = self.files.get(&(caller, descriptor)).filter(|it| it.inode == inode) {
            return Ok(Some(Open { file: known.file.clone(), id: known.id, len }));
        }
        self.files.remove(&(caller, descriptor));
        let file = Arc::new(caller.file(descriptor)?);
        let Some(id) = Found::of(&file)?.id() else { return Ok(None) };
        // NFS gives another name to a file that is removed while it is open, and its directory then stays.
        if !*self.are_remote.entry(inode.device).or_insert_with(|| cmde_rollback::is_remote(&file))
        {
            let opening = caller.opening_source(descriptor)?;
            self.files
                .insert((caller, descriptor), Known { inode, file: file.clone(), id, opening });
        }
        Ok(Some(Open { file, id, len }))
    }

    /// For the descriptor that [`Self::file`] has just been asked about.
    pub fn opening(&self, caller: Caller, descriptor: i32) -> io::Result<Opening> {
        let known = self.files.get(&(caller, descriptor));
        known.map_or_else(|| caller.opening(descriptor), |known| known.opening.read())
    }
}
