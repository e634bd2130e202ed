//! Bringing a rank's inputs from the staging store, and taking its outputs there. It blocks the rank's thread.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use cmde_protocol::Address;
use cmde_protocol::control::Start;
use cmde_protocol::staging::{Delivery, File};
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
    for dependency in &start.spec.dependencies {
        let mut last: Option<Delivery> = None;
        while let page @ [_, ..] = &staging.deliveries(dependency.job, last.as_ref()).await?[..] {
            for delivery in page.iter().filter(|delivery| delivery.is_whole) {
                let named = |file: &File| {
                    Some(File { path: names.choose(delivery, file)?.into(), ..file.clone() })
                };
                files.extend(delivery.files.iter().filter_map(named));
            }
            last = page.last().cloned();
        }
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
    fn persist(
        &self,
        reach: Option<&Confinement>,
        mut is_wanted: impl FnMut(&Error) -> bool,
        work: impl AsyncFn(&mut StagingStore) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        loop {
            let connecting = StagingStore::connect(&self.network, &self.dispatcher);
            let once = self.runtime.block_on(connecting).and_then(|mut staging| {
                staging.cache = Some(self.cache.clone());
                let done =
                    Confinement::enclose(reach, || self.runtime.block_on(work(&mut staging)));
                done.map_err(|error| Error::Refused(error.to_string()))?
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
                staging.fetch(&file, &directory.join(&file.path)).await?;
            }
            Ok(())
        })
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
            let names = Patterns::new(&start.spec.outputs)?.find(directory)?;
            let named = names.iter().map(|name| (name.clone(), directory.join(name)));
            let mut files = staging.send(named.collect()).await?;
            let given = given_files(start, staging).await?.into_iter();
            let given = HashMap::<_, _>::from_iter(given.map(|file| (file.path, file.chunks)));
            files.retain(|file| given.get(&file.path) != Some(&file.chunks));
            staging.deliver(start.incarnation, files).await
        })
    }
}
