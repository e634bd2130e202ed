//! The time limit of the Slurm job that this process is in.

use std::time::Duration;

use anyhow::{Context, Result};
use cmde_batch::job::spellings::time_limit;

use super::ask;

/// The most that is set aside for a savepoint, unless the user asks for more.
const MARGIN: Duration = Duration::from_secs(120);
/// An administrator may change the limit.
const POLL: Duration = Duration::from_secs(600);

pub struct SlurmJob(String);

impl SlurmJob {
    /// `None` also in a job of cmde's own, which has Slurm's variables.
    pub fn around() -> Option<Self> {
        let id = std::env::var("SLURM_JOB_ID").ok().filter(|id| id.parse::<u64>().is_ok());
        id.filter(|_| std::env::var_os("CMDE_JOB_ID").is_none()).map(Self)
    }

    async fn time_left(&self) -> Result<Duration> {
        let words = ["--noheader", "--format=%A %L", &format!("--jobs={}", self.0)];
        let printed = ask("squeue", &words, "").await?;
        // One task of an array has the array's own id, which lists them all.
        let own =
            printed.lines().filter_map(|line| line.split_once(' ')).find(|(id, _)| *id == self.0);
        match own.context("squeue does not list this job")?.1.trim() {
            "UNLIMITED" => Ok(Duration::MAX),
            "INVALID" => Ok(Duration::ZERO),
            left => time_limit(left).map(Duration::from_millis).map_err(anyhow::Error::msg),
        }
    }

    /// Completes when it is time to save, with the time that is left. Fails if Slurm never tells its limit.
    pub async fn until_near_its_limit(&self, grace: Option<Duration>) -> Result<Duration> {
        let mut left = self.time_left().await?;
        let margin = MARGIN.min(left / 4).max(grace.unwrap_or_default()).min(left / 2);
        while left > margin {
            let pause = POLL.min(left - margin);
            tokio::time::sleep(pause).await;
            left -= pause;
            // A controller that is busy or away must not hold the savepoint up.
            if let Ok(Ok(told)) = tokio::time::timeout(margin / 10, self.time_left()).await {
                left = told;
            }
        }
        Ok(left)
    }

    /// Slurm then ends this job's processes.
    pub async fn requeue(&self) -> Result<()> {
        ask("scontrol", &["requeue", &self.0], "").await.map(drop)
    }
}
