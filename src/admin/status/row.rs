//! A GPU or a MIG device, with who is on it.

use std::collections::BTreeMap;

use rungpu_linux::clock::since_boot;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::request::Hold;
use rungpu_runtime::select;
use rungpu_runtime::share::lease::rules::{Booking, Restriction, Turn};
use rungpu_runtime::share::outside::{self, Outsider};

use super::states::{GpuState, LeaseState};
use super::{Listed, Status};

pub struct Row<'a> {
    pub device: Device<'a>,
    pub holders: Vec<&'a Listed<'a>>,
    pub outsiders: Vec<Outsider>,
    /// The first waiter that could use it, and that later requests must leave it to.
    pub kept_for: Option<&'a Listed<'a>>,
    pub restriction: Option<&'a Restriction>,
    /// Those that are yet to begin.
    pub bookings: Vec<&'a Booking>,
    pub is_in_pool: bool,
}

impl<'a> Row<'a> {
    pub(super) fn new(device: Device<'a>, status: &'a Status) -> Self {
        let holders = Vec::from_iter(status.holders.iter().filter(|it| it.overlaps(&device)));
        let outsiders = outside::on(&device, device.usage(), since_boot(), &status.jobs);
        let keeps_it = |waiter: &&Listed| {
            waiter.state() == LeaseState::Waiting
                && waiter.turn == Some(Turn::Due)
                && waiter.overlaps(&device)
        };
        Self {
            kept_for: status.queue.iter().find(keeps_it),
            restriction: status.facts.restrictions.of(&device),
            bookings: status.facts.restrictions.future_bookings(&device).collect(),
            is_in_pool: select::is_in_pool(&status.facts.config, &device),
            device,
            holders,
            outsiders,
        }
    }

    pub fn state(&self) -> GpuState {
        let blockers = self.holders.iter().filter(|holder| holder.entry.hold() != Hold::Monitor);
        if let Some(state) = blockers.map(|holder| holder.state().of_its_gpus()).min() {
            state
        } else if self.drain().is_some() {
            GpuState::Drained
        } else if self.reservation().is_some() {
            GpuState::Reserved
        } else if !self.outsiders.is_empty()
            || self.holders.iter().any(|holder| holder.entry.is_outside())
        {
            GpuState::Busy
        } else if self.kept_for.is_some() {
            GpuState::Kept
        } else {
            GpuState::Free
        }
    }

    /// A MIG device's holder is shown there, not at its GPU as well.
    pub fn own_holders(&self) -> impl Iterator<Item = &'a Listed<'a>> {
        self.holders
            .iter()
            .copied()
            .filter(|it| self.device.mig.is_some() || it.names(&self.device))
    }

    /// Those that no outside job among the holders stands for.
    pub fn unrecorded_outsiders(&self) -> impl Iterator<Item = &Outsider> {
        let is_recorded =
            |pid| self.holders.iter().any(|it| it.job.is_outside() && it.job.includes(pid));
        self.outsiders.iter().filter(move |outsider| !is_recorded(outsider.pid))
    }

    pub fn drain(&self) -> Option<&Restriction> {
        self.restriction.filter(|restriction| restriction.is_drain())
    }

    pub fn reservation(&self) -> Option<&Restriction> {
        self.restriction.filter(|restriction| !restriction.is_drain())
    }

    /// The bytes that shares have booked on it. The containers of one run have one booking.
    pub fn booked(&self) -> u64 {
        let holders = self.holders.iter().filter(|holder| holder.names(&self.device));
        let shares = holders.filter_map(|holder| Some((holder.entry.grant(), holder.share()?)));
        BTreeMap::from_iter(shares).into_values().fold(0, u64::saturating_add)
    }
}
