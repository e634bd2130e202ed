//! Bringing the state of an earlier release up to date.

use anyhow::Result;
use cmde_protocol::output::OutputMark;
use cmde_protocol::status::JobState;
use rusqlite::{Transaction, params};
use serde::Deserialize;

use super::key;
use crate::records::{JobRecord, Savepoint, StoredOutput};

/// What version 1 knew of a job's output.
#[derive(Deserialize)]
struct Offsets {
    output_start: u64,
    output_end: u64,
    /// Where the output began when the job last began from its start.
    attempt_output_start: u64,
}

fn mark_at(transaction: &Transaction, job: i64, offset: u64) -> Result<OutputMark> {
    let mut sum = transaction.prepare_cached(
        "SELECT coalesce(sum(length(text)), 0) FROM output WHERE job = ? AND end <= ? AND stream = ?",
    )?;
    let [stdout, stderr] =
        [0, 1].map(|stream| sum.query_row(params![job, offset, stream], |row| row.get(0)));
    Ok(OutputMark { offset, lengths: [stdout?, stderr?] })
}

/// Version 2 has the length of each stream beside every offset. The files of `-o` and `-e` are
/// written again from their start, as version 1 did after each rollback.
pub fn from_version_1(transaction: &Transaction) -> Result<()> {
    transaction.execute_batch(super::output::EXTENTS)?;
    let keys = |query| -> Result<Vec<i64>> {
        Ok(transaction
            .prepare(query)?
            .query_map([], |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    };
    let text = |query, key: i64| -> Result<String> {
        Ok(transaction.prepare_cached(query)?.query_row([key], |row| row.get(0))?)
    };
    for job in keys("SELECT job FROM jobs")? {
        let old = text("SELECT record FROM jobs WHERE job = ?", job)?;
        let (mut record, offsets): (JobRecord, Offsets) =
            (serde_json::from_str(&old)?, serde_json::from_str(&old)?);
        let has_dropped = offsets.output_start > offsets.attempt_output_start;
        let output = &mut record.output;
        *output = StoredOutput::default();
        output.start.offset = if has_dropped { offsets.output_start } else { 0 };
        output.end = mark_at(transaction, job, offsets.output_end)?;
        // A step's output used to pass to its script at once.
        if record.step.is_some() || record.state == JobState::Suspended {
            output.released = output.end;
            let printed = record.ranks.iter().map(|rank| rank.printed);
            output.passed_to_script = printed.filter(|_| record.step.is_some()).collect();
        }
        let values = params![serde_json::to_string(&record)?, job];
        transaction.prepare_cached("UPDATE jobs SET record = ? WHERE job = ?")?.execute(values)?;
    }
    for id in keys("SELECT savepoint FROM savepoints")? {
        let old = text("SELECT record FROM savepoints WHERE savepoint = ?", id)?;
        let mut savepoint: Savepoint = serde_json::from_str(&old)?;
        savepoint.output_lengths =
            mark_at(transaction, key(savepoint.job), savepoint.output_end)?.lengths;
        let values = params![serde_json::to_string(&savepoint)?, id];
        transaction.execute("UPDATE savepoints SET record = ? WHERE savepoint = ?", values)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use cmde_protocol::JobId;
    use cmde_protocol::terminal::Stream::{Stderr, Stdout};
    use serde_json::json;

    use crate::database::Database;
    use crate::machine::Change;
    use crate::records::JobRecord;

    #[test]
    fn the_lengths_of_a_jobs_output_are_counted_from_what_is_stored() {
        let (directory, job) = (tempfile::tempdir().unwrap(), JobId::new(1));
        let path = directory.path().join("state.db");
        let mut database = Database::open(&path, false).unwrap();
        let record = JobRecord { id: job, exit_code: Some(0), ..JobRecord::default() };
        let mut changes = vec![Change::Job(Box::new(record))];
        // It went back to its start at offset 10, and to its savepoint at offset 20.
        for (offset, stream, text) in [(10, Stdout, "one"), (13, Stderr, "!"), (20, Stdout, "two")]
        {
            changes.push(Change::Output { job, offset, stream, text: text.into() });
        }
        database.apply(&changes).unwrap();
        let offsets = json!({
            "output": null, "files": null, "goes_back_whole": null, "saves_often": null,
            "output_start": 10, "attempt_output_start": 10, "output_end": 23,
            "transcribed": { "offset": 14, "lengths": [4, 0] },
        });
        let savepoint = json!({
            "id": 1, "job": job, "output_end": 14, "is_a_halt": false, "needs": [], "parts": {},
            "printed": [[{ "line": 0, "column": 3 }, { "line": 0, "column": 1 }]],
        });
        let old = database.connection;
        old.execute("UPDATE jobs SET record = json_patch(record, ?)", [offsets.to_string()])
            .unwrap();
        old.execute("INSERT INTO savepoints VALUES (1, ?)", [savepoint.to_string()]).unwrap();
        old.execute("DROP INDEX output_in_segments", []).unwrap();
        for column in ["segment", "start", "len", "checksum"] {
            old.execute(&format!("ALTER TABLE output DROP COLUMN {column}"), []).unwrap();
        }
        old.pragma_update(None, "user_version", 1).unwrap();
        drop(old);
        for _ in 0..2 {
            let stored = Database::open(&path, false).unwrap().load().unwrap();
            let output = &stored.jobs[0].0.output;
            assert_eq!((output.start.offset, output.end.offset), (0, 23));
            assert_eq!((output.end.lengths, stored.savepoints[0].output_lengths), ([6, 1], [3, 1]));
        }
    }
}
