//! A job of many tasks, and what makes each task its own: a number, a seed and a sweep's values.

use std::ffi::OsString;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::job::JobSpec;
use crate::limits::{LAST_TASK, MIB, SWEEP_BYTES, SWEEP_KEYS};
use crate::{JobId, journal, template};

/// Task numbers in increasing order. It is written as `--array` takes it: `0-8:2,11`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numbers(Vec<Stride>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stride {
    first: u32,
    last: u32,
    step: u32,
}

impl Numbers {
    /// `number` must be above all before it.
    pub fn push(&mut self, number: u32) {
        match self.0.last_mut() {
            Some(stride) if stride.first == stride.last || stride.last + stride.step == number => {
                (stride.step, stride.last) = (number - stride.last, number)
            }
            _ => self.0.push(Stride { first: number, last: number, step: 1 }),
        }
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|stride| (stride.last - stride.first) / stride.step + 1).sum()
    }

    pub fn last(&self) -> Option<u32> {
        self.0.last().map(|stride| stride.last)
    }

    /// The first that is at least `lowest`.
    pub fn first_from(&self, lowest: u32) -> Option<u32> {
        let stride = self.0.get(self.0.partition_point(|stride| stride.last < lowest))?;
        Some(stride.first + lowest.saturating_sub(stride.first).next_multiple_of(stride.step))
    }

    pub fn contains(&self, number: u32) -> bool {
        self.first_from(number) == Some(number)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|stride| (stride.first..=stride.last).step_by(stride.step as usize))
    }

    fn is_sound(&self) -> bool {
        let is_sound = |&Stride { first, last, step }: &Stride| {
            (1..=LAST_TASK).contains(&step) && first <= last && (last - first) % step == 0
        };
        self.0.iter().all(is_sound) && self.0.windows(2).all(|pair| pair[0].last < pair[1].first)
    }
}

impl FromIterator<u32> for Numbers {
    fn from_iter<T: IntoIterator<Item = u32>>(increasing: T) -> Self {
        let mut numbers = Self::default();
        increasing.into_iter().for_each(|number| numbers.push(number));
        numbers
    }
}

impl fmt::Display for Numbers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |&Stride { first, last, step }: &Stride| match (last - first) / step {
            0 => first.to_string(),
            1 => format!("{first},{last}"),
            _ if step == 1 => format!("{first}-{last}"),
            _ => format!("{first}-{last}:{step}"),
        };
        formatter.write_str(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

/// Keys that vary together: one key of a job file, or the columns of a CSV file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Axis {
    pub keys: Vec<String>,
    /// Row after row.
    pub values: Vec<String>,
}

impl Axis {
    fn rows(&self) -> usize {
        self.values.len().checked_div(self.keys.len()).unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Array {
    pub numbers: Numbers,
    /// The most tasks that run at one time.
    pub at_once: Option<u32>,
    /// A task's number picks a row of each, the last varying fastest.
    pub sweep: Vec<Axis>,
}

pub fn combinations(sweep: &[Axis]) -> u64 {
    sweep.iter().fold(1, |count, axis| count.saturating_mul(axis.rows() as u64))
}

/// The variable in which a task finds its value of this key.
pub fn sweep_variable(key: &str) -> String {
    let name = key.replace(|letter: char| !letter.is_alphanumeric(), "_");
    format!("CMDE_SWEEP_{}", name.to_ascii_uppercase())
}

/// Below 2³¹, which every generator takes, and another for each task of a job: each step is a
/// permutation.
pub fn task_seed(job_seed: u64, task: u32) -> u32 {
    const MASK: u32 = u32::MAX >> 1;
    (0..3).fold(task, |seed, round| {
        let key = xxhash_rust::xxh3::xxh3_64_with_seed(&job_seed.to_le_bytes(), round) as u32;
        let mixed = seed.wrapping_add(key).wrapping_mul(0x9e37_79b1) & MASK;
        mixed ^ mixed >> 15
    })
}

impl Array {
    pub fn check(&self) -> Result<(), String> {
        let texts = self.sweep.iter().flat_map(|axis| axis.keys.iter().chain(&axis.values));
        let (last, combinations) = (self.numbers.last(), combinations(&self.sweep));
        if !self.numbers.is_sound() || last.is_none_or(|last| last > LAST_TASK) {
            Err(format!("an array needs tasks with numbers from 0 to {LAST_TASK}"))
        } else if self.sweep.iter().map(|axis| axis.keys.len()).sum::<usize>() > SWEEP_KEYS {
            Err(format!("a sweep may have {SWEEP_KEYS} keys: put the rest in a file"))
        } else if self.at_once == Some(0) {
            Err("at least one task must run at once: change the 0".into())
        } else if texts.clone().map(|text| text.len() + 1).sum::<usize>() > SWEEP_BYTES {
            Err(format!("a sweep's values may have {} MiB in all: split it", SWEEP_BYTES / MIB))
        } else if texts.clone().any(|text| text.contains('\0')) {
            Err("a sweep's value has a zero byte, which no argument can hold: remove it".into())
        } else if !self.sweep.is_empty() && last.map(u64::from) >= Some(combinations) {
            Err(format!("the sweep has {combinations} tasks, from 0: give --array no higher one"))
        } else {
            Ok(())
        }
    }

    /// Each key of the sweep with its value for this task.
    pub fn values(&self, task: u32) -> Vec<(&str, &str)> {
        let (mut rest, mut values) = (task as usize, Vec::new());
        for axis in self.sweep.iter().rev() {
            let row = &axis.values[rest % axis.rows() * axis.keys.len()..];
            values
                .extend(axis.keys.iter().zip(row).rev().map(|(key, value)| (&key[..], &value[..])));
            rest /= axis.rows();
        }
        values.reverse();
        values
    }

    /// What `{key}` stands for in this task.
    pub fn lookup(&self, id: JobId, seed: u64) -> impl Fn(&str) -> Option<String> {
        let task = id.task.unwrap_or(0);
        let values = self.values(task);
        move |key| match (values.iter().find(|(known, _)| *known == key), key) {
            (Some((_, value)), _) => Some((*value).to_owned()),
            (_, "job") => Some(id.number.to_string()),
            (_, "task") => Some(task.to_string()),
            (_, "seed") => Some(task_seed(seed, task).to_string()),
            _ => None,
        }
    }

    /// The patterns of a task's outputs. A value matches only itself.
    pub fn outputs(&self, common: &JobSpec, id: JobId) -> Vec<String> {
        let lookup = self.lookup(id, common.seed);
        let escape = |letter| match letter {
            '*' | '?' | '[' | ']' => format!("[{letter}]"),
            plain => plain.into(),
        };
        let literal = |key: &str| Some(lookup(key)?.chars().map(escape).collect());
        common.outputs.iter().map(|pattern| template::fill_text(pattern, literal)).collect()
    }

    /// The job that one task is. `common` is the array's, with this taken out of it.
    pub fn task(&self, common: &JobSpec, id: JobId) -> JobSpec {
        let (mut spec, lookup) = (common.clone(), self.lookup(id, common.seed));
        for argument in spec.all_arguments_mut() {
            *argument = template::fill(argument, &lookup);
        }
        for path in spec.transcript.iter_mut().flatten() {
            *path = template::fill(path, |key| Some(template::file_name(&lookup(key)?)));
        }
        spec.outputs = self.outputs(common, id);
        spec.journal = spec.journal.map(|own| journal::of_task(&own, id.task.unwrap_or(0)));
        let values = self.values(id.task.unwrap_or(0)).into_iter();
        let variables = values.map(|(key, value)| (sweep_variable(key).into(), value.into()));
        let variables = std::collections::BTreeMap::<OsString, OsString>::from_iter(variables);
        spec.environment.retain(|(known, _)| !variables.contains_key(known));
        spec.environment.extend(variables);

        spec
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn numbers_hold_what_they_were_given() {
        for bits in 1..1u32 << 12 {
            let given = || (0..12).filter(|number| bits >> number & 1 == 1);
            let numbers = Numbers::from_iter(given());
            assert!(numbers.is_sound() && numbers.iter().eq(given()), "{numbers}");
            assert_eq!(numbers.count(), bits.count_ones());
            for lowest in 0..13 {
                assert_eq!(numbers.first_from(lowest), given().find(|&number| number >= lowest));
            }
        }
        assert_eq!(Numbers::from_iter([0, 2, 4, 5, 6, 7, 9, 20]).to_string(), "0-4:2,5-7,9,20");
    }

    #[test]
    fn seeds_differ_between_tasks_and_between_jobs() {
        let seeds = |job| BTreeSet::from_iter((0..200_000).map(|task| task_seed(job, task)));
        assert_eq!(seeds(1).len(), 200_000);
        assert!(seeds(1).last() < Some(&(1 << 31)));
        // Chance alone gives 19.
        assert!(seeds(1).intersection(&seeds(2)).count() < 60);
    }

    #[test]
    fn the_last_axis_varies_fastest() {
        let axis = |keys: &str, values: &str| Axis {
            keys: keys.split(' ').map(String::from).collect(),
            values: values.split(' ').map(String::from).collect(),
        };
        let sweep = vec![axis("a b", "1 2 3 4"), axis("c", "x y z")];
        let array = Array { numbers: (0..6).collect(), at_once: None, sweep };
        assert_eq!(array.values(1), [("a", "1"), ("b", "2"), ("c", "y")]);
        assert_eq!(array.values(3), [("a", "3"), ("b", "4"), ("c", "x")]);
        assert!(Array { numbers: (0..7).collect(), ..array }.check().is_err());
    }
}
