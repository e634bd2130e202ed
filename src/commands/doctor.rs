//! `cmde doctor`

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cmde_client::outcome::{Outcome, print};
use cmde_client::table::Table;
use cmde_protocol::cpu::Features;
use cmde_protocol::job::Launch;
use cmde_snapshot::{Confinement, Given, ProcessTree, Setting, Whole};
use cmde_syscalls::{Filter, Listener, Scope};
use nix::sys::personality::{self, Persona};
use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;

use crate::library;

const SUBJECT_ID: i32 = 300;
/// A rank's own descriptors are numbered from 1000.
const DESCRIPTORS: u64 = 1024;

#[derive(Args)]
pub struct Arguments {
    #[arg(long)]
    json: bool,
    /// Be the process that is dumped
    #[arg(long, hide = true)]
    subject: bool,
}

/// Scripts depend on the field names of this struct and the next, and on the names of the checks.
#[derive(Serialize)]
struct Report {
    /// Whether every check that is `needed` works.
    works: bool,
    kernel: String,
    cpu_level: &'static str,
    cpu_features: Vec<&'static str>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    needed: bool,
    works: bool,
    /// What was seen, or the cause and the remedy.
    detail: String,
}

/// A check: its name, whether recovery from images needs it, the trial, and the remedy.
type Trial = (&'static str, bool, fn() -> Result<String>, &'static str);

const TRIALS: [Trial; 8] = [
    (
        "library",
        true,
        || Ok(format!("it is in {}", library::unpack()?.display())),
        "without it no MPI program runs",
    ),
    ("descriptors", true, descriptors, "raise `ulimit -Hn`"),
    (
        "images",
        true,
        || dump_and_restore(false),
        "ranks would replay from their start; allow ptrace (kernel.yama.ptrace_scope of 0 or 1, and in a container's seccomp profile), on Linux 5.13 or later",
    ),
    (
        "namespaces",
        false,
        || dump_and_restore(true),
        "ranks run without, and get new process ids at a restore; allow user namespaces (user.max_user_namespaces, and kernel.apparmor_restrict_unprivileged_userns=0)",
    ),
    (
        "fixed-addresses",
        false,
        fixed_addresses,
        "a replay from the start may diverge; allow the personality call",
    ),
    (
        "journal",
        false,
        journal,
        "jobs would run only with --no-journal; allow the seccomp call, outside any other program that listens to system calls",
    ),
    (
        "confinement",
        false,
        || {
            let checked = Confinement::check_host(Setting::try_namespaces().is_ok());
            checked
                .map(|()| "Landlock can keep jobs from the owner's files".into())
                .map_err(anyhow::Error::msg)
        },
        "an executor that joins here needs --unconfined",
    ),
    ("compiler", false, compiler, "`cmde cc` needs one: install it, or set CMDE_CC"),
];

pub fn run(Arguments { json, subject }: Arguments) -> Outcome {
    if subject {
        return be_the_subject();
    }
    let check = |(name, needed, trial, remedy): Trial| {
        let outcome = trial();
        Check {
            name,
            needed,
            works: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|error| format!("{error:#}; {remedy}")),
        }
    };
    let (checks, cpu) = (Vec::from(TRIALS.map(check)), Features::of_this_host());
    let report = Report {
        works: checks.iter().all(|check| check.works || !check.needed),
        kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap_or_default()
            .trim()
            .into(),
        cpu_level: cpu.level(),
        cpu_features: cpu.names(),
        checks,
    };
    let row = |check: &Check| {
        [check.name.into(), if check.works { "yes" } else { "no" }.into(), check.detail.clone()]
    };
    print(match json {
        true => serde_json::to_string_pretty(&report)?,
        false => format!(
            "Linux {} on {}\n\n{}",
            report.kernel,
            report.cpu_level,
            Table::new(["CHECK", "WORKS", "DETAIL"], report.checks.iter().map(row))
        ),
    })?;
    Ok(i32::from(!report.works))
}

/// Answers each line with how many its second thread has counted, and its process id.
fn be_the_subject() -> Outcome {
    let (lines, counted) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().zip(1..).try_for_each(|(_, count)| lines.send(count))
    });
    counted
        .iter()
        .try_for_each(|count: u32| print(format_args!("{count} {}", std::process::id())))?;
    Ok(0)
}

struct Subject {
    tree: ProcessTree,
    input: PipeWriter,
    output: BufReader<PipeReader>,
}

impl Subject {
    fn new(start: impl FnOnce(&Given) -> Result<ProcessTree>) -> Result<Self> {
        let ((their_input, input), (output, their_output)) = (std::io::pipe()?, std::io::pipe()?);
        let nowhere = std::fs::File::create("/dev/null")?;
        let tree =
            start(&vec![(0, their_input.into()), (1, their_output.into()), (2, nowhere.into())])?;
        Ok(Self { tree, input, output: BufReader::new(output) })
    }

    fn ask(&mut self) -> Result<String> {
        let mut answer = String::new();
        writeln!(self.input)
            .and_then(|()| self.output.read_line(&mut answer))
            .context("the process does not answer")?;
        Ok(answer)
    }
}

fn dump_and_restore(has_namespaces: bool) -> Result<String> {
    if has_namespaces {
        Setting::try_namespaces().context("they cannot be set up")?;
    }
    let setting = Setting { has_namespaces, ..Setting::default() };
    let arguments = vec!["doctor".into(), "--subject".into()];
    let launch = Launch {
        program: "/proc/self/exe".into(),
        name: "cmde".into(),
        arguments,
        environment: Vec::new(),
        directory: "/".into(),
    };
    let mut first = Subject::new(|given| {
        ProcessTree::spawn(launch, given, setting.clone(), SUBJECT_ID)
            .context("cannot start a process")
    })?;
    first.ask()?;
    let image = Whole::of(&mut first.tree).context("the dump failed")?;
    let expected = first.ask()?;
    drop(first);
    let answer =
        Subject::new(|given| image.restore(given, setting).context("the restore failed"))?.ask()?;
    ensure!(
        answer.starts_with("2 ") && (answer == expected || !has_namespaces),
        "the restored process answered {answer:?}"
    );
    Ok(format!(
        "a process of two threads was dumped, killed and restored{}",
        if has_namespaces { ", with its ids" } else { "" }
    ))
}

fn descriptors() -> Result<String> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(hard >= DESCRIPTORS, "a process may have {hard}, and a rank needs {DESCRIPTORS}");
    Ok(format!("a process may have {hard}"))
}

fn fixed_addresses() -> Result<String> {
    personality::set(Persona::ADDR_NO_RANDOMIZE).and_then(personality::set)?;
    Ok("address randomisation can be turned off".into())
}

fn journal() -> Result<String> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    // The filter goes with the thread, which makes no watched call.
    let install = move || Filter::new(Scope::Devices).install(&theirs.into());
    std::thread::spawn(install).join().ok().context("the filter cannot be made")??;
    Listener::receive(&ours.into()).context("system calls cannot be watched")?;
    Ok("a rank's system calls can be watched, and its files taken back".into())
}

fn compiler() -> Result<String> {
    let version =
        Command::new("/proc/self/exe").args(["cc", "--version"]).stdin(Stdio::null()).output()?;
    ensure!(version.status.success(), "there is no C compiler");
    Ok(String::from_utf8_lossy(&version.stdout).lines().next().unwrap_or_default().into())
}
