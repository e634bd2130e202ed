//! The libc functions that open, make, remove or rename a file. Each tells the journal first, and
//! those that destroy go through the guard of MPI-IO's files.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;

use cmde_rollback::{Recorder, Stop};
use libc::{
    AT_FDCWD, FILE, O_ACCMODE, O_APPEND, O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY,
    mode_t,
};

use super::board::{Busy, pthread_testcancel};
use super::destruction::{guarded, open_file, open_stream};
use super::interpose::{errno, next, stand_ins};
use super::undo::{self, Name, Place};
use super::writes;

/// Has `note` told the journal of the path, and then makes the call.
unsafe fn noted<T>(
    place: Place,
    follows_link: bool,
    note: impl FnOnce(&mut Recorder, &Path) -> Result<(), Stop>,
    call: impl FnOnce() -> T,
) -> T {
    let busy = undo::is_followed().then(Busy::begin);
    if let Some(busy) = &busy {
        undo::record(busy, |interval| {
            // SAFETY: the name is the caller's.
            unsafe { interval.path(place, follows_link) }?
                .map_or(Ok(()), |path| note(&mut interval.recorder, &path))
        });
    }
    call()
}

/// Makes a call that opens a file with these flags. `is_watched` as [`writes`] has it.
unsafe fn opening<T>(place: Place, flags: c_int, is_watched: bool, call: impl FnOnce() -> T) -> T {
    let is_plain_read = flags & (O_ACCMODE | O_CREAT | O_TRUNC) == O_RDONLY;
    // SAFETY: the name is the caller's.
    let is_work = unsafe { undo::name_of(place.1) }
        .is_some_and(|name| !is_plain_read || undo::may_be_ranks_work(name));
    if !is_work || !undo::is_followed() || flags & (libc::O_DIRECTORY | libc::O_PATH) != 0 {
        return call();
    }
    pthread_testcancel();
    let busy = Busy::begin();
    let is_noted = undo::record(&busy, |interval| {
        // SAFETY: as above.
        let Some(path) = unsafe { interval.path(place, true) }? else { return Ok(false) };
        let (recorder, found) = (&mut interval.recorder, std::fs::metadata(&path).ok());
        match found {
            Some(found) if !found.is_file() || flags & O_EXCL != 0 => return Ok(false),
            None if flags & O_CREAT == 0 => recorder.before_read(&path),
            _ if flags & (O_TRUNC | O_EXCL) != 0 => recorder.before_destroy(&path, 0),
            Some(_) if is_watched || flags & O_ACCMODE == O_RDONLY => recorder.before_read(&path),
            _ => {
                recorder.before_write(&path, if flags & O_APPEND == 0 { 0..u64::MAX } else { 0..0 })
            }
        }
        .map(|()| true)
    });
    // Opening a named pipe or a device may block.
    let _busy = (is_noted == Some(true)).then_some(busy);
    call()
}

unsafe fn open_descriptor(
    place: Place,
    flags: c_int,
    open: impl Fn(Name, c_int) -> c_int,
) -> c_int {
    let is_watched = writes::is_to_be_watched(flags);
    let open_and_watch = |name, flags| {
        let descriptor = open(name, flags);
        if is_watched && descriptor >= 0 {
            writes::watch(descriptor);
        }
        descriptor
    };
    // SAFETY: the name is the caller's.
    unsafe {
        open_file(place, flags, |name, flags| {
            opening((place.0, name), flags, is_watched, || open_and_watch(name, flags))
        })
    }
}

unsafe fn open_with_mode(
    name: Name,
    mode: Name,
    open: impl Fn(Name, Name) -> *mut FILE,
) -> *mut FILE {
    // SAFETY: the strings are the caller's.
    unsafe {
        let letters = CStr::from_ptr(mode)
            .to_bytes()
            .split(|&letter| letter == b',')
            .next()
            .unwrap_or_default();
        let flag = |letter: &u8| match letter {
            b'w' => O_WRONLY | O_CREAT | O_TRUNC,
            b'a' => O_WRONLY | O_CREAT | O_APPEND,
            b'+' => O_RDWR,
            b'x' => O_EXCL,
            _ => 0,
        };
        let flags = letters.iter().map(flag).fold(0, |all, flag| all | flag);
        open_stream(name, mode, |name, mode| {
            opening((AT_FDCWD, name), flags, false, || open(name, mode))
        })
    }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

unsafe fn removing(place: Place, call: impl Fn() -> c_int) -> c_int {
    // SAFETY: the name is the caller's.
    unsafe {
        guarded("remove", &[place], -1, || noted(place, false, Recorder::before_remove, &call))
            .unwrap_or(0)
    }
}

unsafe fn renaming(places: [Place; 2], flags: c_uint, call: impl Fn() -> c_int) -> c_int {
    let noted_call = || {
        let busy = undo::is_followed().then(Busy::begin);
        if let Some(busy) = &busy {
            undo::record(busy, |interval| {
                // SAFETY: the names are the caller's.
                match places.map(|place| unsafe { interval.path(place, false) }) {
                    [Ok(Some(old)), Ok(Some(new))] if flags & libc::RENAME_EXCHANGE != 0 => {
                        interval
                            .recorder
                            .before_rename(&old, &new)
                            .and_then(|()| interval.recorder.before_rename(&new, &old))
                    }
                    [Ok(Some(old)), Ok(Some(new))] => interval.recorder.before_rename(&old, &new),
                    [old, new] => old.and(new).map(drop),
                }
            });
        }
        call()
    };
    // SAFETY: as above.
    unsafe { guarded("rename", &places, -1, noted_call).unwrap_or(0) }
}

/// For a call that makes a link or a directory, and fails if the name is taken.
unsafe fn making(place: Place, call: impl FnOnce() -> c_int) -> c_int {
    let is_adopted = std::cell::Cell::new(false);
    let note = |recorder: &mut Recorder, path: &Path| match exists(path) {
        true => recorder.adopts_directory(path).map(|adopts| is_adopted.set(adopts)),
        false => recorder.before_write(path, 0..0),
    };
    // SAFETY: the name is the caller's.
    unsafe { noted(place, false, note, || if is_adopted.get() { 0 } else { call() }) }
}

/// A change under the new name would change the file under the old one.
unsafe fn linking(old: Place, new: Place, call: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the names are the caller's.
    unsafe {
        noted(
            old,
            false,
            |recorder, path| recorder.before_write(path, 0..u64::MAX),
            || making(new, call),
        )
    }
}

/// For the calls that keep shared memory and semaphores as files, whose names begin with `prefix`.
unsafe fn in_shared_memory<T>(prefix: &str, name: Name, work: impl FnOnce(Place) -> T) -> T {
    let mut path = [0u8; 300];
    // SAFETY: the name is the caller's.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let bytes = b"/dev/shm/"
        .iter()
        .chain(prefix.as_bytes())
        .chain(name.iter().skip_while(|&&byte| byte == b'/'));
    path[..299].iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    work((AT_FDCWD, path.as_ptr().cast()))
}

/// For a call that finds no file, or lists a directory: another rank's replay may be about to make
/// again what is missing.
unsafe fn await_others(place: Place, is_a_listing: bool) -> bool {
    // SAFETY: the name is the caller's.
    let is_work = unsafe { undo::name_of(place.1) }.is_some_and(undo::may_be_ranks_work);
    let wait = |interval: &mut undo::Interval| {
        // SAFETY: as above.
        let Some(path) = unsafe { interval.path(place, true) }? else { return Ok(false) };
        let is_claimed = interval.recorder.await_writer(&path)?;
        if is_a_listing { interval.recorder.await_listing(&path) } else { Ok(is_claimed) }
    };
    is_work && undo::is_followed() && undo::record(&Busy::begin(), wait) == Some(true)
}

unsafe fn looking_up(place: Place, call: impl Fn() -> c_int) -> c_int {
    match call() {
        // SAFETY: the name is the caller's.
        ..0 if errno::get() == libc::ENOENT && unsafe { await_others(place, false) } => call(),
        outcome => outcome,
    }
}

/// For a call that fills in the name that it makes, and returns `failure` if it makes none.
unsafe fn making_temporary<T: PartialEq>(pattern: Name, failure: T, call: impl FnOnce() -> T) -> T {
    let _busy = Busy::begin();
    let made = call();
    if made != failure {
        // SAFETY: the name is the caller's.
        unsafe { noted((AT_FDCWD, pattern), false, Recorder::after_create, || ()) };
    }
    made
}

type Any = *mut c_void;

stand_ins! {
    [unlink remove rmdir](name: Name) -> c_int, |real| removing((AT_FDCWD, name), || real(name));
    [unlinkat](at: c_int, name: Name, flags: c_int) -> c_int, |real| removing((at, name), || real(at, name, flags));
    [truncate truncate64](name: Name, size: i64) -> c_int, |real| {
        let (place, note) = ((AT_FDCWD, name), |recorder: &mut Recorder, path: &Path| recorder.before_destroy(path, size as u64));
        guarded("truncate", &[place], -1, || noted(place, true, note, || real(name, size))).unwrap_or(0)
    };
    [ftruncate ftruncate64](file: c_int, size: i64) -> c_int, |real| {
        let call = || {
            let _busy = undo::is_followed().then(|| undo::before_change(file, size as u64..u64::MAX, true));
            real(file, size)
        };
        guarded("truncate", &[(file, std::ptr::null())], -1, call).unwrap_or(0)
    };
    [rename](old: Name, new: Name) -> c_int, |real| renaming([(AT_FDCWD, old), (AT_FDCWD, new)], 0, || real(old, new));
    [renameat](from: c_int, old: Name, to: c_int, new: Name) -> c_int,
        |real| renaming([(from, old), (to, new)], 0, || real(from, old, to, new));
    [renameat2](from: c_int, old: Name, to: c_int, new: Name, flags: c_uint) -> c_int,
        |real| renaming([(from, old), (to, new)], flags, || real(from, old, to, new, flags));
    [open open64](name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_descriptor((AT_FDCWD, name), flags, |name, flags| real(name, flags, mode));
    [openat openat64](at: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| open_descriptor((at, name), flags, |name, flags| real(at, name, flags, mode));
    [__open_2 __open64_2](name: Name, flags: c_int) -> c_int, |real| open_descriptor((AT_FDCWD, name), flags, real);
    [__openat_2 __openat64_2](at: c_int, name: Name, flags: c_int) -> c_int,
        |real| open_descriptor((at, name), flags, |name, flags| real(at, name, flags));
    [creat creat64](name: Name, mode: mode_t) -> c_int,
        |real| open_descriptor((AT_FDCWD, name), O_WRONLY | O_CREAT | O_TRUNC, |name, _| real(name, mode));
    [fopen fopen64](name: Name, mode: Name) -> *mut FILE, |real| open_with_mode(name, mode, real);
    [freopen freopen64](name: Name, mode: Name, stream: *mut FILE) -> *mut FILE,
        |real| open_with_mode(name, mode, |name, mode| real(name, mode, stream));
    [mkdir](name: Name, mode: mode_t) -> c_int, |real| making((AT_FDCWD, name), || real(name, mode));
    [mkdirat](at: c_int, name: Name, mode: mode_t) -> c_int, |real| making((at, name), || real(at, name, mode));
    [mkfifo](name: Name, mode: mode_t) -> c_int, |real| making((AT_FDCWD, name), || real(name, mode));
    [link](old: Name, new: Name) -> c_int, |real| linking((AT_FDCWD, old), (AT_FDCWD, new), || real(old, new));
    [symlink](old: Name, new: Name) -> c_int, |real| making((AT_FDCWD, new), || real(old, new));
    [symlinkat](old: Name, at: c_int, new: Name) -> c_int, |real| making((at, new), || real(old, at, new));
    [linkat](from: c_int, old: Name, to: c_int, new: Name, flags: c_int) -> c_int,
        |real| linking((from, old), (to, new), || real(from, old, to, new, flags));
    [mkstemp mkstemp64](pattern: *mut c_char) -> c_int, |real| making_temporary(pattern, -1, || real(pattern));
    [mkostemp mkostemp64 mkstemps mkstemps64](pattern: *mut c_char, option: c_int) -> c_int,
        |real| making_temporary(pattern, -1, || real(pattern, option));
    [mkostemps mkostemps64](pattern: *mut c_char, suffix: c_int, flags: c_int) -> c_int,
        |real| making_temporary(pattern, -1, || real(pattern, suffix, flags));
    [shm_open](name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| in_shared_memory("", name, |place| opening(place, flags, true, || real(name, flags, mode)));
    [sem_open](name: Name, flags: c_int, mode: mode_t, value: c_uint) -> Any,
        |real| in_shared_memory("sem.", name, |place| opening(place, flags | O_RDWR, false, || real(name, flags, mode, value)));
    [shm_unlink](name: Name) -> c_int, |real| in_shared_memory("", name, |place| removing(place, || real(name)));
    [sem_unlink](name: Name) -> c_int, |real| in_shared_memory("sem.", name, |place| removing(place, || real(name)));
    // The child opens it by itself, in a moment.
    [posix_spawn_file_actions_addopen](actions: Any, file: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int,
        |real| opening((AT_FDCWD, name), flags, false, || real(actions, file, name, flags, mode));
    [access](name: Name, mode: c_int) -> c_int, |real| looking_up((AT_FDCWD, name), || real(name, mode));
    [stat stat64 lstat lstat64](name: Name, status: Any) -> c_int, |real| looking_up((AT_FDCWD, name), || real(name, status));
    [opendir](name: Name) -> Any, |real| {
        await_others((AT_FDCWD, name), true);
        real(name)
    };
    [mkdtemp](pattern: *mut c_char) -> *mut c_char, |real| making_temporary(pattern, std::ptr::null_mut(), || real(pattern));
}
