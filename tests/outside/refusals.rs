//! Programs that cmde cannot serve. Each would otherwise run as so many jobs of one rank, or crash.

use crate::support::{Running, Scratch, source};
use crate::{PI, Peer, installed, succeeds};

const MPICH: &str = "-I/usr/include/x86_64-linux-gnu/mpich";

/// The wrapper hides the program's status too.
fn is_refused_behind_a_wrapper(
    scratch: &Scratch,
    options: &str,
    program: &str,
    status: i32,
    words: &str,
) {
    let mut command = scratch
        .cmde(&format!("run -n 2 {options} sh -c"), &[&format!("echo before; {program}; true")]);
    let ended = Running::start(&mut command).end();
    ended.assert_failed(status, words);
    assert!(ended.stdout.contains("before\n") && !ended.stdout.contains(PI), "{ended:?}");
}

#[test]
fn a_static_mpich_is_refused() {
    let (scratch, pi) = (Scratch::new(), source("examples/pi.c"));
    let libraries = succeeds(&scratch, "pkg-config", &["--libs", "ucx", "hwloc"]);
    let words = ["-s", MPICH, "-o", "inside", &pi, "-l:libmpich.a", "-lm"];
    succeeds(
        &scratch,
        "cc",
        &Vec::from_iter(words.into_iter().chain(libraries.split_whitespace())),
    );
    assert!(succeeds(&scratch, "./inside", &[]).ends_with(PI));
    scratch.run("run -n 2 ./inside").assert_failed(126, "has MPICH linked into it statically");
    is_refused_behind_a_wrapper(&scratch, "", "./inside", 126, "inside starts its own MPICH");
    scratch.write("close.py", "import subprocess\nsubprocess.run('./inside')");
    is_refused_behind_a_wrapper(
        &scratch,
        "",
        "python3 close.py",
        126,
        "inside starts its own MPICH",
    );
    is_refused_behind_a_wrapper(
        &scratch,
        "",
        "env -i ./inside",
        126,
        "inside has MPICH linked into it",
    );
    // Neither its own launcher in a job of one rank, nor a rank's helper, does any harm.
    assert!(scratch.run("run -n 1 mpiexec.mpich -n 2 ./inside").output().ends_with(PI));
    scratch.write(
        "helper.py",
        "from mpi4py import MPI\nimport subprocess\nsubprocess.run('./inside', check=True)",
    );
    assert_eq!(scratch.run("run -n 2 /usr/bin/python3 helper.py").output().matches(PI).count(), 2);

    let words = [
        "-static",
        "-s",
        MPICH,
        "-o",
        "whole",
        &pi,
        "-lmpich",
        "-Wl,--unresolved-symbols=ignore-all",
    ];
    succeeds(&scratch, "cc", &words);
    for options in ["", "--no-journal"] {
        is_refused_behind_a_wrapper(
            &scratch,
            options,
            "./whole",
            126,
            "whole has MPICH linked into it statically",
        );
    }
}

#[test]
fn a_real_library_that_is_opened_by_its_path_is_refused() {
    let scratch = Scratch::new();
    scratch.write("open.py", "import ctypes, sys\nctypes.CDLL(sys.argv[1]).MPI_Init(None, None)\n");
    for (library, words) in [
        ("/usr/lib/x86_64-linux-gnu/libmpich.so.12".into(), "open it by its name alone"),
        ("/usr/lib/x86_64-linux-gnu/libmpi.so.40".into(), "by its name alone"),
        (installed("openmpi5/lib/libmpi.so.40"), "by its name alone"),
    ] {
        let program = format!("/usr/bin/python3 open.py {library}");
        is_refused_behind_a_wrapper(&scratch, "", &program, 126, words);
    }
}

#[test]
fn two_mpis_in_one_process_are_refused() {
    let (scratch, pi) = (Scratch::new(), source("examples/pi.c"));
    scratch.write(
        "part.c",
        "#include <mpi.h>\nint part(void) { return MPI_Barrier(MPI_COMM_WORLD); }",
    );
    Peer::Mpich.compile(&scratch, "mpicc", &["-shared", "-fPIC", "-o", "part.so", "part.c"]);
    Peer::OpenMpi.compile(&scratch, "mpicc", &[&pi, "-Wl,--no-as-needed", "./part.so"]);
    let words = "two MPIs, since ./part.so is built for MPICH and ";
    is_refused_behind_a_wrapper(&scratch, "", "./a.out", 126, words);
    scratch.write(
        "late.py",
        "from mpi4py import MPI\nimport ctypes\nctypes.CDLL('./part.so').part()\n",
    );
    is_refused_behind_a_wrapper(&scratch, "", "/usr/bin/python3 late.py", 126, words);
}

#[test]
fn an_unknown_mpi_is_refused() {
    let scratch = Scratch::new();
    scratch.write("other.c", "int MPI_Init() { return 0; } int PMPI_Comm_rank() { return 0; }");
    scratch.write("main.c", "int MPI_Init(); int main(void) { return MPI_Init(0, 0); }");
    succeeds(&scratch, "cc", &["-shared", "-fPIC", "-o", "libmpi.so.20", "other.c"]);
    succeeds(&scratch, "cc", &["main.c", "./libmpi.so.20"]);
    let words = "built for the MPI in ./libmpi.so.20, which cmde cannot stand in for: rebuild it";
    is_refused_behind_a_wrapper(&scratch, "", "./a.out", 126, words);
}

#[test]
fn a_wrapper_that_drops_the_preload_is_refused() {
    let words = "no longer preloaded: have the wrapper or container add to LD_PRELOAD";
    for peer in [Peer::Mpich, Peer::OpenMpi] {
        let scratch = peer.build("examples/pi.c");
        for options in ["", "--no-journal"] {
            is_refused_behind_a_wrapper(&scratch, options, "env -i ./program", 126, words);
        }
        is_refused_behind_a_wrapper(
            &scratch,
            "",
            "./program >/dev/null; env -i ./program",
            126,
            words,
        );
        // The path still leads to cmde's.
        assert!(scratch.run("run -n 2 env LD_PRELOAD=libm.so.6 ./program").output().ends_with(PI));
    }
    let scratch = Scratch::new();
    Peer::OpenMpi5.compile(
        &scratch,
        "mpicc",
        &["-Wl,--disable-new-dtags", &source("examples/pi.c")],
    );
    is_refused_behind_a_wrapper(&scratch, "", "LD_PRELOAD=libm.so.6 ./a.out", 126, words);
    assert!(scratch.run("run -n 2 env -i /usr/bin/ldd a.out").output().contains("libmpi.so.40"));
    scratch.write("read.py", "open('/usr/lib/x86_64-linux-gnu/libmpi.so.40')");
    scratch.run("run -n 2 env -i /usr/bin/python3 read.py").output();
}

#[test]
fn a_static_mpi_of_no_known_make_is_refused() {
    let scratch = Scratch::new();
    scratch.write("own.c", "int MPI_Init(void) { return 0; } int PMPI_Init(void) { return 0; } int main(void) { return MPI_Init(); }");
    succeeds(&scratch, "cc", &["-static", "-o", "own", "own.c"]);
    scratch.run("run -n 2 ./own").assert_failed(126, "own");
    is_refused_behind_a_wrapper(&scratch, "", "./own", 126, "own");
    scratch.run("run -n 1 ./own").output();
}
