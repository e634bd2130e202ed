//! Joins the program's calls to the journal that takes its files back at a restore.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cmde_rollback::{Place as Journal, Recorder, Stop};

use super::board::{Busy, board};
use super::interpose::errno;
use super::{runtime, system};

pub type Name = *const c_char;
/// A directory and a name in it, or an open file and null.
pub type Place = (c_int, Name);

/// Nothing under these is a rank's work.
const UNFOLLOWED: [&str; 3] = ["/proc/", "/sys/", "/dev/"];
/// Nor is anything that it reads under these.
const INSTALLED: [&str; 4] = ["/usr/", "/lib", "/etc/", "/opt/"];
/// Linux follows no more links than this.
const LINKS: usize = 40;

/// What this process knows of the current interval.
pub struct Interval {
    pauses: u64,
    pub recorder: Recorder,
    /// Of open files, by device and inode.
    paths: BTreeMap<(u64, u64), Option<PathBuf>>,
}

static INTERVAL: Mutex<Option<Interval>> = Mutex::new(None);

static HAS_LOCKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_RECORDING: Cell<bool> = const { Cell::new(false) };
}

/// Held over `fork` too, so that the child finds it free.
pub fn lock() -> MutexGuard<'static, Option<Interval>> {
    INTERVAL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Found at load, before the program can change its environment.
pub fn journal() -> Option<&'static (Journal, bool)> {
    static JOURNAL: OnceLock<Option<(Journal, bool)>> = OnceLock::new();
    let find = || {
        let is_contained = ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"]
            .iter()
            .any(|name| std::env::var_os(name).is_some());
        Some((Journal::at(std::env::var_os(cmde_rollback::VARIABLE)?.as_ref())?, is_contained))
    };
    JOURNAL.get_or_init(find).as_ref()
}

/// The process is about to take a POSIX lock, which any close of that file would drop.
pub fn note_lock() {
    if !HAS_LOCKED.load(SeqCst) && is_followed() {
        let (_busy, _none_is_recording) = (Busy::begin(), lock());
        HAS_LOCKED.store(true, SeqCst);
    }
}

fn sparing_locks(work: &mut dyn FnMut()) {
    if HAS_LOCKED.load(SeqCst) { system::with_own_descriptors(work) } else { work() }
}

pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

/// Whether a call is the program's own, in a job whose files are followed.
#[inline]
pub fn is_followed() -> bool {
    !runtime::is_inside() && !is_recording() && journal().is_some()
}

/// The change must be made while `_busy` lives, so that it falls in the interval that knows of it.
pub fn record<T>(_busy: &Busy, work: impl FnOnce(&mut Interval) -> Result<T, Stop>) -> Option<T> {
    let (place, is_contained) = journal()?;
    let (error, pauses) = (errno::get(), board().pauses.load(SeqCst));
    IS_RECORDING.set(true);
    let mut interval = lock();
    if interval.as_ref().is_none_or(|interval| interval.pauses != pauses) {
        let recorder = system::stamp()
            .map(|stamp| Recorder::new(place.clone(), stamp, *is_contained, sparing_locks));
        *interval = recorder.map(|recorder| Interval { pauses, recorder, paths: BTreeMap::new() });
    }
    let result = interval
        .as_mut()
        .map(|interval| work(interval).unwrap_or_else(|Stop| system::kill_this_process()));
    drop(interval);
    IS_RECORDING.set(false);
    errno::set(error);
    result
}

/// MPI-IO replays what it does to this file in its own way.
pub fn exempt(path: &Path) {
    record(&Busy::begin(), |interval| {
        let path = real_path(libc::AT_FDCWD, path, true);
        path.inspect(|path| interval.recorder.exempt(path));
        Ok(())
    });
}

/// Of a regular file.
pub fn status(descriptor: c_int) -> Option<libc::stat> {
    // SAFETY: zeros are a valid `stat`, and the call fills it in.
    unsafe {
        let (error, mut status) = (errno::get(), std::mem::zeroed::<libc::stat>());
        let is_file = libc::fstat(descriptor, &mut status) == 0
            && status.st_mode & libc::S_IFMT == libc::S_IFREG;
        errno::set(error);
        (is_file && status.st_nlink > 0).then_some(status)
    }
}

/// Before these bytes of an open file may be overwritten, or with `cuts`, cut off.
pub fn before_change(descriptor: c_int, bytes: Range<u64>, cuts: bool) -> Option<Busy> {
    let (status, busy) = (status(descriptor)?, Busy::begin());
    record(&busy, |Interval { recorder, paths, .. }| {
        let path = paths
            .entry((status.st_dev, status.st_ino))
            .or_insert_with(|| opened(descriptor).filter(|path| is_work(path)));
        match path {
            Some(path) if cuts => recorder.before_destroy(path, bytes.start),
            Some(path) => recorder.before_write(path, bytes),
            None => Ok(()),
        }
    });
    Some(busy)
}

fn opened(descriptor: c_int) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok().filter(|path| path.is_absolute())
}

fn is_work(path: &Path) -> bool {
    let name = path.as_os_str().as_bytes();
    (name.starts_with(b"/dev/shm/")
        || !UNFOLLOWED.iter().any(|prefix| name.starts_with(prefix.as_bytes())))
        && !path.components().any(|part| part.as_os_str() == "__pycache__")
}

/// # Safety
/// The name is null or ends in zero, as it is wherever these modules say `Name`.
pub unsafe fn name_of<'a>(name: Name) -> Option<&'a Path> {
    // SAFETY: the caller vouches for it.
    (!name.is_null())
        .then(|| Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes())))
}

/// Whether a file that is only read may be one that another rank has written.
pub fn may_be_ranks_work(name: &Path) -> bool {
    let bytes = name.as_os_str().as_bytes();
    let is_code = name.extension().is_some_and(|kind| kind == "py" || kind == "so")
        || name.components().any(|part| part.as_os_str() == "site-packages");
    is_work(name)
        && !is_code
        && !INSTALLED.iter().any(|prefix| bytes.starts_with(prefix.as_bytes()))
}

/// As the journal names it. Unlike `realpath`, this leaves the program's heap alone.
fn real_path(directory: c_int, name: &Path, follows_link: bool) -> Option<PathBuf> {
    let resolved = |path: &Path| {
        let path = std::ffi::CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the name ends in zero, and the descriptor is ours.
        let file = unsafe {
            let number = libc::openat(directory, path.as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
            (number >= 0).then(|| File::from_raw_fd(number))?
        };
        opened(file.as_raw_fd())
    };
    let mut path = Path::new(".").join(name);
    if path.file_name().is_none() {
        return resolved(&path).filter(|whole| is_work(whole));
    }
    for _ in 0..LINKS {
        let (there, found) =
            path.ancestors().skip(1).find_map(|there| Some((there, resolved(there)?)))?;
        let whole = found.join(path.strip_prefix(there).ok()?);
        match follows_link.then(|| std::fs::read_link(&whole).ok()).flatten() {
            Some(target) => path = whole.with_file_name(target),
            None => return Some(whole).filter(|whole| is_work(whole)),
        }
    }
    None
}

impl Interval {
    /// `None` for what is not followed. It waits for directories that another rank's replay has yet
    /// to make again.
    ///
    /// # Safety
    /// As for [`name_of`].
    pub unsafe fn path(
        &self,
        (directory, name): Place,
        follows_link: bool,
    ) -> Result<Option<PathBuf>, Stop> {
        // SAFETY: the caller vouches for it.
        let path =
            unsafe { name_of(name) }.and_then(|name| real_path(directory, name, follows_link));
        for missing in path
            .iter()
            .flat_map(|path| path.ancestors().skip(1))
            .take_while(|parent| !parent.exists())
        {
            self.recorder.await_writer(missing)?;
        }
        Ok(path)
    }
}
