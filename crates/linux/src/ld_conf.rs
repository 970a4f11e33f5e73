//! `/etc/ld.so.conf` and the files that it includes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::text;

pub const PATH: &str = "/etc/ld.so.conf";
/// What that file says in every distribution.
pub const USUAL: &[u8] = b"include /etc/ld.so.conf.d/*.conf\n";
/// The largest file that is read.
pub const MAX_SIZE: usize = 64 << 10;
/// The most names that are taken from all included directories together.
pub const MAX_NAMES: usize = 2048;
const MAX_FILES: usize = 256;
const MAX_DIRECTORIES: usize = 256;
const MAX_PATH: usize = 512;

/// Where the files come from. One that cannot be read is passed over, as `ldconfig` does.
pub trait Files {
    fn read(&self, path: &Path) -> Option<Vec<u8>>;
    fn list(&self, directory: &Path) -> Vec<String>;
}

/// The library directories that the configuration names, in order of precedence.
pub fn directories(files: &impl Files) -> Vec<PathBuf> {
    let mut walk =
        Walk { files, seen: HashSet::new(), patterns: 0, names: 0, directories: Vec::new() };
    walk.file(PATH.into());
    walk.directories
}

struct Walk<'a, F> {
    files: &'a F,
    seen: HashSet<PathBuf>,
    patterns: usize,
    names: usize,
    directories: Vec<PathBuf>,
}

impl<F: Files> Walk<'_, F> {
    fn file(&mut self, path: PathBuf) {
        if self.seen.len() >= MAX_FILES || !self.seen.insert(path.clone()) {
            return;
        }
        let bytes = self.files.read(&path).unwrap_or_default();
        for line in text::decode(&bytes).lines() {
            if self.directories.len() >= MAX_DIRECTORIES {
                return;
            }
            let line = line.split('#').next().unwrap_or_default().trim();
            match line.split_once([' ', '\t']) {
                Some(("include", patterns)) => {
                    for pattern in patterns.split_whitespace() {
                        self.include(&path, pattern);
                    }
                }
                _ if line.starts_with('/') && line.len() <= MAX_PATH => {
                    // `/dir=libc6` once gave the type of the libraries in it.
                    let directory = line.split('=').next().unwrap_or_default().trim_end();
                    self.directories.push(Path::new(directory).components().collect());
                }
                _ => {}
            }
        }
    }

    fn include(&mut self, from: &Path, pattern: &str) {
        self.patterns += 1;
        if self.patterns > MAX_FILES || pattern.len() > MAX_PATH {
            return;
        }
        let pattern = from.with_file_name(pattern);
        let (Some(directory), Some(name)) = (pattern.parent(), pattern.file_name()) else {
            return;
        };
        let name = name.to_string_lossy();
        if !name.contains(['*', '?', '[']) {
            return self.file(pattern);
        }
        let (Ok(glob), true) = (glob::Pattern::new(&name), self.names < MAX_NAMES) else {
            return;
        };
        let mut names = self.files.list(directory);
        self.names += names.len();
        names.retain(|name| !name.starts_with('.') && glob.matches(name));
        names.sort();
        for name in names {
            self.file(directory.join(name));
        }
    }
}

#[cfg(any(test, fuzzing))]
impl Files for std::collections::BTreeMap<&str, &[u8]> {
    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        self.get(path.to_str()?).map(|bytes| bytes.to_vec())
    }

    fn list(&self, directory: &Path) -> Vec<String> {
        let inside = |path| Path::new(path).strip_prefix(directory).ok()?.to_str();
        self.keys().rev().filter_map(inside).map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    fn walk(files: &[(&str, &str)]) -> Vec<PathBuf> {
        let files: BTreeMap<_, _> = files.iter().map(|f| (f.0, f.1.as_bytes())).collect();
        directories(&files)
    }

    #[test]
    fn includes_are_sorted_relative_and_read_once() {
        let found = walk(&[
            (PATH, "/first\ninclude\tld.so.conf.d/*.conf\n/last=libc6\nhwcap 0 nosegneg"),
            ("/etc/ld.so.conf.d/b.conf", "/b\ninclude /etc/ld.so.conf"),
            ("/etc/ld.so.conf.d/a.conf", "/a with blanks"),
            ("/etc/ld.so.conf.d/.hidden.conf", "/no"),
            ("/etc/ld.so.conf.d/c.conf.bak", "/no"),
        ]);
        assert_eq!(found, ["/first", "/a with blanks", "/b", "/last"].map(PathBuf::from));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn blanks_comments_and_line_ends_change_nothing(
            lines in prop::collection::vec(
                ("[ \t]*", "(/[a-z]{1,4}){1,3}", "/?[ \t]*(#.*)?\r?\n+"),
                0..8,
            ),
            mark in "\u{feff}?",
        ) {
            let text: String = lines.iter().map(|(a, dir, b)| format!("{a}{dir}{b}")).collect();
            let expected: Vec<PathBuf> = lines.iter().map(|line| line.1.clone().into()).collect();
            prop_assert_eq!(walk(&[(PATH, &(mark + &text))]), expected);
        }

        #[test]
        fn any_text_gives_absolute_directories(
            text in "(include |/|\\.\\.|\\*|\\[|etc|a|\n|.){0,40}",
        ) {
            let found = walk(&[(PATH, &text), ("/etc/a", &text)]);
            prop_assert!(found.iter().all(|directory| directory.is_absolute()));
        }
    }
}
