//! What a process tree's first process is given, beside its command and its environment.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use cmde_protocol::conduct::Inheritance;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};

use crate::limits;

/// The descriptors that a rank is given lie just below this.
const LEAST_FILES: u64 = 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Endowment {
    pub inheritance: Option<Inheritance>,
    /// Files in place of its three streams.
    pub streams: [Option<PathBuf>; 3],
    pub appends: bool,
    pub merges_errors: bool,
}

impl Endowment {
    /// In the first process, whose calls are watched by then.
    pub(crate) fn apply(&self) -> io::Result<()> {
        if let Some(Inheritance { umask: mask, limits }) = &self.inheritance {
            umask(Mode::from_bits_truncate(*mask));
            for &(resource, soft) in limits {
                let least = if resource == libc::RLIMIT_NOFILE { LEAST_FILES } else { 0 };
                limits::set_soft(Pid::from_raw(0), resource, soft.max(least))?;
            }
        }
        for (number, path) in self.streams.iter().enumerate() {
            let Some(path) = path else { continue };
            let (mut options, writes) = (File::options(), number > 0);
            options.read(!writes).write(writes).create(writes);
            let file = match options
                .append(writes && self.appends)
                .truncate(writes && !self.appends)
                .open(path)
            {
                Ok(file) => file,
                Err(error) => {
                    // An error that is returned would be taken for the program's absence.
                    eprintln!("cmde: cannot open {}: {error}; check the path", path.display());
                    // SAFETY: it ends the process.
                    unsafe { libc::_exit(1) }
                }
            };
            [dup2_stdin, dup2_stdout, dup2_stderr][number](file)?;
        }
        Ok(if self.merges_errors { dup2_stderr(io::stdout()) } else { Ok(()) }?)
    }
}
