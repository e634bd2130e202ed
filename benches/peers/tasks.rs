//! The queue, beside a shell's way of doing the same.

use crate::contest::{Figures, alternate, heading};
use crate::launch::{Bench, finish};
use crate::support::{Cluster, Scratch};

const ROUNDS: usize = 5;
const TASKS: u32 = 3_000;
const SUBMISSIONS: u32 = 2_000;
/// Cargo sets it to its own directories, which every program's loader would search.
const CARGOS: &str = "LD_LIBRARY_PATH";

/// The seconds that `command` takes, run `count` times and so many `at_once`.
fn repeated(scratch: &Scratch, count: u32, at_once: u32, command: &[&str]) -> f64 {
    let script = format!(r#"seq {count} | xargs -P{at_once} -I@ "$@""#);
    let mut shell = scratch.command("sh", &[&["-c", &script, "sh"], command].concat());
    shell.env("CMDE_CLUSTER", "cluster").env_remove(CARGOS);
    finish(shell).1
}

fn row(work: &str, own: &Figures, peer: &str, theirs: &Figures) {
    println!("| {work} | {own} | {peer} | {theirs} | {} |", own.over(theirs));
}

pub fn throughput(_: &Bench) {
    heading("Work | cmde | Peer | Its figure | Ratio");
    let [own, theirs] = alternate(ROUNDS, [true, false], |&is_own| {
        let scratch = Scratch::new();
        if !is_own {
            return repeated(&scratch, TASKS, 2, &["/bin/true"]);
        }
        let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
        let mut submit =
            cluster.command(&format!("submit --wait --array 1-{TASKS} /bin/true"), &[]);
        submit.env_remove(CARGOS);
        finish(submit).1
    });
    row(&format!("{TASKS} empty tasks on two slots, s"), &own, "`xargs -P2`", &theirs);

    let [own, theirs] = alternate(ROUNDS, [true, false], |&is_own| {
        let scratch = Scratch::new();
        let cluster = Cluster::start(&scratch, "--executors 0");
        let command: &[&str] = match is_own {
            true => &[env!("CARGO_BIN_EXE_cmde"), "submit", "/bin/true"],
            false => &["dd", "if=/dev/zero", "of=@", "bs=4k", "count=1", "conv=fsync"],
        };
        let seconds = repeated(&scratch, SUBMISSIONS, 8, command);
        assert_eq!(cluster.status("").jobs.len(), if is_own { SUBMISSIONS as usize } else { 0 });
        f64::from(SUBMISSIONS) / seconds
    });
    row("Durable submissions a second, eight at once", &own, "`dd conv=fsync`", &theirs);

    for (work, is_status) in
        [("A million tasks are accepted", false), ("`status` as they run", true)]
    {
        let [own, theirs] = alternate(ROUNDS, [1_000_000, 10], |tasks| {
            let scratch = Scratch::new();
            let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
            let (_, seconds) =
                finish(cluster.command(&format!("submit --array 1-{tasks} sleep 60"), &[]));
            cluster.job("1_1").await_running();
            1e3 * if is_status { finish(cluster.command("status", &[])).1 } else { seconds }
        });
        row(&format!("{work}, ms"), &own, "Ten tasks", &theirs);
    }
}
