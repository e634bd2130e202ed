//! The program that a command names.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cmde_client::outcome::{failure, usage};
use cmde_protocol::job::Application;
use cmde_protocol::job::Program;
use cmde_protocol::job::exit_status::{NO_PROGRAM, NOT_EXECUTABLE};
use nix::unistd::{AccessFlags, access};

use super::several::Part;

pub fn named(name: &OsStr, directory: &Path) -> Result<Program> {
    Ok(match name.to_str().and_then(|name| name.strip_prefix("builtin:")) {
        Some(workload) => Program::Builtin(workload.into()),
        None => Program::File { path: find(name, directory)?.into(), name: name.into() },
    })
}

/// In a container, they are looked for only when they start.
pub fn several(parts: Vec<Part>, directory: &Path, is_contained: bool) -> Result<Program> {
    let mut found = BTreeMap::new();
    let mut application = |Part { ranks, number, directory: own, environment, mut command }| {
        let (name, place) = (command.remove(0), directory.join(own.clone().unwrap_or_default()));
        if name.as_encoded_bytes().starts_with(b"builtin:") {
            return Err(usage(format!(
                "{} cannot be one of several programs: run it by itself",
                name.display()
            )));
        } else if !place.is_dir() {
            return Err(usage(format!("cannot run in {}: name a directory", place.display())));
        }
        let path = match found.entry((name.clone(), place.clone())) {
            _ if is_contained => name.clone(),
            Entry::Occupied(known) => OsString::clone(known.get()),
            // Launchers differ on whether a relative path is from the program's directory, or from their own.
            Entry::Vacant(entry) => entry
                .insert(find(&name, &place).or_else(|_| find(&name, directory))?.into())
                .clone(),
        };
        Ok(Application {
            ranks,
            number,
            path,
            name,
            arguments: command,
            directory: own,
            environment,
        })
    };
    Ok(Program::Several(parts.into_iter().map(&mut application).collect::<Result<_>>()?))
}

/// Refuses a program that would run as so many jobs of one rank.
pub fn check_for_several_ranks(program: &Program) -> Result<()> {
    let files = BTreeMap::from_iter(program.files());
    let objection = files
        .into_iter()
        .find_map(|(path, name)| cmde_foreign::objection_to_several(path.as_ref(), name.display()));
    objection.map_or(Ok(()), |objection| Err(failure(NOT_EXECUTABLE, objection)))
}

/// The path of the image that `program` is to run in.
pub fn image(path: &Path, program: &Program) -> Result<OsString> {
    let is_builtin = |name: &OsStr| name.as_encoded_bytes().starts_with(b"builtin:");
    if program.files().is_empty() || program.files().iter().any(|(_, name)| is_builtin(name)) {
        return Err(usage(
            "--container is for a program of the image's: in a script, give it to `cmde run`",
        ));
    }
    let real = path.canonicalize().map_err(|error| {
        usage(format!("cannot use the image {}: {error}; name a file or a directory, as from `apptainer pull`", path.display()))
    });
    real.map(Into::into)
}

pub fn on_path(name: &OsStr) -> Option<PathBuf> {
    let search = std::env::var_os("PATH")?;
    std::env::split_paths(&search)
        .map(|place| place.join(name))
        .find(|path| path.is_absolute() && is_executable(path))
}

pub fn short_name(program: &Program) -> String {
    let name = match program {
        Program::Builtin(workload) => return workload.clone(),
        Program::File { name, .. } => name,
        Program::Script(script) => &script.name,
        Program::Several(all) => &all[0].name,
    };
    Path::new(name).file_name().unwrap_or(name).to_string_lossy().into_owned()
}

/// `None` for a file that may be run but not read, for what is built in, and for several programs.
pub fn hash(program: &Program) -> Option<String> {
    let hash = match program {
        Program::File { path, .. } => {
            blake3::Hasher::new().update_reader(File::open(path).ok()?).ok()?.finalize()
        }
        Program::Script(script) => blake3::hash(&script.text),
        Program::Builtin(_) | Program::Several(_) => return None,
    };
    Some(hash.to_string())
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// Finds a program as a shell would, but a bare name may also be in the current directory, as under mpiexec.
fn find(name: &OsStr, directory: &Path) -> Result<PathBuf> {
    let is_bare = !name.as_encoded_bytes().contains(&b'/');
    let search = std::env::var_os("PATH").filter(|_| is_bare);
    let places = search.iter().flat_map(std::env::split_paths).chain([PathBuf::new()]);
    let present: Vec<PathBuf> = places
        .map(|place| directory.join(place).join(name))
        .filter(|path| !name.is_empty() && path.exists())
        .collect();
    let (name, runnable) = (name.display(), present.iter().find(|path| is_executable(path)));
    let cause = match (runnable, present.first()) {
        (Some(path), _) => match cmde_foreign::objection(path, &name) {
            None => return Ok(path.clone()),
            Some(objection) => objection,
        },
        (_, Some(path)) if path.is_dir() => format!("{name} is a directory: name a program"),
        (_, Some(_)) => {
            format!("{name} is not executable: use `chmod +x`, or put its interpreter before it")
        }
        _ if is_bare => format!("there is no program {name}, here or on the PATH"),
        _ => format!("there is no program {name}: check the path"),
    };
    Err(failure(if present.is_empty() { NO_PROGRAM } else { NOT_EXECUTABLE }, cause))
}
