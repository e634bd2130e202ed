//! The files that travel with jobs. A chunk is kept while a job uses it, or a link has it on lease.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use cmde_protocol::limits::MIB;
use cmde_protocol::staging::{self, CHUNK_BYTES, Delivery, File, Reply, Request};
use cmde_protocol::status::JobState;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Frame, JobId, LinkId, Rank};
use rusqlite::{Connection, params};

use super::{Database, id_of, key, keys_with_tasks};
use crate::machine::{Change, Dispatcher};

const PAGE_BYTES: usize = 2 * MIB;
/// Several times what the staged files of one job have.
const LEASED_CHUNKS: usize = 200_000;

pub type Leases = HashMap<LinkId, HashSet<ChunkHash>>;

/// A job's inputs belong to no rank.
pub(super) fn note_uses(
    connection: &Connection,
    job: JobId,
    rank: Option<Rank>,
    files: &[File],
) -> rusqlite::Result<()> {
    let mut statement = connection.prepare_cached("INSERT OR IGNORE INTO uses VALUES (?, ?, ?)")?;
    let rank = rank.map_or(-1, |rank| i64::from(rank.0));
    let mut chunks = files.iter().flat_map(|file| &file.chunks);
    chunks.try_for_each(|hash| statement.execute(params![key(job), rank, hash]).map(drop))
}

impl Database {
    fn has_chunk(&self, hash: &ChunkHash) -> Result<bool> {
        Ok(self.connection.prepare_cached("SELECT 1 FROM chunks WHERE hash = ?")?.exists([hash])?)
    }

    pub fn has_all_of(&self, files: &[File]) -> Result<bool> {
        let mut chunks = files.iter().flat_map(|file| &file.chunks);
        chunks.try_fold(true, |has_all, hash| Ok(has_all && self.has_chunk(hash)?))
    }

    pub fn answer_staging(
        &mut self,
        (link, request, payload): (LinkId, Request, Bytes),
        leases: &mut Leases,
        machine: &Dispatcher,
    ) -> Result<Frame> {
        Ok(match request {
            Request::Lease(mut chunks) => {
                let lease = leases.entry(link).or_default();
                ensure!(lease.len() + chunks.len() <= LEASED_CHUNKS, "too much is sent at once");
                lease.extend(&chunks);
                chunks.retain(|hash| !self.has_chunk(hash).unwrap_or(false));
                Reply::Missing(chunks).into()
            }
            Request::Put(hash) => {
                let is_leased = leases.get(&link).is_some_and(|lease| lease.contains(&hash));
                ensure!(is_leased && payload.len() <= CHUNK_BYTES, "a chunk was not asked for");
                ensure!(blake3::hash(&payload) == hash, "a chunk does not match its name");
                ensure!(
                    !self.is_short_of_room(),
                    "the dispatcher's disk is full: `cmde purge` frees the files of ended jobs"
                );
                self.apply(&[Change::Chunk(hash, payload)])?;
                Reply::Done.into()
            }
            Request::Get(hash) => {
                match self.value::<Vec<u8>>("SELECT bytes FROM chunks WHERE hash = ?", [hash])? {
                    Some(chunk) => Frame::carrying(Reply::Chunk, chunk.into()),
                    None => Reply::Absent.into(),
                }
            }
            Request::Deliver(incarnation, files) => {
                let job = machine.job_of(incarnation).context("the rank has been replaced")?;
                staging::check(&files).map_err(anyhow::Error::msg)?;
                ensure!(self.has_all_of(&files)?, "a chunk was never sent");
                // The chunks of the delivery that this replaces are freed with the link's lease.
                leases.entry(link).or_default().extend(self.chunks_of(job, incarnation.rank)?);
                self.apply(&[Change::Delivery(job, incarnation.rank, files)])?;
                Reply::Done.into()
            }
            Request::Deliveries { of, after } => {
                Reply::Deliveries(self.deliveries(of, after)?).into()
            }
            Request::Inputs(job) => {
                let inputs = self.spec(job)?.and_then(|(spec, _)| spec.inputs);
                Reply::Inputs(inputs.unwrap_or_default()).into()
            }
        })
    }

    fn chunks_of(&self, job: JobId, rank: Rank) -> Result<Vec<ChunkHash>> {
        let mut statement =
            self.connection.prepare_cached("SELECT hash FROM uses WHERE job = ? AND rank = ?")?;
        let hashes = statement.query_map(params![key(job), rank.0], |row| row.get(0))?;
        Ok(hashes.collect::<Result<_, _>>()?)
    }

    fn deliveries(&self, of: JobId, after: Option<(JobId, Rank)>) -> Result<Vec<Delivery>> {
        let mut statement = self.connection.prepare_cached(
            "SELECT job, rank, files, state FROM deliveries JOIN jobs USING (job)
             WHERE (job, rank) > (?, ?) AND job <= ? ORDER BY job, rank",
        )?;
        let [first, last] = keys_with_tasks(of);
        let (job, rank) = after.map_or((first, -1), |(job, rank)| (key(job), i64::from(rank.0)));
        let (mut rows, mut page, mut bytes) = (statement.query([job, rank, last])?, Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(row) = rows.next()?
        {
            let (files, state): (String, String) = (row.get(2)?, row.get(3)?);
            bytes += files.len() + size_of::<Delivery>();
            page.push(Delivery {
                job: id_of(row.get(0)?),
                rank: Rank(row.get(1)?),
                is_whole: state == JobState::Completed.name(),
                files: serde_json::from_str(&files)?,
            });
        }
        Ok(page)
    }

    /// Frees those of `candidates`, or of all chunks, that nothing needs.
    pub fn sweep(&mut self, candidates: Option<HashSet<ChunkHash>>, leases: &Leases) -> Result<()> {
        let all = || {
            let unused = "SELECT hash FROM chunks WHERE hash NOT IN (SELECT hash FROM uses)";
            self.connection.prepare(unused)?.query_map([], |row| row.get(0))?.collect()
        };
        let mut candidates = candidates.map_or_else(all, Ok::<_, rusqlite::Error>)?;
        candidates.retain(|hash| leases.values().all(|lease| !lease.contains(hash)));
        let mut unused = Vec::new();
        for hash in candidates {
            let uses = "SELECT 1 FROM uses WHERE hash = ?";
            let is_used = self.connection.prepare_cached(uses)?.exists([hash])?;
            unused.extend((!is_used).then_some(Change::DropChunk(hash)));
        }
        self.apply(&unused)
    }
}
