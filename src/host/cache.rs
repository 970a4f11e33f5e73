//! The last [`Host`] that was discovered, so that a warm start loads no NVML.
//!
//! ```text
//! /run/rungpu/host        root's; another user has $XDG_RUNTIME_DIR/rungpu/host
//! /run/rungpu/host.lock   held while discovering, so that cold starts share one answer
//! ```
//!
//! The file is a checksum on a line of its own, and then JSON. It is disposable: one that is
//! stale, damaged, or from another release is made anew.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};

use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::gpu::Fault;
use super::kernel::{self, PROC};
use super::search::{Search, Stamp, stamp};
use super::{Host, Refresh, Wanted};
use crate::config::Config;
use crate::format::version::Version;
use crate::sys::since_boot;
use crate::{file, user};

const NAME: &str = "host";
/// A missing GPU can come back, after a reset, without leaving a trace.
const MISSING_GPU_RETRY: Duration = Duration::from_secs(30);
/// How often a collector of metrics may start GPUs that are not in persistence mode.
const IDLE_GPU_RETRY: Duration = Duration::from_secs(300);

#[derive(Deserialize, Serialize)]
struct Entry {
    /// Sums of what was asked, and of what the kernel said then.
    question: u64,
    fingerprint: u64,
    /// Who asked, if NVML left out GPUs. It may show them to another process.
    viewer: Option<u64>,
    consulted: Vec<(PathBuf, Stamp)>,
    /// When discovery began, since boot.
    begun: Duration,
    host: Host,
}

/// `discover` is told how long we have already waited for someone else's discovery.
pub fn get_or_discover(
    config: &Config,
    wanted: &Wanted,
    refresh: Refresh,
    driver: &Version,
    discover: impl Fn(&Search, Duration) -> Result<Host>,
) -> Result<Host> {
    let asked = since_boot();
    let question = question(config, wanted, driver);
    let dir = user::run_dir();
    let cached = || {
        read(dir.as_ref()?)
            .filter(|entry| entry.question == question && entry.serves(refresh, asked))
    };
    if let Some(entry) = cached() {
        return Ok(entry.host);
    }
    let _lock = dir.as_ref().and_then(|dir| lock(dir, config.nvml_timeout));
    if let Some(entry) = cached() {
        return Ok(entry.host);
    }
    let ask = || {
        let (begun, fingerprint) = (since_boot(), fingerprint());
        let search = Search::new(&config.driver_root)?;
        let host = discover(&search, begun.saturating_sub(asked))?;
        let is_partial = host.missing.iter().any(|gpu| !matches!(gpu.fault, Fault::Lost(_)));
        let (viewer, consulted) = (is_partial.then(viewer), search.consulted());
        anyhow::Ok(Entry { question, fingerprint, viewer, consulted, begun, host })
    };
    let mut entry = ask()?;
    // Starting the GPUs can itself change what the kernel shows.
    if entry.fingerprint != fingerprint() {
        entry = ask().unwrap_or(entry);
    }
    if let Some(dir) = &dir
        && let Err(error) = write(dir, &entry)
    {
        log::warn!("cannot cache the GPU list in {}, so starts are slower: {error}", dir.display());
    }
    Ok(entry.host)
}

impl Entry {
    fn serves(&self, refresh: Refresh, asked: Duration) -> bool {
        if self.viewer.is_some_and(|then| then != viewer()) {
            return false;
        }
        let gpus = || self.host.gpus.iter();
        let max_age = match refresh {
            Refresh::JustChecked => return true,
            Refresh::Always => Duration::ZERO,
            Refresh::IfMigIsOn if gpus().any(|gpu| gpu.migs.is_some()) => Duration::ZERO,
            Refresh::UnlessItStartsGpus if gpus().all(|gpu| gpu.is_persistent) => Duration::ZERO,
            _ if !self.host.missing.is_empty() => MISSING_GPU_RETRY,
            Refresh::UnlessItStartsGpus => IDLE_GPU_RETRY,
            _ => Duration::MAX,
        };
        self.fingerprint == fingerprint()
            && asked.saturating_sub(self.begun) <= max_age
            && self.consulted.iter().all(|(path, then)| stamp(path) == *then)
    }
}

fn question(config: &Config, wanted: &Wanted, driver: &Version) -> u64 {
    let mut sum = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), wanted, driver.as_str()).hash(&mut sum);
    (&config.driver_root, &config.files.add).hash(&mut sum);
    sum.finish()
}

/// Sums up what the kernel shows of the GPUs without waking the driver.
fn fingerprint() -> u64 {
    let mut sum = DefaultHasher::new();
    kernel::boot_id().hash(&mut sum);
    // A reloaded module gets a new directory, and may number the GPUs differently.
    fs::metadata("/sys/module/nvidia").ok().map(|module| module.ino()).hash(&mut sum);
    for gpu in kernel::bus_ids() {
        (gpu, kernel::is_off_the_bus(gpu)).hash(&mut sum);
    }
    // A GPU's directory appears when the GPU starts. Only the instances in it count.
    for gpu in file::names(format!("{PROC}/capabilities")) {
        for instance in file::names(format!("{PROC}/capabilities/{gpu}/mig")) {
            (&gpu, instance).hash(&mut sum);
        }
    }
    sum.finish()
}

/// Sums up what decides which GPUs this process may open.
fn viewer() -> u64 {
    let mut sum = DefaultHasher::new();
    fs::read("/proc/self/cgroup").ok().hash(&mut sum);
    fs::read_link("/proc/self/ns/mnt").ok().hash(&mut sum);
    rustix::process::getgroups().ok().hash(&mut sum);
    sum.finish()
}

fn read(dir: &Path) -> Option<Entry> {
    let text = fs::read_to_string(dir.join(NAME)).ok()?;
    let (sum, json) = text.split_once('\n')?;
    (sum == checksum(json)).then(|| serde_json::from_str(json).ok())?
}

fn write(dir: &Path, entry: &Entry) -> std::io::Result<()> {
    let json = serde_json::to_string(entry)?;
    file::replace(&dir.join(NAME), format!("{}\n{json}", checksum(&json)).as_bytes(), None)
}

/// One wrong digit would still be JSON, and would give a container another's GPU.
fn checksum(json: &str) -> String {
    let mut sum = DefaultHasher::new();
    json.hash(&mut sum);
    format!("{:016x}", sum.finish())
}

/// Without the lock we only ask NVML once more than was needed.
fn lock(dir: &Path, patience: Duration) -> Option<File> {
    let mut options = File::options();
    let lock = options.append(true).create(true).mode(0o600).open(dir.join("host.lock")).ok()?;
    file::lock_within(&lock, patience).ok()?.then_some(lock)
}
