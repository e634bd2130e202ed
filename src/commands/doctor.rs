//! `cmde doctor`

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use clap::Args;
use cmde_client::outcome::{Outcome, print};
use cmde_client::table::Table;
use cmde_protocol::cpu::Features;
use cmde_trial::probes::{
    be_the_subject, confinement, descriptors, dump_and_restore, fixed_addresses, journal,
};
use serde::Serialize;

use crate::library;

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
    ("library", true, unpacked_library, "without it no MPI program runs"),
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
    ("confinement", false, confinement, "an executor that joins here needs --unconfined"),
    ("compiler", false, compiler, "`cmde cc` needs one: install it, or set CMDE_CC"),
];

pub fn run(Arguments { json, subject }: Arguments) -> Outcome {
    if subject {
        return be_the_subject();
    }
    let check = |(name, needed, trial, remedy): Trial| {
        let outcome = trial();
        let works = outcome.is_ok();
        let detail = outcome.unwrap_or_else(|error| format!("{error:#}; {remedy}"));
        Check { name, needed, works, detail }
    };
    let (checks, cpu) = (Vec::from(TRIALS.map(check)), Features::of_this_host());
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let report = Report {
        works: checks.iter().all(|check| check.works || !check.needed),
        kernel: kernel.trim().into(),
        cpu_level: cpu.level(),
        cpu_features: cpu.names(),
        checks,
    };
    let row = |check: &Check| {
        [check.name.into(), if check.works { "yes" } else { "no" }.into(), check.detail.clone()]
    };
    let table = Table::new(["CHECK", "WORKS", "DETAIL"], report.checks.iter().map(row));
    let text = format!("Linux {} on {}\n\n{table}", report.kernel, report.cpu_level);
    print(if json { serde_json::to_string_pretty(&report)? } else { text })?;
    Ok(i32::from(!report.works))
}

fn unpacked_library() -> Result<String> {
    Ok(format!("it is in {}", library::unpack()?.display()))
}

fn compiler() -> Result<String> {
    let version =
        Command::new("/proc/self/exe").args(["cc", "--version"]).stdin(Stdio::null()).output()?;
    ensure!(version.status.success(), "there is no C compiler");
    Ok(String::from_utf8_lossy(&version.stdout).lines().next().unwrap_or_default().into())
}
