//! The way in for a container that comes back from a checkpoint.
//!
//! Not every runtime runs hooks when it restores, and one that does runs them before the container
//! has its cgroup to itself. So the shim stays, and finishes the work once the container runs.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rungpu_linux::life::Life;
use rungpu_linux::processes;
use rungpu_linux::sys::signals::Relay;

use super::checkpoint::{CRIU_CONFIG, criu_config};
use super::shim::Prepared;
use super::{failures, notices};
use crate::config::Loaded;
use crate::container::Target;
use crate::oci::bundle::Bundle;
use crate::oci::runtime::Call;
use crate::oci::state::State;

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The runtime, and the command line that it has been given.
pub struct Restore<'a> {
    pub runtime: &'a Path,
    pub args: &'a [OsString],
    pub call: &'a Call,
}

impl Restore<'_> {
    /// Runs the runtime, and returns its exit status. A container that cannot be given its lease
    /// and its limits is deleted again.
    pub fn run(&self, prepared: Prepared, loaded: &Loaded) -> Result<ExitStatus> {
        let cannot_run = || format!("cannot run {}", self.runtime.display());
        let mut command = Command::new(self.runtime);
        command.args(self.args).env(CRIU_CONFIG, criu_config()?);
        if self.call.detaches {
            let status = command.status().with_context(cannot_run)?;
            if status.success()
                && let Some(state) = self.state()?
            {
                self.finish(&state, prepared, loaded)?;
            }
            return Ok(status);
        }
        let relay = Relay::spawn(&mut command).with_context(cannot_run)?;
        while processes::stat(relay.pid).is_some_and(|stat| !processes::is_dead(&stat)) {
            if let Some(state) = self.state()? {
                self.finish(&state, prepared, loaded)?;
                break;
            }
            std::thread::sleep(LOOK_EVERY);
        }
        relay.wait().with_context(cannot_run)
    }

    fn finish(&self, state: &State, prepared: Prepared, loaded: &Loaded) -> Result<()> {
        let Prepared { grant, handover } = prepared;
        let serve = || {
            let container = Bundle::open(&state.bundle, &grant.spec)?.container(&state.id)?;
            handover.carry_out(&grant, &Target::running(state.pid, &container)?)?;
            notices::pass_on(grant.notices.clone(), &container, state.pid);
            anyhow::Ok(())
        };
        let Err(error) = serve() else { return Ok(()) };
        let has_ended = !Life::new(&[state.pid], None).is_ok_and(|life| life.goes_on());
        if has_ended {
            return Ok(());
        }
        failures::record(&state.id, &state.bundle, &grant.spec, loaded, &error);
        let _ = self.runtime_command(&["delete", "--force"]).output();
        Err(error.context("the restored container was deleted again"))
    }

    /// `None` unless the container runs.
    fn state(&self) -> Result<Option<State>> {
        let output = self.runtime_command(&["state"]).output();
        let output = output.with_context(|| format!("cannot run {}", self.runtime.display()))?;
        let is_running = serde_json::from_slice::<serde_json::Value>(&output.stdout)
            .is_ok_and(|state| state.get("status").is_some_and(|status| status == "running"));
        is_running.then(|| State::read(&*output.stdout)).transpose()
    }

    fn runtime_command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.runtime);
        command.args(self.args.iter().take(self.call.global_flags));
        command.args(words).arg(&self.call.id).stdin(Stdio::null());
        command
    }
}
