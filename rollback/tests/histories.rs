//! Any history of changes, images and restores gives back the files of the image.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cmde_rollback::{Custodian, Origin, Place, Recorder, Refusal};
use proptest::prelude::*;
use tempfile::TempDir;

const NAMES: [&str; 4] = ["a", "b", "d/a", "e/a"];
/// Some offsets fall in the second block of those that are kept.
const STRIDE: u64 = 100_000;
const FIRST_STAMP: u64 = 1 << 24 | 1;

#[derive(Clone, Debug)]
enum Step {
    Write(usize, u64, u8),
    Truncate(usize, u64),
    Remove(usize),
    Rename(usize, usize),
    RenameDirectory(bool),
    Image,
    /// To the newest image, the one before, or the start.
    Restore(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let name = || 0..NAMES.len();
    prop_oneof![
        4 => (name(), 0..4u64, 1..255u8).prop_map(|(name, place, byte)| Step::Write(name, place, byte)),
        1 => (name(), 0..4u64).prop_map(|(name, place)| Step::Truncate(name, place)),
        1 => name().prop_map(Step::Remove),
        1 => (name(), name()).prop_map(|(old, new)| Step::Rename(old, new)),
        1 => any::<bool>().prop_map(Step::RenameDirectory),
        5 => Just(Step::Image),
        1 => (0..3usize).prop_map(Step::Restore),
    ]
}

fn contents(work: &Path) -> BTreeMap<&'static str, (bool, Option<Vec<u8>>)> {
    NAMES
        .into_iter()
        .chain(["d", "e"])
        .map(|name| (name, (work.join(name).exists(), fs::read(work.join(name)).ok())))
        .collect()
}

fn change(step: &Step, work: &Path, recorder: &mut Recorder) {
    let path = |name: usize| work.join(NAMES[name]);
    let open = |name| File::options().write(true).create(true).truncate(false).open(path(name));
    let mut rename = |old: PathBuf, new: PathBuf| {
        recorder.before_rename(&old, &new).map(|()| fs::rename(old, new))
    };
    // Many of them fail, as a program's may.
    let _ = match *step {
        Step::Rename(old, new) => rename(path(old), path(new)),
        Step::RenameDirectory(true) => rename(work.join("d"), work.join("e")),
        Step::RenameDirectory(false) => rename(work.join("e"), work.join("d")),
        Step::Write(name, place, byte) => {
            let noted = recorder.before_write(&path(name), place * STRIDE..place * STRIDE + 10);
            noted.map(|()| open(name)?.write_all_at(&[byte; 10], place * STRIDE))
        }
        Step::Truncate(name, place) => recorder
            .before_destroy(&path(name), place * STRIDE)
            .map(|()| open(name)?.set_len(place * STRIDE)),
        Step::Remove(name) => {
            recorder.before_remove(&path(name)).map(|()| fs::remove_file(path(name)))
        }
        Step::Image | Step::Restore(_) => unreachable!(),
    }
    .unwrap();
}

fn prepared() -> (TempDir, PathBuf, Place) {
    let directory = TempDir::new().unwrap();
    let (work, place) =
        (directory.path().join("work"), Place::new(&directory.path().join("journal/7"), 0));
    fs::create_dir_all(work.join("d")).unwrap();
    fs::write(work.join("a"), vec![7; 3 * STRIDE as usize])
        .and(fs::write(work.join("d/a"), "input"))
        .unwrap();
    (directory, work, place)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(12), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_restore_gives_back_the_files_of_its_image(steps in prop::collection::vec(step(), 1..90)) {
        let (_directory, work, place) = prepared();
        let (mut stamp, mut images) = (FIRST_STAMP, vec![(Origin::Start, contents(&work))]);
        let (mut custodian, _) = Custodian::take_over(place.clone(), stamp, Origin::Start).unwrap();
        let mut recorder = custodian.recorder();
        for step in steps.iter().chain(&[Step::Restore(0), Step::Restore(2)]) {
            match *step {
                Step::Image => {
                    images.drain(1..images.len().saturating_sub(1).max(1));
                    images.push((Origin::Image(Some(custodian.cut(None).unwrap())), contents(&work)));
                    custodian.trim(Some(&[])).unwrap();
                    recorder = custodian.recorder();
                }
                Step::Restore(back) => {
                    images.truncate(images.len().saturating_sub(back).max(1));
                    let (origin, expected) = images.last().unwrap();
                    stamp += 1;
                    custodian = Custodian::take_over(place.clone(), stamp, *origin).unwrap().0;
                    prop_assert!(contents(&work) == *expected && custodian.warnings.is_empty());
                    prop_assert!(recorder.before_write(&work.join("late"), 0..0).is_err(), "the earlier life goes on");
                    recorder = custodian.recorder();
                }
                _ => change(step, &work, &mut recorder),
            }
        }
    }
}

#[test]
fn a_file_that_something_else_has_changed_is_not_cut() {
    let (_directory, work, place) = prepared();
    let (mut custodian, _) =
        Custodian::take_over(place.clone(), FIRST_STAMP, Origin::Start).unwrap();
    let image = Origin::Image(Some(custodian.cut(None).unwrap()));
    custodian.recorder().before_write(&work.join("d/a"), 0..0).unwrap();
    fs::write(work.join("d/a"), "the user's own").unwrap();
    let refusal = Custodian::take_over(place.clone(), FIRST_STAMP + 1, image).err();
    assert!(
        matches!(&refusal, Some(Refusal::Unusable(cause)) if cause.contains("d/a is no longer")),
        "{refusal:?}"
    );
    assert_eq!(
        Custodian::take_over(place, FIRST_STAMP + 1, Origin::Start).unwrap().0.warnings.len(),
        1
    );
    assert_eq!(fs::read(work.join("d/a")).unwrap(), b"the user's own");
}

#[test]
fn an_earlier_life_that_still_runs_writes_to_a_copy() {
    let (_directory, work, place) = prepared();
    let (custodian, _alive) =
        Custodian::take_over(place.clone(), FIRST_STAMP, Origin::Start).unwrap();
    custodian.recorder().before_write(&work.join("d/a"), 0..0).unwrap();
    let held = File::options().append(true).open(work.join("d/a")).unwrap();
    Custodian::take_over(place, FIRST_STAMP + 1, Origin::Start).unwrap();
    held.write_all_at(b" too late", 5).unwrap();
    assert_eq!(fs::read(work.join("d/a")).unwrap(), b"input");
}

#[test]
fn an_undo_does_not_go_through_a_link_or_remove_what_the_rank_did_not_make() {
    let (_directory, work, place) = prepared();
    fs::create_dir(work.join("e")).and(fs::write(work.join("e/a"), "untouched")).unwrap();
    let (before, path) = (contents(&work), |name: &str| work.join(name));
    let mut recorder =
        Custodian::take_over(place.clone(), FIRST_STAMP, Origin::Start).unwrap().0.recorder();
    ["d/a", "d", "stop"].iter().for_each(|name| recorder.before_remove(&path(name)).unwrap());
    fs::remove_dir_all(path("d"))
        .and(std::os::unix::fs::symlink("e", path("d")))
        .and(fs::write(path("stop"), ""))
        .unwrap();
    Custodian::take_over(place, FIRST_STAMP + 1, Origin::Start).unwrap();
    assert!(contents(&work) == before && path("stop").exists() && !path("d").is_symlink());
}

#[test]
fn a_rank_does_not_replay_alone_what_it_read_before_another_wrote_there() {
    let (directory, work, place) = prepared();
    let other = Place::new(&directory.path().join("journal/7"), 1);
    let recorder = |place: &Place| {
        Custodian::take_over(place.clone(), FIRST_STAMP, Origin::Start).unwrap().0.recorder()
    };
    recorder(&place).before_read(&work.join("a")).unwrap();
    change(&Step::Truncate(0, 1), &work, &mut recorder(&other));
    let refusal = Custodian::take_over(place, FIRST_STAMP + 1, Origin::Start).err();
    assert!(
        matches!(&refusal, Some(Refusal::Conflict(cause)) if cause.contains("would read")),
        "{refusal:?}"
    );
}

#[test]
fn a_file_that_another_job_writes_is_left_while_that_one_lives() {
    let (directory, work, place) = prepared();
    let (path, other) = (work.join("d/a"), directory.path().join("journal/8"));
    let append = |place: &Place, stamp| {
        let (custodian, _) = Custodian::take_over(place.clone(), stamp, Origin::Start).unwrap();
        custodian.recorder().before_write(&path, 0..0).unwrap();
        File::options().append(true).open(&path).unwrap().write_all_at(b"+", 0).unwrap();
        (fs::read_to_string(&path).unwrap(), custodian.warnings.len())
    };
    append(&Place::new(&other, 0), FIRST_STAMP);
    cmde_rollback::discard(&other);
    assert_eq!(
        [0, 1].map(|life| append(&place, FIRST_STAMP + life)),
        [("input++".into(), 0), ("input++".into(), 0)]
    );
    append(&Place::new(&other, 0), FIRST_STAMP);
    assert_eq!(append(&place, FIRST_STAMP + 2), ("input++++".into(), 1));
}
