//! Reads stored images for a user: finds one, checks it, and exports it.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use cmde_client::Client;
use cmde_client::outcome::usage;
use cmde_executor::{Manifest, Missing, Sources};
use cmde_protocol::client::ListedImage;
use cmde_protocol::{JobId, Rank};
use cmde_snapshot::Summary;
use cmde_snapshot::criu::Export;
use cmde_transport::Stores;
use serde::Serialize;

/// A running rank's image may be replaced between the listing and the lease.
const TRIES: u32 = 5;

/// Scripts depend on the field names of this struct and the next.
#[derive(Serialize)]
pub struct Row {
    pub job: String,
    pub rank: u32,
    pub image: String,
    pub bytes: u64,
    pub servers: Vec<String>,
}

#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub row: Row,
    pub stored_bytes: u64,
    pub cpu_level: &'static str,
    pub cpu_features: Vec<&'static str>,
    #[serde(flatten)]
    pub summary: Summary,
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

/// An image whose chunks are kept for as long as this is.
pub struct Opened {
    row: Row,
    manifest: Manifest,
    sources: Sources,
    /// The links end when this field is dropped.
    _listed: tokio::sync::watch::Sender<cmde_protocol::control::Stores>,
}

fn refusal(row: &Row, missing: Missing) -> anyhow::Error {
    let Row { job, rank, image, .. } = row;
    match missing {
        Missing::OutOfReach(cause, _) => {
            anyhow!("image {image} of rank {rank} is out of reach: {cause}")
        }
        Missing::Damaged(cause) => anyhow!(
            "image {image} of rank {rank} cannot be used: {cause}; `cmde image list {job}` shows the others"
        ),
    }
}

impl Opened {
    /// Opens the image of that `name`, or else the rank's newest.
    pub async fn new(
        client: &mut Client,
        id: JobId,
        rank: Rank,
        name: Option<&str>,
    ) -> Result<Self> {
        let mut tries = 0;
        loop {
            let (images, stores) = client.images(Some(id)).await?;
            let is_chosen = |listed: &&ListedImage| {
                listed.rank == rank && name.is_none_or(|name| name == Row::from(*listed).image)
            };
            let Some(listed) = images.iter().rfind(is_chosen) else {
                let name = name.map_or(String::new(), |name| format!(" {name}"));
                return Err(usage(format!(
                    "rank {rank} of job {id} has no image{name}: a job keeps its images until it ends, and `cmde image list {id}` shows them"
                )));
            };
            let row = Row::from(listed);
            let (sender, receiver) = tokio::sync::watch::channel(stores);
            let network = client.network.clone();
            let stores = Stores { network, passes: Default::default(), listed: receiver };
            let mut sources = Sources::connect(&stores, rank).await;
            let manifest = sources.manifest(&listed.image.manifest).await;
            if let Ok(manifest) = &manifest {
                sources.lease(manifest.chunks()).await;
            }
            tries += 1;
            if tries == TRIES
                || client.images(Some(id)).await?.0.iter().any(|still| still.image == listed.image)
            {
                let manifest = manifest.map_err(|missing| refusal(&row, missing))?;
                return Ok(Self { row, manifest, sources, _listed: sender });
            }
        }
    }

    /// Reads and checks every chunk.
    pub async fn inspect(self) -> Result<Inspection> {
        let Self { row, manifest, mut sources, _listed } = self;
        let sizes: BTreeMap<_, _> =
            manifest.layers.iter().map(|layer| (layer.chunk, layer.chunk_bytes())).collect();
        let chunks = Vec::from_iter(sizes.keys().copied());
        sources.each(&chunks, async |_| true).await.map_err(|missing| refusal(&row, missing))?;
        let (cpu_level, cpu_features) = (manifest.cpu.level(), manifest.cpu.names());
        let summary = manifest.description.summary();
        Ok(Inspection { row, stored_bytes: sizes.values().sum(), cpu_level, cpu_features, summary })
    }

    /// Writes the image in CRIU's format.
    pub async fn export(self, directory: &Path) -> Result<()> {
        let Self { row, manifest, mut sources, _listed } = self;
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
            sources
                .each(&manifest.chunks(), fill)
                .await
                .map_err(|missing| refusal(&row, missing))?;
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
}
