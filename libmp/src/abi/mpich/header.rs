//! `mpi.h`, made from the same tables as the library.

use super::constants::{CONSTANTS, DATATYPES, ERROR_CLASSES};
use crate::abi::listing::Prototype;

const OPENING: &str = r#"/* MPI for cmde. It has the binary interface of MPICH. */
#ifndef MPI_INCLUDED
#define MPI_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_Group, MPI_Info, MPI_Message, MPI_Op;
typedef int MPI_Request, MPI_Session, MPI_Win, MPI_Fint;
typedef long MPI_Aint, MPI_Count, MPI_Offset;
/* The tag is MPICH's, since C++ puts it in the names of functions that take a file. */
typedef struct ADIOI_FileD *MPI_File;
typedef struct MPIR_T_enum_s *MPI_T_enum;
typedef struct MPIR_T_cvar_handle_s *MPI_T_cvar_handle;
typedef struct MPIR_T_pvar_handle_s *MPI_T_pvar_handle;
typedef struct MPIR_T_pvar_session_s *MPI_T_pvar_session;

typedef struct MPI_Status {
    int private_count[2];
    int MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_Status;

typedef struct {
    MPI_Fint private_count[2];
    MPI_Fint MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_F08_status;

typedef void MPI_User_function(void *, void *, int *, MPI_Datatype *);
typedef void MPI_User_function_c(void *, void *, MPI_Count *, MPI_Datatype *);
typedef int MPI_Comm_copy_attr_function(MPI_Comm, int, void *, void *, void *, int *);
typedef int MPI_Comm_delete_attr_function(MPI_Comm, int, void *, void *);
typedef MPI_Comm_copy_attr_function MPI_Type_copy_attr_function, MPI_Win_copy_attr_function, MPI_Copy_function;
typedef MPI_Comm_delete_attr_function MPI_Type_delete_attr_function, MPI_Win_delete_attr_function, MPI_Delete_function;
typedef void MPI_Comm_errhandler_function(MPI_Comm *, int *, ...);
typedef void MPI_File_errhandler_function(MPI_File *, int *, ...);
typedef MPI_Comm_errhandler_function MPI_Win_errhandler_function, MPI_Session_errhandler_function;
typedef MPI_Comm_errhandler_function MPI_Comm_errhandler_fn, MPI_Win_errhandler_fn, MPI_Handler_function;
typedef MPI_File_errhandler_function MPI_File_errhandler_fn;
typedef int MPI_Grequest_query_function(void *, MPI_Status *);
typedef int MPI_Grequest_free_function(void *);
typedef int MPI_Grequest_cancel_function(void *, int);
typedef int MPI_Datarep_conversion_function(void *, MPI_Datatype, int, void *, MPI_Offset, void *);
typedef int MPI_Datarep_conversion_function_c(void *, MPI_Datatype, MPI_Count, void *, MPI_Offset, void *);
typedef int MPI_Datarep_extent_function(MPI_Datatype, MPI_Aint *, void *);

MPI_Comm_copy_attr_function MPIR_Dup_fn;
extern int *const MPI_UNWEIGHTED, *const MPI_WEIGHTS_EMPTY;
extern MPI_Fint *MPI_F_STATUS_IGNORE, *MPI_F_STATUSES_IGNORE;
extern MPI_F08_status *MPI_F08_STATUS_IGNORE, *MPI_F08_STATUSES_IGNORE;

#define MPI_DUP_FN MPIR_Dup_fn
#define MPI_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_COMM_DUP_FN MPIR_Dup_fn
#define MPI_COMM_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_COMM_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_TYPE_DUP_FN MPIR_Dup_fn
#define MPI_TYPE_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_TYPE_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_WIN_DUP_FN MPIR_Dup_fn
#define MPI_WIN_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_WIN_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_CONVERSION_FN_NULL ((MPI_Datarep_conversion_function *)0)
#define MPI_BOTTOM ((void *)0)
#define MPI_IN_PLACE ((void *)-1)
#define MPI_BUFFER_AUTOMATIC ((void *)-2)
#define MPI_STATUS_IGNORE ((MPI_Status *)1)
#define MPI_STATUSES_IGNORE ((MPI_Status *)1)
#define MPI_ERRCODES_IGNORE ((int *)0)
#define MPI_ARGV_NULL ((char **)0)
#define MPI_ARGVS_NULL ((char ***)0)
#define MPI_T_ENUM_NULL ((MPI_T_enum)0)
#define MPI_T_CVAR_HANDLE_NULL ((MPI_T_cvar_handle)0)
#define MPI_T_PVAR_HANDLE_NULL ((MPI_T_pvar_handle)0)
#define MPI_T_PVAR_SESSION_NULL ((MPI_T_pvar_session)0)
extern const MPI_T_pvar_handle MPI_T_PVAR_ALL_HANDLES;
"#;

/// The functions of the tool interface that never look at their arguments, and so are listed without any.
const TOOLS: [&str; 20] = [
    "enum_get_info(MPI_T_enum, int *, char *, int *)",
    "enum_get_item(MPI_T_enum, int, int *, char *, int *)",
    "cvar_get_info(int, char *, int *, int *, MPI_Datatype *, MPI_T_enum *, char *, int *, int *, int *)",
    "cvar_get_index(const char *, int *)",
    "cvar_handle_alloc(int, void *, MPI_T_cvar_handle *, int *)",
    "cvar_handle_free(MPI_T_cvar_handle *)",
    "cvar_read(MPI_T_cvar_handle, void *)",
    "cvar_write(MPI_T_cvar_handle, const void *)",
    "pvar_get_info(int, char *, int *, int *, int *, MPI_Datatype *, MPI_T_enum *, char *, int *, int *, int *, int *, int *)",
    "pvar_get_index(const char *, int, int *)",
    "pvar_handle_alloc(MPI_T_pvar_session, int, void *, MPI_T_pvar_handle *, int *)",
    "pvar_handle_free(MPI_T_pvar_session, MPI_T_pvar_handle *)",
    "pvar_read(MPI_T_pvar_session, MPI_T_pvar_handle, void *)",
    "pvar_readreset(MPI_T_pvar_session, MPI_T_pvar_handle, void *)",
    "pvar_write(MPI_T_pvar_session, MPI_T_pvar_handle, const void *)",
    "category_get_info(int, char *, int *, char *, int *, int *, int *, int *)",
    "category_get_index(const char *, int *)",
    "category_get_cvars(int, int, int *)",
    "category_get_pvars(int, int, int *)",
    "category_get_categories(int, int, int *)",
];

const CLOSING: &str = "
#ifdef __cplusplus
}
#endif

#endif
";

pub fn header() -> String {
    let classes = ERROR_CLASSES.iter().map(|&(name, value, _)| (name, "int", value));
    let datatypes = DATATYPES.iter().map(|&(name, value)| (name, "MPI_Datatype", value));
    let mut text = String::from(OPENING);
    for (name, c_type, value) in CONSTANTS.iter().copied().chain(classes).chain(datatypes) {
        text += &match c_type {
            // With no cast, so that `#if` can use it.
            "int" if value < 0 => format!("#define {name} ({value})\n"),
            "int" => format!("#define {name} {value}\n"),
            _ => format!("#define {name} (({c_type}){value:#010x})\n"),
        };
    }
    text.push('\n');
    let mut prototypes = Vec::new();
    super::list(&mut prototypes);
    text.extend(prototypes.iter().map(Prototype::declarations));
    text.extend(TOOLS.map(|tool| format!("int MPI_T_{tool};\nint PMPI_T_{tool};\n")));
    text + CLOSING
}
