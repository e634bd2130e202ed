//! A process's files as CRIU has them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cmde_protocol::control_page::RANDOM_FD;

use super::message::{Message, numbers};
use crate::description::{Description, Object, OpenFile};
use crate::{Error, unsupported};

const REGULAR: u64 = 1;
const PIPE: u64 = 2;
const COUNTER: u64 = 6;

/// The process's standard output and error go to these, in the directory of the export.
pub const STREAMS: [&str; 2] = ["stdout", "stderr"];

pub fn blob_path(directory: &Path, blob: usize) -> PathBuf {
    directory.join(format!("scratch-{blob}"))
}

/// An entry's id is its place here, from 1.
pub struct Table<'a> {
    pub directory: &'a Path,
    pub entries: Vec<Message>,
}

fn no_owner() -> Message {
    numbers([0; 5])
}

impl Table<'_> {
    fn add(&mut self, kind: u64, field: u32, entry: impl FnOnce(u64) -> Message) -> u64 {
        let id = self.entries.len() as u64 + 1;
        self.entries.push(numbers([kind, id]).part(field, entry(id)));
        id
    }

    pub fn add_path(&mut self, path: &OsStr, flags: i32, offset: u64) -> u64 {
        let flags = flags & !(libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC | libc::O_TMPFILE);
        self.add(REGULAR, 3, |id| {
            numbers([id, flags as u64, offset]).part(5, no_owner()).text(6, path.as_bytes())
        })
    }

    /// Returns its kind and id. `None` for what ties a rank to its executor.
    pub fn add_file(&mut self, file: &OpenFile) -> Result<Option<(u64, u64)>, Error> {
        let flags = file.flags as u64;
        Ok(Some(match &file.object {
            Object::Given(0) => (REGULAR, self.add_path("/dev/null".as_ref(), libc::O_RDONLY, 0)),
            &Object::Given(stream @ (1 | 2)) => {
                let path = self.directory.join(STREAMS[stream as usize - 1]);
                (REGULAR, self.add_path(path.as_os_str(), libc::O_WRONLY | libc::O_APPEND, 0))
            }
            Object::Given(RANDOM_FD) => {
                (REGULAR, self.add_path("/dev/urandom".as_ref(), libc::O_RDONLY, 0))
            }
            Object::Given(_) => return Ok(None),
            Object::Path(path) => (REGULAR, self.add_path(path, file.flags, file.offset)),
            &Object::Blob(blob) => {
                let path = blob_path(self.directory, blob);
                (REGULAR, self.add_path(path.as_os_str(), file.flags, file.offset))
            }
            &Object::Pipe(pipe) => {
                // CRIU takes this flag for a sign that the pipe was opened by a name.
                let flags = flags & (libc::O_ACCMODE | libc::O_NONBLOCK) as u64;
                let entry = |id| numbers([id, pipe as u64 + 1, flags]).part(4, no_owner());
                (PIPE, self.add(PIPE, 18, entry))
            }
            &Object::Counter { count, is_semaphore: false } => {
                let entry = |id| numbers([id, flags]).part(3, no_owner()).number(4, count);
                (COUNTER, self.add(COUNTER, 8, entry))
            }
            Object::UnixSocket(_) | Object::InternetSocket(_) => {
                return unsupported("it has a socket, which cmde does not export");
            }
            Object::Notifier(_) | Object::Inotify(_) => {
                return unsupported("it has an inotify instance, which cmde does not export");
            }
            _ => {
                return unsupported(
                    "it has an epoll, a timerfd, a signalfd or a semaphore eventfd, which cmde does not export",
                );
            }
        }))
    }

    /// The entries of the process's `fdinfo`.
    pub fn add_descriptors(&mut self, description: &Description) -> Result<Vec<Message>, Error> {
        let added = description.files.iter().map(|file| self.add_file(file));
        let added = added.collect::<Result<Vec<_>, _>>()?;
        let descriptors = description.processes[0].descriptors.iter().filter_map(|descriptor| {
            let (kind, id) = (*added.get(descriptor.file)?)?;
            Some(numbers([id, descriptor.close_on_exec.into(), kind, descriptor.number as u64]))
        });
        Ok(descriptors.collect())
    }
}

pub fn pipe_contents(description: &Description) -> impl Iterator<Item = Message> {
    (1..).zip(&description.pipes).map(|(id, pipe)| {
        let mut entry = numbers([id, pipe.unread.len() as u64, pipe.capacity]);
        entry.payload.clone_from(&pipe.unread);
        entry
    })
}
