//! What a bundle asks for, once CDI's names and nodes have been turned into devices.

use std::path::PathBuf;

use anyhow::Result;

use super::allocate::ensure_count_holds;
use crate::config::{Config, Loaded};
use crate::driver::nodes::capability_path;
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Gpu};
use crate::oci::bundle::Bundle;
use crate::oci::cdi;
use crate::oci::grant::Mode;
use crate::plan;
use crate::request::{Asker, COUNT, DeviceList, Request, Selector};

/// The request, and the config, which needs to be sound only if there is one.
pub fn read<'a>(
    bundle: &Bundle,
    loaded: &'a Loaded,
    mode: Mode,
) -> Result<Option<(Request, &'a Config)>> {
    let asker = Asker { gets_everything: mode == Mode::Everything, ..bundle.asker() };
    let policy = &loaded.lenient().policy;
    let request = match mode == Mode::Cdi && !asker.is_sandbox {
        true => Some(Request::for_cdi(&asker, policy, bundle.node_paths())?),
        false => Request::read(&asker, policy)?,
    };
    // CDI gives its devices and then sets the list to `void`.
    if request.is_none() && asker.env.filled(COUNT).is_some() {
        ensure_count_holds(bundle.has_gpu_nodes())?;
    }
    match &request {
        Some(request) => log::debug!(
            "{} asks for {:?} with {}",
            request.origin,
            request.devices,
            request.capabilities
        ),
        None => log::debug!("{} asks for no GPU", bundle.spec_path.display()),
    }
    request.map(|request| Ok((request, loaded.strict()?))).transpose()
}

/// The host, as fresh as the request needs it, unless the shim has just seen to that.
pub fn host_for(config: &Config, request: &mut Request, after_shim: bool) -> Result<Host> {
    if !request.cdi_names.is_empty() {
        request.nodes = cdi::nodes_of(&request.cdi_names)?;
    }
    let refresh = match &request.devices {
        _ if after_shim => Refresh::JustChecked,
        named if named.names_mig() => Refresh::Always,
        DeviceList::These(_) if !request.claim.assigns() && request.nodes.is_empty() => {
            Refresh::Never
        }
        _ => Refresh::IfMigIsOn,
    };
    let host = Host::load(config, refresh)?;
    if let DeviceList::These(selectors) = &mut request.devices {
        selectors.extend(behind(&request.nodes, &host));
    }
    Ok(host)
}

/// The GPUs that have their node among these, or those of their MIG devices that have theirs.
fn behind(nodes: &[PathBuf], host: &Host) -> Vec<Selector> {
    let is_listed = |mig: &Device| {
        let has_node =
            |file: &String| capability_path(file).is_ok_and(|node| nodes.contains(&node));
        plan::mig_access_files(&[*mig]).iter().all(has_node)
    };
    let selectors = |gpu: &Gpu| {
        let migs = gpu.slices().filter(is_listed).filter_map(|device| device.mig);
        let migs =
            Vec::from_iter(migs.map(|mig| Selector::MigIndex { gpu: gpu.index, slot: mig.slot }));
        if migs.is_empty() { vec![Selector::Index(gpu.index)] } else { migs }
    };
    host.gpus.iter().filter(|gpu| nodes.contains(&gpu.node().into())).flat_map(selectors).collect()
}
