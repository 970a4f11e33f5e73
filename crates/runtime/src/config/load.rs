//! Finding the config files, and making do with a broken one.

use std::env;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use rungpu_linux::{file, user};

use super::{Config, Vendors, from_keys, nvidia, overrides, parse, parse_keys};
use crate::gpu::Vendor;
use crate::request::Policy;
use crate::{logging, text};

pub const VARIABLE: &str = "RUNGPU_CONFIG";
pub const SYSTEM_PATH: &str = "/etc/rungpu/config.toml";
const MAX_SIZE: usize = 256 << 10;

/// The config as far as it could be read. A broken one must stop only what needs a GPU.
#[derive(Default)]
pub struct Loaded {
    /// Our file, and NVIDIA's beneath it, if they exist.
    pub path: Option<PathBuf>,
    pub nvidia_path: Option<PathBuf>,
    pub nvidia: nvidia::Translation,
    config: Config,
    /// The file that NVIDIA's variable names, if it does not exist. The defaults stand in for it.
    missing_nvidia_path: Option<PathBuf>,
    /// The `device-variables` of the files that are broken.
    salvaged_variables: Vec<String>,
    /// A file, and what is wrong with it.
    error: Option<(PathBuf, String)>,
}

struct Source {
    path: PathBuf,
    text: io::Result<String>,
}

impl Loaded {
    pub fn read() -> Self {
        Self::read_with(None)
    }

    /// `nvidias` names NVIDIA's file, which must then exist.
    pub fn read_with(nvidias: Option<PathBuf>) -> Self {
        let named = env::var_os(VARIABLE).filter(|path| !path.is_empty());
        let personal = || Source::if_in_sight(user::own_config_dir()?.join("rungpu/config.toml"));
        let ours = named.map(Source::read).or_else(personal);
        let is_own = ours.as_ref().is_some_and(|file| file.path != Path::new(SYSTEM_PATH))
            && !user::is_admin();
        let mut loaded = Self::from_files(
            ours.or_else(|| Source::if_present(SYSTEM_PATH)),
            nvidias.map(Source::read).or_else(|| Source::if_present(nvidia::path())),
        );
        if loaded.nvidia_path.is_none() {
            loaded.missing_nvidia_path = nvidia::named_path();
        }
        if let Some(system) = is_own.then(|| Source::if_present(SYSTEM_PATH)).flatten() {
            loaded.restrict(&system);
        }
        loaded.config.defer_to_scheduler();
        logging::add_debug_log(loaded.config.debug_log());
        loaded
    }

    /// What the hook of a CDI spec reads, which has none of our caller's variables.
    pub fn read_system() -> Self {
        Self::from_files(Source::if_present(SYSTEM_PATH), Source::if_present(nvidia::SYSTEM_PATH))
    }

    fn from_files(ours: Option<Source>, nvidias: Option<Source>) -> Self {
        let mut loaded = Self::default();
        if let Some(file) = nvidias {
            let config = file.text().and_then(|text| {
                let config = nvidia::translate(parse_keys(text)?).and_then(|translation| {
                    loaded.nvidia = translation;
                    from_keys(loaded.nvidia.ours.clone())
                });
                config.map_err(|error| blame(text).unwrap_or(error))
            });
            loaded.take(&file, config);
            loaded.nvidia_path = Some(file.path);
        }
        if let Some(file) = ours {
            let config = file.text().and_then(|text| parse_over(text, &loaded.nvidia.ours));
            loaded.take(&file, config);
            loaded.path = Some(file.path);
        }
        if loaded.error.is_some() {
            let mut variables = std::mem::take(&mut loaded.config.policy.device_variables);
            variables.append(&mut loaded.salvaged_variables);
            loaded.config.policy = Policy::open();
            loaded.config.policy.device_variables.append(&mut variables);
        }
        loaded
    }

    /// The admin's rules for sharing GPUs hold for a user who has a config of their own.
    fn restrict(&mut self, system: &Source) {
        match system.text().and_then(|text| Ok((parse(text)?, parse_keys(text)?))) {
            Ok((config, keys)) => {
                let is_set =
                    |key: &str| keys.get("allocator").is_some_and(|table| table.get(key).is_some());
                // The admin's pool must mean the same GPUs for everybody.
                let has_pool = is_set("pool");
                if has_pool || config.vendors != Vendors::Auto {
                    self.config.vendors = config.vendors;
                }
                if has_pool {
                    self.config.platform = config.platform;
                }
                // A user may say that they are in a scheduler's job, unless that lifts a rule.
                let has_rules = keys
                    .get("allocator")
                    .and_then(toml::Value::as_table)
                    .is_some_and(|it| !it.is_empty())
                    || !config.quota.is_empty();
                let own_scheduler = self.config.allocator.scheduler;
                self.config.allocator.restrict(config.allocator, is_set);
                if !has_rules {
                    self.config.allocator.scheduler = own_scheduler;
                }
                self.config.system_quota = config.quota;
            }
            Err(error) => {
                self.error = Some((system.path.clone(), format!("{SYSTEM_PATH}: {error:#}")))
            }
        }
    }

    /// Of a broken file it keeps `runtimes`: `kill` must reach the runtime that has the container.
    /// It keeps `device-variables` too, so that a container which has one is refused, and does not
    /// start without its GPUs.
    fn take(&mut self, file: &Source, config: Result<Config>) {
        match config {
            Ok(config) => self.config = config,
            Err(error) => {
                let text = file.text().unwrap_or_default();
                self.config.runtimes.splice(..0, strings_in(text, &["runtimes"]));
                let variables = &mut self.salvaged_variables;
                variables.extend(strings_in(text, &["policy", "device-variables"]));
                variables.extend(strings_in(text, &["swarm-resource"]));
                let message = format!("{}: {error:#}", file.path.display());
                self.error.get_or_insert((file.path.clone(), message));
            }
        }
    }

    /// For a command line that names the driver root. An empty one means the config's.
    pub fn with_driver_root(mut self, root: Option<&Path>) -> Self {
        if let Some(root) = root.and_then(|root| std::path::absolute(root).ok()) {
            self.config.driver_root = root;
        }
        self
    }

    /// For the hook of a CDI spec, which has these further arguments.
    pub fn with_overrides(mut self, arguments: &[&str]) -> Result<Self> {
        overrides::apply(arguments, &mut self.config)?;
        Ok(self)
    }

    /// For `nvidia-container-runtime.cdi`. Our hook has another name, and would not know the mode.
    pub fn expect_cdi_mode(&mut self) {
        let is_other = |kind: &toml::Value| kind.as_str() != Some(Vendor::Nvidia.names().cdi_kind);
        if let Some(path) = self.nvidia_path.clone()
            && self.nvidia.default_kind.as_ref().is_some_and(is_other)
        {
            let advice = "which counts only with mode = \"cdi\"; set that too";
            let message = format!("{} sets default-kind, {advice}", path.display());
            self.error.get_or_insert((path, message));
        }
    }

    /// What is enough to pass a call on, and to tell whether a container wants a GPU.
    pub fn lenient(&self) -> &Config {
        &self.config
    }

    pub fn strict(&self) -> Result<&Config> {
        self.warnings().for_each(|warning| log::warn!("{warning}"));
        self.error().map_or(Ok(&self.config), |(_, error)| Err(anyhow!("{error}")))
    }

    /// Brings the rules for sharing GPUs up to date, unless the file is being edited and is broken.
    pub fn refresh(self, config: &mut Config) {
        if self.error.is_none() {
            config.allocator = self.config.allocator;
            (config.quota, config.system_quota) = (self.config.quota, self.config.system_quota);
        }
    }

    pub fn error(&self) -> Option<(&Path, &str)> {
        self.error.as_ref().map(|(path, error)| (path.as_path(), error.as_str()))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let path = self.nvidia_path.as_deref().unwrap_or(Path::new("")).display();
        let warning = move |key| format!("{path} sets {key}, which rungpu does not honour");
        let missing = self.missing_nvidia_path.iter().map(|path| {
            format!("{} names {}, which does not exist", nvidia::VARIABLE, path.display())
        });
        self.nvidia.dropped.iter().map(warning).chain(missing)
    }
}

impl Source {
    fn read(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let text = file::read_text(&path, MAX_SIZE);
        // The hook is told of it, and has another working directory.
        Self { path: std::path::absolute(&path).unwrap_or(path), text }
    }

    fn if_present(path: impl Into<PathBuf>) -> Option<Self> {
        let is_missing = |error: &io::Error| error.kind() == ErrorKind::NotFound;
        Some(Self::read(path)).filter(|file| !file.text.as_ref().is_err_and(is_missing))
    }

    /// For a file beneath `HOME`. Under a scheduler or in a user namespace, that is often another
    /// user's directory, or none at all. Only a file that can be seen and not read is an error.
    fn if_in_sight(path: PathBuf) -> Option<Self> {
        Self::if_present(path).filter(|file| file.text.is_ok() || file.path.exists())
    }

    fn text(&self) -> Result<&str> {
        self.text.as_deref().map_err(|error| anyhow!("{error}"))
    }
}

fn parse_over(text: &str, beneath: &toml::Table) -> Result<Config> {
    // Alone first, so that a mistake has its line.
    let alone = parse(text)?;
    if beneath.is_empty() {
        return Ok(alone);
    }
    let mut keys = beneath.clone();
    nvidia::merge(&mut keys, parse_keys(text)?);
    from_keys(keys)
}

/// Finds the key of NVIDIA's file that we cannot take: the one on the first line up to which the
/// file is TOML, but no sound config.
fn blame(text: &str) -> Option<anyhow::Error> {
    let ends = text.match_indices('\n').map(|(end, _)| end).chain([text.len()]);
    let mut sound = 0;
    ends.filter_map(|end| Some((end, parse_keys(text.get(..end)?).ok()?))).find_map(
        |(end, keys)| {
            let start = std::mem::replace(&mut sound, end + 1);
            let error = nvidia::translate(keys).and_then(|keys| from_keys(keys.ours)).err()?;
            let key = text.get(start..end)?.split('=').next()?.trim();
            Some(anyhow!("line {}: {key}: {error}", text::line_at(text, start)))
        },
    )
}

/// The items of a list, or of a string with commas, as far as a broken file can be read.
fn strings_in(broken: &str, keys: &[&str]) -> Vec<String> {
    let (table, _errors) = toml::de::DeTable::parse_recoverable(broken);
    let top = toml::de::DeValue::Table(table.into_inner());
    let found = keys.iter().try_fold(&top, |value, key| Some(value.get(*key)?.get_ref()));
    let Some(value) = found else { return Vec::new() };
    let listed = value.as_array().into_iter().flatten().filter_map(|item| item.get_ref().as_str());
    listed.chain(text::items(value.as_str().unwrap_or_default())).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::time::Duration;

    fn load(text: &str) -> Loaded {
        Loaded::from_files(Some(Source { path: "/c.toml".into(), text: Ok(text.into()) }), None)
    }

    #[test]
    fn a_file_saved_on_windows_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}# mine\r\nnvml-timeout = 5 # seconds\r\n").unwrap();
        let loaded = Loaded::from_files(Some(Source::read(file.path())), None);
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
            ("nvml-timeout = 'soon'", "line 1: a span of time is such as"),
            ("driver-root = 'x'", "\"x\" is not an absolute path"),
            ("version = 2", "version is 2"),
        ] {
            let error = load(text).strict().unwrap_err().to_string();
            assert!(error.starts_with(&format!("/c.toml: {expected}")), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mistake_further_down_leaves_the_runtime_known(mistake in "[a-q\\[\\]=\"'. \n]{0,30}") {
            let loaded = load(&format!("runtimes = ['youki']\n{mistake}"));
            prop_assert_eq!(&loaded.lenient().runtimes[0], "youki");
        }
    }
}
