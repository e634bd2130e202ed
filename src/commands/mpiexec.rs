//! The binary under the names that scripts and build systems know: `mpiexec`, `mpicc` and their like.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::Args;

use super::run;
use crate::outcome::usage;

/// They say where ranks go or how they are reached, which cmde decides. With how many values each has.
const IGNORED: [(&str, usize); 24] = [
    ("allow-run-as-root", 0),
    ("bind-to", 1),
    ("bootstrap", 1),
    ("envall", 0),
    ("envlist", 1),
    ("f", 1),
    ("genvall", 0),
    ("genvlist", 1),
    ("gmca", 2),
    ("H", 1),
    ("host", 1),
    ("hostfile", 1),
    ("hosts", 1),
    ("iface", 1),
    ("launcher", 1),
    ("machinefile", 1),
    ("map-by", 1),
    ("mca", 2),
    ("oversubscribe", 0),
    ("q", 0),
    ("quiet", 0),
    ("rank-by", 1),
    ("report-bindings", 0),
    ("use-hwthread-cpus", 0),
];

/// Returns the words as `cmde` takes them, whatever name it was run by.
pub fn in_own_words(mut words: Vec<OsString>) -> Result<Vec<OsString>> {
    let name = words.first().and_then(|path| Path::new(path).file_stem()?.to_str());
    let command = match name {
        Some("mpicc") => "cc",
        Some("mpicxx" | "mpic++" | "mpiCC") => "c++",
        Some("mpiexec" | "mpirun") => return Launch::of(words.split_off(1))?.into_words(),
        _ => return Ok(words),
    };
    words.splice(..1, ["cmde".into(), command.into()]);
    Ok(words)
}

#[derive(Default)]
struct Launch {
    ranks: Option<OsString>,
    directory: Option<OsString>,
    is_per_host: bool,
    /// cmde's own options, and then the program with its arguments.
    rest: Vec<OsString>,
}

impl Launch {
    fn of(words: Vec<OsString>) -> Result<Self> {
        let run = run::Arguments::augment_args(clap::Command::new("run"));
        let (mut launch, mut words) = (Self::default(), words.into_iter().peekable());
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let flag = word.to_string_lossy().into_owned();
            let (name, attached) =
                flag.split_once('=').map_or((&flag[..], None), |(name, value)| (name, Some(value)));
            let mut attached = attached.map(OsString::from);
            let mut value = || {
                attached
                    .take()
                    .or_else(|| words.next())
                    .ok_or_else(|| usage(format!("{name} needs a value")))
            };
            match name.trim_start_matches('-') {
                "" => break,
                "n" | "np" | "c" | "ranks" => launch.ranks = Some(value()?),
                "N" | "npernode" | "perhost" | "ppn" => {
                    launch.is_per_host = value().map(|_| true)?
                }
                "wdir" | "wd" => launch.directory = Some(value()?),
                "env" | "genv" | "x" => {
                    let mut setting = value()?;
                    if !setting.as_encoded_bytes().contains(&b'=') {
                        // Ranks get the whole environment anyway.
                        if name == "-x" {
                            continue;
                        }
                        setting.extend(["=".as_ref(), value()?.as_os_str()]);
                    }
                    launch.rest.extend(["--set-env".into(), setting]);
                }
                "h" | "help" => launch.rest.push("--help".into()),
                "V" | "version" => {
                    return Ok(Self { rest: vec!["--version".into()], ..Self::default() });
                }
                bare => match IGNORED.iter().find(|(known, _)| *known == bare) {
                    Some(&(_, values)) => (0..values).try_for_each(|_| value().map(drop))?,
                    None if run.get_arguments().any(|option| option.get_long() == Some(bare)) => {
                        launch.rest.extend([format!("--{bare}").into(), value()?]);
                    }
                    None => {
                        return Err(usage(format!(
                            "{name} is no option that cmde knows: drop it, or see `cmde run --help`"
                        )));
                    }
                },
            }
        }
        launch.rest.extend(words);
        if launch.rest.iter().any(|word| word == ":") {
            return Err(usage(
                "cmde runs one program in a job: in place of `:`, run a script that chooses by $CMDE_RANK",
            ));
        }
        Ok(launch)
    }

    fn into_words(self) -> Result<Vec<OsString>> {
        if self.is_per_host && self.ranks.is_none() {
            return Err(usage("cmde chooses the hosts itself: give the number of ranks with -n"));
        }
        if let Some(directory) = self.directory {
            std::env::set_current_dir(&directory).map_err(|error| {
                usage(format!("cannot run in {}: {error}", directory.display()))
            })?;
        }
        let mut words: Vec<OsString> = vec!["cmde".into()];
        if self.rest != ["--version"] {
            words.extend(["run".into(), "-n".into(), self.ranks.unwrap_or("1".into())]);
        }
        words.extend(self.rest);
        Ok(words)
    }
}
