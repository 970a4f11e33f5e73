//! `rungpu-hook`: puts the driver and the GPUs into a container that has been created.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use crate::config::Loaded;
use crate::container::{self, Cgroup, Process, Rootfs};
use crate::host::nodes::Nodes;
use crate::host::{Host, Refresh, kernel};
use crate::logging;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::edit::{GRANT_FLAG, Grant};
use crate::oci::state::State;
use crate::plan::{self, Inputs, table};
use crate::request::Capabilities;

const USAGE: &str = "\
Gives a created container the NVIDIA GPUs that its environment asks for.

Usage: rungpu-hook prestart < STATE

Make it a prestart or createRuntime hook in config.json, or run it by hand:

    runc create ID && runc state ID | rungpu-hook prestart && runc start ID
";

pub fn main() -> ExitCode {
    let args: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let grant = match args.as_slice() {
        [_, GRANT_FLAG, record] => Grant::parse(record).map(Some),
        _ => Ok(None),
    };
    let log = grant.iter().flatten().next().map(|grant| grant.log.clone());
    logging::init(log.unwrap_or_default(), true);
    super::finish(grant.and_then(|grant| match args.as_slice() {
        ["prestart"] | ["prestart", GRANT_FLAG, _] => prestart(grant),
        ["poststop"] => Ok(()),
        ["--help" | "-h"] => Ok(io::stdout().write_all(USAGE.as_bytes())?),
        ["--version" | "-V"] => {
            Ok(writeln!(io::stdout(), "rungpu-hook {}", env!("CARGO_PKG_VERSION"))?)
        }
        _ => bail!(
            "rungpu-hook was called with {args:?}; in config.json, give it \
             \"args\": [\"rungpu-hook\", \"prestart\"] (see --help)"
        ),
    }))
}

/// With a `grant`, the shim has chosen the devices and told the runtime about them.
fn prestart(grant: Option<Grant>) -> Result<()> {
    ensure!(
        !io::stdin().is_terminal(),
        "pipe the container's state in: `runc state ID | rungpu-hook prestart`"
    );
    let state = State::read(io::stdin().lock())?;
    let spec = grant.as_ref().map_or(Path::new(SPEC_NAME), |grant| &grant.spec);
    let bundle = Bundle::open(&state.bundle, spec)?;
    let loaded = Loaded::read();
    let Some((request, config)) = super::read_request(&bundle, &loaded)? else {
        return Ok(());
    };
    let process = Process::open(state.pid)?;
    let rootfs = Rootfs::new(process.root(&bundle.rootfs()?)?, &bundle);
    if container::is_served(&rootfs)? {
        log::debug!("{} has its GPUs already", state.id);
        return Ok(());
    }

    let host = match &grant {
        Some(_) => Host::load(config, &table::wanted(), Refresh::Never)?,
        None => super::load_host(config, &request.devices)?,
    };
    let devices = match &grant {
        Some(grant) => plan::by_uuids(&grant.devices, &host)?,
        None => super::decide(&request, &host)?,
    };
    let nodes = Nodes::find(&plan::needs(&request, &devices), config)?;

    let cache_file = container::cache_file(&rootfs)?;
    let compat32 = request.capabilities.has_any(Capabilities::COMPAT32);
    let image = container::read_image(&rootfs, &cache_file, compat32)?;
    let inputs = Inputs {
        request: &request,
        host: &host,
        files: &config.files,
        devices: &devices,
        nodes: &nodes,
        module_files: &kernel::status_files(),
    };
    let steps = plan::steps(&inputs, image);

    if grant.is_none()
        && let Some(cgroup) = Cgroup::of(&process)?
    {
        cgroup.allow(&nodes.numbers())?;
    }
    // This comes last, since it ends by marking the container as served.
    container::inject(&process, &bundle, &rootfs, steps)
}
