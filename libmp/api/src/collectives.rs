//! Calls that every rank of a communicator makes together.

use cmde_libmp::abi::mpich::{MPI_MAX, MPI_MIN, MPI_PROD, MPI_SUM};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::library::{self, int};
use crate::messages::{decode, encode};
use crate::{Communicator, Element, Error, Result};

/// How elements are combined. The order depends on the number of ranks alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Operation {
    Sum = MPI_SUM,
    Product = MPI_PROD,
    Minimum = MPI_MIN,
    Maximum = MPI_MAX,
}

impl Communicator {
    pub fn barrier(&self) -> Result {
        library::barrier(self.handle)
    }

    pub fn broadcast<T: Element>(&self, root: usize, data: &mut [T]) -> Result {
        library::broadcast(data, int(root)?, self.handle)
    }

    /// Replaces `value` with the root's.
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        value: &mut T,
    ) -> Result {
        let mut bytes = if self.rank() == root { encode(value)? } else { Vec::new() };
        let mut len = [bytes.len() as u64];
        self.broadcast(root, &mut len)?;
        bytes.resize(len[0] as usize, 0);
        self.broadcast(root, &mut bytes)?;
        *value = decode(&bytes)?;
        Ok(())
    }

    /// Returns the result at the root.
    pub fn reduce<T: Element>(
        &self,
        root: usize,
        data: &[T],
        operation: Operation,
    ) -> Result<Option<Vec<T>>> {
        let result = library::reduce(data, operation as i32, int(root)?, self.handle)?;
        Ok((self.rank() == root).then_some(result))
    }

    pub fn all_reduce<T: Element>(&self, data: &mut [T], operation: Operation) -> Result {
        library::all_reduce(data, operation as i32, self.handle)
    }

    /// Replaces `data` with the result over the ranks up to this one.
    pub fn scan<T: Element>(&self, data: &mut [T], operation: Operation) -> Result {
        library::scan(data, operation as i32, self.handle)
    }

    /// Returns every rank's slice at the root, end to end. Their lengths may differ.
    pub fn gather<T: Element>(&self, root: usize, data: &[T]) -> Result<Option<Vec<T>>> {
        let all = library::gather(data, int(root)?, self.handle)?;
        Ok((self.rank() == root).then_some(all))
    }

    /// Returns every rank's slice, end to end. They must have one length.
    pub fn all_gather<T: Element>(&self, data: &[T]) -> Result<Vec<T>> {
        library::all_gather(data, self.handle)
    }

    /// Fills `own` with this rank's block of the root's `all`.
    pub fn scatter<T: Element>(&self, root: usize, all: &[T], own: &mut [T]) -> Result {
        library::scatter(all, own, int(root)?, self.handle)
    }

    /// Sends each rank its block of `data`, and returns the blocks that they sent here.
    pub fn all_to_all<T: Element>(&self, data: &[T]) -> Result<Vec<T>> {
        if !data.len().is_multiple_of(self.size()) {
            return Err(Error::Argument("there must be one block for each rank"));
        }
        library::all_to_all(data, self.handle)
    }
}
