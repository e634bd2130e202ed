//! MPI-IO, on a file system that all ranks share. An `access` goes through its rank's `view` to
//! the `disk`, where it is logged.

pub mod access;
mod disk;
mod pass;
pub mod representation;
mod view;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use disk::Disk;
use view::View;

use crate::abi::mpich::*;
use crate::mpi::communicator::{Communicator, founding};
use crate::mpi::datatype::Datatype;
use crate::mpi::environment::errhandler::{self, Blame, Errhandler};
use crate::mpi::error::{Error, Result};
use crate::mpi::handle::{Entry, Handle, Shared, kind};
use crate::mpi::info::Info;
use crate::mpi::one_sided::target::{self, Exposure};
use crate::mpi::progress::{self, run};
use crate::mpi::state::Mpi;

pub struct File {
    pub communicator: Shared<Communicator>,
    disk: Disk,
    pub mode: i32,
    view: RefCell<Rc<View>>,
    /// In elementary types, as the shared pointer is.
    position: Cell<i64>,
    /// Its counter at rank 0 is the shared pointer.
    shared: Rc<Exposure>,
    pub is_atomic: Cell<bool>,
    /// That of a split collective, between its two calls.
    split_status: Cell<Option<Status>>,
    pub hints: Info,
}

kind!(File: i64 = "MPI_File", MPI_FILE_NULL, 0x7000_0000, MPI_ERR_FILE, files);

/// For the errors of calls that have no open file.
pub fn blame_null(mpi: Mpi) -> Option<Blame> {
    Some(Blame { handle: MPI_FILE_NULL.into(), errhandler: mpi.file_errhandler.borrow().clone() })
}

pub fn set_errhandler(mpi: Mpi, handle: Handle<File>, errhandler: Shared<Errhandler>) -> Result {
    if !handle.is_null() {
        return errhandler::set(&*mpi.get(handle)?, errhandler);
    }
    mpi.file_errhandler.replace(errhandler::check_suits::<File>(errhandler)?);
    Ok(())
}

pub fn get_errhandler(mpi: Mpi, handle: Handle<File>) -> Result<Option<Shared<Errhandler>>> {
    Ok(if handle.is_null() {
        mpi.file_errhandler.borrow().clone()
    } else {
        Some(errhandler::get(mpi, &*mpi.get(handle)?))
    })
}

fn check_mode(mode: i32) -> Result {
    let has = |flags| mode & flags != 0;
    ensure!(
        (0..2 * MPI_MODE_SEQUENTIAL).contains(&mode)
            && (mode & (MPI_MODE_RDONLY | MPI_MODE_WRONLY | MPI_MODE_RDWR)).count_ones() == 1
            && !(has(MPI_MODE_RDONLY) && has(MPI_MODE_CREATE | MPI_MODE_EXCL))
            && !(has(MPI_MODE_RDWR) && has(MPI_MODE_SEQUENTIAL)),
        MPI_ERR_AMODE,
        "the mode needs one of RDONLY, WRONLY and RDWR; RDONLY cannot create, and RDWR cannot be SEQUENTIAL"
    );
    Ok(())
}

/// A barrier, after which every rank fails if one has. Each gives a number, and gets all.
fn agree(mpi: Mpi, communicator: &Communicator, own: Result<i64>) -> Result<Vec<i64>> {
    let offer = own.as_ref().map_or_else(|error| [error.code.into(), 0], |&value| [0, value]);
    let all = run(mpi, communicator.team(mpi).gather_values(offer))?;
    own?;
    match all.iter().position(|[code, _]| *code != 0) {
        Some(rank) => Err(Error::new(
            all[rank][0] as i32,
            format!("it failed at rank {rank}, which must see the same file"),
        )),
        None => Ok(all.into_iter().map(|[_, value]| value).collect()),
    }
}

fn agree_on_same(
    mpi: Mpi,
    communicator: &Communicator,
    own: Result<i64>,
    what: &str,
) -> Result<i64> {
    let all = agree(mpi, communicator, own)?;
    ensure!(
        all.iter().all(|value| *value == all[0]),
        MPI_ERR_NOT_SAME,
        "the ranks give different {what}"
    );
    Ok(all[0])
}

/// Rank 0 acts, and every rank gets the outcome.
fn by_first(
    mpi: Mpi,
    communicator: &Communicator,
    act: impl FnOnce() -> Result<i64>,
) -> Result<i64> {
    Ok(agree(mpi, communicator, if communicator.rank == 0 { act() } else { Ok(0) })?[0])
}

pub fn open(
    mpi: Mpi,
    parent: &Shared<Communicator>,
    name: &[u8],
    mode: i32,
    hints: Info,
) -> Result<Shared<File>> {
    parent.check_intra()?;
    let (communicator, has) = (founding::private_copy(mpi, parent)?, |flags| mode & flags != 0);
    let disk = check_mode(mode).and_then(|()| Disk::new(mpi, name, !has(MPI_MODE_RDONLY)));
    agree_on_same(
        mpi,
        &communicator,
        disk.as_ref().map(|_| mode.into()).map_err(Error::clone),
        "modes",
    )?;
    let disk = disk?;
    if has(MPI_MODE_CREATE) {
        by_first(mpi, &communicator, || disk.create(has(MPI_MODE_EXCL)).map(|()| 0))?;
    }
    let size = disk.begin(!has(MPI_MODE_WRONLY), !has(MPI_MODE_RDONLY));
    let size = agree(mpi, &communicator, size.map(|size| size as i64))?[0];
    let (start, shared) =
        (if has(MPI_MODE_APPEND) { size } else { 0 }, Rc::new(Exposure::default()));
    shared.counter.set(start);
    if communicator.rank == 0 && communicator.size() > 1 {
        target::expose(mpi, communicator.number.get(), Some(shared.clone()));
    }
    agree(mpi, &communicator, Ok(0))?;
    let file = Entry::new(File {
        communicator,
        disk,
        mode,
        view: Rc::new(View::of_bytes(mpi)?).into(),
        position: start.into(),
        shared,
        is_atomic: false.into(),
        split_status: None.into(),
        hints,
    });
    file.errhandler.replace(mpi.file_errhandler.borrow().clone());
    Ok(file)
}

pub fn close(mpi: Mpi, handle: Handle<File>) -> Result<Handle<File>> {
    let file = mpi.get(handle)?;
    agree(mpi, &file.communicator, Ok(0))?;
    target::expose(mpi, file.communicator.number.get(), None);
    if file.mode & MPI_MODE_DELETE_ON_CLOSE != 0 {
        by_first(mpi, &file.communicator, || file.disk.delete().map(|()| 0))?;
    }
    mpi.files.free(handle)
}

pub fn delete(mpi: Mpi, name: &[u8]) -> Result {
    Disk::new(mpi, name, true)?.delete()
}

impl File {
    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    fn check_writable(&self) -> Result {
        ensure!(
            self.mode & MPI_MODE_RDONLY == 0,
            MPI_ERR_READ_ONLY,
            "the file was opened with MPI_MODE_RDONLY"
        );
        Ok(())
    }

    fn check_seekable(&self) -> Result {
        ensure!(
            self.mode & MPI_MODE_SEQUENTIAL == 0,
            MPI_ERR_UNSUPPORTED_OPERATION,
            "the file was opened with MPI_MODE_SEQUENTIAL"
        );
        Ok(())
    }

    pub fn size(&self, mpi: Mpi) -> Result<i64> {
        progress::serve(mpi, None);
        Ok(self.disk.size()? as i64)
    }

    pub fn resize(&self, mpi: Mpi, size: i64, may_shrink: bool) -> Result {
        self.check_writable()?;
        agree_on_same(mpi, &self.communicator, Ok(size), "sizes")?;
        ensure!(size >= 0, MPI_ERR_ARG, "the size is {size}, and must not be negative");
        by_first(mpi, &self.communicator, || self.disk.resize(size as u64, may_shrink).map(|()| 0))
            .map(drop)
    }

    pub fn sync(&self) -> Result {
        if self.mode & MPI_MODE_RDONLY == 0 { self.disk.sync() } else { Ok(()) }
    }

    pub fn set_atomicity(&self, mpi: Mpi, is_atomic: bool) -> Result {
        agree_on_same(mpi, &self.communicator, Ok(is_atomic.into()), "flags")?;
        self.is_atomic.set(is_atomic);
        Ok(())
    }

    pub fn set_view(
        &self,
        mpi: Mpi,
        mut displacement: i64,
        types: [Shared<Datatype>; 2],
        representation: Vec<u8>,
    ) -> Result {
        let mut current = 0;
        self.move_shared(mpi, Ok(0), |position| {
            current = position;
            Ok(0)
        })?;
        if self.mode & MPI_MODE_SEQUENTIAL != 0 {
            let current = by_first(mpi, &self.communicator, || self.view().byte_offset(current))?;
            displacement = if displacement == MPI_DISPLACEMENT_CURRENT.into() {
                current
            } else {
                displacement
            };
        }
        self.view.replace(View::new(mpi, displacement, types, representation)?.into());
        self.position.set(0);
        Ok(())
    }

    /// Collective. `own` must be the same at every rank.
    fn move_shared(
        &self,
        mpi: Mpi,
        own: Result<i64>,
        to: impl FnOnce(i64) -> Result<i64>,
    ) -> Result {
        agree_on_same(mpi, &self.communicator, own, "offsets")?;
        let counter = &self.shared.counter;
        by_first(mpi, &self.communicator, || {
            to(counter.get()).inspect(|&position| counter.set(position))
        })
        .map(drop)
    }

    fn sought(&self, current: i64, offset: i64, whence: i32) -> Result<i64> {
        let origin = match whence {
            MPI_SEEK_SET => 0,
            MPI_SEEK_CUR => current,
            MPI_SEEK_END => self.view().end(self.disk.size()?),
            _ => fail!(MPI_ERR_ARG, "a seek is from MPI_SEEK_SET, MPI_SEEK_CUR or MPI_SEEK_END"),
        };
        let position = origin.saturating_add(offset);
        self.view().stretch(position, 0).map(|_| position)
    }

    pub fn seek(&self, offset: i64, whence: i32) -> Result {
        self.position.set(self.sought(self.position()?, offset, whence)?);
        Ok(())
    }

    pub fn seek_shared(&self, mpi: Mpi, offset: i64, whence: i32) -> Result {
        self.check_seekable()?;
        self.move_shared(mpi, Ok(offset), |current| self.sought(current, offset, whence))
    }

    pub fn position(&self) -> Result<i64> {
        self.check_seekable().map(|()| self.position.get())
    }
}
