//! Running the config's `notify` command for each notice, until it has succeeded once.
//!
//! A notice is a file in `/run/rungpu/notices` from before it is due until it has been delivered, so
//! it outlives a command that fails and an `enforce` that is killed. Whoever delivers one locks it.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::clock::since_boot;
use rungpu_linux::{file, user};
use rungpu_runtime::config::Loaded;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::watch::Watch;
use rungpu_runtime::share::lease::ledger::{Entry, Ledger};
use rungpu_runtime::share::lease::limits::TIMER_PERIOD;
use rungpu_runtime::state::NOTICES;
use rungpu_runtime::state::json::{self, Format};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::notices;

/// How long the command may take for one notice.
const PATIENCE: Duration = Duration::from_secs(20);
const AT_ONCE: usize = 8;
const TRIED_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Warning,
    Ended,
    Detached,
    Trespass,
}

#[derive(Deserialize, Serialize)]
struct Notice {
    event: Event,
    owner: String,
    name: String,
    subject: String,
    reason: String,
    /// When the job ends, on the boot clock.
    end: Duration,
    /// The keys of its leases.
    leases: Vec<String>,
}

impl Format for Notice {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 1 << 20;
}

pub struct Outbox {
    /// `None` if the config is broken, so that we cannot tell whether it has one.
    command: Option<Vec<String>>,
    ledger: Ledger,
    /// The notices that this run is yet to try.
    untried: VecDeque<PathBuf>,
    deliveries: Vec<Delivery>,
}

struct Delivery {
    path: PathBuf,
    /// The same file, with our lock on it.
    file: File,
    owner: String,
    child: Child,
    began: Instant,
}

#[derive(PartialEq)]
enum Progress {
    Running,
    Over,
}

impl Outbox {
    pub fn new(loaded: &Loaded, ledger: &Ledger) -> Self {
        Self {
            command: loaded.error().is_none().then(|| loaded.lenient().allocator.notify.clone()),
            ledger: ledger.clone(),
            untried: VecDeque::new(),
            deliveries: Vec::new(),
        }
    }

    /// `subject` tells it from the job's other notices, and a later one with the same replaces it.
    /// The notice that a job has ended is kept back until that is so.
    pub fn post(&mut self, event: Event, job: &Job, subject: &str, reason: &str, left: Duration) {
        let notice = Notice {
            event,
            owner: job.owner().name.clone(),
            name: job.label().into(),
            subject: subject.into(),
            reason: reason.into(),
            end: since_boot().saturating_add(left),
            leases: job.leases().map(Entry::key).collect(),
        };
        self.keep(&job.key(), &notice);
    }

    /// The one who is told need not have a job.
    pub fn post_trespass(&mut self, owner: &Owner, name: &str, reason: &str) {
        let notice = Notice {
            event: Event::Trespass,
            owner: owner.name.clone(),
            name: name.into(),
            subject: reason.into(),
            reason: reason.into(),
            end: since_boot(),
            leases: Vec::new(),
        };
        self.keep(&format!("{name} {}", owner.key()), &notice);
    }

    fn keep(&mut self, job: &str, notice: &Notice) {
        if !user::is_admin() || self.command.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        let name = Sha256::digest(json!([notice.event, job, notice.subject]).to_string());
        let path = Path::new(NOTICES).join(format!("{name:x}"));
        let write = || {
            file::create_dir(Path::new(NOTICES), 0o700)?;
            json::write(&path, notice)
        };
        match write() {
            Ok(()) if self.untried.contains(&path) => {}
            Ok(()) => self.untried.push_back(path),
            Err(error) => log::warn!("cannot write to {NOTICES}, so notify is not run: {error:#}"),
        }
    }

    /// Adds the notices that earlier runs have left, those first that were tried longest ago.
    pub fn take_up_the_rest(&mut self) {
        let mut paths =
            Vec::from_iter(file::names(NOTICES).iter().map(|it| Path::new(NOTICES).join(it)));
        paths.retain(|path| !self.untried.contains(path));
        paths.sort_by_cached_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        self.untried.extend(paths);
    }

    /// Starts the deliveries that are due, and waits for none.
    pub fn go_on(&mut self) {
        let Some(command) = self.command.clone() else { return };
        self.deliveries.retain_mut(|delivery| delivery.poll() == Progress::Running);
        for _ in 0..self.untried.len() {
            if self.deliveries.len() >= AT_ONCE {
                break;
            }
            let Some(path) = self.untried.pop_front() else { break };
            if let Err(error) = self.begin(&path, &command) {
                log::warn!("notify has not been run, and will be tried again: {error:#}");
            }
        }
    }

    /// Delivers what is due. What has not had its turn within a minute is left to the next run.
    pub fn finish(mut self) {
        if self.command.is_none() && !self.untried.is_empty() {
            log::warn!("the config is broken, so notify is run only once that has been mended");
        }
        let began = Instant::now();
        self.go_on();
        while !self.deliveries.is_empty() {
            std::thread::sleep(Duration::from_millis(10));
            if began.elapsed() > TIMER_PERIOD {
                self.untried.clear();
            }
            self.go_on();
        }
    }

    fn begin(&mut self, path: &Path, command: &[String]) -> Result<()> {
        let Some((file, notice)) = claim(path) else { return Ok(()) };
        let is_its_lease =
            |token| notice.leases.iter().any(|key| key.starts_with(&format!("{token}")));
        let mut living = self.ledger.entries(|name| is_its_lease(name.token))?;
        living.retain(|lease| notice.leases.contains(&lease.key()));
        let is_being_ended = |lease: &Entry| lease.is_waiting() || notices::has_notice(lease);
        if notice.event == Event::Ended && living.iter().any(is_being_ended) {
            self.untried.push_back(path.into());
            return Ok(());
        }
        let is_true = match notice.event {
            Event::Warning => stands(&notice.subject, &living),
            Event::Ended => living.is_empty(),
            Event::Detached | Event::Trespass => true,
        };
        let is_news = is_true && since_boot().saturating_sub(notice.end) < TRIED_FOR;
        let Some((program, arguments)) = command.split_first().filter(|_| is_news) else {
            return Ok(fs::remove_file(path)?);
        };
        file.set_modified(SystemTime::now())?;
        let child = start(program, arguments, &notice)?;
        let began = Instant::now();
        self.deliveries.push(Delivery {
            path: path.into(),
            file,
            owner: notice.owner,
            child,
            began,
        });
        Ok(())
    }
}

/// Whether the job is still under that warning. It may have been extended, or have worked again.
fn stands(subject: &str, leases: &[Entry]) -> bool {
    let warnings = Watch::read().warnings;
    leases
        .iter()
        .any(|lease| warnings.get(&lease.key()).is_some_and(|all| all.contains_key(subject)))
}

/// `None` if another run is delivering the notice, or has.
fn claim(path: &Path) -> Option<(File, Notice)> {
    let file = File::open(path).ok()?;
    file.try_lock().ok()?;
    let notice: Notice = json::parse(&file::read_limited(&file, Notice::MAX_SIZE).ok()?).ok()?;
    is_in_outbox(&file).then_some((file, notice))
}

fn is_in_outbox(file: &File) -> bool {
    file.metadata().is_ok_and(|file| file.nlink() > 0)
}

fn start(program: &str, arguments: &[String], notice: &Notice) -> Result<Child> {
    let left = notice.end.saturating_sub(since_boot());
    // These keys are a promise to scripts.
    let object = json!({
        "event": notice.event,
        "owner": notice.owner,
        "name": notice.name,
        "reason": notice.reason,
        "time_left_seconds": left.as_secs(),
    });
    // A file cannot fill up, as a pipe would that the command does not read.
    let mut input = tempfile::tempfile()?;
    writeln!(input, "{object}")?;
    input.rewind()?;
    let spawned = file::program(program).args(arguments).stdin(input).stdout(Stdio::null()).spawn();
    spawned.with_context(|| format!("cannot run {program}"))
}

impl Delivery {
    fn poll(&mut self) -> Progress {
        self.try_finish().unwrap_or_else(|error| {
            log::warn!("notify has not told {}, and will be tried again: {error:#}", self.owner);
            Progress::Over
        })
    }

    /// Removes the notice once the command has succeeded, and kills a command that takes too long.
    fn try_finish(&mut self) -> Result<Progress> {
        let Some(status) = self.child.try_wait()? else {
            if self.began.elapsed() < PATIENCE {
                return Ok(Progress::Running);
            }
            self.child.kill()?;
            bail!("it took longer than {}s", PATIENCE.as_secs());
        };
        ensure!(status.success(), "it ended with {status}");
        // Otherwise a newer notice has taken its place.
        if is_in_outbox(&self.file) {
            fs::remove_file(&self.path)?;
        }
        Ok(Progress::Over)
    }
}
