//! Making again what a process tree had open. That is done here, and each is sent in through a socket.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, Mode, OFlags, SeekFrom, inotify, memfd_create};

use super::injector::SyscallInjector;
use super::inotify::{Unarmed, watches_of};
use crate::capture::fingerprint;
use crate::description::{Description, Lock, Object, OpenFile};
use crate::procfs::inside;
use crate::{Confinement, Context, Error, Given, Journal, ProcessTree, Setting, unsupported};

const TFD_IOC_SET_TICKS: libc::Ioctl = 0x4008_5400;

pub struct Supplies<'a> {
    description: &'a Description,
    given: HashMap<RawFd, OwnedFd>,
    follows_files: bool,
    journal: Option<Arc<dyn Journal>>,
    confinement: Option<Confinement>,
    courier: UnixStream,
    /// The number by which the processes know its other end, which none of the image's has.
    courier_number: u64,
    blobs: Vec<File>,
    /// The reading end of each.
    pipes: HashMap<usize, OwnedFd>,
    /// Openings that more descriptors are yet to share, and for each opening how many.
    opened: HashMap<usize, OwnedFd>,
    uses_left: Vec<usize>,
    inotifies: Vec<Unarmed>,
}

pub fn place_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn open(path: PathBuf, flags: i32) -> io::Result<OwnedFd> {
    const CREATION: i32 =
        libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC | libc::O_TMPFILE | libc::O_NOFOLLOW;
    let flags = OFlags::from_bits_retain((flags & !CREATION) as u32) | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

impl<'a> Supplies<'a> {
    /// With what the first process is to start with.
    pub fn new(
        description: &'a Description,
        given: &Given,
        setting: &Setting,
    ) -> io::Result<(Self, Given)> {
        let copies = || -> io::Result<Given> {
            given.iter().map(|(number, file)| Ok((*number, file.try_clone()?))).collect()
        };
        let descriptors = || description.processes.iter().flat_map(|process| &process.descriptors);
        let mut taken: HashSet<RawFd> = descriptors().map(|known| known.number).collect();
        taken.extend(given.iter().map(|(number, _)| *number));
        let number = (100..).find(|number| !taken.contains(number)).ok_or(Errno::EMFILE)?;
        let mut uses_left = vec![0; description.files.len()];
        for descriptor in descriptors() {
            *uses_left.get_mut(descriptor.file).ok_or(Errno::EINVAL)? += 1;
        }
        let (courier, theirs) = UnixStream::pair()?;
        let supplies = Self {
            description,
            given: copies()?.into_iter().collect(),
            follows_files: setting.journal.is_some() || setting.has_copied_files,
            journal: setting.journal.clone(),
            confinement: setting.confinement.clone(),
            courier,
            courier_number: number as u64,
            blobs: Vec::new(),
            pipes: HashMap::new(),
            opened: HashMap::new(),
            uses_left,
            inotifies: Vec::new(),
        };
        Ok((supplies, copies()?.into_iter().chain([(number, theirs.into())]).collect()))
    }

    /// The path is the image's, which may have come from anyone.
    fn open_as_it_could(
        &self,
        pid: Pid,
        path: &OsStr,
        work: impl FnOnce(PathBuf) -> io::Result<OwnedFd> + Send,
    ) -> io::Result<OwnedFd> {
        let found = open(inside(pid, path), libc::O_PATH)?;
        // An image has each path with no link in it. One in `/proc` could lead to a pipe, which
        // Landlock does not see.
        if self.confinement.is_some() && std::fs::read_link(place_of(&found))? != path {
            return Err(Errno::EACCES.into());
        }
        Confinement::enclose(self.confinement.as_ref(), || work(place_of(&found)))?
    }

    pub fn make_blobs(&mut self, pid: Pid) -> Result<(), Error> {
        for blob in &self.description.blobs {
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let make = |place| Ok(rustix::fs::open(place, flags, Mode::RUSR | Mode::WUSR)?);
            let directory = blob.directory.as_ref();
            let on_disk = directory.and_then(|path| self.open_as_it_could(pid, path, make).ok());
            let file = on_disk.map_or_else(|| memfd_create("restored", MemfdFlags::CLOEXEC), Ok);
            let file = File::from(file.doing("making a scratch file")?);
            file.set_len(blob.bytes).doing("making a scratch file")?;
            self.blobs.push(file);
        }
        Ok(())
    }

    pub fn make_sockets(&mut self) -> Result<(), Error> {
        let made = super::sockets::make(&self.description.files, self.confinement.is_some())?;
        self.opened.extend(made);
        Ok(())
    }

    /// Comes when every process has its descriptors.
    pub fn finish(self) -> Result<(), Error> {
        self.inotifies.iter().try_for_each(|inotify| inotify.arm(self.confinement.as_ref()))
    }

    pub fn fill_blob(&self, blob: usize, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let Some(file) = self.blobs.get(blob) else {
            return unsupported("a chunk belongs to no file");
        };
        let len =
            bytes.len().min(self.description.blobs[blob].bytes.saturating_sub(offset) as usize);
        file.write_all_at(&bytes[..len], offset).doing("filling a scratch file")
    }

    /// Gives a process a descriptor to map an object by.
    pub fn lend(
        &mut self,
        tree: &mut ProcessTree,
        injector: &SyscallInjector,
        object: &Object,
        flags: i32,
    ) -> Result<u64, Error> {
        let file = OpenFile { object: object.clone(), flags, offset: 0, fingerprint: None };
        let file = self.make(injector.tracee.tid, &file)?;
        self.send(tree, injector, &file)
    }

    /// Gives a process its descriptors, and takes all others from it.
    pub fn furnish(
        &mut self,
        tree: &mut ProcessTree,
        injector: &SyscallInjector,
        process: usize,
    ) -> Result<(), Error> {
        const ACTION: &str = "placing a file";
        let description = self.description;
        let descriptors = &description.processes[process].descriptors;
        for others in [[0, self.courier_number - 1], [self.courier_number + 1, u32::MAX.into()]] {
            injector.call(tree, ACTION, libc::SYS_close_range, &others)?;
        }
        let mut fresh = HashSet::new();
        for descriptor in descriptors {
            let file = match self.opened.remove(&descriptor.file) {
                Some(file) => file,
                None => {
                    fresh.insert(descriptor.number);
                    self.make(injector.tracee.tid, &description.files[descriptor.file])?
                }
            };
            let (from, number) = (self.send(tree, injector, &file)?, descriptor.number as u64);
            if from != number {
                injector.call(tree, ACTION, libc::SYS_dup2, &[from, number])?;
                injector.call(tree, ACTION, libc::SYS_close, &[from])?;
            }
            if descriptor.close_on_exec {
                injector.call(tree, ACTION, libc::SYS_fcntl, &[number, libc::F_SETFD as u64, 1])?;
            }
            self.uses_left[descriptor.file] -= 1;
            if self.uses_left[descriptor.file] > 0 {
                self.opened.insert(descriptor.file, file);
            }
        }
        injector.call(tree, ACTION, libc::SYS_close, &[self.courier_number])?;
        // Only now, since any close of a file drops the process's locks on it.
        for descriptor in descriptors {
            let number = descriptor.number as u64;
            descriptor.locks.iter().try_for_each(|held| lock(tree, injector, number, held))?;
            let Object::Poll(watches) = &description.files[descriptor.file].object else {
                continue;
            };
            for watch in watches.iter().filter(|_| fresh.contains(&descriptor.number)) {
                let event = [&watch.events.to_ne_bytes()[..], &watch.data.to_ne_bytes()].concat();
                let event = injector.stage(&event)?;
                let arguments =
                    [number, libc::EPOLL_CTL_ADD as u64, watch.descriptor as u64, event];
                injector.call(tree, "watching a file", libc::SYS_epoll_ctl, &arguments)?;
            }
        }
        Ok(())
    }

    /// Returns the number that the process has got it under.
    fn send(
        &self,
        tree: &mut ProcessTree,
        injector: &SyscallInjector,
        file: &OwnedFd,
    ) -> Result<u64, Error> {
        const ACTION: &str = "passing a file";
        let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
        let courier = self.courier.as_raw_fd();
        let byte = [IoSlice::new(&[0])];
        sendmsg::<()>(courier, &byte, &rights, MsgFlags::MSG_NOSIGNAL, None).doing(ACTION)?;
        // A `msghdr`, its `iovec`, room for the byte, and room for a `cmsghdr` with one number.
        let word = |place: u64| injector.stage + 8 * place;
        let words = [0, 0, word(7), 1, word(10), 24, 0, word(9), 1, 0, 0, 0, u64::MAX];
        let header = injector.stage_words(&words)?;
        injector.call(tree, ACTION, libc::SYS_recvmsg, &[self.courier_number, header])?;
        let number = injector.tracee.read::<i32>(word(12))?;
        u64::try_from(number).map_err(|_| Errno::EMFILE).doing(ACTION)
    }

    fn make(&mut self, pid: Pid, file: &OpenFile) -> Result<OwnedFd, Error> {
        const ACTION: &str = "opening a file again";
        let made = match &file.object {
            Object::Given(number) => match self.given.get(number) {
                Some(given) => {
                    // A program may have asked for its own input or output not to block.
                    if file.flags & libc::O_NONBLOCK != 0 {
                        rustix::io::ioctl_fionbio(given, true).doing(ACTION)?;
                    }
                    return given.try_clone().doing(ACTION);
                }
                None => open("/dev/null".into(), libc::O_RDWR).doing(ACTION)?,
            },
            Object::Path(path) => {
                let made = self
                    .open_as_it_could(pid, path, |place| open(place, file.flags))
                    .doing(&format!("opening {} again", path.display()))?;
                let is_shared = || {
                    self.journal.as_ref().is_some_and(|journal| journal.is_shared(path.as_ref()))
                };
                if let Some(known) = file.fingerprint.filter(|_| !is_shared()) {
                    let found = fingerprint(&place_of(&made), file.offset)?;
                    // A file that has been taken back may be a copy.
                    if found.sample != known.sample
                        || (found.inode != known.inode && !self.follows_files)
                    {
                        return unsupported(format!(
                            "{} is no longer the file that it was writing",
                            path.display()
                        ));
                    }
                }
                made
            }
            Object::Blob(blob) => {
                let blob = self.blobs.get(*blob).ok_or(Errno::EINVAL).doing(ACTION)?;
                open(place_of(blob), file.flags).doing(ACTION)?
            }
            Object::Pipe(pipe) => self.pipe_end(*pipe, file.flags).doing("making a pipe")?,
            Object::Notifier(_) | Object::Inotify(_) => {
                const ACTION: &str = "making an inotify instance";
                let made = inotify::init(inotify::CreateFlags::CLOEXEC).doing(ACTION)?;
                rustix::io::ioctl_fionbio(&made, file.flags & libc::O_NONBLOCK != 0)
                    .doing(ACTION)?;
                let (instance, watches) =
                    (made.try_clone().doing(ACTION)?, watches_of(&file.object));
                self.inotifies.push(Unarmed { pid, instance, watches });
                made
            }
            // `make_sockets` has put each among the openings.
            Object::UnixSocket(_) | Object::InternetSocket(_) => {
                return Err(Errno::EINVAL).doing(ACTION);
            }
            object => kernel_object(object, file.flags)
                .doing("making an eventfd, timerfd, signalfd or epoll")?,
        };
        if file.offset != 0 && matches!(file.object, Object::Path(_) | Object::Blob(_)) {
            rustix::fs::seek(&made, SeekFrom::Start(file.offset)).doing(ACTION)?;
        }
        Ok(made)
    }

    fn pipe_end(&mut self, index: usize, flags: i32) -> io::Result<OwnedFd> {
        if !self.pipes.contains_key(&index) {
            let pipe = self.description.pipes.get(index).ok_or(Errno::EINVAL)?;
            let (reader, mut writer) = io::pipe()?;
            rustix::pipe::fcntl_setpipe_size(&writer, pipe.capacity as usize)?;
            rustix::io::ioctl_fionbio(&writer, true)?;
            writer.write_all(&pipe.unread)?;
            self.pipes.insert(index, reader.into());
        }
        let end = open(place_of(&self.pipes[&index]), flags & libc::O_ACCMODE | libc::O_NONBLOCK)?;
        rustix::fs::fcntl_setfl(&end, OFlags::from_bits_retain(flags as u32))?;
        Ok(end)
    }
}

fn kernel_object(object: &Object, flags: i32) -> io::Result<OwnedFd> {
    // SAFETY: each call makes a descriptor of our own, and each pointer is to what its call reads.
    let made = unsafe {
        let own =
            |number: i64| Errno::result(number).map(|number| File::from_raw_fd(number as RawFd));
        match object {
            &Object::Counter { count, is_semaphore } => {
                let flags = libc::EFD_CLOEXEC | if is_semaphore { libc::EFD_SEMAPHORE } else { 0 };
                let mut counter = own(libc::eventfd(0, flags).into())?;
                counter.write_all(&count.to_ne_bytes())?;
                counter
            }
            Object::Timer { clock, expirations, times } => {
                let timer = own(libc::timerfd_create(*clock, libc::TFD_CLOEXEC).into())?;
                let times = if *expirations > 0 { super::program::rearmed(*times) } else { *times };
                let set = libc::syscall(libc::SYS_timerfd_settime, timer.as_raw_fd(), 0, &times, 0);
                Errno::result(set)?;
                if *expirations > 0 {
                    Errno::result(libc::ioctl(timer.as_raw_fd(), TFD_IOC_SET_TICKS, expirations))?;
                }
                timer
            }
            Object::Signals { mask } => {
                own(libc::syscall(libc::SYS_signalfd4, -1, mask, 8, libc::SFD_CLOEXEC))?
            }
            _ => own(libc::epoll_create1(libc::EPOLL_CLOEXEC).into())?,
        }
    };
    rustix::io::ioctl_fionbio(&made, flags & libc::O_NONBLOCK != 0)?;
    Ok(made.into())
}

fn lock(
    tree: &mut ProcessTree,
    injector: &SyscallInjector,
    number: u64,
    lock: &Lock,
) -> Result<(), Error> {
    const ACTION: &str = "locking a file again";
    let Some(command) = lock.command else {
        let kind = if lock.is_exclusive { libc::LOCK_EX } else { libc::LOCK_SH } | libc::LOCK_NB;
        return injector.call(tree, ACTION, libc::SYS_flock, &[number, kind as u64]).map(drop);
    };
    let kind = if lock.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
    let range = injector.stage_words(&[kind as u64, lock.start, lock.len, 0])?;
    injector.call(tree, ACTION, libc::SYS_fcntl, &[number, command as u64, range]).map(drop)
}
