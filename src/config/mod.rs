//! `config.toml`. Every key is optional, and so is the file.

pub mod nvidia;

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::format::text::{self, Quoted};
use crate::request::Policy;
use crate::{file, lease, logging};

pub const VARIABLE: &str = "RUNGPU_CONFIG";
const SYSTEM_PATH: &str = "/etc/rungpu/config.toml";
const MAX_SIZE: usize = 256 << 10;
const VERSION: u32 = 1;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    version: u32,
    pub runtimes: Vec<String>,
    pub driver_root: PathBuf,
    pub load_modules: bool,
    pub cuda_compat: bool,
    /// Empty for none.
    pub debug_log: PathBuf,
    #[serde(deserialize_with = "duration")]
    pub nvml_timeout: Duration,
    pub policy: Policy,
    pub files: Files,
    pub allocator: lease::Settings,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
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
            cuda_compat: true,
            debug_log: PathBuf::new(),
            nvml_timeout: Duration::from_secs(60),
            policy: Policy::default(),
            files: Files::default(),
            allocator: lease::Settings::default(),
        }
    }
}

impl Config {
    /// For a command that only looks.
    pub fn without_loading(&self) -> Self {
        Self { load_modules: false, ..self.clone() }
    }
}

/// The config as far as it could be read. A broken one must stop only what needs a GPU.
#[derive(Default)]
pub struct Loaded {
    /// Our file, and NVIDIA's beneath it, if they exist.
    pub path: Option<PathBuf>,
    pub nvidia_path: Option<PathBuf>,
    pub nvidia: nvidia::Translation,
    config: Config,
    /// A file, and what is wrong with it.
    error: Option<(PathBuf, String)>,
}

impl Loaded {
    pub fn read() -> Self {
        Self::read_with(None)
    }

    /// `nvidias` names NVIDIA's file, which must then exist.
    pub fn read_with(nvidias: Option<PathBuf>) -> Self {
        let ours = match env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => read_file(Path::new(&path), true),
            None => {
                let personal =
                    user_dir().and_then(|dir| read_file(&dir.join("rungpu/config.toml"), false));
                personal.or_else(|| read_file(Path::new(SYSTEM_PATH), false))
            }
        };
        let loaded = Self::from_files(
            ours,
            read_file(&nvidias.clone().unwrap_or_else(nvidia::path), nvidias.is_some()),
        );
        logging::add_debug_log(Some(&*loaded.config.debug_log).filter(|path| path.is_absolute()));
        loaded
    }

    fn from_files(ours: Option<Text>, nvidias: Option<Text>) -> Self {
        let path = |file: &Option<Text>| file.as_ref().map(|file| file.0.clone());
        let mut loaded = Self { path: path(&ours), nvidia_path: path(&nvidias), ..Self::default() };
        let mut table = toml::Table::new();
        for (file, is_ours) in [(nvidias, false), (ours, true)] {
            let Some((path, text)) = file else { continue };
            let read = text.as_ref().map_err(|error| anyhow!("{error}")).and_then(|text| {
                if is_ours {
                    // Alone first, so that a mistake has its line.
                    parse(text)?;
                }
                let mut keys: toml::Table =
                    toml::from_str(text).map_err(|error| explain(text, &error))?;
                if !is_ours {
                    loaded.nvidia = nvidia::translate(keys);
                    keys = loaded.nvidia.ours.clone();
                }
                nvidia::merge(&mut table, keys);
                check(
                    table
                        .clone()
                        .try_into()
                        .map_err(|error: toml::de::Error| anyhow!("{}", error.message()))?,
                )
            });
            match read {
                Ok(config) => loaded.config = config,
                Err(error) => {
                    loaded.config = salvage(text.as_deref().unwrap_or_default(), loaded.config);
                    loaded
                        .error
                        .get_or_insert((path.clone(), format!("{}: {error:#}", path.display())));
                }
            }
        }
        if loaded.error.is_some() {
            loaded.config.policy = Policy::open();
        }
        loaded
    }

    /// What is enough to pass a call on, and to tell whether a container wants a GPU.
    pub fn lenient(&self) -> &Config {
        &self.config
    }

    pub fn strict(&self) -> Result<&Config> {
        self.warnings().for_each(|warning| log::warn!("{warning}"));
        self.error().map_or(Ok(&self.config), |(_, error)| Err(anyhow!("{error}")))
    }

    pub fn into_strict(self) -> Result<Config> {
        self.strict().cloned()
    }

    pub fn error(&self) -> Option<(&Path, &str)> {
        self.error.as_ref().map(|(path, error)| (path.as_path(), error.as_str()))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let dropped = self
            .nvidia_path
            .iter()
            .flat_map(|path| self.nvidia.dropped.iter().map(move |key| (path, key)));
        dropped.map(|(path, key)| {
            format!("{} sets {key}, which rungpu does not honour", path.display())
        })
    }
}

/// A file, and its text.
type Text = (PathBuf, std::io::Result<String>);

fn read_file(path: &Path, must_exist: bool) -> Option<Text> {
    match File::open(path).and_then(|file| file::read_limited(file, MAX_SIZE)) {
        Err(error) if error.kind() == ErrorKind::NotFound && !must_exist => None,
        bytes => Some((
            std::path::absolute(path).ok()?,
            bytes.map(|bytes| text::decode(&bytes).into_owned()),
        )),
    }
}

/// Whether we are not the host's root. A rootless engine is root in its own user namespace.
pub fn is_rootless() -> bool {
    /// The kernel gives the first user namespace this fixed number.
    const FIRST: u64 = 0xEFFF_FFFD;
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        !rustix::process::geteuid().is_root()
            || fs::metadata("/proc/self/ns/user").is_ok_and(|ns| ns.ino() != FIRST)
    });
    *ANSWER
}

/// Whether we administer this system. The root of a system container does, though it is rootless.
pub fn is_admin() -> bool {
    !is_rootless()
        || rustix::process::geteuid().is_root()
            && fs::metadata("/").is_ok_and(|root| root.uid() == 0)
}

/// A rootless user's `~/.config`.
pub fn user_dir() -> Option<PathBuf> {
    let directory = |name| env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = directory("XDG_CONFIG_HOME").or_else(|| Some(directory("HOME")?.join(".config")))?;
    (!is_admin()).then_some(base)
}

fn parse(text: &str) -> Result<Config> {
    check(toml::from_str(text).map_err(|error| explain(text, &error))?)
}

fn check(config: Config) -> Result<Config> {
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
fn salvage(text: &str, mut config: Config) -> Config {
    let (table, _errors) = toml::de::DeTable::parse_recoverable(text);
    let listed = table.get_ref().get("runtimes").and_then(|value| value.get_ref().as_array());
    let names = listed.into_iter().flatten().filter_map(|name| name.get_ref().as_str());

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

    const SHIPPED: &str = include_str!("../../configs/config.toml");

    fn load(text: &str) -> Loaded {
        Loaded::from_files(Some(("/c.toml".into(), Ok(text.into()))), None)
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
        let loaded = load("# mine\r\nnvml-timeout = 5 # seconds\r\n");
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
