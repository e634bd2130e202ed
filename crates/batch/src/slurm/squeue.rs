//! `squeue` inside a script. It lists the jobs of the script's account.

use std::ffi::OsString;

use anyhow::Result;
use cmde_client::outcome::{Outcome, print, usage};
use cmde_client::srun::ask;
use cmde_protocol::step::{Errand, Queue, Queued};
use cmde_protocol::{JobId, nodes};

use super::options::{self, Given, Table};
use crate::job::resources::user_name;

const OPTIONS: Table = "a:all r:array o:format= O:Format= j:jobs? job= l:long me n:name= h:noheader p:partition= t:states= u:user=";
const SHORT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
/// The letter of each field, its name for `--Format`, and its heading.
const FIELDS: [(char, &str, &str); 19] = [
    ('i', "jobarrayid", "JOBID"),
    ('A', "jobid", "JOBID"),
    ('F', "arrayjobid", "ARRAY_JOB_ID"),
    ('K', "arraytaskid", "ARRAY_TASK_ID"),
    ('j', "name", "NAME"),
    ('u', "username", "USER"),
    ('t', "statecompact", "ST"),
    ('T', "state", "STATE"),
    ('M', "timeused", "TIME"),
    ('l', "timelimit", "TIME_LIMIT"),
    ('L', "timeleft", "TIME_LEFT"),
    ('D', "numnodes", "NODES"),
    ('C', "numcpus", "CPUS"),
    ('P', "partition", "PARTITION"),
    ('N', "nodelist", "NODELIST"),
    ('R', "reasonlist", "NODELIST(REASON)"),
    ('r', "reason", "REASON"),
    ('Z', "workdir", "WORK_DIR"),
    ('o', "command", "COMMAND"),
];

/// `squeue` leaves out hours that are zero, and `scontrol` has them.
pub fn clock(ms: Option<u64>, has_hours: bool) -> String {
    let Some(all) = ms.map(|ms| ms / 1_000) else { return "UNLIMITED".into() };
    let (days, hours, minutes, seconds) = (all / 86_400, all / 3_600 % 24, all / 60 % 60, all % 60);
    match (days, hours) {
        (1.., _) => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
        _ if has_hours => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        (_, 1..) => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => format!("{minutes}:{seconds:02}"),
    }
}

/// For a letter of [`FIELDS`].
pub fn field(job: &Queued, letter: char) -> String {
    let (short, long) = match job.exit_code {
        Some(0) => ("CD", "COMPLETED"),
        Some(124) => ("TO", "TIMEOUT"),
        Some(143) => ("CA", "CANCELLED"),
        Some(_) => ("F", "FAILED"),
        None if job.is_running => ("R", "RUNNING"),
        None => ("PD", "PENDING"),
    };
    match letter {
        'i' => job.id.to_string(),
        'A' => job.id.as_number().to_string(),
        'F' => job.id.number.to_string(),
        'K' => job.id.task.map_or("N/A".into(), |task| task.to_string()),
        'j' => job.name.clone(),
        'u' => std::env::var("SLURM_JOB_USER").unwrap_or_else(|_| user_name()),
        't' => short.into(),
        'T' => long.into(),
        'M' => clock(Some(job.run_ms), false),
        'l' => clock(job.limit_ms, false),
        'L' => clock(job.left_ms, false),
        'D' => job.nodes.to_string(),
        'C' => job.cores.to_string(),
        'P' => job.partition.clone(),
        'R' if !job.is_running => format!("({})", field(job, 'r')),
        'N' | 'R' => nodes::list((0..job.nodes).filter(|_| job.is_running)),
        'r' => job.reason.clone().unwrap_or("None".into()),
        'Z' => job.directory.to_string_lossy().into(),
        _ => std::path::Path::new(&job.directory).join(&job.command).display().to_string(),
    }
}

/// `value` takes a field's letter and its heading.
fn line(format: &str, value: impl Fn(char, &str) -> String) -> Result<String> {
    let mut parts = format.split('%');
    let mut line = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let rest = part.trim_start_matches(|letter: char| letter == '.' || letter.is_ascii_digit());
        let width = part[..part.len() - rest.len()]
            .trim_start_matches('.')
            .parse::<u8>()
            .map_or(0, usize::from);
        let known = FIELDS.iter().find(|(letter, ..)| rest.starts_with(*letter));
        let (letter, _, heading) = known.ok_or_else(|| {
            usage(format!(
                "cmde's squeue has no field %{rest:.1}: it knows {}",
                String::from_iter(FIELDS.map(|(letter, ..)| letter))
            ))
        })?;
        line += &match (value(*letter, heading), width) {
            (text, 0) => text,
            (text, _) if part.starts_with('.') => format!("{text:>width$.width$}"),
            (text, _) => format!("{text:width$.width$}"),
        };
        line += &rest[1..];
    }
    Ok(line)
}

fn by_names(list: &str) -> Result<String> {
    let field = |item: &str| {
        let (name, width) = item.split_once(':').unwrap_or((item, "20"));
        let known = FIELDS.iter().find(|(_, known, _)| known.eq_ignore_ascii_case(name));
        known
            .map(|(letter, ..)| format!("%{width}{letter}"))
            .ok_or_else(|| usage(format!("cmde's squeue has no field {name}: leave it out")))
    };
    list.split(',').map(field).collect()
}

/// Whether the job passes those of the options that choose jobs.
pub fn is_chosen(job: &Queued, given: &[Given]) -> bool {
    given.iter().all(|(name, list)| {
        let has = |letter, word: &str| field(job, letter) == word;
        list.iter().flat_map(|list| list.split(',')).map(str::trim).fold(
            list.is_none(),
            |is_chosen, word| {
                is_chosen
                    || match *name {
                        "jobs" | "job" => "iAF".chars().any(|letter| has(letter, word)),
                        "name" | "jobname" => has('j', word),
                        "partition" => job.partition.split(',').any(|own| own == word),
                        "states" | "state" => {
                            word.eq_ignore_ascii_case("all")
                                || "tT".chars().any(|letter| has(letter, &word.to_uppercase()))
                        }
                        "user" => has('u', word) || word == nix::unistd::getuid().to_string(),
                        _ => true,
                    }
            },
        )
    })
}

pub fn run(words: Vec<OsString>) -> Outcome {
    let (mut words, mut given) = (words.into_iter().peekable(), Vec::new());
    // The list of `--jobs` may stand apart, among the options.
    while words.peek().is_some() {
        given.extend(options::parse(&[OPTIONS], &mut words).map_err(usage)?);
        given.extend(words.next().map(|list| ("jobs", Some(list.to_string_lossy().into()))));
    }
    let (mut format, mut has_heading) = (SHORT.to_owned(), true);
    for (name, value) in &given {
        match (*name, value.as_deref().unwrap_or_default()) {
            ("format", own) => format = own.into(),
            ("Format", names) => format = by_names(names)?,
            ("long", _) => format = LONG.into(),
            ("noheader", _) => has_heading = false,
            ("jobs" | "job", list)
                if !list.is_empty() && list.split(',').any(|id| id.parse::<JobId>().is_err()) =>
            {
                return Err(usage(format!("`{list}` is no list of jobs' ids")));
            }
            _ => {}
        }
    }
    let heading = line(&format, |_, heading| heading.into())?;
    let Queue { jobs, .. } = ask(Errand::Queue(None))?;
    has_heading.then(|| print(heading)).transpose()?;
    for job in jobs.iter().filter(|job| is_chosen(job, &given)) {
        print(line(&format, |letter, _| field(job, letter))?)?;
    }
    Ok(0)
}
