//! The rule for appends. Withdrawn bytes are cut off if nobody else's follow them. Otherwise they
//! stay, and the job has to print the same bytes again, which are then passed over.

use std::io;
use std::ops::Range;

use cmde_protocol::limits::MIB;
use cmde_protocol::output::Appended;

use crate::AppendFile;

/// How many of the job's last bytes show that the file is still the one that it wrote.
const SEAL_BYTES: u64 = 256;
/// A longer stretch between the job's bytes is not taken for cmde's notes.
const NOTES_BYTES: u64 = MIB as u64;
/// The most that is searched for an append whose outcome is unknown.
const SEARCH_BYTES: u64 = 256 * MIB as u64;
/// A write that is cut short by its process's death ends at a multiple of this.
const MEMORY_PAGE_BYTES: u64 = 4096;

#[derive(Debug)]
pub enum Error {
    /// The file has bytes of the job's that are not its output, and they cannot be cut off.
    Contradicted,
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub struct Appender<'a> {
    pub record: &'a mut Appended,
    pub file: &'a mut dyn AppendFile,
}

fn size(extent: &Range<u64>) -> u64 {
    extent.end - extent.start
}

fn are_notes(bytes: &[u8]) -> bool {
    bytes.split_inclusive(|&byte| byte == b'\n').all(|line| line.starts_with(b"cmde: "))
}

impl Appender<'_> {
    /// Whether the job's last bytes are still where it wrote them.
    pub fn is_intact(&self) -> io::Result<bool> {
        let Some((offsets, checksum)) = self.record.seal.clone() else { return Ok(true) };
        Ok(offsets.end <= self.file.version()?.length
            && crc32fast::hash(&self.file.read(offsets)?) == checksum)
    }

    /// In a file that is too short for the job's bytes, the old seal stays, and so stays broken.
    fn seal(&mut self) -> io::Result<()> {
        let Some(last) = self.record.withdrawn.back().or(self.record.standing.back()) else {
            self.record.seal = None;
            return Ok(());
        };
        if last.end <= self.file.version()?.length {
            let offsets = last.end - size(last).min(SEAL_BYTES)..last.end;
            self.record.seal = Some((offsets.clone(), crc32fast::hash(&self.file.read(offsets)?)));
        }
        Ok(())
    }

    fn note_standing(&mut self, extent: Range<u64>) {
        self.record.length += size(&extent);
        match self.record.standing.back_mut() {
            Some(last) if last.end == extent.start => last.end = extent.end,
            _ => self.record.standing.push_back(extent),
        }
    }

    /// Takes the job's next bytes. On a contradiction, `text` is left at the first that differ.
    pub fn append(&mut self, text: &mut &[u8]) -> Result<(), Error> {
        while let Some(first) = self.record.withdrawn.front_mut().filter(|_| !text.is_empty()) {
            let (same, rest) = text.split_at(size(first).min(text.len() as u64) as usize);
            let extent = first.start..first.start + same.len() as u64;
            if extent.end > self.file.version()?.length || self.file.read(extent.clone())? != same {
                return Err(Error::Contradicted);
            }
            (first.start, *text) = (extent.end, rest);
            if first.is_empty() {
                self.record.withdrawn.pop_front();
            }
            self.note_standing(extent);
        }
        if !self.record.withdrawn.is_empty() {
            return Ok(());
        }
        while !text.is_empty() {
            let extent = self.file.append(text)?;
            *text = &text[size(&extent) as usize..];
            self.note_standing(extent);
        }
        Ok(self.seal()?)
    }

    /// The file is not as the job left it. Whatever is in the job's extents is expected to come
    /// again, and has no seal, so that it is never cut off unchecked.
    pub fn begin_again(&mut self) -> Result<(), Error> {
        let length = self.file.version()?.length;
        if length == 0 {
            *self.record = Appended::default();
        }
        self.expect_again(0)?;
        self.record.withdrawn.retain_mut(|extent| {
            extent.end = extent.end.min(length);
            !extent.is_empty()
        });
        self.record.seal = None;
        Ok(())
    }

    /// Expects all but the job's first `length` bytes to come again, and leaves the file alone.
    fn expect_again(&mut self, length: u64) -> Result<(), Error> {
        let Appended { standing, withdrawn, length: present, .. } = self.record;
        while *present > length {
            let Some(last) = standing.back_mut() else {
                *present = length;
                return Err(Error::Contradicted);
            };
            let extent = last.end - size(last).min(*present - length)..last.end;
            (last.end, *present) = (extent.start, *present - size(&extent));
            if last.is_empty() {
                standing.pop_back();
            }
            match withdrawn.front_mut() {
                Some(first) if first.start == extent.end => first.start = extent.start,
                _ => withdrawn.push_front(extent),
            }
        }
        Ok(())
    }

    /// Withdraws all but the job's first `length` bytes. If the file `has_notes` of this command's
    /// among them, those move up to the cut.
    pub fn withdraw(&mut self, length: u64, has_notes: bool) -> Result<(), Error> {
        self.expect_again(length)?;
        if self.record.seal.is_none() {
            return Ok(());
        } else if !self.is_intact()? {
            // The cut has been made, by a process that died before it could tell.
            if self.record.withdrawn.pop_back().is_some() {
                self.seal()?;
            }
            return Ok(());
        }
        let (version, mut notes) = (self.file.version()?, Vec::new());
        let (mut end, mut left) = (version.length, self.record.withdrawn.len());
        for extent in self.record.withdrawn.iter().rev() {
            let most = if has_notes { NOTES_BYTES } else { 0 };
            if end.checked_sub(extent.end).is_none_or(|between| between > most) {
                break;
            }
            let between = self.file.read(extent.end..end)?;
            if !are_notes(&between) {
                break;
            }
            notes.splice(..0, between);
            (end, left) = (extent.start, left - 1);
        }
        if end == version.length || !self.file.cut(version, end)? {
            return Ok(());
        }
        self.record.withdrawn.truncate(left);
        let mut notes = &notes[..];
        while !notes.is_empty() {
            notes = &notes[size(&self.file.append(notes)?) as usize..];
        }
        Ok(self.seal()?)
    }

    /// Looks beyond the offset `from` for `text`, which a process that has not been heard from was
    /// to append. What is found counts as withdrawn, so that it is passed over or cut off.
    pub fn find(&mut self, from: u64, text: &[u8]) -> Result<(), Error> {
        let passed_over = self.record.withdrawn.iter().map(size).sum::<u64>() as usize;
        let (text, end) = (&text[passed_over.min(text.len())..], self.file.version()?.length);
        if text.is_empty() || end <= from {
            return Ok(());
        } else if end - from > SEARCH_BYTES {
            return Err(Error::Contradicted);
        }
        let present = self.file.read(from..end)?;
        let found = match memchr::memmem::find(&present, text) {
            Some(place) => from + place as u64..from + (place + text.len()) as u64,
            None => match present.iter().zip(text).position(|(one, other)| one != other) {
                None => from..end,
                Some(same) => from..(from + same as u64) / MEMORY_PAGE_BYTES * MEMORY_PAGE_BYTES,
            },
        };
        if found.is_empty() {
            return Ok(());
        }
        match self.record.withdrawn.back_mut() {
            Some(last) if last.end == found.start => last.end = found.end,
            _ => self.record.withdrawn.push_back(found),
        }
        Ok(self.seal()?)
    }

    /// The job has printed all that it will.
    pub fn finish(&self) -> Result<(), Error> {
        self.record.withdrawn.is_empty().then_some(()).ok_or(Error::Contradicted)
    }

    /// A rollback to before the `most` newest extents is then a contradiction.
    pub fn forget_old_extents(&mut self, most: usize) {
        self.record.standing.drain(..self.record.standing.len().saturating_sub(most));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryFile;

    /// Words are the job's text, `+` begins another writer's, and a number withdraws to that length.
    fn after(script: &[&str]) -> Option<String> {
        let (file, mut record) = (MemoryFile::default(), Appended::default());
        let mut appender = Appender { record: &mut record, file: &mut file.clone() };
        for step in script {
            match (step.parse(), step.strip_prefix('+')) {
                (_, Some(other)) => drop(file.push(other.as_bytes())),
                (Ok(length), _) => appender.withdraw(length, true).ok()?,
                _ => appender.append(&mut step.as_bytes()).ok()?,
            }
        }
        appender.finish().ok().map(|()| String::from_utf8(file.contents()).unwrap())
    }

    #[test]
    fn withdrawn_bytes_are_cut_off_unless_those_of_others_follow() {
        assert_eq!(after(&["+X", "abc", "1", "z"]).unwrap(), "Xaz");
        assert_eq!(after(&["ab", "+X", "cd", "1", "b", "z"]).unwrap(), "abXz");
        assert_eq!(after(&["ab", "+X", "0", "a", "0", "abc"]).unwrap(), "abXc");
        assert_eq!(after(&["ab", "+X", "1", "z"]), None, "they differ");
        assert_eq!(after(&["ab", "+X", "1"]), None, "they do not come again");
    }

    #[test]
    fn notes_move_up_to_the_cut() {
        let script = ["a\nb\n", "+cmde: one\n", "c\n", "+cmde: two\n", "2", "z\n"];
        assert_eq!(after(&script).unwrap(), "a\ncmde: one\ncmde: two\nz\n");
    }

    #[test]
    fn a_file_that_was_rewritten_to_the_same_length_is_not_cut() {
        let (mut file, mut record) = (MemoryFile::default(), Appended::default());
        Appender { record: &mut record, file: &mut file }.append(&mut &b"ours"[..]).unwrap();
        file.truncate(0);
        file.push(b"mine");
        Appender { record: &mut record, file: &mut file }.withdraw(0, false).unwrap();
        assert_eq!(file.contents(), b"mine");
    }
}
