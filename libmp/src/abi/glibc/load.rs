//! What libmp does when a process loads it, and when that process forks.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use crate::mpi::runtime;
use crate::sys::{arena, container, control_page, launchers};

#[cfg_attr(cmde_exports, used, unsafe(link_section = ".init_array"))]
#[allow(dead_code)]
static LOAD: extern "C" fn() = load;

extern "C" fn load() {
    launchers::give_way();
    control_page::control_page();
    let _ = container::note_launch();
    // SAFETY: the handlers are functions of this library, which stays loaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) };
    crate::abi::mpi4py::choose_build();
    runtime::load();
}

thread_local! {
    /// A child of `fork` may need this lock, so no other thread may hold it at that moment.
    static FORKING: Cell<Option<ManuallyDrop<arena::Locked>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(arena::lock())));
}

extern "C" fn after_fork() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    after_fork();
    control_page::start_afresh();
    runtime::stop_logging();
}
