//! Whom a lease is charged to.

use std::{env, fmt, fs};

use rungpu_linux::user;
use serde::{Deserialize, Serialize};

use crate::config::{Allowance, Config};
use crate::typed::Owners;
use crate::{state, text};

/// Whom the leases of `rungpuctl selftest` are charged to.
pub const SELFTEST: &str = "selftest";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Owner {
    pub name: String,
    pub basis: Basis,
}

/// How we know the owner.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// They started the job, as themselves or through `sudo`.
    User,
    /// Their client has asked Docker for it.
    Found,
    /// Only a variable or a label says so.
    Declared,
    /// It is a namespace of Kubernetes, to which quotas do not apply.
    Namespace,
    Unknown,
}

impl Default for Owner {
    fn default() -> Self {
        Self { name: "unknown".into(), basis: Basis::Unknown }
    }
}

impl Owner {
    pub fn user(uid: u32) -> Self {
        Self { name: state::user_name(uid), basis: Basis::User }
    }

    /// The owner of a record whose file belongs to `uid`. Only root's word is taken for it.
    pub(super) fn of_file(uid: u32, stated: Option<&Self>) -> Self {
        let is_roots = uid == 0 || user::is_unmapped(uid);
        if is_roots { stated.cloned().unwrap_or_default() } else { Self::user(uid) }
    }

    /// What the leases of one owner have in common.
    pub fn key(&self) -> String {
        match self.basis {
            Basis::Namespace => format!("namespace/{}", self.name),
            _ => self.name.to_lowercase(),
        }
    }

    /// Whether a person who types `name` means this owner.
    pub fn is_called(&self, name: &str) -> bool {
        self.name.to_lowercase() == name.trim().to_lowercase()
    }

    /// Whether we know it to be one of the host's users, and do not only take somebody's word.
    pub fn is_a_user(&self) -> bool {
        matches!(self.basis, Basis::User | Basis::Found)
    }

    pub fn is_among(&self, stored: &str) -> bool {
        is_listed(&self.name, stored)
    }

    pub fn allowance(&self, config: &Config) -> Allowance {
        if self.basis == Basis::Namespace {
            Allowance::default()
        } else {
            config.allowance_for(&self.name)
        }
    }
}

/// Whether the owners of a reservation, as it stores them, include the one with this name.
pub fn is_listed(name: &str, stored: &str) -> bool {
    // An earlier release took the whole text for one name.
    stored.to_lowercase() == name.to_lowercase() || Owners::stored(stored).include(name)
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let note = if self.basis == Basis::Declared { " (declared)" } else { "" };
        write!(f, "{}{note}", self.name)
    }
}

/// The ordinary user who has logged in and become root.
pub fn behind_sudo() -> Option<String> {
    let is_ordinary = |uid: &u32| ![0, u32::MAX].contains(uid);
    let named = env::var("SUDO_USER").ok().filter(|name| !name.is_empty() && name != "root");
    // Podman passes few variables to a runtime, but the kernel remembers who logged in.
    let uid = || env::var("SUDO_UID").or_else(|_| fs::read_to_string("/proc/self/loginuid")).ok();
    named.or_else(|| text::number(uid()?.trim()).filter(is_ordinary).map(state::user_name))
}

/// The person who has run this command, through `sudo` or not.
pub fn who_asks() -> String {
    let us = rustix::process::geteuid();
    let login = if us.is_root() { behind_sudo() } else { None };
    login.unwrap_or_else(|| state::user_name(us.as_raw()))
}
