//! Who typed `docker run`. The daemon does not say, but while we run the client is waiting for it.
//!
//! The answer is kept in `rungpu-owner` among Docker's files for the container, so that it lasts
//! through restarts and reboots, and goes when the container does.

mod clients;
mod command;
mod docker;
mod matching;

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rungpu_linux::sys::child;
use serde::{Deserialize, Serialize};

use crate::oci::engine::docker::Created;
use crate::request::{Container, LeaseKey};
use crate::state;
use crate::state::json::{self, Format};
use clients::Client;
use docker::Files;

/// Reading another process's command line or directory can hang on a dead file server.
const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
struct Note {
    owner: String,
}

impl Format for Note {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4096;
}

/// The user whose client has asked for a container.
pub struct Typist {
    pub name: String,
    /// That of the `rungpuctl run` which has started the client.
    pub lease: Option<LeaseKey>,
}

/// What the search passes back from its child.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
struct Found {
    uid: u32,
    lease: Option<String>,
}

/// The user who has had Docker make the container. Unless it `may_search`, this gives only what an
/// earlier start has found.
pub fn who_typed(container: &Container, may_search: bool) -> Option<Typist> {
    let files = Files::of(container)?;
    if let Some(name) = remembered(&files.dir) {
        return Some(Typist { name, lease: None });
    }
    if !may_search {
        return None;
    }
    find_and_remember(&files).unwrap_or_else(|error| {
        log::warn!("cannot look for the container's owner (find-owner): {error:#}");
        None
    })
}

fn remembered(dir: &Path) -> Option<String> {
    Some(json::read::<Note>(dir.join(state::FOUND_OWNER)).ok()?.owner)
}

/// `None` if there is any doubt.
fn find_and_remember(files: &Files) -> Result<Option<Typist>> {
    let start = Instant::now();
    let found = child::run_isolated(DEADLINE, || search(files))?
        .with_context(|| format!("the search took longer than {DEADLINE:?}"))?;
    let typist = found.map(|Found { uid, lease }| Typist {
        name: state::user_name(uid),
        lease: lease.and_then(|key| key.parse().ok()),
    });
    if let Some(typist) = &typist
        && let Err(error) =
            json::write(files.dir.join(state::FOUND_OWNER), &Note { owner: typist.name.clone() })
    {
        log::warn!("a restart will lose the container's owner: {error:#}");
    }
    let name = typist.as_ref().map_or("nobody", |typist| &typist.name);
    log::debug!("the search for the owner found {name} in {} us", start.elapsed().as_micros());
    Ok(typist)
}

fn search(files: &Files) -> Result<Option<Found>> {
    let container = files.read()?;
    // Whoever made it may be long gone, and a restart policy needs no client at all.
    if container.has_run {
        return Ok(None);
    }
    // A container that is made from now on may be that of a client which the list lacks.
    let listed_at = SystemTime::now();
    let clients = clients::connected(files.data_root()?)?;
    if !clients.iter().any(|client| client.may_have_made(&container)) {
        return Ok(None);
    }
    if container.is_service() {
        return Ok(user_of_service(&clients, &container));
    }
    let oldest = clients.iter().map(|client| client.began).min().unwrap_or(listed_at);
    let others = files.others_with_clients(oldest..listed_at)?;
    Ok(user_of_single(&clients, &container, &others))
}

/// One call of Compose makes any number of services, so no other container accounts for it.
fn user_of_service(clients: &[Client], container: &Created) -> Option<Found> {
    let candidates = Vec::from_iter(clients.iter().filter(|it| it.command.fits(container)));
    only_user(&candidates)
}

/// `docker run` and `compose run` make one container each.
fn user_of_single(clients: &[Client], container: &Created, others: &[Created]) -> Option<Found> {
    let choices_of = |client: &Client| {
        let fitting = others.iter().enumerate().filter(|(_, other)| client.may_have_made(other));
        Vec::from_iter(fitting.map(|(index, _)| index))
    };
    let choices = Vec::from_iter(clients.iter().map(choices_of));
    let unaccounted = matching::may_be_left_over(&choices);

    let mut candidates =
        Vec::from_iter(unaccounted.into_iter().filter_map(|index| clients.get(index)));
    candidates.retain(|client| client.may_have_made(container) && !client.is_stalled);
    // Otherwise they are all still pulling or creating, and something else has made this one.
    if !candidates.iter().any(|client| client.may_be_starting()) {
        return None;
    }
    only_user(&candidates)
}

fn only_user(candidates: &[&Client]) -> Option<Found> {
    let uid = candidates.first()?.uid?;
    let are_all_under_runs = candidates.iter().all(|client| client.lease.is_some());
    let lease = candidates.first()?.lease.clone().filter(|_| are_all_under_runs);
    candidates.iter().all(|client| client.uid == Some(uid)).then_some(Found { uid, lease })
}

#[cfg(test)]
mod tests {
    use super::command::Command;
    use super::*;

    const ANN: u32 = 1;
    const BOB: u32 = 2;

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn client(uid: u32, began: u64) -> Client {
        let command = Command::parse(&["docker", "run", "cuda"], &Default::default()).unwrap();
        Client {
            uid: Some(uid),
            began: at(began),
            connections: 3,
            is_stalled: false,
            lease: None,
            command,
        }
    }

    fn made(second: u64) -> Created {
        let mut container = Created::sample(r#"{"Image": "cuda", "AttachStdout": true}"#);
        container.created = at(second);
        container
    }

    #[test]
    fn clients_of_earlier_containers_are_not_in_the_way() {
        let clients = [client(BOB, 10), client(ANN, 10), client(ANN, 20)];
        assert_eq!(user_of_single(&clients, &made(21), &[made(11), made(12)]).unwrap().uid, ANN);
    }

    #[test]
    fn a_slow_client_is_not_taken_for_the_maker_of_a_quicker_ones_container() {
        // Ann's may be the first container or the second, whoever began first.
        let clients = [client(ANN, 10), client(BOB, 11)];
        assert_eq!(user_of_single(&clients, &made(13), &[made(12)]), None);
    }

    #[test]
    fn nobody_is_charged_for_what_a_program_has_made() {
        assert_eq!(user_of_single(&[client(ANN, 10)], &made(12), &[made(11)]), None);
        let pulling = Client { connections: 1, ..client(ANN, 10) };
        assert_eq!(user_of_single(&[pulling], &made(12), &[]), None);
    }

    #[test]
    fn the_note_of_version_1_opens() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(state::FOUND_OWNER), r#"{"version":1,"owner":"ann"}"#)
            .unwrap();
        assert_eq!(remembered(dir.path()).as_deref(), Some("ann"));
    }
}
