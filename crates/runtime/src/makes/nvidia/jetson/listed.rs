//! From the entries of CSV files to what this board has of them. All of it keeps its path.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rungpu_linux::elf::Abi;

use super::csv::{self, Entry, Type};
use crate::driver::{DriverFile, Kind, Library};
use crate::makes::nvidia::libraries;
use crate::makes::nvidia::search::Search;

/// A real one has 20 KiB.
const MAX_SIZE: usize = 1 << 20;

#[derive(Default)]
pub struct Listed {
    /// Patterns, since nodes are looked up at each start.
    pub nodes: Vec<PathBuf>,
    pub libraries: Vec<Library>,
    pub files: Vec<DriverFile>,
    /// The paths in the container that are provided for.
    taken: BTreeSet<PathBuf>,
    /// Whether the loader is not to be told of libraries.
    only_files: bool,
}

impl Listed {
    pub fn read(search: &Search, lists: &[PathBuf]) -> anyhow::Result<Self> {
        Self::default().with(search, lists)
    }

    /// What `lists` have beyond these. Its libraries are files like any other.
    pub fn more(&self, search: &Search, lists: &[PathBuf]) -> anyhow::Result<Self> {
        Self { taken: self.taken.clone(), only_files: true, ..Self::default() }.with(search, lists)
    }

    fn with(mut self, search: &Search, lists: &[PathBuf]) -> anyhow::Result<Self> {
        for list in lists {
            for entry in csv::parse(&search.read_outside(list, MAX_SIZE)?) {
                match entry {
                    Ok(entry) => self.add(search, entry),
                    Err(error) => log::warn!("skipping a line of {}: {error:#}", list.display()),
                }
            }
        }
        Ok(self)
    }

    /// One list serves several boards, so each lacks some of the entries.
    fn add(&mut self, search: &Search, Entry { kind, pattern }: Entry) {
        if kind == Type::Node {
            return self.nodes.push(pattern);
        }
        for path in search.matching(&pattern) {
            let added = match kind {
                Type::Directory => self.directory(search, &path),
                _ => self.file(search, &path).or_else(|| self.link_to_directory(search, &path)),
            };
            if added.is_none() {
                log::debug!("skipping {}, which this board lacks", path.display());
            }
        }
    }

    fn directory(&mut self, search: &Search, path: &Path) -> Option<()> {
        search.dir(path)?;
        self.push(DriverFile::in_place(path, search.on_host(path)?));
        Some(())
    }

    fn link_to_directory(&mut self, search: &Search, path: &Path) -> Option<()> {
        let target = link_target(search, path, search.dir(path)?.0)?;
        let link = DriverFile::in_place(path, search.on_host(path)?);
        self.push(DriverFile { kind: Kind::LinkToDir, points_to: Some(target), ..link });
        Some(())
    }

    /// A link brings the file at its end, and leads straight there: the steps between may not be
    /// listed.
    fn file(&mut self, search: &Search, path: &Path) -> Option<()> {
        let (_, real) = search.file(path)?;
        let target = link_target(search, path, search.inside(&real)?);
        let place = target.as_deref().unwrap_or(path);
        match self.new_library(search, place) {
            Some(library) => {
                self.taken.extend([place.to_owned(), place.with_file_name(&library.soname)]);
                self.libraries.push(Library { home: place.parent().map(Into::into), ..library });
            }
            None => self.push(DriverFile::in_place(place, real.clone())),
        }
        if target.is_some() {
            self.push(DriverFile { points_to: target, ..DriverFile::in_place(path, real) });
        }
        Some(())
    }

    fn new_library(&self, search: &Search, path: &Path) -> Option<Library> {
        let library = libraries::read(search, path).filter(|_| !self.only_files)?;
        // A position-independent program looks like a library inside.
        let fits = library.abi == Abi::NATIVE && library.name.contains(".so");
        let is_known = self.libraries.iter().any(|old| old.soname == library.soname);
        (fits && !is_known).then_some(library)
    }

    fn push(&mut self, file: DriverFile) {
        if self.taken.insert(file.name.clone()) {
            self.files.push(file);
        }
    }
}

/// `real`, which is `path` without any link, if the last name in `path` is a link.
fn link_target(search: &Search, path: &Path, real: PathBuf) -> Option<PathBuf> {
    let dir = search.inside(&search.on_host(path.parent()?)?)?;
    (dir.join(path.file_name()?) != real).then_some(real)
}
