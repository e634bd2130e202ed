//! Bringing a rank's inputs from the depot, and taking its outputs there. It blocks the rank's thread.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use cmde_parcel::{Cache, Depot, Error, Names, Patterns, at};
use cmde_protocol::Address;
use cmde_protocol::control::Start;
use cmde_protocol::depot::Delivery;
use cmde_transport::Network;
use tokio::runtime::Handle;

const CACHE_BYTES: u64 = 8 << 30;
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Courier {
    network: Network,
    dispatcher: Address,
    cache: Cache,
    runtime: Handle,
}

impl Courier {
    pub fn new(network: Network, dispatcher: Address, state_directory: &Path) -> Self {
        let cache = Cache::new(state_directory.join("cache"), CACHE_BYTES);
        Self { network, dispatcher, cache, runtime: Handle::current() }
    }

    /// Tries again while the depot fails, for as long as `is_wanted`.
    fn persist(
        &self,
        mut is_wanted: impl FnMut(&Error) -> bool,
        work: impl AsyncFn(&mut Depot) -> Result<(), Error>,
    ) -> Result<(), Error> {
        loop {
            let once = async {
                let mut depot = Depot::connect(&self.network, &self.dispatcher).await?;
                depot.cache = Some(self.cache.clone());
                work(&mut depot).await
            };
            match self.runtime.block_on(once) {
                Err(error @ Error::Depot(_)) if is_wanted(&error) => std::thread::sleep(RETRY),
                outcome => return outcome,
            }
        }
    }

    /// The job's own inputs, and the outputs of the jobs that it depended on, which are newer.
    pub fn bring_inputs(
        &self,
        start: &Start,
        directory: &Path,
        is_wanted: impl FnMut(&Error) -> bool,
    ) -> Result<(), Error> {
        for path in
            Patterns::new(&start.spec.outputs)?.directories().map(|path| directory.join(path))
        {
            std::fs::create_dir_all(&path).map_err(at(&path))?;
        }
        self.persist(is_wanted, async |depot| {
            for file in start.spec.inputs.iter().flatten() {
                depot.fetch(file, &directory.join(&file.path)).await?;
            }
            let mut names = Names::default();
            for dependency in &start.spec.dependencies {
                let mut last: Option<Delivery> = None;
                while let page @ [_, ..] =
                    &depot.deliveries(dependency.job, last.as_ref()).await?[..]
                {
                    for delivery in page.iter().filter(|delivery| delivery.is_whole) {
                        for file in &delivery.files {
                            if let Some(name) = names.choose(delivery, file) {
                                depot.fetch(file, &directory.join(name)).await?;
                            }
                        }
                    }
                    last = page.last().cloned();
                }
            }
            Ok(())
        })
    }

    /// Inputs that are as they came are no outputs.
    pub fn deliver_outputs(
        &self,
        start: &Start,
        directory: &Path,
        is_wanted: impl FnMut(&Error) -> bool,
    ) -> Result<(), Error> {
        let names = Patterns::new(&start.spec.outputs)?.find(directory)?;
        let inputs = start.spec.inputs.iter().flatten().map(|file| (&file.path, &file.chunks));
        let inputs = HashSet::<_>::from_iter(inputs);
        self.persist(is_wanted, async |depot| {
            let named = names.iter().map(|name| (name.clone(), directory.join(name)));
            let mut files = depot.send(named.collect()).await?;
            files.retain(|file| !inputs.contains(&(&file.path, &file.chunks)));
            depot.deliver(start.life, files).await
        })
    }
}
