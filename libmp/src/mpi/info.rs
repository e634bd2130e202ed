//! Info objects: keys with values, in the order that they were first set.

use std::cell::RefCell;

use crate::mpi::{Id, Mpi, Result};

#[derive(Clone, Default)]
pub struct Info(RefCell<Vec<(Vec<u8>, Vec<u8>)>>);

kind!(Info = "MPI_Info", Info, infos);

/// What a call that takes hints makes of its argument, which may be null.
pub fn hints(mpi: Mpi, id: Id<Info>) -> Result<Info> {
    if id.is_null() { Ok(Info::default()) } else { Ok((**mpi.get(id)?).clone()) }
}

impl Id<Info> {
    pub const ENVIRONMENT: Self = Self::predefined(0);
}

impl Info {
    pub fn of(pairs: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let pairs = pairs.into_iter().map(|(key, value)| (key.into(), value.into()));
        Self(RefCell::new(pairs.collect()))
    }

    pub fn keys(&self) -> usize {
        self.0.borrow().len()
    }

    fn place(&self, key: &[u8]) -> Option<usize> {
        self.0.borrow().iter().position(|(known, _)| known == key)
    }

    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.place(key).map(|place| self.0.borrow()[place].1.clone())
    }

    pub fn set(&self, key: Vec<u8>, value: Vec<u8>) {
        match self.place(&key) {
            Some(place) => self.0.borrow_mut()[place].1 = value,
            None => self.0.borrow_mut().push((key, value)),
        }
    }

    pub fn add_all(&self, other: Self) {
        other.0.into_inner().into_iter().for_each(|(key, value)| self.set(key, value));
    }

    pub fn delete(&self, key: &[u8]) -> Result {
        let Some(place) = self.place(key) else {
            fail!(InfoNoKey, "{} is not set", key.escape_ascii())
        };
        self.0.borrow_mut().remove(place);
        Ok(())
    }

    pub fn nth_key(&self, index: i32) -> Result<Vec<u8>> {
        let key = self.0.borrow().get(index as usize).map(|(key, _)| key.clone());
        key.ok_or_else(|| error!(Argument, "there is no key {index} among {}", self.keys()))
    }
}
