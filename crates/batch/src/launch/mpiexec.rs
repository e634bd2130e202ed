//! The options of `mpiexec` and `mpirun`, as Hydra, Open MPI and HPE's PALS have them.

use std::ffi::OsString;

use anyhow::Result;
use cmde_client::outcome::usage;
use cmde_protocol::Rank;
use cmde_protocol::conduct::Readers;

use super::{Launch, count, hosts};

/// Options on binding, networks and the launcher's own workings, by their number of values.
const IGNORED: [&str; 3] = [
    "abort-on-failure allow-run-as-root bind-to-core bind-to-none bind-to-socket bycore byslot disable-hostname-propagation \
    disable-x display-allocation display-map enable-x envall genvall line-buffer no-transfer no-vni nooversubscribe noprefix \
    pmi-port preload-binary q quiet report-bindings use-hwthread-cpus v verbose",
    "bind-to binding bootstrap bootstrap-exec cpu-bind cpu-list cpu-set demux display iface launch-agent launcher \
    launcher-exec localhost mem-bind membind pmi prefix rmk topolib",
    "gmca mca omca pmixmca prtemca",
];

/// Turns Hydra's `%r` into `rank`.
fn pattern(option: &str, text: &str, rank: &str) -> Result<String> {
    match text.replace("%r", "").contains('%') {
        true => Err(usage(format!("cmde knows only %r in {option}: drop the other patterns"))),
        false => Ok(text.replace("%r", rank)),
    }
}

impl Launch {
    /// `run` has the options of `cmde run`, which are taken too.
    pub fn of_mpiexec(words: Vec<OsString>, run: &clap::Command) -> Result<Self> {
        let (mut launch, mut words) = (Self::default(), words.into_iter().peekable());
        let mut counts_by_sockets = false;
        std::env::var("MPIEXEC_TIMEOUT").iter().for_each(|seconds| launch.limit_time(seconds));
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let flag = word.to_string_lossy().into_owned();
            let (name, attached) =
                flag.split_once('=').map_or((&flag[..], None), |(name, value)| (name, Some(value)));
            let mut attached = attached.map(OsString::from);
            let number_follows = attached
                .as_ref()
                .or(words.peek())
                .is_some_and(|next| next.to_string_lossy().parse::<u32>().is_ok());
            let mut value = || {
                attached
                    .take()
                    .or_else(|| words.next())
                    .ok_or_else(|| usage(format!("{name} needs a value")))
            };
            let mut text = || value().map(|value| value.to_string_lossy().into_owned());
            let tasking = &mut launch.tasking;
            match name.trim_start_matches('-') {
                "" => break,
                "n" | "np" | "c" | "ranks" => launch.ranks = Some(value()?),
                "N" | "npernode" | "perhost" | "ppn" => {
                    tasking.layout.per_node = Some(count(name, &text()?)?)
                }
                "pernode" => tasking.layout.per_node = Some(1),
                "npersocket" => counts_by_sockets = text().map(|_| true)?,
                "bynode" | "rr" => tasking.layout.is_cyclic = true,
                "map-by" => counts_by_sockets |= launch.map_by(&text()?)?,
                "ppr" => counts_by_sockets |= launch.map_by(&format!("ppr:{}", text()?))?,
                "rank-by" => tasking.layout.is_cyclic = text()?.to_lowercase().starts_with("node"),
                "H" | "host" | "hosts" => tasking.layout.hosts.extend(hosts::of_list(&text()?)?),
                "f" | "hostfile" | "machinefile" | "default-hostfile" => {
                    tasking.layout.hosts = hosts::of_file(value()?.as_ref())?
                }
                "oversubscribe" => tasking.oversubscribes = true,
                "depth" | "cpus-per-proc" | "cpus-per-rank" => launch.set("cpus-per-task", text()?),
                // To Open MPI, this is a flag for its own debugging.
                "d" if number_follows => launch.set("cpus-per-task", text()?),
                "gpus-per-proc" => launch.set("gpus-per-task", text()?),
                "timeout" => launch.limit_time(&text()?),
                "usize" => launch.set("universe-size", text()?),
                "wdir" | "wd" => launch.directory = Some(value()?),
                "env" | "genv" | "x" => {
                    let mut setting = value()?;
                    if !setting.as_encoded_bytes().contains(&b'=') {
                        // Ranks get the whole environment anyway.
                        if name.ends_with('x') {
                            continue;
                        }
                        setting.extend(["=".as_ref(), value()?.as_os_str()]);
                    }
                    let list = if name.ends_with("genv") {
                        &mut launch.rest
                    } else {
                        &mut launch.settings
                    };
                    list.extend(["--set-env".into(), setting]);
                }
                "envlist" | "genvlist" => tasking.exports = vec![text()?],
                "envnone" | "genvnone" => {
                    tasking.exports.extend(tasking.exports.is_empty().then(|| "NONE".into()))
                }
                "l" | "prepend-rank" => tasking.conduct.labels.fill("[%r] ".into()),
                "prepend-pattern" => tasking.conduct.labels.fill(pattern(name, &text()?, "%r")?),
                "tag-output" => {
                    tasking.conduct.labels =
                        ["[1,%r]<stdout>:", "[1,%r]<stderr>:"].map(String::from)
                }
                "outfile-pattern" | "outfile" => {
                    tasking.files[1] = Some(pattern(name, &text()?, "%t")?.into())
                }
                "errfile-pattern" | "errfile" => {
                    tasking.files[2] = Some(pattern(name, &text()?, "%t")?.into())
                }
                "merge-stderr-to-stdout" => tasking.conduct.merges_errors = true,
                "stdin" => {
                    tasking.conduct.readers = match &text()?[..] {
                        "all" => Readers::All,
                        "none" => Readers::None,
                        rank => Readers::One(Rank(
                            rank.parse()
                                .map_err(|_| usage(format!("{name} takes a rank, all or none")))?,
                        )),
                    }
                }
                "h" | "help" => launch.rest.push("--help".into()),
                "V" | "version" | "info" => launch.rest.push("--version".into()),
                bare => {
                    let own = run.get_arguments().find(|option| option.get_long() == Some(bare));
                    match (
                        IGNORED
                            .iter()
                            .position(|names| names.split_whitespace().any(|known| known == bare)),
                        own,
                    ) {
                        (Some(values), _) => (0..values).try_for_each(|_| value().map(drop))?,
                        (_, Some(own)) if own.get_action().takes_values() => {
                            launch.rest.extend([format!("--{bare}").into(), value()?])
                        }
                        (_, Some(_)) => launch.rest.push(format!("--{bare}").into()),
                        _ => {
                            return Err(usage(format!(
                                "{name} is no option that cmde knows: drop it, or see `cmde run --help`"
                            )));
                        }
                    }
                }
            }
            if attached.is_some() {
                return Err(usage(format!("{name} takes no value: remove that")));
            }
        }
        if counts_by_sockets && launch.ranks.is_none() {
            return Err(usage(
                "cmde's nodes have no sockets or caches to count ranks by: give their number with -n",
            ));
        }
        launch.command.extend(words);
        Ok(launch)
    }

    fn limit_time(&mut self, seconds: &str) {
        self.set("time", format!("{seconds}s"));
    }

    /// Returns whether it counts ranks by a part of a node.
    fn map_by(&mut self, policy: &str) -> Result<bool> {
        let policy = policy.to_lowercase();
        let parts = Vec::from_iter(policy.split([':', ',']));
        parts
            .iter()
            .filter_map(|part| part.strip_prefix("pe="))
            .for_each(|cores| self.set("cpus-per-task", cores));
        self.tasking.oversubscribes |= parts.contains(&"oversubscribe");
        match parts[..] {
            ["ppr", each, "node", ..] => self.tasking.layout.per_node = Some(count("ppr", each)?),
            ["ppr", ..] => return Ok(true),
            ["node", ..] => self.tasking.layout.is_cyclic = true,
            ["seq" | "rankfile", ..] => {
                return Err(usage(format!(
                    "cmde cannot honour --map-by {policy}: use a file of hosts"
                )));
            }
            _ => {}
        }
        Ok(false)
    }
}
