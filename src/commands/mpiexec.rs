//! The binary under the names that scripts and build systems know: `mpiexec`, `mpicc` and their like.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::outcome::usage;

/// They say where ranks go or how they are reached, which cmde decides. With how many values each has.
const IGNORED: [(&str, usize); 26] = [
    ("allow-run-as-root", 0),
    ("bind-to", 1),
    ("bootstrap", 1),
    ("envall", 0),
    ("f", 1),
    ("genvall", 0),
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
    ("N", 1),
    ("npernode", 1),
    ("oversubscribe", 0),
    ("perhost", 1),
    ("ppn", 1),
    ("q", 0),
    ("quiet", 0),
    ("rank-by", 1),
    ("report-bindings", 0),
    ("use-hwthread-cpus", 0),
];

/// Returns the words as `cmde` takes them, whatever name it was run by.
pub fn in_own_words(mut words: Vec<OsString>, run: &clap::Command) -> Result<Vec<OsString>> {
    let name = words.first().and_then(|path| Path::new(path).file_stem()?.to_str());
    let command = match name {
        Some("mpicc") => "cc",
        Some("mpicxx" | "mpic++" | "mpiCC") => "c++",
        Some("mpiexec" | "mpirun") => return Launch::of(words.split_off(1), run)?.into_words(),
        _ => return Ok(words),
    };
    words.splice(..1, ["cmde".into(), command.into()]);
    Ok(words)
}

#[derive(Default)]
struct Launch {
    ranks: Option<OsString>,
    directory: Option<OsString>,
    environment: Vec<(OsString, OsString)>,
    /// cmde's own options, and then the program with its arguments.
    rest: Vec<OsString>,
}

impl Launch {
    fn of(words: Vec<OsString>, run: &clap::Command) -> Result<Self> {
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
                "wdir" | "wd" => launch.directory = Some(value()?),
                "env" | "genv" | "x" => {
                    let first = value()?;
                    match first.to_str().and_then(|text| text.split_once('=')) {
                        Some((name, value)) => launch.environment.push((name.into(), value.into())),
                        // Ranks get the whole environment anyway.
                        None if name == "-x" => {}
                        None => launch.environment.push((first, value()?)),
                    }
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

    /// A directory or variables are set by running afresh, since a job takes them from this process.
    fn into_words(self) -> Result<Vec<OsString>> {
        let mut words: Vec<OsString> = vec!["cmde".into()];
        if self.rest != ["--version"] {
            words.extend(["run".into(), "-n".into(), self.ranks.unwrap_or("1".into())]);
        }
        words.extend(self.rest);
        if self.directory.is_none() && self.environment.is_empty() {
            return Ok(words);
        }
        let directory = self.directory.unwrap_or(".".into());
        let mut afresh = Command::new(std::env::current_exe()?);
        let error = afresh
            .arg0("cmde")
            .args(&words[1..])
            .envs(self.environment)
            .current_dir(&directory)
            .exec();
        Err(usage(format!("cannot run in {}: {error}", directory.display())))
    }
}
