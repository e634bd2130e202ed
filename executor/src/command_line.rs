//! The command line and environment that a rank starts with.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use cmde_protocol::array::task_seed;
use cmde_protocol::control::Start;
use cmde_protocol::cpu::Features;
use cmde_protocol::job::{JobSpec, Launch, PRIVATE_DIRECTORY_VARIABLE, Program, exit_status};
use cmde_protocol::step;
use nix::errno::Errno;

use crate::{Config, container, processor, workspace};

/// The hidden command of the `cmde` binary that runs a built-in workload.
pub const BUILTIN_COMMAND: &str = "builtin";
/// libmp, and the stubs that answer to the names of Open MPI's libraries.
pub const PRELOADS: [&str; 3] = ["libmpi.so.12", "libmpi.so.40", "libmpi_mpifh.so.40"];
const PLAIN_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub fn describe(start: &Start, config: &Config) -> Launch {
    let inner = on_the_host(start, config);
    let (Some(image), Some(apptainer)) = (&start.spec.container, &config.apptainer) else {
        return inner;
    };
    let mut launch = container::enter(inner, apptainer, image, &config.library_directory);
    // Elsewhere, each incarnation that is killed would leave a copy of the image behind.
    launch.environment.retain(|(name, _)| name != "APPTAINER_TMPDIR");
    launch.environment.push(("APPTAINER_TMPDIR".into(), workspace::root(start).into()));
    launch
}

fn on_the_host(start: &Start, config: &Config) -> Launch {
    let spec = &start.spec;
    let (root, private) = (workspace::root(start), workspace::private_directory(start));
    // What a restored rank starts must find the library on the next host too.
    let is_loadable =
        !root.as_os_str().as_encoded_bytes().iter().any(|byte| b" :;$".contains(byte));
    let library_directory: &Path =
        &match workspace::is_needed(start) && is_loadable && spec.container.is_none() {
            true => root.join(workspace::LIBRARY),
            false => config.library_directory.clone(),
        };
    let directory = private.clone().unwrap_or(spec.directory.clone().into());
    let (program, name, mut arguments) = match &spec.program {
        // One that was sent with the job has a relative path.
        Program::File { path, name } => (directory.join(path).into(), name.clone(), Vec::new()),
        Program::Several(_) => unreachable!("the dispatcher gives each rank its own"),
        Program::Script(script) => {
            let arguments = script.option.iter().cloned().chain([root.join("script").into()]);
            (script.interpreter.clone(), script.interpreter.clone(), arguments.collect())
        }
        // Still this binary if its file has been replaced.
        Program::Builtin(workload) => {
            ("/proc/self/exe".into(), "cmde".into(), vec![BUILTIN_COMMAND.into(), workload.into()])
        }
    };
    arguments.extend(spec.arguments.iter().cloned());

    let mut environment = spec.environment.clone();
    let mut take = |name: &str| {
        let place = environment.iter().position(|(known, _)| known == name)?;
        Some(environment.remove(place).1).filter(|value| !value.is_empty())
    };
    let joined_by = |mark: &str, parts: &[Option<OsString>]| {
        parts.iter().flatten().cloned().collect::<Vec<_>>().join(mark.as_ref())
    };
    let joined = |parts: [Option<OsString>; 2]| joined_by(":", &parts);
    // Both are needed: a program with RPATH ignores the path, and a mere preload has the real
    // library loaded beside ours. The user's preloads go first, so that profilers can wrap MPI.
    let path = joined([Some(library_directory.into()), take("LD_LIBRARY_PATH")]);
    let libraries = PRELOADS.map(|name| Some(library_directory.join(name).into()));
    let preload = joined([take("LD_PRELOAD"), Some(joined_by(":", &libraries))]);
    let mut ours = vec![("LD_LIBRARY_PATH", path), ("LD_PRELOAD", preload)];
    ours.extend(identity(start).into_iter().map(|(name, value)| (name, value.into())));
    if spec.script().is_some() {
        let theirs = take("PATH").or(Some(PLAIN_PATH.into()));
        ours.push(("PATH", joined([Some(root.join("bin").into()), theirs])));
        ours.extend([("PBS_NODEFILE", root.join("nodes").into()), (step::VARIABLE, "1".into())]);
    }
    for name in [PRIVATE_DIRECTORY_VARIABLE, "PWD", "SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"] {
        let is_wanted =
            name == PRIVATE_DIRECTORY_VARIABLE || name == "PWD" || spec.script().is_some();
        ours.extend(private.clone().filter(|_| is_wanted).map(|path| (name, path.into())));
    }
    if config.loan.is_some() {
        ours.extend(["HOME", "TMPDIR"].map(|name| (name, directory.clone().into())));
    }
    // Apptainer fails on a path that is missing, or that has one of its separators.
    let can_bind = |path: &&Path| {
        path.is_dir()
            && !path.as_os_str().as_encoded_bytes().iter().any(|byte| b",:".contains(byte))
    };
    let library = Some(library_directory).filter(can_bind).map(OsString::from);
    ours.push(("APPTAINER_BIND", joined_by(",", &[take("APPTAINER_BIND"), library])));
    for (name, mask) in processor::masks(Features::of_this_host(), start.cpu) {
        // What the user has chosen stands.
        let value = match name {
            "GLIBC_TUNABLES" => joined([Some(mask.into()), take(name)]),
            _ => take(name).unwrap_or(mask.into()),
        };
        ours.push((name, value));
    }
    environment.retain(|(name, _)| {
        let inherited = [PRIVATE_DIRECTORY_VARIABLE, step::VARIABLE];
        let launchers = LAUNCHERS_VARIABLES.into_iter().flatten();
        inherited.iter().chain(launchers).all(|other| name != other)
            && ours.iter().all(|(our_name, _)| name != our_name)
    });
    environment.extend(ours.into_iter().map(|(name, value)| (name.into(), value)));
    let directory = start.directory.as_ref().map_or(directory.clone(), |own| directory.join(own));
    if let Some((_, value)) =
        environment.iter_mut().find(|(name, _)| name == "PWD" && start.directory.is_some())
    {
        *value = directory.clone().into();
    }
    Launch { program, name, arguments, environment, directory: directory.into() }
}

/// The names under which MPICH's and Open MPI's launchers give the rank, the number of ranks, and both
/// within the host. A wrapper reads them before it can be known which MPI its program has, so ranks get all.
const LAUNCHERS_VARIABLES: [&[&str]; 4] = [
    &["PMI_RANK", "OMPI_COMM_WORLD_RANK"],
    &["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"],
    &["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK"],
    &["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"],
];

/// Who the rank is. A step is part of its script's job.
fn identity(
    Start { job, spec, incarnation, locality, world, .. }: &Start,
) -> Vec<(&'static str, String)> {
    let job = spec.step_of.unwrap_or(*job);
    let (task, rank) = (job.task.unwrap_or(0), incarnation.rank.to_string());
    let mut variables = vec![
        ("CMDE_JOB_ID", job.number.to_string()),
        ("CMDE_JOB_SEED", spec.seed.to_string()),
        ("CMDE_TASK_ID", task.to_string()),
        ("CMDE_TASK_SEED", task_seed(spec.seed, task).to_string()),
        ("CMDE_RANK", rank.clone()),
    ];
    let mut add = |names: &[&'static str], value: String| {
        variables.extend(names.iter().map(|&name| (name, value.clone())))
    };
    if spec.script().is_none() {
        let local_ranks = locality.ranks_before + 1 + locality.ranks_after;
        let values =
            [incarnation.rank.0 - world.first.0, world.ranks, locality.ranks_before, local_ranks];
        LAUNCHERS_VARIABLES
            .iter()
            .zip(values)
            .for_each(|(names, value)| add(names, value.to_string()));
    }
    if spec.script().is_some() || spec.step_of.is_some() {
        add(&["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID"], job.as_number().to_string());
        add(&["SLURM_PROCID", "SLURM_LOCALID"], rank);
        add(&["SLURM_NTASKS", "SLURM_NPROCS"], spec.ntasks().to_string());
    }
    if job.task.is_some() {
        add(&["SLURM_ARRAY_JOB_ID"], job.number.to_string());
        add(&["SLURM_ARRAY_TASK_ID", "PBS_ARRAYID", "PBS_ARRAY_INDEX"], task.to_string());
    }
    variables
}

/// The rank's process id in its namespace. Programs name files and seed generators by it, so it is
/// the same in each incarnation, and another for each rank.
pub fn process_id(start: &Start) -> i32 {
    // Linux gives no id below 300 twice, and many hosts none above 32767.
    const IDS: std::ops::Range<u64> = 300..32_300;
    const ROOM_FOR_THREADS: u64 = 31;
    let job = blake3::hash(format!("{} {:?}", start.job, start.spec.journal).as_bytes());
    let offset = u64::from(u16::from_le_bytes([job.as_bytes()[0], job.as_bytes()[1]]));
    let place = offset + ROOM_FOR_THREADS * u64::from(start.incarnation.rank.0);
    (IDS.start + place % (IDS.end - IDS.start)) as i32
}

/// The exit status and the message for a program that could not be started.
pub fn explain_failure(spec: &JobSpec, error: &io::Error) -> (i32, String) {
    let program = match &spec.program {
        Program::File { path, .. } => path.display().to_string(),
        Program::Builtin(name) => format!("builtin:{name}"),
        Program::Script(script) => script.interpreter.display().to_string(),
        Program::Several(_) => spec.name.clone(),
    };
    let directory = Path::new(&spec.directory);
    match error.kind() {
        _ if spec.inputs.is_none() && !directory.is_dir() => (
            exit_status::GAVE_UP,
            format!("an executor cannot see the directory {}: share it, or submit the job with `--files private`", directory.display()),
        ),
        _ if [Errno::EMFILE, Errno::EINVAL].iter().any(|&errno| error.raw_os_error() == Some(errno as i32)) => {
            (exit_status::GAVE_UP, "an executor has too few descriptors: raise its `ulimit -n` to 1024, or 16 for each rank if that is more".into())
        }
        io::ErrorKind::NotFound => (
            exit_status::NO_PROGRAM,
            format!("an executor cannot find {program}, or the interpreter that it names"),
        ),
        _ => (exit_status::NOT_EXECUTABLE, format!("cannot execute {program}: {error}")),
    }
}
