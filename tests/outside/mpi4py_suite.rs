//! mpi4py's own tests, as they come.

use std::collections::BTreeSet;

use cmde_protocol::status::{EventKind, JobStatus};

use crate::support::{Running, Scratch};
use crate::{installed, python};

const POINT_TO_POINT: &str = "p2p_buf p2p_obj p2p_buf_matched p2p_obj_matched";
const COLLECTIVES: &str =
    "cco_buf cco_vec cco_obj cco_nb_buf cco_nb_vec cco_buf_inter cco_obj_inter cco_ngh_buf";
const REST: &str = "request status comm comm_inter comm_topo group attributes datatype pack op errhandler \
    errorcode exceptions info environ msgspec msgzero threads grequest util_pkl5 win file io spawn session util_sync";

/// MPICH skips these too.
const COMMON_SKIPS: [&str; 3] = ["comm.size==1", "cupy", "numba"];
/// These need MPI 4, and cmde reports 3.1. `docs/mpi.md` lists them.
const OWN_SKIPS: [&str; 3] = [
    "mpi-comm-split_type-hw_guided",
    "mpi-comm-split_type-hw_unguided",
    "mpi-comm-split_type-resource_guided",
];

fn report_of_a_pass(python: &str, ranks: usize, options: &str, modules: &str) -> JobStatus {
    let (scratch, main) = (Scratch::new(), installed("mpi4py-4.1.2/test/main.py"));
    let modules: Vec<String> =
        modules.split_whitespace().map(|module| format!("test_{module}")).collect();
    let words = format!("run -n {ranks} --report report --on-divergence fail {options}");
    let mut command = scratch.cmde(&words, &[python, "-B", &main, "--verbose"]);
    let ended = Running::start(command.args(modules)).end_slowly();
    let verdicts = ended.stderr.lines().filter(|line| line.starts_with("OK")).count();
    let troubles: Vec<&str> = ended.stderr.lines().filter(|line| !line.ends_with("ok")).collect();
    assert_eq!((ended.status, verdicts), (Some(0), ranks), "{}", troubles.join("\n"));
    let skips: BTreeSet<&str> = ended
        .stderr
        .split("skipped '")
        .skip(1)
        .filter_map(|rest| rest.split('\'').next())
        .collect();
    assert!(
        skips.iter().all(|reason| COMMON_SKIPS.contains(reason) || OWN_SKIPS.contains(reason)),
        "{skips:?}"
    );
    serde_json::from_slice(&std::fs::read(scratch.path("report")).unwrap()).unwrap()
}

/// With no new attempt. Returns how often a rank was recovered.
fn passes(python: &str, ranks: usize, options: &str, modules: &str) -> usize {
    let job = report_of_a_pass(python, ranks, options, modules);
    assert_eq!(job.attempt, 1, "{:#?}", job.events);
    job.events.iter().filter(|event| event.kind == EventKind::RankRecovered).count()
}

fn passes_with_kills(modules: &str) {
    let options = "--executors 2 --checkpoint-every 300ms --chaos kill:rank@1s/every=1500ms";
    assert!(passes(&python(), 2, options, modules) >= 2, "it ended before two kills");
}

#[test]
fn communication_on_two_ranks() {
    passes(&python(), 2, "", &[POINT_TO_POINT, COLLECTIVES, "rma"].join(" "));
}

#[test]
fn the_rest_on_two_ranks() {
    passes(&python(), 2, "", REST);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn all_on_three_ranks() {
    passes(&python(), 3, "", &[POINT_TO_POINT, COLLECTIVES, "rma", REST].join(" "));
}

#[test]
fn messages_and_collectives_with_kills() {
    passes_with_kills(POINT_TO_POINT);
    passes_with_kills(COLLECTIVES);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn one_sided_with_kills() {
    passes_with_kills("rma");
}

/// Its mpi4py is built for Open MPI 5.
fn python_for_open_mpi() -> String {
    let python = installed("openmpi5/bin/python");
    let question = "from mpi4py import MPI; print(MPI.Get_library_version())";
    let answer =
        Running::start(&mut Scratch::new().cmde("run -n 1", &[&python, "-c", question])).end();
    assert!(answer.output().contains("with the binary interface of Open MPI"));
    python
}

#[test]
fn all_for_open_mpi_on_two_ranks() {
    passes(&python_for_open_mpi(), 2, "", &[POINT_TO_POINT, COLLECTIVES, "rma", REST].join(" "));
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn all_for_open_mpi_with_two_kills() {
    let options = "--checkpoint-every 1s --chaos kill:rank=1@3s,kill:rank=0@9s";
    let modules = [POINT_TO_POINT, COLLECTIVES, "rma", REST].join(" ");
    // A kill among the tests of MPI-IO may take the whole job back.
    let job = report_of_a_pass(&python_for_open_mpi(), 2, options, &modules);
    assert_eq!(job.events.iter().filter(|event| event.kind == EventKind::RankKilled).count(), 2);
}

#[test]
fn pools_and_futures_for_both_mpis() {
    let futures = installed("mpi4py-4.1.2/demo/futures/test_futures.py");
    for python in [python(), python_for_open_mpi()] {
        passes(&python, 1, "", "util_pool");
        // With workers that are spawned, and with those that the job began with.
        for (ranks, through) in [(1, &[][..]), (3, &["-m", "mpi4py.futures"])] {
            let scratch = Scratch::new();
            let mut command = scratch.cmde(&format!("run -n {ranks}"), &[&python, "-B"]);
            let ended = Running::start(command.args(through).arg(&futures)).end_slowly();
            assert!(ended.status == Some(0) && ended.stderr.ends_with("\nOK\n"), "{ended:?}");
        }
    }
}
