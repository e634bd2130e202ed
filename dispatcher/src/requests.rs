//! What a client's request needs of the database, before the state machine hears of it.

use anyhow::Result;
use cmde_protocol::JobId;
use cmde_protocol::client::{Reply, Request};

use crate::database::Database;
use crate::machine::{Dispatcher, no_such_job};

/// Returns the reply, unless that is the machine's to give.
pub fn prepare(database: &Database, machine: &mut Dispatcher, request: &Request) -> Option<Reply> {
    let outcome = recall_tasks(database, machine, request);
    let outcome = outcome.and_then(|()| answer(database, machine, request));
    outcome.unwrap_or_else(|error| {
        Some(Reply::Failed(format!("the dispatcher cannot read its state: {error:#}")))
    })
}

fn recall_tasks(database: &Database, machine: &mut Dispatcher, request: &Request) -> Result<()> {
    let named: Vec<JobId> = match request {
        Request::Submit { spec, .. } => spec.dependencies.iter().map(|on| on.job).collect(),
        Request::Status(id) | Request::Images(id) => id.iter().copied().collect(),
        Request::Cancel(id) | Request::Suspend(id) | Request::Resume(id) => vec![*id],
        Request::Follow(follow) => vec![follow.job],
        _ => Vec::new(),
    };
    for id in named {
        if id.task.is_some() && machine.kept_record(id).is_none() {
            database.record(id)?.into_iter().for_each(|record| machine.recall(record));
        }
    }
    Ok(())
}

fn answer(database: &Database, machine: &Dispatcher, request: &Request) -> Result<Option<Reply>> {
    Ok(Some(match *request {
        Request::History { of, after } => {
            match (database.history(of, after, machine)?, of, after) {
                (page, Some(id), None) if page.is_empty() => Reply::Refused(no_such_job(id)),
                (page, ..) => Reply::History(page),
            }
        }
        Request::Tasks { array, from } => Reply::Tasks(database.tasks(array, from)?),
        Request::Spec(id) => match database.spec(id)? {
            Some((spec, _)) => Reply::Spec(Box::new(spec)),
            None => Reply::Refused(no_such_job(id)),
        },
        Request::Submit { ref spec, .. }
            if !database.has_all_of(spec.inputs.as_deref().unwrap_or_default())? =>
        {
            Reply::Refused("the dispatcher no longer has the job's inputs: submit it afresh".into())
        }
        _ => return Ok(None),
    }))
}
