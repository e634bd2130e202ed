//! Whose function a Fortran name means. Ours are preloaded, and so hide those of MPICH's Fortran library and
//! of any other, such as the stubs of a serial solver. A caller gets what the loader would have given it.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::abi::choice;
use crate::sys::loaded::{self, Described};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Provider {
    OpenMpi,
    Other(usize),
}

/// Returns the function, and whether every caller gets it, whatever is loaded later. `caller` is a return address.
pub fn find(
    name: &'static str,
    caller: usize,
    ours: impl FnOnce() -> Option<usize>,
) -> (Option<usize>, bool) {
    static BY_CALLER: Mutex<BTreeMap<(usize, &str), usize>> = Mutex::new(BTreeMap::new());
    let known = || BY_CALLER.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&address) = known().get(&(caller, name)) {
        return (Some(address), false);
    }
    let (provider, is_for_all) = choose(&loaded::describe_all(name, caller));
    let address = if let Provider::Other(address) = provider { Some(address) } else { ours() };
    known().extend(address.map(|address| ((caller, name), address)));
    (address, is_for_all)
}

/// The program's own libraries come first for everyone. One that was opened later has its own after those.
fn choose(all: &[Described]) -> (Provider, bool) {
    if let Some(provider) = first_among_needs(all, 0) {
        return (provider, true);
    }
    let callers = all.iter().position(|object| object.has_caller);
    // A library may leave its MPI to whoever has loaded it.
    let is_open_mpis = || all.iter().any(|object| object.needed.iter().any(|name| is_ours(name)));
    let an_mpis =
        all.iter().filter(|object| object.names.iter().any(|name| choice::is_an_mpis(name)));
    let provider = callers
        .and_then(|root| first_among_needs(all, root))
        .or_else(|| is_open_mpis().then_some(Provider::OpenMpi))
        .or_else(|| an_mpis.chain(all).find_map(|object| object.hidden).map(Provider::Other));
    (provider.unwrap_or(Provider::OpenMpi), false)
}

fn is_ours(library: &str) -> bool {
    library.contains("libmpi_mpifh") && choice::is_an_mpis(library)
}

/// Goes through an object and all that it needs in the loader's order, which is breadth first.
fn first_among_needs(all: &[Described], root: usize) -> Option<Provider> {
    let (mut queue, mut next) = (vec![root], 0);
    while let Some(object) = queue.get(next).map(|&index| &all[index]) {
        if object.names.iter().any(|name| is_ours(name)) {
            return Some(Provider::OpenMpi);
        } else if let Some(address) = object.hidden {
            return Some(Provider::Other(address));
        }
        for name in &object.needed {
            let found = all.iter().position(|other| other.names.contains(name));
            queue.extend(found.filter(|index| !queue.contains(index)));
        }
        next += 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first is the program. Each has its name, its needs, and where it defines the function.
    fn chosen(objects: &[(&str, &[&str], usize)], caller: &str) -> (Provider, bool) {
        let describe = |&(name, needed, address): &(&str, &[&str], usize)| Described {
            names: vec![name.into()],
            needed: needed.iter().map(|&name| name.into()).collect(),
            hidden: Some(address).filter(|&address| address != 0),
            has_caller: name == caller,
        };
        choose(&Vec::from_iter(objects.iter().map(describe)))
    }

    #[test]
    fn each_caller_gets_what_the_loader_would_give_it() {
        const OURS: &str = "libmpi_mpifh.so.40";
        let mut all: Vec<(&str, &[&str], usize)> = vec![
            ("program", &[], 0),
            (OURS, &[], 0),
            ("serial", &["stubs", "serial"], 0),
            ("stubs", &[], 1),
            ("libmpifort.so.12", &[], 2),
            ("for mpich", &["libmpifort.so.12"], 0),
            ("underlinked", &[], 0),
        ];
        assert_eq!(chosen(&all, "serial"), (Provider::Other(1), false));
        assert_eq!(chosen(&all, "for mpich"), (Provider::Other(2), false));
        assert_eq!(chosen(&all, "underlinked"), (Provider::Other(2), false));
        all.push(("for open mpi", &[OURS, "stubs"], 0));
        assert_eq!(chosen(&all, "for open mpi"), (Provider::OpenMpi, false));
        all[0].1 = &["serial", OURS];
        assert_eq!(chosen(&all, "serial"), (Provider::OpenMpi, true));
        all[0].1 = &["stubs", OURS];
        assert_eq!(chosen(&all, "for open mpi"), (Provider::Other(1), true));
    }
}
