//! The part of the self-test that runs beside the GPU: in a test container, or on the host.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rungpu_linux::devices;
use rungpu_linux::sys::child;
use rungpu_runtime::gpu::{self, Vendor};
use rungpu_runtime::makes::nvidia::cuda::Cuda;
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::kernel;

pub const COMMAND: &str = "selftest-probe";
/// For making a context, and for compiling and running the kernel.
const KERNEL_LIMIT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    checks: Vec<Check>,
    /// How many seconds the driver may take to start
    #[arg(long)]
    start_limit: u64,
    /// The major number of GPU device nodes
    #[arg(long, default_value_t)]
    major: u32,
    /// The minor numbers to try to open
    #[arg(long)]
    minor: Vec<u32>,
    /// The nodes of which to say whether a cgroup denies them
    #[arg(long)]
    node: Vec<String>,
    /// Also write the findings to this file
    #[arg(long)]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, ValueEnum)]
pub enum Check {
    Nodes,
    Load,
    Smi,
    Open,
    Reach,
    Kernel,
}

/// For each check, the words that it found or why it failed.
pub type Findings = BTreeMap<Check, Result<Vec<String>, Failure>>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Failure {
    Error(String),
    /// The driver never answered. Asking it again would only take as long once more.
    Hang(String),
}

pub fn run(args: &Args) -> Findings {
    let mut findings = Findings::new();
    let mut hang = None;
    let mut driver_start = Duration::ZERO;
    for &check in &args.checks {
        let uses_driver = matches!(check, Check::Load | Check::Smi | Check::Kernel);
        if uses_driver && let Some(hang) = &hang {
            findings.insert(check, Err(Failure::clone(hang)));
            continue;
        }
        let began = Instant::now();
        let finding = find(check, args, driver_start).map_err(Failure::from);
        if check == Check::Load {
            driver_start = began.elapsed();
        }
        if let Err(failure @ Failure::Hang(_)) = &finding {
            hang = Some(failure.clone());
        }
        findings.insert(check, finding);
    }
    // If this fails, whoever waits for the file reports that it is missing.
    if let Some(file) = args.output.as_ref().and_then(|path| File::create(path).ok()) {
        let _ = serde_json::to_writer(file, &findings);
    }
    findings
}

/// `driver_start` is how long `cuInit` has taken on this host.
fn find(check: Check, args: &Args, driver_start: Duration) -> Result<Vec<String>> {
    let start_limit = Duration::from_secs(args.start_limit);
    match check {
        Check::Nodes => open_own_nodes().map(|()| Vec::new()),
        Check::Load => isolated(start_limit, "cuInit", || Cuda::load().map(|_| Vec::new())),
        Check::Smi => listed_by_smi(&mut Command::new("nvidia-smi"), start_limit),
        Check::Open => minors_that_open(args.major, &args.minor),
        Check::Reach => {
            Ok(args.node.iter().filter(|it| !devices::is_denied(it)).cloned().collect())
        }
        Check::Kernel => {
            // Its process has to start the driver again.
            let limit = KERNEL_LIMIT + driver_start * 2;
            isolated(limit, "the kernel", || Ok(vec![kernel::prove(&Cuda::load()?)?.to_string()]))
        }
    }
}

/// Does work that starts the driver in a child, since a driver can crash or hang.
pub fn isolated(
    limit: Duration,
    what: &str,
    work: impl FnOnce() -> Result<Vec<String>>,
) -> Result<Vec<String>> {
    child::run_isolated(limit, work)?.ok_or_else(|| {
        let seconds = limit.as_secs();
        let message =
            format!("{what} did not finish within {seconds}s; look for a hung GPU in `dmesg`");
        Failure::Hang(message).into()
    })
}

pub fn is_hang(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Failure::Hang(_)))
}

/// The UUIDs that `nvidia-smi -L` prints.
pub fn listed_by_smi(smi: &mut Command, limit: Duration) -> Result<Vec<String>> {
    isolated(limit, "nvidia-smi", || {
        let output = smi.arg("-L").stdin(Stdio::null()).output().context("nvidia-smi")?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        ensure!(output.status.success(), "nvidia-smi -L: {}", format!("{stderr}{stdout}").trim());
        let uuids = stdout.lines().filter_map(|line| line.split_once("(UUID: ")?.1.split_once(')'));
        Ok(uuids.map(|(uuid, _)| gpu::with_prefix(uuid)).collect())
    })
}

/// An error other than a denial comes from the driver, which the call has therefore reached.
fn open_own_nodes() -> Result<()> {
    let mut paths = Vec::new();
    for pattern in Vendor::ALL.iter().flat_map(|vendor| vendor.names().node_patterns) {
        paths.extend(glob::glob(&format!("/dev/{pattern}"))?.flatten());
    }
    for path in paths {
        let is_writable = path.metadata().is_ok_and(|node| !node.permissions().readonly());
        if let Err(error) = File::options().read(true).write(is_writable).open(&path) {
            let is_denied = error.kind() == std::io::ErrorKind::PermissionDenied;
            ensure!(!is_denied, "cannot open {}: {error}", path.display());
        }
    }
    Ok(())
}

/// It makes the nodes itself, as a container could, so the answer is the cgroup's.
fn minors_that_open(major: u32, minors: &[u32]) -> Result<Vec<String>> {
    let node = Path::new("/dev/selftest");
    let mut open = Vec::new();
    for &minor in minors {
        let number = rustix::fs::makedev(major, minor);
        match rustix::fs::mknodat(CWD, node, FileType::CharacterDevice, Mode::RUSR, number) {
            Err(Errno::PERM) => continue,
            made => made.context("mknod")?,
        }
        // Any other error comes from the driver, so the cgroup has let the call through.
        let error = File::open(node).err().and_then(|error| Errno::from_io_error(&error));
        open.extend((error != Some(Errno::PERM)).then(|| minor.to_string()));
        fs::remove_file(node)?;
    }
    Ok(open)
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Error(format!("{error:#}")))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Error(message) | Self::Hang(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Failure {}
