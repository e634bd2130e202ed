//! The file in which libmp counts the changes that it begins through MPI-IO. No undo takes those back
//! for a rank that goes back alone, so its replay is held to them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use cmde_protocol::determinant::FileChanges;

use crate::place::{Place, attempt_of, present};
use crate::system;

/// Returns the incarnation's own file, and what its forerunners in this attempt had begun. They must
/// have been fenced.
pub fn changes_begun(place: &Place, stamp: u64) -> io::Result<(File, Vec<FileChanges>)> {
    let mut begun = Vec::new();
    for earlier in place.numbers("begun")?.into_iter().filter(|&other| other < stamp) {
        let path = place.numbered("begun", earlier);
        let bytes = present(fs::read(&path))?.unwrap_or_default();
        let changes: FileChanges = bytemuck::try_pod_read_unaligned(&bytes).unwrap_or_default();
        match changes.count > 0 && attempt_of(earlier) == attempt_of(stamp) {
            true => begun.push(changes),
            false => _ = fs::remove_file(path),
        }
    }
    // What is written to a server outlives this host's cache, and so must the count.
    let flags = if system::is_remote(File::open(place.directory())?) { libc::O_DSYNC } else { 0 };
    let mut options = File::options();
    options.write(true).create(true).truncate(false).custom_flags(flags);
    let own = options.open(place.numbered("begun", stamp))?;
    // The room is taken now, when a full disk can be waited out.
    own.write_all_at(bytemuck::bytes_of(&FileChanges::default()), 0)?;
    Ok((own, begun))
}
