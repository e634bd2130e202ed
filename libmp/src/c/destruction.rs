//! The libc functions that remove, rename or empty a file, which libmp stands in for so that
//! [`crate::file::guard`] can spare those that MPI-IO has written.

use std::ffi::{CStr, c_char, c_int, c_void};

use libc::{AT_FDCWD, FILE, O_CREAT, O_EXCL, O_TRUNC, mode_t};

use super::interpose::next;
use super::runtime;
use crate::file::guard::{self, Guarded};

/// A name, and the directory that it is in.
type Place = (c_int, *const c_char);

/// `None` if the call must be left out.
///
/// # Safety
/// Each name is null or ends in zero.
unsafe fn guarded<T>(function: &str, places: &[Place], call: impl Fn() -> T) -> Option<T> {
    // The caller reads it after a failure, and what follows the call may change it.
    let with_errno = || (call(), std::io::Error::last_os_error().raw_os_error().unwrap_or(0));
    let guard = |mpi| {
        let named = places.iter().filter(|(_, name)| !name.is_null());
        // SAFETY: the caller vouches for it.
        let named =
            named.map(|&(directory, name)| (directory, unsafe { CStr::from_ptr(name) }.to_bytes()));
        let paths =
            named.filter(|(directory, name)| *directory == AT_FDCWD || name.starts_with(b"/"));
        guard::destroy_once(
            mpi,
            function,
            &paths.map(|(_, name)| name).collect::<Vec<_>>(),
            with_errno,
        )
    };
    let (result, errno) =
        match runtime::is_logged_thread().then(|| runtime::as_rank(guard)).flatten() {
            None | Some(Guarded::No) => return Some(call()),
            Some(Guarded::DoneBefore) => return None,
            Some(Guarded::Done(outcome)) => outcome,
        };
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    Some(result)
}

macro_rules! stand_ins {
    ($($name:ident($($parameter:ident: $type:ty),*) -> $result:ty, |$real:ident| $body:expr;)*) => {$(
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: that is its type, and the arguments are the caller's.
            unsafe {
                let $real = |$($parameter),*| next!($name($($parameter),*): fn($($type),*) -> $result);
                $body
            }
        }
    )*};
}

/// One that is left out opens the file as it is, and the replay writes the same into it again.
unsafe fn open_with(place: Place, flags: c_int, open: impl Fn(c_int) -> c_int) -> c_int {
    if flags & (O_TRUNC | O_EXCL) == 0 {
        return open(flags);
    }
    // SAFETY: the name is the caller's.
    unsafe { guarded("open", &[place], || open(flags)) }
        .unwrap_or_else(|| open(flags & !(O_TRUNC | O_EXCL)))
}

unsafe fn open_stream(
    name: *const c_char,
    mode: *const c_char,
    open: impl Fn() -> *mut FILE,
) -> *mut FILE {
    // SAFETY: the strings are the caller's.
    unsafe {
        let letters = CStr::from_ptr(mode).to_bytes();
        if !letters.starts_with(b"w") {
            return open();
        }
        guarded("open", &[(AT_FDCWD, name)], open).unwrap_or_else(|| {
            let access = if letters.contains(&b'+') { libc::O_RDWR } else { libc::O_WRONLY };
            let descriptor = libc::open(name, access | O_CREAT, 0o666);
            if descriptor < 0 { std::ptr::null_mut() } else { libc::fdopen(descriptor, mode) }
        })
    }
}

type Name = *const c_char;

stand_ins! {
    unlink(name: Name) -> c_int, |real| guarded("unlink", &[(AT_FDCWD, name)], || real(name)).unwrap_or(0);
    remove(name: Name) -> c_int, |real| guarded("remove", &[(AT_FDCWD, name)], || real(name)).unwrap_or(0);
    unlinkat(at: c_int, name: Name, flags: c_int) -> c_int, |real| guarded("unlink", &[(at, name)], || real(at, name, flags)).unwrap_or(0);
    truncate(name: Name, size: i64) -> c_int, |real| guarded("truncate", &[(AT_FDCWD, name)], || real(name, size)).unwrap_or(0);
    truncate64(name: Name, size: i64) -> c_int, |real| guarded("truncate", &[(AT_FDCWD, name)], || real(name, size)).unwrap_or(0);
    rename(old: Name, new: Name) -> c_int,
        |real| guarded("rename", &[(AT_FDCWD, old), (AT_FDCWD, new)], || real(old, new)).unwrap_or(0);
    renameat(from: c_int, old: Name, to: c_int, new: Name) -> c_int,
        |real| guarded("rename", &[(from, old), (to, new)], || real(from, old, to, new)).unwrap_or(0);
    open(name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_with((AT_FDCWD, name), flags, |flags| real(name, flags, mode));
    open64(name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_with((AT_FDCWD, name), flags, |flags| real(name, flags, mode));
    openat(at: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_with((at, name), flags, |flags| real(at, name, flags, mode));
    openat64(at: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_with((at, name), flags, |flags| real(at, name, flags, mode));
    fopen(name: Name, mode: Name) -> *mut FILE, |real| open_stream(name, mode, || real(name, mode));
    fopen64(name: Name, mode: Name) -> *mut FILE, |real| open_stream(name, mode, || real(name, mode));
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
unsafe extern "C" fn creat(name: Name, mode: mode_t) -> c_int {
    // SAFETY: the arguments are the caller's, and this is what `creat` means.
    unsafe { open(name, libc::O_WRONLY | O_CREAT | O_TRUNC, mode) }
}
