//! The libc functions that remove, rename or empty a file, which libmp stands in for so that
//! [`crate::file::guard`] can spare those that MPI-IO has written.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libc::{AT_FDCWD, FILE, O_CREAT, O_EXCL, O_NOFOLLOW, O_TRUNC, O_WRONLY, mode_t};

use super::interpose::next;
use super::runtime;
use super::system::Decoy;
use crate::file::guard::{self, Guarded};

type Name = *const c_char;
/// A directory and a name in it, or an open file and null.
type Place = (c_int, Name);

/// # Safety
/// The name is null or ends in zero, as it is wherever this module says `Name`.
unsafe fn path_of((descriptor, name): Place) -> Option<PathBuf> {
    let opened = || std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok();
    // SAFETY: the caller vouches for it.
    match (!name.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes())) {
        None => opened(),
        Some(name) if descriptor == AT_FDCWD => std::path::absolute(name).ok(),
        Some(name) => std::path::absolute(opened()?.join(name)).ok(),
    }
}

/// Makes `call`, which returns `failure` if it fails. `None` if it has succeeded in an earlier life.
unsafe fn guarded<T: PartialEq + Copy>(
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
        guard::destroy_once(mpi, function, &paths, with_errno)
    };
    let (result, errno) =
        match runtime::is_logged_thread().then(|| runtime::as_rank(guard)).flatten() {
            None | Some(Guarded::No) => return Some(call()),
            Some(Guarded::DoneBefore(0)) => return None,
            Some(Guarded::DoneBefore(errno)) => (failure, errno),
            Some(Guarded::Done(result, errno)) => (result, errno),
        };
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = errno };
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

unsafe fn open_file(place: Place, flags: c_int, open: impl Fn(Name, c_int) -> c_int) -> c_int {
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

unsafe fn open_stream(name: Name, mode: Name, open: impl Fn(Name, Name) -> *mut FILE) -> *mut FILE {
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

/// Each line has the names of one function, and what is done in its place, given the real one.
macro_rules! stand_ins {
    ($([$($name:ident)+] $parameters:tt -> $result:ty, |$real:ident| $body:expr;)*) => {
        $($(stand_ins!(@one $name $parameters -> $result, |$real| $body);)+)*
    };
    (@one $name:ident($($parameter:ident: $type:ty),*) -> $result:ty, |$real:ident| $body:expr) => {
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: that is its type, and the arguments are the caller's.
            unsafe {
                let $real = |$($parameter),*| next!($name($($parameter),*): fn($($type),*) -> $result);
                $body
            }
        }
    };
}

stand_ins! {
    [unlink remove](name: Name) -> c_int, |real| guarded("remove", &[(AT_FDCWD, name)], -1, || real(name)).unwrap_or(0);
    [unlinkat](at: c_int, name: Name, flags: c_int) -> c_int,
        |real| guarded("remove", &[(at, name)], -1, || real(at, name, flags)).unwrap_or(0);
    [truncate truncate64](name: Name, size: i64) -> c_int,
        |real| guarded("truncate", &[(AT_FDCWD, name)], -1, || real(name, size)).unwrap_or(0);
    [ftruncate ftruncate64](file: c_int, size: i64) -> c_int,
        |real| guarded("truncate", &[(file, std::ptr::null())], -1, || real(file, size)).unwrap_or(0);
    [rename](old: Name, new: Name) -> c_int,
        |real| guarded("rename", &[(AT_FDCWD, old), (AT_FDCWD, new)], -1, || real(old, new)).unwrap_or(0);
    [renameat](from: c_int, old: Name, to: c_int, new: Name) -> c_int,
        |real| guarded("rename", &[(from, old), (to, new)], -1, || real(from, old, to, new)).unwrap_or(0);
    [renameat2](from: c_int, old: Name, to: c_int, new: Name, flags: c_uint) -> c_int,
        |real| guarded("rename", &[(from, old), (to, new)], -1, || real(from, old, to, new, flags)).unwrap_or(0);
    [open open64](name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_file((AT_FDCWD, name), flags, |name, flags| real(name, flags, mode));
    [openat openat64](at: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_file((at, name), flags, |name, flags| real(at, name, flags, mode));
    [__open_2 __open64_2](name: Name, flags: c_int) -> c_int, |real| open_file((AT_FDCWD, name), flags, real);
    [__openat_2 __openat64_2](at: c_int, name: Name, flags: c_int) -> c_int,
        |real| open_file((at, name), flags, |name, flags| real(at, name, flags));
    [creat creat64](name: Name, mode: mode_t) -> c_int,
        |real| open_file((AT_FDCWD, name), O_WRONLY | O_CREAT | O_TRUNC, |name, _| real(name, mode));
    [fopen fopen64](name: Name, mode: Name) -> *mut FILE, |real| open_stream(name, mode, real);
    [freopen freopen64](name: Name, mode: Name, stream: *mut FILE) -> *mut FILE,
        |real| open_stream(name, mode, |name, mode| real(name, mode, stream));
}
