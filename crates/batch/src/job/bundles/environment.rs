//! Packing a venv or a conda environment, so that it works under another path.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cmde_client::text;
use cmde_staging::bundle::{Archive, Packer};
use walkdir::WalkDir;

use super::is_the_systems;
use super::libraries::Libraries;

/// Where a venv's own Python goes, unless that is the system's.
const BASE: &str = ".base";
/// conda's cache, and the other environments under its base.
const LEFT_OUT: [&str; 2] = ["pkgs", "envs"];

struct Packing {
    packer: Packer,
    /// Files that may need shared libraries.
    objects: Vec<PathBuf>,
}

/// The way from the directory of `name` to `target`. Both are within the bundle.
fn relative(name: &Path, target: &Path) -> PathBuf {
    PathBuf::from_iter(name.iter().skip(1).map(|_| "..")).join(target)
}

/// A script that names an interpreter in `root` looks for it on the PATH instead.
fn with_portable_first_line(path: &Path, root: &Path) -> Result<Option<Vec<u8>>> {
    let start = [b"#!", root.join("bin/").as_os_str().as_encoded_bytes()].concat();
    if !text::head(path, start.len())?.starts_with(&start) {
        return Ok(None);
    }
    Ok(Some([b"#!/usr/bin/env -S ", &fs::read(path)?[start.len()..]].concat()))
}

impl Packing {
    fn add_file(&mut self, name: &Path, path: &Path, contents: Option<&[u8]>) -> Result<()> {
        let file_name = name.file_name().unwrap_or_default().to_string_lossy();
        if file_name.starts_with("__editable__") || file_name.ends_with(".egg-link") {
            bail!("{file_name} is of a package that lies outside it: install that without -e");
        }
        self.objects.extend(
            (file_name.contains(".so") || name.starts_with("bin")).then(|| path.to_owned()),
        );
        self.packer.add_file(name, path, contents).with_context(|| path.display().to_string())
    }

    /// Adds what is in `top` as `prefix`. `moved` are the real directories that are in the bundle, each with its name there.
    fn add_tree(
        &mut self,
        top: &Path,
        prefix: &Path,
        moved: &[(PathBuf, &str)],
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let name_of = |path: &Path| prefix.join(path.strip_prefix(top).unwrap_or(path));
        for entry in WalkDir::new(top)
            .min_depth(1)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|entry| is_wanted(&name_of(entry.path())))
        {
            let entry = entry?;
            let (path, name, kind) = (entry.path(), name_of(entry.path()), entry.file_type());
            if kind.is_dir() {
                self.packer.add_directory(&name)?;
            } else if kind.is_file() {
                let contents = name
                    .starts_with("bin")
                    .then(|| with_portable_first_line(path, top))
                    .transpose()?;
                self.add_file(&name, path, contents.flatten().as_deref())?;
            } else if let Some(real) = path.canonicalize().ok().filter(|_| kind.is_symlink()) {
                let inside = moved
                    .iter()
                    .find_map(|(from, to)| Some(Path::new(to).join(real.strip_prefix(from).ok()?)));
                match inside {
                    Some(target) => self
                        .packer
                        .add_link(&name, &relative(&name, &Path::new(".").join(target)))?,
                    None if is_the_systems(&real) => self.packer.add_link(&name, &real)?,
                    None if real.is_file() => self.add_file(&name, &real, None)?,
                    None => bail!(
                        "{} is a link to a directory outside it: copy that there",
                        path.display()
                    ),
                }
                self.objects
                    .extend(name.to_string_lossy().contains(".so").then(|| path.to_owned()));
            }
        }
        Ok(())
    }
}

/// The libraries that it needs from outside are added to `libraries`.
pub fn pack(root: &Path, libraries: &mut Libraries) -> Result<Archive> {
    let mut packing = Packing { packer: Packer::new()?, objects: Vec::new() };
    let (settings_path, mut moved) = (root.join("pyvenv.cfg"), vec![(root.canonicalize()?, "")]);
    let settings = fs::read_to_string(&settings_path).unwrap_or_default();
    let pairs = || {
        settings
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.trim(), value.trim()))
    };
    let python = root.join("bin/python").canonicalize().ok();
    let home =
        pairs().find(|(key, _)| *key == "home").map(|(_, home)| Path::new(home).canonicalize());
    let base = match (home.transpose().context("its Python is gone")?, python) {
        (Some(_), Some(python)) if is_the_systems(&python) => None,
        (Some(home), _) if is_the_systems(&home) => None,
        (Some(_), Some(python)) if !python.starts_with(&moved[0].0) => {
            python.ancestors().nth(2).map(|base| (base.to_owned(), python.clone()))
        }
        (Some(_), _) => {
            bail!("it has a copy of its Python, and no link: make it again without --copies")
        }
        (None, _) => None,
    };
    if let Some((base, python)) = &base {
        moved.push((base.clone(), BASE));
        let sees_packages = pairs().any(|pair| pair == ("include-system-site-packages", "true"));
        let interpreter = Path::new(BASE).join(python.strip_prefix(base)?);
        packing.packer.add_directory(BASE.as_ref())?;
        packing.add_tree(base, BASE.as_ref(), &moved, |name| {
            let parts = Vec::from_iter(name.iter().skip(1).map(|part| part.to_string_lossy()));
            let is_spare = |part: &str| {
                part == "test"
                    || part.starts_with("config-")
                    || (part == "site-packages" && !sees_packages)
            };
            interpreter.starts_with(name)
                || (parts[0].starts_with("lib") && !parts.get(2).is_some_and(|part| is_spare(part)))
        })?;
        libraries.add_those_of(python, true)?;
        // Without `home`, Python looks for its standard library beside its real file.
        let kept = pairs()
            .filter(|(key, _)| *key != "home")
            .map(|(key, value)| format!("{key} = {value}\n"));
        packing.add_file(
            "pyvenv.cfg".as_ref(),
            &settings_path,
            Some(String::from_iter(kept).as_bytes()),
        )?;
    }
    packing.add_tree(root, "".as_ref(), &moved, |name| {
        !LEFT_OUT.iter().any(|left| name == Path::new(left))
            && (base.is_none() || name != Path::new("pyvenv.cfg"))
    })?;
    libraries.settled.extend(
        packing
            .objects
            .iter()
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())),
    );
    packing.objects.iter().try_for_each(|object| libraries.add_those_of(object, false))?;
    Ok(packing.packer.finish()?)
}
