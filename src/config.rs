//! `config.toml`. Every key is optional, and so is the file.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::format::text::{self, Quoted};
use crate::request::Policy;
use crate::{file, lease};

pub const VARIABLE: &str = "RUNGPU_CONFIG";
const SYSTEM_PATH: &str = "/etc/rungpu/config.toml";
const MAX_SIZE: usize = 256 << 10;
const VERSION: u32 = 1;

#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    version: u32,
    pub runtimes: Vec<String>,
    pub driver_root: PathBuf,
    pub load_modules: bool,
    #[serde(deserialize_with = "duration")]
    pub nvml_timeout: Duration,
    pub policy: Policy,
    pub files: Files,
    pub allocator: lease::Settings,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub add: Vec<PathBuf>,
    #[serde(deserialize_with = "patterns")]
    pub exclude: Vec<glob::Pattern>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            runtimes: vec!["runc".into(), "crun".into()],
            driver_root: "/".into(),
            load_modules: true,
            nvml_timeout: Duration::from_secs(60),
            policy: Policy::default(),
            files: Files::default(),
            allocator: lease::Settings::default(),
        }
    }
}

/// The config as far as it could be read. A broken one must stop only what needs a GPU.
pub struct Loaded {
    /// The file, if there is one.
    pub path: Option<PathBuf>,
    config: Config,
    error: Option<anyhow::Error>,
}

impl Loaded {
    pub fn read() -> Self {
        let named = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let must_exist = named.is_some();
        let paths = match named {
            Some(path) => vec![path],
            None => user_dir()
                .map(|dir| dir.join("rungpu/config.toml"))
                .into_iter()
                .chain([SYSTEM_PATH.into()])
                .collect(),
        };
        for path in paths {
            match File::open(&path).and_then(|file| file::read_limited(file, MAX_SIZE)) {
                Err(error) if error.kind() == ErrorKind::NotFound && !must_exist => {}
                bytes => return Self::from_file(&path, bytes),
            }
        }
        Self { path: None, config: Config::default(), error: None }
    }

    fn from_file(path: &Path, bytes: std::io::Result<Vec<u8>>) -> Self {
        let text = bytes.map(|bytes| text::decode(&bytes).into_owned());
        let salvaged = || salvage(text.as_deref().unwrap_or_default());
        let parsed = text.as_ref().map_err(|error| anyhow!("{error}")).and_then(|text| parse(text));
        let (config, error) = match parsed.with_context(|| path.display().to_string()) {
            Ok(config) => (config, None),
            Err(error) => (salvaged(), Some(error)),
        };
        Self {
            path: Some(std::path::absolute(path).unwrap_or_else(|_| path.to_owned())),
            config,
            error,
        }
    }

    /// What is enough to pass a call on, and to tell whether a container wants a GPU.
    pub fn lenient(&self) -> &Config {
        &self.config
    }

    pub fn strict(&self) -> Result<&Config> {
        match &self.error {
            Some(error) => Err(anyhow!("{error:#}")),
            None => Ok(&self.config),
        }
    }
}

/// Whether we are not the host's root. A rootless engine is root in its own user namespace.
pub fn is_rootless() -> bool {
    let identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    !rustix::process::geteuid().is_root()
        || !fs::read_to_string("/proc/self/uid_map").map_or(true, identity)
}

/// A rootless user's `~/.config`.
pub fn user_dir() -> Option<PathBuf> {
    let directory = |name| env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = directory("XDG_CONFIG_HOME").or_else(|| Some(directory("HOME")?.join(".config")))?;
    is_rootless().then_some(base)
}

fn parse(text: &str) -> Result<Config> {
    let config: Config = toml::from_str(text).map_err(|error| explain(text, &error))?;
    ensure!(
        config.version == VERSION,
        "version is {}, but this rungpu reads version {VERSION}",
        config.version
    );
    ensure!(!config.runtimes.is_empty(), "runtimes is empty; name one, such as \"runc\"");
    for path in config.files.add.iter().chain([&config.driver_root]) {
        ensure!(path.is_absolute(), "{path:?} is not an absolute path");
    }
    Ok(config)
}

fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start));
    let line = before.unwrap_or_default().matches('\n').count() + 1;
    // serde gives the key and the valid ones only as text, each between backticks.
    let mut keys = error.message().split('`').skip(1).step_by(2);
    if error.message().starts_with("unknown field")
        && let Some(key) = keys.next()
        && let Some(nearest) = text::nearest(key, keys)
    {
        return anyhow!(
            "line {line}: unknown key {}; the nearest valid one is `{nearest}`",
            Quoted(key)
        );
    }
    anyhow!("line {line}: {}", error.message())
}

/// Keeps `runtimes` of a broken file: `kill` must reach the runtime that has the container.
fn salvage(text: &str) -> Config {
    let (table, _errors) = toml::de::DeTable::parse_recoverable(text);
    let listed = table.get_ref().get("runtimes").and_then(|value| value.get_ref().as_array());
    let names = listed.into_iter().flatten().filter_map(|name| name.get_ref().as_str());
    let mut config = Config { policy: Policy::OPEN, ..Config::default() };
    config.runtimes.splice(..0, names.map(str::to_owned));
    config
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let parsed = match toml::Value::deserialize(from)? {
        toml::Value::Integer(seconds) => u64::try_from(seconds).ok().map(Duration::from_secs),
        toml::Value::String(text) => text::duration(&text),
        _ => None,
    };
    parsed.ok_or_else(|| D::Error::custom("expected a duration such as \"90s\" or \"10m\""))
}

fn patterns<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<glob::Pattern>, D::Error> {
    let texts = Vec::<String>::deserialize(from)?;
    texts.iter().map(|text| glob::Pattern::new(text).map_err(D::Error::custom)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const SHIPPED: &str = include_str!("../configs/config.toml");

    fn load(text: &str) -> Loaded {
        Loaded::from_file(Path::new("/c.toml"), Ok(text.into()))
    }

    #[test]
    fn the_shipped_file_shows_the_defaults() {
        let uncomment = |line: &'static str| match line.strip_prefix('#') {
            Some(key) if key.starts_with(char::is_alphabetic) => key,
            _ => line,
        };
        let keys = SHIPPED.lines().map(uncomment).collect::<Vec<_>>().join("\n");
        assert!(keys.contains("\ndriver-root = "));
        assert_eq!(parse(&keys).unwrap(), Config::default());
        assert_eq!(parse(SHIPPED).unwrap(), Config::default());
    }

    #[test]
    fn a_file_saved_on_windows_is_read() {
        let loaded = load("\u{feff}# mine\r\nnvml-timeout = 5 # seconds\r\n");
        assert_eq!(loaded.strict().unwrap().nvml_timeout, Duration::from_secs(5));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, expected) in [
            (
                "\ndriver_root = '/x'",
                "line 2: unknown key \"driver_root\"; the nearest valid one is `driver-root`",
            ),
            ("[policy]\n\nallow-capabilities = ['gpu']", "line 3: the unknown capability \"gpu\""),
            ("nvml-timeout = 'soon'", "line 1: expected a duration"),
            ("driver-root = 'x'", "\"x\" is not an absolute path"),
            ("version = 2", "version is 2"),
        ] {
            let error = load(text).strict().unwrap_err().to_string();
            assert!(error.starts_with(&format!("/c.toml: {expected}")), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::format::seeded())]

        #[test]
        fn a_mistake_further_down_leaves_the_runtime_known(mistake in "[a-q\\[\\]=\"'. \n]{0,30}") {
            let loaded = load(&format!("runtimes = ['youki']\n{mistake}"));
            prop_assert_eq!(&loaded.lenient().runtimes[0], "youki");
        }
    }
}
