//! The way in for a hook, which the runtime calls once it has created the container.

use std::path::Path;

use anyhow::{Result, bail};

use super::{Caller, failures, notices, read, restore};
use crate::config::Loaded;
use crate::container::{self, Target};
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::grant::Grant;
use crate::oci::state::State;
use crate::request::Reading;

/// For a container that was created through the shim, which has decided on `grant`.
pub fn after_shim(state: &State, grant: Grant, loaded: &Loaded) -> Result<()> {
    let spec = grant.spec.clone();
    let served = if grant.is_restore {
        restore::pass_lease(state, &grant)
    } else {
        serve(state, &spec, Caller::after_shim(grant), loaded)
    };
    served.inspect_err(|error| failures::record(&state.id, &state.bundle, &spec, loaded, error))
}

pub fn alone(state: &State, reading: Reading, loaded: &Loaded) -> Result<()> {
    let spec = Path::new(SPEC_NAME);
    serve(state, spec, Caller::hook(reading), loaded)
        .inspect_err(|error| failures::record(&state.id, &state.bundle, spec, loaded, error))
}

/// For a container that has ended, and whose root may become an image.
pub fn tidy(state: &State) -> Result<()> {
    container::tidy(&Bundle::open(&state.bundle, Path::new(SPEC_NAME))?.container(&state.id)?)
}

pub(super) fn serve(state: &State, spec: &Path, caller: Caller, loaded: &Loaded) -> Result<()> {
    let container = Bundle::open(&state.bundle, spec)?.container(&state.id)?;
    let was_granted = caller.follows_shim();
    let is_restored = caller.grant().is_some_and(|grant| grant.is_restore);
    let shims_notices = caller.grant().map(|grant| grant.notices.clone()).unwrap_or_default();
    match read(&container, caller, loaded)? {
        Some(requested) if is_restored => {
            requested.serve(&Target::running(state.pid, &container)?)?
        }
        Some(requested) => requested.serve(&Target::process(state.pid, &container)?)?,
        None if was_granted => bail!(
            "config.json has GPUs that it no longer asks for; run it through rungpu, which takes \
             them out"
        ),
        None => {}
    }
    notices::pass_on(shims_notices, &container, state.pid);
    Ok(())
}
