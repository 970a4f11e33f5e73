//! The last [`Host`] that was discovered, so that a warm start loads no NVML.
//!
//! ```text
//! /run/rungpu/host        root's; another user has $XDG_RUNTIME_DIR/rungpu/host
//! /run/rungpu/host.lock   held while discovering, so that cold starts share one answer
//! /run/rungpu/host.gpus   replaced when root finds the GPUs changed, which ends the users' caches
//! ```
//!
//! The file is a checksum on a line of its own, and then JSON. It is disposable: one that is
//! stale, damaged, or from another release is made anew.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rungpu_linux;
use rungpu_linux::clock::since_boot;
use rungpu_linux::{file, pci, processes, user};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::module::PROC;
use super::search::{Search, Stamp, stamp};
use super::source::Source;
use super::{listing, table};
use crate::config::{Config, SearchPaths};
use crate::driver::{Host, Refresh};
use crate::gpu::{BusId, Device, Fault};
use crate::state;
use crate::state::json::{self, Format};

/// A missing GPU can come back, after a reset, without leaving a trace.
const MISSING_GPU_RETRY: Duration = Duration::from_secs(30);
/// How often a collector of metrics may start GPUs that are not in persistence mode.
const IDLE_GPU_RETRY: Duration = Duration::from_secs(300);

#[derive(Deserialize, Serialize)]
struct Entry {
    question: Question,
    kernel: KernelView,
    /// Who asked, if NVML left out GPUs. It may show them to another process.
    viewer: Option<String>,
    consulted: Vec<(PathBuf, Stamp)>,
    /// When discovery began, since boot.
    begun: Duration,
    host: Host,
}

/// What discovery depends on, apart from the machine.
#[derive(Deserialize, PartialEq, Serialize)]
struct Question {
    /// Our version, and a checksum of our table of files.
    rungpu: (String, u64),
    source: Source,
    csv_dir: PathBuf,
    root: PathBuf,
    search: SearchPaths,
    added: Vec<PathBuf>,
}

/// What the kernel shows of the GPUs without waking the driver.
#[derive(Deserialize, PartialEq, Serialize)]
struct KernelView {
    boot: String,
    /// A reloaded module gets a new directory, and may number the GPUs differently.
    module_inode: Option<u64>,
    /// Each GPU, and whether it has fallen off the bus.
    gpus: Vec<(BusId, bool)>,
    mig_instances: Vec<String>,
}

/// Users look only at whether this file has been replaced.
#[derive(Deserialize, PartialEq, Serialize)]
struct RootsGpus {
    gpus: Vec<String>,
}

impl Format for RootsGpus {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 1 << 20;
}

/// `discover` is told how long we have already waited for someone else's discovery.
pub fn get_or_discover(
    config: &Config,
    refresh: Refresh,
    source: &Source,
    discover: impl Fn(&Search, Duration) -> Result<Host>,
) -> Result<Host> {
    let asked = since_boot();
    let question = Question::new(config, source);
    // Each job has a cgroup of its own and seldom a runtime directory, so a user's cache would
    // always be cold. Root's has every GPU, and the cgroup then says which are the job's.
    if config.allocator.scheduler.is_some()
        && user::is_rootless()
        && let Some(host) = roots(config, refresh, source)
    {
        return Ok(host);
    }
    let dir = state::own_run_dir();
    let is_roots = dir.as_deref() == Some(Path::new(state::RUN_DIR));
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
        let (begun, kernel) = (since_boot(), KernelView::now());
        let search = Search::new(config)?;
        if !is_roots {
            search.note(PathBuf::from(state::ROOTS_GPUS));
        }
        let host = discover(&search, begun.saturating_sub(asked))?;
        let is_partial = host.missing.iter().any(|gpu| !matches!(gpu.fault, Fault::Lost(_)));
        let (viewer, consulted) = (is_partial.then(viewer), search.consulted());
        anyhow::Ok(Entry {
            question: Question::new(config, source),
            kernel,
            viewer,
            consulted,
            begun,
            host,
        })
    };
    let mut entry = ask()?;
    // Starting the GPUs can itself change what the kernel shows.
    if entry.kernel != KernelView::now() {
        entry = ask().unwrap_or(entry);
    }
    // What root sees from inside one job must not take the place of the list that all jobs read.
    let is_jobs_view = entry.host.missing.iter().any(|gpu| gpu.fault == Fault::Forbidden);
    if is_roots && is_jobs_view && config.allocator.scheduler.is_some() {
        return Ok(entry.host);
    }
    if let Some(dir) = &dir
        && let Err(error) = write(dir, &entry)
    {
        log::warn!("cannot cache the GPU list in {}, so starts are slower: {error}", dir.display());
    }
    if is_roots && let Err(error) = tell_users(&entry.host) {
        log::warn!("{error:#}");
    }
    Ok(entry.host)
}

/// What root has cached, if that answers this question.
pub fn roots(config: &Config, refresh: Refresh, source: &Source) -> Option<Host> {
    let entry = read(Path::new(state::RUN_DIR))?;
    let is_valid =
        entry.question == Question::new(config, source) && entry.serves(refresh, since_boot());
    is_valid.then_some(entry.host)
}

/// A GPU can fail, or have MIG turned on, without a trace that the kernel shows. Root asks the driver
/// far more often than a user, whose cache would otherwise last until the next boot.
fn tell_users(host: &Host) -> Result<()> {
    let describe = |device: Device| {
        format!(
            "{device} {} {} mig={}",
            device.uuid(),
            device.gpu.node(),
            device.gpu.migs.is_some()
        )
    };
    let now = RootsGpus { gpus: host.devices().map(describe).collect() };
    if json::read::<RootsGpus>(state::ROOTS_GPUS).is_ok_and(|told| told == now) {
        return Ok(());
    }
    json::write(state::ROOTS_GPUS, &now)
}

pub fn last_known() -> Option<Host> {
    let entry = [Some(state::RUN_DIR.into()), state::own_run_dir()]
        .iter()
        .flatten()
        .find_map(|dir| read(dir))?;
    (entry.kernel.boot == rungpu_linux::boot_id()).then_some(entry.host)
}

impl Entry {
    fn serves(&self, refresh: Refresh, asked: Duration) -> bool {
        if self.viewer.as_ref().is_some_and(|then| *then != viewer()) {
            return false;
        }
        let gpus = || self.host.gpus.iter();
        let max_age = match refresh {
            Refresh::Always => Duration::ZERO,
            Refresh::IfMigIsOn if gpus().any(|gpu| gpu.migs.is_some()) => Duration::ZERO,
            Refresh::UnlessItStartsGpus if gpus().all(|gpu| gpu.is_persistent) => Duration::ZERO,
            _ if !self.host.missing.is_empty() => MISSING_GPU_RETRY,
            Refresh::UnlessItStartsGpus => IDLE_GPU_RETRY,
            _ => Duration::MAX,
        };
        self.kernel == KernelView::now()
            && asked.saturating_sub(self.begun) <= max_age
            && self.consulted.iter().all(|(path, then)| stamp(path) == *then)
    }
}

impl Question {
    fn new(config: &Config, source: &Source) -> Self {
        let names = table::companions().chain(table::file_patterns().map(|(_, pattern)| pattern));
        Self {
            rungpu: (env!("CARGO_PKG_VERSION").into(), checksum(&String::from_iter(names))),
            source: source.clone(),
            csv_dir: config.csv_dir.clone(),
            root: config.driver_root.clone(),
            search: config.search.clone(),
            added: config.files.add.clone(),
        }
    }
}

impl KernelView {
    fn now() -> Self {
        // A GPU's directory appears when the GPU starts. Only the instances in it count.
        let instances = |gpu: String| {
            let names = file::names(format!("{PROC}/capabilities/{gpu}/mig"));
            names.into_iter().map(move |name| format!("{gpu}/{name}"))
        };
        let is_off_the_bus =
            |gpu: BusId| pci::is_off_the_bus(&Path::new(pci::PCI_DEVICES).join(gpu.to_string()));
        let (gpus, capabilities) =
            (listing::bus_ids(), file::names(format!("{PROC}/capabilities")));
        Self {
            boot: rungpu_linux::boot_id().into(),
            module_inode: fs::metadata("/sys/module/nvidia").ok().map(|module| module.ino()),
            gpus: gpus.into_iter().map(|gpu| (gpu, is_off_the_bus(gpu))).collect(),
            mig_instances: capabilities.into_iter().flat_map(instances).collect(),
        }
    }
}

/// What decides which GPUs this process may open.
fn viewer() -> String {
    let cgroups = processes::cgroups("self");
    let (mounts, groups) = (processes::mounts("self"), rustix::process::getgroups());
    format!("{cgroups:?} {mounts:?} {groups:?}")
}

fn read(dir: &Path) -> Option<Entry> {
    let text = fs::read_to_string(dir.join(state::HOST_CACHE)).ok()?;
    let (sum, json) = text.split_once('\n')?;
    (sum.parse() == Ok(checksum(json))).then(|| serde_json::from_str(json).ok())?
}

fn write(dir: &Path, entry: &Entry) -> std::io::Result<()> {
    let json = serde_json::to_string(entry)?;
    file::replace(
        &dir.join(state::HOST_CACHE),
        format!("{}\n{json}", checksum(&json)).as_bytes(),
        None,
    )
}

/// One wrong digit would still be JSON, and would give a container another's GPU.
fn checksum(text: &str) -> u64 {
    SipHasher13::new().hash(text.as_bytes())
}

/// Without the lock we only ask NVML once more than was needed.
fn lock(dir: &Path, patience: Duration) -> Option<File> {
    let lock = file::open_lock(&dir.join("host.lock")).ok()?;
    file::lock_within(&lock, patience).ok()?.then_some(lock)
}
