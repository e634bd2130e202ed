//! `srun`, `mpiexec` and `cmde run` inside a batch script.

use std::io::Read;

use anyhow::{Context, Result};
use cmde_batch::job::JobOptions;
use cmde_client::outcome::{Outcome, failure, say, usage};
use cmde_client::printing::PipeOption;
use cmde_protocol::job::Program;
use cmde_protocol::job::{JobSpec, exit_status};
use cmde_protocol::limits::{MIB, STEP_INPUT_BYTES};
use cmde_protocol::output::UNBUFFERED_VARIABLE;
use cmde_protocol::step::{Command, VARIABLE};

pub fn is_in_a_script() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

fn describe(options: &JobOptions) -> Result<Command> {
    if options.multi_prog && options.ranks.is_none() {
        return Err(usage("--multi-prog needs the number of ranks: give it with -n"));
    }
    let spec = options.spec(None)?;
    options.check(&spec)?;
    crate::builtin::check(&spec)?;
    let plain = JobSpec::new(String::new(), spec.program.clone(), 1);
    let own = |spec: &JobSpec| {
        let intervals = (spec.checkpoint_every_ms, spec.savepoint_every_ms);
        let limits = (spec.resources.time_ms, spec.resources.memory_bytes, spec.log_quota_bytes);
        let recovery = (spec.recovery, spec.route, spec.on_divergence, spec.channel_copies);
        (recovery, spec.chaos.len(), intervals, limits)
    };
    if own(&spec) != own(&plain) {
        say(
            "a run inside a script has the script's limits and options, and not these: give them to `cmde submit`",
        );
    }
    let mut input = Vec::new();
    let read = std::io::stdin().take(STEP_INPUT_BYTES as u64 + 1).read_to_end(&mut input);
    if read.context("cannot read standard input")? > STEP_INPUT_BYTES {
        let most = STEP_INPUT_BYTES / MIB;
        return Err(usage(format!(
            "a run inside a script takes {most} MiB of standard input: have the program open the file"
        )));
    }
    let ranks =
        if matches!(spec.program, Program::Several(_)) { Some(spec.ranks) } else { options.ranks };
    let JobSpec { name, program, arguments, directory, environment, container, .. } = spec;
    let cores = options.resources.cpus_per_task;
    Ok(Command { name, program, arguments, directory, environment, ranks, cores, container, input })
}

pub fn run(options: &JobOptions, pipe: PipeOption) -> Outcome {
    // This check comes before the search for the program, which a private directory would lack.
    if std::env::var_os(cmde_protocol::job::PRIVATE_DIRECTORY_VARIABLE).is_some() {
        return Err(failure(exit_status::GAVE_UP, cmde_protocol::step::NOT_IN_PRIVATE));
    }
    let mut command = describe(options)?;
    if pipe.unbuffered {
        command.environment.push((UNBUFFERED_VARIABLE.into(), "1".into()));
    }
    cmde_client::srun::run(command)
}
