//! The file in which libmp lists the bytes that it is about to write unwatched. The recorder moves them
//! to its log at the next announcement or image. If it is killed first, an undo reads them here.

use std::fs::{self, File};
use std::io;
use std::ops::Range;

use crate::place::{Place, present};
use crate::{FileId, system};

/// A file's ticket, the start and the end of the bytes, and a zero. So none lies across two pages,
/// where a kill or a full disk could cut it short.
type Entry = [u64; 4];

/// Stands for a file in the list. It is never negative as a call's result, nor zero.
pub fn ticket(id: FileId) -> u64 {
    id.0 >> 1 | 1
}

/// For appending.
pub fn create(place: &Place, stamp: u64) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(place.numbered("unwatched", stamp))
}

/// Those that are of the `announced` files.
fn parse(bytes: &[u8], announced: &[FileId]) -> Vec<(FileId, Range<u64>)> {
    let entries = bytes.chunks_exact(size_of::<Entry>()).map(bytemuck::pod_read_unaligned::<Entry>);
    let resolve = |[listed, start, end, _]: Entry| {
        Some((*announced.iter().find(|&&id| ticket(id) == listed)?, start..end))
    };
    entries.filter_map(resolve).filter(|(_, bytes)| !bytes.is_empty()).collect()
}

pub fn read(list: &File, announced: &[FileId]) -> io::Result<Vec<(FileId, Range<u64>)>> {
    Ok(parse(&system::read(list, 0..list.metadata()?.len())?, announced))
}

pub fn left_by(
    place: &Place,
    stamp: u64,
    announced: &[FileId],
) -> io::Result<Vec<(FileId, Range<u64>)>> {
    let bytes = present(fs::read(place.numbered("unwatched", stamp)))?;
    Ok(parse(&bytes.unwrap_or_default(), announced))
}
