//! Applications that are built for Open MPI give its results, with no fault and with two kills.

use crate::comparison::{Application, input, lammps_table, marked};
use crate::support::Scratch;
use crate::{Peer, installed, succeeds};

const OPENFOAM: &str = "WM_PROJECT_DIR=/usr/share/openfoam";

fn starting_with(beginnings: &[&str], line: &str) -> Option<String> {
    beginnings.iter().any(|words| line.trim_start().starts_with(words)).then(|| line.into())
}

/// The results are the last positions and velocities, which any error of rounding would have changed.
#[test]
fn gromacs() {
    let application = Application {
        // At steps that it logs, it would send counts of cycles, and a replay over one of those takes all ranks back.
        command: &[
            "env",
            "GMX_DD_RECORD_LOAD=0",
            "gmx_mpi",
            "mdrun",
            "-s",
            "water.tpr",
            "-reprod",
            "-ntomp",
            "1",
            "-nsteps",
            "1500",
        ],
        prepare: |scratch| drop(succeeds(scratch, &input("water.sh"), &["2.5"])),
        result: |line| line.contains("SOL").then(|| line.into()),
        images: 2,
        file: Some("confout.gro"),
    };
    assert!(application.gives_the_results_of(Peer::OpenMpi).lines().count() > 1000);
}

#[test]
fn quantum_espresso() {
    let application = Application {
        command: &["pw.x", "-in", &input("silicon.pw")],
        prepare: |_| {},
        result: |line| starting_with(&["!", "Final energy", "Number of MPI processes"], line),
        images: 2,
        file: None,
    };
    let results = application.gives_the_results_of(Peer::OpenMpi);
    assert!(results.contains("Final energy"), "{results}");
}

#[test]
fn lammps() {
    let application = Application {
        command: &["/usr/bin/lmp", "-log", "none", "-in", &input("melt.lammps")],
        prepare: |_| {},
        result: lammps_table,
        images: 4,
        file: None,
    };
    application.gives_the_results_of(Peer::OpenMpi);
}

/// It seeds its generators from the clock, so only its verdicts and HPL's residual repeat.
#[test]
#[ignore = "tests/outside/run --all runs it"]
fn hpcc() {
    let application = Application {
        command: &["hpcc"],
        prepare: |scratch| drop(succeeds(scratch, &input("hpcc.sh"), &["1500"])),
        result: |line| {
            let keys = [
                "Success=",
                "CommWorldProcs=",
                "HPL_RnormI=",
                "PTRANS_residual=",
                "Node(s) with error",
            ];
            starting_with(&keys, line).or(line.contains("_Errors=").then(|| line.into()))
        },
        images: 4,
        file: Some("hpccoutf.txt"),
    };
    let results = application.gives_the_results_of(Peer::OpenMpi);
    assert!(results.contains("Success=1") && results.contains("CommWorldProcs=2"), "{results}");
}

/// The results are each step's residuals, and one half's last velocities.
#[test]
#[ignore = "tests/outside/run --all runs it"]
fn openfoam() {
    let application = Application {
        command: &["env", OPENFOAM, "icoFoam", "-parallel"],
        prepare: |scratch: &Scratch| {
            drop(succeeds(scratch, "env", &[OPENFOAM, &input("cavity.sh")]))
        },
        result: |line| {
            let is_result = line.contains("Solving for") || line.starts_with('(');
            is_result.then(|| line.replace(['(', ')', ','], " "))
        },
        images: 4,
        file: Some("processor1/0.5/U"),
    };
    assert!(application.gives_the_results_of(Peer::OpenMpi).lines().count() > 1500);
}

#[test]
fn parallel_h5py_from_conda_forge() {
    let application = Application {
        command: &[&installed("openmpi5/bin/python"), &input("slabs.py")],
        prepare: |_| {},
        result: marked,
        images: 10,
        file: None,
    };
    application.gives_the_results_of(Peer::OpenMpi5);
}
