//! Threads, spawning, shared windows and the rest, as the real MPIs build them.

use crate::support::ring::end_ring;
use crate::support::{Cluster, Scratch, scenes, source};
use crate::{PASSED, Peer, python};

#[test]
fn racing_threads_survive_kills() {
    scenes::racing_threads(&Peer::OpenMpi.build("tests/programs/threads.c"), "./program");
}

#[test]
fn a_spawn_survives_kills() {
    scenes::spawning(&Peer::OpenMpi.build("tests/programs/spawns.c"), "./program", "100ms");
}

#[test]
fn a_shared_window_survives_kills() {
    scenes::sharing(&Peer::OpenMpi.build("tests/programs/sharing.c"), "./program");
}

#[test]
fn a_session_survives_kills() {
    scenes::lone_recovery(&Peer::OpenMpi5.build("tests/programs/sessions.c"), "-n 2 ./program");
}

#[test]
fn one_world_has_a_program_for_each_mpi_through_kills() {
    let scratch = Peer::OpenMpi.build("tests/programs/coupled.c");
    Peer::Mpich.compile(&scratch, "mpicc", &[&source("tests/programs/coupled.c")]);
    let told = scenes::lone_recovery(&scratch, "-n 1 ./program : -n 1 ./a.out");
    assert_eq!(told, "0 ./program\n1 ./a.out\n");
}

#[test]
fn sockets_survive_a_kill() {
    let scratch = Peer::OpenMpi.build("tests/programs/sockets.c");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./program", &[]);
    job.await_more_output();
    job.await_images(0, 2);
    assert!(job.kill_rank(0).image.is_some());
    end_ring(&job);
}

#[test]
fn the_checks_of_spawns_and_of_errors_pass() {
    for peer in [Peer::Mpich, Peer::OpenMpi] {
        let scratch = peer.build("tests/programs/spawns.c");
        scratch.write("below/file", "");
        assert_eq!(scratch.run("run -n 2 --universe-size 9 ./program checks").output(), PASSED);
        assert_eq!(
            peer.build("tests/programs/mishaps.c").run("run -n 5 ./program").output(),
            PASSED
        );
    }
}

#[test]
fn fortran_spawns_and_shares() {
    for peer in [Peer::Mpich, Peer::OpenMpi] {
        let scratch = Scratch::new();
        peer.compile(&scratch, "mpif90", &[&source("tests/programs/spawns.f90")]);
        assert_eq!(scratch.run("run -n 1 ./a.out").output(), PASSED);
    }
}

#[test]
fn a_pool_survives_the_loss_of_a_worker() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 3 --slots 1");
    let job = cluster.submit(
        "-n 1 --checkpoint-every 300ms",
        &[&python(), &source("tests/outside/inputs/pool.py")],
    );
    job.await_more_output();
    job.await_images(1, 1);
    assert!(job.kill_rank(1).image.is_some());
    job.await_more_output();
    end_ring(&job);
}

#[test]
fn a_rank_in_an_asyncio_loop_is_restored_from_its_image() {
    let script = source("tests/outside/inputs/event_loop.py");
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 --checkpoint-every 200ms", &[&python(), &script]);
    job.await_more_output();
    job.await_images(0, 2);
    assert!(job.kill_rank(0).image.is_some());
    job.await_more_output();
    end_ring(&job);
}
