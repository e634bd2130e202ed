//! Writes the image of one process as the directory that `criu dump` would have made.

mod core;
mod files;
mod message;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::description::{
    Backing, Description, Object, OpenFile, PAGE_BYTES, Program, Region, length,
};
use crate::pages::Space;
use crate::{Context, Error, Layer, unsupported};
use files::Table;
use message::{Message, numbers};

const ACTION: &str = "writing the export";
const IMAGE_VERSION: u64 = 2;
/// CRIU has room for no more of the auxiliary vector.
const AUXV_WORDS: usize = 44;
const PAGE_IS_PRESENT: u64 = 4;
/// The kinds of area.
const REGULAR: u64 = 1;
const VDSO: u64 = 1 << 3;
const SHARED_FILE: u64 = 1 << 7;
const ANONYMOUS: u64 = 1 << 9;
const VVAR: u64 = 1 << 12;

/// An export that has all but the contents of memory.
pub struct Export {
    directory: PathBuf,
    pages: File,
    /// For the address of each stretch of pages, its place in that file.
    offsets: BTreeMap<u64, u64>,
}

impl Export {
    /// `directory` is absolute, and empty.
    pub fn begin(
        description: &Description,
        layers: &[Layer],
        directory: &Path,
    ) -> Result<Self, Error> {
        let ([process], Some((_, program))) =
            (&description.processes[..], description.programs().next())
        else {
            return unsupported(format!(
                "it has {} processes, and cmde exports only one: start the program without a wrapper",
                description.processes.len()
            ));
        };
        let mut table = Table { directory, entries: Vec::new() };
        let descriptors = table.add_descriptors(description)?;
        let memory = memory_map(program, &mut table)?;
        let places = [program.directory.as_os_str(), "/".as_ref()]
            .map(|path| table.add_path(path, libc::O_RDONLY, 0));
        let is_vdso = |region: &&Region| region.backing == Backing::Kernel("[vdso]".into());
        let vdso = program.regions.iter().find(is_vdso);
        let own = layers.iter().filter(|layer| layer.window.space == Space::Process(0));
        let mut stretches: Vec<Range<u64>> =
            own.flat_map(Layer::ranges).chain(vdso.map(|vdso| vdso.range.clone())).collect();
        stretches.sort_by_key(|stretch| stretch.start);
        let offsets = stretches.iter().scan(0, |offset, stretch| {
            Some((stretch.start, std::mem::replace(offset, *offset + length(stretch))))
        });
        let offsets: BTreeMap<u64, u64> = offsets.collect();
        let pages = stretches.iter().map(|stretch| {
            numbers([stretch.start, length(stretch) / PAGE_BYTES]).number(4, PAGE_IS_PRESENT)
        });

        let id = process.id as u64;
        // The first four differ from CRIU's own, and the namespaces are the same.
        let ids = |own| numbers([own, own, own, own, 1, 2, 3, 4, 5, 6, 7, 8]);
        let write = |name: &str, magic, entries| message::write(directory, name, magic, entries);
        let write_all = || -> io::Result<File> {
            let inventory = numbers([IMAGE_VERSION, 1]).part(3, ids(1)).number(4, 1).number(6, 0);
            write("inventory", message::INVENTORY, vec![inventory])?;
            let threads = program.threads.iter().map(|thread| thread.id as u64);
            write("pstree", message::PSTREE, vec![numbers([id, 0, id, id]).list(5, threads)])?;
            write(&format!("ids-{id}"), message::IDS, vec![ids(2)])?;
            for thread in &program.threads {
                let core = core::core(program, thread, thread.id == process.id);
                write(&format!("core-{}", thread.id), message::CORE, vec![core])?;
            }
            write(&format!("mm-{id}"), message::MM, vec![memory])?;
            let pagemap = [numbers([1])].into_iter().chain(pages).collect();
            write(&format!("pagemap-{id}"), message::PAGEMAP, pagemap)?;
            let file_system = numbers(places).number(3, program.umask.into());
            write(&format!("fs-{id}"), message::FS, vec![file_system])?;
            write("fdinfo-2", message::FDINFO, descriptors)?;
            write("files", message::FILES, table.entries)?;
            write("pipes-data", message::PIPES_DATA, files::pipe_contents(description).collect())?;
            for name in files::STREAMS {
                File::create(directory.join(name))?;
            }
            for (index, blob) in description.blobs.iter().enumerate() {
                File::create(files::blob_path(directory, index))?.set_len(blob.bytes)?;
            }
            let pages = File::create(directory.join("pages-1.img"))?;
            vdso.map_or(Ok(()), |vdso| {
                pages.write_all_at(&program.vdso, offsets[&vdso.range.start])
            })?;
            Ok(pages)
        };
        Ok(Self { pages: write_all().doing(ACTION)?, directory: directory.into(), offsets })
    }

    /// Puts a chunk of one of the layers in its place.
    pub fn fill(&self, layer: &Layer, chunk: &[u8]) -> Result<(), Error> {
        for (place, bytes) in layer.parts(chunk)? {
            match (layer.window.space, self.offsets.get(&place)) {
                (Space::Process(0), Some(&offset)) => {
                    self.pages.write_all_at(bytes, offset).doing(ACTION)?
                }
                (Space::Process(_), _) => return unsupported("a chunk belongs to no process"),
                (Space::Common, _) => return unsupported("it shares memory with other ranks"),
                (Space::Blob(blob), _) => {
                    let path = files::blob_path(&self.directory, blob);
                    let file = File::options().write(true).open(path).doing(ACTION)?;
                    let room = file.metadata().doing(ACTION)?.len().saturating_sub(place);
                    file.write_all_at(&bytes[..bytes.len().min(room as usize)], place)
                        .doing(ACTION)?
                }
            }
        }
        Ok(())
    }
}

fn memory_map(program: &Program, table: &mut Table) -> Result<Message, Error> {
    let mut regions: Vec<Region> = Vec::new();
    for region in &program.regions {
        let is_vvar = |region: &Region| matches!(&region.backing, Backing::Kernel(name) if name.starts_with("[vvar"));
        match regions.last_mut() {
            Some(last) if is_vvar(last) && is_vvar(region) => last.range.end = region.range.end,
            _ => regions.push(region.clone()),
        }
    }
    let mut areas = Vec::new();
    for Region { range, protection, backing, .. } in regions {
        const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let access = if let Backing::Shared { access, .. } = backing { access } else { 0 };
        let (offset, file, flags, kind) = match backing {
            Backing::Kernel(name) => {
                (0, 0, PRIVATE, ANONYMOUS | if name == "[vdso]" { VDSO } else { VVAR })
            }
            Backing::Stack => (0, 0, PRIVATE | libc::MAP_GROWSDOWN, ANONYMOUS),
            // With a blank mailbox, libmp leaves the program to itself.
            Backing::Private | Backing::Copy | Backing::Shared { object: Object::Given(_), .. } => {
                (0, 0, PRIVATE | libc::MAP_NORESERVE, ANONYMOUS)
            }
            Backing::Shared { object, offset, .. } => {
                let file = OpenFile { object, flags: access, offset: 0, fingerprint: None };
                let added = table.add_file(&file)?;
                (offset, added.map_or(0, |(_, id)| id), libc::MAP_SHARED, SHARED_FILE)
            }
        };
        let (protection, flags) = (protection as u64, flags as u64);
        let area =
            numbers([range.start, range.end, offset, file, protection, flags, REGULAR | kind]);
        areas.push(area.signed(8, -1).list(10, (file != 0).then_some(access as u64)));
    }
    // CRIU has the stack's start before the heap's two bounds, and Linux after them.
    let mut bounds = program.bounds;
    bounds[4..7].rotate_right(1);
    let executable = table.add_path(&program.executable, libc::O_RDONLY, 0);
    let auxv = program.auxv.chunks_exact(8).map(bytemuck::pod_read_unaligned).take(AUXV_WORDS);
    Ok(numbers(bounds).number(12, executable).list(13, auxv).parts(14, areas).number(15, 1))
}
