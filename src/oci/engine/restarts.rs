//! Whether an engine is starting a container again, and whether a person has asked it to.

use std::time::Duration;

use super::docker::Created;
use crate::linux::processes;
use crate::request::Container;

/// `docker run` starts a container at once. One that is older was made by `docker create`.
const FRESH_FOR: Duration = Duration::from_secs(300);

pub enum Restarter {
    Docker,
    Podman,
}

/// The engine, if it is the container's restart policy that starts it.
pub fn automatic(container: &Container) -> Option<Restarter> {
    match Created::of(container) {
        Some(docker) => docker.state.restarting.then_some(Restarter::Docker),
        None => is_in_podmans_cleanup(container.id.as_deref()?).then_some(Restarter::Podman),
    }
}

/// Whether this is a `docker start`, so that it is too late to give the container a variable.
pub fn was_created_earlier(container: &Container) -> bool {
    let Some(docker) = Created::of(container) else { return false };
    docker.has_run
        || !docker.state.error.is_empty()
        || docker.created.elapsed().is_ok_and(|age| age > FRESH_FOR)
}

/// When a container ends, conmon runs `podman container cleanup ID`, which applies the restart
/// policy. That is no ancestor of ours, since the new conmon leaves its parent.
fn is_in_podmans_cleanup(id: &str) -> bool {
    processes::pids().any(|pid| {
        let words = processes::command_line(pid).unwrap_or_default();
        let is_cleanup = words.windows(2).any(|pair| pair == ["container", "cleanup"]);
        // conmon has the same words among its arguments, but never side by side.
        is_cleanup && words.iter().any(|word| word == id)
    })
}
