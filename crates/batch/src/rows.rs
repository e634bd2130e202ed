//! A sweep over the rows of a CSV file, as spreadsheets save them.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use cmde_client::outcome::say;
use cmde_client::text;
use cmde_protocol::array::Axis;
use cmde_protocol::limits::{MIB, SWEEP_BYTES, SWEEP_KEYS};

use crate::job::spellings::is_whole_number;

/// If two delimiters fit equally well, the later is taken.
const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];
/// The header is looked for among so many rows.
const FIRST_ROWS: usize = 100;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Decimal {
    /// Every cell is passed on as it is
    Point,
    /// 1.234,5 is passed on as 1234.5
    Comma,
}

struct Row {
    line: usize,
    cells: Vec<String>,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

struct Sheet<'a> {
    path: &'a Path,
    text: &'a str,
    /// The keys that the job uses and has from nowhere else. They tell the header from a title.
    wanted: &'a [String],
    decimal: Option<Decimal>,
}

pub fn read(path: &Path, wanted: &[String], decimal: Option<Decimal>) -> Result<Axis> {
    Sheet { path, text: &text::read(path, 2 * SWEEP_BYTES)?, wanted, decimal }.axis()
}

impl Sheet<'_> {
    fn rows(&self, delimiter: u8) -> impl Iterator<Item = Row> {
        let mut builder = csv::ReaderBuilder::new();
        let reader =
            builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        let row = |record: csv::StringRecord| {
            // A record's position is before the blank lines that lead up to it.
            let (line, offset) =
                record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
            let blank_lines =
                self.text.bytes().skip(offset).take_while(|&byte| byte == b'\n').count();
            // One filled cell beyond the limit is enough to show that a row is too wide.
            let surplus = record.iter().skip(SWEEP_KEYS).find(|cell| !cell.is_empty());
            let cells = record.iter().take(SWEEP_KEYS).chain(surplus).map(String::from).collect();
            Row { line: line + blank_lines, cells }
        };
        let records = reader.from_reader(self.text.as_bytes()).into_records();
        records.flatten().map(row).filter(|row| row.filled() > 0)
    }

    fn wanted_as(&self, cell: &str) -> Option<&String> {
        let alike = || self.wanted.iter().find(|key| key.to_lowercase() == cell.to_lowercase());
        self.wanted.iter().find(|key| *key == cell).or_else(alike)
    }

    /// The delimiter, and the place of the header among the rows.
    fn layout(&self) -> (u8, usize) {
        let layout = |delimiter| {
            let rows = Vec::from_iter(self.rows(delimiter).take(FIRST_ROWS));
            let keys =
                |row: &Row| row.cells.iter().filter(|cell| self.wanted_as(cell).is_some()).count();
            let is_wide = |row: &Row| row.filled() > 1;
            let best =
                rows.iter().enumerate().rev().max_by_key(|(_, row)| (keys(row), is_wide(row)));
            let (place, keys, is_split) =
                best.map_or((0, 0, false), |(place, row)| (place, keys(row), is_wide(row)));
            let wide_rows = rows.iter().filter(|row| is_split && is_wide(row)).count();
            // In a single column, a comma is best not passed over in silence.
            let is_likely = !is_split && (delimiter == b',') == self.decimal.is_none();
            ((keys, wide_rows, is_likely), (delimiter, place))
        };
        let best = DELIMITERS.map(layout).into_iter().max_by_key(|(fit, _)| *fit);
        best.map_or((b',', 0), |(_, layout)| layout)
    }

    fn axis(&self) -> Result<Axis> {
        let mistake = |line, cause: &str| text::mistake(self.path, line, cause);
        let (delimiter, place) = self.layout();
        let mut rows = self.rows(delimiter).skip(place);
        let header = rows
            .next()
            .ok_or_else(|| mistake(1, "the file is empty: give it a header and rows"))?;
        if header.cells.len() > SWEEP_KEYS {
            let cause = format!(
                "a sweep may have {SWEEP_KEYS} columns: give each task a row, and its data a file"
            );
            return Err(mistake(header.line, &cause));
        }
        let columns = Vec::from_iter(
            (0..header.cells.len()).filter(|&column| !header.cells[column].is_empty()),
        );
        let key = |&column: &usize| match &header.cells[column] {
            exact if self.wanted_as(exact).is_some_and(|key| header.cells.contains(key)) => {
                exact.clone()
            }
            cell => self.wanted_as(cell).unwrap_or(cell).clone(),
        };
        let keys = Vec::from_iter(columns.iter().map(key));
        if !keys.iter().any(|key| self.wanted.contains(key)) {
            let is_number = |key: &&String| key.replace(',', ".").parse::<f64>().is_ok();
            if let Some(number) = keys.iter().find(is_number) {
                let cause =
                    format!("`{number}` is no name for a column: add a header above the rows");
                return Err(mistake(header.line, &cause));
            }
            let guess = format!("the header is taken to be {}", keys.join(", "));
            say(text::remark(self.path, header.line, guess));
        }
        let (width, has_open_quote) =
            (columns[columns.len() - 1] + 1, self.text.matches('"').count() % 2 == 1);
        let is_comment =
            |row: &Row| width > 1 && row.filled() == 1 && row.cells[0].starts_with('#');
        let (mut values, mut lines, mut bytes) = (Vec::new(), Vec::new(), 0);
        for mut row in rows.filter(|row| row.cells != header.cells && !is_comment(row)) {
            if has_open_quote && row.cells.iter().any(|cell| cell.contains('\n')) {
                return Err(mistake(row.line, "a quote is not closed: close it, or remove it"));
            }
            if row.cells.len() < width || row.cells[width..].iter().any(|cell| !cell.is_empty()) {
                let cause = format!(
                    "the row has {} cells, and the header in line {} has {width}: fill it or remove it, and put a cell with a comma in quotes",
                    row.cells.len(),
                    header.line
                );
                return Err(mistake(row.line, &cause));
            }
            for (key, &column) in keys.iter().zip(&columns) {
                if row.cells[column].is_empty() && self.wanted.contains(key) {
                    let cause =
                        format!("the row has no value for `{key}`: give it one, or remove the row");
                    return Err(mistake(row.line, &cause));
                }
                bytes += row.cells[column].len() + 1;
                values.push(std::mem::take(&mut row.cells[column]));
            }
            if bytes > SWEEP_BYTES {
                let cause =
                    format!("a sweep's values may have {} MiB in all: split it", SWEEP_BYTES / MIB);
                return Err(mistake(row.line, &cause));
            }
            lines.push(row.line);
        }
        if values.is_empty() {
            let cause = "no rows follow the header, so there would be no tasks: add one";
            return Err(mistake(header.line, cause));
        }
        self.mend_decimals(&mut values, delimiter).map_err(|place| {
            let cause = format!(
                "`{}` may have a decimal comma, thousands or a list: give --decimal comma, or --decimal point to pass cells on as they are",
                values[place]
            );
            mistake(lines[place / keys.len()], &cause)
        })?;
        Ok(Axis { keys, values })
    }

    /// The error is the place of a value that can be read in two ways.
    fn mend_decimals(&self, values: &mut [String], delimiter: u8) -> Result<(), usize> {
        let has_comma = |value: &String| value.contains(',') && with_point(value).is_some();
        match (self.decimal, values.iter().position(has_comma)) {
            (Some(Decimal::Point), _) | (None, None) => return Ok(()),
            (Some(Decimal::Comma), _) => {}
            (None, Some(first)) => {
                let is_proof = |value: &String| has_comma(value) && !is_grouped(value, ',');
                if delimiter == b',' || !values.iter().any(is_proof) {
                    return Err(first);
                }
                values.iter().position(|value| is_grouped(value, '.')).map_or(Ok(()), Err)?;
            }
        }
        for value in values {
            with_point(value).into_iter().for_each(|mended| *value = mended);
        }
        Ok(())
    }
}

/// Whether the text can be a whole number with `mark` between its thousands.
fn is_grouped(text: &str, mark: char) -> bool {
    text.trim_start_matches(['+', '-']).split_once(mark).is_some_and(|(first, rest)| {
        let is_group = |group: &str| group.len() == 3 && is_whole_number(group);
        is_whole_number(first)
            && first.len() <= 3
            && !first.starts_with('0')
            && rest.split(mark).all(is_group)
    })
}

/// The number, if the text is one where a comma marks decimals.
fn with_point(text: &str) -> Option<String> {
    let (whole, fraction) =
        text.split_once(',').map_or((text, None), |(whole, fraction)| (whole, Some(fraction)));
    let marks = ['.', ' ', '\u{a0}', '\u{202f}'];
    let mark = marks.into_iter().find(|&mark| is_grouped(whole, mark));
    let whole = mark.map_or(whole.into(), |mark| whole.replace(mark, ""));
    let number = fraction.map_or(whole.clone(), |fraction| format!("{whole}.{fraction}"));
    let is_number = is_whole_number(whole.trim_start_matches(['+', '-']))
        && fraction != Some("")
        && number.parse::<f64>().is_ok();
    is_number.then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(text: &str, wanted: &[&str], decimal: Option<Decimal>) -> Result<String, String> {
        let wanted = Vec::from_iter(wanted.iter().map(|key| key.to_string()));
        let axis = Sheet { path: "rows.csv".as_ref(), text, wanted: &wanted, decimal }.axis();
        axis.map(|axis| [axis.keys, axis.values].concat().join("/"))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn each_way_of_saving_gives_the_same_rows() {
        for text in [
            "focus,material\n0,NaI\n2.5,Cs I",
            "focus;material\n0;NaI\n2,5;Cs I\n",
            "sep=;\nfocus;material;;\n0;NaI;;\n;;;\n2,5;\"Cs I\";;\n",
            "A scan\t\n\n\tfocus\tmaterial\n\t0\tNaI\n\n\t2,5\tCs I\n",
            "A scan\nfocus, material\n0, NaI\n# the other\nfocus, material\n2.5, Cs I\n",
        ] {
            for wanted in [&["focus", "material"][..], &["focus"], &[]] {
                assert_eq!(
                    values(text, wanted, None).unwrap(),
                    "focus/material/0/NaI/2.5/Cs I",
                    "{text}"
                );
            }
        }
        assert_eq!(values("A scan, second try\nFocus\n1\n", &["focus"], None).unwrap(), "focus/1");
        assert_eq!(
            values("x\n1.234,5\n1,250\n", &["x"], Some(Decimal::Comma)).unwrap(),
            "x/1234.5/1.250"
        );
        assert_eq!(
            values("x;y\n1,250;a,b\n", &["x"], Some(Decimal::Point)).unwrap(),
            "x/y/1,250/a,b"
        );
    }

    #[test]
    fn what_can_be_read_in_two_ways_is_refused() {
        for (text, words) in [
            ("x;y\n\n\n1,250;a\n", "line 4: `1,250` may have"),
            ("x,y\n\"2,5\",a\n", "line 2: `2,5` may have"),
            ("x;y\n2,5;a\n1.250;b\n", "line 3: `1.250` may have"),
            ("x\n1\n2,5\n", "line 3: the row has 2 cells"),
            ("x,y\n1,a\nEnd of the table\n", "line 3: the row has 1 cells"),
            ("x,y\n1,\"a\n2,b\n", "line 2: a quote is not closed"),
            ("y,x\na,1\nTotal,\n", "line 3: the row has no value for `x`"),
            ("1,2\n3,4\n", "add a header"),
            ("x,y\n", "no rows follow"),
            ("\n,\n", "empty"),
        ] {
            let message = values(text, &["x"], None).unwrap_err();
            assert!(message.contains(words), "{text}: {message}");
        }
    }
}
