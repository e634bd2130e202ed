//! The shared libraries that programs need, as the loader of this host finds them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use cmde_client::outcome::usage;
use cmde_foreign::needed_libraries;
use cmde_staging::bundle::{Archive, Packer};

use super::REMEDY;

/// What every executor has its own of: the C library, MPI and the GPU's driver. A name is cut at `.so`.
const OWN_TO_A_HOST: &str = "ld-linux-x86-64 libBrokenLocale libanl libc libdl libm libmvec libpthread libresolv librt \
    libthread_db libutil libmpi libmpich libmpi_mpifh libcuda libnvidia-ml";

fn travels(name: &str) -> bool {
    !OWN_TO_A_HOST.split_whitespace().any(|own| name.split(".so").next() == Some(own))
}

/// Each library that the loader finds for `file`, by the name that it is asked for.
fn resolve(file: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let listed = Command::new("ldd").arg(file).env_remove("LD_PRELOAD").output();
    let listed = listed.with_context(|| {
        format!("cannot run ldd to find the libraries of {}: install it, {REMEDY}", file.display())
    })?;
    let entry = |line: &str| {
        let (name, place) = line.trim().split_once(" => ")?;
        Some((name.to_owned(), place.rsplit_once(" (0x")?.0.into()))
    };
    Ok(String::from_utf8_lossy(&listed.stdout).lines().filter_map(entry).collect())
}

#[derive(Default)]
pub struct Libraries {
    found: BTreeMap<String, PathBuf>,
    /// Names that need no search: an environment has them, or they are known to be missing.
    pub settled: BTreeSet<String>,
}

impl Libraries {
    /// A plug-in that lacks a library may never be loaded, so only a file that `is_a_program` is refused for that.
    pub fn add_those_of(&mut self, file: &Path, is_a_program: bool) -> Result<()> {
        let (mut wanted, mut resolved) = (needed_libraries(file), None);
        while let Some(name) = wanted.pop() {
            if !travels(&name)
                || self.found.contains_key(&name)
                || (!is_a_program && self.settled.contains(&name))
            {
                continue;
            }
            let places: &BTreeMap<_, _> = match &resolved {
                Some(places) => places,
                None => resolved.insert(resolve(file)?),
            };
            match places.get(&name) {
                Some(path) => {
                    wanted.extend(needed_libraries(path));
                    self.found.insert(name, path.clone());
                }
                None if is_a_program => {
                    let cause = if name.contains('/') {
                        "by its path, so that cannot travel: link it with -l"
                    } else {
                        "which is not found here: put its directory in LD_LIBRARY_PATH"
                    };
                    return Err(usage(format!(
                        "{} needs {name}, {cause}, {REMEDY}",
                        file.display()
                    )));
                }
                None => _ = self.settled.insert(name),
            }
        }
        Ok(())
    }

    /// `None` if there are none.
    pub fn pack(self) -> Result<Option<Archive>> {
        if self.found.is_empty() {
            return Ok(None);
        }
        let mut packer = Packer::new()?;
        for (name, path) in &self.found {
            packer
                .add_file(name.as_ref(), path, None)
                .with_context(|| format!("cannot send {}", path.display()))?;
        }
        Ok(Some(packer.finish()?))
    }
}
