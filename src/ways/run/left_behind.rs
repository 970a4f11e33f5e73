//! What a command leaves running when it ends, and whether that is the job.
//!
//! `tmux new -d JOB` and `setsid JOB` return at once, and the job opens its GPU later. But a command
//! can also start a daemon in passing, which must not hold GPUs for good.

use std::path::Path;
use std::time::{Duration, Instant};

use rungpu_linux::clock::since_boot;
use rungpu_linux::life::MAX_PROCESSES;
use rungpu_linux::processes::{self, Stat};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::text::shell_word;

/// A daemon that is younger than this may not have got as far as opening its GPU.
const TIME_TO_OPEN: Duration = Duration::from_secs(60);
/// A daemon forks once or twice more as it starts. We look until that has stopped.
const SETTLE_STEP: Duration = Duration::from_millis(50);
const SETTLE_LIMIT: Duration = Duration::from_secs(1);
/// What engines and logins leave behind, as the kernel names it. None of it computes.
const HELPERS: [&str; 14] = [
    "aardvark-dns",
    "catatonit",
    "conmon",
    "dbus-daemon",
    "dbus-launch",
    "fuse-overlayfs",
    "gpg-agent",
    "pasta",
    "pasta.avx2",
    "podman pause",
    "rootlessport",
    "slirp4netns",
    "ssh",
    "ssh-agent",
];
/// The programs that hand a job to a server which was running before.
const LAUNCHERS: [&str; 4] = ["tmux", "systemd-run", "at", "batch"];
/// With one of these, `systemd-run` stays until the job has ended.
const STAYING_FLAGS: [&str; 6] = ["--scope", "--wait", "--pty", "--pipe", "-t", "-P"];

/// The processes that inherit the lease of the job `name`, the oldest first. Tells the user
/// wherever that may not be what they expect. `words` are those of the command.
pub fn heirs(vendor: Vendor, name: &str, words: &[String]) -> Vec<u32> {
    let own_session = processes::stat(std::process::id()).map(|stat| stat.session);
    let mut heirs = Vec::new();
    let mut daemon_heir = None;
    let mut passed_over = None;
    for (pid, stat) in settled_descendants() {
        let is_daemon = Some(stat.session) != own_session;
        if !is_daemon || !vendor.opened_by(pid).is_empty() {
            heirs.push(pid);
        } else if is_helper(pid) {
            continue;
        } else if is_young(&stat) {
            heirs.push(pid);
            daemon_heir.get_or_insert(format!("{} (process {pid})", stat.comm));
        } else {
            passed_over.get_or_insert(format!("{} (process {pid})", stat.comm));
        }
    }
    if let Some(daemon) = daemon_heir {
        log::warn!(
            "the GPUs stay held while {daemon} runs in the background; `rungpuctl evict {}` ends it",
            shell_word(name)
        );
    } else if heirs.is_empty()
        && let Some(daemon) = passed_over
    {
        log::warn!(
            "the GPUs are free again, although {daemon} still runs, since it has none of them \
             open; start a job in the background as `setsid rungpuctl run ... -- JOB`"
        );
    } else if heirs.is_empty()
        && let Some(launcher) = launcher_in(words)
    {
        log::warn!(
            "the GPUs are free again: a job that {launcher} hands to its server gets neither them \
             nor CUDA_VISIBLE_DEVICES; stop that job, and put {launcher} first, as in `{}`",
            example_with(launcher)
        );
    }
    heirs.truncate(MAX_PROCESSES);
    heirs
}

fn settled_descendants() -> Vec<(u32, Stat)> {
    let began = Instant::now();
    let mut found = descendants();
    while found.iter().any(|(_, stat)| is_young(stat)) && began.elapsed() < SETTLE_LIMIT {
        std::thread::sleep(SETTLE_STEP);
        let before = std::mem::replace(&mut found, descendants());
        if before.iter().map(|(pid, _)| pid).eq(found.iter().map(|(pid, _)| pid)) {
            break;
        }
    }
    found
}

/// Orphans become our children, so these are all that the command has left. The oldest is first.
fn descendants() -> Vec<(u32, Stat)> {
    if !processes::has_children() {
        return Vec::new();
    }
    let us = std::process::id();
    let mut all = Vec::from_iter(processes::all());
    let family = processes::family([us], &all);
    all.retain(|(pid, stat)| *pid != us && family.contains(pid) && !processes::is_dead(stat));
    all.sort_by_key(|(pid, stat)| (stat.starttime, *pid));
    all
}

fn is_young(stat: &Stat) -> bool {
    since_boot().saturating_sub(processes::start_time(stat.starttime)) < TIME_TO_OPEN
}

/// A container beneath conmon is no heir either: it has a lease of its own.
fn is_helper(pid: u32) -> bool {
    let us = std::process::id();
    let mut lineage = processes::lineage(pid).take_while(|ancestor| *ancestor != us);
    lineage.any(|process| HELPERS.contains(&processes::name(process).as_str()))
}

/// The launcher that the command runs, itself or through `sudo`, `env` or a shell.
fn launcher_in(words: &[String]) -> Option<&'static str> {
    let words = Vec::from_iter(words.iter().flat_map(|word| word.split_whitespace()));
    let runs = |launcher: &str| {
        // As arguments, the short ones are ordinary words.
        let reach = if launcher == "at" || launcher == "batch" { 1 } else { words.len() };
        words.iter().take(reach).any(|word| Path::new(word).ends_with(launcher))
    };
    let launcher = LAUNCHERS.into_iter().find(|launcher| runs(launcher))?;
    let stays = launcher == "systemd-run" && words.iter().any(|word| STAYING_FLAGS.contains(word));
    (!stays).then_some(launcher)
}

fn example_with(launcher: &str) -> &'static str {
    match launcher {
        "tmux" => "tmux new -d rungpuctl run -n 1 -- JOB",
        "systemd-run" => "systemd-run --user rungpuctl run -n 1 -- JOB",
        _ => "echo 'rungpuctl run -n 1 -- JOB' | at now",
    }
}
