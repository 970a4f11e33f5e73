//! What must be true after each step. Each function compares the real programs with the model.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Instant;

use serde_json::Value;

use super::accounts::{Clock, ROUNDING};
use super::driver::{Driver, outsiders_owner, report};
use super::operation::{Asker, Gpus, Limit, Name, WHOLE, all_gpus};
use super::queue::{Choice, WaitsFor};
use super::rules::Model;

/// A rule that does not hold.
#[derive(Debug)]
pub struct Broken {
    pub rule: &'static str,
    pub detail: String,
}

pub type Checked = Result<(), Broken>;

macro_rules! ensure {
    ($holds:expr, $rule:expr, $($detail:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::model::checks::Broken { rule: $rule, detail: format!($($detail)+) });
        }
    }};
}
pub(super) use ensure;

/// The GPUs of a container or a command that must be running.
pub fn look(driver: &mut Driver, name: Name) -> Result<Gpus, Broken> {
    let seen = driver.look(name);
    ensure!(seen.is_some(), "nothing ends which no rule ends", "{name} has ended");
    Ok(seen.unwrap())
}

/// A suspended one would not answer. [`leases`] shows that it is still there.
fn awake(model: &Model) -> impl Iterator<Item = Name> {
    let running = model.holders.keys().chain(model.commands.keys()).copied();
    let running = running.chain(model.gpus.iter().filter_map(|gpu| gpu.outsider));
    running.filter(|name| !model.is_suspended(*name))
}

/// `status` shows the warning of each job that the next `enforce` acts on for its quota.
pub fn warnings(model: &Model, status: &Value) -> Checked {
    for job in &model.warned {
        let is_its =
            |lease: &&Value| model.parts(*job).any(|(name, _)| lease["name"] == name.to_string());
        let is_shown =
            items(&status["leases"]).iter().filter(is_its).any(|it| !it["warning"].is_null());
        ensure!(is_shown, "a quota warns before it ends a job", "{job} has no warning");
    }
    Ok(())
}

pub fn nothing_else_has_ended(model: &Model, driver: &mut Driver) -> Checked {
    for name in awake(model) {
        look(driver, name)?;
    }
    Ok(())
}

/// All that should run does, and has the GPUs that it should have.
pub fn processes(model: &Model, driver: &mut Driver) -> Checked {
    for name in awake(model) {
        let seen = look(driver, name)?;
        let expected = model.gpus_of(name);
        let rule = "a container can open the GPUs that it was given, and no others";
        ensure!(seen == expected, rule, "{name} can open {seen:?}, and not {expected:?}");
    }
    Ok(())
}

/// A waiter that was evicted has failed, and has told its user why.
pub fn dismissal(driver: &mut Driver, name: Name) -> Checked {
    let waiter = driver.process(name);
    let code = waiter.exit_code();
    let said = waiter.stderr();
    let is_right = code == Some(1) && said.contains("has evicted it");
    ensure!(
        is_right,
        "an evicted waiter says why",
        "{name} exited with {code:?}, and said: {said}"
    );
    Ok(())
}

/// The ledger has the GPUs that [`processes`] expects each container to open.
pub fn leases(model: &Model, driver: &Driver, status: &Value) -> Checked {
    let mut listed = BTreeMap::<String, Gpus>::new();
    for lease in items(&status["leases"]).iter().filter(|lease| lease["hold"] != "outside") {
        listed.entry(text(&lease["name"])).or_default().extend(gpus(driver, &lease["uuids"]));
    }
    let mut expected = BTreeMap::new();
    for (name, holder) in &model.holders {
        let mut gpus = holder.gpus();
        for (_, container) in model.parts(*name).filter(|(_, it)| holder.is_run && !it.is_run) {
            gpus = &gpus - &container.gpus();
        }
        if !gpus.is_empty() {
            expected.insert(name.to_string(), gpus);
        }
    }
    let rule = "the ledger has exactly what each holder can open";
    ensure!(listed == expected, rule, "`status` has {listed:?}, and not {expected:?}");
    Ok(())
}

/// The queue has those whose processes are waiting, in their order.
pub fn queue(model: &Model, status: &Value) -> Checked {
    let listed = items(&status["queue"]).iter();
    let listed = Vec::from_iter(listed.map(|it| (text(&it["name"]), text(&it["waits_for"]))));
    let expected = Vec::from_iter(model.line_up().iter().map(|place| {
        let waits_for = match place.waits_for {
            WaitsFor::Gpus => "gpus",
            WaitsFor::Quota => "quota",
            WaitsFor::Drain => "drain",
        };
        (place.waiter.request.holder().to_string(), waits_for.to_owned())
    }));
    let rule = "the queue has exactly those that wait";
    ensure!(listed == expected, rule, "`status` has {listed:?}, and not {expected:?}");
    Ok(())
}

/// Nobody has gained anything beyond their quota. They may have been over it since it was lowered.
pub fn quotas(before: &Model, model: &Model, status: &Value) -> Checked {
    for owner in model.accounts.owners() {
        let old = before.usage(&owner);
        let new = model.usage(&owner);
        let total: u32 = new.values().sum();
        // A waiter may have been served by the settings of before this step.
        let is_broken = [before, model].iter().all(|settings| {
            let charged = model.with_settings_of(settings).charged(&owner);
            let has_gained = charged.iter().any(|(gpu, part)| old.get(gpu) < Some(part));
            has_gained && settings.is_over_quota(&owner, charged.values().sum())
        });
        ensure!(!is_broken, "no quota is broken", "{owner} now has {new:?}, in parts of {WHOLE}");

        let listed = rows_of(&status["owners"], &owner);
        let listed = Vec::from_iter(listed.iter().map(|row| number(&row["gpus"])));
        let expected = Vec::from_iter((total > 0).then(|| f64::from(total) / f64::from(WHOLE)));
        let rule = "`status` has what each owner holds";
        ensure!(listed == expected, rule, "{owner} has {listed:?} GPUs, and not {expected:?}");
    }
    Ok(())
}

/// No waiter that was served has taken a GPU that an earlier one was waiting for all along.
pub fn order(before: &Model, model: &Model, served: Name, gpus: &Gpus) -> Checked {
    let hold = before.waiter(served).request.hold();
    let now = model.line_up();
    for earlier in before.line_up().iter().take_while(|it| it.waiter.request.name != served) {
        let name = earlier.waiter.request.name;
        let Some(still) = now.iter().find(|it| it.waiter.request.name == name) else { continue };
        let is_kept = gpus.iter().any(|gpu| earlier.keeps(*gpu, hold) && still.keeps(*gpu, hold));
        ensure!(!is_kept, "waiters are served in order", "{served} got {gpus:?} before {name}");
    }
    Ok(())
}

/// A request that had a choice has left no GPU that it should have preferred.
pub fn preference(model: &Model, name: Name, choice: &Choice, got: &Gpus) -> Checked {
    let waiter = model.waiter(name);
    // A share takes an occupied GPU last, whatever else speaks for it.
    let has_occupied = choice.among.iter().any(|gpu| model.is_occupied(*gpu));
    if has_occupied || matches!(waiter.request.asker, Asker::Joiner { .. }) {
        return Ok(());
    }
    let rank = |gpu: &usize| model.rank(*gpu, &waiter.owner);
    let worst = got.iter().map(rank).max();
    let better = choice.among.difference(got).find(|gpu| Some(rank(gpu)) < worst);
    let rule = "GPUs that are reserved for the owner go first, and those booked for another last";
    ensure!(better.is_none(), rule, "{name} got {got:?}, and not {better:?}");
    Ok(())
}

/// Each lease has the time left that the earliest of its limits leaves it.
pub fn time_left(
    model: &Model,
    driver: &Driver,
    status: &Value,
    clock: &Clock,
    asked: Instant,
) -> Checked {
    const RULE: &str = "a lease's time limit is the earliest of its limits";
    for (name, holder) in &model.holders {
        for lease in items(&status["leases"]).iter().filter(|it| it["name"] == name.to_string()) {
            let mut timers = model.ending_timers(holder.job);
            for gpu in gpus(driver, &lease["uuids"]) {
                timers.extend(model.timers(*name, gpu));
            }
            let mut least = f64::INFINITY;
            let mut most = f64::INFINITY;
            for timer in timers {
                let limit = f64::from(timer.limit.seconds());
                let oldest = clock.during(timer.since.earliest).start().elapsed();
                let youngest = asked.duration_since(*clock.during(timer.since.latest).end());
                // The beginning of a slot is itself rounded down to a second.
                let early = if timer.limit == Limit::UntilSlot { 2.0 * ROUNDING } else { ROUNDING };
                least = least.min(limit - oldest.as_secs_f64() - early);
                most = most.min((limit - youngest.as_secs_f64()).max(0.0) + ROUNDING);
            }
            let listed = lease["time_left_seconds"].as_f64().unwrap_or(f64::INFINITY);
            let is_right = (least..=most).contains(&listed);
            ensure!(is_right, RULE, "{name} has {listed} s left, and not {least:.1} to {most:.1}");
        }
    }
    Ok(())
}

/// `usage` agrees with the model's accounts, and with `history`.
pub fn usage(model: &Model, driver: &Driver, clock: &Clock) -> Checked {
    let asked = Instant::now();
    let usage = report("usage")?;
    let history = report("history")?;
    let owners = model.accounts.owners();
    outsiders(model, driver, clock, &usage, &history)?;
    let mut rows = Vec::from_iter(items(&usage["owners"]).iter().map(|row| text(&row["owner"])));
    rows.retain(|owner| all_gpus().into_iter().all(|gpu| *owner != outsiders_owner(gpu)));
    let is_each_once = owners.iter().all(|owner| rows_of(&usage["owners"], owner).len() == 1);
    let rule = "`usage` has one row for each owner";
    ensure!(is_each_once && rows.len() == owners.len(), rule, "it has {rows:?} for {owners:?}");

    for owner in &owners {
        let row = rows_of(&usage["owners"], owner)[0];
        let jobs = model.accounts.jobs(owner);
        let rule = "`usage` counts each job once";
        ensure!(row["jobs"] == jobs.len(), rule, "{owner} has {} jobs for {jobs:?}", row["jobs"]);

        let bounds = |gpu: usize| model.accounts.seconds(owner, gpu, clock, asked);
        let least: f64 = all_gpus().into_iter().map(|gpu| *bounds(gpu).start()).sum();
        let most: f64 = all_gpus().into_iter().map(|gpu| *bounds(gpu).end()).sum();
        ensure_charged(&format!("`usage` charges {owner}"), seconds(row), least..=most)?;

        let lines = rows_of(&history["jobs"], owner);
        let in_history: f64 = lines.iter().map(|line| seconds(line)).sum();
        let has_ended = model.usage(owner).is_empty();
        let in_usage = if has_ended { seconds(row) } else { 0.0 }..=seconds(row);
        ensure_charged(&format!("`history` charges {owner}"), in_history, in_usage)?;

        for gpu in all_gpus().into_iter().filter(|_| has_ended) {
            let mut charges = Vec::new();
            for line in lines.iter().filter(|line| gpus(driver, &line["gpus"]).contains(&gpu)) {
                charges.push(seconds(line) / items(&line["gpus"]).len() as f64);
            }
            let is_missing = charges.is_empty() && model.accounts.has_had(owner, gpu);
            ensure!(!is_missing, CHARGES, "`history` does not say that {owner} had GPU {gpu}");
            let what = format!("for GPU {gpu}, `history` charges {owner}");
            ensure_charged(&what, charges.iter().sum(), bounds(gpu))?;
        }
    }
    let is_reboot = |line: &&Value| line["ended"] == "reboot";
    let rebooted = items(&history["jobs"]).iter().find(is_reboot);
    ensure!(rebooted.is_none(), "no job ends by a reboot that never was", "{rebooted:?}");
    Ok(())
}

/// Each process without a lease that `enforce` has seen is one job, and is charged once.
fn outsiders(
    model: &Model,
    driver: &Driver,
    clock: &Clock,
    usage: &Value,
    history: &Value,
) -> Checked {
    const RULE: &str = "a process without a lease is one job";
    for gpu in all_gpus() {
        let owner = outsiders_owner(gpu);
        let lines = rows_of(&history["jobs"], &owner);
        let mut jobs = 0..=0;
        let mut charge = 0.0..=0.0;
        for (name, outsider) in model.outsiders.iter().filter(|(_, it)| it.gpu == gpu) {
            let is_recorded = usize::from(outsider.recorded.is_some());
            let expected = if outsider.ended.is_some() { is_recorded..=1 } else { 0..=0 };
            let own = lines.iter().filter(|line| line["holder"] == driver.outsiders[name]).count();
            ensure!(expected.contains(&own), RULE, "`history` has {name} {own} times");

            let end = clock.during(outsider.ended.unwrap_or(model.step));
            let longest = *end.end() - *clock.during(outsider.began).start();
            let shortest = outsider.recorded.map(|step| *end.start() - *clock.during(step).end());
            let shortest = (shortest.unwrap_or_default().as_secs_f64() - ROUNDING).max(0.0);
            jobs = jobs.start() + is_recorded..=jobs.end() + 1;
            charge = charge.start() + shortest..=charge.end() + longest.as_secs_f64() + ROUNDING;
        }
        let row = rows_of(&usage["owners"], &owner).pop();
        let counted = row.map_or(0, |row| row["jobs"].as_u64().unwrap().try_into().unwrap());
        ensure!(jobs.contains(&counted), RULE, "`usage` has {counted} for GPU {gpu}, not {jobs:?}");
        ensure_charged(&format!("`usage` charges {owner}"), row.map_or(0.0, seconds), charge)?;
    }
    Ok(())
}

const CHARGES: &str = "each GPU of a job is charged once, for the time that the job had it";

fn ensure_charged(what: &str, seconds: f64, bounds: RangeInclusive<f64>) -> Checked {
    // Each figure is rounded to a millionth of an hour.
    let is_within = (bounds.start() - 0.2..=bounds.end() + 0.2).contains(&seconds);
    ensure!(is_within, CHARGES, "{what} {seconds:.1} s, and not {bounds:.1?}");
    Ok(())
}

fn seconds(row: &Value) -> f64 {
    number(&row["gpu_hours"]) * 3600.0
}

fn rows_of<'a>(list: &'a Value, owner: &str) -> Vec<&'a Value> {
    items(list).iter().filter(|row| text(&row["owner"]).eq_ignore_ascii_case(owner)).collect()
}

fn gpus(driver: &Driver, uuids: &Value) -> Gpus {
    items(uuids).iter().map(|uuid| driver.index_of(&text(uuid))).collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
