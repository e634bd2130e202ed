//! What all pages are made of. Every string is escaped, but for the style sheet.

use cmde_client::table::Table;
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub const STYLE: &str = include_str!("style.css");
pub const SCRIPT: &str = include_str!("live.js");

fn document(title: &str, head: Markup, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · cmde" }
                (head)
            }
            body { (body) }
        }
    }
}

/// A page that the dispatcher serves, and that keeps itself current.
pub fn live(title: &str, sections: Markup) -> Markup {
    let head = html! { link rel="icon" href="data:,"; link rel="stylesheet" href="/style.css"; script src="/live.js" defer {} };
    let header = html! { header { a.home href="/" { "cmde" } a href="/metrics" { "metrics" } span #link role="status" {} } };
    document(title, head, html! { (header) main { (sections) } })
}

pub fn standalone(title: &str, sections: Markup) -> Markup {
    let head = html! {
        meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
        style { (PreEscaped(STYLE)) }
    };
    document(title, head, html! { main { (sections) } })
}

pub fn state(name: &str) -> Markup {
    html! { span class={"state " (name.to_lowercase())} { (name) } }
}

/// With `links`, a job's id leads to its page.
pub fn table(Table { heading, rows }: &Table, links: bool) -> Markup {
    let numbers = |text: &str| -> Vec<u32> {
        text.split([',', '/']).map_while(|number| number.parse().ok()).collect()
    };
    let cell = |column: &str, text: &str| match (column, &numbers(text)[..]) {
        ("JOB", _) if links => html! { a href={"/jobs/" (text)} { (text) } },
        ("STATE", _) => state(text),
        ("TASKS", [done, total]) => html! { progress value=(done) max=(total) {} " " (text) },
        _ => html! { (text) },
    };
    html! {
        @if rows.is_empty() {
            p.note { "None." }
        } @else {
            div.scroll { table {
                thead { tr { @for column in heading { th { (column.to_lowercase()) } } } }
                tbody { @for row in rows { tr { @for (column, text) in heading.iter().zip(row) { td { (cell(column, text)) } } } } }
            } }
        }
    }
}

/// The rows from `from` on, as far as there are any.
pub struct Window {
    pub rows: std::ops::Range<usize>,
    size: usize,
    total: usize,
}

impl Window {
    pub fn new(from: usize, size: usize, total: usize) -> Self {
        let from = from.min(total.saturating_sub(1));
        Self { rows: from..total.min(from + size), size, total }
    }

    /// Links to the rows outside the window, if there are any. They set `key` in the query.
    pub fn pager(&self, key: &str) -> Markup {
        let Self { rows, size, total } = self;
        html! {
            @if rows.len() < *total {
                nav {
                    @if rows.start > 0 { a href={"?" (key) "=" (rows.start.saturating_sub(*size))} { "previous" } }
                    span { (rows.start) " to " (rows.end - 1) " of " (total) }
                    @if rows.end < *total { a href={"?" (key) "=" (rows.end)} { "next" } }
                    form { input type="number" name=(key) min="0" max=(total - 1) placeholder="go to" aria-label="go to"; }
                }
            }
        }
    }
}
