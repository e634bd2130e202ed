//! Where a followed job's output goes: this command's standard output and error, each by the rule
//! for its kind of file.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use cmde_output::{DiskFile, Printer, Sink, Writer};
use cmde_protocol::JobId;
use cmde_protocol::job::exit_status;
use cmde_protocol::output::UNBUFFERED_VARIABLE;
use cmde_protocol::terminal::Stream;
use rustix::fs::{OFlags, fcntl_getfl};

use crate::Client;
use crate::outcome::{say, write_out};

/// How long an interrupted command waits for a pipe to take the lines that were held.
const LAST_LINES_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Args, Clone, Copy, Default)]
pub struct PipeOption {
    /// Pass lines to a pipe at once, not when a savepoint covers them; if a rollback then contradicts one, the status is 125 [env: CMDE_UNBUFFERED]
    #[arg(long)]
    pub unbuffered: bool,
}

/// Clones share one printer, so that held lines outlive a follower that is interrupted.
#[derive(Clone, Default)]
pub struct Printing {
    option: PipeOption,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    printer: Option<Printer>,
    has_been_contradicted: bool,
}

/// Writes past `io::stdout()`, whose lock the caller of `cmde-tasks` may hold.
fn writer(stream: impl AsFd) -> io::Result<Writer> {
    let mut stream = File::from(stream.as_fd().try_clone_to_owned()?);
    Ok(Box::new(move |text| write_out(&mut stream, text)))
}

/// `None` unless `writer` is a plain file that is written at its end, and can be read back.
fn appendable(mut writer: File) -> Option<DiskFile> {
    let metadata = writer.metadata().ok().filter(|metadata| metadata.is_file())?;
    let is_at_the_end = fcntl_getfl(&writer).ok()?.contains(OFlags::APPEND)
        || writer.stream_position().ok()? >= metadata.len();
    DiskFile::new(writer).ok().filter(|_| is_at_the_end)
}

fn printer(is_unbuffered: bool) -> io::Result<Printer> {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let (out, error) = (stdout.metadata()?, stderr.metadata()?);
    let is_device = out.file_type().is_char_device();
    let are_one = !is_device && (out.dev(), out.ino()) == (error.dev(), error.ino());
    let stdout = match appendable(stdout) {
        Some(file) => Sink::file(Box::new(file), are_one),
        None if is_device => Sink::terminal(writer(io::stdout())?),
        None => Sink::pipe(writer(io::stdout())?, is_unbuffered),
    };
    let stderr = match appendable(stderr) {
        _ if are_one => None,
        Some(file) => Some(Sink::file(Box::new(file), true)),
        None => Some(Sink::terminal(writer(io::stderr())?)),
    };
    Ok(Printer::new(stdout, stderr))
}

impl Printing {
    pub fn new(option: PipeOption) -> Self {
        Self { option, ..Self::default() }
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// This call blocks for as long as a pipe's reader does.
    pub fn with_printer<T>(&self, work: impl FnOnce(&mut Printer) -> Result<T>) -> Result<T> {
        let is_unbuffered =
            self.option.unbuffered || std::env::var_os(UNBUFFERED_VARIABLE).is_some();
        self.with_state(|state| match &mut state.printer {
            Some(printer) => work(printer),
            none => work(none.insert(printer(is_unbuffered).context("cannot write the output")?)),
        })
    }

    /// Prints the held lines, for a command that ends before its job.
    pub async fn let_go(&self) {
        let printing = self.clone();
        let letting_go =
            tokio::task::spawn_blocking(move || printing.with_printer(Printer::let_go));
        // The command has its own reason to end, which a failure here would only hide.
        let _ = tokio::time::timeout(LAST_LINES_PATIENCE, letting_go).await;
    }

    /// Ends the printing of one job. If wrong lines have left, the right ones are put in a file.
    pub async fn close(&self, client: &mut Client, job: JobId) -> Result<()> {
        let Some(printer) = self.with_state(|state| state.printer.take()) else { return Ok(()) };
        let are_wrong = Stream::BOTH.map(|stream| printer.is_contradicted(stream));
        let (name, descriptor) = match are_wrong {
            [false, false] => return Ok(()),
            [true, _] => ("output", 1),
            [false, true] => ("error", 2),
        };
        self.with_state(|state| state.has_been_contradicted = true);
        let path = std::fs::read_link(format!("/proc/self/fd/{descriptor}"));
        let (place, remedy) = match path.ok().filter(|path| path.is_file()) {
            Some(path) => (
                format!("{}, where they cannot be cut off", path.display()),
                "give the job a file that no other program appends to",
            ),
            None => (
                format!("the pipe of its standard {name}"),
                "redirect the output to a file, which can be cut back",
            ),
        };
        say(format_args!(
            "job {job} went back, and lines that it had withdrawn are in {place}: another time, {remedy}"
        ));
        let prefix = format!("cmde-{job}-");
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).suffix(".out");
        let kept = builder.tempfile_in(".").or_else(|_| builder.tempfile());
        let (file, path) = kept.context("cannot keep the job's right output")?.keep()?;
        let is_whole = client.copy_output(job, are_wrong.map(|is| is.then_some(&file))).await?;
        let part = if is_whole { "its right output" } else { "the newest of its right output" };
        say(format_args!("{part} is in {}", std::path::absolute(path)?.display()));
        Ok(())
    }

    /// The command's exit status, given its job's.
    pub fn status(&self, status: i32) -> i32 {
        let is_wrong = status == 0 && self.with_state(|state| state.has_been_contradicted);
        if is_wrong { exit_status::GAVE_UP } else { status }
    }
}
