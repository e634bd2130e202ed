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
//!
//! If `CMDE_CLUSTER` or `cmde login` names a cluster, the call needs no `cmde` binary. SIGINT and SIGTERM
//! then cancel the tasks before they reach the program. With no cluster, it runs `cmde` for a private one.

mod interruption;
mod submission;

pub use cmde_task_list::{Error, Options, Outcome, Task};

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

    /// Like [`Self::run`], with one callback for a task of each label. `0..count` will do as labels.
    pub fn run_labelled(
        labels: impl IntoIterator<Item = impl ToString>,
        options: &Options,
        work: impl FnMut(Task<'_>) -> Outcome,
    ) -> Result<(), Error> {
        cmde_task_list::run(labels, options, submission::submit, work)
    }
}
