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
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::kernel::{self, PCI_DEVICES, PROC};
use super::search::{Search, Stamp, stamp};
use super::{Host, Refresh, Wanted};
use crate::config::Config;
use crate::format::version::Version;
use crate::sys::since_boot;
use crate::{file, user};

const NAME: &str = "host";
/// A lost GPU can come back, after a reset, without leaving a trace.
const LOST_GPU_RETRY: Duration = Duration::from_secs(30);

#[derive(Deserialize, Serialize)]
struct Entry {
    /// Sums of what was asked, and of what the kernel said then.
    question: u64,
    fingerprint: u64,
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
    discover: impl FnOnce(&Search, Duration) -> Result<Host>,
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
    let (begun, fingerprint) = (since_boot(), fingerprint());
    let search = Search::new(&config.driver_root)?;
    let entry = Entry {
        host: discover(&search, begun.saturating_sub(asked))?,
        consulted: search.consulted(),
        question,
        fingerprint,
        begun,
    };
    if let Some(dir) = &dir
        && let Err(error) = write(dir, &entry)
    {
        log::warn!("cannot cache the GPU list in {}, so starts are slower: {error}", dir.display());
    }
    Ok(entry.host)
}

impl Entry {
    fn serves(&self, refresh: Refresh, asked: Duration) -> bool {
        let has_mig = self.host.gpus.iter().any(|gpu| gpu.migs.is_some());
        let max_age = match refresh {
            Refresh::JustChecked => return true,
            Refresh::Always => Duration::ZERO,
            Refresh::IfMigIsOn if has_mig => Duration::ZERO,
            _ if !self.host.lost.is_empty() => LOST_GPU_RETRY,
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
    for gpu in file::names(format!("{PROC}/gpus")) {
        // The vendor id of a GPU that has fallen off the bus reads as ffff.
        let mut vendor = [0; 2];
        let config_space = File::open(format!("{PCI_DEVICES}/{gpu}/config"));
        let _ = config_space.and_then(|mut file| file.read_exact(&mut vendor));
        (gpu, vendor).hash(&mut sum);
    }
    for gpu in file::names(format!("{PROC}/capabilities")) {
        file::names(format!("{PROC}/capabilities/{gpu}/mig")).hash(&mut sum);
    }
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
