//! What a machine's owner lends to jobs that it confines.

use std::path::{Path, PathBuf};

use cmde_protocol::control::Start;
use cmde_protocol::job::USUAL_SCRATCH;
use cmde_snapshot::Confinement;

use crate::{Config, workspace};

const SYSTEM: [&str; 14] = [
    "/bin", "/sbin", "/usr", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/nix",
    "/snap", "/cvmfs", "/proc", "/sys",
];

/// The paths are canonical.
#[derive(Clone, Default)]
pub struct Loan {
    pub shared: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
    /// Another place for workspaces.
    pub scratch: Option<PathBuf>,
}

impl Loan {
    /// The directory through which jobs could read `path`.
    pub fn exposure_of(&self, path: &Path) -> Option<PathBuf> {
        self.readable().chain(self.shared.clone()).find(|top| path.starts_with(top))
    }

    fn readable(&self) -> impl Iterator<Item = PathBuf> {
        SYSTEM.into_iter().map(PathBuf::from).chain(self.read_only.clone())
    }

    /// For what the executor writes on behalf of any job.
    pub(crate) fn shared_paths(&self) -> Confinement {
        Confinement { writable: self.shared.clone(), ..Confinement::default() }
    }

    /// The job has chosen the path, and whatever is there will be removed.
    pub(crate) fn allows_workspace(&self, root: &Path) -> bool {
        root.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cmde-"))
            && self.allows_scratch(root)
    }

    pub(crate) fn allows_scratch(&self, path: &Path) -> bool {
        let mut places = USUAL_SCRATCH.into_iter().map(Path::new).chain(self.scratch.as_deref());
        places.any(|place| path.parent() == Some(place))
    }
}

impl Config {
    pub(crate) fn confinement_of(&self, start: &Start) -> Option<Confinement> {
        let loan = self.loan.as_ref()?;
        let own = [self.library_directory.clone()]
            .into_iter()
            .chain(std::env::current_exe())
            .chain(workspace::bundles(start, self).map(|(_, _, directory)| directory));
        let workspace = workspace::is_needed(start).then(|| workspace::root(start));
        Some(Confinement {
            readable: loan.readable().chain(own).collect(),
            writable: loan.shared.iter().cloned().chain(workspace).collect(),
            file_bytes: self.most_bytes[1],
        })
    }
}
