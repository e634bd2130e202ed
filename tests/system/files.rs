//! Files follow their rank: each ends as it would have with no fault.

use std::os::unix::fs::FileExt;

use cmde_protocol::Role;
use rand::SeedableRng;

use crate::support::faults::Fault;
use crate::support::ring::{SCENES, TALLIES};
use crate::support::{Cluster, Job, Scratch, kill, wait_until};

const FILES: &str = "tests/programs/files.c";

fn assert_as_with_no_fault(job: &Job) {
    let scratch = job.cluster.scratch;
    assert!(scratch.path("cluster/.cmde-journal").exists());
    scratch.go();
    job.wait().output();
    let calm = Scratch::new();
    let program = scratch.path("files");
    calm.run(&format!("run -n 2 --no-journal {} {}", program.display(), job.logs().stdout))
        .output();
    for rank in ["rank-0", "rank-1"] {
        let (ours, theirs) = (scratch.contents(rank), calm.contents(rank));
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
        assert_eq!(
            ours.iter().find(|(name, bytes)| theirs[*name] != **bytes).map(|(name, _)| name),
            None
        );
    }
    wait_until("the journal has gone", || !scratch.path("cluster/.cmde-journal").exists());
}

fn await_steps(scratch: &Scratch) {
    let bytes = || std::fs::metadata(scratch.path("rank-0/reopened")).map_or(0, |file| file.len());
    let before = bytes();
    wait_until("it takes steps", || bytes() > before + 100);
}

#[test]
fn files_go_back_with_their_rank_to_its_image_or_its_start() {
    for interval in ["80ms", "1h"] {
        let scratch = Scratch::with_program(FILES);
        let cluster = Cluster::start(&scratch, "--executors 2");
        let job = cluster.submit(&format!("-n 2 --checkpoint-every {interval} ./files"), &[]);
        for round in 0..6 {
            await_steps(&scratch);
            if interval != "1h" {
                job.await_images(0, if round == 4 { 12 } else { 1 });
            }
            // The second kill comes before any new image.
            if round == 1 {
                job.kill_rank(0);
            }
            let recovery = if round % 3 == 2 { job.kill_executor_of(0) } else { job.kill_rank(0) };
            assert_eq!(recovery.image.is_some(), interval != "1h", "{:#?}", job.status().events);
        }
        assert_as_with_no_fault(&job);
    }
}

#[test]
fn all_ranks_files_go_back_to_a_savepoint() {
    let scratch = Scratch::with_program(FILES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 20ms --savepoint-every 1h ./files", &[]);
    let mut random = rand_pcg::Pcg64::seed_from_u64(0);
    await_steps(&scratch);
    assert!(Fault::Suspend.inject(&job, &mut random));
    job.await_images(0, 12);
    assert!(Fault::KillAll(Some(Role::ChannelMemory)).inject(&job, &mut random));
    job.until("a third attempt", |job| job.attempt == 3);
    assert_as_with_no_fault(&job);
    assert_eq!(job.status().attempt, 3);
}

#[test]
fn a_rank_that_shares_a_file_takes_the_others_back_with_it() {
    for mode in ["a", "w"] {
        let scratch = Scratch::with_program(SCENES);
        let cluster = Cluster::start(&scratch, "--executors 2");
        let job = cluster.submit(&format!("-n 2 --checkpoint-every 1h ./scenes share {mode}"), &[]);
        job.await_output("written");
        kill(job.await_running().ranks[0].pid.unwrap());
        scratch.go();
        job.wait().output();
        let status = job.status();
        let names_it = |message: &str| message.contains("/shared again, which");
        assert!(status.events.iter().any(|told| names_it(&told.message)), "{status:#?}");
        assert_eq!((status.attempt, &scratch.read("shared")[..]), (2, "0\n1\n"));
    }
}

#[test]
fn a_reader_waits_for_a_file_that_a_replay_has_yet_to_write_again() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes hand", &[]);
    job.await_output("written");
    std::fs::write(scratch.path("slow"), "").unwrap();
    job.kill_rank(0);
    assert!(!scratch.path("handed").exists());
    scratch.go();
    wait_until("it is about to read", || scratch.path(TALLIES).join("reads-1").exists());
    std::fs::write(scratch.path("again"), "").unwrap();
    assert_eq!(job.output(), "written\n");
}

#[test]
fn a_long_series_of_small_mpi_io_writes_goes_back_to_each_savepoint() {
    let scratch = Scratch::with_program("tests/programs/counters.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h --savepoint-every 300ms ./counters", &[]);
    let mut random = rand_pcg::Pcg64::seed_from_u64(0);
    let count = || {
        let cells = std::fs::read(scratch.path("cells")).unwrap_or_default();
        cells.first_chunk().map_or(0, |first| u64::from_ne_bytes(*first))
    };
    for attempt in 2..5 {
        job.await_images(0, 2);
        let saved = count();
        wait_until("it counts on", || count() > saved + 1);
        // Another program writes between two cells.
        let cells = std::fs::File::options().write(true).open(scratch.path("cells")).unwrap();
        cells.write_all_at(b"x", 200_000 + u64::from(attempt)).unwrap();
        // An executor that dies leaves the last of its rank's writes out of the log.
        let fault = Fault::KillAll((attempt != 3).then_some(Role::ChannelMemory));
        assert!(fault.inject(&job, &mut random));
        job.until("a new attempt", |job| job.attempt == attempt);
    }
    job.await_images(0, 1);
    scratch.go();
    job.wait().output();
    assert_eq!(&std::fs::read(scratch.path("cells")).unwrap()[200_002..][..3], b"xxx");
}
