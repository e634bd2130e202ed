//! `KIND:TARGET[+TARGET…][@TIME|@message=N][/OPTION=VALUE…]`

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::{Fault, FaultKind, Impairment, Rhythm, Target, Trigger, Trouble, Way};
use crate::duration::milliseconds;
use crate::{ComponentId, Rank, Role};

/// Twice as long as a local cluster bears a silence.
const LASTS_MS: u64 = 10_000;
const LONGEST_MS: u64 = 24 * 3_600_000;
const DELAY_MS: u64 = 50;
const LOSS_PERCENT: f64 = 5.0;
const EXAMPLES: [(&str, &str); 8] = [
    ("kill", "kill:rank=1@2s"),
    ("pause", "pause:executor@2s/for=3s"),
    ("drain", "drain:executor/every=10s"),
    ("partition", "partition:cm-1@2s/for=8s/way=out"),
    ("delay", "delay:executor@0s/by=20ms/for=1m"),
    ("loss", "loss:channel-memory@1s/share=5%"),
    ("damage", "damage:rank=1@2s"),
    ("full-disk", "full-disk:checkpoint-server@2s/for=5s"),
];
const PHASES: [(&str, Trigger); 3] =
    [("upload", Trigger::Upload), ("replay", Trigger::Replay), ("filling", Trigger::Filling)];

/// Each is taken out as it is read, so that one which has no use is left over.
struct Options<'a>(BTreeMap<&'a str, &'a str>);

impl Options<'_> {
    fn take<T>(
        &mut self,
        name: &str,
        read: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        self.0.remove(name).map(read).transpose().map_err(|cause| format!("in /{name}, {cause}"))
    }

    fn lasts_ms(&mut self) -> Result<u64, String> {
        Ok(self.take("for", span)?.unwrap_or(LASTS_MS))
    }

    fn links(&mut self, trouble: Trouble) -> Result<FaultKind, String> {
        let way = self.take("way", |text| {
            one_of(text, &[("in", Some(Way::In)), ("out", Some(Way::Out)), ("both", None)])
        })?;
        Ok(FaultKind::Links(Impairment { trouble, way: way.flatten(), ms: self.lasts_ms()? }))
    }

    fn kind(&mut self, word: &str) -> Result<FaultKind, String> {
        match word {
            "kill" => Ok(FaultKind::Kill),
            "drain" => Ok(FaultKind::Drain),
            "damage" => Ok(FaultKind::Damage),
            "pause" => Ok(FaultKind::Pause { ms: self.lasts_ms()? }),
            "full-disk" => Ok(FaultKind::FullDisk { ms: self.lasts_ms()? }),
            "partition" => self.links(Trouble::Partition),
            "delay" => {
                let ms = self.take("by", span)?.unwrap_or(DELAY_MS);
                self.links(Trouble::Delay { ms })
            }
            "loss" => {
                let percent = self.take("share", percent)?.unwrap_or(LOSS_PERCENT);
                self.links(Trouble::Loss { percent })
            }
            _ => Err(format!("`{word}` is none of {}", EXAMPLES.map(|(word, _)| word).join(", "))),
        }
    }
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let names = || Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
    let found = choices.iter().find(|(name, _)| *name == text);
    found.map(|(_, choice)| *choice).ok_or_else(|| format!("`{text}` is none of {}", names()))
}

fn span(text: &str) -> Result<u64, String> {
    Some(milliseconds(text)?)
        .filter(|ms| (1..=LONGEST_MS).contains(ms))
        .ok_or(format!("`{text}` is not between 1ms and 24h"))
}

fn percent(text: &str) -> Result<f64, String> {
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
    number
        .filter(|&percent| percent > 0.0 && percent < 100.0)
        .ok_or(format!("`{text}` is not above 0% and below 100%"))
}

fn count<T: FromStr + Default + PartialEq>(text: &str) -> Result<T, String> {
    let count = text.parse().ok().filter(|count| *count != T::default());
    count.ok_or(format!("`{text}` is not a number from 1"))
}

fn rank(text: &str) -> Result<Rank, String> {
    text.parse().map(Rank).map_err(|_| format!("`{text}` is not a rank's number"))
}

/// The trimmed parts before and after `mark`, if it is there.
fn split(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(first, rest)| (first.trim(), Some(rest.trim())))
}

fn target(text: &str) -> Result<Target, String> {
    let (word, name) = split(text, '=');
    let role = Role::ALL.into_iter().find(|role| role.name() == word);
    let target = match (word, role, name) {
        ("rank", _, name) => Some(Target::Rank(name.map(rank).transpose()?)),
        ("host", _, name) => Some(Target::Host(name.map(String::from))),
        (_, Some(role), None) => Some(Target::Any(role)),
        (_, Some(role), Some(name)) => {
            let id =
                name.parse().map(|number| ComponentId { role, number }).ok().or(name.parse().ok());
            id.filter(|id| id.role == role).map(Target::Named)
        }
        _ => text.parse().ok().map(Target::Named),
    };
    match target {
        None
        | Some(Target::Any(Role::Client) | Target::Named(ComponentId { role: Role::Client, .. })) => {
            Err(format!(
                "`{text}` names no target: those are rank, rank=N, executor, channel-memory, checkpoint-server, dispatcher, an id such as ex-2, host and host=NAME"
            ))
        }
        Some(target) => Ok(target),
    }
}

fn parse(text: &str) -> Result<Fault, String> {
    let mut parts = text.split('/').map(str::trim);
    let (word, rest) = parts
        .next()
        .and_then(|head| head.split_once(':'))
        .ok_or("it has no colon after its kind; a comma parts faults, and + joins targets")?;
    let mut options = Options(BTreeMap::new());
    for part in parts {
        let (name, value) = part.split_once('=').ok_or(format!("`/{part}` has no =VALUE"))?;
        if options.0.insert(name.trim(), value.trim()).is_some() {
            return Err(format!("/{name} is given twice"));
        }
    }
    let (word, (targets, when)) = (word.trim(), split(rest, '@'));
    let kind = options.kind(word)?;
    let targets =
        targets.split('+').map(|text| target(text.trim())).collect::<Result<Vec<_>, _>>()?;
    let is_named = |target: &Target| {
        matches!(target, Target::Rank(Some(_)) | Target::Named(_) | Target::Host(Some(_)))
    };
    for (place, target) in targets.iter().enumerate() {
        if is_named(target) && targets[..place].contains(target) {
            return Err(format!("`{target}` is named twice"));
        }
    }
    let is_spared = |target: &&Target| match **target {
        Target::Rank(_) => !kind.befalls(None),
        Target::Any(role) | Target::Named(ComponentId { role, .. }) => !kind.befalls(Some(role)),
        Target::Host(_) => kind == FaultKind::Damage,
    };
    if let Some(target) = targets.iter().find(is_spared) {
        return Err(format!("{word} cannot be done to `{target}`"));
    }
    if let Some(phase) = when.filter(|when| PHASES.iter().any(|(name, _)| name == when)) {
        return Err(format!("a phase is written /during={phase}"));
    }
    let message = when.and_then(|when| when.strip_prefix("message=")).map(count).transpose()?;
    let at_ms = when.filter(|_| message.is_none()).map(milliseconds).transpose()?;
    let (mut trigger, mut rhythm, mut times) = (message.map(Trigger::Message), Rhythm::Once, None);
    if trigger.is_none() {
        trigger = options.take("during", |text| one_of(text, &PHASES))?;
        if let Some(ms) = options.take("every", span)? {
            rhythm = Rhythm::Every { ms };
        } else if let Some(mean_ms) = options.take("mtbf", span)? {
            rhythm = Rhythm::Random { mean_ms };
        }
    }
    if rhythm != Rhythm::Once {
        times = options.take("times", count)?;
    }
    let of = options.take("of", rank)?;
    match options.0.into_keys().next() {
        Some(name) => Err(format!("/{name} is unknown, or does not go with the rest")),
        None => Ok(Fault { kind, targets, at_ms, trigger, rhythm, times, of }),
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_alike = |(word, _): &&(&str, &str)| {
            text.split_once(':').is_some_and(|(own, _)| own.trim() == *word)
        };
        let (_, example) = EXAMPLES.iter().find(is_alike).unwrap_or(&EXAMPLES[0]);
        parse(text).map_err(|cause| format!("{cause}; write it like {example}"))
    }
}

impl TryFrom<String> for Fault {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        fault.to_string()
    }
}

fn time(ms: u64) -> String {
    match (ms / 1_000, ms % 1_000) {
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{ms}ms"),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(None) => write!(formatter, "rank"),
            Self::Rank(Some(rank)) => write!(formatter, "rank={rank}"),
            Self::Any(role) => write!(formatter, "{role}"),
            Self::Named(id) => write!(formatter, "{id}"),
            Self::Host(None) => write!(formatter, "host"),
            Self::Host(Some(name)) => write!(formatter, "host={name}"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = Vec::new();
        let (word, lasts_ms) = match self.kind {
            FaultKind::Kill => ("kill", None),
            FaultKind::Drain => ("drain", None),
            FaultKind::Damage => ("damage", None),
            FaultKind::Pause { ms } => ("pause", Some(ms)),
            FaultKind::FullDisk { ms } => ("full-disk", Some(ms)),
            FaultKind::Links(Impairment { trouble, way, ms }) => {
                let (word, measure) = match trouble {
                    Trouble::Partition => ("partition", None),
                    Trouble::Delay { ms } => ("delay", Some(("by", time(ms)))),
                    Trouble::Loss { percent } => ("loss", Some(("share", format!("{percent}%")))),
                };
                options.extend(measure);
                options.extend(
                    way.map(|way| ("way", if way == Way::In { "in" } else { "out" }.into())),
                );
                (word, Some(ms))
            }
        };
        options.extend(lasts_ms.map(|ms| ("for", time(ms))));
        let phase = PHASES.iter().find(|(_, trigger)| Some(*trigger) == self.trigger);
        options.extend(phase.map(|(name, _)| ("during", name.to_string())));
        options.extend(match self.rhythm {
            Rhythm::Once => None,
            Rhythm::Every { ms } => Some(("every", time(ms))),
            Rhythm::Random { mean_ms } => Some(("mtbf", time(mean_ms))),
        });
        options.extend(self.times.map(|times| ("times", times.to_string())));
        options.extend(self.of.map(|rank| ("of", rank.to_string())));
        let targets = Vec::from_iter(self.targets.iter().map(Target::to_string));
        write!(formatter, "{word}:{}", targets.join("+"))?;
        match (self.trigger, self.at_ms) {
            (Some(Trigger::Message(count)), _) => write!(formatter, "@message={count}")?,
            (_, Some(ms)) => write!(formatter, "@{}", time(ms))?,
            _ => {}
        }
        options.iter().try_for_each(|(name, value)| write!(formatter, "/{name}={value}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_read_is_written_so_that_it_reads_the_same() {
        for (text, plain) in [
            (" kill : executor=ex-2 + rank @ 1.5s ", "kill:ex-2+rank@1500ms"),
            ("kill:executor=2/every=3s/times=4", "kill:ex-2/every=3s/times=4"),
            ("drain:host=a.example/mtbf=1m", "drain:host=a.example/mtbf=60s"),
            ("pause:dispatcher@message=7/of=2", "pause:dispatcher@message=7/for=10s/of=2"),
            (
                "loss:cm-1/share=0.5 %/way=in/during=filling",
                "loss:cm-1/share=0.5%/way=in/for=10s/during=filling",
            ),
            ("delay:host/way=both", "delay:host/by=50ms/for=10s"),
        ] {
            let fault: Fault = text.parse().unwrap();
            assert_eq!((fault.to_string(), plain.parse()), (plain.into(), Ok(fault)));
        }
        for (word, example) in EXAMPLES {
            assert!(example.parse::<Fault>().unwrap().to_string().starts_with(word));
        }
    }

    #[test]
    fn a_malformed_fault_gets_its_cause_and_an_example() {
        for (text, cause) in [
            ("kill", "no colon"),
            ("crash:rank@1s", "`crash` is none of kill, pause"),
            ("kill:rank=x@1s", "`x` is not a rank"),
            ("kill:disk@1s", "`disk` names no target"),
            ("kill:client", "names no target"),
            ("kill:executor=cm-1", "names no target"),
            ("kill:cm-1+cm-1", "named twice"),
            ("kill:rank@upload", "/during=upload"),
            ("kill:rank+", "`` names no target"),
            ("kill:rank@2", "not a duration"),
            ("kill:rank/every=0s", "in /every, `0s` is not between"),
            ("kill:rank/every=1s/mtbf=1s", "/mtbf is unknown, or does not go"),
            ("kill:rank@message=3/every=1s", "/every"),
            ("kill:rank@message=0", "from 1"),
            ("kill:rank/for=1s", "/for"),
            ("kill:rank/of=1/of=2", "twice"),
            ("partition:rank=1", "cannot be done to `rank=1`; write it like partition:"),
            ("loss:ex-1/share=0.1", "below 100%"),
        ] {
            let error = text.parse::<Fault>().unwrap_err();
            assert!(error.contains(cause) && error.contains("write it like"), "{error}");
        }
    }
}
