//! Submitting a described job, and staying with it if the options say so.

use std::collections::BTreeSet;
use std::path::PathBuf;

use cmde_client::outcome::{Outcome, print};
use cmde_client::printing::Printing;
use cmde_client::{Client, follow};
use cmde_protocol::job::JobSpec;

use crate::Arguments;

impl Arguments {
    /// Sends the inputs, queues the job, and prints either its output or its id. An `interruption`
    /// cancels the job, and gives the exit status.
    pub async fn submit(
        &self,
        client: &mut Client,
        mut spec: JobSpec,
        inputs: BTreeSet<PathBuf>,
        prints_output: bool,
        interruption: Option<impl Future<Output = i32>>,
    ) -> Outcome {
        let staging = self.job.files.settle(&mut spec, inputs, client).await?;
        let id = client.submit(spec).await.map_err(|error| self.job.scenario.locate(error))?;
        drop(staging);
        if !prints_output {
            print(id)?;
        }
        let printing = Printing::default();
        let to_the_end = async {
            if prints_output {
                follow::show_output(client, id, true, &printing).await?;
            }
            follow::until_ended(client, id, false).await.map(|status| printing.status(status))
        };
        let status = match interruption {
            None if self.batch.wait => return to_the_end.await,
            None => return Ok(0),
            Some(interruption) => tokio::select! {
                outcome = to_the_end => return outcome,
                status = interruption => status,
            },
        };
        tokio::join!(client.cancel_briefly(id), printing.let_go());
        Ok(status)
    }
}
