//! The `config.toml` of NVIDIA's toolkit, as keys of ours.

use std::env;
use std::path::PathBuf;

use toml::{Table, Value};

pub const VARIABLE: &str = "NVIDIA_CTK_CONFIG_FILE_PATH";
pub const SYSTEM_PATH: &str = "/etc/nvidia-container-runtime/config.toml";

/// Keys that concern only how NVIDIA's programs do what we do in another way: which of them runs,
/// `ldconfig`, their logs. Whether cgroups can be changed is detected for each container.
const WITHOUT_MEANING: &str = "nvidia-container-cli.path nvidia-container-cli.environment nvidia-container-cli.debug \
     nvidia-container-cli.ldcache nvidia-container-cli.ldconfig nvidia-container-cli.no-pivot \
     nvidia-container-cli.no-cgroups nvidia-container-runtime.debug \
     nvidia-container-runtime.log-level nvidia-container-runtime.modes.csv.mount-spec-path \
     nvidia-container-runtime.modes.cdi.default-kind nvidia-container-runtime-hook.path \
     nvidia-container-runtime-hook.skip-mode-detection nvidia-ctk.path \
     features.allow-ldconfig-from-container features.allow-unknown-oci-spec-fields \
     features.allow-cuda-compat-libs-from-container features.no-additional-gids-for-device-nodes";

#[derive(Default)]
pub struct Translation {
    pub ours: Table,
    /// Whether `nvidia-container-runtime` is to heed capabilities and requirements.
    pub legacy_mode: bool,
    /// Keys that are set, and that we cannot honour.
    pub dropped: Vec<String>,
}

pub fn path() -> PathBuf {
    let personal = super::user_dir().map(|dir| dir.join("nvidia-container-runtime/config.toml"));
    let named = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or(personal.filter(|path| path.exists())).unwrap_or_else(|| SYSTEM_PATH.into())
}

pub fn translate(theirs: Table) -> Translation {
    let mut translation = Translation::default();
    translation.table("", theirs);
    translation
}

impl Translation {
    fn table(&mut self, prefix: &str, table: Table) {
        for (key, value) in table {
            match value {
                Value::Table(inner) => self.table(&format!("{prefix}{key}."), inner),
                value => self.key(format!("{prefix}{key}"), value),
            }
        }
    }

    /// A value of the wrong type is passed on, to be refused as one of ours would be.
    fn key(&mut self, key: String, value: Value) {
        let not = || value.as_bool().map_or(value.clone(), |on| Value::from(!on));
        let split = |text: &str| {
            Value::from(Vec::from_iter(
                text.split(',').map(str::trim).filter(|item| !item.is_empty()),
            ))
        };
        let list = || value.as_str().map_or(value.clone(), split);
        let items =
            Vec::from_iter(value.as_array().into_iter().flatten().filter_map(Value::as_str));
        let (ours, value) =
            match (key.trim_start_matches("nvidia-container-runtime."), value.as_str()) {
                ("accept-nvidia-visible-devices-envvar-when-unprivileged", _) => {
                    ("policy.accept-env-when-unprivileged", value)
                }
                ("accept-nvidia-visible-devices-as-volume-mounts", _) => {
                    ("policy.accept-volume-mounts", value)
                }
                ("supported-driver-capabilities", _) => ("policy.allow-capabilities", list()),
                ("swarm-resource", _) => ("policy.device-variables", list()),
                ("disable-require", _) => ("policy.check-requirements", not()),
                ("features.ignore-imex-channel-requests", _) => {
                    ("policy.accept-imex-channels", not())
                }
                ("nvidia-container-cli.root", Some("")) => return,
                ("nvidia-container-cli.root", _) => ("driver-root", value),
                ("nvidia-container-cli.load-kmods", _) => ("load-modules", value),
                ("runtimes", _) => ("runtimes", value),
                ("modes.legacy.cuda-compat-mode", Some("disabled")) => {
                    ("cuda-compat", false.into())
                }
                ("features.disable-cuda-compat-lib-hook", _) if value == true.into() => {
                    ("cuda-compat", false.into())
                }
                ("modes.jit-cdi.nvcdi-disable-hooks", _) if items == ["enable-cuda-compat"] => {
                    ("cuda-compat", false.into())
                }
                ("mode", Some(mode @ ("auto" | "cdi" | "jit-cdi" | "legacy"))) => {
                    return self.legacy_mode = mode == "legacy";
                }
                ("modes.legacy.cuda-compat-mode", _) => return,
                ("modes.cdi.annotation-prefixes", _) if items == ["cdi.k8s.io/"] => return,
                ("modes.cdi.spec-dirs", _) if items == ["/etc/cdi", "/var/run/cdi"] => return,
                _ if WITHOUT_MEANING.split(' ').any(|known| known == key) => return,
                // What is off or empty asks for nothing, but an empty list here turns annotations off.
                (short, _)
                    if !short.starts_with("modes.cdi.")
                        && [false.into(), "".into(), Value::Array(Vec::new())].contains(&value) =>
                {
                    return;
                }
                _ => return self.dropped.push(key),
            };
        let (parents, key) =
            ours.split_once('.').map_or((None, ours), |(parent, key)| (Some(parent), key));
        let entry = Table::from_iter([(key.to_owned(), value)]);
        merge(
            &mut self.ours,
            parents.map_or(entry.clone(), |parent| {
                Table::from_iter([(parent.to_owned(), entry.into())])
            }),
        );
    }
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
