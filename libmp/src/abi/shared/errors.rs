//! How every call ends: an error becomes its code, and goes to a handler. Each of the library's codes
//! is its own class, and those that the program adds follow `MPI_ERR_LASTCODE`.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::face::{self, *};
use crate::abi::choice;
use crate::mpi::attribute::{self, Form};
use crate::mpi::environment::errhandler;
use crate::mpi::error::Code;
use crate::mpi::{Blame, Class, Error, Id, Mpi, Result, runtime};

/// When a function may be called.
#[derive(Clone, Copy)]
pub enum When {
    Initialized,
    Always,
}

/// Runs an MPI call, and returns its code. Not generic, since there are a thousand callers.
#[inline(never)]
pub fn call(
    function: &str,
    when: When,
    body: &dyn Fn(Mpi) -> Result,
    at_failure: &dyn Fn(Mpi) -> Option<Blame>,
) -> i32 {
    let Some(mpi) = runtime::lock() else {
        let cause = "it was called from a signal handler during another call";
        die(function, &Error::new(Class::Other, cause))
    };
    let result = match when {
        When::Always => body(mpi),
        When::Initialized => runtime::admit(mpi).and_then(|()| body(mpi)),
    };
    let code =
        result.map_or_else(|error| raise(mpi, function, at_failure(mpi), error), |()| MPI_SUCCESS);
    runtime::unlock(mpi);
    code
}

/// Returns the code for the caller, unless the job ends.
#[cold]
fn raise(mpi: Mpi, function: &str, blame: Option<Blame>, error: Error) -> i32 {
    // A library for the other MPI that was loaded late gives handles that name nothing, and may ignore the code.
    choice::refuse_mixtures();
    codes().remember(function, &error);
    number(errhandler::handle(mpi, blame, &error).unwrap_or_else(|| die(function, &error)))
}

/// Raises an error that the program has asked for.
pub fn raise_code(mpi: Mpi, function: &str, blame: Option<Blame>, code: i32) {
    let meaning = codes().meaning(code).unwrap_or_default();
    let cause = format!("the program raised code {code}: {}", meaning.escape_ascii());
    raise(mpi, function, blame, Error::new(Code::Program(code), cause));
}

/// What `MPI_ERRORS_ARE_FATAL` does.
#[cold]
pub fn die(function: &str, error: &Error) -> ! {
    let class = ERROR_CLASSES.iter().find(|class| class.1 == number(error.code));
    let (name, status) =
        class.map_or(("a code of the program's", MPI_ERR_OTHER), |class| (class.0, class.1));
    runtime::abort_saying(format_args!("{function}: {error} ({name})"), status)
}

pub fn number(code: Code) -> i32 {
    match code {
        Code::Class(class) => {
            let known = ERROR_CLASSES.iter().find(|known| known.2 == class);
            known.map_or(MPI_ERR_UNKNOWN, |known| known.1)
        }
        Code::Program(number) => number,
    }
}

/// Checks the code that a callback of the program's has returned.
pub fn check_callback(code: i32, which: &str) -> Result {
    match code {
        MPI_SUCCESS => Ok(()),
        _ => Err(Error::new(Code::Program(code), format!("the program's {which} function failed"))),
    }
}

struct Added {
    class: i32,
    meaning: Option<Vec<u8>>,
}

pub struct Codes {
    added: BTreeMap<i32, Added>,
    /// The code and words of the last error, for `MPI_Error_string`.
    last: Option<(i32, String)>,
}

/// Only a thread that is inside a call takes this, so it never waits.
pub fn codes() -> MutexGuard<'static, Codes> {
    static CODES: Mutex<Codes> = Mutex::new(Codes { added: BTreeMap::new(), last: None });
    CODES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Codes {
    pub fn remember(&mut self, function: &str, error: &Error) {
        self.last = Some((number(error.code), format!("{function}: {error}")));
    }

    pub fn last_class(&self) -> i32 {
        let mut classes = self.added.iter().filter(|(code, added)| **code == added.class);
        classes.next_back().map_or(MPI_ERR_LASTCODE, |(class, _)| *class)
    }

    pub fn class(&self, code: i32) -> Result<i32> {
        self.meaning(code).map(|_| self.added.get(&code).map_or(code, |added| added.class))
    }

    fn meaning(&self, code: i32) -> Result<Vec<u8>> {
        match (self.added.get(&code), ERROR_CLASSES.iter().find(|class| class.1 == code)) {
            (Some(added), _) => Ok(added.meaning.clone().unwrap_or_default()),
            (_, Some(class)) => Ok(class.2.meaning().into()),
            _ if code == MPI_SUCCESS => Ok("no error".into()),
            _ if code == MPI_ERR_LASTCODE
                || UNUSED_CLASSES.iter().any(|classes| classes.contains(&code)) =>
            {
                Ok(format!("error of class {code}").into())
            }
            _ => fail!(Argument, "{code} is not an error code"),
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
        let missing = || error!(Argument, "the program has not added the code {code}");
        self.added.get_mut(&code).ok_or_else(missing)
    }

    pub fn set_meaning(&mut self, code: i32, meaning: Option<Vec<u8>>) -> Result {
        let added = self.added(code)?;
        ensure!(
            meaning.is_some() || added.meaning.is_some(),
            Argument,
            "the code {code} has no string"
        );
        added.meaning = meaning;
        Ok(())
    }
}

fn tell_last_class(mpi: Mpi) {
    if let Ok(world) = mpi.get(Id::WORLD) {
        let last = codes().last_class().into();
        attribute::fix(mpi, &world, face::key(MPI_LASTUSEDCODE), last, Form::Integer);
    }
}

/// Adds a code of this class, or with none, a class.
pub fn add(mpi: Mpi, class: Option<i32>) -> Result<i32> {
    let mut codes = codes();
    if let Some(class) = class {
        ensure!(codes.class(class)? == class, Argument, "{class} is a code, and not a class");
    }
    let code = codes.added.last_key_value().map_or(MPI_ERR_LASTCODE, |(code, _)| *code) + 1;
    codes.added.insert(code, Added { class: class.unwrap_or(code), meaning: None });
    drop(codes);
    tell_last_class(mpi);
    Ok(code)
}

pub fn remove(mpi: Mpi, code: i32, is_class: bool) -> Result {
    let mut codes = codes();
    let members = codes.added.values().filter(|added| added.class == code).count();
    ensure!(
        codes.added(code)?.meaning.is_none() && members == usize::from(is_class),
        Argument,
        "{code} is of the other sort, or still has a string or codes: remove those first"
    );
    codes.added.remove(&code);
    drop(codes);
    tell_last_class(mpi);
    Ok(())
}
