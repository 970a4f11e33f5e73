//! The step that systemd runs as root for each connection to `rungpu-fence.socket`.
//!
//! Every user of the host can connect. All that it takes from them is a [`Question`].

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::unistd::alarm;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::fence::Question;
use rungpu_runtime::makes;
use serde_json::{Value, json};

use super::jobs::Caller;

/// `top` asks every two seconds.
const IDLE_LIMIT: Duration = Duration::from_secs(5);
/// For sending a question, and for all but the driver's part in answering it.
const WORK_LIMIT: Duration = Duration::from_secs(30);

pub fn serve() -> Result<()> {
    let connection = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let caller = Caller::of(&connection)?;
    connection.set_read_timeout(Some(IDLE_LIMIT))?;
    let mut reader = BufReader::new(&connection);
    loop {
        end_after(WORK_LIMIT);
        let mut line = Vec::new();
        let read = (&mut reader).take(Question::MAX_SIZE as u64 + 1).read_until(b'\n', &mut line);
        if read.is_err() || line.is_empty() {
            return Ok(());
        }
        let question = Question::parse(&line);
        let is_understood = question.is_ok();
        let answer = question.and_then(|question| answer(question, &caller));
        let answer = answer.map_err(|error| format!("{error:#}"));
        let is_sent = (&connection).write_all(format!("{}\n", json!(answer)).as_bytes()).is_ok();
        if !is_sent || !is_understood {
            return Ok(());
        }
    }
}

fn answer(question: Question, caller: &Caller) -> Result<Value> {
    let loaded = Loaded::read();
    // No user's question loads a module.
    let config = &loaded.lenient().without_loading();
    end_after(config.nvml_timeout.saturating_add(WORK_LIMIT));
    Ok(match question {
        Question::Hello => Value::Null,
        Question::Update => json!(super::update(&loaded)?),
        Question::Confine { lease } => json!(super::confine(caller, lease, &loaded)?),
        Question::Host { vendor, refresh } => {
            serde_json::to_value(makes::discover(vendor, config, refresh)?)?
        }
        Question::Usage { vendor, uuids, limit } => {
            let host = makes::discover(vendor, config, Refresh::Never)?;
            let are_known = uuids.iter().all(|uuid| host.device(uuid).is_some());
            ensure!(are_known, "the question names a GPU that this host does not have");
            json!(makes::usage(&host, &uuids, limit.min(config.nvml_timeout))?)
        }
    })
}

/// SIGALRM ends us wherever we hang, and so frees the lock.
fn end_after(limit: Duration) {
    alarm::set(limit.as_secs().try_into().unwrap_or(u32::MAX));
}
