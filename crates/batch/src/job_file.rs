//! A job file. Most of its keys are options under another name.

use std::path::Path;

use anyhow::Result;
use cmde_client::text;
use cmde_protocol::array::Axis;
use cmde_protocol::limits::{SWEEP_BYTES, SWEEP_KEYS};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::{Setting, Source};
use crate::job::spellings::suggestion;

const VERSION: &str = "1";
/// The parser takes some 200 bytes for each value, and 50 for each token.
const VALUES: usize = 1_000_000;
const TOKENS: usize = 5 * VALUES;
const OWN_KEYS: [&str; 4] = ["version", "command", "env", "sweep"];
const LISTS: [&str; 4] = ["command", "inputs", "outputs", "chaos"];
/// Each key with its option, where that is not the same word.
const RENAMED: [(&str, &str); 4] = [
    ("name", "job-name"),
    ("memory", "mem"),
    ("memory_per_cpu", "mem-per-cpu"),
    ("directory", "chdir"),
];
const OPTIONS: [&str; 37] = [
    "account",
    "array",
    "begin",
    "channel_copies",
    "chaos",
    "chaos_seed",
    "checkpoint_every",
    "constraint",
    "container",
    "cpu_level",
    "cpus_per_task",
    "decimal",
    "dependency",
    "error",
    "files",
    "gpus",
    "gpus_per_task",
    "grace",
    "gres",
    "inputs",
    "journal",
    "log_quota",
    "on_divergence",
    "open_mode",
    "output",
    "outputs",
    "partition",
    "priority",
    "ranks",
    "recovery",
    "route",
    "rows",
    "savepoint_every",
    "scenario",
    "scratch",
    "seed",
    "signal",
];

type Value<'a> = Spanned<DeValue<'a>>;

fn known_keys() -> impl Iterator<Item = &'static str> {
    OWN_KEYS.into_iter().chain(RENAMED.map(|(key, _)| key)).chain(OPTIONS).chain(["time"])
}

fn in_order<'a>(table: &'a DeTable<'a>) -> Vec<(&'a str, usize, &'a Value<'a>)> {
    let mut entries = Vec::from_iter(
        table.iter().map(|(key, value)| (&key.get_ref()[..], key.span().start, value)),
    );
    entries.sort_by_key(|(_, offset, _)| *offset);
    entries
}

struct JobFile<'a> {
    path: &'a Path,
    text: &'a str,
}

pub fn read(path: &Path) -> Result<Source> {
    JobFile { path, text: &text::read(path, 2 * SWEEP_BYTES)? }.source()
}

impl JobFile<'_> {
    fn mistake(&self, offset: usize, cause: impl std::fmt::Display) -> anyhow::Error {
        text::mistake(self.path, text::line_at(self.text, offset), cause)
    }

    /// Counts with the lexer, which takes no memory.
    fn check_size(&self) -> Result<()> {
        let (mut values, mut keys) = (0, 0);
        for (tokens, token) in toml_parser::Source::new(self.text).lex().enumerate() {
            use TokenKind::{Comma, Equals, LeftCurlyBracket, LeftSquareBracket};
            values +=
                usize::from(matches!(token.kind(), Comma | LeftSquareBracket | LeftCurlyBracket));
            keys += usize::from(token.kind() == Equals);
            if values > VALUES || tokens > TOKENS || keys > VALUES / 10 {
                let cause = format!(
                    "a job file may have about {VALUES} values and {} keys: put the sweep in a CSV file, and name that as `rows`",
                    VALUES / 10
                );
                return Err(self.mistake(token.span().start(), cause));
            }
        }
        Ok(())
    }

    fn source(&self) -> Result<Source> {
        self.check_size()?;
        let table = DeTable::parse(self.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(text::line_at(self.text, offset) - 1).unwrap_or_default();
            let advice = match line.contains(['“', '”', '‘', '’', '\u{a0}']) {
                true => "use straight quotes and plain spaces",
                false => "write `key = value` once for each key, with text in quotes and a point for decimals",
            };
            self.mistake(offset, format!("{}; {advice}", error.message()))
        })?;
        let (mut source, entries) = (Source::default(), in_order(table.get_ref()));
        for &(_, offset, value) in entries.iter().filter(|(key, ..)| *key == "version") {
            let version = self.word(value);
            if version != VERSION {
                let cause = format!("this cmde reads version {VERSION}, not {version}: upgrade it");
                return Err(self.mistake(offset, cause));
            }
        }
        for (spelled, offset, value) in entries {
            let (key, line) = (spelled.replace('-', "_"), text::line_at(self.text, offset));
            let mut set = |option: &str, value: String| {
                source.settings.push(Setting::new(line, option, value))
            };
            match (&key[..], value.get_ref()) {
                ("version", _) => {}
                ("command", DeValue::String(text)) => {
                    source.command =
                        split_command(text).map_err(|cause| self.mistake(offset, cause))?
                }
                ("command", _) => source.command = self.words(value),
                ("sweep", DeValue::String(rows)) => set("rows", rows.to_string()),
                ("sweep", DeValue::Table(keys)) if keys.len() > SWEEP_KEYS => {
                    let cause =
                        format!("a sweep may have {SWEEP_KEYS} keys: put the rest in a file");
                    return Err(self.mistake(offset, cause));
                }
                ("sweep", DeValue::Table(keys)) => {
                    let axes = in_order(keys).into_iter().map(|entry| self.axis(entry));
                    source.sweep = axes.collect::<Result<_>>()?
                }
                ("env", DeValue::Table(variables)) => {
                    for (name, offset, value) in in_order(variables) {
                        self.check_place(name, offset, "env")?;
                        set("set-env", format!("{name}={}", self.word(value)));
                    }
                }
                ("sweep" | "env", _) => {
                    let cause = format!("write [{key}] on a line of its own, and its keys below");
                    return Err(self.mistake(offset, cause));
                }
                ("journal", DeValue::Boolean(is_kept)) => {
                    source.settings.extend((!is_kept).then(|| Setting::flag(line, "no-journal")))
                }
                (key, _) if !known_keys().any(|known| known == key) => {
                    let nearest = suggestion(key, known_keys());
                    let cause = format!("`{spelled}` is an unknown key; {nearest}");
                    return Err(self.mistake(offset, cause));
                }
                (key, _) if LISTS.contains(&key) => {
                    self.words(value).into_iter().for_each(|word| set(key, word))
                }
                ("dependency" | "partition" | "constraint" | "array" | "gres", _) => {
                    set(&key, self.words(value).join(","))
                }
                (_, DeValue::Array(_) | DeValue::Table(_)) => {
                    let cause =
                        format!("`{key}` takes one value: only those under [sweep] can vary");
                    return Err(self.mistake(offset, cause));
                }
                (key, _) => {
                    let renamed = RENAMED.iter().find(|(known, _)| *known == key);
                    let option =
                        renamed.map_or(key.replace('_', "-"), |(_, option)| (*option).into());
                    set(&option, self.word(value))
                }
            }
        }
        if source.command.is_empty() {
            let cause =
                r#"the job has no command: add one, such as command = ["python3", "scan.py"]"#;
            return Err(self.mistake(0, cause));
        }
        Ok(source)
    }

    /// A line that is added at the end of a file lands in its last table.
    fn check_place(&self, key: &str, offset: usize, table: &str) -> Result<()> {
        match known_keys().any(|known| known == key.replace('-', "_")) {
            true => Err(self.mistake(offset, format!("`{key}` is a key of the job, but stands under [{table}]: move it above that, or rename it"))),
            false => Ok(()),
        }
    }

    fn axis(&self, (key, offset, value): (&str, usize, &Value)) -> Result<Axis> {
        let is_used = || self.text.contains(&format!("{{{key}}}"));
        if LISTS.contains(&key) || !value.get_ref().is_array() {
            self.check_place(key, offset, "sweep")
                .or_else(|error| is_used().then_some(()).ok_or(error))?;
        }
        match value.get_ref() {
            DeValue::Table(_) => {
                let cause = format!("`{key}` needs a list of its values, such as [0, 2.5, 5]");
                return Err(self.mistake(offset, cause));
            }
            DeValue::Array(items) if items.is_empty() => {
                let cause = format!("`{key}` has no values, so there would be no tasks: add one");
                return Err(self.mistake(offset, cause));
            }
            DeValue::Array(items) => self.check_commas(items)?,
            _ => {}
        }
        Ok(Axis { keys: vec![key.into()], values: self.words(value) })
    }

    fn check_commas(&self, items: &[Value]) -> Result<()> {
        let is_close = |pair: &&[Value]| pair[0].span().end + 1 == pair[1].span().start;
        let is_whole = |pair: &&[Value]| pair.iter().all(|item| item.get_ref().is_integer());
        let is_spaced = |pair: &[Value]| {
            !is_close(&pair) && !self.text[pair[0].span().end..pair[1].span().start].contains('\n')
        };
        let suspect = items.windows(2).filter(is_close).find(is_whole);
        if let Some(pair) = suspect.filter(|_| items.windows(2).any(is_spaced)) {
            let [whole, part] = [&pair[0], &pair[1]].map(|item| self.word(item));
            let cause = format!(
                "`{whole},{part}` may be a decimal comma or two values: write {whole}.{part}, or put a space after the comma"
            );
            return Err(self.mistake(pair[0].span().start, cause));
        }
        Ok(())
    }

    fn words(&self, value: &Value) -> Vec<String> {
        match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| self.word(item)).collect(),
            _ => vec![self.word(value)],
        }
    }

    /// A number keeps its digits as they are written. A list or a table becomes JSON.
    fn word(&self, value: &Value) -> String {
        let json = |value: &Value| match value.get_ref() {
            DeValue::String(_) | DeValue::Datetime(_) => {
                serde_json::json!(self.word(value)).to_string()
            }
            _ => self.word(value),
        };
        match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(_) | DeValue::Float(_) => {
                self.text[value.span()].trim_start_matches('+').replace('_', "")
            }
            DeValue::Boolean(_) | DeValue::Datetime(_) => self.text[value.span()].into(),
            DeValue::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(json)).join(","))
            }
            DeValue::Table(table) => {
                let fields = in_order(table)
                    .into_iter()
                    .map(|(key, _, value)| format!("{}:{}", serde_json::json!(key), json(value)));
                format!("{{{}}}", Vec::from_iter(fields).join(","))
            }
        }
    }
}

fn split_command(text: &str) -> Result<Vec<String>, &'static str> {
    let words = shlex::split(text).ok_or("a quote in the command is not closed")?;
    let is_quoted =
        |word: &str| text.contains(&format!("{word}'")) || text.contains(&format!("{word}\""));
    let is_code = |word: &str| word.contains(['|', '&', ';', '<', '>', '$', '`', '*']);
    match words.iter().any(|word| is_code(word) && !is_quoted(word)) {
        true => Err(
            r#"no shell reads the command: write it as a list, such as ["sh", "-c", "solve \"$1\" > out", "sh", "{key}"]"#,
        ),
        false => Ok(words),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(text: &str) -> Result<Source> {
        JobFile { path: "job.toml".as_ref(), text }.source()
    }

    #[test]
    fn values_keep_their_order_and_their_digits() {
        let text = "command = 'scan \"a b\"'\ntime = 00:05:00\n[sweep]\nz = [0, 2.50, 1e-3, 1_000]\na = [true, 'x y', [1, 'b'], {k = 2}]\n";
        let Source { command, settings, sweep, .. } = source(text).unwrap();
        assert_eq!(command, ["scan", "a b"]);
        assert_eq!(settings, [Setting::new(2, "time", "00:05:00")]);
        assert_eq!(sweep[0].values, ["0", "2.50", "1e-3", "1000"]);
        assert_eq!(sweep[1].values, ["true", "x y", r#"[1,"b"]"#, r#"{"k":2}"#]);
    }

    #[test]
    fn a_mistake_is_told_with_its_line() {
        for (text, words) in [
            (
                "\nmemroy = '1G'",
                "line 3: `memroy` is an unknown key; the nearest known is `memory`",
            ),
            ("[sweep]\nx = [0, 2,5, 5]", "line 3: `2,5` may be a decimal comma"),
            ("[sweep]\nx = [1]\ntime = '5m'", "line 4: `time` is a key of the job"),
            ("[sweep]\nx = []", "line 3: `x` has no values"),
            ("name = “scan”", "straight quotes"),
            ("ranks = [1, 2]", "line 2: `ranks` takes one value"),
            ("later = 1\nversion = 2", "line 3: this cmde reads version 1"),
        ] {
            let message = source(&format!("command = ['true']\n{text}")).err().unwrap().to_string();
            assert!(message.contains(words), "{message}");
        }
        assert!(split_command("solve {x} >out").is_err() && split_command("sh -c 'a > b'").is_ok());
    }
}
