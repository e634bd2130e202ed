//! Finding a path to each file that inotify watches. The kernel keeps only the inode, and opening a
//! file by that takes privilege.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::procfs;

/// Directory entries that each of a search's three rounds goes through.
const ROUND_ENTRIES: usize = 100_000;
/// How soon a search that has failed is repeated.
const RETRY: Duration = Duration::from_secs(60);
/// The most inodes that are remembered from one image to the next.
const REMEMBERED: usize = 65_536;

/// The device of a file system, and an inode's number there.
pub type Inode = (u64, u64);

#[derive(Default)]
pub struct WatchedPaths {
    /// `None` stands for a search that has failed.
    known: HashMap<Inode, Option<Found>>,
    last_search: Option<Instant>,
}

#[derive(Clone)]
struct Found {
    path: PathBuf,
    /// As `stat` gives it.
    device: u64,
}

struct Search {
    pid: Pid,
    /// By the inode's number, the devices on which it is still looked for.
    missing: HashMap<u64, HashSet<u64>>,
    found: HashMap<Inode, Found>,
}

impl WatchedPaths {
    /// The paths are the process's own, and in the order of `inodes`.
    pub fn find(&mut self, pid: Pid, inodes: &[Inode]) -> Vec<Option<PathBuf>> {
        if self.known.len() > REMEMBERED {
            self.known.clear();
        }
        let mut search = Search { pid, missing: HashMap::new(), found: HashMap::new() };
        let mut is_worth_a_search = self.last_search.is_none_or(|last| last.elapsed() > RETRY);
        for &(device, number) in inodes {
            let known = self.known.get(&(device, number));
            let still_leads_there = |found: &Found| {
                let file = search.inside(&found.path).symlink_metadata();
                file.is_ok_and(|file| (file.dev(), file.ino()) == (found.device, number))
            };
            if !known.is_some_and(|known| known.as_ref().is_some_and(still_leads_there)) {
                is_worth_a_search |= !matches!(known, Some(None));
                search.missing.entry(number).or_default().insert(device);
                self.known.insert((device, number), None);
            }
        }
        if !search.missing.is_empty() {
            let watched = inodes.iter().filter_map(|inode| Some(self.known[inode].clone()?.path));
            search.run(watched.collect(), is_worth_a_search);
            self.last_search = is_worth_a_search.then(Instant::now).or(self.last_search);
        }
        self.known.extend(search.found.into_iter().map(|(inode, found)| (inode, Some(found))));
        inodes.iter().map(|inode| Some(self.known[inode].clone()?.path)).collect()
    }
}

impl Search {
    fn inside(&self, path: &Path) -> PathBuf {
        procfs::inside(self.pid, path.as_os_str())
    }

    /// Tries the paths that the process is known to use. If it `goes_on`, it then searches below
    /// them, around them, and from the top of the file system.
    fn run(&mut self, watched: Vec<PathBuf>, goes_on: bool) {
        let used = self.used_paths();
        let above = Vec::from_iter(used.iter().flat_map(|path| path.ancestors().skip(1)));
        for path in used.iter().map(PathBuf::as_path).chain(above.iter().copied()) {
            self.try_path(path);
        }
        if !goes_on {
            return;
        }
        let below = watched.iter().chain(&used).map(PathBuf::as_path);
        let parents = watched.iter().chain(&used).filter_map(|path| path.parent());
        let around = parents.chain(["/tmp".as_ref()]).filter(|path| path.parent().is_some());
        let tops = self.mount_points();
        for starts in [
            Vec::from_iter(below.filter(|path| path.parent().is_some())),
            around.collect(),
            tops.iter().map(PathBuf::as_path).collect(),
        ] {
            self.go_through(&starts);
        }
    }

    /// Its directory, its open files, its arguments, and its temporary directory.
    fn used_paths(&self) -> Vec<PathBuf> {
        let pid = self.pid;
        let directory = PathBuf::from(procfs::link(pid, "cwd").unwrap_or_default());
        let numbers = procfs::numbers(pid, "fd").unwrap_or_default();
        let open = numbers.iter().filter_map(|it| procfs::link(pid, &format!("fd/{it}")).ok());
        let [arguments, variables] =
            ["cmdline", "environ"].map(|file| procfs::bytes(pid, file).unwrap_or_default());
        let variables = variables.split(|&byte| byte == 0);
        let words = (arguments.split(|&byte| byte == 0 || byte == b'=').skip(1))
            .chain(variables.filter_map(|variable| variable.strip_prefix(b"TMPDIR=")));
        // An image has each path with no link in it.
        let named =
            words.filter_map(|word| directory.join(OsStr::from_bytes(word)).canonicalize().ok());
        let all = [directory.clone()].into_iter().chain(named).chain(open.map(PathBuf::from));
        all.filter(|path| path.is_absolute()).collect()
    }

    /// Of the file systems that hold what is missing.
    fn mount_points(&self) -> Vec<PathBuf> {
        let devices = self.missing.values().flatten();
        let devices: HashSet<String> =
            devices.map(|&it| format!("{}:{}", libc::major(it), libc::minor(it))).collect();
        let mounts = procfs::text(self.pid, "mountinfo").unwrap_or_default();
        let point = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, _, device, _, point, ..] if devices.contains(device) => Some(point.into()),
            _ => None,
        };
        mounts.lines().filter_map(point).collect()
    }

    /// Breadth first, but a watched directory's entries come next, as they are often watched too.
    /// It crosses no mount point, behind which a server may hang.
    fn go_through(&mut self, starts: &[&Path]) {
        let device_of = |search: &Self, path: &Path| {
            Some(search.inside(path).symlink_metadata().ok().filter(|it| it.is_dir())?.dev())
        };
        let starts = starts.iter().filter_map(|&it| Some((it.to_owned(), device_of(self, it)?)));
        let (mut queue, mut listed) = (VecDeque::from_iter(starts), HashSet::new());
        let mut entries_left = ROUND_ENTRIES;
        while let Some((directory, device)) = queue.pop_front() {
            if self.missing.is_empty() || entries_left == 0 {
                return;
            } else if device_of(self, &directory) != Some(device)
                || !listed.insert(directory.clone())
            {
                continue;
            }
            let entries = self.inside(&directory).read_dir().into_iter().flatten().flatten();
            for entry in entries.take(entries_left) {
                entries_left -= 1;
                let path = directory.join(entry.file_name());
                let is_watched = self.missing.contains_key(&entry.ino()) && self.try_path(&path);
                match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    true if is_watched => queue.push_front((path, device)),
                    true => queue.push_back((path, device)),
                    false => {}
                }
            }
        }
    }

    /// Notes the path if it leads to a missing inode.
    fn try_path(&mut self, path: &Path) -> bool {
        let place = self.inside(path);
        let Ok(file) = place.symlink_metadata() else { return false };
        let Some(devices) = self.missing.get_mut(&file.ino()) else { return false };
        let device = Some(file.dev()).filter(|it| devices.contains(it));
        let Some(device) = device.or_else(|| device_for_inotify(&place)) else { return false };
        if !devices.remove(&device) {
            return false;
        } else if devices.is_empty() {
            self.missing.remove(&file.ino());
        }
        self.found.insert((device, file.ino()), Found { path: path.into(), device: file.dev() });
        true
    }
}

/// On Btrfs and overlays, `stat` names another device than inotify does. A watch of ours shows which.
fn device_for_inotify(place: &Path) -> Option<u64> {
    let instance = inotify::init(CreateFlags::CLOEXEC).ok()?;
    inotify::add_watch(&instance, place, WatchFlags::DELETE_SELF | WatchFlags::DONT_FOLLOW).ok()?;
    let info = procfs::text(Pid::this(), &format!("fdinfo/{}", instance.as_raw_fd())).ok()?;
    Some(super::inotify::marks(&info).ok()?.first()?.inode.0)
}
