//! Which files a job's `inputs` and `outputs` name.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use cmde_protocol::staging::{check_size, stays_inside};
use glob::{MatchOptions, Pattern};
use walkdir::WalkDir;

use crate::{Error, at};

/// With none, every file matches. One that matches a directory matches all that is in it.
pub struct Patterns(Vec<Pattern>);

fn pattern(text: &str) -> Result<Pattern, Error> {
    if text.is_empty() || !stays_inside(text.as_ref()) {
        return Err(Error::Refused(format!(
            "`{text}` is not inside the job's directory: give a relative path with no `..`"
        )));
    }
    let parts = Path::new(text).components().filter(|part| *part != Component::CurDir);
    Pattern::new(&PathBuf::from_iter(parts).to_string_lossy())
        .map_err(|error| Error::Refused(format!("`{text}` is not a pattern: {}", error.msg)))
}

fn unreadable(error: walkdir::Error) -> Error {
    Error::File { path: error.path().unwrap_or(Path::new("")).into(), cause: error.into() }
}

impl Patterns {
    pub fn new(texts: &[String]) -> Result<Self, Error> {
        texts.iter().map(|text| pattern(text)).collect::<Result<_, _>>().map(Self)
    }

    pub fn matches(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |pattern: &Pattern| {
            path.ancestors().any(|path| pattern.matches_with(&path.to_string_lossy(), options))
        };
        self.0.is_empty() || self.0.iter().any(matches)
    }

    /// The directories that they name outright, which a program may count on being there.
    pub fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().filter_map(|pattern| {
            let is_plain = |path: &&Path| !path.to_string_lossy().contains(['*', '?', '[']);
            Path::new(pattern.as_str()).ancestors().skip(1).find(is_plain).map(PathBuf::from)
        })
    }

    /// The files under `root` that match. A link counts if it leads to a file that is under it too.
    pub fn find(&self, root: &Path) -> Result<Vec<PathBuf>, Error> {
        let (root, mut found) = (root.canonicalize().map_err(at(root))?, Vec::new());
        for entry in WalkDir::new(&root).min_depth(1).sort_by_file_name() {
            let entry = match entry {
                // A rank that still runs has removed it.
                Err(error) if error.path().is_some_and(|path| !path.exists()) => continue,
                entry => entry.map_err(unreadable)?,
            };
            let is_inside = |target: PathBuf| target.starts_with(&root) && target.is_file();
            let is_a_file = entry.file_type().is_file()
                || (entry.path_is_symlink() && entry.path().canonicalize().is_ok_and(is_inside));
            let name = entry.path().strip_prefix(&root).ok();
            found.extend(name.filter(|name| is_a_file && self.matches(name)).map(PathBuf::from));
        }
        Ok(found)
    }
}

/// The files under `root` that each of `texts` names. Each must name some.
pub fn inputs(root: &Path, texts: &[String]) -> Result<BTreeSet<PathBuf>, Error> {
    let root = root.canonicalize().map_err(at(root))?;
    let (mut found, mut bytes) = (BTreeSet::new(), 0u64);
    for text in texts {
        let named = pattern(text).map(|pattern| match root.join(text) {
            outright if outright.exists() => vec![outright],
            _ => glob::glob(&format!("{}/{pattern}", Pattern::escape(&root.to_string_lossy())))
                .map_or(Vec::new(), |paths| paths.flatten().collect()),
        })?;
        if named.is_empty() {
            let cause = format!("there is no input {text} in {}: check the path", root.display());
            return Err(Error::Refused(cause));
        }
        for entry in named.iter().flat_map(|path| WalkDir::new(path).follow_links(true)) {
            let path = entry.map_err(unreadable)?.into_path();
            let name = PathBuf::from_iter(path.strip_prefix(&root).unwrap_or(&path).components());
            if !path.canonicalize().map_err(at(&path))?.starts_with(&root) {
                return Err(Error::Refused(format!(
                    "the input {} is a link that leads out of the job's directory: copy it there",
                    name.display()
                )));
            }
            let metadata = path.metadata().map_err(at(&path))?;
            if metadata.is_file() && found.insert(name) {
                bytes = bytes.saturating_add(metadata.len());
            }
            check_size(found.len(), bytes)
                .map_err(|cause| Error::Refused(format!("the inputs cannot be sent: {cause}")))?;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_outside_the_directory_is_named() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("job [1]");
        std::fs::create_dir_all(root.join("data/deep")).unwrap();
        for file in ["../secret", "a.json", "data/b.json", "data/deep/c.txt"] {
            std::fs::write(root.join(file), "").unwrap();
        }
        std::os::unix::fs::symlink("../secret", root.join("link.json")).unwrap();
        let outputs = |text: &str| Patterns::new(&[text.into()]).unwrap().find(&root).unwrap();
        assert_eq!(outputs("*.json"), [Path::new("a.json")]);
        assert_eq!(outputs("./data/"), ["data/b.json", "data/deep/c.txt"].map(Path::new));
        let inputs = |text: &str| inputs(&root, &[text.into()]).map_err(|error| error.to_string());
        assert_eq!(Vec::from_iter(inputs("./dat*").unwrap()), outputs("data"));
        for (text, cause) in [
            ("../secret", "not inside"),
            ("data/../../secret", "not inside"),
            ("/etc", "not inside"),
            ("*.json", "leads out"),
            ("*.csv", "there is no input"),
        ] {
            assert!(inputs(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
