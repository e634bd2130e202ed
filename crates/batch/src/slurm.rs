//! The options of `sbatch` and `srun`, and the variables that a script expects.

use cmde_protocol::job::JobSpec;

use super::script::Directives;
use crate::job::resources::user_name;
use crate::job::spellings::suggestion;

/// Slurm's options that `submit` has too. Each takes a value.
const HONOURED: [&str; 18] = [
    "account",
    "array",
    "chdir",
    "constraint",
    "cpus-per-task",
    "dependency",
    "error",
    "export",
    "job-name",
    "mem",
    "mem-per-cpu",
    "nice",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "partition",
    "time",
];
/// Options that ask for what cmde does anyway.
const MET: [&str; 6] =
    ["get-user-env", "kill-on-bad-exit", "parsable", "quiet", "requeue", "unbuffered"];
/// Options that are refused, since a job would go wrong without them.
const REFUSED: [&str; 6] = ["begin", "export-file", "hold", "input", "test-only", "wrap"];
const OTHER_FLAGS: [&str; 20] = [
    "contiguous",
    "exact",
    "exclusive",
    "ignore-pbs",
    "label",
    "multi-prog",
    "no-kill",
    "no-requeue",
    "overcommit",
    "overlap",
    "oversubscribe",
    "preserve-env",
    "propagate",
    "pty",
    "reboot",
    "share",
    "spread-job",
    "use-min-nodes",
    "verbose",
    "wait",
];
const OTHERS: [&str; 60] = [
    "acctg-freq",
    "batch",
    "bb",
    "bbf",
    "cluster-constraint",
    "clusters",
    "comment",
    "container",
    "core-spec",
    "cores-per-socket",
    "cpu-bind",
    "cpu-freq",
    "cpus-per-gpu",
    "deadline",
    "delay-boot",
    "distribution",
    "exclude",
    "extra-node-info",
    "gid",
    "gpu-bind",
    "gpu-freq",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "gres",
    "gres-flags",
    "hint",
    "kill-on-invalid-dep",
    "licenses",
    "mail-type",
    "mail-user",
    "mcs-label",
    "mem-bind",
    "mem-per-gpu",
    "mincpus",
    "mpi",
    "network",
    "nodefile",
    "nodelist",
    "ntasks-per-core",
    "ntasks-per-gpu",
    "ntasks-per-socket",
    "open-mode",
    "power",
    "prefer",
    "priority",
    "profile",
    "qos",
    "reservation",
    "signal",
    "sockets-per-node",
    "switches",
    "thread-spec",
    "threads-per-core",
    "time-min",
    "tmp",
    "uid",
    "wait-all-nodes",
    "wckey",
];
const ALIASES: &str = "a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir \
    e=error E=preserve-env F=nodefile G=gpus H=hold i=input J=job-name k=no-kill K=kill-on-bad-exit l=label L=licenses \
    m=distribution M=clusters n=ntasks N=nodes o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe \
    S=core-spec t=time u=unbuffered v=verbose w=nodelist W=wait x=exclude tasks-per-node=ntasks-per-node tasks=ntasks \
    workdir=chdir cpu_bind=cpu-bind";

fn known() -> impl Iterator<Item = &'static str> {
    HONOURED.into_iter().chain(MET).chain(REFUSED).chain(OTHER_FLAGS).chain(OTHERS)
}

/// One option as it was given: its full name, and its value.
pub struct Given {
    pub name: &'static str,
    pub value: Option<String>,
}

impl Given {
    /// As in Slurm, an option may be shortened to a unique prefix. `next` gives the following word.
    pub fn of(word: &str, next: impl FnOnce() -> Option<String>) -> Result<Self, String> {
        let (spelled, attached) = match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(long), _) => {
                long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)))
            }
            (_, Some(short)) if short.is_char_boundary(1) => {
                (&short[..1], Some(&short[1..]).filter(|rest| !rest.is_empty()))
            }
            _ => {
                return Err(format!(
                    "`{word}` is no option: put a value that has spaces in quotes, and none around ="
                ));
            }
        };
        let mut aliases = ALIASES.split_whitespace().filter_map(|pair| pair.split_once('='));
        let alike =
            Vec::from_iter(known().filter(|name| spelled.len() > 1 && name.starts_with(spelled)));
        let name = known()
            .find(|name| *name == spelled)
            .or(aliases.find(|(alias, _)| *alias == spelled).map(|(_, name)| name));
        let name = name.or(alike.first().copied().filter(|_| alike.len() == 1));
        let name = name.ok_or_else(|| {
            format!("`{word}` is an unknown option; {}", suggestion(spelled, known()))
        })?;
        let value = match attached {
            _ if REFUSED.contains(&name) => {
                return Err(format!(
                    "cmde cannot honour --{name}, and the job would be another without it: remove it"
                ));
            }
            Some(value) => Some(value.to_owned()),
            None if name == "nice" => Some("100".into()),
            None if MET.contains(&name) || OTHER_FLAGS.contains(&name) => None,
            None => Some(next().ok_or(format!("{word} needs a value"))?),
        };
        Ok(Self { name, value })
    }

    pub fn is_met(&self) -> bool {
        MET.contains(&self.name)
    }
}

pub fn translate(words: Vec<String>) -> Result<Directives, String> {
    let (mut directives, mut words) = (Directives::default(), words.into_iter());
    while let Some(word) = words.next() {
        if word == "hetjob" {
            return Err("cmde cannot honour hetjob: submit each part by itself".into());
        }
        let given = Given::of(&word, || words.next())?;
        match (given.name, given.value.as_deref()) {
            _ if given.is_met() => {}
            ("multi-prog", _) => return Err("--multi-prog is an option of srun: move it there".into()),
("wait", _) => directives.options.push(("wait", None)),
            ("open-mode", Some("truncate")) | ("kill-on-invalid-dep", Some("yes")) => {}
            ("open-mode", _) => return Err("cmde cannot honour --open-mode, and would overwrite the file: remove it, and put %j in the name".into()),
            ("priority", Some(value)) if value.parse::<i32>().is_ok() => directives.set("priority", value),
            (name, Some(value)) if HONOURED.contains(&name) => directives.set(name, value),
            (name, Some(value)) => directives.passed_over.push(format!("--{name}={value}")),
            (name, None) => directives.passed_over.push(format!("--{name}")),
        }
    }
    Ok(directives)
}

/// The variables of Slurm and PBS that are the same for all tasks. The executor adds the rest.
pub fn variables(
    spec: &JobSpec,
    submit_directory: &std::path::Path,
    nodes: u32,
) -> Vec<(&'static str, std::ffi::OsString)> {
    let mut variables = Vec::from(
        ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"].map(|name| (name, submit_directory.into())),
    );
    let mut add = |names: &[&'static str], value: &dyn ToString| {
        variables.extend(names.iter().map(|&name| (name, value.to_string().into())))
    };
    let (resources, ranks_per_node) = (&spec.resources, spec.ntasks().div_ceil(nodes));
    add(&["SLURM_JOB_NAME", "PBS_JOBNAME"], &spec.name);
    add(&["SLURM_JOB_ACCOUNT"], &spec.account);
    add(&["SLURM_JOB_USER", "PBS_O_LOGNAME"], &user_name());
    add(&["SLURM_SUBMIT_HOST", "PBS_O_HOST"], &cmde_transport::Member::host_name());
    add(&["SLURM_CLUSTER_NAME", "PBS_SERVER"], &"cmde");
    let partition = resources.labels.last().map_or("all".into(), |any| any.join(","));
    add(&["SLURM_JOB_PARTITION", "PBS_QUEUE", "PBS_O_QUEUE"], &partition);
    add(&["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"], &"localhost");
    add(&["SLURM_NODEID", "PBS_NODENUM"], &0);
    add(&["SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES"], &nodes);
    add(&["SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "PBS_NUM_PPN"], &ranks_per_node);
    let cores_per_node = ranks_per_node * resources.cores_per_rank;
    add(&["SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "NCPUS"], &cores_per_node);
    add(&["SLURM_CPUS_PER_TASK"], &resources.cores_per_rank);
    add(&["PBS_NP"], &spec.ntasks());
    add(&["PBS_ENVIRONMENT"], &"PBS_BATCH");
    if let Some(bytes) = resources.memory_bytes {
        add(&["SLURM_MEM_PER_NODE"], &((bytes >> 20) / u64::from(nodes)));
        let cores = spec.ntasks() * resources.cores_per_rank;
        add(&["SLURM_MEM_PER_CPU"], &((bytes >> 20) / u64::from(cores)));
    }
    if let Some(numbers) = spec.array.as_ref().map(|array| &array.numbers) {
        let first = numbers.first_from(0).unwrap_or(0);
        add(&["SLURM_ARRAY_TASK_COUNT"], &numbers.count());
        add(&["SLURM_ARRAY_TASK_MIN"], &first);
        add(&["SLURM_ARRAY_TASK_MAX"], &numbers.last().unwrap_or(0));
        let step = numbers.first_from(first + 1).map_or(1, |second| second - first);
        add(&["SLURM_ARRAY_TASK_STEP"], &step);
    }
    for (name, own) in [("PBS_O_HOME", "HOME"), ("PBS_O_PATH", "PATH"), ("PBS_O_SHELL", "SHELL")] {
        variables.extend(std::env::var_os(own).map(|value| (name, value)));
    }
    variables
}
