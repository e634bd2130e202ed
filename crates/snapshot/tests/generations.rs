//! Real processes, dumped, killed and restored.

mod support;

use std::io::Read;

use cmde_protocol::codec;
use cmde_snapshot::{Error, Exit, Given, History, Layer, Setting, UsedFile, Whole, Witness};
use support::Subject;

/// The kernel is told by its vdso, so an image with another one is another kernel's.
#[test]
fn an_image_of_another_kernel_is_led_on_to_this_one_or_refused() {
    let with_vdso_changed = |mut image: Whole, place: usize| {
        let mut bytes = codec::encode(&image.description);
        let vdso = bytes.windows(4).position(|start| start == b"\x7fELF").unwrap();
        bytes[vdso + place] ^= 1;
        image.description = codec::decode(&bytes).unwrap();
        image
    };
    let (mut subject, _directory) = Subject::start("subject", &[]);
    for count in 1..4 {
        assert_eq!(subject.ask("next"), count.to_string());
        // A byte of padding.
        let image = with_vdso_changed(subject.image().unwrap(), 15);
        drop(subject);
        subject = Subject::restore(&image);
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", subject.process.id())).unwrap();
        assert!(
            maps.lines().any(|line| line.starts_with("1000") && line.ends_with("[vdso]")),
            "{maps}"
        );
    }
    assert_eq!(subject.ask("next"), "4");
    let unreadable = with_vdso_changed(subject.image().unwrap(), 0);
    let refusal = unreadable.restore(&Given::new(), Setting::default()).err();
    assert!(
        matches!(&refusal, Some(Error::Unsupported(cause)) if cause.contains("another kernel")),
        "{refusal:?}"
    );
}

#[test]
fn a_threaded_process_survives_ten_generations() {
    let (mut subject, _directory) = Subject::start("subject", &[]);
    for count in (1..20).step_by(2) {
        assert_eq!(subject.ask("next"), count.to_string());
        // The second finds the sleeper in the call that the first one restarted.
        subject.image().unwrap();
        let image = subject.image().unwrap();
        assert_eq!(subject.ask("next"), (count + 1).to_string(), "the original goes on unharmed");
        assert_eq!(subject.process.end(), Exit::Signal(9));
        subject = Subject::restore(&image);
        assert_eq!(subject.ask("next"), (count + 1).to_string());
    }
    assert_eq!(subject.ask("quit"), "");
    subject.output.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(subject.process.end(), Exit::Code(7));
}

#[test]
fn what_cannot_be_saved_is_named_and_the_process_goes_on() {
    let (mut subject, _directory) = Subject::start("subject", &[]);
    assert_eq!(subject.ask("socket"), "1");
    assert!(matches!(subject.image(), Err(Error::Unsupported(cause)) if cause.contains("socket")));
    assert_eq!(subject.ask("next"), "2");
}

#[test]
fn a_kill_during_the_pause_ends_the_dump() {
    let (mut subject, _directory) = Subject::start("subject", &[]);
    assert_eq!(subject.ask("next"), "1");
    struct Killer(nix::unistd::Pid);
    impl Witness for Killer {
        fn at_pause(&mut self, _: Vec<UsedFile>) -> Result<(), Error> {
            nix::sys::signal::kill(self.0, nix::sys::signal::SIGKILL).map_err(|_| Error::Ended)
        }
        fn at_thaw(&mut self, _: Vec<std::os::fd::OwnedFd>) {}
        fn take(&mut self, _: Layer, _: Option<bytes::Bytes>) -> Result<(), Error> {
            Ok(())
        }
    }
    let mut killer = Killer(nix::unistd::Pid::from_raw(subject.process.id() as i32));
    assert!(subject.process.capture(&mut History::default(), &mut killer).is_err());
    assert_eq!(subject.process.end(), Exit::Signal(9));
}

#[test]
fn a_file_that_was_replaced_or_written_afresh_is_not_taken_for_the_old_one() {
    for is_renamed in [true, false] {
        let (mut subject, directory) = Subject::start("subject", &[]);
        assert_eq!(subject.ask("next"), "1");
        let (image, log) = (subject.image().unwrap(), directory.path().join("log"));
        if is_renamed {
            std::fs::rename(&log, directory.path().join("finished")).unwrap();
        }
        std::fs::write(&log, if is_renamed { "x" } else { "y" }).unwrap();
        assert!(
            matches!(image.restore(&Given::new(), Setting::default()), Err(Error::Unsupported(cause)) if cause.contains("no longer the file"))
        );
    }
}
