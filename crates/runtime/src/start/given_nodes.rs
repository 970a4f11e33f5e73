//! The nodes of GPUs that an engine has given a container, as with `--device /dev/nvidia2`. They are a
//! request for those GPUs.

use std::path::PathBuf;

use anyhow::Result;
use rungpu_linux::device_filter::{self, DeviceNumber};
use rungpu_linux::user;
use serde::{Deserialize, Serialize};

use super::stays_ended::Comeback;
use super::{Resolved, Start};
use crate::config::Config;
use crate::driver::Refresh;
use crate::gpu::Vendor;
use crate::logging::TO_USER;
use crate::makes::{self, given};
use crate::oci::engine::{self, restarts};
use crate::request::{Container, DeviceList, GivenNodes, Reading, Request};
use crate::select;
use crate::state::{self, json};

/// No GPU has this minor, so only a rule for all of them allows it.
const UNUSED_MINOR: u32 = 253;

/// Tells a container that we have left fewer GPUs from one that has always had all of its nodes.
#[derive(Deserialize, Serialize)]
struct Narrowed {}

impl json::Format for Narrowed {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4096;
}

/// Adds the container's nodes to what its variables ask for. `None` if neither asks for anything.
pub fn add_to(
    by_variables: Option<Request>,
    container: &Container,
    config: &Config,
) -> Result<Option<Request>> {
    let mut request = match by_variables {
        Some(request) if are_a_request(container, request.vendor)? => request,
        Some(request) => return Ok(Some(request)),
        None => match by_nodes_alone(container, config)? {
            Some(request) => request,
            None => return Ok(None),
        },
    };
    let is_from_before = restarts::has_run(container) && !note_of(container).exists();
    request.given = Some(GivenNodes {
        nodes: container.nodes_on_host().map(PathBuf::from).collect(),
        are_kept: is_from_before && !request.selection.assigns(),
        is_all_typed: engine::gpu_count(container, request.vendor.name()) == Some(-1),
    });
    Ok(Some(request))
}

fn by_nodes_alone(container: &Container, config: &Config) -> Result<Option<Request>> {
    for vendor in Vendor::ALL {
        if container.can_compute_on(vendor)
            && are_a_request(container, vendor)?
            && makes::served(config).contains(&vendor)
        {
            return makes::read(vendor, container, Reading::Nodes, &config.policy);
        }
    }
    Ok(None)
}

/// `--privileged` gives a container every node of the host, which says nothing of what it wants.
fn are_a_request(container: &Container, vendor: Vendor) -> Result<bool> {
    if !container.has_gpu_nodes(vendor) {
        return Ok(false);
    }
    if user::is_rootless() {
        return Ok(!container.privileged);
    }
    Ok(!opens_any_gpu(container, vendor)?)
}

/// Whether its cgroup has a rule for all of this vendor's GPUs.
pub fn opens_any_gpu(container: &Container, vendor: Vendor) -> Result<bool> {
    let Some(major) = vendor.major()? else { return Ok(false) };
    let any = DeviceNumber { major, minor: UNUSED_MINOR };
    Ok(device_filter::allows(&container.device_rules, any))
}

fn note_of(container: &Container) -> PathBuf {
    engine::lasting_dir(container).unwrap_or_else(|| container.bundle.clone()).join(state::NARROWED)
}

impl Start {
    /// Whether its nodes are all that it asks for, and it is to have all of them. Such a container
    /// needs nothing of us, and may bring a driver of its own.
    fn needs_only_a_lease(&self) -> bool {
        let has_lost_some = |container: &Container| {
            note_of(container).exists() || Comeback::of(container).is_some()
        };
        self.request.wants_no_driver()
            && self.request.selection.is_only_a_list()
            && !self.container().is_some_and(has_lost_some)
    }

    /// `None` if the container is to start as it is, although it cannot be served for this reason.
    pub(super) fn unless_left_alone<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if self.needs_only_a_lease() => {
                log::warn!(target: TO_USER, "this container's GPUs get no lease: {error:#}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Whether it asks only by its nodes, and we know no GPU behind them.
    pub fn has_only_unknown_nodes(&self) -> Result<bool> {
        if !self.request.wants_no_driver() {
            return Ok(false);
        }
        let host = makes::discover(self.request.vendor, &self.config, Refresh::Never);
        let host = self.unless_left_alone(host)?;
        Ok(host.is_none_or(|host| given::of(&self.request, &host).is_none()))
    }
}

impl Resolved {
    /// A container that has run before keeps its nodes. One that loses some at its first start must
    /// lose them at each, or a restart would ask for more than its owner may have.
    pub(super) fn remember_narrowing(&self) {
        let Self { start, selection, host, .. } = self;
        let (Some(given), Some(container)) = (&start.request.given, start.container()) else {
            return;
        };
        let named = select::named(&selection.devices, selection.origin, host);
        let leaves_some_out = selection.devices != DeviceList::All
            && named.is_ok_and(|named| !given::includes_all(&named, &given.nodes, host));
        if !given.are_kept
            && (selection.assigns() || leaves_some_out)
            && let Err(error) = json::write(note_of(container), &Narrowed {})
        {
            log::warn!("after a restart the container will ask for all of its nodes: {error:#}");
        }
    }
}
