//! Whether two runs have given the same result.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Result;
use cmde_batch::job::files::refusal;
use cmde_client::table::printable;
use cmde_protocol::job::JobSpec;
use cmde_staging::Patterns;

use super::bench::{FILES, Run, STREAMS};

/// A longer line, as in a binary file, is taken in pieces.
const LINE_BYTES: u64 = 1 << 20;
const QUOTED_BYTES: usize = 120;

pub struct Comparison {
    outputs: Patterns,
    ignored: Vec<String>,
    /// Lines of several ranks are printed in the order in which they come, with no fault too.
    is_order_free: bool,
}

fn quote(line: Option<&[u8]>) -> String {
    let shown =
        |line: &[u8]| printable(&String::from_utf8_lossy(&line[..line.len().min(QUOTED_BYTES)]));
    line.map_or("nothing".into(), |line| {
        format!("`{}`", shown(line.strip_suffix(b"\n").unwrap_or(line)))
    })
}

fn contrast(wanted: Option<Vec<u8>>, found: Option<Vec<u8>>) -> Option<String> {
    let (wanted, found) = (wanted.as_deref(), found.as_deref());
    (found != wanted).then(|| format!("{} in place of {}", quote(found), quote(wanted)))
}

impl Comparison {
    pub fn new(spec: &JobSpec, ignored: Vec<String>, keeps_order: bool) -> Result<Self> {
        Ok(Self {
            outputs: Patterns::new(&spec.outputs).map_err(refusal)?,
            ignored,
            is_order_free: spec.ranks > 1 && !keeps_order,
        })
    }

    fn lines(&self, path: &Path) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        let mut reader = BufReader::new(File::open(path)?);
        let lines = std::iter::from_fn(move || {
            let mut line = Vec::new();
            let read = reader.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line);
            read.map(|len| (len > 0).then_some(line)).transpose()
        });
        let is_ignored = |line: &Vec<u8>| {
            self.ignored.iter().any(|text| memchr::memmem::find(line, text.as_bytes()).is_some())
        };
        Ok(lines.filter(move |line| !line.as_ref().is_ok_and(is_ignored)))
    }

    fn in_order(&self, calm: &Path, faulty: &Path) -> io::Result<Option<String>> {
        let (mut wanted, mut found) = (self.lines(calm)?, self.lines(faulty)?);
        loop {
            match (wanted.next().transpose()?, found.next().transpose()?) {
                (None, None) => return Ok(None),
                (wanted, found) if wanted == found => {}
                (wanted, found) => return Ok(contrast(wanted, found)),
            }
        }
    }

    fn in_any_order(&self, calm: &Path, faulty: &Path) -> io::Result<Option<String>> {
        let mut surplus = HashMap::<_, i64>::new();
        for (path, step) in [(calm, -1), (faulty, 1)] {
            for line in self.lines(path)? {
                *surplus.entry(blake3::hash(&line?)).or_default() += step;
            }
        }
        let first = |path, sign| {
            let has_sign = |line: &Vec<u8>| surplus[&blake3::hash(line)].signum() == sign;
            self.lines(path)?.find(|line| line.as_ref().is_ok_and(has_sign)).transpose()
        };
        let (found, wanted) = (first(faulty, 1)?, first(calm, -1)?);
        Ok(contrast(wanted, found))
    }

    pub fn count_files(&self, run: &Run) -> Result<usize> {
        Ok(self.outputs.find(&run.directory.join(FILES))?.len())
    }

    pub fn is_in_order(&self, calm: &Run, faulty: &Run) -> bool {
        let differences = STREAMS
            .map(|name| self.in_order(&calm.directory.join(name), &faulty.directory.join(name)));
        matches!(differences, [Ok(None), Ok(None)])
    }

    /// Returns the first difference that is found.
    pub fn difference(&self, calm: &Run, faulty: &Run) -> Result<Option<String>> {
        for stream in STREAMS {
            let compare = if self.is_order_free { Self::in_any_order } else { Self::in_order };
            if let Some(how) =
                compare(self, &calm.directory.join(stream), &faulty.directory.join(stream))?
            {
                return Ok(Some(format!("{stream} has {how}")));
            }
        }
        let [calm, faulty] = [calm, faulty].map(|run| run.directory.join(FILES));
        let [wanted, found] =
            [self.outputs.find(&calm)?, self.outputs.find(&faulty)?].map(BTreeSet::from_iter);
        for path in wanted.union(&found) {
            let how = match (wanted.contains(path), found.contains(path)) {
                (true, true) => self
                    .in_order(&calm.join(path), &faulty.join(path))?
                    .map(|how| format!("has {how}")),
                (true, false) => Some("is missing".into()),
                (false, _) => Some("is new".into()),
            };
            if let Some(how) = how {
                return Ok(Some(format!("the file {} {how}", printable(&path.to_string_lossy()))));
            }
        }
        Ok(None)
    }
}
