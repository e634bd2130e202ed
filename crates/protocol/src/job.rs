//! What a user asks to have run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::array::Array;
use crate::chaos::Fault;
use crate::client::Refusal;
use crate::conduct::{Conduct, Signal};
use crate::cpu::Level;
use crate::devices::Need;
use crate::nodes::Nodes;
use crate::{JobId, Rank, limits, staging, template};

/// Names a rank's private directory to its processes.
pub const PRIVATE_DIRECTORY_VARIABLE: &str = "CMDE_PRIVATE_DIRECTORY";

/// Exit statuses that cmde itself gives.
pub mod exit_status {
    pub const USAGE: i32 = 2;
    /// `EX_TEMPFAIL`: the job is kept in its `--state`, and the same command goes on with it.
    pub const PAUSED: i32 = 75;
    /// As `timeout` gives.
    pub const TIMEOUT: i32 = 124;
    pub const GAVE_UP: i32 = 125;
    pub const NOT_EXECUTABLE: i32 = 126;
    pub const NO_PROGRAM: i32 = 127;
    /// Plus the number of a fatal signal.
    pub const SIGNAL: i32 = 128;
    /// As for a program that was ended by SIGTERM.
    pub const CANCELLED: i32 = SIGNAL + 15;
    /// As for one that was ended by SIGKILL.
    pub const OUT_OF_MEMORY: i32 = SIGNAL + 9;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// A file, and the name that the user called it by.
    File {
        path: OsString,
        name: OsString,
    },
    /// A workload inside the executor's own binary.
    Builtin(String),
    Script(Box<Script>),
    /// Each has the ranks after those of the one before. The job has no arguments of its own.
    Several(Vec<Application>),
}

impl Program {
    /// The path and the name of each file that it runs.
    pub fn files(&self) -> Vec<(&OsString, &OsString)> {
        match self {
            Self::File { path, name } => vec![(path, name)],
            Self::Several(all) => all.iter().map(|one| (&one.path, &one.name)).collect(),
            Self::Builtin(_) | Self::Script(_) => Vec::new(),
        }
    }

    pub fn files_mut(&mut self) -> Vec<(&mut OsString, &mut OsString)> {
        match self {
            Self::File { path, name } => vec![(path, name)],
            Self::Several(all) => {
                all.iter_mut().map(|one| (&mut one.path, &mut one.name)).collect()
            }
            Self::Builtin(_) | Self::Script(_) => Vec::new(),
        }
    }
}

/// One of the programs of a world.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Application {
    pub ranks: u32,
    /// `MPI_APPNUM`.
    pub number: u32,
    /// As in [`Program::File`].
    pub path: OsString,
    pub name: OsString,
    pub arguments: Vec<OsString>,
    /// From the job's own.
    pub directory: Option<OsString>,
    /// Over the job's own.
    pub environment: Vec<(OsString, OsString)>,
}

impl Application {
    /// `None` if one has no ranks.
    pub fn ranks_of(all: &[Self]) -> Option<u32> {
        all.iter().try_fold(0u32, |sum, one| (one.ranks > 0).then(|| sum.saturating_add(one.ranks)))
    }

    /// The one that has the nth rank of their world.
    pub fn of_rank(all: &[Self], mut nth: u32) -> Option<&Self> {
        all.iter().find(|one| nth.checked_sub(one.ranks).map(|rest| nth = rest).is_none())
    }
}

/// A batch script, as it was at submission. It runs as one rank, and holds slots for its steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub name: OsString,
    pub interpreter: OsString,
    /// The rest of its `#!` line.
    pub option: Option<OsString>,
    pub text: Vec<u8>,
    /// How many ranks its steps may have at one time.
    pub ranks: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub cores_per_rank: u32,
    pub is_pinned: bool,
    /// Of all its ranks together.
    pub memory_bytes: Option<u64>,
    pub time_ms: Option<u64>,
    /// An executor must have one label of each list.
    pub labels: Vec<Vec<String>>,
    #[serde(default)]
    pub devices: Option<Need>,
}

impl Default for Resources {
    fn default() -> Self {
        let labels = Vec::new();
        Self {
            cores_per_rank: 1,
            is_pinned: false,
            memory_bytes: None,
            time_ms: None,
            labels,
            devices: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum After {
    Ok,
    NotOk,
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub after: After,
    pub job: JobId,
}

/// When a job may start, and how it is ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// In milliseconds since 1970.
    pub begin_ms: Option<u64>,
    /// It is suspended at its submission.
    pub is_held: bool,
    /// It waits for the account's earlier jobs of its name.
    pub is_singleton: bool,
    /// A signal, and how long before the time limit it is sent.
    pub warning: Option<(Signal, u64)>,
    pub grace_ms: Option<u64>,
    /// It is kept in a `--state`, where it waits for its command to be given again.
    pub is_kept: bool,
}

impl Terms {
    pub fn grace_ms(&self) -> u64 {
        self.grace_ms.unwrap_or(limits::DEFAULT_GRACE_MS)
    }
}

/// A directory that has travelled with a job, and lies in each rank's workspace under this name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub name: String,
    /// The path that the job's command and environment know it by.
    pub origin: OsString,
}

impl Bundle {
    pub const ENVIRONMENT: &str = "environment";
    pub const LIBRARIES: &str = "libraries";

    /// The name of its archive among the job's inputs.
    pub fn archive(&self) -> OsString {
        format!(".cmde-bundle-{}", self.name).into()
    }
}

/// What one incarnation has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_ms: u64,
    pub memory_bytes: u64,
    pub peak_bytes: u64,
}

/// How a process is started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    /// `argv[0]`.
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// Ranks of one executor read each other's messages from shared memory.
    Auto,
    /// Every message is delivered from its channel memory.
    Channel,
}

/// Which ranks go back together. Messages between such ranks are not logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    /// Ranks of one executor join when logging between them is dear.
    Auto,
    Rank,
    /// The ranks that start on one executor.
    Executor,
    Job,
}

impl Recovery {
    /// The library in its images knows no groups.
    fn of_the_first_release() -> Self {
        Self::Rank
    }
}

/// What follows a replay that does not repeat what had been done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDivergence {
    Restart,
    Fail,
    Ignore,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub program: Program,
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    pub environment: Vec<(OsString, OsString)>,
    pub ranks: u32,
    pub route: Route,
    #[serde(default = "Recovery::of_the_first_release")]
    pub recovery: Recovery,
    pub checkpoint_every_ms: Option<u64>,
    pub savepoint_every_ms: Option<u64>,
    pub on_divergence: OnDivergence,
    pub channel_copies: u32,
    pub log_quota_bytes: u64,
    pub cpu_level: Level,
    /// Where what its ranks do to files is kept for an undo. `None` if files stay as they are.
    pub journal: Option<OsString>,
    pub chaos: Vec<Fault>,
    pub chaos_seed: u64,
    /// The submitter stays: it feeds standard input, and the job is cancelled if it goes.
    pub attached: bool,
    /// Whose share of the cluster it uses.
    pub account: String,
    /// Among that account's jobs, the highest goes first.
    pub priority: i32,
    pub seed: u64,
    /// Its ranks' random bytes follow from this, so that they come again in a replay. Zeros if it was
    /// submitted to the first release.
    #[serde(default)]
    pub entropy: [u8; 32],
    /// BLAKE3 of the program's file at submission, in hexadecimal.
    pub program_hash: Option<String>,
    pub resources: Resources,
    pub dependencies: Vec<Dependency>,
    pub array: Option<Array>,
    /// For a step, the script's job.
    pub step_of: Option<JobId>,
    /// The files that standard output and error are copied to, as patterns from `directory`.
    pub transcript: Option<[OsString; 2]>,
    /// If set, each rank runs in a private directory that begins with these files.
    pub inputs: Option<Vec<staging::File>>,
    /// Patterns of the files that it makes. With none, all come back from a private directory.
    pub outputs: Vec<String>,
    /// The start of a path that is this job's alone, and the same on every executor.
    pub scratch: OsString,
    /// Its executors may keep libmp in different places, so it is reached by way of `scratch`.
    pub roams: bool,
    /// The Apptainer image that its ranks run in, from their directory.
    pub container: Option<OsString>,
    /// `MPI_UNIVERSE_SIZE`, if that is more than its ranks.
    #[serde(default)]
    pub universe_size: Option<u32>,
    /// The cluster is this job's alone, so the ranks that it spawns need no slots.
    #[serde(default)]
    pub oversubscribes: bool,
    #[serde(default)]
    pub conduct: Conduct,
    #[serde(default)]
    pub terms: Terms,
    /// Only a script and its steps have them.
    #[serde(default)]
    pub nodes: Option<Nodes>,
    #[serde(default)]
    pub bundles: Vec<Bundle>,
    /// The submitter's name on its host.
    #[serde(default)]
    pub user: Option<String>,
}

pub const THREADS_VARIABLE: &str = "OMP_NUM_THREADS";
/// What cmde has set that to for a script. While the two agree, each step gets its own value.
pub const CHOSEN_THREADS_VARIABLE: &str = "CMDE_OMP_NUM_THREADS";

const TEMPORARY_ENDING: &str = "-tmp";
/// The `TMPDIR` in a private directory.
pub const PRIVATE_TEMPORARY: &str = ".cmde-tmp";

/// Whether it is the `TMPDIR` that some job has been given.
pub fn is_a_temporary_directory(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(".cmde-") && name.ends_with(TEMPORARY_ENDING)
}

/// Every executor lets a job make its workspaces in these.
pub const USUAL_SCRATCH: [&str; 2] = ["/tmp", "/var/tmp"];

impl JobSpec {
    /// A job with every option at its default.
    pub fn new(name: String, program: Program, ranks: u32) -> Self {
        Self {
            name,
            program,
            arguments: Vec::new(),
            directory: "/".into(),
            environment: Vec::new(),
            ranks,
            route: Route::Auto,
            recovery: Recovery::Auto,
            checkpoint_every_ms: None,
            savepoint_every_ms: None,
            on_divergence: OnDivergence::Restart,
            channel_copies: 2,
            log_quota_bytes: limits::DEFAULT_LOG_QUOTA_BYTES,
            cpu_level: Level::Common,
            journal: None,
            chaos: Vec::new(),
            chaos_seed: 0,
            attached: false,
            account: String::new(),
            priority: 0,
            seed: 0,
            entropy: [0; 32],
            program_hash: None,
            resources: Resources::default(),
            dependencies: Vec::new(),
            array: None,
            step_of: None,
            transcript: None,
            inputs: None,
            outputs: Vec::new(),
            scratch: OsString::new(),
            roams: false,
            container: None,
            universe_size: None,
            oversubscribes: false,
            conduct: Conduct::default(),
            terms: Terms::default(),
            nodes: None,
            bundles: Vec::new(),
            user: None,
        }
    }

    pub fn script(&self) -> Option<&Script> {
        if let Program::Script(script) = &self.program { Some(script) } else { None }
    }

    /// The arguments of all its programs.
    pub fn all_arguments(&self) -> impl Iterator<Item = &OsString> {
        let several = if let Program::Several(all) = &self.program { &all[..] } else { &[] };
        self.arguments.iter().chain(several.iter().flat_map(|one| &one.arguments))
    }

    pub fn all_arguments_mut(&mut self) -> impl Iterator<Item = &mut OsString> {
        let several =
            if let Program::Several(all) = &mut self.program { &mut all[..] } else { &mut [] };
        self.arguments.iter_mut().chain(several.iter_mut().flat_map(|one| &mut one.arguments))
    }

    /// The ranks that it needs room for: its own, or those of a script's steps.
    pub fn ntasks(&self) -> u32 {
        self.script().map_or(self.ranks, |script| script.ranks)
    }

    /// How many ranks its steps have by default, or it has itself.
    pub fn all_tasks(&self) -> u32 {
        self.nodes
            .as_ref()
            .filter(|_| self.script().is_some())
            .map_or(self.ntasks(), Nodes::all_tasks)
    }

    /// Holds a script's nodes each as one piece if they are whole executors or have devices, and otherwise task by task.
    pub fn hold_nodes(&mut self, nodes: Nodes) {
        let Program::Script(script) = &mut self.program else { return };
        (script.ranks, self.resources.cores_per_rank) =
            match nodes.whole.is_some() || self.resources.devices.is_some() {
                true => (nodes.count, nodes.cores_on(0)),
                false => (nodes.tasks, nodes.cores_per_task),
            };
        self.nodes = Some(nodes);
    }

    /// Makes a script's whole nodes as large as the executors with these slots allow.
    pub fn take_whole_nodes(&mut self, mut slots: Vec<u32>) {
        let Some(nodes) = self.nodes.clone().filter(|nodes| nodes.whole.is_some()) else { return };
        slots.sort_unstable_by(|one, other| other.cmp(one));
        // With too few executors, the nodes share those that there are.
        let fits =
            |&cores: &u32| slots.iter().map(|slots| slots / cores).sum::<u32>() >= nodes.count;
        let cores = (1..=slots.first().copied().unwrap_or(1)).rfind(fits).unwrap_or(1);
        self.hold_nodes(Nodes { whole: Some(cores), ..nodes });
    }

    /// The places for the job's own `TMPDIR`, best first: beside its journal, which all executors share, and on each host.
    pub fn temporary_directories(&self, id: JobId) -> Vec<PathBuf> {
        let scratch = Path::new(&self.scratch);
        let Some(token) = scratch.file_name() else { return Vec::new() };
        let name = format!(".{}-{}{TEMPORARY_ENDING}", token.display(), self.step_of.unwrap_or(id));
        let shared =
            self.journal.as_ref().and_then(|journal| Path::new(journal).ancestors().nth(2));
        shared.into_iter().chain(scratch.parent()).map(|place| place.join(&name)).collect()
    }

    /// The directory that an executor makes for a rank's script and private files.
    pub fn workspace(&self, id: JobId, rank: Rank) -> PathBuf {
        let mut path = self.scratch.clone();
        path.push(format!("-{id}-{rank}"));
        path.into()
    }

    /// The names in `transcript`, for this job or task.
    pub fn transcript_names(&self, id: JobId) -> Option<[OsString; 2]> {
        let name = |pattern: &OsString| {
            template::output_name(pattern, id, self, None).unwrap_or_else(|_| pattern.clone())
        };
        self.transcript.as_ref().map(|patterns| patterns.each_ref().map(name))
    }

    /// The program and its arguments, as the user gave them.
    pub fn command(&self) -> Vec<String> {
        let program = match &self.program {
            Program::File { name, .. } => name.clone(),
            Program::Builtin(name) => format!("builtin:{name}").into(),
            Program::Script(script) => script.name.clone(),
            Program::Several(all) => {
                let words = |one: &Application| {
                    let start =
                        [":".into(), "-n".into(), one.ranks.to_string().into(), one.name.clone()];
                    start.into_iter().chain(one.arguments.clone())
                };
                let words = all.iter().flat_map(words).skip(1);
                return words.map(|word| word.to_string_lossy().into_owned()).collect();
            }
        };
        let words = [&program].into_iter().chain(&self.arguments);
        words.map(|word| word.to_string_lossy().into_owned()).collect()
    }

    fn check_queueing(&self) -> Result<(), String> {
        self.array.iter().try_for_each(Array::check)?;
        let inputs = self.inputs.as_deref().unwrap_or_default();
        staging::check(inputs).map_err(|cause| format!("the inputs cannot be sent: {cause}"))?;
        let is_named_well = |bundle: &Bundle| {
            [Bundle::ENVIRONMENT, Bundle::LIBRARIES].contains(&&bundle.name[..])
                && !bundle.origin.is_empty()
        };
        if !self.nodes.iter().all(Nodes::is_sound) || !self.bundles.iter().all(is_named_well) {
            return Err(format!(
                "a job needs at least one task for each node, and may have {} of either",
                limits::RANKS
            ));
        } else if self.inputs.is_some() && self.transcript.is_some() && self.conduct.appends {
            return Err("output from a private directory cannot be appended to a file here: drop --open-mode and put %j in the name, or use `--files shared`".into());
        }
        for pattern in self.transcript.iter().flatten().chain(self.conduct.streams.iter().flatten())
        {
            template::output_name(pattern, JobId::default(), self, None).map_err(|letter| {
                format!("%{letter} in {} stands for nothing: use %j, %A, %a, %x or %u, or %% for a percent sign", pattern.display())
            })?;
        }
        if !(1..=limits::RANKS).contains(&self.resources.cores_per_rank) {
            return Err(format!("--cpus-per-task must be 1 to {}", limits::RANKS));
        }
        if self.dependencies.len() > limits::DEPENDENCIES {
            let most = limits::DEPENDENCIES;
            return Err(format!("a job may depend on {most} others: make those an array"));
        }
        Ok(())
    }

    pub fn check(&self) -> Result<(), Refusal> {
        self.check_limits()?;
        self.chaos.iter().try_for_each(|fault| fault.check_ranks(self.all_tasks()))
    }

    fn check_limits(&self) -> Result<(), String> {
        let ranks = self.ntasks();
        if !(1..=limits::RANKS).contains(&ranks) || !(1..=ranks).contains(&self.ranks) {
            return Err(format!("a job needs 1 to {} ranks: change -n {ranks}", limits::RANKS));
        }
        if matches!(&self.program, Program::Several(all) if Application::ranks_of(all) != Some(ranks))
        {
            return Err(format!(
                "the job's programs must share out its {ranks} ranks, with at least one each"
            ));
        }
        let mut names = self.resources.labels.iter().flatten().chain([&self.name, &self.account]);
        if names.any(|name| name.len() > limits::NAME_BYTES) {
            return Err(format!(
                "a job's name may have {} bytes, and so may its account and partition: choose a shorter one",
                limits::NAME_BYTES
            ));
        }
        self.check_queueing()?;
        if self.route == Route::Channel && self.recovery != Recovery::Rank {
            return Err(
                "--route channel logs every message, so it needs --recovery rank: leave one of them out"
                    .into(),
            );
        }
        if self.log_quota_bytes < limits::MIN_LOG_QUOTA_BYTES {
            let least = limits::MIN_LOG_QUOTA_BYTES >> 20;
            return Err(format!("--log-quota must be at least {least}M"));
        }
        if self.checkpoint_every_ms == Some(0) {
            return Err("--checkpoint-every must be at least 1ms".into());
        }
        if self.savepoint_every_ms == Some(0) {
            return Err("--savepoint-every must be at least 1ms".into());
        }
        if !(1..=limits::CHANNEL_COPIES).contains(&self.channel_copies) {
            return Err(format!("--channel-copies must be 1 to {}", limits::CHANNEL_COPIES));
        }
        if self.chaos.len() > limits::FAULTS {
            let most = limits::FAULTS;
            return Err(format!("a job takes at most {most} faults: use /every for many"));
        }
        Ok(())
    }
}
