//! Values cached on communicators. Callbacks run outside the lock, since they call MPI.

use super::arguments::{Comm, CopyCallback, DeleteCallback, Opaque, Out, PointerOut};
use super::runtime::{self, Objects, with};
use crate::abi::*;
use crate::error::{Error, Result};

const KEY_KIND: i32 = 0xa400_0000_u32.cast_signed();

/// Kept after it is freed, for the attributes that still use it.
#[derive(Clone, Copy)]
pub struct Key {
    copy: CopyCallback,
    delete: DeleteCallback,
    state: Opaque,
}

fn key(objects: &Objects, keyval: i32) -> Result<Key> {
    let key = runtime::place(KEY_KIND, keyval).and_then(|place| objects.keys.get(place));
    key.copied().ok_or_else(|| {
        Error::new(MPI_ERR_KEYVAL, format!("{keyval:#x} is not a key that the program made"))
    })
}

/// The key, and its value on `comm`.
fn look_up(comm: Comm, keyval: i32) -> Result<(Key, Option<Opaque>)> {
    with(|_, objects| {
        let value = objects
            .comm(comm)?
            .attributes
            .borrow()
            .iter()
            .find(|(key, _)| *key == keyval)
            .map(|(_, value)| *value);
        Ok((key(objects, keyval)?, value))
    })
}

fn keyvals(comm: Comm) -> Result<Vec<i32>> {
    with(|_, objects| {
        Ok(objects.comm(comm)?.attributes.borrow().iter().map(|(keyval, _)| *keyval).collect())
    })
}

fn check_callback(code: i32) -> Result {
    if code == MPI_SUCCESS {
        Ok(())
    } else {
        Err(Error::new(code, "an attribute's callback failed"))
    }
}

pub fn create_keyval(
    copy: CopyCallback,
    delete: DeleteCallback,
    keyval: Out<i32>,
    state: Opaque,
) -> Result {
    with(|_, objects| {
        keyval.set(runtime::handle(KEY_KIND, objects.keys.len()))?;
        objects.keys.push(Key { copy, delete, state });
        Ok(())
    })
}

pub fn free_keyval(keyval: Out<i32>) -> Result {
    with(|_, objects| key(objects, keyval.get()?))?;
    keyval.set(MPI_KEYVAL_INVALID)
}

pub fn set(comm: Comm, keyval: i32, value: Opaque) -> Result {
    delete(comm, keyval)?;
    with(|_, objects| {
        objects.comm(comm)?.attributes.borrow_mut().push((keyval, value));
        Ok(())
    })
}

pub fn get(comm: Comm, keyval: i32, value: PointerOut, flag: Out<i32>) -> Result {
    let predefined: Option<Option<&'static i32>> = match keyval {
        MPI_TAG_UB => Some(Some(&i32::MAX)),
        MPI_HOST => Some(Some(&MPI_PROC_NULL)),
        MPI_IO => Some(Some(&MPI_ANY_SOURCE)),
        MPI_WTIME_IS_GLOBAL | MPI_APPNUM => Some(Some(&0)),
        MPI_LASTUSEDCODE => Some(Some(&MPI_ERR_LASTCODE)),
        MPI_UNIVERSE_SIZE => Some(None),
        _ => None,
    };
    let found = match predefined {
        Some(number) => keyvals(comm)
            .map(|_| number.map(|number| Opaque(std::ptr::from_ref(number) as usize)))?,
        None => look_up(comm, keyval)?.1,
    };
    flag.set(found.is_some().into())?;
    found.map_or(Ok(()), |found| value.0.set(found))
}

pub fn delete(comm: Comm, keyval: i32) -> Result {
    let (key, Some(value)) = look_up(comm, keyval)? else { return Ok(()) };
    if let Some(delete) = key.delete {
        check_callback(delete(comm, keyval, value, key.state))?;
    }
    with(|_, objects| {
        objects.comm(comm)?.attributes.borrow_mut().retain(|(other, _)| *other != keyval);
        Ok(())
    })
}

/// The last that was set goes first.
pub fn delete_all(comm: Comm) -> Result {
    keyvals(comm)?.into_iter().rev().try_for_each(|keyval| delete(comm, keyval))
}

pub fn copy_all(from: Comm, to: Comm) -> Result {
    for keyval in keyvals(from)? {
        if let (Key { copy: Some(copy), state, .. }, Some(value)) = look_up(from, keyval)? {
            let (mut copied, mut flag) = (Opaque(0), 0);
            check_callback(copy(from, keyval, state, value, &mut copied, &mut flag))?;
            if flag != 0 {
                set(to, keyval, copied)?;
            }
        }
    }
    Ok(())
}

/// What `MPI_COMM_DUP_FN` names.
#[cfg_attr(cmde_exports, unsafe(export_name = "MPIR_Dup_fn"))]
extern "C" fn duplicate(
    _: Comm,
    _: i32,
    _: Opaque,
    value: Opaque,
    copied: &mut Opaque,
    flag: &mut i32,
) -> i32 {
    (*copied, *flag) = (value, 1);
    MPI_SUCCESS
}
