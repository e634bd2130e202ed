//! The binary under the names that scripts and build systems know: `mpiexec`, `sbatch`, `mpicc` and their like.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use cmde_batch::launch::{Launch, Tasking};
use cmde_batch::slurm::{queue, sbatch, squeue};
use cmde_client::outcome::{Outcome, usage};
use cmde_client::srun::is_in_a_script;

use crate::commands::run;

fn name(words: &[OsString]) -> Option<&str> {
    Path::new(words.first()?).file_stem()?.to_str()
}

/// `None` unless it was run as one of Slurm's commands on the queue.
pub fn run_as_slurm(words: &[OsString]) -> Option<Outcome> {
    let command = match name(words)? {
        "sbatch" => sbatch::run,
        "squeue" => squeue::run,
        "scancel" => queue::scancel,
        "scontrol" => queue::scontrol,
        _ => return None,
    };
    let outside = || {
        usage(
            "cmde stands in for Slurm's commands only inside a script: here use `cmde submit`, `status` and `cancel`",
        )
    };
    Some(if is_in_a_script() { command(words[1..].into()) } else { Err(outside()) })
}

/// Returns the words as `cmde` takes them, whatever name it was run by.
pub fn in_own_words(mut words: Vec<OsString>) -> Result<(Vec<OsString>, Tasking)> {
    let command = match name(&words) {
        Some("mpicc") => "cc",
        Some("mpicxx" | "mpic++" | "mpiCC") => "c++",
        Some("mpiexec" | "mpirun" | "orterun" | "prterun") => {
            let run = run::Arguments::augment_args(clap::Command::new("run"));
            return Launch::of_mpiexec(words.split_off(1), &run)?.into_words();
        }
        Some("srun") => return Launch::of_srun(words.split_off(1))?.into_words(),
        _ => return Ok((words, Tasking::default())),
    };
    words.splice(..1, ["cmde".into(), command.into()]);
    Ok((words, Tasking::default()))
}
