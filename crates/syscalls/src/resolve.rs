//! Finding where a caller's path leads, as the kernel is about to, and what that is called outside
//! the caller's container.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use nix::errno::Errno;

use crate::{Caller, Name};

/// Linux follows no more symbolic links than this.
const LINKS: usize = 40;

/// Each path is absolute, with no symbolic link among its directories.
#[derive(Debug, PartialEq)]
pub struct Route {
    /// The directories and symbolic links on the way.
    pub through: Vec<PathBuf>,
    /// Where it leads, or else the first name on the way that is missing.
    pub path: PathBuf,
    pub is_whole: bool,
}

struct Mount {
    device: Vec<u8>,
    /// The directory of the file system that is mounted, and where.
    root: PathBuf,
    point: PathBuf,
}

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// `mountinfo` writes a space, for one, as `\040`.
fn unescaped(word: &[u8]) -> PathBuf {
    let mut parts = word.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

fn mounts(mountinfo: impl AsRef<Path>) -> Vec<Mount> {
    let mount = |line: &[u8]| match line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
        [_, _, device, root, point, ..] => {
            Some(Mount { device: device.into(), root: unescaped(root), point: unescaped(point) })
        }
        _ => None,
    };
    let text = fs::read(mountinfo).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

impl Caller {
    /// The way to its root directory, if that is not ours.
    fn foreign_root(self) -> Option<PathBuf> {
        static OURS: LazyLock<Option<(u64, u64)>> = LazyLock::new(|| identity("/"));
        Some(self.path("root/")).filter(|root| identity(root) != *OURS)
    }

    /// Our name for what the caller knows by this absolute path. `None` if we have none, as for a
    /// container's own temporary files.
    pub fn outside(self, path: &Path) -> Option<PathBuf> {
        self.foreign_root().map_or(Some(path.into()), |root| self.translate(&root, path))
    }

    fn translate(self, root: &Path, path: &Path) -> Option<PathBuf> {
        // The file itself may be missing, or be mounted singly.
        let (known, inside) =
            path.ancestors().find_map(|known| Some((known, identity(under(root, known))?)))?;
        let rest = path.strip_prefix(known).ok()?;
        let is_it = |candidate: &PathBuf| identity(candidate) == Some(inside);
        let through_mounts = || {
            let theirs = mounts(self.path("mountinfo"));
            let holding = theirs.iter().filter(|mount| known.starts_with(&mount.point));
            let mount = holding.max_by_key(|mount| mount.point.as_os_str().len())?;
            let on_device = mount.root.join(known.strip_prefix(&mount.point).ok()?);
            let ours = mounts("/proc/self/mountinfo").into_iter();
            ours.filter(|ours| ours.device == mount.device)
                .filter_map(|ours| Some(ours.point.join(on_device.strip_prefix(&ours.root).ok()?)))
                .find(is_it)
        };
        let outside = Some(known.into()).filter(is_it).or_else(through_mounts)?;
        Some(outside.components().chain(rest.components()).collect())
    }

    /// Where `spelling`, from [`Self::spelling`], leads. `None` if we have no name for that.
    pub fn resolve(self, name: Name, spelling: &Path) -> io::Result<Option<Route>> {
        let start = match name.directory {
            _ if spelling.is_absolute() => "/".into(),
            libc::AT_FDCWD => fs::read_link(self.path("cwd"))?,
            descriptor => fs::read_link(self.path(format_args!("fd/{descriptor}")))?,
        };
        if !start.is_absolute() {
            return Ok(None);
        }
        let follows = name.follows || spelling.as_os_str().as_encoded_bytes().ends_with(b"/");
        let root = self.foreign_root();
        let route = self.walk(root.as_deref(), start, spelling, follows)?;
        let Some(root) = root else { return Ok(Some(route)) };
        let outside = |path: &PathBuf| self.translate(&root, path);
        let through = route.through.iter().filter_map(outside).collect();
        Ok(outside(&route.path).map(|path| Route { through, path, ..route }))
    }

    fn walk(
        self,
        root: Option<&Path>,
        mut path: PathBuf,
        spelling: &Path,
        follows: bool,
    ) -> io::Result<Route> {
        let is_empty = spelling.as_os_str().is_empty();
        let mut through = Vec::from_iter(path.ancestors().skip(is_empty.into()).map(PathBuf::from));
        let (mut left, mut links) = (spelling.to_path_buf(), 0);
        loop {
            let mut components = left.components();
            let Some(next) = components.next() else {
                return Ok(Route { through, path, is_whole: true });
            };
            let mut rest = components.as_path().to_path_buf();
            let is_last = rest.as_os_str().is_empty();
            match next {
                Component::RootDir => path = "/".into(),
                Component::ParentDir => _ = path.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name)
                    if path == Path::new("/proc") && (name == "self" || name == "thread-self") =>
                {
                    path.push(self.id().to_string())
                }
                Component::Normal(name) => {
                    path.push(name);
                    let place = root.filter(|_| !path.starts_with("/proc"));
                    let target = (follows || !is_last)
                        .then(|| fs::read_link(place.map_or(path.clone(), |to| under(to, &path))));
                    match target {
                        Some(Ok(_)) if links == LINKS => return Err(Errno::ELOOP.into()),
                        Some(Ok(target)) => {
                            through.push(path.clone());
                            path.pop();
                            rest = target.components().chain(rest.components()).collect();
                            links += 1;
                        }
                        _ if is_last => {}
                        Some(Err(error)) if error.raw_os_error() == Some(libc::EINVAL) => {
                            through.push(path.clone())
                        }
                        _ => return Ok(Route { through, path, is_whole: false }),
                    }
                }
            }
            left = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_path_leads_where_the_kernel_would_take_it() {
        let temporary = tempfile::tempdir().unwrap();
        let top = temporary.path().canonicalize().unwrap();
        fs::create_dir_all(top.join("a/b")).unwrap();
        std::os::unix::fs::symlink("a/b", top.join("short")).unwrap();
        let (directory, file) = (fs::File::open(&top).unwrap(), top.join("a/file"));
        let open = fs::File::create(&file).unwrap();
        let route = |spelling: &str, follows| {
            let name = Name { directory: directory.as_raw_fd(), address: 0, follows };
            let caller = Caller::new(std::process::id() as i32);
            caller.resolve(name, spelling.as_ref()).unwrap().unwrap()
        };
        let through_link = route("short/../new", true);
        assert_eq!((&through_link.path, through_link.is_whole), (&top.join("a/new"), true));
        assert!(
            ["short", "a", "a/b"].iter().all(|one| through_link.through.contains(&top.join(one)))
        );
        assert_eq!(route("short", false).path, top.join("short"));
        assert_eq!(route("short/", false).path, top.join("a/b"));
        let broken = route("a/none/file", true);
        assert_eq!((broken.path, broken.is_whole), (top.join("a/none"), false));
        assert_eq!(route(&format!("/dev/fd/{}", open.as_raw_fd()), true).path, file);
        assert_eq!(unescaped(br"/my\040files"), Path::new("/my files"));
    }
}
