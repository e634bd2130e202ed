//! libmp opens an MPI file by its name for each access, so it has to know whether that still leads to
//! the same file. Only the journal can tell a copy that an undo has made from another file.

use std::fs::File;
use std::path::Path;

use super::{Recorder, Verdict};
use crate::claims::Key;
use crate::plan::Aliases;
use crate::{FileId, Found, Halt, Storage};

/// The bits of a token that have the version of the file's name.
const VERSION: u64 = FileId::SPARE_BITS;

impl Recorder {
    /// Gives a token for the file at `path`, unless the job has put it in place of the one that is `known`.
    pub fn identify(&mut self, file: &File, path: &Path, known: u64) -> Result<Verdict, Halt> {
        let Some(id) = Found::of(file)?.id() else { return Ok(Verdict::Proceed) };
        let version = self.uses.claims.get(Key::name(path))?.version() & VERSION;
        let is_known = |id: FileId| known & !VERSION == id.token();
        // The user may have moved all of a suspended job's files, which changes no version.
        if known == 0
            || is_known(id)
            || known & VERSION == version
            || Aliases::load(&self.log.place)?.originals(id).any(is_known)
        {
            Ok(Verdict::Ticket(id.token() | version))
        } else if Storage::of(file).has_lasting_ids() {
            Ok(Verdict::Refused(libc::ESTALE))
        } else {
            Err(Halt::Unsure(format!(
                "the name {} has changed while MPI-IO has it open, and its file system does not tell whether the file is the same: close a file before you replace it",
                path.display()
            )))
        }
    }
}
