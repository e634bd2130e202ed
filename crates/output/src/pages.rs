//! Carrying out the dispatcher's pages on the files of `-o` and `-e`.
//!
//! An executor that was frozen may come to a page long after another has written it. So a page
//! changes the files only if they are as its bookmark last saw them, or its lease is still running.
//! Otherwise it only reports, and the dispatcher's next page confirms.

use std::path::Path;

use cmde_protocol::output::{Bookmark, LEASE_MS, Page, PageError, PageTask};

use crate::AppendFile;
use crate::appends::{Appender, Error};

/// The bookmark is stored with its job, so it has to stay small.
const EXTENTS_KEPT: usize = 1_024;

/// `files` has one entry if both streams share it, and `None` for `/dev/null`. `now_ms` is by the
/// clock of the page's lease.
pub fn apply(
    page: &Page,
    files: &mut [Option<Box<dyn AppendFile>>],
    now_ms: u64,
) -> Result<Bookmark, PageError> {
    let (mut bookmark, count) = (page.bookmark.clone(), files.len());
    let mut each = |work: &mut dyn FnMut(usize, &mut Appender) -> Result<(), Error>| {
        for (place, (file, state)) in files.iter_mut().zip(&mut bookmark.files).enumerate() {
            let Some(file) = file else { continue };
            let mut appender = Appender { record: &mut state.appended, file: file.as_mut() };
            let outcome = work(place, &mut appender).and_then(|()| Ok(file.version()?));
            let name = Path::new(&page.paths[place]).display();
            state.seen = Some(outcome.map_err(|error| match error {
                Error::Contradicted => PageError::Contradicted(name.to_string()),
                Error::Io(error) => PageError::Failed(format!("{name}: {error}")),
            })?);
        }
        Ok(())
    };
    let seen = |place: usize| page.bookmark.files[place].seen;
    let text = |place| {
        let own = page.output.iter().filter(|(stream, _)| *stream as usize % count == place);
        Vec::from_iter(own.map(|(_, text)| &text[..])).concat()
    };
    let (mut are_unchanged, mut are_intact) = (true, true);
    each(&mut |place, appender| {
        are_unchanged &= Some(appender.file.version()?) == seen(place);
        are_intact &= appender.is_intact()?;
        Ok(())
    })?;
    let has_lease = page.lease_from_ms.is_some_and(|from_ms| now_ms < from_ms + LEASE_MS);
    match page.task {
        PageTask::Open if page.appends => bookmark.is_open = true,
        PageTask::Open => {
            let mut are_open = true;
            each(&mut |place, Appender { file, .. }| {
                let version = file.version()?;
                are_open &= seen(place).is_some() || version.length == 0;
                if seen(place) == Some(version) && version.length > 0 {
                    file.cut(version, 0)?;
                }
                Ok(())
            })?;
            bookmark.is_open = are_open;
        }
        PageTask::Find => each(&mut |place, appender| {
            // The page that is looked for then finds the file changed, should it come yet.
            appender.file.touch()?;
            appender.find(seen(place).map_or(0, |version| version.length), &text(place))
        })?,
        _ if !are_unchanged && !has_lease => {}
        PageTask::Withdraw { to, rollbacks } => {
            each(&mut |place, appender| {
                let length = if count == 1 { to.bytes() } else { to.lengths[place] };
                appender.withdraw(length, false)
            })?;
            (bookmark.offset, bookmark.rollbacks) = (to.offset.min(bookmark.offset), rollbacks);
        }
        // A file has been removed or shortened, so all of the output is gone through again.
        PageTask::Append { .. } if !are_intact => {
            each(&mut |_, appender| appender.begin_again())?;
            bookmark.offset = 0;
        }
        PageTask::Append { is_last } => {
            each(&mut |place, appender| {
                appender.append(&mut &text(place)[..])?;
                appender.forget_old_extents(EXTENTS_KEPT);
                if is_last { appender.finish() } else { Ok(()) }
            })?;
            (bookmark.offset, bookmark.is_whole) = (page.next_offset, is_last);
        }
    }
    Ok(bookmark)
}

#[cfg(test)]
mod tests {
    use cmde_protocol::output::OutputMark;
    use cmde_protocol::terminal::Stream;

    use super::*;
    use crate::MemoryFile;

    const APPEND: PageTask = PageTask::Append { is_last: false };

    fn page(bookmark: &Bookmark, task: PageTask, text: &'static str) -> Page {
        Page {
            job: Default::default(),
            serial: 0,
            paths: Default::default(),
            bookmark: bookmark.clone(),
            task,
            appends: false,
            output: vec![(Stream::Stdout, text.into())],
            next_offset: bookmark.offset + text.len() as u64,
            lease_from_ms: Some(0),
        }
    }

    fn write(file: &MemoryFile, page: &Page, now_ms: u64) -> Bookmark {
        apply(page, &mut [Some(Box::new(file.clone()))], now_ms).unwrap()
    }

    /// A file that had older contents, and now has "one ".
    fn begun() -> (MemoryFile, Bookmark, Vec<Page>) {
        let (file, mut bookmark, mut pages) = (MemoryFile::default(), Bookmark::default(), vec![]);
        file.push(b"an older run");
        for (task, text) in [(PageTask::Open, ""), (PageTask::Open, ""), (APPEND, "one ")] {
            pages.push(page(&bookmark, task, text));
            bookmark = write(&file, &pages[pages.len() - 1], 0);
        }
        assert_eq!(file.contents(), b"one ");
        (file, bookmark, pages)
    }

    #[test]
    fn a_late_page_changes_nothing() {
        let (file, mut bookmark, mut pages) = begun();
        let withdraw = PageTask::Withdraw { to: OutputMark::default(), rollbacks: 1 };
        for (task, text, contents) in [(withdraw, "", ""), (APPEND, "two ", "two ")] {
            pages.push(page(&bookmark, task, text));
            bookmark = write(&file, &pages[pages.len() - 1], 0);
            pages.iter().for_each(|late| drop(write(&file, late, LEASE_MS)));
            assert_eq!(file.contents(), contents.as_bytes());
        }
    }

    #[test]
    fn an_unanswered_page_is_written_once_however_far_it_got() {
        for (left, whole) in [("", "one two "), ("tw", "one two "), ("Xtwo Y", "one Xtwo Y")] {
            let (file, bookmark, _) = begun();
            if !left.is_empty() {
                file.push(left.as_bytes());
            }
            let found = write(&file, &page(&bookmark, PageTask::Find, "two "), 0);
            write(&file, &page(&bookmark, APPEND, "two "), LEASE_MS);
            write(&file, &page(&found, APPEND, "two "), 0);
            assert_eq!(file.contents(), whole.as_bytes());
        }
    }

    #[test]
    fn a_shortened_file_is_gone_through_from_its_start() {
        for left in [0, 2] {
            let (file, bookmark, _) = begun();
            file.truncate(left);
            let bookmark = write(&file, &page(&bookmark, APPEND, "two "), 0);
            assert_eq!(bookmark.offset, 0);
            write(&file, &page(&bookmark, APPEND, "one two "), 0);
            assert_eq!(file.contents(), b"one two ");
        }
    }
}
