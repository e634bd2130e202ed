//! What a rank has learnt of an open file, and how long each fact stays true.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::pass::Pass;
use crate::sys::system;

/// When an operation is made.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub attempt: u64,
    pub incarnation: u64,
    /// How often this incarnation has been paused for an image.
    pub pauses: u32,
}

/// Tells a file from a later one of its name: its inode, and when it was made.
type Identity = [u64; 2];

fn identity(file: &Metadata) -> Identity {
    let born = file.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok());
    [file.ino(), born.map_or(0, |born| born.as_nanos() as u64)]
}

/// What is logged when a file is opened: its identity, its size, whether it is local, and its token.
pub type Description = [u64; 5];

#[derive(Default)]
pub struct Knowledge {
    is_written: bool,
    as_of: Stamp,
    /// Only a local file has one, since each host has its own idea of when a remote file was made.
    identity: Option<Identity>,
    /// The journal's name for the file, which is used while there is no identity. Zero if it has none.
    token: u64,
    /// Kept because the question goes to the executor.
    is_local: Option<bool>,
    pass: Pass,
}

impl Knowledge {
    pub fn new(is_written: bool) -> Self {
        Self { is_written, ..Self::default() }
    }

    /// Forgets whatever may have changed since the last operation.
    pub fn advance(&mut self, now: Stamp) {
        let before = std::mem::replace(&mut self.as_of, now);
        let is_restored = now.incarnation != before.incarnation;
        // A new attempt may bring a copy of any file.
        if now.attempt != before.attempt {
            self.identity = None;
        }
        // A restore may bring a copy of an input.
        if is_restored && !self.is_written {
            (self.identity, self.token) = (None, 0);
        }
        // A restore may be on another host.
        if is_restored {
            self.is_local = None;
        }
        // Announcements hold only until the next image.
        if is_restored || now.pauses != before.pauses {
            self.pass = Pass::default();
        }
    }

    pub fn is_local(&mut self, file: &File) -> bool {
        *self.is_local.get_or_insert_with(|| system::is_on_this_machine(file))
    }

    /// Whether `file` is the one that was opened. If so, its identity is learnt anew.
    pub fn recognises(&mut self, file: &File, facts: &Metadata) -> bool {
        let is_same = match self.identity {
            Some(known) => known == identity(facts),
            None => system::identify(file, self.token).map(|token| self.token = token).is_some(),
        };
        if is_same {
            self.identity = self.is_local(file).then(|| identity(facts));
        }
        is_same
    }

    pub fn describe(&mut self, file: &File, facts: &Metadata) -> Description {
        let [inode, born] = identity(facts);
        [inode, born, facts.len(), self.is_local(file).into(), self.token]
    }

    /// Takes over what an earlier incarnation had learnt.
    pub fn recall(&mut self, [inode, born, _, is_local, token]: Description) {
        (self.identity, self.token) = ((is_local != 0).then_some([inode, born]), token);
    }

    /// Opens the file without the executor, if the pass allows that. Also returns the file's length.
    pub fn open_unwatched(&mut self, path: &Path, writes: bool) -> Option<(File, u64)> {
        let is_admitted = self.is_local == Some(true) && self.pass.admits();
        let file = is_admitted.then(|| system::open_unwatched(path, writes))??;
        let facts = file.metadata().ok().filter(|facts| Some(identity(facts)) == self.identity)?;
        (writes || self.pass.may_read(&file)).then_some((file, facts.len()))
    }

    /// Writes to a local file of `len` bytes, without the executor if the pass allows that.
    pub fn write(&mut self, file: &File, len: u64, bytes: &[u8], start: u64) -> io::Result<()> {
        self.pass.write(file, len, bytes, start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the identity, the token and the place of a file are still known at `now`.
    fn kept(is_written: bool, now: Stamp) -> [bool; 3] {
        let mut known = Knowledge { is_local: Some(true), ..Knowledge::new(is_written) };
        known.recall([1, 2, 0, 1, 3]);
        known.advance(now);
        [known.identity.is_some(), known.token != 0, known.is_local.is_some()]
    }

    #[test]
    fn each_fact_is_forgotten_only_when_it_may_have_changed() {
        let start = Stamp::default();
        assert_eq!(kept(false, Stamp { pauses: 1, ..start }), [true, true, true]);
        assert_eq!(kept(false, Stamp { incarnation: 1, ..start }), [false, false, false]);
        assert_eq!(kept(true, Stamp { incarnation: 1, ..start }), [true, true, false]);
        assert_eq!(kept(true, Stamp { incarnation: 1, attempt: 1, ..start }), [false, true, false]);
    }
}
