//! The undo log of one interval. After its mark come a [`Header`] and entries, each behind its length
//! and checksum, so that a writer may be killed at any moment.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use cmde_protocol::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::place::{Place, open_or_create, replace};
use crate::record::{Entry, Header, Record};
use crate::{system, unwatched};

/// The last byte is the format's version.
const MAGIC: [u8; 8] = *b"CMDEUND\x02";
const FRAME_BYTES: usize = 8;

/// What must reach the disk before a call may be made.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Durability {
    /// The cluster ends with this machine.
    Nothing,
    Undo,
    /// Another host may restore the rank alone.
    UndoAndUses,
}

pub struct Log {
    pub place: Place,
    pub number: u64,
    pub durability: Durability,
    /// Whose doing the next records tell of.
    pub is_of_mpi_io: bool,
    file: File,
    end: u64,
    /// The file of held bytes, and its end.
    held: Option<(File, u64)>,
    /// Entries that are written with the next one, or at the commit.
    deferred: Vec<u8>,
    needs_sync: bool,
    /// Set for a rank's first log, until it has anything that a loss of power must not take.
    is_tentative: bool,
}

fn frame(value: &impl Serialize, bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.extend([0; FRAME_BYTES]);
    codec::encode_into(value, bytes);
    let (frame, body) = bytes[start..].split_at_mut(FRAME_BYTES);
    let words = [body.len() as u32, crc32fast::hash(body)];
    frame.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
}

/// The length of the next frame's body.
fn body_bytes(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|len| u32::from_le_bytes(*len) as usize)
}

fn unframe<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (whole, rest) = bytes.split_at_checked(FRAME_BYTES + body_bytes(bytes)?)?;
    let (frame, body) = whole.split_at(FRAME_BYTES);
    let value =
        codec::decode(body).ok().filter(|_| frame[4..] == crc32fast::hash(body).to_le_bytes())?;
    *bytes = rest;
    Some(value)
}

fn damaged(place: &Place, number: u64) -> io::Error {
    let path = place.numbered("log", number);
    io::Error::other(format!("{} is damaged, or of a newer release", path.display()))
}

impl Log {
    /// An incarnation's first. A rank that ends without an image or a change to a file waits for no disk.
    pub fn begin(
        place: &Place,
        number: u64,
        durability: Durability,
        header: &Header,
    ) -> io::Result<Self> {
        if number == 1 && durability == Durability::Undo {
            let log = Self::create(place, number, Durability::Nothing, header, &[])?;
            return Ok(Self { durability, is_tentative: true, ..log });
        }
        (durability > Durability::Nothing).then(|| place.sync_beginnings()).transpose()?;
        Self::create(place, number, durability, header, &[])
    }

    /// Makes a tentative log as durable as any other.
    pub fn confirm(&mut self) -> io::Result<()> {
        self.is_tentative.then(|| self.place.sync_beginnings()).transpose()?;
        self.is_tentative = false;
        Ok(())
    }

    /// In place of any that has this number.
    pub fn create(
        place: &Place,
        number: u64,
        durability: Durability,
        header: &Header,
        entries: &[Entry],
    ) -> io::Result<Self> {
        let (path, mut bytes) = (place.numbered("log", number), MAGIC.to_vec());
        frame(header, &mut bytes);
        entries.iter().for_each(|entry| frame(entry, &mut bytes));
        replace(&path, &bytes, durability > Durability::Nothing)?;
        Ok(Self {
            place: place.clone(),
            number,
            durability,
            is_of_mpi_io: false,
            file: File::options().write(true).open(path)?,
            end: bytes.len() as u64,
            held: None,
            deferred: Vec::new(),
            needs_sync: false,
            is_tentative: false,
        })
    }

    pub fn add(&mut self, record: Record) -> io::Result<()> {
        let earlier = self.deferred.len();
        self.defer(record);
        self.flush().inspect_err(|_| self.deferred.truncate(earlier))
    }

    /// For a record that nothing depends on before the commit.
    pub fn defer(&mut self, record: Record) {
        self.needs_sync |= match record {
            // An undo does without these if the log is not whole.
            Record::Wrote(..) | Record::Put(..) | Record::Leaves(..) => false,
            Record::Answer { .. } | Record::Removed(_) => false,
            Record::Used { .. } | Record::Progress(_) => self.durability == Durability::UndoAndUses,
            Record::Released | Record::Sealed if self.is_tentative => false,
            _ => self.durability >= Durability::Undo,
        };
        frame(&Entry { is_of_mpi_io: self.is_of_mpi_io, record }, &mut self.deferred);
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file
            .write_all_at(&self.deferred, self.end)
            .inspect_err(|_| _ = self.file.set_len(self.end))?;
        self.end += self.deferred.len() as u64;
        self.deferred.clear();
        Ok(())
    }

    /// Copies bytes of `source` for a [`Record::Held`], and returns their offset.
    pub fn hold(&mut self, source: &File, range: Range<u64>) -> io::Result<u64> {
        let syncs = self.durability > Durability::Nothing;
        let (file, end) = match &mut self.held {
            Some(held) => held,
            none => {
                let file = open_or_create(&self.place.numbered("held", self.number))?;
                file.set_len(0)?;
                if syncs {
                    File::open(self.place.directory())?.sync_all()?;
                }
                none.insert((file, 0))
            }
        };
        let (offset, len) = (*end, range.end - range.start);
        system::copy(source, range, file, offset)
            .and_then(|()| file.set_len(offset + len))
            .and_then(|()| if syncs { file.sync_data() } else { Ok(()) })
            .inspect_err(|_| _ = file.set_len(offset))?;
        *end += len;
        Ok(offset)
    }

    /// Returns whether anything had to be made durable.
    pub fn commit(&mut self) -> io::Result<bool> {
        self.flush()?;
        self.needs_sync.then(|| self.confirm().and_then(|()| self.file.sync_data())).transpose()?;
        Ok(std::mem::take(&mut self.needs_sync))
    }

    /// Nothing that an undo needs is added after this.
    pub fn seal(&mut self) -> io::Result<()> {
        self.needs_sync |= self.durability > Durability::Nothing && !self.is_tentative;
        self.commit()?;
        self.add(Record::Sealed)?;
        self.commit().map(drop)
    }
}

/// A log as it is found.
pub struct Interval {
    pub place: Place,
    pub number: u64,
    pub header: Header,
}

impl Interval {
    /// Oldest first, without those that have been merged into another.
    pub fn all(place: &Place) -> io::Result<Vec<Self>> {
        let mut all: Vec<Self> = Vec::new();
        let numbers = place.numbers("log")?;
        for &number in &numbers {
            if all.last().is_some_and(|last| last.header.through >= number) {
                continue;
            }
            let mut file = File::open(place.numbered("log", number))?;
            let mut bytes = Vec::new();
            (&mut file).take((MAGIC.len() + FRAME_BYTES) as u64).read_to_end(&mut bytes)?;
            // A loss of power may leave this of a tentative log.
            if numbers == [1] && bytes.iter().all(|&byte| byte == 0) {
                break;
            }
            let len = bytes.strip_prefix(&MAGIC).and_then(body_bytes).unwrap_or(0);
            file.take(len as u64).read_to_end(&mut bytes)?;
            let header = bytes.strip_prefix(&MAGIC).and_then(|mut rest| unframe(&mut rest));
            let header = header.ok_or_else(|| damaged(place, number))?;
            all.push(Self { place: place.clone(), number, header });
        }
        Ok(all)
    }

    /// The place in `all` of the first that `is_wanted`, unless the rank has since gone back to before it.
    pub fn find(all: &[Self], is_wanted: impl Fn(&Header) -> bool) -> Option<usize> {
        let first = all.iter().position(|interval| is_wanted(&interval.header))?;
        let number = all[first].header.point.number;
        all[first..].iter().all(|later| later.header.point.number >= number).then_some(first)
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(fs::metadata(self.place.numbered("log", self.number))?.len())
    }

    /// Also returns whether they are all that were written.
    pub fn entries(&self) -> io::Result<(Vec<Entry>, bool)> {
        let bytes = fs::read(self.place.numbered("log", self.number))?;
        let mut rest = bytes.get(MAGIC.len()..).unwrap_or_default();
        unframe::<Header>(&mut rest).ok_or_else(|| damaged(&self.place, self.number))?;
        let mut entries = Vec::from_iter(std::iter::from_fn(|| unframe::<Entry>(&mut rest)));
        let is_sealed = entries.iter().any(|entry| matches!(entry.record, Record::Sealed));
        let is_whole = is_sealed || self.header.boot == system::boot();
        // A killed writer leaves the start of an entry. A lost machine may leave anything that was not durable.
        if is_whole && body_bytes(rest).is_some_and(|len| FRAME_BYTES + len <= rest.len()) {
            return Err(damaged(&self.place, self.number));
        }
        let announced = Vec::from_iter(entries.iter().filter_map(|entry| match entry.record {
            Record::Overwrites(id) if entry.is_of_mpi_io && is_whole && !is_sealed => Some(id),
            _ => None,
        }));
        if !announced.is_empty() {
            let left = unwatched::left_by(&self.place, self.header.stamp, &announced)?;
            let wrote = left.into_iter().map(|(id, bytes)| Record::Wrote(id, bytes));
            entries.extend(wrote.map(|record| Entry { is_of_mpi_io: true, record }));
        }
        Ok((entries, is_whole))
    }
}
