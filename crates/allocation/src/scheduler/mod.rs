//! Working inside Slurm or PBS, through their own commands.

pub mod nodes;
pub mod spread;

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

impl Scheduler {
    /// Returns the batch job's id.
    pub async fn submit(
        self,
        Wish { name, cores, memory_bytes, seconds, options }: Wish<'_>,
        script: &str,
    ) -> Result<String> {
        let time = format!("{:02}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60);
        let memory = |before: &str, unit: &str| {
            let mebibytes = memory_bytes.map(|bytes| bytes.div_ceil(1 << 20));
            mebibytes.map_or(String::new(), |count| format!("{before}{count}{unit}"))
        };
        // The batch job must not be requeued, since its token can be used only once.
        let qsub = |node: String| format!("-r n -j oe -N {name} -l {node} -l walltime={time}");
        let own = match self {
            Self::Slurm => format!(
                "--parsable --no-requeue --job-name={name} --output={name}-%j.log --nodes=1 --ntasks=1 --cpus-per-task={cores} --time={time} {}",
                memory("--mem=", "M")
            ),
            Self::Pbs => qsub(format!("select=1:ncpus={cores}{}", memory(":mem=", "mb"))),
            Self::Torque => qsub(format!("nodes=1:ppn={cores}{}", memory(",mem=", "mb"))),
        };
        let program = if self == Self::Slurm { "sbatch" } else { "qsub" };
        let words =
            Vec::from_iter(own.split_whitespace().chain(options.iter().map(String::as_str)));
        let printed = ask(program, &words, script).await?;
        match printed.lines().last().and_then(|line| line.trim().split(';').next()) {
            Some(id) if id.starts_with(|letter: char| letter.is_ascii_digit()) => Ok(id.into()),
            _ => bail!("{program} has printed no job's id: {printed}"),
        }
    }

    /// The batch jobs among `ids` that wait or run.
    pub async fn open(self, ids: &[&str]) -> Result<Vec<String>> {
        if self == Self::Slurm {
            let user = format!("--user={}", nix::unistd::getuid());
            let printed = ask("squeue", &["--noheader", "--all", "--format=%i", &user], "").await?;
            let open = printed.split_whitespace().filter(|id| ids.contains(id));
            return Ok(open.map(String::from).collect());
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
        ask(if self == Self::Slurm { "scancel" } else { "qdel" }, &[id], "").await.map(drop)
    }
}
