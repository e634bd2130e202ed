//! Placeholders: `{key}` in a task's arguments, and `%j` and its like in the names of output files.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::JobId;
use crate::Rank;
use crate::job::JobSpec;

/// Replaces each `{key}` that `lookup` knows, and leaves other braces alone. `{{name}}` gives
/// `{name}`, and `${name}` is the shell's. A value is never looked at again.
pub fn fill(text: &OsStr, mut lookup: impl FnMut(&str) -> Option<String>) -> OsString {
    let (mut rest, mut filled) = (text.as_bytes(), Vec::new());
    while let Some(open) = rest.iter().position(|&byte| byte == b'{') {
        let is_the_shells = rest[..open].ends_with(b"$");
        filled.extend_from_slice(&rest[..open]);
        rest = &rest[open..];
        let (value, len) = match (braced(rest), braced(&rest[1..])) {
            (_, Some(name)) if is_name(name) && rest[name.len() + 3..].starts_with(b"}") => {
                (Some(format!("{{{name}}}")), name.len() + 4)
            }
            (Some(key), _) if !is_the_shells => (lookup(key), key.len() + 2),
            _ => (None, 1),
        };
        let (value, len) = value.map_or(("{".into(), 1), |value| (value, len));
        filled.extend_from_slice(value.as_bytes());
        rest = &rest[len..];
    }
    OsString::from_vec([&filled, rest].concat())
}

pub fn fill_text(text: &str, lookup: impl FnMut(&str) -> Option<String>) -> String {
    fill(text.as_ref(), lookup).to_string_lossy().into_owned()
}

fn braced(text: &[u8]) -> Option<&str> {
    let inside = text.strip_prefix(b"{")?;
    let end = inside.iter().position(|byte| b"{}".contains(byte))?;
    str::from_utf8(&inside[..end]).ok().filter(|_| inside[end] == b'}')
}

/// Whether braces around it are most likely meant as a placeholder.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
        && text.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
}

/// A user's text as one part of a path, which leads to no other directory, and is no pattern.
pub fn file_name(text: &str) -> String {
    if text == ".." { "__".into() } else { text.replace(['/', '%'], "_") }
}

/// Slurm's patterns, each with an optional width as in `%3a`. The error is a letter that is none.
/// `rank` is given for a file of one rank's own, or of a step.
pub fn output_name(
    pattern: &OsStr,
    id: JobId,
    spec: &JobSpec,
    rank: Option<Rank>,
) -> Result<OsString, char> {
    let (step, rank) = (rank.map(|_| spec.conduct.step), rank.unwrap_or_default());
    let node = spec.conduct.nodes.get(rank.index()).copied().unwrap_or(0);
    let (mut bytes, mut name) = (pattern.as_bytes().iter().copied().peekable(), Vec::new());
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            name.push(byte);
            continue;
        }
        let digits = std::iter::from_fn(|| bytes.next_if(u8::is_ascii_digit));
        let width = digits.fold(0, |width, digit| (10 * width + usize::from(digit - b'0')).min(10));
        let value = match bytes.next().unwrap_or(b'%') {
            b'%' => "%".into(),
            b'A' => format!("{:0width$}", id.number),
            b'a' => format!("{:0width$}", id.task.unwrap_or(0)),
            b'J' if step.is_some() => format!("{:0width$}.{}", id.as_number(), spec.conduct.step),
            b'j' | b'J' => format!("{:0width$}", id.as_number()),
            b'n' => format!("{node:0width$}"),
            b't' => format!("{:0width$}", rank.0),
            b'N' => crate::nodes::name(node),
            b's' => step.map_or("batch".into(), |step| format!("{step:0width$}")),
            b'u' => file_name(spec.user.as_ref().unwrap_or(&spec.account)),
            b'x' => file_name(&job_name(spec)),
            other => return Err(other.into()),
        };
        name.extend_from_slice(value.as_bytes());
    }
    Ok(OsString::from_vec(name))
}

/// A step has a name of its own, and knows its script's by the variable.
fn job_name(spec: &JobSpec) -> String {
    let of_script = spec
        .environment
        .iter()
        .find(|(name, _)| name == "SLURM_JOB_NAME" && spec.step_of.is_some());
    of_script.map_or(spec.name.clone(), |(_, value)| value.to_string_lossy().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Program;

    #[test]
    fn only_known_keys_are_filled_and_only_once() {
        for (text, filled) in [
            ("-x={a},{b c}", "-x={b c},2"),
            ("{{a}} ${a} {other} {} {", "{a} ${a} {other} {} {"),
            (r#"{"k":{b c}}"#, r#"{"k":2}"#),
        ] {
            let lookup = |key: &str| match key {
                "a" => Some("{b c}".into()),
                "b c" => Some("2".into()),
                _ => None,
            };
            assert_eq!(fill_text(text, lookup), filled);
        }
    }

    #[test]
    fn an_output_name_stays_in_its_directory() {
        let spec = JobSpec::new("../up".into(), Program::Builtin("pi".into()), 1);
        let name =
            |pattern: &str| output_name(pattern.as_ref(), JobId::new(7).with_task(3), &spec, None);
        assert_eq!(name("%x/%A_%3a-%j%%").unwrap(), ".._up/7_003-70000003%");
        assert_eq!(name("%q"), Err('q'));
    }
}
