//! Lists and files of hosts, as Hydra and Open MPI take them.

use std::path::Path;

use anyhow::Result;
use cmde_client::outcome::usage;
use cmde_client::text;
use cmde_protocol::limits::{RANKS, SCRIPT_BYTES};

use crate::slurm::hostlist;

/// A name, with its slots.
pub type Host = (String, u32);

/// Reads `name`, `name:4` or `name slots=4`, and passes over other settings.
fn host(line: &str) -> Result<Option<Host>, String> {
    let line = Vec::from_iter(line.split('=').map(str::trim)).join("=");
    let mut words = line
        .split(|letter: char| letter == ':' || letter.is_whitespace())
        .filter(|word| !word.is_empty());
    let Some(name) = words.next() else { return Ok(None) };
    let (mut slots, mut most) = (None, None);
    let count = |text: &str| {
        text.parse().ok().filter(|count| *count <= RANKS).ok_or(format!("`{text:.40}` is no number of slots up to {RANKS}: write one host on each line, as NAME, NAME:4 or NAME slots=4"))
    };
    for word in words {
        match word.split_once('=') {
            None => slots = Some(count(word)?),
            Some(("slots" | "cpu" | "count", text)) => slots = Some(count(text)?),
            Some(("max_slots" | "max-slots", text)) => most = Some(count(text)?),
            Some(("binding" | "ifhn" | "user" | "username" | "port", _)) => {}
            Some((key, _)) => {
                return Err(format!("`{key:.40}` is no setting of a host: use slots=N"));
            }
        }
    }
    if !name.chars().all(|letter| letter.is_alphanumeric() || "-_.@".contains(letter)) {
        return Err(format!("`{name:.40}` is no host's name: write one host on each line"));
    }
    Ok(Some((name.into(), slots.or(most).unwrap_or(1))).filter(|(_, slots)| *slots > 0))
}

fn checked(hosts: Vec<Host>, source: impl std::fmt::Display) -> Result<Vec<Host>> {
    match (1..=RANKS as usize).contains(&hosts.len()) {
        true => Ok(hosts),
        false => Err(usage(format!(
            "{source} names {} hosts with slots: give it 1 to {RANKS}",
            hosts.len()
        ))),
    }
}

pub fn of_list(list: &str) -> Result<Vec<Host>> {
    let names = hostlist::expand(list).map_err(usage)?;
    checked(
        names
            .iter()
            .filter_map(|name| host(name).transpose())
            .collect::<Result<_, _>>()
            .map_err(usage)?,
        format_args!("`{list}`"),
    )
}

pub fn of_file(path: &Path) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(text::read(path, SCRIPT_BYTES)?.lines()) {
        hosts.extend(
            host(line.split('#').next().unwrap_or(line))
                .map_err(|cause| text::mistake(path, number, cause))?,
        );
    }
    checked(hosts, path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launchers_way_gives_the_same_hosts() {
        let read = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            of_file(file.path()).map_err(|error| error.to_string())
        };
        for text in [
            "a:2\nb",
            "\u{feff}# ours\r\na slots = 2 max_slots=8\r\n\r\nb  # spare\r\nc slots=0",
            "a:2 ifhn=a0\n\tb:1\n",
        ] {
            assert_eq!(read(text).unwrap(), of_list("a:2,b").unwrap(), "{text}");
        }
        for (text, words) in [
            ("", "names 0 hosts"),
            ("a\nb c", "line 2: `c` is no number"),
            ("a,b", "no host's name"),
            ("a slot=2", "no setting"),
        ] {
            assert!(read(text).unwrap_err().contains(words), "{text}");
        }
    }
}
