//! `nvidia-ctk config`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, Item, Table, Value};

use crate::cli::save_or_print;
use crate::config::nvidia;
use crate::engine;

/// The keys that rungpu honours or knows to be harmless, as NVIDIA's toolkit starts them out. Each
/// also shows its type.
const DEFAULTS: &str = r#"accept-nvidia-visible-devices-as-volume-mounts = false
accept-nvidia-visible-devices-envvar-when-unprivileged = true
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"
swarm-resource = ""

[features]
disable-cuda-compat-lib-hook = false
ignore-imex-channel-requests = false

[nvidia-container-cli]
load-kmods = true
no-cgroups = false
root = ""

[nvidia-container-runtime]
log-level = "info"
mode = "auto"
runtimes = ["runc", "crun"]

[nvidia-container-runtime.modes.legacy]
cuda-compat-mode = "ldconfig"
"#;

#[derive(clap::Args)]
pub struct Args {
    /// Start from the defaults instead of the file
    #[arg(value_parser = ["default", "create-default", "generate-default"])]
    default: Option<String>,
    #[arg(short, long, alias = "config", value_name = "FILE")]
    config_file: Option<PathBuf>,
    #[arg(long, value_name = "KEY[=VALUE]")]
    set: Vec<String>,
    #[arg(short, long)]
    in_place: bool,
    #[arg(short, long, value_name = "FILE", conflicts_with = "in_place")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let path = args.config_file.clone().unwrap_or_else(nvidia::path);
    let old = if args.default.is_some() { String::new() } else { engine::read(&path)? };
    let text = if old.trim().is_empty() { DEFAULTS } else { &old };
    let mut document: DocumentMut =
        text.parse().with_context(|| format!("{} is not valid TOML", path.display()))?;
    for setting in &args.set {
        set(&mut document, setting).with_context(|| format!("cannot set {setting:?}"))?;
    }
    let output = args.output.as_deref().or(args.in_place.then_some(&path));
    save_or_print(output, &document.to_string())
}

fn set(document: &mut DocumentMut, setting: &str) -> Result<()> {
    let (key, text) =
        setting.split_once('=').map_or((setting, None), |(key, text)| (key, Some(text)));
    let defaults: DocumentMut = DEFAULTS.parse()?;
    let model = key.split('.').try_fold(defaults.as_item(), |item, key| item.get(key));
    let model = model.and_then(Item::as_value).context(
        "rungpu does not support that key; `nvidia-ctk config default` lists those that it does",
    )?;
    let value: Value = match (model, text) {
        (Value::Boolean(_), text) => {
            text.map_or(Ok(true), str::parse).context("it is `true` or `false`")?.into()
        }
        (Value::Array(_), Some(text)) => {
            Array::from_iter(text.split(if text.contains(':') { ':' } else { ',' })).into()
        }
        (_, text) => text.context("it needs a value")?.into(),
    };
    let mut item = document.as_item_mut();
    for part in key.split('.') {
        let mut missing = Table::new();
        missing.set_implicit(true);
        let table =
            item.as_table_like_mut().context("the file has a value in the place of its table")?;
        item = table.entry(part).or_insert(Item::Table(missing));
    }
    *item = Item::Value(value);
    Ok(())
}
