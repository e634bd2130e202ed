//! The programs, and the ways to run them.

use std::process::Command;
use std::time::Instant;

use crate::support::{Scratch, source};

#[derive(Clone, Copy)]
pub enum Mpi {
    /// With these options.
    Cmde(&'static str),
    Mpich,
    MpichOnTcp,
    Open,
    OpenOnTcp,
}

pub const CMDE: Mpi = Mpi::Cmde("");
pub const BY_CHANNEL: Mpi = Mpi::Cmde("--route channel");
pub const ALONE: Mpi = Mpi::Cmde("--recovery rank");
pub const TARGETS: [Mpi; 3] = [CMDE, ALONE, Mpi::Mpich];
pub const ALL: [Mpi; 3] = [CMDE, Mpi::Mpich, Mpi::Open];

/// What keeps MPICH off shared memory.
pub const MPICH_ON_TCP: [(&str, &str); 2] = [("UCX_TLS", "tcp,self"), ("MPIR_CVAR_NOLOCAL", "1")];

const OPEN_MPI_ON_TCP: [(&str, &str); 4] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,tcp"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
];

pub struct Bench {
    pub scratch: Scratch,
}

pub fn installed(path: &str) -> String {
    source(&format!("target/outside/{path}"))
}

/// The standard output, and the seconds from start to end.
pub fn finish(mut command: Command) -> (String, f64) {
    let began = Instant::now();
    let ended = command.output();
    let seconds = began.elapsed().as_secs_f64();
    let ended = ended.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(ended.status.success(), "{command:?}: {ended:?}");
    (String::from_utf8(ended.stdout).unwrap(), seconds)
}

/// The number that a program prints last.
pub fn printed(command: Command) -> f64 {
    let (output, _) = finish(command);
    output.lines().last().and_then(|line| line.parse().ok()).unwrap_or_else(|| panic!("{output}"))
}

impl Bench {
    /// cmde and MPICH get the same binaries.
    pub fn new() -> Self {
        finish(Command::new(source("tests/outside/install")));
        let scratch = Scratch::new();
        for path in [
            "examples/laplace",
            "examples/pi",
            "benches/peers/patterns",
            "benches/peers/fft",
            "benches/peers/sort",
            "tests/programs/scale",
        ] {
            let (name, path) = (path.rsplit('/').next().unwrap(), source(&format!("{path}.c")));
            for (compiler, suffix) in [("mpicc.mpich", ""), ("mpicc.openmpi", ".open")] {
                finish(scratch.command(
                    compiler,
                    &["-O3", "-w", "-o", &format!("{name}{suffix}"), &path, "-lm"],
                ));
            }
        }
        // The wheel is built for MPICH alone.
        std::os::unix::fs::symlink(installed("venv/bin/lmp"), scratch.path("lmp")).unwrap();
        std::fs::copy(source("benches/peers/crystal.lammps"), scratch.path("crystal")).unwrap();
        Self { scratch }
    }

    /// `words` are split at spaces.
    pub fn command(&self, mpi: Mpi, ranks: u32, words: &str) -> Command {
        let (ranks, mut words) = (ranks.to_string(), words.split(' '));
        let program = words.next().unwrap();
        // The programs that are built here have a second build, and those that are installed have not.
        let for_open_mpi =
            Some(format!("{program}.open")).filter(|own| self.scratch.path(own).exists());
        let mut command = match mpi {
            Mpi::Cmde(options) => {
                self.scratch.cmde(&format!("run {options} -n"), &[&ranks, program])
            }
            Mpi::Mpich | Mpi::MpichOnTcp => {
                self.scratch.command("mpiexec.mpich", &["-n", &ranks, program])
            }
            Mpi::Open | Mpi::OpenOnTcp => self.scratch.command(
                "mpiexec.openmpi",
                &[
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "-n",
                    &ranks,
                    for_open_mpi.as_deref().unwrap_or(program),
                ],
            ),
        };
        match mpi {
            Mpi::Mpich => command.env("LD_LIBRARY_PATH", installed("mpich")),
            Mpi::MpichOnTcp => command.envs(MPICH_ON_TCP).env("UCX_NET_DEVICES", "lo"),
            Mpi::Open => {
                command.env("OMPI_MCA_btl", "self,vader").env("OMPI_MCA_oob_tcp_if_include", "lo")
            }
            Mpi::OpenOnTcp => command.envs(OPEN_MPI_ON_TCP),
            Mpi::Cmde(_) => &mut command,
        };
        command.args(words).env("OMP_NUM_THREADS", "1");
        command
    }

    pub fn lammps(&self, program: &str, mpi: Mpi, steps: u32) -> (String, f64) {
        lammps(self.command(mpi, 2, &format!("{program} {CRYSTAL} {steps}")))
    }

    /// For `./patterns`: the microseconds that each repeat takes.
    pub fn pattern(&self, mpi: Mpi, ranks: u32, words: &str) -> f64 {
        printed(self.command(mpi, ranks, &format!("./patterns {words}")))
    }
}

/// The arguments of LAMMPS, up to the number of steps.
pub const CRYSTAL: &str = "-log none -in crystal -var steps";

/// The table that LAMMPS prints, since the rest has timings in it, and the seconds.
pub fn lammps(command: Command) -> (String, f64) {
    let (output, seconds) = finish(command);
    let table = output.split_once("Step").and_then(|(_, rest)| rest.split_once("Loop time"));
    (table.unwrap_or_else(|| panic!("{output}")).0.to_owned(), seconds)
}

/// Takes the seconds of runs that must all print the same.
#[derive(Default)]
pub struct Timer(Option<String>);

impl Timer {
    pub fn check(&mut self, (output, seconds): (String, f64)) -> f64 {
        assert_eq!(self.0.get_or_insert_with(|| output.clone()), &output);
        seconds
    }

    pub fn time(&mut self, command: Command) -> f64 {
        self.check(finish(command))
    }
}
