//! Info objects: keys with values, in the order that they were first set.

use std::cell::RefCell;

use crate::abi::arguments::{InOut, Text};
use crate::abi::mpich::*;
use crate::mpi::error::Result;
use crate::mpi::handle::{Handle, kind};
use crate::mpi::state::Mpi;

#[derive(Clone, Default)]
pub struct Info(RefCell<Vec<(Vec<u8>, Vec<u8>)>>);

kind!(Info: i32 = "MPI_Info", MPI_INFO_NULL, 0x9c00_0000, MPI_ERR_INFO, infos);

/// What a call that takes hints makes of its argument, which may be null.
pub fn hints(mpi: Mpi, handle: Handle<Info>) -> Result<Info> {
    if handle.is_null() { Ok(Info::default()) } else { Ok((**mpi.get(handle)?).clone()) }
}

fn check_key(key: &[u8]) -> Result {
    ensure!(
        (1..=MPI_MAX_INFO_KEY as usize).contains(&key.len()),
        MPI_ERR_INFO_KEY,
        "a key must have 1 to {MPI_MAX_INFO_KEY} characters"
    );
    Ok(())
}

impl Info {
    pub fn of(pairs: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        Self(RefCell::new(
            pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        ))
    }

    pub fn keys(&self) -> usize {
        self.0.borrow().len()
    }

    fn place(&self, key: &[u8]) -> Result<Option<usize>> {
        check_key(key)?;
        Ok(self.0.borrow().iter().position(|(known, _)| known == key))
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.place(key)?.map(|place| self.0.borrow()[place].1.clone()))
    }

    pub fn set(&self, key: Vec<u8>, value: Vec<u8>) -> Result {
        ensure!(
            value.len() <= MPI_MAX_INFO_VAL as usize,
            MPI_ERR_INFO_VALUE,
            "a value may have {MPI_MAX_INFO_VAL} characters"
        );
        match self.place(&key)? {
            Some(place) => self.0.borrow_mut()[place].1 = value,
            None => self.0.borrow_mut().push((key, value)),
        }
        Ok(())
    }

    pub fn add_all(&self, other: Self) -> Result {
        other.0.into_inner().into_iter().try_for_each(|(key, value)| self.set(key, value))
    }

    pub fn delete(&self, key: &[u8]) -> Result {
        let Some(place) = self.place(key)? else {
            fail!(MPI_ERR_INFO_NOKEY, "{} is not set", key.escape_ascii())
        };
        self.0.borrow_mut().remove(place);
        Ok(())
    }

    pub fn nth_key(&self, index: i32) -> Result<Vec<u8>> {
        let pairs = self.0.borrow();
        let Some((key, _)) = pairs.get(index as usize) else {
            fail!(MPI_ERR_ARG, "there is no key {index} among {}", pairs.len())
        };
        Ok(key.clone())
    }

    /// `most` does not count the final zero. Returns whether the key is set.
    pub fn copy_out(&self, key: &[u8], most: i32, text: Text) -> Result<bool> {
        ensure!(most >= 0, MPI_ERR_ARG, "the length is {most}, and must not be negative");
        Ok(self.get(key)?.map(|value| text.set(&value, most as usize + 1)).transpose()?.is_some())
    }

    /// MPI 4's way, which tells the length that is needed.
    pub fn copy_out_with_length(&self, key: &[u8], length: InOut<i32>, text: Text) -> Result<bool> {
        Ok(self.get(key)?.map(|value| text.set_with_length(&value, length)).transpose()?.is_some())
    }
}
