//! `local.json`: what a local cluster should consist of.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cmde_client::outcome::usage;
use cmde_protocol::Role;
use serde::{Deserialize, Serialize};

use super::{Cluster, Life, Part, Settings};
use crate::offer::Offer;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Configuration {
    version: u32,
    #[serde(flatten)]
    pub settings: Settings,
    pub slots: u32,
    pub parts: Vec<Part>,
}

impl Configuration {
    pub fn new(settings: Settings) -> Self {
        let parts = vec![Part::new(Role::Dispatcher, 1, 0)];
        Self { version: VERSION, settings, slots: 1, parts }
    }

    pub fn load(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join("local.json");
        let read = || -> Result<Self> {
            let value: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
            if value["version"] != VERSION {
                bail!("it has version {}, and this cmde reads {VERSION}", value["version"]);
            }
            Ok(serde_json::from_value(value)?)
        };
        let loaded = path.exists().then(read).transpose();
        loaded.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn existing(directory: &Path) -> Result<Self> {
        let name = directory.display();
        let cause = format!("there is no local cluster in {name}: `cmde local start` makes one");
        Self::load(directory)?.ok_or_else(|| usage(cause))
    }

    pub fn store(&self, directory: &Path) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.as_file().sync_all()?;
        file.persist(directory.join("local.json"))?;
        Ok(())
    }

    pub fn count(&self, role: Role) -> u32 {
        self.parts.iter().filter(|part| part.role == role).count() as u32
    }

    pub fn add(&mut self, role: Role, slots: u32, offer: Offer) -> Part {
        let number = self.count(role) + 1;
        let part = match role {
            Role::Executor if number == 1 => {
                Part { role, number, slots, offer: offer.with_host_gpus() }
            }
            Role::Executor => Part { role, number, slots, offer },
            _ => Part::new(role, number, 0),
        };
        self.parts.push(part);
        self.number_gpus();
        self.parts[self.parts.len() - 1].clone()
    }

    /// Executors of one host must not have the same GPU.
    pub fn number_gpus(&mut self) {
        let mut next = 0;
        for Part { offer, .. } in self.parts.iter_mut().filter(|part| part.offer.gpus() > 0) {
            offer.first_gpu = next;
            next += offer.gpus();
        }
    }

    pub fn cluster(&self, directory: &Path) -> Result<Cluster> {
        let directory = directory.canonicalize()?;
        Ok(Cluster { directory, settings: self.settings.clone(), life: Life::Local })
    }
}
