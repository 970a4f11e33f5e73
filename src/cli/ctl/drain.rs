//! `rungpuctl drain`, `reserve` and `resume`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::cli::print;
use crate::config::Config;
use crate::driver::{Host, Refresh};
use crate::lease::{Closure, Closures};
use crate::linux::sys::unix_time;
use crate::request::DeviceList;
use crate::request::{parse_owner, parse_time};
use crate::select;
use crate::text::{self, OneLine};

#[derive(clap::Args)]
pub struct Gpus {
    /// Indexes, UUIDs or PCI bus ids with commas between them, or `all`
    gpus: String,
}

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    gpus: Gpus,
    /// Why, for `status` and for those who are refused
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(clap::Args)]
pub struct Reserve {
    #[command(flatten)]
    drain: Drain,
    /// The only owner whose jobs may start on them
    #[arg(long = "for", value_name = "OWNER", value_parser = parse_owner)]
    owner: String,
    /// For how long from now, such as 2d
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    time: Duration,
}

pub fn drain(args: &Drain, config: &Config) -> Result<()> {
    close(args, Closure::default(), config)
}

pub fn reserve(args: &Reserve, config: &Config) -> Result<()> {
    let until = Some(unix_time().saturating_add(args.time.as_secs()));
    close(
        &args.drain,
        Closure { owner: Some(args.owner.clone()), until, ..Closure::default() },
        config,
    )
}

fn close(args: &Drain, closure: Closure, config: &Config) -> Result<()> {
    ensure!(
        args.reason.as_ref().is_none_or(|reason| reason.chars().count() <= 200),
        "--reason is longer than 200 characters"
    );
    let closure = Closure { since: unix_time(), reason: args.reason.clone(), ..closure };
    let named = args.gpus.find(config, &[])?;
    Closures::change(|all| {
        for (name, uuid) in &named {
            // When the reservation ran out, the GPU would be back in use.
            let is_drained = all.get(uuid).is_some_and(|old| old.owner.is_none());
            ensure!(
                closure.owner.is_none() || !is_drained,
                "GPU {name} is drained; resume it before you reserve it"
            );
            all.insert(uuid.clone(), closure.clone());
        }
        Ok(())
    })?;
    let lines =
        named.iter().map(|(name, _)| format!("GPU {name} is {}.\n", OneLine(&closure.describe())));
    print(
        &(String::from_iter(lines)
            + "Jobs that are running there go on; `rungpuctl status` shows them.\n"),
    )
}

pub fn resume(args: &Gpus, config: &Config) -> Result<()> {
    let mut said = String::new();
    Closures::change(|all| {
        for (name, uuid) in args.find(config, &Vec::from_iter(all.keys().cloned()))? {
            match all.remove(&uuid) {
                Some(_) => said += &format!("GPU {name} is open to everybody again.\n"),
                None if args.gpus.trim().eq_ignore_ascii_case("all") => {}
                None => said += &format!("GPU {name} was neither drained nor reserved.\n"),
            }
        }
        Ok(())
    })?;
    print(&said)
}

impl Gpus {
    /// The name and the UUID of each. A GPU that needs repair may be lost, or among those that were
    /// `closed` and have since been taken out of the machine.
    fn find(&self, config: &Config, closed: &[String]) -> Result<Vec<(String, String)>> {
        let host = Host::load(config, Refresh::IfMigIsOn).or_else(|error| {
            Some(Host::last_known())
                .filter(|host| !host.gpus.is_empty() || !closed.is_empty())
                .ok_or(error)
        })?;
        let lost = host.missing.iter().filter_map(|gpu| gpu.uuid.clone());
        let name = |uuid: &String| {
            host.devices()
                .find(|device| device.uuid() == uuid)
                .map_or(uuid.clone(), |device| device.to_string())
        };
        let mut uuids = Vec::new();
        match DeviceList::parse("the list", &text::items(&self.gpus))? {
            DeviceList::All => uuids.extend(
                host.gpus
                    .iter()
                    .map(|gpu| gpu.uuid.clone())
                    .chain(lost)
                    .chain(closed.iter().cloned()),
            ),
            DeviceList::These(selectors) if selectors.is_empty() => bail!("the list names no GPU"),
            DeviceList::These(selectors) => {
                for selector in selectors {
                    match closed
                        .iter()
                        .find(|uuid| uuid.eq_ignore_ascii_case(&selector.to_string()))
                    {
                        Some(uuid) => uuids.push(uuid.clone()),
                        None => uuids.extend(select::uuids_even_if_lost(&[selector], &host)?),
                    }
                }
            }
        }
        Ok(uuids.into_iter().map(|uuid| (name(&uuid), uuid)).collect())
    }
}
