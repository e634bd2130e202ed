//! `cmde submit`

use std::ffi::OsString;

use cmde_protocol::job::JobSpec;

use super::components::host_cores;
use super::{logs, run, wait};
use crate::batch::{self, Arguments};
use crate::client::Client;
use crate::cluster::private::PrivateCluster;
use crate::outcome::{Outcome, print, usage};
use crate::printing::Printing;
use crate::signals;

pub async fn run(arguments: Arguments, words: Vec<OsString>) -> Outcome {
    let (Arguments { cluster, batch, job }, spec) = batch::describe(arguments, &words)?;
    let inputs = job.files.find_inputs(&spec)?;
    let is_private = cluster.path_or_login().is_none();
    if is_private && !(batch.wait || batch.follow) {
        return Err(usage(
            "no cluster is named: give --cluster or set CMDE_CLUSTER, after `cmde local start DIR`; or add --wait to run the job here and now",
        ));
    }
    // What a private cluster has stored goes with it.
    let prints_output = batch.follow || (is_private && spec.transcript.is_none());
    let interruption = (batch.follow || is_private).then(signals::interruption).transpose()?;
    let slots = host_cores().max(spec.seats() * spec.resources.cores_per_rank);
    let work = async |client: &mut Client, mut spec: JobSpec| {
        let depot = job.files.settle(&mut spec, inputs, client).await?;
        let id = client.submit(spec).await.map_err(|error| job.scenario.locate(error))?;
        drop(depot);
        if !prints_output {
            print(id)?;
        }
        let printing = Printing::default();
        let to_the_end = async {
            if prints_output {
                logs::show(client, id, true, &printing).await?;
            }
            wait::until_ended(client, id, false).await.map(|status| printing.status(status))
        };
        let status = match interruption {
            None if batch.wait => return to_the_end.await,
            None => return Ok(0),
            Some(interruption) => tokio::select! {
                outcome = to_the_end => return outcome,
                status = interruption => status,
            },
        };
        tokio::join!(run::cancel(client, id), printing.let_go());
        Ok(status)
    };
    match is_private {
        true => PrivateCluster::serve(spec, [slots], None, work).await,
        false => work(&mut cluster.connect().await?, spec).await,
    }
}
