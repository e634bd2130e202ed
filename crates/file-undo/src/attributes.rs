//! What a file or a directory has besides its contents: its mode, its owners and its extended attributes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Found;

/// The others are the system's to set.
const USERS_OWN: [&[u8]; 2] = [b"user.", b"system.posix_acl_"];

/// One of the [`Attributes`], which a call changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Aspect {
    Mode,
    Owners,
    Extended(OsString),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    mode: u32,
    /// The user and the group.
    owners: (u32, u32),
    /// `None` if they cannot be read.
    extended: Option<BTreeMap<OsString, Vec<u8>>>,
}

fn extended(path: &Path) -> Option<BTreeMap<OsString, Vec<u8>>> {
    let is_own = |name: &OsString| USERS_OWN.iter().any(|start| name.as_bytes().starts_with(start));
    let pair = |name| xattr::get(path, &name).ok()?.map(|value| (name, value));
    xattr::list(path).ok()?.filter(is_own).map(pair).collect()
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let is_right = fs::symlink_metadata(path)?.permissions().mode() & 0o7777 == mode;
    if is_right { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(mode)) }
}

impl Attributes {
    pub fn of(path: &Path, found: Found) -> Self {
        Self { mode: found.mode, owners: found.owners, extended: extended(path) }
    }

    /// To a copy, or a directory that has been made again.
    pub fn give_to(&self, path: &Path) -> io::Result<()> {
        self.restore(path, |_| true)
    }

    /// The mode, which a change of any other may have touched, and those for which `has_changed`.
    pub fn restore(&self, path: &Path, has_changed: impl Fn(Aspect) -> bool) -> io::Result<()> {
        let status = fs::symlink_metadata(path)?;
        if has_changed(Aspect::Owners) && (status.uid(), status.gid()) != self.owners {
            // Only root can give a file away, or to a group that is not its own.
            let _ = lchown(path, Some(self.owners.0), None);
            let _ = lchown(path, None, Some(self.owners.1));
        }
        if let Some(wanted) = &self.extended
            && extended(path).as_ref() != Some(wanted)
        {
            // The job may have taken its own right to them away. Another's file keeps its mode.
            let _ = set_mode(path, self.mode | 0o600);
            let now = extended(path).unwrap_or_default();
            for name in BTreeSet::from_iter(now.keys().chain(wanted.keys())) {
                match wanted.get(name) {
                    value if value == now.get(name) => {}
                    _ if !has_changed(Aspect::Extended(name.clone())) => {}
                    Some(value) => xattr::set(path, name, value)?,
                    None => xattr::remove(path, name)?,
                }
            }
        }
        set_mode(path, self.mode)
    }
}
