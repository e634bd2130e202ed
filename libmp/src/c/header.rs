//! `mpi.h`, made from the same tables as the library.

use super::table;
use crate::abi::{CONSTANTS, DATATYPES, ERROR_CLASSES};

const OPENING: &str = r#"/* MPI for cmde. It declares the functions that work, with the binary interface of MPICH. */
#ifndef MPI_INCLUDED
#define MPI_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_Info, MPI_Message, MPI_Op, MPI_Request;
typedef long MPI_Aint, MPI_Count, MPI_Offset;

typedef struct MPI_Status {
    int private_count[2];
    int MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_Status;

typedef int MPI_Comm_copy_attr_function(MPI_Comm, int, void *, void *, void *, int *);
typedef int MPI_Comm_delete_attr_function(MPI_Comm, int, void *, void *);
MPI_Comm_copy_attr_function MPIR_Dup_fn;

#define MPI_COMM_DUP_FN MPIR_Dup_fn
#define MPI_COMM_NULL_COPY_FN ((MPI_Comm_copy_attr_function *)0)
#define MPI_COMM_NULL_DELETE_FN ((MPI_Comm_delete_attr_function *)0)
#define MPI_IN_PLACE ((void *)-1)
#define MPI_STATUS_IGNORE ((MPI_Status *)1)
#define MPI_STATUSES_IGNORE ((MPI_Status *)1)
"#;

const CLOSING: &str = "
#ifdef __cplusplus
}
#endif

#endif
";

pub fn header() -> String {
    let classes = ERROR_CLASSES.iter().map(|&(name, value, _)| (name, "int", value));
    let datatypes = DATATYPES.iter().map(|&(name, value, _)| (name, "MPI_Datatype", value));
    let constants =
        CONSTANTS.iter().copied().chain(classes).chain(datatypes).map(|(name, c_type, value)| {
            match c_type {
                // With no cast, so that `#if` can use it.
                "int" if value < 0 => format!("#define {name} ({value})\n"),
                "int" => format!("#define {name} {value}\n"),
                _ => format!("#define {name} (({c_type}){value:#010x})\n"),
            }
        });
    let clocks = ["MPI_Wtime", "MPI_Wtick"].map(|name| ("double", name, Vec::new()));
    let functions =
        table::prototypes().into_iter().map(|(name, parameters)| ("int", name, parameters));
    let prototypes = functions.chain(clocks).map(|(result, name, parameters)| {
        let parameters = if parameters.is_empty() {
            "void".into()
        } else {
            parameters.join(", ").replace("* ", "*")
        };
        format!("{result} {name}({parameters});\n{result} P{name}({parameters});\n")
    });
    format!(
        "{OPENING}{}\n{}{CLOSING}",
        constants.collect::<String>(),
        prototypes.collect::<String>()
    )
}
