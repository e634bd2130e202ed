//! `cmde submit`

use std::ffi::OsString;

use cmde_allocation::cluster::private::PrivateCluster;
use cmde_allocation::offer::host_cores;
use cmde_batch::Arguments;
use cmde_client::Client;
use cmde_client::outcome::{Outcome, usage};

use crate::{builtin, signals};

pub async fn run(arguments: Arguments, words: Vec<OsString>) -> Outcome {
    let (arguments, spec) = cmde_batch::describe(arguments, &words)?;
    builtin::check(&spec)?;
    let Arguments { cluster, batch, job } = &arguments;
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
    let slots = host_cores().max(spec.ntasks() * spec.resources.cores_per_rank);
    let work = async |client: &mut Client, spec| {
        arguments.submit(client, spec, inputs, prints_output, interruption).await
    };
    match is_private {
        true => PrivateCluster::serve(spec, [slots], None, work).await,
        false => work(&mut cluster.connect().await?, spec).await,
    }
}
