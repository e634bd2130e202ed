//! What users are told of an image. Scripts depend on these field names.

use serde::Serialize;

use crate::Description;
use crate::description::{Object, State, length};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub kernel: String,
    /// In milliseconds since 1970.
    pub taken_ms: u64,
    pub processes: Vec<ProcessSummary>,
}

#[derive(Debug, Serialize)]
pub struct ProcessSummary {
    /// As the process itself saw it.
    pub pid: i32,
    pub parent: Option<i32>,
    /// `None` for one that has exited and has not been waited for.
    pub executable: Option<String>,
    pub threads: usize,
    pub mapped_bytes: u64,
    /// The named files that it has open.
    pub files: Vec<String>,
}

impl Description {
    pub fn summary(&self) -> Summary {
        let processes = self.processes.iter().map(|process| {
            let files = process.descriptors.iter().filter_map(|descriptor| {
                match &self.files.get(descriptor.file)?.object {
                    Object::Path(path) => Some(path.display().to_string()),
                    _ => None,
                }
            });
            let executable = match &process.state {
                State::Running(program) => Some(&program.executable),
                State::Container(launch) => Some(&launch.program),
                State::Exited(_) => None,
            };
            let regions = process.program().into_iter().flat_map(|program| &program.regions);
            ProcessSummary {
                pid: process.id,
                parent: process.parent.and_then(|parent| Some(self.processes.get(parent)?.id)),
                executable: executable.map(|path| path.display().to_string()),
                threads: process.program().map_or(0, |program| program.threads.len()),
                mapped_bytes: regions.map(|region| length(&region.range)).sum(),
                files: files.collect(),
            }
        });
        Summary {
            kernel: self.kernel.clone(),
            taken_ms: (self.clocks.calendar_ns / 1_000_000) as u64,
            processes: processes.collect(),
        }
    }
}
