//! Starting the probe: on the host, or in a container that is made of the host's own files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use rungpu_linux::elf::{self, Abi};
use rungpu_linux::file::STANDARD_PATH;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::{Library, Refresh};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::installation::{HOOK_NAME, sibling};
use rungpu_runtime::makes;
use rungpu_runtime::oci::bundle::SPEC_NAME;
use rungpu_runtime::oci::edit::Hook;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::request::{LEASE, OWNER};
use rungpu_runtime::share::lease::SELFTEST;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::dependencies;
use super::probe::{self, Check, Failure, Findings};

/// Where a test container has this program.
pub const PROGRAM: &str = "/rungpuctl";

#[derive(Clone, Copy, PartialEq)]
pub enum Through {
    /// The runtime alone, and no GPU.
    Runtime,
    Shim,
    Hook,
}

/// How a test container asks for its GPU.
pub enum Asking {
    Count,
    /// To share the one with this UUID, since none is free.
    ToShare(String),
}

/// A probe that has reported. Dropping this ends it, and with it its container and lease.
pub struct Probe {
    /// The id of its container.
    pub id: String,
    child: Child,
    findings: Findings,
    /// Its bundle, or its links to the driver.
    _dir: Option<TempDir>,
}

impl Probe {
    /// One with these further variables. `dir` is kept for as long as it runs.
    pub fn on_host(
        loaded: &Loaded,
        checks: &[Check],
        variables: &[(&str, &OsStr)],
        dir: TempDir,
    ) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments(checks, loaded)).envs(variables.iter().copied());
        Self::start(&mut command, String::new(), Some(dir))
    }

    /// One under a `rungpuctl run` that holds this GPU, which looks at these nodes.
    pub fn in_job(loaded: &Loaded, uuid: &str, nodes: &[String]) -> Result<Self> {
        let program = std::env::current_exe()?;
        let mut command = Command::new(&program);
        command.env(OWNER, SELFTEST).env_remove(LEASE);
        command.args(["run", "--wait=0", "--name", super::NAME, "--gpus", uuid, "--"]).arg(program);
        command.args(arguments(&[Check::Reach], loaded));
        command.args(nodes.iter().map(|node| format!("--node={node}")));
        Self::start(&mut command, String::new(), None)
    }

    /// A container that asks for one GPU, and tries to open those with these minors.
    pub fn in_container(
        vendor: Vendor,
        through: Through,
        asking: &Asking,
        loaded: &Loaded,
        checks: &[Check],
        minors: &[u32],
    ) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("rungpu-selftest-").tempdir()?;
        let id = dir.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut args = [vec![PROGRAM.into()], arguments(checks, loaded)].concat();
        args.extend(vendor.major()?.map(|major| format!("--major={major}")));
        args.extend(minors.iter().map(|minor| format!("--minor={minor}")));
        fs::create_dir(dir.path().join("rootfs"))?;
        fs::write(
            dir.path().join(SPEC_NAME),
            spec(vendor, through, asking, loaded, args)?.to_string(),
        )?;
        Self::start(&mut run_command(through, loaded, dir.path())?, id, Some(dir))
    }

    fn start(command: &mut Command, id: String, dir: Option<TempDir>) -> Result<Self> {
        let name = Path::new(command.get_program()).display().to_string();
        let mut errors = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        let mut probe = Self { id, child, findings: Findings::new(), _dir: dir };
        let mut line = String::new();
        BufReader::new(probe.child.stdout.take().context("it has no stdout")?)
            .read_line(&mut line)?;
        if let Ok(findings) = serde_json::from_str(&line) {
            probe.findings = findings;
            return Ok(probe);
        }
        let status = probe.child.wait()?;
        let mut said = String::new();
        errors.rewind().and_then(|()| errors.read_to_string(&mut said))?;
        bail!("{name} ended with {status}: {}", said.lines().last().unwrap_or("it gave no reason"))
    }

    pub fn has_hung(&self, check: Check) -> bool {
        matches!(self.findings.get(&check), Some(Err(Failure::Hang(_))))
    }

    pub fn found(&self, check: Check) -> Result<&[String]> {
        let finding = self.findings.get(&check).context("the probe did not check it")?;
        finding.as_deref().map_err(|failure| failure.clone().into())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.child.wait();
    }
}

/// The command that runs a bundle, as a container with the bundle's name.
pub fn run_command(through: Through, loaded: &Loaded, bundle: &Path) -> Result<Command> {
    let mut command = Command::new(match through {
        Through::Shim => sibling("rungpu")?,
        _ => runtime::find(&loaded.lenient().runtimes)?,
    });
    command.args(["run", "--bundle"]).arg(bundle).args(bundle.file_name());
    Ok(command)
}

pub fn arguments(checks: &[Check], loaded: &Loaded) -> Vec<String> {
    let start_limit = loaded.lenient().nvml_timeout.as_secs();
    let mut arguments = vec![probe::COMMAND.into(), format!("--start-limit={start_limit}")];
    let names = checks.iter().filter_map(Check::to_possible_value);
    arguments.extend(names.map(|name| name.get_name().into()));
    arguments
}

pub fn spec(
    vendor: Vendor,
    through: Through,
    asking: &Asking,
    loaded: &Loaded,
    args: Vec<String>,
) -> Result<Value> {
    let mut capabilities = vec!["CAP_MKNOD"];
    if !loaded.lenient().policy.accept_env_when_unprivileged {
        capabilities.push("CAP_SYS_ADMIN");
    }
    let mut mounts = vec![
        json!({"destination": "/proc", "type": "proc", "source": "proc"}),
        json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]}),
        json!({"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}),
    ];
    let for_driver = if through == Through::Runtime {
        BTreeMap::new()
    } else {
        dependencies::system_libraries(&makes::discover(vendor, loaded.strict()?, Refresh::Never)?)
    };
    mounts.extend(own_files(for_driver)?.into_iter().map(|(source, destination)| {
        json!({"destination": destination, "source": source, "options": ["bind", "ro"]})
    }));
    let list = vendor.names().variable;
    let mut env = vec![format!("PATH={STANDARD_PATH}"), format!("{OWNER}={SELFTEST}")];
    env.extend(match asking {
        Asking::Count => [format!("{list}=all"), "RUNGPU_COUNT=1".into()],
        Asking::ToShare(uuid) => [format!("{list}={uuid}"), "RUNGPU_HOLD=shared".into()],
    });
    let hook = Hook::ours(loaded)?;
    let hook = json!({"path": hook.path, "args": [HOOK_NAME, "prestart"], "env": hook.env});
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "mounts": mounts,
        "process": {
            "args": args,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "env": env,
            "capabilities":
                {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "hooks": {"prestart": Vec::from_iter((through == Through::Hook).then_some(hook))},
        "linux": {
            "namespaces": (["ipc", "mount", "network", "pid"].map(|kind| json!({"type": kind}))),
            // As engines have it. Where nothing covers a part of /proc, we hide no GPU there either.
            "readonlyPaths": ["/proc/sys"],
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
        },
    }))
}

/// This program with its loader and libraries, and the libraries `for_driver`: each one's path on
/// the host, and in the container.
fn own_files(for_driver: BTreeMap<String, PathBuf>) -> Result<Vec<(PathBuf, PathBuf)>> {
    let program = std::env::current_exe()?;
    let loader =
        elf::interpreter(&fs::File::open(&program)?).context("it has no dynamic loader")?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mapped = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    let libraries = Vec::from_iter(mapped.filter_map(|path| Library::at(path.as_ref())));
    let libc = libraries.iter().find(|library| library.soname == "libc.so.6");
    let libdir =
        libc.and_then(|libc| libc.path.parent()).context("glibc is not loaded")?.to_owned();

    let mut files = vec![(program, PROGRAM.into()), (loader.clone(), loader.clone())];
    files.push((loader, Abi::NATIVE.interpreter().into()));
    files.extend(libraries.into_iter().map(|library| (library.path, libdir.join(library.soname))));
    files.extend(for_driver.into_iter().map(|(soname, path)| (path, libdir.join(soname))));
    files.sort_by(|a, b| a.1.cmp(&b.1));
    files.dedup_by(|a, b| a.1 == b.1);
    Ok(files)
}
