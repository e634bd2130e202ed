//! The options of Slurm's commands, with the arity that their manuals give.

use std::ffi::OsString;
use std::iter::Peekable;

use crate::job::spellings::suggestion;

/// Options with spaces between them. Each may have its letter and a colon before it. One that ends in `=` takes a
/// value, and one that ends in `?` takes one only if it is attached.
pub type Table = &'static str;

const COMMON: Table = "A:account= acctg-freq= bb= bbf= b:begin= D:chdir= cluster-constraint= M:clusters= comment= \
    C:constraint= container= container-id= contiguous S:core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= \
    c:cpus-per-task= deadline= delay-boot= d:dependency= m:distribution= e:error= x:exclude= exclusive? export= extra= \
    B:extra-node-info= gid= gpu-bind= gpu-freq= G:gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= \
    h:help hint= H:hold i:input= J:job-name= L:licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= \
    mem-per-gpu= mincpus= network= nice? k:no-kill? F:nodefile= w:nodelist= N:nodes= n:ntasks= ntasks-per-core= \
    ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= open-mode= o:output= O:overcommit s:oversubscribe p:partition= \
    power= prefer= priority= profile= propagate? q:qos= Q:quiet reboot reservation= segment= share signal= \
    sockets-per-node= spread-job switches= test-only thread-spec= threads-per-core= t:time= time-min= tmp= tres-bind= \
    tres-per-task= uid= use-min-nodes v:verbose V:version wckey=";
const OF_SBATCH: Table = "a:array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable \
    requeue W:wait wait-all-nodes= wrap=";
const OF_SRUN: Table = "accel-bind= bcast? bcast-exclude= compress? cpu-bind= X:disable-status epilog= exact het-group= \
    I:immediate? jobid= K:kill-on-bad-exit? l:label mpi= msg-timeout= multi-prog Z:no-allocate overlap E:preserve-env \
    prolog= pty? quit-on-interrupt r:relative= resv-ports? send-libs? slurmd-debug= task-epilog= task-prolog= T:threads= \
    u:unbuffered W:wait= x11?";
/// Each knows the other's too, after its own.
pub const SBATCH: &[Table] = &[OF_SBATCH, COMMON, OF_SRUN];
pub const SRUN: &[Table] = &[OF_SRUN, COMMON, OF_SBATCH];
const OLD_NAMES: [(&str, &str); 5] = [
    ("tasks-per-node", "ntasks-per-node"),
    ("tasks", "ntasks"),
    ("workdir", "chdir"),
    ("cpu_bind", "cpu-bind"),
    ("mem_bind", "mem-bind"),
];

#[derive(Clone, Copy)]
struct Known {
    letter: Option<char>,
    name: &'static str,
    takes_a_value: bool,
    needs_a_value: bool,
}

fn entries(tables: &[Table]) -> impl Iterator<Item = Known> {
    tables.iter().flat_map(|table| table.split_whitespace()).map(|entry| {
        let (letter, rest) = entry.split_once(':').unwrap_or(("", entry));
        let name = rest.trim_end_matches(['=', '?']);
        Known {
            letter: letter.chars().next(),
            name,
            takes_a_value: name != rest,
            needs_a_value: rest.ends_with('='),
        }
    })
}

/// As in Slurm, an option may be shortened to a unique prefix.
fn by_name(tables: &[Table], spelled: &str) -> Option<Known> {
    let spelled =
        OLD_NAMES.iter().find(|(old, _)| *old == spelled).map_or(spelled, |(_, name)| name);
    let alike = Vec::from_iter(
        entries(&tables[..tables.len().min(2)]).filter(|known| known.name.starts_with(spelled)),
    );
    entries(tables)
        .find(|known| known.name == spelled)
        .or(alike.first().copied().filter(|_| alike.len() == 1))
}

/// One option as it was given: its full name, and its value.
pub type Given = (&'static str, Option<String>);

pub fn refusal(name: &str) -> String {
    format!("cmde cannot honour --{name}, and the job would be another without it: remove it")
}

/// Takes options from `words`, up to the first word that is none.
pub fn parse(
    tables: &[Table],
    words: &mut Peekable<impl Iterator<Item = OsString>>,
) -> Result<Vec<Given>, String> {
    let (mut given, is_option) =
        (Vec::new(), |word: &OsString| word.as_encoded_bytes().starts_with(b"-") && word != "-");
    let text = |word: OsString| {
        word.into_string()
            .map_err(|word| format!("`{}` is not UTF-8 text: rename it", word.display()))
    };
    while let Some(word) = words.next_if(is_option).filter(|word| word != "--") {
        let word = text(word)?;
        let unknown = |spelled: &str| {
            format!(
                "`{word}` is an unknown option; {}",
                suggestion(spelled, entries(tables).map(|known| known.name))
            )
        };
        let mut take = |known: Known, attached: Option<&str>| {
            let value = match attached {
                Some(_) if !known.takes_a_value => {
                    return Err(format!("--{} takes no value: remove that", known.name));
                }
                None if known.needs_a_value => {
                    Some(text(words.next().ok_or(format!("{word} needs a value"))?)?)
                }
                _ => attached.map(String::from),
            };
            given.push((known.name, value));
            Ok(())
        };
        if let Some(long) = word.strip_prefix("--") {
            let (spelled, attached) =
                long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
            take(by_name(tables, spelled).ok_or_else(|| unknown(spelled))?, attached)?;
            continue;
        }
        let mut letters = word[1..].chars();
        while let Some(letter) = letters.next() {
            let known = entries(tables)
                .find(|known| known.letter == Some(letter))
                .ok_or_else(|| unknown(&word[1..]))?;
            let attached = if known.takes_a_value {
                String::from_iter(letters.by_ref())
            } else {
                String::new()
            };
            take(known, Some(&attached[..]).filter(|rest| !rest.is_empty()))?;
        }
    }
    Ok(given)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(tables: &[Table], line: &str) -> String {
        let mut words = line.split(' ').map(OsString::from).peekable();
        let show =
            |(name, value): Given| value.map_or(name.into(), |value| format!("{name}={value}"));
        match parse(tables, &mut words) {
            Ok(given) => format!(
                "{} | {}",
                Vec::from_iter(given.into_iter().map(show)).join(" "),
                words.count()
            ),
            Err(cause) => cause,
        }
    }

    #[test]
    fn each_command_takes_the_values_that_its_manual_gives() {
        assert_eq!(
            read(SRUN, "-W 60 -lun4 -K --exclusive -r 0 --kill=1 prog -n"),
            "wait=60 label unbuffered ntasks=4 kill-on-bad-exit exclusive relative=0 kill-on-bad-exit=1 | 2"
        );
        assert_eq!(
            read(SBATCH, "-W --exclusive=user --part short -- -x"),
            "wait exclusive=user partition=short | 1"
        );
        assert!(read(SRUN, "--label=1 prog").contains("takes no value"));
        assert!(read(SRUN, "--gpu 1 prog").contains("unknown option"));
        assert!(read(SRUN, "-n").contains("needs a value"));
    }
}
