//! `cargo bench --bench images`: what an image of a 256 MiB rank costs, beside the real CRIU. It needs
//! root for that, and `tests/outside/install`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use support::faults::files;
use support::{Cluster, Job, Running, Scratch, kill, source};

const MIB: u64 = 256;
const ROUNDS: usize = 7;
const RESIDENT: &str = "benches/resident.c";
const POLL: Duration = Duration::from_millis(1);

fn order(scratch: &Scratch, word: &str) {
    std::os::unix::fs::symlink(word, scratch.path("draft")).unwrap();
    std::fs::rename(scratch.path("draft"), scratch.path("order")).unwrap();
}

fn obey(job: &Job, word: &str) {
    order(job.cluster.scratch, word);
    job.await_output(&format!("{word}\n"));
}

fn chunks(scratch: &Scratch) -> BTreeMap<PathBuf, std::fs::Metadata> {
    files(scratch, 1, "chunks")
        .into_iter()
        .filter_map(|path| Some((path.clone(), path.metadata().ok()?)))
        .collect()
}

/// The time until a restored process has taken an order, which it shows by removing it.
fn time_to_run(scratch: &Scratch, restore: impl FnOnce()) -> f64 {
    let began = Instant::now();
    restore();
    order(scratch, "ping");
    while scratch.path("order").is_symlink() {
        std::thread::sleep(POLL);
    }
    began.elapsed().as_secs_f64() * 1e3
}

fn criu_restore_ms(scratch: &Scratch) -> f64 {
    let criu = source("target/outside/criu/bin/criu");
    let script = format!(
        "for n in {{3..255}}; do eval \"exec $n>&-\"; done; mkdir dump; echo 300 > /proc/sys/kernel/ns_last_pid; setsid ./resident {MIB} </dev/null >ready 2>&1 & until [ -s ready ]; do sleep 0.1; done; \"$0\" dump -t $! -D dump && sync"
    );
    // It runs in a namespace of its own, so that its id is free.
    let alone = |words: &[&str]| {
        Running::start(
            scratch.command("unshare", &["--pid", "--kill-child", "--mount-proc"]).args(words),
        )
    };
    alone(&["bash", "-c", &script, &criu]).end().output();
    let mut restored = None;
    time_to_run(scratch, || restored = Some(alone(&[&criu, "restore", "-D", "dump"])))
}

/// In MB/s.
fn plain_write_rate(scratch: &Scratch) -> f64 {
    let (bytes, began) = (vec![1; 1 << 20], Instant::now());
    let mut file = std::fs::File::create(scratch.path("plain")).unwrap();
    (0..MIB).try_for_each(|_| file.write_all(&bytes)).and_then(|()| file.sync_data()).unwrap();
    (MIB << 20) as f64 / 1e6 / began.elapsed().as_secs_f64()
}

/// The checkpoint server keeps its files in `store`, or else beside the others'.
fn round(mib: u64, store: Option<&Path>) -> [f64; 5] {
    let scratch = Scratch::with_program(RESIDENT);
    if let Some(store) = store {
        drop(Cluster::start(&scratch, "--executors 1 --checkpoint-servers 1"));
        let chunks = scratch.path("cluster/checkpoint-server-1");
        std::fs::remove_dir_all(&chunks)
            .and_then(|()| std::os::unix::fs::symlink(store, &chunks))
            .unwrap();
    }
    let cluster = Cluster::start(&scratch, "--executors 1 --checkpoint-servers 1");
    let every_s = 3 + mib / 100;
    let job = cluster.submit(
        &format!("-n 1 --checkpoint-every {every_s}s --savepoint-every 1h ./resident {mib}"),
        &[],
    );
    job.await_output("ready");
    obey(&job, "watch");
    assert_eq!(job.rank(0).checkpoints, 0, "the first image came too soon");
    while files(&scratch, 1, "images").is_empty() {
        std::thread::sleep(50 * POLL);
    }
    obey(&job, "change");
    let first = chunks(&scratch);
    let pause_ms = job
        .logs()
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix("stopped ")?.parse().ok())
        .unwrap();
    let image: serde_json::Value =
        serde_json::from_str(&cluster.run("image inspect 1 --json").output()).unwrap();
    let taken = SystemTime::UNIX_EPOCH + Duration::from_millis(image["taken_ms"].as_u64().unwrap());
    let stored = files(&scratch, 1, "images")[0].metadata().unwrap().modified().unwrap();
    let bytes = first.values().map(MetadataExt::size).sum::<u64>() as f64;
    let rate = bytes / 1e6 / stored.duration_since(taken).unwrap().as_secs_f64();

    job.until("a second image", |job| job.ranks[0].checkpoints == 2);
    let added: u64 = chunks(&scratch)
        .iter()
        .filter(|(path, _)| !first.contains_key(*path))
        .map(|(_, chunk)| chunk.size())
        .sum();
    let before = job.rank(0);
    let restore_ms = time_to_run(&scratch, || kill(before.pid.unwrap()));
    assert!(job.await_recovery(&before).image.is_some());
    scratch.go();
    assert!(job.output().ends_with("the sum is right\n"));
    let executor_mib = support::memory(cluster.pid_of(&before.executor.unwrap()), "VmHWM") >> 20;
    [pause_ms, rate, 100.0 * added as f64 / bytes, executor_mib as f64, restore_ms]
}

fn main() {
    let rounds: Vec<Vec<f64>> = (0..ROUNDS)
        .map(|_| {
            let (ours, theirs) =
                (round(MIB, None), criu_restore_ms(&Scratch::with_program(RESIDENT)));
            let in_memory = round(MIB, Some(tempfile::tempdir_in("/dev/shm").unwrap().path()));
            [
                &ours[..],
                &[theirs, ours[4] / theirs, plain_write_rate(&Scratch::new()), in_memory[1]],
            ]
            .concat()
        })
        .collect();
    let large = round(4096, None);
    println!("| | {MIB} MiB: median (range) of {ROUNDS} | 4 GiB, once |\n|---|---|---|");
    let names = [
        "Pause (ms)",
        "A full image stored (MB/s)",
        "The next, with 5% of pages changed (% of the bytes)",
        "The executor's peak memory (MiB)",
        "From a kill until it runs again (ms)",
        "`criu restore`, until it runs (ms)",
        "Ours over CRIU's",
        "One file written and flushed, on the same disk (MB/s)",
        "A full image stored, with the store in memory (MB/s)",
    ];
    for (place, name) in names.into_iter().enumerate() {
        let mut values: Vec<f64> = rounds.iter().map(|round| round[place]).collect();
        values.sort_by(f64::total_cmp);
        let digits = if values[0] < 3.0 { 2 } else { usize::from(values[0] < 20.0) };
        let once = large.get(place).map_or(String::new(), |value| format!("{value:.digits$}"));
        println!(
            "| {name} | {:.digits$} ({:.digits$} to {:.digits$}) | {once} |",
            values[ROUNDS / 2],
            values[0],
            values[ROUNDS - 1]
        );
    }
}
