//! Whether a job runs in the submitter's directory or in private ones, and what is sent to those.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use cmde_client::Client;
use cmde_client::outcome::usage;
use cmde_protocol::job::JobSpec;
use cmde_protocol::limits::STAGED_FILES;
use cmde_protocol::status::{ComponentState, ComponentStatus};
use cmde_protocol::{JobId, Role, template};
use cmde_staging::{Patterns, StagingStore};

use super::bundles::{self, Software};

/// Programs under these are taken to be on every executor.
pub(super) const SYSTEM: [&str; 7] = ["/bin", "/sbin", "/usr", "/opt", "/nix", "/snap", "/cvmfs"];
/// Where a program from outside the job's directory is put.
const PROGRAM_DIRECTORY: &str = ".cmde-program";

#[derive(Args)]
pub struct FileOptions {
    /// A file, directory or pattern that the job reads, beside those that its command names; may be repeated
    #[arg(long, value_name = "PATH")]
    pub inputs: Vec<String>,
    /// A pattern of the files that come back; may be repeated [default: all that it makes]
    #[arg(long, value_name = "PATTERN")]
    pub outputs: Vec<String>,
    /// Where ranks run
    #[arg(long, value_enum, value_name = "WHERE", default_value_t = Place::Auto)]
    files: Place,
    /// Send no shared libraries and no Python or conda environment, since every executor has them
    #[arg(long)]
    no_bundles: bool,
    /// Where executors put private directories and scripts
    #[arg(long, value_name = "DIR", env = "CMDE_SCRATCH", default_value = "/tmp")]
    pub scratch: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Place {
    /// Here, unless an executor cannot see this directory; where that is not known, unless inputs or outputs are named
    Auto,
    /// In this directory
    Shared,
    /// Each in a directory of its own, with the program and the inputs
    Private,
}

/// Whether a program is taken to be on every executor, for a job in this directory.
pub fn is_the_systems(program: &Path, directory: &Path) -> bool {
    let is_in = |real: PathBuf| {
        SYSTEM.iter().any(|top| real.starts_with(top) && !directory.starts_with(top))
    };
    program.canonicalize().is_ok_and(is_in)
}

pub fn refusal(error: cmde_staging::Error) -> anyhow::Error {
    match error {
        cmde_staging::Error::StagingStore(_) => error.into(),
        _ => usage(error.to_string()),
    }
}

/// The files under the job's directory that are among its arguments, or among the words of its script.
pub fn named_by_arguments(spec: &JobSpec) -> BTreeSet<PathBuf> {
    let directory = Path::new(&spec.directory);
    let arguments = spec
        .all_arguments()
        .chain(&spec.conduct.streams[0])
        .filter_map(|word| Some(word.to_str()?.to_owned()));
    let in_script = spec
        .script()
        .into_iter()
        .flat_map(|script| bundles::words(&String::from_utf8_lossy(&script.text)));
    let inputs = |word: String| cmde_staging::inputs(directory, &[word]).unwrap_or_default();
    BTreeSet::from_iter(arguments.chain(in_script))
        .into_iter()
        .filter(|word| directory.join(word).is_file())
        .flat_map(inputs)
        .collect()
}

/// Whether the executor sees the directory. `None` if that cannot be told from here.
fn can_see(executor: &ComponentStatus, directory: &Path) -> Option<bool> {
    if let Some(shared) = &executor.shared {
        return Some(shared.iter().any(|top| directory.starts_with(top)));
    }
    let process = PathBuf::from(format!("/proc/{}", executor.pid));
    // If the executor is in another namespace, its pid may be another process's here.
    let words = fs::read(process.join("cmdline")).ok()?;
    if executor.host != cmde_transport::Member::host_name()
        || words.split(|&byte| byte == 0).nth(1)? != b"executor"
    {
        return None;
    }
    let user = process.metadata().ok()?.uid();
    let is_shut = |above: Metadata| user != 0 && above.uid() != user && above.mode() & 0o011 == 0;
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    match process.join("root").join(directory.strip_prefix("/").ok()?).metadata() {
        _ if directory.ancestors().any(|above| above.metadata().is_ok_and(is_shut)) => Some(false),
        Ok(theirs) => Some(identity(theirs) == identity(directory.metadata().ok()?)),
        Err(error) => (error.kind() == ErrorKind::NotFound).then_some(false),
    }
}

impl FileOptions {
    /// The files that the inputs name, for all tasks together.
    pub fn find_inputs(&self, spec: &JobSpec) -> Result<BTreeSet<PathBuf>> {
        Patterns::new(&spec.outputs).map_err(refusal)?;
        let mut texts = BTreeSet::new();
        for text in &self.inputs {
            let Some(array) = spec.array.as_ref().filter(|_| text.contains('{')) else {
                texts.insert(text.clone());
                continue;
            };
            for task in array.numbers.iter() {
                let lookup = array.lookup(JobId::default().with_task(task), spec.seed);
                texts.insert(template::fill_text(text, lookup));
                if texts.len() > STAGED_FILES {
                    return Err(usage(format!(
                        "{text} names over the limit of {STAGED_FILES} inputs: split the array"
                    )));
                }
            }
        }
        cmde_staging::inputs(spec.directory.as_ref(), &Vec::from_iter(texts)).map_err(refusal)
    }

    async fn is_private(&self, spec: &JobSpec, client: &mut Client) -> Result<bool> {
        if self.files != Place::Auto {
            return Ok(self.files == Place::Private);
        }
        let mut executors = client.components().await?;
        executors.retain(|one| one.role == Role::Executor);
        // Volunteers come and go, so if no executor is up, the former ones are the best guide.
        let is_any_up = executors.iter().any(|one| one.state == ComponentState::Up);
        executors.retain(|one| {
            if is_any_up { one.state == ComponentState::Up } else { one.shared.is_some() }
        });
        let names_files = !(self.inputs.is_empty() && self.outputs.is_empty());
        if executors.is_empty() {
            return Ok(client.has_logged_in || names_files);
        }
        let mut sights = executors.iter().map(|one| can_see(one, spec.directory.as_ref()));
        Ok(sights.any(|sees| sees.map_or(names_files, |sees| !sees)))
    }

    /// Sends what a private directory needs. The dispatcher keeps the files while the result lives.
    pub async fn settle(
        &self,
        spec: &mut JobSpec,
        mut inputs: BTreeSet<PathBuf>,
        client: &mut Client,
    ) -> Result<Option<StagingStore>> {
        let directory = PathBuf::from(&spec.directory);
        if !self.is_private(spec, client).await? {
            // The outputs' directories are made, as they would be in a private directory.
            for path in Patterns::new(&spec.outputs)?.directories() {
                let plain = path
                    .components()
                    .take_while(|part| !part.as_os_str().as_encoded_bytes().contains(&b'{'));
                let _ = fs::create_dir_all(directory.join(PathBuf::from_iter(plain)));
            }
            return Ok(None);
        }
        inputs.extend(named_by_arguments(spec));
        let software = (!self.no_bundles && spec.container.is_none())
            .then(|| Software::of(spec))
            .transpose()?;
        let environment = software.as_ref().and_then(|software| software.environment.clone());
        let is_bundled =
            |path: &Path| environment.as_ref().is_some_and(|root| path.starts_with(root));
        inputs.retain(|name| !is_bundled(&directory.join(name)));
        let mut named = BTreeMap::from_iter(
            inputs.into_iter().map(|name| (name.clone(), directory.join(name))),
        );
        if let Some(image) = &mut spec.container {
            // An image elsewhere, or one that is a directory, must be on every executor.
            let programs = spec.program.files().into_iter().map(|(_, name)| directory.join(name));
            for path in programs.chain([PathBuf::from(&image)]).filter(|path| path.is_file()) {
                let Ok(inside) = path.strip_prefix(&directory) else { continue };
                if path == *image {
                    *image = inside.into();
                }
                named.insert(inside.components().collect(), path.clone());
            }
        }
        for (path, name) in
            spec.program.files_mut().into_iter().filter(|_| spec.container.is_none())
        {
            if is_bundled(Path::new(path)) {
                continue;
            }
            let real = Path::new(path).canonicalize()?;
            let is_by_path = name.as_encoded_bytes().contains(&b'/');

            let sent = match real.strip_prefix(&directory) {
                _ if is_the_systems(&real, &directory) => None,
                Ok(inside) => Some(inside.to_owned()),
                // A wrapper on the PATH would be of no use without what it runs.
                Err(_)
                    if !is_by_path
                        && (self.no_bundles
                            || cmde_foreign::needed_libraries(&real).is_empty()) =>
                {
                    None
                }
                Err(_) => real.file_name().map(|name| Path::new(PROGRAM_DIRECTORY).join(name)),
            };
            if let Some(sent) = sent {
                *path = sent.clone().into();
                if named
                    .insert(sent, real.clone())
                    .is_some_and(|other| other.canonicalize().ok() != Some(real))
                {
                    return Err(usage(format!(
                        "two programs named {} would be sent: rename one",
                        name.display()
                    )));
                }
            }
        }
        let archives =
            software.as_ref().map(|software| software.pack(named.values())).transpose()?;
        let mut staging = client.staging().await?;
        let mut files = staging.send(named.into_iter().collect()).await.map_err(refusal)?;
        for (bundle, archive) in archives.into_iter().flatten() {
            files.push(staging.send_archive(bundle.archive(), archive).await.map_err(refusal)?);
            spec.bundles.push(bundle);
        }
        spec.inputs = Some(files);
        spec.journal = None;
        Ok(Some(staging))
    }
}
