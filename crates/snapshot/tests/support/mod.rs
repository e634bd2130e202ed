//! A process that the tests talk to by lines.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::path::Path;
use std::process::Command;

use cmde_protocol::job::Launch;
use cmde_snapshot::{Error, Given, ProcessTree, Setting, Whole};
use tempfile::TempDir;

pub struct Subject {
    pub process: ProcessTree,
    input: PipeWriter,
    pub output: BufReader<PipeReader>,
}

impl Subject {
    pub fn with(start: impl FnOnce(&Given) -> Result<ProcessTree, Error>) -> Result<Self, Error> {
        let ((their_input, input), (output, their_output)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let given = vec![
            (0, their_input.into()),
            (2, their_output.try_clone().unwrap().into()),
            (1, their_output.into()),
        ];
        Ok(Self { process: start(&given)?, input, output: BufReader::new(output) })
    }

    /// Builds the C file of this name, and runs it in a new directory.
    pub fn start(name: &str, arguments: &[&str]) -> (Self, TempDir) {
        Self::start_in(Setting::default(), name, arguments)
    }

    pub fn start_in(setting: Setting, name: &str, arguments: &[&str]) -> (Self, TempDir) {
        let directory = TempDir::new().unwrap();
        let program = directory.path().join(name);
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/{name}.c"));
        let mut compiler = Command::new("cc");
        compiler.args(["-O1", "-pthread", "-o"]).args([&program, &source]);
        assert!(compiler.status().unwrap().success());
        let launch = Launch {
            program: program.into(),
            name: name.into(),
            arguments: arguments.iter().map(Into::into).collect(),
            environment: Vec::new(),
            directory: directory.path().into(),
        };
        let spawn = |given: &Given| Ok(ProcessTree::spawn(launch, given, setting, 2).unwrap());
        (Self::with(spawn).unwrap(), directory)
    }

    pub fn restore(image: &Whole) -> Self {
        Self::with(|given| image.restore(given, Setting::default())).unwrap()
    }

    pub fn ask(&mut self, line: &str) -> String {
        writeln!(self.input, "{line}").unwrap();
        let mut answer = String::new();
        self.output.read_line(&mut answer).unwrap();
        answer.trim().into()
    }

    pub fn image(&mut self) -> Result<Whole, Error> {
        Whole::of(&mut self.process)
    }
}
