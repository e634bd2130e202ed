//! What a process tree has open, and whether that can be made again.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use xxhash_rust::xxh3::xxh3_64;

use super::memory::BlobSource;
use super::sockets::{self, Held};
use super::{inotify, objects};
use crate::description::{Blob, Descriptor, Fingerprint, Object, OpenFile, Pipe};
use crate::process_tree::FileId;
use crate::{Context, Error, ProcessTree, procfs, unsupported};

/// Devices with no state to lose.
pub const PLAIN_DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// A named file that the process tree has open, or shares a mapping of.
pub struct UsedFile {
    /// As the process with this id knows it.
    pub path: PathBuf,
    pub process: i32,
    pub reads: bool,
    pub writes: bool,
    /// The bytes that are mapped for writing.
    pub mapped: Option<Range<u64>>,
}

/// NFS gives such a name to a file that is removed while it is open.
fn is_silly_renamed(path: &Path) -> bool {
    let digits = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".nfs"));
    digits.is_some_and(|digits| digits.len() >= 16 && digits.iter().all(u8::is_ascii_hexdigit))
}

/// Whether the kernel's name for an open file is one that the program has removed.
pub fn is_removed(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b" (deleted)") || is_silly_renamed(name.as_ref())
}

enum Kind {
    Given(i32),
    Lent,
    Named,
    Unlinked,
    Pipe,
    Socket,
    Inotify,
    /// An eventfd or the like.
    Kernel,
}

struct Opening {
    pid: Pid,
    number: i32,
    file: usize,
}

#[derive(Default)]
pub struct Inventory {
    /// Whether the files that the process tree changes are taken back at a restore.
    pub follows_files: bool,
    /// Each process's memory map, from just before the pause.
    pub foreseen: HashMap<Pid, Vec<procfs::Area>>,
    pub files: Vec<OpenFile>,
    pub pipes: Vec<Pipe>,
    pub blobs: Vec<BlobSource>,
    pub used: Vec<UsedFile>,
    openings: HashMap<FileId, Vec<Opening>>,
    /// By their places in `files`.
    sockets: BTreeMap<usize, Held>,
    /// By process and descriptor.
    pub inotifies: HashMap<(Pid, i32), Object>,
    /// Pipes, blobs and written files.
    pub objects: HashMap<FileId, Object>,
}

/// Refuses a running process with something open that no image can hold. Its sockets are added to
/// `sockets`, since they can be judged only together with those of the other processes.
pub fn vet(tree: &mut ProcessTree, pid: Pid, sockets: &mut Vec<Held>) -> Result<(), Error> {
    procfs::numbers(pid, "fd")?.into_iter().try_for_each(|number| {
        let outcome = examine(tree, pid, number).and_then(|(kind, _, metadata)| match kind {
            Kind::Socket => {
                sockets.push(Held { pid, number, inode: metadata.ino() as u32 });
                Ok(())
            }
            Kind::Inotify => inotify::look_ahead(&mut tree.watched_paths, pid, number),
            _ => Ok(()),
        });
        match outcome {
            Err(refusal @ Error::Unsupported(_)) => Err(refusal),
            _ => Ok(()),
        }
    })
}

fn examine(tree: &ProcessTree, pid: Pid, number: i32) -> Result<(Kind, OsString, Metadata), Error> {
    let place = PathBuf::from(format!("/proc/{pid}/fd/{number}"));
    let metadata = std::fs::metadata(&place).doing("examining an open file")?;
    let path = procfs::link(pid, &format!("fd/{number}"))?;
    let (kind, name) = (metadata.file_type(), path.as_bytes());
    let refuse = |what| unsupported(format!("it has {what} open as descriptor {number}"));
    let is_kept = || tree.setting.journal.as_ref().is_some_and(|journal| journal.keeps(&place));
    let kind = match tree.given.get(&(metadata.dev(), metadata.ino())) {
        Some(&given) => Kind::Given(given),
        None if kind.is_socket() && tree.setting.lent.has((metadata.dev(), metadata.ino())) => {
            Kind::Lent
        }
        None if name.starts_with(b"socket:") => Kind::Socket,
        None if path == inotify::NAME => Kind::Inotify,
        None if name.starts_with(b"pipe:") => Kind::Pipe,
        None if objects::is_known(name) => Kind::Kernel,
        None if name.strip_prefix(b"/proc/").is_some_and(|rest| rest[0].is_ascii_digit()) => {
            return Err(Error::NotNow("it is reading about a process in /proc"));
        }
        None if kind.is_char_device() && PLAIN_DEVICES.iter().any(|device| path == *device) => {
            Kind::Named
        }
        None if kind.is_char_device() || kind.is_block_device() => {
            return refuse(format!("the device {}", path.display()));
        }
        None if !name.starts_with(b"/") => return refuse(path.display().to_string()),
        None if kind.is_file() && metadata.nlink() == 0 => Kind::Unlinked,
        None if kind.is_file()
            && is_removed(&path)
            && (is_silly_renamed(path.as_ref()) || is_kept()) =>
        {
            Kind::Unlinked
        }
        // It has lost the name that it was opened by, and has another.
        None if name.ends_with(b" (deleted)") => return refuse(path.display().to_string()),
        None if kind.is_file() || kind.is_dir() => Kind::Named,
        None => return refuse(path.display().to_string()),
    };
    Ok((kind, path, metadata))
}

impl Inventory {
    pub fn new(follows_files: bool, foreseen: HashMap<Pid, Vec<procfs::Area>>) -> Self {
        Self { follows_files, foreseen, ..Self::default() }
    }

    /// Comes after all [`Self::descriptors`], since sockets refer to one another.
    pub fn describe_sockets(&mut self, tree: &mut ProcessTree) -> Result<(), Error> {
        for (file, object) in sockets::describe(&self.sockets, &mut tree.peeked_sockets)? {
            self.files[file].object = object;
        }
        Ok(())
    }

    pub fn descriptors(&mut self, tree: &ProcessTree, pid: Pid) -> Result<Vec<Descriptor>, Error> {
        let mut descriptors = Vec::new();
        for number in procfs::numbers(pid, "fd")? {
            let (kind, path, metadata) = examine(tree, pid, number)?;
            if matches!(kind, Kind::Lent) {
                continue;
            }
            let info = procfs::text(pid, &format!("fdinfo/{number}"))?;
            let flags = procfs::field(&info, "flags", 8)? as i32;
            let id = (metadata.dev(), metadata.ino());
            let locks =
                if matches!(kind, Kind::Given(_)) { Vec::new() } else { objects::locks(&info)? };
            let mut earlier = self.openings.get(&id).into_iter().flatten();
            let is_it =
                |other: &&Opening| are_one_opening((other.pid, other.number), (pid, number));
            let file = match earlier.find(is_it) {
                Some(other) => other.file,
                None => {
                    let (flags, offset) =
                        (flags & !libc::O_CLOEXEC, procfs::field(&info, "pos", 10)?);
                    let place = PathBuf::from(format!("/proc/{pid}/fd/{number}"));
                    let object = Object::Path(path.clone());
                    let mut file = OpenFile { object, flags, offset, fingerprint: None };
                    match kind {
                        Kind::Given(given) => file.object = Object::Given(given),
                        // That takes no right to the contents, which would go into the image.
                        Kind::Unlinked if flags & libc::O_PATH != 0 => {
                            let path = path.display();
                            return unsupported(format!("it holds {path} by its path alone"));
                        }
                        Kind::Kernel => {
                            file.object = objects::describe(pid, path.as_bytes(), &info)?
                        }
                        Kind::Inotify => {
                            let noted = self.inotifies.remove(&(pid, number));
                            file.object = noted.ok_or(Error::NotNow("its files are changing"))?
                        }
                        Kind::Socket => {
                            let held = Held { pid, number, inode: metadata.ino() as u32 };
                            self.sockets.insert(self.files.len(), held);
                        }
                        Kind::Pipe => file.object = self.pipe(id, &place)?,
                        Kind::Unlinked => {
                            file.object = self.unlinked(id, &place, path.as_ref(), &metadata)?
                        }
                        Kind::Named if metadata.is_file() => {
                            let access = flags & libc::O_ACCMODE;
                            let (reads, writes) =
                                (access != libc::O_WRONLY, access != libc::O_RDONLY);
                            if writes {
                                file.fingerprint = Some(fingerprint(&place, offset)?);
                                self.objects.insert(id, file.object.clone());
                            }
                            let (path, process) = (path.into(), pid.as_raw());
                            self.used.push(UsedFile { path, process, reads, writes, mapped: None });
                        }
                        Kind::Named | Kind::Lent => {}
                    }
                    self.files.push(file);
                    let file = self.files.len() - 1;
                    self.openings.entry(id).or_default().push(Opening { pid, number, file });
                    file
                }
            };
            let close_on_exec = flags & libc::O_CLOEXEC != 0;
            descriptors.push(Descriptor { number, close_on_exec, file, locks });
        }
        Ok(descriptors)
    }

    fn pipe(&mut self, id: FileId, place: &Path) -> Result<Object, Error> {
        if !self.objects.contains_key(&id) {
            self.objects.insert(id, Object::Pipe(self.pipes.len()));
            self.pipes.push(objects::pipe(place).doing("looking into a pipe")?);
        }
        Ok(self.objects[&id].clone())
    }

    fn unlinked(
        &mut self,
        id: FileId,
        place: &Path,
        path: &Path,
        metadata: &Metadata,
    ) -> Result<Object, Error> {
        if !self.objects.contains_key(&id) {
            let is_on_disk = !path.as_os_str().as_bytes().starts_with(b"/memfd:");
            let directory = path.parent().filter(|_| is_on_disk).map(OsString::from);
            let file = File::open(place).doing("reading a scratch file")?;
            self.add_blob(id, Blob { bytes: metadata.len(), directory }, Some(file));
        }
        Ok(self.objects[&id].clone())
    }

    pub fn add_blob(&mut self, id: FileId, blob: Blob, file: Option<File>) {
        self.objects.insert(id, Object::Blob(self.blobs.len()));
        self.blobs.push(BlobSource { blob, file, mappings: Vec::new() });
    }
}

/// Tells a file from one that has since been given its name, or that has been written afresh: by
/// its inode, and by what stands at its start and just before `offset`.
pub fn fingerprint(place: &Path, offset: u64) -> Result<Fingerprint, Error> {
    const SAMPLE_BYTES: u64 = 64 * 1024;
    let sample = || -> std::io::Result<Fingerprint> {
        let mut file = File::open(place)?;
        let (len, mut bytes) = (offset.min(SAMPLE_BYTES), Vec::new());
        for start in [0, offset - len] {
            file.seek(SeekFrom::Start(start))?;
            (&file).take(len).read_to_end(&mut bytes)?;
        }
        Ok(Fingerprint { inode: file.metadata()?.ino(), sample: xxh3_64(&bytes) })
    };
    sample().doing("reading a file that it writes")
}

fn are_one_opening(first: (Pid, i32), second: (Pid, i32)) -> bool {
    const KCMP_FILE: i64 = 0;
    let [a, b, c, d] = [first.0.as_raw(), second.0.as_raw(), first.1, second.1].map(i64::from);
    // SAFETY: the call takes no pointers.
    match unsafe { libc::syscall(libc::SYS_kcmp, a, b, KCMP_FILE, c, d) } {
        // Where the call is forbidden, the same offset, flags and contents are the best sign there is.
        -1 => {
            let signs = |(pid, number)| {
                let info = procfs::text(pid, &format!("fdinfo/{number}")).unwrap_or_default();
                let flags = procfs::field(&info, "flags", 8).unwrap_or(0) & !libc::O_CLOEXEC as u64;
                let rest: String = info.lines().filter(|line| !line.starts_with("flags")).collect();
                (flags, rest, procfs::link(pid, &format!("fd/{number}")).ok())
            };
            signs(first) == signs(second)
        }
        order => order == 0,
    }
}
