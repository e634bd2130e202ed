//! Giving an inotify instance its watches again, and telling it of what it has missed.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::unistd::Pid;
use rustix::fs::inotify::{self, WatchFlags};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};

use super::files::place_of;
use crate::description::Object;
use crate::inotify::{InotifyWatch, ignores_readers, stamp};
use crate::{Confinement, Context, Error, procfs, unsupported};

const INOTIFY_IOC_SETNEXTWD: libc::Ioctl = 0x4004_4900;
/// Of an event that has no name.
const EVENT_BYTES: u64 = size_of::<libc::inotify_event>() as u64;
/// The longest queue that a restore fills to make it overflow.
const QUEUED_EVENTS: u64 = 1 << 22;
/// More than forks could hold up one after another.
const FURTHER_ROUNDS: u64 = 512;

pub fn watches_of(object: &Object) -> Vec<InotifyWatch> {
    match object {
        Object::Inotify(watches) => watches.clone(),
        Object::Notifier(watches) => Vec::from_iter(watches.iter().map(|old| {
            let (number, path) = (old.number.into(), old.path.clone());
            InotifyWatch { number, mask: old.mask, path, stamp: None }
        })),
        _ => Vec::new(),
    }
}

/// An instance that a process has been given, and that has no watches yet.
pub struct Unarmed {
    pub pid: Pid,
    pub instance: OwnedFd,
    pub watches: Vec<InotifyWatch>,
}

impl Unarmed {
    /// It is called when all files are open, so that the restore's own work raises no event.
    pub fn arm(&self, confinement: Option<&Confinement>) -> Result<(), Error> {
        let may_be_listed = ignores_readers(self.watches.iter().map(|watch| watch.mask));
        let mut has_missed_events = false;
        for watch in &self.watches {
            let action = format!("watching {} again", watch.path.display());
            let place = procfs::inside(self.pid, &watch.path);
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = rustix::fs::open(&place, flags, Mode::empty()).doing(&action)?;
            // An image has each path with no link in it. One in `/proc` could lead out of the rank.
            if confinement.is_some()
                && std::fs::read_link(place_of(&file)).doing(&action)? != watch.path
            {
                return Err(Errno::EACCES).doing(&action);
            }
            self.set_next_number(watch.number).doing(&action)?;
            let mask = WatchFlags::from_bits_retain(watch.mask);
            if inotify::add_watch(&self.instance, place_of(&file), mask).doing(&action)?
                != watch.number
            {
                return unsupported(format!("{action}: it is now a file that is watched already"));
            }
            // After the watch is added, so that no change falls between the two.
            let look = || -> io::Result<bool> {
                let place = place_of(&file);
                if Some(stamp(&place, &place.metadata()?, watch.mask, may_be_listed)) == watch.stamp
                {
                    return Ok(false);
                }
                let is_told = watch.mask & libc::IN_MODIFY != 0 && touch(&file).is_ok();
                Ok(!is_told && watch.stamp.is_some())
            };
            has_missed_events |=
                Confinement::enclose(confinement, look).flatten().doing(&action)?;
        }
        const ACTION: &str = "telling its inotify of lost events";
        let last = self.watches.iter().map(|watch| watch.number).max().unwrap_or(0);
        if has_missed_events {
            self.set_next_number(last.saturating_add(1)).doing(ACTION)?;
            self.overflow().doing(ACTION)?;
        }
        self.set_next_number(last.saturating_add(1)).doing(ACTION)
    }

    fn set_next_number(&self, number: i32) -> nix::Result<()> {
        let (instance, number) = (self.instance.as_raw_fd(), libc::c_long::from(number));
        // SAFETY: the request takes no pointers.
        Errno::result(unsafe { libc::ioctl(instance, INOTIFY_IOC_SETNEXTWD, number) }).map(drop)
    }

    /// Leaves `IN_Q_OVERFLOW` at the head of the queue. Only the kernel can put an event there, so
    /// the queue is filled with the events of a scratch file, which are then read.
    fn overflow(&self) -> io::Result<()> {
        let setting = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")?;
        let room = setting.trim().parse().ok().filter(|&room: &u64| room <= QUEUED_EVENTS);
        let room = room.ok_or_else(|| {
            io::Error::other(format!("lower fs.inotify.max_queued_events to {QUEUED_EVENTS}"))
        })?;
        let scratch = memfd_create("overflow", MemfdFlags::CLOEXEC)?;
        let mask = WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE;
        let watch = inotify::add_watch(&self.instance, place_of(&scratch), mask)?;
        // Each round raises two events, which differ and so are not merged.
        let raise = |rounds| -> io::Result<u64> {
            (0..rounds).try_for_each(|_| File::open(place_of(&scratch)).map(drop))?;
            Ok(rustix::io::ioctl_fionread(&self.instance)?)
        };
        let (mut before, mut queued) = (0, raise(room / 2)?);
        // A fork in another thread puts a close off, and two opens merge. Only a full queue stops growing.
        while queued > before {
            (before, queued) = (queued, raise(FURTHER_ROUNDS)?);
        }
        inotify::remove_watch(&self.instance, watch)?;
        if queued <= room * EVENT_BYTES {
            return Err(io::Error::other("the kernel raises no events for a memfd"));
        }
        rustix::io::read(&self.instance, &mut vec![0; (queued - EVENT_BYTES) as usize][..])?;
        Ok(())
    }
}

/// Raises `IN_MODIFY` on a regular file, by setting its time to what it is.
fn touch(file: &OwnedFd) -> io::Result<()> {
    let place = place_of(file);
    let now = place.metadata()?;
    if !now.is_file() {
        return Err(Errno::EINVAL.into());
    }
    File::open(place)?.set_modified(now.modified()?)
}
