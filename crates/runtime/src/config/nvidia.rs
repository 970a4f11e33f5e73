//! The `config.toml` of NVIDIA's toolkit, as keys of ours.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rungpu_linux::user;
use toml::{Table, Value};

use crate::gpu::Vendor;
use crate::request::Reading;
use crate::text;

pub const VARIABLE: &str = "NVIDIA_CTK_CONFIG_FILE_PATH";
/// The hook of NVIDIA's that gives CUDA forward compatibility.
pub const COMPAT_HOOK: &str = "enable-cuda-compat";
pub(super) const SYSTEM_PATH: &str = "/etc/nvidia-container-runtime/config.toml";

/// Keys that concern only how NVIDIA's programs do what we do in another way: which of them runs,
/// `ldconfig`, their logs.
const WITHOUT_MEANING: &[&str] = &[
    "nvidia-container-cli.path",
    "nvidia-container-cli.debug",
    "nvidia-container-cli.ldconfig",
    "nvidia-container-cli.no-pivot",
    "nvidia-container-runtime.debug",
    "nvidia-container-runtime.log-level",
    "nvidia-container-runtime-hook.path",
    "nvidia-container-runtime-hook.skip-mode-detection",
    "nvidia-ctk.path",
    "features.allow-ldconfig-from-container",
    "features.allow-unknown-oci-spec-fields",
    "features.allow-cuda-compat-libs-from-container",
    "features.no-additional-gids-for-device-nodes",
];

#[derive(Default)]
pub struct Translation {
    pub ours: Table,
    /// How `nvidia-container-runtime` is to read requests, if its `mode` says so.
    pub reading: Option<Reading>,
    /// Keys that are set, and that we cannot honour.
    pub dropped: Vec<String>,
    /// Whether `no-cgroups` is on. We detect for each container whether its cgroup can be changed.
    pub has_no_cgroups: bool,
    is_cdi_mode: bool,
    /// It is taken out in that mode, in which alone it counts.
    pub default_kind: Option<Value>,
}

/// The file that is in effect, which need not exist.
pub fn path() -> PathBuf {
    if let Some(named) = named_path() {
        return named;
    }
    // Unlike ours, it is in `XDG_CONFIG_HOME` for root too. Docker's snap and the GPU Operator
    // keep it there.
    let base = user::xdg_config_home().or_else(user::own_config_dir);
    let personal = base.map(|dir| dir.join("nvidia-container-runtime/config.toml"));
    personal.filter(|path| path.exists()).unwrap_or_else(|| SYSTEM_PATH.into())
}

pub(super) fn named_path() -> Option<PathBuf> {
    env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn translate(theirs: Table) -> Result<Translation> {
    let mut translation = Translation::default();
    translation.table("", theirs)?;
    if translation.is_cdi_mode {
        let kind =
            translation.default_kind.take().unwrap_or(Vendor::Nvidia.names().cdi_kind.into());
        translation.set_policy("cdi-default-kind", kind);
    }
    Ok(translation)
}

impl Translation {
    fn table(&mut self, prefix: &str, table: Table) -> Result<()> {
        table.into_iter().try_for_each(|(key, value)| match value {
            Value::Table(inner) => self.table(&format!("{prefix}{key}."), inner),
            value => self.key(format!("{prefix}{key}"), value),
        })
    }

    /// A value of the wrong type is passed on, to be refused as one of ours would be.
    fn key(&mut self, key: String, value: Value) -> Result<()> {
        let not = || value.as_bool().map_or(value.clone(), |on| Value::from(!on));
        let list = || value.as_str().map_or(value.clone(), split_at_commas);
        let items =
            Vec::from_iter(value.as_array().into_iter().flatten().filter_map(Value::as_str));
        let asks_for_nothing = [false.into(), "".into(), Value::Array(Vec::new())].contains(&value);
        match (key.trim_start_matches("nvidia-container-runtime."), value.as_str()) {
            ("accept-nvidia-visible-devices-envvar-when-unprivileged", _) => {
                self.set_policy("accept-env-when-unprivileged", value)
            }
            ("accept-nvidia-visible-devices-as-volume-mounts", _) => {
                self.set_policy("accept-volume-mounts", value)
            }
            ("supported-driver-capabilities", _) => self.set_policy("allow-capabilities", list()),
            ("swarm-resource", _) => self.set_policy("device-variables", list()),
            ("disable-require", _) => self.set_policy("check-requirements", not()),
            ("features.ignore-imex-channel-requests", _) => {
                self.set_policy("accept-imex-channels", not())
            }
            ("nvidia-container-cli.root", Some("")) => {}
            ("nvidia-container-cli.root", _) => self.set("driver-root", value),
            ("nvidia-container-cli.load-kmods", _) => self.set("load-modules", value),
            ("nvidia-container-cli.ldcache", Some("")) => {}
            ("nvidia-container-cli.ldcache", _) => self.set_search("ld-cache", value),
            ("nvidia-container-cli.environment", None) => {
                items.iter().for_each(|entry| self.variable(entry))
            }
            ("nvidia-container-cli.no-cgroups", _) => self.has_no_cgroups = value == true.into(),
            ("runtimes", _) => self.set("runtimes", value),
            ("modes.legacy.cuda-compat-mode", Some("disabled")) => self.set("cuda-compat", false),
            ("modes.legacy.cuda-compat-mode", Some("ldconfig" | "hook" | "mount")) => {}
            ("modes.legacy.cuda-compat-mode", _) => self.dropped.push(key),
            ("features.disable-cuda-compat-lib-hook", _) if value == true.into() => {
                self.set("cuda-compat", false)
            }
            ("modes.jit-cdi.nvcdi-disable-hooks", None) => {
                for hook in items {
                    if hook == COMPAT_HOOK || hook == "all" {
                        self.set("cuda-compat", false);
                    }
                    if hook != COMPAT_HOOK {
                        self.dropped.push(format!("{hook} in {key}"));
                    }
                }
            }
            ("mode", Some("legacy")) => self.reading = Some(Reading::Plain),
            ("mode", Some("csv")) => self.set("platform", "jetson"),
            ("modes.csv.mount-spec-path", Some("")) => {}
            ("modes.csv.mount-spec-path", _) => self.set("csv-dir", value),
            ("mode", Some("cdi")) => self.is_cdi_mode = true,
            ("mode", Some("auto" | "jit-cdi" | "")) => {}
            ("modes.cdi.annotation-prefixes", _) => {
                self.set_policy("cdi-annotation-prefixes", value)
            }
            ("modes.cdi.spec-dirs", _) => self.set_policy("cdi-spec-dirs", value),
            ("modes.cdi.default-kind", _) => self.default_kind = Some(value),
            // The mode decides which GPUs a container gets, so it is never skipped.
            ("mode", _) => bail!(
                "it is {:?}, but the modes are auto, legacy, cdi, jit-cdi and csv",
                value.as_str().unwrap_or(value.type_str())
            ),
            _ if asks_for_nothing || WITHOUT_MEANING.contains(&key.as_str()) => {}
            _ => self.dropped.push(key),
        }
        Ok(())
    }

    /// One of the variables with which NVIDIA's hook runs `nvidia-container-cli`.
    fn variable(&mut self, entry: &str) {
        let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
        let dirs = Value::from(Vec::from_iter(value.split(':').filter(|dir| dir.starts_with('/'))));
        match name {
            "LD_LIBRARY_PATH" => self.set_search("libraries", dirs),
            "PATH" => self.set_search("programs", dirs),
            _ => self.dropped.push(format!("{name} in nvidia-container-cli.environment")),
        }
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        merge(&mut self.ours, Table::from_iter([(key.to_owned(), value.into())]));
    }

    fn set_search(&mut self, key: &str, value: Value) {
        self.set("search", Table::from_iter([(key.to_owned(), value)]));
    }

    fn set_policy(&mut self, key: &str, value: Value) {
        self.set("policy", Table::from_iter([(key.to_owned(), value)]));
    }
}

fn split_at_commas(list: &str) -> Value {
    text::items(list).into()
}

/// Lays `over` on `base`, key by key.
pub fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(over)) => merge(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
