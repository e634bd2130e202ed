//! A directory that an executor makes for one incarnation of a rank. It has the same path on every
//! executor, since a process remembers paths.
//!
//! ```text
//! work/      the private directory, which is part of the rank's images
//! script     a batch script, with `nodes` for PBS, `bin/srun` and its like, and `bashrc`
//! environment, libraries   links to the job's bundles in this executor's cache
//! lib        a link to this executor's libmp
//! rootfs-*   what Apptainer has unpacked
//! lock       held while the executor or a process of this incarnation is left
//! ```

mod bundles;
mod staged_files;
mod steps;
mod tree;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use bundles::bundles;
use cmde_protocol::control::Start;
use cmde_protocol::job::Script;
use cmde_protocol::nodes::Nodes;
use cmde_protocol::step::LAUNCHERS;
use cmde_snapshot::Given;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
pub use staged_files::{CACHE_PART_OF_DISK, Courier};
pub use steps::Parcels;
pub use tree::{Known, Tree};

use crate::Config;

pub const LIBRARY: &str = "lib";
pub const BASHRC: &str = "bashrc";
/// Every bash of a script reads this after its profile, which may have set the `PATH` anew. So may the script itself.
const KEEP_LAUNCHERS: &str = r#"{
case ":${PATH-}:" in *":$CMDE_LAUNCHERS:"*) ;; *) PATH=$CMDE_LAUNCHERS${PATH:+:$PATH} ;; esac
command_not_found_handle() {
    [ ! -x "${CMDE_LAUNCHERS-}/$1" ] || exec "$CMDE_LAUNCHERS/$1" "${@:2}"
    echo "${BASH_SOURCE[1]-$0}: line ${BASH_LINENO[0]}: $1: command not found" >&2
    return 127
}
} 2>/dev/null
if { [ -r "${CMDE_BASH_ENV-}" ]; } 2>/dev/null; then . "$CMDE_BASH_ENV"; fi
"#;
const LOCK_FD: i32 = 1008;
/// An earlier incarnation on this host is about to end, unless its executor is frozen.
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
    start.spec.workspace(start.job, start.incarnation.rank)
}

pub fn is_needed(start: &Start) -> bool {
    let spec = &start.spec;
    spec.roams || spec.inputs.is_some() || spec.script().is_some() || spec.container.is_some()
}

/// What it takes of the disk, without what has no name.
pub fn bytes_used(root: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(root).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| 512 * metadata.blocks()).sum()
}

pub fn private_directory(start: &Start) -> Option<PathBuf> {
    start.spec.inputs.as_ref().map(|_| root(start).join("work"))
}

fn is_in_use(root: &Path) -> bool {
    File::open(root.join("lock")).is_ok_and(|lock| lock.try_lock().is_err())
}

/// Kills the processes of an incarnation whose executor is frozen, since the path is about to be another's.
fn end_occupants(root: &Path) {
    let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let Some(lock) = identity(root.join("lock")) else { return };
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let id = process.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        // Opened first, so that the id cannot pass to another process meanwhile.
        let Some(pidfd) = id.and_then(|id| pidfd_open(id, PidfdFlags::empty()).ok()) else {
            continue;
        };
        // An executor has the lock under any number, and may have this one by chance.
        let is_an_executor = fs::read(process.path().join("cmdline"))
            .is_ok_and(|words| words.split(|&byte| byte == 0).nth(1) == Some(b"executor"));
        if identity(process.path().join(format!("fd/{LOCK_FD}"))) == Some(lock) && !is_an_executor {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

/// It loses its name first, so that a process which is still inside goes with it.
fn remove(root: &Path) -> io::Result<()> {
    let refuse = root.with_file_name(format!("cmde-refuse-{}", cmde_transport::random()));
    fs::rename(root, &refuse)?;
    remove_all(&refuse);
    Ok(())
}

/// With the directories that a program has made read-only.
pub fn remove_all(root: &Path) {
    if fs::remove_dir_all(root).is_err() {
        let entries = walkdir::WalkDir::new(root).follow_root_links(false).into_iter().flatten();
        for directory in entries.filter(|entry| entry.file_type().is_dir()) {
            let _ = fs::set_permissions(directory.path(), Permissions::from_mode(0o700));
        }
        let _ = fs::remove_dir_all(root);
    }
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
    pub fn make(start: &Start, config: &Config, given: &mut Given) -> io::Result<Option<Self>> {
        let (root, began) = (root(start), Instant::now());
        let state_directory = &config.state_directory;
        if !is_needed(start) {
            return Ok(None);
        } else if config.loan.as_ref().is_some_and(|loan| !loan.allows_workspace(&root)) {
            let cause = "its owner allows only /tmp, /var/tmp and its own --scratch";
            return Err(io::Error::other(cause));
        }
        while is_in_use(&root) && began.elapsed() < PATIENCE {
            std::thread::sleep(POLL);
        }
        if is_in_use(&root) {
            end_occupants(&root);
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
        symlink(&config.library_directory, workspace.root.join(LIBRARY))?;
        private_directory(start).map_or(Ok(()), fs::create_dir)?;
        bundles(start, config).try_for_each(|(bundle, _, directory)| {
            symlink(directory, workspace.root.join(&bundle.name))
        })?;
        start
            .spec
            .script()
            .map_or(Ok(()), |script| workspace.furnish(script, start.spec.nodes.as_ref()))?;
        Ok(Some(workspace))
    }

    fn furnish(&self, script: &Script, nodes: Option<&Nodes>) -> io::Result<()> {
        fs::write(self.root.join("script"), &script.text)?;
        fs::write(
            self.root.join("nodes"),
            nodes.map_or_else(|| "localhost\n".repeat(script.ranks as usize), Nodes::file),
        )?;
        fs::write(self.root.join(BASHRC), KEEP_LAUNCHERS)?;
        let (bin, cmde) = (self.root.join("bin"), std::env::current_exe()?);
        // After an upgrade, Linux says so in the name.
        let replaced = cmde.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
        let cmde = replaced.map_or(&*cmde, Path::new);
        fs::create_dir(&bin)?;
        LAUNCHERS.iter().try_for_each(|name| symlink(cmde, bin.join(name)))
    }

    /// False once a later incarnation on this host has taken the path over.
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
