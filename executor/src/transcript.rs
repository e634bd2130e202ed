//! Writing a job's output to its files. A page that is there already changes nothing, so an executor
//! that wakes up late does no harm.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cmde_protocol::terminal::{Bookmark, Page};

pub fn write(page: &Page) -> Result<Bookmark, String> {
    let files = if page.paths[0] == page.paths[1] { 1 } else { 2 };
    let mut lengths = page.lengths;
    for (place, path) in page.paths.iter().map(Path::new).enumerate().take(files) {
        let own = page.output.iter().filter(|(stream, _)| *stream as usize % files == place);
        let text = Vec::from_iter(own.flat_map(|(_, text)| text).copied());
        match extend(path, lengths[place], &text, page.is_last) {
            Ok(true) => lengths[place] += text.len() as u64,
            Ok(false) => return Ok(Bookmark::default()),
            Err(error) => return Err(format!("{}: {error}", path.display())),
        }
    }
    Ok(Bookmark { offset: page.next_offset, lengths })
}

/// False if the file lacks what comes before `at`.
fn extend(path: &Path, at: u64, text: &[u8], is_last: bool) -> io::Result<bool> {
    if path == "/dev/null" {
        return Ok(true);
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    } else if metadata.len() < at {
        return Ok(false);
    }
    let (mut present, end) = (vec![0; text.len()], at + text.len() as u64);
    let is_new = file.read_exact_at(&mut present, at).is_err() || present != text;
    if is_new {
        file.write_all_at(text, at)?;
    }
    if (is_new || is_last) && metadata.len() > end {
        file.set_len(end)?;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use cmde_protocol::terminal::Stream;

    use super::*;

    #[test]
    fn a_late_page_does_no_harm_and_a_missing_one_is_asked_for() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        fs::write(&path, "an older and longer run").unwrap();
        let page = |at, stream, text: &'static str, is_last| Page {
            job: Default::default(),
            serial: 0,
            paths: [path.clone().into(), path.clone().into()],
            lengths: [at, 0],
            output: vec![(stream, text.into())],
            next_offset: 99,
            is_last,
        };
        let (first, last) =
            (page(0, Stream::Stdout, "one ", false), page(4, Stream::Stderr, "two", true));
        for page in [&first, &last, &first] {
            assert_eq!(write(page).unwrap().offset, 99);
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), "one two");
        fs::remove_file(&path).unwrap();
        assert_eq!(write(&last), Ok(Bookmark::default()));
    }
}
