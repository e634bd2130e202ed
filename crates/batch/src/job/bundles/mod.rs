//! The software that travels with a job to private directories: its Python or conda environment, and shared libraries.

mod environment;
mod libraries;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cmde_client::outcome::usage;
use cmde_client::text;
use cmde_protocol::job::{Bundle, JobSpec};
use cmde_staging::bundle::Archive;
use libraries::Libraries;

use super::files::SYSTEM;
use super::{program, setting};

const REMEDY: &str = "or give --no-bundles if every executor has it";

fn is_the_systems(path: &Path) -> bool {
    SYSTEM.into_iter().chain(["/lib", "/lib64", "/etc"]).any(|system| path.starts_with(system))
}

/// The words of a shell's code, without its comments.
pub fn words(code: &str) -> BTreeSet<String> {
    let lines = code
        .lines()
        .map(|line| line.strip_prefix("#!").unwrap_or(line))
        .filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| {
        line.split(|letter: char| letter.is_whitespace() || ";|&<>()\"'`=".contains(letter))
    });
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}

/// The environment that has this command in its `bin`, unless that is the system's.
fn environment_of(command: &Path) -> Option<PathBuf> {
    let root: PathBuf = command
        .parent()
        .filter(|bin| bin.ends_with("bin") && command.exists())?
        .parent()?
        .components()
        .collect();
    let is_one = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| root.join(mark).exists());
    (is_one && !is_the_systems(&root)).then_some(root)
}

pub struct Software {
    /// The path that the job knows it by.
    pub environment: Option<PathBuf>,
}

impl Software {
    /// Finds the environment whose commands the job names, and has the job use it as if it were activated.
    pub fn of(spec: &mut JobSpec) -> Result<Self> {
        let (directory, mut roots, mut code) =
            (PathBuf::from(&spec.directory), BTreeSet::new(), BTreeSet::new());
        for (path, name) in spec.program.files_mut() {
            if let Some(root) = environment_of(path.as_ref()) {
                // Python finds its environment by the name that it is run under.
                *path =
                    root.join("bin").join(Path::new(path).file_name().unwrap_or_default()).into();
                *name = path.clone();
                roots.insert(root);
            } else if let Some(head) =
                text::head(path.as_ref(), 255).ok().filter(|head| head.starts_with(b"#!"))
            {
                code.extend(words(
                    String::from_utf8_lossy(&head).lines().next().unwrap_or_default(),
                ));
            }
        }
        code.extend(
            spec.script()
                .into_iter()
                .flat_map(|script| words(&String::from_utf8_lossy(&script.text))),
        );
        let arguments = BTreeSet::from_iter(
            spec.all_arguments().flat_map(|argument| words(&argument.to_string_lossy())),
        );
        for word in code.union(&arguments) {
            let is_bare = !word.contains('/');
            let command =
                if is_bare { program::on_path(word.as_ref()) } else { Some(directory.join(word)) };
            let Some(root) = command.and_then(|command| environment_of(&command)) else { continue };
            // An executor rewrites whole paths in arguments, and nothing in code.
            if !is_bare && (code.contains(word) || !word.starts_with('/')) {
                return Err(usage(format!(
                    "{word} will not be there, since {} gets another path when it travels: activate it before you submit, and name its commands without a path; {REMEDY}",
                    root.display()
                )));
            }
            roots.insert(root);
        }
        // An environment that is stacked on another has the commands that matter.
        let path = std::env::var_os("PATH").unwrap_or_default();
        let place =
            |root: &PathBuf| std::env::split_paths(&path).position(|bin| bin == root.join("bin"));
        let environment = roots.into_iter().min_by_key(place);
        if let Some(root) = &environment {
            let own = spec
                .environment
                .iter()
                .find(|(name, _)| name == "PATH")
                .map_or(path.clone(), |(_, own)| own.clone());
            if place(root).is_none() {
                setting::set(
                    &mut spec.environment,
                    "PATH",
                    [OsString::from(root.join("bin")), own].join(":".as_ref() as &std::ffi::OsStr),
                );
            }
            setting::set(&mut spec.environment, "PYTHONDONTWRITEBYTECODE", "1");
        }
        Ok(Self { environment })
    }

    /// `sent` are the job's other files, among which are its programs.
    pub fn pack<'a>(
        &self,
        sent: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<Vec<(Bundle, Archive)>> {
        let (mut libraries, mut archives) = (Libraries::default(), Vec::new());
        for file in sent {
            libraries.add_those_of(file, program::is_executable(file))?;
        }
        if let Some(root) = &self.environment {
            let archive = environment::pack(root, &mut libraries);
            let archive = archive.map_err(|error| {
                usage(format!(
                    "the environment {} cannot travel: {error:#}; {REMEDY}",
                    root.display()
                ))
            })?;
            archives
                .push((Bundle { name: Bundle::ENVIRONMENT.into(), origin: root.into() }, archive));
        }
        // Libraries come from many places, so no path leads into their bundle.
        let bundle = Bundle { name: Bundle::LIBRARIES.into(), origin: "/cmde-libraries".into() };
        archives.extend(libraries.pack()?.map(|archive| (bundle, archive)));
        Ok(archives)
    }
}
