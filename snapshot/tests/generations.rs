//! Real processes, dumped, killed and restored.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::process::Command;

use cmde_snapshot::{
    CHUNK_BYTES, Description, Error, Exit, Extent, Given, Launch, Process, Restoring,
};
use tempfile::TempDir;

struct Subject {
    process: Process,
    input: PipeWriter,
    output: BufReader<PipeReader>,
}

struct Image(Description, Vec<(Extent, Vec<u8>)>);

impl Subject {
    fn with(start: impl FnOnce(&Given) -> Process) -> Self {
        let ((their_input, input), (output, their_output)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let given = vec![
            (0, their_input.into()),
            (2, their_output.try_clone().unwrap().into()),
            (1, their_output.into()),
        ];
        Self { process: start(&given), input, output: BufReader::new(output) }
    }

    fn start() -> (Self, TempDir) {
        let directory = TempDir::new().unwrap();
        let program = directory.path().join("subject");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/subject.c");
        assert!(
            Command::new("cc")
                .args(["-O1", "-pthread", source, "-o"])
                .arg(&program)
                .status()
                .unwrap()
                .success()
        );
        let launch = Launch {
            program: program.into(),
            name: "subject".into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            directory: directory.path().into(),
        };
        (Self::with(|given| Process::spawn(&launch, given).unwrap()), directory)
    }

    fn restore(Image(description, chunks): &Image) -> Self {
        Self::with(|given| {
            let mut restoring = Restoring::begin(description, given).unwrap();
            chunks.iter().for_each(|(extent, bytes)| restoring.fill(extent, bytes).unwrap());
            restoring.finish().unwrap()
        })
    }

    fn ask(&mut self, line: &str) -> String {
        writeln!(self.input, "{line}").unwrap();
        let mut answer = String::new();
        self.output.read_line(&mut answer).unwrap();
        answer.trim().into()
    }

    fn image(&mut self) -> Result<Image, Error> {
        let (mut capture, ()) = self.process.capture(|| Ok(()), || ())?;
        let (mut chunks, mut chunk) = (Vec::new(), vec![0; CHUNK_BYTES]);
        while let Some(extent) = capture.next_chunk(chunk.as_mut_slice().try_into().unwrap())? {
            chunks.push((extent, chunk[..extent.bytes()].to_vec()));
        }
        Ok(Image(capture.description.clone(), chunks))
    }
}

#[test]
fn a_threaded_process_survives_ten_generations() {
    let (mut subject, _directory) = Subject::start();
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
    let (mut subject, _directory) = Subject::start();
    assert_eq!(subject.ask("socket"), "1");
    assert!(matches!(subject.image(), Err(Error::Unsupported(cause)) if cause.contains("socket")));
    assert_eq!(subject.ask("next"), "2");
}

#[test]
fn a_kill_during_the_pause_ends_the_dump() {
    let (mut subject, _directory) = Subject::start();
    assert_eq!(subject.ask("next"), "1");
    let pid = nix::unistd::Pid::from_raw(subject.process.id() as i32);
    let kill = || nix::sys::signal::kill(pid, nix::sys::signal::SIGKILL).map_err(|_| Error::Ended);
    assert!(subject.process.capture(kill, || ()).is_err());
    assert_eq!(subject.process.end(), Exit::Signal(9));
}

#[test]
fn a_file_that_was_replaced_or_written_afresh_is_not_taken_for_the_old_one() {
    for is_renamed in [true, false] {
        let (mut subject, directory) = Subject::start();
        assert_eq!(subject.ask("next"), "1");
        let (Image(description, chunks), log) =
            (subject.image().unwrap(), directory.path().join("log"));
        if is_renamed {
            std::fs::rename(&log, directory.path().join("finished")).unwrap();
        }
        std::fs::write(&log, if is_renamed { "x" } else { "y" }).unwrap();
        let pipe = |number| (number, std::io::pipe().unwrap().0.into());
        let mut restoring = Restoring::begin(&description, &(0..3).map(pipe).collect()).unwrap();
        chunks.iter().for_each(|(extent, bytes)| restoring.fill(extent, bytes).unwrap());
        assert!(
            matches!(restoring.finish(), Err(Error::Unsupported(cause)) if cause.contains("no longer the file"))
        );
    }
}
