//! The user's directories: the current one, and those of the XDG convention.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// cmde's directory under the one that `variable` names, or under `usual` in the user's home.
pub fn directory(variable: &str, usual: &str) -> Option<PathBuf> {
    let named = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named(variable).or_else(|| Some(named("HOME")?.join(usual)))?.join("cmde"))
}

/// Where `cmde login` keeps the credentials that commands use when no cluster is named.
pub fn login() -> Option<PathBuf> {
    directory("XDG_CONFIG_HOME", ".config")
}

pub fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().context("cannot tell the current directory: change to one that exists")
}
