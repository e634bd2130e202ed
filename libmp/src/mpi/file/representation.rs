//! How data are written in a file: as they are, in external32, or as the program's functions say.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::mpi::datatype::element::Element;
use crate::mpi::datatype::layout::{Layout, within_reach};
use crate::mpi::datatype::{external32, recipe};
use crate::mpi::error::zeroed;
use crate::mpi::{Buffer, Datatype, Id, Mpi, Result, Shared};
use crate::sys::memory::Address;

/// The program's functions for one representation.
pub trait Conversions {
    /// Whether there is a function for this direction.
    fn converts(&self, writes: bool) -> bool;
    /// Converts `items` between the program's `buffer` and the file's bytes in `stored`.
    fn convert(
        &self,
        mpi: Mpi,
        writes: bool,
        buffer: (Address, Id<Datatype>),
        items: usize,
        stored: &mut [u8],
    ) -> Result;
    fn extent(&self, mpi: Mpi, datatype: Id<Datatype>) -> Result<i64>;
}

#[derive(Clone)]
pub enum Representation {
    Native,
    External32,
    Registered(Mpi, Rc<dyn Conversions>),
}

#[derive(Default)]
pub struct Registry(RefCell<BTreeMap<Vec<u8>, Rc<dyn Conversions>>>);

pub fn named(mpi: Mpi, name: &[u8]) -> Result<Representation> {
    let registered = mpi.representations.0.borrow();
    Ok(match (name, registered.get(name)) {
        (b"native" | b"internal" | b"NATIVE" | b"INTERNAL", _) => Representation::Native,
        (external32::NAME, _) => Representation::External32,
        (_, Some(conversions)) => Representation::Registered(mpi, conversions.clone()),
        _ => fail!(
            UnsupportedRepresentation,
            "use native, internal, external32, or a name from MPI_Register_datarep"
        ),
    })
}

pub fn register(mpi: Mpi, name: Vec<u8>, conversions: Rc<dyn Conversions>) -> Result {
    if named(mpi, &name).is_ok() {
        fail!(DuplicateRepresentation, "{} is registered already", name.escape_ascii());
    }
    mpi.representations.0.borrow_mut().insert(name, conversions);
    Ok(())
}

impl Representation {
    /// How `datatype` lies in the file.
    pub fn layout(&self, datatype: &Shared<Datatype>) -> Result<Rc<Layout>> {
        match self {
            Self::Native => Ok(datatype.layout.clone()),
            Self::External32 => recipe::rebuilt(datatype, &|_, element| {
                Ok(Layout::of(element, external32::size_of))
            }),
            Self::Registered(mpi, conversions) => recipe::rebuilt(datatype, &|named, _| {
                let size = mpi.datatypes.lend(named, |id| conversions.extent(mpi, id))??;
                ensure!(
                    within_reach(size.into())? > 0,
                    Conversion,
                    "the data representation gives an extent of {size}"
                );
                Ok(Layout::of(Element::Signed(size as usize), Element::size))
            }),
        }
    }

    /// `stored` is the layout of the buffer's datatype in the file.
    pub fn encode(&self, buffer: &Buffer, stored: &Layout) -> Result<Vec<u8>> {
        match self {
            Self::External32 => external32::encode(buffer.layout(), &buffer.packed()?),
            Self::Registered(mpi, conversions) if conversions.converts(true) => {
                let (mut bytes, items) =
                    (zeroed(buffer.count * stored.size)?, buffer.count * stored.elements);
                mpi.datatypes.lend(&buffer.datatype, |id| {
                    conversions.convert(mpi, true, (buffer.base, id), items, &mut bytes)
                })??;
                Ok(bytes)
            }
            _ => check_unconverted(buffer, stored).and_then(|()| buffer.packed()),
        }
    }

    /// Returns how many bytes of the buffer's message `bytes` have filled.
    pub fn decode(&self, mut bytes: Vec<u8>, buffer: &Buffer, stored: &Layout) -> Result<usize> {
        let native = match self {
            Self::External32 => external32::decode(buffer.layout(), &bytes, buffer.bytes())?,
            Self::Registered(mpi, conversions) if conversions.converts(false) => {
                let items = (0..=bytes.len()).rev().find_map(|whole| stored.elements_in(whole));
                let items = items.unwrap_or(0);
                mpi.datatypes.lend(&buffer.datatype, |id| {
                    conversions.convert(mpi, false, (buffer.base, id), items, &mut bytes)
                })??;
                return Ok(buffer.layout().bytes_of(items).unwrap_or(0));
            }
            _ => check_unconverted(buffer, stored).map(|()| bytes)?,
        };
        buffer.unpack(0, &native);
        Ok(native.len())
    }
}

fn check_unconverted(buffer: &Buffer, stored: &Layout) -> Result {
    ensure!(
        stored.size == buffer.layout().size,
        Conversion,
        "the data representation changes sizes, and has no function to do so"
    );
    Ok(())
}
