//! The channel memories in a circle, with an arrow from each to those that mirror its channels.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;

use cmde_protocol::Role;
use cmde_protocol::status::Status;
use maud::{Markup, html};

const NODE: f64 = 40.0;

pub fn draw(status: &Status) -> Markup {
    let servers = status.components.iter().filter(|one| one.role == Role::ChannelMemory);
    let members = Vec::from_iter(servers.filter(|one| !one.state.is_gone()));
    let radius = (members.len() as f64 * 2.6 * NODE / TAU).max(2.0 * NODE);
    let place = |index: usize| {
        let angle = TAU * index as f64 / members.len() as f64;
        ((-radius * angle.cos()).round(), (-radius * angle.sin()).round())
    };
    let places =
        BTreeMap::from_iter(members.iter().enumerate().map(|(index, one)| (&one.id, place(index))));
    let (mut held, mut arrows) = (BTreeMap::<_, [u32; 2]>::new(), BTreeSet::new());
    for copies in status.jobs.iter().flat_map(|job| &job.ranks).map(|rank| &rank.channel) {
        for (index, holder) in copies.iter().enumerate() {
            held.entry(holder).or_default()[index.min(1)] += 1;
            arrows.extend((index > 0).then(|| (&copies[0], holder)));
        }
    }
    let arrow = |(from, to)| {
        let ((x0, y0), (x1, y1)): (&(f64, f64), &(f64, f64)) = (places.get(from)?, places.get(to)?);
        // An arrow ends at the node's edge, and keeps to the right of the arrow that comes back.
        let length = (x1 - x0).hypot(y1 - y0);
        let (dx, dy) = ((x1 - x0) / length, (y1 - y0) / length);
        let (x, y) = (x0 + NODE * dx - 7.0 * dy, y0 + NODE * dy + 7.0 * dx);
        let shaft = length - 2.0 * NODE;
        Some(format!("M{x:.0} {y:.0}l{:.0} {:.0}", shaft * dx, shaft * dy))
    };
    let reach = (radius + NODE + 4.0).ceil();
    let height = places.values().map(|(_, y)| y.abs()).fold(0.0, f64::max) + NODE + 4.0;
    html! {
        svg.ring viewBox={(-reach) " " (-height) " " (2.0 * reach) " " (2.0 * height)} width=(2.0 * reach) text-anchor="middle" {
            marker #tip viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto" { path d="M0 0l8 4l-8 4z" {} }
            @for shape in arrows.into_iter().filter_map(arrow) { path.mirror d=(shape) marker-end="url(#tip)" {} }
            @for (id, (x, y)) in &places {
                @let [primaries, mirrors] = held.get(id).copied().unwrap_or_default();
                circle cx=(x) cy=(y) r=(NODE) {}
                text.name x=(x) y=(y - 10.0) { (id) }
                text x=(x) y=(y + 6.0) { (primaries) " primary" }
                text x=(x) y=(y + 19.0) { (mirrors) " mirrored" }
            }
        }
        p.note { "Each rank has a channel. An arrow leads from its primary to a mirror." }
    }
}
