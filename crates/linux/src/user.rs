//! Users and groups, and who we are running as.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs};

use nix::unistd::{Group, User};

use crate::{file, text};

/// Whether we are not the host's root. A rootless engine is root in its own user namespace.
pub fn is_rootless() -> bool {
    /// The kernel gives the first user namespace this fixed number.
    const FIRST: u64 = 0xEFFF_FFFD;
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        !rustix::process::geteuid().is_root()
            || fs::metadata("/proc/self/ns/user").is_ok_and(|ns| ns.ino() != FIRST)
    });
    *ANSWER
}

/// Whether we administer this system. The root of a system container does, though it is rootless.
pub fn is_admin() -> bool {
    !is_rootless()
        || rustix::process::geteuid().is_root()
            && fs::metadata("/").is_ok_and(|root| root.uid() == 0)
}

/// Who we are to the host. A rootless engine maps its user to root in a user namespace.
pub fn host_uid() -> u32 {
    let uid = rustix::process::geteuid().as_raw();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outside = |line: &str| match Vec::from_iter(
        line.split_whitespace().filter_map(text::number::<u32>),
    )[..]
    {
        [inside, outside, size] => {
            uid.checked_sub(inside).filter(|n| *n < size).map(|n| outside + n)
        }
        _ => None,
    };
    map.lines().find_map(outside).unwrap_or(uid)
}

/// `None` if the user has none, or a directory service is down.
pub fn name(uid: u32) -> Option<String> {
    thread_local!(static KNOWN: RefCell<BTreeMap<u32, Option<String>>> = RefCell::default());
    let look_up = || Some(User::from_uid(uid.into()).ok()??.name);
    KNOWN.with_borrow_mut(|known| known.entry(uid).or_insert_with(look_up).clone())
}

pub fn id(name: &str) -> Option<u32> {
    Some(User::from_name(name).ok()??.uid.as_raw())
}

/// What the system says of a user's or a group's name. A directory service that is down may give
/// either of the last two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup {
    Found,
    Missing,
    Failed,
}

impl Lookup {
    fn of<T>(answer: &nix::Result<Option<T>>) -> Self {
        match answer {
            Ok(Some(_)) => Self::Found,
            // The C library may report a name that it does not find as one of these errors.
            Ok(None) | Err(nix::Error::ENOENT | nix::Error::ESRCH) => Self::Missing,
            Err(_) => Self::Failed,
        }
    }
}

pub fn look_up_user(name: &str) -> Lookup {
    briefly_kept(Question::User(name.into()), || Lookup::of(&user_named(name)))
}

pub fn look_up_group(name: &str) -> Lookup {
    briefly_kept(Question::Group(name.into()), || Lookup::of(&Group::from_name(name)))
}

fn user_named(name: &str) -> nix::Result<Option<User>> {
    match User::from_name(name) {
        Ok(Some(user)) => Ok(Some(user)),
        _ => User::from_name(&name.to_lowercase()),
    }
}

pub fn is_in_group(name: &str, group: &str) -> bool {
    let is_member = || {
        let user = user_named(name).ok()??;
        let groups = nix::unistd::getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?;
        Some(groups.contains(&group_id(group)?.into()))
    };
    let look_up = || if is_member() == Some(true) { Lookup::Found } else { Lookup::Missing };
    briefly_kept(Question::Member { name: name.into(), group: group.into() }, look_up)
        == Lookup::Found
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Question {
    User(String),
    Group(String),
    Member { name: String, group: String },
}

/// One decision asks the same many times, and a directory service is slow. A waiter lives for hours,
/// so an answer is kept only briefly.
fn briefly_kept(question: Question, look_up: impl FnOnce() -> Lookup) -> Lookup {
    const KEPT_FOR: Duration = Duration::from_secs(1);
    thread_local!(static KNOWN: RefCell<BTreeMap<Question, (Lookup, Instant)>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        known.retain(|_, (_, answered)| answered.elapsed() < KEPT_FOR);
        known.entry(question).or_insert_with(|| (look_up(), Instant::now())).0
    })
}

pub fn group_id(name: &str) -> Option<u32> {
    Some(Group::from_name(name).ok()??.gid.as_raw())
}

/// A rootless user's `~/.config`.
pub fn own_config_dir() -> Option<PathBuf> {
    let base = xdg_config_home().or_else(|| Some(directory_in("HOME")?.join(".config")))?;
    (!is_admin()).then_some(base)
}

pub fn xdg_config_home() -> Option<PathBuf> {
    directory_in("XDG_CONFIG_HOME")
}

fn directory_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute())
}

/// Where the engines that this user runs have their config.
pub fn config_dir() -> PathBuf {
    own_config_dir().unwrap_or_else(|| "/etc".into())
}

/// Those that distributions and systemd keep for root, services and `nobody`.
pub const SYSTEM_IDS: [RangeInclusive<u32>; 2] = [0..=999, 61184..=65535];

pub fn is_a_persons(uid: u32) -> bool {
    !SYSTEM_IDS.iter().any(|ids| ids.contains(&uid))
}

/// The further ids that `/etc/subuid` gives users, for their user namespaces.
pub struct SubordinateIds(String);

impl SubordinateIds {
    pub fn read() -> Self {
        Self(file::read_text("/etc/subuid", 16 << 20).unwrap_or_default())
    }

    pub fn of(&self, uid: u32) -> Vec<RangeInclusive<u32>> {
        let names = [name(uid), Some(uid.to_string())];
        let range = |line: &str| {
            let [owner, first, count] = Vec::from_iter(line.trim().split(':')).try_into().ok()?;
            let first: u32 = text::number(first)?;
            let last = first.checked_add(text::number::<u32>(count)?.checked_sub(1)?)?;
            names.iter().flatten().any(|name| name == owner).then_some(first..=last)
        };
        self.0.lines().filter_map(range).collect()
    }
}

/// Whether the id is what our user namespace shows for everybody outside it, root included.
pub fn is_unmapped(uid: u32) -> bool {
    uid == 65534 && is_rootless()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_user_has_the_ids_of_their_own_sound_lines(
            (first, count) in (any::<u32>(), any::<u32>()),
            other in "[#a-q:0-3 ]{0,12}",
        ) {
            let ids = SubordinateIds(format!("{other}\n4567:{first}:{count}\r\n4568:5:5"));
            let last = count.checked_sub(1).and_then(|more| first.checked_add(more));
            prop_assert_eq!(ids.of(4567), Vec::from_iter(last.map(|last| first..=last)));
        }
    }
}
