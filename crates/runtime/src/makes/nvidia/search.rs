//! Looking for files in the driver root, while noting what the answer depends on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::tree::{Node, Tree};
use rungpu_linux::{file, ld_conf};
use rustix::fs::CWD;

use crate::config::{Config, SearchPaths};

/// What changes when a file is replaced or written, or a directory's entries do.
pub type Stamp = Option<(u64, u64, i64, i64)>;

pub fn stamp(path: &Path) -> Stamp {
    let file = fs::metadata(path).ok()?;
    Some((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()))
}

pub struct Search {
    tree: Tree,
    /// The driver root, without links.
    pub root: PathBuf,
    /// Where the config says to look.
    pub paths: SearchPaths,
    /// Host paths, each stamped before it was read.
    consulted: RefCell<BTreeMap<PathBuf, Stamp>>,
}

impl Search {
    pub fn new(config: &Config) -> Result<Self> {
        let root = &config.driver_root;
        let node = Node::at(CWD, root).with_context(|| {
            format!("cannot open {} (driver-root in rungpu's config)", root.display())
        })?;
        Ok(Self {
            root: node.host_path()?,
            tree: Tree::new(node),
            paths: config.search.clone(),
            consulted: RefCell::new([(root.to_owned(), stamp(root))].into()),
        })
    }

    /// Each start checks these. A missing name cannot appear without its directory changing, so it
    /// is left out where that is among them, and it is still missing now that both are stamped.
    pub fn consulted(self) -> Vec<(PathBuf, Stamp)> {
        let all = self.consulted.into_inner();
        let is_covered = |path: &Path| {
            path.parent().is_some_and(|dir| all.contains_key(dir))
                && path.symlink_metadata().is_err()
        };
        let needed = all.iter().filter(|(path, stamp)| stamp.is_some() || !is_covered(path));
        needed.map(|(path, stamp)| (path.clone(), *stamp)).collect()
    }

    /// A directory, as its path in the driver root without links, and the names in it.
    pub fn dir(&self, path: &Path) -> Option<(PathBuf, Vec<String>)> {
        let node = self.watch(path).filter(Node::is_dir)?;
        let mut names: Vec<String> = node.names().ok()?.collect();
        names.sort();
        Some((self.inside(&node.host_path().ok()?)?, names))
    }

    /// A regular file, and its path on the host without links.
    pub fn file(&self, path: &Path) -> Option<(Node, PathBuf)> {
        // One look at a directory covers all its names, but these change all the time.
        let is_busy = |dir: &&Path| ["/", "/etc"].iter().any(|busy| *dir == Path::new(busy));
        self.watch(path.parent().filter(|dir| !is_busy(dir)).unwrap_or(path));
        let node = self.tree.resolve(path).ok()?.filter(|node| node.kind().is_file())?;
        let real = node.host_path().ok()?;
        self.note(real.parent()?.to_owned());
        Some((node, real))
    }

    pub fn read(&self, path: &Path, limit: usize) -> Option<Vec<u8>> {
        self.watch(path)?.read(limit).ok()
    }

    /// The paths that `pattern` stands for. Those of its names that have no wildcard may not exist.
    pub fn matching(&self, pattern: &Path) -> Vec<PathBuf> {
        pattern.iter().fold(vec![PathBuf::new()], |dirs, part| {
            let wild = part.to_str().filter(|part| part.contains(['*', '?', '[']));
            let Some(glob) = wild.and_then(|part| glob::Pattern::new(part).ok()) else {
                return dirs.iter().map(|dir| dir.join(part)).collect();
            };
            let children = |dir: &PathBuf| {
                let names = self.dir(dir).into_iter().flat_map(|(_, names)| names);
                Vec::from_iter(names.filter(|name| glob.matches(name)).map(|name| dir.join(name)))
            };
            dirs.iter().flat_map(children).collect()
        })
    }

    /// Reads a file that is the host's, and not the driver root's.
    pub fn read_outside(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        self.note(path.to_owned());
        file::read(path, limit).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The same for what is in a directory.
    pub fn list_outside(&self, dir: &Path) -> Vec<PathBuf> {
        self.note(dir.to_owned());
        file::names(dir).iter().map(|name| dir.join(name)).collect()
    }

    /// The path on the host, without links, of a path in the driver root.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        self.tree.resolve(path).ok()??.host_path().ok()
    }

    /// The path in the driver root of a path on the host.
    pub fn inside(&self, real: &Path) -> Option<PathBuf> {
        Some(Path::new("/").join(real.strip_prefix(&self.root).ok()?))
    }

    /// Notes `path`, or the directory in which it or an ancestor would appear.
    fn watch(&self, path: &Path) -> Option<Node> {
        let resolve = |path| self.tree.resolve(path).ok().flatten();
        let (depth, node) =
            path.ancestors().enumerate().find_map(|(n, p)| Some((n, resolve(p)?)))?;
        let real = node.host_path().ok()?;
        // Busy directories such as /run and /etc change all the time: note the missing name.
        match depth.checked_sub(1).and_then(|n| path.ancestors().nth(n)?.file_name()) {
            Some(missing) => self.note(real.join(missing)),
            None => self.note(real),
        }
        (depth == 0).then_some(node)
    }

    /// Makes the answer depend on a path of the host.
    pub fn note(&self, real: PathBuf) {
        self.consulted.borrow_mut().entry(real).or_insert_with_key(|path| stamp(path));
    }
}

impl ld_conf::Files for Search {
    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        self.read(path, ld_conf::MAX_SIZE)
    }

    fn list(&self, directory: &Path) -> Vec<String> {
        self.dir(directory).map(|(_, names)| names).unwrap_or_default()
    }
}
