//! Asking the drivers what the host has. Where a filter of ours hides GPUs from us, root asks them.

use std::time::Duration;

use anyhow::Result;

use super::served::{first, served};
use crate::config::Config;
use crate::driver::{Host, Refresh};
use crate::fence::{self, Question};
use crate::gpu::{Usage, Vendor};
use crate::version::Version;

/// The GPUs and the driver of one vendor.
pub fn discover(vendor: Vendor, config: &Config, refresh: Refresh) -> Result<Host> {
    let make = super::of(vendor);
    let host = if !fence::may_hide_gpus() {
        make.discover(config, refresh)?
    } else if let Some(host) = make.known_to_root(config, refresh) {
        host
    } else {
        fence::ask(&Question::Host { vendor, refresh }, config.nvml_timeout)?
    };
    Ok(named_as_in(config, host))
}

/// What the devices with these UUIDs are doing now, in the same order.
pub fn usage(host: &Host, uuids: &[String], limit: Duration) -> Result<Vec<Usage>> {
    if fence::may_hide_gpus() {
        let question = Question::Usage { vendor: host.vendor, uuids: uuids.into(), limit };
        return fence::ask(&question, limit);
    }
    super::of(host.vendor).usage(host, uuids, limit)
}

/// The GPUs of every vendor that is served, as one host. It fails only if no driver answers.
pub fn discover_all(config: &Config, refresh: Refresh) -> Result<Host> {
    let (parts, failures) = those_that_answer(config, refresh)?;
    Ok(Host { failures, ..joined(parts, config) })
}

/// Each vendor's part of the host, with a warning for each driver that does not answer.
pub fn discover_each(config: &Config, refresh: Refresh) -> Result<Vec<Host>> {
    let (parts, failures) = those_that_answer(config, refresh)?;
    for failure in failures {
        log::warn!("{failure:#}");
    }
    Ok(parts)
}

/// What the drivers last said in this boot, however stale. It is only for showing.
pub fn last_known(config: &Config) -> Host {
    let known = served(config).into_iter().filter_map(|vendor| super::of(vendor).last_known());
    let mut host = joined(known.map(|part| named_as_in(config, part)).collect(), config);
    for gpu in &mut host.gpus {
        gpu.usage = Usage::default();
    }
    host
}

pub fn joined(parts: Vec<Host>, config: &Config) -> Host {
    let vendor = first(config);
    let mut parts = parts.into_iter();
    let mut whole = match parts.next() {
        Some(part) => Host { vendor, ..part },
        None => Host::new(vendor, Version::default()),
    };
    for part in parts {
        whole.cuda = whole.cuda.or(part.cuda);
        whole.shares_nodes |= part.shares_nodes;
        whole.gpus.extend(part.gpus);
        whole.missing.extend(part.missing);
        whole.libraries.extend(part.libraries);
        whole.files.extend(part.files);
    }
    whole
}

fn those_that_answer(config: &Config, refresh: Refresh) -> Result<(Vec<Host>, Vec<anyhow::Error>)> {
    let mut parts = Vec::new();
    let mut failures = Vec::new();
    for vendor in served(config) {
        match discover(vendor, config, refresh) {
            Ok(part) => parts.push(part),
            Err(error) => failures.push(error),
        }
    }
    if parts.is_empty() && !failures.is_empty() {
        return Err(failures.remove(0));
    }
    Ok((parts, failures))
}

fn named_as_in(config: &Config, mut host: Host) -> Host {
    let is_secondary = config.vendors.is_secondary(host.vendor);
    for gpu in &mut host.gpus {
        gpu.is_secondary = is_secondary;
    }
    for gpu in &mut host.missing {
        gpu.is_secondary = is_secondary;
    }
    host
}
