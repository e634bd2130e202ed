//! A private directory as part of an image.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use cmde_protocol::store::ChunkHash;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use serde::{Deserialize, Serialize};

/// So many fit in a few chunks of a manifest.
const ITEMS: usize = 200_000;
/// A file that changed this shortly before it was read may change again under the same time.
const TIME_GRAIN_S: i64 = 2;

/// Each directory comes before what is in it.
#[derive(Default, Serialize, Deserialize)]
pub struct Tree(Vec<Item>);

#[derive(Serialize, Deserialize)]
struct Item {
    path: OsString,
    mode: u32,
    modified: (i64, i64),
    kind: Kind,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Directory,
    File(Vec<ChunkHash>),
    /// Another name of the item at this place.
    SameAs(usize),
    Link(OsString),
    Fifo,
}

/// The chunks that files had at the last image, by inode, length and time of change.
#[derive(Default)]
pub struct Known(HashMap<(u64, u64, i64, i64), Vec<ChunkHash>>);

impl Tree {
    pub fn chunks(&self) -> impl Iterator<Item = ChunkHash> {
        fn of(kind: &Kind) -> &[ChunkHash] {
            if let Kind::File(chunks) = kind { chunks } else { &[] }
        }
        self.0.iter().map(|item| &item.kind).flat_map(of).copied()
    }

    /// To be called while the rank is stopped. `take` is given each chunk, without its bytes if the
    /// last image had it. Writes through a mapping leave no trace, so `open` inodes are always read.
    pub fn read(
        root: &Path,
        known: &mut Known,
        open: &[u64],
        mut take: impl FnMut(ChunkHash, Option<Bytes>) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (mut before, mut places, mut items) =
            (std::mem::take(known), HashMap::new(), Vec::new());
        let now_s = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs() as i64);
        let mut contents = |path: &Path, metadata: &Metadata| {
            let key = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
            let is_open = open.contains(&metadata.ino());
            let chunks = match before.0.remove(&key).filter(|_| !is_open) {
                Some(chunks) => {
                    chunks.iter().try_for_each(|&hash| take(hash, None)).map(|()| chunks)
                }
                None => cmde_staging::chunks_of(File::open(path)?)
                    .map(|chunk| {
                        chunk.and_then(|(hash, bytes)| take(hash, Some(bytes)).map(|()| hash))
                    })
                    .collect(),
            }?;
            if !is_open && metadata.ctime() + TIME_GRAIN_S < now_s {
                known.0.insert(key, chunks.clone());
            }
            io::Result::Ok(chunks)
        };
        for entry in walkdir::WalkDir::new(root).min_depth(1) {
            let (entry, place) = (entry?, items.len());
            let (path, metadata) = (entry.path(), entry.metadata()?);
            let kind = match metadata.file_type() {
                _ if place == ITEMS => {
                    return Err(io::Error::other(format!("it has over {ITEMS} files")));
                }
                kind if kind.is_dir() => Kind::Directory,
                kind if kind.is_symlink() => Kind::Link(fs::read_link(path)?.into()),
                kind if kind.is_fifo() => Kind::Fifo,
                // A socket that nobody has open leads nowhere.
                kind if !kind.is_file() => continue,
                _ => match *places.entry(metadata.ino()).or_insert(place) {
                    first if first < place => Kind::SameAs(first),
                    _ => Kind::File(contents(path, &metadata)?),
                },
            };
            let path = path.strip_prefix(root).map_err(io::Error::other)?.into();
            let modified = (metadata.mtime(), metadata.mtime_nsec());
            items.push(Item { path, mode: metadata.mode() & 0o777, modified, kind });
        }
        Ok(Self(items))
    }

    /// Fills an empty directory. `next_chunk` gives those of [`Self::chunks`] in turn.
    pub fn write(
        &self,
        root: &Path,
        mut next_chunk: impl FnMut() -> io::Result<Bytes>,
    ) -> io::Result<()> {
        let real_root = root.canonicalize()?;
        for Item { path, kind, .. } in &self.0 {
            // Each is made afresh, in a directory that no link has led to.
            let full = real_root.join(path);
            let is_plain = |parent: &Path| parent.canonicalize().is_ok_and(|real| real == parent);
            if !cmde_protocol::staging::stays_inside(path.as_ref())
                || !full.parent().is_some_and(is_plain)
            {
                return Err(io::Error::other(format!("{} is outside it", path.display())));
            }
            match kind {
                Kind::Directory => fs::create_dir(full),
                Kind::File(chunks) => {
                    let mut file = File::create_new(full)?;
                    chunks.iter().try_for_each(|_| file.write_all(&next_chunk()?))
                }
                Kind::SameAs(place) => match self.0.get(*place) {
                    Some(Item { path, kind: Kind::File(_), .. }) => {
                        fs::hard_link(root.join(path), full)
                    }
                    _ => Err(io::ErrorKind::InvalidData.into()),
                },
                Kind::Link(target) => symlink(target, full),
                Kind::Fifo => Ok(rustix::fs::mknodat(CWD, full, FileType::Fifo, Mode::RUSR, 0)?),
            }?;
        }
        for Item { path, mode, modified: (tv_sec, tv_nsec), kind } in self.0.iter().rev() {
            let (path, time) = (root.join(path), Timespec { tv_sec: *tv_sec, tv_nsec: *tv_nsec });
            let times = Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            if !matches!(kind, Kind::Link(_)) {
                fs::set_permissions(path, Permissions::from_mode(mode & 0o777))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_comes_back_with_its_links_modes_and_times() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (from, to) = (from.path(), to.path());
        let large = Vec::from_iter((0..3_000_000u32).map(|number| (number / 7) as u8));
        fs::create_dir_all(from.join("deep/empty")).unwrap();
        fs::write(from.join("deep/large"), &large).unwrap();
        fs::set_permissions(from.join("deep/large"), Permissions::from_mode(0o750)).unwrap();
        fs::hard_link(from.join("deep/large"), from.join("twin")).unwrap();
        symlink("deep/nowhere", from.join("link")).unwrap();
        let mut store = HashMap::new();
        let keep = |hash, bytes: Option<Bytes>| {
            store.insert(hash, bytes.unwrap());
            Ok(())
        };
        let tree = Tree::read(from, &mut Known::default(), &[], keep).unwrap();
        let mut chunks = tree.chunks();
        tree.write(to, || Ok(store[&chunks.next().unwrap()].clone())).unwrap();
        let [old, new, twin] = [from.join("deep/large"), to.join("deep/large"), to.join("twin")]
            .map(|path| fs::metadata(path).unwrap());
        assert_eq!((new.mode(), new.modified().unwrap()), (old.mode(), old.modified().unwrap()));
        assert!(new.ino() == twin.ino() && fs::read(to.join("twin")).unwrap() == large);
        assert_eq!(fs::read_link(to.join("link")).unwrap(), Path::new("deep/nowhere"));
        assert!(to.join("deep/empty").is_dir());
    }

    #[test]
    fn nothing_is_written_through_a_link_or_above_the_top() {
        let top = tempfile::tempdir().unwrap();
        let item =
            |path: &str, kind| Item { path: path.into(), mode: 0o700, modified: (0, 0), kind };
        for (name, path) in [("a", "up/escaped"), ("b", "../escaped")] {
            fs::create_dir(top.path().join(name)).unwrap();
            let tree = Tree(vec![item("up", Kind::Link("..".into())), item(path, Kind::Directory)]);
            assert!(tree.write(&top.path().join(name), || unreachable!()).is_err());
            assert!(!top.path().join("escaped").exists());
        }
    }
}
