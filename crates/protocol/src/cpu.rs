//! What a processor can do. Programs choose their code by it when they start, so an image runs only
//! where all of it is.

use std::ops::{BitAnd, BitOr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(u64);

macro_rules! features {
    ([$($name:tt)*] $($other:literal = $place:expr,)*) => {
        /// A feature's bit is its place here, and is stored: add to the end alone.
        const NAMES: &[&str] = &[$($name,)* $($other,)*];

        #[cfg(target_arch = "x86_64")]
        fn detect() -> impl Iterator<Item = bool> {
            [$(std::arch::is_x86_feature_detected!($name),)* $(has_bit($place),)*].into_iter()
        }
    };
}

features! {
    ["sse3" "ssse3" "sse4.1" "sse4.2" "popcnt" "cmpxchg16b"
    "avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe" "xsave"
    "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl"
    "aes" "pclmulqdq" "rdrand" "rdseed" "adx" "sha" "sse4a" "rtm" "xsavec" "gfni" "vaes" "vpclmulqdq"
    "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vnni" "avx512bitalg" "avx512vpopcntdq"
    "avx512bf16" "avx512fp16" "avxvnni"]
    "fma4" = (0x8000_0001, |leaf| leaf.ecx >> 16),
    "amx" = (7, |leaf| leaf.edx >> 24),
}

/// The levels of the x86-64 ABI, each with how many of the features it takes in.
const LEVELS: [(&str, u32); 4] =
    [("x86-64", 0), ("x86-64-v2", 6), ("x86-64-v3", 15), ("x86-64-v4", 20)];

#[cfg(target_arch = "x86_64")]
fn has_bit((leaf, pick): (u32, fn(std::arch::x86_64::CpuidResult) -> u32)) -> bool {
    use std::arch::x86_64::__cpuid_count;
    __cpuid_count(leaf & 0x8000_0000, 0).eax >= leaf && pick(__cpuid_count(leaf, 0)) & 1 == 1
}

impl Features {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of_this_host() -> Self {
        Self(detect().enumerate().map(|(bit, is_there)| u64::from(is_there) << bit).sum())
    }

    pub fn names(self) -> Vec<&'static str> {
        (0..).zip(NAMES).filter(|(bit, _)| self.0 >> bit & 1 == 1).map(|(_, name)| *name).collect()
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn has(self, name: &str) -> bool {
        self.names().contains(&name)
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn covers(self, needed: Self) -> bool {
        needed.without(self).0 == 0
    }

    /// The name of the highest level that it covers.
    pub fn level(self) -> &'static str {
        let covered = LEVELS.iter().rfind(|(_, count)| self.covers(Self((1 << count) - 1)));
        covered.map_or(LEVELS[0].0, |(name, _)| name)
    }
}

impl FromStr for Features {
    type Err = String;

    fn from_str(level: &str) -> Result<Self, String> {
        match LEVELS.iter().find(|(name, _)| *name == level) {
            Some((_, count)) => Ok(Self((1 << count) - 1)),
            None => Err(format!("the levels are {}", LEVELS.map(|(name, _)| name).join(", "))),
        }
    }
}

impl BitAnd for Features {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How much of its processor a job's ranks are told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// What all executors have when the job starts.
    Common,
    AtMost(Features),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_are_those_of_the_abi() {
        let [v2, v3, v4] =
            ["x86-64-v2", "x86-64-v3", "x86-64-v4"].map(|name| name.parse::<Features>().unwrap());
        assert!(v2.has("sse4.2") && !v2.has("avx") && v3.has("xsave") && !v3.has("avx512f"));
        assert_eq!(
            v4.without(v3).names(),
            ["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]
        );
        assert_eq!((v3 | v4.without(v3)).level(), "x86-64-v4");
        assert_eq!(v4.without(v2).level(), "x86-64");
    }
}
