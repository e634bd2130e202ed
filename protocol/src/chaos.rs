//! Faults to inject, and their spelling: `kill:rank=1@2s`, `kill:executor/every=3s`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{ComponentId, Rank, Role};

/// What to kill. `None` draws one of the job's own at random.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Rank(Option<Rank>),
    Executor(Option<ComponentId>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub target: Target,
    /// Counted from the job's start.
    pub at_ms: u64,
    pub every_ms: Option<u64>,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text.trim()).map_err(|cause| {
            format!("{cause}; write it like kill:rank=1@2s or kill:executor/every=3s")
        })
    }
}

fn parse(text: &str) -> Result<Fault, String> {
    let rest = text.strip_prefix("kill:").ok_or("a fault starts with `kill:`")?;
    let (rest, every_ms) = split_duration(rest, "/every=")?;
    let (target, at_ms) = split_duration(rest, "@")?;
    if every_ms == Some(0) {
        return Err("the period is zero".into());
    }
    let number = |text: &str| text.parse().map_err(|_| format!("`{target}` names no target"));
    let target = match target.split_once('=') {
        None if target == "rank" => Target::Rank(None),
        None if target == "executor" => Target::Executor(None),
        Some(("rank", rank)) => Target::Rank(Some(Rank(number(rank)?))),
        Some(("executor", name)) => {
            let number = number(name.strip_prefix("ex-").unwrap_or(name))?;
            Target::Executor(Some(ComponentId { role: Role::Executor, number }))
        }
        _ => return Err(format!("`{target}` is neither `rank` nor `executor`")),
    };
    Ok(Fault { target, at_ms: at_ms.or(every_ms).ok_or("the fault has no time")?, every_ms })
}

fn split_duration<'a>(text: &'a str, separator: &str) -> Result<(&'a str, Option<u64>), String> {
    match text.split_once(separator) {
        None => Ok((text, None)),
        Some((rest, duration)) => Ok((rest, Some(milliseconds(duration)?))),
    }
}

/// Reads `500ms`, `30s` or `2h`.
pub fn milliseconds(text: &str) -> Result<u64, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|_| format!("`{text}` is not a duration such as 500ms, 30s or 2h"))?;
    // Half a million years is as good as never, and leaves room to add the time of day.
    Ok(duration.as_millis().min(1 << 54) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_are_read() {
        let fault = |target, at_ms, every_ms| Ok(Fault { target, at_ms, every_ms });
        assert_eq!("kill:rank=1@2s".parse(), fault(Target::Rank(Some(Rank(1))), 2000, None));
        assert_eq!(
            "kill:executor/every=3s".parse(),
            fault(Target::Executor(None), 3000, Some(3000))
        );
        assert_eq!("kill:rank@1.5s/every=50ms".parse(), fault(Target::Rank(None), 1500, Some(50)));
    }

    #[test]
    fn a_malformed_fault_gets_its_cause_and_an_example() {
        for (text, cause) in [
            ("pause:rank@1s", "starts with"),
            ("kill:rank=1", "no time"),
            ("kill:rank=x@1s", "names no target"),
            ("kill:disk@1s", "neither"),
            ("kill:rank@2", "not a duration"),
            ("kill:rank/every=0s", "zero"),
        ] {
            let error = text.parse::<Fault>().unwrap_err();
            assert!(error.contains(cause) && error.contains("kill:rank=1@2s"), "{error}");
        }
    }
}
