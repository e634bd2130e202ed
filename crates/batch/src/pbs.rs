//! The options of `qsub`, as Torque and PBS Pro have them.

use super::script::Directives;
use crate::job::spellings::{is_whole_number, size};

/// The letters that take no value.
const FLAGS: &str = "fhIVXxz";

pub fn translate(words: Vec<String>) -> Result<Directives, String> {
    let (mut directives, mut words) = (Directives::default(), words.into_iter());
    while let Some(word) = words.next() {
        let mut letters = word.strip_prefix('-').unwrap_or_default().chars();
        let letter = letters.next().filter(char::is_ascii_alphabetic);
        let letter = letter.ok_or(format!("`{word}` is no option of PBS: write it as in -l walltime=1:00:00, with no space after a comma"))?;
        let value = match letters.as_str() {
            "" if !FLAGS.contains(letter) => words.next().ok_or(format!("{word} needs a value"))?,
            attached => attached.to_owned(),
        };
        match (letter, &value[..]) {
            ('V', _) | ('r', "y") | ('m', "n") => {}
            ('N', name) => directives.set("job-name", name),
            ('A' | 'P', account) => directives.set("account", account),
            ('q', queue) => directives.set("partition", queue.split('@').next().unwrap_or(queue)),
            ('p', priority) => directives.set("priority", priority),
            ('J' | 't', tasks) => directives.set("array", tasks),
            ('d' | 'w', directory) => directives.set("chdir", directory),
            ('v', variables) => directives.set("export", format!("ALL,{variables}")),
            ('S', shell) => directives.set("shell", shell),
            ('o', path) => directives.set("output", pattern(path, 'o')),
            ('e', path) => directives.set("error", pattern(path, 'e')),
            ('j', streams) => directives.set("join", streams),
            ('l', list) => list.split(',').try_for_each(|item| resource(item, &mut directives))?,
            ('W', list) if list.starts_with("depend=") => {
                directives.set("dependency", dependencies(&list["depend=".len()..]))
            }
            ('h', _) => directives.flag("hold"),
            ('a', time) => directives.set("begin", moment(time)?),
            ('F' | 'I', _) => {
                return Err(format!(
                    "cmde cannot honour -{letter}, and the job would be another without it: remove it"
                ));
            }
            _ => directives.passed_over.push(format!("-{letter} {value}").trim_end().into()),
        }
    }
    Ok(directives)
}

/// The name of a stream's file, where `stream` is `o` or `e`.
pub fn default_pattern(stream: char) -> String {
    format!("%x.{stream}%A")
}

fn pattern(path: &str, stream: char) -> String {
    let path = path.split_once(":/").map_or(path, |(host, _)| &path[host.len() + 1..]);
    let mut pattern = path.replace('%', "%%").replace("^array_index^", "%a");
    for (name, own) in
        [("PBS_JOBID", "%j"), ("PBS_JOBNAME", "%x"), ("PBS_ARRAYID", "%a"), ("PBS_O_WORKDIR", ".")]
    {
        pattern = pattern.replace(&format!("${name}"), own).replace(&format!("${{{name}}}"), own);
    }
    match path.ends_with('/') || std::path::Path::new(path).is_dir() {
        true => format!("{}/{}", pattern.trim_end_matches('/'), default_pattern(stream)),
        false => pattern,
    }
}

/// An id may have `[]` and a server after it.
fn dependencies(list: &str) -> String {
    let word = |word: &str| {
        let id = word.split('.').next().unwrap_or(word);
        id.replace("[]", "").replace('[', "_").replace(']', "").replace("array", "")
    };
    let clause = |clause: &str| Vec::from_iter(clause.split(':').map(word)).join(":");
    Vec::from_iter(list.split(',').map(clause)).join(",")
}

/// In Slurm's spelling.
fn moment(text: &str) -> Result<String, String> {
    let (digits, seconds) = text.split_once('.').unwrap_or((text, "00"));
    let part = |from: usize, len: usize| &digits[from..from + len];
    match Some(digits.len()).filter(|_| is_whole_number(digits)) {
        Some(4) => Ok(format!("{}:{}:{seconds}", part(0, 2), part(2, 2))),
        Some(12) => Ok(format!(
            "{}-{}-{}T{}:{}:{seconds}",
            part(0, 4),
            part(4, 2),
            part(6, 2),
            part(8, 2),
            part(10, 2)
        )),
        _ => Err(format!("cmde cannot read -a {text}: write hhmm or CCYYMMDDhhmm")),
    }
}

fn count(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or(format!(
        "`{text}` is not a count: give a number, and leave the choice of hosts to cmde"
    ))
}

fn resource(item: &str, directives: &mut Directives) -> Result<(), String> {
    match item.split_once('=').unwrap_or((item, "")) {
        // A bare number is in seconds here, and a size in bytes.
        ("walltime", seconds) if seconds.parse::<u64>().is_ok() => {
            directives.set("time", format!("{seconds}s"))
        }
        ("walltime", time) => directives.set("time", time),
        ("mem", bytes) => directives.set("total-mem", format!("{}B", size(bytes)?)),
        ("pmem", bytes) => directives.set("mem-per-cpu", format!("{}B", size(bytes)?)),
        ("ncpus", cores) => directives.set("cpus-per-task", cores),
        ("procs", ranks) => directives.set("ntasks", ranks),
        ("nodes" | "select", unlike) if unlike.contains('+') => {
            return Err(format!("cmde cannot honour the unlike parts of {item}: ask for one kind"));
        }
        (kind @ ("nodes" | "select"), chunks) => {
            // Sites that give out whole nodes have their users leave the cores out.
            let names_cores = ["ncpus=", "mpiprocs=", "ompthreads=", "ppn="]
                .iter()
                .any(|key| chunks.contains(key));
            (kind == "select" && !names_cores).then(|| directives.flag("exclusive"));
            chunk(chunks, directives)?
        }
        ("place", ways) if ways.split(':').any(|way| way.starts_with("excl")) => {
            directives.flag("exclusive")
        }
        ("ngpus" | "gpus", count) => directives.set("gpus", count),
        _ => directives.passed_over.push(format!("-l {item}")),
    }
    Ok(())
}

fn chunk(text: &str, directives: &mut Directives) -> Result<(), String> {
    let mut parts = text.split(':').peekable();
    directives.set("nodes", parts.next_if(|first| !first.contains('=')).map_or(Ok(1), count)?);
    let (mut cores, mut ranks, mut threads) = (1, None, None);
    for part in parts {
        match part.split_once('=') {
            Some(("ppn" | "mpiprocs", value)) => ranks = Some(count(value)?),
            Some(("ncpus", value)) => cores = count(value)?,
            Some(("ompthreads", value)) => threads = Some(count(value)?),
            Some(("mem", bytes)) => directives.set("mem", format!("{}B", size(bytes)?)),
            Some(("ngpus" | "gpus", count)) => directives.set("gpus-per-node", count),
            None => directives.set("constraint", part),
            Some(_) => directives.passed_over.push(format!("-l {part}")),
        }
    }
    let ranks = ranks.unwrap_or(1);
    directives.set("ntasks-per-node", ranks);
    directives.set("cpus-per-task", threads.unwrap_or((cores / ranks).max(1)));
    Ok(())
}
