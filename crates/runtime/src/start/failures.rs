//! The last failed starts, for `rungpuctl status`: crun discards what a hook prints.

use std::path::Path;

use rungpu_linux::clock;
use serde::{Deserialize, Serialize};

use crate::config::Loaded;
use crate::oci::bundle::Bundle;
use crate::oci::engine;
use crate::share::charged;
use crate::state;
use crate::state::json::{self, Format};
use crate::text::cut;

const KEPT: usize = 5;

#[derive(Default, Deserialize, Serialize)]
struct Recent {
    /// The oldest first.
    failures: Vec<Failure>,
}

impl Format for Recent {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 256 << 10;
}

#[derive(Deserialize, Serialize)]
pub struct Failure {
    /// In seconds since 1970.
    pub time: u64,
    pub container: String,
    pub name: Option<String>,
    pub owner: Option<String>,
    pub message: String,
    /// Our own command line, which for the shim is the runtime's.
    pub command: Vec<String>,
}

/// Two failures at once may lose one. The system's log has them all.
pub fn record(id: &str, bundle: &Path, spec: &Path, loaded: &Loaded, error: &anyhow::Error) {
    let command =
        std::env::args_os().take(64).map(|arg| cut(&arg.to_string_lossy(), 256)).collect();
    log::debug!("failed as {command:?}");
    let Some(dir) = state::own_run_dir() else { return };
    let container = Bundle::open(bundle, spec).and_then(|bundle| bundle.container(id)).ok();
    let identity = container.as_ref().map(engine::identity);
    let known = container.as_ref().zip(identity.as_ref());
    let owner = known.and_then(|(container, identity)| {
        charged::of_failure(container, identity, loaded.lenient())
    });
    let mut failures = read(&dir);
    failures.push(Failure {
        time: clock::unix_time(),
        container: cut(id, 256),
        name: identity.map(|identity| cut(&identity.name, 128)),
        owner: owner.map(|owner| owner.name),
        command,
        message: cut(&format!("{error:#}"), 2000),
    });
    failures.drain(..failures.len().saturating_sub(KEPT));
    let _ = json::write(dir.join(state::FAILURES), &Recent { failures });
}

/// Root's and our own, the oldest first.
pub fn recent() -> Vec<Failure> {
    let ours = state::own_run_dir().filter(|dir| dir != Path::new(state::RUN_DIR));
    let mut failures = read(Path::new(state::RUN_DIR));
    failures.extend(ours.iter().flat_map(|dir| read(dir)));
    failures.sort_by_key(|failure| failure.time);
    failures
}

fn read(dir: &Path) -> Vec<Failure> {
    json::read::<Recent>(dir.join(state::FAILURES)).unwrap_or_default().failures
}
