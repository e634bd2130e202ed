//! The environment that a rank starts with: its job's, and what loads libmp and tells the rank who it is.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cmde_protocol::array::task_seed;
use cmde_protocol::control::{Locality, Start};
use cmde_protocol::cpu::Features;
use cmde_protocol::devices::{self, GPU};
use cmde_protocol::job::{Bundle, CHOSEN_THREADS_VARIABLE, THREADS_VARIABLE};
use cmde_protocol::job::{PRIVATE_DIRECTORY_VARIABLE, PRIVATE_TEMPORARY, is_a_temporary_directory};
use cmde_protocol::nodes;
use cmde_protocol::step::{self, LAUNCHERS_VARIABLE};
use cmde_snapshot::Confinement;

use crate::command_line::{PRELOADS, relocate};
use crate::{Config, processor, workspace};

/// In a virtual machine, each question to the processor goes to the hypervisor.
static HOST: LazyLock<Features> = LazyLock::new(Features::of_this_host);

const PLAIN_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The user's own `BASH_ENV`, in a script.
const BASH_ENV: &str = "CMDE_BASH_ENV";

/// The names under which MPICH's and Open MPI's launchers give the rank, the number of ranks, and both
/// within the node. A wrapper reads them before it can be known which MPI its program has, so ranks get all.
const LAUNCHERS_VARIABLES: [&[&str]; 4] = [
    &["PMI_RANK", "OMPI_COMM_WORLD_RANK"],
    &["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"],
    &["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK"],
    &["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"],
];

struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    fn take(&mut self, name: &str) -> Option<OsString> {
        let taken = self.0.extract_if(.., |(known, _)| known == name).last();
        taken.map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.take(name);
        self.0.push((name.into(), value.as_ref().into()));
    }

    fn set_all(&mut self, names: &[&str], value: impl ToString) {
        names.iter().for_each(|name| self.set(name, value.to_string()));
    }

    /// Makes the variable a list of what comes `before`, what it was, and what comes `after`.
    fn surround(&mut self, name: &str, mark: &str, before: &[OsString], after: &[OsString]) {
        let own = Vec::from_iter(self.take(name));
        self.set(name, [before, &own, after].concat().join(mark.as_ref()));
    }

    /// Removes what the job has only because it was started from a script, whose workspace may be gone.
    fn leave_script(&mut self) {
        let Some(launchers) = self.take(LAUNCHERS_VARIABLE).map(PathBuf::from) else { return };
        let library = launchers.with_file_name(workspace::LIBRARY);
        for name in ["PATH", "LD_LIBRARY_PATH", "LD_PRELOAD"] {
            let Some(list) = self.take(name) else { continue };
            let kept = std::env::split_paths(&list)
                .filter(|path| *path != launchers && !path.starts_with(&library));
            self.set(name, Vec::from_iter(kept.map(OsString::from)).join(":".as_ref()));
        }
        let is_ours = |file: &OsString| *file == launchers.with_file_name(workspace::BASHRC);
        let users = self.take(BASH_ENV);
        self.take("BASH_ENV")
            .filter(|file| !is_ours(file))
            .or(users)
            .inspect(|file| self.set("BASH_ENV", file));
    }

    fn load_libmp(&mut self, start: &Start, config: &Config) {
        let root = workspace::root(start);
        // What a restored rank starts must find the library on the next host too.
        let is_loadable =
            !root.as_os_str().as_encoded_bytes().iter().any(|byte| b" :;$".contains(byte));
        let directory =
            match workspace::is_needed(start) && is_loadable && start.spec.container.is_none() {
                true => root.join(workspace::LIBRARY),
                false => config.library_directory.clone(),
            };
        // Both are needed: a program with RPATH ignores the path, and a mere preload has the real
        // library loaded beside ours. The user's preloads go first, so that profilers can wrap MPI.
        let has_libraries =
            start.spec.bundles.iter().any(|bundle| bundle.name == Bundle::LIBRARIES);
        let libraries = Vec::from_iter(has_libraries.then(|| root.join(Bundle::LIBRARIES).into()));
        self.surround("LD_LIBRARY_PATH", ":", &[directory.clone().into()], &libraries);
        self.surround("LD_PRELOAD", ":", &[], &PRELOADS.map(|name| directory.join(name).into()));
        self.bind(&directory);
    }

    /// Apptainer fails on a path that is missing, or that has one of its separators.
    fn bind(&mut self, directory: &Path) {
        if directory.is_dir()
            && !directory.as_os_str().as_encoded_bytes().iter().any(|byte| b",:".contains(byte))
        {
            self.surround("APPTAINER_BIND", ",", &[], &[directory.into()]);
        }
    }

    /// The caller's `TMPDIR` stands if the rank can use it. `/tmp` would not do, since scripts empty theirs.
    fn give_temporary_directory(&mut self, start: &Start, config: &Config) {
        let is_a_step = start.spec.step_of.is_some();
        let is_free = is_a_step || (config.loan.is_none() && start.spec.inputs.is_none());
        let is_usable = |path: &PathBuf| {
            is_free && path.is_dir() && (is_a_step || !is_a_temporary_directory(path))
        };
        if let Some(given) = self.take("TMPDIR").map(PathBuf::from).filter(is_usable) {
            return self.set("TMPDIR", given);
        }
        let make = |path: &PathBuf| {
            std::fs::DirBuilder::new().mode(0o700).create(path).is_ok() || path.is_dir()
        };
        let places = match workspace::private_directory(start) {
            Some(private) => vec![private.join(PRIVATE_TEMPORARY)],
            None => start.spec.temporary_directories(start.job),
        };
        let made = Confinement::enclose(config.confinement_of(start).as_ref(), || {
            places.into_iter().find(make)
        });
        // A confined rank with no journal has no other place.
        let own = || Path::new(&start.spec.directory).join(PRIVATE_TEMPORARY);
        let directory = made.ok().flatten().unwrap_or_else(own);
        self.set("TMPDIR", &directory);
        self.bind(&directory);
    }

    /// A step is part of its script's job.
    fn tell_identity(&mut self, Start { job, spec, incarnation, locality, world, .. }: &Start) {
        let job = spec.step_of.unwrap_or(*job);
        let (task, rank) = (job.task.unwrap_or(0), incarnation.rank);
        self.set_all(&["CMDE_JOB_ID"], job.number);
        self.set_all(&["CMDE_JOB_SEED"], spec.seed);
        self.set_all(&["CMDE_TASK_ID"], task);
        self.set_all(&["CMDE_TASK_SEED"], task_seed(spec.seed, task));
        self.set_all(&["CMDE_RANK"], rank);
        let (all, node) = (&spec.conduct.nodes, spec.conduct.nodes.get(rank.index()));
        let count =
            |ranks: &[u32], node| ranks.iter().filter(|&other| other == node).count() as u32;
        let on_node = |node| Locality {
            ranks_before: count(&all[..rank.index()], node),
            ranks_after: count(&all[rank.index() + 1..], node),
        };
        let Locality { ranks_before, ranks_after } = node.map_or(*locality, on_node);
        let values =
            [rank.0 - world.first.0, world.ranks, ranks_before, ranks_before + 1 + ranks_after];
        for (names, value) in LAUNCHERS_VARIABLES.iter().zip(values) {
            names.iter().for_each(|name| _ = self.take(name));
            spec.script().is_none().then(|| self.set_all(names, value));
        }
        if spec.script().is_some() || spec.step_of.is_some() {
            self.set_all(&["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID"], job.as_number());
            self.set_all(&["SLURM_PROCID"], rank);
            self.set_all(&["SLURM_LOCALID"], ranks_before);
            self.set_all(&["SLURM_NTASKS", "SLURM_NPROCS"], spec.ntasks());
            self.set_all(&["SLURMD_NODENAME"], nodes::name(node.copied().unwrap_or(0)));
        }
        if spec.step_of.is_some() {
            let used = std::collections::BTreeSet::from_iter(
                all.iter().copied().chain(all.is_empty().then_some(0)),
            );
            self.set_all(&["SLURM_STEP_ID", "SLURM_STEPID"], spec.conduct.step);
            self.set_all(&["SLURM_STEP_NUM_TASKS"], spec.ranks);
            self.set_all(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"], used.len());
            self.set_all(&["SLURM_STEP_NODELIST"], nodes::list(used.iter().copied()));
            let on_each =
                used.iter().map(|node| if all.is_empty() { spec.ranks } else { count(all, node) });
            self.set_all(
                &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
                nodes::write_counts(on_each),
            );
            self.set_all(
                &["SLURM_NODEID", "PBS_NODENUM"],
                used.range(..node.copied().unwrap_or(0)).count(),
            );
            self.set_all(&["SLURM_CPUS_PER_TASK"], spec.resources.cores_per_rank);
            let chosen = self.take(CHOSEN_THREADS_VARIABLE);
            if chosen.is_some_and(|chosen| self.0.contains(&(THREADS_VARIABLE.into(), chosen))) {
                self.set_all(&[THREADS_VARIABLE], spec.resources.cores_per_rank);
            }
        } else if let Some(nodes) = spec.nodes.as_ref().filter(|_| spec.script().is_some()) {
            nodes.variables().into_iter().for_each(|(names, value)| self.set_all(names, value));
        }
        if job.task.is_some() {
            self.set_all(&["SLURM_ARRAY_JOB_ID"], job.number);
            self.set_all(&["SLURM_ARRAY_TASK_ID", "PBS_ARRAYID", "PBS_ARRAY_INDEX"], task);
        }
    }

    fn tell_devices(&mut self, start: &Start) {
        for kind in std::collections::BTreeSet::from_iter(
            start.devices.iter().map(|device| devices::kind(&device.name)),
        ) {
            let own = start.devices.iter().filter(|device| devices::kind(&device.name) == kind);
            let ids = Vec::from_iter(own.map(|device| &device.id[..]));
            self.set(
                &format!("CMDE_GRES_{}", kind.to_uppercase().replace(['.', '-'], "_")),
                ids.join(","),
            );
            if kind == GPU {
                self.set_all(&["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"], ids.join(","));
                self.set_all(&["SLURM_GPUS_ON_NODE"], ids.len());
            }
        }
    }
}

/// For a rank that starts in `directory`.
pub fn of(start: &Start, config: &Config, directory: &Path) -> Vec<(OsString, OsString)> {
    let (spec, root) = (&start.spec, workspace::root(start));
    let mut environment = Environment(spec.environment.clone());
    environment.leave_script();
    environment.0.iter_mut().for_each(|(_, value)| *value = relocate(start, value));
    [PRIVATE_DIRECTORY_VARIABLE, step::VARIABLE]
        .into_iter()
        .for_each(|name| _ = environment.take(name));
    environment.load_libmp(start, config);
    environment.tell_identity(start);
    environment.tell_devices(start);
    environment.give_temporary_directory(start, config);
    if spec.script().is_some() {
        let path = environment.take("PATH").unwrap_or(PLAIN_PATH.into());
        environment.set("PATH", [root.join("bin").into(), path].join(OsStr::new(":")));
        environment.take("BASH_ENV").inspect(|users| environment.set(BASH_ENV, users));
        for (name, file) in [
            (LAUNCHERS_VARIABLE, "bin"),
            ("BASH_ENV", workspace::BASHRC),
            ("PBS_NODEFILE", "nodes"),
        ] {
            environment.set(name, root.join(file));
        }
        environment.set(step::VARIABLE, "1");
    }
    let private = workspace::private_directory(start);
    if let Some(private) = &private {
        let of_a_script =
            ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"].into_iter().filter(|_| spec.script().is_some());
        of_a_script
            .chain([PRIVATE_DIRECTORY_VARIABLE])
            .for_each(|name| environment.set(name, private));
    }
    (private.is_some() || start.directory.is_some()).then(|| environment.set("PWD", directory));
    config
        .loan
        .is_some()
        .then(|| environment.set("HOME", private.unwrap_or(spec.directory.clone().into())));
    // What the user has chosen stands.
    for (name, mask) in processor::masks(*HOST, start.cpu) {
        match name {
            "GLIBC_TUNABLES" => environment.surround(name, ":", &[mask.into()], &[]),
            _ => {
                let value = environment.take(name).unwrap_or(mask.into());
                environment.set(name, value)
            }
        }
    }
    environment.0
}
