//! `cmde image list`, `inspect` and `export`

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand, ValueEnum};
use cmde_client::ClusterOption;
use cmde_client::outcome::{Outcome, print, usage};
use cmde_client::table::{Table, or_dash};
use cmde_executor::{Manifest, Missing, Sources};
use cmde_protocol::client::ListedImage;
use cmde_protocol::{JobId, Rank};
use cmde_snapshot::Summary;
use cmde_snapshot::criu::Export;
use cmde_transport::Stores;
use serde::Serialize;
use serde_json::to_string_pretty;

/// A running rank's image may be replaced between the listing and the lease.
const TRIES: u32 = 5;

#[derive(Subcommand)]
pub enum Command {
    /// List the images of a job, or of all
    List {
        id: Option<JobId>,
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        cluster: ClusterOption,
    },
    /// Show what an image holds, and check all of it
    Inspect {
        #[command(flatten)]
        choice: Choice,
        #[arg(long)]
        json: bool,
    },
    /// Write an image in another tool's format
    Export {
        #[command(flatten)]
        choice: Choice,
        #[arg(long, value_enum)]
        format: Format,
        /// Made if it is missing, and otherwise empty
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[derive(Args)]
pub struct Choice {
    /// The job
    id: JobId,
    #[arg(long, value_name = "R", default_value_t = 0)]
    rank: u32,
    /// Its name in `cmde image list` [default: the rank's newest]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    #[command(flatten)]
    cluster: ClusterOption,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// For `criu restore` and `crit`
    Criu,
}

/// Scripts depend on the field names of this struct and the next.
#[derive(Serialize)]
struct Row {
    job: String,
    rank: u32,
    image: String,
    bytes: u64,
    servers: Vec<String>,
}

#[derive(Serialize)]
struct Inspection {
    #[serde(flatten)]
    row: Row,
    stored_bytes: u64,
    cpu_level: &'static str,
    cpu_features: Vec<&'static str>,
    #[serde(flatten)]
    summary: Summary,
}

impl From<&ListedImage> for Row {
    fn from(listed: &ListedImage) -> Self {
        let savepoint = listed.savepoint.map(|id| format!("savepoint-{id}"));
        Self {
            job: listed.job.to_string(),
            rank: listed.rank.0,
            image: savepoint.unwrap_or_else(|| listed.image.id.to_string()),
            bytes: listed.image.bytes,
            servers: listed.holders.iter().map(ToString::to_string).collect(),
        }
    }
}

fn rows<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Table {
    let cells = |Row { job, rank, image, bytes, servers }: &Row| {
        [job.clone(), rank.to_string(), image.clone(), bytes.to_string(), servers.join(",")]
    };
    Table::new(["JOB", "RANK", "IMAGE", "BYTES", "SERVERS"], rows.into_iter().map(cells))
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::List { id, json, cluster } => {
            let images: Vec<Row> =
                cluster.connect().await?.images(id).await?.0.iter().map(Row::from).collect();
            match json {
                true => print(to_string_pretty(&BTreeMap::from([("images", images)]))?)?,
                false => print(rows(&images))?,
            }
        }
        Command::Inspect { choice, json } => {
            let inspection = inspect(choice.open().await?).await?;
            print(if json { to_string_pretty(&inspection)? } else { inspection.text() })?
        }
        Command::Export { choice, format: Format::Criu, directory } => {
            export(choice.open().await?, &directory).await?
        }
    }
    Ok(0)
}

/// An image whose chunks are kept for as long as this is.
struct Opened {
    row: Row,
    manifest: Manifest,
    sources: Sources,
    /// The links end when this field is dropped.
    _listed: tokio::sync::watch::Sender<cmde_protocol::control::Stores>,
}

fn refusal(row: &Row, missing: Missing) -> anyhow::Error {
    let Row { job, rank, image, .. } = row;
    match missing {
        Missing::OutOfReach(cause) => {
            anyhow!("image {image} of rank {rank} is out of reach: {cause}")
        }
        Missing::Damaged(cause) => anyhow!(
            "image {image} of rank {rank} cannot be used: {cause}; `cmde image list {job}` shows the others"
        ),
    }
}

impl Choice {
    async fn open(&self) -> Result<Opened> {
        let (mut client, mut tries) = (self.cluster.connect().await?, 0);
        let Self { id, rank, .. } = self;
        loop {
            let (images, stores) = client.images(Some(*id)).await?;
            let is_chosen = |listed: &&ListedImage| {
                listed.rank.0 == *rank
                    && self.image.as_ref().is_none_or(|name| *name == Row::from(*listed).image)
            };
            let Some(listed) = images.iter().rfind(is_chosen) else {
                let name = self.image.as_ref().map_or(String::new(), |name| format!(" {name}"));
                return Err(usage(format!(
                    "rank {rank} of job {id} has no image{name}: a job keeps its images until it ends, and `cmde image list {id}` shows them"
                )));
            };
            let row = Row::from(listed);
            let (sender, receiver) = tokio::sync::watch::channel(stores);
            let network = client.network.clone();
            let stores = Stores { network, passes: Default::default(), listed: receiver };
            let mut sources = Sources::connect(&stores, Rank(*rank)).await;
            let manifest = sources.manifest(&listed.image.manifest).await;
            if let Ok(manifest) = &manifest {
                sources.lease(manifest.chunks()).await;
            }
            tries += 1;
            if tries == TRIES
                || client.images(Some(*id)).await?.0.iter().any(|still| still.image == listed.image)
            {
                let manifest = manifest.map_err(|missing| refusal(&row, missing))?;
                return Ok(Opened { row, manifest, sources, _listed: sender });
            }
        }
    }
}

async fn inspect(Opened { row, manifest, mut sources, _listed }: Opened) -> Result<Inspection> {
    let sizes: BTreeMap<_, _> =
        manifest.layers.iter().map(|layer| (layer.chunk, layer.chunk_bytes())).collect();
    let chunks = Vec::from_iter(sizes.keys().copied());
    sources.each(&chunks, async |_| true).await.map_err(|missing| refusal(&row, missing))?;
    let (cpu_level, cpu_features) = (manifest.cpu.level(), manifest.cpu.names());
    let summary = manifest.description.summary();
    Ok(Inspection { row, stored_bytes: sizes.values().sum(), cpu_level, cpu_features, summary })
}

impl Inspection {
    fn text(&self) -> String {
        let facts = [
            self.stored_bytes.to_string(),
            self.summary.kernel.clone(),
            self.cpu_level.into(),
            self.cpu_features.join(","),
        ];
        let processes = self.summary.processes.iter().map(|process| {
            let program = process.executable.clone().unwrap_or("(exited)".into());
            let (pid, threads) = (process.pid.to_string(), process.threads.to_string());
            [pid, or_dash(process.parent), threads, program, process.files.join(",")]
        });
        let tables = [
            rows([&self.row]),
            Table::new(["STORED", "KERNEL", "LEVEL", "NEEDS"], [facts].into_iter()),
            Table::new(["PID", "PARENT", "THREADS", "PROGRAM", "FILES"], processes),
        ];
        tables.map(|table| table.to_string()).join("\n\n")
    }
}

async fn export(opened: Opened, directory: &Path) -> Result<()> {
    let Opened { row, manifest, mut sources, _listed } = opened;
    if manifest.has_private_directory() {
        return Err(usage(
            "the image has a private directory, which CRIU's format cannot hold: run the job with `--files shared`",
        ));
    }
    let name = directory.display();
    // The export holds all that the program had in memory.
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    made.map_err(|error| usage(format!("cannot make {name}: {error}")))?;
    if directory.read_dir()?.next().is_some() {
        return Err(usage(format!("{name} is not empty: name a new directory")));
    }
    let write = async {
        let export =
            Export::begin(&manifest.description, &manifest.layers, &directory.canonicalize()?)?;
        let (mut layers, mut outcome) = (manifest.layers.iter(), Ok(()));
        let fill = async |chunk: bytes::Bytes| {
            outcome = layers.next().map_or(Ok(()), |layer| export.fill(layer, &chunk));
            outcome.is_ok()
        };
        sources.each(&manifest.chunks(), fill).await.map_err(|missing| refusal(&row, missing))?;
        anyhow::Ok(outcome?)
    };
    // Half an export would restore to something else.
    let clear = |_: &_| {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let _ = std::fs::remove_file(entry.path());
        }
    };
    let written = write.await.inspect_err(clear);
    written.with_context(|| format!("cannot export rank {} to {name}", row.rank))
}
