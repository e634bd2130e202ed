//! Giving a socket its address again. It gets that very address, or the restore fails.

use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Pid, geteuid};
use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, utimensat};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use crate::sockets::{InternetSocket, Kind, Name, SocketFile, modified};
use crate::{Context, Error, procfs, unsupported};

/// The last incarnation's processes may still be ending.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

fn is_taken(outcome: &io::Result<()>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

fn patiently(mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let began = Instant::now();
    loop {
        let outcome = attempt();
        if !is_taken(&outcome) || began.elapsed() > PATIENCE {
            return outcome;
        }
        std::thread::sleep(POLL);
    }
}

/// Makes a call that takes the socket's port: `bind` or `listen`.
pub fn take_port(
    socket: &InternetSocket,
    mut call: impl FnMut() -> rustix::io::Result<()>,
) -> Result<(), Error> {
    let outcome = patiently(|| Ok(call()?));
    let (protocol, address) = (if socket.is_tcp { "TCP" } else { "UDP" }, socket.address());
    let its = format!("its {protocol} socket's address {address}");
    match &outcome {
        _ if is_taken(&outcome) && socket.is_tcp && only_lingers(socket.port) => {
            outcome.doing(&format!("waiting for closed connections to give up {its}"))
        }
        _ if is_taken(&outcome) => unsupported(format!("{its} is in use by another program")),
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => unsupported(format!(
            "{its} is not this host's: bind to the wildcard or the loopback address"
        )),
        _ => outcome.doing(&format!("taking {its}")),
    }
}

/// Whether a TCP port is held only by connections that no process has, as in `TIME_WAIT`.
fn only_lingers(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|table| procfs::sockets(Pid::this(), table));
    let rows = Vec::from_iter(tables.iter().flatten().flatten().filter(|row| row.port == port));
    !rows.is_empty() && rows.iter().all(|row| row.inode == 0)
}

/// Makes a call with a name as its address. The kernel keeps a path as it was spelt, so a relative
/// one is used from a thread with a working directory of its own.
pub fn with_address<T: Send>(
    name: &Name,
    call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<T> + Send,
) -> io::Result<T> {
    match name {
        Name::Unnamed => Err(Errno::DESTADDRREQ.into()),
        Name::Abstract(name) => Ok(call(&SocketAddrUnix::new_abstract_name(name)?)?),
        Name::Path { path, .. } if Path::new(path).is_absolute() => {
            Ok(call(&SocketAddrUnix::new(path)?)?)
        }
        Name::Path { path, directory, .. } => std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                unshare(CloneFlags::CLONE_FS)?;
                std::env::set_current_dir(directory)?;
                Ok(call(&SocketAddrUnix::new(path)?)?)
            })?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        }),
    }
}

/// Binds a Unix socket. If its file had been removed, [`tidy`] must follow.
pub fn bind(socket: &OwnedFd, name: &Name) -> Result<(), Error> {
    let file = match name {
        Name::Unnamed => return Ok(()),
        Name::Abstract(_) => None,
        Name::Path { file, .. } => *file,
    };
    let (action, file) = (format!("binding a socket to {name}"), name.place().zip(file));
    // The file starts with this mode, so it is never open to more users than it was.
    rustix::fs::fchmod(socket, Mode::RWXU).doing(&action)?;
    let outcome = patiently(|| {
        if let Some((place, file)) = &file
            && is_stale(name, place, file)?
        {
            std::fs::remove_file(place)?;
        }
        with_address(name, |address| net::bind(socket, address))
    });
    if is_taken(&outcome) {
        return unsupported(format!(
            "its socket's name {name} is taken by another socket or file: end or remove that"
        ));
    }
    outcome.doing(&action)?;
    file.map_or(Ok(()), |(place, file)| mark(&place, &file)).doing(&action)
}

/// Removes the file that [`bind`] has just made, if the program had removed it.
pub fn tidy(name: &Name) -> Result<(), Error> {
    match (name, name.place()) {
        (Name::Path { file: None, .. }, Some(place)) => {
            std::fs::remove_file(place).doing(&format!("removing the socket file {name} again"))
        }
        _ => Ok(()),
    }
}

/// Whether the file at `place` is from an earlier incarnation, which has ended. That may have bound it again since the image.
fn is_stale(name: &Name, place: &Path, file: &SocketFile) -> io::Result<bool> {
    let is_its_own = place.symlink_metadata().is_ok_and(|found| {
        found.file_type().is_socket()
            && modified(&found) >= file.modified
            && found.uid() == geteuid().as_raw()
    });
    // A datagram socket asks, so that a listener which still lives gets no connection.
    let probe = Kind::Datagram.blank()?;
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    Ok(is_its_own && with_address(name, |to| net::connect(&probe, to)).is_err_and(is_refused))
}

fn mark(place: &Path, file: &SocketFile) -> io::Result<()> {
    let time = Timespec { tv_sec: file.modified[0], tv_nsec: file.modified[1] };
    let times = Timestamps { last_access: time, last_modification: time };
    utimensat(CWD, place, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    file.group.map_or(Ok(()), |group| std::os::unix::fs::lchown(place, None, Some(group)))?;
    std::fs::set_permissions(place, Permissions::from_mode(file.mode & 0o777))
}
