//! Which MPI the process is built for, by the libraries that its program and its libraries ask for.

use std::fmt::Display;
use std::sync::OnceLock;

use cmde_protocol::job::exit_status::NOT_EXECUTABLE;

use crate::mpi::runtime;
use crate::sys::loaded::{self, Object};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Face {
    Mpich,
    OpenMpi,
}

static SETTLED: OnceLock<Face> = OnceLock::new();

impl Face {
    /// All libraries of an MPI have one version, whatever a packager has added to their names.
    fn of_library(name: &str) -> Option<Self> {
        let file = name.rsplit('/').next()?;
        let (_, version) = file.strip_prefix("libmpi")?.split_once(".so.")?;
        match version.split('.').next()? {
            "12" => Some(Self::Mpich),
            "40" => Some(Self::OpenMpi),
            _ => None,
        }
    }
}

pub fn is_an_mpis(library: &str) -> bool {
    Face::of_library(library).is_some()
}

fn is_part_of_an_mpi(object: &Object) -> bool {
    object.soname().is_some_and(is_an_mpis)
}

/// The first file that asks for a library of this MPI. An MPI's own do not count: ours are always there.
fn built_for(face: Face) -> Option<String> {
    loaded::find(|object| {
        let asks = object.needed().any(|library| Face::of_library(library) == Some(face));
        (asks && !is_part_of_an_mpi(object)).then(|| object.name())
    })
}

/// `None` while nothing that is loaded says.
pub fn face() -> Option<Face> {
    let needed =
        || [Face::OpenMpi, Face::Mpich].into_iter().find(|&face| built_for(face).is_some());
    SETTLED.get().copied().or_else(needed)
}

/// Returns the face of the process, which is this one unless it has had another.
pub fn settle(face: Face) -> Face {
    *SETTLED.get_or_init(|| face)
}

/// `libmpi.so.40` calls this for a program that has opened it by name, which no file's needs show.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
extern "C" fn cmde_choose_open_mpi() {
    settle(Face::OpenMpi);
}

/// Ends the job unless the one face serves all that is loaded.
pub fn refuse_mixtures() {
    let is_unknown = |object: &Object| {
        !is_part_of_an_mpi(object) && object.address_of("PMPI_Comm_rank").is_some()
    };
    if let Some(library) = loaded::find_later(|object| is_unknown(object).then(|| object.name())) {
        refuse(format_args!(
            "this program is built for the MPI in {library}, which cmde cannot stand in for: rebuild it with `cmde cc`, MPICH, or Open MPI 4 or 5"
        ));
    }
    let user = |face| {
        let has_called = SETTLED.get() == Some(&face);
        built_for(face).or_else(|| has_called.then(|| "the first caller".into()))
    };
    if let [Some(mpich), Some(open_mpi)] = [Face::Mpich, Face::OpenMpi].map(user) {
        let is_python = [&mpich, &open_mpi].iter().any(|file| file.contains("mpi4py/"));
        let for_python =
            if is_python { ", or give mpi4py's wheel MPI4PY_MPIABI=mpich or openmpi" } else { "" };
        refuse(format_args!(
            "this process has two MPIs, since {mpich} is built for MPICH and {open_mpi} for Open MPI: install builds of both for the same one{for_python}"
        ));
    }
}

/// Ends the job, for a program that cannot be served.
pub fn refuse(cause: impl Display) -> ! {
    runtime::abort_saying(cause, NOT_EXECUTABLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_librarys_name_tells_its_mpi() {
        for (name, face) in [
            ("libmpi.so.12", Some(Face::Mpich)),
            ("libmpichfort.so.12", Some(Face::Mpich)),
            ("libmpi-5f3c01aa.so.12.3.0", Some(Face::Mpich)),
            ("/opt/lib/libmpi.so.40", Some(Face::OpenMpi)),
            ("libmpi_usempif08.so.40", Some(Face::OpenMpi)),
            ("libmpi.so.120", None),
            ("libmpi.so.20", None),
            ("libmpi_abi.so.0", None),
            ("libmpi.so", None),
            ("libpng.so.12", None),
        ] {
            assert_eq!(Face::of_library(name), face, "{name}");
        }
    }
}
