//! The runtime's `update`: its command line, and the resources that it reads.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rungpu_linux::device_filter::Rule;

use super::json::{self, Json};
use super::{config, runtime};

/// The name of stdin in the place of a file, to runc and crun alike.
pub const STDIN: &str = "-";

/// An update that takes its resources from a file.
#[derive(Debug, PartialEq)]
pub struct Update {
    /// The container's id.
    pub id: OsString,
    pub file: PathBuf,
    /// Which of the arguments name the file, with their flag.
    pub file_arguments: Range<usize>,
}

impl Update {
    /// `command` is the place of the word `update` among `args`.
    pub fn scan(args: &[OsString], command: usize) -> Option<Self> {
        let mut id = None;
        let mut resources = None;
        let mut rest = args.iter().map(OsString::as_os_str).enumerate().skip(command + 1);
        while let Some((start, arg)) = rest.next() {
            let Some((name, attached)) = flag(arg) else {
                id = Some(arg);
                continue;
            };
            match name {
                "help" | "h" => return None,
                // It is `--`.
                "" => continue,
                _ => {}
            }
            // Every other flag of this command takes a value.
            let (last, value) = match attached {
                Some(value) => (start, value),
                None => rest.next()?,
            };
            if is_resources(name) {
                resources = Some((value, start..last + 1));
            }
        }
        let (file, file_arguments) = resources?;
        Some(Self { id: id?.into(), file: file.into(), file_arguments })
    }
}

/// crun takes any start of a flag's name.
fn is_resources(name: &str) -> bool {
    "resources".starts_with(name)
}

/// crun also takes `-rFILE`.
fn flag(arg: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let usual = runtime::flag(arg);
    match arg.as_bytes().strip_prefix(b"-r") {
        Some(file) if !usual.is_some_and(|(name, _)| is_resources(name)) => {
            Some(("r", Some(OsStr::from_bytes(file))))
        }
        _ => usual,
    }
}

/// The device rules among `resources`, or `None` if there is no such list.
pub fn device_rules(resources: &str) -> Option<Vec<Rule>> {
    let resources = Json::parse(resources).ok()?;
    Some(resources.get("devices")?.children().iter().map(config::rule).collect())
}

/// Takes that list out, and leaves the rest of the text as it is.
pub fn remove_device_rules(resources: &mut String) {
    let is_devices = |member: &Json| member.key().eq_ignore_ascii_case("devices");
    // A key may stand twice.
    while json::remove(resources, "", is_devices).is_some() {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn only_an_update_from_a_file_is_of_interest() {
        for line in ["update --memory 1g c", "update -r f --help c", "update -r f", "update c -r"] {
            assert_eq!(Update::scan(&words(line), 0), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_last_file_and_the_id_are_found_in_any_spelling(
            flag in "--?(r|res|resources)[ =]|-r",
            file in "-|/[a-z=]{1,5}",
            before in "(--memory 1g |--cpu-quota -1 |--pids-limit=5 |-r /old )*",
            after in "( --cpu-share 2| --memory=-r)*( --)?",
        ) {
            let args = words(&format!("--root /r update {before}{flag}{file}{after} c"));
            let update = Update::scan(&args, 2).unwrap();
            prop_assert_eq!(&args[update.file_arguments], words(&format!("{flag}{file}")));
            prop_assert_eq!(update.file, PathBuf::from(file));
            prop_assert_eq!(update.id, "c");
        }

        #[test]
        fn only_the_list_of_devices_is_removed(
            members in prop::sample::subsequence(
                vec![r#""devices":[{}]"#, r#""x":{"devices":1.50}"#, r#""Devices":[]"#, r#""y":2"#],
                0..=4,
            ),
        ) {
            let mut text = format!("{{{}}}", members.join(","));
            remove_device_rules(&mut text);
            let others = Vec::from_iter(members.into_iter().filter(|member| !member.contains('[')));
            prop_assert_eq!(text, format!("{{{}}}", others.join(",")));
        }
    }
}
