//! CRIU's files: a magic number, and protocol buffers that each have their length before them.

use std::io;
use std::path::Path;

use prost::encoding::{bytes, sint64, uint64};

const COMMON_MAGIC: u32 = 0x5456_4319;
/// The one file that has no common magic before its own.
pub const INVENTORY: u32 = 0x5831_3116;
pub const PSTREE: u32 = 0x5027_3030;
pub const FDINFO: u32 = 0x5621_3732;
pub const PAGEMAP: u32 = 0x5608_4025;
pub const CORE: u32 = 0x5505_3847;
pub const IDS: u32 = 0x5443_2030;
pub const PIPES_DATA: u32 = 0x5645_3709;
pub const FS: u32 = 0x5140_3912;
pub const MM: u32 = 0x5749_2820;
pub const FILES: u32 = 0x5630_3138;

/// Built field by field, each under its number.
#[derive(Clone, Default)]
pub struct Message {
    encoded: Vec<u8>,
    /// Follows it in the file.
    pub payload: Vec<u8>,
}

/// One whose fields from the first on are these numbers.
pub fn numbers(values: impl IntoIterator<Item = u64>) -> Message {
    let fields = (1..).zip(values);
    fields.fold(Message::default(), |message, (field, value)| message.number(field, value))
}

impl Message {
    pub fn number(mut self, field: u32, value: u64) -> Self {
        uint64::encode(field, &value, &mut self.encoded);
        self
    }

    pub fn signed(mut self, field: u32, value: i64) -> Self {
        sint64::encode(field, &value, &mut self.encoded);
        self
    }

    pub fn list(self, field: u32, values: impl IntoIterator<Item = u64>) -> Self {
        values.into_iter().fold(self, |message, value| message.number(field, value))
    }

    pub fn text(mut self, field: u32, text: &[u8]) -> Self {
        bytes::encode(field, &text.to_vec(), &mut self.encoded);
        self
    }

    pub fn part(self, field: u32, part: Self) -> Self {
        self.text(field, &part.encoded)
    }

    pub fn parts(self, field: u32, parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(self, |message, part| message.part(field, part))
    }
}

pub fn write(directory: &Path, name: &str, magic: u32, entries: Vec<Message>) -> io::Result<()> {
    let magics = if magic == INVENTORY { &[magic][..] } else { &[COMMON_MAGIC, magic] };
    let mut file: Vec<u8> = bytemuck::cast_slice(magics).into();
    for Message { encoded, payload } in entries {
        file.extend([&(encoded.len() as u32).to_le_bytes()[..], &encoded, &payload].concat());
    }
    std::fs::write(directory.join(format!("{name}.img")), file)
}
