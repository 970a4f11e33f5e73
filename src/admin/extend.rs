//! Giving a job more time.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rungpu_linux::clock::since_boot;
use rungpu_linux::user;
use rungpu_runtime::config::Config;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::{Ledger, extensions, restrictions};
use rungpu_runtime::share::lease::limits::Limiter;
use rungpu_runtime::share::lease::rules::Restrictions;
use rungpu_runtime::text::{Quoted, Span};

use super::{choosing, notices};

pub struct MoreTime<'a> {
    pub name: &'a str,
    /// From now. `Duration::MAX` is forever.
    pub time: Duration,
    /// Whether the job is to have exactly that time, even if it has more now.
    pub may_shorten: bool,
}

pub struct Extended {
    pub name: String,
    pub time_left: Option<Duration>,
    /// Whether that is another time than it had.
    pub has_changed: bool,
    /// When idleness ends it, if its GPUs do no work from now on.
    pub idle_left: Option<Duration>,
}

pub fn extend(asked: &MoreTime, config: &Config) -> Result<Extended> {
    let ledger = Ledger::open()?;
    let entries = ledger.everyone()?;
    let mut found = choosing::named(&job::jobs(&entries), asked.name, config)?;
    found.retain(|job| !job.is_waiting());
    ensure!(
        !found.is_empty(),
        "{} is still waiting, so its time has not begun",
        Quoted(asked.name)
    );
    let job = choosing::only_one(found, asked.name, "")?;
    let restrictions = restrictions::read()?;
    ensure_not_booked(&job, asked.time, &restrictions)?;
    let limiter = Limiter::new(config, &restrictions);
    if !user::is_admin() {
        ensure_user_may(&job, asked, &limiter)?;
        ledger.require_access()?;
    }
    ensure_not_being_ended(&job)?;

    let before = limiter.limits_of(&job).times.first().map(|limit| limit.left);
    let mut until = since_boot().saturating_add(asked.time);
    let mut may_shorten = asked.may_shorten;
    let earlier = if user::is_admin() {
        limiter.roots_extension(&job)
    } else {
        limiter.users_extension(&job)
    };
    if let Some(earlier) = earlier.filter(|_| !asked.may_shorten) {
        until = until.max(earlier.until());
        // It would now also be for the GPUs that were attached since, and could shorten those.
        let covers_all = job.records().all(|record| record.terms.began <= earlier.granted());
        may_shorten = earlier.may_shorten() && covers_all;
    }
    extensions::grant(job.id(), until, may_shorten)?;
    // Whoever begins to end the job from now on sees the extension.
    ensure_not_being_ended(&job)?;
    // It is left from a command that was killed during the grace.
    notices::withdraw_notice(&job);
    ensure!(
        !job.leases().any(notices::has_notice),
        "{} has been told to end, and only root can take that back; ask your admin",
        Quoted(job.label())
    );

    let limiter = Limiter::new(config, &restrictions);
    let time_left = limiter.limits_of(&job).times.first().map(|limit| limit.left);
    Ok(Extended {
        name: job.label().into(),
        time_left,
        has_changed: asked.may_shorten || before.is_some_and(|before| before < asked.time),
        idle_left: limiter.idle_limit(&job, since_boot()).map(|limit| limit.left),
    })
}

fn ensure_not_being_ended(job: &Job) -> Result<()> {
    let name = Quoted(job.label());
    ensure!(!notices::is_being_ended(job), "{name} is being ended, so it is too late to extend it");
    Ok(())
}

fn ensure_not_booked(job: &Job, time: Duration, restrictions: &Restrictions) -> Result<()> {
    let devices = job.devices();
    for booking in &restrictions.bookings {
        let is_on_its_gpus = booking.overlaps.iter().any(|uuid| devices.contains(uuid));
        if !is_on_its_gpus || booking.is_for(job.owner()) || time <= booking.starts_in {
            continue;
        }
        let name = Quoted(job.label());
        let owner = &booking.owner;
        ensure!(
            !booking.has_begun(),
            "a GPU of {name} is booked for {owner} now, so it cannot be extended"
        );
        bail!(
            "a GPU of {name} is booked for {owner} in {}; give it less time than that",
            Span(booking.starts_in)
        );
    }
    Ok(())
}

fn ensure_user_may(job: &Job, asked: &MoreTime, limiter: &Limiter) -> Result<()> {
    let name = Quoted(job.label());
    ensure!(
        choosing::caller_may_extend(job),
        "you did not start {name} as yourself, so only root can extend it; ask your admin"
    );
    ensure!(!asked.may_shorten, "only root can shorten a job; `rungpuctl evict` ends one of yours");
    ensure!(
        asked.time != Duration::MAX,
        "only root can give a job forever; give it a time, such as 8h"
    );
    ensure!(
        limiter.roots_extension(job).is_none_or(|extension| !extension.may_shorten()),
        "root has set the time of {name}, so only root can change it; ask your admin"
    );
    let limits = limiter.limits_of(job);
    if let Some(quota) = limits.times.iter().find(|limit| limit.deadline.is_quotas) {
        // The time that a warning is yet to add is not the user's to take.
        let most = if quota.warning.is_some() {
            quota.left
        } else {
            quota.deadline.at.saturating_sub(since_boot())
        };
        ensure!(
            asked.time <= most,
            "the quota of {} is max-time = {}, so you can give {name} at most {} more; ask your \
             admin for longer",
            job.owner().name,
            Span(job.owner().allowance(limiter.config).time.unwrap_or(quota.allowed)),
            Span(most)
        );
    }
    Ok(())
}
