//! The signals by which a user ends a command.

use std::io;

use cmde_protocol::job::exit_status;
use tokio::signal::unix::{SignalKind, signal};

/// Catches SIGINT and SIGTERM from now on. The result completes at the first, with its exit status.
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
