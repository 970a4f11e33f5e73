//! The way in for `rungpuctl run`: a lease for a program on the host.

mod confinement;
mod left_behind;
mod variables;

use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use rungpu_linux::life::Life;
use rungpu_linux::sys::signals::{self, Relay};
use rungpu_linux::{file, stderr};
use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::request::{DeviceList, LEASE, LeaseKey, Selection, Token};
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::notes::Note;
use rungpu_runtime::share::lease::ledger::{Lease, Ledger, restrictions};
use rungpu_runtime::share::lease::limits::Limiter;
use rungpu_runtime::start::{Caller, Start};

use variables::{Sight, Variable};

const LOOK_FOR_NOTES_EVERY: Duration = Duration::from_secs(1);

pub struct Request {
    pub name: String,
    pub selection: Selection,
    /// Whether a confined job is to have its GPUs as numbers.
    pub wants_numbers: bool,
}

/// GPUs that this process holds for a command that it is yet to start.
pub struct Held {
    name: String,
    lease: Lease,
    key: LeaseKey,
    /// What shows the command its GPUs.
    variables: Vec<Variable>,
    /// Their indexes on the host.
    pub gpus: String,
    is_confined: bool,
}

/// The command, once it runs.
pub struct Started {
    held: Held,
    relay: Relay,
    /// The words of its command line.
    words: Vec<String>,
}

/// Waits for the GPUs if need be.
pub fn hold(request: Request, config: &Config) -> Result<Held> {
    let Request { name, selection, wants_numbers } = request;
    let secret = Token(file::random()?);
    let caller = Caller::command();
    let start = Start::for_command(name.clone(), Some(secret), selection, config, caller)?;
    let mut assignment = start.resolve()?.assign(Life::ours()?)?;
    if assignment.lease.is_none() {
        Ledger::open()?.require_access()?;
    }
    let lease = assignment.lease.take().context("the lease could not be recorded")?;
    let is_confined = confinement::enter(&assignment, lease.token())?;

    let host = &assignment.resolved.host;
    let asked = &assignment.resolved.start.request.selection;
    let is_set = |variable: &&str| std::env::var_os(variable).is_some();
    let has_schedulers_list = config.allocator.scheduler.is_some()
        && asked.devices == DeviceList::All
        && !asked.assigns()
        && host.vendor.names().filter_variables.iter().any(is_set);
    let sight = if is_confined {
        Sight::Confined { wants_numbers }
    } else if has_schedulers_list {
        Sight::AsScheduled
    } else {
        Sight::Ours
    };
    let devices = assignment.devices()?;
    Ok(Held {
        key: asked.to_key(lease.token(), secret, host.vendor, &lease.owner().name),
        variables: variables::for_job(&devices, host, sight),
        gpus: Device::list(&devices),
        name,
        lease,
        is_confined,
    })
}

impl Held {
    pub fn uuids(&self) -> &[String] {
        self.lease.devices()
    }

    /// How long it is until a limit ends the job, if one does.
    pub fn time_left(&self, config: &Config) -> Result<Option<Duration>> {
        let entries = Ledger::open()?.entries(|name| name.token == self.lease.token())?;
        let Some(entry) = entries.first() else { return Ok(None) };
        let restrictions = restrictions::read()?;
        let limits = Limiter::new(config, &restrictions).limits_of(&Job::of_one(entry));
        Ok(limits.time_of(entry).map(|limit| limit.left))
    }

    fn release(self) {
        self.lease.release();
        if self.is_confined {
            confinement::leave();
        }
    }

    pub fn start(mut self, mut command: Command) -> io::Result<Started> {
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.env(LEASE, self.key.to_string());
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        if let Some(engine) = engine_without_lease(&words) {
            log::warn!(
                "the container will not get this job's GPUs; add `-e {LEASE}` after `{engine} run`"
            );
        }
        let relay = match Relay::spawn(&mut command) {
            Ok(relay) => relay,
            Err(error) => {
                self.release();
                return Err(error);
            }
        };
        // SIGKILL for us does not reach the command, which then keeps the GPUs by itself.
        self.pass_to(Life::new(&[relay.pid, std::process::id()], None));
        Ok(Started { held: self, relay, words })
    }

    fn pass_to(&mut self, life: Result<Life>) {
        if let Err(error) = life.and_then(|life| self.lease.pass_to(life)) {
            log::warn!(
                "the GPUs will be free when rungpuctl ends, even if the command's processes go on: \
                 {error:#}"
            );
        }
    }
}

impl Started {
    /// Waits for the command to end. The lease then passes to what it has left running, or ends.
    pub fn wait(mut self) -> Result<ExitStatus> {
        let mut told = Told::new(self.held.lease.token());
        let status = self.relay.wait_and(LOOK_FOR_NOTES_EVERY, || told.pass_on_news());
        let status = status.context("cannot wait for the command")?;
        told.pass_on_news();
        let exit_status = Some(signals::shell_code(status));
        if let Err(error) = self.held.lease.change_terms(|terms| terms.exit_status = exit_status) {
            log::warn!("the history will lack the exit status: {error:#}");
        }
        let heirs =
            left_behind::heirs(self.held.lease.terms().vendor, &self.held.name, &self.words);
        match Life::new(&heirs, None) {
            Ok(life) => self.held.pass_to(Ok(life)),
            // There is no heir, or the last has ended just now.
            Err(_) => self.held.release(),
        }
        Ok(status)
    }
}

/// The engine, if the command is its `run` and passes our variable on in none of the usual ways.
fn engine_without_lease(words: &[String]) -> Option<&'static str> {
    let may_pass_it = |word: &String| word.contains(LEASE) || word.starts_with("--env-");
    if words.iter().any(may_pass_it) {
        return None;
    }
    let is_run_of = |engine: &str, pair: &[String]| matches!(pair, [program, verb] if Path::new(program).ends_with(engine) && verb == "run");
    ["docker", "podman"].into_iter().find(|engine| words.windows(2).any(|it| is_run_of(engine, it)))
}

/// What our user has been told of the notes that `enforce` and `evict` leave for a lease.
struct Told {
    lease: Token,
    warning: Option<String>,
    reason: Option<String>,
}

impl Told {
    fn new(lease: Token) -> Self {
        Self { lease, warning: None, reason: None }
    }

    fn pass_on_news(&mut self) {
        // A write to a full pipe would keep us from seeing the command end.
        if !stderr::has_room(io::stderr()) {
            return;
        }
        let us = rustix::process::geteuid().as_raw();
        if let Some(warning) = Note::Warning(self.lease).read(us)
            && self.warning.as_ref() != Some(&warning)
        {
            log::warn!("{warning}");
            self.warning = Some(warning);
        }
        if let Some(reason) = Note::Reason(self.lease).read(us)
            && self.reason.as_ref() != Some(&reason)
        {
            log::warn!("this job is being ended: {reason}");
            self.reason = Some(reason);
        }
    }
}
