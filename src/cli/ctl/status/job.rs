//! `rungpuctl status NAME`: what one job was given.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::limits::Source;
use rungpu_runtime::text::{OneLine, Quoted, Span};

use super::json::{lease, with};
use super::text::warning;
use crate::admin::history::History;
use crate::admin::status::Status;
use crate::admin::wording;
use crate::cli::ctl::{history, moment};
use crate::cli::output::{print, print_json};

pub fn show(status: &Status, name: &str, as_json: bool) -> Result<()> {
    let host = &status.facts.host;
    let leases = status.job_named(name)?;
    let Some(named) = leases.first() else { bail!("{}", whereabouts(status, name)?) };
    if let Some(index) = status.queue.iter().position(|waiter| std::ptr::eq(waiter, *named)) {
        bail!("{} has no GPUs yet: it is at place {} in the queue", Quoted(name), index + 1);
    }
    let files = named.driver_files(host);
    // What was attached to it counts, but not what the other containers of its run have.
    let mut own = leases.clone();
    own.retain(|other| other.entry.label() == named.entry.label() || named.entry.label() != name);
    if as_json {
        let uuids = Vec::from_iter(BTreeSet::from_iter(own.iter().flat_map(|it| &it.uuids)));
        let object = with(lease(named), "files", files);
        return print_json(&with(with(object, "count", uuids.len()), "uuids", uuids));
    }
    let label = OneLine(named.entry.label());
    let mut text =
        format!("{label} is {}, with the hold {}\n", named.state().name(), named.entry.hold_name());
    text += &format!("Id: {}\n", named.job.short_id());
    if let Some(first) = named.first_limit().filter(|limit| limit.source == Source::MaxIdle) {
        let why = wording::approaching(first);
        text += &format!("Time left unless it works: {} ({why})\n", Span(first.left));
    }
    if let Some(left) = named.time_left() {
        text += &format!("Time left: {}\n", Span(left));
    }
    if let Some(warning) = warning(named) {
        text += &format!("{}\n", OneLine(&warning));
    }
    for device in host.devices().filter(|device| own.iter().any(|lease| lease.names(device))) {
        text += &format!("GPU {device}: {} {}\n", device.model(), device.uuid());
    }
    for path in &files {
        text += &format!("{}\n", OneLine(path));
    }
    print(&text)
}

/// What has become of a job that holds no GPU.
fn whereabouts(status: &Status, name: &str) -> Result<String> {
    let shown = Quoted(name);
    let failure =
        status.facts.failures.iter().rfind(|failure| failure.name.as_deref() == Some(name));
    let last = History::open()?.last_named(name)?;
    Ok(match (last, failure) {
        (Some(line), _)
            if line.reason.is_some() || failure.is_none_or(|it| it.time <= line.end) =>
        {
            let when = moment::in_local_time(line.end);
            let why = history::why(&line).map(|why| format!(": {why}")).unwrap_or_default();
            let verb = if line.ended == Ending::Detached { "lost its GPUs" } else { "ended" };
            format!("{shown} {verb} on {when} ({}){why}", line.ended.name())
        }
        (_, Some(failure)) => format!(
            "{shown} failed to start on {}: {}",
            moment::in_local_time(failure.time),
            failure.message
        ),
        _ => format!(
            "no job with the name or id {shown} holds GPUs, or has held any (see `rungpuctl status`)"
        ),
    })
}
