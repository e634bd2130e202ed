//! Where the outputs of many ranks and tasks go in one directory, so that none replaces another.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;

use cmde_protocol::staging::{Delivery, File};

#[derive(Default)]
pub struct Names(HashMap<OsString, blake3::Hash>);

impl Names {
    /// The first to bring a name keeps it. `None` if the same file has come before.
    pub fn choose(&mut self, from: &Delivery, file: &File) -> Option<PathBuf> {
        let (mut name, contents) = (file.path.clone(), blake3::hash(file.chunks.as_flattened()));
        while let Some(known) = self.0.get(&name) {
            if *known == contents {
                return None;
            }
            name.push(format!(".{}.{}", from.job, from.rank));
        }
        self.0.insert(name.clone(), contents);
        Some(name.into())
    }
}
