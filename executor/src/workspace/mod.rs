//! A directory that an executor makes for one life of a rank. It has the same path on every
//! executor, since a process remembers paths.
//!
//! ```text
//! work/      the private directory, which is part of the rank's images
//! script     a batch script, with `nodes` for PBS and `bin/srun` and its like
//! lock       held while the executor or a process of this life is left
//! ```

mod parcels;
mod tree;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cmde_protocol::control::Start;
use cmde_protocol::job::Script;
use cmde_snapshot::Given;
pub use parcels::Courier;
pub use tree::{Known, Tree};

const LOCK_FD: i32 = 1008;
/// An earlier life on this host is about to end, unless its executor is frozen.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);
/// In the executor's own directory, a link to each workspace that it has made.
const LINKS: &str = "workspaces";

pub struct Workspace {
    root: PathBuf,
    lock: File,
    link: PathBuf,
    /// It has outputs that could not be delivered.
    pub is_kept: bool,
}

pub fn root(start: &Start) -> PathBuf {
    start.spec.workspace(start.job, start.life.rank)
}

pub fn private_directory(start: &Start) -> Option<PathBuf> {
    start.spec.inputs.as_ref().map(|_| root(start).join("work"))
}

fn is_in_use(root: &Path) -> bool {
    File::open(root.join("lock")).is_ok_and(|lock| lock.try_lock().is_err())
}

/// It loses its name first, so that a process which is still inside goes with it.
fn remove(root: &Path) -> io::Result<()> {
    let refuse = root.with_file_name(format!("cmde-refuse-{}", cmde_transport::random()));
    fs::rename(root, &refuse)?;
    if fs::remove_dir_all(&refuse).is_err() {
        let entries = walkdir::WalkDir::new(&refuse).follow_root_links(false).into_iter().flatten();
        for directory in entries.filter(|entry| entry.file_type().is_dir()) {
            let _ = fs::set_permissions(directory.path(), Permissions::from_mode(0o700));
        }
        let _ = fs::remove_dir_all(&refuse);
    }
    Ok(())
}

/// Removes what an executor that was killed has left.
pub fn sweep(state_directory: &Path) {
    for link in state_directory.join(LINKS).read_dir().into_iter().flatten().flatten() {
        let Ok(target) = fs::read_link(link.path()) else { continue };
        let _ = (!is_in_use(&target)).then(|| remove(&target));
        let _ = fs::remove_file(link.path());
    }
}

impl Workspace {
    /// `None` for a rank that needs none.
    pub fn make(
        start: &Start,
        state_directory: &Path,
        given: &mut Given,
    ) -> io::Result<Option<Self>> {
        let (root, began) = (root(start), Instant::now());
        if start.spec.inputs.is_none() && start.spec.script().is_none() {
            return Ok(None);
        }
        while is_in_use(&root) && began.elapsed() < PATIENCE {
            std::thread::sleep(POLL);
        }
        if fs::symlink_metadata(&root).is_ok() {
            remove(&root)?;
        }
        DirBuilder::new().mode(0o700).create(&root)?;
        let link = state_directory.join(LINKS).join(cmde_transport::random().to_string());
        let lock = File::create_new(root.join("lock"))?;
        let workspace = Self { root, lock, link, is_kept: false };
        workspace.lock.lock()?;
        given.push((LOCK_FD, workspace.lock.try_clone()?.into()));
        // A full disk there only leaves this one behind after a kill.
        let _ = fs::create_dir_all(state_directory.join(LINKS))
            .and_then(|()| symlink(&workspace.root, &workspace.link));
        private_directory(start).map_or(Ok(()), fs::create_dir)?;
        start.spec.script().map_or(Ok(()), |script| workspace.furnish(script))?;
        Ok(Some(workspace))
    }

    fn furnish(&self, script: &Script) -> io::Result<()> {
        fs::write(self.root.join("script"), &script.text)?;
        fs::write(self.root.join("nodes"), "localhost\n".repeat(script.ranks as usize))?;
        let (bin, cmde) = (self.root.join("bin"), std::env::current_exe()?);
        // After an upgrade, Linux says so in the name.
        let cmde = cmde
            .to_str()
            .and_then(|path| path.strip_suffix(" (deleted)"))
            .map_or(&*cmde, Path::new);
        fs::create_dir(&bin)?;
        ["srun", "mpirun", "mpiexec"].iter().try_for_each(|name| symlink(cmde, bin.join(name)))
    }

    /// False once a later life on this host has taken the path over.
    pub fn is_current(&self) -> bool {
        let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|known| known.ino());
        inode(fs::metadata(self.root.join("lock"))) == inode(self.lock.metadata())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if !self.is_kept && self.is_current() {
            let _ = remove(&self.root);
        }
        let _ = fs::remove_file(&self.link);
    }
}
