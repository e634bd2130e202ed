//! `srun`, `mpiexec` and `cmde run` inside a batch script.

use cmde_batch::job::JobOptions;
use cmde_client::outcome::{Outcome, say, usage};
use cmde_client::printing::PipeOption;
use cmde_client::srun;
use cmde_protocol::JobId;
use cmde_protocol::conduct::Readers;
use cmde_protocol::job::{JobSpec, Program};
use cmde_protocol::output::UNBUFFERED_VARIABLE;
use cmde_protocol::step::{Command, Options};

fn tell_of_options_for_the_script(spec: &JobSpec) {
    let own = |spec: &JobSpec| {
        let intervals = (spec.checkpoint_every_ms, spec.savepoint_every_ms, spec.terms.grace_ms);
        let limits = (spec.resources.memory_bytes, spec.log_quota_bytes);
        let recovery = (spec.recovery, spec.route, spec.on_divergence, spec.channel_copies);
        (recovery, spec.chaos.len(), intervals, limits)
    };
    if own(spec) != own(&JobSpec::new(String::new(), spec.program.clone(), 1)) {
        say(
            "a run inside a script has the script's limits and options, and not these: give them to `cmde submit`",
        );
    }
}

pub fn run(mut job: JobOptions, pipe: PipeOption) -> Outcome {
    job.make_a_step()?;
    if job.multi_prog && job.ranks.is_none() {
        return Err(usage("--multi-prog needs the number of ranks: give it with -n"));
    }
    let mut spec = job.spec(None)?;
    job.check(&spec)?;
    crate::builtin::check(&spec)?;
    tell_of_options_for_the_script(&spec);
    spec.environment.extend(pipe.unbuffered.then(|| (UNBUFFERED_VARIABLE.into(), "1".into())));
    // A file's name then has the script's name, and not the step's.
    spec.step_of = Some(JobId::default());
    job.tasking.open_input(&spec)?;
    let input =
        if spec.conduct.readers == Readers::None { Vec::new() } else { srun::start_of_input()? };
    if input.is_empty() {
        // Ranks that only read its end need not be fed.
        spec.conduct.readers = Readers::None;
    }
    let ranks =
        if matches!(spec.program, Program::Several(_)) { Some(spec.ranks) } else { job.ranks };
    let JobSpec {
        name,
        program,
        arguments,
        directory,
        environment,
        container,
        conduct,
        resources,
        terms,
        ..
    } = spec.clone();
    let cores = job.resources.cpus_per_task;
    let command = Command {
        name,
        program,
        arguments,
        directory,
        environment,
        ranks,
        cores,
        container,
        input,
    };
    let options = Options {
        conduct,
        time_ms: resources.time_ms,
        warning: terms.warning,
        devices: resources.devices,
        ..Options::default()
    };
    srun::run(command, options, |number| {
        spec.conduct.step = number;
        job.tasking.open_outputs(&spec)
    })
}
