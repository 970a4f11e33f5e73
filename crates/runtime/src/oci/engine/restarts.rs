//! Whether an engine is starting a container again, and whether a person has asked it to.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rungpu_linux::{processes, user};

use super::docker::{Created, HostConfig};
use super::podmans_entry;
use crate::request::Container;

/// `docker run` starts a container at once. One that is older was made by `docker create`.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// Podman does not store where we can read it whether a container has run, so its age has to tell.
const PODMANS_FRESH_FOR: Duration = Duration::from_secs(60);
/// A daemon that is up answers a ping in milliseconds, however many containers it is starting.
const PING_PATIENCE: Duration = Duration::from_secs(2);

pub enum Restarter {
    Docker,
    Podman,
}

/// The engine, if it is the container's restart policy that starts it.
pub fn automatic(container: &Container) -> Option<Restarter> {
    match Created::of(container) {
        Some(docker) => {
            let has_policy = || !["", "no"].contains(&&*dockers_policy(container));
            let is_restored = || has_policy() && is_dockerd_starting();
            (docker.state.restarting || is_restored()).then_some(Restarter::Docker)
        }
        None => is_by_podmans_policy(container).then_some(Restarter::Podman),
    }
}

/// Whether it has Docker's restart policy `always` or `unless-stopped`, as a service has.
pub fn is_to_run_for_good(container: &Container) -> bool {
    ["always", "unless-stopped"].contains(&&*dockers_policy(container))
}

fn dockers_policy(container: &Container) -> String {
    HostConfig::of(container).map(|docker| docker.restart_policy.name).unwrap_or_default()
}

/// Whether this is a `docker start`, so that it is too late to give the container a variable.
pub fn was_created_earlier(container: &Container) -> bool {
    let Some(docker) = Created::of(container) else { return false };
    docker.has_run || !docker.state.error.is_empty() || !is_fresh(&docker)
}

pub fn has_run(container: &Container) -> bool {
    match Created::of(container) {
        Some(docker) => docker.has_run,
        None => {
            let age = || podmans_entry(container)?.created()?.elapsed().ok();
            container.was_granted_before || age().is_some_and(|age| age > PODMANS_FRESH_FOR)
        }
    }
}

/// Whether somebody has made it just now, and so can correct it and make it again.
pub fn is_new(container: &Container) -> bool {
    // The kubelet and Swarm make a container for each restart, and containerd a bundle.
    let may_be_old = match Created::of(container) {
        Some(docker) => docker.label("com.docker.swarm.task.id").is_some() || !is_fresh(&docker),
        None => container.pod().is_some() || super::is_containerds(container),
    };
    !may_be_old && !has_run(container)
}

fn is_fresh(docker: &Created) -> bool {
    !docker.created.elapsed().is_ok_and(|age| age > FRESH_FOR)
}

/// As it starts, dockerd applies the restart policies before it answers on its socket. Until then
/// no person can have asked it for anything.
fn is_dockerd_starting() -> bool {
    let own_dir = std::env::var_os("XDG_RUNTIME_DIR").filter(|_| user::is_rootless());
    let socket = own_dir.map_or("/run".into(), PathBuf::from).join("docker.sock");
    let ping = || {
        let mut daemon = UnixStream::connect(socket)?;
        daemon.set_read_timeout(Some(PING_PATIENCE))?;
        daemon.write_all(b"GET /_ping HTTP/1.0\r\n\r\n")?;
        daemon.read(&mut [0])
    };
    ping().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// When a container ends, conmon runs `podman container cleanup ID`, which applies the restart
/// policy. At boot a unit runs `podman start --filter restart-policy=always`. Neither is an ancestor
/// of ours, since the new conmon leaves its parent.
fn is_by_podmans_policy(container: &Container) -> bool {
    let Some(id) = &container.id else { return false };
    let names = podmans_entry(container).map(|entry| entry.names).unwrap_or_default();
    let names_it = |word: &String| names.contains(word) || word.len() > 2 && id.starts_with(word);
    let mut is_by_policy = false;
    for pid in processes::pids().filter(|pid| processes::name(*pid).starts_with("podman")) {
        let words = processes::command_line(pid).unwrap_or_default();
        let starts = words.iter().any(|word| word == "start" || word == "restart");
        let cleans_up = words.windows(2).any(|pair| pair == ["container", "cleanup"]);
        // The clean-up of the run that `podman restart` has just ended may still be going on.
        if starts && !cleans_up && words.iter().any(names_it) {
            return false;
        }
        is_by_policy |= cleans_up && words.contains(id);
        is_by_policy |= starts && words.iter().any(|word| word.contains("restart-policy="));
    }
    is_by_policy
}
