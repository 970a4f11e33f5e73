//! `rungpu`: runc, after the bundle has been given its GPUs.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::allocate::{self, Holder, Way};
use super::request;
use crate::config::Loaded;
use crate::driver::nodes::Nodes;
use crate::lease::Life;
use crate::linux::user;
use crate::oci::bundle::Bundle;
use crate::oci::grant::{Grant, Mode};
use crate::oci::runtime::{self, Action, Call};
use crate::request::Request;
use crate::start::failures;
use crate::{logging, plan};

/// Becomes the runtime, unless it fails.
pub fn main(mode: Mode) -> Result<Infallible> {
    let args: Vec<OsString> = env::args_os().skip(1).collect();
    let call = &Call::scan(&args);
    logging::init(call.log.clone(), false);
    let config = Loaded::read();
    let runtime = match env::args_os().next().and_then(|program| runtime::named_by(&program)) {
        Some(named) => runtime::find(&[named])?,
        None => runtime::find(&config.lenient().runtimes)?,
    };
    match call.action {
        Action::Create | Action::Run => prepare_bundle(call, &config, mode)
            .inspect_err(|error| failures::record(&call.id, error))?,
        Action::Restore => refuse_gpus(call, &config)?,
        Action::Other => {}
    }
    let error = Command::new(&runtime).args(args).exec();
    Err(error).with_context(|| format!("cannot run {}", runtime.display()))
}

/// Makes every check that needs no live container, and only then changes `config.json`.
fn prepare_bundle(call: &Call, loaded: &Loaded, mode: Mode) -> Result<()> {
    let mut bundle = Bundle::open(&call.bundle, &call.spec)?;
    bundle.revoke()?;
    let mode = match bundle.has_orphaned_cdi_hooks() {
        true => Mode::Cdi,
        false if loaded.nvidia.legacy_mode => Mode::Plain,
        false => mode,
    };
    // An engine that knows CDI has acted on the annotations already, and left them.
    let is_served =
        mode != Mode::Cdi && bundle.has_cdi_hooks() && !bundle.cdi_annotations().is_empty();
    let request = if is_served { None } else { request::read(&bundle, loaded, mode)? };
    let Some((mut request, config)) = request else { return bundle.save() };
    // The hook would refuse a root that is missing, or is the host's.
    bundle.rootfs()?;
    let host = request::host_for(config, &mut request, false)?;
    let hook = super::hook_entry(loaded)?;
    // The lease is bound to this process, which becomes the runtime: if anything fails from here
    // on, it ends by itself.
    let way = if call.action == Action::Create { Way::Create } else { Way::Run };
    let holder = Holder::container(way(bundle.key()), &bundle, &call.id, Life::ours()?);
    let (devices, lease) = allocate::for_container(&request, &host, config, &bundle, holder)?;
    let nodes = Nodes::find(&plan::needs(&request, &devices), config)?;
    // A rootless runtime can neither make nodes nor filter them, and some fail if they are asked
    // to. The hook binds them.
    let nodes = if user::is_rootless() { Nodes::default() } else { nodes };
    nodes.link_for_systemd();

    let uuids = devices.iter().map(|device| device.uuid().to_owned()).collect();
    let token = lease.map(|lease| lease.token().to_string());
    let mut grant = Grant::new(uuids, token, bundle.spec_path.clone(), call.log.clone());
    grant.mode = mode;
    if request.claim.assigns() && !devices.is_empty() {
        grant.announce();
    }
    bundle.grant(grant, &nodes, hook)?;
    bundle.save()
}

/// A checkpoint holds no GPU's state, and restoring it would go past every check.
fn refuse_gpus(call: &Call, config: &Loaded) -> Result<()> {
    let mut bundle = Bundle::open(&call.bundle, &call.spec)?;
    let asks = Request::read(&bundle.asker(), &config.lenient().policy)?.is_some();
    ensure!(
        !asks && !bundle.revoke()?,
        "{} asks for GPUs, and such a container cannot be restored; start it anew",
        bundle.spec_path.display()
    );
    Ok(())
}
