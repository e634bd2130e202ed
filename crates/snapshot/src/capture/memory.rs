//! Which of a process's memory goes into an image, and reading it.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::Path;

use cmde_protocol::pool::Buffer;
use nix::unistd::Pid;
use rustix::fs::SeekFrom;

use super::files::{Inventory, is_removed};
use super::{UsedFile, Witness};
use crate::description::{Backing, Blob, Object, PAGE_BYTES, Region, length};
use crate::pages::{PAGE, Pages, Space, Version, Window};
use crate::procfs::{self, Area};
use crate::tracee::Tracee;
use crate::{CHUNK_BYTES, Context, Error, History, ProcessTree, unsupported};

const WINDOW_BYTES: u64 = CHUNK_BYTES as u64;
/// In `pagemap`: in memory, or in swap.
const PRESENT: u64 = 0b11 << 62;
/// The flags in `smaps` that keep memory from a child, with the advice that lifts and sets each.
const HINDRANCES: [(&str, [i32; 2]); 2] = [
    ("dc", [libc::MADV_DOFORK, libc::MADV_DONTFORK]),
    ("wf", [libc::MADV_KEEPONFORK, libc::MADV_WIPEONFORK]),
];

/// Private memory whose contents are saved.
pub struct Source(Area, Option<Version>);

pub struct BlobSource {
    pub blob: Blob,
    pub file: Option<File>,
    /// Without a descriptor, it is reached through these.
    pub mappings: Vec<(Tracee, Area)>,
}

fn shows_a_file(area: &Area) -> bool {
    area.file.1 != 0
}

/// If the area's name still leads to its file. Some file systems show another device in the map.
fn named_file(pid: Pid, name: &OsStr, area: &Area) -> Option<Metadata> {
    let file = std::fs::metadata(procfs::inside(pid, name)).ok();
    file.filter(|file| file.is_file() && file.ino() == area.file.1)
}

/// A named semaphore is mapped under a name that it has lost since.
fn semaphore_name(pid: Pid, area: &Area) -> Option<OsString> {
    const DIRECTORY: &str = "/dev/shm";
    if !Path::new(&area.name).starts_with(DIRECTORY) {
        return None;
    }
    let entries = procfs::inside(pid, DIRECTORY.as_ref()).read_dir().ok()?;
    let entry = entries.flatten().find(|entry| entry.ino() == area.file.1)?;
    Some(Path::new(DIRECTORY).join(entry.file_name()).into())
}

impl Source {
    pub fn hindrances(&self) -> Vec<(Range<u64>, [i32; 2])> {
        let set = HINDRANCES.iter().filter(|(flag, _)| self.0.has_flag(flag));
        set.map(|(_, advice)| (self.0.range.clone(), *advice)).collect()
    }

    /// What is only read is cut from its own start, so that a library gives the same chunks wherever
    /// it is. The rest is cut by address, so that its windows stay while it grows.
    fn windows(&self) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = self.0.range;
        let is_fixed = shows_a_file(&self.0) && self.0.protection & libc::PROT_WRITE == 0;
        let origin = if is_fixed { start } else { start - start % WINDOW_BYTES };
        (origin..end)
            .step_by(CHUNK_BYTES)
            .map(move |from| from.max(start)..end.min(from + WINDOW_BYTES))
    }
}

/// Reading `smaps` takes as long as a fork, so that is done before the pause. [`read`] finds out if a
/// flag has been set since.
pub fn areas(pid: Pid, foreseen: Option<Vec<Area>>) -> Result<Vec<Area>, Error> {
    let now = procfs::areas(pid, "maps")?;
    let is_plain = |area: &Area| {
        area.shared
            || area.has_flag("dp")
            || HINDRANCES.iter().all(|(flag, _)| !area.has_flag(flag))
    };
    let holds = |areas: &Vec<Area>| {
        areas.len() == now.len()
            && areas.iter().zip(&now).all(|(then, now)| then.is_like(now) && is_plain(then))
    };
    foreseen.filter(holds).map_or_else(|| procfs::areas(pid, "smaps"), Ok)
}

impl Inventory {
    pub fn region(
        &mut self,
        tree: &ProcessTree,
        tracee: Tracee,
        mut area: Area,
        is_of_a_library: bool,
    ) -> Result<(Region, Option<Source>), Error> {
        // The gaps between a library's parts are never read.
        if is_of_a_library && area.protection == 0 && !area.shared {
            area.file = (0, 0);
        }
        let backing = if area.is_kernels() {
            Backing::Kernel(area.name.to_string_lossy().into())
        } else if area.has_flag("io") || area.has_flag("pf") {
            return unsupported(format!("it has mapped the device {}", area.name.display()));
        } else if area.shared
            && let Some(object) = self.shared_object(tree, tracee, &area)?
        {
            let access = if area.has_flag("mw") { libc::O_RDWR } else { libc::O_RDONLY };
            Backing::Shared { object, offset: area.offset, access }
        } else if area.has_flag("gd") {
            Backing::Stack
        } else if shows_a_file(&area) && !is_of_a_library {
            Backing::Copy
        } else {
            Backing::Private
        };
        let advice = HINDRANCES.map(|(flag, advice)| (flag, advice[1])).into_iter();
        let advice = advice.chain([("hg", libc::MADV_HUGEPAGE), ("nh", libc::MADV_NOHUGEPAGE)]);
        // The kernel may drop a "dp" page at any time, so its user is ready for that.
        let has_contents = matches!(backing, Backing::Private | Backing::Copy | Backing::Stack)
            && !area.has_flag("dp");
        let advice =
            advice.filter(|(flag, _)| area.has_flag(flag)).map(|(_, advice)| advice).collect();
        let region =
            Region { range: area.range.clone(), protection: area.protection, advice, backing };
        let is_code = area.protection & libc::PROT_EXEC != 0;
        let file = is_code.then(|| named_file(tracee.tid, &area.name, &area)).flatten();
        let version = file.map(|file| (area.file, [file.ctime(), file.ctime_nsec()]));
        Ok((region, has_contents.then_some(Source(area, version))))
    }

    /// `None` for a file that nobody writes, of which the image keeps a copy.
    fn shared_object(
        &mut self,
        tree: &ProcessTree,
        tracee: Tracee,
        area: &Area,
    ) -> Result<Option<Object>, Error> {
        const INSTALLED: [&str; 4] = ["/usr/", "/lib", "/etc/", "/opt/"];
        let is_deleted = area.name.as_bytes().ends_with(b" (deleted)");
        let semaphore = is_deleted.then(|| semaphore_name(tracee.tid, area)).flatten();
        let path = semaphore.unwrap_or(area.name.clone());
        let (name, may_write) = (path.as_bytes(), area.has_flag("mw"));
        let refusal = || unsupported(format!("it shares memory with {}", area.name.display()));
        if let Some(&number) = tree.given.get(&area.file) {
            return Ok(Some(Object::Given(number)));
        } else if name.starts_with(b"/SYSV") {
            return refusal();
        } else if is_removed(&path) || name.starts_with(b"[anon_shmem") {
            if !self.objects.contains_key(&area.file) && may_write {
                self.add_blob(area.file, Blob { bytes: 0, directory: None }, None);
            }
            let Some(&Object::Blob(index)) = self.objects.get(&area.file) else { return Ok(None) };
            let source = &mut self.blobs[index];
            if source.file.is_none() {
                source.blob.bytes = source.blob.bytes.max(area.offset + length(&area.range));
                source.mappings.push((tracee, area.clone()));
            }
            return Ok(Some(Object::Blob(index)));
        }
        let id = named_file(tracee.tid, &path, area).map(|file| (file.dev(), file.ino()));
        let is_installed = INSTALLED.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        match id {
            Some(_) if self.follows_files && (may_write || !is_installed) => {
                self.used.push(UsedFile {
                    path: path.clone().into(),
                    process: tracee.tid.as_raw(),
                    reads: true,
                    writes: may_write,
                    mapped: may_write.then(|| area.offset..area.offset + length(&area.range)),
                });
                Ok(Some(Object::Path(path)))
            }
            _ if may_write || id.is_some_and(|id| self.objects.contains_key(&id)) => refusal(),
            _ => Ok(None),
        }
    }
}

fn open(pid: Pid, name: &str) -> Result<File, Error> {
    File::open(format!("/proc/{pid}/{name}")).doing("opening the process's memory")
}

/// Reads a stopped process, a window at a time.
pub fn read(
    tracee: Tracee,
    space: Space,
    sources: &[Source],
    history: &mut History,
    witness: &mut impl Witness,
) -> Result<(), Error> {
    let (pagemap, memory) = (open(tracee.tid, "pagemap")?, open(tracee.tid, "mem")?);
    let copied = procfs::areas(tracee.tid, "smaps")?;
    for source @ Source(area, version) in sources {
        let copy = copied.get(copied.partition_point(|copy| copy.range.end <= area.range.start));
        let is_whole = |copy: &&Area| {
            copy.range.start <= area.range.start
                && area.range.end <= copy.range.end
                && !copy.has_flag("wf")
        };
        let Some(copy) = copy.filter(is_whole) else {
            return Err(Error::NotNow("its memory map is changing"));
        };
        if !copy.has_own_pages && !shows_a_file(area) {
            continue;
        }
        let version = version.filter(|_| !copy.has_own_pages);
        for range in source.windows() {
            let window = Window { space, start: range.start };
            let code = version.map(|version| {
                (version, area.offset + (range.start - area.range.start), length(&range))
            });
            if let Some(layers) = code.and_then(|code| history.recall(window, code)) {
                layers.into_iter().try_for_each(|layer| witness.take(layer, None))?;
                continue;
            }
            let mut entries = vec![PRESENT; length(&range) as usize / PAGE];
            // Untouched pages are zero in anonymous memory, and out of reach where nothing may be read.
            if !shows_a_file(area) {
                let offset = range.start / PAGE_BYTES * size_of::<u64>() as u64;
                pagemap
                    .read_exact_at(bytemuck::cast_slice_mut(&mut entries), offset)
                    .map_err(|_| Error::Ended)?;
            }
            let pages: Pages =
                (0..entries.len()).filter(|&page| entries[page] & PRESENT != 0).collect();
            if pages == Pages::default() {
                continue;
            }
            witness.before_reading()?;
            let mut buffer = Buffer::new(length(&range) as usize);
            for stretch in pages.stretches() {
                let address = range.start + stretch.start as u64;
                read_pages(&memory, address, &mut buffer.as_mut()[stretch])?;
            }
            let layers = history.store(window, code, pages, buffer);
            layers.into_iter().try_for_each(|(layer, chunk)| witness.take(layer, chunk))?;
        }
    }
    Ok(())
}

pub fn read_blob(
    tree: &mut ProcessTree,
    space: Space,
    source: &BlobSource,
    history: &mut History,
    witness: &mut impl Witness,
) -> Result<(), Error> {
    let (mut start, bytes) = (0, source.blob.bytes);
    let is_all_in_memory =
        std::fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() <= 1);
    let shows_a_disk = |area: &Area| {
        let name = area.name.as_bytes();
        !["/dev/zero ", "/memfd:", "[anon"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    while start < bytes {
        if let Some(file) = &source.file {
            match rustix::fs::seek(file, SeekFrom::Data(start)) {
                Err(rustix::io::Errno::NXIO) => break,
                found => start = found.map_or(start, |data| data - data % WINDOW_BYTES),
            }
        }
        let len = WINDOW_BYTES.min(bytes - start);
        witness.before_reading()?;
        let mut buffer = Buffer::new(len.next_multiple_of(PAGE_BYTES) as usize);
        buffer.as_mut().fill(0);
        if let Some(file) = &source.file {
            file.read_exact_at(&mut buffer.as_mut()[..len as usize], start)
                .doing("reading a scratch file")?;
        }
        for (tracee, area) in &source.mappings {
            let part = area.offset.max(start)..(area.offset + length(&area.range)).min(start + len);
            if part.is_empty() {
                continue;
            }
            let address = area.range.start + (part.start - area.offset);
            let mut is_there = [1u8; CHUNK_BYTES / PAGE];
            // Reading a page that was never touched would make it take room.
            if is_all_in_memory && !shows_a_disk(area) {
                is_there = tracee.ask(tree, libc::SYS_mincore, &[address, length(&part)], 2)?;
            }
            let pages: Pages = (0..length(&part) as usize / PAGE)
                .filter(|&page| is_there[page] & 1 == 1)
                .collect();
            let into = &mut buffer.as_mut()[(part.start - start) as usize..];
            for stretch in pages.stretches() {
                let memory = open(tracee.tid, "mem")?;
                read_pages(&memory, address + stretch.start as u64, &mut into[stretch])?;
            }
        }
        let pages = (0..buffer.as_ref().len() / PAGE).collect();
        let layers = history.store(Window { space, start }, None, pages, buffer);
        layers.into_iter().try_for_each(|(layer, chunk)| witness.take(layer, chunk))?;
        start += WINDOW_BYTES;
    }
    Ok(())
}

pub fn read_common(
    (file, part): super::Common,
    history: &mut History,
    witness: &mut impl Witness,
) -> Result<(), Error> {
    let mut next = part.start;
    loop {
        let start = match rustix::fs::seek(&file, SeekFrom::Data(next)) {
            Ok(data) if data < part.end => data - data % WINDOW_BYTES,
            Ok(_) | Err(rustix::io::Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error).doing("reading shared windows"),
        };
        witness.before_reading()?;
        let mut buffer = Buffer::new(CHUNK_BYTES);
        file.read_exact_at(buffer.as_mut(), start).doing("reading shared windows")?;
        let window = Window { space: Space::Common, start: start - part.start };
        let layers = history.store(window, None, (0..CHUNK_BYTES / PAGE).collect(), buffer);
        layers.into_iter().try_for_each(|(layer, chunk)| witness.take(layer, chunk))?;
        next = start + WINDOW_BYTES;
    }
}

/// From a process's `mem`, which also reaches pages that it may not read itself. `process_vm_readv`
/// would pin each page, and so have a copy made of one that the process and its copy still share.
fn read_pages(memory: &File, mut address: u64, mut bytes: &mut [u8]) -> Result<(), Error> {
    while !bytes.is_empty() {
        let len = match memory.read_at(bytes, address) {
            Ok(0) => return Err(Error::Ended),
            // Mapped past the end of its file.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                bytes[..PAGE].fill(0);
                PAGE
            }
            len => len.doing("reading memory")?,
        };
        (address, bytes) = (address + len as u64, &mut bytes[len..]);
    }
    Ok(())
}
