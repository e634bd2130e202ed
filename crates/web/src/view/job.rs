//! A job's page, and its report.

use cmde_client::summary;
use cmde_client::table::{Table, duration};
use cmde_protocol::status::JobStatus;
use maud::{Markup, html};

use super::html::{self, Window, table};
use super::timeline::Timeline;
use super::{lanes, tables};

const RANKS_SHOWN: usize = 32;
const ROWS_SHOWN: usize = 100;
const OVERVIEW_HEIGHT: f64 = 400.0;

fn title(job: &JobStatus) -> String {
    format!("job {}: {}", job.id, job.name)
}

fn heading(job: &JobStatus) -> Markup {
    let facts = [
        ("run time", summary::run_ms(job).map(duration)),
        ("ranks", job.tasks.is_none().then(|| job.ranks.len().to_string())),
        ("recoveries", Some(job.restarts.to_string())),
        ("lost work", Some(duration(job.lost_work_ms))),
        ("savepoints", Some(job.savepoints.to_string())),
        ("attempt", Some(job.attempt.to_string())),
        ("exit status", job.exit_code.map(|status| status.to_string())),
        ("account", Some(job.account.clone())),
    ];
    html! {
        section #heading {
            h1 { (title(job)) " " (html::state(job.state.name())) }
            dl { @for (name, value) in facts { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } } }
            @for remark in job.reason.iter().chain(&job.warnings) { p.remark { (remark) } }
        }
    }
}

/// The newest `most` faults, and as many events.
fn faults_and_events(job: &JobStatus, timeline: &Timeline, most: usize) -> Markup {
    let faults = Table::new(tables::COSTS, timeline.faults.iter().map(tables::cost));
    html! {
        @for (id, name, mut all) in [("faults", "Injected faults", faults), ("events", "Events", tables::events(job))] {
            @let older = all.rows.drain(..all.rows.len().saturating_sub(most)).count();
            section id=(id) {
                h2 { (name) }
                @if older > 0 { p.note { "A report has the " (older) " before these." } }
                (table(&all, false))
            }
        }
    }
}

pub fn report(job: &JobStatus, timeline: &Timeline) -> Markup {
    html::standalone(
        &title(job),
        html! {
            (heading(job))
            section #timeline { (lanes::draw_all(job, timeline)) }
            (faults_and_events(job, timeline, usize::MAX))
        },
    )
}

/// `tasks` are those of an array that run, and `first` is the first of them or of the ranks to show.
pub fn page(
    job: &JobStatus,
    tasks: &[JobStatus],
    timeline: &Timeline,
    output: &str,
    first: usize,
) -> Markup {
    let ranks = Window::new(first, RANKS_SHOWN, job.ranks.len());
    html::live(
        &title(job),
        html! {
            (heading(job))
            @if job.tasks.is_some() {
                @let window = Window::new(first, ROWS_SHOWN, tasks.len());
                section #array { (table(&tables::jobs(std::slice::from_ref(job)), false)) }
                section #tasks { h2 { "Tasks that run" } (window.pager("from")) (table(&tables::jobs(&tasks[window.rows]), true)) }
            } @else {
                @if job.ranks.len() > RANKS_SHOWN {
                    section #overview { (lanes::draw(job, timeline, 0..job.ranks.len(), (OVERVIEW_HEIGHT / job.ranks.len() as f64).min(6.0))) }
                    section #pager { h2 { "Ranks" } (ranks.pager("from")) }
                }
                section #timeline { (lanes::draw(job, timeline, ranks.rows.clone(), if ranks.rows.len() > 16 { 14.0 } else { 24.0 })) }
                section #ranks { (table(&tables::ranks(&job.ranks[ranks.rows]), false)) }
                section #output { h2 { "End of the output" } @if output.is_empty() { p.note { "None." } } @else { pre { (output) } } }
            }
            (faults_and_events(job, timeline, ROWS_SHOWN))
        },
    )
}
