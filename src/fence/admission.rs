//! Which leases open which GPUs, and to whom. A member of the group can write any record, so this
//! checks each one as the allocator should have.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rungpu_linux::user;
use rungpu_runtime::driver::Host;
use rungpu_runtime::fence::Opening;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::request::Hold;
use rungpu_runtime::share::lease::Basis;
use rungpu_runtime::share::lease::ledger::Entry;
use rungpu_runtime::share::lease::rules::Restrictions;

/// It keeps one member from filling root's file.
const MAX_PER_USER: usize = 2048;

pub struct Admission<'a> {
    pub holders: &'a [Entry],
    pub before: &'a [Opening],
    /// `None` if they cannot be read.
    pub restrictions: Option<&'a Restrictions>,
    pub host: &'a Host,
    pub is_fence_up: bool,
    /// A job that is about to get that cgroup.
    pub to_confine: Option<(&'a Entry, &'a Path)>,
}

impl Admission<'_> {
    pub fn openings(&self) -> Vec<Opening> {
        let mut counts = BTreeMap::<u32, usize>::new();
        let mut openings = Vec::new();
        // A job that has been let through keeps its place.
        let mut holders = Vec::from_iter(self.holders);
        holders.sort_by_cached_key(|entry| self.earlier(entry).is_none());
        for entry in holders {
            let count = counts.entry(entry.uid).or_default();
            if *count < MAX_PER_USER
                && let Some(opening) = self.opening(entry)
            {
                *count += 1;
                openings.push(opening);
            }
        }
        openings.sort_by_key(|opening| (opening.token, opening.uid));
        openings
    }

    fn earlier(&self, entry: &Entry) -> Option<&Opening> {
        self.before.iter().find(|it| (it.token, it.uid) == (entry.token(), entry.uid))
    }

    /// What has been opened to a member for the run that their container has joined.
    fn of_its_run(&self, entry: &Entry) -> Option<&Opening> {
        self.before.iter().find(|it| it.token == entry.grant() && it.user == Some(entry.uid))
    }

    fn opening(&self, entry: &Entry) -> Option<Opening> {
        // That is also the hold of a job without a lease.
        if entry.hold() == Hold::Monitor {
            return None;
        }
        let earlier = self.earlier(entry);
        // The allocator goes by a record's name. So what cannot be checked stays as it was, for as
        // long as that name keeps the same GPUs from others.
        let unchanged = earlier.filter(|earlier| earlier.minors == entry.name.minors);
        if entry.record().is_none() {
            let is_taken = |uuid: &String| {
                self.host.device(uuid).is_some_and(|device| self.has_root_taken(entry, &device))
            };
            let mut opening = unchanged?.clone();
            opening.devices.retain(|uuid| !is_taken(uuid));
            return Some(opening);
        }
        let to_confine = self.to_confine.filter(|(job, _)| job.key() == entry.key());
        let cgroup = earlier.and_then(|it| it.cgroup.clone());
        let cgroup = cgroup.or(to_confine.map(|(_, cgroup)| cgroup.into()));
        // A directory service that is down must not lock a job out.
        let user = if self.is_fence_up {
            earlier.and_then(|it| it.user).or_else(|| user_of(entry))
        } else {
            None
        };
        if cgroup.is_none() && user.is_none() {
            return None;
        }

        let is_in = |opening: Option<&Opening>, uuid: &String| {
            opening.is_some_and(|opening| opening.devices.contains(uuid))
        };
        let is_admitted = |uuid: &String| match self.host.device(uuid) {
            Some(device) => {
                let was_open = is_in(earlier, uuid) || is_in(self.of_its_run(entry), uuid);
                self.admits(entry, &device, was_open)
            }
            None => is_in(unchanged, uuid),
        };
        let admitted = entry.devices().iter().filter(|uuid| is_admitted(uuid));
        let devices = Vec::from_iter(BTreeSet::from_iter(admitted.cloned()));
        let minors = entry.name.minors.clone();
        Some(Opening { token: entry.token(), uid: entry.uid, user, devices, minors, cgroup })
    }

    fn admits(&self, entry: &Entry, device: &Device, was_open: bool) -> bool {
        if entry.uid == 0 {
            return true;
        }
        // The allocator goes by the record's name and its units, so those must say the same.
        if !entry.names(device) || !entry.has_part_of(device.gpu.minor) {
            return false;
        }
        if was_open {
            // A drain lets a job finish, and no member's record shuts it out.
            return !self.has_root_taken(entry, device);
        }
        let Some(restrictions) = self.restrictions else { return false };
        let Some((written, _)) = written_at(entry) else { return false };
        let is_restricted = restrictions.of(device).is_some_and(|restriction| {
            !restriction.is_for(&entry.owner) && written.unsigned_abs() >= restriction.since
        });
        !is_restricted && !self.holders.iter().any(|other| self.has_it_first(other, entry, device))
    }

    /// Whether a lease of root's has the device, which was open for a member's `entry`.
    fn has_root_taken(&self, entry: &Entry, device: &Device) -> bool {
        let mut roots = self.holders.iter().filter(|other| other.uid == 0);
        let takes_it = |other: &Entry| {
            other.hold() == Hold::Exclusive
                && is_rival(other, entry, device)
                && !has_joined(other, entry)
        };
        entry.uid != 0 && roots.any(takes_it)
    }

    /// Whether `other` is a rival for the device, with the better claim.
    fn has_it_first(&self, other: &Entry, entry: &Entry, device: &Device) -> bool {
        let has_been_let_through = || {
            let related = device.overlapping();
            let has_it = |uuid: &String| related.iter().any(|it| it.uuid() == uuid);
            self.earlier(other).is_some_and(|opening| opening.devices.iter().any(has_it))
        };
        // A shared record that has not been let through may be of a start that is about to withdraw.
        let holds_it_alone = || {
            other.hold() == Hold::Exclusive
                && (other.uid == 0 || written_at(other) <= written_at(entry))
        };
        is_rival(other, entry, device) && (has_been_let_through() || holds_it_alone())
    }
}

/// Whether the two are of different owners, and cannot both have the device.
fn is_rival(other: &Entry, entry: &Entry, device: &Device) -> bool {
    other.hold().conflicts_with(entry.hold())
        && other.overlaps(device)
        && other.owner.key() != entry.owner.key()
}

/// A container has its run's owner, but the two names differ while a directory service is down. Since
/// a member can give a record anybody's token, this may only keep open what is open already.
fn has_joined(container: &Entry, run: &Entry) -> bool {
    container.token() != run.token() && container.grant() == run.token()
}

/// The user whose logins a lease lets through the fence. Root's word for that counts only where it has
/// seen the user itself, as with `sudo`.
fn user_of(entry: &Entry) -> Option<u32> {
    match (entry.uid, entry.owner.basis) {
        (0, Basis::User) => user::id(&entry.owner.name).filter(|uid| user::is_a_persons(*uid)),
        (0, _) => None,
        (uid, _) => Some(uid),
    }
}

/// In seconds and nanoseconds. Unlike the dates in a record, its writer cannot set this back.
fn written_at(entry: &Entry) -> Option<(i64, i64)> {
    let file = std::fs::symlink_metadata(entry.path()).ok()?;
    Some((file.ctime(), file.ctime_nsec()))
}
