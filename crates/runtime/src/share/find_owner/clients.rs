//! The processes that are connected to Docker's daemon.
//!
//! They are found from the daemon's side: the kernel says who is at the other end of each of its
//! sockets. So the cost does not grow with the number of processes on the host.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rungpu_linux::{clock, file, processes, stderr};
use rustix::io::Errno;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::command::{Command, ComposeVariables};
use crate::oci::engine::docker::{Created, PID_FILE};
use crate::request::LEASE;
use crate::text;

/// A `docker run`, or a call of Compose that starts containers.
pub struct Client {
    /// The person behind it. `None` if it is in a container, whose users are not the host's.
    pub uid: Option<u32>,
    pub began: SystemTime,
    pub connections: usize,
    /// Whether it is stopped, or cannot get rid of its output. Such a one stays connected long after
    /// its container has ended, and asks for no start.
    pub is_stalled: bool,
    /// The `RUNGPU_LEASE` in its environment.
    pub lease: Option<String>,
    pub command: Command,
}

/// The other end of some of the daemon's sockets.
struct Peer {
    uid: u32,
    connections: usize,
}

impl Client {
    pub fn may_have_made(&self, container: &Created) -> bool {
        self.began <= container.created && self.command.fits(container)
    }

    /// Before `docker run` asks for the start, it leaves a request open that waits for the end.
    pub fn may_be_starting(&self) -> bool {
        self.connections > 1 || matches!(self.command, Command::Compose(_))
    }
}

/// The clients of the daemon that has this data root.
pub fn connected(data_root: &Path) -> Result<Vec<Client>> {
    // In this order a delay between the two makes clients older, which never rules one out.
    let now = SystemTime::now();
    let boot = now - clock::since_boot();
    let our_pids = fs::read_link("/proc/self/ns/pid")?;
    let peers = peers_of_daemon(data_root)?;
    Ok(peers.iter().filter_map(|(&pid, peer)| client(pid, peer, boot, &our_pids)).collect())
}

fn peers_of_daemon(data_root: &Path) -> Result<BTreeMap<u32, Peer>> {
    let written =
        fs::read_to_string(PID_FILE).with_context(|| format!("cannot read {PID_FILE}"))?;
    let not_running = || format!("{PID_FILE} names no running process");
    let pid: u32 = text::number(written.trim()).with_context(not_running)?;
    let daemon = processes::pidfd(pid).with_context(not_running)?;

    let mut sockets: Vec<RawFd> = Vec::new();
    let mut has_data_root = false;
    let dir = format!("/proc/{pid}/fd");
    let descriptors = fs::File::open(&dir)?;
    for name in file::names(&dir) {
        let Ok(target) = rustix::fs::readlinkat(&descriptors, &name, []) else { continue };
        let target = target.to_string_lossy();
        if target.starts_with("socket:") {
            sockets.extend(text::number::<RawFd>(&name));
        }
        has_data_root |= Path::new(&*target).starts_with(data_root);
    }
    ensure!(has_data_root, "{PID_FILE} names another daemon than that of {}", data_root.display());

    let mut peers = BTreeMap::new();
    for socket in sockets {
        if let Some((pid, uid)) = other_end(&daemon, socket)? {
            peers.entry(pid).or_insert(Peer { uid, connections: 0 }).connections += 1;
        }
    }
    Ok(peers)
}

/// The pid and uid of whoever has connected. Nothing is read from the socket or changed in it.
fn other_end(daemon: &OwnedFd, socket: RawFd) -> Result<Option<(u32, u32)>> {
    let copy = match pidfd_getfd(daemon, socket, PidfdGetfdFlags::empty()) {
        Ok(copy) => copy,
        Err(Errno::BADF) => return Ok(None),
        Err(error) => {
            return Err(error).context("cannot see dockerd's sockets, which takes Linux 5.6");
        }
    };
    let Ok(peer) = getsockopt(&copy, PeerCredentials) else { return Ok(None) };
    Ok((peer.pid() > 0).then(|| (peer.pid().unsigned_abs(), peer.uid())))
}

/// `None` if it has ended, or is something else.
fn client(pid: u32, peer: &Peer, boot: SystemTime, our_pids: &Path) -> Option<Client> {
    let line = processes::command_line(pid)?;
    let environment = processes::environment(pid)?;
    let variables = BTreeMap::from_iter(environment.iter().filter_map(|it| it.split_once('=')));
    let words = Vec::from_iter(line.iter().map(String::as_str));
    let mut command = Command::parse(&words, &ComposeVariables::of(&variables))?;
    if let Command::Compose(compose) = &mut command {
        compose.run_from(&working_dir(pid, variables.get("PWD").copied())?);
    }

    let is_on_host = fs::read_link(format!("/proc/{pid}/ns/pid")).ok()? == our_pids;
    let mut uid = peer.uid;
    if uid == 0 {
        uid = behind_sudo(pid, variables.get("SUDO_UID").copied()).unwrap_or(0);
    }
    let stat = processes::stat(pid)?;
    Some(Client {
        uid: is_on_host.then_some(uid),
        began: boot + processes::start_time(stat.starttime),
        connections: peer.connections,
        is_stalled: stat.state == 'T' || has_full_output(pid),
        lease: variables.get(LEASE).map(ToString::to_string),
        command,
    })
}

fn has_full_output(pid: u32) -> bool {
    let Some(process) = processes::pidfd(pid) else { return false };
    let mut outputs =
        [1, 2].into_iter().flat_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()));
    outputs.any(|output| !stderr::has_room(output))
}

/// Like Compose, we take the shell's name for the directory, which may lead through links.
fn working_dir(pid: u32, shells: Option<&str>) -> Option<PathBuf> {
    let link = PathBuf::from(format!("/proc/{pid}/cwd"));
    match shells.map(Path::new) {
        Some(dir) if dir.is_absolute() && file::is_same(dir, &link) => Some(dir.to_owned()),
        _ => fs::read_link(link).ok(),
    }
}

/// The ordinary user who has become root. `su -` drops sudo's variables, but not the login.
fn behind_sudo(pid: u32, sudo_uid: Option<&str>) -> Option<u32> {
    let ordinary = |uid: &str| text::number(uid.trim()).filter(|uid| ![0, u32::MAX].contains(uid));
    let login_uid = || fs::read_to_string(format!("/proc/{pid}/loginuid")).ok();
    sudo_uid.and_then(ordinary).or_else(|| ordinary(&login_uid()?))
}
