//! `rungpu-hook`: puts the driver and the GPUs into a container that has been created.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::allocate::{self, Holder, Way};
use super::{print, request};
use crate::config::{Config, Loaded};
use crate::container::{self, Cgroup, Process, Rootfs};
use crate::driver::nodes::Nodes;
use crate::driver::{Host, module};
use crate::gpu::Device;
use crate::lease::{self, Lease, Ledger, Life};
use crate::linux::device_filter;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::edit::{CDI_FLAG, GRANT_FLAG};
use crate::oci::grant::{Grant, Mode};
use crate::oci::state::State;
use crate::plan::{self, Inputs, Step};
use crate::request::Request;
use crate::start::failures;
use crate::{logging, select};

const USAGE: &str = "\
Gives a created container the NVIDIA GPUs that its environment asks for.

Usage: rungpu-hook prestart < STATE
       rungpu-hook poststop

Make it a prestart or createRuntime hook in config.json, or run it by hand:

    runc create ID && runc state ID | rungpu-hook prestart && runc start ID

poststop is optional. It removes the records of leases that have ended.
";

pub fn main() -> Result<()> {
    let args: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let grant = match args.as_slice() {
        [_, GRANT_FLAG, record] => Grant::parse(record).map(Some),
        _ => Ok(None),
    };
    let log = grant.iter().flatten().next().map(|grant| grant.log.clone());
    logging::init(log.unwrap_or_default(), true);
    let grant = grant?;
    match args.as_slice() {
        ["prestart"] | ["prestart", GRANT_FLAG, _] => prestart(&Loaded::read(), grant, Mode::Plain),
        ["prestart", CDI_FLAG] => prestart(&Loaded::read(), None, Mode::Cdi),
        ["poststop"] => {
            poststop();
            Ok(())
        }
        ["--help" | "-h"] => print(USAGE),
        ["--version" | "-V"] => print(concat!("rungpu-hook ", env!("CARGO_PKG_VERSION"), "\n")),
        _ => bail!(
            "rungpu-hook was called with {args:?}; in config.json, give it \"args\": \
             [\"rungpu-hook\", \"prestart\"] (see --help)"
        ),
    }
}

fn read_state() -> Result<State> {
    let advice = "pipe the container's state in: `runc state ID | rungpu-hook prestart`";
    ensure!(!io::stdin().is_terminal(), advice);
    State::read(io::stdin().lock())
}

pub fn prestart(loaded: &Loaded, grant: Option<Grant>, mode: Mode) -> Result<()> {
    let state = read_state()?;
    let served = match grant {
        Some(grant) => finish_for_shim(&state, loaded, &grant),
        None => serve_alone(&state, loaded, mode),
    };
    served.inspect_err(|error| failures::record(&state.id, error))
}

/// The shim has chosen the devices and told the runtime about them.
fn finish_for_shim(state: &State, loaded: &Loaded, grant: &Grant) -> Result<()> {
    let bundle = Bundle::open(&state.bundle, &grant.spec)?;
    let process = Process::open(state.pid)?;
    if let Some(token) = &grant.lease {
        Lease::adopt(token.parse()?, life(&process, Cgroup::of(&process)?.as_ref())?)?;
    }
    let Some((mut request, config)) = request::read(&bundle, loaded, grant.mode)? else {
        bail!(
            "config.json has GPUs that it no longer asks for; run it through rungpu, which takes \
             them out"
        );
    };
    let rootfs = Rootfs::new(process.root(&bundle.rootfs()?)?, &bundle);
    // The shim knows other GPU hooks by their names, and one may have been renamed.
    if container::is_served(&rootfs)? {
        return Ok(());
    }
    let host = request::host_for(config, &mut request, true)?;
    let devices = select::by_uuids(&grant.devices, &host)?;
    let (_, steps) = make_plan(&request, &host, config, &devices, &rootfs)?;
    container::inject(&process, &bundle, &rootfs, steps)
}

fn serve_alone(state: &State, loaded: &Loaded, mode: Mode) -> Result<()> {
    let bundle = Bundle::open(&state.bundle, Path::new(SPEC_NAME))?;
    let request = request::read(&bundle, loaded, mode)?;
    request.map_or(Ok(()), |(request, config)| serve(state, &bundle, request, config, true))
}

/// Does all of the work on a live container.
pub fn serve(
    state: &State,
    bundle: &Bundle,
    mut request: Request,
    config: &Config,
    edit_cgroup: bool,
) -> Result<()> {
    let process = Process::open(state.pid)?;
    let rootfs = Rootfs::new(process.root(&bundle.rootfs()?)?, bundle);
    if container::is_served(&rootfs)? {
        return Ok(());
    }
    let host = request::host_for(config, &mut request, false)?;
    let cgroup = Cgroup::of(&process)?;
    let holder = Holder::container(Way::Hook, bundle, &state.id, life(&process, cgroup.as_ref())?);
    let (devices, lease) = allocate::for_container(&request, &host, config, bundle, holder)?;
    // Run by hand, we cannot stop the container. Until its cgroup is changed it can open no GPU,
    // so the lease can still be given back.
    let planned = make_plan(&request, &host, config, &devices, &rootfs);
    let (nodes, steps) = planned.inspect_err(|_| lease.into_iter().for_each(Lease::release))?;
    let (mut numbers, rules) = (nodes.numbers(), bundle.device_rules());
    numbers.retain(|&number| !device_filter::allows(&rules, number));
    if let Some(cgroup) = cgroup.filter(|_| edit_cgroup && !numbers.is_empty()) {
        nodes.link_for_systemd();
        cgroup.allow(&numbers, &rules)?;
    }
    // This comes last, since it ends by marking the container as served.
    container::inject(&process, bundle, &rootfs, steps)
}

fn life(process: &Process, cgroup: Option<&Cgroup>) -> Result<Life> {
    Life::new(&[process.pid], cgroup.map(|cgroup| cgroup.path.as_path()))
}

fn make_plan(
    request: &Request,
    host: &Host,
    config: &Config,
    devices: &[Device],
    rootfs: &Rootfs,
) -> Result<(Nodes, Vec<Step>)> {
    let nodes = Nodes::find(&plan::needs(request, devices), config)?;
    let cache_file = container::cache_file(rootfs)?;
    let image = container::read_image(rootfs, &cache_file, request.capabilities)?;
    let module_files = &module::status_files();
    let inputs = Inputs { request, host, config, devices, nodes: &nodes, module_files };
    let steps = plan::steps(&inputs, image);
    Ok((nodes, steps))
}

/// Leases end by themselves. This only removes their files sooner, and so never fails.
fn poststop() {
    let _ = Ledger::open().and_then(|ledger| lease::everyone(&ledger));
}
