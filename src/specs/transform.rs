//! Moving the paths of a spec from one directory to another. The spec stays a tree of JSON, so
//! that the fields which we do not know are kept.

use std::path::{Path, PathBuf};

use rungpu_runtime::installation::ROOT_FLAG;
use serde_json::Value;

/// Which paths are moved.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Side {
    Host,
    Container,
}

pub fn move_paths(value: &mut Value, side: Side, from: &Path, to: &Path) {
    match value {
        Value::Array(items) => {
            for item in items {
                move_paths(item, side, from, to);
            }
        }
        Value::Object(fields) => {
            let is_hook = fields.contains_key("hookName");
            // A node without a hostPath has one path on both sides.
            if !is_hook && let Some(path) = fields.get("path").cloned() {
                fields.entry("hostPath").or_insert(path);
            }
            for (key, value) in fields {
                if side_of(key, is_hook) == Some(side)
                    && let Some(path) = value.as_str().and_then(|path| moved(path, from, to))
                {
                    *value = path.into();
                } else {
                    move_paths(value, side, from, to);
                }
            }
        }
        Value::String(text) if side == Side::Host => {
            if let Some(root) = text.strip_prefix(ROOT_FLAG).and_then(|root| moved(root, from, to))
            {
                *text = format!("{ROOT_FLAG}{root}");
            }
        }
        _ => {}
    }
}

/// The side on which the path in this field lies, if it is a path.
fn side_of(key: &str, is_hook: bool) -> Option<Side> {
    match key {
        "hostPath" => Some(Side::Host),
        "path" if is_hook => Some(Side::Host),
        "path" | "containerPath" => Some(Side::Container),
        _ => None,
    }
}

fn moved(path: &str, from: &Path, to: &Path) -> Option<String> {
    let rest = Path::new(path).strip_prefix(from).ok()?;
    let without_trailing_slash: PathBuf = to.join(rest).components().collect();
    Some(without_trailing_slash.display().to_string())
}
