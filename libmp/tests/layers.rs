//! The layers that `lib.rs` describes, checked against the sources.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 4] = ["engine", "sys", "mpi", "abi"];

/// Each file under `src/DIRECTORY`, with its code: its text without the comments.
fn sources(directory: &str) -> Vec<(PathBuf, String)> {
    let mut unread = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(directory)];
    let mut found = Vec::new();
    while let Some(path) = unread.pop() {
        if path.is_dir() {
            unread.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            // A library's module has the name of one of ours.
            found.push((path, code.collect::<Vec<_>>().join("\n").replace("elf::abi", "elf")));
        }
    }
    assert!(!found.is_empty(), "{directory} has no sources");
    found
}

/// Any path to a module, and any import of it, has its name as a word.
fn names(code: &str, module: &str) -> bool {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').any(|word| word == module)
}

#[test]
fn no_layer_names_a_later_one() {
    for (index, layer) in LAYERS.iter().enumerate() {
        for (path, code) in sources(layer) {
            for later in &LAYERS[index + 1..] {
                assert!(!names(&code, later), "{} names {later}", path.display());
            }
        }
    }
}

#[test]
fn what_the_faces_share_reaches_each_only_as_the_face() {
    for (path, code) in sources("abi/shared") {
        for face in ["mpich", "open_mpi", "fortran"] {
            assert!(!names(&code, face), "{} names {face}", path.display());
        }
    }
}
