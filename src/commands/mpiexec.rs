//! The binary under the names that scripts and build systems know: `mpiexec`, `mpicc` and their like.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use cmde_batch::job::several;
use cmde_batch::slurm::Given;
use cmde_client::outcome::{say, usage};

use super::{run, step};

/// Options on placement and networks, which cmde decides itself, each with its number of values.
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
        Some("srun") => return Launch::of_srun(words.split_off(1))?.into_words(),
        _ => return Ok(words),
    };
    words.splice(..1, ["cmde".into(), command.into()]);
    Ok(words)
}

/// Options that are not given take the script's values.
fn ranks_on(nodes: Option<u32>, per_node: Option<u32>) -> Option<OsString> {
    let held = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    nodes.or(per_node)?;
    let ranks =
        nodes.or(held("SLURM_NNODES"))?.checked_mul(per_node.or(held("SLURM_NTASKS_PER_NODE"))?)?;
    let most = if per_node.is_none() { held("SLURM_NTASKS")? } else { ranks };
    Some(ranks.min(most).to_string().into())
}

#[derive(Default)]
struct Launch {
    ranks: Option<OsString>,
    directory: Option<OsString>,
    per_host: Option<OsString>,
    /// The variables of `-env` and `-x`. Like the directory, they are the first program's alone if there are several.
    settings: Vec<OsString>,
    /// cmde's own options.
    rest: Vec<OsString>,
    command: Vec<OsString>,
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
                let value = attached.take().or_else(|| words.next());
                value.ok_or_else(|| usage(format!("{name} needs a value")))
            };
            match name.trim_start_matches('-') {
                "" => break,
                "n" | "np" | "c" | "ranks" => launch.ranks = Some(value()?),
                "N" | "npernode" | "perhost" | "ppn" => launch.per_host = Some(value()?),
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
                    let list = if name.ends_with("genv") {
                        &mut launch.rest
                    } else {
                        &mut launch.settings
                    };
                    list.extend(["--set-env".into(), setting]);
                }
                "usize" => launch.rest.extend(["--universe-size".into(), value()?]),
                "h" | "help" => launch.rest.push("--help".into()),
                "V" | "version" => {
                    return Ok(Self { rest: vec!["--version".into()], ..Self::default() });
                }
                bare => match IGNORED.iter().find(|(known, _)| *known == bare) {
                    Some(&(_, values)) => (0..values).try_for_each(|_| value().map(drop))?,
                    None if matches!(bare, "multi-prog" | "no-journal" | "unbuffered") => {
                        launch.rest.push(format!("--{bare}").into())
                    }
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
        launch.command.extend(words);
        Ok(launch)
    }

    fn of_srun(words: Vec<OsString>) -> Result<Self> {
        let (mut launch, mut words) = (Self::default(), words.into_iter().peekable());
        let (mut nodes, mut per_node, mut all_tasks) = (None, None, None);
        let is_option = |word: &OsString| word.as_encoded_bytes().starts_with(b"-");
        while let Some(word) = words.next_if(is_option).filter(|word| word != "--") {
            let given = Given::of(&word.to_string_lossy(), || words.next()?.into_string().ok())
                .map_err(usage)?;
            match (given.name, given.value.as_deref().unwrap_or_default()) {
                ("ntasks", ranks) => launch.ranks = Some(ranks.into()),
                ("nodes", count) => nodes = count.parse::<u32>().ok(),
                ("ntasks-per-node", count) => per_node = count.parse::<u32>().ok(),
                ("chdir", directory) => launch.directory = Some(directory.into()),
                (name @ ("cpus-per-task" | "job-name"), value) => {
                    launch.rest.push(format!("--{name}={value}").into())
                }
                ("export", list) if list.starts_with("ALL") => {
                    let settings = list.split(',').filter(|word| word.contains('='));
                    let options = settings.map(|setting| format!("--set-env={setting}").into());
                    launch.rest.extend(options);
                }
                (name @ ("output" | "error"), _) => {
                    return Err(usage(format!(
                        "cmde cannot honour srun's --{name}: redirect it with > or 2>"
                    )));
                }
                ("unbuffered", _) => launch.rest.push("--unbuffered".into()),
                ("multi-prog", _) => {
                    launch.rest.push("--multi-prog".into());
                    all_tasks = std::env::var_os("SLURM_NTASKS");
                }
                ("exact" | "exclusive" | "mpi" | "cpu-bind", _) => {}
                _ if given.is_met() => {}
                (name, _) => {
                    say(format_args!("cmde cannot honour srun's --{name}, and goes on without it"))
                }
            }
        }
        launch.ranks = launch.ranks.or(ranks_on(nodes, per_node)).or(all_tasks);
        launch.command.extend(words);
        Ok(launch)
    }

    fn into_words(mut self) -> Result<Vec<OsString>> {
        let per_host = self.per_host.as_ref().and_then(|count| count.to_str()?.parse().ok());
        let ranks = match step::is_in_a_script() {
            true => self.ranks.or(ranks_on(None, per_host)),
            false => self.ranks.or(self.per_host.is_none().then(|| "1".into())),
        };
        if self.per_host.is_some() && ranks.is_none() {
            return Err(usage("cmde chooses the hosts itself: give the number of ranks with -n"));
        }
        let mut own = std::mem::take(&mut self.settings);
        if several::split(&self.command).len() > 1 {
            own.extend(
                self.directory.take().into_iter().flat_map(|directory| ["-wdir".into(), directory]),
            );
        } else {
            self.rest.append(&mut own);
        }
        if let Some(directory) = self.directory {
            std::env::set_current_dir(&directory).map_err(|error| {
                usage(format!("cannot run in {}: {error}", directory.display()))
            })?;
        }
        let mut words: Vec<OsString> = vec!["cmde".into()];
        if self.rest != ["--version"] {
            words.push("run".into());
            words.extend(ranks.into_iter().flat_map(|ranks| ["-n".into(), ranks]));
        }
        words.extend(self.rest);
        if !self.command.is_empty() {
            words.extend(["--".into()].into_iter().chain(own).chain(self.command));
        }
        Ok(words)
    }
}
