//! Draws a program from a seed: a script for `interpreter.c`, and the files that it begins with.

use std::fmt;
use std::os::unix::fs::symlink;
use std::path::Path;

use rand::Rng;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64;

/// Holds the files whose writers race. No program lists it, or reads what is in it.
pub const LOGS: &str = "logs";
pub const OUTSIDE_LOG: &str = "logs/outside";
const RACED_LOG: &str = "logs/raced";
/// Every program may read it, and none changes it.
const INPUT: &str = "input";
const ALL_RANKS: i32 = -1;

const FILES: [&str; 7] = ["a", "b", "c", "d/a", "d/b", "e/a", "d/s/a"];
const DIRECTORIES: [&str; 4] = ["d", "e", "d/s", "f"];
const LINKS: [&str; 2] = ["l", "d/l"];

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Write,
    Look,
    Map,
    Rename,
    Link,
    Remove,
    Directory,
    Mode,
    Descriptor,
    MpiIo,
    Race,
}

/// How a program outside the job appends to [`OUTSIDE_LOG`].
#[derive(Clone, Copy, Debug)]
pub struct Outsider {
    pub begins_ms: u64,
    pub stays_open: bool,
}

#[derive(Default)]
pub struct Program {
    pub ranks: i32,
    /// Otherwise each rank keeps to names of its own.
    shares: bool,
    /// MPI-IO uses the same names as the other operations.
    mixes_mpi_io: bool,
    /// Messages depend on what their senders have found in files.
    sends_digests: bool,
    pub outsider: Option<Outsider>,
    /// Its lines in [`OUTSIDE_LOG`] end in a number that no replay repeats.
    pub is_unrepeatable: bool,
    /// Each file's length, or none for a directory.
    existing: Vec<(String, Option<usize>)>,
    pub script: String,
    /// The least that each rank sends.
    pub messages: Vec<u32>,
    /// The least that it takes.
    pub duration_ms: u64,
}

impl Program {
    pub fn draw(random: &mut Pcg64) -> Self {
        let ranks = random.random_range(2..=4);
        let outsider = random.random_bool(0.35).then(|| Outsider {
            begins_ms: *[0, 100, 300].choose(random).unwrap(),
            stays_open: random.random(),
        });
        let program = Self {
            ranks,
            shares: random.random_bool(0.6),
            mixes_mpi_io: random.random_bool(0.4),
            sends_digests: random.random(),
            outsider,
            is_unrepeatable: outsider.is_some() && random.random_bool(0.15),
            messages: vec![0; ranks as usize],
            ..Self::default()
        };
        // Few families in one program collide more often, and their failures are easier to read.
        let mut families = vec![Family::Write, Family::Write, Family::Look];
        use Family::{Descriptor, Directory, Link, Map, Mode, MpiIo, Race, Remove, Rename};
        let others = [Map, Rename, Link, Remove, Directory, Mode, Descriptor, MpiIo, Race];
        let others = others.into_iter().filter(|&family| family != Race || program.shares);
        families.extend(others.filter(|_| random.random_bool(0.45)));
        let files = random.random_range(2..=FILES.len());
        let mut writer = Writer { program, random, families, files, turn: 0, open: Vec::new() };
        writer.program.mixes_mpi_io &= writer.families.contains(&MpiIo);
        writer.draw_existing();
        writer.draw_script();
        writer.program
    }

    /// Whether a killed rank must go back with no other.
    pub fn ranks_are_independent(&self) -> bool {
        !self.shares && !self.mixes_mpi_io && !self.is_unrepeatable
    }

    /// Makes the directory as the program finds it. Where `b` exists, so does a symbolic link to it.
    pub fn prepare(&self, directory: &Path) {
        std::fs::create_dir_all(directory.join(LOGS)).unwrap();
        for (name, length) in &self.existing {
            let path = directory.join(name);
            let Some(length) = *length else {
                std::fs::create_dir_all(path).unwrap();
                continue;
            };
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            let text = format!("(old {name})");
            std::fs::write(&path, Vec::from_iter(text.bytes().cycle().take(length))).unwrap();
            if let Some(prefix) = name.strip_suffix('b').filter(|prefix| !prefix.contains('/')) {
                symlink(name, directory.join(format!("{prefix}l"))).unwrap();
            }
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = if self.shares { "share files" } else { "keep to their own files" };
        writeln!(formatter, "{} ranks that {names}; outsider: {:?}", self.ranks, self.outsider)?;
        writeln!(formatter, "at the start: {:?}", self.existing)?;
        writeln!(formatter, "step rank way operation name other offset length")?;
        (1..)
            .zip(self.script.lines())
            .try_for_each(|(step, line)| writeln!(formatter, "{step:>4} {line}"))
    }
}

struct Writer<'a> {
    program: Program,
    random: &'a mut Pcg64,
    families: Vec<Family>,
    /// How many of [`FILES`] are in use.
    files: usize,
    /// The rank whose steps are being written.
    turn: i32,
    /// The ranks and slots of descriptors that are probably open.
    open: Vec<(i32, u8)>,
}

impl Writer<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(self.random).unwrap()
    }

    fn own(&self, name: &str) -> String {
        if self.program.shares { name.into() } else { format!("{}{name}", self.turn) }
    }

    /// Now and then the name is one of another kind, so that calls fail in many ways.
    fn name(&mut self, usual: &[&str]) -> String {
        let name = match self.random.random_range(0..20) {
            0 => self.pick(&DIRECTORIES),
            1 | 2 => self.pick(&LINKS),
            _ => self.pick(usual),
        };
        self.own(name)
    }

    fn file(&mut self) -> String {
        self.name(&FILES[..self.files])
    }

    /// Mostly within a page, and at times across many.
    fn size(&mut self) -> usize {
        let most = self.pick(&[40, 40, 40, 300, 300, 9_000, 100_000]);
        self.random.random_range(0..most)
    }

    fn draw_existing(&mut self) {
        self.program.existing.push((INPUT.into(), Some(5_000)));
        for rank in 0..if self.program.shares { 1 } else { self.program.ranks } {
            self.turn = rank;
            for name in &DIRECTORIES[..3] {
                if self.random.random_bool(0.7) {
                    self.program.existing.push((self.own(name), None));
                }
            }
            for name in &FILES[..self.files] {
                if self.random.random_bool(0.5) {
                    let length = self.size();
                    self.program.existing.push((self.own(name), Some(length)));
                }
            }
        }
    }

    fn draw_script(&mut self) {
        for _ in 0..self.random.random_range(6..=14) {
            if self.program.shares {
                for _ in 0..self.random.random_range(1..=3) {
                    let next = self.random.random_range(0..self.program.ranks);
                    self.hand_to(next);
                    self.draw_turn();
                }
                self.pause();
            } else {
                for rank in 0..self.program.ranks {
                    self.turn = rank;
                    self.draw_turn();
                }
                self.turn = self.random.random_range(0..self.program.ranks);
                self.pause();
                self.meet();
            }
        }
        // A stream that was left open would be flushed at the exit, in a race with the others.
        for (rank, slot) in std::mem::take(&mut self.open) {
            self.hand_to(rank);
            self.line(rank, ["libc", "fd-close", "-", &slot.to_string()], 0, 0);
        }
        if self.families.contains(&Family::MpiIo) {
            self.line(ALL_RANKS, ["mpi", "mpi-release", "-", "-"], 0, 0);
        }
        // Every rank sends, and lives to the end.
        self.meet();
    }

    fn line(&mut self, rank: i32, words: [&str; 4], offset: usize, length: usize) {
        self.program.script += &format!("{rank} {} {offset} {length}\n", words.join(" "));
    }

    fn pause(&mut self) {
        let ms = self.random.random_range(5..50);
        self.program.duration_ms += ms as u64;
        self.line(self.turn, ["-", "pause", "-", "-"], 0, ms);
    }

    fn pass(&mut self, from: i32, to: i32) {
        let way = if self.program.sends_digests { "digest" } else { "-" };
        self.program.messages[from as usize] += 1;
        self.line(ALL_RANKS, [way, "pass", "-", "-"], from as usize, to as usize);
    }

    fn hand_to(&mut self, next: i32) {
        if next != self.turn {
            self.pass(self.turn, next);
            self.turn = next;
        }
    }

    /// A barrier, of messages that can be counted.
    fn meet(&mut self) {
        let (host, ranks) = (self.turn, 0..self.program.ranks);
        ranks.clone().filter(|&rank| rank != host).for_each(|rank| self.pass(rank, host));
        ranks.filter(|&rank| rank != host).for_each(|rank| self.pass(host, rank));
    }

    fn draw_turn(&mut self) {
        for _ in 0..self.random.random_range(1..=3) {
            let family = *self.families.choose(self.random).unwrap();
            self.draw_step(family);
        }
        let logs = self.program.outsider.is_some() && (self.program.shares || self.turn == 0);
        if logs && self.random.random_bool(0.6) {
            let [way, operation] =
                self.pick(&[["libc", "log"], ["raw", "held-log"], ["fork", "log"]]);
            let has_nonce = self.program.is_unrepeatable.into();
            self.line(self.turn, [way, operation, OUTSIDE_LOG, "-"], has_nonce, 0);
        }
    }

    fn way(&mut self) -> &'static str {
        self.pick(&["libc", "libc", "stdio", "stdio", "raw", "raw", "at", "at", "fork", "spawn"])
    }

    fn draw_step(&mut self, family: Family) {
        let (mut name, mut other, mut offset) = (self.file(), "-".to_owned(), self.size());
        let operation = match family {
            Family::Descriptor => return self.draw_descriptor_step(),
            Family::MpiIo => return self.draw_mpi_io_step(),
            Family::Race => return self.draw_race(),
            Family::Write => self.pick(&[
                "create",
                "create",
                "create",
                "append",
                "append",
                "append",
                "overwrite",
                "overwrite",
                "truncate",
                "exclusive",
                "allocate",
                "copy",
            ]),
            Family::Look => {
                self.pick(&["read", "read", "read", "stat", "lstat", "access", "readlink", "list"])
            }
            Family::Map => self.pick(&["map", "remap"]),
            Family::Rename => self.pick(&["rename", "rename", "rename", "exchange"]),
            Family::Link => self.pick(&["link", "symlink"]),
            Family::Remove => "remove",
            Family::Directory => self.pick(&["mkdir", "mkdir", "rmdir", "rename", "list"]),
            Family::Mode => "chmod",
        };
        match operation {
            "list" if self.program.shares && self.random.random() => name = ".".into(),
            "list" | "mkdir" | "rmdir" => name = self.name(&DIRECTORIES),
            "rename" if family == Family::Directory => {
                (name, other) = (self.name(&DIRECTORIES), self.name(&DIRECTORIES));
            }
            "rename" | "exchange" | "link" | "copy" => other = self.file(),
            "symlink" => (name, other) = (self.name(&LINKS), self.file()),
            "readlink" => name = self.name(&LINKS),
            "read" if self.random.random_bool(0.15) => name = INPUT.into(),
            // The owner keeps every right, since the name may be a directory's.
            "chmod" => offset = 0o700 + self.random.random_range(0..0o100),
            _ => {}
        }
        let (way, mut length) = (self.way(), 1 + self.size());
        if operation == "read" && self.random.random_bool(0.7) {
            (offset, length) = (0, 250_000);
        }
        self.line(self.turn, [way, operation, &name, &other], offset, length);
    }

    fn draw_descriptor_step(&mut self) {
        let slot = (self.turn, self.pick(&[0, 0, 1]));
        let (mut name, mut way) = ("-".to_owned(), self.pick(&["libc", "raw", "at"]));
        let operation = if self.open.contains(&slot) {
            self.pick(&[
                "fd-write",
                "fd-write",
                "fd-write",
                "fd-overwrite",
                "fd-read",
                "fd-read",
                "fd-map",
                "fd-map",
                "fd-truncate",
                "fd-size",
                "fd-close",
            ])
        } else {
            self.open.push(slot);
            (name, way) = (self.file(), self.pick(&["libc", "stdio", "raw"]));
            self.pick(&["fd-open", "fd-open", "fd-open-append"])
        };
        match operation {
            "fd-close" => self.open.retain(|&open| open != slot),
            "fd-overwrite" | "fd-truncate" if self.random.random_bool(0.2) => way = "fork",
            _ => {}
        }
        let (offset, length) = (self.size(), 1 + self.size());
        self.line(self.turn, [way, operation, &name, &slot.1.to_string()], offset, length);
    }

    fn draw_mpi_io_step(&mut self) {
        const EITHER: [&str; 7] = [
            "mpi-write",
            "mpi-write",
            "mpi-append",
            "mpi-append",
            "mpi-read",
            "mpi-create",
            "mpi-resize",
        ];
        let (offset, length) = (self.size(), 1 + self.size());
        let Program { shares, mixes_mpi_io, .. } = self.program;
        if self.random.random() {
            let name = if mixes_mpi_io { self.file() } else { self.own("frames") };
            let operation = self.pick(&[&EITHER[..], &["mpi-delete"]].concat());
            return self.line(self.turn, ["mpi", operation, &name, "-"], offset, length);
        }
        let name = match (shares, mixes_mpi_io) {
            (true, true) => self.file(),
            _ => self.pick(&["frames", "series"]).into(),
        };
        let held = ["mpi-hold", "mpi-hold", "mpi-put", "mpi-put", "mpi-put", "mpi-release"];
        let operation = self.pick(&[&EITHER[..], &held].concat());
        self.meet();
        self.line(ALL_RANKS, ["mpi", operation, &name, "-"], offset, length);
        self.meet();
    }

    fn draw_race(&mut self) {
        self.meet();
        for rank in (0..self.program.ranks).cycle().take(2 * self.program.ranks as usize) {
            let way = self.way();
            self.line(rank, [way, "log", RACED_LOG, "-"], 0, 0);
        }
    }
}
