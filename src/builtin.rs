//! The built-in workloads, which only this binary knows.

use anyhow::Result;
use cmde_client::outcome::failure;
use cmde_protocol::JobId;
use cmde_protocol::job::{JobSpec, Program, exit_status};
use cmde_workloads::Workload;

/// Checks a workload's name and options here, so that a mistake is told once and not by every rank.
pub fn check(spec: &JobSpec) -> Result<()> {
    let Program::Builtin(workload) = &spec.program else { return Ok(()) };
    if !Workload::NAMES.contains(&&workload[..]) {
        let cause =
            format!("there is no builtin:{workload}: use one of {}", Workload::NAMES.join(", "));
        return Err(failure(exit_status::NO_PROGRAM, cause));
    }
    let arguments = spec.array.as_ref().map_or(spec.arguments.clone(), |array| {
        let first = JobId::default().with_task(array.numbers.first_from(0).unwrap_or(0));
        array.task(spec, first).arguments
    });
    if let Err(error) = Workload::from_words([workload.into()].into_iter().chain(arguments)) {
        error.exit();
    }
    Ok(())
}
