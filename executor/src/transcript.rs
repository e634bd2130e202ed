//! Opening the files of `-o` and `-e` for a page of a job's output.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use cmde_output::{AppendFile, DiskFile, pages};
use cmde_protocol::output::{Bookmark, Page, PageError};
use rustix::time::{ClockId, clock_gettime};

/// The clock of pages' leases. It runs on while the machine is suspended.
pub fn now_ms() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}

pub fn write(page: &Page) -> Result<Bookmark, PageError> {
    let paths = &page.paths[..if page.paths[0] == page.paths[1] { 1 } else { 2 }];
    let open = |path: &OsString| {
        open(path.as_ref())
            .map_err(|error| PageError::Failed(format!("{}: {error}", path.display())))
    };
    let mut files = paths.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    pages::apply(page, &mut files, now_ms())
}

fn open(path: &Path) -> io::Result<Option<Box<dyn AppendFile>>> {
    if path == "/dev/null" {
        return Ok(None);
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Opened for reading too, a named pipe does not block.
    let writer = File::options().read(true).append(true).create(true).open(path)?;
    if !writer.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    Ok(Some(Box::new(DiskFile::new(writer)?)))
}
