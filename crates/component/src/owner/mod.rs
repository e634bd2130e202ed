//! What a machine's owner lends to an executor's jobs, and when.

mod hours;
mod presence;
mod times;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use cmde_batch::job::spellings;
use cmde_client::outcome::usage;
use cmde_executor::Loan;
use cmde_protocol::limits::MIB;
use cmde_snapshot::Confinement;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
pub use times::Times;

#[derive(Args)]
pub struct Lending {
    /// Let jobs read and write in this directory; may be repeated
    #[arg(long, value_name = "DIR")]
    share: Vec<PathBuf>,
    /// Let jobs read this, beside the system's directories; may be repeated
    #[arg(long, value_name = "PATH")]
    share_read_only: Vec<PathBuf>,
    /// A place for private directories, beside /tmp and /var/tmp
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// The most that private directories and the cache of inputs take
    #[arg(long, value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    pub disk: Option<u64>,
    /// The most bytes a second, each way, such as 10M
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| at_least_a_mebibyte(text.trim_end_matches("/s")))]
    pub bandwidth: Option<u64>,
    /// Let jobs do all that this user can; otherwise one that has joined with a token confines them
    #[arg(long, conflicts_with_all = ["share", "share_read_only", "scratch"])]
    unconfined: bool,
}

fn at_least_a_mebibyte(text: &str) -> Result<u64, String> {
    if text.ends_with("bit") || text.ends_with("bps") {
        return Err("that is in bits: give bytes, as 12M for 100 Mbit/s".into());
    }
    Some(spellings::size(text)?)
        .filter(|&bytes| bytes >= MIB as u64)
        .ok_or("give 1M or more".into())
}

fn real(path: &Path) -> Result<PathBuf> {
    path.canonicalize()
        .map_err(|error| usage(format!("cannot share {}: {error}; check the path", path.display())))
}

impl Lending {
    /// `None` if jobs are not to be confined. `secrets` must be out of their sight.
    pub fn loan(
        &self,
        has_joined: bool,
        has_namespaces: bool,
        secrets: &[PathBuf],
    ) -> Result<Option<Loan>> {
        let names_paths =
            !self.share.is_empty() || !self.share_read_only.is_empty() || self.scratch.is_some();
        if self.unconfined || !(has_joined || names_paths) {
            return Ok(None);
        }
        Confinement::check_host(has_namespaces).map_err(|lack| {
            usage(format!("jobs cannot be confined here: {lack}; --unconfined goes on without, and lets them do all that this user can"))
        })?;
        let all = |paths: &[PathBuf]| paths.iter().map(|path| real(path)).collect::<Result<_>>();
        let scratch = self.scratch.as_deref().map(real).transpose()?;
        let loan =
            Loan { shared: all(&self.share)?, read_only: all(&self.share_read_only)?, scratch };
        for secret in secrets.iter().filter_map(|path| path.canonicalize().ok()) {
            if let Some(top) = loan.exposure_of(&secret) {
                return Err(usage(format!(
                    "jobs could read {} through {}: keep it elsewhere",
                    secret.display(),
                    top.display()
                )));
            }
        }
        if nix::unistd::geteuid().is_root() {
            tracing::warn!("as root, jobs can read all of /etc: run it as a user of its own");
        }
        if !has_namespaces {
            tracing::warn!(
                "without user namespaces, jobs can see this user's processes, and change its files' modes and times"
            );
        }
        Ok(Some(loan))
    }
}

/// Binds this thread and all that it starts. Executors of one host seldom choose the same cores.
pub fn keep_to_cores(count: u32) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let (cores, mut kept) =
        ((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)), CpuSet::new());
    let first = std::process::id() % allowed.count();
    cores.cycle().skip(first as usize).take(count as usize).for_each(|core| kept.set(core));
    Ok(sched_setaffinity(None, &kept)?)
}
