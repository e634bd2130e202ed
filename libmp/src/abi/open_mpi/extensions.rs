//! What Open MPI exports beyond the standard's functions, and what its C++ library needs.

use std::any::Any;

use super::table::prelude::*;
use super::table::unsupported::reject;
use crate::abi::choice;
use crate::abi::glibc::other_mpis;
use crate::mpi::operation::Operation;

/// Open MPI 4.1 has the persistent collectives as extensions.
macro_rules! persistent_collectives {
    ($($name:ident)*) => { pastey::paste! {
        $(entry_points_in_c!([<MPIX_ $name _init>]); entry_points_in_fortran!([<MPIX_ $name _init>]);)*
        const PERSISTENT: &[(&str, &str)] =
            &[$((stringify!([<MPIX_ $name _init>]), stringify!([<MPI_ $name _init>]))),*];
    }};
}

persistent_collectives! {
    Allgather Allgatherv Allreduce Alltoall Alltoallv Alltoallw Barrier Bcast Exscan Gather Gatherv
    Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw
    Reduce Reduce_scatter Reduce_scatter_block Scan Scatter Scatterv
}

pub fn standard_name(name: &str) -> &str {
    let found = PERSISTENT.iter().find(|(extension, _)| extension.eq_ignore_ascii_case(name));
    found.map_or(name, |(_, standard)| standard)
}

/// Defines the predefined functions of attribute keys.
macro_rules! key_functions {
    ($($copy:ident $no_copy:ident $no_delete:ident,)*) => {$(
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_snake_case)]
        extern "C" fn $copy(_: usize, _: i32, _: usize, value: usize, copied: &mut usize, flag: &mut i32) -> i32 {
            (*copied, *flag) = (value, 1);
            MPI_SUCCESS
        }

        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_snake_case)]
        extern "C" fn $no_copy(_: usize, _: i32, _: usize, _: usize, _: usize, flag: &mut i32) -> i32 {
            *flag = 0;
            MPI_SUCCESS
        }

        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_snake_case)]
        extern "C" fn $no_delete() -> i32 {
            MPI_SUCCESS
        }
    )*};
}

key_functions! {
    OMPI_C_MPI_DUP_FN OMPI_C_MPI_NULL_COPY_FN OMPI_C_MPI_NULL_DELETE_FN,
    OMPI_C_MPI_COMM_DUP_FN OMPI_C_MPI_COMM_NULL_COPY_FN OMPI_C_MPI_COMM_NULL_DELETE_FN,
    OMPI_C_MPI_TYPE_DUP_FN OMPI_C_MPI_TYPE_NULL_COPY_FN OMPI_C_MPI_TYPE_NULL_DELETE_FN,
    OMPI_C_MPI_WIN_DUP_FN OMPI_C_MPI_WIN_NULL_COPY_FN OMPI_C_MPI_WIN_NULL_DELETE_FN,
}

/// Only the C++ library's keys and error handlers lead here.
fn refuse_insides(function: &str) -> i32 {
    choice::refuse(format_args!(
        "this program reaches into Open MPI, by {function}, so cmde cannot stand in for it: make attribute keys and error handlers with the C functions"
    ))
}

entry_points_in_c!(
    MPI_Session_set_info,
    MPIX_Comm_ack_failed,
    MPIX_Comm_iagree,
    MPIX_Comm_is_revoked
);
entry_points!(
    "OMPI_Affinity_str",
    "ompi_attr_create_keyval",
    "ompi_errhandler_create",
    "ompi_errhandler_invoke",
    "ompi_op_set_cxx_callback"
);

/// The real library calls this first, if a program has opened it by its path. It could not run on our objects.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
extern "C" fn ompi_mpi_init() -> ! {
    choice::refuse(other_mpis::objection("Open MPI"))
}

pub fn list(all: &mut impl Listing) {
    functions! { all, mpi, Initialized:
        ompi_op_set_cxx_callback(op: Valid<Operation>, method: AnyFunction) = if let Operation::User { function, .. } = &**op {
            let own = (&**function as &dyn Any).downcast_ref::<UserOperation>();
            own.expect("the C++ library has made it in C").method.set(method);
        };
    }
    undeclared! { all, reject =>
        MPI_Session_set_info MPIX_Comm_ack_failed MPIX_Comm_agree MPIX_Comm_failure_ack MPIX_Comm_failure_get_acked
        MPIX_Comm_get_failed MPIX_Comm_iagree MPIX_Comm_is_revoked MPIX_Comm_revoke MPIX_Comm_shrink OMPI_Affinity_str
    }
    undeclared! { all, refuse_insides => ompi_attr_create_keyval ompi_errhandler_create ompi_errhandler_invoke }
}
