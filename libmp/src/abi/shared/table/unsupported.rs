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

/// The tool interface returns its errors, and calls no handler.
fn decline(function: &str) -> i32 {
    let remember = |_: Mpi| {
        codes().remember(function, &unsupported());
        Ok(())
    };
    errors::call(function, When::Always, &remember, &|_| None);
    MPI_ERR_UNSUPPORTED_OPERATION
}

pub fn list(all: &mut impl Listing) {
    // Dynamic processes. Strings that the call would read are not looked at.
    functions! { all, mpi, Always:
        MPI_Open_port(info: Hints, port: Text) = refuse()?;
        MPI_Close_port(port: Unread) = refuse()?;
        MPI_Comm_accept(port: Unread, info: Hints, root: i32, comm: Comm, made: New<Communicator>) = refuse()?;
        MPI_Comm_connect(port: Unread, info: Hints, root: i32, comm: Comm, made: New<Communicator>) = refuse()?;
        MPI_Comm_join(socket: i32, made: New<Communicator>) = refuse()?;
        MPI_Publish_name(service: Unread, info: Hints, port: Unread) = refuse()?;
        MPI_Unpublish_name(service: Unread, info: Hints, port: Unread) = refuse()?;
        MPI_Lookup_name(service: Unread, info: Hints, port: Text) = refuse()?;
        MPI_Comm_spawn(
            command: Unread, argv: Words, maxprocs: i32, info: Hints, root: i32, comm: Comm,
            made: New<Communicator>, codes: List<Int>
        ) = refuse()?;
        MPI_Comm_spawn_multiple(
            count: i32, commands: Words, argvs: WordLists, maxprocs: Const<Int>, infos: Const<Hints>, root: i32,
            comm: Comm, made: New<Communicator>, codes: List<Int>
        ) = refuse()?;
    }
    unlocked! { all:
        MPI_T_init_thread(_required: i32, _provided: Out<i32>) -> i32 as "int" = decline("MPI_T_init_thread");
        MPI_T_finalize() -> i32 as "int" = decline("MPI_T_finalize");
    }
    undeclared! { all, reject =>
        MPI_Abi_get_fortran_booleans MPI_Abi_set_fortran_booleans MPI_Abi_set_fortran_info MPI_Parrived
        MPI_Pready MPI_Pready_list MPI_Pready_range MPI_Precv_init MPI_Psend_init
    }
    undeclared! { all, decline =>
        MPI_T_category_changed MPI_T_category_get_categories MPI_T_category_get_cvars
        MPI_T_category_get_events MPI_T_category_get_index MPI_T_category_get_info
        MPI_T_category_get_num MPI_T_category_get_num_events MPI_T_category_get_pvars
        MPI_T_cvar_get_index MPI_T_cvar_get_info MPI_T_cvar_get_num MPI_T_cvar_handle_alloc
        MPI_T_cvar_handle_free MPI_T_cvar_read MPI_T_cvar_write MPI_T_enum_get_info MPI_T_enum_get_item
        MPI_T_event_callback_get_info MPI_T_event_callback_set_info MPI_T_event_copy
        MPI_T_event_get_index MPI_T_event_get_info MPI_T_event_get_num MPI_T_event_get_source
        MPI_T_event_get_timestamp MPI_T_event_handle_alloc MPI_T_event_handle_free
        MPI_T_event_handle_get_info MPI_T_event_handle_set_info MPI_T_event_read
        MPI_T_event_register_callback MPI_T_event_set_dropped_handler MPI_T_pvar_get_index
        MPI_T_pvar_get_info MPI_T_pvar_get_num MPI_T_pvar_handle_alloc MPI_T_pvar_handle_free
        MPI_T_pvar_read MPI_T_pvar_readreset MPI_T_pvar_reset MPI_T_pvar_session_create
        MPI_T_pvar_session_free MPI_T_pvar_start MPI_T_pvar_stop MPI_T_pvar_write MPI_T_source_get_info
        MPI_T_source_get_num MPI_T_source_get_timestamp
    }
}
