//! `cmde rerun`

use std::path::Path;

use clap::Args;
use cmde_batch::job::program;
use cmde_batch::job::spellings::{self, Dependencies};
use cmde_client::OneJob;
use cmde_client::outcome::{Outcome, print, say, usage};
use cmde_protocol::array::Numbers;
use cmde_protocol::job::{JobSpec, Program};
use cmde_protocol::status::JobState;

use super::tasks;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    job: OneJob,
    /// Also what has completed
    #[arg(long)]
    all: bool,
    /// Another time limit
    #[arg(short = 't', long, value_name = "TIME", value_parser = spellings::time_limit)]
    time: Option<u64>,
    /// Another memory limit
    #[arg(long, value_name = "SIZE", value_parser = spellings::memory)]
    mem: Option<u64>,
    /// Other dependencies
    #[arg(short = 'd', long, value_name = "JOBS", value_parser = spellings::dependencies)]
    dependency: Option<Dependencies>,
}

pub async fn run(
    Arguments { job: OneJob { id, cluster }, all, time, mem, dependency }: Arguments,
) -> Outcome {
    let mut client = cluster.connect().await?;
    let (job, mut spec) = (client.job(id).await?, client.spec(id).await?);
    if let Some(script) = job.step_of {
        return Err(usage(format!(
            "job {id} is a run inside a script: rerun that, which is job {script}"
        )));
    } else if !job.state.has_ended() {
        return Err(usage(format!("job {id} has not ended: wait for it, or cancel it")));
    } else if spec.attached {
        say("the job had standard input from `cmde run`, and has none now");
    }
    let numbers = match (&spec.array, id.task) {
        (Some(array), None) if all => array.numbers.clone(),
        (Some(array), None) => {
            tasks::incomplete(&tasks::states(&mut client, id, &spec, array).await?)
        }
        (Some(array), Some(task)) if !array.numbers.contains(task) => {
            return Err(usage(format!(
                "job {} has no task {task}: `cmde tasks` lists them",
                id.number
            )));
        }
        _ if !all && job.state == JobState::Completed => Numbers::default(),
        (_, task) => Numbers::from_iter([task.unwrap_or(0)]),
    };
    if numbers.count() == 0 {
        say(format_args!(
            "job {id} has completed, so there is nothing to run again: --all repeats it"
        ));
        return Ok(0);
    }
    spec.array.iter_mut().for_each(|array| array.numbers = numbers.clone());
    if let Program::File { path, .. } = &spec.program
        && spec.inputs.is_none()
        && spec.container.is_none()
        && let Some(hash) =
            program::hash(&spec.program).filter(|hash| Some(hash) != spec.program_hash.as_ref())
    {
        say(format_args!(
            "{} has changed since job {id} was submitted, and runs as it is now",
            path.display()
        ));
        spec.program_hash = Some(hash);
    }
    let resources = &mut spec.resources;
    resources.time_ms = time.or(resources.time_ms).filter(|&ms| ms > 0);
    resources.memory_bytes = mem.or(resources.memory_bytes).filter(|&bytes| bytes > 0);
    (spec.terms.is_held, spec.terms.begin_ms) = (false, None);
    if let Some(Dependencies { jobs, is_singleton }) = dependency {
        (spec.dependencies, spec.terms.is_singleton) = (jobs, is_singleton);
    }
    let token = cmde_transport::random();
    let spec = JobSpec {
        attached: false,

        journal: spec.journal.map(|journal| cmde_protocol::journal::fresh(&journal, token)),
        scratch: Path::new(&spec.scratch).with_file_name(format!("cmde-{token}")).into(),
        ..spec
    };
    print(client.submit(spec).await?).map(|()| 0)
}
