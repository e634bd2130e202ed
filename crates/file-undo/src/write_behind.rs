//! Handing a large file to the disk while it is still being written. An image, or the program's own
//! `fsync`, then has little left to wait for.

use std::fs::File;
use std::ops::Range;
use std::thread::JoinHandle;

use crate::identity::place_of;
use crate::{FileId, Target, system};

const STRETCH_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct WriteBehind {
    /// The bytes that have been written in a row at a file's end, and not handed on.
    row: Option<(FileId, Range<u64>)>,
    flusher: Option<JoinHandle<()>>,
}

impl WriteBehind {
    /// Before these bytes are written.
    pub fn note(&mut self, target: &Target, bytes: &Range<u64>) {
        let follows = |(id, row): &(_, Range<u64>)| (*id, row.end) == (target.id, bytes.start);
        let row = self.row.take().filter(follows).filter(|_| bytes.start == target.len);
        let mut start = row.map_or(bytes.start, |(_, row)| row.start);
        if bytes.start - start >= STRETCH_BYTES
            && self.flusher.as_ref().is_none_or(JoinHandle::is_finished)
        {
            // If this fails, the flush only comes later.
            let file = File::open(place_of(target.file)).ok();
            let stretch = std::mem::replace(&mut start, bytes.start)..bytes.start;
            self.flusher = file.filter(|file| !system::is_remote(file)).and_then(|file| {
                let flush = move || system::begin_flush(&file, stretch);
                std::thread::Builder::new().name("write-behind".into()).spawn(flush).ok()
            });
        }
        self.row = Some((target.id, start..bytes.end));
    }
}
