//! Telling a job's owner that it will be ended, or has been, in the places where they look.

use std::io::Write;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::stderr;
use crate::lease::job::Job;
use crate::lease::ledger::Entry;
use crate::linux::{file, user};
use crate::text::OneLine;

/// How long the `notify` command may take for all the notices of one run together.
const NOTIFY_PATIENCE: Duration = Duration::from_secs(20);
const NOTIFIED_AT_ONCE: usize = 8;

/// What `notify` reads. These keys are a promise to scripts.
#[derive(Serialize)]
pub struct Notice {
    event: Event,
    owner: String,
    name: String,
    reason: String,
    time_left_seconds: u64,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Warning,
    Ended,
    Detached,
}

impl Notice {
    pub fn new(event: Event, job: &Job, reason: &str, time_left: Duration) -> Self {
        Self {
            event,
            owner: job.owner().name.clone(),
            name: job.label().into(),
            reason: reason.into(),
            time_left_seconds: time_left.as_secs(),
        }
    }
}

/// Writes a line to the stderr of the containers that have these leases, so that `docker logs` has
/// it. Any process can stand in a member's record, so only root's count.
pub fn tell_containers<'a>(leases: impl Iterator<Item = &'a Entry>, sentence: &str) {
    let line = format!("rungpu: {}\n", OneLine(sentence));
    let containers = leases.filter(|it| it.uid == 0 && it.is_container() && !it.is_waiting());
    let mut firsts = Vec::from_iter(
        containers.filter_map(|lease| lease.record()?.life.living().into_iter().next()),
    );
    firsts.sort_unstable();
    firsts.dedup();
    for process in firsts {
        if let Err(error) = stderr::write(process, &line) {
            log::debug!("cannot write to the stderr of process {}: {error:#}", process.0);
        }
    }
}

/// Runs the config's `notify` command once for each notice. Only root does, and a failure of it
/// keeps nothing from happening.
pub fn notify(command_line: &[String], notices: &[Notice]) {
    let Some((program, arguments)) = command_line.split_first() else { return };
    if !user::is_admin() {
        return;
    }
    let began = Instant::now();
    for batch in notices.chunks(NOTIFIED_AT_ONCE) {
        let started = Vec::from_iter(batch.iter().map(|notice| start(program, arguments, notice)));
        for (child, notice) in started.into_iter().zip(batch) {
            if let Err(error) = child.and_then(|child| finish(child, began)) {
                log::warn!("{program} (notify) has not told {}: {error:#}", notice.owner);
            }
        }
    }
}

fn start(program: &str, arguments: &[String], notice: &Notice) -> Result<Child> {
    // A file cannot fill up, as a pipe would that the command does not read.
    let mut input = tempfile::tempfile()?;
    writeln!(input, "{}", serde_json::to_string(notice)?)?;
    std::io::Seek::rewind(&mut input)?;
    let mut command = file::program(program);
    command.args(arguments).stdin(input).stdout(Stdio::null()).spawn().context("cannot run it")
}

fn finish(mut child: Child, began: Instant) -> Result<()> {
    loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "it ended with {status}");
            return Ok(());
        }
        let has_time = began.elapsed() < NOTIFY_PATIENCE;
        if !has_time {
            child.kill()?;
        }
        ensure!(has_time, "it took longer than {}s", NOTIFY_PATIENCE.as_secs());
        std::thread::sleep(Duration::from_millis(10));
    }
}
