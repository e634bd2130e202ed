//! The state of an inotify instance.

use std::collections::HashMap;

use nix::unistd::Pid;

use super::watched_paths::{Inode, WatchedPaths};
use crate::description::Object;
use crate::freeze::Frozen;
use crate::inotify::{InotifyWatch, ignores_readers, stamp};
use crate::tracee::Tracee;
use crate::vdso::Vdso;
use crate::{Context, Error, procfs, unsupported};

pub const NAME: &str = "anon_inode:inotify";
/// Of one instance. Each is examined during the pause.
const WATCHES: usize = 16_384;
const ACTION: &str = "examining an inotify instance";

pub struct Mark {
    number: i32,
    mask: u32,
    pub inode: Inode,
}

/// From the lines of an `fdinfo` like `inotify wd:1 ino:9e7e sdev:800013 mask:2 …`.
pub fn marks(info: &str) -> Result<Vec<Mark>, Error> {
    let parse = |line: &str| {
        let hex = |key| {
            u64::from_str_radix(line.split(' ').find_map(|word| word.strip_prefix(key))?, 16).ok()
        };
        // Inside the kernel, a device's minor number has 20 bits.
        let device = hex("sdev:")? as u32;
        let inode = (libc::makedev(device >> 20, device & 0xf_ffff), hex("ino:")?);
        Some(Mark { number: hex("wd:")? as i32, mask: hex("mask:")? as u32, inode })
    };
    let marks: Option<_> =
        info.lines().filter(|line| line.starts_with("inotify ")).map(parse).collect();
    marks.ok_or(nix::errno::Errno::EINVAL).doing(ACTION)
}

fn marks_of(pid: Pid, number: i32) -> Result<Vec<Mark>, Error> {
    let marks = marks(&procfs::text(pid, &format!("fdinfo/{number}"))?)?;
    if marks.len() > WATCHES {
        return unsupported(format!("its inotify has over {WATCHES} watches"));
    }
    Ok(marks)
}

/// Looks for the watched files while the process still runs, since a search can take long.
pub fn look_ahead(paths: &mut WatchedPaths, pid: Pid, number: i32) -> Result<(), Error> {
    paths.find(pid, &Vec::from_iter(marks_of(pid, number)?.iter().map(|mark| mark.inode)));
    Ok(())
}

fn watches(paths: &mut WatchedPaths, pid: Pid, number: i32) -> Result<Vec<InotifyWatch>, Error> {
    let marks = marks_of(pid, number)?;
    let found = paths.find(pid, &Vec::from_iter(marks.iter().map(|mark| mark.inode)));
    let may_be_listed = ignores_readers(marks.iter().map(|mark| mark.mask));
    let watches = marks.iter().zip(found).map(|(&Mark { number, mask, inode }, path)| {
        let Some(path) = path else {
            return unsupported(format!(
                "its inotify watches inode {}, to which no path was found: keep that file or its directory open",
                inode.1
            ));
        };
        let place = procfs::inside(pid, path.as_os_str());
        let file = place.symlink_metadata().map_err(|_| Error::NotNow("a watched file is moving"))?;
        let stamp = Some(stamp(&place, &file, mask, may_be_listed));
        Ok(InotifyWatch { number, mask, path: path.into(), stamp })
    });
    watches.collect()
}

impl Frozen<'_> {
    /// All instances, by process and descriptor.
    pub(super) fn describe_inotifies(&mut self) -> Result<HashMap<(Pid, i32), Object>, Error> {
        let mut all = HashMap::new();
        for pid in self.running() {
            for number in procfs::numbers(pid, "fd")? {
                if procfs::link(pid, &format!("fd/{number}"))? != NAME {
                    continue;
                }
                let watches = watches(&mut self.tree.watched_paths, pid, number);
                // After the stamps, so that a change is either read by the program or not in them.
                if self.queued_bytes(pid, number)? > 0 {
                    // Events can be neither looked at nor put back.
                    return Err(Error::NotNow("its inotify has events that it has yet to read"));
                }
                all.insert((pid, number), Object::Inotify(watches?));
            }
        }
        Ok(all)
    }

    /// The process itself is made to ask, since some containers forbid `pidfd_getfd`.
    fn queued_bytes(&mut self, pid: Pid, number: i32) -> Result<i32, Error> {
        let leader = self.threads.iter_mut().find(|thread| thread.tid == pid);
        leader.ok_or(Error::Ended)?.take_over()?;
        let gadget = Vdso::of(pid, &procfs::areas(pid, "maps")?)?.gadget;
        let arguments = [number as u64, libc::FIONREAD];
        Tracee { tid: pid, gadget }.ask(self.tree, libc::SYS_ioctl, &arguments, 2)
    }
}
