//! What an executor offers to jobs.

use clap::Args;
use cmde_batch::job::spellings;
use cmde_protocol::devices::{self, Amount, Device, GPU};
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
    /// A countable resource that an executor has, such as gpu:2 or gpu:a100:4; repeat it or use commas
    #[arg(long, value_name = "NAME[:TYPE][:N]", value_delimiter = ',')]
    #[serde(default)]
    pub gres: Vec<Amount>,
    /// How many of the host's GPUs other executors have
    #[arg(long, hide = true, default_value_t = 0)]
    #[serde(default)]
    pub first_gpu: u32,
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
        let gres = self.gres.iter().map(|amount| format!("--gres={amount}"));
        let first_gpu = (self.first_gpu > 0).then(|| format!("--first-gpu={}", self.first_gpu));
        self.memory
            .map(|bytes| format!("--memory={bytes}B"))
            .into_iter()
            .chain(labels)
            .chain(gres)
            .chain(first_gpu)
    }

    /// Adds the GPUs of this host, unless it names some.
    pub fn with_host_gpus(mut self) -> Self {
        let count = host_gpus().len() as u32;
        self.gres
            .extend((count > 0 && self.gpus() == 0).then(|| Amount { name: GPU.into(), count }));
        self
    }

    pub fn gpus(&self) -> u32 {
        self.gres
            .iter()
            .filter(|amount| devices::kind(&amount.name) == GPU)
            .map(|amount| amount.count)
            .sum()
    }

    /// Those of a kind are numbered from 0, but GPUs have the ids that this host gives them.
    pub fn devices(&self) -> Vec<Device> {
        let (gpus, mut devices) = (host_gpus(), Vec::<Device>::new());
        for Amount { name, count } in &self.gres {
            let kind = devices::kind(name);
            let before =
                devices.iter().filter(|device| devices::kind(&device.name) == kind).count();
            let first = before + if kind == GPU { self.first_gpu as usize } else { 0 };
            let id = |place: usize| {
                gpus.get(place).filter(|_| kind == GPU).cloned().unwrap_or(place.to_string())
            };
            devices.extend(
                (first..first + *count as usize)
                    .map(|place| Device { name: name.clone(), id: id(place) }),
            );
        }
        devices
    }
}

/// Their ids: those that this process may see, or else all that NVIDIA's driver has.
fn host_gpus() -> Vec<String> {
    if let Ok(visible) = std::env::var("CUDA_VISIBLE_DEVICES") {
        // CUDA stops at the first word that names no device.
        let is_an_id = |id: &&str| {
            id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-")
        };
        return visible.split(',').map(str::trim).take_while(is_an_id).map(String::from).collect();
    }
    let is_a_gpu = |entry: &std::fs::DirEntry| {
        entry
            .file_name()
            .to_string_lossy()
            .strip_prefix("nvidia")
            .is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let count =
        std::fs::read_dir("/dev").map_or(0, |entries| entries.flatten().filter(is_a_gpu).count());
    (0..count).map(|id| id.to_string()).collect()
}

pub fn host_memory_bytes() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |host| host.ram_total())
}

pub fn host_cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}
