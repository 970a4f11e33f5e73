//! Whether Slurm and Podman are set up so that a container stays within its job.

use std::path::{Path, PathBuf};

use rungpu_linux::cgroupfs::Cgroupfs;
use rungpu_linux::{file, has_systemd};
use rungpu_runtime::config::{Config, Scheduler};
use rungpu_runtime::oci::runtime;
use rungpu_runtime::text;

use super::findings::Check;
use crate::admin::epilog;
use crate::engine::{self, Engine};

const MAX_SIZE: usize = 4 << 20;
/// Slurm itself has no limit, and would go round in circles.
const MAX_INCLUDE_DEPTH: u32 = 4;
/// Where the packages put `slurm.conf`, and where a node without config files keeps its copy.
const SLURM_CONFS: [&str; 5] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];

/// One of Slurm's files, as its keys in lower case and their values.
struct Settings {
    path: PathBuf,
    pairs: Vec<(String, String)>,
}

pub fn check(mut check: Check, config: &Config) {
    match config.allocator.scheduler {
        Some(Scheduler::Slurm) => {
            slurm(&mut check);
            podman(&mut check);
            check.ok("Slurm keeps each container within its job");
        }
        Some(Scheduler::Other) => check.ok("another scheduler gives out the GPUs"),
        None if runtime::find(&["slurmd"]).is_ok() => check.warning(
            "this host has slurmd, but rungpu gives out GPUs as if it had not, so a container can \
             get another job's; set scheduler = \"slurm\" under [allocator]",
            "sudoedit /etc/rungpu/config.toml",
        ),
        None => {}
    }
}

fn slurm(check: &mut Check) {
    let named = std::env::var_os("SLURM_CONF").map(PathBuf::from);
    let Some(path) = named.into_iter().chain(SLURM_CONFS.map(Into::into)).find(|it| it.exists())
    else {
        let message = "cannot find slurm.conf, so Slurm's settings have not been checked";
        return check.warning(message, "SLURM_CONF=/path/to/slurm.conf rungpuctl doctor");
    };
    let main = Settings::read(path);
    devices_are_constrained(check, &main);
    epilog_ends_containers(check, &main);
    srun_calls_us(check, &main.beside("oci.conf"));
    user_sessions_are_out_of_reach(check, &main);
}

fn devices_are_constrained(check: &mut Check, main: &Settings) {
    let cgroup = main.beside("cgroup.conf");
    let is_yes = |value: &str| ["yes", "true", "up", "1"].contains(&&*value.to_lowercase());
    if !cgroup.last("constraindevices").is_some_and(is_yes) {
        cgroup.lacks(check, "ConstrainDevices=yes", "each job can open every GPU");
    }
    if !main.last("taskplugin").is_some_and(|plugins| plugins.contains("cgroup")) {
        main.lacks(check, "TaskPlugin=task/cgroup", "each job can open every GPU");
    }
    // That is the default.
    if !main.last("proctracktype").is_none_or(|plugin| plugin.contains("cgroup")) {
        main.lacks(check, "ProctrackType=proctrack/cgroup", "a container can outlive its job");
    }
}

fn epilog_ends_containers(check: &mut Check, main: &Settings) {
    let scripts = Vec::from_iter(main.all("epilog").flat_map(glob::glob).flatten().flatten());
    if scripts.is_empty() {
        let message = format!(
            "{} names no Epilog that exists, so containers can outlive their jobs; see {}",
            main.path.display(),
            shipped("slurm.conf")
        );
        let needs_it = Engine::Docker.is_installed() || Cgroupfs::filtering() == Some(Cgroupfs::V1);
        if needs_it {
            return check.error(message, main.edit());
        }
        return check.warning(message, main.edit());
    }
    if let Some(script) = scripts.iter().find(|it| runtime::find(&[it.to_string_lossy()]).is_err())
    {
        return check.error(
            format!("{} is not executable, so Slurm drains the node after a job", script.display()),
            format!("chmod +x {}", text::shell_word(&script.to_string_lossy())),
        );
    }
    let is_ours = scripts.iter().any(|script| file::is_same(script, shipped("epilog").as_ref()));
    // No search of a site's own script can tell what it does.
    let changed = scripts.iter().filter_map(|script| script.metadata().ok()?.modified().ok()).max();
    let has_called_us = epilog::last_run().is_some_and(|run| Some(run) >= changed);
    if !is_ours && !has_called_us {
        check.warning(
            format!(
                "the Epilog in {} has not been seen to run `rungpuctl evict --job`; if that is still \
                 so after a job has ended on this node, containers can outlive their jobs",
                main.path.display()
            ),
            "srun --nodelist \"$(hostname -s)\" true && sleep 5 && rungpuctl doctor",
        );
    }
}

fn srun_calls_us(check: &mut Check, oci: &Settings) {
    let line = oci.last("runtimerun").or(oci.last("runtimecreate")).unwrap_or_default();
    let is_ours = |word: &&str| {
        let name = word.rsplit('/').next().unwrap_or_default();
        name == "rungpu" || name.starts_with("nvidia-container-runtime")
    };
    let shown = oci.path.display();
    let fix = format!("cp {} {}", shipped("oci.conf"), text::shell_word(&shown.to_string()));
    match line.split_whitespace().find(is_ours) {
        Some(program) if runtime::find(&[program]).is_ok() => {}
        Some(program) => check.error(format!("{shown} names {program}, which is gone"), fix),
        None => {
            let message =
                format!("{shown} does not call rungpu, so `srun --container` gets no GPU");
            check.warning(message, fix);
        }
    }
}

/// What a site's own `TaskProlog` prints is not ours to judge.
fn user_sessions_are_out_of_reach(check: &mut Check, main: &Settings) {
    if Engine::Podman.is_installed() && has_systemd() && main.last("taskprolog").is_none() {
        let message = format!(
            "{} has no TaskProlog, so Podman leaves the job of a user who is also logged in, and is \
             refused GPUs; see {}",
            main.path.display(),
            shipped("slurm.conf")
        );
        check.warning(message, main.edit());
    }
}

fn podman(check: &mut Check) {
    if !Engine::Podman.is_installed() {
        return;
    }
    // The check of the engine itself reports a file that cannot be read.
    let Ok(manager) = engine::podman::cgroup_manager() else { return };
    if manager.as_deref() != Some("cgroupfs") {
        check.warning(
            "Podman's cgroup_manager is not \"cgroupfs\", so its containers leave their jobs and \
             are refused GPUs",
            format!(
                "install -Dm644 {} /etc/containers/containers.conf.d/slurm.conf",
                shipped("podman.conf")
            ),
        );
    }
}

/// One of the files that were installed with us.
fn shipped(name: &str) -> String {
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    prefix.join("share/rungpu/slurm").join(name).display().to_string()
}

/// Empty if it cannot be read, as Slurm's optional files are when they are missing.
fn read_text(path: &Path) -> String {
    file::read_text(path, MAX_SIZE).unwrap_or_default()
}

impl Settings {
    fn read(path: PathBuf) -> Self {
        let mut settings = Self { path: path.clone(), pairs: Vec::new() };
        settings.add_file(&path, 0);
        settings
    }

    fn add_file(&mut self, path: &Path, depth: u32) {
        let text = read_text(path).replace("\\\r\n", "").replace("\\\n", "");
        for line in text.lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            match line.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    if depth < MAX_INCLUDE_DEPTH {
                        self.add_file(&self.path.with_file_name("").join(name.trim()), depth + 1);
                    }
                }
                _ => self.pairs.extend(pairs_in(line)),
            }
        }
    }

    fn beside(&self, name: &str) -> Self {
        Self::read(self.path.with_file_name(name))
    }

    fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.pairs.iter().filter(move |(its, _)| its == key).map(|(_, value)| value.as_str())
    }

    fn last(&self, key: &str) -> Option<&str> {
        self.all(key).last()
    }

    fn lacks(&self, check: &mut Check, line: &str, outcome: &str) {
        check.error(format!("{} lacks {line}, so {outcome}", self.path.display()), self.edit());
    }

    fn edit(&self) -> String {
        format!("sudoedit {}", text::shell_word(&self.path.to_string_lossy()))
    }
}

/// A line can have several. A value with blanks is in double quotes.
fn pairs_in(mut line: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    while let Some((key, rest)) = line.split_once('=') {
        let rest = rest.trim_start();
        let (value, after) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        pairs.push((key.trim().to_lowercase(), value.to_owned()));
        line = after;
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_line_gives_back_the_pairs_that_it_was_made_of(
            pairs in prop::collection::vec(("[a-z]{1,8}", "[a-z/=]{1,8}( [a-z=]{1,3})?"), 0..4),
            equals in " ?= ?",
        ) {
            let written = |(key, value): &(String, String)| {
                let quote = if value.contains(' ') { "\"" } else { "" };
                format!("{}{equals}{quote}{value}{quote}", key.to_uppercase())
            };
            prop_assert_eq!(pairs_in(&Vec::from_iter(pairs.iter().map(written)).join("\t")), pairs);
        }
    }
}
