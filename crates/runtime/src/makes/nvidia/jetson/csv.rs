//! The lines of the CSV files in which a Jetson lists its driver: `lib, /usr/sbin/nvidia-smi`.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::text::{self, Quoted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    /// `dev`
    Node,
    /// `dir`
    Directory,
    /// `lib` and `sym`. The files do not keep the two apart, so what is on the disk decides.
    File,
}

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub kind: Type,
    /// An absolute path, which may have wildcards.
    pub pattern: PathBuf,
}

/// An entry or an error for each line that is neither blank nor a comment.
pub fn parse(bytes: &[u8]) -> Vec<Result<Entry>> {
    let text = text::decode(bytes);
    let lines = (1..).zip(text.lines().map(str::trim));
    let filled = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    filled.map(|(number, line)| entry(line).with_context(|| format!("line {number}"))).collect()
}

fn entry(line: &str) -> Result<Entry> {
    let (kind, path) = line.split_once(',').context("it has no comma between a type and a path")?;
    let kind = match kind.trim() {
        "dev" => Type::Node,
        "dir" => Type::Directory,
        "lib" | "sym" => Type::File,
        other => bail!("the type {} is not dev, dir, lib or sym", Quoted(other)),
    };
    let (shown, path) = (Quoted(path.trim()), Path::new(path.trim()));
    let goes_up = path.components().any(|part| part == Component::ParentDir);
    ensure!(
        path.is_absolute() && path.parent().is_some() && !goes_up,
        "{shown} is not the absolute path of a file or directory, without `..`"
    );
    ensure!(kind != Type::Node || path.starts_with("/dev"), "the device {shown} is not in /dev");
    glob::Pattern::new(&path.to_string_lossy())
        .with_context(|| format!("{shown} has a mistake in its wildcards"))?;
    Ok(Entry { kind, pattern: path.components().collect() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::select;

    #[test]
    fn a_bad_line_is_named_and_spoils_no_other() {
        for (line, why) in [
            ("/usr/lib/libcuda.so", "no comma"),
            ("file, /usr/lib/libcuda.so", "the type \"file\""),
            ("lib,", "absolute"),
            ("lib, libcuda.so", "absolute"),
            ("dir, /", "absolute"),
            ("lib, /usr/../etc/shadow", "without `..`"),
            ("dev, /etc/shadow", "not in /dev"),
            ("lib, /usr/lib/lib[", "wildcards"),
        ] {
            let parsed = parse(format!("# A comment\n{line}\ndir, /opt/a,b\n").as_bytes());
            let error = format!("{:#}", parsed[0].as_ref().unwrap_err());
            assert!(error.starts_with("line 2: ") && error.contains(why), "{error}");
            assert_eq!(parsed[1].as_ref().unwrap().pattern, Path::new("/opt/a,b"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_layout_of_a_file_makes_no_difference(
            mark in select(&["", "\u{feff}"][..]),
            ending in select(&["\n", "\r\n"][..]),
            lines in prop::collection::vec(
                (
                    select(&[("dev", Type::Node), ("dir", Type::Directory), ("lib", Type::File), ("sym", Type::File)][..]),
                    "(/[a-z][a-z0-9_.,-]{0,8}\\*?){1,4}",
                    "[ \t]{0,3}",
                    select(&["", " ", "# dev, /dev/mem", "  #"][..]),
                ),
                0..8,
            ),
        ) {
            let (mut text, mut expected) = (String::from(mark), Vec::new());
            for ((name, kind), path, pad, filler) in lines {
                text += &format!("{pad}{name}{pad},{pad}//dev{path}{pad}{ending}{filler}{ending}");
                expected.push(Entry { kind, pattern: format!("/dev{path}").into() });
            }
            let parsed = parse(text.trim_end().as_bytes()).into_iter().map(Result::unwrap);
            prop_assert_eq!(Vec::from_iter(parsed), expected);
        }

        #[test]
        fn whatever_is_taken_stays_beneath_the_root(text in "((lib|dev|x)?[ ,]{0,2}[/.a\u{0}*]{0,8}\r?\n){0,6}") {
            for Entry { pattern, .. } in parse(text.as_bytes()).into_iter().flatten() {
                let mut parts = pattern.components();
                prop_assert_eq!(parts.next(), Some(Component::RootDir));
                prop_assert!(parts.all(|part| matches!(part, Component::Normal(_))));
                prop_assert!(pattern.file_name().is_some());
            }
        }
    }
}
