//! The dispatcher's state in SQLite. Records are JSON, so that a later release can migrate them.

use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use cmde_protocol::JobId;
use cmde_protocol::limits::MIB;
use cmde_protocol::terminal::Stream;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use crate::machine::{Change, Stored};
use crate::records::JobRecord;

/// `CMDS`, in the file's header.
const APPLICATION_ID: i32 = 0x434d_4453;
const VERSION: i32 = 1;

const SCHEMA: &str = "
    CREATE TABLE cluster (only INTEGER PRIMARY KEY CHECK (only = 1), record TEXT NOT NULL);
    CREATE TABLE specs (job INTEGER PRIMARY KEY, spec TEXT NOT NULL);
    CREATE TABLE jobs (job INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE savepoints (savepoint INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE output (job INTEGER, end INTEGER, stream INTEGER NOT NULL, text BLOB NOT NULL, PRIMARY KEY (job, end));
    CREATE TABLE input (job INTEGER, piece INTEGER, run BLOB NOT NULL, PRIMARY KEY (job, piece));
";

/// The most output in one answer to a client.
const UPDATE_BYTES: u64 = MIB as u64;

pub struct Database(Connection);

impl Database {
    /// Without `sync`, the state outlives this process but not a loss of power.
    pub fn open(path: &Path, sync: bool) -> Result<Self> {
        // It holds jobs' environments. SQLite gives its other files the mode of this one.
        std::fs::OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
        let mut connection = Connection::open(path)?;
        connection.pragma_update(None, "synchronous", if sync { "FULL" } else { "OFF" })?;
        let header = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        match (header("application_id")?, header("user_version")?) {
            (0, 0) => {
                connection.pragma_update(None, "journal_mode", "WAL")?;
                let transaction = connection.transaction()?;
                transaction.execute_batch(SCHEMA)?;
                transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
                transaction.pragma_update(None, "user_version", VERSION)?;
                transaction.commit()?;
            }
            (id, version) => {
                ensure!(
                    id == APPLICATION_ID,
                    "it is not a cmde dispatcher's: choose another directory"
                );
                ensure!(
                    version == VERSION,
                    "it has version {version}, and this cmde reads {VERSION}: use the release that wrote it"
                );
            }
        }
        Ok(Self(connection))
    }

    pub fn load(&self) -> Result<Stored> {
        let cluster: Option<String> =
            self.0.query_row("SELECT record FROM cluster", [], |row| row.get(0)).optional()?;
        let cluster =
            cluster.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default();
        let mut jobs = Vec::new();
        let mut statement = self.0.prepare("SELECT record FROM jobs ORDER BY job")?;
        for text in statement.query_map([], |row| row.get::<_, String>(0))? {
            let record: JobRecord = serde_json::from_str(&text?)?;
            let spec = record.exit_code.is_none().then(|| {
                let text: String = self.0.query_row(
                    "SELECT spec FROM specs WHERE job = ?",
                    [record.id.0],
                    |row| row.get(0),
                )?;
                serde_json::from_str(&text).with_context(|| format!("reading job {}", record.id))
            });
            jobs.push((record.clone(), spec.transpose()?));
        }
        let mut statement = self.0.prepare("SELECT record FROM savepoints ORDER BY savepoint")?;
        let texts = statement.query_map([], |row| row.get::<_, String>(0))?;
        let savepoints =
            texts.map(|text| Ok(serde_json::from_str(&text?)?)).collect::<Result<_>>()?;
        Ok(Stored { cluster, jobs, savepoints })
    }

    pub fn apply(&mut self, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        let run =
            |sql, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
        for change in changes {
            match change {
                Change::Cluster(cluster) => run(
                    "REPLACE INTO cluster VALUES (1, ?)",
                    params![serde_json::to_string(&cluster)?],
                ),
                Change::Submit(job, spec) => run(
                    "INSERT INTO specs VALUES (?, ?)",
                    params![job.0, serde_json::to_string(&spec)?],
                ),
                Change::Job(record) => run(
                    "REPLACE INTO jobs VALUES (?, ?)",
                    params![record.id.0, serde_json::to_string(&record)?],
                ),
                Change::Output { job, offset, stream, text } => run(
                    "INSERT INTO output VALUES (?, ?, ?, ?)",
                    params![job.0, offset + text.len() as u64, *stream as u8, &text[..]],
                ),
                Change::DropOutput { job, offsets } => run(
                    "DELETE FROM output WHERE job = ? AND end > ? AND end <= ?",
                    params![job.0, offsets.start, offsets.end],
                ),
                Change::Savepoint(savepoint) => run(
                    "INSERT INTO savepoints VALUES (?, ?)",
                    params![savepoint.id.0, serde_json::to_string(&savepoint)?],
                ),
                Change::DropSavepoint(id) => {
                    run("DELETE FROM savepoints WHERE savepoint = ?", params![id.0])
                }
                Change::Input { job, piece, run: bytes } => {
                    run("INSERT INTO input VALUES (?, ?, ?)", params![job.0, piece, &bytes[..]])
                }
                Change::DropInput(job) => run("DELETE FROM input WHERE job = ?", params![job.0]),
            }?;
        }
        Ok(transaction.commit()?)
    }

    /// The first of the output at `offsets`, and the offset after it.
    pub fn output(&self, job: JobId, offsets: Range<u64>) -> Result<(Vec<(Stream, Bytes)>, u64)> {
        let (mut output, mut next) = (Vec::new(), offsets.end);
        if offsets.is_empty() {
            return Ok((output, next));
        }
        let mut statement = self.0.prepare_cached(
            "SELECT end, stream, text FROM output WHERE job = ? AND end > ? ORDER BY end",
        )?;
        let mut rows = statement.query(params![job.0, offsets.start])?;
        while let Some(row) = rows.next()? {
            let stream = if row.get::<_, u8>(1)? == Stream::Stdout as u8 {
                Stream::Stdout
            } else {
                Stream::Stderr
            };
            output.push((stream, row.get::<_, Vec<u8>>(2)?.into()));
            next = row.get(0)?;
            if next - offsets.start >= UPDATE_BYTES {
                break;
            }
        }
        Ok((output, next))
    }

    pub fn input(&self, job: JobId, piece: u64) -> Result<Option<Bytes>> {
        let mut statement =
            self.0.prepare_cached("SELECT run FROM input WHERE job = ? AND piece = ?")?;
        Ok(statement
            .query_row(params![job.0, piece], |row| row.get::<_, Vec<u8>>(0))
            .optional()?
            .map(Bytes::from))
    }
}

/// Whether a write has failed for lack of room, and so may succeed later.
pub fn is_out_of_room(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    // A quota, or the growth of the log's index, shows as a plain failure to write.
    matches!(code, Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_state_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.db");
        Database::open(&path, false)
            .unwrap()
            .0
            .pragma_update(None, "user_version", VERSION + 1)
            .unwrap();
        let before = std::fs::read(&path).unwrap();
        let error = Database::open(&path, false).err().unwrap().to_string();
        assert!(error.contains("has version 2"), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
