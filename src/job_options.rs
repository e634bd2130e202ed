//! The options that `run` and `submit` share, and the job that they describe.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use cmde_protocol::chaos::{self, Fault};
use cmde_protocol::cpu::{Features, Level};
use cmde_protocol::job::{JobSpec, OnDivergence, Program, Route, exit_status};
use cmde_workloads::Workload;
use nix::unistd::{AccessFlags, access};

use crate::foreign;
use crate::outcome::{failure, usage};

/// The directory of jobs' journals, which goes with the last of them.
pub const JOURNALS: &str = ".cmde-journal";

#[derive(Args)]
pub struct JobOptions {
    /// How many ranks to start (-np works too)
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    ranks: u32,
    /// How often each rank's image is taken [default: by what images cost and how often faults come]
    #[arg(long, value_name = "DURATION", value_parser = chaos::milliseconds)]
    checkpoint_every: Option<u64>,
    /// How often all ranks are saved together [default: 30s, or less often if that would cost over 1%]
    #[arg(long, value_name = "DURATION", value_parser = chaos::milliseconds)]
    savepoint_every: Option<u64>,
    /// How many channel memories hold each rank's log: 1, 2 or 3
    #[arg(long, value_name = "N", default_value_t = 2)]
    channel_copies: u32,
    /// What follows a replay that does not repeat what had been done
    #[arg(long, value_enum, value_name = "WHAT", default_value_t = DivergenceOption::Restart)]
    on_divergence: DivergenceOption,
    /// How messages reach ranks of the same executor
    #[arg(long, value_enum, default_value_t = RouteOption::Auto)]
    route: RouteOption,
    /// The size of a rank's log at which sends to it wait for their receives
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "1G")]
    log_quota: u64,
    /// How much of its processor a rank uses: common (to all executors), host, or a level such as x86-64-v3
    #[arg(long, value_name = "LEVEL", value_parser = cpu_level, default_value = "common")]
    cpu_level: Level,
    /// Where what is needed to take files back is kept, which all executors must share [default: a local cluster's directory, or else this one]
    #[arg(long, value_name = "DIR")]
    journal: Option<PathBuf>,
    /// Leave files as they are at a restore
    #[arg(long, conflicts_with = "journal")]
    no_journal: bool,
    /// Faults to inject, such as kill:rank=1@2s or kill:executor/every=3s; repeat it or use commas
    #[arg(long, value_name = "SPEC", value_delimiter = ',')]
    chaos: Vec<Fault>,
    /// Decides the random choices of --chaos
    #[arg(long, value_name = "N", default_value_t = 0)]
    chaos_seed: u64,
    /// The job's name [default: the program's]
    #[arg(long, value_name = "NAME")]
    job_name: Option<String>,
    /// For mpiexec's -env
    #[arg(long, hide = true, value_parser = setting)]
    set_env: Vec<(OsString, OsString)>,
    /// A program, or builtin:laplace, builtin:pi, builtin:detector or builtin:doublet, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RouteOption {
    /// Through shared memory, while they are logged
    Auto,
    /// From their channel memory, like all others
    Channel,
}

#[derive(Clone, Copy, ValueEnum)]
enum DivergenceOption {
    /// All ranks go back to the newest savepoint, or the start
    Restart,
    /// The job fails, with status 125
    Fail,
    /// The job goes on with a warning, and its result may be wrong
    Ignore,
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .map_err(|_| format!("`{text}` is not a size such as 300M or 2G"))
}

fn cpu_level(text: &str) -> Result<Level, String> {
    match text {
        "common" => Ok(Level::Common),
        "host" => Ok(Level::AtMost(Features::ALL)),
        level => level
            .parse()
            .map(Level::AtMost)
            .map_err(|levels| format!("use common, host or a level; {levels}")),
    }
}

fn setting(text: &str) -> Result<(OsString, OsString), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

impl JobOptions {
    /// The job, to run in this directory with this environment.
    pub fn into_spec(self) -> Result<JobSpec> {
        let directory = std::env::current_dir()
            .context("cannot tell the current directory: change to one that exists")?;
        let (name, arguments) = self.command.split_first().expect("clap requires one");
        let (default_name, program) =
            match name.to_str().and_then(|name| name.strip_prefix("builtin:")) {
                Some(workload) => (workload.to_owned(), builtin(workload, arguments)?),
                None => {
                    let short =
                        Path::new(name).file_name().unwrap_or(name).to_string_lossy().into_owned();
                    (
                        short,
                        Program::File {
                            path: find_program(name, &directory)?.into(),
                            name: name.clone(),
                        },
                    )
                }
            };
        // One that is only a name is given its place when the cluster is known.
        let journal = self
            .journal
            .map(|base| directory.join(base).join(JOURNALS))
            .unwrap_or_default()
            .join(cmde_transport::random().to_string());
        let spec = JobSpec {
            cpu_level: self.cpu_level,
            journal: (!self.no_journal).then(|| journal.into()),
            arguments: arguments.to_vec(),
            directory: directory.into(),
            environment: std::env::vars_os()
                .chain(self.set_env)
                .collect::<BTreeMap<_, _>>()
                .into_iter()
                .collect(),
            route: match self.route {
                RouteOption::Auto => Route::Auto,
                RouteOption::Channel => Route::Channel,
            },
            checkpoint_every_ms: self.checkpoint_every,
            savepoint_every_ms: self.savepoint_every,
            channel_copies: self.channel_copies,
            on_divergence: match self.on_divergence {
                DivergenceOption::Restart => OnDivergence::Restart,
                DivergenceOption::Fail => OnDivergence::Fail,
                DivergenceOption::Ignore => OnDivergence::Ignore,
            },
            log_quota_bytes: self.log_quota,
            chaos: self.chaos,
            chaos_seed: self.chaos_seed,
            ..JobSpec::new(self.job_name.unwrap_or(default_name), program, self.ranks)
        };
        spec.check().map_err(usage)?;
        Ok(spec)
    }
}

/// Checks the options here, so that a mistake is told once and not by every rank.
fn builtin(workload: &str, arguments: &[OsString]) -> Result<Program> {
    if !Workload::NAMES.contains(&workload) {
        return Err(failure(
            exit_status::NO_PROGRAM,
            format!("there is no builtin:{workload}: use one of {}", Workload::NAMES.join(", ")),
        ));
    }
    if let Err(error) =
        Workload::from_words([workload.into()].into_iter().chain(arguments.iter().cloned()))
    {
        error.exit();
    }
    Ok(Program::Builtin(workload.into()))
}

/// As a shell would, but a bare name may also be in the current directory, as under mpiexec.
fn find_program(name: &OsStr, directory: &Path) -> Result<PathBuf> {
    let is_bare = !name.as_encoded_bytes().contains(&b'/');
    let search = std::env::var_os("PATH").filter(|_| is_bare);
    let places = search.iter().flat_map(std::env::split_paths).chain([PathBuf::new()]);
    let present: Vec<PathBuf> = places
        .map(|place| directory.join(place).join(name))
        .filter(|path| !name.is_empty() && path.exists())
        .collect();
    if let Some(path) =
        present.iter().find(|path| path.is_file() && access(*path, AccessFlags::X_OK).is_ok())
    {
        return match foreign::static_mpi(path) {
            None => Ok(path.clone()),
            Some(library) => Err(failure(
                exit_status::NOT_EXECUTABLE,
                format!(
                    "{} has {library} linked into it statically, so cmde cannot stand in for it: link it again with `cmde cc`, or dynamically against MPICH",
                    name.display()
                ),
            )),
        };
    }
    let name = name.display();
    Err(match present.first() {
        Some(path) if path.is_dir() => {
            failure(exit_status::NOT_EXECUTABLE, format!("{name} is a directory: name a program"))
        }
        Some(_) => failure(
            exit_status::NOT_EXECUTABLE,
            format!("{name} is not executable: use `chmod +x`, or put its interpreter before it"),
        ),
        None if is_bare => failure(
            exit_status::NO_PROGRAM,
            format!("there is no program {name}, here or on the PATH"),
        ),
        None => {
            failure(exit_status::NO_PROGRAM, format!("there is no program {name}: check the path"))
        }
    })
}
