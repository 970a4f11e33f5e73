//! Replacing what identifies a machine or a person with numbered placeholders.
//!
//! The same value always gets the same number, so a reader can still tell two GPUs apart.

use std::collections::HashMap;
use std::{env, fs};

use anyhow::Result;
use nix::unistd::{Uid, User};
use regex_lite::{Captures, Regex};
use rungpu_linux::file;
use rungpu_runtime::text;

/// Each is a placeholder's name, and a pattern whose second group is replaced.
const PATTERNS: [(&str, &str); 6] = [
    ("uuid", r"(?i)(\b(?:GPU|MIG)-)([0-9a-f]{4}[0-9a-f-]*)"),
    ("uuid", r"(?i)()([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"),
    // The tokens of leases, and the ids of containers.
    ("id", r"(?i)()([0-9a-f]{32,})"),
    // The id of a card, as AMD's tools print it.
    ("uuid", r"(?i)(\b0x|\b)([0-9a-f]{15,16})\b"),
    ("serial", r"(\b)([0-9]{13})\b"),
    // An account of a directory service is in no file that we could read.
    ("user", r"(/home/)([\w.@-]+)"),
];
/// Names that identify nobody, and without which the report could not be read.
const COMMON: [&str; 6] = ["amd", "gpu", "localhost", "nvidia", "root", "rungpu"];

pub struct Names {
    hosts: Vec<String>,
    users: Vec<String>,
}

impl Names {
    pub fn of_this_host() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let short = host.split('.').next().unwrap_or_default().to_owned();
        let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
        let is_person = |uid: &u32| *uid >= 1000 && *uid != 65534;
        let listed = passwd.lines().filter_map(|line| text::number(line.split(':').nth(2)?));
        let logged_in = file::names("/run/user").into_iter().filter_map(|uid| text::number(&uid));
        let uids = listed.chain(logged_in).filter(is_person).chain([Uid::current().as_raw()]);
        let users = uids.filter_map(|uid| Some(User::from_uid(uid.into()).ok()??.name));
        Self { hosts: vec![host, short], users: users.chain(env::var("SUDO_USER")).collect() }
    }
}

pub fn redact(text: &str, names: &Names) -> Result<String> {
    let mut numbers = HashMap::<&str, Vec<String>>::new();
    let mut placeholder = |kind, value: &str| {
        let (seen, value) = (numbers.entry(kind).or_default(), value.to_lowercase());
        // The start of a UUID stands for the same GPU as the whole.
        let is_same = |other: &String| match kind {
            "uuid" => other.starts_with(&value) || value.starts_with(other),
            _ => *other == value,
        };
        let index = seen.iter().position(is_same).unwrap_or(seen.len());
        seen.extend((index == seen.len()).then_some(value));
        format!("<{kind}-{}>", index + 1)
    };
    let mut patterns = Vec::from(PATTERNS.map(|(kind, pattern)| (kind, pattern.to_owned())));
    for (kind, names) in [("host", &names.hosts), ("user", &names.users)] {
        let names =
            names.iter().filter(|name| !name.is_empty() && !COMMON.contains(&name.as_str()));
        let mut names = Vec::from_iter(names.map(|name| regex_lite::escape(name)));
        names.sort_by_key(|name| std::cmp::Reverse(name.len()));
        // Compose joins names with `_`, which `\b` takes for a part of the word.
        let pattern = format!(r"(?i)(^|[^a-z0-9<])({})(?:\b|(_))", names.join("|"));
        patterns.extend((!names.is_empty()).then_some((kind, pattern)));
    }
    patterns.into_iter().try_fold(text.to_owned(), |text, (kind, pattern)| {
        let replace = |found: &Captures| {
            let [before, value, after] = [1, 2, 3].map(|n| found.get(n).map_or("", |m| m.as_str()));
            format!("{before}{}{after}", placeholder(kind, value))
        };
        Ok(Regex::new(&pattern)?.replace_all(&text, replace).into_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(text: &str) -> String {
        let hosts = vec!["lab-7.example.org".into(), "lab-7".into()];
        redact(text, &Names { hosts, users: vec!["ana".into(), "nvidia".into()] }).unwrap()
    }

    #[test]
    fn each_value_keeps_its_number() {
        let uuid = "5d3c91e7-6b1f-4c8e-a2d4-70e3c95b8a00";
        assert_eq!(
            redacted(&format!("GPU-{uuid} MIG-00ff GPU-5D3C91E7 {uuid} 1320321012345")),
            "GPU-<uuid-1> MIG-<uuid-2> GPU-<uuid-1> <uuid-1> <serial-1>"
        );
    }

    #[test]
    fn names_are_replaced_as_whole_words() {
        assert_eq!(
            redacted(
                "ana@lab-7.example.org: /home/ana /home/u17/x Ana_web_1 banana nvidia-smi lab-7"
            ),
            "<user-1>@<host-1>: /home/<user-1> /home/<user-2>/x <user-1>_web_1 banana nvidia-smi <host-2>"
        );
    }
}
