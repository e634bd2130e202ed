//! What the submitter tells each copy of itself, through the job's environment.

use std::fmt;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Options;

pub const VARIABLE: &str = "CMDE_TASK_LIST";

pub struct Assignment {
    /// The list's number, since a program may run several, one after another.
    pub call: u32,
    count: usize,
    per_group: usize,
    digest: u64,
}

impl Assignment {
    pub fn new(call: u32, labels: &[String], options: &Options) -> Self {
        let digest =
            labels.iter().fold(0, |digest, label| xxh3_64_with_seed(label.as_bytes(), digest));
        Self { call, count: labels.len(), per_group: options.tasks_per_group as usize, digest }
    }

    /// On an executor: the submitter's assignment, with this process's group and the job's seed.
    pub fn given() -> Option<(Self, usize, u64)> {
        let variable = |name| std::env::var(name).ok();
        let text = variable(VARIABLE)?;
        let mut words = text.split(' ');
        let given = Self {
            call: words.next()?.parse().ok()?,
            count: words.next()?.parse().ok()?,
            per_group: words.next()?.parse().ok()?,
            digest: words.next()?.parse().ok()?,
        };
        let group = variable("CMDE_TASK_ID")?.parse().ok()?;
        Some((given, group, variable("CMDE_JOB_SEED")?.parse().ok()?))
    }

    pub fn groups(&self) -> usize {
        self.count.div_ceil(self.per_group)
    }

    pub fn tasks(&self, group: usize) -> Range<usize> {
        self.count.min(group * self.per_group)..self.count.min((group + 1) * self.per_group)
    }

    pub fn difference_from(&self, own: &Self) -> Option<String> {
        if self.count != own.count {
            let (here, submitted) = (own.count, self.count);
            Some(format!("the list has {here} tasks here, and had {submitted} at submission"))
        } else {
            (self.digest != own.digest)
                .then(|| "the tasks have other labels here than at submission".into())
        }
    }
}

impl fmt::Display for Assignment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {} {} {}", self.call, self.count, self.per_group, self.digest)
    }
}
