//! The options that only `submit` has.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, value_parser};
use cmde_client::outcome::{say, usage};
use cmde_protocol::job::JobSpec;
use cmde_protocol::limits::RANKS;
use cmde_protocol::nodes::Nodes;
use cmde_protocol::{JobId, template};

use super::pbs;
use super::sweep::{SweepOptions, placeholders};
use crate::job::spellings::{self, Dependencies};

#[derive(Args)]
pub struct BatchOptions {
    #[command(flatten)]
    pub sweep: SweepOptions,
    /// Start after other jobs, such as afterok:7:8,afterany:9 or afternotok:7_3; or singleton, after those of the same name
    #[arg(short = 'd', long, value_name = "JOBS", value_parser = spellings::dependencies)]
    pub dependency: Option<Dependencies>,
    /// Copy its output to this file, where %j is the job, %A and %a an array and its task, and %x the name
    #[arg(short = 'o', long, value_name = "FILE")]
    pub output: Option<OsString>,
    /// Copy its standard error to this file [default: with the output]
    #[arg(short = 'e', long, value_name = "FILE")]
    pub error: Option<OsString>,
    /// Run this shell code as a script
    #[arg(long, value_name = "CODE")]
    pub wrap: Option<OsString>,
    /// The job's directory [default: this one]
    #[arg(short = 'D', long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
    /// The variables that it gets: ALL or NONE, then any NAME or NAME=VALUE, with commas [default: ALL]
    #[arg(long, value_name = "LIST")]
    pub export: Vec<String>,
    /// How many nodes a script has; they multiply --ntasks-per-node, --mem and --gres
    #[arg(short = 'N', long, value_name = "N", value_parser = node_range)]
    nodes: Option<(u32, u32)>,
    /// Each of a script's nodes has all the slots of an executor
    #[arg(long)]
    exclusive: bool,
    /// Start no sooner than this, such as now+2hours, 16:00 or 2031-01-20T12:34
    #[arg(short = 'b', long, value_name = "TIME", value_parser = spellings::moment)]
    pub begin: Option<u64>,
    /// Start only after `cmde resume`
    #[arg(short = 'H', long)]
    pub hold: bool,
    /// Read standard input from this file, whose name is a pattern as for --output
    #[arg(short = 'i', long, value_name = "FILE")]
    pub input: Option<OsString>,
    /// Whether the files of --output and --error keep what they hold [default: truncate]
    #[arg(long, value_name = "MODE", value_parser = ["append", "truncate"])]
    open_mode: Option<String>,
    /// For sbatch, to which any file is a script
    #[arg(long, hide = true)]
    pub script: bool,
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
    ntasks_per_node: Option<u32>,
    /// Then wait for the job, and exit as it did; with no cluster named, on a private one
    #[arg(short = 'W', long)]
    pub wait: bool,
    /// Like --wait, but print the job's output in place of its id, and cancel it at an interruption
    #[arg(short = 'f', long)]
    pub follow: bool,
    /// For scripts that were written for sbatch: the id is always printed alone
    #[arg(long)]
    parsable: bool,
    /// For PBS's `-l mem`. The next two options are for its `-S` and `-j`
    #[arg(long, hide = true, value_parser = spellings::memory, overrides_with_all = ["mem", "mem_per_cpu"])]
    pub total_mem: Option<u64>,
    #[arg(long, hide = true)]
    pub shell: Option<OsString>,
    #[arg(long, hide = true, value_parser = ["oe", "eo", "n"])]
    join: Option<String>,
}

/// The least and the most.
pub fn node_range(text: &str) -> Result<(u32, u32), String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let range = least.parse().ok().zip(most.parse().ok());
    range
        .filter(|(least, most)| (1..=RANKS).contains(least) && least <= most)
        .ok_or(format!("give a number of nodes from 1 to {RANKS}"))
}

impl BatchOptions {
    /// The nodes of a job with so many `tasks`, if those are given.
    pub fn shape(&self, tasks: Option<u32>, cores_per_task: u32) -> Nodes {
        let (least, most) = self.nodes.unwrap_or((1, RANKS));
        let is_open = tasks.is_none() && self.ntasks_per_node.is_none();
        let tasks = tasks.unwrap_or(least * self.ntasks_per_node.unwrap_or(1));
        let tasks_per_node = self.ntasks_per_node.filter(|&each| tasks.div_ceil(each) <= most);
        if tasks_per_node != self.ntasks_per_node {
            say(format_args!(
                "{tasks} tasks do not fit on the nodes with that --ntasks-per-node, so each gets more"
            ));
        }
        let count =
            least.max(tasks_per_node.map_or(1, |each| tasks.div_ceil(each))).min(tasks.max(1));
        Nodes {
            count,
            tasks,
            tasks_per_node,
            cores_per_task,
            whole: self.exclusive.then_some(1),
            is_open,
        }
    }

    pub fn appends(&self) -> bool {
        self.open_mode.as_deref() == Some("append")
    }

    /// The files for standard output and error. A script has them by default.
    pub fn transcript(&self, spec: &JobSpec, is_for_pbs: bool) -> Result<Option<[OsString; 2]>> {
        let [output, error] =
            [('o', &self.output), ('e', &self.error)].map(|(stream, given)| match given {
                Some(given) if self.appends() => Some(given.clone()),
                Some(given) => Some(own_to_each_task(given, spec)),
                None if is_for_pbs && spec.array.is_some() => {
                    Some(format!("{}.%a", pbs::default_pattern(stream)).into())
                }
                None => is_for_pbs.then(|| pbs::default_pattern(stream).into()),
            });
        let output = match output {
            None if spec.script().is_none() && error.is_none() => return Ok(None),
            None if spec.script().is_none() => "/dev/null".into(),
            None if spec.array.is_some() => "slurm-%A_%a.out".into(),
            output => output.unwrap_or("slurm-%j.out".into()),
        };
        let error = error.unwrap_or(output.clone());
        let directory = Path::new(&spec.directory);
        if let Some(name) = [&output, &error].iter().find(|name| directory.join(name).is_dir()) {
            return Err(usage(format!(
                "the output cannot go to `{}`, which is a directory: name a file",
                name.display()
            )));
        }
        Ok(Some(match self.join.as_deref() {
            Some("oe") => [output.clone(), output],
            Some("eo") => [error.clone(), error],
            _ => [output, error],
        }))
    }
}

/// Tasks that share a file would overwrite each other's output.
fn own_to_each_task(pattern: &OsString, spec: &JobSpec) -> OsString {
    let Some(array) = spec.array.as_ref().filter(|_| pattern != "/dev/null") else {
        return pattern.clone();
    };
    let name = |task| {
        let id = JobId::default().with_task(task);
        let lookup = array.lookup(id, spec.seed);
        let filled = template::fill(pattern, |key| Some(template::file_name(&lookup(key)?)));
        template::output_name(&filled, id, spec, None).map_err(|_| task)
    };
    // If the pattern has no placeholders, two tasks show whether names collide.
    let looked_at = if placeholders([pattern]).is_empty() { 2 } else { usize::MAX };
    let mut names = std::collections::HashSet::new();
    if array.numbers.iter().take(looked_at).all(|task| names.insert(name(task))) {
        return pattern.clone();
    }
    say(format_args!(
        "tasks would share the file {}, so each has its number added to the name",
        pattern.display()
    ));
    [pattern, std::ffi::OsStr::new("%a")].join(".".as_ref())
}
