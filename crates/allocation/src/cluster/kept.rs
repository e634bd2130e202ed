//! The directory of `cmde run --state`, which belongs to one command, and holds its private cluster.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cmde_batch::job::{files, program};
use cmde_client::outcome::usage;
use cmde_protocol::cpu::{Features, Level};
use cmde_protocol::job::{JobSpec, Program};
use cmde_protocol::{Role, journal};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::lock;

const RECORD: &str = "run.json";
const DRAFT: &str = "run.json.new";
const FORMAT: &str = "cmde-run";
const VERSION: u32 = 1;
/// For the components of a command that was killed, which end when they notice.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Record {
    format: String,
    version: u32,
    /// Images and journals hold paths inside it.
    directory: std::ffi::OsString,
    /// What the ranks have been told that their processor has.
    cpu: Features,
    has_ended: bool,
    /// The job, without what changes from one call of its command to the next.
    job: JobSpec,
    /// Of its programs, but for the system's own, which differ between hosts.
    program_hashes: Vec<Option<String>>,
}

impl Record {
    fn new(directory: &Path, spec: &JobSpec, seed: Option<u64>) -> Self {
        let hash = |(path, name): (&std::ffi::OsString, &std::ffi::OsString)| {
            let is_own = spec.container.is_none()
                && !files::is_the_systems(path.as_ref(), spec.directory.as_ref());
            is_own
                .then(|| program::hash(&Program::File { path: path.clone(), name: name.clone() }))?
        };
        let mut job = JobSpec {
            environment: Vec::new(),
            journal: spec.journal.as_ref().map(|path| journal::fresh(path, 0)),
            scratch: Default::default(),
            seed: seed.unwrap_or(0),
            program_hash: None,
            account: String::new(),
            user: None,
            ..spec.clone()
        };
        (job.conduct.inheritance, job.terms.grace_ms) = (None, None);
        job.program.files_mut().into_iter().for_each(|(path, _)| path.clear());
        let most = if let Level::AtMost(most) = spec.cpu_level { most } else { Features::ALL };
        Self {
            format: FORMAT.into(),
            version: VERSION,
            directory: directory.into(),
            cpu: Features::of_this_host() & most,
            has_ended: false,
            job,
            program_hashes: spec.program.files().into_iter().map(hash).collect(),
        }
    }

    fn read(text: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(text)?;
        if value["format"] != FORMAT || value["version"] != VERSION {
            bail!(
                "it is {} version {}, and this cmde reads \"{FORMAT}\" version {VERSION}",
                value["format"],
                value["version"]
            );
        }
        Ok(serde_json::from_value(value)?)
    }

    /// Why the `given` command cannot go on with this job.
    fn objection(&self, given: &Self) -> Option<String> {
        let (job, lacking) = (&self.job, self.cpu.without(Features::of_this_host()).names());
        let command = shlex::try_join(job.command().iter().map(String::as_str)).unwrap_or_default();
        let another = |what: &str| {
            let (ranks, directory) = (job.ranks, job.directory.display());
            format!(
                "holds the job of {what}, `-n {ranks} {command}` in {directory}: give that again, or choose another --state"
            )
        };
        Some(
            if (&job.directory, job.ranks, job.command())
                != (&given.job.directory, given.job.ranks, given.job.command())
            {
                another("another command")
            } else if *job != given.job {
                another("a command with other options")
            } else if self.program_hashes != given.program_hashes {
                format!(
                    "holds a job whose program has changed since, `{command}`: put the old one back, or choose another --state"
                )
            } else if self.has_ended {
                return None;
            } else if self.directory != given.directory {
                format!(
                    "has moved, and its job's images know it as {}: move it back",
                    self.directory.display()
                )
            } else if !lacking.is_empty() {
                format!(
                    "holds a job that began on a processor with {}, which this one lacks: use such a host, or begin anew with a --cpu-level that both have",
                    lacking.join(", ")
                )
            } else {
                return None;
            },
        )
    }
}

pub struct Kept {
    directory: PathBuf,
    record: Record,
    _lock: File,
}

impl Kept {
    /// Takes the directory for this job, or refuses and changes nothing. `seed` is the one that the user gave.
    pub async fn open(given: &Path, spec: &JobSpec, seed: Option<u64>) -> Result<Self> {
        let refuse = |cause: &str| usage(format!("{} {cause}", given.display()));
        lock::create_private_directory(given).map_err(|error| usage(format!("{error:#}")))?;
        let directory = given.canonicalize()?;
        let names =
            Vec::from_iter(fs::read_dir(&directory)?.flatten().map(|entry| entry.file_name()));
        let is_foreign = |name: &std::ffi::OsString| {
            !["lock", DRAFT, "lost+found"].map(Some).contains(&name.to_str())
        };
        if names.iter().all(|name| name != RECORD) && names.iter().any(is_foreign) {
            return Err(refuse(
                "holds other files: give --state a directory of its own, which is made if it is missing",
            ));
        }
        let _lock = lock::acquire(&directory).map_err(|error| usage(format!("{error:#}")))?;
        let (path, record) = (directory.join(RECORD), Record::new(&directory, spec, seed));
        let mut kept = Self { directory, record, _lock };
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => kept.store()?,
            text => {
                let known = text.map_err(Into::into).and_then(|text| Record::read(&text));
                let known = known.with_context(|| format!("cannot read {}", path.display()))?;
                known.objection(&kept.record).map_or(Ok(()), |cause| Err(refuse(&cause)))?;
                kept.record = known;
            }
        }
        kept.take_over_cluster().await?;
        Ok(kept)
    }

    fn store(&self) -> Result<()> {
        let store = || {
            let draft = self.directory.join(DRAFT);
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&self.record)?)?;
            file.sync_all()?;
            fs::rename(draft, self.directory.join(RECORD))?;
            File::open(&self.directory)?.sync_all()
        };
        store().with_context(|| format!("cannot write in {}", self.directory.display()))
    }

    /// The dispatcher's directory, with those of the other components in it.
    pub fn cluster(&self) -> PathBuf {
        self.directory.join("cluster")
    }

    fn components(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.cluster()).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    async fn take_over_cluster(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while let Some(held) =
            self.components().chain([self.cluster()]).find(|path| lock::is_held(path))
        {
            if Instant::now() > deadline {
                bail!(
                    "a process of the last command still holds {}: end it, or wait until its host is known to be dead",
                    held.join("lock").display()
                );
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        lock::create_private_directory(&self.cluster())?;
        File::open(&self.directory)?.sync_all()?;
        // With a new address and new keys, nothing that is left of the last cluster can join this one.
        match fs::remove_dir_all(self.cluster().join("credentials")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => {
                removed.with_context(|| format!("cannot write in {}", self.directory.display()))
            }
        }
    }

    /// Whether an earlier command has seen the job end, and has fetched its files.
    pub fn has_ended(&self) -> bool {
        self.record.has_ended
    }

    /// For a job that has ended, when its cluster has stopped: only its record and its output stay.
    pub fn close(&mut self) -> Result<()> {
        self.record.has_ended = true;
        self.store()?;
        let is_a_members = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Role::ALL.iter().any(|role| name.starts_with(&format!("{role}-"))) && path.is_dir()
        };
        self.components().filter(is_a_members).for_each(|path| _ = fs::remove_dir_all(path));
        Ok(())
    }
}
