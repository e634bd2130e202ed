//! Error codes and classes. Each of the library's codes is its own class.

use std::collections::BTreeMap;

use crate::abi::mpich::*;
use crate::mpi::attribute;
use crate::mpi::error::{Error, Result};
use crate::mpi::handle::Handle;
use crate::mpi::state::Mpi;

/// Classes that only the header of MPICH 5 has, or that are MPICH's own. None is ever raised here.
const UNUSED_CLASSES: [std::ops::RangeInclusive<i32>; 3] = [54..=54, 59..=81, 101..=107];

struct Added {
    class: i32,
    meaning: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Codes {
    added: BTreeMap<i32, Added>,
    /// The code and words of the last error, for `MPI_Error_string`.
    last: Option<(i32, String)>,
}

impl Codes {
    pub fn remember(&mut self, function: &str, error: &Error) {
        self.last = Some((error.code, format!("{function}: {error}")));
    }

    pub fn last_class(&self) -> i32 {
        let mut classes = self.added.iter().filter(|(code, added)| **code == added.class);
        classes.next_back().map_or(MPI_ERR_LASTCODE, |(class, _)| *class)
    }

    pub fn class(&self, code: i32) -> Result<i32> {
        self.meaning(code).map(|_| self.added.get(&code).map_or(code, |added| added.class))
    }

    pub fn meaning(&self, code: i32) -> Result<Vec<u8>> {
        match (self.added.get(&code), ERROR_CLASSES.iter().find(|class| class.1 == code)) {
            (Some(added), _) => Ok(added.meaning.clone().unwrap_or_default()),
            (_, Some(class)) => Ok(class.2.into()),
            _ if code == MPI_ERR_LASTCODE
                || UNUSED_CLASSES.iter().any(|classes| classes.contains(&code)) =>
            {
                Ok(format!("error of class {code}").into())
            }
            _ => fail!(MPI_ERR_ARG, "{code} is not an error code"),
        }
    }

    pub fn string(&self, code: i32) -> Result<Vec<u8>> {
        let meaning = self.meaning(code)?;
        Ok(match &self.last {
            Some((last, words)) if *last == code && (1..MPI_ERR_LASTCODE).contains(&code) => {
                [&meaning[..], b": ", words.as_bytes()].concat()
            }
            _ => meaning,
        })
    }

    fn added(&mut self, code: i32) -> Result<&mut Added> {
        let Some(added) = self.added.get_mut(&code) else {
            fail!(MPI_ERR_ARG, "the program has not added the code {code}")
        };
        Ok(added)
    }

    pub fn set_meaning(&mut self, code: i32, meaning: Option<Vec<u8>>) -> Result {
        let added = self.added(code)?;
        ensure!(
            meaning.is_some() || added.meaning.is_some(),
            MPI_ERR_ARG,
            "the code {code} has no string"
        );
        added.meaning = meaning;
        Ok(())
    }
}

fn tell_last_class(mpi: Mpi) {
    if let Ok(world) = mpi.communicators.get(Handle::new(MPI_COMM_WORLD)) {
        attribute::fix(
            mpi,
            &world,
            MPI_LASTUSEDCODE,
            mpi.codes.borrow().last_class().into(),
            attribute::INTEGER,
        );
    }
}

/// Adds a code of this class, or with none, a class.
pub fn add(mpi: Mpi, class: Option<i32>) -> Result<i32> {
    let mut codes = mpi.codes.borrow_mut();
    if let Some(class) = class {
        ensure!(codes.class(class)? == class, MPI_ERR_ARG, "{class} is a code, and not a class");
    }
    let code = codes.added.last_key_value().map_or(MPI_ERR_LASTCODE, |(code, _)| *code) + 1;
    codes.added.insert(code, Added { class: class.unwrap_or(code), meaning: None });
    drop(codes);
    tell_last_class(mpi);
    Ok(code)
}

pub fn remove(mpi: Mpi, code: i32, is_class: bool) -> Result {
    let mut codes = mpi.codes.borrow_mut();
    let members = codes.added.values().filter(|added| added.class == code).count();
    ensure!(
        codes.added(code)?.meaning.is_none() && members == usize::from(is_class),
        MPI_ERR_ARG,
        "{code} is of the other sort, or still has a string or codes: remove those first"
    );
    codes.added.remove(&code);
    drop(codes);
    tell_last_class(mpi);
    Ok(())
}
