//! `cmde trial`

use cmde_client::outcome::{Outcome, print, say};
use cmde_client::signals;
use cmde_client::table::{Table, duration};
use cmde_trial::{Arguments, Finding, Findings};
use cmde_web::view::tables;

use crate::builtin;

const DIFFERS: i32 = 1;

pub async fn run(arguments: Arguments) -> Outcome {
    let (spec, interruption) = (arguments.job.for_a_run()?, signals::interruption()?);
    builtin::check(&spec)?;
    let findings = cmde_trial::run(&arguments, &spec, interruption).await?;
    let json = arguments.json;
    print(if json { serde_json::to_string_pretty(&findings)? } else { table(&findings) })?;
    let first = findings.runs.iter().find(|run| !run.same).zip(findings.kept);
    let Some((Finding { seed, difference: Some(difference), .. }, kept)) = first else {
        return Ok(0);
    };
    say(format_args!("with seed {seed}, {difference}"));
    say(format_args!(
        "`--chaos-seed {seed} --runs 1` repeats it; {} has both results, and the faults as a scenario. If it is only a time that differs, use --ignore-lines",
        kept.display()
    ));
    Ok(DIFFERS)
}

fn table(findings: &Findings) -> String {
    let heading = ["SEED", "RESULT", "TIME", "SLOWDOWN"].into_iter().chain(tables::COSTS).collect();
    let mut rows = Vec::new();
    for run in &findings.runs {
        let result = match (run.same, run.reordered) {
            (false, _) => "DIFFERS",
            (_, true) => "same, reordered",
            _ => "same",
        };
        let slowdown = format!("{:.2}", run.slowdown);
        let mut own = [run.seed.to_string(), result.into(), duration(run.run_ms), slowdown];
        let none = run.faults.is_empty().then(|| ["none", "", "", "", "", ""].map(String::from));
        for cost in run.faults.iter().map(tables::cost).chain(none) {
            rows.push([&std::mem::take(&mut own)[..], &cost].concat());
        }
    }
    let same = findings.runs.iter().filter(|run| run.same).count();
    format!(
        "{}\n\n{same} of {} runs gave the result of the one with no fault, which took {}. Compared: output, errors and {} files.",
        Table { heading, rows },
        findings.runs.len(),
        duration(findings.fault_free_ms),
        findings.files_compared
    )
}
