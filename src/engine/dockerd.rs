//! This host's running Docker daemon: what it has loaded, and having it load its config again.
//!
//! It is asked on its own socket, since the `docker` command may be set to talk to another machine.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rungpu_linux::{clock, file, processes};
use rungpu_runtime::oci::engine::docker::PID_FILE;
use rungpu_runtime::text;
use rungpu_runtime::version::Version;
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::docker::Runtimes;
use super::version_line;

const SOCKET: &str = "/run/docker.sock";
const PROBE: &str = "rungpuctl-asks-whether-docker-knows-gpus";
const MAX_ANSWER: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    runtimes: BTreeMap<String, InfoRuntime>,
    default_runtime: String,
}

#[derive(Deserialize)]
struct InfoRuntime {
    #[serde(default)]
    path: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    names: Vec<String>,
    labels: Option<BTreeMap<String, String>>,
}

impl Container {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", |name| name.trim_start_matches('/'))
    }

    pub fn is_in_a_pod(&self) -> bool {
        self.labels.as_ref().is_some_and(|labels| labels.contains_key("io.kubernetes.pod.name"))
    }
}

/// The pid and start time of the daemon, if it runs. Connecting to its socket would start it.
fn process() -> Option<(u32, u64)> {
    let in_file = file::read_text(PID_FILE, 64).ok().and_then(|text| text::number(text.trim()));
    if let Some(daemon) = in_file.and_then(as_daemon) {
        return Some(daemon);
    }
    // It may have been told to write that file elsewhere.
    processes::pids().filter_map(as_daemon).find(|(pid, _)| is_the_hosts(*pid))
}

fn as_daemon(pid: u32) -> Option<(u32, u64)> {
    let stat = processes::stat(pid)?;
    (stat.comm == "dockerd").then_some((pid, stat.starttime))
}

/// A rootless daemon is not, and neither is one in a container.
fn is_the_hosts(pid: u32) -> bool {
    let Some(status) = processes::status(pid) else { return false };
    let is_in_a_container = status.nspid.is_some_and(|ids| ids.len() > 1);
    status.euid == 0 && !is_in_a_container
}

pub fn is_running() -> bool {
    process().is_some()
}

/// That of the program that is installed.
pub fn version() -> Option<Version> {
    // `Docker version 26.1.5+dfsg1, build 411e817`
    version_line("dockerd")?.split([' ', ',', '+', '-']).find_map(Version::parse)
}

/// Whether the daemon was running already when this file or link was put in its place.
pub fn is_older_than(path: &Path) -> bool {
    let Some((_, start)) = process() else { return false };
    let started = clock::date_of(processes::start_time(start));
    // Both are in whole seconds.
    fs::symlink_metadata(path).is_ok_and(|it| started <= it.ctime().unsigned_abs() + 1)
}

pub fn runtimes() -> Result<Runtimes> {
    let info: Info = serde_json::from_value(call("GET /info", None)?)?;
    let programs = info.runtimes.into_iter().map(|(name, runtime)| (name, runtime.path));
    Ok(Runtimes { programs: programs.collect(), default: Some(info.default_runtime) })
}

pub fn running_containers() -> Result<Vec<Container>> {
    Ok(serde_json::from_value(call("GET /containers/json", None)?)?)
}

/// The daemon looks for a maker's programs only when it starts, and does not say what it has found. So
/// we have it try a container that has no image, asks for no GPU and can run nothing.
pub fn knows_gpus_flag() -> Result<bool> {
    let request = json!({"DeviceIDs": ["void"], "Capabilities": [["gpu"]]});
    let container = json!({
        "Cmd": ["/nothing"],
        "HostConfig": {"DeviceRequests": [request], "NetworkMode": "none"},
    });
    // An earlier look may have been interrupted.
    let remove = format!("DELETE /containers/{PROBE}?force=true");
    let _ = call(&remove, None);
    call(&format!("POST /containers/create?name={PROBE}"), Some(&container))?;
    let started = call(&format!("POST /containers/{PROBE}/start"), None);
    call(&remove, None)?;
    Ok(!started.is_err_and(|error| error.to_string().contains("could not select device driver")))
}

/// Returns once the daemon has these runtimes. Its containers go on running.
pub fn reload(wanted: &Runtimes) -> Result<()> {
    let is_told = process().is_some_and(|daemon| processes::signal(daemon, Signal::HUP));
    ensure!(is_told, "cannot signal dockerd");
    let began = Instant::now();
    while !runtimes()?.has_all_of(wanted) {
        ensure!(
            began.elapsed() < Duration::from_secs(15),
            "Docker has not taken its new config; `journalctl -u docker` says why"
        );
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

pub fn restart() -> Result<()> {
    let status = file::program("systemctl").args(["restart", "docker"]).status();
    ensure!(
        status.is_ok_and(|status| status.success()),
        "`systemctl restart docker` has failed; see `journalctl -u docker`"
    );
    Ok(())
}

/// `request` is a method and a path. In HTTP 1.0 the answer is all that comes until the end.
fn call(request: &str, body: Option<&Value>) -> Result<Value> {
    let body = body.map(Value::to_string).unwrap_or_default();
    let exchange = || {
        let mut stream = UnixStream::connect(SOCKET)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        file::read_limited(stream, MAX_ANSWER)
    };
    let answer = exchange().with_context(|| format!("cannot ask Docker on {SOCKET}"))?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").context("Docker's answer is cut short")?;
    let is_success = head.split(' ').nth(1).is_some_and(|status| status.starts_with('2'));
    ensure!(is_success, "Docker answers {}", body.trim());
    Ok(if body.is_empty() { Value::Null } else { serde_json::from_str(body)? })
}
