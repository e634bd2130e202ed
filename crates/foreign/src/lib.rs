//! Detects a program with another MPI linked in statically. Each of its ranks would be a job by itself.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;

/// Names that those libraries keep for their error messages, and so outlast `strip`. The end of each
/// is backwards, so that a program which links this code does not contain them.
const MARKS: [(&str, [&str; 2]); 3] = [
    ("MPICH", ["daerht_tinI", "MPII_"]),
    ("MPICH", ["daerht_tinI", "MPIR_"]),
    ("Open MPI", ["tini_ipm", "ompi_"]),
];
const READ_BYTES: u64 = 1 << 20;

/// Why cmde cannot run the program, with the remedy. `None` too for a file that cannot be read, since it may
/// still be run.
pub fn objection(program: &Path, name: impl Display) -> Option<String> {
    let library = search(program, &MARKS).ok()??;
    Some(format!(
        "{name} has {library} linked into it statically, so cmde cannot stand in for it: link it again with `cmde cc`, or dynamically against {library}"
    ))
}

/// As [`objection`], for any MPI at all. A static program that has been stripped is known by its error messages.
pub fn objection_to_several(program: &Path, name: impl Display) -> Option<String> {
    let has_its_own = defines_mpi(program)
        || (is_wholly_static(program)
            && search(program, &[("", ["tinI", "MPI_"])]).ok()?.is_some());
    let remedy = "link it again with `cmde cc`, or dynamically against MPICH or Open MPI";
    has_its_own.then(|| {
        format!(
            "{name} has an MPI of its own linked into it, so each rank would run alone: {remedy}"
        )
    })
}

/// Every MPI has this name for profilers. They only use it, and the stubs of a serial build lack it.
fn defines_mpi(program: &Path) -> bool {
    let look =
        || {
            let file = program.is_file().then(|| File::open(program).ok())??;
            let mut parsed = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
            let (symbols, names) = match parsed.symbol_table().ok()? {
                Some(table) => table,
                None => parsed.dynamic_symbol_table().ok()??,
            };
            let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
            Some(defined.any(|symbol| {
                names.get(symbol.st_name as usize).is_ok_and(|name| name == "PMPI_Init")
            }))
        };
    look().unwrap_or(false)
}

/// The shared libraries that a program or a library names itself. None for any other file.
pub fn needed_libraries(path: &Path) -> Vec<String> {
    let read = || {
        let mut parsed = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
        let needed =
            parsed.dynamic().ok()??.iter().filter(|entry| entry.d_tag == elf::abi::DT_NEEDED);
        let places = Vec::from_iter(needed.map(|entry| entry.d_val() as usize));
        let (_, names) = parsed.dynamic_symbol_table().ok()??;
        places
            .into_iter()
            .map(|place| names.get(place).ok().map(String::from))
            .collect::<Option<Vec<_>>>()
    };
    read().unwrap_or_default()
}

/// Whether this is a program that starts with no loader, and so with no preloaded library.
pub fn is_wholly_static(program: &Path) -> bool {
    let file = program.is_file().then(|| File::open(program).ok()).flatten();
    let parsed = file.and_then(|file| ElfStream::<AnyEndian, _>::open_stream(file).ok());
    parsed
        .is_some_and(|parsed| parsed.segments().iter().all(|one| one.p_type != elf::abi::PT_INTERP))
}

fn search(program: &Path, marks: &[(&'static str, [&str; 2])]) -> io::Result<Option<&'static str>> {
    let marks = Vec::from_iter(marks.iter().map(|&(library, [end, start])| {
        (library, start.bytes().chain(std::hint::black_box(end).bytes().rev()).collect::<Vec<_>>())
    }));
    let (mut file, mut window) = (File::open(program)?, vec![0; 4]);
    file.read_exact(&mut window)?;
    if window != b"\x7fELF" {
        return Ok(None);
    }
    while file.by_ref().take(READ_BYTES).read_to_end(&mut window)? > 0 {
        if let Some((library, _)) =
            marks.iter().find(|(_, mark)| memchr::memmem::find(&window, mark).is_some())
        {
            return Ok(Some(library));
        }
        // A mark may lie across two reads.
        window.drain(..window.len().saturating_sub(32));
    }
    Ok(None)
}
