//! The room that the state takes on its disk. Blocks beyond the ends of the database and its log are allocated
//! ahead, so that jobs can be ended when another program has filled the disk. What is freed is given back.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cmde_protocol::limits::MIB;
use rusqlite::Connection;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;

/// For the database, and half as much for its log; on a small disk, a sixteenth of that.
const RESERVED_BYTES: u64 = 16 * MIB as u64;
/// Free pages are given back when there are more than so many, and this many in one transaction.
const SPARE_PAGES: u64 = 4096;
/// SQLite's `auto_vacuum`.
pub const INCREMENTAL: i32 = 2;

pub struct Room {
    /// It must outlive the connection, since to close it drops this process's locks on the file.
    database: File,
    log: PathBuf,
    /// The database's length when room was last asked for.
    reserved_from: Option<u64>,
    pub is_short: bool,
}

impl Room {
    pub fn of(path: &Path) -> Result<Self> {
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        let database = File::options().write(true).open(path)?;
        Ok(Self { database, log: log.into(), reserved_from: None, is_short: false })
    }

    /// Room that was refused is asked for again only if it `retries`.
    pub fn reserve(&mut self, retries: bool) {
        let Ok(len) = self.database.metadata().map(|file| file.len()) else { return };
        if self.reserved_from.replace(len) == Some(len) && !(self.is_short && retries) {
            return;
        }
        let disk_bytes = fstatvfs(&self.database).map_or(0, |disk| disk.f_blocks * disk.f_frsize);
        let bytes = RESERVED_BYTES.min(disk_bytes / 16);
        let ahead =
            |file: &File, from, bytes| fallocate(file, FallocateFlags::KEEP_SIZE, from, bytes);
        let log = File::options().write(true).open(&self.log);
        let reserved = log.map_or(Ok(()), |log| ahead(&log, 0, bytes / 2));
        // Some file systems cannot do this at all.
        self.is_short = matches!(
            reserved.and_then(|()| ahead(&self.database, len, bytes)),
            Err(Errno::NOSPC | Errno::DQUOT)
        );
    }

    /// Shortens the database by its free pages. Unless it `is_thorough`, only by many, and a step at a time.
    pub fn give_back(&mut self, connection: &Connection, is_thorough: bool) -> Result<()> {
        let number = |name| connection.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
        let mut free = number("freelist_count")?;
        if free
            <= if is_thorough {
                SPARE_PAGES / 16
            } else {
                SPARE_PAGES.max(number("page_count")? / 4)
            }
        {
            return Ok(());
        } else if number("auto_vacuum")? != INCREMENTAL as u64 {
            // A state of release 0.1.0 has to be rebuilt once.
            if !is_thorough {
                return Ok(());
            }
            connection.pragma_update(None, "auto_vacuum", INCREMENTAL)?;
            connection.execute_batch("VACUUM")?;
            free = 0;
        }
        for _ in 0..if is_thorough { free.div_ceil(SPARE_PAGES) } else { 1 } {
            connection.pragma(None, "incremental_vacuum", SPARE_PAGES, |_| Ok(()))?;
        }
        self.reserved_from = None;
        let mode = if is_thorough { "TRUNCATE" } else { "PASSIVE" };
        Ok(connection.pragma(None, "wal_checkpoint", mode, |_| Ok(()))?)
    }
}
