//! A batch script: telling it from a program, and finding its directives.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use cmde_client::outcome::{say, usage};
use cmde_client::text;
use cmde_protocol::job::Script;
use cmde_protocol::limits::SCRIPT_BYTES;

use super::{Setting, Source, pbs, slurm};
use crate::job::program::is_executable;

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh"];
const ENDINGS: [&str; 5] = ["sh", "bash", "sbatch", "slurm", "pbs"];
const MARKS: [&str; 2] = ["#PBS", "#SBATCH"];

/// What a line of directives comes to.
#[derive(Default)]
pub struct Directives {
    pub options: Vec<(&'static str, Option<String>)>,
    /// What cmde cannot honour, and goes on without.
    pub passed_over: Vec<String>,
}

impl Directives {
    pub fn flag(&mut self, option: &'static str) {
        self.options.push((option, None));
    }

    pub fn set(&mut self, option: &'static str, value: impl ToString) {
        self.options.push((option, Some(value.to_string())));
    }
}

pub fn is_shell(path: &Path) -> bool {
    path.file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

pub fn wrap(code: &OsStr) -> Script {
    let text = [b"#!/bin/sh\n", code.as_bytes(), b"\n"].concat();
    Script { name: "wrap".into(), interpreter: "/bin/sh".into(), option: None, text, ranks: 1 }
}

/// Undoes the encoding and the line ends of an editor for Windows. Other bytes stay as they are.
fn as_for_unix(bytes: &[u8]) -> Vec<u8> {
    let (decoded, is_malformed) = text::decode(bytes);
    // A shell needs no valid text, and a replaced byte would change what the script does.
    let bytes = if is_malformed { bytes } else { decoded.as_bytes() };
    let (has_feeds, mut plain) = (bytes.contains(&b'\n'), Vec::new());
    for (place, &byte) in bytes.iter().enumerate() {
        match byte {
            b'\r' if bytes.get(place + 1) == Some(&b'\n') => {}
            b'\r' if !has_feeds => plain.push(b'\n'),
            byte => plain.push(byte),
        }
    }
    // A script with a NUL carries an archive, in which a CR is no line end.
    if bytes.contains(&0) { bytes.to_vec() } else { plain }
}

fn directive<'a>(line: &'a str, mark: &str) -> Option<&'a str> {
    line.strip_prefix(mark).filter(|rest| {
        rest.is_empty() || rest.starts_with(|letter: char| letter.is_whitespace() || letter == '-')
    })
}

/// `None` if the file is a program. If ranks are given, only directives make the file a script, unless it `must_be` one.
pub fn read(path: &Path, has_ranks: bool, must_be: bool) -> Result<Option<Source>> {
    if !path.is_file() || text::head(path, 3).is_ok_and(|head| head == b"\x7fELF") {
        return Ok(None);
    }
    let Ok(bytes) = text::head(path, SCRIPT_BYTES) else { return Ok(None) };
    let size = text::check_size(path, &bytes, SCRIPT_BYTES);
    let bytes = as_for_unix(&bytes);
    let lines = text::decode(&bytes).0.into_owned();
    let first =
        lines.trim_start().lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
    let has = |mark| lines.lines().any(|line| directive(line.trim_start(), mark).is_some());
    let is_script =
        path.extension().is_some_and(|ending| ENDINGS.iter().any(|known| ending == *known))
            || first.is_some_and(|line| {
                !is_executable(path) || line.split_whitespace().any(|word| is_shell(word.as_ref()))
            });
    if !must_be && !MARKS.into_iter().any(has) && (has_ranks || !is_script) {
        return Ok(None);
    }
    size?;
    if lines.trim().is_empty() {
        return Err(usage(format!("{} is empty: put the job's commands in it", path.display())));
    }
    let default = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let first = first.filter(|line| !line.is_empty()).unwrap_or(default);
    let (interpreter, option) = first
        .split_once([' ', '\t'])
        .map_or((first, None), |(program, rest)| (program, Some(rest.trim())));
    let (name, option) = (path.into(), option.map(OsString::from));
    let script = Script { name, interpreter: interpreter.into(), option, text: bytes, ranks: 1 };
    let is_for_pbs = has("#PBS") && !has("#SBATCH");
    let settings = settings(path, &lines)?;
    Ok(Some(Source { settings, script: Some(script), is_for_pbs, ..Source::default() }))
}

/// Slurm's directives come last, and so win, in a script that is written for both.
fn settings(path: &Path, lines: &str) -> Result<Vec<Setting>> {
    let is_command = |line: &str| !(line.trim().is_empty() || line.trim_start().starts_with('#'));
    let (first_command, mut settings) =
        (lines.lines().position(is_command).map_or(usize::MAX, |place| place + 1), Vec::new());
    for (mark, translate) in
        MARKS.into_iter().zip([pbs::translate as fn(Vec<String>) -> _, slurm::sbatch::translate])
    {
        for (number, line) in (1..).zip(lines.lines()) {
            let remark = |words: String| say(text::remark(path, number, words));
            let Some(rest) = directive(line, mark).filter(|_| number < first_command) else {
                if directive(&line.trim_start().to_uppercase(), mark).is_some() {
                    remark(format!(
                        "`{}` is ignored: a directive is in capitals, begins its line, and comes before the first command",
                        line.trim()
                    ));
                }
                continue;
            };
            let mistake = |cause| text::mistake(path, number, cause);
            let words = shlex::split(&rest.replace('\u{a0}', " "))
                .ok_or_else(|| mistake("a quote is not closed".to_owned()))?;
            if words.iter().any(|word| {
                word.starts_with(['–', '—', '−']) || word.contains(['“', '”', '‘', '’'])
            }) {
                let cause =
                    "a word processor has changed a dash or a quote: use -- and straight quotes";
                return Err(mistake(cause.into()));
            }
            let Directives { options, passed_over } = translate(words).map_err(mistake)?;
            passed_over.into_iter().for_each(|what| {
                remark(format!("cmde cannot honour {what}, and goes on without it"))
            });
            settings.extend(options.into_iter().map(|(option, value)| match value {
                Some(value) => Setting::new(number, option, value),
                None => Setting::flag(number, option),
            }));
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_gets_plain_utf_8_from_any_editor() {
        let plain = "#!/bin/sh\necho 束流\n";
        let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let wide = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        for saved in [plain.into(), plain.replace('\n', "\r").into(), marked.into(), wide] {
            assert_eq!(as_for_unix(&saved), plain.as_bytes());
        }
    }

    #[test]
    fn bytes_that_are_not_text_reach_the_shell_intact() {
        for saved in [&b"echo caf\xe9\n"[..], b"exit\n\x1f\x8b\0\r\n", b"\xef\xbb\xbf\necho \xe9\n"]
        {
            assert_eq!(as_for_unix(saved), saved);
        }
    }
}
