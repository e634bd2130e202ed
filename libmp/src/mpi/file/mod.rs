//! MPI-IO. An `access` goes through its rank's `view` to the file's `storage`.

pub mod access;
mod disk;
pub mod home;
mod knowledge;
pub mod mode;
mod pass;
pub mod representation;
mod storage;
mod view;

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;

use cmde_protocol::job::exit_status;
use disk::Disk;
use view::View;

use self::home::Home;
use self::storage::Storage;
use crate::mpi::communicator::founding;
use crate::mpi::environment::errhandler::{self, Errhandler};
use crate::mpi::error::Code;
use crate::mpi::file::mode::{Flag, Mode};
use crate::mpi::object::Place;
use crate::mpi::one_sided::target::{self, Exposure};
use crate::mpi::progress::{self, run};
use crate::mpi::request::status::Status;
use crate::mpi::{
    Blame, Class, Communicator, Datatype, Entry, Error, Id, Info, Mpi, Result, Shared, runtime,
};

pub struct File {
    pub comm: Shared<Communicator>,
    disk: Box<dyn Storage>,
    pub mode: Mode,
    view: RefCell<Rc<View>>,
    /// This rank's own pointer, in elementary types as the shared pointer is.
    position: Cell<i64>,
    /// Its counter at rank 0 is the shared pointer.
    shared: Rc<Exposure>,
    pub is_atomic: Cell<bool>,
    /// The status of a split collective, between its two calls.
    split_status: Cell<Option<Status>>,
    pub hints: Info,
}

kind!(File = "MPI_File", File, files);

/// What the errors of calls that have no open file are raised on.
pub fn blame_null(mpi: Mpi) -> Option<Blame> {
    Some(Blame { owner: Place::Null, errhandler: mpi.file_errhandler.borrow().clone() })
}

pub fn set_errhandler(mpi: Mpi, id: Id<File>, errhandler: Shared<Errhandler>) -> Result {
    if !id.is_null() {
        return errhandler::set(&*mpi.get(id)?, errhandler);
    }
    mpi.file_errhandler.replace(errhandler::check_suits::<File>(errhandler)?);
    Ok(())
}

pub fn get_errhandler(mpi: Mpi, id: Id<File>) -> Result<Option<Shared<Errhandler>>> {
    if id.is_null() {
        return Ok(mpi.file_errhandler.borrow().clone());
    }
    Ok(Some(errhandler::get(mpi, &*mpi.get(id)?)))
}

pub enum Whence {
    Start,
    Current,
    End,
}

/// A barrier, after which every rank fails if one has. Each gives a number, and gets all.
fn agree(mpi: Mpi, comm: &Communicator, own: Result<i64>) -> Result<Vec<i64>> {
    let class =
        |error: &Error| if let Code::Class(class) = error.code { class } else { Class::Unknown };
    let offer = own.as_ref().map_or_else(|error| [class(error) as i64, 0], |&value| [0, value]);
    let all = run(mpi, comm.team(mpi).gather_values(offer))?;
    own?;
    if let Some(rank) = all.iter().position(|[code, _]| *code != 0) {
        let class = Class::ALL.iter().find(|&&class| class as i64 == all[rank][0]);
        let cause = format!("it failed at rank {rank}, which must see the same file");
        return Err(Error::new(*class.unwrap_or(&Class::Unknown), cause));
    }
    Ok(all.into_iter().map(|[_, value]| value).collect())
}

fn agree_on_same(mpi: Mpi, comm: &Communicator, own: Result<i64>, what: &str) -> Result<i64> {
    let all = agree(mpi, comm, own)?;
    ensure!(all.iter().all(|value| *value == all[0]), NotSame, "the ranks give different {what}");
    Ok(all[0])
}

/// Rank 0 acts, and every rank gets the outcome.
fn by_first(mpi: Mpi, comm: &Communicator, act: impl FnOnce() -> Result<i64>) -> Result<i64> {
    Ok(agree(mpi, comm, if comm.rank == 0 { act() } else { Ok(0) })?[0])
}

/// Collective.
fn storage_of(
    mpi: Mpi,
    comm: &Communicator,
    path: &Path,
    writes: bool,
) -> Result<Box<dyn Storage>> {
    if !storage::is_private(path) {
        return Ok(Box::new(Disk::new(mpi, path.into(), writes)));
    }
    let home = Home::new(mpi, path.into());
    // An input that is only read is read from each rank's own copy.
    let sizes = agree(mpi, comm, Ok(home.own_size().map_or(-1, |size| size as i64)))?;
    let are_alike = |marks: &[i64]| marks.iter().all(|mark| *mark == marks[0]);
    let has_written = comm.rank > 0 && home.has_written_own();
    let may_be_copies = !writes && comm.size() > 1 && are_alike(&sizes);
    let compares = may_be_copies || agree(mpi, comm, Ok(has_written.into()))?.contains(&1);
    let hashes = if compares { agree(mpi, comm, home.own_hash())? } else { Vec::new() };
    if has_written && [&sizes, &hashes].iter().any(|all| all[comm.rank] != all[0]) {
        // An error code might be ignored, and the job then end with 0.
        let cause = format!(
            "it has written {} in its private directory, which the first rank of MPI_File_open does not see: have that rank write the file, or write it with MPI-IO on this communicator",
            path.display()
        );
        runtime::abort_saying(cause, exit_status::GAVE_UP);
    }
    let are_copies = may_be_copies && are_alike(&hashes);
    let is_away = comm.rank > 0 && !are_copies;
    let moved = is_away.then(|| home.move_to(comm.local.members[0], comm.number.get(), writes));
    agree(mpi, comm, moved.transpose().map(|_| 0))?;
    Ok(Box::new(home))
}

pub fn open(
    mpi: Mpi,
    parent: &Shared<Communicator>,
    name: &[u8],
    mode: Option<Mode>,
    hints: Info,
) -> Result<Shared<File>> {
    parent.check_intra()?;
    let comm = founding::private_copy(mpi, parent)?;
    let checked = Mode::check(mode).and_then(|mode| Ok((mode, storage::path_of(name)?)));
    let bits = checked.as_ref().map(|(mode, _)| mode.bits()).map_err(Error::clone);
    agree_on_same(mpi, &comm, bits, "modes")?;
    let (mode, path) = checked?;
    let disk = storage_of(mpi, &comm, &path, !mode.has(Flag::ReadOnly))?;
    if mode.has(Flag::Create) {
        by_first(mpi, &comm, || disk.create(mode.has(Flag::Exclusive)).map(|()| 0))?;
    }
    let size = disk.begin(!mode.has(Flag::WriteOnly), !mode.has(Flag::ReadOnly));
    let size = agree(mpi, &comm, size.map(|size| size as i64))?[0];
    let (start, shared) =
        (if mode.has(Flag::Append) { size } else { 0 }, Rc::new(Exposure::default()));
    shared.counter.set(start);
    shared.file.get_or_init(|| path);
    if comm.rank == 0 && comm.size() > 1 {
        target::expose(mpi, comm.number.get(), Some(shared.clone()));
    }
    agree(mpi, &comm, Ok(0))?;
    let file = Entry::new(File {
        comm,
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

pub fn close(mpi: Mpi, id: Id<File>) -> Result<Id<File>> {
    let file = mpi.get(id)?;
    agree(mpi, &file.comm, Ok(0))?;
    target::expose(mpi, file.comm.number.get(), None);
    if file.mode.has(Flag::DeleteOnClose) {
        by_first(mpi, &file.comm, || file.disk.delete().map(|()| 0))?;
    }
    mpi.files.free(id)
}

pub fn delete(mpi: Mpi, name: &[u8]) -> Result {
    let path = storage::path_of(name)?;
    if storage::is_private(&path) {
        Home::new(mpi, path).delete()
    } else {
        Disk::new(mpi, path, true).delete()
    }
}

impl File {
    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    /// Fails if the file was opened with `flag`, whose constant ends in `name`.
    fn refuse(&self, flag: Flag, class: Class, name: &str) -> Result {
        let error = || Error::new(class, format!("the file was opened with MPI_MODE_{name}"));
        if self.mode.has(flag) { Err(error()) } else { Ok(()) }
    }

    fn check_writable(&self) -> Result {
        self.refuse(Flag::ReadOnly, Class::ReadOnly, "RDONLY")
    }

    fn check_seekable(&self) -> Result {
        self.refuse(Flag::Sequential, Class::Unsupported, "SEQUENTIAL")
    }

    pub fn size(&self, mpi: Mpi) -> Result<i64> {
        progress::serve(mpi, None);
        Ok(self.disk.size()? as i64)
    }

    pub fn resize(&self, mpi: Mpi, size: i64, may_shrink: bool) -> Result {
        self.check_writable()?;
        agree_on_same(mpi, &self.comm, Ok(size), "sizes")?;
        ensure!(size >= 0, Argument, "the size is {size}, and must not be negative");
        by_first(mpi, &self.comm, || self.disk.resize(size as u64, may_shrink).map(|()| 0))
            .map(drop)
    }

    pub fn sync(&self) -> Result {
        if !self.mode.has(Flag::ReadOnly) { self.disk.sync() } else { Ok(()) }
    }

    pub fn set_atomicity(&self, mpi: Mpi, is_atomic: bool) -> Result {
        agree_on_same(mpi, &self.comm, Ok(is_atomic.into()), "flags")?;
        self.is_atomic.set(is_atomic);
        Ok(())
    }

    /// With `is_at_current`, the view of a sequential file begins at the shared pointer.
    pub fn set_view(
        &self,
        mpi: Mpi,
        (displacement, is_at_current): (i64, bool),
        types: [Shared<Datatype>; 2],
        representation: Vec<u8>,
    ) -> Result {
        // A call that is refused has not begun, and leaves the view and the pointers alone.
        let mut view = View::new(
            mpi,
            if is_at_current && self.mode.has(Flag::Sequential) { 0 } else { displacement },
            types,
            representation,
        )?;
        view.check_order(!self.mode.has(Flag::ReadOnly))?;
        let mut current = 0;
        self.move_shared(mpi, Ok(0), |position| {
            current = position;
            Ok(0)
        })?;
        if self.mode.has(Flag::Sequential) {
            let current = by_first(mpi, &self.comm, || self.view().byte_offset(current))?;
            view.displacement = if is_at_current { current } else { displacement };
        }
        self.view.replace(view.into());
        self.position.set(0);
        Ok(())
    }

    /// Moves the shared pointer, collectively. `own` must be the same at every rank.
    fn move_shared(
        &self,
        mpi: Mpi,
        own: Result<i64>,
        to: impl FnOnce(i64) -> Result<i64>,
    ) -> Result {
        agree_on_same(mpi, &self.comm, own, "offsets")?;
        let counter = &self.shared.counter;
        let advance = || to(counter.get()).inspect(|&position| counter.set(position));
        by_first(mpi, &self.comm, advance).map(drop)
    }

    fn sought(&self, current: i64, offset: i64, whence: Option<Whence>) -> Result<i64> {
        let origin = match whence {
            Some(Whence::Start) => 0,
            Some(Whence::Current) => current,
            Some(Whence::End) => self.view().end(self.disk.size()?),
            None => fail!(Argument, "a seek is from MPI_SEEK_SET, MPI_SEEK_CUR or MPI_SEEK_END"),
        };
        let position = origin.saturating_add(offset);
        self.view().stretch(position, 0).map(|_| position)
    }

    pub fn seek(&self, offset: i64, whence: Option<Whence>) -> Result {
        self.position.set(self.sought(self.position()?, offset, whence)?);
        Ok(())
    }

    pub fn seek_shared(&self, mpi: Mpi, offset: i64, whence: Option<Whence>) -> Result {
        self.check_seekable()?;
        self.move_shared(mpi, Ok(offset), |current| self.sought(current, offset, whence))
    }

    pub fn position(&self) -> Result<i64> {
        self.check_seekable().map(|()| self.position.get())
    }
}
