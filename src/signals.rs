//! The signals by which a user ends a command.

use std::io;

use cmde_protocol::job::exit_status;
use tokio::signal::unix::{SignalKind, signal};

/// Catches them from now on. The result completes at the first, with the exit status for it.
pub fn interruption() -> io::Result<impl Future<Output = i32>> {
    let mut caught = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        caught.push((signal(kind)?, exit_status::SIGNAL + kind.as_raw_value()));
    }
    Ok(std::future::poll_fn(move |context| {
        let status = caught
            .iter_mut()
            .find_map(|(signal, status)| signal.poll_recv(context).is_ready().then_some(*status));
        status.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    }))
}
