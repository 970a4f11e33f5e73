//! The warning for an owner that nobody here is called.

use std::fs;
use std::ops::Range;

use rungpu_linux::user::{self, Lookup};

use super::lease::SELFTEST;
use crate::config::Config;
use crate::logging::TO_USER;
use crate::text::{self, Quoted};

/// The ids that distributions give to people.
const PEOPLE: Range<u32> = 1000..60000;

/// A slip of the finger would make a new owner, with a quota of its own and nobody to warn.
pub fn warn_if_nobody(name: &str, config: &Config) {
    let lowercase = name.to_lowercase();
    let is_in_quota = config.quota_names().any(|listed| listed.to_lowercase() == lowercase);
    if is_in_quota || name == SELFTEST || user::look_up_user(name) == Lookup::Found {
        return;
    }
    // A directory service may take long to list its users, so only the local ones are offered.
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let known = accounts.lines().filter_map(person).chain(config.quota_names());
    let advice = match text::nearest(name, known) {
        Some(nearest) => format!("; did you mean {}?", Quoted(nearest)),
        None => String::new(),
    };
    log::warn!(
        target: TO_USER,
        "the owner {} is no user of this host and is in no quota{advice}",
        Quoted(name)
    );
}

fn person(account: &str) -> Option<&str> {
    let mut fields = account.split(':');
    let name = fields.next()?;
    let uid = text::number(fields.nth(1)?)?;
    PEOPLE.contains(&uid).then_some(name)
}
