//! What a file or a directory has besides its contents: its mode, its owners and its extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use rustix::fs::{XattrFlags, lgetxattr, llistxattr, lremovexattr, lsetxattr};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Found;

/// The others are the system's to set.
const USERS_OWN: [&[u8]; 2] = [b"user.", b"system.posix_acl_"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    mode: u32,
    /// The user and the group.
    owners: (u32, u32),
    /// `None` if they cannot be read.
    extended: Option<BTreeMap<Vec<u8>, Vec<u8>>>,
}

/// `get` tells the size when it is given no room.
fn sized(get: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; get(&mut []).ok()?];
    let len = if bytes.is_empty() { 0 } else { get(&mut bytes).ok()? };
    bytes.truncate(len);
    Some(bytes)
}

fn extended(path: &Path) -> Option<BTreeMap<Vec<u8>, Vec<u8>>> {
    let names = sized(|room| llistxattr(path, room))?;
    let is_own = |name: &&[u8]| USERS_OWN.iter().any(|start| name.starts_with(start));
    let pair = |name: &[u8]| Some((name.into(), sized(|room| lgetxattr(path, name, room))?));
    names.split(|&byte| byte == 0).filter(is_own).map(pair).collect()
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let is_right = fs::symlink_metadata(path)?.permissions().mode() & 0o7777 == mode;
    if is_right { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(mode)) }
}

impl Attributes {
    pub fn of(path: &Path, found: Found) -> Self {
        Self { mode: found.mode, owners: found.owners, extended: extended(path) }
    }

    pub fn give_to(&self, path: &Path) -> io::Result<()> {
        let status = fs::symlink_metadata(path)?;
        if (status.uid(), status.gid()) != self.owners {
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
            for name in now.keys().filter(|name| !wanted.contains_key(*name)) {
                lremovexattr(path, &name[..])?;
            }
            for (name, value) in wanted.iter().filter(|(name, value)| now.get(*name) != Some(value))
            {
                lsetxattr(path, &name[..], value, XattrFlags::empty())?;
            }
        }
        set_mode(path, self.mode)
    }
}
