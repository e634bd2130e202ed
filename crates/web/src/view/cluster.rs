//! The first page: the queue, the components and the ring.

use cmde_protocol::status::{JobState, Status};
use maud::{Markup, html};

use super::html::{self, Window, table};
use super::{ring, tables};

const ROWS_SHOWN: usize = 50;

/// `first` gives the row at which each table begins, by its name.
pub fn page(mut status: Status, first: impl Fn(&str) -> usize) -> Markup {
    let ring = ring::draw(&status);
    let (mut ended, mut open): (Vec<_>, Vec<_>) =
        status.jobs.into_iter().partition(|job| job.state.has_ended());
    open.sort_by_key(|job| job.state != JobState::Running);
    ended.reverse();
    status.components.sort_by_key(|one| (one.state.is_gone(), one.role));
    let [queue, members, past] =
        [("queue", open.len()), ("components", status.components.len()), ("ended", ended.len())]
            .map(|(key, total)| Window::new(first(key), ROWS_SHOWN, total));
    html::live(
        "cluster",
        html! {
            section #queue { h2 { "Queue" } (queue.pager("queue")) (table(&tables::jobs(&open[queue.rows]), true)) }
            section #components { h2 { "Components" } (members.pager("components")) (table(&tables::components(&status.components[members.rows]), false)) }
            section #ring { h2 { "Ring of channel memories" } (ring) }
            section #ended { h2 { "Ended" } (past.pager("ended")) (table(&tables::jobs(&ended[past.rows]), true)) }
        },
    )
}
