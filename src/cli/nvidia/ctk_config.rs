//! `nvidia-ctk config`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rungpu_runtime::config::nvidia;
use toml_edit::{Array, Item, Value};

use super::ctk_runtime::go_bool;
use crate::cli::output::save_or_print;
use crate::engine::saved::{self, Saved};
use crate::engine::toml_text::TomlText;

/// Every key of NVIDIA's file, each with a value that shows its type. Install guides change the
/// file with `sed`, so the keys that NVIDIA's has as comments are comments here too.
const DEFAULTS: &str = r#"# Settings of NVIDIA's container toolkit. rungpu reads them beneath /etc/rungpu/config.toml.
#accept-nvidia-visible-devices-as-volume-mounts = false
#accept-nvidia-visible-devices-envvar-when-unprivileged = true
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"
#swarm-resource = "DOCKER_RESOURCE_GPU"

[features]
#allow-cuda-compat-libs-from-container = false
#allow-ldconfig-from-container = false
#allow-unknown-oci-spec-fields = false
#disable-cuda-compat-lib-hook = false
#disable-imex-channel-creation = false
#ignore-imex-channel-requests = false
#no-additional-gids-for-device-nodes = false

[nvidia-container-cli]
#debug = "/var/log/nvidia-container-toolkit.log"
environment = []
#ldcache = "/etc/ld.so.cache"
ldconfig = "@/sbin/ldconfig"
load-kmods = true
#no-cgroups = false
#no-pivot = false
#path = "/usr/bin/nvidia-container-cli"
#root = "/run/nvidia/driver"
#user = "root:video"

[nvidia-container-runtime]
#debug = "/var/log/nvidia-container-runtime.log"
log-level = "info"
mode = "auto"
runtimes = ["runc", "crun"]

[nvidia-container-runtime.modes.cdi]
annotation-prefixes = ["cdi.k8s.io/"]
default-kind = "nvidia.com/gpu"
spec-dirs = ["/etc/cdi", "/var/run/cdi"]

[nvidia-container-runtime.modes.csv]
#compat-container-root = "/usr/local/cuda/compat_orin"
mount-spec-path = "/etc/nvidia-container-runtime/host-files-for-container.d"

[nvidia-container-runtime.modes.jit-cdi]
#nvcdi-disable-hooks = []
#nvcdi-feature-flags = []

[nvidia-container-runtime.modes.legacy]
cuda-compat-mode = "ldconfig"

[nvidia-container-runtime-hook]
path = "nvidia-container-runtime-hook"
skip-mode-detection = false

[nvidia-ctk]
path = "nvidia-ctk"
"#;

#[derive(clap::Args)]
pub struct Args {
    /// Start from the defaults instead of the file
    #[arg(value_parser = ["default", "create-default", "generate-default"])]
    default: Option<String>,
    /// The file to read, if it is not in the usual place
    #[arg(short, long, alias = "config", value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Change a setting. KEY alone means true, and features.NAME=nil removes a feature's line
    #[arg(long, value_name = "KEY[=VALUE]")]
    set: Vec<String>,
    /// The character between the items of a list, instead of `:` or `,`
    #[arg(long, value_name = "SEPARATOR")]
    set_list_separator: Option<String>,
    /// Write the result back to the file, instead of printing it
    #[arg(short, long)]
    in_place: bool,
    /// Write the result to this file, instead of printing it
    #[arg(short, long, value_name = "FILE", conflicts_with = "in_place")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let path = args.config_file.clone().unwrap_or_else(nvidia::path);
    let old = args.default.is_none().then(|| Saved::read(&path)).transpose()?;
    let text = old.as_ref().map(Saved::text).filter(|text| !text.trim().is_empty());
    let mut toml = TomlText::parse(text.unwrap_or(DEFAULTS))
        .with_context(|| format!("{} is not valid TOML", path.display()))?;
    for setting in &args.set {
        set(&mut toml, setting, args.set_list_separator.as_deref())
            .with_context(|| format!("cannot set {setting:?}"))?;
    }
    match (old, args.in_place) {
        (Some(old), true) => saved::apply(old.change_to(toml.text(), true).as_slice()),
        (None, true) => save_or_print(Some(&path), toml.text()),
        (_, false) => save_or_print(args.output.as_deref(), toml.text()),
    }
}

fn set(toml: &mut TomlText, setting: &str, separator: Option<&str>) -> Result<()> {
    let (key, text) =
        setting.split_once('=').map_or((setting, None), |(key, text)| (key, Some(text)));
    let keys = Vec::from_iter(key.split('.'));
    let models = TomlText::parse(&DEFAULTS.replace("\n#", "\n"))?;
    let model = models.get(&keys).and_then(Item::as_value).context(
        "NVIDIA's file has no such key; `nvidia-ctk config default` shows those that it has",
    )?;
    let value: Value = match (model, text) {
        (_, Some("nil")) if key.starts_with("features.") => return toml.remove(&keys, |_| false),
        (Value::Boolean(_), text) => text.map_or(Ok(true), go_bool)?.into(),
        (Value::Array(_), Some(text)) => {
            let separator = separator.unwrap_or(if text.contains(':') { ":" } else { "," });
            ensure!(!separator.is_empty(), "--set-list-separator is empty");
            Array::from_iter(text.split(separator).filter(|item| !item.is_empty())).into()
        }
        (_, text) => text.context("it needs a value")?.into(),
    };
    if toml.get(&keys).is_none() {
        uncomment(toml, &keys, models.source(&keys).unwrap_or_default().0);
    }
    toml.set(&keys, value, "")
}

/// Turns the default file's example for a key into a setting. If the example stayed beside the new
/// line, a script that uncomments it would define the key twice.
fn uncomment(toml: &mut TomlText, keys: &[&str], example: &str) {
    let comment = format!("#{} = {example}", keys.last().unwrap_or(&""));
    let text = toml.text();
    let without_mark = |(at, _)| TomlText::parse(&[&text[..at], &text[at + 1..]].concat()).ok();
    let mut tries = text.match_indices(&comment).filter_map(without_mark);
    if let Some(uncommented) = tries.find(|tried| tried.get(keys).is_some()) {
        *toml = uncommented;
    }
}
