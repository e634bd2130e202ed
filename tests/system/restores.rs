//! What a process holds is still there after a restore, with namespaces and without.

use nix::sys::signal::Signal;

use crate::support::ring::{SCENES, await_more_steps, end_ring, starts, steps_taken};
use crate::support::{Cluster, Running, Scratch, kill, send_signal, wait_for, wait_until};

fn for_ordinary_user(program: &str, namespaces: &str) -> Scratch {
    let mut scratch = Scratch::with_program(program).for_ordinary_user();
    scratch.variables.push(("CMDE_NAMESPACES", namespaces.into()));
    scratch
}

fn twenty_generations(namespaces: &str) {
    let scratch = for_ordinary_user("tests/programs/survivor.c", namespaces);
    let keeps_id = namespaces == "auto" && scratch.has_namespaces();
    let cluster = Cluster::start(&scratch, "--executors 1 --checkpoint-servers 1");
    let job = cluster.submit("-n 1 --checkpoint-every 40ms ./survivor", &[]);
    for generation in 0..20 {
        job.await_images(0, 2);
        let recovery =
            if generation % 10 == 5 { job.kill_executor_of(0) } else { job.kill_rank(0) };
        assert!(recovery.image.is_some(), "{:#?}", job.status().events);
    }
    scratch.go();
    assert_eq!(job.output(), if keeps_id { "the same id\n" } else { "another id\n" });
}

#[test]
fn a_task_that_holds_one_of_everything_survives_twenty_generations_with_namespaces() {
    twenty_generations("auto");
}

#[test]
fn a_task_that_holds_one_of_everything_survives_twenty_generations_without_namespaces() {
    twenty_generations("off");
}

#[test]
fn a_wrapper_is_restored_with_its_children_and_its_later_commands_run_once() {
    for namespaces in ["auto", "off"] {
        let scratch = for_ordinary_user(SCENES, namespaces);
        let cluster = Cluster::start(&scratch, "--executors 2");
        let script = "echo before >> log-$CMDE_RANK; sleep 1000 & timeout 1000 ./scenes ring | cat && kill $! && echo after >> log-$CMDE_RANK";
        let job = cluster.submit("-n 2 --checkpoint-every 50ms bash -c", &[script]);
        job.await_output("step 10\n");
        job.await_images(0, 2);
        assert!(job.kill_rank(0).image.is_some());
        job.await_images(0, 1);
        assert!(job.kill_executor_of(0).image.is_some());

        // The kernel, short of memory, would choose the program and not its wrapper.
        let before = job.await_running().ranks.remove(0);
        let is_it = |pid: &u32| {
            let read =
                |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            read("comm") == "scenes\n"
                && read("environ").contains("CMDE_RANK=0")
                && read("status").contains("TracerPid:\t0")
        };
        kill(wait_for("its program is found", || scratch.processes().into_iter().find(is_it)));
        assert!(job.await_recovery(&before).image.is_some());

        end_ring(&job);
        for log in ["log-0", "log-1"] {
            assert_eq!(std::fs::read_to_string(scratch.path(log)).unwrap(), "before\nafter\n");
        }
        assert_eq!(starts(&scratch), 1);
    }
}

#[test]
fn a_rank_is_restored_while_its_old_process_still_runs() {
    for namespaces in ["auto", "off"] {
        let scratch = for_ordinary_user(SCENES, namespaces);
        let cluster = Cluster::start(&scratch, "--executors 3 --timeout 2s");
        let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
        job.await_images(0, 1);
        let before = job.await_running().ranks.remove(0);
        let (executor, old) =
            (cluster.pid_of(before.executor.as_ref().unwrap()), before.pid.unwrap());
        send_signal(executor, Signal::SIGSTOP);
        assert!(job.await_recovery(&before).image.is_some());
        await_more_steps(&scratch, 1);
        assert!(scratch.processes().contains(&old));
        send_signal(executor, Signal::SIGCONT);
        wait_until("the old incarnation has gone", || !scratch.processes().contains(&old));
        assert_eq!(end_ring(&job), steps_taken(&scratch, 1));
    }
}

#[test]
fn an_image_every_100_ms_under_heavy_traffic_loses_nothing() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes torrent", &[]);
    for _ in 0..3 {
        job.await_images(0, 4);
        assert!(job.kill_rank(0).image.is_some());
    }
    scratch.go();
    assert_eq!(job.output(), "");
}

#[test]
fn images_cut_no_long_read_short_and_hold_no_code_of_an_earlier_program() {
    let scratch = Scratch::new();
    let script = "dd if=/dev/zero bs=32M count=10 status=none | wc -c";
    let ended =
        Running::start(&mut scratch.cmde("run -n 1 --checkpoint-every 1ms sh -c", &[script])).end();
    assert_eq!(ended.output(), format!("{}\n", 320 << 20));

    // Two programs, one after the other, in the same file and at the same addresses.
    for number in 1..=2 {
        let text = format!(
            "#include <unistd.h>\nint main() {{ write(1, \"runs {number}\\n\", 7); while (access(\"go{number}\", 0)) usleep(1000); return {number}; }}"
        );
        std::fs::write(scratch.path("p.c"), text).unwrap();
        scratch.run(&format!("cc -w p.c -o p{number}")).output();
    }
    let cluster = Cluster::start(&scratch, "--executors 1");
    let job = cluster.submit(
        "-n 1 --checkpoint-every 300ms sh -c",
        &["for n in 1 2; do cp p$n p; ./p; echo $?; done"],
    );
    for number in 1..=2 {
        job.await_output(&format!("runs {number}"));
        job.await_images(0, number);
        (number == 2).then(|| job.kill_rank(0));
        std::fs::write(scratch.path(&format!("go{number}")), "").unwrap();
    }
    assert_eq!(job.output(), "runs 1\n1\nruns 2\n2\n");
}

#[test]
fn the_ends_of_children_wake_no_thread() {
    let scratch = Scratch::with_program(SCENES);
    assert_eq!(scratch.run("run -n 1 --checkpoint-every 1ms ./scenes breed 3000").output(), "");
}

#[test]
fn images_are_restored_where_address_randomisation_cannot_be_turned_off() {
    let scratch = Scratch::with_program("tests/programs/without.c");
    let words = ["personality", env!("CARGO_BIN_EXE_cmde"), "local", "start", "cluster"];
    let cluster = Cluster::stopped_at_the_end(&scratch);
    Running::start(&mut scratch.command("./without", &words)).end().output();
    let script = "cat /proc/self/personality; until [ -e go ]; do sleep 0.02; done";
    let job = cluster.submit("--checkpoint-every 100ms sh -c", &[script]);
    job.await_images(0, 2);
    assert!(job.kill_rank(0).image.is_some());
    scratch.go();
    assert_eq!(job.output(), "00000000\n");
}
