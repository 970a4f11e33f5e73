//! What the processes without a lease mean for a request.

use anyhow::Result;

use super::Resolved;
use crate::gpu::Device;
use crate::logging::TO_USER;
use crate::request::Hold;
use crate::share::allocated_by::AllocatedBy;
use crate::share::lease::job;
use crate::share::lease::ledger::Ledger;
use crate::share::lease::rules::{Outside, Want};
use crate::share::lease::wait::View;
use crate::share::outside::{self, Outsider, Readings};

/// The most processes of one GPU that a message names.
const MAX_NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Regard {
    /// The driver is not asked.
    None,
    /// It starts beside them, and is told.
    Tell,
    KeepApart,
}

impl Resolved {
    pub(super) fn regard_for_outsiders(&self, want: &Want, View { host, config }: View) -> Regard {
        let shares_by_name = want.hold != Hold::Exclusive && want.count.is_none();
        // Where GPUs have their nodes in common, the driver's pids are not the host's either.
        let is_ours_to_judge = self.start.allocated_by == AllocatedBy::Rungpu && !host.shares_nodes;
        if shares_by_name || want.hold == Hold::Monitor || !is_ours_to_judge {
            return Regard::None;
        }
        let asked_to_wait = self.selection.wait.is_some_and(|wait| !wait.0.is_zero());
        match config.allocator.avoid_busy {
            Some(false) => Regard::None,
            // On a workstation, a refusal would only keep its one user from their one GPU.
            None if host.devices().count() == 1 && !asked_to_wait => Regard::Tell,
            Some(true) | None => Regard::KeepApart,
        }
    }
}

/// Who is on the request's candidates, as far as the driver has been asked.
pub fn in_the_way<'a>(
    want: &Want<'a>,
    readings: &Readings,
    regard: Regard,
) -> Result<Vec<Outside<'a>>> {
    let known = want.candidates.iter().filter_map(|device| Some((*device, readings.of(device)?)));
    let used = Vec::from_iter(known.filter(|(_, (usage, _))| !usage.processes.is_empty()));
    if used.is_empty() || regard == Regard::None {
        return Ok(Vec::new());
    }
    let entries = Ledger::open_to_read()?.holders()?;
    let jobs = job::jobs(&entries);
    let mut found = Vec::new();
    for (device, (usage, asked)) in used {
        let outsiders = outside::on(&device, usage, asked, &jobs);
        if outsiders.is_empty() {
            continue;
        }
        let is_own = |outsider: &Outsider| {
            outsider.owner.is_a_user() && outsider.owner.key() == want.owner.key()
        };
        let is_in_the_way = if want.share.is_some() {
            true
        } else if want.count.is_some() {
            outside::occupy(&outsiders)
        } else {
            outside::occupy(outsiders.iter().filter(|outsider| !is_own(outsider)))
        };
        found.push(Outside {
            device,
            memory: outsiders.iter().filter_map(|it| it.memory).fold(0, u64::saturating_add),
            is_in_the_way: is_in_the_way && regard == Regard::KeepApart,
            who: describe(outsiders),
        });
    }
    Ok(found)
}

pub fn warn_of_company(want: &Want, granted: &[Device]) {
    for Outside { device, who, .. } in want.outside.iter().filter(|it| granted.contains(&it.device))
    {
        log::warn!(target: TO_USER, "GPU {device} is also used without a lease, by {who}");
    }
}

fn describe(mut outsiders: Vec<Outsider>) -> String {
    outsiders.sort_by_key(|outsider| std::cmp::Reverse(outsider.memory));
    let mut names = Vec::from_iter(outsiders.iter().take(MAX_NAMED).map(Outsider::to_string));
    if outsiders.len() > MAX_NAMED {
        names.push(format!("{} more", outsiders.len() - MAX_NAMED));
    }
    names.join(" and ")
}
