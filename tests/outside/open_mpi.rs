//! Open MPI's binary interface, and the ways in which a program comes to ask for it.

use std::collections::BTreeMap;

use cmde_libmp::abi::open_mpi::facts;

use crate::support::{Cluster, Running, Scratch, source};
use crate::toolchains::library_directory;
use crate::{LAPLACE, PASSED, PI, Peer, installed, python, succeeds};

const DEBIANS: &str = "/usr/lib/x86_64-linux-gnu";

/// What only Open MPI 5 has.
const NEWER: [&str; 10] = [
    "MPI_ERRORS_ABORT",
    "MPI_ERR_PROC_ABORTED",
    "MPI_ERR_SESSION",
    "MPI_ERR_VALUE_TOO_LARGE",
    "MPI_FT",
    "MPI_SESSION_NULL",
    "MPI_COMPLEX4",
    "MPIX_SHORT_FLOAT",
    "MPIX_C_SHORT_FLOAT_COMPLEX",
    "MPIX_CXX_SHORT_FLOAT_COMPLEX",
];
/// What neither header has in C, as they are configured here.
const NOT_IN_C: [&str; 6] =
    ["ERRORS_THROW_EXCEPTIONS", "MPI_INTEGER16", "MPI_REAL2", "MPI_COMPLEX4", "MPI_LB", "MPI_UB"];

/// Each symbol that a library defines, with its size if it is a variable.
fn symbols(scratch: &Scratch, library: &str) -> BTreeMap<String, Option<u64>> {
    let listing = succeeds(scratch, "nm", &["-D", "--defined-only", "-P", "-td", library]);
    let symbol = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let size = "BDRV".contains(words[1]).then(|| words.get(3)?.parse().ok()).flatten();
        (words[0].to_owned(), size)
    };
    listing.lines().map(symbol).collect()
}

fn interface_agrees_with(peer: Peer, directory: &str, lacking: &[&str]) {
    let (scratch, facts) = (Scratch::new(), facts());
    let theirs = symbols(&scratch, &format!("{directory}/libmpi.so.40"));
    let in_c = |name: &str| !lacking.contains(&name) && !NOT_IN_C.contains(&name);
    let mut claims = Vec::new();
    for (name, value) in facts.constants.iter().filter(|(name, _)| in_c(name)) {
        claims.push(format!("(long){name} == {value}"));
    }
    for (name, symbol, _) in facts.objects.iter().filter(|(name, ..)| in_c(name)) {
        claims.push(format!("(void *){name} == (void *)&{symbol}"));
    }
    claims
        .extend(facts.layouts.iter().map(|(expression, value)| format!("{expression} == {value}")));
    // A declaration that differs from an earlier one does not compile. Some of the names are macros.
    let mut program = String::from("#include <stdio.h>\n#include <mpi.h>\n#include <mpi-ext.h>\n");
    scratch.write("header.c", &program);
    peer.compile(&scratch, "mpicc", &["-E", "-o", "header", "header.c"]);
    let header = scratch.read("header");
    let is_declared = |declaration: &&String| {
        let name = declaration.split([' ', '(']).nth(1).unwrap();
        header.contains(&format!(" {name}("))
    };
    let declarations = Vec::from_iter(facts.declarations.iter().filter(is_declared).cloned());
    assert!(claims.len() > 250 && declarations.len() > 370, "{}", declarations.len());
    let checks = claims.iter().map(|claim| format!("if (!({claim})) puts(\"{claim}\");\n"));
    program +=
        &format!("{}int main(void) {{ {} }}", declarations.concat(), String::from_iter(checks));
    scratch.write("claims.c", program);
    peer.compile(&scratch, "mpicc", &["claims.c"]);
    assert_eq!(succeeds(&scratch, "./a.out", &[]), "");

    // Fortran's limits on strings leave the final zero out.
    let numbers = facts.objects.iter().map(|&(name, _, number)| (name, number.to_string()));
    let in_fortran = |(name, _): &(&str, String)| {
        let is_a_mark =
            ["_IGNORE", "IN_PLACE", "BOTTOM", "UNWEIGHTED"].iter().any(|end| name.ends_with(end));
        // The tool interface is for C alone.
        name.starts_with("MPI_")
            && !name.starts_with("MPI_T_")
            && !lacking.contains(name)
            && !is_a_mark
    };
    let checks = numbers.chain(facts.constants).filter(in_fortran).map(|(name, value)| {
        let zero = u8::from(name.starts_with("MPI_MAX_"));
        format!("if ({name} + {zero} /= {value}) print *, '{name}'\n")
    });
    let checks = String::from_iter(checks) + "if (MPI_STATUS_SIZE /= 6) print *, 'the status'\n";
    scratch.write("claims.f90", format!("implicit none\ninclude 'mpif.h'\n{checks}end\n"));
    peer.compile(&scratch, "mpif90", &["claims.f90"]);
    assert_eq!(succeeds(&scratch, "./a.out", &[]), "");

    let own = library_directory(&scratch);
    let mut ours = symbols(&scratch, &format!("{own}/libmpi.so.12"));
    ours.extend(symbols(&scratch, &format!("{own}/libmpi.so.40")));
    for (_, symbol, _) in facts.objects.iter().filter(|(name, ..)| in_c(name)) {
        assert_eq!(ours[*symbol], theirs[*symbol], "the size of {symbol}");
    }
    // Not the names in capitals or with no underscore, which no compiler for Linux uses.
    let is_public = |name: &&String| {
        let bare = name.trim_start_matches(['P', 'p', 'o']);
        let is_in_c = (bare.starts_with("MPI_") || bare.starts_with("MPIX_"))
            && bare.contains(char::is_lowercase)
            && !["_f", "_f08"].iter().any(|end| bare.ends_with(end));
        let is_in_fortran =
            bare.starts_with("mpi") && bare.ends_with('_') && !bare.contains("_f90_");
        is_in_c
            || name.starts_with("OMPI_C_")
            || (is_in_fortran && !bare.contains("_dummy") && !name.starts_with('o'))
    };
    let fortran = symbols(&scratch, &format!("{directory}/libmpi_mpifh.so.40"));
    let public = Vec::from_iter(theirs.keys().chain(fortran.keys()).filter(is_public));
    assert!(public.len() > 2500);
    let missing = Vec::from_iter(public.into_iter().filter(|name| !ours.contains_key(*name)));
    assert_eq!(missing, [""; 0]);
}

#[test]
fn every_constant_prototype_layout_and_name_is_open_mpis() {
    interface_agrees_with(Peer::OpenMpi, DEBIANS, &NEWER);
}

#[test]
fn and_that_of_open_mpi_5() {
    interface_agrees_with(Peer::OpenMpi5, &installed("openmpi5/lib"), &[]);
}

#[test]
fn a_program_behind_a_script_survives_kills() {
    let scratch = Peer::OpenMpi.build("examples/laplace.c");
    assert!(Cluster::start(&scratch, "").run_with_kills(&["./program"]).ends_with(LAPLACE));
}

#[test]
fn debians_mpi4py_survives_kills() {
    let (scratch, script) = (Scratch::new(), source("examples/pi.py"));
    let output = Cluster::start(&scratch, "").run_with_kills(&["/usr/bin/python3", &script]);
    assert!(output.ends_with(PI), "{output}");
}

/// So a C program needs none of Open MPI's files, and an RPATH to them does no harm.
#[test]
fn nothing_of_the_real_one_is_loaded() {
    let scratch = Scratch::new();
    let words = ["-Wl,--disable-new-dtags,--as-needed", &source("examples/pi.c")];
    Peer::OpenMpi5.compile(&scratch, "mpicc", &words);
    assert!(
        succeeds(&scratch, "env", &["LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu", "ldd", "a.out"])
            .contains("openmpi5/lib/libmpi")
    );
    let ended = scratch.run("run -n 2 env LD_DEBUG=libs ./a.out");
    let loaded = Vec::from_iter(ended.stderr.lines().filter(|line| line.contains("calling init")));
    assert!(loaded.len() > 4 && !loaded.concat().contains("openmpi5/lib/libmpi"), "{loaded:#?}");
    assert!(ended.output().ends_with(PI));
}

#[test]
fn a_library_that_is_opened_by_its_name_has_its_face() {
    let script = "import ctypes as c
mpi, size = c.CDLL('libmpi.so.40'), c.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_size(c.byref(c.c_char.in_dll(mpi, 'ompi_mpi_comm_world')), c.byref(size))
print(size.value)
mpi.MPI_Finalize()";
    let scratch = Scratch::new();
    let ended = Running::start(&mut scratch.cmde("run -n 2 /usr/bin/python3 -c", &[script])).end();
    assert_eq!(ended.output(), "2\n2\n");
}

#[test]
fn c_and_fortran_share_their_objects() {
    let scratch = Scratch::new();
    Peer::OpenMpi.compile(&scratch, "mpicc", &["-c", &source("tests/programs/languages.c")]);
    Peer::OpenMpi.compile(
        &scratch,
        "mpif90",
        &["languages.o", &source("tests/programs/languages.f90")],
    );
    assert_eq!(Peer::OpenMpi.run(&scratch, "2", &["./a.out"]), PASSED);
    assert_eq!(scratch.run("run -n 2 ./a.out").output(), PASSED);
}

#[test]
fn the_cxx_library_loads_and_reduces() {
    let scratch = Scratch::new();
    Peer::OpenMpi.compile(&scratch, "mpicxx", &[&source("tests/programs/bindings.cpp")]);
    assert_eq!(scratch.run("run -n 2 ./a.out plainly").output(), "2\n");
    scratch
        .run("run -n 2 ./a.out")
        .assert_failed(126, "make attribute keys and error handlers with the C");
}

/// The names of the Fortran functions are preloaded, and must not hide a library's own.
#[test]
fn a_serial_librarys_stubs_and_a_real_mpi_each_keep_their_callers() {
    let scratch = Scratch::new();
    scratch.write(
        "serial.c",
        "int mpi_comm_size = 3;
        void mpi_comm_size_(int *comm, int *size, int *error) { *size = ++mpi_comm_size; }
        int size(void) { int size; mpi_comm_size_(0, &size, 0); return size; }",
    );
    scratch.write(
        "parallel.f90",
        "integer function ranks() bind(c, name='size')\nuse mpi
        call MPI_Init(i)\ncall MPI_Comm_size(MPI_COMM_WORLD, ranks, i)\ncall MPI_Finalize(i)\nend",
    );
    scratch.write(
        "both.py",
        "import ctypes, sys\nprint([ctypes.CDLL(one).size() for one in sys.argv[1:]])",
    );
    succeeds(&scratch, "cc", &["-shared", "-fPIC", "-o", "serial.so", "serial.c"]);
    for peer in [Peer::Mpich, Peer::OpenMpi] {
        peer.compile(
            &scratch,
            "mpif90",
            &["-shared", "-fPIC", "-o", "parallel.so", "parallel.f90"],
        );
        let ended =
            scratch.run("run -n 2 /usr/bin/python3 both.py ./serial.so ./parallel.so ./serial.so");
        assert_eq!(ended.output(), "[4, 2, 5]\n".repeat(2));
    }
}

#[test]
fn mpi4pys_wheel_takes_the_build_for_the_nearest_mpi() {
    let scratch = Scratch::new();
    scratch.write(
        "vendor.py",
        "from mpi4py import MPI\nprint(MPI.Get_library_version().split(' of ')[1].strip('\\0'))",
    );
    let module = format!("LD_LIBRARY_PATH={}", installed("openmpi5/lib"));
    // This machine has both MPIs.
    for (variable, expected) in
        [("A=B", "MPICH"), (&module, "Open MPI"), ("MPI4PY_MPIABI=openmpi", "Open MPI")]
    {
        let mut command = scratch.cmde("run -n 1", &[&python(), "vendor.py"]);
        let ended = Running::start(command.envs(variable.split_once('='))).end();
        assert_eq!(ended.output().trim(), expected, "{variable}");
    }
}

#[test]
fn its_liberties_are_allowed() {
    let scratch = Peer::OpenMpi.build("tests/programs/leniency.c");
    assert_eq!(Peer::OpenMpi.run(&scratch, "3", &["./program"]), PASSED);
    assert_eq!(scratch.run("run -n 3 ./program").output(), PASSED);
}
