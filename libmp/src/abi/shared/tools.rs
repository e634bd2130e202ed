//! The tool interface, which only C has. There are no variables, categories or events, so every index, name and
//! handle is invalid. Its functions return their errors and call no handler, and any thread may call them at any time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::arguments::plain;
use super::table::prelude::*;

plain! {
    ToolSession(usize) = "MPI_T_pvar_session", |session| -> usize { session.0 }
    Variable(usize) = "MPI_T_pvar_handle", |handle| -> usize { handle.0 }
}

/// `MPI_T_PVAR_ALL_HANDLES`.
const ALL_HANDLES: usize = usize::MAX;

static USERS: AtomicUsize = AtomicUsize::new(0);
static SESSIONS_MADE: AtomicUsize = AtomicUsize::new(0);

fn answer(code: impl FnOnce() -> i32) -> i32 {
    if USERS.load(Relaxed) == 0 { MPI_T_ERR_NOT_INITIALIZED } else { code() }
}

fn tell<T: Copy>(place: Out<T>, value: T) -> i32 {
    place.set_if_valid(value).map_or(MPI_T_ERR_INVALID, |()| MPI_SUCCESS)
}

fn is_session(session: ToolSession) -> bool {
    (1..=SESSIONS_MADE.load(Relaxed)).contains(&session.0)
}

fn free(mpi_t_session: InOut<ToolSession>) -> i32 {
    match mpi_t_session.get_if_valid().is_ok_and(is_session) {
        true => tell(mpi_t_session, ToolSession(0)),
        false => MPI_T_ERR_INVALID_SESSION,
    }
}

fn for_handles(session: ToolSession, handle: Variable) -> i32 {
    match handle.0 {
        _ if !is_session(session) => MPI_T_ERR_INVALID_SESSION,
        ALL_HANDLES => MPI_SUCCESS,
        _ => MPI_T_ERR_INVALID_HANDLE,
    }
}

pub fn list(all: &mut impl Listing) {
    unlocked! { all:
        MPI_T_init_thread(required: i32, provided: Out<i32>) -> i32 as "int" = {
            let code = tell(provided, required.clamp(MPI_THREAD_SINGLE, MPI_THREAD_MULTIPLE));
            USERS.fetch_add(usize::from(code == MPI_SUCCESS), Relaxed);
            code
        };
        MPI_T_finalize() -> i32 as "int"
            = USERS.fetch_update(Relaxed, Relaxed, |users| users.checked_sub(1)).map_or(MPI_T_ERR_NOT_INITIALIZED, |_| MPI_SUCCESS);
        MPI_T_cvar_get_num(count: Out<i32>) -> i32 as "int" = answer(|| tell(count, 0));
        MPI_T_pvar_get_num(count: Out<i32>) -> i32 as "int" = answer(|| tell(count, 0));
        MPI_T_category_get_num(count: Out<i32>) -> i32 as "int" = answer(|| tell(count, 0));
        MPI_T_event_get_num(count: Out<i32>) -> i32 as "int" = answer(|| tell(count, 0));
        MPI_T_source_get_num(count: Out<i32>) -> i32 as "int" = answer(|| tell(count, 0));
        MPI_T_category_changed(stamp: Out<i32>) -> i32 as "int" = answer(|| tell(stamp, 0));
        MPI_T_pvar_session_create(session: Out<ToolSession>) -> i32 as "int"
            = answer(|| tell(session, ToolSession(SESSIONS_MADE.fetch_add(1, Relaxed) + 1)));
        MPI_T_pvar_session_free(session: InOut<ToolSession>) -> i32 as "int" = answer(|| free(session));
        MPI_T_pvar_start(session: ToolSession, handle: Variable) -> i32 as "int" = answer(|| for_handles(session, handle));
        MPI_T_pvar_stop(session: ToolSession, handle: Variable) -> i32 as "int" = answer(|| for_handles(session, handle));
        MPI_T_pvar_reset(session: ToolSession, handle: Variable) -> i32 as "int" = answer(|| for_handles(session, handle));
    }
    undeclared! { all, |_| answer(|| MPI_T_ERR_INVALID_INDEX) =>
        MPI_T_category_get_categories MPI_T_category_get_cvars MPI_T_category_get_events MPI_T_category_get_info
        MPI_T_category_get_num_events MPI_T_category_get_pvars MPI_T_cvar_get_info MPI_T_cvar_handle_alloc
        MPI_T_event_get_info MPI_T_event_handle_alloc MPI_T_pvar_get_info MPI_T_pvar_handle_alloc MPI_T_source_get_info
        MPI_T_source_get_timestamp
    }
    undeclared! { all, |_| answer(|| MPI_T_ERR_INVALID_NAME) =>
        MPI_T_category_get_index MPI_T_cvar_get_index MPI_T_event_get_index MPI_T_pvar_get_index
    }
    undeclared! { all, |_| answer(|| MPI_T_ERR_INVALID_HANDLE) =>
        MPI_T_cvar_handle_free MPI_T_cvar_read MPI_T_cvar_write MPI_T_enum_get_info MPI_T_enum_get_item
        MPI_T_event_callback_get_info MPI_T_event_callback_set_info MPI_T_event_copy MPI_T_event_get_source
        MPI_T_event_get_timestamp MPI_T_event_handle_free MPI_T_event_handle_get_info MPI_T_event_handle_set_info
        MPI_T_event_read MPI_T_event_register_callback MPI_T_event_set_dropped_handler MPI_T_pvar_handle_free
        MPI_T_pvar_read MPI_T_pvar_readreset MPI_T_pvar_write
    }
}
