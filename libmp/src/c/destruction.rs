//! Passes calls that remove, rename or empty a file through [`crate::file::guard`], which spares
//! those that MPI-IO has written.

use std::ffi::{CStr, CString, c_int};
use std::path::PathBuf;

use libc::{AT_FDCWD, FILE, O_EXCL, O_NOFOLLOW, O_TRUNC};

use super::interpose::errno;
use super::runtime;
use super::system::Decoy;
use super::undo::{self, Name, Place};
use crate::file::guard::{self, Guarded};

/// # Safety
/// As for [`undo::name_of`].
unsafe fn path_of((descriptor, name): Place) -> Option<PathBuf> {
    let opened = || std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok();
    // SAFETY: the caller vouches for it.
    match unsafe { undo::name_of(name) } {
        None => opened(),
        Some(name) if descriptor == AT_FDCWD => std::path::absolute(name).ok(),
        Some(name) => std::path::absolute(opened()?.join(name)).ok(),
    }
}

/// Makes `call`, which returns `failure` if it fails. `None` if it has succeeded in an earlier life.
pub unsafe fn guarded<T: PartialEq + Copy>(
    function: &str,
    places: &[Place],
    failure: T,
    call: impl Fn() -> T,
) -> Option<T> {
    let with_errno = || match call() {
        result if result == failure => {
            (result, std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
        }
        result => (result, 0),
    };
    let guard = |mpi| {
        // SAFETY: the names are the caller's.
        let paths: Vec<PathBuf> =
            places.iter().filter_map(|&place| unsafe { path_of(place) }).collect();
        let outcome = guard::destroy_once(mpi, function, &paths, with_errno);
        if !matches!(outcome, Guarded::No) {
            paths.iter().for_each(|path| undo::exempt(path));
        }
        outcome
    };
    let (result, errno) = match (runtime::is_logged_thread() && !undo::is_recording())
        .then(|| runtime::as_rank(guard))
        .flatten()
    {
        None | Some(Guarded::No) => return Some(call()),
        Some(Guarded::DoneBefore(0)) => return None,
        Some(Guarded::DoneBefore(errno)) => (failure, errno),
        Some(Guarded::Done(result, errno)) => (result, errno),
    };
    errno::set(errno);
    Some(result)
}

/// Opens a [`Decoy`] for the file at `place`. `open` takes its name, and gives a descriptor too.
unsafe fn open_decoy<T>(place: Place, open: impl FnOnce(Name) -> (T, c_int)) -> T {
    // SAFETY: the name ends in zero. If this fails, so does opening what it names.
    let scratch = unsafe { libc::memfd_create(c"replayed".as_ptr(), libc::MFD_CLOEXEC) };
    let name = CString::new(format!("/proc/self/fd/{scratch}")).expect("it has no zero");
    let (opened, descriptor) = open(name.as_ptr());
    // SAFETY: the descriptor is ours, and the name is the caller's.
    let path = unsafe {
        libc::close(scratch);
        path_of(place)
    };
    if let Some(decoy) = path.and_then(|path| Decoy::new(descriptor, path)) {
        runtime::as_rank(|mpi| mpi.guard.hold(decoy, &mpi.session().engine.journal));
    }
    opened
}

pub unsafe fn open_file(place: Place, flags: c_int, open: impl Fn(Name, c_int) -> c_int) -> c_int {
    if flags & (O_TRUNC | O_EXCL) == 0 {
        return open(place.1, flags);
    }
    let decoy = |name| [open(name, flags & !(O_EXCL | O_NOFOLLOW)); 2].into();
    // SAFETY: the name is the caller's.
    unsafe {
        guarded("open", &[place], -1, || open(place.1, flags))
            .unwrap_or_else(|| open_decoy(place, decoy))
    }
}

pub unsafe fn open_stream(
    name: Name,
    mode: Name,
    open: impl Fn(Name, Name) -> *mut FILE,
) -> *mut FILE {
    // SAFETY: the strings are the caller's, and `fileno` is given only a stream that is open.
    unsafe {
        let letters = CStr::from_ptr(mode).to_bytes();
        if !letters.starts_with(b"w") {
            return open(name, mode);
        }
        let decoy = |name| {
            let stream = open(name, if letters.contains(&b'+') { c"w+" } else { c"w" }.as_ptr());
            (stream, if stream.is_null() { -1 } else { libc::fileno(stream) })
        };
        let place = (AT_FDCWD, name);
        guarded("open", &[place], std::ptr::null_mut(), || open(name, mode))
            .unwrap_or_else(|| open_decoy(place, decoy))
    }
}
