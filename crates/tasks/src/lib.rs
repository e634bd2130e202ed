//! Runs a program's closures as the tasks of an array.
//!
//! ```no_run
//! use cmde_tasks::{Options, Tasks};
//!
//! let mut tasks = Tasks::new();
//! for amperes in 0..12 {
//!     tasks.add(format!("{amperes} A"), move |task| {
//!         println!("{} has the seed {}", task.label, task.seed);
//!         Ok(())
//!     });
//! }
//! tasks.run(&Options::default())?;
//! println!("all are done");
//! # Ok::<(), cmde_tasks::Error>(())
//! ```
//!
//! Run by hand, the call submits the program itself, waits, and prints the tasks' output in their
//! order. On an executor the program runs again from its top, and the call runs one group of tasks and
//! exits. So the program must build the same list each time, and what follows the call runs once.

mod assignment;

use std::io::Write;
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
    NoCmde(std::io::Error),
    /// With the status of `cmde submit --wait`, which has said why on standard error.
    #[error("not all tasks have completed (status {status})")]
    Failed { status: i32 },
    #[error("{0}")]
    Options(String),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub cores_per_task: u32,
    /// So many run one after another in one process. A group is one task of the array.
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
    /// From the job's seed and `index`, however the tasks are grouped.
    pub seed: u32,
}

type Work<'a> = Box<dyn FnOnce(Task<'_>) -> Outcome + 'a>;

#[derive(Default)]
pub struct Tasks<'a> {
    labels: Vec<String>,
    work: Vec<Option<Work<'a>>>,
}

impl<'a> Tasks<'a> {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn add(&mut self, label: impl Into<String>, work: impl FnOnce(Task<'_>) -> Outcome + 'a) {
        self.labels.push(label.into());
        self.work.push(Some(Box::new(work)));
    }

    pub fn run(mut self, options: &Options) -> Result<(), Error> {
        let run = |task: Task<'_>| self.work[task.index].take().map_or(Ok(()), |work| work(task));
        Self::run_labelled(self.labels, options, run)
    }

    /// The same, with one callback for a task of each label. `0..count` will do for those.
    pub fn run_labelled(
        labels: impl IntoIterator<Item = impl ToString>,
        options: &Options,
        work: impl FnMut(Task<'_>) -> Outcome,
    ) -> Result<(), Error> {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let most = (LAST_TASK as usize + 1).saturating_mul(options.tasks_per_group as usize);
        let labels =
            Vec::from_iter(labels.into_iter().take(most + 1).map(|label| label.to_string()));
        if options.tasks_per_group == 0 || labels.len() > most {
            let cause = format!(
                "tasks_per_group must be at least 1, and leave no more than {LAST_TASK} groups"
            );
            return Err(Error::Options(cause));
        }
        let own = Assignment::new(CALLS.fetch_add(1, Ordering::Relaxed), &labels, options);
        match Assignment::given() {
            None if labels.is_empty() => Ok(()),
            None => submit(&own, options),
            // That one was over before this array was submitted.
            Some((given, ..)) if own.call < given.call => Ok(()),
            Some((given, group, job_seed)) => {
                let status = match given.difference_from(&own) {
                    None => run_group(&labels, given.tasks(group), job_seed, work),
                    Some(difference) => {
                        eprintln!(
                            "cmde: {difference}: the program must build the same list each time"
                        );
                        exit_status::GAVE_UP
                    }
                };
                let _ = std::io::stdout().flush();
                std::process::exit(status)
            }
        }
    }
}

/// One that fails does not keep the others from running.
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

fn submit(assignment: &Assignment, options: &Options) -> Result<(), Error> {
    let at_once = options.groups_at_once.map_or(String::new(), |most| format!("%{most}"));
    let _ = std::io::stdout().flush();
    let status = Command::new(std::env::var_os("CMDE_BINARY").unwrap_or("cmde".into()))
        .args(["submit", "--follow", "--ranks=1"])
        .arg(format!("--array=0-{}{at_once}", assignment.groups() - 1))
        .arg(format!("--cpus-per-task={}", options.cores_per_task))
        .args(std::env::var("CMDE_SEED").map(|seed| format!("--seed={seed}")))
        .arg("--")
        .arg(std::env::current_exe().map_err(Error::NoCmde)?)
        .args(std::env::args_os().skip(1))
        .env(assignment::VARIABLE, assignment.to_string())
        .stdin(Stdio::null())
        .status();
    match status.map_err(Error::NoCmde)?.code() {
        Some(0) => Ok(()),
        status => Err(Error::Failed { status: status.unwrap_or(exit_status::GAVE_UP) }),
    }
}
