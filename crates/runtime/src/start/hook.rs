//! The way in for a hook, which the runtime calls once it has created the container.

use std::path::Path;

use anyhow::Result;

use super::handover::{self, Handover};
use super::{Caller, failures, notices, read};
use crate::config::Loaded;
use crate::container::{self, Target};
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::grant::Grant;
use crate::oci::state::State;
use crate::request::Reading;

/// For a container that was created through the shim, which has decided on `grant`.
pub fn after_shim(state: &State, grant: &Grant) -> Result<()> {
    follow_shim(state, grant).inspect_err(|error| {
        failures::record(&state.id, &state.bundle, &grant.spec, &Loaded::read(), error);
    })
}

fn follow_shim(state: &State, grant: &Grant) -> Result<()> {
    let container = Bundle::open(&state.bundle, &grant.spec)?.container(&state.id)?;
    // The shim does the rest once it runs. It has its lease from now on, even if the shim is killed.
    if grant.is_restore {
        let life = Target::running(state.pid, &container)?.life()?;
        return handover::take_over_lease(grant, &life).map(drop);
    }
    let target = Target::process(state.pid, &container)?;
    Handover::receive(&container, grant, &target)?.carry_out(grant, &target)?;
    notices::pass_on(grant.notices.clone(), &container, state.pid);
    Ok(())
}

/// For a container that was created without the shim.
pub fn alone(state: &State, reading: Reading, loaded: &Loaded) -> Result<()> {
    decide_and_serve(state, reading, loaded).inspect_err(|error| {
        failures::record(&state.id, &state.bundle, Path::new(SPEC_NAME), loaded, error);
    })
}

fn decide_and_serve(state: &State, reading: Reading, loaded: &Loaded) -> Result<()> {
    let container = Bundle::open(&state.bundle, Path::new(SPEC_NAME))?.container(&state.id)?;
    if let Some(start) = read(&container, Caller::hook(reading), loaded)?
        && let Some(target) = start.unless_left_alone(Target::process(state.pid, &container))?
    {
        start.serve(&target, true)?;
    }
    notices::pass_on(Vec::new(), &container, state.pid);
    Ok(())
}

/// For a container that has ended, and whose root may become an image.
pub fn tidy(state: &State) -> Result<()> {
    container::tidy(&Bundle::open(&state.bundle, Path::new(SPEC_NAME))?.container(&state.id)?)
}
