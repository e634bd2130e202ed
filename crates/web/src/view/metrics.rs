//! A status as Prometheus reads it. Dashboards depend on these names.

use anyhow::Result;
use cmde_client::summary;
use cmde_client::table::spelling;
use cmde_protocol::Role;
use cmde_protocol::status::{ComponentState, JobState, Status};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;
/// The label is not `job`, which Prometheus gives to its targets.
const JOB: &str = "job_id";

pub fn text(Status { components, jobs }: &Status) -> Result<String> {
    let registry = Registry::new_custom(Some("cmde".into()), None)?;
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name, help| {
        let counter = CounterVec::new(Opts::new(name, help), &[JOB])?;
        registry.register(Box::new(counter.clone())).map(|()| counter)
    };

    let members = gauge("components", "Components, by role and state.", &["role", "state"])?;
    for role in Role::ALL.into_iter().filter(|&role| role != Role::Client) {
        for state in ComponentState::ALL {
            let count =
                components.iter().filter(|one| (one.role, one.state) == (role, state)).count();
            members.with_label_values(&[role.name(), &spelling(state)]).set(count as f64);
        }
    }
    let slots =
        components.iter().filter(|one| one.state == ComponentState::Up).filter_map(|one| one.slots);
    gauge("slots", "Cores of the executors that are up.", &[])?
        .with_label_values::<&str>(&[])
        .set(slots.map(f64::from).sum::<f64>() + 0.0);
    let open = gauge("jobs", "Jobs and begun tasks that have not ended.", &["state"])?;
    for state in [JobState::Pending, JobState::Running, JobState::Suspended] {
        open.with_label_values(&[state.name()])
            .set(jobs.iter().filter(|job| job.state == state).count() as f64);
    }

    let info = gauge("job_info", "1 for each job that runs.", &[JOB, "name", "account"])?;
    let ranks = gauge("job_ranks", "A job's ranks, by what they do.", &[JOB, "activity"])?;
    let tasks = gauge("job_tasks", "An array's tasks, by their state.", &[JOB, "state"])?;
    let help = "The age of the oldest among its ranks' newest images.";
    let age = gauge("job_image_age_seconds", help, &[JOB])?;
    let warnings =
        gauge("job_warnings", "Things that leave a job less safe than it asked to be.", &[JOB])?;
    let restarts =
        counter("job_restarts_total", "Deaths of ranks, and returns of all to a savepoint.")?;
    let lost =
        counter("job_lost_work_seconds_total", "The time that its ranks have had to do again.")?;
    let savepoints = counter("job_savepoints_total", "Savepoints that have been committed.")?;
    for job in jobs.iter().filter(|job| job.state == JobState::Running) {
        let id = job.id.as_str();
        info.with_label_values(&[id, &job.name, &job.account]).set(1.0);
        for activity in summary::ACTIVITIES.into_iter().filter(|_| job.tasks.is_none()) {
            let count = summary::count_ranks(job, activity);
            ranks.with_label_values(&[id, activity]).set(count as f64);
        }
        if let Some(counts) = job.tasks {
            let set = |state, count: u32| tasks.with_label_values(&[id, state]).set(count.into());
            set("not_started", counts.not_started);
            set("running", counts.running);
            set("completed", counts.completed);
            set("failed", counts.failed);
        }
        if let Some(ms) = summary::oldest_image_ms(job) {
            age.with_label_values(&[id]).set(ms as f64 / 1e3);
        }
        warnings.with_label_values(&[id]).set(job.warnings.len() as f64);
        restarts.with_label_values(&[id]).inc_by(job.restarts.into());
        lost.with_label_values(&[id]).inc_by(job.lost_work_ms as f64 / 1e3);
        savepoints.with_label_values(&[id]).inc_by(job.savepoints.into());
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
