//! The timeline events of each job.

use anyhow::Result;
use cmde_protocol::JobId;
use cmde_protocol::timeline::{TimelineEvent, What};
use rusqlite::{Connection, params};

use super::{Database, key};

/// Beside its faults, which a scenario needs all of.
const KEPT: u64 = 100_000;
const PAGE_BYTES: usize = 512 << 10;

/// Returns how many they are.
pub fn add(
    connection: &Connection,
    job: JobId,
    first: u64,
    timeline_events: &[TimelineEvent],
) -> Result<usize> {
    for (number, event) in (first..).zip(timeline_events) {
        let is_fault = matches!(event.what, What::Fault { .. });
        let values = params![key(job), number, is_fault, serde_json::to_string(event)?];
        connection.prepare_cached("REPLACE INTO moments VALUES (?, ?, ?, ?)")?.execute(values)?;
        if let Some(old) = number.checked_sub(KEPT) {
            let drop = "DELETE FROM moments WHERE job = ? AND number = ? AND NOT is_fault";
            connection.prepare_cached(drop)?.execute(params![key(job), old])?;
        }
    }
    Ok(timeline_events.len())
}

impl Database {
    pub fn timeline(&self, job: JobId, from: u64) -> Result<Vec<(u64, TimelineEvent)>> {
        let query =
            "SELECT number, record FROM moments WHERE job = ? AND number >= ? ORDER BY number";
        let mut statement = self.connection.prepare_cached(query)?;
        let (mut rows, mut page, mut bytes) =
            (statement.query(params![key(job), from])?, Vec::new(), 0);
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let text: String = row.get(1)?;
            bytes += text.len();
            page.push((row.get(0)?, serde_json::from_str(&text)?));
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_timeline_events_go_but_for_faults() {
        let directory = tempfile::tempdir().unwrap();
        let (database, job) =
            (Database::open(&directory.path().join("state"), false).unwrap(), JobId::new(1));
        let fault = What::Fault {
            fault: "kill:rank=0@1s".parse().unwrap(),
            ranks: Vec::new(),
            components: Vec::new(),
        };
        let timeline_events =
            [What::AllWait, fault, What::Savepoint].map(|what| TimelineEvent { at_ms: 0, what });
        for first in [0, KEPT] {
            add(&database.connection, job, first, &timeline_events[..3 - usize::from(first > 0)])
                .unwrap();
        }
        let numbers = Vec::from_iter(
            database.timeline(job, 0).unwrap().into_iter().map(|(number, _)| number),
        );
        assert_eq!(numbers, [1, 2, KEPT, KEPT + 1]);
    }
}
