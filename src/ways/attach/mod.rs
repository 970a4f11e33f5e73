//! Giving GPUs to a running container, and taking them back.

mod loan;
mod running;

use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::sys::signals::Relay;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::request::{DeviceList, Policy, Selection, time_limit};
use rungpu_runtime::share::lease::ledger::Entry;
use rungpu_runtime::share::lease::ledger::ended::End;
use rungpu_runtime::start::served::Served;
use rungpu_runtime::start::{Resolved, Start};
use rungpu_runtime::state::Lock;
use rungpu_runtime::text::{Quoted, Span};
use rungpu_runtime::{makes, select};

use super::deactivate::{Withdrawal, deactivate};
use loan::Borrower;

pub use running::Running;

impl Running {
    /// Returns the UUIDs of the GPUs that are new to it.
    pub fn attach(&self, selection: &Selection, config: &Config) -> Result<Vec<String>> {
        self.give(selection, None, config)
    }

    /// Attaches GPUs while a command runs on the host. A GPU that several commands have asked for
    /// stays until the last of them has ended.
    pub fn lend(
        &self,
        selection: &Selection,
        command: &mut Command,
        config: &Config,
    ) -> Result<ExitStatus> {
        let borrower = Borrower::new()?;
        self.give(selection, Some(&borrower), config)?;
        let ended = Relay::spawn(command).and_then(|relay| relay.wait());
        if self.life.goes_on() {
            self.take_back_from(&borrower, config).context("the GPUs stay attached")?;
        }
        ended.with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// Takes away the GPUs in the list, and returns their UUIDs.
    pub fn detach(&self, list: &DeviceList, force: bool, config: &Config) -> Result<Vec<String>> {
        let _lock = Lock::Attach.take()?;
        self.target()?;
        let held = Served::devices_of(&self.life)?;
        let uuids = match list {
            DeviceList::All => held.clone(),
            DeviceList::These(selectors) => select::uuids_even_if_lost(
                selectors,
                &makes::discover_all(config, Refresh::Never)?,
            )?,
        };
        if let Some(other) = uuids.iter().find(|uuid| !held.contains(uuid)) {
            bail!("{} does not have {other} (see `rungpuctl status`)", Quoted(self.name()));
        }
        self.take(&Withdrawal { uuids: &uuids, force, end: End::DETACHED }, config)?;
        Ok(uuids)
    }

    /// For a limit: takes these GPUs from the container that has this lease, whatever uses them.
    pub fn take_back(lease: &Entry, uuids: &[String], reason: &str, config: &Config) -> Result<()> {
        let _lock = Lock::Attach.take()?;
        let record = lease.record().context("its record is damaged")?;
        let Some(running) = Self::with_life(&record.life)? else { return Ok(()) };
        let end = End { reason: Some(reason), ..End::DETACHED };
        running.take(&Withdrawal { uuids, force: true, end }, config)
    }

    fn give(
        &self,
        selection: &Selection,
        borrower: Option<&Borrower>,
        config: &Config,
    ) -> Result<Vec<String>> {
        ensure!(
            config.allocator.scheduler.is_none(),
            "a scheduler gives out this host's GPUs (scheduler in rungpu's config), so none can be \
             attached; start the container inside a job"
        );
        self.target()?;
        self.ensure_has_time()?;
        let mut new = Vec::new();
        // Until we have the lock, a command that ends can take away a GPU that we count on.
        loop {
            let resolved = self.resolve(selection.clone(), config)?;
            ensure!(
                !resolved.host.shares_nodes,
                "this host cannot keep GPUs apart, so it cannot give or take single ones"
            );
            let named = named_outright(&resolved)?;
            let asked = &resolved.selection;
            let is_all = asked.devices == DeviceList::All && !asked.assigns();
            let assignment = resolved.assign(self.life.clone())?;
            let granted = assignment.uuids.clone();

            let _lock = Lock::Attach.take()?;
            let held = Served::devices_of(&self.life)?;
            ensure!(
                granted.iter().all(|uuid| held.contains(uuid)),
                "its new GPUs were detached meanwhile"
            );
            let token = assignment.lease.as_ref().map(|lease| lease.token());
            if let Err(error) = self.target().and_then(|target| assignment.activate(&target, true))
            {
                self.undo(&granted, config);
                return Err(error);
            }
            loan::note(&self.life, token, if is_all { &held } else { &named }, borrower)?;
            new.extend(granted);
            if named.iter().all(|uuid| held.contains(uuid)) {
                if selection.time.is_some() && named.iter().any(|uuid| !new.contains(uuid)) {
                    log::warn!(
                        "--time is only for new GPUs; `rungpuctl extend` changes the others'"
                    );
                }
                return Ok(new);
            }
        }
    }

    /// Some of a failed attach may be in place, so its lease cannot simply be dropped.
    fn undo(&self, uuids: &[String], config: &Config) {
        let withdrawal = Withdrawal { uuids, force: false, end: End::DETACHED };
        if let Err(error) = self.take(&withdrawal, config) {
            log::warn!("the container keeps its lease: {error:#}");
        }
    }

    fn take_back_from(&self, borrower: &Borrower, config: &Config) -> Result<()> {
        let _lock = Lock::Attach.take()?;
        let uuids = loan::end(&self.life, borrower)?;
        self.take(&Withdrawal { uuids: &uuids, force: false, end: End::DETACHED }, config)
    }

    /// The caller has the lock.
    fn take(&self, withdrawal: &Withdrawal, config: &Config) -> Result<()> {
        let Some(served) = Served::with_life(&self.life)? else { return Ok(()) };
        if !served.devices().iter().any(|uuid| withdrawal.uuids.contains(uuid)) {
            return Ok(());
        }
        // A monitor must not get the nodes to compute with for the GPUs that it keeps.
        let own = Selection::read(DeviceList::NONE, "the list", &self.container.env);
        let hold = own.ok().and_then(|own| own.hold);
        let none = Selection { hold, ..Selection::new(DeviceList::NONE, "the list") };
        deactivate(&self.resolve(none, config)?, served, withdrawal, &self.target()?)
    }

    /// The container's own variables say which parts of the driver it gets.
    fn resolve(&self, selection: Selection, config: &Config) -> Result<Resolved> {
        // Root is asking, so it does not matter whose variables the host accepts.
        let policy = Policy { accept_env_when_unprivileged: true, ..config.policy.clone() };
        let usual = self.vendor.unwrap_or_else(|| makes::first(config));
        let (vendor, selection) = makes::for_list(selection, usual, config)?;
        self.ensure_takes(vendor)?;
        let request =
            makes::of(vendor).request_for(&self.container, selection, self.reading, &policy)?;
        Start::for_running(&self.container, self.addition(), request, config).resolve()
    }

    /// Nothing ends a container without GPUs, so one that is past its time would be ended for ours.
    fn ensure_has_time(&self) -> Result<()> {
        if let Ok(Some(limit)) = time_limit(&self.container.env)
            && self.life.age() >= limit
            && Served::devices_of(&self.life)?.is_empty()
        {
            bail!(
                "{} has run for longer than its RUNGPU_TIME of {}, so with a GPU it would be ended \
                 at once; restart it first",
                Quoted(self.name()),
                Span(limit)
            );
        }
        Ok(())
    }
}

/// The GPUs that the request names one by one, whether or not the container has them already.
fn named_outright(resolved: &Resolved) -> Result<Vec<String>> {
    let selection = &resolved.selection;
    if selection.assigns() || selection.devices == DeviceList::All {
        return Ok(Vec::new());
    }
    let devices = select::named(&selection.devices, selection.origin, &resolved.host)?;
    Ok(devices.iter().map(|device| device.uuid().into()).collect())
}
