//! Notices another MPI that starts in a rank: one that is linked in statically, or was opened by its path.
//! Each rank would be a job by itself. No call of such an MPI comes here, but it reads its settings.

use std::ffi::{CStr, c_char};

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
    // SAFETY: the caller's name ends in zero, and so does each value.
    unsafe {
        let is_asked = |(telltale, _): &(&CStr, _)| libc::strcmp(name, telltale.as_ptr()) == 0;
        if let Some((_, other)) = TELLTALES.into_iter().find(is_asked)
            && let Some(ranks) = secure_getenv(c"PMI_SIZE".as_ptr()).as_ref()
            && CStr::from_ptr(ranks) != c"1"
        {
            refuse(other);
        }
        secure_getenv(name)
    }
}

pub fn refuse(other: &str) -> ! {
    choice::refuse(format_args!(
        "{} starts its own {other}, which is linked in statically or opened by its path, so cmde cannot stand in for it: link it dynamically, or open it by its name alone",
        std::env::current_exe().unwrap_or_default().display()
    ))
}
