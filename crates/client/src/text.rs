//! Reading the files that users write: job files, scripts, CSV, scenarios and tokens.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use cmde_protocol::limits::MIB;

use crate::outcome::usage;

/// Reads `limit` bytes and one more, by which a file that is too long is recognised.
pub fn head(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| usage(format!("cannot read {}: {error}", path.display())))?;
    Ok(bytes)
}

pub fn check_size(path: &Path, bytes: &[u8], limit: usize) -> Result<()> {
    if bytes.len() > limit {
        let (name, most) = (path.display(), limit / MIB);
        return Err(usage(format!("{name} is over the limit of {most} MiB: split it")));
    }
    Ok(())
}

/// Decodes UTF-8, or what a byte-order mark names. Also returns whether malformed bytes were replaced.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, is_malformed)
}

/// Reads a file that must be all text, and ends each of its lines with `\n`.
pub fn read(path: &Path, limit: usize) -> Result<String> {
    let bytes = head(path, limit)?;
    check_size(path, &bytes, limit)?;
    let (text, is_malformed) = decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_no_text =
        |letter| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER);
    let Some(offset) = text.find(is_no_text) else { return Ok(text) };
    Err(mistake(path, line_at(&text, offset), "this is not UTF-8 text: save the file as that"))
}

pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

pub fn remark(path: &Path, line: usize, words: impl std::fmt::Display) -> String {
    format!("{}, line {line}: {words}", path.display())
}

pub fn mistake(path: &Path, line: usize, cause: impl std::fmt::Display) -> anyhow::Error {
    usage(remark(path, line, cause))
}
