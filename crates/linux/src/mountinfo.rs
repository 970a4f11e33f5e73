//! `/proc/<pid>/mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// The file system, as `major:minor`.
    pub device: String,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub fs_type: String,
    pub source: PathBuf,
    /// The file system's own options. For cgroup v1 they name the controllers.
    pub options: String,
}

/// The mounts that a process sees. One that has ended sees none.
pub fn of(pid: impl std::fmt::Display) -> Vec<Mount> {
    parse(&std::fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default()).collect()
}

pub fn parse(bytes: &[u8]) -> impl Iterator<Item = Mount> {
    bytes.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(2);
        let device = String::from_utf8_lossy(fields.next()?).into_owned();
        let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
        let mut fields = fields.skip_while(|field| field != b"-").skip(1);
        Some(Mount {
            device,
            root,
            point,
            fs_type: String::from_utf8_lossy(fields.next()?).into_owned(),
            source: unescape(fields.next()?),
            options: String::from_utf8_lossy(fields.next()?).into_owned(),
        })
    })
}

/// The kernel writes blanks and backslashes in a path as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        let byte;
        (byte, field) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn escaped_paths_come_back(
            path in "/[a-z0-7 \t\n\\\\-]*",
            tags in "( shared:1| master:2){0,2}",
        ) {
            let escape = |c: char| match c {
                ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", u32::from(c)),
                _ => c.to_string(),
            };
            let point: String = path.chars().map(escape).collect();
            let line = format!("41 36 0:37 / {point} rw{tags} - cgroup none rw,devices\n");
            let expected = Mount {
                device: "0:37".into(),
                root: "/".into(),
                point: path.into(),
                fs_type: "cgroup".into(),
                source: "none".into(),
                options: "rw,devices".into(),
            };
            prop_assert_eq!(parse(line.as_bytes()).collect::<Vec<_>>(), [expected]);
        }
    }
}
