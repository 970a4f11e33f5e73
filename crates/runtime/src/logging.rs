//! Where messages go: stderr, the runtime's `--log`, and the journal. Never stdout, which
//! belongs to the runtime and the container.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use log::{Level, LevelFilter, Metadata, Record};
use serde::{Deserialize, Serialize};

use crate::text::OneLine;

/// The runtime's logging flags.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Options {
    pub file: Option<PathBuf>,
    pub json: bool,
    pub debug: bool,
}

/// The target of a warning that also goes to stderr where the runtime has a log, which nobody reads.
pub const TO_USER: &str = "user";

struct Logger {
    options: Options,
    journal: bool,
    /// Opened at the first message, which most starts never have.
    file: OnceLock<Option<File>>,
}

/// With `journal`, errors and warnings also go to the system's log: runc shows a hook's stderr
/// only if it fails, and crun never does.
pub fn init(options: Options, journal: bool) {
    static LOGGER: OnceLock<Logger> = OnceLock::new();
    log::set_max_level(match options.debug {
        true => LevelFilter::Debug,
        false => LevelFilter::Warn,
    });
    let file = OnceLock::new();
    let _ = log::set_logger(LOGGER.get_or_init(|| Logger { options, journal, file }));
}

/// syslog's priority for news that is no fault, from the facility `daemon`.
pub const NOTICE: u8 = 29;

pub fn to_system_log(priority: u8, message: &str) {
    if let Ok(socket) = UnixDatagram::unbound()
        && socket.set_nonblocking(true).is_ok()
    {
        let _ = socket.send_to(format!("<{priority}>{message}").as_bytes(), "/dev/log");
    }
}

thread_local!(static FOR_USER: RefCell<Vec<String>> = RefCell::default());

/// All that has been logged with the target [`TO_USER`].
pub fn lines_for_user() -> Vec<String> {
    FOR_USER.with_borrow(Clone::clone)
}

static DEBUG_LOG: OnceLock<File> = OnceLock::new();

/// From now on, appends every message to this file too.
pub fn add_debug_log(path: Option<&Path>) {
    let Some(path) = path else { return };
    match File::options().append(true).create(true).mode(0o600).open(path) {
        Ok(file) => {
            DEBUG_LOG.get_or_init(|| file);
            log::set_max_level(LevelFilter::Debug);
        }
        // Root's log is not for a rootless user, whose containers must start all the same.
        Err(error) => log::debug!("cannot open {}: {error}", path.display()),
    }
}

impl Logger {
    fn file(&self) -> Option<&File> {
        let open =
            || File::options().append(true).create(true).open(self.options.file.as_ref()?).ok();
        self.file.get_or_init(open).as_ref()
    }

    /// A line as runc writes it. Docker and containerd show the last one with level `error`.
    fn runtime_line(&self, level: &str, message: &str) -> String {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        match self.options.json {
            true => {
                serde_json::json!({"level": level, "msg": message, "time": time}).to_string() + "\n"
            }
            false => format!("time={time:?} level={level} msg={message:?}\n"),
        }
    }
}

// A message that cannot be delivered has nowhere to be reported.
impl log::Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // The numbers are syslog's, for the facility `daemon`.
        let (level, priority) = match record.level() {
            Level::Error => ("error", 27),
            Level::Warn => ("warning", 28),
            _ => ("debug", 31),
        };
        let text = record.args().to_string();
        let message = format!("rungpu: {}", OneLine(&text));
        if let Some(mut file) = DEBUG_LOG.get() {
            let time = humantime::format_rfc3339_micros(SystemTime::now());
            let _ = file.write_all(
                format!("{time} {} {level}: {}\n", std::process::id(), OneLine(&text)).as_bytes(),
            );
            if record.level() > Level::Warn && !self.options.debug {
                return;
            }
        }
        let logged = self.file().is_some_and(|mut file| {
            file.write_all(self.runtime_line(level, &message).as_bytes()).is_ok()
        });
        // Podman shows only stderr. It is the container's too, so the rest stays out of it.
        if record.level() == Level::Error || record.target() == TO_USER || !logged {
            let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
        }
        if record.target() == TO_USER {
            FOR_USER.with_borrow_mut(|lines| lines.push(format!("{message}\n")));
        }
        if self.journal && record.level() <= Level::Warn {
            to_system_log(priority, &message);
        }
    }

    fn flush(&self) {}
}
