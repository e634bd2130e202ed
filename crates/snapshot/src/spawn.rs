//! Starting a reaper, in namespaces of its own if that is asked for.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cmde_protocol::job::Launch;
use cmde_syscalls::Filter;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Pid, getegid, geteuid};
use rustix::thread::CapabilitySet;

use crate::Endowment;
use crate::deadlines::Clocks;
use crate::process_tree::FileId;
use crate::reaper::{self, First, Request};
use crate::{Confinement, ProcessTree, SpareReaper, meter};

/// Of a reaper, until its `exec`.
const STACK_BYTES: usize = 64 << 10;

/// The descriptors that a process tree starts with, by the numbers that it knows them by. Each must be a
/// file of its own. They are no part of an image: a restore is given new ones.
pub type Given = Vec<(RawFd, OwnedFd)>;

pub const WATCH_FD: RawFd = 998;

/// What takes a process tree's files back before a restore.
pub trait Journal: Send + Sync {
    /// Whether the only name of the file behind this path is one that is kept for an undo.
    fn keeps(&self, file: &Path) -> bool;
    /// Whether other process trees of the job write the file, so that it may have changed during the image.
    fn is_shared(&self, path: &Path) -> bool;
}

/// The sockets that a running process tree has been lent. No image has them, and a restore gives none back.
#[derive(Clone, Default)]
pub struct Lent(Arc<Mutex<HashSet<FileId>>>);

impl Lent {
    fn all(&self) -> MutexGuard<'_, HashSet<FileId>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, socket: &OwnedFd) -> io::Result<()> {
        let stat = nix::sys::stat::fstat(socket)?;
        self.all().insert((stat.st_dev, stat.st_ino));
        Ok(())
    }

    pub(crate) fn has(&self, file: FileId) -> bool {
        self.all().contains(&file)
    }
}

/// What a process tree lives in.
#[derive(Clone, Default)]
pub struct Setting {
    /// With these, process ids, thread ids and the monotonic clocks carry over a restore.
    pub has_namespaces: bool,
    /// Its first process installs this, and sends the listener over [`WATCH_FD`], which must be given.
    pub filter: Option<Filter>,
    pub journal: Option<Arc<dyn Journal>>,
    /// Whether its files are made anew for a restore, and so are not known by their inodes.
    pub has_copied_files: bool,
    pub confinement: Option<Confinement>,
    pub lent: Lent,
    /// For a start. An image has what came of it.
    pub endowment: Endowment,
}

impl Setting {
    /// Tries the whole set-up, since some systems let a namespace be made and then deny its use.
    pub fn try_namespaces() -> io::Result<()> {
        let setting = Self { has_namespaces: true, ..Self::default() };
        let mut tree = ProcessTree::found(&Given::new(), setting)?;
        tree.ask(&Request::SetClocks(Clocks::now()))?;
        tree.ask(&Request::NextId(2))
    }
}

impl ProcessTree {
    /// Starts a program with address randomisation off, so that a second start is like the first.
    /// With namespaces, its process has the id `wanted_id`.
    pub fn spawn(
        launch: Launch,
        given: &Given,
        setting: Setting,
        wanted_id: i32,
    ) -> io::Result<Self> {
        Self::found(given, setting)?.start(launch, wanted_id)
    }

    /// As [`Self::spawn`], for one of many programs of one setting, each of which hands its reaper on by
    /// [`Self::end_and_spare`]. A confined one does not, since its reaper has mounts for it alone.
    pub fn spawn_in_turn(
        spare: Option<SpareReaper>,
        launch: Launch,
        given: &Given,
        setting: Setting,
        wanted_id: i32,
    ) -> io::Result<Self> {
        if setting.confinement.is_some() {
            return Self::spawn(launch, given, setting, wanted_id);
        }
        let (numbers, identities) =
            (Vec::from_iter(given.iter().map(|(number, _)| *number)), identities(given)?);
        let mut tree = match spare.and_then(|mut spare| Some((spare.engage(given).ok()?, spare))) {
            Some((control, spare)) => {
                let mut tree = Self::new(spare.id, control, identities, setting.clone());
                tree.reapers_filters = spare.filters;
                tree.earlier_cpu_ms = meter::cpu_ms(spare.id).unwrap_or(0);
                setting.filter.map_or(Ok(()), |filter| tree.tell(&Request::Watch(filter)))?;
                tree
            }
            None => {
                let mut tree = Self::found(given, setting)?;
                tree.tell(&Request::Stay(numbers.clone()))?;
                tree
            }
        };
        tree.tenancy = Some(numbers);
        tree.start(launch, wanted_id)
    }

    fn start(mut self, launch: Launch, wanted_id: i32) -> io::Result<Self> {
        let first = First::Program(Box::new(launch), self.setting.endowment.clone());
        self.start_first(wanted_id, first)?;
        self.keep()?;
        Ok(self)
    }

    /// A process tree that is only a reaper so far.
    pub(crate) fn found(given: &Given, setting: Setting) -> io::Result<Self> {
        let ((control, theirs), identities) = (UnixStream::pair()?, identities(given)?);
        // Root would lose its reach over other users' files in a user namespace, and needs none.
        let owner = (!geteuid().is_root()).then(|| [geteuid().as_raw(), getegid().as_raw()]);
        let all = libc::CLONE_NEWPID | libc::CLONE_NEWNS | owner.map_or(0, |_| libc::CLONE_NEWUSER);
        let namespaces = if setting.has_namespaces { all } else { 0 };
        let reaper = start_reaper(given, theirs.into(), namespaces)?;
        let mut tree = Self::new(reaper, control.into(), identities, setting.clone());
        if setting.has_namespaces {
            tree.ask(&Request::Furnish(owner))?;
        }
        if let Some(confinement) = setting.confinement {
            tree.ask(&Request::Confine { confinement, has_namespaces: setting.has_namespaces })?;
        }
        setting.filter.map_or(Ok(()), |filter| tree.tell(&Request::Watch(filter)))?;
        Ok(tree)
    }
}

fn identities(given: &Given) -> io::Result<HashMap<FileId, RawFd>> {
    let identity = |(number, file): &(RawFd, OwnedFd)| {
        let stat = nix::sys::stat::fstat(file)?;
        Ok(((stat.st_dev, stat.st_ino), *number))
    };
    given.iter().map(identity).collect()
}

fn start_reaper(given: &Given, control: OwnedFd, namespaces: i32) -> io::Result<Pid> {
    let control_number = given.iter().map(|(number, _)| number + 1).fold(3, i32::max);
    // Moved off every wanted number first, so that placing one cannot overwrite another.
    let is_wanted =
        |at: RawFd| at == control_number || given.iter().any(|(number, _)| *number == at);
    let mut moved = Vec::new();
    for (number, file) in
        given.iter().map(|(number, file)| (*number, file)).chain([(control_number, &control)])
    {
        let mut copy = file.try_clone()?;
        while is_wanted(copy.as_raw_fd()) {
            copy = rustix::io::fcntl_dupfd_cloexec(file, copy.as_raw_fd() + 1)?;
        }
        moved.push((number, copy));
    }
    let argument = CString::new(control_number.to_string())?;
    let flags =
        CloneFlags::from_bits_retain(namespaces) | CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    let begin =
        Box::new(|| become_reaper(&moved, &argument, namespaces & libc::CLONE_NEWUSER != 0));
    let mut stack = vec![0; STACK_BYTES];
    // The reaper begins with every signal blocked, and no handler of ours runs in the child.
    let unblocked = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: this is `vfork`: the child makes system calls only, and this thread waits for its
    // `exec`. A `fork` would take time in proportion to the ranks that are already here.
    let outcome = unsafe { nix::sched::clone(begin, &mut stack, flags, Some(libc::SIGCHLD)) };
    unblocked.thread_set_mask()?;
    Ok(outcome?)
}

fn become_reaper(placements: &[(RawFd, OwnedFd)], argument: &CStr, keeps_capability: bool) -> ! {
    if keeps_capability && let Ok(mut sets) = rustix::thread::capabilities(None) {
        let needed = [CapabilitySet::SYS_ADMIN, CapabilitySet::SYS_TIME];
        sets.inheritable = CapabilitySet::from_iter(needed);
        // If these fail, so does the first request.
        let _ = rustix::thread::set_capabilities(None, sets);
        let _ = needed.map(|one| rustix::thread::configure_capability_in_ambient_set(one, true));
    }
    let words: [*const c_char; 3] = [reaper::NAME.as_ptr(), argument.as_ptr(), std::ptr::null()];
    // SAFETY: system calls on descriptor numbers, and lists that end in null.
    unsafe {
        libc::setsid();
        // What this process itself inherited would be in the way of every image.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
        if placements.iter().all(|(to, from)| libc::dup2(from.as_raw_fd(), *to) >= 0) {
            libc::execve(c"/proc/self/exe".as_ptr(), words.as_ptr(), words[2..].as_ptr());
        }
        libc::_exit(1)
    }
}
