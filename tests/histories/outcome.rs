//! What a run leaves behind, in a form that is the same for all runs that are right.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;

use crate::program::LOGS;
use crate::support::appender::OUTSIDER;

/// Facts by their subjects, such as "d/a: mode".
#[derive(Default)]
pub struct Outcome(BTreeMap<String, Vec<u8>>);

impl Outcome {
    pub fn read(directory: &Path, output: &str) -> Self {
        let (mut outcome, mut first_names) = (Self::default(), BTreeMap::new());
        outcome.add_lines("output", output);
        for entry in WalkDir::new(directory).min_depth(1).sort_by_file_name() {
            let entry = entry.unwrap();
            let (path, metadata) = (entry.path(), entry.metadata().unwrap());
            let name = path.strip_prefix(directory).unwrap().display().to_string();
            if name.starts_with(LOGS) && metadata.is_file() {
                outcome.add_lines(&name, &String::from_utf8_lossy(&std::fs::read(path).unwrap()));
                continue;
            }
            let mut add = |subject, fact| outcome.0.insert(format!("{name}: {subject}"), fact);
            add("mode", format!("{:o}", metadata.mode()).into());
            if metadata.is_dir() {
                continue;
            }
            let first_name = first_names.entry(metadata.ino()).or_insert(name.clone());
            add("first name of its inode", first_name.clone().into());
            match std::fs::read_link(path) {
                Ok(target) => add("target", target.into_os_string().into_encoded_bytes()),
                Err(_) => add("contents", std::fs::read(path).unwrap()),
            };
        }
        outcome
    }

    /// Keeps each rank's lines in their order, without the number after `~` that never repeats.
    fn add_lines(&mut self, name: &str, text: &str) {
        for line in text.lines().filter(|line| !line.starts_with(OUTSIDER)) {
            let writer = line.split(' ').next().unwrap_or_default();
            let lines = self.0.entry(format!("{name}: lines of {writer}")).or_default();
            lines.extend(line.split('~').next().unwrap_or_default().bytes().chain([b'\n']));
        }
    }

    pub fn differences(&self, calm: &Self) -> Vec<String> {
        let subjects = BTreeSet::from_iter(self.0.keys().chain(calm.0.keys()));
        let differs = |subject: &&String| self.0.get(*subject) != calm.0.get(*subject);
        let describe = |subject: &String| {
            let (ours, theirs) = (self.0.get(subject), calm.0.get(subject));
            let pairs = ours.into_iter().flatten().zip(theirs.into_iter().flatten());
            let place = pairs.take_while(|(ours, theirs)| ours == theirs).count();
            let (ours, theirs) = (excerpt(ours, place), excerpt(theirs, place));
            format!(
                "{subject}, from byte {place}\n    with kills: {ours}\n    with none:  {theirs}"
            )
        };
        subjects.into_iter().filter(differs).map(describe).collect()
    }
}

fn excerpt(fact: Option<&Vec<u8>>, place: usize) -> String {
    fact.map_or("absent".into(), |bytes| {
        let around = &bytes[place.saturating_sub(40)..bytes.len().min(place + 40)];
        format!("{} bytes, \"{}\"", bytes.len(), around.escape_ascii())
    })
}
