//! A backup is one file: a copy of the state's database, with all output in it, and the credentials in a
//! table of their own.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use cmde_protocol::{JobId, Role};
use cmde_transport::Credentials;
use rusqlite::{Connection, OpenFlags, params};
use tempfile::NamedTempFile;

use crate::database::{Database, FILE_NAME, SEGMENTS_SUFFIX, Segments, take_in_segments};
use crate::machine::Change;

/// SQLite makes the copy from one moment of a database that is being written.
fn copy(from: &Path, directory: &Path) -> Result<NamedTempFile> {
    let draft = tempfile::Builder::new().prefix(".cmde-").tempfile_in(directory);
    let draft = draft.with_context(|| format!("cannot write in {}", directory.display()))?;
    let source = Connection::open_with_flags(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    source.execute("VACUUM INTO ?", [draft.path().to_string_lossy()])?;
    let verdict: String =
        Connection::open(&draft)?.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "it is damaged: {verdict}");
    Ok(draft)
}

fn put_in_place(draft: NamedTempFile, path: &Path) -> Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(std::fs::File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

/// `to` is absolute. It is replaced only by a backup that is whole. Returns the jobs whose output
/// is damaged in the state, and so in the backup.
pub fn back_up(state: &Path, to: &Path) -> Result<BTreeSet<JobId>> {
    let now_ms = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64;
    let original = state.join(FILE_NAME);
    let _pin = Segments::beside(&original, false).pin()?;
    let draft = copy(&original, to.parent().unwrap_or(to))?;
    let mut database = Database::open(draft.path(), false)?;
    let mut cluster = database.load()?.cluster;
    cluster.backed_up_ms.get_or_insert(now_ms);
    database.apply(&[Change::Cluster(cluster)])?;
    drop(database);
    let mut connection = Connection::open(&draft)?;
    let damaged = take_in_segments(&mut connection, &original)?;
    connection
        .execute("CREATE TABLE credentials (role TEXT PRIMARY KEY, file TEXT NOT NULL)", [])?;
    for role in Role::ALL {
        let file = serde_json::to_string(&Credentials::load(state, role)?)?;
        connection.execute("INSERT INTO credentials VALUES (?, ?)", params![role.name(), file])?;
    }
    drop(connection);
    put_in_place(draft, to).map(|()| damaged)
}

/// The caller holds the directory's lock. A state that is there is kept under another name, which
/// is returned.
pub fn restore(from: &Path, state: &Path) -> Result<Option<String>> {
    let draft = copy(from, state)?;
    let connection = Connection::open(&draft)?;
    let files = connection
        .prepare("SELECT file FROM credentials")
        .ok()
        .context("it is no backup: `cmde backup` makes one")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<Vec<String>, _>>()?;
    let all = files.iter().map(|file| serde_json::from_str(file));
    let all = all.collect::<Result<Vec<Credentials>, _>>()?;
    connection.execute("DROP TABLE credentials", [])?;

    drop(connection);
    Database::open(draft.path(), false)?.load()?;
    let path = state.join(FILE_NAME);
    if let Ok(present) = Credentials::load(state, Role::Dispatcher) {
        let is_the_same = all.iter().all(|one| one.cluster_name() == present.cluster_name());
        ensure!(is_the_same, "{} holds another cluster: choose another --state", state.display());
    }
    let aside = path
        .exists()
        .then_some(format!("{FILE_NAME}.before-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis()));
    for ending in ["-wal", "-shm", SEGMENTS_SUFFIX, ""] {
        let old = state.join(format!("{FILE_NAME}{ending}"));
        match &aside {
            _ if !old.exists() => {}
            Some(aside) => std::fs::rename(old, state.join(format!("{aside}{ending}")))?,
            None if old.is_dir() => Segments::beside(&path, false).set_aside()?,
            None => std::fs::remove_file(old)?,
        }
    }
    all.iter().try_for_each(|credentials| credentials.store(state))?;
    put_in_place(draft, &path).map(|()| aside)
}
