//! `cmde submit`

use std::ffi::OsString;

use anyhow::Result;
use cmde_allocation::cluster::private::PrivateCluster;
use cmde_allocation::offer::host_cores;
use cmde_batch::Arguments;
use cmde_batch::submission::see_through;
use cmde_client::Client;
use cmde_client::follow;
use cmde_client::outcome::{Outcome, print, say, usage};
use cmde_client::printing::Printing;
use cmde_client::signals::{Attended, Relay};
use cmde_protocol::JobId;
use cmde_protocol::job::JobSpec;
use cmde_protocol::status::{JobState, JobStatus};

use crate::builtin;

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
    if is_private && batch.hold {
        return Err(usage(
            "nothing could release a job that is held on a private cluster: drop --hold, or name a cluster",
        ));
    }
    // What a private cluster has stored goes with it.
    let prints_output = batch.follow || (is_private && spec.transcript.is_none());
    let relay = (batch.follow || is_private).then(Relay::catch).transpose()?;
    let slots = host_cores().max(spec.ntasks() * spec.resources.cores_per_rank);
    let work = async |client: &mut Client, spec: JobSpec| {
        let (is_a_script, printing) = (spec.script().is_some(), Printing::default());
        let id = arguments.submit(client, spec, inputs).await?;
        (!prints_output).then(|| print(id)).transpose()?;
        let to_the_end = async |client: &mut Client| {
            see_through(client, id, prints_output.then_some(&printing)).await
        };
        let Some(mut relay) = relay else {
            return if batch.wait { to_the_end(client).await } else { Ok(0) };
        };
        let status = match relay.attend(client, id, is_a_script, &printing, to_the_end).await? {
            Attended::Ended(status) => status,
            Attended::Left(status) => return Ok(status),
        };
        if !(is_private && is_a_script) || relay.has_been_interrupted {
            return Ok(status);
        }
        tokio::select! {
        ended = await_the_rest(client) => ended.map(|()| status),
        status = relay.interruption() => Ok(status),
        }
    };
    match is_private {
        true => PrivateCluster::serve(spec, [slots], None, None, work).await,
        false => work(&mut cluster.connect().await?, spec).await,
    }
}

/// The jobs that a script has submitted would go with its private cluster.
async fn await_the_rest(client: &mut Client) -> Result<()> {
    let is_to_come = |job: &JobStatus| matches!(job.state, JobState::Pending | JobState::Running);
    while let Some(job) = client.status(None).await?.jobs.into_iter().find(is_to_come) {
        job.step_of.is_none().then(|| {
            say(format_args!("job {} has been submitted by a script, and is waited for", job.id))
        });
        let id: JobId = job.id.parse().map_err(usage)?;
        follow::until_ended(client, id, false).await?;
    }
    Ok(())
}
