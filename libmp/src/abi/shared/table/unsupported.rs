//! Functions that are exported only so that programs build and load. Each fails with an error that
//! names it.

use super::prelude::*;

pub fn unsupported() -> Error {
    error!(Unsupported, "cmde does not have this function; its manual lists what is missing")
}

fn refuse() -> Result {
    Err(unsupported())
}

/// Fails a call whose arguments are not declared.
pub fn reject(function: &str) -> i32 {
    errors::call(function, When::Always, &|_| refuse(), &|_| None)
}

pub fn list(all: &mut impl Listing) {
    // Connections between jobs. Strings that the call would read are not looked at.
    functions! { all, mpi, Always:
        MPI_Open_port(info: Hints, port: Text) = refuse()?;
        MPI_Close_port(port: Unread) = refuse()?;
        MPI_Comm_accept(port: Unread, info: Hints, root: i32, comm: Comm, made: New<Communicator>) = refuse()?;
        MPI_Comm_connect(port: Unread, info: Hints, root: i32, comm: Comm, made: New<Communicator>) = refuse()?;
        MPI_Comm_join(socket: i32, made: New<Communicator>) = refuse()?;
        MPI_Publish_name(service: Unread, info: Hints, port: Unread) = refuse()?;
        MPI_Unpublish_name(service: Unread, info: Hints, port: Unread) = refuse()?;
        MPI_Lookup_name(service: Unread, info: Hints, port: Text) = refuse()?;

    }

    undeclared! { all, reject =>
        MPI_Abi_get_fortran_booleans MPI_Abi_set_fortran_booleans MPI_Abi_set_fortran_info MPI_Parrived
        MPI_Pready MPI_Pready_list MPI_Pready_range MPI_Precv_init MPI_Psend_init
    }
}
