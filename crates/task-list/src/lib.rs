//! What `cmde-tasks` and `cmde.h` share: a list of tasks is submitted, or one group of it is run.
//!
//! This crate is linked into `libmpi.so.12`, which every rank loads, so it must not depend on the client.

mod assignment;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use assignment::Assignment;
use cmde_protocol::array::task_seed;
use cmde_protocol::job::exit_status;
use cmde_protocol::limits::LAST_TASK;

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot run `cmde`: {0}; put it on the PATH, or name it in CMDE_BINARY")]
    NoCmde(io::Error),
    /// `status` is as for `cmde submit --wait`. The cause has been printed on standard error.
    #[error("not all tasks have completed (status {status})")]
    Failed { status: i32 },
    #[error("{0}")]
    Options(String),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub cores_per_task: u32,
    /// So many tasks run one after another in one process. A group is one task of the array.
    pub tasks_per_group: u32,
    pub groups_at_once: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self { cores_per_task: 1, tasks_per_group: 1, groups_at_once: None }
    }
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    pub index: usize,
    pub label: &'a str,
    /// Derived from the job's seed and `index`, however the tasks are grouped.
    pub seed: u32,
}

/// `submit` is given the arguments of `cmde submit`, and returns that command's exit status.
pub fn run(
    labels: impl IntoIterator<Item = impl ToString>,
    options: &Options,
    submit: fn(&[OsString]) -> io::Result<i32>,
    work: impl FnMut(Task<'_>) -> Outcome,
) -> Result<(), Error> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let most = (LAST_TASK as usize + 1).saturating_mul(options.tasks_per_group as usize);
    let labels = Vec::from_iter(labels.into_iter().take(most + 1).map(|label| label.to_string()));
    if options.tasks_per_group == 0 || labels.len() > most {
        let cause = format!(
            "tasks_per_group must be at least 1, and leave no more than {LAST_TASK} groups"
        );
        return Err(Error::Options(cause));
    }
    let own = Assignment::new(CALLS.fetch_add(1, Ordering::Relaxed), &labels, options);
    match Assignment::given() {
        None if labels.is_empty() => Ok(()),
        None => {
            let _ = io::stdout().flush();
            let submitted = arguments(&own, options).and_then(|words| submit(&words));
            match submitted.map_err(Error::NoCmde)? {
                0 => Ok(()),
                status => Err(Error::Failed { status }),
            }
        }
        // An earlier list had ended before this array was submitted.
        Some((given, ..)) if own.call < given.call => Ok(()),
        Some((given, group, job_seed)) => {
            let status = match given.difference_from(&own) {
                None => run_group(&labels, given.tasks(group), job_seed, work),
                Some(difference) => {
                    eprintln!("cmde: {difference}: the program must build the same list each time");
                    exit_status::GAVE_UP
                }
            };
            let _ = io::stdout().flush();
            std::process::exit(status)
        }
    }
}

/// A task that fails does not keep the others from running.
fn run_group(
    labels: &[String],
    indices: std::ops::Range<usize>,
    job_seed: u64,
    mut work: impl FnMut(Task<'_>) -> Outcome,
) -> i32 {
    let mut status = 0;
    for (index, label) in indices.clone().zip(&labels[indices]) {
        if let Err(cause) = work(Task { index, label, seed: task_seed(job_seed, index as u32) }) {
            eprintln!("cmde: task {index} ({label}) has failed: {cause}");
            status = 1;
        }
    }
    status
}

fn arguments(assignment: &Assignment, options: &Options) -> io::Result<Vec<OsString>> {
    let at_once = options.groups_at_once.map_or(String::new(), |most| format!("%{most}"));
    let mut words: Vec<OsString> = vec![
        "--follow".into(),
        "--ranks=1".into(),
        format!("--array=0-{}{at_once}", assignment.groups() - 1).into(),
        format!("--cpus-per-task={}", options.cores_per_task).into(),
        format!("--set-env={}={assignment}", assignment::VARIABLE).into(),
    ];
    words.extend(std::env::var("CMDE_SEED").map(|seed| format!("--seed={seed}").into()));
    words.extend(["--".into(), std::env::current_exe()?.into()]);
    words.extend(std::env::args_os().skip(1));
    Ok(words)
}

/// Submits by running `cmde submit`.
pub fn spawn_cmde(arguments: &[OsString]) -> io::Result<i32> {
    let mut command = Command::new(std::env::var_os("CMDE_BINARY").unwrap_or("cmde".into()));
    let status = command.arg("submit").args(arguments).stdin(Stdio::null()).status()?;
    Ok(status.code().unwrap_or(exit_status::GAVE_UP))
}
