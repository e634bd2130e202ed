//! Tries what this machine allows, for `cmde doctor`. Each probe returns what it has seen.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use cmde_client::outcome::{Outcome, print};
use cmde_protocol::job::Launch;
use cmde_snapshot::{Confinement, Given, ProcessTree, Setting, Whole};
use cmde_syscalls::{Filter, Listener, Scope};
use nix::sys::personality::{self, Persona};
use nix::sys::resource::{Resource, getrlimit};

const SUBJECT_ID: i32 = 300;
/// A rank's own descriptors are numbered from 1000.
const DESCRIPTORS: u64 = 1024;

/// Answers each line with how many its second thread has counted, and its process id.
pub fn be_the_subject() -> Outcome {
    let (lines, counted) = mpsc::channel::<u32>();
    std::thread::spawn(move || {
        std::io::stdin().lines().zip(1..).try_for_each(|(_, count)| lines.send(count))
    });
    for count in counted {
        print(format_args!("{count} {}", std::process::id()))?;
    }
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

pub fn dump_and_restore(has_namespaces: bool) -> Result<String> {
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
    let ids = if has_namespaces { ", with its ids" } else { "" };
    Ok(format!("a process of two threads was dumped, killed and restored{ids}"))
}

pub fn descriptors() -> Result<String> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(hard >= DESCRIPTORS, "a process may have {hard}, and a rank needs {DESCRIPTORS}");
    Ok(format!("a process may have {hard}"))
}

pub fn fixed_addresses() -> Result<String> {
    personality::set(Persona::ADDR_NO_RANDOMIZE).and_then(personality::set)?;
    Ok("address randomisation can be turned off".into())
}

pub fn journal() -> Result<String> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    // The filter goes with the thread, which makes no watched call.
    let install = move || Filter::new(Scope::Devices).install(&theirs.into());
    std::thread::spawn(install).join().ok().context("the filter cannot be made")??;
    Listener::receive(&ours.into()).context("system calls cannot be watched")?;
    Ok("a rank's system calls can be watched, and its files taken back".into())
}

pub fn confinement() -> Result<String> {
    Confinement::check_host(Setting::try_namespaces().is_ok()).map_err(anyhow::Error::msg)?;
    Ok("Landlock can keep jobs from the owner's files".into())
}
