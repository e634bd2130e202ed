//! Notices another MPI that starts in a rank: one that is linked in statically, or was opened by its path.
//! Each rank would be a job by itself. No call of such an MPI comes here, but it reads its settings.

use std::ffi::{CStr, CString, c_char};

use cmde_mailbox::{Phase, RankMailbox, RankSide};
use cmde_protocol::OTHER_MPI;

use crate::abi::choice;

/// Variables that only the MPI itself reads, and only in `MPI_Init`.
const TELLTALES: [(&CStr, &str); 2] =
    [(c"MPIR_PARAM_ERROR_CHECKING", "MPICH"), (c"OMPI_PARENT_PORT", "Open MPI")];

unsafe extern "C" {
    /// The same as `getenv` wherever a preload is heeded. Allocators ask before `dlsym` can be used.
    fn secure_getenv(name: *const c_char) -> *mut c_char;
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the caller's name ends in zero.
    unsafe {
        let is_asked = |(telltale, _): &(&CStr, _)| libc::strcmp(name, telltale.as_ptr()) == 0;
        TELLTALES.into_iter().find(is_asked).inspect(|(_, other)| report(other));
        secure_getenv(name)
    }
}

/// Returns only if the MPI can do no harm: the job has one rank, or this is a helper of a rank that runs ours.
#[cold]
fn report(other: &str) {
    // The executor's watcher decides by the same rule. It hears even if a wrapper has closed the mailbox.
    let words = CString::new(objection(other)).unwrap_or_default();
    // SAFETY: the kernel refuses these flags, and so writes nothing.
    unsafe { libc::syscall(libc::SYS_getrandom, words.as_ptr(), 0usize, OTHER_MPI) };
    let is_harmful =
        |mailbox: RankMailbox| mailbox.ranks() > 1 && mailbox.phase() != Phase::Initialized;
    if RankMailbox::open().is_ok_and(is_harmful) {
        choice::refuse(objection(other));
    }
}

pub fn objection(other: &str) -> String {
    format!(
        "{} starts its own {other}, which is linked in statically or opened by its path, so cmde cannot stand in for it: link it dynamically, or open it by its name alone",
        std::env::current_exe().unwrap_or_default().display()
    )
}
