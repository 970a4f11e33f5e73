//! A container joins a `rungpuctl run`. It gets a lease of its own on GPUs of that run, so that
//! they stay held until both have ended.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::ticket::{Granted, back_off};
use super::{bundle, refusal};
use crate::gpu::Device;
use crate::share::lease::ledger::{Draft, Entry, Lease, Ledger, Name, Phase, Role, new_token};
use crate::share::lease::rules::{Constraints, Unit, Want};

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The candidates of `want` are the run's. A count that is smaller than they are takes some that no
/// other such count has, and waits for them if need be.
pub fn join<'a>(
    ledger: &Ledger,
    run: &Lease,
    draft: &Draft,
    want: &Want<'a>,
    constraints: &Constraints,
) -> Result<Granted<'a>> {
    let part = want.count.filter(|count| *count < want.candidates.len());
    let began = Instant::now();
    loop {
        let siblings = if part.is_some() { dividers(ledger, run)? } else { Vec::new() };
        let mut free = Vec::from_iter(want.candidates.iter().map(Unit::of));
        free.retain(|unit| siblings.iter().all(|sibling| !sibling.units().contains(unit)));
        if part.is_some_and(|count| free.len() < count) {
            if began.elapsed() >= constraints.patience() {
                bail!(refusal::within_run(want, free.len(), &siblings));
            }
            std::thread::sleep(LOOK_EVERY);
            continue;
        }
        let devices = want.choose(&free, &[], constraints);
        let Some(phase) = draft.phase else { return Ok(Granted { devices, lease: None }) };
        if let Some(lease) = take(ledger, run, draft, phase, &devices, part.is_some())? {
            return Ok(Granted { devices, lease: Some(lease) });
        }
    }
}

/// `None` if a sibling has taken one of these devices at the same moment.
fn take(
    ledger: &Ledger,
    run: &Lease,
    draft: &Draft,
    phase: Phase,
    devices: &[Device],
    divides_run: bool,
) -> Result<Option<Lease>> {
    ledger.require_access()?;
    let mut record = run.record_for_joining(draft, devices);
    if divides_run {
        record.role = Role::JoinedWithCount;
    }
    let token = new_token(&run.owner(), run.terms().share.is_some())?;
    let name = Name::new(token, run.hold(), phase, &record.units);
    bundle::wait_until_free(ledger, &name)?;
    ledger.write(&name, &record)?;

    let is_rival = |sibling: &Entry| {
        sibling.token() != token && devices.iter().any(|device| sibling.names(device))
    };
    if divides_run && dividers(ledger, run)?.iter().any(is_rival) {
        ledger.remove(&name);
        back_off(token);
        return Ok(None);
    }
    // Whoever finds that lease ended from now on also finds ours.
    let has_ended = run.has_ended()?;
    if has_ended {
        ledger.remove(&name);
    }
    ensure!(
        !has_ended,
        "the `rungpuctl run` of RUNGPU_LEASE has ended; keep it running until the container has \
         started"
    );
    Ok(Some(Lease::new(ledger, name, record)))
}

/// The containers that have a part of the run's GPUs to themselves.
fn dividers(ledger: &Ledger, run: &Lease) -> Result<Vec<Entry>> {
    let owner = run.owner().key();
    let mut entries = ledger.entries(|name| !name.is_waiting() && name.hold == run.hold())?;
    entries.retain(|entry| {
        let divides = entry.record().is_some_and(|record| record.role == Role::JoinedWithCount);
        divides && entry.job_id() == run.token() && entry.owner.key() == owner
    });
    Ok(entries)
}
