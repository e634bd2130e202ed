//! Working inside Slurm or PBS, through their own commands.

pub mod limit;
pub mod nodes;
pub mod spread;

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const COMMAND_PATIENCE: Duration = Duration::from_secs(120);
const ENDED_STATES: [&str; 3] = ["job_state = C", "job_state = F", "job_state = X"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Scheduler {
    Slurm,
    /// PBS Pro or OpenPBS
    Pbs,
    Torque,
}

/// A request for one node, for a limited time.
pub struct Wish<'a> {
    pub name: &'a str,
    pub cores: u32,
    pub memory_bytes: Option<u64>,
    pub gpus: u32,
    pub seconds: u64,
    /// The user's own options. They come last, and so win.
    pub options: &'a [String],
}

/// Runs a command of the scheduler, and returns what it prints.
async fn ask(
    program: &str,
    arguments: &[impl AsRef<std::ffi::OsStr>],
    input: &str,
) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).kill_on_drop(true);
    // These would hide jobs from `squeue` and `scancel`, or change what they print.
    let is_a_filter = |name: &std::ffi::OsString| {
        ["SQUEUE_", "SCANCEL_"].iter().any(|start| name.to_string_lossy().starts_with(start))
    };
    std::env::vars_os()
        .map(|(name, _)| name)
        .filter(is_a_filter)
        .for_each(|name| _ = command.env_remove(name));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child =
        command.spawn().with_context(|| format!("cannot run {program}: is it on the PATH?"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A command that has refused its options does not read its input.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = tokio::time::timeout(COMMAND_PATIENCE, child.wait_with_output()).await;
    let output = output.ok().with_context(|| format!("{program} does not answer"))??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} says: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// The job's own id, and the option that names its cluster.
fn on_its_cluster(id: &str) -> (&str, Option<String>) {
    id.split_once(';')
        .map_or((id, None), |(id, cluster)| (id, Some(format!("--clusters={cluster}"))))
}

impl Scheduler {
    /// Returns the batch job's id. Under Slurm's `--clusters`, a semicolon and its cluster follow the number.
    pub async fn submit(
        self,
        Wish { name, cores, memory_bytes, gpus, seconds, options }: Wish<'_>,
        script: &str,
    ) -> Result<String> {
        let time = format!("{:02}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60);
        let memory = |before: &str, unit: &str| {
            let mebibytes = memory_bytes.map(|bytes| bytes.div_ceil(1 << 20));
            mebibytes.map_or(String::new(), |count| format!("{before}{count}{unit}"))
        };
        let gpus = |before: &str| if gpus > 0 { format!("{before}{gpus}") } else { String::new() };
        // The batch job must not be requeued, since its token can be used only once.
        let qsub = |node: String| format!("-r n -j oe -N {name} -l {node} -l walltime={time}");
        let own = match self {
            Self::Slurm => format!(
                "--parsable --no-requeue --job-name={name} --output={name}-%j.log --nodes=1 --ntasks=1 --cpus-per-task={cores} --time={time} {} {}",
                memory("--mem=", "M"),
                gpus("--gres=gpu:")
            ),
            Self::Pbs => {
                qsub(format!("select=1:ncpus={cores}{}{}", gpus(":ngpus="), memory(":mem=", "mb")))
            }
            Self::Torque => {
                qsub(format!("nodes=1:ppn={cores}{}{}", gpus(":gpus="), memory(",mem=", "mb")))
            }
        };
        let program = if self == Self::Slurm { "sbatch" } else { "qsub" };
        let words =
            Vec::from_iter(own.split_whitespace().chain(options.iter().map(String::as_str)));
        let printed = ask(program, &words, script).await?;
        match printed.lines().last().map(str::trim) {
            Some(id) if id.starts_with(|letter: char| letter.is_ascii_digit()) => Ok(id.into()),
            _ => bail!("{program} has printed no job's id: {printed}"),
        }
    }

    /// The batch jobs among `ids` that wait or run.
    pub async fn open(self, ids: &[&str]) -> Result<Vec<String>> {
        if self == Self::Slurm {
            let user = format!("--user={}", nix::unistd::getuid());
            let mut open = Vec::new();
            for cluster in BTreeSet::from_iter(ids.iter().map(|id| on_its_cluster(id).1)) {
                let words = Vec::from_iter(
                    ["--noheader", "--all", "--format=%i", &user]
                        .into_iter()
                        .chain(cluster.as_deref()),
                );
                let printed = ask("squeue", &words, "").await?;
                let is_listed = |id: &&&str| {
                    printed.lines().any(|line| (line.trim(), cluster.clone()) == on_its_cluster(id))
                };
                open.extend(ids.iter().filter(is_listed).map(|id| id.to_string()));
            }
            return Ok(open);
        }
        let has_any = |text: &str, signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
        let mut open = Vec::new();
        for &id in ids {
            match ask("qstat", &["-f", id], "").await {
                Ok(facts) if has_any(&facts, &ENDED_STATES) => {}
                Ok(_) => open.push(id.into()),
                Err(error) if has_any(&error.to_string(), &["Unknown Job", "has finished"]) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(open)
    }

    pub async fn cancel(self, id: &str) -> Result<()> {
        let (id, cluster) = on_its_cluster(id);
        let words = Vec::from_iter(cluster.as_deref().into_iter().chain([id]));
        ask(if self == Self::Slurm { "scancel" } else { "qdel" }, &words, "").await.map(drop)
    }
}
