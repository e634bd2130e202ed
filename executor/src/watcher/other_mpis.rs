//! Notices a process that is about to run a real MPI without libmp. Each rank would be a job by itself.
//! libmp notices the rest, in the processes that load it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cmde_syscalls::{Call, Caller, Name};

use crate::PRELOADS;

/// As the loader opens a library.
const LOADERS_FLAGS: i32 = nix::libc::O_RDONLY | nix::libc::O_CLOEXEC;

/// Why the call must not be made, with the remedy.
pub fn objection(caller: Caller, call: Call) -> Option<String> {
    match call {
        Call::Execute(name) => {
            let spelling = caller.spelling(name).ok()?;
            let path = reach(caller, name, &spelling);
            cmde_foreign::is_wholly_static(&path)
                .then(|| cmde_foreign::objection(&path, spelling.display()))?
        }
        Call::Open { name, flags: LOADERS_FLAGS } => {
            let spelling = caller.spelling(name).ok().filter(|path| is_an_mpi(path))?;
            let path = reach(caller, name, &spelling);
            // Only our own directory has that header.
            let is_real = path.exists() && !path.with_file_name("cmde.h").exists();
            (is_real && loads_without_libmp(caller)?).then(|| {
                let (program, library) = (caller.text("comm").unwrap_or_default(), spelling.display());
                format!(
                    "{} loads {library}, since cmde's library is no longer preloaded: have the wrapper or container add to LD_PRELOAD and LD_LIBRARY_PATH, and not clear or replace them",
                    program.trim()
                )
            })
        }
        _ => None,
    }
}

fn is_an_mpi(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"libmpi.so.") || name.starts_with(b"libmpich.so.")
}

/// Our way to the file, which may be in a container.
fn reach(caller: Caller, name: Name, spelling: &Path) -> PathBuf {
    let (start, rest) = match (spelling.strip_prefix("/"), name.directory) {
        (Ok(from_root), _) => (caller.path("root"), from_root),
        (_, nix::libc::AT_FDCWD) => (caller.path("cwd"), spelling),
        (_, descriptor) => (caller.path(format_args!("fd/{descriptor}")), spelling),
    };
    start.components().chain(rest.components()).collect()
}

/// Whether the call is the loader's, and not that of a program which copies or examines the file.
fn loads_without_libmp(caller: Caller) -> Option<bool> {
    let call = caller.text("syscall").ok()?;
    let counter = u64::from_str_radix(call.trim().rsplit("0x").next()?, 16).ok()?;
    let maps = std::fs::read(caller.path("maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let has_counter =
        |line: &&str| cmde_syscalls::range_of(line).is_some_and(|range| range.contains(&counter));
    let is_loaders = maps.lines().find(has_counter)?.rsplit('/').next()?.starts_with("ld-");
    Some(is_loaders && !maps.contains(&format!("/{}", PRELOADS[0])))
}
