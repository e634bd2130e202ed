//! Bringing a rank's inputs from the staging store, and taking its outputs there. It blocks the rank's thread.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::{Duration, SystemTime};

use cmde_protocol::Address;
use cmde_protocol::JobId;
use cmde_protocol::control::Start;
use cmde_protocol::job::PRIVATE_TEMPORARY;
use cmde_protocol::staging::{AS_GIVEN_S, Delivery, File, Kind, STALE};
use cmde_protocol::store::ChunkHash;
use cmde_snapshot::Confinement;
use cmde_staging::{Cache, Error, Names, Patterns, StagingStore, at};
use cmde_transport::Network;
use tokio::runtime::Handle;

use crate::Config;

const CACHE_BYTES: u64 = 8 << 30;
pub const CACHE_PART_OF_DISK: u64 = 4;
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Courier {
    network: Network,
    dispatcher: Address,
    cache: Cache,
    runtime: Handle,
}

/// The job's own inputs, and then the outputs of the jobs that it depended on, which are newer.
async fn given_files(start: &Start, staging: &mut StagingStore) -> Result<Vec<File>, Error> {
    let (mut files, mut names) = (start.spec.inputs.clone().unwrap_or_default(), Names::default());
    files.retain(|file| !is_an_archive(start, file));
    for dependency in &start.spec.dependencies {
        let outputs = outputs_of(dependency.job, true, &mut names, staging).await?;
        files.extend(outputs.into_iter().map(|(file, _)| file));
    }
    Ok(files)
}

fn is_an_archive(start: &Start, file: &File) -> bool {
    start.spec.bundles.iter().any(|bundle| bundle.archive() == file.path)
}

/// Each file comes with the name that its rank gave it, which another rank's may have taken.
async fn outputs_of(
    job: JobId,
    only_whole: bool,
    names: &mut Names,
    staging: &mut StagingStore,
) -> Result<Vec<(File, OsString)>, Error> {
    let (mut files, mut last) = (Vec::new(), None::<Delivery>);
    while let page @ [_, ..] = &staging.deliveries(job, last.as_ref()).await?[..] {
        for delivery in page.iter().filter(|delivery| delivery.is_whole || !only_whole) {
            let named = |file: &File| {
                let path = match file.kind {
                    Kind::Plain => names.choose(delivery, file)?.into(),
                    Kind::Directory | Kind::Removed => file.path.clone(),
                };
                Some((File { path, ..file.clone() }, file.path.clone()))
            };
            files.extend(delivery.files.iter().filter_map(named));
        }
        last = page.last().cloned();
    }
    Ok(files)
}

/// For a copy that MPI-IO has put aside, the name that it had.
fn former_name(name: &OsStr) -> Option<OsString> {
    let former = Path::new(name).file_name()?.to_str()?.strip_prefix(STALE)?;
    Some(Path::new(name).with_file_name(former).into())
}

/// Whether it is among the files that each node would have for itself, or that are made again when needed.
fn is_expendable(name: &Path) -> bool {
    name.starts_with(PRIVATE_TEMPORARY) || name.iter().any(|part| part == "__pycache__")
}

/// `None` unless it is a file.
fn chunks_at(path: &Path) -> Option<Vec<ChunkHash>> {
    let file = path.is_file().then(|| std::fs::File::open(path).ok()).flatten()?;
    cmde_staging::chunks_of(file).map(|chunk| Some(chunk.ok()?.0)).collect()
}

/// All that a script and its steps pass one another.
async fn send_all(directory: &Path, staging: &mut StagingStore) -> Result<Vec<File>, Error> {
    let names = Patterns::new(&[])?.find(directory)?.into_iter();
    let mut files =
        staging.send(names.map(|name| (name.clone(), directory.join(name))).collect()).await?;
    for entry in walkdir::WalkDir::new(directory)
        .min_depth(1)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_dir())
    {
        files.extend(
            entry
                .path()
                .strip_prefix(directory)
                .map(|name| File::without_contents(name.into(), Kind::Directory)),
        );
    }
    Ok(files)
}

impl Courier {
    pub fn new(network: Network, dispatcher: Address, config: &Config) -> Self {
        let bytes = config.most_bytes[1]
            .map_or(CACHE_BYTES, |disk| CACHE_BYTES.min(disk / CACHE_PART_OF_DISK));
        let cache = Cache::new(config.state_directory.join("cache"), bytes);
        Self { network, dispatcher, cache, runtime: Handle::current() }
    }

    /// Tries again while the staging store fails, for as long as `is_wanted`. The link is made first, since a
    /// thread within `reach` could make none to this host.
    pub(super) fn persist<T: Send>(
        &self,
        reach: Option<&Confinement>,
        mut is_wanted: impl FnMut(&Error) -> bool,
        work: impl AsyncFn(&mut StagingStore) -> Result<T, Error> + Sync,
    ) -> Result<(T, StagingStore), Error> {
        loop {
            let connecting = StagingStore::connect(&self.network, &self.dispatcher);
            let once = self.runtime.block_on(connecting).and_then(|mut staging| {
                staging.cache = Some(self.cache.clone());
                let done =
                    Confinement::enclose(reach, || self.runtime.block_on(work(&mut staging)));
                done.map_err(|error| Error::Refused(error.to_string()))?.map(|done| (done, staging))
            });
            match once {
                Err(error @ Error::StagingStore(_)) if is_wanted(&error) => {
                    std::thread::sleep(RETRY)
                }
                outcome => return outcome,
            }
        }
    }

    pub fn bring_inputs(
        &self,
        start: &Start,
        directory: &Path,
        is_wanted: impl FnMut(&Error) -> bool,
    ) -> Result<(), Error> {
        for path in Patterns::new(&start.spec.outputs)?.directories() {
            let path = directory.join(path);
            std::fs::create_dir_all(&path).map_err(at(&path))?;
        }
        // No process is there yet to lay a link in the way.
        self.persist(None, is_wanted, async |staging| {
            for file in given_files(start, staging).await? {
                let path = directory.join(&file.path);
                staging.fetch(&file, &path).await?;
                if file.kind == Kind::Plain {
                    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(AS_GIVEN_S);
                    let opened = std::fs::File::open(&path);
                    opened.and_then(|file| file.set_modified(time)).map_err(at(&path))?;
                }
            }
            Ok(())
        })
        .map(drop)
    }

    /// Inputs that are as they came are no outputs.
    pub fn deliver_outputs(
        &self,
        start: &Start,
        directory: &Path,
        reach: Option<&Confinement>,
        is_wanted: impl FnMut(&Error) -> bool,
    ) -> Result<(), Error> {
        self.persist(reach, is_wanted, async |staging| {
            let is_a_step = start.spec.step_of.is_some();
            let mut files = if is_a_step {
                send_all(directory, staging).await?
            } else {
                let mut names = Patterns::new(&start.spec.outputs)?.find(directory)?;
                let is_a_cache = |name: &Path| {
                    start.spec.outputs.is_empty() && name.iter().any(|part| part == "__pycache__")
                };
                names.retain(|name| !name.starts_with(PRIVATE_TEMPORARY) && !is_a_cache(name));
                staging
                    .send(
                        names
                            .into_iter()
                            .map(|name| (name.clone(), directory.join(name)))
                            .collect(),
                    )
                    .await?
            };
            let given = given_files(start, staging).await?.into_iter();
            let given = HashMap::<_, _>::from_iter(given.map(|file| (file.path.clone(), file)));
            let is_as_given = |given: &File, file: &File| {
                (&given.chunks, given.kind) == (&file.chunks, file.kind)
                    && (!is_a_step || given.is_executable == file.is_executable)
            };
            files.retain_mut(|file| {
                let former = former_name(&file.path);
                let is_new = !given
                    .get(former.as_ref().unwrap_or(&file.path))
                    .is_some_and(|given| is_as_given(given, file));
                if let Some(former) = former {
                    file.path = former;
                    file.path.push(format!(".{}.{}", start.job, start.incarnation.rank));
                }
                is_new
            });
            let is_removed = |name: &OsString| {
                let path = directory.join(name);
                let stale =
                    [STALE.as_ref(), path.file_name().unwrap_or_default()].join(OsStr::new(""));
                is_a_step
                    && [path.with_file_name(stale), path]
                        .iter()
                        .all(|path| path.symlink_metadata().is_err())
            };
            files.extend(
                given
                    .into_keys()
                    .filter(is_removed)
                    .map(|name| File::without_contents(name, Kind::Removed)),
            );
            staging.deliver(start.incarnation, files).await
        })
        .map(drop)
    }

    /// A script's private directory, as the inputs of a step. They are kept while the link lasts.
    pub fn send_directory(
        &self,
        start: &Start,
        directory: &Path,
        reach: Option<&Confinement>,
    ) -> Result<(Vec<File>, StagingStore), Error> {
        self.persist(
            reach,
            |_| false,
            async |staging| {
                let archives =
                    start.spec.inputs.iter().flatten().filter(|file| is_an_archive(start, file));
                let files = Vec::from_iter(
                    send_all(directory, staging).await?.into_iter().chain(archives.cloned()),
                );
                cmde_protocol::staging::check(&files).map(|()| files).map_err(Error::Refused)
            },
        )
    }

    /// What one rank has removed and another has written stays. Returns the files that two have changed in
    /// different ways: ranks of the step, or the step and its script. One version then has a longer name.
    pub fn bring_outputs(
        &self,
        step: JobId,
        directory: &Path,
        reach: Option<&Confinement>,
    ) -> Result<Vec<OsString>, Error> {
        let bring = async |staging: &mut StagingStore| {
            let given = staging.inputs(step).await?.into_iter();
            let given = HashMap::<_, _>::from_iter(given.map(|file| (file.path, file.chunks)));
            let (mut files, mut conflicts) =
                (outputs_of(step, false, &mut Names::default(), staging).await?, Vec::new());
            files.sort_by_key(|(file, _)| {
                (file.kind != Kind::Removed, std::cmp::Reverse(file.path.len()))
            });
            for (mut file, name) in files {
                if file.path != name {
                    if is_expendable(name.as_ref()) {
                        continue;
                    }
                    conflicts.push(name.clone());
                }
                let path = directory.join(&file.path);
                let Some(present) = chunks_at(&path) else {
                    staging.fetch(&file, &path).await?;
                    continue;
                };
                let has_changed = given.get(&file.path) != Some(&present);
                if file.kind != Kind::Plain {
                    if !has_changed {
                        staging.fetch(&file, &path).await?;
                    }
                    continue;
                }
                let is_in_conflict = has_changed && present != file.chunks;
                if is_in_conflict && is_expendable(name.as_ref()) {
                    continue;
                }
                file.path.push(format!(".{step}"));
                let beside = directory.join(&file.path);
                staging.fetch(&file, &beside).await?;
                if is_in_conflict {
                    conflicts.push(name);
                    continue;
                }
                // The script may have the file open, or know it by a link.
                let written =
                    std::fs::copy(&beside, &path).and_then(|_| std::fs::remove_file(&beside));
                written
                    .or_else(|_| std::fs::rename(&beside, &path))
                    .map_err(cmde_staging::at(&path))?;
            }
            Ok(conflicts)
        };
        self.persist(reach, |_| false, bring).map(|(conflicts, _)| conflicts)
    }
}
