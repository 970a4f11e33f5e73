//! `config.toml`. Every key is optional, and so is the file.

mod allocator;
mod load;
pub mod nvidia;
pub mod overrides;
mod quota;
mod scheduler;
mod search;
mod spelling;
mod vendors;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::request::Policy;
use crate::text::{self, Quoted};
use crate::typed::span;
use allocator::Allocator;

pub use allocator::Order;
pub use load::{Loaded, SYSTEM_PATH, VARIABLE};
pub use quota::{Allowance, Quota, WHOLE, in_gpus};
pub use scheduler::Scheduler;
pub use search::SearchPaths;
pub use spelling::Written;
pub use vendors::Vendors;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    version: u32,
    pub runtimes: Vec<String>,
    pub vendors: Vendors,
    pub platform: Platform,
    pub driver_root: PathBuf,
    pub csv_dir: PathBuf,
    pub load_modules: bool,
    pub cuda_compat: bool,
    /// Empty for none.
    debug_log: PathBuf,
    #[serde(deserialize_with = "timeout")]
    pub nvml_timeout: Duration,
    pub policy: Policy,
    pub search: SearchPaths,
    pub files: Files,
    pub allocator: Allocator,
    pub quota: Vec<Quota>,
    /// The admin's, where `quota` is a user's own.
    #[serde(skip)]
    system_quota: Vec<Quota>,
}

/// Which kind of NVIDIA's driver the host has.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Auto,
    Linux,
    Wsl2,
    Jetson,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub add: Vec<PathBuf>,
    #[serde(deserialize_with = "patterns")]
    pub exclude: Vec<glob::Pattern>,
}

impl Platform {
    pub const ALL: [Self; 4] = [Self::Auto, Self::Linux, Self::Wsl2, Self::Jetson];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Linux => "linux",
            Self::Wsl2 => "wsl2",
            Self::Jetson => "jetson",
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            runtimes: vec!["runc".into(), "crun".into()],
            vendors: Vendors::Auto,
            platform: Platform::Auto,
            driver_root: "/".into(),
            csv_dir: "/etc/nvidia-container-runtime/host-files-for-container.d".into(),
            load_modules: true,
            cuda_compat: true,
            debug_log: PathBuf::new(),
            nvml_timeout: Duration::from_secs(60),
            policy: Policy::default(),
            search: SearchPaths::default(),
            files: Files::default(),
            allocator: Allocator::default(),
            quota: Vec::new(),
            system_quota: Vec::new(),
        }
    }
}

impl Config {
    pub fn debug_log(&self) -> Option<&Path> {
        Some(&*self.debug_log).filter(|path| path.is_absolute())
    }

    /// A `debug-log` that is not written, since each start has another working directory.
    pub fn relative_debug_log(&self) -> Option<&Path> {
        Some(&*self.debug_log).filter(|path| path.is_relative() && !path.as_os_str().is_empty())
    }

    /// For a command that only looks.
    pub fn without_loading(&self) -> Self {
        Self { load_modules: false, ..self.clone() }
    }
}

pub fn parse(text: &str) -> Result<Config> {
    check(toml::from_str(text).map_err(|error| explain(text, &error))?)
}

/// The keys of a file, whatever they are.
fn parse_keys(text: &str) -> Result<toml::Table> {
    toml::from_str(text).map_err(|error| explain(text, &error))
}

fn from_keys(keys: toml::Table) -> Result<Config> {
    check(keys.try_into().map_err(|error: toml::de::Error| anyhow!("{}", error.message()))?)
}

fn check(config: Config) -> Result<Config> {
    ensure!(
        config.version == VERSION,
        "version is {}, but this rungpu reads version {VERSION}",
        config.version
    );
    ensure!(!config.runtimes.is_empty(), "runtimes is empty; name one, such as \"runc\"");
    let paths = config.files.add.iter().chain(config.search.all());
    for path in paths.chain([&config.driver_root, &config.csv_dir]) {
        ensure!(path.is_absolute(), "{path:?} is not an absolute path");
    }
    Ok(config)
}

fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = text::line_at(text, error.span().unwrap_or_default().start);
    // serde gives the key and the valid ones only as text, each between backticks.
    let mut keys = error.message().split('`').skip(1).step_by(2);
    if error.message().starts_with("unknown field")
        && let Some(key) = keys.next()
    {
        let advice = match (section_of(key), text::nearest(key, keys)) {
            (Some(""), _) => "it belongs at the top of the file, before any section".into(),
            (Some(section), _) => format!("it belongs in the section {section}"),
            (None, nearest) => {
                format!("the nearest valid one is `{}`", nearest.unwrap_or_default())
            }
        };
        return anyhow!("line {line}: unknown key {}; {advice}", Quoted(key));
    }
    let key =
        text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
    match key.filter(|key| !error.message().contains(key) && key.len() <= 64) {
        Some(key) => anyhow!("line {line}: {} (in {key})", error.message()),
        None => anyhow!("line {line}: {}", error.message()),
    }
}

/// The section that has a key of this name, found by trying it in each.
fn section_of(key: &str) -> Option<&'static str> {
    ["", "[allocator]", "[policy]", "[search]", "[files]", "[[quota]]"].into_iter().find(
        |section| {
            let tried = toml::from_str::<Config>(&format!("{section}\n{key} = 0"));
            key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
                && !tried.is_err_and(|error| error.message().starts_with("unknown field"))
        },
    )
}

/// A number or a string, as the text that the readers in `typed` take.
fn text_of<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::Integer(number) => Ok(number.to_string()),
        toml::Value::String(text) => Ok(text),
        _ => Err(D::Error::custom("expected a span of time, such as \"90s\" or \"10m\"")),
    }
}

fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    span::timeout(&text_of(from)?).map_err(D::Error::custom)
}

fn patterns<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<glob::Pattern>, D::Error> {
    let texts = Vec::<String>::deserialize(from)?;
    texts.iter().map(|text| glob::Pattern::new(text).map_err(D::Error::custom)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIPPED: &str = include_str!("../../../../configs/config.toml");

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
}
