//! Submitting a described job, and staying with it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use cmde_client::outcome::Outcome;
use cmde_client::printing::Printing;
use cmde_client::{Client, follow};
use cmde_protocol::JobId;
use cmde_protocol::job::JobSpec;
use cmde_protocol::status::ComponentState;

use crate::Arguments;

impl Arguments {
    /// Sends the inputs, and queues the job.
    pub async fn submit(
        &self,
        client: &mut Client,
        mut spec: JobSpec,
        inputs: BTreeSet<PathBuf>,
    ) -> Result<JobId> {
        if spec.nodes.as_ref().is_some_and(|nodes| nodes.whole.is_some()) {
            let up = client
                .components()
                .await?
                .into_iter()
                .filter(|one| one.state == ComponentState::Up);
            take_whole_nodes(
                &mut spec,
                up.filter_map(|one| Some((one.slots?, one.labels))).collect(),
            );
        }
        let _staging = self.job.files.settle(&mut spec, inputs, client).await?;
        client.submit(spec).await.map_err(|error| self.job.scenario.locate(error))
    }
}

/// Takes the slots and the labels of each executor.
pub(crate) fn take_whole_nodes(spec: &mut JobSpec, executors: Vec<(u32, Vec<String>)>) {
    let may_run = |(_, labels): &(u32, Vec<String>)| {
        spec.resources.labels.iter().all(|any| any.iter().any(|label| labels.contains(label)))
    };
    let slots = Vec::from_iter(executors.into_iter().filter(may_run).map(|(slots, _)| slots));
    if slots.is_empty() && spec.nodes.as_ref().is_some_and(|nodes| nodes.whole.is_some()) {
        cmde_client::outcome::say(
            "no executor is up to tell how large a whole node is, so each has the cores of its tasks",
        );
    }
    spec.take_whole_nodes(slots);
}

/// Returns the job's exit status, once its files are fetched.
pub async fn see_through(client: &mut Client, id: JobId, printing: Option<&Printing>) -> Outcome {
    let Some(printing) = printing else { return follow::until_ended(client, id, false).await };
    follow::show_output(client, id, true, printing).await?;
    follow::until_ended(client, id, false).await.map(|status| printing.status(status))
}
