//! Two ranks on executors of their own, against the same over another MPI's TCP. All is on loopback.

use std::process::Command;

use crate::contest::{Figures, alternate, heading};
use crate::launch::{Bench, CRYSTAL, Mpi, Timer, finish, lammps, printed};
use crate::open_mpi::prepare_gromacs;
use crate::support::{Cluster, Scratch};

/// Each is a cluster's `--transport`, and a job's options.
const WAYS: [(&str, &str); 4] =
    [("tcp", ""), ("tcp", "--recovery job"), ("auto", ""), ("auto", "--recovery job")];

#[derive(Clone, Copy)]
enum Entrant {
    Cmde(usize),
    Peer(Mpi),
}

struct Hosts<'a> {
    bench: &'a Bench,
    clusters: [Cluster<'a>; 2],
}

impl Hosts<'_> {
    fn with(bench: &Bench, work: impl FnOnce(&Hosts)) {
        let scratches = [(); 2].map(|()| Scratch::new());
        let start = |place: usize| {
            let options = format!(
                "--executors 2 --slots 1 --checkpoint-servers 1 --transport {}",
                WAYS[2 * place].0
            );
            Cluster::start(&scratches[place], &options)
        };
        heading("Work | Peer | `tcp` | With `--recovery job` | Encrypted | With `--recovery job`");
        work(&Hosts { bench, clusters: [0, 1].map(start) });
    }

    fn command(&self, entrant: Entrant, words: &str) -> Command {
        let way = match entrant {
            Entrant::Peer(mpi) => return self.bench.command(mpi, 2, words),
            Entrant::Cmde(way) => way,
        };
        let mut command =
            self.bench.scratch.cmde(&format!("run -n 2 {} {words}", WAYS[way].1), &[]);
        command.env("CMDE_CLUSTER", self.clusters[way / 2].scratch.path("cluster"));
        command.env("OMP_NUM_THREADS", "1");
        command
    }
}

fn row(work: &str, peer: &Figures, own: &[Figures]) {
    let cells = Vec::from_iter(own.iter().map(|own| format!("{own}: {}", own.over(peer))));
    println!("| {work} | {peer} | {} |", cells.join(" | "));
}

pub fn messages(bench: &Bench) {
    Hosts::with(bench, |hosts| {
        for (work, words) in [
            ("Ping-pong, 8 B (µs)", "ping-pong 8"),
            ("64 KiB (µs)", "ping-pong 65536"),
            ("1 MiB (µs)", "ping-pong 1048576"),
            ("8 B by `MPI_ANY_SOURCE` (µs)", "any-source 8"),
        ] {
            let entrants = [0, 1, 2, 3, 4, 5].map(|place| match place {
                0 => Entrant::Peer(Mpi::MpichOnTcp),
                1 => Entrant::Peer(Mpi::OpenOnTcp),
                way => Entrant::Cmde(way - 2),
            });
            let [mpich, open, own @ ..] = alternate(7, entrants, |&entrant| {
                // cmde's logs take a moment to reach their size.
                let seconds = if matches!(entrant, Entrant::Cmde(_)) { 1.5 } else { 0.5 };
                printed(hosts.command(entrant, &format!("./patterns {words} {seconds}")))
            });
            row(work, if mpich.median() < open.median() { &mpich } else { &open }, &own);
        }
    });
}

/// Debian's builds are for Open MPI alone.
pub fn applications(bench: &Bench) {
    let entrants = [0, 1, 2, 3, 4].map(|place| {
        if place == 0 { Entrant::Peer(Mpi::OpenOnTcp) } else { Entrant::Cmde(place - 1) }
    });
    Hosts::with(bench, |hosts| {
        let (words, mut timer) = (format!("/usr/bin/lmp {CRYSTAL} 750"), Timer::default());
        let [peer, own @ ..] =
            alternate(5, entrants, |&entrant| timer.check(lammps(hosts.command(entrant, &words))));
        row("LAMMPS, 32,000 atoms, 750 steps (s)", &peer, &own);
        let (words, mut timer) = (prepare_gromacs(bench), Timer::default());
        let [peer, own @ ..] = alternate(5, entrants, |&entrant| {
            let (_, seconds) = finish(hosts.command(entrant, words));
            timer.check((bench.scratch.read("confout.gro"), seconds))
        });
        row("GROMACS, 6,500 atoms of water with PME, 2,500 steps (s)", &peer, &own);
    });
}
