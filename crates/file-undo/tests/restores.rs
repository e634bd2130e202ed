//! Any history of changes, images and restores gives back the files of the image, and keeps what others
//! have written.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cmde_file_undo::{
    Digest, Found, Halt, Origin, PageChecksums, Place, Recorder, Settings, Target, Verdict,
};
use cmde_protocol::SavepointId;
use proptest::prelude::*;
use tempfile::TempDir;

const NAMES: [&str; 6] = ["a", "b", "d", "e", "d/a", "e/a"];
/// Offsets fall in different blocks of those that are held.
const STRIDE: u64 = 5_000;

#[derive(Clone, Debug)]
enum Change {
    Write(usize, u64, u8),
    Append(usize, u8),
    Truncate(usize, u64),
    Remove(usize),
    Rename(usize, usize),
    Link(usize, usize),
    Symlink(usize),
    MakeDirectory(usize),
    Chmod(usize, bool),
}

fn change() -> impl Strategy<Value = Change> {
    let name = || 0..NAMES.len();
    prop_oneof![
        4 => (name(), 0..4u64, 1..255u8).prop_map(|(name, place, byte)| Change::Write(name, place, byte)),
        3 => (name(), 1..4u8).prop_map(|(name, byte)| Change::Append(name, byte)),
        1 => (name(), 0..4u64).prop_map(|(name, place)| Change::Truncate(name, place)),
        2 => name().prop_map(Change::Remove),
        3 => (name(), name()).prop_map(|(old, new)| Change::Rename(old, new)),
        1 => (name(), name()).prop_map(|(old, new)| Change::Link(old, new)),
        1 => name().prop_map(Change::Symlink),
        1 => name().prop_map(Change::MakeDirectory),
        1 => (name(), any::<bool>()).prop_map(|(name, is_open)| Change::Chmod(name, is_open)),
    ]
}

#[derive(Clone, Debug)]
enum Step {
    Change(usize, Change),
    Image(usize),
    Savepoint,
    /// To the newest image or savepoint, the one before, or the start.
    Restore(usize),
}

/// Lines that are alike, in one file, are the hardest to tell apart.
fn either_steps(ranks: usize) -> impl Strategy<Value = Vec<Step>> {
    let alike = prop_oneof![
        6 => Just(Change::Append(4, 2)),
        18 => Just(Change::Append(4, 1)),
        1 => (1..3u8).prop_map(|byte| Change::Write(4, 0, byte)),
    ];
    prop_oneof![steps(ranks, 12, change()), steps(ranks, 4, alike)]
}

/// `weight` is that of the changes among the steps.
fn steps(
    ranks: usize,
    weight: u32,
    change: impl Strategy<Value = Change> + 'static,
) -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        weight => (0..ranks, change).prop_map(|(rank, change)| Step::Change(rank, change)),
        4 => (0..ranks).prop_map(Step::Image),
        1 => Just(Step::Savepoint),
        1 => (0..3usize).prop_map(Step::Restore),
    ];
    prop::collection::vec(step, 1..120)
}

/// For each name: its mode, its bytes or its target, and its first name if it has several.
type Tree = BTreeMap<PathBuf, (u32, Vec<u8>, Option<PathBuf>)>;

struct Job {
    _directories: [TempDir; 2],
    work: PathBuf,
    journal: PathBuf,
    ranks: u32,
    stamp: u64,
}

impl Job {
    /// A journal that `is_apart` is on another file system, and can keep no hard links.
    fn new(ranks: u32, is_apart: bool) -> Self {
        let directories = [
            TempDir::new().unwrap(),
            if is_apart { TempDir::new_in("/dev/shm") } else { TempDir::new() }.unwrap(),
        ];
        let (work, journal) =
            (directories[0].path().canonicalize().unwrap(), directories[1].path().join("7"));
        fs::create_dir(work.join("d")).unwrap();
        fs::write(work.join("a"), vec![7; 3 * STRIDE as usize])
            .and(fs::write(work.join("d/a"), "input"))
            .unwrap();
        Self { _directories: directories, work, journal, ranks, stamp: 1 << 24 }
    }

    fn try_start(&mut self, rank: u32, origin: Origin) -> Result<(Recorder, File), Halt> {
        self.stamp += 1;
        let settings =
            Settings { ranks: self.ranks, directory: self.work.clone(), ..Settings::default() };
        Recorder::take_over(&Place::new(&self.journal, rank), self.stamp, origin, settings)
    }

    fn start(&mut self, rank: u32, origin: Origin) -> Recorder {
        self.try_start(rank, origin).unwrap().0
    }

    fn begin_attempt(&mut self) {
        self.stamp += 1 << 24;
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.work.join(name)).unwrap()
    }

    fn tree(&self) -> Tree {
        let (mut tree, mut first_names, mut unread) =
            (Tree::new(), BTreeMap::new(), vec![self.work.clone()]);
        while let Some(path) = unread.pop() {
            let status = fs::symlink_metadata(&path).unwrap();
            let mut inside = Vec::from_iter(
                status
                    .is_dir()
                    .then(|| path.read_dir().unwrap())
                    .into_iter()
                    .flatten()
                    .map(|entry| entry.unwrap().path()),
            );
            inside.sort();
            unread.extend(inside);
            let target =
                fs::read_link(&path).map(|target| target.into_os_string().into_encoded_bytes());
            let first = status
                .is_file()
                .then(|| first_names.entry(status.ino()).or_insert(path.clone()).clone());
            tree.insert(
                path.clone(),
                (status.mode(), target.or_else(|_| fs::read(&path)).unwrap_or_default(), first),
            );
        }
        tree
    }

    /// Many of them fail, as a program's may.
    fn make(&self, recorder: &mut Recorder, change: &Change) {
        let path = |name: usize| {
            Some(self.work.join(NAMES[name])).filter(|path| {
                !path.parent().unwrap().is_symlink() && path.parent().unwrap().is_dir()
            })
        };
        let target = |name| path(name).filter(|path| !path.is_symlink());
        let outcome = recorder.record(false, |recorder| {
            match *change {
                Change::Write(name, place, byte) => {
                    target(name).map(|path| write(recorder, &path, place * STRIDE, &[byte; 10]))
                }
                Change::Append(name, byte) => {
                    target(name).map(|path| append(recorder, &path, &[byte; 3]).map(drop))
                }
                Change::Truncate(name, place) => target(name).map(|path| {
                    recorder.truncate_named(&path, place * STRIDE)?;
                    let _ = File::options()
                        .write(true)
                        .open(path)
                        .and_then(|file| file.set_len(place * STRIDE));
                    Ok(())
                }),
                Change::Remove(name) => path(name).map(|path| {
                    recorder
                        .remove(&path)
                        .map(|_| _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)))
                }),
                Change::Rename(old, new) => path(old).zip(path(new)).map(|(old, new)| {
                    recorder.rename(&old, &new, 0).map(|_| _ = fs::rename(old, new))
                }),
                Change::Link(old, new) => path(old).zip(path(new)).map(|(old, new)| {
                    recorder.link(&old, &new).map(|_| _ = fs::hard_link(old, new))
                }),
                Change::Symlink(name) => path(name)
                    .map(|path| recorder.make(&path, false).map(|_| _ = symlink("d", path))),
                Change::MakeDirectory(name) => path(name)
                    .map(|path| recorder.make(&path, true).map(|_| _ = fs::create_dir(path))),
                Change::Chmod(name, is_open) => target(name).map(|path| {
                    let mode = Permissions::from_mode(if is_open { 0o777 } else { 0o700 });
                    recorder
                        .change_attributes(&path, cmde_file_undo::Aspect::Mode)
                        .map(|_| _ = fs::set_permissions(path, mode))
                }),
            }
            .transpose()
        });
        outcome.unwrap();
    }
}

fn open(recorder: &mut Recorder, path: &Path, appends: bool) -> Result<Option<File>, Halt> {
    let flags = libc::O_WRONLY | libc::O_CREAT | if appends { libc::O_APPEND } else { 0 };
    Ok(match recorder.open(path, flags)? {
        Verdict::Instead(file) => Some(file),
        _ => File::options().write(true).append(appends).create(true).open(path).ok(),
    })
}

fn target<'a>(file: &'a File, path: &'a Path) -> Target<'a> {
    let found = Found::of(file).unwrap();
    Target { file, id: found.id().unwrap(), len: found.len, path: Some(path) }
}

fn write(recorder: &mut Recorder, path: &Path, offset: u64, bytes: &[u8]) -> Result<(), Halt> {
    let Some(file) = open(recorder, path, false)? else { return Ok(()) };
    let mut checksums = PageChecksums::from_offset(offset);
    bytes.chunks(1000).for_each(|part| checksums.add(part));
    recorder.write(&target(&file, path), offset..offset + bytes.len() as u64, &checksums)?;
    Ok(file.write_all_at(bytes, offset)?)
}

/// Returns whether it was passed over.
fn append(recorder: &mut Recorder, path: &Path, bytes: &[u8]) -> Result<bool, Halt> {
    let Some(mut file) = open(recorder, path, true)? else { return Ok(false) };
    let mut digest = Digest::default();
    digest.add(bytes);
    match recorder.append(&target(&file, path), &digest)? {
        Verdict::PassedOver { .. } => Ok(true),
        _ => Ok(file.write_all(bytes).map(|()| false)?),
    }
}

fn append_from_outside(path: &Path, text: &str) {
    File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

fn image(recorder: &mut Recorder, savepoint: Option<SavepointId>, kept: &[SavepointId]) -> Origin {
    let (point, _) = recorder.cut(savepoint, Vec::new(), 0).unwrap();
    recorder.note_stored(Some(kept.into()))().unwrap();
    Origin::Image(point)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: proptest::test_runner::RngSeed::Fixed(12), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_lone_restore_gives_back_the_files_of_its_image(steps in either_steps(1), is_apart in any::<bool>()) {
        let mut job = Job::new(1, is_apart);
        let mut images = vec![(Origin::Start, job.tree())];
        let mut recorder = job.start(0, Origin::Start);
        for step in steps.iter().chain(&[Step::Restore(0), Step::Restore(2)]) {
            match *step {
                Step::Change(_, ref change) => job.make(&mut recorder, change),
                Step::Image(_) | Step::Savepoint => {
                    images.drain(1..images.len().saturating_sub(1).max(1));
                    images.push((image(&mut recorder, None, &[]), job.tree()));
                }
                Step::Restore(back) => {
                    images.truncate(images.len().saturating_sub(back).max(1));
                    let (origin, expected) = images.last().unwrap();
                    if *origin == Origin::Start {
                        job.begin_attempt();
                    }
                    let mut earlier = std::mem::replace(&mut recorder, job.start(0, *origin));
                    prop_assert!(job.tree() == *expected, "{:?} is not {:?}", job.tree().keys(), expected.keys());
                    prop_assert!(matches!(earlier.record(false, |_| Ok(())), Err(Halt::Fenced)));
                }
            }
        }
    }

    #[test]
    fn ranks_that_share_files_go_back_together(steps in either_steps(3), is_apart in any::<bool>()) {
        let mut job = Job::new(3, is_apart);
        let (mut saved, mut last) = (vec![(SavepointId(0), [Origin::Start; 3], job.tree())], 0);
        let mut recorders = [0, 1, 2].map(|rank| job.start(rank, Origin::Start));
        for step in steps.iter().chain(&[Step::Restore(0), Step::Restore(2)]) {
            let kept = |saved: &[(SavepointId, _, _)]| Vec::from_iter(saved.iter().map(|(id, ..)| *id));
            match *step {
                Step::Change(rank, ref change) => job.make(&mut recorders[rank], change),
                Step::Image(rank) => _ = image(&mut recorders[rank], None, &kept(&saved)),
                Step::Savepoint => {
                    last += 1;
                    saved.drain(1..saved.len().saturating_sub(1).max(1));
                    let origins = recorders.each_mut().map(|recorder| image(recorder, Some(SavepointId(last)), &kept(&saved)));
                    saved.push((SavepointId(last), origins, job.tree()));
                }
                Step::Restore(back) => {
                    saved.truncate(saved.len().saturating_sub(back).max(1));
                    let (_, origins, expected) = saved.last().unwrap();
                    job.begin_attempt();
                    recorders = [0, 1, 2].map(|rank| job.start(rank, origins[rank as usize]));
                    prop_assert!(job.tree() == *expected, "{:?} is not {:?}", job.tree().keys(), expected.keys());
                }
            }
        }
    }
}

#[test]
fn appends_before_anothers_are_passed_over_and_those_after_are_cut() {
    let mut job = Job::new(1, false);
    let (log, mut recorder) = (job.work.join("log"), job.start(0, Origin::Start));
    for (own, others) in [("one ", "x "), ("two ", "y "), ("three", "")] {
        append(&mut recorder, &log, own.as_bytes()).unwrap();
        append_from_outside(&log, others);
    }
    let mut replay = job.start(0, Origin::Start);
    assert_eq!(job.read("log"), "one x two y ");
    assert!(matches!(replay.look(&log), Ok(Verdict::Refused(libc::ENOENT))));
    assert!(append(&mut replay, &log, b"one ").unwrap());
    // An image in the middle of the replay knows what is left to pass over.
    let origin = image(&mut replay, None, &[]);
    let mut replay = job.start(0, origin);
    assert!(matches!(replay.status(&log), Ok(Verdict::Status { len: 6, .. })));
    assert_eq!(
        ["two ", "3"].map(|text| append(&mut replay, &log, text.as_bytes()).unwrap()),
        [true, false]
    );
    replay.finish().unwrap();
    assert_eq!(job.read("log"), "one x two y 3");

    let mut replay = job.start(0, origin);
    let halts = [append(&mut replay, &log, b"2").map(drop), replay.finish().map(drop)];
    assert!(
        halts.iter().all(|halt| matches!(halt, Err(Halt::Unsure(cause)) if cause.contains("/log"))),
        "{halts:?}"
    );
    assert_eq!(job.read("log"), "one x two y ");
}

#[test]
fn appends_that_were_made_again_are_cut_after_their_logs_are_merged() {
    let mut job = Job::new(1, false);
    let (log, mut recorder) = (job.work.join("d/a"), job.start(0, Origin::Start));
    append(&mut recorder, &log, b" one").unwrap();
    job.begin_attempt();
    let mut recorder = job.start(0, Origin::Start);
    for text in [" one", " two", " three", " four"] {
        append(&mut recorder, &log, text.as_bytes()).unwrap();
        image(&mut recorder, None, &[]);
    }
    job.begin_attempt();
    job.start(0, Origin::Start);
    assert_eq!(job.read("d/a"), "input");
}

#[test]
fn what_another_program_has_written_is_never_removed_or_overwritten() {
    let mut job = Job::new(1, false);
    let mut recorder = job.start(0, Origin::Start);
    [Change::MakeDirectory(3), Change::Write(5, 0, 1), Change::Write(0, 0, 1)]
        .iter()
        .for_each(|change| job.make(&mut recorder, change));
    fs::write(job.work.join("e/notes"), "mine").unwrap();
    File::options()
        .write(true)
        .open(job.work.join("a"))
        .unwrap()
        .write_all_at(b"slot", 10)
        .unwrap();
    let mut replay = job.start(0, Origin::Start);
    assert_eq!((&job.read("a")[8..15], job.read("e/notes")), ("\x07\x07slot\x07", "mine".into()));
    assert!(!job.work.join("e/a").exists());
    assert!(matches!(replay.make(&job.work.join("e"), true), Ok(Verdict::Done)));

    job.make(&mut replay, &Change::Remove(4));
    fs::write(job.work.join("d/a"), "the user's own").unwrap();
    let halt = job.try_start(0, Origin::Start).err();
    assert!(
        matches!(&halt, Some(Halt::Unsure(cause)) if cause.contains("d/a has been written by another")),
        "{halt:?}"
    );
    assert_eq!(job.read("d/a"), "the user's own");
}

#[test]
fn an_earlier_incarnation_that_still_runs_writes_to_a_copy() {
    let mut job = Job::new(1, false);
    let (mut recorder, _alive) = job.try_start(0, Origin::Start).unwrap();
    job.make(&mut recorder, &Change::Write(4, 0, 1));
    let held = File::options().write(true).open(job.work.join("d/a")).unwrap();
    let mut replay = job.start(0, Origin::Start);
    job.make(&mut replay, &Change::Write(4, 0, 2));
    held.write_all_at(b" too late", 5).unwrap();
    assert_eq!(job.read("d/a"), "\x02".repeat(10));
}

#[test]
fn a_rank_goes_back_alone_only_if_no_other_has_come_between() {
    type Act = fn(&mut Recorder, &Path) -> Result<(), Halt>;
    let read: Act = |recorder, work| recorder.open(&work.join("a"), libc::O_RDONLY).map(drop);
    let overwrite: Act = |recorder, work| write(recorder, &work.join("a"), 0, b"x");
    let test: Act = |recorder, work| recorder.look(&work.join("b")).map(drop);
    let create: Act = |recorder, work| write(recorder, &work.join("b"), 0, b"x");
    let create_another: Act = |recorder, work| write(recorder, &work.join("c"), 0, b"x");
    let list: Act = |recorder, work| recorder.list(work, true).map(drop);
    // What rank 0 does, what rank 1 does after it, and whether rank 0 may go back alone.
    let cases = [
        (read, read, true),
        (read, overwrite, false),
        (overwrite, read, false),
        (overwrite, overwrite, false),
        (test, create, false),
        (create, test, false),
        (create, create_another, true),
        (list, create, true),
    ];
    for (case, (first, second, is_alone)) in cases.into_iter().enumerate() {
        let mut job = Job::new(2, false);
        let mut recorders = [0, 1].map(|rank| job.start(rank, Origin::Start));
        first(&mut recorders[0], &job.work).and(second(&mut recorders[1], &job.work)).unwrap();
        match job.try_start(0, Origin::Start) {
            Err(Halt::Conflict(_)) => assert!(!is_alone, "case {case}"),
            outcome => assert!(outcome.is_ok() && is_alone, "case {case}"),
        }
    }
}

#[test]
fn others_wait_until_a_replay_is_past_its_last_call() {
    let mut job = Job::new(2, false);
    let [mut first, mut other] = [0, 1].map(|rank| job.start(rank, Origin::Start));
    first.note_progress(5).unwrap();
    job.make(&mut first, &Change::Write(1, 0, 1));
    let (mut replay, path) = (job.start(0, Origin::Start), job.work.join("b"));
    assert!(!replay.catch_up(5, true).unwrap());
    assert!(matches!(other.look(&path), Err(Halt::Behind { .. })));
    assert!(other.look(&job.work.join("a")).is_ok());
    job.make(&mut replay, &Change::Write(1, 0, 1));
    assert!(replay.catch_up(6, true).unwrap() && other.look(&path).is_ok());
}

#[test]
fn a_mapped_file_stays_guarded_until_the_replay_is_past_its_messages_too() {
    let mut job = Job::new(2, false);
    let [mut first, mut other] = [0, 1].map(|rank| job.start(rank, Origin::Start));
    let [written, mapped] = ["a", "b"].map(|name| job.work.join(name));
    write(&mut first, &written, 0, b"written").unwrap();
    let file = open(&mut first, &mapped, false).unwrap().unwrap();
    first.record(false, |recorder| recorder.map(&target(&file, &mapped), 0..4096)).unwrap();
    let mut replay = job.start(0, Origin::Start);
    assert!(replay.catch_up(1, false).unwrap() && other.look(&written).is_ok());
    assert!(matches!(other.look(&mapped), Err(Halt::Behind { .. })));
    assert!(replay.catch_up(1, true).unwrap() && other.look(&mapped).is_ok());
}

#[test]
fn restart_files_that_replace_one_another_do_not_pile_up() {
    let mut job = Job::new(1, false);
    let mut recorder = job.start(0, Origin::Start);
    for _ in 0..40 {
        [Change::Write(1, 3, 1), Change::Rename(1, 0), Change::Append(4, 1)]
            .iter()
            .for_each(|change| job.make(&mut recorder, change));
        image(&mut recorder, None, &[]);
    }
    let files = job.journal.join("0").read_dir().unwrap().count();
    assert!(files < 12, "{files} files");
}

#[test]
fn another_programs_change_is_noticed_after_an_undo_a_merge_and_among_ranks() {
    for (kills, images) in [(1, 0), (0, 6), (0, 0)] {
        let mut job = Job::new(2, false);
        let (path, mut recorders) =
            (job.work.join("a"), [0, 1].map(|rank| job.start(rank, Origin::Start)));
        for (rank, recorder) in (0..).zip(&mut recorders) {
            recorder
                .record(false, |recorder| write(recorder, &path, rank * 8192, &[1; 8192]))
                .unwrap();
            (0..images).for_each(|_| _ = image(recorder, None, &[]));
        }
        for _ in 0..kills {
            job.begin_attempt();
            (0..2).for_each(|rank| drop(job.start(rank, Origin::Start)));
        }
        File::options().write(true).open(&path).unwrap().write_all_at(b"X", 5000).unwrap();
        job.begin_attempt();
        let halt = job.try_start(0, Origin::Start).err();
        assert!(
            matches!(&halt, Some(Halt::Unsure(cause)) if cause.contains("overwritten by another")),
            "{kills} kills, {images} images: {halt:?}"
        );
        assert_eq!(fs::read(&path).unwrap()[5000], b'X');
    }
}

#[test]
fn a_first_log_that_a_loss_of_power_has_blanked_is_harmless_unless_files_had_changed() {
    for (blank, has_changed_files) in [(0, false), (100, false), (100, true)] {
        let mut job = Job::new(1, false);
        drop(job.start(0, Origin::Start));
        fs::write(job.journal.join("0/log-1"), vec![0; blank]).unwrap();
        fs::write(job.journal.join("attempt"), "").unwrap();
        job.stamp += 1;
        let settings =
            Settings { ranks: 1, is_durable: true, has_changed_files, ..Settings::default() };
        let taken =
            Recorder::take_over(&Place::new(&job.journal, 0), job.stamp, Origin::Start, settings);
        assert_eq!(matches!(taken, Err(Halt::Unsure(_))), has_changed_files);
        let Ok((mut recorder, _)) = taken else { continue };
        let before = job.tree();
        job.make(&mut recorder, &Change::Write(0, 1, 9));
        assert_ne!(job.tree(), before);
        job.start(0, Origin::Start);
        assert_eq!(job.tree(), before);
    }
}

/// Two jobs that append to the first one's `log`.
fn sharers_of_a_log() -> ([Job; 2], PathBuf) {
    let jobs = [(); 2].map(|()| Job::new(1, false));
    let log = jobs[0].work.join("log");
    (jobs, log)
}

fn add_line(recorder: &mut Recorder, log: &Path, line: &str) {
    recorder.record(false, |recorder| append(recorder, log, line.as_bytes())).unwrap();
}

#[test]
fn an_append_below_the_first_length_is_taken_back_whole() {
    for [short, long] in [["AAAA\n", "BBBB\n"], ["AA\n", "BBBBBBBB\n"]] {
        let ([mut first, mut second], log) = sharers_of_a_log();
        fs::write(&log, "head\n").unwrap();
        add_line(&mut first.start(0, Origin::Start), &log, short);
        add_line(&mut second.start(0, Origin::Start), &log, long);
        let [mut late, mut early] =
            [&mut second, &mut first].map(|job| job.start(0, Origin::Start));
        add_line(&mut late, &log, long);
        late = second.start(0, Origin::Start);
        assert_eq!(first.read("log"), "head\n");
        add_line(&mut early, &log, short);
        add_line(&mut late, &log, long);
        assert_eq!(first.read("log"), format!("head\n{short}{long}"));
    }
}

#[test]
fn two_jobs_that_go_back_in_any_order_leave_each_line_once_in_a_log_that_one_has_made() {
    // Each digit is a step: which job, and whether it goes back or else appends its next line.
    for mut steps in 0..4u32.pow(6) {
        let (mut jobs, log) = sharers_of_a_log();
        let mut replays = jobs.each_mut().map(|job| (job.start(0, Origin::Start), 0));
        let history = steps;
        let advance = |(recorder, lines): &mut (Recorder, u32), job| {
            (*lines < 2).then(|| add_line(recorder, &log, &format!("{job}.{lines}\n")));
            *lines += 1;
        };
        for _ in 0..6 {
            let job = steps as usize & 1;
            match steps & 2 {
                0 => advance(&mut replays[job], job),
                _ => {
                    replays[job] = (
                        jobs[job]
                            .try_start(0, Origin::Start)
                            .unwrap_or_else(|halt| panic!("{history:012b}: {halt:?}"))
                            .0,
                        0,
                    )
                }
            }
            steps >>= 2;
        }
        [0, 0, 1, 1].into_iter().for_each(|job| advance(&mut replays[job], job));
        let text = jobs[0].read("log");
        let mut lines = Vec::from_iter(text.lines());
        lines.sort();
        assert_eq!(lines, ["0.0", "0.1", "1.0", "1.1"], "{history:012b}");
    }
}
