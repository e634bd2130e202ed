//! A replayed line is known by its number, and dropped whatever it says. If a replay leaves a line
//! out, the lines after it move up, and the last of them are dropped though they were never printed.
//! So the newest lines are remembered, and the user is shown those that come again differently.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use cmde_protocol::terminal::Position;

const LINES_KEPT: usize = 64;
const LINES_SHOWN: usize = 8;
const BYTES_SHOWN: usize = 200;

/// The number and hash of one stream's newest lines.
#[derive(Default)]
pub struct Echo(VecDeque<(u64, u64)>);

impl Echo {
    /// Takes text that begins `at`, and returns its last lines that are known to have said
    /// something else, quoted.
    pub fn hear(&mut self, text: &[u8], at: Position, printed: Position) -> Vec<String> {
        let end = at.after(text).line;
        let whole_lines = text.split_inclusive(|&byte| byte == b'\n').zip(at.line..end);
        let mut changed = Vec::new();
        for (line, number) in whole_lines.skip(usize::from(at.column > 0)) {
            let is_near = |place: u64| number < place && place - number <= LINES_KEPT as u64;
            if !is_near(printed.line) && !is_near(end) {
                continue;
            }
            let mut hasher = DefaultHasher::new();
            line.hash(&mut hasher);
            let hash = hasher.finish();
            match self.0.iter_mut().find(|(known, _)| *known == number) {
                Some((_, known)) => {
                    changed.extend((std::mem::replace(known, hash) != hash).then_some(line))
                }
                None if number >= printed.line => self.0.push_back((number, hash)),
                _ => {}
            }
        }
        self.0.drain(..self.0.len().saturating_sub(LINES_KEPT));
        let quote = |line: &&[u8]| {
            format!("{:?}", String::from_utf8_lossy(&line[..BYTES_SHOWN.min(line.len() - 1)]))
        };
        changed[changed.len().saturating_sub(LINES_SHOWN)..].iter().map(quote).collect()
    }
}
