//! Real processes with inotify watches, dumped, killed and restored.

#[path = "support/scenes.rs"]
mod scenes;
mod support;

use cmde_protocol::codec;
use cmde_snapshot::{Confinement, Error, Setting};
use scenes::{refusal, staged, survives};
use support::Subject;

const PROGRAM: &str = "inotify";

#[test]
fn watches_of_files_that_are_not_open_keep_their_numbers_and_masks() {
    survives(PROGRAM, "watches");
}

#[test]
fn an_image_waits_until_the_events_are_read() {
    let (mut subject, _directory) = staged(PROGRAM, &["queued"]);
    assert!(matches!(subject.image(), Err(Error::NotNow(cause)) if cause.contains("events")));
    assert_eq!(subject.ask("go on"), "done");
    subject.image().unwrap();
}

#[test]
fn a_watch_of_a_file_with_no_name_is_refused() {
    let (mut subject, _directory) = staged(PROGRAM, &["nameless"]);
    assert!(matches!(subject.image(), Err(Error::Unsupported(cause)) if cause.contains("no path")));
    assert_eq!(subject.ask("go on"), "done");
    subject.image().unwrap();
}

#[test]
fn a_restore_tells_of_what_has_changed_since_the_image() {
    for changed in ["nothing", "log", "inbox"] {
        let (mut subject, directory) = staged(PROGRAM, &["missed"]);
        let image = subject.image().unwrap();
        drop(subject);
        match changed {
            "log" => std::fs::write(directory.path().join("log"), "longer").unwrap(),
            "inbox" => std::fs::write(directory.path().join("inbox/letter"), "").unwrap(),
            _ => {}
        }
        let (readable, writable) = (vec!["/".into()], vec![directory.path().into()]);
        for confinement in [None, Some(Confinement { readable, writable, file_bytes: None })] {
            let setting = Setting { confinement, ..Setting::default() };
            let mut restored = Subject::with(|given| image.restore(given, setting)).unwrap();
            assert_eq!(restored.ask(changed), "done", "{changed}");
        }
        std::fs::remove_file(directory.path().join("log")).unwrap();
        assert!(refusal(&image, Setting::default()).to_string().contains("/log again"));
    }
}

#[test]
fn a_watch_as_older_releases_stored_it_is_restored() {
    let (mut subject, directory) = staged(PROGRAM, &["single"]);
    let mut image = subject.image().unwrap();
    let path = directory.path().canonicalize().unwrap().join("file").into_os_string();
    // Each is a variant's number and its list of watches.
    let new = codec::encode(&(9u32, vec![(1i32, libc::IN_ATTRIB, &path, Some(0u64))]));
    let old = codec::encode(&(8u32, vec![(1u16, libc::IN_ATTRIB, &path)]));
    let bytes = codec::encode(&image.description);
    let place = bytes.windows(new.len()).position(|found| found == new).unwrap();
    let stored = [&bytes[..place], &old, &bytes[place + new.len()..]].concat();
    image.description = codec::decode(&stored).unwrap();
    assert_eq!(Subject::restore(&image).ask("go on"), "done");
}

/// An executor starts other ranks meanwhile, and each fork holds all its descriptors for a moment.
#[test]
fn lost_events_are_told_of_while_other_threads_fork() {
    let (mut subject, directory) = staged(PROGRAM, &["missed"]);
    let image = subject.image().unwrap();
    drop(subject);
    std::fs::write(directory.path().join("inbox/letter"), "").unwrap();
    std::thread::scope(|scope| {
        let restores = scope.spawn(|| {
            (0..10).for_each(|_| assert_eq!(Subject::restore(&image).ask("inbox"), "done"))
        });
        while !restores.is_finished() {
            assert!(std::process::Command::new("true").status().unwrap().success());
        }
    });
}
