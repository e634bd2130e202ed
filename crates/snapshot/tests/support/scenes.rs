//! Running the programs that include `scene.h`.

use cmde_snapshot::{Error, Setting, Whole};
use tempfile::TempDir;

use crate::support::Subject;

/// Returns the scene at its first stop.
pub fn staged(program: &str, arguments: &[&str]) -> (Subject, TempDir) {
    let (mut subject, directory) = Subject::start(program, arguments);
    assert_eq!(subject.ask("begin"), "stopped");
    (subject, directory)
}

/// The scene's checks must hold in the original after two images, and in two restores of a restore.
pub fn survives(program: &str, scene: &str) {
    let (mut original, _directory) = staged(program, &[scene]);
    original.image().unwrap();
    let image = original.image().unwrap();
    assert_eq!(original.ask("go on"), "done", "the original goes on unharmed");
    drop(original);
    let image = Subject::restore(&image).image().unwrap();
    for _ in 0..2 {
        assert_eq!(Subject::restore(&image).ask("go on"), "done");
    }
}

/// Why a restore fails.
pub fn refusal(image: &Whole, setting: Setting) -> Error {
    Subject::with(|given| image.restore(given, setting)).err().expect("it was restored")
}
