//! How a command ends, and how it speaks.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use cmde_protocol::chaos::Fault;
use cmde_protocol::client::Refusal;
use cmde_protocol::job::exit_status;

/// The exit status. An error gives 125, unless it is a [`Failure`].
pub type Outcome = anyhow::Result<i32>;

/// An error with an exit status of its own.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: i32,
    /// Empty if there is nothing to say.
    pub message: String,
    /// The injected fault that has been refused, if that is the cause.
    pub fault: Option<Box<Fault>>,
}

pub fn failure(status: i32, message: impl Into<String>) -> anyhow::Error {
    Failure { status, message: message.into(), fault: None }.into()
}

pub fn usage(refusal: impl Into<Refusal>) -> anyhow::Error {
    let Refusal { message, fault } = refusal.into();
    Failure { status: exit_status::USAGE, message, fault }.into()
}

/// Prints the error that has ended a command, and returns its exit status.
pub fn report(error: anyhow::Error) -> i32 {
    crate::progress::show("");
    let failure = error.downcast_ref::<Failure>();
    if failure.is_none_or(|failure| !failure.message.is_empty()) {
        say(format_args!("{error:#}"));
    }
    failure.map_or(exit_status::GAVE_UP, |failure| failure.status)
}

/// cmde's own words go to standard error, a line in one write.
pub fn say(words: impl Display) {
    let _ = write_out(&mut io::stderr(), format!("cmde: {words}\n").as_bytes());
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    write_out(&mut io::stdout(), format!("{text}\n").as_bytes())
}

/// A reader that has gone ends the command quietly, as SIGPIPE would.
pub fn write_out(stream: &mut (impl Write + IsTerminal), bytes: &[u8]) -> anyhow::Result<()> {
    let is_terminal = stream.is_terminal();
    let mut print = || stream.write_all(bytes).and_then(|()| stream.flush());
    match if is_terminal { crate::progress::make_way(bytes, print) } else { print() } {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Err(failure(exit_status::SIGNAL + 13, ""))
        }
        outcome => outcome.map_err(|error| anyhow::anyhow!("cannot write the output: {error}")),
    }
}
