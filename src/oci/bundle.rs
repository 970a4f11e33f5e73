//! A bundle's `config.json`.
//!
//! It is someone else's document, so it stays a JSON tree: we look only at what we need, and
//! leave it to the runtime to judge the rest.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::file;
use crate::format::text;
use crate::request::{Asker, DEVICE_MOUNTS, Environment};

pub const SPEC_NAME: &str = "config.json";
const MAX_SIZE: usize = 16 << 20;

pub struct Bundle {
    pub dir: PathBuf,
    pub spec_path: PathBuf,
    pub(super) tree: Value,
    /// The tree as it is on disk, from the first edit on.
    pub(super) saved: Option<Value>,
}

/// One of the mounts that the runtime makes.
pub struct Mount<'a> {
    pub destination: &'a Path,
    pub fs_type: &'a str,
    /// The host's file, for a bind mount.
    pub bound: Option<PathBuf>,
}

impl Bundle {
    /// `spec` is the name of the configuration, relative to the bundle.
    pub fn open(dir: &Path, spec: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir).context("cannot find the bundle")?;
        let spec_path = dir.join(spec);
        let shown = spec_path.display();
        let bytes = File::open(&spec_path)
            .and_then(|file| file::read_limited(file, MAX_SIZE))
            .with_context(|| format!("cannot read {shown}"))?;
        let tree: Value = serde_json::from_str(&text::decode(&bytes))
            .with_context(|| format!("{shown} is not valid JSON"))?;
        ensure!(tree.is_object(), "{shown} is not a JSON object");
        Ok(Self { dir, spec_path, tree, saved: None })
    }

    /// If the tree has changed, replaces the file or the one that it links to. That keeps its
    /// owner and mode.
    pub fn save(&self) -> Result<()> {
        if self.saved.as_ref().is_none_or(|saved| *saved == self.tree) {
            return Ok(());
        }
        let save = || {
            let path = fs::canonicalize(&self.spec_path)?;
            let mut json = serde_json::to_vec_pretty(&self.tree)?;
            json.push(b'\n');
            file::replace(&path, &json, Some(&fs::metadata(&path)?))
        };
        save().with_context(|| format!("cannot update {}", self.spec_path.display()))
    }

    pub fn asker(&self) -> Asker<'_> {
        let device_mounts = self.mounts().filter_map(|mount| {
            let id = mount.destination.strip_prefix(DEVICE_MOUNTS).ok()?.to_str()?;
            (mount.bound? == Path::new("/dev/null") && !id.is_empty()).then_some(id)
        });
        Asker {
            env: Environment::new(self.strings("/process/env")),
            privileged: self
                .strings("/process/capabilities/bounding")
                .any(|c| c == "CAP_SYS_ADMIN"),
            device_mounts: device_mounts.collect(),
        }
    }

    /// The container's root on the host, without links.
    pub fn rootfs(&self) -> Result<PathBuf> {
        let path = self.string("/root/path");
        let path =
            path.with_context(|| format!("{} has no root.path", self.spec_path.display()))?;
        let path = self.dir.join(path);
        let real =
            fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()))?;
        ensure!(
            real != Path::new("/"),
            "root.path is the host's own root, which rungpu does not change"
        );
        Ok(real)
    }

    pub fn mounts(&self) -> impl Iterator<Item = Mount<'_>> {
        self.items("/mounts").iter().filter_map(|mount| {
            let text = |key| mount.get(key).and_then(Value::as_str);
            let options = mount.get("options").and_then(Value::as_array);
            let fs_type = text("type").unwrap_or_default();
            let bind = options.into_iter().flatten().any(|o| o == "bind" || o == "rbind");
            Some(Mount {
                destination: Path::new(text("destination")?),
                bound: text("source")
                    .filter(|_| bind || fs_type == "bind")
                    .map(|s| self.dir.join(s)),
                fs_type,
            })
        })
    }

    pub fn mount_label(&self) -> Option<&str> {
        self.string("/linux/mountLabel").filter(|label| !label.is_empty())
    }

    /// The user and group of the container's process.
    pub fn user(&self) -> [u32; 2] {
        let id = |pointer| u32::try_from(self.tree.pointer(pointer)?.as_u64()?).ok();
        ["/process/user/uid", "/process/user/gid"].map(|pointer| id(pointer).unwrap_or(0))
    }

    pub fn has_user_namespace(&self) -> bool {
        let is_user = |namespace: &Value| namespace.get("type").is_some_and(|t| t == "user");
        self.items("/linux/namespaces").iter().any(is_user)
    }

    pub(super) fn items(&self, pointer: &str) -> &[Value] {
        self.tree.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn string(&self, pointer: &str) -> Option<&str> {
        self.tree.pointer(pointer)?.as_str()
    }

    fn strings(&self, pointer: &str) -> impl Iterator<Item = &str> {
        self.items(pointer).iter().filter_map(Value::as_str)
    }
}
