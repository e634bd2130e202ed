//! Where the job's output ends up: the user's standard output, and the file of `-o`. Both are written
//! by the real code, and another program may append to them meanwhile.

use cmde_output::{MemoryFile, Printer, Sink, Writer, pages};
use cmde_protocol::control::Report;
use cmde_protocol::output::Page;
use cmde_protocol::terminal::Stream;
use rand::Rng;

use crate::scenario::Stdout;
use crate::world::{NodeId, World};

/// Begins each line of the other program's.
const OUTSIDER: u8 = b'+';

#[derive(Default)]
pub struct Destination {
    file: MemoryFile,
    outsider_lines: usize,
}

impl Destination {
    /// The job's lines, provided that all of the other program's are still there.
    fn own_lines(&self, name: &str) -> Result<Vec<u8>, String> {
        let contents = self.file.contents();
        let (others, own): (Vec<_>, Vec<_>) =
            contents.split_inclusive(|&byte| byte == b'\n').partition(|line| line[0] == OUTSIDER);
        if others.len() != self.outsider_lines {
            return Err(format!("{name} has lost lines of another program's"));
        }
        Ok(own.concat())
    }

    fn add_outsider_line(&mut self) {
        self.file.push(&[OUTSIDER, b'\n']);
        self.outsider_lines += 1;
    }
}

pub struct Destinations {
    pub printer: Printer,
    stdout: Destination,
    named: Destination,
}

impl Destinations {
    pub fn new(kind: Stdout) -> Self {
        let (stdout, named) = <(Destination, Destination)>::default();
        named.file.push(b"an older run\n");
        let file = stdout.file.clone();
        let writer: Writer = Box::new(move |text| {
            file.push(text);
            Ok(())
        });
        let sink = match kind {
            Stdout::File => Sink::file(Box::new(stdout.file.clone()), false),
            Stdout::Terminal => Sink::terminal(writer),
            Stdout::Pipe { is_unbuffered } => Sink::pipe(writer, is_unbuffered),
        };
        Self { printer: Printer::new(sink, None), stdout, named }
    }
}

impl World {
    /// The file of `-o` is the other program's too only once the job has emptied it.
    pub fn let_outsider_append(&mut self) {
        if self.scenario.has_outsider && self.random.random_bool(0.2) {
            if self.scenario.stdout == Stdout::File {
                self.destinations.stdout.add_outsider_line();
            }
            if self.database.main_job().is_some_and(|job| job.files.bookmark.is_open) {
                self.destinations.named.add_outsider_line();
            }
        }
    }

    pub fn write_page(&mut self, node: NodeId, page: &Page) {
        self.let_outsider_append();
        let file = Box::new(self.destinations.named.file.clone());
        let outcome = pages::apply(page, &mut [Some(file)], self.now_ms).map(Box::new);
        self.let_outsider_append();
        let (job, serial, at_ms) = (page.job, page.serial, self.now_ms);
        self.report(node, Report::Transcribed { job, serial, outcome, at_ms });
    }

    /// For a job that has completed with this output.
    pub fn judge_destinations(&mut self, stored: &[u8], has_gone_back: bool) -> Result<(), String> {
        let Destinations { printer, stdout, named } = &self.destinations;
        let (shown, kind) = (stdout.own_lines("standard output")?, self.scenario.stdout);
        if self.scenario.spec.transcript.is_some() && named.own_lines("the file of -o")? != stored {
            return Err("the file of -o has other output than is stored".into());
        }
        let was_shown = |line: &[u8]| shown.split(|&byte| byte == b'\n').any(|one| one == line);
        let is_contradicted = printer.is_contradicted(Stream::Stdout);
        let mark = match kind {
            _ if shown == stored && !is_contradicted => {
                has_gone_back.then(|| format!("output was right after a rollback: {kind:?}"))
            }
            _ if !has_gone_back => {
                return Err("the user was shown other output than is stored".into());
            }
            Stdout::Terminal if stored.split(|&byte| byte == b'\n').all(was_shown) => {
                Some("a terminal was shown what differs".into())
            }
            Stdout::File if is_contradicted && self.scenario.has_outsider => {
                Some("a shared file could not be cut back".into())
            }
            Stdout::Pipe { .. } if is_contradicted => {
                Some(format!("it was contradicted: {kind:?}"))
            }
            _ => return Err(format!("with status 0, the output is wrong: {kind:?}")),
        };
        mark.iter().for_each(|mark| self.mark(mark));
        Ok(())
    }

    /// Whatever has become of the job.
    pub fn outsider_is_unharmed(&self) -> Result<(), String> {
        self.destinations.stdout.own_lines("standard output")?;
        self.destinations.named.own_lines("the file of -o").map(drop)
    }
}
