//! Recovery groups: who joins, who goes back with whom, and that the result is the same.

use cmde_protocol::status::{EventKind, JobStatus};

use crate::support::ring::{SCENES, end_ring, is_ring_output};
use crate::support::{Cluster, Scratch, kill, wait_until};

const RACES: &str = "tests/programs/races.c";
const TWO_BY_TWO: &str = "--executors 2 --slots 2";

fn groups(job: &JobStatus) -> Vec<u32> {
    job.ranks.iter().map(|rank| rank.group).collect()
}

fn incarnations(job: &JobStatus) -> Vec<u32> {
    job.ranks.iter().map(|rank| rank.incarnation).collect()
}

fn told(job: &JobStatus, kind: EventKind) -> Vec<&str> {
    job.events.iter().filter(|event| event.kind == kind).map(|event| &*event.message).collect()
}

#[test]
fn heavy_traffic_joins_neighbours_who_go_back_together_while_the_other_group_stays() {
    let scratch = Scratch::with_program(RACES);
    // From their own beginnings, and from a cut.
    for interval in ["1h", "100ms"] {
        let cluster = Cluster::start(&scratch, TWO_BY_TWO);
        let job = cluster.submit(&format!("-n 4 --checkpoint-every {interval} ./races"), &[]);
        let before = job.until("neighbours join", |job| groups(job) == [0, 0, 2, 2]);
        assert_eq!(told(&before, EventKind::GroupJoined).len(), 2);
        if interval != "1h" {
            job.await_images(1, 2);
        }
        job.await_more_output();
        job.kill_rank(1);
        let after = job.await_running();
        assert_eq!(incarnations(&after), [2, 2, 1, 1]);
        assert_eq!(told(&after, EventKind::GroupWentBack), ["rank 0 goes back with rank 1"]);
        // In the middle of the replay, and then the other group.
        job.kill_rank(0);
        job.kill_executor_of(2);
        job.await_more_output();
        end_ring(&job);

        cluster.run(&format!("report {} --output report.html", job.id)).output();
        let page = std::fs::read_to_string(scratch.path("report.html")).unwrap();
        assert!(page.contains("are one group") && page.contains("went back with rank 1"), "{page}");
        drop(cluster);
        std::fs::remove_dir_all(scratch.path("cluster")).unwrap();
        std::fs::remove_file(scratch.path("go")).unwrap();
    }
}

#[test]
fn light_traffic_never_joins_and_loses_only_the_dead_rank() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 3");
    let job = cluster.submit("-n 3 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_output("step 300\n");
    job.kill_rank(1);
    job.await_more_output();
    let after = job.await_running();
    assert_eq!((groups(&after), incarnations(&after)), (vec![0, 1, 2], vec![1, 2, 1]));
    end_ring(&job);
}

#[test]
fn each_setting_takes_its_own_ranks_back() {
    let scratch = Scratch::with_program(RACES);
    let cluster = Cluster::start(&scratch, TWO_BY_TWO);
    for (setting, wanted, attempt) in [
        ("--recovery rank", [0, 1, 2, 3], 1),
        ("--route channel", [0, 1, 2, 3], 1),
        ("--recovery executor", [0, 0, 2, 2], 1),
        ("--recovery job", [0, 0, 0, 0], 2),
    ] {
        let options = "-n 4 --checkpoint-every 100ms --savepoint-every 200ms";
        let job = cluster.submit(&format!("{options} {setting} ./races"), &[]);
        job.until("it is saved", |job| job.savepoints > 0);
        job.await_more_output();
        let before = job.await_running();
        assert_eq!(groups(&before), wanted, "{setting}");
        kill(before.ranks[1].pid.unwrap());
        let after = job.until("all run again", |job| {
            job.ranks.iter().all(|rank| rank.pid.is_some())
                && job.ranks[1].pid != before.ranks[1].pid
        });
        let has_stayed = [0, 1, 2, 3].map(|rank| after.ranks[rank].pid == before.ranks[rank].pid);
        assert_eq!(has_stayed, wanted.map(|group| group != wanted[1]), "{setting}");
        job.await_more_output();
        scratch.go();
        assert_eq!((job.wait().status, job.status().attempt), (Some(0), attempt), "{setting}");
        assert!(is_ring_output(&job.logs().output()), "{setting}");
        std::fs::remove_file(scratch.path("go")).unwrap();
    }
}

#[test]
fn a_group_is_handed_over_whole_and_restored_over_several_executors_when_none_has_room() {
    let scratch = Scratch::with_program(RACES);
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 4");
    let job = cluster.submit("-n 4 --recovery executor --checkpoint-every 200ms ./races", &[]);
    let hosts = |job: &JobStatus| {
        let hosts = job.ranks.iter().map(|rank| rank.executor.clone().unwrap());
        Vec::from_iter(std::collections::BTreeSet::from_iter(hosts))
    };
    job.await_more_output();
    let before = job.await_running();
    cluster.run(&format!("drain {}", hosts(&before)[0])).output();
    assert!(job.await_recovery(&before.ranks[0]).image.is_some());
    let moved = job.await_running();
    assert_eq!((hosts(&moved).len(), incarnations(&moved)), (1, vec![2; 4]));

    job.await_more_output();
    for _ in 0..2 {
        cluster.add("executor --slots 2");
    }
    kill(cluster.pid_of(&hosts(&moved)[0]));
    job.await_recovery(&moved.ranks[0]);
    let spread = job.await_running();
    assert_eq!((hosts(&spread).len(), groups(&spread)), (2, vec![0; 4]));

    job.await_images(0, 2);
    job.kill_rank(3);
    assert_eq!(incarnations(&job.await_running()), [4; 4]);
    job.await_more_output();
    end_ring(&job);
}

#[test]
fn a_rank_that_cannot_be_imaged_joins_no_group() {
    let scratch = Scratch::with_program(RACES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 3");
    let job = cluster.submit("-n 3 ./races -1 socket", &[]);
    job.until("the others join", |job| groups(job) == [0, 1, 1]);
    job.await_output("step 30\n");
    assert_eq!(groups(&job.status()), [0, 1, 1]);
    end_ring(&job);
}

#[test]
fn a_group_of_more_than_64_ranks_survives_a_kill() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 70");
    let job = cluster.submit("-n 70 --recovery executor ./scenes ring", &[]);
    job.await_output("step 10\n");
    job.kill_rank(66);
    assert_eq!(incarnations(&job.await_running()), [2; 70]);
    end_ring(&job);
}

#[test]
fn a_groups_mpi_io_goes_back_with_it() {
    let scratch = Scratch::with_program("tests/programs/counters.c");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 --recovery executor --checkpoint-every 100ms ./counters", &[]);
    for victim in [0, 1, 0, 1] {
        job.await_images(victim, 1);
        job.kill_rank(victim);
    }
    scratch.go();
    job.output();
}

#[test]
fn a_member_that_has_exited_goes_back_too_unless_a_savepoint_holds_its_exit() {
    let script =
        r#"./stray_write nothing; [ "$CMDE_RANK" = 0 ] || until [ -e end ]; do sleep 0.01; done"#;
    for (interval, wanted) in [("1h", [2, 2]), ("100ms", [1, 2])] {
        let scratch = Scratch::with_program("tests/programs/stray_write.c");
        let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
        ["write", "go"].into_iter().for_each(|name| scratch.write(name, ""));
        let options = format!("--checkpoint-every 1h --savepoint-every {interval}");
        let job = cluster.submit(&format!("-n 2 --recovery executor {options} sh -c"), &[script]);
        // The next may have been cut before the exit.
        let await_savepoint = || {
            let wanted = job.status().savepoints + 2;
            (interval != "1h").then(|| job.until("it is saved", |job| job.savepoints >= wanted));
        };
        job.until("rank 0 exits", |job| job.ranks[0].finished);
        await_savepoint();
        let before = job.rank(1);
        kill(before.pid.unwrap());
        job.await_recovery(&before);
        // What MPI-IO had begun is in the past, and holds no savepoint off.
        await_savepoint();
        scratch.write("end", "");
        assert_eq!(job.output(), "open\nopen\n");
        assert_eq!((incarnations(&job.status()), job.status().attempt), (wanted.into(), 1));
        assert_eq!(scratch.read("table"), "\0\0\0\0last");
    }
}

#[test]
fn large_collectives_give_the_bits_of_small_ones_whatever_the_groups() {
    let scratch = Scratch::with_program("tests/programs/large.c");
    let sums = |options| scratch.run(&format!("run -n 7 {options} ./large")).output();
    let alone = sums("--recovery rank");
    for options in ["", "--recovery executor --executors 2", "--recovery job --executors 3"] {
        assert_eq!(sums(options), alone, "{options}");
    }
}

#[test]
fn dear_logging_between_executors_is_told_of_once() {
    let scratch = Scratch::with_program(SCENES);
    let run = scratch.start("run -n 2 --executors 2 ./scenes torrent");
    wait_until("it is told", || run.stderr().contains("`--recovery job`"));
    scratch.go();
    let ended = run.end();
    assert_eq!((ended.status, ended.stderr.lines().count()), (Some(0), 1), "{ended:?}");
}

#[test]
fn a_job_file_sets_the_groups_and_a_route_that_needs_none_is_refused() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    scratch.write("job.toml", "command = ['./scenes', 'ring']\nranks = 2\nrecovery = 'executor'\n");
    let job = cluster.submit("job.toml", &[]);
    assert_eq!(groups(&job.await_running()), [0, 0]);
    end_ring(&job);

    let refused = cluster.run("submit --route channel --recovery job true");
    assert!(refused.status == Some(2) && refused.stderr.contains("--recovery rank"), "{refused:?}");
}

#[test]
fn sends_that_outrun_their_receives_neither_fill_the_receiver_nor_hang() {
    let scratch = Scratch::with_program("tests/programs/crowds.c");
    let run = |words: &str| scratch.run(&format!("run --log-quota 16M {words}")).output();
    let peak_mib: u32 = run("-n 5 --recovery executor ./crowds gather").trim().parse().unwrap();
    assert!(peak_mib < 96 + 64, "its own block has 96 MiB, and the peak is {peak_mib}");
    for scene in ["overtake", "buffered"] {
        run(&format!("-n 2 --recovery executor ./crowds {scene}"));
    }
    scratch.run("run -n 2 --recovery rank ./crowds synchronous").output();
}
