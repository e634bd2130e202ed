//! Putting an array together from its numbers, keys and rows, and checking its placeholders.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::usage;
use cmde_protocol::array::{Array, Axis, combinations, sweep_variable};
use cmde_protocol::job::JobSpec;
use cmde_protocol::limits::LAST_TASK;
use cmde_protocol::staging::stays_inside;
use cmde_protocol::template;

use super::rows::{self, Decimal};
use super::script::is_shell;
use crate::job::spellings::{self, ArrayOption, suggestion};

/// Placeholders that every array has.
pub const ALWAYS: [&str; 3] = ["job", "task", "seed"];

#[derive(Args)]
pub struct SweepOptions {
    /// Tasks by number, such as 0-99, 1,3,7 or 0-99:2; %4 after that, or alone with a sweep, runs four at most at once
    #[arg(short = 'a', long, value_name = "TASKS", value_parser = spellings::array)]
    array: Option<ArrayOption>,
    /// A task for each value, which stands for {KEY} in the arguments; repeat it for each combination
    #[arg(long, value_name = "KEY=A,B,…", value_parser = axis)]
    sweep: Vec<Axis>,
    /// A task for each row of this CSV file, whose header has the keys
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
    /// What marks decimals in those rows [default: a comma, where that is beyond doubt]
    #[arg(long, value_enum, value_name = "MARK")]
    decimal: Option<Decimal>,
}

fn axis(text: &str) -> Result<Axis, &'static str> {
    let parts = text.split_once('=').filter(|(key, values)| !key.is_empty() && !values.is_empty());
    let (key, values) = parts.ok_or("write it as in focus=0,2.5,5")?;
    Ok(Axis { keys: vec![key.into()], values: values.split(',').map(String::from).collect() })
}

/// The words in braces, whether they are keys or not.
pub fn placeholders<T: AsRef<OsStr>>(texts: impl IntoIterator<Item = T>) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for text in texts {
        template::fill(text.as_ref(), |key| {
            found.insert(key.to_owned());
            None
        });
    }
    found
}

fn columns(sweep: &[Axis]) -> impl Iterator<Item = (&String, impl Iterator<Item = &String>)> {
    sweep.iter().flat_map(|Axis { keys, values }| {
        let column = |place| values.iter().skip(place).step_by(keys.len());
        keys.iter().zip((0..).map(column))
    })
}

impl SweepOptions {
    /// `sweep` has a job file's keys, and `used` the job's placeholders.
    pub fn array(&self, mut sweep: Vec<Axis>, used: &BTreeSet<String>) -> Result<Option<Array>> {
        for given in &self.sweep {
            match sweep.iter_mut().find(|known| known.keys == given.keys) {
                Some(known) => *known = given.clone(),
                None => sweep.push(given.clone()),
            }
        }
        if let Some(path) = &self.rows {
            let wanted = used.iter().filter(|key| {
                !ALWAYS.contains(&key.as_str()) && columns(&sweep).all(|(known, _)| known != *key)
            });
            let rows = rows::read(path, &Vec::from_iter(wanted.cloned()), self.decimal)?;
            sweep.insert(0, rows);
        }
        let mut keys = BTreeSet::new();
        if let Some((key, _)) = columns(&sweep).find(|(key, _)| !keys.insert(key.as_str())) {
            return Err(usage(format!("the sweep has the key `{key}` twice: rename one")));
        }
        keys.extend(ALWAYS);
        let unknown =
            used.iter().find(|key| template::is_name(key) && !keys.contains(key.as_str()));
        if let Some(key) = unknown.filter(|_| !sweep.is_empty()) {
            let nearest = suggestion(key, keys);
            return Err(usage(format!(
                "{{{key}}} is no key of the sweep; {nearest}, and {{{{{key}}}}} gives plain braces"
            )));
        }
        let ArrayOption { numbers, at_once } = self.array.clone().unwrap_or_default();
        let numbers = match (numbers, combinations(&sweep)) {
            (Some(numbers), _) => numbers,
            _ if sweep.is_empty() && at_once.is_none() => return Ok(None),
            _ if sweep.is_empty() => {
                return Err(usage(
                    "--array names no tasks, and there is no sweep: put their numbers before the %",
                ));
            }
            (None, count) if count > u64::from(LAST_TASK) => {
                return Err(usage(format!(
                    "the sweep has {count} tasks, over the limit of {LAST_TASK}: split it"
                )));
            }
            (None, count) => (0..count as u32).collect(),
        };
        Ok(Some(Array { numbers, at_once, sweep }))
    }
}

/// The words that a shell in the command would run as code.
fn shell_code(command: &[OsString]) -> impl Iterator<Item = &OsString> {
    let shells = command.iter().enumerate().filter(|(_, word)| is_shell(Path::new(word)));
    shells.filter_map(|(place, _)| {
        let is_c =
            |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
        let mut rest = command[place..].iter().skip_while(|word| !word.to_str().is_some_and(is_c));
        rest.find(|word| !word.as_encoded_bytes().starts_with(b"-"))
    })
}

/// Refuses a value that would become code, or lead out of the job's directory.
pub fn check_values(spec: &JobSpec, command: &[OsString]) -> Result<()> {
    let (in_code, in_outputs) = (placeholders(shell_code(command)), placeholders(&spec.outputs));
    let is_plain = |value: &&String| {
        !value.is_empty()
            && value.chars().all(|letter| letter.is_alphanumeric() || "+,-./:@_".contains(letter))
    };
    for (key, values) in spec.array.iter().flat_map(|array| columns(&array.sweep)) {
        let values =
            Vec::from_iter(values.filter(|_| in_code.contains(key) || in_outputs.contains(key)));
        if let Some(value) = values.iter().find(|value| in_code.contains(key) && !is_plain(value)) {
            return Err(usage(format!(
                "{{{key}}} stands in a shell's code, which would run the value {value:?}: write \"${}\" there, or pass it as an argument after the code",
                sweep_variable(key)
            )));
        }
        if let Some(value) =
            values.iter().find(|value| in_outputs.contains(key) && !stays_inside(value.as_ref()))
        {
            return Err(usage(format!(
                "the value {value:?} of `{key}` would put an output outside the job's directory: change it, or name outputs by {{task}}"
            )));
        }
    }
    Ok(())
}
