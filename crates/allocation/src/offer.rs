//! What an executor offers to jobs.

use clap::Args;
use cmde_batch::job::spellings;
use cmde_protocol::limits::NAME_BYTES;
use serde::{Deserialize, Serialize};

// What an executor has beside its slots. A doc comment would replace the command's summary.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The memory that an executor's jobs may ask for, all together [default: the host's]
    #[arg(long, value_name = "SIZE", value_parser = spellings::memory)]
    pub memory: Option<u64>,
    /// A partition that an executor is in; repeat it or use commas
    #[arg(long = "label", value_name = "NAME", value_delimiter = ',', value_parser = label)]
    pub labels: Vec<String>,
}

fn label(text: &str) -> Result<String, String> {
    let is_sound = (1..=NAME_BYTES).contains(&text.len()) && !text.contains(['&', '|', ' ']);
    is_sound
        .then(|| text.into())
        .ok_or(format!("give it 1 to {NAME_BYTES} bytes, with no space, & or |"))
}

impl Offer {
    /// The offer as options of `cmde executor`.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let labels = self.labels.iter().map(|label| format!("--label={label}"));
        self.memory.map(|bytes| format!("--memory={bytes}B")).into_iter().chain(labels)
    }
}

pub fn host_memory_bytes() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |host| host.ram_total())
}

pub fn host_cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}
