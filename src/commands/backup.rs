//! `cmde backup` and `cmde restore`

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use cmde_allocation::cluster::lock;
use cmde_client::outcome::{Outcome, say, usage};
use cmde_protocol::Role;
use cmde_transport::Credentials;

#[derive(Args)]
pub struct Arguments {
    /// The backup, which has the cluster's keys in it
    file: PathBuf,
    /// The dispatcher's directory
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
}

pub fn back_up(Arguments { file, state }: Arguments) -> Outcome {
    let name = state.display();
    if !Credentials::path_in(&state, Role::Dispatcher).exists() {
        return Err(usage(format!("{name} is no dispatcher's directory: check --state")));
    }
    let file = std::path::absolute(file)?;
    let is_the_state =
        |parent: PathBuf| state.canonicalize().is_ok_and(|state| parent.starts_with(state));
    if file.parent().and_then(|parent| parent.canonicalize().ok()).is_some_and(is_the_state) {
        return Err(usage(
            "a backup inside the state would be lost with it: name a file elsewhere",
        ));
    }
    let made = cmde_dispatcher::back_up(&state, &file);
    let failed = || format!("cannot back up {name}, and {} is as it was", file.display());
    for job in made.with_context(failed)? {
        say(format_args!(
            "the dispatcher has lost some of the output of job {job}, so the backup lacks that too"
        ));
    }
    Ok(0)
}

pub fn restore(Arguments { file, state }: Arguments) -> Outcome {
    let _lock = lock::acquire(&state)?;
    let refusal = |error| usage(format!("cannot restore {}: {error:#}", file.display()));
    if let Some(name) = cmde_dispatcher::restore(&file, &state).map_err(refusal)? {
        say(format_args!("the state that was there is kept as {name}"));
    }
    say(
        "restored: start a dispatcher on it. Repeat any `cmde revoke` since the backup, and see `cmde status` for jobs that wait to be resumed",
    );
    Ok(0)
}
