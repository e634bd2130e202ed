//! Countable resources, such as GPUs: what an executor has of them, and what a job asks for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::{DEVICES, NAME_BYTES};

pub const GPU: &str = "gpu";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    /// As in `gpu` or `gpu:a100`.
    pub name: String,
    /// What a program knows it by.
    pub id: String,
}

/// So many of a name, as Slurm's `--gres` spells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub name: String,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub set: Vec<Amount>,
    /// So many ranks on one executor share a set.
    pub ranks_to_a_set: u32,
}

pub fn kind(name: &str) -> &str {
    name.split(':').next().unwrap_or(name)
}

impl Amount {
    /// A name without a type takes any type.
    pub fn is_met_by(&self, device: &Device) -> bool {
        self.name == device.name || self.name == kind(&device.name)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.name, self.count)
    }
}

impl std::str::FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches("gres:").trim_start_matches("gres/");
        let is_a_count =
            |(_, count): &(&str, &str)| count.bytes().all(|byte| byte.is_ascii_digit());
        let (name, count) = text.rsplit_once(':').filter(is_a_count).unwrap_or((text, "1"));
        let is_a_name = name.starts_with(|letter: char| letter.is_ascii_alphabetic())
            && name.len() <= NAME_BYTES
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":_.-".contains(&byte));
        let count = count.parse().ok().filter(|count| is_a_name && *count <= DEVICES);
        let count = count.ok_or(format!(
            "`{text}` is not NAME[:TYPE][:COUNT], such as gpu:2, with a count up to {DEVICES}"
        ))?;
        Ok(Self { name: name.into(), count })
    }
}

impl Need {
    /// How many sets these devices make.
    pub fn sets_among(&self, devices: &[&Device]) -> u32 {
        let sets = |amount: &Amount| {
            devices.iter().filter(|device| amount.is_met_by(device)).count() as u32
                / amount.count.max(1)
        };
        self.set.iter().map(sets).min().unwrap_or(0)
    }

    pub fn sets_for(&self, ranks: u32) -> u32 {
        ranks.div_ceil(self.ranks_to_a_set.max(1))
    }

    /// The first of `devices` that make so many sets, as far as they go.
    pub fn take(&self, sets: u32, devices: &[&Device]) -> Vec<Device> {
        let of = |amount| {
            devices
                .iter()
                .filter(move |device| Amount::is_met_by(amount, device))
                .take((sets * amount.count) as usize)
        };
        self.set.iter().flat_map(of).map(|&device| device.clone()).collect()
    }
}

impl fmt::Display for Need {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Vec::from_iter(self.set.iter().map(Amount::to_string)).join(",").fmt(formatter)
    }
}
