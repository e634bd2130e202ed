//! A bundle's archive. It is cut into chunks at files that are chosen by their names, so a change to one file leaves
//! most chunks as they were.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use cmde_protocol::limits::STAGED_BYTES;
use cmde_protocol::staging::CHUNK_BYTES;
use cmde_protocol::store::ChunkHash;
use tar::{Builder, EntryType, Header};

/// One file in so many begins a chunk.
const FILES_TO_A_CUT: u8 = 64;
pub const ENTRIES: usize = 1_000_000;

pub struct Packer {
    builder: Builder<File>,
    cuts: Vec<u64>,
    entries: usize,
}

pub struct Archive {
    file: File,
    /// From zero to its end.
    cuts: Vec<u64>,
}

impl Packer {
    pub fn new() -> io::Result<Self> {
        Ok(Self { builder: Builder::new(tempfile::tempfile()?), cuts: vec![0], entries: 0 })
    }

    fn header(
        &mut self,
        name: &Path,
        kind: EntryType,
        mode: u32,
        bytes: u64,
    ) -> io::Result<Header> {
        let place = self.builder.get_mut().stream_position()?;
        self.entries += 1;
        if self.entries > ENTRIES || place + bytes > STAGED_BYTES {
            return Err(io::Error::other(format!(
                "it is over the limit of {ENTRIES} files and {} GiB",
                STAGED_BYTES >> 30
            )));
        }
        let is_chosen = blake3::hash(name.as_os_str().as_encoded_bytes()).as_bytes()[0]
            .is_multiple_of(FILES_TO_A_CUT);
        self.cuts.extend((is_chosen || bytes >= CHUNK_BYTES as u64).then_some(place));
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(bytes);
        Ok(header)
    }

    pub fn add_directory(&mut self, name: &Path) -> io::Result<()> {
        let mut header = self.header(name, EntryType::Directory, 0o755, 0)?;
        self.builder.append_data(&mut header, name, io::empty())
    }

    pub fn add_link(&mut self, name: &Path, target: &Path) -> io::Result<()> {
        let mut header = self.header(name, EntryType::Symlink, 0o777, 0)?;
        self.builder.append_link(&mut header, name, target)
    }

    /// With `contents` in place of its own. It keeps its time, by which Python knows its compiled modules.
    pub fn add_file(
        &mut self,
        name: &Path,
        path: &Path,
        contents: Option<&[u8]>,
    ) -> io::Result<()> {
        let file = File::open(path)?;
        let facts = file.metadata()?;
        let bytes = contents.map_or(facts.len(), |contents| contents.len() as u64);
        let mut header = self.header(
            name,
            EntryType::Regular,
            if facts.mode() & 0o100 == 0 { 0o444 } else { 0o555 },
            bytes,
        )?;
        header.set_mtime(facts.mtime().max(0) as u64);
        match contents {
            Some(contents) => self.builder.append_data(&mut header, name, contents),
            None => self.builder.append_data(&mut header, name, file.take(bytes)),
        }
    }

    pub fn finish(mut self) -> io::Result<Archive> {
        let mut file = self.builder.into_inner()?;
        self.cuts.push(file.stream_position()?);
        Ok(Archive { file, cuts: self.cuts })
    }
}

impl Archive {
    pub(crate) fn bytes(&self) -> u64 {
        self.cuts.last().copied().unwrap_or(0)
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = io::Result<(ChunkHash, Bytes)>> {
        self.cuts.windows(2).flat_map(move |cuts| {
            (cuts[0]..cuts[1]).step_by(CHUNK_BYTES).map(move |start| {
                let mut chunk = vec![0; CHUNK_BYTES.min((cuts[1] - start) as usize)];
                self.file.read_exact_at(&mut chunk, start)?;
                Ok((blake3::hash(&chunk).into(), chunk.into()))
            })
        })
    }
}

/// Nothing is written outside `directory`, and no more than the archive holds.
pub fn unpack(archive: File, directory: &Path) -> io::Result<()> {
    std::fs::create_dir(directory)?;
    for (count, entry) in tar::Archive::new(io::BufReader::new(archive)).entries()?.enumerate() {
        let mut entry = entry?;
        let is_plain = matches!(
            entry.header().entry_type(),
            EntryType::Regular | EntryType::Directory | EntryType::Symlink
        );
        // Directories that no entry stands for would take room that nobody has counted.
        let has_a_place = directory.join(entry.path()?).parent().is_some_and(Path::is_dir);
        if count >= ENTRIES || !is_plain || !has_a_place || !entry.unpack_in(directory)? {
            return Err(io::Error::other("it holds what no bundle does"));
        }
    }
    Ok(())
}
