//! Slurm's commands as a script has them, and the variables that it expects.

pub mod hostlist;
pub mod options;
pub mod queue;
pub mod sbatch;
pub mod squeue;

use cmde_protocol::job::JobSpec;

use crate::job::resources::user_name;

/// The variables of Slurm and PBS that are the same for all tasks. The executor adds the rest.
pub fn variables(
    spec: &JobSpec,
    submit_directory: &std::path::Path,
) -> Vec<(&'static str, std::ffi::OsString)> {
    let mut variables = Vec::from(
        ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"].map(|name| (name, submit_directory.into())),
    );
    let mut add = |names: &[&'static str], value: &dyn ToString| {
        variables.extend(names.iter().map(|&name| (name, value.to_string().into())))
    };
    let (resources, nodes) = (&spec.resources, spec.nodes.as_ref().map_or(1, |nodes| nodes.count));
    add(&["SLURM_JOB_NAME", "PBS_JOBNAME"], &spec.name);
    add(&["SLURM_JOB_ACCOUNT"], &spec.account);
    add(&["SLURM_JOB_USER", "PBS_O_LOGNAME"], &user_name());
    add(&["SLURM_SUBMIT_HOST", "PBS_O_HOST"], &cmde_transport::Member::host_name());
    add(&["SLURM_CLUSTER_NAME", "PBS_SERVER"], &"cmde");
    let partition = resources.labels.last().map_or("all".into(), |any| any.join(","));
    add(&["SLURM_JOB_PARTITION", "PBS_QUEUE", "PBS_O_QUEUE"], &partition);
    add(&["SLURM_NODEID", "PBS_NODENUM"], &0);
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
