//! `cmde submit --follow`, inside the calling program.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use clap::Parser;
use cmde_batch::Arguments;
use cmde_batch::submission::see_through;
use cmde_client::outcome::{self, Outcome};
use cmde_client::printing::Printing;

use crate::interruption::Interruption;

/// How long a signal is held back from the program, so that the job can be cancelled.
const CANCEL_PATIENCE: Duration = Duration::from_secs(3);

pub fn submit(words: &[OsString]) -> io::Result<i32> {
    let arguments = match Arguments::try_parse_from([&["cmde submit".into()], words].concat()) {
        Ok(arguments) => arguments,
        Err(error) => return error.print().map(|()| error.exit_code()),
    };
    // A private cluster consists of processes of the binary, and its parent kills all other children.
    if arguments.cluster.path_or_login().is_none() {
        return cmde_task_list::spawn_cmde(words);
    }
    let interruption = Interruption::catch()?;
    let work = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build_local(Default::default())?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = follow(arguments, words, &interruption) => outcome,
                status = interruption.after(CANCEL_PATIENCE) => Ok(status),
            }
        });
        // A write to a stalled terminal must not keep the program.
        runtime.shutdown_background();
        outcome
    };
    // The caller's thread may be in a runtime already, and runtimes cannot be nested.
    let outcome = std::thread::scope(|scope| scope.spawn(work).join());
    let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    Ok(outcome.unwrap_or_else(outcome::report))
}

async fn follow(arguments: Arguments, words: &[OsString], interruption: &Interruption) -> Outcome {
    let (arguments, spec) = cmde_batch::describe(arguments, words)?;
    let inputs = arguments.job.files.find_inputs(&spec)?;
    let mut client = arguments.cluster.connect().await?;
    let (id, printing) = (arguments.submit(&mut client, spec, inputs).await?, Printing::default());
    let status = tokio::select! {
    outcome = see_through(&mut client, id, Some(&printing)) => return outcome,
    status = interruption.after(Duration::ZERO) => status,
    };
    tokio::join!(client.cancel_briefly(id), printing.let_go());
    Ok(status)
}
