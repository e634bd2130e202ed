//! Tables, and how a terminal shows them.

use std::fmt;

use tabled::builder::Builder;
use tabled::settings::{Padding, Style};

/// Control characters in a user's text are shown, and not obeyed by the terminal.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| {
        if letter.is_control() { letter.escape_default().to_string() } else { letter.to_string() }
    };
    text.chars().map(spell).collect()
}

pub struct Table {
    pub heading: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        heading: [&'static str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        Self { heading: heading.into(), rows: rows.map(Vec::from).collect() }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Builder::from_iter([self.heading.clone()]);
        self.rows.iter().for_each(|row| table.push_record(row.iter().map(|cell| printable(cell))));
        let text = table.build().with(Style::empty()).with(Padding::new(0, 2, 0, 0)).to_string();
        formatter.write_str(&Vec::from_iter(text.lines().map(str::trim_end)).join("\n"))
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn duration(ms: u64) -> String {
    match ms / 1_000 {
        0 => format!("{ms}ms"),
        1..60 => format!("{:.1}s", ms as f64 / 1e3),
        seconds => format!("{}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60),
    }
}

/// A state as the JSON spells it.
pub fn spelling(state: impl serde::Serialize) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(rows: &[[&str; 3]]) -> Vec<String> {
        let rows = rows.iter().map(|row| row.map(String::from));
        let text = Table::new(["JOB", "NAME", "REASON"], rows).to_string();
        text.split('\n').map(String::from).collect()
    }

    #[test]
    fn columns_are_two_spaces_apart_and_lines_end_with_their_text() {
        assert_eq!(lines(&[]), ["JOB  NAME  REASON"]);
        assert_eq!(
            lines(&[["1", " a\tb\n", ""], ["1000", "", "it waits"]]),
            ["JOB   NAME     REASON", r"1      a\tb\n", "1000           it waits"]
        );
    }

    #[test]
    fn a_cjk_letter_takes_two_columns() {
        assert_eq!(
            lines(&[["1", "束流扫描", "a"], ["2", "scan", "b"]]),
            ["JOB  NAME      REASON", "1    束流扫描  a", "2    scan      b"]
        );
    }
}
