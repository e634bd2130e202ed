//! libmp opens an MPI file by its name for each access, so it has to know whether that still leads to
//! the same file. Only the journal can tell a copy that an undo has made from another file.

use std::fs::File;
use std::path::Path;

use super::{Recorder, Verdict};
use crate::claims::Key;
use crate::plan::Aliases;
use crate::{FileId, Found, Halt, system};

/// A token has the version of the name in these bits, and the file's id in the others.
const VERSION: u64 = (1 << 20) - 1;

/// It is neither zero, nor negative as a call's result.
fn of(id: FileId) -> u64 {
    (id.0 >> 1 | 1 << 62) & !VERSION
}

impl Recorder {
    /// Gives a token for the file at `path`, unless the job has put it in place of the one that is `known`.
    pub fn identify(&mut self, file: &File, path: &Path, known: u64) -> Result<Verdict, Halt> {
        let Some(id) = Found::of(file)?.id().filter(|_| system::has_lasting_ids(file)) else {
            return Ok(Verdict::Proceed);
        };
        let version = self.uses.claims.get(Key::name(path))?.version() & VERSION;
        // The user may have moved all of a suspended job's files, which changes no version.
        let is_it = known == 0
            || known & !VERSION == of(id)
            || known & VERSION == version
            || Aliases::load(&self.log.place)?.originals(id).any(|it| known & !VERSION == of(it));
        Ok(if is_it { Verdict::Ticket(of(id) | version) } else { Verdict::Refused(libc::ESTALE) })
    }
}
