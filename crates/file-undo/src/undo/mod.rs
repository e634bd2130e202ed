//! Carrying a plan out. All is judged before anything is changed, and every step can be done again, so
//! an undo may be cut short at any moment. What the job did not write is never removed or overwritten.

mod contents;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::mem::discriminant;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use walkdir::{DirEntry, WalkDir};

use self::contents::Judged;
use crate::attributes::{Attributes, set_mode};
use crate::place::{listed, present};
use crate::plan::{Aliases, Contents, Plan};
use crate::record::{Left, Was};
use crate::{FileId, Found, Halt, Kind, Place, identity, system};

/// So much of the job's directory is searched for a file's other names.
const SEARCHED_NAMES: usize = 100_000;

const REPLACED: &str = "has been written by another program since it was removed or replaced";

pub struct Undo<'a> {
    pub place: &'a Place,
    /// The job's own.
    pub directory: &'a Path,
    pub plan: &'a Plan,
    pub aliases: Aliases,
    /// Whether a process of an earlier incarnation is left, and may still write to what it has mapped.
    pub is_in_use: bool,
    /// When the image was taken.
    pub since_ms: u64,
}

/// Where a file is now.
#[derive(Default)]
struct Whereabouts {
    /// Among the paths that the plan knows.
    names: Vec<PathBuf>,
    /// Those in the journal.
    kept: Vec<PathBuf>,
    /// Where an undo that was cut short has put it.
    aside: Option<PathBuf>,
}

impl Whereabouts {
    fn any(&self) -> Option<&PathBuf> {
        self.names.first().or(self.aside.as_ref()).or(self.kept.first())
    }
}

fn unsure(path: &Path, what: impl std::fmt::Display) -> Halt {
    Halt::Unsure(format!("{} {what}", path.display()))
}

/// A full disk may pass.
fn failed(path: &Path) -> impl Fn(io::Error) -> Halt {
    move |error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Halt::Journal(error),
        _ => unsure(path, format_args!("cannot be taken back: {error}")),
    }
}

impl<'a> Undo<'a> {
    /// The versions of the names that are left are for the caller to fill in.
    pub fn carry_out(mut self) -> Result<Left, Halt> {
        if let Some(cause) = &self.plan.unfollowed {
            return Err(Halt::Unsure(cause.clone()));
        }
        let mut named = BTreeMap::<FileId, Vec<&Path>>::new();
        for (path, name) in &self.plan.names {
            name.was.id().into_iter().for_each(|id| named.entry(id).or_default().push(path));
        }
        let strangers = self.strangers()?;
        let mut files = self.locate(&named)?;
        files.retain(|_, file| !file.names.iter().any(|name| strangers.contains(&**name)));
        let (untouched, mut judged) = (Contents::default(), BTreeMap::new());
        for (&id, whereabouts) in &files {
            let contents = self.plan.files.get(&id).unwrap_or(&untouched);
            let is_replaced = |path: &PathBuf| self.plan.names.contains_key(path);
            let is_new = !named.contains_key(&id) && whereabouts.names.iter().all(is_replaced);
            let lasting = contents.paths.iter().find(|path| !is_replaced(path));
            let wanted = named.get(&id).map(|paths| paths[0]).or(lasting.map(PathBuf::as_path));
            match (whereabouts.any(), wanted) {
                // The job that had made it may have gone back too.
                (None, _) if contents.is_settled() && !named.contains_key(&id) => {}
                (_, Some(path))
                    if whereabouts.any().is_none() || (is_new && whereabouts.names.is_empty()) =>
                {
                    return Err(unsure(path, "is no longer the file that it was using"));
                }
                (Some(path), _) if !(is_new && whereabouts.names.is_empty()) => {
                    let label =
                        whereabouts.names.first().map(|path| &**path).or(wanted).unwrap_or(path);
                    self.check_mappers(id, contents, label)?;
                    let samples = self.plan.samples(id);
                    let verdict = Judged::of(self.place, contents, path, label, is_new, &samples)?;
                    judged.insert(id, verdict);
                }
                _ => {}
            }
        }
        for (path, name) in self.plan.names.iter().filter(|(_, name)| name.was != Was::Absent) {
            let occupant = self.id_at(path)?.filter(|id| Some(*id) != name.was.id());
            if occupant.is_some_and(|id| judged.get(&id).is_some_and(Judged::is_new_and_foreign)) {
                return Err(unsure(path, REPLACED));
            }
        }

        let (mut left, mut staying, mut emptied) =
            (Left::default(), BTreeSet::new(), BTreeSet::new());
        for (&id, judged) in &judged {
            let Some(path) = files[&id].any() else { continue };
            let may_stay = !named.contains_key(&id)
                && files[&id].names.iter().all(|path| {
                    self.plan.names.get(path).is_none_or(|name| name.was == Was::Absent)
                });
            let undone = judged.undo(path, self.is_in_use, !may_stay).map_err(failed(path))?;
            staying.extend(undone.stays.then_some(id));
            emptied.extend(undone.is_emptied.then_some(id));
            let name = named.get(&id).map_or(&**path, |paths| paths[0]);
            for (rank, mut file) in undone.left {
                file.path = name.into();
                left.files.insert((rank, id), file);
            }
        }
        // A file may have been changed under a name that is about to go, and have an older one.
        for (&id, whereabouts) in files.iter().filter(|(id, _)| !named.contains_key(id)) {
            let Some(path) = whereabouts.any() else { continue };
            self.restore_attributes(path, id).map_err(failed(path))?;
        }
        for (&id, paths) in &named {
            self.set_aside(id, paths, files.entry(id).or_default()).map_err(failed(paths[0]))?;
        }
        for (path, name) in self.plan.names.iter().rev() {
            if !strangers.contains(&**path)
                && !self.clear(path, &name.was, [&staying, &emptied]).map_err(failed(path))?
            {
                match name.was {
                    Was::Absent => _ = left.names.insert(path.into(), 0),
                    _ => return Err(unsure(path, "is a directory with others' files in it now")),
                }
            }
        }
        for (path, name) in &self.plan.names {
            let aside = name.was.id().and_then(|id| files[&id].aside.as_deref());
            self.make(path, &name.was, aside).map_err(failed(path))?;
        }
        for (path, name) in self.plan.names.iter().rev() {
            self.finish_name(path, &name.was).map_err(failed(path))?;
        }
        for (_, whereabouts) in files.iter().filter(|(id, _)| named.contains_key(id)) {
            for spare in whereabouts.aside.iter().chain(&whereabouts.kept) {
                present(fs::remove_file(spare))?;
            }
        }
        // A copy has another id than the one that its appends were recorded under.
        let newest = |((rank, id), file)| ((rank, self.aliases.newest(id)), file);
        left.files = left.files.into_iter().map(newest).collect();
        for (&id, judged) in &judged {
            if self.is_in_use && judged.may_be_replaced() && !staying.contains(&id) {
                let kept_names =
                    files[&id].names.iter().filter(|path| !self.plan.names.contains_key(*path));
                let mut names = Vec::from_iter(kept_names.map(PathBuf::as_path));
                names.extend(named.get(&id).into_iter().flatten().copied());
                if let Some(first) = names.first() {
                    self.replace_by_copy(id, &names).map_err(failed(first))?;
                }
            }
        }
        Ok(left)
    }

    /// The names that the job has left free, and that another program has taken since.
    fn strangers(&self) -> Result<BTreeSet<&'a Path>, Halt> {
        let (plan, mut strangers) = (self.plan, BTreeSet::new());
        let named = BTreeSet::from_iter(plan.names.values().filter_map(|name| name.was.id()));
        for (path, name) in &plan.names {
            let traces = name.rank.and_then(|rank| plan.traces.get(&rank));
            let Some((occupants, _)) = traces.and_then(|(_, traces)| traces.name(path)) else {
                continue;
            };
            let Some(found) = Found::in_place(path)? else { continue };
            // An undo that was cut short may have made it.
            let is_own = match (&name.was, found.id().map(|id| self.aliases.newest(id))) {
                (_, Some(id)) => named.contains(&id) || plan.files.contains_key(&id),
                (was, None) => discriminant(was) == discriminant(&Was::of(path, Some(found))?),
            };
            if !is_own && occupants.has_a_stranger(path)? {
                match name.was {
                    Was::Absent => _ = strangers.insert(&**path),
                    _ => return Err(unsure(path, REPLACED)),
                }
            }
        }
        Ok(strangers)
    }

    fn id_at(&self, path: &Path) -> io::Result<Option<FileId>> {
        Ok(Found::in_place(path)?.and_then(|found| found.id()).map(|id| self.aliases.newest(id)))
    }

    /// A name beside `path` that no step of the undo removes, and that is known again after a crash.
    fn aside(&self, path: &Path, id: FileId) -> PathBuf {
        let is_lasting = |directory: &&Path| {
            !self.plan.names.contains_key(*directory)
                && directory.ancestors().all(|above| !above.is_symlink())
        };
        let mut directories = path.ancestors().skip(1).filter(|directory| directory.is_dir());
        directories.find(is_lasting).unwrap_or(path).join(format!(".cmde-{id}"))
    }

    fn locate(
        &self,
        named: &BTreeMap<FileId, Vec<&Path>>,
    ) -> io::Result<BTreeMap<FileId, Whereabouts>> {
        let ids = self.plan.files.keys().chain(named.keys());
        let mut files = BTreeMap::from_iter(ids.map(|&id| (id, Whereabouts::default())));
        let written = self.plan.files.values().flat_map(|contents| &contents.paths);
        let paths = BTreeSet::from_iter(self.plan.names.keys().chain(written));
        BTreeSet::from_iter(paths.iter().filter_map(|path| path.parent()))
            .into_iter()
            .for_each(system::forget_names_in);
        for path in paths {
            self.id_at(path)?
                .into_iter()
                .for_each(|id| files.entry(id).or_default().names.push(path.clone()));
        }
        for &(rank, id) in &self.plan.kept {
            let kept =
                Some(Place::new(&self.place.job, rank).kept(id)).filter(|kept| kept.exists());
            files.entry(self.aliases.newest(id)).or_default().kept.extend(kept);
        }
        for (&id, paths) in named {
            let aside = self.aside(paths[0], id);
            let whereabouts = files.entry(id).or_default();
            whereabouts.aside = (self.id_at(&aside)? == Some(id)).then_some(aside);
            // A copy would no longer be one file with its other names.
            let is_linked = self.plan.files.get(&id).is_some_and(|contents| contents.is_linked);
            let is_it = |path: &PathBuf| self.id_at(path).is_ok_and(|there| there == Some(id));
            if is_linked && !whereabouts.any().is_some_and(is_it) {
                whereabouts.names.extend(self.search().find(is_it));
            }
        }
        Ok(files)
    }

    /// For a file's other names.
    fn search(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = WalkDir::new(self.directory).same_file_system(true).into_iter();
        entries.take(SEARCHED_NAMES).flatten().map(DirEntry::into_path)
    }

    /// Nothing tells which bytes of a mapping another job has written.
    fn check_mappers(&self, id: FileId, contents: &Contents, path: &Path) -> Result<(), Halt> {
        let (directory, prefix) = (self.place.mapped(), format!("{id}-"));
        let is_anothers = |name: &str| {
            let job = self.place.job.with_file_name(name.strip_prefix(&prefix)?);
            let touched =
                fs::metadata(directory.join(name)).and_then(|mark| mark.modified()).ok()?;
            let touched_ms = touched.duration_since(std::time::UNIX_EPOCH).ok()?.as_millis() as u64;
            (job != self.place.job && (job.exists() || touched_ms >= self.since_ms)).then_some(())
        };
        match contents.is_mapped && !listed(&directory, is_anothers)?.is_empty() {
            true => Err(unsure(path, "is mapped for writing by another job too")),
            false => Ok(()),
        }
    }

    /// Gives a file that is to get a name back one that lasts meanwhile.
    fn set_aside(
        &mut self,
        id: FileId,
        paths: &[&Path],
        whereabouts: &mut Whereabouts,
    ) -> io::Result<()> {
        let is_in_place =
            paths.iter().all(|path| whereabouts.names.iter().any(|name| name == path));
        let Some(source) =
            whereabouts.any().filter(|_| !is_in_place && whereabouts.aside.is_none()).cloned()
        else {
            return Ok(());
        };
        let aside = self.aside(paths[0], id);
        present(fs::remove_file(&aside))?;
        let is_to_go = self.plan.names.get(&source).is_some_and(|name| name.was.id() != Some(id));
        let moved = fs::hard_link(&source, &aside)
            .or_else(|error| if is_to_go { fs::rename(&source, &aside) } else { Err(error) });
        moved.or_else(|_| copy(&source, &aside))?;
        whereabouts.aside = Some(aside.clone());
        match FileId::at(&aside)? {
            Some(copy) if self.aliases.newest(copy) != self.aliases.newest(id) => {
                self.aliases.add(self.place, id, copy)
            }
            _ => Ok(()),
        }
    }

    /// Removes what is in the way. Returns false for what has to stay.
    fn clear(
        &self,
        path: &Path,
        was: &Was,
        [staying, emptied]: [&BTreeSet<FileId>; 2],
    ) -> io::Result<bool> {
        let Some(found) = Found::in_place(path)? else { return Ok(true) };
        let open_parent = || path.parent().map_or(Ok(()), |parent| self.open_up(parent));
        match (was, found.kind) {
            (Was::Directory(..), Kind::Directory)
            | (Was::Pipe { .. }, Kind::Pipe)
            | (Was::Other, Kind::Other) => Ok(true),
            (_, Kind::Directory) => {
                // Python's cache is not followed, and is made again.
                let _ = fs::remove_dir_all(path.join("__pycache__"));
                open_parent().map(|()| fs::remove_dir(path).is_ok())
            }
            (Was::Absent, Kind::File(id)) if staying.contains(&self.aliases.newest(id)) => {
                Ok(false)
            }
            (Was::Absent, Kind::File(id)) if emptied.contains(&self.aliases.newest(id)) => {
                open_parent().and_then(|()| contents::remove_if_unused(path, self.is_in_use))
            }
            (Was::File { id, .. }, Kind::File(now))
                if self.aliases.newest(now) == self.aliases.newest(*id) =>
            {
                Ok(true)
            }
            (Was::Link(_), Kind::Link) if *was == Was::of(path, Some(found))? => Ok(true),
            _ => open_parent().and_then(|()| fs::remove_file(path)).map(|()| true),
        }
    }

    /// The job may have taken its own right to change a directory away.
    fn open_up(&self, directory: &Path) -> io::Result<()> {
        let mode = fs::metadata(directory)?.permissions().mode() & 0o7777;
        let is_shut = mode & 0o700 != 0o700 && self.plan.names.contains_key(directory);
        if is_shut { set_mode(directory, mode | 0o700) } else { Ok(()) }
    }

    fn make(&self, path: &Path, was: &Was, aside: Option<&Path>) -> io::Result<()> {
        if matches!(was, Was::Absent | Was::Other) || Found::in_place(path)?.is_some() {
            return Ok(());
        } else if path.ancestors().skip(1).any(Path::is_symlink) {
            return Err(io::Error::other("one of its directories is a symbolic link now"));
        }
        path.parent().map_or(Ok(()), |parent| self.open_up(parent))?;
        match (was, aside) {
            (Was::Directory(..), _) => fs::create_dir(path),
            (Was::Link(target), _) => symlink(target, path),
            (&Was::Pipe { mode }, _) => {
                Ok(rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(mode), 0)?)
            }
            (_, Some(aside)) => fs::hard_link(aside, path).or_else(|_| fs::rename(aside, path)),
            (_, None) => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Only those that the job has changed: the others may be another program's.
    fn restore_attributes(&self, path: &Path, id: FileId) -> io::Result<()> {
        let Some(altered) = self.plan.altered.get(&id) else { return Ok(()) };
        altered.before.restore(path, |aspect| altered.aspects.contains(&aspect))
    }

    /// For a name that is as it was.
    fn finish_name(&self, path: &Path, was: &Was) -> io::Result<()> {
        match was {
            Was::File { id, attributes } if self.aliases.is_a_copy(self.aliases.newest(*id)) => {
                attributes.give_to(path)?
            }
            Was::File { .. } => {}
            Was::Directory(id, attributes) if identity::of(path)? != Some(id.0) => {
                attributes.give_to(path)?
            }
            // The undo may have opened it up.
            Was::Directory(_, attributes) => attributes.restore(path, |_| false)?,
            Was::Absent | Was::Link(_) | Was::Pipe { .. } | Was::Other => {}
        }
        match was {
            Was::File { id, .. } | Was::Directory(id, _) => self.restore_attributes(path, *id),
            _ => Ok(()),
        }
    }

    /// Leaves the earlier incarnation a file that has no name.
    fn replace_by_copy(&mut self, id: FileId, names: &[&Path]) -> io::Result<()> {
        let links = Found::at(names[0])?.map_or(0, |found| found.links as usize);
        let mut names = Vec::from_iter(names.iter().map(PathBuf::from));
        if links > names.len() {
            let is_it = |path: &PathBuf| self.id_at(path).is_ok_and(|there| there == Some(id));
            let is_other = |path: &PathBuf| !names.contains(path) && is_it(path);
            let others = Vec::from_iter(self.search().filter(is_other).take(links - names.len()));
            names.extend(others);
        }
        // A copy would part it from a name that is not known. A fenced process can still write to a mapping.
        if links > names.len() {
            return match self.plan.files.get(&id).is_some_and(|contents| contents.is_mapped) {
                true => {
                    Err(io::Error::other("it has other names, and a lost process still maps it"))
                }
                false => Ok(()),
            };
        }
        let [draft, link] =
            ["copy", "link"].map(|kind| names[0].with_file_name(format!(".cmde-{kind}-{id}")));
        copy(&names[0], &draft)?;
        let new = FileId::at(&draft)?.ok_or(io::ErrorKind::NotFound)?;
        self.aliases.add(self.place, id, new)?;
        names[1..].iter().try_for_each(|name| {
            fs::hard_link(&draft, &link).and_then(|()| fs::rename(&link, name))
        })?;
        fs::rename(draft, &names[0])
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (source, copy) = (File::open(from)?, File::create(to)?);
    let metadata = source.metadata()?;
    copy.set_permissions(metadata.permissions())?;
    system::copy(&source, 0..metadata.len(), &copy, 0)?;
    copy.set_len(metadata.len())?;
    copy.set_modified(metadata.modified()?)?;
    Attributes::of(from, Found::of(&source)?).give_to(to)?;
    copy.sync_data()
}
