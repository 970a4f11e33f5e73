//! The names of the users who have jobs. Root remembers them, so that a job keeps its owner while a
//! directory service is down.

use std::collections::{BTreeMap, BTreeSet};

use rungpu_linux::user;
use serde::{Deserialize, Serialize};

use super::json::{self, Format};
use super::places::USER_NAMES;

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Remembered {
    by_uid: BTreeMap<u32, String>,
}

impl Format for Remembered {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4 << 20;
}

/// A user who has never had a name goes by their number.
pub fn user_name(uid: u32) -> String {
    let remembered = || json::read::<Remembered>(USER_NAMES).ok()?.by_uid.remove(&uid);
    user::name(uid).or_else(remembered).unwrap_or_else(|| uid.to_string())
}

pub fn has_user_name(uid: u32) -> bool {
    user_name(uid) != uid.to_string()
}

/// The caller has [`Lock::Lasting`](super::Lock::Lasting).
pub fn remember_user_names(uids: &BTreeSet<u32>) {
    let before: Remembered = json::read(USER_NAMES).unwrap_or_default();
    let mut now = before.clone();
    for &uid in uids.iter().filter(|uid| **uid != 0) {
        now.by_uid.extend(user::name(uid).map(|name| (uid, name)));
    }
    if now != before
        && let Err(error) = json::write(USER_NAMES, &now)
    {
        log::debug!("{error:#}");
    }
}
