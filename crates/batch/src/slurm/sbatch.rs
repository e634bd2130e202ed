//! The options of `sbatch`, as directives and as a script's own command.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use cmde_client::outcome::{Outcome, print, say, usage};
use cmde_client::srun::ask;
use cmde_protocol::JobId;
use cmde_protocol::limits::SCRIPT_BYTES;
use cmde_protocol::step::{Errand, Queue};
use rustix::fs::{MemfdFlags, memfd_create};

use super::options::{self, Given, SBATCH, refusal};
use crate::script::Directives;
use crate::submission::take_whole_nodes;

/// Slurm's options that `submit` has too, with the same value.
const HONOURED: &str = "account array begin chdir constraint cpus-per-task dependency error export gpus gpus-per-node \
    gpus-per-task gres input job-name mem mem-per-cpu nice nodes ntasks ntasks-per-node open-mode output partition signal time";
/// Options that ask for what cmde does anyway.
const MET: [&str; 6] =
    ["get-user-env", "kill-on-bad-exit", "parsable", "quiet", "requeue", "unbuffered"];
/// A job would go wrong without these.
const REFUSED: [&str; 9] = [
    "container",
    "export-file",
    "gid",
    "gpus-per-socket",
    "ntasks-per-gpu",
    "test-only",
    "tres-per-task",
    "uid",
    "wrap",
];
const WAIT_POLL: Duration = Duration::from_millis(200);

fn directives(given: Vec<Given>) -> Result<Directives, String> {
    let mut directives = Directives::default();
    for (name, value) in given {
        match (name, value.as_deref()) {
            _ if MET.contains(&name) => {}
            _ if REFUSED.contains(&name) => return Err(refusal(name)),
            ("multi-prog", _) => {
                return Err("--multi-prog is an option of srun: move it there".into());
            }
            ("wait" | "hold" | "exclusive", None) => directives.flag(name),
            ("kill-on-invalid-dep", Some("yes")) | ("propagate", None | Some("ALL")) => {}
            ("nice", None) => directives.set(name, 100),
            ("priority", Some(value)) if value.parse::<i32>().is_ok() => {
                directives.set(name, value)
            }
            (_, Some(value)) if HONOURED.split_whitespace().any(|known| known == name) => {
                directives.set(name, value)
            }
            (_, Some(value)) => directives.passed_over.push(format!("--{name}={value}")),
            (_, None) => directives.passed_over.push(format!("--{name}")),
        }
    }
    Ok(directives)
}

/// For a line of directives.
pub(crate) fn translate(words: Vec<String>) -> Result<Directives, String> {
    let mut words = words.into_iter().map(OsString::from).peekable();
    let given = options::parse(SBATCH, &mut words)?;
    match words.next() {
        None => directives(given),
        Some(word) if word == "hetjob" => {
            Err("cmde cannot honour hetjob: submit each part by itself".into())
        }
        Some(word) => Err(format!(
            "`{}` is no option: put a value that has spaces in quotes, and none around =",
            word.display()
        )),
    }
}

/// Submits a job from inside a script.
pub fn run(words: Vec<OsString>) -> Outcome {
    let mut words = words.into_iter().peekable();
    let mut given = options::parse(SBATCH, &mut words).map_err(usage)?;
    let code = given.extract_if(.., |(name, _)| *name == "wrap").last().and_then(|(_, code)| code);
    let is_parsable = given.iter().any(|(name, _)| *name == "parsable");
    let Directives { options, passed_over } = directives(given).map_err(usage)?;
    passed_over
        .iter()
        .for_each(|what| say(format_args!("cmde cannot honour {what}, and goes on without it")));
    let word = |(name, value): Given| {
        value.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into()
    };
    let mut own: Vec<OsString> = options.into_iter().chain([("script", None)]).map(word).collect();
    let mut piped = None;
    if code.is_none() && words.peek().is_none() {
        let file = piped.insert(File::from(memfd_create("sbatch", MemfdFlags::CLOEXEC)?));
        std::io::copy(&mut std::io::Read::take(std::io::stdin(), SCRIPT_BYTES as u64 + 1), file)?;
        own.push(format!("/proc/self/fd/{}", file.as_raw_fd()).into());
    }
    own.extend(code.map(|code| word(("wrap", Some(code)))).into_iter().chain(words));
    let (arguments, mut spec) = crate::describe(crate::parse(own.clone()).map_err(usage)?, &own)?;
    drop(piped);
    if spec.script().is_none() {
        return Err(usage("sbatch takes a script: use --wrap for a program"));
    }
    // The devices of this script are not the new job's.
    let has_gpus = std::env::var_os("SLURM_JOB_GPUS").is_some();
    spec.environment.retain(|(name, _)| {
        !(name.as_encoded_bytes().starts_with(b"CMDE_GRES_")
            || has_gpus && name == "CUDA_VISIBLE_DEVICES")
    });
    if spec.nodes.as_ref().is_some_and(|nodes| nodes.whole.is_some()) {
        take_whole_nodes(&mut spec, ask::<Queue>(Errand::Queue(None))?.executors);
    }
    let id: JobId = ask(Errand::Submit(Box::new(spec)))?;
    print(if is_parsable { id.to_string() } else { format!("Submitted batch job {id}") })?;
    if !arguments.batch.wait {
        return Ok(0);
    }
    loop {
        let Queue { jobs, .. } = ask(Errand::Queue(Some(id)))?;
        if let Some(status) = jobs.iter().find(|job| job.id == id).and_then(|job| job.exit_code) {
            return Ok(status);
        }
        std::thread::sleep(WAIT_POLL);
    }
}
