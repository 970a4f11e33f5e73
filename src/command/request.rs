//! What a bundle asks for, once CDI's names and nodes have been turned into devices.

use anyhow::Result;

use super::allocate::ensure_count_holds;
use crate::config::{Config, Loaded};
use crate::host::nodes::capability_path;
use crate::host::{Device, Host, Refresh};
use crate::oci::bundle::Bundle;
use crate::oci::cdi;
use crate::oci::edit::Mode;
use crate::plan::{self, table};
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
pub fn load_host(config: &Config, request: &mut Request, after_shim: bool) -> Result<Host> {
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
    let host = Host::load(config, &table::wanted(), refresh)?;
    if let DeviceList::These(selectors) = &mut request.devices {
        let has_node = |path: std::path::PathBuf| request.nodes.contains(&path);
        for gpu in host.gpus.iter().filter(|gpu| has_node(gpu.node().into())) {
            let is_listed = |mig: &Device| {
                plan::mig_access_files(&[*mig])
                    .iter()
                    .all(|file| capability_path(file).is_ok_and(|node| has_node(node.into())))
            };
            let migs = gpu.slices().filter(is_listed).filter_map(|device| device.mig);
            let migs: Vec<_> =
                migs.map(|mig| Selector::MigIndex { gpu: gpu.index, slot: mig.slot }).collect();
            selectors.extend(if migs.is_empty() { vec![Selector::Index(gpu.index)] } else { migs });
        }
    }
    Ok(host)
}
