//! Which of a process's memory goes into an image, and reading it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::description::{Backing, CHUNK_BYTES, Extent, PAGE_BYTES, Region};
use crate::procfs::Area;
use crate::tracee::{SYSCALL_INSTRUCTION, Tracee};
use crate::{Context, Error, Process};

const PAGE: usize = PAGE_BYTES as usize;
/// In `pagemap`: in memory, or in swap.
const PRESENT: u64 = 0b11 << 62;

/// Memory whose contents are saved.
#[derive(Clone)]
pub struct Source {
    range: Range<u64>,
    /// Untouched pages are zero in anonymous memory, and out of reach where nothing may be read.
    only_present_pages: bool,
    /// A copy of the process lacks it or shares it.
    pub needs_the_pause: bool,
}

pub fn classify(process: &Process, area: &Area) -> Result<(Region, Option<Source>), Error> {
    let backing = if area.is_kernels() {
        Backing::Kernel(area.name.clone())
    } else if let Some(&number) = process.given.get(&area.file) {
        Backing::Given { number, offset: area.offset }
    } else if area.shared && area.name == "/dev/zero (deleted)" {
        Backing::SharedAnonymous
    } else if area.has_flag("io") || area.has_flag("pf") || (area.shared && area.has_flag("mw")) {
        return Err(Error::Unsupported(format!("it shares memory with {}", area.name)));
    } else if area.has_flag("gd") {
        Backing::Stack
    } else {
        Backing::Private
    };
    let advice =
        [("dc", libc::MADV_DONTFORK), ("wf", libc::MADV_WIPEONFORK), ("hg", libc::MADV_HUGEPAGE)];
    let shows_a_file = area.file.1 != 0 && (area.protection != 0 || area.shared);
    let source = Source {
        range: area.range.clone(),
        only_present_pages: !shows_a_file,
        needs_the_pause: area.shared || area.has_flag("dc") || area.has_flag("wf"),
    };
    let has_contents = match backing {
        Backing::Kernel(_) | Backing::Given { .. } => false,
        _ => area.has_own_pages || shows_a_file,
    };
    let region = Region {
        range: area.range.clone(),
        protection: area.protection,
        advice: advice
            .iter()
            .filter(|(flag, _)| area.has_flag(flag))
            .map(|(_, advice)| *advice)
            .collect(),
        backing,
    };
    Ok((region, has_contents.then_some(source)))
}

/// The vdso's text, and the address of a `syscall` instruction in it.
pub fn vdso(tid: nix::unistd::Pid, areas: &[Area]) -> Result<(Vec<u8>, u64), Error> {
    let missing = || Error::Unsupported("this kernel gives processes no vdso".into());
    let range = &areas.iter().find(|area| area.name == "[vdso]").ok_or_else(missing)?.range;
    let mut text = vec![0; (range.end - range.start) as usize];
    Tracee { tid, gadget: 0 }.read_into(range.start, &mut text)?;
    let offset =
        text.windows(2).position(|pair| pair == SYSCALL_INSTRUCTION).ok_or_else(missing)?;
    Ok((text, range.start + offset as u64))
}

/// Reads the memory of a stopped process, a chunk at a time.
pub struct Reader {
    tracee: Tracee,
    pagemap: File,
    mem: File,
    /// In descending order, so that the next is last.
    sources: Vec<Source>,
}

impl Reader {
    pub fn new(tracee: Tracee, mut sources: Vec<Source>) -> Result<Self, Error> {
        let open = |name| {
            File::open(format!("/proc/{}/{name}", tracee.tid)).doing("opening the process's memory")
        };
        sources.reverse();
        Ok(Self { tracee, pagemap: open("pagemap")?, mem: open("mem")?, sources })
    }

    /// Fills the front of `chunk` with the next window's pages that are not all zero.
    pub fn next_chunk(&mut self, chunk: &mut [u8; CHUNK_BYTES]) -> Result<Option<Extent>, Error> {
        while let Some(first) = self.sources.last() {
            let window = first.range.start & !(CHUNK_BYTES as u64 - 1);
            let window_end = window + CHUNK_BYTES as u64;
            let mut wanted = Extent::empty(window);
            while let Some(mut source) =
                self.sources.pop_if(|source| source.range.start < window_end)
            {
                self.select(
                    &source,
                    source.range.start..source.range.end.min(window_end),
                    &mut wanted,
                )?;
                source.range.start = window_end;
                if !source.range.is_empty() {
                    self.sources.push(source);
                }
            }
            let extent = self.read(&wanted, chunk)?;
            if extent.bytes() > 0 {
                return Ok(Some(extent));
            }
        }
        Ok(None)
    }

    fn select(&self, source: &Source, range: Range<u64>, wanted: &mut Extent) -> Result<(), Error> {
        let mut entries = vec![PRESENT; ((range.end - range.start) / PAGE_BYTES) as usize];
        if source.only_present_pages {
            let offset = range.start / PAGE_BYTES * size_of::<u64>() as u64;
            self.pagemap
                .read_exact_at(bytemuck::cast_slice_mut(&mut entries), offset)
                .doing("reading the page map")?;
        }
        for (address, entry) in range.step_by(PAGE).zip(entries) {
            if entry & PRESENT != 0 {
                wanted.add(address);
            }
        }
        Ok(())
    }

    fn read(&self, wanted: &Extent, chunk: &mut [u8]) -> Result<Extent, Error> {
        let mut extent = Extent::empty(wanted.window);
        let mut filled = 0;
        for stretch in wanted.stretches() {
            let start = filled;
            let bytes = &mut chunk[start..start + (stretch.end - stretch.start) as usize];
            if self.tracee.read_into(stretch.start, bytes).is_err() {
                self.read_with_force(stretch.start, bytes)?;
            }
            for (address, from) in stretch.step_by(PAGE).zip((start..).step_by(PAGE)) {
                if chunk[from..from + PAGE] != [0; PAGE] {
                    if from != filled {
                        chunk.copy_within(from..from + PAGE, filled);
                    }
                    extent.add(address);
                    filled += PAGE;
                }
            }
        }
        Ok(extent)
    }

    /// Reaches pages that the process itself may not read.
    fn read_with_force(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        for (page, address) in bytes.chunks_mut(PAGE).zip((address..).step_by(PAGE)) {
            match self.mem.read_at(page, address) {
                Ok(PAGE) => {}
                Ok(_) => return Err(Error::Ended),
                // Mapped past the end of its file.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => page.fill(0),
                Err(error) => return Err(error).doing("reading memory"),
            }
        }
        Ok(())
    }
}
