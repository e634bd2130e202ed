//! From what `submit` is given to a job. A job file and a script's directives become options, which
//! those of the command line then override.

pub mod job;
mod job_file;
pub mod launch;
mod options;
mod pbs;
mod rows;
mod script;
pub mod slurm;
pub mod submission;
mod sweep;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use cmde_client::outcome::usage;
use cmde_client::{ClusterOption, home, text};
use cmde_protocol::array::{Axis, sweep_variable};
use cmde_protocol::devices::{Amount, Need};
use cmde_protocol::job::{JobSpec, Script};
use options::BatchOptions;
use sweep::placeholders;

use crate::job::JobOptions;
use crate::job::setting;
use crate::job::several;

#[derive(Parser)]
#[command(
    args_override_self = true,
    override_usage = "cmde submit [OPTIONS] JOB.toml\n       cmde submit [OPTIONS] SCRIPT [ARGS]...\n       cmde submit [OPTIONS] [-n N] PROGRAM [ARGS]..."
)]
pub struct Arguments {
    #[command(flatten)]
    pub cluster: ClusterOption,
    #[command(flatten)]
    pub batch: BatchOptions,
    #[command(flatten)]
    pub job: JobOptions,
}

/// An option that a line of a file stands for.
#[derive(Debug, PartialEq)]
struct Setting {
    line: usize,
    word: String,
}

impl Setting {
    fn new(line: usize, option: &str, value: impl AsRef<str>) -> Self {
        Self { line, word: format!("--{option}={}", value.as_ref()) }
    }

    fn flag(line: usize, option: &str) -> Self {
        Self { line, word: format!("--{option}") }
    }
}

/// What a job file or a script says.
#[derive(Default)]
struct Source {
    settings: Vec<Setting>,
    command: Vec<String>,
    sweep: Vec<Axis>,
    script: Option<Script>,
    is_for_pbs: bool,
}

fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Arguments, String> {
    Arguments::try_parse_from(["cmde submit".into()].into_iter().chain(words)).map_err(|error| {
        let text = error.to_string();
        text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })
}

impl Source {
    /// Parses this file's options followed by the `given` ones, which so override them.
    fn merge(&self, path: &Path, given: &[OsString]) -> Result<Arguments> {
        let own = self.settings.iter().map(|setting| OsString::from(&setting.word));
        parse(own.chain(given.iter().cloned())).map_err(|cause| {
            let at_fault =
                |setting: &Setting| Some((setting.line, parse([(&setting.word).into()]).err()?));
            match self.settings.iter().find_map(at_fault) {
                Some((line, cause)) => text::mistake(path, line, cause),
                None => usage(cause),
            }
        })
    }
}

/// `arguments` were parsed from `words`. With `--chdir`, this changes the process's directory.
pub fn describe(mut arguments: Arguments, words: &[OsString]) -> Result<(Arguments, JobSpec)> {
    let command = arguments.job.command.clone();
    let path = PathBuf::from(command.first().cloned().unwrap_or_default());
    let source = match &arguments.batch.wrap {
        Some(_) if !command.is_empty() => {
            return Err(usage(
                "--wrap takes the place of a program: put all of the code in its quotes",
            ));
        }
        Some(code) => {
            arguments.job.command = vec!["wrap".into()];
            Source { script: Some(script::wrap(code)), ..Source::default() }
        }
        None if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) => {
            let source = job_file::read(&path)?;
            // A job file has no arguments, so options may follow it too.
            let options = [&words[..words.len() - command.len()], &command[1..]].concat();
            arguments = source
                .merge(&path, &Vec::from_iter(options.into_iter().filter(|word| word != "--")))?;
            if let Some(extra) = arguments.job.command.first() {
                return Err(usage(format!(
                    "a job file takes no arguments: put `{}` in its command",
                    extra.display()
                )));
            }
            // Each word of a job file's command is one argument.
            let word = |word: &String| {
                if word == several::SEPARATOR { several::ESCAPED } else { word }.into()
            };
            arguments.job.command = source.command.iter().map(word).collect();
            source
        }
        None => {
            let source = match arguments.job.multi_prog {
                true => Source::default(),
                false => {
                    script::read(&path, arguments.job.ranks.is_some(), arguments.batch.script)?
                        .unwrap_or_default()
                }
            };
            if !source.settings.is_empty() {
                arguments = source.merge(&path, words)?;
            }
            source
        }
    };
    let spec = specify(&mut arguments, source)?;
    Ok((arguments, spec))
}

fn specify(
    Arguments { cluster, batch, job }: &mut Arguments,
    mut source: Source,
) -> Result<JobSpec> {
    let submit_directory = home::current_directory()?;
    if let Some(directory) = &batch.chdir {
        cluster.pin_to(&submit_directory);
        let changed = std::env::set_current_dir(directory);
        changed
            .map_err(|error| usage(format!("cannot run in {}: {error}", directory.display())))?;
    }
    job.tasking.keeps_own_threads = job.resources.cpus_per_task.is_none();
    let nodes = batch.shape(job.ranks, *job.resources.cpus_per_task.get_or_insert(1));
    job.ranks = Some(nodes.tasks);
    let resources = &mut job.resources;
    resources.mem =
        resources.mem.map(|bytes| bytes.saturating_mul(nodes.count.into())).or(batch.total_mem);
    job.tasking.conduct.appends = batch.appends();
    job.tasking.exports = batch.export.clone();
    if let Some((script, shell)) = source.script.as_mut().zip(batch.shell.clone()) {
        (script.interpreter, script.option) = (shell, None);
    }
    let mut spec = job.spec(source.script)?;
    let files = job.files.inputs.iter().chain(&job.files.outputs).map(OsString::from);
    let used = placeholders(
        spec.all_arguments().chain(&batch.output).chain(&batch.error).cloned().chain(files),
    );
    spec.array = batch.sweep.array(source.sweep, &used)?;
    let unfilled = sweep::ALWAYS.into_iter().find(|key| used.contains(*key));
    if let Some(key) = unfilled.filter(|_| spec.array.is_none() && !source.command.is_empty()) {
        return Err(usage(format!(
            "{{{key}}} is filled in only in an array: add array = \"0\" to the job file"
        )));
    }
    let keys = spec.array.iter().flat_map(|array| &array.sweep).flat_map(|axis| &axis.keys);
    if let Some(key) = keys.into_iter().find(|key| placeholders(&batch.wrap).contains(*key)) {
        return Err(usage(format!(
            "values never become shell code: in place of {{{key}}}, write \"${}\"",
            sweep_variable(key)
        )));
    }
    sweep::check_values(&spec, &job.command)?;
    let after = batch.dependency.clone().unwrap_or_default();
    (spec.dependencies, spec.terms.is_singleton) = (after.jobs, after.is_singleton);
    (spec.terms.begin_ms, spec.terms.is_held) = (batch.begin, batch.hold);
    if let Some(input) = &batch.input {
        if spec.ranks > 1 {
            return Err(usage(
                "--input is for a script or one rank: use `cmde run … < FILE`, or `srun` in a script",
            ));
        }
        spec.conduct.streams[0] = Some(input.clone());
    }
    job.check(&spec)?;
    let per_node = nodes.tasks_on(0);
    if spec.script().is_some() {
        // A script holds each node's devices as one set.
        spec.resources.devices = job.resources.devices(nodes.count, per_node).map(|need| {
            let all = |amount: &Amount| Amount {
                count: amount.count.saturating_mul(need.sets_for(per_node)),
                ..amount.clone()
            };
            Need { set: need.set.iter().map(all).collect(), ranks_to_a_set: 1 }
        });
        spec.hold_nodes(nodes);
    } else if nodes.whole.is_some() {
        return Err(usage(
            "--exclusive is for a script: for a program, give the cores with -n and -c",
        ));
    } else if nodes.count > 1 {
        spec.resources.devices = job.resources.devices(nodes.count, per_node);
    }
    spec.transcript = batch.transcript(&spec, source.is_for_pbs)?;

    job.check(&spec)?;
    if spec.script().is_some() {
        // If a batch job submits this script, that job's variables would be taken for the script's.
        spec.environment.retain(|(name, _)| !setting::is_a_schedulers(name));
        let variables = slurm::variables(&spec, &submit_directory);
        spec.environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value)));
    }
    Ok(spec)
}
