//! Times, sizes, arrays and dependencies, as people and Slurm write them.

use std::collections::BTreeSet;

use cmde_protocol::array::Numbers;
use cmde_protocol::conduct::{Reach, Signal};
use cmde_protocol::duration::milliseconds;
use cmde_protocol::job::{After, Dependency};
use cmde_protocol::limits::LAST_TASK;

pub(crate) fn is_whole_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn without_comma(text: &str) -> Result<&str, String> {
    match text.contains(',') {
        true => Err(format!(
            "the comma in `{text}` may mean decimals or thousands: use a point, or leave it out"
        )),
        false => Ok(text.trim()),
    }
}

/// Returns milliseconds, and zero for no limit.
pub fn time_limit(text: &str) -> Result<u64, String> {
    // A capital M would be months.
    let text = without_comma(text)?.to_lowercase();
    if ["unlimited", "infinite", "-1"].contains(&&text[..]) {
        return Ok(0);
    }
    let (days, clock) =
        text.split_once('-').map_or((None, &text[..]), |(days, clock)| (Some(days), clock));
    let parts = Vec::from_iter(days.into_iter().chain(clock.split(':')));
    let units_s: &[u64] = match (days, parts.len()) {
        (None, 1 | 2) => &[60, 1],
        (None, 3) => &[3_600, 60, 1],
        (Some(_), 2..=4) => &[86_400, 3_600, 60, 1],
        _ => &[],
    };
    let part_ms =
        |(part, unit_s): (&&str, &u64)| Some(u64::from(part.parse::<u32>().ok()?) * unit_s * 1_000);
    let as_slurm =
        parts.iter().zip(units_s).map(part_ms).sum::<Option<u64>>().filter(|_| !units_s.is_empty());
    as_slurm.or_else(|| milliseconds(&text).ok()).ok_or_else(|| {
        format!("`{text}` is not a time such as 90s, 5m or 2h, or Slurm's MINUTES, MM:SS, HH:MM:SS or D-HH:MM:SS")
    })
}

pub fn size(text: &str) -> Result<u64, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(without_comma(text)?);
    parsed.map_err(|_| format!("`{text}` is not a size such as 300M or 2G"))
}

/// A bare number is in MiB, as for Slurm.
pub fn memory(text: &str) -> Result<u64, String> {
    match text.trim() {
        bare if is_whole_number(bare) => size(&format!("{bare}M")),
        bare if bare.parse::<f64>().is_ok() => Err(format!("`{bare}` needs a unit, as in {bare}G")),
        _ => size(text),
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArrayOption {
    /// `None` stands for all tasks of the sweep.
    pub numbers: Option<Numbers>,
    pub at_once: Option<u32>,
}

pub fn array(text: &str) -> Result<ArrayOption, String> {
    let malformed = || format!("`{text}` is not an array such as 0-99, 1,3,7 or 0-99:2%4");
    let number = |digits: &str| match digits.trim().parse() {
        Ok(number @ ..=LAST_TASK) => Ok(number),
        _ if is_whole_number(digits.trim()) => {
            Err(format!("{digits} is over an array's limit of {LAST_TASK}: split it"))
        }
        _ => Err(malformed()),
    };
    let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
    let (list, at_once) = match bare.split_once('%') {
        Some((list, most)) => (list, Some(number(most)?)),
        None => (bare, None),
    };
    if list.is_empty() && at_once.is_some() {
        return Ok(ArrayOption { numbers: None, at_once });
    }
    let mut tasks = Vec::new();
    for part in list.split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (number(first)?, number(last)?, number(step)?);
        if first > last || step == 0 {
            return Err(format!(
                "`{part}` has no tasks: put the lower number first, and make the step at least 1"
            ));
        }
        tasks.extend((first..=last).step_by(step as usize));
        if tasks.len() > LAST_TASK as usize + 1 {
            return Err(format!(
                "`{part}` takes the array past its limit of {LAST_TASK}: name each task once"
            ));
        }
    }
    tasks.sort_unstable();
    tasks.dedup();
    Ok(ArrayOption { numbers: Some(tasks.into_iter().collect()), at_once })
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dependencies {
    pub jobs: Vec<Dependency>,
    pub is_singleton: bool,
}

pub fn dependencies(text: &str) -> Result<Dependencies, String> {
    if text.contains('?') {
        return Err("`?` is not understood: a job waits for all of its dependencies, so join them with commas".into());
    }
    let (mut all, mut after) = (Vec::new(), After::Any);
    let (singletons, clauses): (Vec<_>, Vec<_>) = text
        .split(',')
        .filter(|_| !text.is_empty())
        .partition(|clause| clause.trim() == "singleton");
    for clause in clauses {
        let mut words = clause.split(':').map(str::trim).peekable();
        if let Some(kind) = words.next_if(|word| word.starts_with(char::is_alphabetic)) {
            after = match kind {
                "afterok" => After::Ok,
                "afternotok" => After::NotOk,
                "afterany" => After::Any,
                _ => {
                    return Err(format!(
                        "cmde cannot honour `{kind}`: use afterok, afterany, afternotok or singleton"
                    ));
                }
            };
        }
        words.peek().ok_or(format!("`{clause}` names no job: write it as in afterok:7"))?;
        for id in words {
            let job = id.parse().map_err(|cause| format!("`{id}`: {cause}"))?;
            all.push(Dependency { after, job });
        }
    }
    Ok(Dependencies { jobs: all, is_singleton: !singletons.is_empty() })
}

pub fn signal(text: &str) -> Result<i32, String> {
    let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
    let named = name.parse::<nix::sys::signal::Signal>().map(|signal| signal as i32).ok();
    named
        .or(text.parse().ok().filter(|number| (1..=64).contains(number)))
        .ok_or(format!("`{text}` is no signal: give a name such as USR1, or a number"))
}

/// Slurm's `[B:]SIGNAL[@SECONDS]`. Returns milliseconds.
pub fn warning(text: &str) -> Result<(Signal, u64), String> {
    let (marks, rest) = text.rsplit_once(':').unwrap_or(("", text));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let seconds =
        seconds.parse::<u16>().ok().filter(|_| marks.chars().all(|mark| "BR:".contains(mark)));
    let seconds =
        seconds.ok_or(format!("`{text}` is not [B:]SIGNAL[@SECONDS], such as B:USR1@120"))?;
    let reach = if marks.contains('B') { Reach::Shell } else { Reach::Steps };
    Ok((
        Signal { number: signal(name)?, reach, is_last: false, ticket: 0 },
        u64::from(seconds) * 1_000,
    ))
}

/// A moment by the local clock, as for Slurm's `--begin`, in milliseconds since 1970.
pub fn moment(text: &str) -> Result<u64, String> {
    moment_after(&jiff::Zoned::now(), text).ok_or(format!(
        "`{text}` is not a time such as now+90, now+2hours, 16:00, tomorrow or 2031-01-20T12:34"
    ))
}

fn moment_after(now: &jiff::Zoned, text: &str) -> Option<u64> {
    let (text, in_ms) = (text.trim().to_lowercase(), |at: &jiff::Zoned| {
        at.timestamp().as_millisecond().max(0) as u64
    });
    let clock = match &text[..] {
        "now" | "today" => return Some(in_ms(now)),
        "tomorrow" | "midnight" => return Some(in_ms(&now.tomorrow().ok()?.start_of_day().ok()?)),
        "noon" => "12:00",
        "fika" => "15:00",
        "teatime" => "16:00",
        text => text,
    };
    if let Some(span) = clock.strip_prefix("now+") {
        let unit = if is_whole_number(span) { "s" } else { "" };
        return in_ms(now).checked_add(milliseconds(&format!("{span}{unit}")).ok()?);
    } else if clock.contains('-') {
        return Some(in_ms(
            &clock.parse::<jiff::civil::DateTime>().ok()?.to_zoned(now.time_zone().clone()).ok()?,
        ));
    }
    let formats = ["%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p"];
    let time = formats.iter().find_map(|format| jiff::civil::Time::strptime(format, clock).ok())?;
    let today = now.with().time(time).build().ok()?;
    Some(in_ms(&if today < *now { today.tomorrow().ok()? } else { today }))
}

/// The end of a message about a word that is not known.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let word: String = word.to_lowercase().chars().take(100).collect();
    let likeness = |known: &str| (1e6 * strsim::jaro_winkler(&word, &known.to_lowercase())) as u32;
    let nearest = BTreeSet::from_iter(known).into_iter().max_by_key(|known| likeness(known));
    nearest.map_or("remove it".into(), |nearest| format!("the nearest known is `{nearest}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_time_or_size_gives_the_same() {
        for text in [
            "1560",
            "1560:00",
            "26:00:00",
            "1-2",
            "1-02:00",
            "1-02:00:00",
            "26h",
            "1560M",
            " 1d 2h ",
        ] {
            assert_eq!(time_limit(text), Ok(26 * 3_600_000), "{text}");
        }
        assert_eq!((time_limit("1:30"), time_limit("UNLIMITED")), (Ok(90_000), Ok(0)));
        for text in ["300", "300m", "300M", "300MB", "300 mb", "300MiB", "307200K"] {
            assert_eq!(memory(text), Ok(300 << 20), "{text}");
        }
        for text in ["", "1,5h", "1:2:3:4", "1-", "-5", "1.5", "soon", "99999999999999999999"] {
            assert!(time_limit(text).is_err(), "{text}");
        }
        assert!(
            ["", "1,5G", "1.5", "-1G", "9999999999999999G"]
                .iter()
                .all(|text| memory(text).is_err())
        );
    }

    #[test]
    fn a_moment_that_has_passed_today_is_tomorrows() {
        let now = jiff::civil::date(2031, 1, 20)
            .at(13, 0, 0, 0)
            .to_zoned(jiff::tz::TimeZone::UTC)
            .unwrap();
        let minutes = |text| {
            moment_after(&now, text)
                .map(|ms| (ms - now.timestamp().as_millisecond() as u64) / 60_000)
        };
        let texts = [
            "now+120",
            "now+1hour",
            "14:30",
            "2:30PM",
            "noon",
            "tomorrow",
            "2031-01-21",
            "2031-01-20T13:05",
        ];
        assert_eq!(texts.map(minutes), [2, 60, 90, 90, 23 * 60, 11 * 60, 11 * 60, 5].map(Some));
        assert_eq!(["soon", "now+", "25:00", "1430"].map(minutes), [None; 4]);
    }

    #[test]
    fn arrays_and_dependencies_are_slurms() {
        let ArrayOption { numbers, at_once } = array("20,0-9:2,4%3").unwrap();
        assert_eq!((numbers.unwrap().to_string(), at_once), ("0-8:2,20".into(), Some(3)));
        for text in ["", "5-1", "0-9:0", "1,,2", "0-4000001", "0-4000000,0-4000000", "a", "1%"] {
            assert!(array(text).is_err(), "{text}");
        }
        let Dependencies { jobs: all, is_singleton } =
            dependencies("5,afterok:1:2_3,singleton,4").unwrap();
        assert!(is_singleton);
        let all = Vec::from_iter(all.iter().map(|on| format!("{:?} {}", on.after, on.job)));
        assert_eq!(all, ["Any 5", "Ok 1", "Ok 2_3", "Ok 4"]);
        for text in ["afterok", "afterok:", "afterok:1?afterok:2", "aftercorr:1"] {
            assert!(dependencies(text).is_err(), "{text}");
        }
    }
}
