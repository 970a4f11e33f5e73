//! Putting questions to the step.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

use super::Question;
use crate::state::FENCE_SOCKET;

const MAX_ANSWER: u64 = 16 << 20;
/// What the step may take beyond the driver's time, when hundreds of jobs start at once.
const PATIENCE: Duration = Duration::from_secs(30);

thread_local! {
    /// Each connection costs systemd a new process, so a command that asks again keeps its own.
    static KEPT: RefCell<Option<UnixStream>> = const { RefCell::new(None) };
}

pub fn is_listening() -> bool {
    Path::new(FENCE_SOCKET).exists()
}

/// `for_driver` is how long the driver may take to give its part of the answer.
pub fn ask<T: DeserializeOwned>(question: &Question, for_driver: Duration) -> Result<T> {
    let line = question.to_line()?;
    let limit = for_driver.saturating_add(PATIENCE);
    // The step leaves a connection that is idle, and may be killed. No question does harm twice.
    let answer = match exchange(&line, limit) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => exchange(&line, limit),
        answer => answer,
    };
    let answer = answer.with_context(|| {
        format!("{FENCE_SOCKET} does not answer (see `journalctl -u 'rungpu-fence*'`)")
    })?;
    let answer: Result<T, String> = serde_json::from_slice(&answer)
        .with_context(|| format!("the answer of {FENCE_SOCKET} cannot be read"))?;
    answer.map_err(|message| anyhow!(message))
}

/// Asks without waiting for the answer.
pub fn tell(question: &Question) -> Result<()> {
    Ok(UnixStream::connect(FENCE_SOCKET)?.write_all(question.to_line()?.as_bytes())?)
}

/// Lets the step end now, for a caller that has no more questions.
pub fn hang_up() {
    KEPT.take();
}

fn exchange(line: &str, limit: Duration) -> io::Result<Vec<u8>> {
    let mut stream = match KEPT.take() {
        Some(stream) => stream,
        None => UnixStream::connect(FENCE_SOCKET)?,
    };
    stream.set_read_timeout(Some(limit))?;
    stream.write_all(line.as_bytes())?;
    let mut answer = Vec::new();
    BufReader::new((&stream).take(MAX_ANSWER)).read_until(b'\n', &mut answer)?;
    if !answer.ends_with(b"\n") {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "it has closed the connection"));
    }
    KEPT.set(Some(stream));
    Ok(answer)
}
