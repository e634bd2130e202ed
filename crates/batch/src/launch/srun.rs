//! The options of `srun`.

use std::ffi::OsString;

use anyhow::Result;
use cmde_client::outcome::{say, usage};
use cmde_protocol::Rank;
use cmde_protocol::conduct::Readers;

use super::{Launch, count, hosts};
use crate::job::spellings::is_whole_number;
use crate::options::node_range;
use crate::slurm::options::{self, SRUN, refusal};

/// Those that `cmde run` has too, with the same value.
const SAME: [&str; 8] = [
    "cpus-per-task",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "job-name",
    "signal",
    "time",
];
/// They ask for what cmde does anyway, or concern only Slurm's own workings.
const MET: &str = "bcast-exclude compress cpu-bind disable-status exact exclusive mpi msg-timeout oversubscribe quiet \
    quit-on-interrupt resv-ports send-libs slurmd-debug threads verbose";
/// What runs would be another without these.
const REFUSED: &str = "array bcast begin container container-id dependency epilog export-file gid gpus-per-socket het-group \
    hold jobid no-allocate ntasks-per-gpu prolog pty task-epilog task-prolog test-only tres-per-task uid wrap x11";
/// Variables that stand for an option which is not given.
const VARIABLES: [(&str, &str); 7] = [
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_LABELIO", "label"),
    ("SLURM_OVERLAP", "overlap"),
    ("SLURM_WAIT", "wait"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_EXPORT_ENV", "export"),
];

impl Launch {
    pub fn of_srun(words: Vec<OsString>) -> Result<Self> {
        let (mut launch, mut words) = (Self::default(), words.into_iter().peekable());
        let given = options::parse(SRUN, &mut words).map_err(usage)?;
        let tasking = &mut launch.tasking;
        (tasking.layout.is_sruns, tasking.conduct.readers, tasking.conduct.outlives_failures) =
            (true, Readers::All, true);
        let by_variables = VARIABLES
            .iter()
            .filter_map(|&(variable, name)| Some((name, Some(std::env::var(variable).ok()?))));
        for (name, value) in by_variables.chain(given) {
            launch.take(name, value.as_deref().unwrap_or_default())?;
        }
        let [_, output, error] = &mut launch.tasking.files;
        if error.is_none() {
            error.clone_from(output);
        }
        launch.command.extend(words);
        Ok(launch)
    }

    fn take(&mut self, name: &'static str, value: &str) -> Result<()> {
        let (tasking, is_among) =
            (&mut self.tasking, |names: &str| names.split_whitespace().any(|known| known == name));
        let number = || {
            value
                .parse::<u32>()
                .map_err(|_| usage(format!("--{name} takes a number, and not `{value}`")))
        };
        let is_on = !["0", "no"].contains(&value);
        match (name, value) {
            _ if SAME.contains(&name) => self.set(name, value),
            ("help" | "multi-prog" | "unbuffered" | "version", _) => {
                self.rest.push(format!("--{name}").into())
            }
            ("ntasks", _) => self.ranks = Some(value.into()),
            ("chdir", _) => self.directory = Some(value.into()),
            ("export", _) => tasking.exports = vec![value.into()],
            ("nodes", _) => tasking.layout.nodes = Some(node_range(value).map_err(usage)?.0),
            ("ntasks-per-node", _) => {
                tasking.layout.per_node = Some(count("--ntasks-per-node", value)?)
            }
            ("relative", _) => tasking.layout.first = number()?,
            ("nodelist", _) if !value.contains('/') => {
                tasking.layout.hosts = hosts::of_list(value)?
            }
            ("nodelist" | "nodefile", _) => tasking.layout.hosts = hosts::of_file(value.as_ref())?,
            ("exclude", "") => {}
            ("exclude", _) => tasking.layout.excluded = hosts::of_list(value)?,
            ("distribution", _) => match value.split([':', ',']).next() {
                Some(way @ ("block" | "cyclic" | "*" | "")) => {
                    tasking.layout.is_cyclic = way == "cyclic"
                }
                _ => {
                    return Err(usage(format!(
                        "cmde cannot honour --distribution={value}: use block or cyclic"
                    )));
                }
            },
            ("overlap", _) => tasking.conduct.overlaps = is_on,
            ("overcommit", _) => tasking.oversubscribes = true,
            ("kill-on-bad-exit", _) => tasking.conduct.outlives_failures = !is_on,
            ("wait", _) => {
                tasking.conduct.wait_ms = Some(u64::from(number()?) * 1_000).filter(|&ms| ms > 0)
            }
            ("label", _) => {
                tasking.conduct.labels.fill(if is_on { "%R: ".into() } else { String::new() })
            }
            ("open-mode", "append" | "truncate") => tasking.conduct.appends = value == "append",
            ("input" | "output" | "error", "all") => {}
            ("input", "none") => tasking.conduct.readers = Readers::None,
            ("input", _) if is_whole_number(value) => {
                tasking.conduct.readers = Readers::One(Rank(number()?))
            }
            ("output" | "error" | "open-mode", _)
                if name == "open-mode" || is_whole_number(value) =>
            {
                return Err(usage(format!(
                    "cmde cannot honour --{name}={value}: see `man srun` for its other forms"
                )));
            }
            ("input" | "output" | "error", _) => {
                let stream = usize::from(name != "input") + usize::from(name == "error");
                tasking.files[stream] =
                    Some(if value == "none" { "/dev/null" } else { value }.into());
            }
            ("bcast", "") | ("propagate", "" | "ALL") | ("prolog" | "epilog", "none") => {}
            ("jobid", _) if std::env::var("SLURM_JOB_ID").is_ok_and(|own| own == value) => {}
            _ if is_among(MET) => {}
            _ if is_among(REFUSED) => return Err(usage(refusal(name))),
            _ => say(format_args!("cmde cannot honour srun's --{name}, and goes on without it")),
        }
        Ok(())
    }
}
