//! The command lines of `srun` and `mpiexec`, as options of `cmde run` and a [`Tasking`].

mod hosts;
mod layout;
mod mpiexec;
mod srun;
mod tasking;

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::Result;
use cmde_client::outcome::usage;
use cmde_client::srun::is_in_a_script;
use cmde_protocol::limits::RANKS;
pub use tasking::Tasking;

use crate::job::several;

#[derive(Default)]
pub struct Launch {
    ranks: Option<OsString>,
    directory: Option<OsString>,
    /// The variables of `-env` and `-x`. Like the directory, they are the first program's alone if there are several.
    settings: Vec<OsString>,
    /// Options of `cmde run`, of which the last given counts.
    options: BTreeMap<&'static str, String>,
    /// More of those, as words.
    rest: Vec<OsString>,
    command: Vec<OsString>,
    tasking: Tasking,
}

fn count(option: &str, text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (1..=RANKS).contains(count));
    count.ok_or_else(|| {
        usage(format!("{option} must be a number from 1 to {RANKS}, and is `{text}`"))
    })
}

impl Launch {
    fn set(&mut self, option: &'static str, value: impl ToString) {
        self.options.insert(option, value.to_string());
    }

    /// Returns the words of a command of cmde's. This changes the process's directory, if an option asks for that.
    pub fn into_words(mut self) -> Result<(Vec<OsString>, Tasking)> {
        if self.rest.iter().any(|word| word == "--version") {
            return Ok((vec!["cmde".into(), "--version".into()], self.tasking));
        }
        let mut own = std::mem::take(&mut self.settings);
        if several::split(&self.command).len() > 1 {
            own.extend(
                self.directory.take().into_iter().flat_map(|directory| ["-wdir".into(), directory]),
            );
        } else {
            self.rest.append(&mut own);
            if self.ranks.is_none() && !is_in_a_script() {
                self.ranks = Some(self.tasking.layout.ranks_outside_a_script()?.to_string().into());
            }
        }
        if let Some(directory) = self.directory {
            std::env::set_current_dir(&directory).map_err(|error| {
                usage(format!("cannot run in {}: {error}", directory.display()))
            })?;
        }
        let mut words: Vec<OsString> = vec!["cmde".into(), "run".into()];
        words.extend(self.ranks.into_iter().flat_map(|ranks| ["-n".into(), ranks]));
        words.extend(self.options.iter().map(|(name, value)| format!("--{name}={value}").into()));
        words.extend(self.rest);
        if !self.command.is_empty() {
            words.extend(["--".into()].into_iter().chain(own).chain(self.command));
        }
        Ok((words, self.tasking))
    }
}
