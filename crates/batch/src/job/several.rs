//! Several programs in one world: commands that are joined by `:`, and the file of `srun --multi-prog`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use cmde_client::outcome::usage;
use cmde_client::text;
use cmde_protocol::limits::{RANKS, SCRIPT_BYTES};

pub const SEPARATOR: &str = ":";
/// Stands for an argument that is a colon.
pub const ESCAPED: &str = "\\:";

/// One program, as its user has written it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Part {
    pub ranks: u32,
    /// `MPI_APPNUM`.
    pub number: u32,
    pub directory: Option<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub command: Vec<OsString>,
}

/// The words between the separators. A colon that ends the command separates nothing.
pub fn split(words: &[OsString]) -> Vec<&[OsString]> {
    let is_separator = |place: &usize| words[*place] == SEPARATOR && place + 1 < words.len();
    let ends = (0..words.len()).filter(is_separator).chain([words.len()]);
    ends.scan(0, |start, end| Some(&words[std::mem::replace(start, end + 1)..end])).collect()
}

pub fn unescaped(words: &[OsString]) -> Vec<OsString> {
    words.iter().map(|word| if word == ESCAPED { SEPARATOR.into() } else { word.clone() }).collect()
}

impl Part {
    /// Reads the options before the program, in the spellings of every launcher. `ranks` holds unless one says otherwise.
    fn of(words: &[OsString], number: u32, ranks: u32) -> Result<Self> {
        let (mut part, words) = (Self { ranks, number, ..Self::default() }, unescaped(words));
        let mut words = words.into_iter().peekable();
        let is_option = |word: &OsString| word.as_encoded_bytes().starts_with(b"-");
        while let Some(word) = words.next_if(is_option).filter(|word| word != "--") {
            let flag = word.to_string_lossy().into_owned();
            let digits = flag.strip_prefix("-n").filter(|rest| rest.parse::<u32>().is_ok());
            let (name, mut attached) =
                match digits.map(|digits| ("-n", digits)).or(flag.split_once('=')) {
                    Some((name, value)) => (name, Some(OsString::from(value))),
                    None => (&flag[..], None),
                };
            let mut value = || {
                attached
                    .take()
                    .or_else(|| words.next())
                    .ok_or_else(|| usage(format!("{name} needs a value")))
            };
            match name.trim_start_matches('-') {
                "n" | "np" | "ranks" | "ntasks" => {
                    let ranks = value()?
                        .to_str()
                        .and_then(|text| text.parse().ok())
                        .filter(|ranks| (1..=RANKS).contains(ranks));
                    part.ranks = ranks
                        .ok_or_else(|| usage(format!("{name} after a `:` must be 1 to {RANKS}")))?;
                }
                "wdir" | "wd" | "chdir" | "D" => part.directory = Some(value()?),
                "env" | "x" | "set-env" => {
                    let setting = value()?;
                    match setting.to_str().and_then(|text| text.split_once('=')) {
                        Some((name, value)) => part.environment.push((name.into(), value.into())),
                        // Ranks get the whole environment anyway.
                        None if name == "-x" => {}
                        None => part.environment.push((setting, value()?)),
                    }
                }
                _ => {
                    return Err(usage(format!(
                        "a `:` begins another program, which takes -n, -wdir and -env, and not {name}: put that before the first program, or write '\\:' for an argument that is a colon"
                    )));
                }
            }
        }
        part.command = words.collect();
        match part.command.is_empty() {
            true => Err(usage(
                "a `:` joins programs, and one has none: name it, or write '\\:' for an argument that is a colon",
            )),
            false => Ok(part),
        }
    }
}

/// The first has so many `ranks`, and any other one unless it says otherwise.
pub fn joined(segments: &[&[OsString]], ranks: u32) -> Result<Vec<Part>> {
    let part = |(number, words): (u32, &&[OsString])| {
        Part::of(words, number, if number == 0 { ranks } else { 1 })
    };
    (0..).zip(segments).map(part).collect()
}

/// The ranks that the first word of a line names, in their order. `None` for `*`.
fn named_ranks(list: &str) -> Result<Option<Vec<u32>>, String> {
    let number = |text: &str| text.parse::<u32>().ok().filter(|rank| *rank < RANKS);
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    };
    let mut ranks = Vec::new();
    for text in list.split(',').filter(|_| list != "*") {
        ranks.extend(
            range(text).ok_or(format!("`{text}` names no ranks: write them as 0,2-5 or *"))?,
        );
        if ranks.len() > RANKS as usize {
            return Err("it names a rank twice".into());
        }
    }
    Ok((list != "*").then_some(ranks))
}

/// Each line has ranks, a program and its arguments, in which `%t` is the rank and `%o` its place among those of the line.
pub fn from_file(path: &Path, more_arguments: &[OsString], ranks: u32) -> Result<Vec<Part>> {
    let (text, mut commands) =
        (text::read(path, SCRIPT_BYTES)?, vec![None; ranks.min(RANKS) as usize]);
    let (mut lines, mut number) = ((1..).zip(text.lines()), 0);
    while let Some((place, line)) = lines.next() {
        let mut line = line.trim().to_owned();
        while line.ends_with('\\')
            && let Some((_, next)) = lines.next()
        {
            line.pop();
            line += next.trim_end();
        }
        let mistake = |cause: String| text::mistake(path, place, cause);
        let words = shlex::split(&line).ok_or_else(|| mistake("a quote is not closed".into()))?;
        let Some((list, command)) = words.split_first() else { continue };
        if command.is_empty() {
            return Err(mistake("no program follows the ranks: name one".into()));
        }
        let rest = || Vec::from_iter((0..ranks).filter(|&rank| commands[rank as usize].is_none()));
        for (offset, rank) in
            named_ranks(list).map_err(mistake)?.unwrap_or_else(rest).into_iter().enumerate()
        {
            let fill = |word: &String| {
                word.replace("%t", &rank.to_string()).replace("%o", &offset.to_string()).into()
            };
            let command =
                Vec::from_iter(command.iter().map(fill).chain(more_arguments.iter().cloned()));
            let own = commands.get_mut(rank as usize);
            let own = own.ok_or_else(|| {
                mistake(format!("there is no rank {rank} among {ranks}: raise -n"))
            })?;
            if own.replace((number, command)).is_some() {
                return Err(mistake(format!("rank {rank} has a program already: name it once")));
            }
        }
        number += 1;
    }
    let mut parts = Vec::<Part>::new();
    for (rank, own) in commands.into_iter().enumerate() {
        let lacking = || {
            usage(format!(
                "{} gives rank {rank} no program: add a line for it, or one for *",
                path.display()
            ))
        };
        let (number, command) = own.ok_or_else(lacking)?;
        match parts.last_mut() {
            Some(last) if (last.number, &last.command) == (number, &command) => last.ranks += 1,
            _ => parts.push(Part { ranks: 1, number, command, ..Part::default() }),
        }
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<OsString> {
        text.split(' ').map(Into::into).collect()
    }

    fn shown(parts: Result<Vec<Part>>) -> String {
        let show = |part: &Part| {
            format!("{}x{} {}", part.ranks, part.number, part.command.join(" ".as_ref()).display())
        };
        parts.map_or_else(
            |error| error.to_string(),
            |parts| Vec::from_iter(parts.iter().map(show)).join("; "),
        )
    }

    #[test]
    fn a_colon_joins_programs_unless_it_is_escaped_or_last() {
        let of = |text| shown(joined(&split(&words(text)), 2));
        assert_eq!(of("a 1 : -np 3 b \\: : -n4 c : d :"), "2x0 a 1; 3x1 b :; 4x2 c; 1x3 d :");
        assert!(of("cut -d : -f1").contains("write '\\:'"));
        assert!(of("a : : b").contains("one has none"));
    }

    #[test]
    fn a_file_gives_each_rank_its_program() {
        let of = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            shown(from_file(file.path(), &words("z"), 5))
        };
        assert_eq!(
            of("# models\r\n4,0 a 'x %t' \\\r\n %o\r\n\r\n* b\r\n"),
            "1x0 a x 0 1 z; 3x1 b z; 1x0 a x 4 0 z"
        );
        assert!(of("0-3 a").contains("rank 4 no program"));
        assert!(of("0-5 a").contains("no rank 5"));
        assert!(of("0-4 a\n2 b").contains("rank 2 has a program already"));
    }
}
